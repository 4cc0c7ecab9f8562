"""What the telescope recorded in one run, on the clocks that it was recorded by."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from qubicml.instrument.clock import longest_pause

SATURATED_ADU = -4_194_175, 4_194_176
SHUNT_OVER_BIAS_RESISTOR = 1e-6
USUAL_BIAS_V, USUAL_FEEDBACK_OHM = 2.0, 1e5


class Series(NamedTuple):
    """Values at rising Unix times."""

    time: NDArray
    values: NDArray

    @classmethod
    def of(cls, time: NDArray, values: NDArray) -> Self | None:
        """Of the finite values, in order of time. None if there are not two."""
        known = np.isfinite(time) & np.isfinite(values)
        time, first = np.unique(time[known], return_index=True)
        return cls(time, values[known][first]) if len(time) > 1 else None

    def at(self, time: NDArray) -> NDArray:
        return np.interp(time, self.time, self.values)

    def angle_at(self, time: NDArray) -> NDArray:
        return np.interp(time, self.time, np.unwrap(self.values, period=360))

    def covers(self, time: NDArray) -> NDArray:
        """Whether each time lies between two readings with no pause between them."""
        steps = np.r_[np.inf, np.diff(self.time), np.inf]
        return steps[np.searchsorted(self.time, time)] <= longest_pause(float(np.median(steps)))


class Mount(NamedTuple):
    """Angles in degrees. `relative` says that the azimuth's zero is arbitrary."""

    kind: str
    azimuth: Series
    elevation: Series
    rotation: Series | None = None
    relative: bool = False


@dataclass(frozen=True, eq=False)
class Readout:
    """One ASIC. `detectors` has each channel's detector, or −1 if it is blind.

    `read(start, stop)` gives those rows as (channel, row) in the file's unit, and which of them are
    saturated or flagged. `watts` is the electrical power of one such unit.
    """

    asic: int
    time: NDArray
    detectors: NDArray
    read: Callable[[int, int], tuple[NDArray, NDArray]]
    watts: float


@dataclass(frozen=True, eq=False)
class Recording:
    """`plate` is the half-wave plate's position, from 1 to 7, and NaN where it is unknown.

    Each of the `faults` is above zero while its name holds. `notes` name what could not be read.
    """

    name: str
    readouts: list[Readout]
    mount: Mount | None
    plate: Series | None = None
    faults: dict[str, Series] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)


def watts_per_adu(bias_v: float = USUAL_BIAS_V, feedback_ohm: float = USUAL_FEEDBACK_OHM) -> float:
    """The current of one ADU, times the voltage that the shunt holds across a TES."""
    return 20 / 65535 / 128 / (52 * feedback_ohm) * SHUNT_OVER_BIAS_RESISTOR * bias_v


def unusable(adu: NDArray) -> NDArray:
    """Saturated, or not a number."""
    return ~((adu > SATURATED_ADU[0]) & (adu < SATURATED_ADU[1]))


def warm_bath(time: NDArray, kelvin: NDArray) -> Series | None:
    """Above 350 mK. Readings outside 0 to 0.5 K are the thermometer's own faults."""
    return Series.of(time, np.where((kelvin > 0) & (kelvin < 0.5), kelvin - 0.35, np.nan))


def closed_dome(time: NDArray, doors: NDArray) -> Series | None:
    """A door is open from 0 to 24, and reads far below zero when it gives no data."""
    return Series.of(time, np.fmax.reduce(np.where(doors >= 0, doors - 24, np.nan)))
