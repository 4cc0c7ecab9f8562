"""Angles for samples whose own are missing, and for rows that were lost.

Those samples get no weight, but the bolometers still saw the sky during them, and remember it.
"""

import numpy as np
from numpy.typing import NDArray

from qubicml.instrument.clock import GAP_PERIODS, longest_pause

# A telescope that usually moves further than this between samples, in degrees, is not scanning.
LONGEST_STEP_DEG = 3.0
# Across a gap it may seem to move this much faster than on either side, and this much further.
FASTER, FURTHER_DEG = 2.0, 0.05
PLATE_PERIOD_DEG = 90  # of the signal


def _wrapped(angles: NDArray, period: float) -> NDArray:
    return (angles + period / 2) % period - period / 2


def strides(azimuth: NDArray, elevation: NDArray) -> NDArray:
    """About how far the telescope moves from each sample to the next, in degrees."""
    across = _wrapped(np.diff(azimuth), 360) * np.cos(np.radians(elevation[1:]))
    return np.hypot(across, np.diff(elevation))


def is_continuous(azimuth: NDArray, elevation: NDArray) -> bool:
    """Whether it is a scan, as opposed to pointings at random."""
    return len(azimuth) > 1 and bool(np.median(strides(azimuth, elevation)) < LONGEST_STEP_DEG)


def row_numbers(time: NDArray, period: float, azimuth: NDArray, elevation: NDArray) -> NDArray:
    """Each row's place once the short gaps that the telescope scanned through are filled."""
    steps = np.diff(time)
    ticks = (steps / period).round()
    short = (steps > GAP_PERIODS * period) & (steps <= longest_pause(period))
    if not short.any() or not is_continuous(azimuth, elevation):
        return np.arange(len(time))
    moves = strides(azimuth, elevation)
    speed = np.quantile(moves / ticks.clip(1), 0.9)
    smooth = moves <= FASTER * speed * ticks + FURTHER_DEG
    return np.r_[0, np.where(short & smooth, ticks, 1).cumsum()].astype(int)


def interpolate(name: str, values: NDArray, rows: NDArray, count: int) -> NDArray:
    """The time or the angle of that name for `count` rows, from its `values` at some `rows`."""
    known = ~np.isnan(values)
    values, rows, every = values[known], rows[known], np.arange(count)
    if len(rows) == count:
        return values
    if name == "time":
        step = np.median(np.diff(values) / np.diff(rows)) if len(rows) > 1 else 0
        whole = np.interp(every, rows, values - step * rows) + step * every
    elif name == "angle_hwp":
        # A plate keeps its usual rate, which is zero if it is stepped.
        turns = _wrapped(np.diff(values), PLATE_PERIOD_DEG)[np.diff(rows) == 1]
        last = (np.searchsorted(rows, every, "right") - 1).clip(0)
        whole = values[last] + (np.median(turns) if turns.size else 0) * (every - rows[last])
    else:
        whole = np.interp(every, rows, np.unwrap(values, period=360))
    whole[rows] = values
    return whole
