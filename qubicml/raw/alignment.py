"""A recording on one steady clock, which is the mount's.

Each tick takes the nearest sample of each ASIC, so values stay as they came and noise stays white.
"""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from qubicml.data.member import Member
from qubicml.data.observation import Observation
from qubicml.errors import InputError
from qubicml.instrument.acquisition import Acquisition
from qubicml.instrument.clock import longest_pause, sampling_period
from qubicml.instrument.pointing import Pointing
from qubicml.raw.recording import Mount, Recording
from qubicml.raw.wiring import BLIND, DETECTORS

PLATE_STEP_DEG, PLATE_POSITIONS = 15, np.arange(1, 8)
PLATE_MOVES_S = 1.0  # on either side of a change in its reading
# A turnaround is slower than this, in °/s over this many seconds, and than this share of a sweep.
TURNAROUND_SPEED, SPEED_WINDOW_S, TURNAROUND_SHARE = 0.1, 1.0, 0.3
# What holds for more than this share of a run is not flagged, since nothing would be left.
MOST_FLAGGED = 0.9
OUTSIDE = "the mount has no reading"


@dataclass(frozen=True, eq=False)
class Aligned:
    """`lags` has the seconds by which each read-out's stamps run ahead of the mount's, `watts` the
    power of each detector's unit, and `offsets` what is added to the azimuth, elevation and pitch.
    """

    recording: Recording
    lags: NDArray
    watts: NDArray
    offsets: tuple[float, float, float] = (0, 0, 0)

    @property
    def mount(self) -> Mount:
        if self.recording.mount is None:
            missing = (
                f"{self.recording.name}: no pointing could be read from POINTING.dat, from AZ.dat "
                "and EL.dat, or from the housekeeping"
            )
            raise InputError("; ".join([missing, *self.recording.notes]))
        return self.recording.mount

    @cached_property
    def period(self) -> float:
        first = self.recording.readouts[0]
        if not (period := sampling_period(first.time)):
            raise InputError(f"{self.recording.name}: the clock of ASIC {first.asic} stands still")
        return period

    @cached_property
    def _stamps(self) -> list[NDArray]:
        return [x.time - lag for x, lag in zip(self.recording.readouts, self.lags, strict=True)]

    @cached_property
    def time(self) -> NDArray:
        """The Unix time of each tick. A pause of every ASIC has none."""
        origin = self._stamps[0][0]
        ticks = np.unique(np.rint((np.hstack(self._stamps) - origin) / self.period))
        pauses = np.flatnonzero(np.diff(ticks) * self.period > longest_pause(self.period)) + 1
        runs = [np.arange(run[0], run[-1] + 1) for run in np.split(ticks, pauses)]
        return origin + self.period * np.hstack(runs)

    @property
    def scans(self) -> list[tuple[int, int]]:
        """The start and the stop of each unbroken stretch."""
        edges = (np.flatnonzero(np.diff(self.time) > 1.5 * self.period) + 1).tolist()
        return list(zip([0, *edges], [*edges, len(self.time)], strict=True))

    @cached_property
    def _rows(self) -> list[NDArray]:
        """For each read-out, the row that each tick takes, or −1."""
        found = []
        for stamps in self._stamps:
            places = np.searchsorted(self.time, stamps - 0.5001 * self.period)
            found.append(np.full(len(self.time), -1))
            found[-1][places.clip(max=len(self.time) - 1)] = np.arange(len(stamps))
        return found

    @property
    def lags_as_taken(self) -> NDArray:
        """The `lags`, with what taking the nearest sample adds to each on average."""
        pairs = zip(self._stamps, self._rows, strict=True)
        return self.lags + [
            np.mean((stamps[rows] - self.time)[rows >= 0]) for stamps, rows in pairs
        ]

    @cached_property
    def _plate(self) -> tuple[NDArray, NDArray]:
        """Its angle at each tick, and whether it is moving or unknown."""
        plate, time = self.recording.plate, self.time
        if plate is None or not (sound := np.isin(plate.values, PLATE_POSITIONS)).any():
            return np.zeros(len(time)), np.zeros(len(time), bool)
        last = (np.searchsorted(plate.time[sound], time, "right") - 1).clip(0)
        changes = np.r_[0, ((np.diff(plate.values) != 0) | ~sound[1:]).cumsum()]
        around = (np.interp(time + x * PLATE_MOVES_S, plate.time, changes) for x in (-1, 1))
        return PLATE_STEP_DEG * (plate.values[sound][last] - 1), np.not_equal(*around)

    @cached_property
    def conditions(self) -> dict[str, NDArray]:
        """By cause, the ticks that are of no use to any detector."""
        mount, time = self.mount, self.time
        before, after = (mount.azimuth.angle_at(time + x * SPEED_WINDOW_S / 2) for x in (-1, 1))
        speed = np.abs(after - before) / SPEED_WINDOW_S
        sweep = np.quantile(speed, 0.9)
        slowest = min(TURNAROUND_SPEED, TURNAROUND_SHARE * sweep) * (sweep > TURNAROUND_SPEED / 2)
        known = mount.azimuth.covers(time) & mount.elevation.covers(time)
        if not known.any():
            late = mount.azimuth.time[0] - time[0]
            raise InputError(
                f"{self.recording.name}: the mount's readings begin {late:+.0f} s from the "
                "timelines, and do not overlap them: state raw.lag_s if a clock was wrong"
            )
        found = {
            OUTSIDE: ~known,
            "the mount turns around": (speed < slowest) & known,
            "the half-wave plate moves": self._plate[1],
        }
        found |= {name: x.at(time) > 0 for name, x in self.recording.faults.items()}
        return {name: ticks for name, ticks in found.items() if ticks.any()}

    def ignores(self, cause: str) -> bool:
        return cause != OUTSIDE and bool(self.conditions[cause].mean() > MOST_FLAGGED)

    @cached_property
    def _flagged(self) -> NDArray:
        flagged = [x for cause, x in self.conditions.items() if not self.ignores(cause)]
        return np.any([np.zeros(len(self.time), bool), *flagged], 0)

    def read(self, start: int, stop: int) -> tuple[NDArray, NDArray]:
        """Timelines in W and their flags, as (1, detector, tick). A lost sample is zero."""
        tod = np.zeros((DETECTORS, stop - start), np.float32)
        flags = np.ones(tod.shape, bool)
        for readout, every in zip(self.recording.readouts, self._rows, strict=True):
            rows, wired = every[start:stop], readout.detectors != BLIND
            if (rows < 0).all():
                continue
            low, detectors = rows[rows >= 0].min(), readout.detectors[wired]
            values, bad = (
                x[wired].take((rows - low).clip(0), 1) for x in readout.read(low, rows.max() + 1)
            )
            bad |= rows < 0
            tod[detectors] = np.where(bad, 0, values) * self.watts[detectors, None].astype("f4")
            flags[detectors] = bad
        flags |= self._flagged[start:stop]
        flags[self.watts == 0] = True
        return tod[None], flags[None]

    @cached_property
    def angles(self) -> dict[str, NDArray]:
        """The columns of its pointing."""
        mount, time = self.mount, self.time
        pitch = mount.rotation.angle_at(time) if mount.rotation else np.zeros(len(time))
        return {
            "azimuth": (mount.azimuth.angle_at(time) + self.offsets[0]) % 360,
            "elevation": mount.elevation.at(time) + self.offsets[1],
            "pitch": pitch + self.offsets[2],
            "angle_hwp": self._plate[0],
            "time": time,
        }

    def pointing(self, model: Acquisition, start: int, stop: int) -> Pointing:
        columns = {name: x[start:stop] for name, x in self.angles.items()}
        return replace(Pointing.from_exact(columns, model.settings.scan), period=self.period)

    def member(self, model: Acquisition) -> Member:
        def acquisition(start: int, stop: int) -> Acquisition:
            return model.with_pointing(self.pointing(model, start, stop))

        bare = Member.of(Observation.of_scan(model), self.recording.name)
        shape = 1, DETECTORS, len(self.time)
        return replace(bare, tod_shape=shape, acquisition=acquisition, read=self.read)
