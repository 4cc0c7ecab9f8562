"""One pass over the samples: the sky to timelines, timelines to the sky, or both at once.

An *entry* is one peak of one detector in one sub-band (with bilinear projection, one of the peak's
four pixels). At sample t a detector reads Σ v·(I, Q, U) over its entries, with the response
v = (w_I, w_P cos χ, w_P sin χ), where χ is twice the peak's angle on the sky plus the plate's 4φ.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from operators.backends.cpu.simd import (
    BATCH_LANES,
    HAS_AVX512,
    LANES,
    join,
    lane_sum,
    load,
    load_from,
    load_pair,
    multiply_add,
    prefetch,
    splat,
    splat_pair,
    store,
    store_quads,
    use_widest_vectors,
)
from operators.backends.cpu.threads import kernel
from operators.backends.rows import Rows

# Samples taken together, so that a tile's axes and weights are fetched once for all of them.
BLOCK_SAMPLES = 16


@kernel
def polarised_response(axes: Any, weight: Any, turns: tuple, tiny: float) -> tuple:
    """w_P (cos χ, sin χ), from an entry's six numbers in `Rows.basis` and its w_P.

    `turns` holds the sample's pole, then cos 4φ and sin 4φ. Either side may be vectors.
    """
    x, y, z, plate_cos, plate_sin = turns
    b = x * axes[0] + y * axes[1] + z * axes[2]
    a = x * axes[3] + y * axes[4] + z * axes[5]
    scale = weight / (a * a + b * b + tiny)
    cos, sin = (b * b - a * a) * scale, (a + a) * b * scale
    return cos * plate_cos - sin * plate_sin, sin * plate_cos + cos * plate_sin


@kernel
def turned(q: float, u: float, tangent: float) -> tuple:
    """q + iu, turned by twice the angle of this tangent."""
    exact = np.float64(tangent)
    scale = 2 / (1 + exact * exact)
    cos, sin = scale - 1, scale * exact
    return q * cos - u * sin, u * cos + q * sin


@kernel
def fill_responses(rows: Rows, band: int, t: int, start: int, stop: int, out: NDArray) -> None:
    """Write v as a quad for each entry from `start` to `stop`, and on to a whole vector of entries.

    The quad's last lane is spare.
    """
    use_widest_vectors()
    turns = rows.pole[t, 0], rows.pole[t, 1], rows.pole[t, 2], rows.plate[t, 0], rows.plate[t, 1]
    basis, weights, tiny = rows.basis[band], rows.weights[band], out.dtype.type(1e-30)
    count = (stop - start + BATCH_LANES - 1) // BATCH_LANES * BATCH_LANES
    if HAS_AVX512 or out.itemsize == 8:
        for j in range(np.uint64(count)):
            k, quad = np.uint64(start) + j, np.uint64(LANES) * j
            q, u = polarised_response(basis[:, k], weights[1, k], turns, tiny)
            out[quad], out[quad + np.uint64(1)], out[quad + np.uint64(2)] = weights[0, k], q, u
            out[quad + np.uint64(3)] = 0
    else:
        # Here LLVM would build the quads with slow moves between the halves of a register.
        for e in range(start, start + count, BATCH_LANES):
            first = load_from(basis[0], e), load_from(basis[1], e), load_from(basis[2], e)
            second = load_from(basis[3], e), load_from(basis[4], e), load_from(basis[5], e)
            qs, us = polarised_response(first + second, load_from(weights[1], e), turns, tiny)
            store_quads(out, e - start, load_from(weights[0], e), qs, us)
    if rows.shares.size:
        shares, zero = rows.shares[band, t, start:stop], splat(out.dtype.type(0))
        for j in range(stop - start):
            store(out, j, multiply_add(load(out, j), splat(out.dtype.type(shares[j])), zero))
    if rows.shares.shape[2] > rows.pixels.shape[2]:
        tangents = rows.shares[band, t, rows.pixels.shape[2] + start :]
        for j in range(np.uint64(stop - start)):
            at = np.uint64(LANES) * j + np.uint64(1)
            out[at], out[at + np.uint64(1)] = turned(out[at], out[at + np.uint64(1)], tangents[j])


@kernel
def _read(sky: NDArray, pixels: NDArray, responses: NDArray, first: int, peaks: int) -> float:
    total = splat(sky.dtype.type(0))
    for peak in range(peaks):
        e = np.uint64(first + peak)
        total = multiply_add(load(responses, e), load(sky, 2 * pixels[e]), total)
    return lane_sum(total)


@kernel
def _write(
    sky: NDArray, pixels: NDArray, responses: NDArray, first: int, peaks: int, value: float
) -> None:
    for peak in range(peaks):
        e = np.uint64(first + peak)
        cell = 2 * pixels[e] + 1
        store(sky, cell, multiply_add(load(responses, e), splat(value), load(sky, cell)))


@kernel
def _read_pair(
    sky: NDArray, pixels: NDArray, responses: NDArray, first: int, peaks: int, mixing: Any
) -> float:
    total = splat_pair(sky.dtype.type(0))
    for peak in range(peaks):
        e = np.uint64(first + peak)
        response = load(responses, e)
        total = multiply_add(join(response, response), load_pair(sky, 2 * pixels[e]), total)
    return lane_sum(total * mixing)


@kernel
def _write_pair(
    sky: NDArray, pixels: NDArray, responses: NDArray, first: int, peaks: int, values: Any
) -> None:
    for peak in range(peaks):
        e = np.uint64(first + peak)
        response, cell = load(responses, e), 2 * pixels[e] + 1
        store(sky, cell, multiply_add(join(response, response), values, load_pair(sky, cell)))


@kernel
def single_pass(
    samples: NDArray,
    rows: Rows,
    read_gains: NDArray,
    write_gains: NDArray,
    cells: NDArray,
    timelines: NDArray,
    responses: NDArray,
    values: NDArray,
) -> None:
    """Read each detector from the sky, and add what it read back onto the sky.

    The gains are (sub-band, detector). Without `read_gains` the values come from `timelines`
    (detector, sample); without `write_gains` they go there; with both, `timelines` multiplies them
    unless it is empty, and may have one row for all detectors.

    `cells` is (layer, pixel, 2, 4): the sky, and beside it the sum that is added to, so that
    reading a pixel also fetches its sum. `values` and `responses` are scratch space for one tile.
    Or it is (1, pixel, 4, 4): a *pair* of maps, which the sub-bands mix here, and then their sums.
    """
    peaks, bands, paired = len(rows.peaks), len(rows.layers), cells.shape[2] == 4
    detectors = rows.pixels.shape[2] // peaks
    for block in range(0, len(samples), BLOCK_SAMPLES):
        for first in range(0, detectors, len(values)):
            count = min(len(values), detectors - first)
            start, stop = first * peaks, (first + count) * peaks
            for t in samples[block : block + BLOCK_SAMPLES]:
                for d in range(count):
                    values[d] = 0 if read_gains.size else 1
                for band in range(bands):
                    pixels, response = rows.pixels[band, t, start:], responses[band]
                    for quad in range((stop - start) // LANES, (stop - start) // 2, LANES):
                        prefetch(pixels, quad)  # the next tile's indices
                    fill_responses(rows, band, t, start, stop, response)
                    if read_gains.size and paired:
                        sky, gains = cells[0], read_gains[band, first:]
                        mixing = join(splat(rows.mixing[band, 0]), splat(rows.mixing[band, 1]))
                        for d in range(count):
                            read = _read_pair(sky, pixels, response, d * peaks, peaks, mixing)
                            values[d] += gains[d] * read
                    elif read_gains.size:
                        sky, gains = cells[rows.layers[band]], read_gains[band, first:]
                        for d in range(count):
                            values[d] += gains[d] * _read(sky, pixels, response, d * peaks, peaks)
                if not write_gains.size:
                    for d in range(count):
                        timelines[first + d, t] = values[d]
                    continue
                if timelines.size:
                    for d in range(count):
                        values[d] *= timelines[min(first + d, len(timelines) - 1), t]
                for band in range(bands):
                    pixels, response = rows.pixels[band, t, start:], responses[band]
                    gains = write_gains[band, first:]
                    if paired:
                        sky = cells[0]
                        mixing = join(splat(rows.mixing[band, 0]), splat(rows.mixing[band, 1]))
                        for d in range(count):
                            both = mixing * splat_pair(values[d] * gains[d])
                            _write_pair(sky, pixels, response, d * peaks, peaks, both)
                        continue
                    sky = cells[rows.layers[band]]
                    for d in range(count):
                        _write(sky, pixels, response, d * peaks, peaks, values[d] * gains[d])
