"""What is expected of the sky within a pixel and within a band, before any timelines."""

import numpy as np
import scipy  # loads its parts when they are first used, which keeps commands quick to start
from numpy.typing import NDArray

from operators.core.spaces import SkySpace
from operators.instrument.continuous_sky import SkyBasis, pixel_modes, places_in_pixel
from qubicml.instrument.bands import MapBand
from qubicml.instrument.beams import FWHM_PER_SIGMA
from qubicml.instrument.model import Instrument

#: The multipoles at which spectra are summed, and the step in ln ℓ between them.
ELL, _LOG_STEP = np.geomspace(2, 4000, 381), np.log(2000) / 380
# Dust's D_ℓ in I and in Q or U at 150 GHz, in µK², and its d ln T_CMB/d ln ν. These are several
# times those of QUBIC's field.
DUST_POWER = np.array([[10.0], [0.05]])
DUST_SLOPE = 3.5
# The prior on a slope's average over a pixel is this many times its expected RMS. It then only
# steadies the pixels that are hardly seen.
SLOPE_MARGIN = 5


def dust_power(frequency_ghz: float) -> NDArray:
    """The variance in µK² that each step of `ELL` adds to I and to Q or U, as (2, ℓ)."""
    return DUST_POWER * (frequency_ghz / 150) ** (2 * DUST_SLOPE) * np.full(len(ELL), _LOG_STEP)


def sky_power(frequency_ghz: float) -> NDArray:
    """The same with the CMB, whose spectra are taken without their acoustic wiggles."""
    temperature = 1000 + 3800 * np.exp(-0.5 * (np.log(ELL / 220) / 0.55) ** 2)
    temperature += 1400 * np.exp(-0.5 * (np.log(ELL / 700) / 0.35) ** 2)
    cmb = np.array([temperature, 0.02 + 12 / (1 + (400 / ELL) ** 2)]) / (1 + (ELL / 1400) ** 4)
    return cmb * _LOG_STEP + dust_power(frequency_ghz)


def _mode_variances(power: NDArray, nside: int, detail_nside: int) -> NDArray:
    """(mode, ...) for a sky with the `power` (..., ℓ)."""
    side, width = detail_nside // nside, np.sqrt(np.pi / 3) / detail_nside
    x, y = places_in_pixel(side)
    distances, pairs = np.unique(np.hypot(x - x[:, None], y - y[:, None]), return_inverse=True)
    kernel = scipy.special.j0(np.outer(ELL, distances * width)) * np.exp(
        -((ELL[:, None] * width) ** 2) / 12
    )
    modes, covariance = (
        pixel_modes(side) / side**2,
        (power @ kernel)[..., pairs.reshape(side**2, -1)],
    )
    return np.moveaxis(((modes @ covariance) * modes).sum(-1), -1, 0)


def sky_basis(instrument: Instrument, maps: SkySpace, bands: list[MapBand]) -> SkyBasis:
    """The unknowns for these maps, with the RMS expected of all that is not a map.

    A slope is dT/d ln ν. It holds the dust's, and the sharpening of the peaks across the band.
    Where a band has several maps, their details are a polynomial in frequency with such terms.
    """
    chosen, sky = instrument.settings.instrument, instrument.settings.sky
    per_band = max(chosen.maps // len(chosen.bands_ghz), 1)
    terms = 2 if chosen.has_slopes else per_band
    powers, mixing = [], np.eye(len(bands) // per_band * terms)
    for first in range(0, len(bands), per_band):
        own = bands[first : first + per_band]
        frequencies = np.array([band.frequency_ghz for band in own])
        centre = frequencies.mean()
        sharpening = (ELL * instrument.peak_fwhm(centre) / FWHM_PER_SIGMA) ** 2
        slope = sky_power(centre) * sharpening**2 + dust_power(centre) * DUST_SLOPE**2
        powers += [x * np.exp(-sharpening) for x in (sky_power(centre), *[slope] * (terms - 1))]
        if per_band > 1:
            offsets = frequencies / centre - 1
            polynomials = np.linalg.qr(np.vander(offsets, increasing=True))[0] * per_band**0.5
            polynomials[:, 1:] *= offsets.std() * 0.3 ** np.arange(per_band - 1)
            mixing[first : first + per_band, first : first + per_band] = polynomials
    variances = _mode_variances(np.array(powers), maps.nside, instrument.detail_nside)
    sigma = sky.contrast * np.sqrt(variances.clip(1e-12))[..., [0, 1, 1][: len(maps.stokes)]]
    sigma[0] *= SLOPE_MARGIN
    sigma[0, :: 2 if chosen.has_slopes else 1] = np.inf
    return SkyBasis(maps, instrument.detail_nside, instrument.grid_nside, sigma, mixing)


def basis_of_fields(instrument: Instrument, maps: SkySpace, powers: NDArray) -> SkyBasis:
    """For maps with no slopes and independent details, whose `powers` are (map, 2, ℓ)."""
    variances = _mode_variances(powers, maps.nside, instrument.detail_nside).clip(1e-12)
    sigma = (
        instrument.settings.sky.contrast * np.sqrt(variances)[..., [0, 1, 1][: len(maps.stokes)]]
    )
    sigma[0] = np.inf
    return SkyBasis(
        maps, instrument.detail_nside, instrument.grid_nside, sigma, np.eye(len(powers))
    )
