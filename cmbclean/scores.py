"""How well a cleaner does, against a simulation's truth or a published CMB map."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from cmbclean.posterior import Posterior
from operators.core.harmonics import Harmonics

PLANE_DEG = 20


class Score(NamedTuple):
    """The RMS error in µK, and the fractions of pixels inside their 68% and 95% intervals."""

    error: float
    within_68: float
    within_95: float


def score(posteriors: Sequence[Posterior], truths: NDArray, where: Any = ...) -> Score:
    """Over all the skies together, for the part `where` of each map."""
    errors = np.array([(x.mean - true)[where] for x, true in zip(posteriors, truths, strict=True)])
    pulls = np.abs(errors) / [x.sigma[where] for x in posteriors]
    return Score(float(np.sqrt(np.mean(errors**2))), np.mean(pulls < 1), np.mean(pulls < 1.96))


def off_the_plane(nside: int) -> NDArray:
    """The RING pixels at |b| > 20°."""
    return np.abs(Harmonics.of_scalars(nside).directions[:, 2]) > np.sin(np.radians(PLANE_DEG))


def without_dipole(sky: NDArray, kept: NDArray) -> NDArray:
    """A RING map less the monopole and dipole that fit it best on the pixels `kept`."""
    design = np.c_[
        np.ones(len(sky)), Harmonics.of_scalars(round((len(sky) / 12) ** 0.5)).directions
    ]
    return sky - design @ np.linalg.lstsq(design[kept], sky[kept])[0]
