"""Units of sky brightness."""

import re
import unicodedata
from typing import Any

from scipy.constants import c, k

from operators.core.base import constant
from operators.instrument.scalings import planck_slope
from qubicml.errors import InputError

T_CMB = 2.7255  # K (Fixsen 2009)
UNSEEN = -1.6375e30  # HEALPix's mark for a pixel with no value
MICROKELVINS = {"": 1e6, "m": 1e3, "u": 1.0, "μ": 1.0, "mu": 1.0, "micro": 1.0, "n": 1e-3}
TEMPERATURE = re.compile(rf"({'|'.join(MICROKELVINS)})k(?:elvin)?(cmb|thermodynamic|rj|antenna|)")


def missing(values: Any) -> Any:
    """Where a value is UNSEEN, NaN or infinite."""
    return ~(abs(values) < -UNSEEN / 2)


def to_cmb(unit: str, frequency_ghz: Any = None) -> Any:
    """The factor from `unit` to µK_CMB. Rayleigh-Jeans temperatures and MJy/sr need a frequency."""
    name = re.sub(r"[\s_,(){}$\\-]", "", unicodedata.normalize("NFKC", unit).lower())
    temperature = TEMPERATURE.fullmatch(name)
    if temperature and temperature[2] not in ("rj", "antenna"):
        return MICROKELVINS[temperature[1]]
    if not temperature and name not in ("mjy/sr", "mjysr1"):
        raise InputError(f"the unit {unit!r} is none of K, mK or uK (_CMB or _RJ), or MJy/sr")
    if frequency_ghz is None:
        raise InputError(
            f"a map in {unit} needs a frequency: FREQ in its header, or one map for each band"
        )
    frequency = 1e9 * constant(frequency_ghz)
    slope = planck_slope(frequency, T_CMB)
    if temperature:
        return (MICROKELVINS[temperature[1]] * 2 * k * (frequency / c) ** 2 / slope).numpy()
    return (1e-20 * 1e6 / slope).numpy()
