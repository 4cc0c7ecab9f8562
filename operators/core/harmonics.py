"""Spherical harmonic transforms of HEALPix maps, on the rings that a sky's pixels touch."""

from collections.abc import Callable
from functools import cached_property
from typing import Self

import numpy as np
import torch
from ducc0 import sht
from ducc0.healpix import Healpix_Base
from numpy.typing import NDArray

from operators.core.spaces import SkySpace
from operators.core.windows import beam_window, pixel_window

# Refinements of the a_ℓm, as `healpy.smoothing` and so qubicsoft make them.
REFINEMENTS = 3


class Harmonics:
    """Between maps (..., row, pixel) of a space and their a_ℓm (..., row, coefficient).

    The a_ℓm run up to `lmax` (by default 3 nside − 1), in healpy's order. One row is a scalar
    field, two are (Q, U) ↔ (E, B), and three are (I, Q, U) ↔ (T, E, B). With `scalar` the maps are
    (..., pixel), and each is a scalar field. A transform has the precision of its input, or with
    `single` always float32, which is faster.
    """

    def __init__(
        self,
        space: SkySpace,
        lmax: int | None = None,
        *,
        scalar: bool = False,
        single: bool = False,
    ) -> None:
        self.space, self.scalar, self.single = space, scalar, single
        self.nside, self.size = space.nside, space.shape[-1]
        self.lmax = 3 * space.nside - 1 if lmax is None else lmax
        self.pixel_area = np.pi / (3 * space.nside**2)
        rings = Healpix_Base(space.nside, "RING").sht_info()
        pixels, starts = space.pixel_numbers, rings["ringstart"].astype(np.int64)
        first, last = np.searchsorted(starts, [pixels.min(), pixels.max()], side="right") - 1
        self._rings = {name: values[first : last + 1] for name, values in rings.items()}
        self._rings["ringstart"] = self._rings["ringstart"] - rings["ringstart"][first]
        self._positions = slice(None) if space.pixels is None else pixels - starts[first]
        #: ℓ and m of each coefficient.
        self.m, self.ell = np.triu_indices(self.lmax + 1)
        #: 2ℓ + 1, the number of modes of each multipole.
        self.modes = 2 * np.arange(self.lmax + 1) + 1

    @classmethod
    def of_scalars(cls, nside: int, lmax: int | None = None) -> Self:
        """For stacks (..., pixel) of whole-sky scalar maps, such as temperatures."""
        return cls(SkySpace(nside), lmax, scalar=True)

    @cached_property
    def directions(self) -> NDArray:
        """The unit vector of each pixel, as (pixel, xyz)."""
        return Healpix_Base(self.nside, "RING").pix2vec(self.space.pixel_numbers)

    def window(self, fwhm_deg: float) -> NDArray:
        """A Gaussian beam's b_ℓ times the pixel window."""
        return beam_window(fwhm_deg, self.lmax) * pixel_window(self.nside, self.lmax)

    def _transform(self, function: Callable[..., NDArray], name: str, rows: NDArray) -> NDArray:
        parts = [rows] if len(rows) < 3 else [rows[:1], rows[1:]]
        options = dict(lmax=self.lmax, nthreads=torch.get_num_threads(), **self._rings)
        return np.concatenate(
            [function(**{name: part}, spin=2 * (len(part) - 1), **options) for part in parts]
        )

    def _each_sky(self, transform: Callable[[NDArray], NDArray], stack: NDArray) -> NDArray:
        skies = stack.reshape(-1, 1 if self.scalar else stack.shape[-2], stack.shape[-1])
        results = [transform(sky) for sky in skies]
        # One sky is not copied.
        return np.reshape(results if len(results) > 1 else results[0], (*stack.shape[:-1], -1))

    def synthesise(self, alm: NDArray) -> NDArray:
        """The maps Σ a_ℓm Y_ℓm."""
        return self._each_sky(
            lambda rows: self._transform(sht.synthesis, "alm", rows)[:, self._positions],
            alm.astype(np.complex64, copy=False) if self.single else alm,
        )

    def analyse(self, maps: NDArray) -> NDArray:
        """a_ℓm = Ω_pixel Σ map Y*_ℓm, with zero outside the space's pixels."""
        dtype = np.float32 if self.single else maps.dtype

        def one(rows: NDArray) -> NDArray:
            rings = np.zeros((len(rows), int(self._rings["nphi"].sum())), dtype)
            rings[:, self._positions] = rows * self.pixel_area
            return self._transform(sht.adjoint_synthesis, "map", rings)

        return self._each_sky(one, maps)

    def refine(self, maps: NDArray) -> NDArray:
        """The maps whose plain quadrature gives the refined a_ℓm of `maps`. It is symmetric."""
        refined = maps
        for _ in range(REFINEMENTS):
            refined = refined + maps - self.synthesise(self.analyse(refined))
        return refined

    def filter(self, maps: NDArray, response: NDArray) -> NDArray:
        """Multiply each row's a_ℓm by response[row, ℓ]. This is a symmetric map."""
        alm = self.analyse(maps)
        alm *= response[..., self.ell]
        return self.synthesise(alm)

    def mix(self, matrices: NDArray, alm: NDArray) -> NDArray:
        """Σ_b matrices[row, ℓ, a, b] alm[b, row], as (a, row, coefficient)."""
        by_mode = np.moveaxis(matrices, (-2, -1), (0, 1)).astype(alm.real.dtype)
        return np.array([(row.take(self.ell, -1) * alm).sum(0) for row in by_mode])

    def cross_spectra(self, first: NDArray, second: NDArray | None = None) -> NDArray:
        """C_ℓ = Σ_m Re(a_ℓm b*_ℓm) / (2ℓ + 1) for each row. Without `second`, b is a."""
        second = first if second is None else second
        products = (first * second.conj()).real * np.where(self.m, 2, 1)
        sums = [np.bincount(self.ell, row) for row in products.reshape(-1, len(self.ell))]
        return np.reshape(sums, (*products.shape[:-1], -1)) / self.modes

    def covariance(self, first: NDArray, second: NDArray | None = None) -> NDArray:
        """`cross_spectra` between all bands of (band, ..., coefficient): (..., ℓ, band, band)."""
        left = self._by_ell(first)
        right = left if second is None else self._by_ell(second)
        return left @ right.swapaxes(-1, -2) * (2 / self.modes[:, None, None])

    def _by_ell(self, alm: NDArray) -> NDArray:
        """(band, ..., coefficient) as real (..., ℓ, band, 2m), in which all m count alike."""
        square = np.zeros((*alm.shape[:-1], self.lmax + 1, self.lmax + 1), complex)
        square[..., self.ell, self.m] = alm
        square[..., 0] *= 0.5**0.5
        return np.moveaxis(square.view(float), 0, -2)

    def white_alm(self, rows: int, generator: np.random.Generator) -> NDArray:
        """Gaussian a_ℓm with C_ℓ = 1."""
        real, imaginary = generator.standard_normal((2, rows, len(self.m)))
        return np.where(self.m, (real + 1j * imaginary) / np.sqrt(2), real)
