"""Models of a horn's beam, which serves as both the primary and the secondary beam.

Each is called with an angle θ from the axis in radians and a frequency in GHz.
"""

from typing import Literal

import numpy as np
from numpy.typing import NDArray

from qubicml.settings import Section

FWHM_PER_SIGMA = np.sqrt(8 * np.log(2))
# The horns have one mode below this frequency in GHz, and several above.
BETWEEN_BANDS = 185


class GaussianBeam(Section):
    """exp(−θ²/2σ²), with σ ∝ 1/ν within each band."""

    shape: Literal["gaussian"] = "gaussian"
    fwhm_150_deg: float = 13.0
    sigma_220_rad: float = 0.1009

    def sigma(self, frequency: float) -> float:
        if frequency < BETWEEN_BANDS:
            return np.radians(self.fwhm_150_deg) / FWHM_PER_SIGMA * 150 / frequency
        return self.sigma_220_rad * 220 / frequency

    def __call__(self, theta: NDArray, frequency: float) -> NDArray:
        return np.exp(-0.5 * (theta / self.sigma(frequency)) ** 2)

    def solid_angle(self, frequency: float) -> float:
        return 2 * np.pi * self.sigma(frequency) ** 2


class FittedBeam(Section):
    """Σ a [g((θ′ − z)/s) + g((θ′ + z)/s)], with g a unit Gaussian and θ′ = θ ν/ν_band."""

    shape: Literal["fitted_beam"] = "fitted_beam"
    terms: dict[int, list[list[float]]]  # for each band, rows of a, s and z
    solid_angles: dict[int, float]

    def __call__(self, theta: NDArray, frequency: float) -> NDArray:
        band = 150 if frequency < BETWEEN_BANDS else 220
        amplitude, width, offset = np.array(self.terms[band])
        scaled = theta[..., None] * frequency / band
        lobes = sum(np.exp(-0.5 * ((scaled + side * offset) / width) ** 2) for side in (-1, 1))
        return (amplitude * lobes).sum(-1)

    def solid_angle(self, frequency: float) -> float:
        band = 150 if frequency < BETWEEN_BANDS else 220
        return self.solid_angles[band] * (band / frequency) ** 2


class TabulatedBeam(Section):
    """Cubic splines through a table over angle and frequency."""

    shape: Literal["multi_freq"] = "multi_freq"
    angles: list[float]
    frequencies: list[float]
    values: list[list[float]]
    solid_angle_frequencies: list[float]
    solid_angles: list[float]

    def __call__(self, theta: NDArray, frequency: float) -> NDArray:
        from scipy.interpolate import RectBivariateSpline

        return RectBivariateSpline(self.angles, self.frequencies, self.values).ev(theta, frequency)

    def solid_angle(self, frequency: float) -> float:
        from scipy.interpolate import CubicSpline

        return float(CubicSpline(self.solid_angle_frequencies, self.solid_angles)(frequency))


Beam = GaussianBeam | FittedBeam | TabulatedBeam
