"""Gaussian random skies with given spectra."""

import numpy as np
from numpy.typing import NDArray

from operators.core.harmonics import Harmonics


def gaussian_alm(harmonics: Harmonics, spectra: NDArray, generator: np.random.Generator) -> NDArray:
    """T, E and B with C_ℓ given as rows TT, EE, BB and TE."""
    tt, ee, bb, te = spectra
    shared = np.divide(te, np.sqrt(tt), out=np.zeros_like(te), where=tt > 0)
    amplitudes = np.array([np.sqrt(tt), np.sqrt(np.maximum(ee - shared**2, 0)), np.sqrt(bb)])
    white = harmonics.white_alm(3, generator)
    alm = white * amplitudes[:, harmonics.ell]
    alm[1] += white[0] * shared[harmonics.ell]
    return alm


def gaussian_sky(harmonics: Harmonics, spectra: NDArray, generator: np.random.Generator) -> NDArray:
    """I, Q and U for `gaussian_alm`."""
    return harmonics.synthesise(gaussian_alm(harmonics, spectra, generator))


def scalar_field(
    harmonics: Harmonics, spectrum: NDArray, generator: np.random.Generator
) -> NDArray:
    """One Gaussian map with the given C_ℓ."""
    white = harmonics.white_alm(1, generator)
    return harmonics.synthesise(white * np.sqrt(spectrum)[harmonics.ell])[0]


def unit_field(harmonics: Harmonics, shape: NDArray, generator: np.random.Generator) -> NDArray:
    """One Gaussian map with C_ℓ ∝ `shape`, and a variance of 1 in every pixel."""
    return scalar_field(harmonics, 4 * np.pi * shape / (harmonics.modes @ shape), generator)


def power_law(lmax: int, slope: float) -> NDArray:
    """C_ℓ with ℓ(ℓ + 1) C_ℓ/2π = (ℓ/80)^slope, and no monopole or dipole."""
    ell = np.arange(2, lmax + 1)
    return np.r_[0, 0, 2 * np.pi / (ell * (ell + 1)) * (ell / 80) ** slope]
