"""What a Gaussian beam and a HEALPix pixel each keep of a multipole, in amplitude."""

from functools import cache
from typing import Any

import numpy as np
import scipy  # loads its parts when they are first used, which keeps commands quick to start
from ducc0.healpix import Healpix_Base
from numpy.typing import NDArray

SAMPLED_NSIDE = 16  # finer pixels have the same shapes, made smaller


def beam_window(fwhm_deg: float, lmax: int, spin: Any = 0) -> NDArray:
    """b_ℓ = exp(−(ℓ(ℓ + 1) − spin²) σ²/2), with σ = FWHM/√(8 ln 2)."""
    ell = np.arange(lmax + 1)
    return np.exp((spin**2 - ell * (ell + 1)) * np.radians(fwhm_deg) ** 2 / (16 * np.log(2)))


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
    legendre = scipy.special.eval_legendre(np.arange(lmax + 1)[:, None], np.cos(centres))
    return np.sqrt(legendre @ counts[counts > 0] / counts.sum())
