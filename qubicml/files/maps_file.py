"""Reconstructed maps as FITS: one HEALPix table for each band."""

from collections.abc import Sequence
from itertools import combinations, pairwise
from os import PathLike
from pathlib import Path
from urllib.parse import quote

import numpy as np
from astropy.io import fits
from numpy.lib.recfunctions import structured_to_unstructured

from qubicml.data.repairs import CUT, Cause
from qubicml.files.healpix_fits import STOKES_COLUMNS, Column, sky_table, write_tables
from qubicml.mapmaking.cuts import Cuts
from qubicml.mapmaking.maps import Maps
from qubicml.units import UNSEEN

ASTROMETRY = {
    "full": "astrometry: of the true sky",
    "qubicsoft": "astrometry: about 0.2 deg off the true sky",
}
COORDINATES = {"galactic": "G", "equatorial": "C"}
FORMAT, VERSION = "qubicml maps", 1


def write_maps(path: str | PathLike, maps: Maps, overwrite: bool = False) -> None:
    """As HEALPix FITS in µK_CMB, with a table for each map."""
    write_bands(path, maps, [band_table(maps, band) for band in range(len(maps.bands))], overwrite)


def split_paths(path: str | PathLike, split: str) -> list[Path]:
    """Beside `maps.fits`: maps.SPLIT_1.fits, maps.SPLIT_2.fits and maps.SPLIT_null.fits."""
    stem, dot, ending = Path(path).name.partition(".fit")
    names = (f"{stem}.{split}_{part}{dot}{ending}" for part in (1, 2, "null"))
    return [Path(path).with_name(name) for name in names]


def write_splits(path: str | PathLike, maps: Maps, overwrite: bool = False) -> None:
    """The halves and the null map of each split, each as a file of maps beside `path`."""
    for name, split in maps.splits.items():
        first, second, null = split_paths(path, name)
        write_maps(first, split.first, overwrite)
        write_maps(second, split.second, overwrite)
        tables = [band_table(split.null, band) for band in range(len(maps.bands))]
        for table, values in zip(tables, split.chi_squared, strict=True):
            for stokes, value in zip("IQU", values[np.isfinite(values)], strict=False):
                table.header[f"NULL_{stokes}"] = value, "mean of (null/sigma)^2 on the patch"
        write_bands(null, split.null, tables, overwrite)


def write_bands(
    path: str | PathLike, maps: Maps, tables: list, overwrite: bool, more: Sequence = ()
) -> None:
    """The primary image is (3, file, focal plane, detector): the reduced χ², the degrees of
    freedom and the samples used.
    """
    goodness = maps.chi_squared
    shape = np.max([x.shape for x in goodness.sums], 0)
    image = np.full((3, len(goodness.files), *shape), np.nan, "f4")
    keys = dict(FORMAT=FORMAT, FORMVER=VERSION, NBANDS=len(tables), CHI2=_card(goodness.reduced))
    by_detector = goodness.by_detector
    for number, (name, value) in enumerate(goodness.by_file.items()):
        planes = by_detector[name], goodness.freedom[number], goodness.samples[number]
        image[:, number, :, : planes[0].shape[1]] = planes
        keys |= {f"OBS{number}": quote(Path(name).name, " "), f"X2_{number}": _card(value)}
    keys |= {f"LEN{number}": shape[2] for number, shape in enumerate(maps.cuts.shapes)}
    cuts = [_cuts_image(maps.cuts, goodness.reduced)] if maps.cuts.samples else []
    write_tables(path, [*tables, *cuts, *more], overwrite, image, **keys)


def _card(value: float) -> float | None:
    """A header cannot hold NaN, which is the χ² of maps from release 0.2.0."""
    return value if np.isfinite(value) else None


def _cuts_image(cuts: Cuts, chi_squared: float) -> fits.ImageHDU:
    """A row for each cut. It is an image, and comes last, so that every table is a band's."""
    image = fits.ImageHDU(structured_to_unstructured(cuts.table, float), name="CUTS")
    image.header.update({f"FIELD{number}": name for number, name in enumerate(CUT.names or (), 1)})
    image.header.update({f"CAUSE{cause.value}": cause.name.lower() for cause in Cause})
    image.header["CHI2"] = chi_squared
    return image


