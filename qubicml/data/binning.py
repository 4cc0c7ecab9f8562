"""Timelines that are sampled far faster than the beam needs, averaged in bins of time.

Glitches and flux jumps are taken out first, while they are still sharp.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import scipy  # loads its parts when they are first used, which keeps commands quick to start
from numpy.typing import NDArray

from qubicml.data.events import medians, scatter, sudden_events
from qubicml.data.member import Member, Outline
from qubicml.data.observation import Observation, survey_samples
from qubicml.data.repairs import CUT, Cause
from qubicml.errors import InputError
from qubicml.instrument.acquisition import Acquisition
from qubicml.instrument.missing_angles import PLATE_PERIOD_DEG, strides
from qubicml.instrument.pointing import Pointing

BINS_PER_FWHM = 7  # which widens a peak by 0.5% along the scan
BINS_PER_CYCLE = 16  # of a modulated source
OUTLINED_SAMPLES = 2**15  # from which the width of the bins is chosen
LONGEST_BIN_S, MOST_PLATE_TURN_DEG = 0.25, 1.0
LEAST_FILLED = 0.9  # share of a bin's samples, below which its mean is not that at its middle
BLOCK_SAMPLES, MARGIN_SAMPLES = 2**14, 256
# A detector's slope comes from the medians of runs of so many samples, and so many of those runs.
RUN_SAMPLES, SLOPE_RUNS = 16, 5
LEAST_JUMP = 12  # in σ. The cleaning of the binned timelines finds those that are smaller.


@dataclass(frozen=True, eq=False)
class Binned:
    """Each bin holds `width` samples from one of the `starts`.

    `cuts` are the events, by their samples. `glitch_heights` has one in W for each glitch.
    """

    observation: Observation
    starts: NDArray
    width: int
    cuts: NDArray
    glitch_heights: NDArray


def samples_per_bin(acquisition: Acquisition) -> int:
    """As many as smear neither a peak, the half-wave plate's angle nor a source's modulation."""
    pointing, instrument = acquisition.pointing, acquisition.instrument
    if len(pointing) < 2:
        return 1
    fwhm = np.degrees(instrument.peak_fwhm(instrument.frequencies.max()))
    stride = np.quantile(strides(pointing.azimuth, pointing.elevation), 0.9)
    turn = np.median(np.diff(pointing.angle_hwp) % PLATE_PERIOD_DEG)
    rates = stride * BINS_PER_FWHM / fwhm, turn / MOST_PLATE_TURN_DEG
    fastest = max(1 / LONGEST_BIN_S, BINS_PER_CYCLE * acquisition.settings.source.modulation_hz)
    return max(int(1 / max(*rates, pointing.period * fastest)), 1)


def binned_whole(member: Member, outline: Outline, repair: bool) -> Binned:
    width = samples_per_bin(member.acquisition(0, min(member.samples, OUTLINED_SAMPLES)))
    edges = [*outline.scan_starts.tolist(), member.samples]
    spans = [(start, stop) for start, stop in pairwise(edges) if stop - start > width]
    return binned(member, width, spans, repair and width > 1)


def binned(
    member: Member, width: int, spans: Iterable[tuple[int, int]], repair: bool = True
) -> Binned:
    """The samples of each span, from a start up to a stop, which has no break in its scan.

    The bolometers' lag is short beside a bin, so it becomes a delay of the pointing.
    """
    rows = member.tod_shape[0] * member.tod_shape[1]
    means, masks, pointings, starts, events = [], [], [], [], []
    for begin, end in spans:
        end -= (end - begin) % width
        level = np.zeros((rows, 1), np.float32)  # of the jumps in earlier blocks
        for start, stop in pairwise([*range(begin, end, BLOCK_SAMPLES // width * width), end]):
            first, last = max(start - MARGIN_SAMPLES, begin), min(stop + MARGIN_SAMPLES, end)
            tod, flags = member.read(first, last)
            usable = survey_samples(tod, flags)[0]
            valid = np.ones(tod.shape, bool) if usable is None else usable
            tod, valid = tod.reshape(rows, -1).astype(np.float32), valid.reshape(rows, -1)
            # A sample that is flagged for all, as in a turnaround, still shows their jumps.
            present = valid | (~valid.any(0) & np.isfinite(tod) & (tod != 0))
            tod -= level
            for row, onset, over, cause, size in _events(tod, present) if repair else ():
                valid[row, onset:over] = False
                if start <= first + onset < stop:
                    events.append((row, first + onset, first + over, cause, size))
                    if cause is Cause.JUMP:
                        tod[row, onset:] -= size
                        level[row] += size
            own = np.s_[:, start - first : stop - first]
            sums = np.where(valid[own], tod[own], 0).reshape(rows, -1, width)
            counts = valid[own].reshape(sums.shape).sum(-1)
            means.append((sums.sum(-1, dtype=float) / counts.clip(1)).astype(np.float32))

            acquisition = member.acquisition(first, last)
            pointing, plate = acquisition.pointing, acquisition.pointing.angle_hwp[own[1]]
            turns = np.ptp(np.unwrap(plate, period=PLATE_PERIOD_DEG).reshape(-1, width), 1)
            masks.append((counts >= LEAST_FILLED * width) & (turns <= 2 * MOST_PLATE_TURN_DEG))
            starts.append(np.arange(start, stop, width))
            middles = starts[-1] - first + (width - 1) / 2 - _delay(acquisition)
            pointings.append(pointing.between(middles, width * pointing.period))
    if not means:
        raise InputError(f"{member.name} has no scan as long as {width} samples")
    model = acquisition.with_pointing(Pointing.joined(pointings)).with_constants(tau=0)
    valid = np.hstack(masks).reshape(model.tod_shape)
    tod = np.hstack(means).reshape(valid.shape) * valid
    detectors = member.tod_shape[1]
    cuts = [
        (0, *divmod(row, detectors), start, stop, cause, size * (cause is Cause.JUMP))
        for row, start, stop, cause, size in sorted(events)
    ]
    heights = np.array([size for *_, cause, size in events if cause is Cause.GLITCH])
    observation = Observation(model, tod, valid)
    return Binned(observation, np.hstack(starts), width, np.array(cuts, CUT), heights)


def _delay(acquisition: Acquisition) -> float:
    """The mean of the bolometers' response to a pulse, in samples."""
    tau = max(float(np.median(acquisition.constants["tau"])), 1e-30)
    decay = np.exp(-acquisition.pointing.period / tau)
    return float(decay / (1 - decay))


