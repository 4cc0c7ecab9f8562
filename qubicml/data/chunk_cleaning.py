"""A chunk's repairs and noise, from what a map leaves of its timelines."""

from dataclasses import replace
from enum import IntEnum
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from operators.noise.correlated import red_spectrum
from qubicml.atmosphere.fit import fit_layers
from qubicml.atmosphere.layer import Layer, layer_weights
from qubicml.data.baselines import Spectrum, Templates
from qubicml.data.chunk import Chunk
from qubicml.data.events import scatter
from qubicml.data.noise import NoiseModel
from qubicml.data.noise_estimation import LEAST_SAMPLES, fit_noise, scan_levels
from qubicml.data.repairs import ScanRepair
from qubicml.data.scan_cleaning import ScanSearch, Signals

LEAK = 1e-4  # the share of the common mode's power that errors in its couplings leave
# Polynomials in time take power from the modes of a scan up to about this many times their number.
MODES_PER_TEMPLATE = 0.6
# A sky is taken to change at every sample if its white level is above this share of its RMS.
ROUGH_SKY = 0.5
# A residual follows the sky from this squared correlation, at one of so many lags.
FOLLOWED, LAGS = 0.01, 4
# The factor on the power that a template other than the offset needs, in the rough stage.
ROUGH_MARGIN = 30.0
# Under an atmosphere the ground's pickup may not show in a timeline, and yet spoil the map. So it
# has a template for every so many degrees of a sweep.
GROUND_STEP_DEG = 3.0
FASTEST_FALL = 3.0  # of the scatter that events are judged by, below the last round's residual


class Stage(IntEnum):
    """Of the rounds in which searches and maps take turns.

    Before the `FINAL` stage the repairs serve only the next map, and may overrule a stated noise.
    The `ROUGH` stage drops all templates that are not plainly needed: one that a poor map called
    for leaves the next map noisier in its own mode, and so would go on calling for itself.
    """

    FIRST = 0
    ROUGH = 1
    FINAL = 2


