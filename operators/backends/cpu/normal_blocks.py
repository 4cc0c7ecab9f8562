"""Parts of the normal matrix HᵀH: its block on each pixel, or all of it on a coarse grid.

A matrix gets half of Σ weight · h hᵀ over rows h of H, so the whole of it is `out` + `out`ᵀ.
A 3×3 block is stored as three quads.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from operators.backends.cpu.simd import LANES, load, multiply_add, splat, spread_lanes, store
from operators.backends.cpu.single import fill_responses
from operators.backends.cpu.threads import kernel
from operators.backends.rows import Rows


class Terms(NamedTuple):
    """Scratch space for one row of H, with one term for each node (or pixel) that it reads."""

    nodes: NDArray
    responses: NDArray  # (term, map, quad)
    maps: NDArray  # (term, 2): the first map that it reads, and one past the last
    term_of: NDArray  # (node,): its term, if that term still names it


@kernel
def _maps_read(mixing: NDArray) -> tuple:
    """The first map that a sub-band reads, and one past the last."""
    first, last = 0, len(mixing)
    while first < last - 1 and mixing[first] == 0:
        first += 1
    while first < last - 1 and mixing[last - 1] == 0:
        last -= 1
    return first, last


@kernel
def _add_term(
    terms: Terms, count: int, mixing: NDArray, read: tuple, node: int, response: Any, share: float
) -> int:
    """Add share · mixing · response to the node's term, new or not. Returns the terms' count."""
    maps, term = len(mixing), terms.term_of[np.uint64(node)]
    # Whether a term is new follows no pattern, so it must cost no branch.
    known = (terms.nodes[term] == node) & (term < count)
    term = term if known else np.uint32(count)
    terms.term_of[np.uint64(node)], terms.nodes[term] = term, node
    terms.maps[term, 0] = min(terms.maps[term, 0] if known else maps, read[0])
    terms.maps[term, 1] = max(terms.maps[term, 1] if known else 0, read[1])
    kept = splat(terms.responses.dtype.type(known))
    for map_ in range(maps):
        at = term * maps + map_
        before = load(terms.responses, at) * kept
        store(terms.responses, at, multiply_add(response, splat(share * mixing[map_]), before))
    return count + (not known)


@kernel
def _left_factor(quads: NDArray, position: int, weight: float) -> tuple:
    """The I, Q and U of one quad, times `weight`, each spread over all lanes."""
    return spread_lanes(load(quads, position) * splat(weight))


@kernel
def _add_outer(out: NDArray, block: int, left: tuple, right: NDArray) -> None:
    for row in range(3):
        store(out, 3 * block + row, multiply_add(left[row], right, load(out, 3 * block + row)))


@kernel
def _add_own_blocks(out: NDArray, place: int, terms: Terms, term: int, weight: float) -> None:
    """Add half of a term's product with itself to the (map, map) blocks at this `place`."""
    quads, maps, low = terms.responses, terms.responses.shape[1], terms.maps[term, 0]
    for a in range(low, terms.maps[term, 1]):
        line, left = (place * maps + a) * maps, _left_factor(quads, term * maps + a, weight)
        for b in range(low, a):
            _add_outer(out, line + b, left, load(quads, term * maps + b))
        _add_outer(out, line + a, left, load(quads, term * maps + a) * splat(quads.dtype.type(0.5)))


