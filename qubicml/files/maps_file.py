"""Reconstructed maps as FITS: one HEALPix table for each band."""

from itertools import combinations, pairwise
from os import PathLike

import numpy as np
from astropy.io import fits
from numpy.typing import NDArray

from qubicml.files.atomic import replacing
from qubicml.maps import Maps
from qubicml.units import UNSEEN

VERSION = 1
STOKES_COLUMNS = ("TEMPERATURE", "Q_POLARISATION", "U_POLARISATION")
ROW_PIXELS = 1024


def write_maps(path: str | PathLike, maps: Maps, overwrite: bool = False) -> None:
    primary = fits.PrimaryHDU()
    primary.header.update(FORMAT="qubicml maps", FORMVER=VERSION, NBANDS=len(maps.bands))
    tables = [_table(maps, band) for band in range(len(maps.bands))]
    with replacing(path, overwrite) as temporary:
        fits.HDUList([primary, *tables]).writeto(temporary)


def _columns(maps: Maps, band: int) -> list[tuple[str, str, NDArray | float, float]]:
    """Name, unit, values on the pixels seen, and the value elsewhere."""
    stokes, solved = range(maps.sky_seen.shape[1]), maps.solved_seen[band]
    sky = [np.where(solved, values, UNSEEN) for values in maps.sky_seen[band]]
    variances = [maps.covariance_between((band, s), (band, s)) for s in stokes]
    sigma = [np.where(solved, np.sqrt(variance.clip(0)), UNSEEN) for variance in variances]
    missing = [UNSEEN] * (3 - len(stokes))
    coverage = maps.coverage_seen[band]
    columns = [
        (name, "uK_CMB", x, UNSEEN) for name, x in zip(STOKES_COLUMNS, sky + missing, strict=True)
    ]
    columns += [("COVERAGE", "s", coverage, 0)]
    columns += [
        (f"SIGMA_{name}", "uK_CMB", x, UNSEEN)
        for name, x in zip("IQU", sigma + missing, strict=True)
    ]
    columns += [("INSEPARABLE", "", (coverage > 0) & ~solved, 0)]
    pairs = {
        f"COV_{'IQU'[a]}{'IQU'[b]}": ((band, a), (band, b)) for a, b in combinations(stokes, 2)
    }
    together = len(maps.bands) // len(maps.covariance_seen)
    for other in range(band + 1, (band // together + 1) * together):
        pairs |= {f"COV_{'IQU'[s]}_BAND{other}": ((band, s), (other, s)) for s in stokes}
    return columns + [
        (name, "uK_CMB^2", maps.covariance_between(*pair), UNSEEN) for name, pair in pairs.items()
    ]


def _table(maps: Maps, band: int) -> fits.BinTableHDU:
    count, columns = 12 * maps.nside**2, _columns(maps, band)
    width = ROW_PIXELS if count % ROW_PIXELS == 0 else 1
    rows = np.empty(count // width, [(name, ">f4", (width,)) for name, *_ in columns])
    places = np.divmod(maps.pixels, width)
    for name, _, seen, elsewhere in columns:
        rows[name] = elsewhere
        rows[name][places] = seen
    table = fits.BinTableHDU(rows.view(fits.FITS_rec), name=f"BAND{band}")
    for column, (_, unit, *_) in zip(table.columns, columns, strict=True):
        column.unit = unit or None
    about = maps.bands[band]
    table.header.update(
        PIXTYPE="HEALPIX",
        ORDERING="RING",
        COORDSYS="G",
        POLCCONV="COSMO",
        NSIDE=maps.nside,
        FIRSTPIX=0,
        LASTPIX=count - 1,
        INDXSCHM="IMPLICIT",
        OBJECT="FULLSKY",
        BAD_DATA=UNSEEN,
        FREQ=(about.frequency_ghz, "[GHz] mean frequency, for a CMB spectrum"),
        FREQMIN=(about.low_ghz, "[GHz]"),
        FREQMAX=(about.high_ghz, "[GHz]"),
        FWHM=(about.fwhm_deg, "[deg] the map's resolution"),
        TO_MJYSR=(about.to_mjy_sr, "uK_CMB to MJy/sr, for a flat spectrum"),
        TO_UKRJ=(about.to_uk_rj, "uK_CMB to uK_RJ, for a flat spectrum"),
        METHOD=maps.method,
        STATUS=str(maps.status),
        PASSES=(maps.passes, "passes over the samples for the map"),
    )
    if maps.transfer is not None:
        for place, (low, high) in enumerate(pairwise(maps.transfer.edges)):
            table.header[f"TFLMIN{place}"], table.header[f"TFLMAX{place}"] = int(low), int(high) - 1
            for name, value in zip("TEB", maps.transfer.values[:, place], strict=False):
                table.header[f"TF{name}{place}"] = value, "share of the signal that the map keeps"
    return table