class ChunkCleaning:
    """Finds `repairs` for each scan, and `noise`, which is the `stated` model if there is one.

    `signals` are in the chunk's shape, and `absorbed` is by how much their map has lowered the
    residual's noise. `earlier_level` is the residual's RMS in W, in the round before that map.
    With `seek_layers`, a scan that shows an atmosphere gets its model.
    """

    def __init__(
        self,
        chunk: Chunk,
        signals: Signals,
        stated: NoiseModel | None,
        absorbed: float,
        stage: Stage,
        earlier_level: float,
        seek_layers: bool = False,
    ) -> None:
        self.acquisition, self.shape = chunk.geometry.bare(), chunk.tod_shape
        self.absorbed, self.scans = absorbed, scans_of(chunk)
        self.margin = ROUGH_MARGIN if stage is Stage.ROUGH else 1.0
        # A map is only as good as the noise that it was weighted by. It may lack a bright source,
        # which would then be cut as glitches, and so be lacking from every later map.
        least = earlier_level / FASTEST_FALL if stage is Stage.ROUGH and not stated else 0.0
        self.searches = self._search(chunk, signals, stated, least)
        noise, levels, templates = (
            self._as_stated(stated, signals, stage is Stage.FINAL) if stated else self._estimate()
        )
        self.noise, self.repairs = stated or noise, []
        for scan, search, own, level in zip(
            self.scans, self.searches, templates, levels, strict=True
        ):
            model = replace(noise, sigma=noise.sigma * level)
            shapes = _with_ground(own, search.most)
            layers, model = self._air(scan, search, shapes, model) if seek_layers else ((), model)
            own = shapes if layers else own
            _, amplitudes, steps = search.fit(own)
            start, stop = (chunk.span.first + x for x in (scan.start, scan.stop))
            cuts = search.cuts(steps, chunk.member, start, self.shape[1])
            amplitudes = amplitudes.reshape(*self.shape[:2], len(own))
            amplitudes[..., :1] += signals.zero_level
            found = cuts, own, amplitudes, model, search.level, layers
            self.repairs.append(ScanRepair(start, stop, *found))

    def _air(
        self, scan: slice, search: ScanSearch, templates: Templates, noise: NoiseModel
    ) -> tuple[tuple[Layer, ...], NoiseModel]:
        """The scan's layers, if it shows any, and the noise beside them.

        The fit sees neither the air that the templates took nor that which the map did, so both
        are then scaled to leave a reduced χ² of one.
        """
        shape, part = (*self.shape[:2], -1), self.acquisition.part(scan.start, scan.stop)
        residual, valid = search.fit(templates)[0].reshape(shape), search.valid.reshape(shape)
        if not (layers := fit_layers(part, residual, valid, noise.sigma)):
            return (), noise
        weights = layer_weights(
            part, noise.sigma, valid, layers, templates.at(part.pointing.azimuth)
        )
        values = torch.from_numpy(residual).reshape(part.timeline_space.shape)
        freedom = (
            weights.count_valid() - len(templates) * weights.valid_by_detector().astype(bool).sum()
        )
        factor = float((values * weights(values)).sum() * self.absorbed**2 / max(freedom, 1))
        layers = tuple(replace(x, amplitude=x.amplitude * factor) for x in layers)
        return layers, replace(noise, sigma=noise.sigma * factor**0.5)

    def _search(
        self, chunk: Chunk, signals: Signals, stated: NoiseModel | None, least_scatter: float
    ) -> list[ScanSearch]:
        def rows(values: Any, scan: slice) -> Any:
            return values if values is None else values.reshape(-1, self.shape[-1])[:, scan]

        tod, valid, azimuth = (
            chunk.read().numpy(),
            chunk.whole_mask,
            self.acquisition.pointing.azimuth,
        )
        return [
            ScanSearch(
                rows(tod, scan),
                rows(valid, scan),
                Signals(*(rows(values, scan) for values in signals[:3])),
                azimuth[scan],
                None if stated is None else stated.sigma.ravel(),
                least_scatter,
            )
            for scan in self.scans
        ]

    def _as_stated(
        self, stated: NoiseModel, signals: Signals, final: bool
    ) -> tuple[NoiseModel, NDArray, list[Templates]]:
        levels, rough = np.ones(len(self.scans)), _is_rough(signals.whole)
        plain, most = self._templates(stated, levels), [x.most for x in self.searches]
        if not (final or rough) and any(
            len(a) > len(b) / 3 for a, b in zip(plain, most, strict=True)
        ):
            # On sweeps this may be a poor map's error. So many templates would keep the next map
            # poor too, whereas 1/f weights leave it every mode.
            return self._estimate()
        templates = self._templates(stated, levels, beyond_model=True)
        drifting = any(
            ours.in_time > limit.in_time / 2 and every.in_time >= limit.in_time - 1 > 3
            for ours, every, limit in zip(templates, plain, most, strict=True)
        )
        if drifting and rough and not self._follows(signals.deep):
            # Any other error in the model would be as rough as the sky, and these are far redder.
            found, _, templates = self._estimate()
            return found.with_white_level(stated.sigma), levels, templates
        return stated, levels, templates

    def _follows(self, signal: NDArray) -> bool:
        """Whether the residual follows the signal at some small lag, as under a wrong τ."""
        scan, search = max(
            zip(self.scans, self.searches, strict=True), key=lambda x: len(x[1].basis)
        )
        sky = signal.reshape(-1, self.shape[-1])[:, scan].astype(float)
        sky, rest = sky - sky.mean(-1, keepdims=True), search.fit(search.most)[0]
        samples = len(search.basis)
        overlaps = [np.einsum("rt,rt", rest[:, x:], sky[:, : samples - x]) for x in range(LAGS)]
        # A common mode is one draw for all detectors, so chance goes by the samples alone.
        least = (FOLLOWED + 16 / samples) * np.vdot(rest, rest) * np.vdot(sky, sky)
        return bool(np.square(overlaps).max() > least)

    def _estimate(self) -> tuple[NoiseModel, NDArray, list[Templates]]:
        """1/f noise is measured first, on what no template reaches, and is left to the weights."""
        templates = [search.templates_under(search.sigma, None) for search in self.searches]
        if any(map(len, templates)):
            noise, levels = self._fit([search.most for search in self.searches])
            templates = self._templates(noise, levels)
            if noise.common_knee.any():
                templates = list(map(partial(self._and_their_own, noise), self.searches, templates))
        return *self._fit(templates), templates

    def _and_their_own(self, noise: NoiseModel, search: ScanSearch, shared: Templates) -> Templates:
        """However strong, the common mode cannot hide baselines that differ between detectors."""
        red = _spectrum(noise, len(search.basis), self.acquisition.pointing.period)
        own = search.less_common_mode(noise).templates_under(
            np.maximum(noise.sigma.ravel(), search.sigma),
            red._replace(common=LEAK * red.common),
            margin=self.margin,
        )
        in_time, in_azimuth = (
            max(shared.in_time, own.in_time),
            max(shared.in_azimuth, own.in_azimuth),
        )
        return replace(shared, in_time=in_time, in_azimuth=in_azimuth)

    def _templates(
        self, noise: NoiseModel, levels: NDArray, beyond_model: bool = False
    ) -> list[Templates]:
        """With `beyond_model`, none for what looks like the sky seen through a wrong model."""
        period, found = self.acquisition.pointing.period, []
        for number, search in enumerate(self.searches):
            sigma = noise.sigma * levels[number]
            red = _spectrum(noise, len(search.basis), period) if noise.correlated else None
            error = search.model_error(sigma.ravel()) if beyond_model and red is None else 0
            floored = np.maximum(sigma.ravel(), search.sigma)
            found.append(search.templates_under(floored, red, error, self.margin))
        return found

    def _fit(self, templates: list[Templates]) -> tuple[NoiseModel, NDArray]:
        """The chunk's model, and each scan's white levels over it."""
        residual, valid = np.zeros(self.shape), np.zeros(self.shape, bool)
        for scan, search, own in zip(self.scans, self.searches, templates, strict=True):
            residual[..., scan] = search.fit(own)[0].reshape(*self.shape[:2], -1)
            valid[..., scan] = search.valid.reshape(*self.shape[:2], -1)
        lowest = [int(MODES_PER_TEMPLATE * (own.in_time + 1)) for own in templates]
        levels = scan_levels(residual, valid, self.scans)
        for scan, level in zip(self.scans, levels, strict=True):
            residual[..., scan] *= self.absorbed / level[..., None]
        return fit_noise(residual, valid, self.acquisition, self.scans, lowest), levels


