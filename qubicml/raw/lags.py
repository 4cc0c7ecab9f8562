"""The ASICs' lags from what needs no source: the atmosphere, and the ground's pickup."""

import numpy as np
import scipy  # loads its parts when they are first used, which keeps commands quick to start
from numpy.polynomial.legendre import legvander
from numpy.typing import NDArray

from qubicml.data.events import medians
from qubicml.data.observation import Observation
from qubicml.sources.search import LONGEST_LAG_S, without_common_mode

FINER = 32  # steps of lag in a bin
SIGNIFICANT = 8  # standard deviations
PICKUP_DEGREE = 6
SLOW_S = 1.0  # over which a detector's changes are about independent
LAG_STEP_S, WORST_ERROR_S = 0.02, 0.15


def _changes(observation: Observation, bins: int = 1) -> tuple[NDArray, NDArray]:
    """Each row's over so many bins, in units of their scatter, and which are valid."""
    tod, valid = observation.tod[0, :, ::bins], np.asarray(observation.valid)[0, :, ::bins]
    pointing = observation.acquisition.pointing
    joined = np.diff(pointing.time[::bins]) < (bins + 0.5) * pointing.period
    steps, valid = np.diff(tod).astype(float), valid[:, 1:] & valid[:, :-1] & joined
    scatter = 1.48 * medians(np.abs(steps), valid)[:, None]
    return steps * valid / np.where(scatter, scatter, np.inf), valid


def lag_between(observation: Observation, first: NDArray, second: NDArray) -> tuple[float, int]:
    """By how many seconds the `second` rows show the atmosphere later than the `first`, and with
    which sign. That is zero if they share none.
    """
    steps, valid = _changes(observation)
    one, other = (medians(steps[rows].T, valid[rows].T) for rows in (first, second))
    period = observation.acquisition.pointing.period
    reach = int(2 * LONGEST_LAG_S / period)
    if len(one) <= 4 * reach or not (one.any() and other.any()):
        return 0.0, 0
    # Whitened, or the slow changes that every sweep repeats would outweigh the sharp ones.
    spectra = np.fft.rfft([one - one.mean(), other - other.mean()], 2 * len(one))
    power = scipy.ndimage.uniform_filter1d(np.abs(spectra) ** 2, spectra.shape[1] // 20)
    cross = spectra[1] * spectra[0].conj() / np.sqrt(power.prod(0))
    correlation = np.fft.irfft(cross, 2 * len(one) * FINER) * FINER
    shifts = np.arange(-reach * FINER, reach * FINER + 1)
    best = shifts[np.abs(correlation[shifts]).argmax()]
    if abs(correlation[best]) < SIGNIFICANT / len(one) ** 0.5:
        return 0.0, 0
    return float(best / FINER * period), int(np.sign(correlation[best]))


def lag_from_sweeps(observation: Observation) -> tuple[float, float] | None:
    """The lag at which the timelines are most nearly a function of azimuth, and its error.

    That is what matches rising sweeps with falling ones. None if the scan cannot tell.
    """
    pointing = observation.acquisition.pointing
    bins = max(round(SLOW_S / pointing.period), 1)
    steps, valid = _changes(observation, bins)
    azimuth, time = np.unwrap(pointing.azimuth, period=360), pointing.time[::bins]
    if not np.ptp(azimuth) or len(time) < 10 * PICKUP_DEGREE:
        return None
    rest, common = without_common_mode(steps, valid)
    rows, kept = np.vstack([rest, common]), np.vstack([valid, valid.any(0)])
    scatter = 1.48 * medians(np.abs(rows), kept)[:, None]
    rows = (rows / np.where(scatter, scatter, np.inf)).clip(-4, 4)
    across, used = 2 * (azimuth - azimuth.min()) / np.ptp(azimuth) - 1, valid.any(0)

    def explained(lag: float) -> float:
        shapes = np.diff(legvander(np.interp(time - lag, pointing.time, across), PICKUP_DEGREE).T)
        return float(np.square(rows[:, used] @ np.linalg.qr(shapes[1:, used].T)[0]).sum())

    lags = np.arange(-LONGEST_LAG_S, LONGEST_LAG_S + LAG_STEP_S, LAG_STEP_S)
    scores = np.array([explained(lag) for lag in lags])
    # Noise alone adds a χ² of its own, which wanders with the lag.
    chance = 3 * (2 * PICKUP_DEGREE * np.count_nonzero(scatter)) ** 0.5
    near = lags[scores > scores.max() - chance]
    if abs(near).max() > LONGEST_LAG_S - LAG_STEP_S:
        return None
    error = float(np.ptp(near) + LAG_STEP_S) / 2 / chance**0.5
    return (float(lags[scores.argmax()]), error) if error < WORST_ERROR_S else None
