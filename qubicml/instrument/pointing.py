"""Where the telescope looks, and how its plate stands, at every sample."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from qubicml.errors import InputError
from qubicml.instrument.clock import GAP_PERIODS, sampling_period, steady_times
from qubicml.instrument.missing_angles import interpolate, is_continuous, row_numbers
from qubicml.instrument.pointing_checks import (
    check_horizon,
    require_degrees,
    require_resolved,
    start_of,
)
from qubicml.settings import ScanSettings
from qubicml.units import missing, nan_where_masked

ANGLES = "azimuth", "elevation", "pitch", "angle_hwp"


@dataclass(frozen=True, eq=False)
class Pointing:
    """Angles in degrees and times in seconds since `start` (UTC). Build one with `from_angles`."""

    azimuth: NDArray
    elevation: NDArray
    pitch: NDArray
    angle_hwp: NDArray
    time: NDArray
    period: float
    start: str
    latitude: float
    longitude: float
    astrometry: str
    galactic_to_instrument: NDArray  # (sample, 3, 3)
    velocity: NDArray  # (sample, 3): the observer's over c, on Galactic axes
    #: If there are any: the samples whose angles or time were interpolated, which get no weight;
    #: and those among them that stand for rows that were never recorded.
    interpolated: NDArray | None = None
    absent: NDArray | None = None
    #: Of the air, whose refraction the rotations hold.
    pressure_hpa: float = 0.0

    @classmethod
    def from_angles(
        cls,
        azimuth: Any,
        elevation: Any,
        angle_hwp: Any,
        time: Any,
        pitch: Any = 0.0,
        scan: ScanSettings = ScanSettings(),  # noqa: B008
    ) -> Self:
        """A pointing as it was recorded. `scan` gives the date, site and astrometry.

        The times are those of the steady clock behind the stamps, and the period is theirs. Values
        that are NaN or masked are interpolated, and so are rows that are absent from a scan: the
        result is then longer than `time`, and takes timelines of either length.
        """
        given = _columns(
            azimuth=azimuth, elevation=elevation, pitch=pitch, angle_hwp=angle_hwp, time=time
        )
        unknown, rows = np.isnan(list(given.values())).any(0), np.arange(np.size(time))
        whole = {name: interpolate(name, x, rows, len(rows)) for name, x in given.items()}
        direction = whole["azimuth"], whole["elevation"]
        require_resolved(whole["time"])
        require_degrees(*direction, given["angle_hwp"][~np.isnan(given["angle_hwp"])])
        check_horizon(whole["elevation"], is_continuous(*direction), recorded=True)
        scan = scan.model_copy(update={"start": start_of(whole["time"], scan)})

        given["time"] = time = steady_times(whole["time"])
        rows = row_numbers(time, sampling_period(time) or scan.period_s, *direction)
        count = rows[-1] + 1
        whole = {name: interpolate(name, x, rows, count) for name, x in given.items()}
        absent, guessed = np.ones((2, count), bool)
        absent[rows], guessed[rows] = False, unknown
        return replace(
            cls.from_exact(whole, scan),
            interpolated=guessed if guessed.any() else None,
            absent=absent if absent.any() else None,
        )

    @classmethod
    def from_exact(cls, columns: Mapping[str, NDArray], scan: ScanSettings) -> Self:
        """From the four angles and the time of every sample, as a simulation has them."""
        from qubicml.instrument.astrometry import galactic_to_horizon, turn_to, unrefracted

        site, time = (scan.latitude_deg, scan.longitude_deg), columns["time"]
        to_horizon, velocity = galactic_to_horizon(scan.astrometry, scan.start, time, *site)
        elevation = unrefracted(np.asarray(columns["elevation"]), scan.pressure_hpa)
        mount = turn_to(columns["azimuth"], elevation, columns["pitch"])
        return cls(
            **{name: np.asarray(x, dtype=float) for name, x in columns.items()},
            period=sampling_period(time) or scan.period_s,
            start=scan.start,
            latitude=scan.latitude_deg,
            longitude=scan.longitude_deg,
            astrometry=scan.astrometry,
            galactic_to_instrument=mount @ to_horizon,
            velocity=velocity,
            pressure_hpa=scan.pressure_hpa,
        )

    @property
    def recorded(self) -> NDArray:
        """The numbers of the samples that are not absent."""
        return np.arange(len(self)) if self.absent is None else np.flatnonzero(~self.absent)

    def __len__(self) -> int:
        return len(self.time)

    def part(self, start: int, stop: int) -> Self:
        arrays = {name: x for name, x in vars(self).items() if isinstance(x, np.ndarray)}
        return replace(self, **{name: x[start:stop] for name, x in arrays.items()})  # type: ignore[arg-type]

    def between(self, places: NDArray, period: float) -> Self:
        """At these `places` among the samples of a continuous scan, which need not be whole."""
        before = places.astype(int).clip(0, len(self) - 2)

        def mixed(name: str) -> NDArray:
            values = getattr(self, name)
            step = values[before + 1] - values[before]
            step = (step + 180) % 360 - 180 if name in ANGLES else step
            return values[before] + (step.T * (places - before)).T

        arrays: Any = {x: mixed(x) for x in (*ANGLES, "time", "galactic_to_instrument", "velocity")}
        left, _, right = np.linalg.svd(arrays["galactic_to_instrument"])
        arrays["galactic_to_instrument"] = left @ right  # the nearest rotation
        return replace(self, **arrays, period=period, interpolated=None, absent=None)

    @classmethod
    def joined(cls, parts: Sequence[Self]) -> Self:
        """Parts of one pointing, one after another."""
        names = [name for name, x in vars(parts[0]).items() if isinstance(x, np.ndarray)]
        arrays: Any = {name: np.concatenate([getattr(x, name) for x in parts]) for name in names}
        return replace(parts[0], **arrays)

    @cached_property
    def scan_starts(self) -> list[int]:
        """The first sample of each unbroken scan."""
        steps = np.diff(self.time) / self.period
        return [0, *(np.flatnonzero((steps > GAP_PERIODS) | (steps < 0)) + 1).tolist()]


def _columns(**given: Any) -> dict[str, NDArray]:
    """With a value for each time, which is NaN where it is missing."""
    if not (count := np.size(given["time"])):
        raise InputError("the pointing has no samples")
    columns = {}
    for name, values in given.items():
        if np.shape(values) not in ((), (count,)):
            raise InputError(f"{name} has shape {np.shape(values)}, but there are {count} times")
        column = np.zeros(count) + nan_where_masked(values)
        column[missing(column)] = np.nan
        if np.isnan(column).all():
            raise InputError(f"{name} has no value that is finite")
        columns[name] = column
    return columns
