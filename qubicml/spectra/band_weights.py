"""Weights for the bands that keep the CMB whole: no cleaning, an ILC, and a fit of the dust."""

import numpy as np
from numpy.typing import NDArray

from qubicml.sky.foregrounds import DUST
from qubicml.spectra.patch import Patch

INDEX_SIGMA = 0.1  # of the prior on the dust's spectral index


def dust_spectrum(patch: Patch, index_shift: float = 0) -> NDArray:
    """Each band's dust in µK_CMB, for 1 at 353 GHz."""
    return patch.bandpasses @ DUST.spectrum(patch.frequencies, index_shift)[:, 0]


def constrained_weights(covariance: NDArray, responses: NDArray) -> NDArray:
    """(AᵀC⁻¹A)⁻¹AᵀC⁻¹: the weights of least variance that part the components A (..., band, k)."""
    ridge = (1e-10 * covariance + 1e-30) * np.eye(covariance.shape[-1])
    weighted = np.linalg.solve(covariance + ridge, responses).swapaxes(-1, -2)
    return np.linalg.solve(weighted @ responses, weighted)


def band_weights(
    method: str,
    patch: Patch,
    beams: NDArray,
    noise: NDArray,
    total: NDArray,
    index_shift: float = 0,
) -> NDArray:
    """A baseline's weights (..., band), from the covariances of the noise and of the maps.

    With no cleaning, an external band is left out, since it is there to trace the dust.
    """
    responses = beams[..., None]
    if method == "parametric":
        responses = np.stack([beams, beams * dust_spectrum(patch, index_shift)], -1)
    elif method == "none":
        responses = responses * (np.arange(len(patch.bandpasses)) < patch.own_bands)[:, None]
    return constrained_weights(total if method == "ilc" else noise, responses)[..., 0, :]
