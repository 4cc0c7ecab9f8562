"""Assembled parts of HᵀH for one focal plane of a pointing, which the inverse of P is built from.

Each is over the plane's m pairs of map and Stokes parameter. The pointing's gains must be near one.
"""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from operators.backends.cpu.driver import between_flushes, tile_scratch
from operators.backends.cpu.normal_blocks import (
    Terms,
    add_coarse_matrix,
    add_coarse_overlaps,
    add_pixel_blocks,
)
from operators.backends.cpu.simd import LANES
from operators.backends.cpu.threads import in_threads
from operators.backends.rows import Rows
from operators.instrument.fused_pointing import FusedPointing

PICK = np.dtype([("sample", np.int64), ("detector", np.int64), ("weight", np.float32)], align=True)
GOLDEN_RATIO = (1 + 5**0.5) / 2
# A detector's templates are fitted on at least so many of its rows, and so many for each template.
# The fit then takes only a few per cent from the modes that have nothing to do with them.
LEAST_ROWS, ROWS_PER_TEMPLATE = 64, 16
WEAKEST_TEMPLATE = 1e-6  # of the strongest's power on those rows, below which one is not fitted
TEMPLATES_AT_ONCE = 512  # over all detectors


def pixel_blocks(
    pointing: FusedPointing,
    plane: int,
    mask: Tensor | None,
    owners: NDArray | None = None,
    count: int = 0,
) -> Tensor:
    """Σ mask · h hᵀ within each of the sky's pixels, as (pixel, m, m) in float64.

    Or within `count` larger pixels, if `owners` says which of them holds each of the sky's.
    """
    rows, weights = _rows(pointing, plane, mask)
    table, maps, stokes = pointing.table, rows.mixing.shape[1], len(pointing.sky.stokes)
    in_sky, in_table = pointing.pixel_pairs()
    larger = np.zeros(0 if owners is None else len(table.pixels), np.uint32)
    if owners is None:
        count = len(table.pixels)
    else:
        larger[in_table] = owners[in_sky]

    def work(samples: NDArray) -> Tensor:
        scratch = tile_scratch(rows)[0], _terms(rows, count, taps=1)
        partial = torch.empty(count, maps, maps, 3, LANES)
        total = torch.zeros(count, maps, maps, stokes, stokes, dtype=torch.float64)
        for run in between_flushes(samples, rows, count):
            add_pixel_blocks(run, rows, weights, larger, partial.zero_().numpy(), *scratch)
            total += partial[..., :stokes, :stokes]
        return total

    order = table.samples_by_place if mask is None else table.samples
    half = _total(in_threads(work, order)).transpose(2, 3).reshape(-1, maps * stokes, maps * stokes)
    if owners is not None:
        return half + half.mT
    blocks = half.new_zeros(pointing.sky.axes["pixel"], *half.shape[1:])
    blocks[in_sky] = (half + half.mT)[in_table]
    return blocks


