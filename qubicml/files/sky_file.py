"""HEALPix maps in any ordering, unit, frame and polarisation convention that a header states."""

import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from os import PathLike
from typing import Any

import numpy as np
from astropy.io import fits
from numpy.typing import NDArray

from qubicml.errors import InputError, reading
from qubicml.units import UNSEEN, missing, to_cmb

# By the values of COORDSYS, as healpy's letters.
FRAMES = (
    dict.fromkeys(("G", "GAL", "GALACTIC"), "G")
    | dict.fromkeys(("E", "ECL", "ECLIPTIC"), "E")
    | dict.fromkeys(("C", "Q", "CEL", "CELESTIAL", "EQU", "EQUATORIAL", "ICRS", "FK5"), "C")
)
ORDERINGS = {"RING": "RING", "NEST": "NESTED", "NESTED": "NESTED"}
SIGNS_OF_U = {"COSMO": 1, "HEALPIX": 1, "IAU": -1}


def _meaning(header: fits.Header, key: str, meanings: dict, default: str = "") -> Any:
    stated = str(header.get(key) or default).strip()
    if stated.upper() not in meanings:
        raise InputError(f"its header's {key} is {stated!r}, and none of {', '.join(meanings)}")
    return meanings[stated.upper()]


@contextmanager
def opening_fits(path: str | PathLike, what: str) -> Iterator[fits.HDUList]:
    """A failure while it is open names the file."""
    with reading(path, what), warnings.catch_warnings():
        warnings.filterwarnings("error", "File may have been truncated")
        # Only a gzipped file that is read to its end has its checksum tested.
        with fits.open(path, memmap=False, decompress_in_memory=True) as file:
            yield file


@contextmanager
def healpix_table(path: str | PathLike, band: int = 0) -> Iterator[Any]:
    with opening_fits(path, "a HEALPix map") as file:
        yield file[1 + band]


def read_columns(table: Any, fields: Any) -> NDArray:
    """Columns by number or name, as RING maps with NaN where there is no value."""
    import healpy

    # healpy takes any spelling but its own for RING.
    table.header["ORDERING"] = _meaning(table.header, "ORDERING", ORDERINGS)
    maps = np.atleast_2d(healpy.read_map(table, field=fields, dtype=float))
    marker = table.header.get("BAD_DATA")
    marked = np.isclose(maps, marker, 1e-6, 0) if isinstance(marker, int | float) else False
    maps[missing(maps) | marked] = np.nan
    return maps


def read_sky(
    path: str | PathLike,
    nside: int | None = None,
    unit: str | None = None,
    frequency_ghz: float | None = None,
    band: int = 0,
) -> NDArray:
    """I, Q and U in µK_CMB: Galactic, RING, COSMO, and NaN where there is no value.

    A map of I alone is unpolarised, and a map finer than `nside` is averaged down. `unit` and
    `frequency_ghz` serve where the header is silent. `band` picks one of several tables.
    """
    with healpix_table(path, band) as table:
        header, columns = table.header, _stokes_columns(table)
        sky = read_columns(table, range(len(columns)))
        if np.isnan(sky[1:]).all():
            sky, columns = sky[:1], columns[:1]
        for values, column in zip(sky, columns, strict=True):
            values *= _factor(
                column.unit or columns[0].unit or header.get("BUNIT"), unit, header, frequency_ghz
            )
        sky = np.pad(sky, [(0, 3 - len(sky)), (0, 0)])
        if len(columns) == 3:
            sky[2] *= _meaning(header, "POLCCONV", SIGNS_OF_U, header.get("POLCONV") or "COSMO")
        return _at_nside(_in_galactic(sky, header), nside)


def read_variance(path: str | PathLike, nside: int, frequency_ghz: float | None = None) -> NDArray:
    """The variance of I in µK_CMB² for pixels of `nside`, from the column II_COV or else the first.

    Finer pixels are taken to be independent.
    """
    with healpix_table(path) as table:
        _stokes_columns(table)
        names = [name.upper() for name in table.columns.names if name.upper() != "PIXEL"]
        field = names.index("II_COV") if "II_COV" in names else 0
        stated = table.columns[field - len(names)].unit or ""
        if not (squared := re.fullmatch(r"(.+?)\s*(\^|\*\*)?[2²]", stated.strip())):
            raise InputError(f"a variance needs a squared unit such as K_CMB^2, not {stated!r}")
        variance = (
            read_columns(table, field) * _factor(squared[1], None, table.header, frequency_ghz) ** 2
        )
        sky = _in_galactic(np.pad(variance, [(0, 2), (0, 0)]), table.header)
        coarse = _at_nside(sky[:1], nside)[0]
        if not (coarse >= 0).all():
            raise InputError("some of its variances are missing or negative")
        return coarse * coarse.size / variance.size


