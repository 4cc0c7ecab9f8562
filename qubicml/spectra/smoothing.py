"""Smoothing noisy spectra over the multipoles."""

from functools import cache

import numpy as np
from numpy.typing import NDArray

KNOT_SPACING = 10  # in ℓ: about the finest detail that a patch 40° across resolves


def smooth_in_ell(matrices: NDArray) -> NDArray:
    """Matrices (..., ℓ, a, b), averaged about knots in ℓ and interpolated between them."""
    flat = matrices.reshape(*matrices.shape[:-2], -1)
    return (_smoothing(flat.shape[-2] - 1) @ flat).reshape(matrices.shape)


@cache
def _smoothing(lmax: int) -> NDArray:
    ell, knots = np.arange(lmax + 1), np.linspace(0, lmax, 2 + lmax // KNOT_SPACING)
    hats, modes = (1 - np.abs(ell - knots[:, None]) / knots[1]).clip(0), 2 * ell + 1
    return hats.T @ (hats * modes / (hats @ modes)[:, None])