def coarse_matrix(
    pointing: FusedPointing,
    plane: int,
    mask: Tensor | None,
    nodes: NDArray,
    shares: NDArray,
    count: int,
    most: int,
    within: tuple[int, int],
    baselines: Sequence[tuple[int, NDArray]] = (),
) -> Tensor:
    """ZᵀHᵀ mask H Z as (node × m, node × m) in float32, estimated from at `most` rows.

    Z gives pixel p the value Σ_k shares[p, k] · x[nodes[p, k]], from `count` nodes. These
    samples start at `within[0]` of a scan of `within[1]`, over all of which the rows are spread.

    `baselines` has each scan's first sample and its orthonormal templates, as (sample, template).
    Each detector's are marginalised by a fit on the picked rows alone. That keeps the matrix
    positive, and leaves exactly the modes free that the templates hide.
    """
    rows, weights = _rows(pointing, plane, mask)
    table, stokes, taps = pointing.table, len(pointing.sky.stokes), nodes.shape[1]
    maps = rows.mixing.shape[1]
    size = count * maps * stokes
    in_sky, in_table = pointing.pixel_pairs()
    spread = (
        np.zeros((len(table.pixels), taps), np.uint32),
        np.zeros((len(table.pixels), taps), np.float32),
    )
    spread[0][in_table], spread[1][in_table] = nodes[in_sky], shares[in_sky]

    def work(picks: NDArray) -> Tensor:
        out = np.zeros((count, count, maps, maps, 3, LANES), np.float32)
        scratch = tile_scratch(rows)[0][0], _terms(rows, count, taps)
        add_coarse_matrix(picks, rows, *spread, out, *scratch)
        return torch.from_numpy(out)

    def overlaps(picks: NDArray, templates: NDArray) -> Tensor:
        out = np.zeros((len(picks), count, maps, templates.shape[-1], LANES), np.float32)
        scratch = tile_scratch(rows)[0][0], _terms(rows, count, taps)
        add_coarse_overlaps(picks, templates, rows, *spread, out, *scratch)
        return torch.from_numpy(out)[..., :stokes].movedim(3, 1).reshape(-1, size)

    scans = [_pick_detectors(rows, weights, most, *within, *scan) for scan in baselines]
    if scans:
        picks = np.concatenate([own.ravel() for own in scans])
    else:
        picks = _pick_rows(rows, weights, most, *within)
    # Rows whose two brightest peaks fall on the same nodes add to the same blocks: group them.
    entries = picks["detector"] * len(rows.peaks)
    first, second = (
        spread[0][rows.pixels[0, picks["sample"], entries + peak], 0].astype(np.int64)
        for peak in (0, min(table.taps, len(rows.peaks) - 1))
    )
    half = _total(in_threads(work, picks[np.argsort(first * count + second)]))
    half = half[..., :stokes, :stokes].permute(0, 2, 4, 1, 3, 5).reshape(size, size)
    matrix = half + half.T
    for own, (start, basis) in zip(scans, baselines, strict=True):
        if basis.size:
            for some in np.array_split(own, -(-len(own) * basis.shape[1] // TEMPLATES_AT_ONCE)):
                hidden = overlaps(some, _orthonormal(basis[some["sample"] - start], some["weight"]))
                matrix.addmm_(hidden.T, hidden, alpha=-1)
    return matrix


def _pick_rows(rows: Rows, mask: NDArray, most: int, first: int, samples: int) -> NDArray:
    """Evenly spread rows, with weights that make up for the rest."""
    detectors = rows.pixels.shape[2] // len(rows.peaks)
    count = min(most, samples * detectors)
    picks, number = np.empty(count, PICK), np.arange(count)
    picks["sample"], picks["weight"] = number * samples // count, samples * detectors / count
    picks["detector"] = (
        number % detectors if count < most else number * GOLDEN_RATIO % 1 * detectors
    )
    picks["sample"] -= first
    picks = picks[(picks["sample"] >= 0) & (picks["sample"] < len(rows.pole))]
    if mask.size:
        picks["weight"] *= mask[picks["detector"], picks["sample"]]
    return picks


def _pick_detectors(
    rows: Rows, mask: NDArray, most: int, first: int, samples: int, start: int, basis: NDArray
) -> NDArray:
    """One scan's share of the rows as (detector, row), with enough of each to fit its `basis`."""
    detectors, (length, templates) = rows.pixels.shape[2] // len(rows.peaks), basis.shape
    wanted, random = most * length / samples, np.random.default_rng(first + start)
    each = min(round(max(wanted / detectors, LEAST_ROWS, ROWS_PER_TEMPLATE * templates)), length)
    count = min(max(round(wanted / each), 1), detectors)
    picks, edges = np.empty((count, each), PICK), np.arange(each + 1) * length // each
    # Even steps could keep time with the sweeps or with the half-wave plate.
    picks["sample"] = start + random.integers(edges[:-1], edges[1:], picks.shape)
    picks["detector"] = random.choice(detectors, (count, 1), replace=False)
    picks["weight"] = np.diff(edges) * detectors / count
    if mask.size:
        picks["weight"] *= mask[picks["detector"], picks["sample"]]
    return picks


def _orthonormal(templates: NDArray, weights: NDArray) -> NDArray:
    """w T (TᵀwT)^−½ for each detector, from T as (detector, row, template)."""
    weighted = templates * weights[..., None]
    powers, axes = np.linalg.eigh(weighted.swapaxes(1, 2) @ templates)
    kept = powers > WEAKEST_TEMPLATE * powers[:, -1:]
    scales = kept / np.sqrt(np.where(kept, powers, 1))
    return (weighted @ (axes * scales[:, None])).astype(np.float32)


def _rows(pointing: FusedPointing, plane: int, mask: Tensor | None) -> tuple[Rows, NDArray]:
    weighted = pointing.replace(peak_weights=pointing.peak_weights * pointing.gains[..., None])
    index = pointing.table.index[pointing.bands_of(plane)]
    rows = weighted.rows(plane, np.float32)._replace(pixels=index)
    return rows, np.empty((0, 0), np.float32) if mask is None else mask[plane].contiguous().numpy()


def _terms(rows: Rows, nodes: int, taps: int) -> Terms:
    bands, maps = rows.mixing.shape
    most = bands * len(rows.peaks) * taps
    return Terms(
        np.zeros(most, np.uint32),
        np.zeros((most, maps, LANES), np.float32),
        np.zeros((most, 2), np.int64),
        np.zeros(nodes, np.uint32),
    )


def _total(parts: list[Tensor]) -> Tensor:
    for part in parts[1:]:
        parts[0] += part
    return parts[0]
