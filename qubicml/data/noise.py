"""The noise of the timelines, and draws from it."""

from collections.abc import Iterator
from dataclasses import dataclass, fields, replace
from functools import partial
from itertools import pairwise
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from operators.backends.cpu.threads import in_threads
from operators.noise.correlated import CorrelatedWeights, red_spectrum
from operators.noise.white import WhiteWeights
from qubicml.errors import InputError
from qubicml.instrument.acquisition import Acquisition
from qubicml.instrument.photon_noise import photon_nep

DETECTOR_NEP = {"FI": 4.7e-17, "TD": 2.05e-16}  # W/√Hz
SECONDS_PER_YEAR = 365.25 * 86400


@dataclass(frozen=True, eq=False)
class NoiseModel:
    """The cross-spectrum of detectors d and e on one focal plane, as a variance for each sample:

        σ_d² (1 + (knee/f)^slope) δ_de + c_d c_e (common_knee/f)^common_slope

    `sigma` and the `coupling` c are in W and the knees in Hz. The common mode's knee and slope are
    (focal plane,), and the rest (focal plane, detector).
    """

    sigma: NDArray
    knee: NDArray
    slope: NDArray
    coupling: NDArray
    common_knee: NDArray
    common_slope: NDArray

    @classmethod
    def of(cls, acquisition: Acquisition) -> Self:
        """From the settings: σ = NEP/√(2Δt), times √(NΔt/duration) if the scan stands for years."""
        settings, instrument = acquisition.settings, acquisition.instrument
        noise, period = settings.noise, acquisition.pointing.period
        nep = (
            DETECTOR_NEP[settings.instrument.config]
            if noise.detector_nep is None
            else noise.detector_nep
        )
        detector = instrument.for_each_detector(nep, "the detector NEP") ** 2
        variance = np.zeros(acquisition.tod_shape[:2])
        for place, band in enumerate(settings.instrument.bands_ghz):
            # Two bands on one focal plane share its detectors, whose noise counts once.
            own = detector if place < len(variance) else 0
            factor = noise.photon_factor_220 if band == 220 else noise.photon_factor_150
            photon = (factor * photon_nep(instrument, band)) ** 2 if noise.photon else 0
            share = share_of_survey(acquisition, band)
            variance[place % len(variance)] += (own + photon) / (2 * period) * share
        sigma = np.sqrt(variance)
        return cls(
            sigma=sigma,
            knee=np.full_like(sigma, noise.knee_hz),
            slope=np.full_like(sigma, noise.slope),
            coupling=np.median(sigma, axis=1, keepdims=True) * np.ones_like(sigma),
            common_knee=np.full(len(sigma), noise.common_knee_hz),
            common_slope=np.full(len(sigma), noise.common_slope),
        )

    def arrays(self) -> dict[str, NDArray]:
        return {field.name: getattr(self, field.name) for field in fields(self)}

    def __eq__(self, other: object) -> bool:
        return isinstance(other, NoiseModel) and all(
            map(np.array_equal, self.arrays().values(), other.arrays().values())
        )

    @property
    def correlated(self) -> bool:
        return bool(self.knee.any() or self.common_knee.any())

    def white(self) -> "NoiseModel":
        """Without the drifts and the common mode."""
        return NoiseModel(
            **self.arrays() | {"knee": 0 * self.knee, "common_knee": 0 * self.common_knee}
        )

    def with_white_level(self, sigma: NDArray) -> "NoiseModel":
        """With the same drifts and common mode, in W, above another white level."""
        return replace(self, sigma=sigma, knee=self.knee * (self.sigma / sigma) ** (2 / self.slope))

    def weights(self, acquisition: Acquisition, valid: NDArray | None = None) -> WhiteWeights:
        """W = N⁻¹, without the samples that are not `valid`. Zero noise gives uniform weights."""
        space = acquisition.timeline_space
        if not self.sigma.any():
            return WhiteWeights(space, valid=valid)
        if not self.sigma.all():
            raise InputError(
                "the noise is zero for some detectors only, which no weights can express"
            )
        if not self.correlated:
            return WhiteWeights(space, self.sigma, valid)
        timing = {"period": acquisition.pointing.period, "starts": acquisition.pointing.scan_starts}
        return CorrelatedWeights(space, valid=valid, **self.arrays(), **timing)  # type: ignore[arg-type]

    def draw(self, acquisition: Acquisition, seed: Any = None) -> NDArray:
        """Noise in W as (focal plane, detector, sample), in float32. Scans are independent."""
        detectors = acquisition.tod_shape[1]
        return np.array([values for _, values in self.blocks(acquisition, seed, detectors)])

    def blocks(
        self, acquisition: Acquisition, seed: Any, rows: int
    ) -> Iterator[tuple[tuple, NDArray]]:
        """The same noise for `rows` detectors at a time, each with its place in the timelines."""
        edges = acquisition.timeline_space.scan_edges(acquisition.pointing.scan_starts)
        period, (planes, detectors, samples) = acquisition.pointing.period, acquisition.tod_shape

        def red(generator: np.random.Generator, knee: float, slope: float) -> NDArray | float:
            scans = (_red_noise(generator, b - a, period, knee, slope) for a, b in pairwise(edges))
            return np.concatenate(list(scans)) if knee else 0.0

        def fill(own: NDArray, plane: int, streams: list, common: Any, out: NDArray) -> None:
            for row in own:
                at, white = (plane, row), streams[row].standard_normal(samples, np.float32)
                drifting = white + red(streams[row], self.knee[at], self.slope[at])
                out[row % rows] = self.sigma[at] * drifting + self.coupling[at] * common

        # Each detector has a stream of its own, so the result depends on neither threads nor rows.
        for plane, generator in enumerate(np.random.default_rng(seed).spawn(planes)):
            streams = generator.spawn(detectors)
            common = red(generator, self.common_knee[plane], self.common_slope[plane])
            for first in range(0, detectors, rows):
                block = np.arange(first, min(first + rows, detectors))
                out = np.empty((len(block), samples), np.float32)
                in_threads(
                    partial(fill, plane=plane, streams=streams, common=common, out=out), block
                )
                yield (plane, slice(first, first + rows)), out


def share_of_survey(acquisition: Acquisition, band: int = 150) -> float:
    """The scan's duration over the years that it stands for, by which variances are multiplied."""
    noise, pointing = acquisition.settings.noise, acquisition.pointing
    years = (noise.years_220 if band == 220 else None) or noise.years
    return len(pointing) * pointing.period / (years * SECONDS_PER_YEAR) if years else 1


def stated_noise(acquisition: Acquisition) -> NoiseModel | None:
    """What an observation with these settings states: none if it is to be estimated."""
    return None if acquisition.settings.noise.estimate else NoiseModel.of(acquisition)


def _red_noise(
    generator: np.random.Generator, samples: int, period: float, knee: float, slope: float
) -> NDArray:
    """Half of a periodic draw, so that the scan's end is not tied to its start."""
    from scipy import fft

    length = fft.next_fast_len(2 * samples, real=True)
    power = red_spectrum(fft.rfftfreq(length, period), knee, slope, samples * period)
    return fft.irfft(fft.rfft(generator.standard_normal(length)) * np.sqrt(power), length)[:samples]
