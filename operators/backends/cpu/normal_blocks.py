"""Parts of the normal matrix HᵀH: its block on each pixel, or all of it on a coarse grid.

A matrix gets half of Σ weight · h hᵀ over rows h of H, so the whole of it is `out` + `out`ᵀ.
A 3×3 block is stored as three quads.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from operators.backends.cpu.simd import LANES, load, multiply_add, prefetch, splat, store
from operators.backends.cpu.single import fill_responses
from operators.backends.cpu.threads import kernel
from operators.backends.rows import Rows


class Terms(NamedTuple):
    """Scratch space for one row of H, with one term for each slot (node × maps + map) it reads."""

    slots: NDArray
    responses: NDArray  # one quad for each term
    term_of: NDArray  # (slot,): its term, if that term still names it


@kernel
def _names(terms: Terms, term: int, count: int, slot: int) -> bool:
    """Whether `term` is one of this row's `count`, and is the slot's."""
    # Tested first, `term < count` would be a branch that no processor can foresee.
    return (terms.slots[term] == slot) & (term < count)


@kernel
def _add_terms(
    terms: Terms, count: int, mixing: NDArray, node: int, response: NDArray, share: float
) -> int:
    """Add share · mixing · response to the node's terms, new or not. Returns their count."""
    for map_ in range(len(mixing)):
        if mixing[map_] == 0:
            continue
        slot = node * len(mixing) + map_
        term, previous = terms.term_of[np.uint64(slot)], splat(terms.responses.dtype.type(0))
        if _names(terms, term, count, slot):
            previous = load(terms.responses, term)
        else:
            term = np.uint32(count)
            terms.term_of[np.uint64(slot)], terms.slots[term] = term, slot
            count += 1
        store(terms.responses, term, multiply_add(response, splat(share * mixing[map_]), previous))
    return count


@kernel
def _left_factor(quads: NDArray, position: int, weight: float) -> tuple:
    """The I, Q and U of one quad, times `weight`, each spread over all lanes."""
    first = np.uint64(LANES * position)
    i, q, u = quads[first], quads[first + np.uint64(1)], quads[first + np.uint64(2)]
    return splat(i * weight), splat(q * weight), splat(u * weight)


@kernel
def _add_outer(out: NDArray, block: int, left: tuple, right: NDArray) -> None:
    for row in range(3):
        store(out, 3 * block + row, multiply_add(left[row], right, load(out, 3 * block + row)))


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
    peaks, bands, maps = len(rows.peaks), len(rows.mixing), out.shape[1]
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
                    for peak in range(peaks):
                        response = load(own, offset + peak)
                        pixel = owners[pixels[peak]] if owners.size else pixels[peak]
                        if apart:
                            left = _left_factor(own, offset + peak, half * weight)
                            _add_outer(out, pixel, left, response)
                        else:
                            for quad in range(0, 3 * maps * maps, LANES):
                                prefetch(out, 3 * maps * maps * np.int64(pixel) + quad)
                            count = _add_terms(
                                terms, count, rows.mixing[band], pixel, response, one
                            )
                for i in range(count):
                    slot, response = terms.slots[np.uint64(i)], load(terms.responses, i)
                    map_ = np.uint32(slot) % np.uint32(maps)
                    left = _left_factor(terms.responses, i, half * weight)
                    _add_outer(out, slot * maps + map_, left, response)
                    for other in range(slot - map_, slot):
                        j = terms.term_of[np.uint64(other)]
                        if _names(terms, j, count, other):
                            left = _left_factor(terms.responses, j, weight)
                            _add_outer(out, other * maps + map_, left, response)


@kernel
def _coarse_row(
    pick: Any, rows: Rows, nodes: NDArray, shares: NDArray, responses: NDArray, terms: Terms
) -> int:
    """Put one row of H Z in `terms`, and return their count."""
    peaks = len(rows.peaks)
    count, t, start = 0, pick.sample, pick.detector * peaks
    for band in range(len(rows.mixing)):
        fill_responses(rows, band, t, start, start + peaks, responses)
        for peak in range(peaks):
            pixel, response = rows.pixels[band, t, start + peak], load(responses, peak)
            for k in range(nodes.shape[1]):
                node, share = nodes[pixel, k], shares[pixel, k]
                count = _add_terms(terms, count, rows.mixing[band], node, response, share)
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
    """`out` is (slot, slot, 3, 4), for a sky whose pixel p is Σ_k shares[p, k] · node nodes[p, k].

    `picks` are the rows of H to add, as records of sample, detector and weight.
    """
    for pick in picks:
        count = _coarse_row(pick, rows, nodes, shares, responses, terms)
        for i in range(count):
            slot = terms.slots[np.uint64(i)]
            line, left = out[slot], _left_factor(terms.responses, i, pick.weight)
            for j in range(i):
                _add_outer(line, terms.slots[np.uint64(j)], left, load(terms.responses, j))
            left = _left_factor(terms.responses, i, pick.weight * out.dtype.type(0.5))
            _add_outer(line, slot, left, load(terms.responses, i))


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

    `picks` is (group, row), and `templates` has one more axis. `out` is (group, slot, template, 4).
    """
    for group in range(len(picks)):
        for row, pick in enumerate(picks[group]):
            for i in range(_coarse_row(pick, rows, nodes, shares, responses, terms)):
                line, response = out[group, terms.slots[np.uint64(i)]], load(terms.responses, i)
                for k, value in enumerate(templates[group, row]):
                    store(line, k, multiply_add(response, splat(value), load(line, k)))
