"""Glitches, flux jumps and saturation, found in each detector's timeline."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from qubicml.data.repairs import Cause

# An event starts with a difference of this many of its standard deviations between two samples.
# Gaussian noise gives one in 5e8.
THRESHOLD = 6.0
WINDOW = 8  # samples whose median gives the level on either side of an event
# In units of σ: a level that is regained, a lasting jump, and a sample still on a glitch's tail.
SETTLED, JUMPED, ON_TAIL = 1.5, 4.0, 2.5
MOST_EVENTS_SHARE = 0.1  # of a detector's samples, beyond which it is not worth repairing
SCATTER_SAMPLES = 4096
STUCK_SAMPLES, SATURATED_SAMPLES = 5, 3
# Equal neighbours are a fault only if the typical detector has fewer than this share of them.
MOST_REPEATS = 0.02


class Event(NamedTuple):
    row: int
    start: int
    stop: int
    cause: Cause


def medians(values: NDArray, valid: NDArray, share: float = 0.5) -> NDArray:
    """Each row's median, or another quantile, over its valid samples; zero if there are none."""
    ordered = np.sort(np.where(valid, values, np.inf))
    counts = np.count_nonzero(valid, -1)
    return np.where(counts > 0, ordered[np.arange(len(values)), (counts * share).astype(int)], 0)


def scatter(values: NDArray, valid: NDArray, lag: int = 1) -> NDArray:
    """Each row's white level, from the median difference of neighbours. Events hardly move it."""
    if values.shape[-1] <= lag:
        return np.zeros(len(values))
    every = max(values.shape[-1] // (SCATTER_SAMPLES if lag == 1 else SCATTER_SAMPLES // 16), 1)
    later, earlier = slice(lag, None, every), slice(0, -lag, every)
    steps = np.abs(values[:, later] - values[:, earlier])
    return medians(steps, valid[:, later] & valid[:, earlier]).astype(float) / (0.6745 * 2**0.5)


def runs(mask: NDArray) -> NDArray:
    """The start and the stop of each run of true values, as (run, 2)."""
    return np.flatnonzero(np.diff(mask, prepend=False, append=False)).reshape(-1, 2)


def frozen_runs(tod: NDArray, valid: NDArray) -> list[Event]:
    """Where a detector holds one value: at a limit of its range, or anywhere else for longer."""
    repeats = (tod[:, 1:] == tod[:, :-1]) & valid[:, 1:] & valid[:, :-1]
    shares = np.count_nonzero(repeats, -1) / np.count_nonzero(valid, -1).clip(1)
    alive, events = valid.any(-1), []
    if not alive.any() or np.quantile(shares[alive], 0.1) > MOST_REPEATS:
        return []
    for row in np.flatnonzero(shares).tolist():
        values, held = tod[row], np.zeros(tod.shape[-1], bool)
        for start, stop in runs(repeats[row]):
            held[start : stop + 1] |= stop + 1 - start >= STUCK_SAMPLES
        for limit in {values[valid[row]].min(), values[valid[row]].max()}:
            at_limit = (values == limit) & valid[row]
            visits = runs(at_limit)
            if len(visits) > 1 and at_limit.sum() >= SATURATED_SAMPLES:
                events += [Event(row, a, b, Cause.SATURATED) for a, b in visits]
                held &= ~at_limit
        events += [Event(row, a, b, Cause.STUCK) for a, b in runs(held)]
    return events


def sudden_events(
    residual: NDArray, valid: NDArray, sigma: NDArray, guard: NDArray | None
) -> list[Event]:
    """Glitches and jumps in timelines from which the sky and a baseline have been taken.

    A change that is within the `guard` of its samples may be the sky's, and is left alone.
    """
    limits, events = THRESHOLD * 2**0.5 * sigma, []
    steps = np.diff(residual)
    rough = (steps.max(-1, initial=0) > limits) | (steps.min(-1, initial=0) < -limits)
    for row in np.flatnonzero((rough | ~valid.all(-1)) & (sigma > 0)).tolist():
        places = np.flatnonzero(valid[row])
        values = residual[row, places] / sigma[row]
        # Across a gap a drift may have gone on, as a random walk at most.
        allowed = THRESHOLD * np.sqrt(2 + (np.diff(places) - 1) / WINDOW)
        if guard is not None:
            allowed += (guard[row, places[1:]] + guard[row, places[:-1]]) / sigma[row]
        onsets = np.flatnonzero(np.abs(np.diff(values)) > allowed) + 1
        if len(onsets) > MOST_EVENTS_SHARE * len(values) + WINDOW:
            events.append(Event(row, 0, len(valid[row]), Cause.UNSTABLE))
            continue
        stop = 0
        for onset in onsets.tolist():
            if onset > stop or not stop:
                start, stop, cause = _extent(values, onsets, onset, stop)
                events.append(Event(row, places[start], places[stop - 1] + 1, cause))
    return events


def across_guard(events: list[Event], surer: list[Event], guarded: NDArray) -> list[Event]:
    """With each jump that is not among the `surer` events widened to all its `guarded` stretch.

    Its step is then measured on samples that no source reaches, so a false one takes nothing out.
    """
    sure = [x for x in surer if x.cause is Cause.JUMP]
    known, widened = {(x.row, x.start) for x in sure}, set()
    for row, start, stop, cause in events:
        if cause is Cause.JUMP and (row, start) not in known:
            clear, samples = np.flatnonzero(~guarded[row]), guarded.shape[-1]
            start = min(clear[clear <= start].max(initial=-1) + 1, start)
            stop = clear[clear >= stop].min(initial=samples)
            widened.add(
                Event(row, start, stop, cause if start > 0 and stop < samples else Cause.GLITCH)
            )
    return [x for x in events if x.cause is not Cause.JUMP] + sure + sorted(widened)


def _level(values: NDArray) -> float:
    return sorted(values.tolist())[len(values) // 2]


def _extent(values: NDArray, onsets: NDArray, onset: int, since: int) -> tuple[int, int, Cause]:
    """The event that begins at `onset`, in values of unit noise. The last one ended at `since`."""
    start, stop = onset - 1, onset + 1
    before = _level(values[max(onset - WINDOW, min(since, start)) : onset])
    while stop < len(values):
        width = max(WINDOW, (stop - start) // 2)
        close = onsets[(onsets >= stop) & (onsets < stop + WINDOW // 2)]
        if close.size:
            stop = close[-1] + 1
            continue
        after, later = _level(values[stop : stop + width]), values[stop + width : stop + 3 * width]
        away = after - before
        # A tail is still on its way back, where a jump stays.
        returning = later.size and SETTLED < (after - _level(later)) * np.sign(away) < 2 * abs(away)
        if abs(away) > SETTLED and returning and stop - start < len(values) // 4:
            stop += width // 2
        elif abs(values[stop] - after) > ON_TAIL:
            stop += 1
        else:
            return start, stop, Cause.JUMP if abs(away) > JUMPED else Cause.GLITCH
    return start, len(values), Cause.GLITCH
