"""What timelines show of the model that made them.

The real instrument and a continuous sky are assumed. A simulation may have been made with less: a
sky of pixels, one frequency, or few orders of peaks. Each is tried on quick maps of I from some of
the samples, and is believed only if it plainly fits them better.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import cache, cached_property
from itertools import takewhile
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from inverses.solvers.conjugate_gradient import Iteration, iterate
from operators.core.base import Operator
from operators.core.sequential import Sequential
from operators.instrument.scalings import Scaling
from qubicml.data.model_choice import (
    MOST_ORDERS,
    band_is_open,
    made_of_pixels,
    model_for_real_sky,
    pixels_are_open,
    with_band,
)
from qubicml.instrument.acquisition import Acquisition
from qubicml.instrument.pointing import Pointing
from qubicml.settings import Settings

#: Gives the timelines at some rising rows of the recorded samples, with NaN where they are flagged.
Read = Callable[[NDArray], NDArray]

READINGS = 400_000  # of one focal plane, which the trials use
# Samples are taken in groups whose mean is removed, and with it the offsets and most of any drift.
GROUP = 4
GROUP_STEP_DEG = 2  # how far the boresight moves between a group's samples
OUTLIER = 10  # in median absolute deviations
SUB_BANDS = 4  # in each band
SIMULATED_SUB_BANDS = range(2, 21)
# The passes of a fit from zero, and from the map of a similar model.
FIRST_PASSES, LATER_PASSES = 16, 8
RIDGE = 1e-3  # of the deepest pixel's weight. It holds the pixels that are hardly seen
SIGNIFICANCE = 5
# A gain of this many times |δ|² shows that one fit is further along. Both then go on for a round.
UNSETTLED, MOST_ROUNDS = 1.4, 2


def model_for_timelines(stated: Acquisition, read: Read, simulated: bool = False) -> Acquisition:
    """`model_for_real_sky`, less what the timelines plainly lack.

    For timelines that qubicsoft `simulated` from these settings, only the sky's slope is open.
    """
    trials, settings, orders = _Trials(stated, read), stated.settings, MOST_ORDERS
    if not simulated and trials.possible:
        settings, orders = _simplified(settings, trials)
    chosen = settings.instrument
    if chosen.spectrum_is_open and chosen.sub_bands > chosen.maps:
        flat = chosen.maps > len(chosen.bands_ghz) and trials.possible and trials.flat(settings)
        settings = settings.replace(instrument={"spectrum": "flat" if flat else "free"})
    model = stated.with_settings(settings)
    return model if simulated else model_for_real_sky(model, orders)


def _simplified(settings: Settings, trials: "_Trials") -> tuple[Settings, int]:
    """With what the trials found now stated; and the most orders of peaks that are needed."""
    chosen, sky, hardware = settings.instrument, settings.sky, trials.hardware
    bands, open_pixels = len(chosen.bands_ghz), pixels_are_open(settings) and not sky.grid_nside
    fewer = {"maps": min(chosen.maps, bands), "sub_bands": min(chosen.sub_bands, 8 * bands)}
    tried = settings.replace(instrument=fewer | {"spectrum": "flat"})

    # The nside of the sky's own pixels, if it has any. The commonest simulation is tried first.
    own = None if sky.continuous or pixels_are_open(settings) else sky.nside
    if open_pixels and trials.has_pixels(tried, sky.nside):
        own = sky.nside
    broad = band_is_open(settings, hardware)
    if broad and trials.prefer(*(trials.on(x, own) for x in (tried, with_band(tried, SUB_BANDS)))):
        broad, settings = False, settings.replace(instrument={"sub_bands": chosen.sub_bands})
    tried = with_band(tried, SUB_BANDS) if broad else tried
    real = model_for_real_sky(trials.stated.with_settings(settings))
    if open_pixels and not own:
        finer = (sky.nside << step for step in range(12))
        coarser_than_grid = takewhile(lambda nside: nside < real.instrument.grid_nside, finer)
        own = next((n for n in coarser_than_grid if trials.has_pixels(tried, n)), None)
    settings, tried = made_of_pixels(settings, own) if own else settings, trials.on(tried, own)

    orders = MOST_ORDERS
    if not (hardware.peaks or {"kmax", "peak_fraction"} & chosen.model_fields_set):
        one, two, three = (tried.replace(instrument={"kmax": n}) for n in (1, 2, 3))
        if trials.prefer(one, two):
            orders, settings = 1, settings.replace(instrument={"kmax": 1})
        elif real.settings.instrument.kmax > 2 and trials.prefer(two, three):
            orders = 2
        tried = one if orders == 1 else two
    # Steps between wide pixels show each sub-band's place so sharply that their number matters.
    if broad and own and own < trials.peak_nside:
        count = trials.sub_bands(tried)
        settings = with_band(settings, count) if count else settings
    return settings, orders


def _with_sky(settings: Settings, nside: int, grid: int) -> Settings:
    """With the unknowns of pixels at `nside`, interpolated to `grid` if that is finer."""
    sky: dict[str, Any] = {"continuous": False, "detail_nside": None, "grid_nside": None}
    if grid > nside:
        sky = {
            "continuous": True,
            "projection": "nearest",
            "detail_nside": nside,
            "grid_nside": grid,
        }
    return settings.replace(sky=sky | {"nside": nside, "stokes": "I"})


class _WithinGroups(Operator):
    """Weights of zero or one, with each group's mean removed. It is a projection."""

    def __init__(self, like: Operator, valid: Tensor) -> None:
        super().__init__(like.output_space)
        self.valid = valid.reshape(*self.input_space.shape[:-1], -1, GROUP)

    def forward(self, values: Tensor) -> Tensor:
        groups = values.unflatten(-1, (-1, GROUP))
        return ((groups - groups.mean(-1, keepdim=True)) * self.valid).flatten(-2)

    adjoint = forward


