"""The detectors' relative gains, from the atmosphere that they share and from a bright source."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from qubicml.instrument.acquisition import Acquisition
from qubicml.instrument.bright_source import sub_band_responses
from qubicml.sources.fit import Residuals, Weigh

ROUNDS = 3
SPREAD = 0.5  # of the gains, before anything is measured
# A detector is dead if its gain is under this, and so many standard deviations below one.
LEAST_GAIN, SURE = 0.2, 6
WELL_MEASURED = 0.1


class Gains(NamedTuple):
    """A value and its error for each detector. The error is infinite where nothing is known."""

    value: NDArray
    error: NDArray

    def over(self, factor: NDArray | float) -> "Gains":
        return Gains(self.value / factor, self.error / np.abs(factor))

    @property
    def sure(self) -> NDArray:
        return self.error < WELL_MEASURED * np.abs(self.value)

    def relative(self) -> "Gains":
        """With a median of one. They are unknown if hardly any is well measured."""
        if self.sure.sum() < 3:
            return Gains(np.ones(len(self.value)), np.full(len(self.value), np.inf))
        return self.over(float(np.median(self.value[self.sure])))

    @property
    def dead(self) -> NDArray:
        return (np.abs(self.value) < LEAST_GAIN) & (1 - self.value > SURE * self.error)


def _regressed(values: NDArray, shapes: NDArray, weigh: Weigh) -> Gains:
    """Each row's amount of its own shape."""
    strength = np.einsum("dt,dt->d", weigh(shapes), shapes).clip(1e-300)
    amounts = np.einsum("dt,dt->d", weigh(values), shapes) / strength
    return Gains(amounts * (strength > 1e-6), np.where(strength > 1e-6, strength**-0.5, np.inf))


def couplings(residuals: Residuals) -> Gains:
    """Each detector's response to the common mode, which is the mean of all the others."""
    noise, rest, valid = residuals.noise, residuals.rest.astype(float), residuals.valid
    own = residuals.weights(replace(noise, common_knee=0 * noise.common_knee))
    found = Gains(np.ones(len(rest)), np.zeros(len(rest)))
    for _ in range(ROUNDS):
        weight = (found.value / noise.sigma.ravel() ** 2)[:, None]
        sums, counts = weight * rest, weight * found.value[:, None] * valid
        others = (sums.sum(0) - sums) / (counts.sum(0) - counts).clip(1e-300)
        found = _regressed(rest, others * valid, own).relative()
    return found


def from_atmosphere(coupled: Gains, acquisition: Acquisition) -> Gains:
    """The atmosphere fills the beam, so a coupling is a gain times the response to a uniform sky.

    If the couplings scatter less as they are, the common mode has not come through the beam.
    """
    uniform = sub_band_responses(acquisition).sum(0).ravel()
    return min(coupled.over(uniform).relative(), coupled, key=_scatter)


def _scatter(gains: Gains) -> float:
    return (
        float(np.median(np.abs(np.log(np.abs(gains.value[gains.sure]))))) if any(gains.sure) else 0
    )


def from_source(residuals: Residuals, signal: NDArray, gains: NDArray, weigh: Weigh) -> Gains:
    """Given the `signal` for gains of one, and the `gains` with which it was taken out."""
    change = _regressed(residuals.tod - gains[:, None] * signal, signal, weigh)
    return Gains(gains + change.value, change.error)


def combined(air: Gains, source: Gains | None) -> Gains:
    """The source's gains are those that its map needs. The atmosphere's count as far as the two
    agree, and stand in for the detectors that hardly saw it.
    """
    weights, sums = np.full(len(air.value), SPREAD**-2), np.full(len(air.value), SPREAD**-2)
    if source is not None and (both := air.sure & source.sure).sum() >= 3:
        air = air.over(float(np.median(air.value[both] / source.value[both])))
        variance = (1.48 * np.median(np.abs(air.value - source.value)[both])) ** 2
        excess = variance - np.median((air.error**2 + source.error**2)[both])
        air = Gains(air.value, np.sqrt(air.error**2 + max(excess, 0)))
    for gains in filter(None, (air, source)):
        weights, sums = weights + gains.error**-2, sums + gains.value * gains.error**-2
    return Gains(sums / weights, weights**-0.5)