def read_mask(path: str | PathLike, nside: int) -> NDArray:
    """True for the Galactic RING pixels of `nside` of which the file keeps more than half.

    Its first column is of any type, with zero or no value for what is left out.
    """
    import healpy

    with healpix_table(path) as table:
        _stokes_columns(table)
        values = np.nan_to_num(read_columns(table, 0)[0])
        if values.min() < 0 or not values.any():
            raise InputError("a mask is zero where it leaves the sky out, and above zero elsewhere")
        kept = values / values.max()
        if (frame := _meaning(table.header, "COORDSYS", FRAMES, "G")) != "G":
            kept = healpy.Rotator(coord=[frame, "G"]).rotate_map_pixel(kept)
        return healpy.ud_grade(kept, nside) > 0.5


def stated_frequency(header: fits.Header) -> float | None:
    """FREQ, if it is given in GHz."""
    stated = re.fullmatch(r"\s*(\d+\.?\d*)\s*(GHz)?\s*", str(header.get("FREQ", "")))
    return float(stated[1]) if stated and 0.1 < float(stated[1]) < 1e4 else None


def _stokes_columns(table: Any) -> list:
    import healpy

    if not isinstance(table, fits.BinTableHDU):
        raise InputError("not a HEALPix table")
    partial = table.header.get("INDXSCHM") == "EXPLICIT" or table.header.get("OBJECT") == "PARTIAL"
    columns = list(table.columns)[partial:]
    count = table.data.field(0).size
    if not partial and (
        not healpy.isnpixok(count)
        or (count != 12 * table.header.get("NSIDE", count) ** 2 and "NSIDE" in table.header)
    ):
        raise InputError(f"{count} values are not a HEALPix map of the nside that it states")
    names = [column.name.upper() for column in columns[:3]]
    if len(names) == 3 and all(
        re.search(rf"(^|_){s}($|_)|^{s}[-_ ]?(POL|STOKES)|^COL", n)
        for s, n in zip("QU", names[1:], strict=True)
    ):
        return columns[:3]
    if len(names) > 1 and any(re.search(r"(^|_)[QU]($|_)", name) for name in names):
        raise InputError(f"the columns {names} are not I, Q and U in that order")
    describes_i = any(re.search("SIGMA|ERR|COV|VAR|OBS|HIT|MASK|WEIGHT", n) for n in names[1:])
    if len(names) == 3 and len({column.unit for column in columns[:3]}) == 1 and not describes_i:
        return columns[:3]
    return columns[:1]


def _factor(
    stated: str | None, given: str | None, header: fits.Header, frequency: float | None
) -> float:
    stated = None if (stated or "").strip().lower() in ("", "unknown") else stated
    if not (unit := stated or given):
        raise InputError("its header states no unit: give one with --unit (unit=...)")
    return float(to_cmb(unit, stated_frequency(header) or frequency))


def _in_galactic(sky: NDArray, header: fits.Header) -> NDArray:
    import healpy

    if (frame := _meaning(header, "COORDSYS", FRAMES, "G")) == "G":
        return sky
    rotator, known = healpy.Rotator(coord=[frame, "G"]), ~np.isnan(sky).any(0)
    if known.all():
        return np.array(rotator.rotate_map_alms(sky, use_pixel_weights=False))
    # Harmonics would spread the holes; interpolation widens them by one pixel.
    return np.array(rotator.rotate_map_pixel(sky))


def _at_nside(sky: NDArray, nside: int | None) -> NDArray:
    import healpy

    native = healpy.npix2nside(sky.shape[-1])
    if nside in (None, native):
        return sky
    if native < nside:
        raise InputError(f"its nside {native} is coarser than the {nside} of the settings")
    averaged = healpy.ud_grade(np.nan_to_num(sky, nan=UNSEEN), nside)
    return np.where(averaged > UNSEEN / 2, averaged, np.nan)
