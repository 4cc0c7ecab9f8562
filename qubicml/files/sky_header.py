"""What the header of a HEALPix map says of its ordering, frame, frequency and unit."""

import re
from typing import Any

import numpy as np
from astropy.io import fits

from qubicml.errors import InputError
from qubicml.units import HIGHEST_GHZ, LOWEST_GHZ, parse_unit, to_cmb

# By the values of COORDSYS, as healpy's letters.
FRAMES = (
    dict.fromkeys(("G", "GAL", "GALACTIC"), "G")
    | dict.fromkeys(("E", "ECL", "ECLIPTIC"), "E")
    | dict.fromkeys(("C", "Q", "CEL", "CELESTIAL", "EQU", "EQUATORIAL", "ICRS", "FK5"), "C")
)
ORDERINGS = {"RING": "RING", "NEST": "NESTED", "NESTED": "NESTED"}
SIGNS_OF_U = {"COSMO": 1, "HEALPIX": 1, "IAU": -1}

IN_GHZ = {"HZ": 1e-9, "KHZ": 1e-6, "MHZ": 1e-3, "GHZ": 1.0, "THZ": 1e3}
FREQUENCY = re.compile(r"(\d+\.?\d*(?:E[-+]?\d+)?)\s*([KMGT]?HZ)?")
#: The keys in which `write_maps` gives a map's own factors from µK_CMB.
CONVERSION_KEYS = {"MJy/sr": "TO_MJYSR", "uK_RJ": "TO_UKRJ"}
#: MJy/sr per K_CMB through each band of Planck's HFI, by its name in GHz (Planck 2013 IX, Table 6).
HFI_MJY_SR_PER_K = {100: 244.1, 143: 371.74, 217: 483.69, 353: 287.45, 545: 58.04, 857: 2.27}
BAND_POINTS = 8


def meaning(header: fits.Header, key: str, meanings: dict, default: str = "") -> Any:
    stated = str(header.get(key) or default).strip()
    if stated.upper() not in meanings:
        raise InputError(f"its header's {key} is {stated!r}, and none of {', '.join(meanings)}")
    return meanings[stated.upper()]


def stated_frame(header: fits.Header) -> str:
    """healpy's letter for COORDSYS or the older COORD. Without either, it is Galactic."""
    frames = {meaning(header, key, FRAMES) for key in ("COORDSYS", "COORD") if header.get(key)}
    if len(frames) > 1:
        raise InputError("its header's COORDSYS and COORD name different frames")
    return frames.pop() if frames else "G"


def stated_frequency(header: fits.Header, key: str = "FREQ") -> float | None:
    """In GHz, or None if the key holds no number, as for a band's name.

    A unit may follow the number, or open the comment in brackets. Without one, the number is in GHz
    or in Hz, whichever gives a frequency of the sky.
    """
    stated = FREQUENCY.fullmatch(str(header.get(key, "")).strip().upper())
    if not stated or not (number := float(stated[1])):
        return None
    commented = re.match(r"\[([KMGT]?HZ)\]", header.comments[key].upper())
    unit = stated[2] or (commented and commented[1])
    for scale in [IN_GHZ[unit]] if unit else [IN_GHZ["GHZ"], IN_GHZ["HZ"]]:
        if LOWEST_GHZ <= number * scale <= HIGHEST_GHZ:
            return number * scale
    raise InputError(f"its header's {key} is {header[key]!r}: give it in GHz or Hz, or with a unit")


def factor_to_cmb(unit: str, header: fits.Header, frequency_ghz: float | None) -> float:
    """From `unit` to µK_CMB, by the most that the header tells of the map's band."""
    multiple, base = parse_unit(unit)
    if base == "uK_CMB":
        return multiple
    own = header.get(CONVERSION_KEYS[base])
    if isinstance(own, int | float) and own > 0:
        return multiple / own
    centre, low, high = (stated_frequency(header, key) for key in ("FREQ", "FREQMIN", "FREQMAX"))
    if low and high:
        return _across_band(unit, low, high, centre)
    frequency = centre or frequency_ghz
    if base == "MJy/sr" and frequency and _may_be_plancks(header):
        for name, per_kelvin in HFI_MJY_SR_PER_K.items():
            if np.isclose(frequency, name):
                return 1e6 / per_kelvin
    return float(to_cmb(unit, frequency))


def _may_be_plancks(header: fits.Header) -> bool:
    """Planck's maps often name no telescope, so only another's name rules it out."""
    names = f"{header.get('TELESCOP', '')} {header.get('INSTRUME', '')}".upper()
    return not names.strip() or "PLANCK" in names or "HFI" in names


def _across_band(unit: str, low: float, high: float, centre: float | None) -> float:
    """The mean factor over a band whose response to the CMB is linear in ν, with mean `centre`."""
    middle, half_width = (low + high) / 2, (high - low) / 2
    if half_width < 0 or not low <= (centre or middle) <= high:
        raise InputError("its header's FREQMIN, FREQ and FREQMAX are not in rising order")
    places, weights = np.polynomial.legendre.leggauss(BAND_POINTS)
    tilt = 3 * (centre - middle) / half_width if centre and half_width else 0
    return float(weights * (1 + tilt * places) @ to_cmb(unit, middle + half_width * places) / 2)
