"""Units of sky brightness."""

import re
import unicodedata
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.constants import c, k

from operators.core.base import constant
from operators.instrument.scalings import planck_slope
from qubicml.errors import InputError

T_CMB = 2.7255  # K (Fixsen 2009)
UNSEEN = -1.6375e30  # HEALPix's mark for a pixel with no value
LOWEST_GHZ, HIGHEST_GHZ = 0.01, 1e4
MICROKELVINS = {"": 1e6, "m": 1e3, "u": 1.0, "μ": 1.0, "mu": 1.0, "micro": 1.0, "n": 1e-3}
TEMPERATURE = re.compile(rf"({'|'.join(MICROKELVINS)})k(?:elvin)?(cmb|thermodynamic|rj|antenna|)")


def missing(values: Any) -> Any:
    """Where a value is UNSEEN, NaN or infinite."""
    return ~(abs(values) < -UNSEEN / 2)


def nan_where_masked(values: Any) -> NDArray:
    """An array of floats, with NaN where a masked array, or each in a list of them, is masked."""
    return np.ma.asarray(values, dtype=float).filled(np.nan)


def parse_unit(unit: str) -> tuple[float, str]:
    """The unit as a multiple of one of "uK_CMB", "uK_RJ" and "MJy/sr"."""
    name = re.sub(r"[\s_,(){}$\\-]", "", unicodedata.normalize("NFKC", unit).lower())
    if temperature := TEMPERATURE.fullmatch(name):
        base = "uK_RJ" if temperature[2] in ("rj", "antenna") else "uK_CMB"
        return MICROKELVINS[temperature[1]], base
    if name not in ("mjy/sr", "mjysr1"):
        raise InputError(f"the unit {unit!r} is none of K, mK or uK (_CMB or _RJ), or MJy/sr")
    return 1.0, "MJy/sr"


def to_cmb(unit: str, frequency_ghz: Any = None) -> Any:
    """The factor from `unit` to µK_CMB. Rayleigh-Jeans temperatures and MJy/sr need a frequency."""
    multiple, base = parse_unit(unit)
    if base == "uK_CMB":
        return multiple
    if frequency_ghz is None:
        raise InputError(
            f"a map in {unit} needs a frequency: FREQ in its header, or one map for each band"
        )
    if not LOWEST_GHZ <= np.min(frequency_ghz) <= np.max(frequency_ghz) <= HIGHEST_GHZ:
        raise InputError(
            f"a frequency is in GHz, from {LOWEST_GHZ:g} to {HIGHEST_GHZ:g}, not {frequency_ghz}"
        )
    frequency = 1e9 * constant(frequency_ghz)
    slope = planck_slope(frequency, T_CMB)
    if base == "uK_RJ":
        return (multiple * 2 * k * (frequency / c) ** 2 / slope).numpy()
    return (1e-20 * 1e6 / slope).numpy()
