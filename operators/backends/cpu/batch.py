"""`single_pass` for sixteen skies at once, one in each lane of a vector register.

They share the work of finding each entry's pixel and response.
"""

import numpy as np
from numpy.typing import NDArray

from operators.backends.cpu.simd import (
    LANES,
    load_wide,
    multiply_add,
    prefetch,
    splat_wide,
    store,
    use_widest_vectors,
)
from operators.backends.cpu.single import fill_responses
from operators.backends.cpu.threads import kernel
from operators.backends.rows import Rows

# Where the order is free, a visit takes so many detectors of one sample.
VISIT_DETECTORS = 14
VISITS_AHEAD = 4


@kernel
def _response(responses: NDArray, entry: int, stokes: int) -> NDArray:
    return splat_wide(responses[np.uint64(LANES * entry + stokes)])


@kernel
def _read(sky: NDArray, pixels: NDArray, responses: NDArray, first: int, peaks: int) -> NDArray:
    i = q = u = splat_wide(sky.dtype.type(0))
    for peak in range(peaks):
        e = first + peak
        cell = 3 * np.int64(pixels[np.uint64(e)])
        i = multiply_add(_response(responses, e, 0), load_wide(sky, cell), i)
        q = multiply_add(_response(responses, e, 1), load_wide(sky, cell + 1), q)
        u = multiply_add(_response(responses, e, 2), load_wide(sky, cell + 2), u)
    return i + (q + u)


@kernel
def _write(
    sums: NDArray, pixels: NDArray, responses: NDArray, first: int, peaks: int, value: NDArray
) -> None:
    for peak in range(peaks):
        e = first + peak
        cell = 3 * np.int64(pixels[np.uint64(e)])
        for stokes in range(3):
            before = load_wide(sums, cell + stokes)
            store(sums, cell + stokes, multiply_add(_response(responses, e, stokes), value, before))


@kernel
def batch_pass(
    visits: NDArray,
    rows: Rows,
    read_gains: NDArray,
    write_gains: NDArray,
    skies: NDArray,
    sums: NDArray,
    timelines: NDArray,
    responses: NDArray,
    values: NDArray,
) -> None:
    """`skies` and `sums` are (layer, pixel, 3, lane), and `values` is (detector of a tile, lane).

    A visit is a sample and the first detector of a tile.
    `timelines` is (member, detector, sample). Between reading and writing, its first member alone
    multiplies every lane.
    """
    use_widest_vectors()
    peaks, bands, zero = len(rows.peaks), len(rows.layers), splat_wide(values.dtype.type(0))
    detectors = rows.pixels.shape[2] // peaks
    for place in range(len(visits)):
        t, first = visits[place, 0], visits[place, 1]
        count = min(len(values), detectors - first)
        start, stop = first * peaks, (first + count) * peaks
        ahead = visits[min(place + VISITS_AHEAD, len(visits) - 1)]
        for band in range(bands):
            for quad in range(0, count * peaks // LANES + LANES, LANES):
                prefetch(rows.pixels[band, ahead[0], ahead[1] * peaks :], quad)
        for d in range(count):
            store(values, d, zero)
        for band in range(bands):
            pixels, response = rows.pixels[band, t, start:], responses[band]
            fill_responses(rows, band, t, start, stop, response)
            if read_gains.size:
                sky, gains = skies[rows.layers[band]], read_gains[band, first:]
                for d in range(count):
                    read = _read(sky, pixels, response, d * peaks, peaks)
                    store(
                        values,
                        d,
                        multiply_add(splat_wide(gains[d]), read, load_wide(values, d)),
                    )
        if not (read_gains.size and write_gains.size):
            for member in range(len(timelines)):
                own = timelines[member, first:, t]
                for d in range(count):
                    if read_gains.size:
                        own[d] = values[d, member]
                    else:
                        values[d, member] = own[d]
        for band in range(bands if write_gains.size else 0):
            pixels, response = rows.pixels[band, t, start:], responses[band]
            layer, gains = sums[rows.layers[band]], write_gains[band, first:]
            for d in range(count):
                masked = read_gains.size and timelines.size
                row = min(first + d, timelines.shape[1] - 1)
                gain = gains[d] * timelines[0, row, t] if masked else gains[d]
                _write(layer, pixels, response, d * peaks, peaks, gain * load_wide(values, d))
