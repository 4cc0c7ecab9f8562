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

from qubicml.data.external import ExternalMap
from qubicml.errors import InputError, reading
from qubicml.files.sky_header import ORDERINGS, SIGNS_OF_U, factor_to_cmb, meaning, stated_frame
from qubicml.settings import ExternalBand
from qubicml.sky.holes import filled
from qubicml.units import UNSEEN, missing

#: Names of columns that hold another estimate of I, or something about it, and not Q or U.
ABOUT_I = re.compile("^(I|T|TEMP|TEMPERATURE)_|SIGMA|ERR|COV|VAR|RMS|STD|MEAN|OBS|HIT|MASK|WEIGHT")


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
    table.header["ORDERING"] = meaning(table.header, "ORDERING", ORDERINGS)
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
            sky[2] *= meaning(header, "POLCCONV", SIGNS_OF_U, header.get("POLCONV") or "COSMO")
        return _at_nside(_in_galactic(sky, header), nside)


def read_external(band: ExternalBand, nside: int) -> ExternalMap:
    """The map that `band` names, at `nside`, with the bandpass, beam and noise that it states."""
    if band.map is None:
        raise InputError(f"the external band at {band.frequency_ghz:g} GHz names no map")
    return ExternalMap.of(band, read_sky(band.map, nside, band.unit, band.frequency_ghz))


def read_variance(path: str | PathLike, nside: int, frequency_ghz: float | None = None) -> NDArray:
    """The variance of I in µK_CMB² for pixels of `nside`, from the column II_COV or else the first.

    Finer pixels are taken to be independent.
    """
    with healpix_table(path) as table:
        _map_columns(table)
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
        _map_columns(table)
        values = np.nan_to_num(read_columns(table, 0)[0])
        if values.min() < 0 or not values.any():
            raise InputError("a mask is zero where it leaves the sky out, and above zero elsewhere")
        kept = values / values.max()
        if (frame := stated_frame(table.header)) != "G":
            kept = healpy.Rotator(coord=[frame, "G"]).rotate_map_pixel(kept)
        return healpy.ud_grade(kept, nside) > 0.5


def _map_columns(table: Any) -> list:
    """The columns that are maps, once the table is known to be HEALPix."""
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
    return columns


def _stokes_columns(table: Any) -> list:
    """The first three columns if they are I, Q and U, or else the first alone."""
    columns = _map_columns(table)[:3]
    names = [column.name.upper() for column in columns]
    if len(names) == 3 and all(
        re.search(rf"(^|_){s}($|_)|^{s}[-_ ]?(POL|STOKES)|(POL|STOKES)[-_ ]?{s}$|^{s}MAP|^COL", n)
        for s, n in zip("QU", names[1:], strict=True)
    ):
        return columns
    if len(names) > 1 and any(re.search(r"(^|_)[QU]($|_)", name) for name in names):
        raise InputError(f"the columns {names} are not I, Q and U in that order")
    one_unit = len({column.unit for column in columns}) == 1
    if len(names) < 3 or not one_unit or any(ABOUT_I.search(name) for name in names[1:]):
        return columns[:1]
    only_numbered = len({name.rstrip("0123456789") for name in names}) == 1
    if only_numbered or names[1].replace("Q", "U", 1) == names[2]:
        return columns
    raise InputError(f"the columns {names} may or may not be I, Q and U: name them so if they are")


def _factor(
    stated: str | None, given: str | None, header: fits.Header, frequency: float | None
) -> float:
    stated = None if (stated or "").strip().lower() in ("", "unknown") else stated
    if not (unit := stated or given):
        raise InputError("its header states no unit: give one with --unit (unit=...)")
    return factor_to_cmb(unit, header, frequency)


def _in_galactic(sky: NDArray, header: fits.Header) -> NDArray:
    """Turned through its a_ℓm, since interpolation would smooth it. Holes grow by up to a pixel."""
    import healpy

    if (frame := stated_frame(header)) == "G":
        return sky
    rotator, holes = healpy.Rotator(coord=[frame, "G"]), np.isnan(sky)
    holes[1:] = holes[1:].any(0)  # turning mixes Q and U
    whole = np.array(list(map(filled, sky, holes)))
    turned = np.array(rotator.rotate_map_alms(whole, use_pixel_weights=False))
    for values, hole in zip(turned, holes, strict=True):
        if hole.any():
            values[rotator.rotate_map_pixel(hole.astype(float)) > 0] = np.nan
    return turned


def _at_nside(sky: NDArray, nside: int | None) -> NDArray:
    import healpy

    native = healpy.npix2nside(sky.shape[-1])
    if nside in (None, native):
        return sky
    if native < nside:
        raise InputError(f"its nside {native} is coarser than the {nside} of the settings")
    averaged = healpy.ud_grade(np.nan_to_num(sky, nan=UNSEEN), nside)
    return np.where(averaged > UNSEEN / 2, averaged, np.nan)