def _columns(maps: Maps, band: int) -> list[Column]:
    stokes, solved = range(maps.sky_seen.shape[1]), maps.solved_seen[band]
    sky = [np.where(solved, values, UNSEEN) for values in maps.sky_seen[band]]
    variances = [maps.covariance_between((band, s), (band, s)) for s in stokes]
    sigma = [np.where(solved, np.sqrt(variance.clip(0)), UNSEEN) for variance in variances]
    missing = [UNSEEN] * (3 - len(stokes))
    coverage = maps.coverage_seen[band]
    columns = [Column(*pair) for pair in zip(STOKES_COLUMNS, sky + missing, strict=True)]
    columns += [Column("COVERAGE", coverage, "s", 0)]
    columns += [Column(f"SIGMA_{s}", x) for s, x in zip("IQU", sigma + missing, strict=True)]
    columns += [Column("INSEPARABLE", (coverage > 0) & ~solved, "", 0)]
    pairs = {
        f"COV_{'IQU'[a]}{'IQU'[b]}": ((band, a), (band, b)) for a, b in combinations(stokes, 2)
    }
    together = len(maps.bands) // len(maps.covariance_seen)
    for other in range(band + 1, (band // together + 1) * together):
        pairs |= {f"COV_{'IQU'[s]}_BAND{other}": ((band, s), (other, s)) for s in stokes}
    return columns + [
        Column(name, maps.covariance_between(*pair), "uK_CMB^2") for name, pair in pairs.items()
    ]


def band_table(maps: Maps, band: int, more: Sequence[Column] = ()) -> fits.BinTableHDU:
    table = sky_table(f"BAND{band}", maps.nside, maps.pixels, [*_columns(maps, band), *more])
    about = maps.bands[band]
    table.header.update(
        FREQ=(about.frequency_ghz, "[GHz] mean frequency, for a CMB spectrum"),
        FREQMIN=(about.low_ghz, "[GHz]"),
        FREQMAX=(about.high_ghz, "[GHz]"),
        FWHM=(about.fwhm_deg, "[deg] the map's resolution"),
        TO_MJYSR=(about.to_mjy_sr, "uK_CMB to MJy/sr, for a flat spectrum"),
        TO_UKRJ=(about.to_uk_rj, "uK_CMB to uK_RJ, for a flat spectrum"),
        METHOD=maps.method,
        ASTROM=(maps.astrometry, ASTROMETRY[maps.astrometry]),
        STATUS=str(maps.status),
        CHI2=(_card(maps.chi_squared_of(band)), "reduced chi-squared of its timelines"),
        PASSES=(maps.passes, "passes over the samples for the map"),
    )
    table.header.update(
        COORDSYS=COORDINATES.get(maps.frame, maps.frame.upper()),
        FRAME=maps.frame,
        SCALE=(maps.scale, "if nominal, the unit is not calibrated"),
    )
    if source := maps.source:
        table.header.update(
            SOURCE=(source.body, "fitted, and included in the map"),
            SRCLON=(source.offset_deg[0], "[deg] its offset in its own frame"),
            SRCLAT=(source.offset_deg[1], "[deg]"),
            SRCFWHM=(source.fwhm_deg[band], "[deg] its width under the beam"),
            SRCTEMP=(source.temperature_k[band], "[K_RJ] of an even disc with its flux"),
        )
    cuts = maps.cuts
    table.header.update(
        ZEROLEV=(
            "lost" if any(cuts.zero_level_lost[band:][:1]) else "kept",
            "if lost, I has zero mean on the patch",
        ),
        NCUT=(cuts.samples, "samples cut by the cleaning, listed in CUTS"),
        NDEAD=(len(cuts.dead), "detectors constant or wholly flagged"),
        NDRIFT=(cuts.templates[0], "polynomials in time marginalised per scan"),
        NSWEEP=(cuts.templates[1], "polynomials in azimuth marginalised per scan"),
    )
    if maps.transfer is not None:
        for place, (low, high) in enumerate(pairwise(maps.transfer.edges)):
            table.header[f"TFLMIN{place}"], table.header[f"TFLMAX{place}"] = int(low), int(high) - 1
            for name, value in zip("TEB", maps.transfer.values[:, place], strict=False):
                table.header[f"TF{name}{place}"] = value, "share of the signal that the map keeps"
    return table
