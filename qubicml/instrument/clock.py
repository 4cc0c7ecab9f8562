"""The steady clock behind time stamps that jitter, are rounded or come in bursts.

Detectors are sampled at one rate, so within a stretch that has lost no row, t_i = t_0 + i Δt.
"""

import numpy as np
from numpy.typing import NDArray

# A step in time this many periods long, or backward, leaves out samples.
GAP_PERIODS = 1.5
# A pause longer than both of these is one between scans, whatever the stamps do otherwise.
PAUSE_S, PAUSE_PERIODS = 2.0, 10
# Times are steady if most steps are the usual one to this fraction of it.
STEADY, MOST = 0.25, 0.8
LEAST_STAMPS = 4


def sampling_period(time: NDArray) -> float | None:
    """The mean of the usual steps, which averages away the rounding of large times."""
    steps = np.diff(time)
    steps = steps[steps > 0]
    if not steps.size:
        return None
    return float(steps[steps <= GAP_PERIODS * np.quantile(steps, 0.5, method="lower")].mean())


def longest_pause(period: float) -> float:
    """In seconds, within one scan."""
    return max(PAUSE_S, PAUSE_PERIODS * period)


def steady_times(stamps: NDArray) -> NDArray:
    """The times of a steady clock, with its gaps, that best explain the stamps. In seconds.

    Stamps that are steady already, or that no steady clock explains, come back as they are.
    """
    steps = np.diff(stamps)
    if len(steps) < LEAST_STAMPS:
        return stamps
    usual = float(np.median(np.abs(steps)))
    pauses = np.abs(steps) > longest_pause(usual)
    mean = steps[~pauses].mean()
    # The stamps of a burst, or of one tick of a coarse clock, are far closer than its samples.
    leaps = np.flatnonzero((steps > mean) & ~pauses)
    in_bursts = usual < mean / 2 and len(leaps) >= LEAST_STAMPS
    if mean <= 0 or (not in_bursts and _is_steady(steps[~pauses], usual)):
        return stamps

    rows = leaps + 1 if in_bursts else np.arange(len(stamps))
    scan = np.r_[0, pauses.cumsum()]
    period, gaps = _find_gaps(rows, stamps[rows] - stamps[0], scan[rows])
    if not period > 0:
        return stamps
    absent = np.zeros(len(stamps))
    absent[rows[1:]] = gaps
    ticks = np.arange(len(stamps)) + absent.cumsum()
    period, _ = _fit_lines(ticks[rows], stamps[rows] - stamps[0], scan[rows])
    times = ticks * period + _means(stamps - stamps[0] - ticks * period, scan)[scan] + stamps[0]
    return times if np.abs(times - stamps).max() <= max(PAUSE_S, 2 * period) else stamps


def _is_steady(steps: NDArray, usual: float) -> bool:
    """Whether most steps are the usual one, and the others are gaps or steps back."""
    regular = np.abs(steps - usual) < STEADY * usual
    gaps = (steps > (2 - STEADY) * usual) | (steps < -(1 - STEADY) * usual)
    # Stamps rounded to a tick a little under the period would pass for ones with many single gaps.
    spacings = np.diff(np.flatnonzero(np.abs(steps - 2 * usual) < STEADY * usual))
    many = len(spacings) > max((1 - MOST) * len(steps), LEAST_STAMPS)
    evenly = many and np.ptp(np.quantile(spacings, [0.1, 0.9])) <= 1
    return bool((regular | gaps).all() and not evenly)


def _means(values: NDArray, groups: NDArray) -> NDArray:
    return np.bincount(groups, values) / np.bincount(groups).clip(1)


def _fit_lines(x: NDArray, y: NDArray, groups: NDArray) -> tuple[float, NDArray]:
    """The one slope, and each group's intercept, of least squares."""
    across = x - _means(x, groups)[groups]
    slope = float(across @ (y - _means(y, groups)[groups]) / max(across @ across, 1e-300))
    return slope, _means(y - slope * x, groups)


def _find_gaps(rows: NDArray, stamps: NDArray, scan: NDArray) -> tuple[float, NDArray]:
    """The period, and how many rows are absent between each two of these rows.

    A gap is a lasting rise of t_i − i Δt. Rises are sought between the means of the stamps before
    and after each place, and are kept while the stretches on either side bear them out.
    """
    from scipy.signal import find_peaks

    within = np.diff(scan) == 0
    steps = np.diff(np.stack([stamps, rows])) * within
    totals = np.pad(np.pad(steps.cumsum(1), ((0, 0), (1, 0))).cumsum(1), ((0, 0), (1, 0)))
    # The narrowest window that averages the jitter to a small part of a period, or else the best.
    tried = []
    for width in 2 ** np.arange(int(np.log2(max(len(rows) / 4, 1))) + 1):
        later, count = (
            totals[:, 2 * width :] - 2 * totals[:, width:-width] + totals[:, : -2 * width]
        ) / width
        period = np.median(later[count > 0] / count[count > 0]) if count.any() else 0
        if period > 0:
            rise = later / period - count
            tried.append((np.quantile(np.abs(rise), MOST), width, rise))
            if tried[-1][0] < STEADY:
                break
    gaps = np.zeros(len(within))
    if not tried:
        return 0, gaps
    scatter, width, rise = min(tried, key=lambda one: one[0])
    rises = np.zeros(len(within), bool)
    rises[find_peaks(rise, height=0.5, distance=width)[0] + width - 1] = True
    while True:
        cuts = rises | ~within
        stretch = np.r_[0, cuts.cumsum()]
        period, levels = _fit_lines(rows, stamps, stretch)
        sizes = np.bincount(stretch)
        gaps[cuts] = np.diff(levels) / period
        doubt = np.zeros(len(gaps))
        doubt[cuts] = scatter * np.sqrt(width / 2 * (1 / sizes[1:] + 1 / sizes[:-1]))
        borne_out = rises & (gaps > np.maximum(0.5, 4 * doubt))
        if (borne_out == rises).all():
            return period, gaps.round() * (rises & within)
        rises = borne_out
