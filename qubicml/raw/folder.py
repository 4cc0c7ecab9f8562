"""A QubicStudio folder. A file that is missing, empty or cut is named, and the rest is kept."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from qubicml.errors import InputError, reading
from qubicml.raw import stamps
from qubicml.raw.mount_files import read_axis, read_packets
from qubicml.raw.recording import (
    USUAL_BIAS_V,
    Mount,
    Readout,
    Recording,
    Series,
    closed_dome,
    unusable,
    warm_bath,
    watts_per_adu,
)
from qubicml.raw.tables import Table, tables_in
from qubicml.raw.wiring import CHANNELS, WIRING

PIXELS = [f"pixel{tes}" for tes in range(1, CHANNELS + 1)]
# Between these Unix times ASIC 2's pulse was in antiphase. qubicpack moves its marks by so many
# rows, and reads the date as many rows later again.
ANTIPHASE_S, ANTIPHASE_ROWS = (1_676_567_174, 1_772_649_060), 10
# The channels of EXTERN_HK that held the azimuth, elevation and rotation, before and from 2026-06.
RELABELLED_S = 1_780_272_000
SPARE_CHANNELS = (6, 7, 3), (3, 4, 5)
DEGREES_PER_COUNT = 360 / 65536  # of the laboratory's mount


def read_folder(path: Path) -> Recording:
    folder = _Folder(path)
    readouts = [x for asic in range(1, len(WIRING) + 1) if (x := folder.readout(asic))]
    if not readouts:
        raise InputError("; ".join([f"{path}: no timelines could be read", *folder.notes]))
    faults = {"the bath is above 350 mK": folder.bath(), "the dome is closed": folder.dome()}
    plate = folder.housekeeping("intern", "HWP-Position")
    return Recording(
        str(path),
        readouts,
        folder.mount(),
        Series.of(plate[0], plate[1]) if plate is not None else None,
        {name: series for name, series in faults.items() if series},
        folder.notes,
    )


class _Folder:
    def __init__(self, path: Path) -> None:
        self.path, self.notes = path, list[str]()
        self._tables: dict[str, list[Table]] = {}

    def attempt(self, path: Path, read: Callable[[Path, list[str]], Any]) -> Any:
        """What `read` makes of a file. One that cannot be read is named, and gives None."""
        try:
            with reading(path, "a QubicStudio file"):
                if not path.stat().st_size:
                    raise InputError("it is empty")
                return read(path, self.notes)
        except InputError as error:
            self.notes.append(str(error))
            return None

    def tables(self, pattern: str, *needed: str) -> list[Table]:
        """Those with rows and the `needed` columns, in the order of their files' names."""

        def keep(path: Path, notes: list[str]) -> None:
            for table in tables_in(path):
                table.read(needed, 0, 0)
                if not table.stated_rows:
                    notes.append(f"{path}: it has no rows")
                elif table.rows < table.stated_rows:
                    notes.append(
                        f"{path}: it is cut after {table.rows} of {table.stated_rows} rows"
                    )
                self._tables[pattern] += [table] * (table.rows > 0)

        if pattern not in self._tables:
            self._tables[pattern] = []
            for path in sorted(self.path.glob(pattern)):
                self.attempt(path, keep)
        return self._tables[pattern]

    def readout(self, asic: int) -> Readout | None:
        pattern = f"Sums/science-asic{asic}-*.fits"
        tables = self.tables(pattern, *PIXELS)
        if sum(table.rows for table in tables) < 2:
            self.notes.append(f"{self.path / pattern}: missing, so ASIC {asic} is left out")
            return None
        counted = ["CN"] * all("CN" in table for table in tables)
        columns = np.hstack([table.read(table.names[:3] + counted) for table in tables])
        computer, gps, pps = columns[0] / 1000, columns[1] / 1000, columns[2]
        ticks = stamps.ticks_of(columns[3] if counted else None, 128, computer)
        if lost := int(ticks[-1]) + 1 - len(ticks):
            self.notes.append(f"{self.path}: ASIC {asic} lost {lost} samples")
        later = ANTIPHASE_ROWS * (asic == 2 and ANTIPHASE_S[0] <= gps[-1] < ANTIPHASE_S[1])
        marks = np.flatnonzero(np.diff(pps)) + 1 + later
        watts, nominal_period = self.configuration(asic)
        time = stamps.gps_times(ticks, marks, gps, later)
        if time is None:
            self.notes.append(f"{self.path}: ASIC {asic} has no GPS, so the computer times it")
            time = stamps.computer_times(ticks, computer, nominal_period)
        return Readout(asic, time, WIRING[asic - 1], partial(_read_rows, tables), watts)

    def configuration(self, asic: int) -> tuple[float, float]:
        """The watts of an ADU and the nominal period, by the last row."""
        pattern, names = "Hks/conf-asics-*.fits", ["TESOffset", "Relays state", "nsample"]
        tables = self.tables(pattern, *names)
        rows = [x.read(names) for x in tables if x.header.get("ASIC_NUM") == asic]
        if not rows:
            self.notes.append(
                f"{self.path / pattern}: missing for ASIC {asic}, so 2 V and 100 kΩ are assumed"
            )
            return watts_per_adu(), 128 * 100 / 2e6
        bias, relays, points = np.hstack(rows)
        feedback = np.where(relays // 2 % 2, 1e5, 1e4)
        if np.ptp(bias) or np.ptp(feedback) or np.ptp(points):
            self.notes.append(f"{self.path}: ASIC {asic}'s settings changed; the last are used")
        return watts_per_adu(abs(bias[-1]) or USUAL_BIAS_V, feedback[-1]), 128 * points[-1] / 2e6

    def housekeeping(self, kind: str, *names: str) -> NDArray | None:
        """The Unix times and then the columns, if the folder has them."""
        tables = self.tables(f"Hks/hk-{kind}-*.fits")
        tables = [table for table in tables if all(name in table for name in names)]
        parts = [np.vstack([_times_of(table), table.read(names)]) for table in tables]
        return np.hstack(parts) if parts else None

    def mount(self) -> Mount | None:
        """From the first of the four kinds of record that holds a pointing."""
        kinds: list[Callable[[], Mount | None]] = [self._packets, self._laboratory, self._axes]
        mounts = (kind() for kind in [*kinds, self._spare_channels])
        still = None
        for mount in filter(None, mounts):
            # The columns of a mount that is no longer there may still be written, as constants.
            if np.ptp(mount.azimuth.values) or np.ptp(mount.elevation.values):
                return mount
            still = still or mount
        return still

    def _mount_file(self, name: str, read: Callable) -> Any:
        path = self.path / "Hks" / name
        return self.attempt(path, read) if path.exists() else None

    def _packets(self) -> Mount | None:
        return self._mount_file("POINTING.dat", read_packets)

    def _axes(self) -> Mount | None:
        axes = [self._mount_file(f"{name}.dat", read_axis) for name in ("AZ", "EL", "RO")]
        if any(axes[:2]) and not all(axes[:2]):
            self.notes.append(f"{self.path}/Hks/{'EL' if axes[0] else 'AZ'}.dat: missing")
        return _mount("AZ.dat and EL.dat", axes)

    def _laboratory(self) -> Mount | None:
        if (found := self.housekeeping("intern", "Platform-Azimut", "Platform-Elevation")) is None:
            return None
        counts = found[1:] % 65536 - np.array([[32768], [10131.591]])
        axes = [Series.of(found[0], x * DEGREES_PER_COUNT) for x in counts]
        return _mount("the laboratory's mount", [*axes, None], relative=True)

    def _spare_channels(self) -> Mount | None:
        if (clock := self.housekeeping("extern")) is None:
            return None
        channels = SPARE_CHANNELS[int(clock[0, 0] >= RELABELLED_S)]
        found = [self.housekeeping("extern", f"Pressure_{number}") for number in channels]
        return _mount("EXTERN_HK", [x if x is None else Series.of(*x) for x in found])

    def bath(self) -> Series | None:
        """By the best thermometer that gives readings."""
        sensors = ("MMR", "MMR3_CH2_R"), ("MGC", "MGC3_PID_0_Mes"), ("extern", "AVS47_1_CH2")
        for kind, name in sensors:
            if (found := self.housekeeping(kind, name)) is not None:
                time, values = found
                if kind == "MMR":
                    with np.errstate(divide="ignore", invalid="ignore"):
                        values = 31.18887 / np.log(values / 8.44521) ** 2
                if series := warm_bath(time, values):
                    return series
        return None

    def dome(self) -> Series | None:
        found = self.housekeeping("extern", "Temp_18", "Temp_19")
        return None if found is None else closed_dome(found[0], found[1:])


def _mount(kind: str, axes: list, relative: bool = False) -> Mount | None:
    return Mount(kind, axes[0], axes[1], axes[2], relative) if axes[0] and axes[1] else None


def _times_of(table: Table) -> NDArray:
    """Of housekeeping: by GPS, or else by the clock of what measured it, or else the computer's."""
    computer, gps = table.read(table.names[:2]) / 1000
    if "Platform-PPS" in table and table.rows > 1:
        counter = table.read(["Platform-acqCount"])[0] if "Platform-acqCount" in table else None
        marks = np.flatnonzero(np.diff(table.read(["Platform-PPS"])[0]) > 0) + 1
        time = stamps.gps_times(stamps.ticks_of(counter, 65536, computer), marks, gps)
        if time is not None:
            return time
    for name in ("RaspberryDate", "timestamp"):
        if name in table:
            time = table.read([name])[0]
            if time.max() > 1e10:  # the bits of a float64, stored as an integer
                time = table.read([name], dtype=np.int64)[0].view(float)
            if time.min() > stamps.EARLIEST_GPS_S:
                return time
    return computer


def _read_rows(tables: list[Table], start: int, stop: int) -> tuple[NDArray, NDArray]:
    """In float32, which holds every value below saturation exactly."""
    parts, first = [], 0
    for table in tables:
        low, high = np.clip([start - first, stop - first], 0, table.rows).tolist()
        if low < high:
            with reading(table.path, "a QubicStudio file"):
                parts.append(table.read(PIXELS, low, high, np.float32))
        first += table.rows
    adu = parts[0] if len(parts) == 1 else np.hstack(parts)
    return adu, unusable(adu)
