"""Assembled parts of HᵀH for a readout, which the inverse of P is built from."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from operators.kernels.normal_blocks import Terms, accumulate
from operators.kernels.simd import LANES
from operators.kernels.sweep import Rows
from operators.kernels.threads import in_threads
from operators.readout import Readout, between_flushes, tile_scratch


def assemble(
    readout: Readout,
    plane: int,
    mask: NDArray | None,
    nodes: NDArray | None = None,
    stride: int = 1,
) -> tuple[slice, Tensor]:
    """Σ mask · h hᵀ over one focal plane's rows h of the readout, in units of its largest gain.

    Returns the maps that the plane sees, and a matrix over their (map, Stokes) pairs, m in all:
    (pixel, m, m), the block of each pixel; or, if `nodes` gives a node for each of the sky's
    pixels, (node, m, node, m), from one detector in `stride`.
    """
    unit = readout.replace(peak_weights=readout.peak_weights * readout.gains[..., None] / gain_unit(readout))
    _, maps, rows = list(unit.by_plane(np.float32))[plane]
    coupled = nodes is not None
    nodes = np.arange(readout.sky.axes["pixel"]) if nodes is None else nodes
    in_sky, in_table = readout.pixel_pairs()
    node_of = np.full(len(readout.table.pixels), -1, np.int32)
    node_of[in_table] = nodes[in_sky]
    count, fed = int(nodes.max()) + 1, maps.stop - maps.start
    shape = count, count if coupled else 1, fed, fed, 3, LANES
    weights = np.empty((0, 0), np.float32) if mask is None else mask[plane]

    def work(samples: NDArray) -> Tensor:
        scratch = tile_scratch(rows)[0], _terms(rows, count)

        def partial(run: NDArray) -> Tensor:
            out = torch.zeros(shape)
            accumulate(run, rows, weights, node_of, stride, coupled, out.numpy(), *scratch)
            return out

        if coupled:
            return partial(samples)
        total = torch.zeros(shape, dtype=torch.float64)
        for run in between_flushes(samples, rows, count):
            total += partial(run)
        return total

    order = readout.table.samples_by_place if mask is None else readout.table.samples
    first, *others = in_threads(work, order)
    for other in others:
        first += other
    stokes = len(readout.sky.stokes)
    half = first[..., :stokes, :stokes].permute(0, 2, 4, 1, 3, 5)
    if coupled:
        square = half.reshape(count * fed * stokes, -1)
        return maps, (square + square.T).reshape(count, fed * stokes, count, -1)
    blocks = half.reshape(count, fed * stokes, -1)
    return maps, blocks + blocks.mT


def gain_unit(readout: Readout) -> float:
    """The largest response of any entry, which keeps the sums within the range of float32."""
    return float(np.abs(readout.peak_weights * readout.gains[..., None]).max()) or 1.0


def _terms(rows: Rows, nodes: int) -> Terms:
    most = len(rows.maps) * len(rows.peaks)
    node, map_, earlier = np.zeros((3, most), np.int64)
    return Terms(node, map_, np.zeros(LANES * most, np.float32), earlier, np.zeros(nodes, np.int32))