def _with_ground(found: Templates, most: Templates) -> Templates:
    """Those for a scan with an atmosphere, whose model holds the drifts."""
    least = min(round(2 * most.reach / GROUND_STEP_DEG), most.in_azimuth)
    return replace(found, in_time=1, in_azimuth=max(found.in_azimuth, least))


def scans_of(chunk: Chunk) -> list[slice]:
    """Within the chunk. A scan too short to be judged by itself is joined to its neighbour."""
    first, start, stop = chunk.span
    edges = [start - first]
    for edge in chunk.geometry.bare().pointing.scan_starts:
        if edges[-1] + LEAST_SAMPLES <= edge <= stop - first - LEAST_SAMPLES:
            edges.append(edge)
    return [slice(*pair) for pair in pairwise([*edges, stop - first])]


def _is_rough(signal: NDArray) -> bool:
    rows = signal.reshape(-1, signal.shape[-1])[::8].astype(float)
    return bool(np.median(scatter(rows, np.isfinite(rows)) - ROUGH_SKY * rows.std(-1)) > 0)


def _spectrum(noise: NoiseModel, samples: int, period: float) -> Spectrum:
    frequency, duration = np.fft.rfftfreq(samples, period), samples * period
    every = max(noise.knee.size // 64, 1)
    knee, slope = (x.reshape(-1, 1)[::every] for x in (noise.knee, noise.slope))
    own = red_spectrum(frequency, knee, slope, duration).mean(0)
    common = red_spectrum(
        frequency, noise.common_knee[:, None], noise.common_slope[:, None], duration
    )
    coupling = np.square(noise.coupling / noise.sigma).mean(-1, keepdims=True)
    return Spectrum(own, (coupling * common).mean(0))