def _events(tod: NDArray, present: NDArray) -> list[tuple[int, int, int, Cause, float]]:
    """Each one's row, start, stop and cause, and a jump's step or a glitch's height.

    They are sought about each timeline's own slope, so the flank of a bright source is not one.
    """
    whole = tod.shape[-1] // RUN_SAMPLES * RUN_SAMPLES
    if whole < SLOPE_RUNS * RUN_SAMPLES:
        return []
    runs = present[:, :whole].reshape(-1, RUN_SAMPLES)
    levels = medians(tod[:, :whole].reshape(runs.shape), runs).reshape(len(tod), -1)
    known = (runs.sum(-1) > RUN_SAMPLES // 2).reshape(levels.shape)
    rises = np.diff(levels) * (known[:, 1:] & known[:, :-1])
    slope = scipy.ndimage.median_filter(rises, (1, SLOPE_RUNS)).repeat(RUN_SAMPLES, 1) / RUN_SAMPLES
    slope = np.pad(slope, ((0, 0), (RUN_SAMPLES // 2, tod.shape[-1] - whole + RUN_SAMPLES // 2)))
    residual = np.where(present, tod, 0) - slope.cumsum(1)
    sigma, found = scatter(residual, present), []
    for row, start, stop, cause in sudden_events(residual, present, sigma, np.abs(slope)):
        sides = np.s_[max(start - RUN_SAMPLES, 0) : start], np.s_[stop : stop + RUN_SAMPLES]
        before, after = (residual[row, side][present[row, side]] for side in sides)
        if cause is Cause.UNSTABLE or not (before.size and after.size):
            continue
        step = float(np.median(after) - np.median(before))
        doubt = LEAST_JUMP * sigma[row] + RUN_SAMPLES * np.abs(slope[row, start:stop]).max()
        # Across a gap the sky itself may have changed by as much.
        if abs(step) > doubt and np.count_nonzero(~present[row, start:stop]) < RUN_SAMPLES:
            found.append((row, start, stop, Cause.JUMP, step))
        else:
            pulse = residual[row, start:stop][present[row, start:stop]] - np.median(before)
            found.append((row, start, stop, Cause.GLITCH, float(pulse[np.abs(pulse).argmax()])))
    return found