class _Fit(NamedTuple):
    sky: Tensor
    residual: Tensor


_key = Settings.model_dump_json


def _gain(ours: Tensor, theirs: Tensor) -> tuple[float, float]:
    """By how much our residual's square is lower, and the square of their difference δ."""
    difference = theirs.double() - ours
    return (difference * (theirs + ours)).sum().item(), difference.square().sum().item()


def _plainly_better(ours: Tensor, theirs: Tensor) -> bool:
    """If our model made the data its gain is |δ|², and if theirs did it is −|δ|², ± 2 σ |δ|."""
    (gain, apart), noise = _gain(ours, theirs), ours.square().mean().item()
    return gain > max(apart / 2, SIGNIFICANCE * 2 * (noise * apart) ** 0.5)


class _Trials:
    """Some groups of samples, and least-squares maps of them."""

    def __init__(self, stated: Acquisition, read: Read) -> None:
        pointing, self.hardware = stated.pointing, stated.instrument.hardware
        self.stated = stated
        #: That of pixels about as wide as a peak.
        self.peak_nside = 2 ** round(np.log2(np.sqrt(np.pi / 3) / stated.instrument.peak_fwhm(150)))
        self._read, self._rows = read, _groups(stated)
        self._fits: dict[str, _Fit] = {}
        arrays = {name: x for name, x in vars(pointing).items() if isinstance(x, np.ndarray)}
        samples = pointing.recorded[self._rows.ravel()]
        self.possible = self._rows.size * len(stated.instrument) > READINGS / 100
        if self.possible:
            self.pointing = replace(pointing, **{name: x[samples] for name, x in arrays.items()})

    @cached_property
    def _data(self) -> tuple[Tensor, Tensor]:
        """The timelines less each group's mean, in units of their spread; and the sound groups."""
        rows, places = np.unique(self._rows, return_inverse=True)
        groups = np.ma.masked_invalid(
            self._read(rows).astype(float)[..., places.reshape(-1, GROUP)]
        )
        groups = np.ma.masked_invalid(groups.filled(np.nan) - groups.mean(-1, keepdims=True))
        spread = np.ma.median(np.ma.masked_equal(abs(groups), 0).reshape(*groups.shape[:2], -1), -1)
        scaled = groups / np.ma.median(spread, -1)[:, None, None, None]
        valid = (abs(scaled) < OUTLIER).filled(False).all(-1, keepdims=True)
        valid &= ~np.ma.getmaskarray(spread)[..., None, None]
        data = torch.from_numpy(scaled.filled(0) * valid).float()
        return data, torch.from_numpy(valid).expand(data.shape)

    def prefer(self, simple: Settings, real: Settings) -> bool:
        """Whether a map with the `simple` model is `_plainly_better`."""
        ours, theirs = (self._fits.get(_key(x)) or self._fit(x) for x in (simple, real))
        for _ in range(MOST_ROUNDS):
            gain, apart = _gain(ours.residual, theirs.residual)
            if abs(gain) < UNSETTLED * apart:
                break
            ours, theirs = self._fit(simple), self._fit(real)
        return _plainly_better(ours.residual, theirs.residual)

    def on(self, settings: Settings, nside: int | None) -> Settings:
        """With a sky of pixels of this nside, or a smooth one. Either has few enough unknowns."""
        grid = nside or 4 * self.peak_nside
        return _with_sky(settings, min(grid, self.peak_nside), grid)

    def has_pixels(self, settings: Settings, nside: int) -> bool:
        """Whether the sky is flat within each pixel of this nside, or is as `projection` says."""
        if nside > 4 * self.peak_nside:
            return False
        pixels = self.on(settings, nside)
        finer = nside * (4 if nside <= self.peak_nside else 2)
        return self.prefer(pixels, _with_sky(settings, pixels.sky.nside, finer))

    def sub_bands(self, settings: Settings) -> int | None:
        """Into how many each band was cut, if that can be told."""
        sky = (self._fits.get(_key(settings)) or self._fit(settings)).sky
        few = self.pointing.part(0, min(16 * GROUP, len(self.pointing)))
        data, valid = (x[:, :, : len(few) // GROUP] for x in self._data)

        @cache
        def residual(count: int) -> Tensor:
            observe = self._observing(with_band(settings, count), few)
            return _WithinGroups(observe, valid)(
                data.reshape(observe.output_space.shape) - observe(sky)
            )

        best = min(SIMULATED_SUB_BANDS, key=lambda count: residual(count).norm().item())
        return best if _plainly_better(residual(best), residual(2 * best + 1)) else None

    def flat(self, settings: Settings) -> bool:
        """Whether each of a band's maps is flat across its sub-bands, with steps between them."""
        plain = self.on(settings, settings.sky.nside)
        return self.prefer(*(plain.replace(instrument={"spectrum": x}) for x in ("flat", "linear")))

    def _observing(self, settings: Settings, pointing: Pointing) -> Operator:
        """H without B, with each focal plane's response to a uniform sky brought to one."""
        chain = Acquisition(settings, pointing, self.hardware).operator()[:"B"]
        uniform = chain(torch.ones(chain.input_space.shape)).double().mean((-2, -1), keepdim=True)
        return Sequential(chain, Scaling(chain.output_space, 1 / uniform))

    @torch.no_grad()
    def _fit(self, settings: Settings) -> _Fit:
        """By conjugate gradients, which go on from its own last map or another of that size."""
        observe = self._observing(settings, self.pointing)
        weights = _WithinGroups(observe, self._data[1])
        data = self._data[0].reshape(observe.output_space.shape)
        hits = observe.adjoint(weights.valid.reshape(data.shape).float()).abs()
        ridge = RIDGE * hits.max()
        known = self._fits.pop(_key(settings), None)
        earlier = [
            x.sky for x in (*self._fits.values(), known) if x and x.sky.numel() == hits.numel()
        ]
        sky = earlier[-1].reshape(hits.shape) if earlier else torch.zeros_like(hits)
        passes = LATER_PASSES if earlier else FIRST_PASSES
        source = observe.adjoint(weights(data - observe(sky))) - ridge * sky
        run = Iteration(sky, source, lambda run: len(run.alphas) >= passes)
        iterate(
            lambda x: observe.adjoint(weights(observe(x))) + ridge * x,
            lambda x: x / (hits + 10 * ridge),
            run,
        )
        fit = self._fits[_key(settings)] = _Fit(run.solution, weights(data - observe(run.solution)))
        return fit


def _groups(acquisition: Acquisition) -> NDArray:
    """(group, member): rows of the recorded samples, spread evenly over the scan."""
    pointing = acquisition.pointing
    count = len(pointing.recorded)
    moves = np.diff([pointing.azimuth * np.cos(np.radians(pointing.elevation)), pointing.elevation])
    speed = np.median(np.hypot(*moves)) if count > 1 else 0
    step = int(np.clip(GROUP_STEP_DEG / max(speed, 1e-9), 1, max(count // (8 * GROUP), 1)))
    blocks = count // (GROUP * step)
    wanted = min(READINGS // (GROUP * len(acquisition.instrument)), blocks * step)
    block, offset = np.divmod(np.arange(wanted) * blocks * step // max(wanted, 1), step)
    return (block * GROUP * step + offset)[:, None] + step * np.arange(GROUP)
