"""The stretches of a scan in which the telescope moves steadily, and how the air then drifts."""

from itertools import pairwise

import numpy as np
import scipy  # loads its parts when they are first used, which keeps commands quick to start
from numpy.typing import NDArray

from qubicml.instrument.astrometry import turn_to
from qubicml.instrument.missing_angles import strides
from qubicml.instrument.pointing import Pointing

LONGEST_LEG_S, SMOOTHING_S, LEAST_SAMPLES = 25.0, 0.3, 3
# A detector is left out if it lacks this share of the samples, and so is a sample that lacks this
# share of the detectors. Both bound the work of filling the gaps.
MOST_MISSING = 0.1


def legs_of(pointing: Pointing, valid: NDArray) -> tuple[NDArray, list[slice]]:
    """The detectors that count, and the legs, for one scan and a mask (detector, sample)."""
    used = valid.any(0) & (valid.sum(0) >= valid.sum(0).max() / 2)
    if used.sum() < LEAST_SAMPLES:
        return np.zeros(0, int), []
    rows = np.flatnonzero(valid[:, used].mean(1) > 1 - MOST_MISSING)
    used = valid[rows].sum(0) > (1 - MOST_MISSING) * len(rows)
    rate = np.gradient(np.unwrap(pointing.azimuth, period=360))
    rate = scipy.ndimage.uniform_filter1d(rate, int(SMOOTHING_S / pointing.period) | 1)
    sense = np.sign(rate) * (np.abs(rate) > np.quantile(np.abs(rate), 0.75) / 2)
    # The moment of rest in a sharp turn is no leg.
    sense = scipy.ndimage.median_filter(sense, 3 * int(SMOOTHING_S / pointing.period) | 1)
    steps = strides(pointing.azimuth, pointing.elevation)
    breaks = (np.diff(sense) != 0) | np.diff(used) | (steps > 5 * np.quantile(steps, 0.9))
    legs = []
    for start, stop in pairwise([0, *(np.flatnonzero(breaks) + 1).tolist(), len(used)]):
        if used[start] and stop - start >= LEAST_SAMPLES:
            parts = int(np.ceil((stop - start) * pointing.period / LONGEST_LEG_S))
            parts = min(parts, (stop - start) // LEAST_SAMPLES)
            edges = start + (stop - start) * np.arange(parts + 1) // parts
            legs += [slice(*pair) for pair in pairwise(edges.tolist())]
    return rows, legs


def motions(pointing: Pointing, legs: list[slice]) -> tuple[NDArray, NDArray]:
    """In the middle of each leg: the line of sight's velocity on the instrument's x and y in rad/s,
    and the change in those for a step north and east on a layer of unit height, as (leg, xy, ne).
    """
    ends = np.array([[x.start, (x.start + x.stop) // 2, x.stop - 1] for x in legs]).T
    first, middle, last = turn_to(
        pointing.azimuth[ends], pointing.elevation[ends], pointing.pitch[ends]
    )
    turned = np.einsum("lij,lj->li", middle[:, :2], last[:, 2] - first[:, 2])
    seconds = (ends[2] - ends[0])[:, None] * pointing.period
    return turned / seconds, middle[:, :2, :2] * middle[:, 2:, 2:]
