"""Mistakes in a pointing that can be told without any timelines."""

import warnings

import numpy as np
from numpy.typing import NDArray

from qubicml.errors import InputError
from qubicml.settings import ScanSettings

UNIX_EPOCH = "1970-01-01 00:00:00"
# Times from this many seconds on, which is 16 years, can only be Unix times.
UNIX_TIMES_S = 5e8
FULL_TURN = 2 * np.pi + 1e-3
# A half-wave plate's readings differ by less than this if it stands still.
STILL_PLATE = 0.25


def is_unix_epoch(start: str) -> bool:
    return start.startswith("1970-01-01") and not start[10:].strip(" T0:.Z")


def start_of(time: NDArray, scan: ScanSettings) -> str:
    """The date that the times count from: 1970 for Unix times with no date beside them."""
    if time.min() < UNIX_TIMES_S or scan.start.startswith("1970"):
        return scan.start
    if "start" not in scan.model_fields_set:
        return UNIX_EPOCH
    raise InputError(
        f"the times start at {time.min():.4g} s, so they are Unix times, but date_obs is "
        f"{scan.start!r}: give seconds since that date, or set it to {UNIX_EPOCH!r}"
    )


def require_resolved(time: NDArray) -> None:
    """Refuse times that were once float32, and so large that it merged them."""
    resolution = np.spacing(np.float32(np.abs(time).max()))
    if resolution > 1 and (time == time.astype("f4")).all() and not np.diff(time).all():
        raise InputError(
            f"the times have been held in float32, which at {time.max():.4g} s rounds them to "
            f"{resolution:g} s: give them in float64, or as seconds since date_obs"
        )


def require_degrees(azimuth: NDArray, elevation: NDArray, angle_hwp: NDArray) -> None:
    if 0 < np.abs(elevation).max() <= FULL_TURN / 4 and np.abs(azimuth).max() <= FULL_TURN:
        raise InputError(
            f"the elevation never exceeds {elevation.max():.3g}, so the angles seem to be in "
            "radians: give them in degrees"
        )
    if np.abs(angle_hwp).max() <= FULL_TURN and np.ptp(angle_hwp) > STILL_PLATE:
        raise InputError(
            f"the half-wave plate's angle_hwp runs from {angle_hwp.min():.3g} to "
            f"{angle_hwp.max():.3g}, so it seems to be in radians, or to number the plate's "
            "positions: give it in degrees"
        )


def check_horizon(elevation: NDArray, continuous: bool, recorded: bool) -> None:
    """Refuse a recorded scan that is mostly below the horizon, and warn of any other.

    Random pointings ignore the horizon, as qubicsoft's do, so some of them may lie below it.
    """
    below = np.mean(elevation < 0)
    message = (
        f"{below:.0%} of the scan is below the horizon, down to an elevation of "
        f"{elevation.min():.3g}°: check the elevation's sign, the date and the target"
    )
    if below > 0.5 and continuous and recorded:
        raise InputError(message)
    if below > (0 if continuous else 0.5):
        warnings.warn(message, stacklevel=3)
