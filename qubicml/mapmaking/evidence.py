"""A quick look at a map's residual, which decides whether the timelines are searched for faults."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from inverses.solvers.map_term import MapTerm
from operators.core.base import Operator
from operators.noise.white import WhiteWeights
from qubicml.mapmaking.goodness import ChiSquared, allowed_chi_squared
from qubicml.ranks import Ranks

OUTLIER = 7.5  # in σ
BLOCK = 16  # samples that are summed, then as many of those sums, and so on


class Evidence:
    """Looks at each chunk's residuals for a batch of so many `members`, as χ² is measured.

    `model_error` is what the sky's model may add to a reduced χ², which is no sign of a fault.
    """

    def __init__(self, members: int, model_error: float = 0.0) -> None:
        self._found, self._model_error = np.zeros(members, bool), model_error

    def __call__(self, term: MapTerm, residuals: Tensor) -> None:
        for member in np.flatnonzero(~self._found):
            about = term.weights, term.white, residuals[member], self._model_error
            self._found[member] = is_unlike_noise(*about)

    def suspects(self, ranks: Ranks, goodness: list[ChiSquared]) -> list[bool]:
        """The members whose timelines may have faults."""
        found = np.any(ranks.gather(self._found), 0)
        return [bool(seen or _has_outliers(fit)) for seen, fit in zip(found, goodness, strict=True)]


def _has_outliers(fit: ChiSquared) -> bool:
    sums = (x / (1 + fit.model_error) for x in fit.sums)
    return bool(fit.misfits) or any(map(any_detector_fails, sums, fit.samples))


def any_detector_fails(chi_squared: NDArray, samples: NDArray) -> bool:
    return bool((chi_squared > samples * allowed_chi_squared(samples)).any())


def is_unlike_noise(
    weights: Operator, white: WhiteWeights, residual: Tensor, model_error: float = 0.0
) -> bool:
    """Whether it has an outlier, or more power on some long time scale than its weights expect.

    `white` is their part that each sample has by itself. The residual is that of one set of
    timelines, and is overwritten.
    """
    if type(weights) is WhiteWeights:
        values = residual if white.mask is None else residual.mul_(white.mask)
        scale: Any = 1 / white.sigma
    else:
        values, scale = weights(residual), white.sigma
    if (torch.maximum(values.amax(-1, True), -values.amin(-1, True)) * scale).max() > OUTLIER:
        return True
    while values.shape[-1] > 1:
        width = min(BLOCK, values.shape[-1])
        values = values.unfold(-1, width, width).sum(-1).double() * scale / np.sqrt(width)
        if values.square().mean() > allowed_chi_squared(values.numel()) + model_error:
            return True
        scale = 1.0
    return False
