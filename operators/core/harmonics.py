"""Spherical harmonic transforms of HEALPix maps, on the rings that a sky's pixels touch."""

import numpy as np
import torch
from ducc0 import sht
from ducc0.healpix import Healpix_Base
from numpy.typing import NDArray

from operators.core.spaces import SkySpace

# Refinements of the a_ℓm, as `healpy.smoothing` and so qubicsoft make them.
REFINEMENTS = 3


class Harmonics:
    """Between a space's pixels and a_ℓm up to `lmax` (by default 3 nside − 1), in healpy's order.

    One row is a scalar field, two are (Q, U) ↔ (E, B), and three are (I, Q, U) ↔ (T, E, B).
    """

    def __init__(self, space: SkySpace, lmax: int | None = None) -> None:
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

    def _transform(self, function: object, name: str, rows: NDArray) -> NDArray:
        parts = [rows] if len(rows) < 3 else [rows[:1], rows[1:]]
        options = dict(lmax=self.lmax, nthreads=torch.get_num_threads(), **self._rings)
        return np.concatenate(
            [function(**{name: part}, spin=2 * (len(part) - 1), **options) for part in parts]  # type: ignore[operator]
        )

    def synthesise(self, alm: NDArray) -> NDArray:
        """The maps Σ a_ℓm Y_ℓm."""
        return self._transform(sht.synthesis, "alm", alm)[:, self._positions]

    def analyse(self, maps: NDArray) -> NDArray:
        """a_ℓm = Ω_pixel Σ map Y*_ℓm, with zero outside the space's pixels."""
        rings = np.zeros((len(maps), int(self._rings["nphi"].sum())), maps.dtype)
        rings[:, self._positions] = maps * self.pixel_area
        return self._transform(sht.adjoint_synthesis, "map", rings)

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

    def cross_spectra(self, first: NDArray, second: NDArray) -> NDArray:
        """C_ℓ = Σ_m Re(a_ℓm b*_ℓm) / (2ℓ + 1) for each row."""
        products = (first * second.conj()).real * np.where(self.m, 2, 1)
        sums = np.array([np.bincount(self.ell, row) for row in products])
        return sums / (2 * np.arange(self.lmax + 1) + 1)

    def white_alm(self, rows: int, generator: np.random.Generator) -> NDArray:
        """Gaussian a_ℓm with C_ℓ = 1."""
        real, imaginary = generator.standard_normal((2, rows, len(self.m)))
        return np.where(self.m, (real + 1j * imaginary) / np.sqrt(2), real)