@kernel
def add_pixel_blocks(
    samples: NDArray,
    rows: Rows,
    mask: NDArray,
    owners: NDArray,
    out: NDArray,
    responses: NDArray,
    terms: Terms,
) -> None:
    """`out` is (pixel, map, map, 3, 4), and `responses` is scratch space for one tile.

    `owners`, unless empty, gives the larger pixel of `out` that holds each one of `rows`.
    """
    peaks, bands = len(rows.peaks), len(rows.mixing)
    detectors, tile = rows.pixels.shape[2] // peaks, responses.shape[1] // (LANES * peaks)
    one, half = out.dtype.type(1), out.dtype.type(0.5)
    # In one sub-band, the nearest pixels of a detector's peaks are degrees apart: nothing to merge.
    apart = rows.mixing.size == 1 and not rows.shares.size
    for t in samples:
        for first in range(0, detectors, tile):
            last = min(first + tile, detectors)
            for band in range(bands):
                fill_responses(rows, band, t, first * peaks, last * peaks, responses[band])
            for detector in range(first, last):
                weight = mask[detector, t] if mask.size else one
                count, offset = 0, (detector - first) * peaks
                for band in range(bands):
                    own, pixels = responses[band], rows.pixels[band, t, detector * peaks :]
                    mixing = rows.mixing[band]
                    read = _maps_read(mixing)
                    for peak in range(peaks):
                        response = load(own, offset + peak)
                        pixel = owners[pixels[peak]] if owners.size else pixels[peak]
                        if apart:
                            left = _left_factor(own, offset + peak, half * weight)
                            _add_outer(out, pixel, left, response)
                        else:
                            count = _add_term(terms, count, mixing, read, pixel, response, one)
                for i in range(np.uint64(count)):
                    _add_own_blocks(out, terms.nodes[i], terms, np.int64(i), weight)


@kernel
def _coarse_row(
    pick: Any, rows: Rows, nodes: NDArray, shares: NDArray, responses: NDArray, terms: Terms
) -> int:
    """Put one row of H Z in `terms`, and return their count."""
    peaks = len(rows.peaks)
    count, t, start = 0, pick.sample, pick.detector * peaks
    for band in range(len(rows.mixing)):
        fill_responses(rows, band, t, start, start + peaks, responses)
        mixing = rows.mixing[band]
        read = _maps_read(mixing)
        for peak in range(peaks):
            pixel, response = rows.pixels[band, t, start + peak], load(responses, peak)
            for k in range(nodes.shape[1]):
                node, share = nodes[pixel, k], shares[pixel, k]
                count = _add_term(terms, count, mixing, read, node, response, share)
    return count


@kernel
def add_coarse_matrix(
    picks: NDArray,
    rows: Rows,
    nodes: NDArray,
    shares: NDArray,
    out: NDArray,
    responses: NDArray,
    terms: Terms,
) -> None:
    """`out` is (node, node, map, map, 3, 4). The sky's pixel p is Σ_k shares[p, k] · nodes[p, k].

    `picks` are the rows of H to add, as records of sample, detector and weight.
    """
    quads, maps = terms.responses, terms.responses.shape[1]
    for pick in picks:
        for i in range(_coarse_row(pick, rows, nodes, shares, responses, terms)):
            node = terms.nodes[i]
            line = out[node]
            _add_own_blocks(line, node, terms, i, pick.weight)
            for a in range(terms.maps[i, 0], terms.maps[i, 1]):
                left = _left_factor(quads, i * maps + a, pick.weight)
                for j in range(np.uint64(i)):
                    first, own = (terms.nodes[j] * maps + a) * maps, np.int64(j) * maps
                    if maps > 2:
                        for b in range(terms.maps[j, 0], terms.maps[j, 1]):
                            _add_outer(line, first + b, left, load(quads, own + b))
                        continue
                    _add_outer(line, first, left, load(quads, own))
                    if maps == 2:
                        _add_outer(line, first + 1, left, load(quads, own + 1))


@kernel
def add_coarse_overlaps(
    picks: NDArray,
    templates: NDArray,
    rows: Rows,
    nodes: NDArray,
    shares: NDArray,
    out: NDArray,
    responses: NDArray,
    terms: Terms,
) -> None:
    """Σ template · h over each group of rows h of H Z, as in `add_coarse_matrix`.

    `picks` is (group, row), and `templates` has one more axis.
    `out` is (group, node, map, template, 4).
    """
    for group in range(len(picks)):
        for row, pick in enumerate(picks[group]):
            for i in range(_coarse_row(pick, rows, nodes, shares, responses, terms)):
                for map_ in range(terms.maps[i, 0], terms.maps[i, 1]):
                    line, response = (
                        out[group, terms.nodes[i], map_],
                        load(terms.responses[i], map_),
                    )
                    for k, value in enumerate(templates[group, row]):
                        store(line, k, multiply_add(response, splat(value), load(line, k)))
