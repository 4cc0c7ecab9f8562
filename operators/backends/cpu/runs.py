"""`single_pass` for a scan so slow that a peak stays in one pixel for a run of many samples.

The lanes of a vector are consecutive samples, and a run's pixel is read or added to once.
"""

import numpy as np
from numpy.typing import NDArray

from operators.backends.cpu.simd import (
    BATCH_LANES,
    lane_sum,
    load_from,
    splat_wide,
    store_from,
    use_widest_vectors,
)
from operators.backends.cpu.single import polarised_response
from operators.backends.cpu.threads import kernel
from operators.backends.rows import Rows, Runs

# Runs are cut at multiples of this, so that a block's angles stay in the first-level cache.
RUN_BLOCK = 1024


@kernel
def count_runs(blocks: NDArray, index: NDArray, counts: NDArray) -> None:
    """Add to counts[band, block, entry] the changes of pixel in index[band, sample, entry]."""
    for band in range(len(index)):
        for block in blocks:
            own, total = index[band, block * RUN_BLOCK :][:RUN_BLOCK], counts[band, block]
            for t in range(1, len(own)):
                now, before = own[t], own[t - 1]
                for e in range(len(total)):
                    total[e] += now[e] != before[e]


@kernel
def fill_runs(blocks: NDArray, index: NDArray, runs: Runs, current: NDArray) -> None:
    """`current` is scratch space (2, entry), for the number and the start of each open run."""
    numbers, starts = current[0], current[1]
    for band in range(len(index)):
        for block in blocks:
            own = index[band, block * RUN_BLOCK :][:RUN_BLOCK]
            for e in range(len(numbers)):
                numbers[e], starts[e] = runs.firsts[band, block, e], 0
            for t in range(1, len(own) + 1):
                now, before, last = own[min(t, len(own) - 1)], own[t - 1], t == len(own)
                for e in range(np.uint64(len(numbers))):
                    if now[e] != before[e] or last:
                        runs.lengths[numbers[e]], runs.pixels[numbers[e]] = t - starts[e], before[e]
                        numbers[e], starts[e] = numbers[e] + 1, t


@kernel
def expand_runs(blocks: NDArray, runs: Runs, index: NDArray, current: NDArray) -> None:
    """Undo `fill_runs`. `current` is scratch space for the number and the end of each open run."""
    numbers, ends = current[0], current[1]
    for band in range(len(index)):
        for block in blocks:
            own = index[band, block * RUN_BLOCK :][:RUN_BLOCK]
            for e in range(len(numbers)):
                numbers[e], ends[e] = runs.firsts[band, block, e] - 1, 0
            for t in range(len(own)):
                now, before = own[t], own[max(t - 1, 0)]
                for e in range(np.uint64(len(numbers))):
                    now[e] = before[e]
                    if ends[e] == t:
                        numbers[e] += 1
                        now[e], ends[e] = runs.pixels[numbers[e]], t + runs.lengths[numbers[e]]


@kernel
def _response(rows: Rows, band: int, e: int, turns: NDArray, t: int) -> tuple:
    x, y, z = load_from(turns[0], t), load_from(turns[1], t), load_from(turns[2], t)
    angles, tiny = (
        (x, y, z, load_from(turns[3], t), load_from(turns[4], t)),
        turns.dtype.type(1e-30),
    )
    return polarised_response(rows.basis[band, :, e], rows.weights[band, 1, e], angles, tiny)


@kernel
def _follow(
    place: tuple, rows: Rows, runs: Runs, gain: float, cells: NDArray, scratch: tuple, writing: bool
) -> None:
    """Add what one entry reads in one block to `values`, or add `values` along it to the sums."""
    (band, block, e, count), (turns, values, ramp) = place, scratch
    sky, run, start = cells[rows.layers[band]], runs.firsts[band, block, e], 0
    weight, zero = rows.weights[band, 0, e], splat_wide(values.dtype.type(0))
    while start < count:
        cell, stop = sky[runs.pixels[run]], start + runs.lengths[run]
        i, q, u = gain * weight * cell[0, 0], gain * cell[0, 1], gain * cell[0, 2]
        sum_i = sum_q = sum_u = zero
        for t in range(start, stop, BATCH_LANES):
            cos, sin = _response(rows, band, e, turns, t)
            within = load_from(ramp, max(BATCH_LANES + t - stop, 0))
            if writing:
                value = within * load_from(values, t)
                sum_i, sum_q, sum_u = sum_i + value, sum_q + value * cos, sum_u + value * sin
            else:
                value = within * (i + q * cos + u * sin)
                store_from(values, t, load_from(values, t) + value)
        if writing:
            cell[1, 0] += gain * weight * lane_sum(sum_i)
            cell[1, 1] += gain * lane_sum(sum_q)
            cell[1, 2] += gain * lane_sum(sum_u)
        run, start = run + 1, stop


@kernel
def runs_pass(
    blocks: NDArray,
    rows: Rows,
    runs: Runs,
    read_gains: NDArray,
    write_gains: NDArray,
    cells: NDArray,
    timelines: NDArray,
    scratch: tuple,
) -> None:
    """As `single_pass`, for `blocks` of samples.

    `scratch` has space for a block's five turns and its values, each a vector longer than the
    block, and then a vector of ones followed by one of zeros.
    """
    use_widest_vectors()
    (turns, values, _), peaks = scratch, len(rows.peaks)
    for block in blocks:
        first = block * RUN_BLOCK
        count = min(RUN_BLOCK, len(rows.pole) - first)
        for t in range(count):
            turns[0, t], turns[1, t], turns[2, t] = rows.pole[first + t]
            turns[3, t], turns[4, t] = rows.plate[first + t]
        for d in range(runs.firsts.shape[2] // peaks):
            for t in range(count):
                values[t] = 0 if read_gains.size else 1
            for band in range(len(read_gains)):
                for e in range(d * peaks, (d + 1) * peaks):
                    gain = read_gains[band, d]
                    _follow((band, block, e, count), rows, runs, gain, cells, scratch, False)
            if timelines.size:
                own = timelines[d % len(timelines), first:]
                for t in range(count if write_gains.size else 0):
                    values[t] *= own[t]
                for t in range(0 if write_gains.size else count):
                    own[t] = values[t]
            for band in range(len(write_gains)):
                for e in range(d * peaks, (d + 1) * peaks):
                    gain = write_gains[band, d]
                    _follow((band, block, e, count), rows, runs, gain, cells, scratch, True)
