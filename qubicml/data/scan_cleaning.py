"""One scan's faults, from what a map leaves of its timelines."""

from collections import Counter
from copy import copy
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from operators.noise.templates import gram_matrices
from qubicml.data.baselines import Spectrum, Templates, needed_templates, ridged
from qubicml.data.events import (
    SCATTER_SAMPLES,
    THRESHOLD,
    Event,
    across_guard,
    frozen_runs,
    medians,
    scatter,
    sudden_events,
)
from qubicml.data.noise import NoiseModel
from qubicml.data.repairs import CUT, Cause

SEARCHES = 3
SLOW_LAGS, SLOW_SHARE = 64, 0.7  # the slower scatter is across one part in so many of the scan
# A detector is cut if its noise is this many times the typical one's: where it is stated, and where
# it is estimated, so that the weights can allow for it.
NOISY_STATED, NOISY_ESTIMATED = 2.0, 5.0
WRONG_GAIN = 0.3  # or if its gain is this far from the typical one's
MOST_CUT_SHARE = 0.5  # or if more than this share of its samples is lost
SIGNIFICANT = 6.0  # standard deviations
FITTING = 1.1  # the most that a good map leaves of the typical detector, over its stated noise
# A guard is narrowed to this many times the misfit that it covers, if it is so many σ in so many
# samples.
GUARD_MARGIN, STRONG_GUARD, LEAST_GUARDED = 60.0, 100.0, 200
SOUND_ROWS = 0.8  # the share of the rows, those that fit best, by which that misfit is judged
JUMP_WINDOWS = 4 ** np.arange(1, 9)


class Signals(NamedTuple):
    """Timelines that a map gives, in W."""

    whole: NDArray
    deep: NDArray  # of the pixels that many samples see, about their median
    guard: NDArray | None  # how far a compact source may take each sample from `whole`
    #: For each detector, the constant in `whole` that a map with templates will not hold.
    zero_level: NDArray | float = 0.0


