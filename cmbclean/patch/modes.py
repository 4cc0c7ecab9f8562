"""The T, E and B modes of stacks of maps on a patch, and their covariance between bands."""

from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from operators.core.harmonics import Harmonics
from operators.core.spaces import SkySpace

KNOT_SPACING = 10  # in ℓ: about the finest detail that a patch 40° across resolves


class Modes:
    """Between maps (..., IQU, pixel) on RING `pixels` and their a_ℓm (..., TEB, coefficient)."""

    def __init__(self, nside: int, pixels: NDArray) -> None:
        self.harmonics = Harmonics(SkySpace(nside, pixels=pixels))
        self.lmax, self.ell = self.harmonics.lmax, self.harmonics.ell
        self.counts = 2 * np.arange(self.lmax + 1) + 1

    def analyse(self, maps: NDArray) -> NDArray:
        skies = maps.reshape(-1, *maps.shape[-2:]).astype(np.float32)
        return np.array([self.harmonics.analyse(x) for x in skies]).reshape(*maps.shape[:-1], -1)

    def synthesise(self, alm: NDArray) -> NDArray:
        skies = alm.reshape(-1, *alm.shape[-2:]).astype(np.complex64)
        return np.array([self.harmonics.synthesise(x) for x in skies]).reshape(*alm.shape[:-1], -1)

    def _by_ell(self, alm: NDArray) -> NDArray:
        """(band, ..., coefficient) as real (..., ℓ, band, 2m), in which all m count alike."""
        square = np.zeros((*alm.shape[:-1], self.lmax + 1, self.lmax + 1), alm.dtype)
        square[..., self.ell, self.harmonics.m] = alm
        square[..., 0] *= 0.5**0.5
        return np.moveaxis(square.view(alm.real.dtype), 0, -2)

    def covariance(self, first: NDArray, second: NDArray | None = None) -> NDArray:
        """C_ℓ between the bands of (band, ..., coefficient), as (..., ℓ, band, band)."""
        left = self._by_ell(first.astype(complex))
        right = left if second is None else self._by_ell(second.astype(complex))
        return left @ right.swapaxes(-1, -2) * (2 / self.counts[:, None, None])

    @cached_property
    def _smoothing(self) -> NDArray:
        knots = np.linspace(0, self.lmax, 2 + self.lmax // KNOT_SPACING)
        hats = (1 - np.abs(np.arange(self.lmax + 1) - knots[:, None]) / knots[1]).clip(0)
        return hats.T @ (hats * self.counts / (hats @ self.counts)[:, None])

    def smooth(self, matrices: NDArray) -> NDArray:
        """Matrices (..., ℓ, a, b), averaged about knots in ℓ and interpolated between them."""
        flat = matrices.reshape(*matrices.shape[:-2], -1)
        return (self._smoothing @ flat).reshape(matrices.shape)

    def mix(self, matrices: NDArray, alm: NDArray) -> NDArray:
        """Σ_b matrices[row, ℓ, a, b] alm[b, row], as (a, row, coefficient)."""
        by_mode = np.moveaxis(matrices, (-2, -1), (0, 1)).astype(np.float32)
        return np.array([(row.take(self.ell, -1) * alm).sum(0) for row in by_mode])
