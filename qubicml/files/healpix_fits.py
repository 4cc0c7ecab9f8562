"""Writing HEALPix tables to FITS."""

from collections.abc import Mapping, Sequence
from os import PathLike
from typing import Any, NamedTuple

import numpy as np
from astropy.io import fits
from numpy.typing import NDArray

from qubicml.atomic import replacing
from qubicml.units import UNSEEN

ROW_PIXELS = 1024
STOKES_COLUMNS = ("TEMPERATURE", "Q_POLARISATION", "U_POLARISATION")


class Column(NamedTuple):
    name: str
    values: Any  # on the pixels given; NaN is stored as UNSEEN
    unit: str = "uK_CMB"
    elsewhere: float = UNSEEN


def sky_table(
    name: str, nside: int, pixels: NDArray, columns: Sequence[Column]
) -> fits.BinTableHDU:
    """Whole Galactic RING maps in float32, from their values at `pixels`."""
    count = 12 * nside**2
    width = ROW_PIXELS if count % ROW_PIXELS == 0 else 1
    rows = np.empty(count // width, [(column.name, ">f4", (width,)) for column in columns])
    places = np.divmod(pixels, width)
    for column in columns:
        rows[column.name] = column.elsewhere
        rows[column.name][places] = np.where(np.isnan(column.values), UNSEEN, column.values)
    table = fits.BinTableHDU(rows.view(fits.FITS_rec), name=name)
    for stored, column in zip(table.columns, columns, strict=True):
        stored.unit = column.unit or None
    table.header.update(
        PIXTYPE="HEALPIX",
        ORDERING="RING",
        COORDSYS="G",
        POLCCONV="COSMO",
        NSIDE=nside,
        FIRSTPIX=0,
        LASTPIX=count - 1,
        INDXSCHM="IMPLICIT",
        OBJECT="FULLSKY",
        BAD_DATA=UNSEEN,
    )
    return table


def write_tables(
    path: str | PathLike,
    tables: Sequence[fits.BinTableHDU | fits.ImageHDU],
    overwrite: bool,
    image: NDArray | None = None,
    **keys: Any,
) -> None:
    """`image` and `keys` go in the primary HDU."""
    primary = fits.PrimaryHDU(image)
    primary.header.update(keys)
    with replacing(path, overwrite) as temporary:
        fits.HDUList([primary, *tables]).writeto(temporary)


def write_skies(
    path: str | PathLike,
    skies: Mapping[str, NDArray],
    nside: int,
    pixels: NDArray | None = None,
    overwrite: bool = False,
) -> None:
    """A table for each named sky (IQU, pixel), which is whole unless `pixels` is given."""
    pixels = np.arange(12 * nside**2) if pixels is None else pixels
    tables = [
        sky_table(name, nside, pixels, list(map(Column, STOKES_COLUMNS, sky)))
        for name, sky in skies.items()
    ]
    write_tables(path, tables, overwrite)
