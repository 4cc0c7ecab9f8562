"""qubicsoft's pointing files."""

from os import PathLike

import h5py
import numpy as np

from qubicml.errors import InputError, reading
from qubicml.pointing import Pointing
from qubicml.settings import Settings


def read_pointing(path: str | PathLike, settings: Settings | None = None) -> Pointing:
    """Read a pointing file, with the astrometry of `settings`, or else with qubicsoft's.

    The file's date, site and sampling period take the place of those in the settings.
    """
    settings = settings or Settings().replace(scan={"astrometry": "qubicsoft"})
    with reading(path, "a qubicsoft pointing file"), h5py.File(path) as file:
        stored = {name: item[()] for name, item in file.items() if isinstance(item, h5py.Dataset)}
        stored = dict(file.attrs) | stored
        names = ["azimuth", "elevation", "angle_hwp", "time"]
        if missing := [name for name in names if name not in stored]:
            raise InputError(f"the pointing has no {', '.join(missing)}")
        if stored.get("fix_az"):
            raise InputError("fix_az, a scan fixed to the ground, is not supported")
        site = {
            f"{key}_deg": float(stored[key]) for key in ("latitude", "longitude") if key in stored
        }
        # qubicsoft stores the date as JSON text, which may be a list of one.
        start = np.asarray(stored.get("date_obs", settings.scan.start), dtype=str).item()
        scan = settings.replace(scan=site | {"start": start.strip("[]\"'")}).scan
        angles = {name: np.asarray(stored[name], dtype=float) for name in names}
        return Pointing.from_angles(**angles, pitch=stored.get("pitch", 0.0), scan=scan)
