"""Maps from other instruments, such as Planck, that go with an observation."""

import math
from dataclasses import dataclass, fields, replace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from qubicml.errors import InputError, reading
from qubicml.settings import ExternalBand
from qubicml.units import HIGHEST_GHZ, LOWEST_GHZ, missing, nan_where_masked, to_cmb

# So many Gauss–Legendre nodes integrate dust over a band of 20% to better than 1e-6.
TOP_HAT_NODES = 3
# A measured bandpass is kept in so many bins, where it is above this share of its peak.
BANDPASS_BINS, FAINTEST_TRANSMISSION = 100, 1e-4


def pixel_noise(level_uk_arcmin: Any, nside: int) -> np.ndarray:
    """White-noise levels of (I, P) in µK·arcmin, as σ in one pixel, shaped (IQU, 1)."""
    intensity, polarised = level_uk_arcmin
    side_arcmin = 60 * np.degrees(np.sqrt(np.pi / 3) / nside)
    return np.array([[intensity], [polarised], [polarised]]) / side_arcmin


def bandpass(band: ExternalBand) -> tuple[NDArray, NDArray]:
    """Frequencies in GHz, and their weights for a sky in µK_CMB: as measured, or a top hat."""
    if band.bandpass:
        with reading(band.bandpass, "a bandpass in two columns"):
            return _measured(band, *np.loadtxt(band.bandpass, usecols=(0, 1), ndmin=2).T)
    nodes, weights = np.polynomial.legendre.leggauss(
        TOP_HAT_NODES if band.relative_bandwidth else 1
    )
    frequencies = band.frequency_ghz * (1 + nodes * band.relative_bandwidth / 2)
    weights = weights / to_cmb("MJy/sr", frequencies)
    return frequencies, weights / weights.sum()


def _measured(band: ExternalBand, frequencies: NDArray, passed: NDArray) -> tuple[NDArray, NDArray]:
    """A table of transmissions, gathered into bins."""
    if not (np.isfinite(passed).all() and (np.diff(frequencies) > 0).all() and passed.max() > 0):
        raise InputError("a bandpass needs rising frequencies, and transmissions above zero")
    if abs(frequencies[passed.argmax()] / band.frequency_ghz - 1) > 0.5:
        raise InputError(f"it peaks far from {band.frequency_ghz:g}: give its frequencies in GHz")
    kept = passed > FAINTEST_TRANSMISSION * passed.max()
    weights, frequencies = (passed * np.gradient(frequencies))[kept], frequencies[kept]
    weights /= to_cmb("MJy/sr" if band.bandpass_weighs == "intensity" else "uK_RJ", frequencies)
    totals, moments = (
        np.histogram(frequencies, BANDPASS_BINS, weights=x)[0]
        for x in (weights, weights * frequencies)
    )
    return moments[totals > 0] / totals[totals > 0], totals[totals > 0] / totals.sum()


@dataclass(frozen=True, eq=False)
class ExternalMap:
    """sky = Σ_k weights_k C(fwhm_deg) s(frequencies_ghz_k) + n, with n white and of size `sigma`.

    Args:
        sky: (IQU, pixel) in µK_CMB, Galactic and RING. It is kept with NaN where it has no value.
        sigma: the noise in each pixel, in any shape that broadcasts to the sky's. It is kept in
            the sky's shape, and infinite where there is no value. Zero is a noiseless map.
        frequencies_ghz: one frequency, or those of a bandpass.
        fwhm_deg: of its Gaussian beam.
        weights: of the frequencies, equal by default. They are kept with a sum of one.
    """

    sky: NDArray
    sigma: NDArray
    frequencies_ghz: NDArray
    fwhm_deg: float = 0.0
    weights: NDArray = None  # type: ignore[assignment]

    def __post_init__(self) -> None:
        sky, sigma = nan_where_masked(self.sky), nan_where_masked(self.sigma)
        if sky.ndim != 2 or sky.shape != (3, 12 * math.isqrt(sky.shape[1] // 12) ** 2):
            raise InputError(f"an external map needs I, Q and U in HEALPix, not shape {sky.shape}")
        try:
            unknown = missing(sky) | missing(np.broadcast_to(sigma, sky.shape))
        except ValueError:
            raise InputError(f"noise of shape {sigma.shape} does not fit {sky.shape}") from None
        if (~unknown & (sigma < 0)).any() or not 0 <= self.fwhm_deg <= 180:
            raise InputError("an external map needs noise from zero up, and a FWHM in degrees")
        frequencies = np.array(self.frequencies_ghz, float).ravel()
        if not frequencies.size or not all(LOWEST_GHZ <= x <= HIGHEST_GHZ for x in frequencies):
            raise InputError(f"an external map's frequencies are in GHz, not {frequencies}")
        weights = np.ones_like(frequencies) if self.weights is None else np.ravel(self.weights)
        if weights.shape != frequencies.shape or not 0 < weights.sum() < np.inf:
            raise InputError("a bandpass needs a weight for each frequency, with a sum above zero")
        kept = {
            "sky": np.where(unknown, np.nan, sky),
            "sigma": np.where(unknown, np.inf, sigma),
            "frequencies_ghz": frequencies,
            "fwhm_deg": float(self.fwhm_deg),
            "weights": weights / weights.sum(),
        }
        for name, value in kept.items():
            object.__setattr__(self, name, value)

    @classmethod
    def of(cls, band: ExternalBand, sky: Any) -> Self:
        """A map that already has the bandpass and beam of `band`, which also states its noise."""
        frequencies, weights = bandpass(band)
        sigma = pixel_noise(band.noise_uk_arcmin, max(math.isqrt(np.size(sky) // 36), 1))
        return cls(sky, sigma, frequencies, band.fwhm_deg, weights)

    @property
    def nside(self) -> int:
        return math.isqrt(self.sky.shape[1] // 12)

    @property
    def frequency_ghz(self) -> float:
        """The mean over its bandpass."""
        return float(self.weights @ self.frequencies_ghz)

    def weight_per_ghz(self, frequency_ghz: float) -> float:
        """Its response to a line. A few frequencies stand for the top hat of the same variance."""
        order = np.argsort(self.frequencies_ghz)
        frequencies, weights = self.frequencies_ghz[order], self.weights[order]
        if len(frequencies) > TOP_HAT_NODES:
            density = weights / np.gradient(frequencies)
            return float(np.interp(frequency_ghz, frequencies, density, 0, 0))
        width = np.sqrt(12 * weights @ (frequencies - self.frequency_ghz) ** 2)
        return float(1 / width) if abs(frequency_ghz - self.frequency_ghz) < width / 2 else 0.0

    def with_noise(self, generator: np.random.Generator) -> Self:
        """With a draw of its noise added, for a simulation."""
        return replace(self, sky=self.sky + self.sigma * generator.normal(size=self.sky.shape))

    def arrays(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in fields(self)}

    def same_as(self, other: "ExternalMap") -> bool:
        pairs = zip(self.arrays().values(), other.arrays().values(), strict=True)
        return all(np.array_equal(ours, theirs, equal_nan=True) for ours, theirs in pairs)
