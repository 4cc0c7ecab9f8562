"""qubicpack's level-1 files, in which the ASICs have been interpolated onto one clock."""

from functools import partial
from pathlib import Path

import h5py
import numpy as np
from numpy.typing import NDArray

from qubicml.errors import InputError, reading
from qubicml.raw.recording import (
    SHUNT_OVER_BIAS_RESISTOR,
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
from qubicml.raw.wiring import BLIND, CHANNELS, DETECTORS, WIRING

WHAT = "a QubicStudio folder or a level-1 file"
# Saturated, cosmic ray, uncorrected jump, end of scan, and three ways of filling a gap.
LEFT_OUT = np.uint64(sum(1 << bit for bit in (63, 57, 51, 45, 44, 43, 42)))
# Flags that all detectors share.
FAULT_BITS = {
    "the dome is closed": 41,
    "the bath is above 350 mK": 39,
    "the 1 K stage is above 1.3 K": 33,
}
MOST_W, MOST_A = 1e-8, 1e-4  # that a TES could give


def read_level1(path: Path) -> Recording:
    with reading(path, WHAT), h5py.File(path) as file:
        if _text(file, "FILETYPE") != "QUBIC LEVEL1":
            raise InputError(f"not {WHAT}")
        science, slow = file["SCIENCE DATA"], file.get("HOUSEKEEPING", {})
        time, by_detector = science["TIMESTAMP"][()], _text(file, "INDXTYPE") != "TES"
        rows = len(science["TOD"])
        if science["TOD"].shape[1:] != time.shape or rows not in (
            [DETECTORS] if by_detector else [CHANNELS, WIRING.size]
        ):
            raise InputError(f"its TOD of shape {science['TOD'].shape} is not the demonstrator's")
        watts = _watts(_text(file, "UNITS"), science["TOD"][:, :64])
        readouts = []
        for asic, wired in enumerate(WIRING[: -(-rows // CHANNELS)], 1):
            detectors = np.sort(wired[wired != BLIND]) if by_detector else wired
            own = detectors if by_detector else np.arange(CHANNELS) + (asic - 1) * CHANNELS
            read = partial(_read_rows, path, own)
            readouts.append(Readout(asic, time.astype(float), detectors, read, watts))

        columns = {name: values[()].astype(float) for name, values in slow.items()}
        azimuth, elevation, rotation, plate = (
            Series.of(columns["TIMESTAMP"], columns[name]) if name in columns else None
            for name in ("AZIMUTH", "ELEVATION", "ROTATION", "HWP")
        )
        faults: dict[str, Series | None] = {}
        if "TBATH" in columns:
            faults["the bath is above 350 mK"] = warm_bath(columns["TIMESTAMP"], columns["TBATH"])
        if doors := [columns[name] for name in ("DOME A", "DOME B") if name in columns]:
            faults["the dome is closed"] = closed_dome(columns["TIMESTAMP"], np.array(doors))
        if "FLAGS" in science:
            shared = science["FLAGS"][0].astype(np.uint64)
            for name, bit in FAULT_BITS.items():
                if (raised := shared >> np.uint64(bit) & np.uint64(1)).any():
                    faults[name] = Series.of(time, raised.astype(float))
    # Only the laboratory's mount has no axis of rotation.
    mount = azimuth and elevation and Mount("level 1", azimuth, elevation, rotation, not rotation)
    return Recording(str(path), readouts, mount, plate, {k: x for k, x in faults.items() if x})


def _text(file: h5py.File, name: str) -> str:
    return np.asarray(file.attrs.get(name, "")).astype(str).item().upper()


def _watts(unit: str, sample: NDArray) -> float:
    """qubicpack computes the current in µA, and then uses it as if it were in A."""
    size = np.nanmedian(np.abs(sample))
    if unit.startswith("AM"):
        return SHUNT_OVER_BIAS_RESISTOR * USUAL_BIAS_V * (1e-6 if size > MOST_A else 1)
    if unit.startswith("W") and size > MOST_W:
        raise InputError(
            "its 'Watt' are qubicpack's, which are not linear in the signal: import the folder "
            "itself, or write the file with units='ADU'"
        )
    return 1.0 if unit.startswith("W") else watts_per_adu()


def _read_rows(path: Path, rows: NDArray, start: int, stop: int) -> tuple[NDArray, NDArray]:
    with reading(path, WHAT), h5py.File(path) as file:
        science = file["SCIENCE DATA"]
        values = science["TOD"][:, start:stop][rows].astype(np.float32)
        flags = unusable(values)
        if "FLAGS" in science:
            flags |= science["FLAGS"][:, start:stop][rows].astype(np.uint64) & LEFT_OUT != 0
    return values, flags
