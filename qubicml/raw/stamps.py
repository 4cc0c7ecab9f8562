"""The Unix time of each row of a table, from its pulse per second (PPS) and its GPS date."""

import numpy as np
from numpy.typing import NDArray

EARLIEST_GPS_S = 1_494_486_000  # the receiver gives less until it has a fix
MARKS_AVERAGED = 31
LATENCY_ROWS = 256  # among which the computer has received one without delay


def ticks_of(counter: NDArray | None, modulus: int, computer: NDArray) -> NDArray:
    """Each row's number had none been lost, from a counter that wraps and the computer's clock."""
    steps = np.ones(len(computer) - 1) if counter is None else np.diff(counter) % modulus
    if not np.mean(steps == 1) > 0.5:
        return np.arange(len(computer), dtype=float)
    steps[steps == 0] = modulus
    ticks = np.r_[0, steps.cumsum()]
    span = min(LATENCY_ROWS, len(steps))
    period = np.median((computer[span:] - computer[:-span]) / (ticks[span:] - ticks[:-span]))
    if counter is None or not period > 0:
        return ticks
    # Whole turns of the counter show as a delay that lasts, unlike that of a busy computer.
    delay = computer / period - ticks
    for row in np.flatnonzero(np.diff(delay) > modulus / 2) + 1:
        rise = delay[row : row + span].min() - delay[max(row - span, 0) : row].min()
        ticks[row:] += modulus * max(round(rise / modulus), 0)
    return ticks


def gps_times(ticks: NDArray, marks: NDArray, gps: NDArray, read_later: int = 0) -> NDArray | None:
    """None if GPS is unusable. A second begins just before each of the rows `marks`.

    The marks are counted, and the usual difference from the `gps` date of their rows, or of those
    `read_later`, gives the first one's second. A date that turns late then moves no sample.
    """
    marks = marks[(marks > 0) & (marks + read_later < len(ticks))]
    marks = marks[ticks[marks] - ticks[marks - 1] == 1]
    if len(marks) < 2 or not gps.min() >= EARLIEST_GPS_S or not np.ptp(gps):
        return None
    steps = np.diff(places := ticks[marks] - 0.5)
    usual = np.quantile(steps, 0.5, method="lower")
    rate = steps[np.abs(steps - usual) <= 0.1 * usual].mean()
    counted = np.r_[0, np.rint(steps / rate).cumsum()]
    first = np.quantile(gps[marks + read_later] - counted, 0.5, method="lower")
    # A mark is known only to a row, so the clock's wander is averaged where it is that steady.
    wander = counted - places / rate
    half = min(MARKS_AVERAGED, len(marks)) // 2
    window = np.ones(2 * half + 1)
    sums, counts = (
        np.convolve(x, window)[half : half + len(marks)] for x in (wander, np.ones(len(marks)))
    )
    wander = np.where(np.abs(sums / counts - wander) < 1 / rate, sums / counts, wander)
    return first + ticks / rate + np.interp(ticks, places, wander)


def computer_times(ticks: NDArray, computer: NDArray, nominal_period: float) -> NDArray:
    """The steady clock that fits the computer's. The nominal period is some 0.7% off."""
    if not np.ptp(computer):
        return computer[0] + ticks * nominal_period
    return computer[0] + np.polyval(np.polyfit(ticks, computer - computer[0], 1), ticks)