class ScanSearch:
    """The search of one scan. Arrays are (row, sample), with a row for each detector of each plane.

    Every threshold is set by the scatter of the residual itself, or by the typical detector. So an
    error in the model, which all detectors share, raises the thresholds and is not cut. `stated` is
    each row's σ in W, unless it is to be estimated. Events are judged by at least `least_scatter`.
    """

    events: list[Event]
    valid: NDArray  # for the fits: less the events
    grams: NDArray  # TᵀM T

    def __init__(
        self,
        tod: NDArray,
        valid: NDArray,
        signals: Signals,
        azimuth: NDArray,
        stated: NDArray | None,
        least_scatter: float,
    ) -> None:
        self._least_scatter = least_scatter
        self.most = Templates.most_for(azimuth)
        self.basis, self.stated = self.most.at(azimuth), stated
        self.residual = tod.astype(float) - signals.whole
        rest = self._search(valid, frozen_runs(tod, valid), signals.guard)
        # The upper quartile is deaf to the few samples that see a source, or a pixel on the rim.
        every = np.s_[:, :: max(len(self.basis) // SCATTER_SAMPLES, 1)]
        levels = medians(np.abs(rest[every]), self.valid[every], 0.75) / 1.15
        #: The typical row's RMS.
        self.level = float(np.median(levels[levels > 0])) if levels.any() else 0.0
        sky = signals.deep.astype(float) * self.valid
        products = (sky @ self.basis)[..., None]
        self._sky_amplitudes = np.linalg.solve(ridged(self.grams), products)
        absorbed = (products * self._sky_amplitudes).sum((1, 2))
        # Each row's sums of squares beyond the templates, for the sky and for the residual.
        self._strength = (np.einsum("rt,rt->r", sky, sky) * (1 + 1e-9) - absorbed).clip(1e-300)
        self._power = np.einsum("rt,rt->r", rest, rest)
        gain = np.einsum("rt,rt->r", rest, sky) / self._strength
        broken = self._mostly_lost(valid) | self._unlike_the_others(gain, levels)
        self.events = [x for x in self.events if x.row not in broken]
        self.events += [Event(row, 0, tod.shape[-1], cause) for row, cause in broken.items()]
        self.valid[list(broken)], self.grams[list(broken)] = False, 0

    def _search(
        self,
        valid: NDArray,
        frozen: list[Event],
        guard: NDArray | None,
        wide: NDArray | None = None,
    ) -> NDArray:
        """Events hide under a steep baseline and spoil its fit, so the two are found in turns.

        Returns what no template and no event explains. A guard may be narrowed once, and the
        `wide` one then still bears on jumps.
        """
        usable, smooth, counts = _without(valid, frozen), self.residual, [0]
        self.window, unsure = len(self.basis), np.zeros(valid.shape, bool)
        sigma = self._threshold(smooth, usable)
        for number in range(SEARCHES):
            events = sudden_events(smooth, usable, sigma, guard)
            if wide is not None:
                surer = sudden_events(smooth, usable, sigma, wide)
                events = across_guard(events, surer, wide > THRESHOLD * sigma[:, None])
            self.events = frozen + events
            self.valid = _without(valid, self.events) & ~unsure
            self.grams = gram_matrices(self.basis, self.valid)
            rest, self._amplitudes, _ = self.fit(self.most)
            #: Each row's white level.
            self.sigma = scatter(rest, self.valid)
            counts.append(len(self.events) - len(frozen))
            earlier, sigma = sigma, self._threshold(rest, self.valid)
            steady = counts[-1] == counts[-2] and (sigma >= 0.7 * earlier).all()
            if guard is not None and wide is None and not number:
                narrow = _narrowed(guard, rest, self.valid, sigma)
                if narrow is not guard:
                    return self._search(valid, frozen, narrow, guard)
            if guard is not None:
                # What may be the sky's is not cut, but it must not sway the fits either.
                size = np.abs(rest)
                unsure |= (found := (size > THRESHOLD * earlier[:, None]) & (guard > size / 2))
                steady &= not found.any()
            if steady:
                break
            smooth = self.residual - self._amplitudes @ self.basis.T
        if self._jumps():
            self.window = self._best_window(rest)
        return rest

    def _threshold(self, values: NDArray, valid: NDArray) -> NDArray:
        """The σ that events are judged by, which is no less than a share of the slower scatter.

        A poor map's error makes steps from pixel to pixel, which most neighbours do not show.
        """
        slow = scatter(values, valid, max(len(self.basis) // SLOW_LAGS, 2))
        sigma = self._floored(scatter(values, valid)).clip(self._least_scatter)
        return np.maximum(sigma, SLOW_SHARE * np.median(slow[slow > 0]) if slow.any() else 0)

    def _floored(self, sigma: NDArray) -> NDArray:
        return sigma if self.stated is None else np.maximum(sigma, self.stated)

    def _jumps(self) -> dict[int, list[Event]]:
        by_row: dict[int, list[Event]] = {}
        for event in self.events:
            if event.cause is Cause.JUMP:
                by_row.setdefault(event.row, []).append(event)
        return by_row

    def _step_shapes(self, jumps: list[Event]) -> NDArray:
        """As (jump, sample), for the jumps of one row."""
        since = np.array([[jump.start] for jump in jumps])
        return (np.arange(len(self.basis)) >= since) * self.valid[jumps[0].row].astype(float)

    def _best_window(self, rest: NDArray) -> int:
        """The samples on either side that measure a jump best: all, unless the noise is red."""
        rows = np.flatnonzero(self.sigma)[:: max(len(self.sigma) // 64, 1)]
        sums = np.cumsum(rest[rows] / self.sigma[rows, None], -1)
        windows = JUMP_WINDOWS[: np.searchsorted(JUMP_WINDOWS, len(self.basis) // 2)]
        errors = [np.std(np.diff(sums[:, ::width], 2)) / width for width in windows]
        rising = np.flatnonzero(np.diff(errors) > -0.2 * np.array(errors[:-1]))
        return int(windows[rising[0]]) if rising.size and rows.size else len(self.basis)

    def fit(self, templates: Templates) -> tuple[NDArray, NDArray, dict[Event, float]]:
        """What these templates and the jumps leave of the residual, their amplitudes, the steps."""
        columns = self.most.columns_of(templates)
        basis, grams = self.basis[:, columns], ridged(self.grams[:, columns][:, :, columns])
        rest, steps = self.residual * self.valid, dict[Event, float]()
        for row, jumps in self._jumps().items():
            valid, shapes = self.valid[row], self._step_shapes(jumps)
            probes = shapes.copy()
            if self.window < len(valid):
                counted = np.cumsum(valid)
                distance = counted - counted[[[jump.start] for jump in jumps]] - 0.5
                near = (np.abs(distance) < self.window) * valid
                means = (shapes * near).sum(-1) / near.sum(-1).clip(1)
                probes = near * (shapes - means[:, None])
            probes -= np.linalg.solve(grams[row], (probes @ basis).T).T @ basis.T * valid
            sizes = np.linalg.lstsq(probes @ shapes.T, probes @ rest[row], 1e-9)[0]
            rest[row] -= sizes @ shapes
            steps |= dict(zip(jumps, sizes, strict=True))
        amplitudes = np.linalg.solve(grams, (rest @ basis)[..., None])[..., 0]
        if len(templates):
            rest -= amplitudes @ basis.T
            rest *= self.valid
        return rest, amplitudes, steps

    def _mostly_lost(self, valid: NDArray) -> dict[int, Cause]:
        """The rows that events leave too little of, with the cause that takes the most."""
        kept = np.count_nonzero(self.valid, -1) / np.count_nonzero(valid, -1).clip(1)
        lost = Counter[tuple[int, Cause]]()
        for event in self.events:
            lost[event.row, event.cause] += event.stop - event.start
        return {
            row: Cause.UNSTABLE if cause in (Cause.GLITCH, Cause.JUMP) else cause
            for (row, cause), _ in reversed(lost.most_common())
            if kept[row] < 1 - MOST_CUT_SHARE
        }

    def _unlike_the_others(self, gain: NDArray, level: NDArray) -> dict[int, Cause]:
        """The rows whose gain or noise is far from the typical one's.

        `gain` is each one's relative error, on the part of the sky that the templates leave.
        """
        freedom = np.count_nonzero(self.valid, -1) - len(self.most)
        judged, freedom = freedom > len(self.most), freedom.clip(1)
        if judged.sum() < 3:
            return {}
        strength, power = self._strength, self._power
        noise = self._floored(np.sqrt((power - gain**2 * strength).clip(1e-300) / freedom))
        gain = gain - np.median(gain[judged])
        pulls = np.abs(gain) * np.sqrt(strength) / noise
        chance = max(1.48 * np.median(pulls[judged]), 1)
        wrong = judged & (np.abs(gain) > WRONG_GAIN) & (pulls > SIGNIFICANT * chance)

        if self.stated is None:
            limit = NOISY_ESTIMATED * np.median(np.maximum(level, self.sigma)[judged])
        else:
            typical = max(np.median((level / self.stated)[judged]), 1)
            # A poor map's error is uneven among the detectors, and calls for the wider margin.
            limit = (NOISY_STATED if typical < FITTING else NOISY_ESTIMATED) * typical * self.stated
        loud = judged & (level > limit)
        wrong |= loud & (gain**2 * strength > power / 2)
        broken = dict.fromkeys(np.flatnonzero(loud).tolist(), Cause.NOISY)
        for row in np.flatnonzero(wrong).tolist():
            broken[row] = Cause.INVERTED if gain[row] < -1 - WRONG_GAIN else Cause.MISCALIBRATED
        return broken

    @cached_property
    def _free_grams(self) -> NDArray:
        """TᵀM T for the part of the templates that a row's jumps cannot stand for."""
        grams = self.grams.copy()
        for row, jumps in self._jumps().items():
            shared = np.linalg.qr(self._step_shapes(jumps).T)[0].T @ (
                self.basis * self.valid[row, :, None]
            )
            grams[row] -= shared.T @ shared
        return grams

    def model_error(self, sigma: NDArray) -> float:
        """The error, as a fraction of the sky's signal, that would leave as much as no template
        explains. It is zero if noise of these white levels could leave that.
        """
        rows = self.valid.any(-1) & (sigma > 0)
        freedom = (np.count_nonzero(self.valid[rows], -1) - len(self.most)).clip(1).sum()
        power, strength = (
            (x[rows] / sigma[rows] ** 2).sum() for x in (self._power, self._strength)
        )
        fits = power <= FITTING * freedom or not strength > 1
        return 0.0 if fits else float((power - freedom) / strength) ** 0.5

    def templates_under(
        self, sigma: NDArray, red: Spectrum | None, model_error: float = 0.0, margin: float = 1.0
    ) -> Templates:
        """Those that noise of these white levels and this spectrum cannot account for, nor an
        error that is so large a fraction of the sky's signal. For `margin`, see `needed_templates`.
        """
        rows = self.valid.any(-1) & (sigma > 0)
        grams = self._free_grams[rows]
        products, from_model = (
            (grams @ amplitudes[rows])[..., 0] / sigma[rows, None]
            for amplitudes in (self._amplitudes[..., None], model_error * self._sky_amplitudes)
        )
        return needed_templates(self.most, self.basis, grams, products, red, from_model, margin)

    def less_common_mode(self, noise: NoiseModel) -> "ScanSearch":
        """With only the part of its baselines that the common mode cannot stand for."""
        amplitudes = self._amplitudes.reshape(*noise.sigma.shape, -1)
        weight = noise.coupling / noise.sigma**2 * self.valid.any(-1).reshape(noise.sigma.shape)
        strength = (weight * noise.coupling).sum(-1).clip(1e-300)[:, None, None]
        common = noise.coupling[..., None] * (weight[:, None] @ amplitudes) / strength
        other = copy(self)
        other._amplitudes = (amplitudes - common).reshape(self._amplitudes.shape)
        return other

    def cuts(self, steps: dict[Event, float], file: int, start: int, detectors: int) -> NDArray:
        """Its events, for a scan that begins at the observation's sample `start`."""
        rows = [
            (
                file,
                *divmod(x.row, detectors),
                start + x.start,
                start + x.stop,
                x.cause,
                steps.get(x, 0),
            )
            for x in sorted(self.events)
        ]
        return np.array(rows, CUT)


def _narrowed(guard: NDArray, rest: NDArray, valid: NDArray, sigma: NDArray) -> NDArray:
    """The guard, or less where the map fits its sources. One that is smaller than its pixel leaves
    a residual in every sample of that pixel, and so in several per cent of those that are guarded.
    """
    strong = valid & (guard > STRONG_GUARD * sigma[:, None])
    if np.count_nonzero(strong) < LEAST_GUARDED:
        return guard
    rows = strong.nonzero()[0]
    misfit = (np.abs(rest[strong]) - 3 * sigma[rows]) / guard[strong]
    # A source's misfit is in a few samples of every row that sees it. That of a broken detector or
    # of a jump is in many samples of one row, which can be told if the row has enough of them.
    counts = np.bincount(rows)
    by_row = np.bincount(rows, misfit.clip(0)) / counts.clip(1)
    worst = by_row > np.quantile(by_row[counts > 0], SOUND_ROWS)
    sound = ~(worst & (counts >= LEAST_GUARDED))[rows]
    factor = GUARD_MARGIN * np.quantile(misfit[sound], 0.98)
    if factor >= 1:
        return guard
    return np.minimum(guard, np.maximum(factor * guard, THRESHOLD * sigma[:, None]), dtype="f4")


def _without(valid: NDArray, events: list[Event]) -> NDArray:
    valid = valid.copy()
    for event in events:
        valid[event.row, event.start : event.stop] = False
    return valid
