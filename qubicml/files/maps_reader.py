"""A file of maps, back to the `Maps` that was written."""

from itertools import combinations, count, product, takewhile
from os import PathLike
from typing import Any
from urllib.parse import unquote

import numpy as np
import torch
from astropy.io import fits
from numpy.lib.recfunctions import unstructured_to_structured
from numpy.typing import NDArray

from inverses.solvers.map_term import in_nested_order
from inverses.solvers.solution import Solution, Status
from qubicml.data.repairs import CUT
from qubicml.errors import InputError, require_version
from qubicml.files.healpix_fits import STOKES_COLUMNS
from qubicml.files.maps_file import FORMAT, VERSION
from qubicml.files.sky_file import opening_fits, read_columns
from qubicml.instrument.bands import MapBand
from qubicml.mapmaking.cuts import Cuts, dead_among
from qubicml.mapmaking.goodness import ChiSquared
from qubicml.mapmaking.maps import FittedSource, Maps
from qubicml.mapmaking.transfer import TransferFunction

BAND_KEYS = "FREQ", "FREQMIN", "FREQMAX", "FWHM", "TO_MJYSR", "TO_UKRJ"


def read_maps(path: str | PathLike) -> Maps:
    """What `write_maps` wrote. docs/formats.md lists the little that a file leaves out."""
    with opening_fits(path, "maps") as file:
        if file[0].header.get("FORMAT") != FORMAT:
            raise InputError("not maps from `qubicml reconstruct`")
        require_version(file[0].header["FORMVER"], VERSION)
        tables = [file[1 + band] for band in range(file[0].header["NBANDS"])]
        headers, first = [table.header for table in tables], tables[0].header
        whole = np.array([read_columns(x, [STOKES_COLUMNS[0], "COVERAGE"]) for x in tables])
        seen = (np.isfinite(whole[:, 0]) | (whole[:, 1] > 0)).any(0)
        pixels = in_nested_order(first["NSIDE"], np.flatnonzero(seen))
        columns = [{x: read_columns(t, [x])[0, pixels] for x in t.columns.names} for t in tables]
        stokes = "IQU" if "COV_QU" in columns[0] else "I"
        sky = np.array([[own[name] for name in STOKES_COLUMNS[: len(stokes)]] for own in columns])
        solved, sky = np.isfinite(sky[:, 0]), np.nan_to_num(sky)
        goodness = _chi_squared(file[0])
        return Maps(
            nside=first["NSIDE"],
            bands=[MapBand(*(header[key] for key in BAND_KEYS)) for header in headers],
            method=first["METHOD"],
            solution=Solution(torch.from_numpy(sky), Status(first["STATUS"]), first["PASSES"]),
            pixels=pixels,
            sky_seen=sky,
            solved_seen=solved,
            coverage_seen=whole[:, 1, pixels],
            covariance_seen=_covariance(columns, stokes),
            noise_passes=0,
            chi_squared=goodness,
            transfer=_transfer(first, len(stokes)),
            astrometry=first.get("ASTROM", "full"),
            cuts=_cuts(file, headers, goodness),
            frame=first.get("FRAME", "galactic"),
            scale=first.get("SCALE", "absolute"),
            source=_source(headers),
        )


def _numbered(header: fits.Header, prefix: str) -> list:
    """The values of PREFIX0, PREFIX1 and so on."""
    keys = takewhile(header.__contains__, (f"{prefix}{number}" for number in count()))
    return [header[key] for key in keys]


def _covariance(columns: list[dict[str, NDArray]], stokes: str) -> NDArray:
    """As `Maps.covariance_seen`, with NaN for the entries that have no column."""
    together = 1 + sum(name.startswith("COV_I_BAND") for name in columns[0])
    size, pixels = together * len(stokes), len(columns[0]["COVERAGE"])
    blocks = np.full((len(columns) // together, pixels, size, size), np.nan)
    for band, own in enumerate(columns):
        group, place = divmod(band, together)
        entries = {(a, place, a): own[f"SIGMA_{x}"] ** 2 for a, x in enumerate(stokes)}
        for (a, first), (b, second) in combinations(enumerate(stokes), 2):
            entries[a, place, b] = own[f"COV_{first}{second}"]
        for (a, name), later in product(enumerate(stokes), range(place + 1, together)):
            entries[a, later, a] = own[f"COV_{name}_BAND{group * together + later}"]
        for (a, other, b), values in entries.items():
            row, column = place * len(stokes) + a, other * len(stokes) + b
            blocks[group, :, row, column] = blocks[group, :, column, row] = np.nan_to_num(values)
    return blocks


def _chi_squared(primary: Any) -> ChiSquared:
    if primary.data is None:  # as from release 0.2.0
        one = np.ones((1, 1))
        return ChiSquared(["unknown"], [np.nan * one], [one], [one])
    files = [layers[..., np.isfinite(layers[2, 0])] for layers in primary.data.swapaxes(0, 1)]
    reduced, freedom, samples = ([x[layer].astype(float) for x in files] for layer in range(3))
    sums = [
        np.where(n > 0, x * f.clip(1), 0) for x, f, n in zip(reduced, freedom, samples, strict=True)
    ]
    names = [unquote(name) for name in _numbered(primary.header, "OBS")]
    # The header keeps no folders, and files must differ by name.
    names = [x if names.count(x) == 1 else f"{x} ({n})" for n, x in enumerate(names)]
    return ChiSquared(names, sums, freedom, samples)


def _cuts(file: fits.HDUList, headers: list[fits.Header], goodness: ChiSquared) -> Cuts:
    rows = file["CUTS"].data if "CUTS" in file else np.zeros((0, len(CUT.descr)))
    table = unstructured_to_structured(rows, CUT)
    pairs = zip(goodness.samples, _numbered(file[0].header, "LEN"), strict=False)
    return Cuts(
        files=goodness.files,
        shapes=[(*used.shape, length) for used, length in pairs],
        dead=dead_among(goodness.samples, table),
        zero_level_lost=tuple(header.get("ZEROLEV") == "lost" for header in headers),
        in_files=table,
    )


def _transfer(header: fits.Header, stokes: int) -> TransferFunction | None:
    if not (lows := _numbered(header, "TFLMIN")):
        return None
    edges = np.array([*lows, _numbered(header, "TFLMAX")[-1] + 1])
    return TransferFunction(edges, np.array([_numbered(header, f"TF{x}") for x in "TEB"[:stokes]]))


def _source(headers: list[fits.Header]) -> FittedSource | None:
    if "SOURCE" not in (first := headers[0]):
        return None
    widths, temperatures = ([x[key] for x in headers] for key in ("SRCFWHM", "SRCTEMP"))
    return FittedSource(first["SOURCE"], (first["SRCLON"], first["SRCLAT"]), widths, temperatures)
