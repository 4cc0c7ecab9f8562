"""Parts of the normal matrix HᵀWH: its block on each pixel, or all of it on a coarse grid."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from operators.kernels.simd import LANES, load, multiply_add, splat, store
from operators.kernels.sweep import Rows, fill_responses
from operators.kernels.threads import kernel


class Terms(NamedTuple):
    """Scratch space for one detector's row of H, with one term for each (node, map) that it reads."""

    nodes: NDArray
    maps: NDArray
    responses: NDArray  # one quad for each term
    earlier: NDArray  # the previous term on the same node, or −1
    latest: NDArray  # (node,): its newest term, if that term still names it


@kernel
def _add_outer(out: NDArray, block: int, responses: NDArray, i: int, j: int, weight: float) -> None:
    """Add weight · v_i v_jᵀ to the three quads of `block`."""
    right = load(responses, j)
    for row in range(3):
        left, cell = splat(responses[np.uint64(LANES * i + row)] * weight), 3 * block + row
        store(out, cell, multiply_add(left, right, load(out, cell)))


@kernel
def _collect_terms(
    rows: Rows, t: int, detector: int, offset: int, responses: NDArray, node_of: NDArray, terms: Terms
) -> int:
    """Merge a detector's entries, which start at `offset` in `responses`. Returns how many remain."""
    peaks, count = len(rows.peaks), 0
    one = splat(responses.dtype.type(1))
    for band in range(len(rows.maps)):
        map_, pixels = rows.maps[band], rows.index[band, t, detector * peaks :]
        for peak in range(peaks):
            node = node_of[pixels[peak]]
            if node < 0:
                continue
            response, newest = load(responses[band], offset + peak), terms.latest[np.uint32(node)]
            if newest >= count or terms.nodes[np.uint32(newest)] != node:
                newest = -1
            # Sub-bands come in the order of their maps, so only the newest term can share this one's.
            if newest >= 0 and terms.maps[newest] == map_:
                merged = multiply_add(response, one, load(terms.responses, newest))
                store(terms.responses, newest, merged)
                continue
            new = np.uint32(count)
            terms.nodes[new], terms.maps[new], terms.earlier[new] = node, map_, newest
            terms.latest[np.uint32(node)] = count
            store(terms.responses, count, response)
            count += 1
    return count


@kernel
def accumulate(
    samples: NDArray,
    rows: Rows,
    mask: NDArray,
    node_of: NDArray,
    stride: int,
    couple_nodes: bool,
    out: NDArray,
    responses: NDArray,
    terms: Terms,
) -> None:
    """Add half of Σ mask · h hᵀ over rows h of H, so that the matrix is `out` plus its transpose.

    Pixel p counts as node node_of[p], or not at all if that is negative. `out` is
    (node, node, map, map, 3, 4) if `couple_nodes`, or else the diagonal, (node, 1, map, map, 3, 4).
    Each sample takes one detector in `stride`, starting from a different one.
    """
    peaks, (_, partners, maps) = len(rows.peaks), out.shape[:3]
    detectors = rows.index.shape[2] // peaks
    tile = responses.shape[1] // (LANES * peaks) if stride == 1 else 1
    for t in samples:
        for first in range(t * 7919 % stride, detectors, tile * stride):
            last = min(first + tile, detectors)
            for band in range(len(rows.maps)):
                fill_responses(rows, band, t, first * peaks, last * peaks, responses[band])
            for detector in range(first, last):
                weight = mask[detector, t] if mask.size else out.dtype.type(1)
                half, offset = weight * out.dtype.type(0.5), (detector - first) * peaks
                for i in range(_collect_terms(rows, t, detector, offset, responses, node_of, terms)):
                    node, map_ = terms.nodes[i], terms.maps[i]
                    own = ((node * partners + couple_nodes * node) * maps + map_) * maps + map_
                    _add_outer(out, own, terms.responses, i, i, half)
                    j = i - 1 if couple_nodes else terms.earlier[i]
                    while j >= 0:
                        pair = node * partners + couple_nodes * terms.nodes[j]
                        block = (pair * maps + map_) * maps + terms.maps[j]
                        _add_outer(out, block, terms.responses, i, j, weight)
                        j = j - 1 if couple_nodes else terms.earlier[j]
