"""Whole-sky temperature maps: their harmonics, beams and pixel windows."""

from functools import cache, cached_property

import numpy as np
from ducc0.healpix import Healpix_Base
from numpy.typing import NDArray
from scipy.special import eval_legendre

from operators.core.harmonics import Harmonics
from operators.core.spaces import SkySpace

SAMPLED_NSIDE = 16  # finer pixels have the same shapes, made smaller


def beam_window(fwhm_deg: float, lmax: int) -> NDArray:
    """b_ℓ = exp(−ℓ(ℓ + 1) σ²/2), with σ = FWHM/√(8 ln 2)."""
    ell = np.arange(lmax + 1)
    return np.exp(-ell * (ell + 1) * np.radians(fwhm_deg) ** 2 / (16 * np.log(2)))


@cache
def pixel_window(nside: int, lmax: int) -> NDArray:
    """w_ℓ, where w_ℓ² is the mean of P_ℓ(cos θ) over pairs of points θ apart in one pixel."""
    coarse = min(nside, SAMPLED_NSIDE)
    grid = Healpix_Base(8 * coarse, "NEST")
    # The other faces are turned or mirrored copies of faces 0 and 4.
    points = grid.pix2vec(np.arange(grid.npix()).reshape(12, -1)[[0, 4]].ravel()).reshape(-1, 64, 3)
    # Eight points across a pixel have 63/64 of its second moment.
    angles = np.arccos((points @ points.swapaxes(1, 2)).clip(max=1)) * np.sqrt(64 / 63)
    weights = np.broadcast_to(np.repeat([2.0, 1.0], coarse**2)[:, None, None], angles.shape)
    counts, edges = np.histogram(angles, 400, weights=weights)
    sums = np.histogram(angles, edges, weights=weights * angles)[0]
    centres = sums[counts > 0] / counts[counts > 0] * coarse / nside
    legendre = eval_legendre(np.arange(lmax + 1)[:, None], np.cos(centres))
    return np.sqrt(legendre @ counts[counts > 0] / counts.sum())


class Sphere:
    """Stacks of RING maps (..., pixel) at `nside`, and their a_ℓm up to `lmax`."""

    def __init__(self, nside: int, lmax: int | None = None) -> None:
        self.nside, self.size = nside, 12 * nside**2
        self.harmonics = Harmonics(SkySpace(nside), lmax)
        self.lmax, self.ell = self.harmonics.lmax, self.harmonics.ell
        self.modes = 2 * np.arange(self.lmax + 1) + 1

    @cached_property
    def directions(self) -> NDArray:
        """(pixel, xyz)."""
        return Healpix_Base(self.nside, "RING").pix2vec(np.arange(self.size))

    def window(self, fwhm_deg: float) -> NDArray:
        """The beam times the pixel window."""
        return beam_window(fwhm_deg, self.lmax) * pixel_window(self.nside, self.lmax)

    def analyse(self, maps: NDArray, refined: bool = False) -> NDArray:
        def one(sky: NDArray) -> NDArray:
            rows = sky[None]
            return self.harmonics.analyse(self.harmonics.refine(rows) if refined else rows)[0]

        return np.apply_along_axis(one, -1, maps)

    def synthesise(self, alm: NDArray) -> NDArray:
        return np.apply_along_axis(lambda row: self.harmonics.synthesise(row[None])[0], -1, alm)

    def filter(self, maps: NDArray, window: NDArray, refined: bool = False) -> NDArray:
        """Multiply the a_ℓm by window[..., ℓ]. `refined` is as `healpy.smoothing` does it."""
        return self.synthesise(self.analyse(maps, refined) * window[..., self.ell])

    def spectra(self, first: NDArray, second: NDArray | None = None) -> NDArray:
        """C_ℓ of each row of a_ℓm, or between the rows of two stacks."""
        return self.harmonics.cross_spectra(first, first if second is None else second)

    def field(self, spectrum: NDArray, generator: np.random.Generator) -> NDArray:
        """A Gaussian map with the given C_ℓ."""
        white = self.harmonics.white_alm(1, generator)
        return self.harmonics.synthesise(white * np.sqrt(spectrum)[self.ell])[0]

    def unit_field(self, shape: NDArray, generator: np.random.Generator) -> NDArray:
        """A Gaussian map with C_ℓ ∝ `shape`, and variance 1 in every pixel."""
        return self.field(4 * np.pi * shape / (self.modes @ shape), generator)
