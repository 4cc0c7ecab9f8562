"""The files of the site's mount, which are not FITS. Their text is parsed, never evaluated."""

import re
from pathlib import Path

import numpy as np

from qubicml.errors import InputError
from qubicml.raw.recording import Mount, Series

AZIMUTH_ZERO_DEG, ELEVATION_ZERO_DEG = 9.0, 49.935
AXIS_RECORD = np.dtype([("mark", "u1"), ("time", "<f8"), ("degrees", "<f8")])

_NUMBER = rb" *([-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?) *"
_RECEIVED, _SENT = re.compile(b"RX" + _NUMBER + b"XR"), re.compile(_NUMBER + b":")
# The azimuth is its resolver's position, and the others are their encoders'.
_AXES = [
    re.compile(b"\n" + name + b"(?::[^:\n]*){%d}:" % skipped + _NUMBER + b":")
    for name, skipped in ((b"AZ", 2), (b"EL", 3), (b"RO", 3))
]


def read_packets(path: Path, notes: list[str]) -> Mount:
    """POINTING.dat. Packets are timed by their reception, where that is recorded."""
    packets = path.read_bytes().split(b"\xaa\xaa")[1:]
    received = any(packet.startswith(b"RX") for packet in packets)
    clock, rows = _RECEIVED if received else _SENT, []
    for packet in packets:
        found = [clock.match(packet), *(axis.search(packet) for axis in _AXES)]
        if all(found[:3]) and packet.count(b"\n") >= 4:
            rows.append([float(match[1]) if match else np.nan for match in found])
    time, azimuth, elevation, rotation = np.reshape(rows, (-1, 4)).T
    time = time if received else time / 1000
    across = Series.of(time, azimuth + AZIMUTH_ZERO_DEG)
    up = Series.of(time, elevation + ELEVATION_ZERO_DEG)
    if not (across and up):
        raise InputError("it holds no two whole packets")
    if lost := len(packets) - len(rows):
        notes.append(f"{path}: {lost} of {len(packets)} packets are cut or garbled")
    return Mount(path.name, across, up, Series.of(time, rotation))


def read_axis(path: Path, notes: list[str]) -> Series:
    """AZ.dat, EL.dat or RO.dat."""
    count, extra = divmod(path.stat().st_size, AXIS_RECORD.itemsize)
    records = np.fromfile(path, AXIS_RECORD, count)
    # Once a byte is lost, a later record has the mark only by chance.
    with np.errstate(invalid="ignore"):
        sound = (records["mark"] == 0xAA) & (records["time"] > 1e9) & (records["time"] < 1e10)
    if not (series := Series.of(records["time"][sound], records["degrees"][sound])):
        raise InputError("it holds no two whole records")
    if lost := count - int(sound.sum()) + bool(extra):
        notes.append(f"{path}: {lost} of {count + bool(extra)} records are cut or garbled")
    return series
