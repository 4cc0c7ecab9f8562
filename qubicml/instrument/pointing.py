"""Where the telescope looks, and how its plate stands, at every sample."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from qubicml.errors import InputError
from qubicml.settings import ScanSettings

# A step in time this many periods long, or backward, starts a new scan.
GAP_PERIODS = 1.5
ANGLES = ("azimuth", "elevation", "pitch", "angle_hwp")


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
        """`scan` gives the date, site and astrometry. The period is that of `time`."""
        from qubicml.instrument.astrometry import galactic_to_horizon, turn_to

        given = dict(
            zip((*ANGLES, "time"), (azimuth, elevation, pitch, angle_hwp, time), strict=True)
        )
        count = np.size(time)
        if not count:
            raise InputError("the pointing has no samples")
        for name, values in given.items():
            if np.shape(values) not in ((), (count,)):
                raise InputError(
                    f"{name} has shape {np.shape(values)}, but there are {count} times"
                )
            if bad := np.count_nonzero(~np.isfinite(values)):
                raise InputError(f"{name} has {bad} values that are not finite")
        arrays = {name: np.zeros(count) + values for name, values in given.items()}
        site = scan.latitude_deg, scan.longitude_deg
        to_horizon, velocity = galactic_to_horizon(
            scan.astrometry, scan.start, arrays["time"], *site
        )
        mount = turn_to(arrays["azimuth"], arrays["elevation"], arrays["pitch"])
        return cls(
            **arrays,
            period=_sampling_period(arrays["time"]) or scan.period_s,
            start=scan.start,
            latitude=scan.latitude_deg,
            longitude=scan.longitude_deg,
            astrometry=scan.astrometry,
            galactic_to_instrument=mount @ to_horizon,
            velocity=velocity,
        )

    def __len__(self) -> int:
        return len(self.time)

    def part(self, start: int, stop: int) -> Self:
        arrays = {name: x for name, x in vars(self).items() if isinstance(x, np.ndarray)}
        return replace(self, **{name: x[start:stop] for name, x in arrays.items()})  # type: ignore[arg-type]

    @cached_property
    def scan_starts(self) -> list[int]:
        """The first sample of each unbroken scan."""
        steps = np.diff(self.time) / self.period
        return [0, *(np.flatnonzero((steps > GAP_PERIODS) | (steps < 0)) + 1).tolist()]


def _sampling_period(time: NDArray) -> float | None:
    """The mean of the usual steps, which averages away the rounding of large times."""
    steps = np.diff(time)
    steps = steps[steps > 0]
    if not steps.size:
        return None
    return float(steps[steps <= GAP_PERIODS * np.quantile(steps, 0.5, method="lower")].mean())
