"""qubicsoft's pointing files."""

from collections.abc import Mapping
from dataclasses import replace
from os import PathLike
from typing import Any

import h5py
import numpy as np

from qubicml.data.hdf5 import open_hdf5
from qubicml.errors import InputError, reading
from qubicml.instrument.pointing import Pointing
from qubicml.settings import Settings

WHAT = "a qubicsoft pointing file"
REQUIRED = ("azimuth", "elevation", "angle_hwp", "time")


def read_pointing(path: str | PathLike, settings: Settings | None = None) -> Pointing:
    """Read a pointing file, with the astrometry of `settings`, or else with qubicsoft's.

    The file's date, site and sampling period take the place of those in the settings.
    """
    settings = settings or Settings().replace(scan={"astrometry": "qubicsoft"})
    stored = stored_fields(path)
    with reading(path, WHAT):
        return pointing_from_fields(stored, settings)


def stored_fields(path: str | PathLike) -> dict[str, Any]:
    with reading(path, WHAT), open_hdf5(path) as file:
        datasets = {name: item[()] for name, item in file.items() if isinstance(item, h5py.Dataset)}
        return dict(file.attrs) | datasets


def pointing_from_fields(stored: Mapping[str, Any], settings: Settings) -> Pointing:
    if missing := [name for name in REQUIRED if name not in stored]:
        raise InputError(f"the pointing has no {', '.join(missing)}")
    if stored.get("fix_az"):
        raise InputError("fix_az, a scan fixed to the ground, is not supported")
    units = {"latitude": "deg", "longitude": "deg", "period": "s"}
    given: dict[str, Any] = {
        f"{key}_{unit}": float(stored[key]) for key, unit in units.items() if key in stored
    }
    if "date_obs" in stored:
        # qubicsoft stores the date as JSON text, which may be a list of one.
        given["start"] = np.asarray(stored["date_obs"], dtype=str).item().strip("[]\"'")
    scan = settings.replace(scan=given).scan
    angles = {name: stored[name] for name in REQUIRED}
    pointing = Pointing.from_angles(**angles, pitch=stored.get("pitch", 0.0), scan=scan)
    return replace(pointing, period=scan.period_s) if "period" in stored else pointing
