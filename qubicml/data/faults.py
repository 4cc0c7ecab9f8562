"""The faults of real detectors, for simulated timelines."""

from itertools import pairwise

import numpy as np
from numpy.polynomial.legendre import legval
from numpy.typing import NDArray

from qubicml.data.noise import NoiseModel
from qubicml.instrument.acquisition import Acquisition
from qubicml.settings import FaultSettings

BROKEN = ("dead", "stuck", "saturated", "noisy", "inverted", "miscalibrated")
DRIFT_CYCLES = 1.5  # the most that a drift goes through in one scan
PICKUP_DEGREE = 3
TAIL_TIMES = 25  # the time constants over which a glitch is followed
SATURATED_SHARE = 0.3  # of a saturated detector's samples


class Faults:
    """One draw of the settings' `[faults]`. `broken` marks the detectors that have each."""

    def __init__(self, acquisition: Acquisition, seed: int) -> None:
        self.settings, self.pointing = acquisition.settings.faults, acquisition.pointing
        self.edges = acquisition.timeline_space.scan_edges(self.pointing.scan_starts)
        self.sigma, self.tau = NoiseModel.of(acquisition).sigma, acquisition.constants["tau"].mean()
        self.seed, shape = seed, self.sigma.shape
        order = np.random.default_rng([seed, 1]).permutation(self.sigma.size).reshape(shape)
        counts = [np.ceil(getattr(self.settings, name) * order.size) for name in BROKEN]
        bounds = pairwise(np.cumsum([0, *counts]))
        self.broken = {
            name: (order >= low) & (order < high)
            for name, (low, high) in zip(BROKEN, bounds, strict=True)
        }

    def spoil(self, tod: NDArray, plane: int, first: int = 0) -> NDArray:
        """Changes the timelines (detector, sample) of a focal plane's detectors from `first` on."""
        if self.settings != FaultSettings():
            for detector, row in enumerate(tod, first):
                row[:] = self._spoiled(row.astype(float), (plane, detector))
        return tod

    def _spoiled(self, row: NDArray, at: tuple[int, int]) -> NDArray:
        # Each detector has a stream of its own, so the result does not depend on the blocks.
        random, settings = np.random.default_rng([self.seed, 2, *at]), self.settings
        sigma, has = self.sigma[at], {name for name in BROKEN if self.broken[name][at]}
        row *= -1 if "inverted" in has else settings.gain_factor if "miscalibrated" in has else 1
        for start, stop in pairwise(self.edges):
            row[start:stop] += sigma * self._baseline(random, self.pointing.azimuth[start:stop])
            row[start:stop] += sigma * self._events(random, stop - start)
        if "noisy" in has:
            row += sigma * settings.noise_factor * random.standard_normal(len(row))
        if "saturated" in has:
            row = row.clip(max=np.quantile(row, 1 - SATURATED_SHARE))
        if "stuck" in has:
            since = random.integers(len(row))
            row[since:] = row[since]
        return row * ("dead" not in has)

    def _baseline(self, random: np.random.Generator, azimuth: NDArray) -> NDArray:
        """An offset, a slow wave in time, and a cubic in azimuth, in units of σ."""
        settings, time = self.settings, np.linspace(0, 1, len(azimuth))
        phase = 2 * np.pi * (random.uniform(0, DRIFT_CYCLES) * time + random.random())
        azimuth = np.unwrap(azimuth, period=360)
        across = 2 * (azimuth - azimuth.min()) / (np.ptp(azimuth) or 1) - 1
        pickup = legval(across, [0, *random.standard_normal(PICKUP_DEGREE)])
        offset, drift = random.standard_normal(2) * [settings.offset, settings.drift]
        return offset + drift * 2**0.5 * np.sin(phase) + settings.sweep_synchronous * pickup

    def _events(self, random: np.random.Generator, samples: int) -> NDArray:
        """Glitches that decay with the time constant, and lasting jumps, in units of σ."""
        settings, added = self.settings, np.zeros(samples)
        lag = max(self.tau / self.pointing.period, 1e-3)
        tail = np.exp(-np.arange(np.ceil(TAIL_TIMES * lag)) / lag)
        for place in random.integers(samples, size=random.poisson(settings.glitches)):
            height = settings.glitch_height ** random.random()
            added[place : place + len(tail)] += height * tail[: samples - place]
        for place in random.integers(samples, size=random.poisson(settings.jumps)):
            added[place:] += settings.jump_height * random.standard_normal()
        return added
