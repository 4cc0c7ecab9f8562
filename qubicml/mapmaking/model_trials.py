"""What timelines show of the model that made them.

The real instrument and a continuous sky are assumed. A simulation may have been made with less: a
sky of pixels, one frequency, or few orders of peaks. Each is tried on quick maps of I from some of
the samples, and is believed only if it plainly fits them better.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property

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
    model_for_real_sky,
    pixels_are_open,
    with_band,
)
from qubicml.instrument.acquisition import Acquisition
from qubicml.settings import Settings

#: Gives the timelines at some rising rows of the recorded samples, with NaN where they are flagged.
Read = Callable[[NDArray], NDArray]

READINGS = 400_000  # of one focal plane, which the trials use
# Samples are taken in groups whose mean is removed, and with it the offsets and most of any drift.
GROUP = 4
GROUP_STEP_DEG = 2  # how far the boresight moves between a group's samples
OUTLIER = 10  # in median absolute deviations
SUB_BANDS = 4  # in each band
MOST_NSIDE = 256
# The passes of a fit from zero, and from the map of a similar model.
FIRST_PASSES, LATER_PASSES = 16, 8
RIDGE = 1e-3  # of the deepest pixel's weight. It holds the pixels that are hardly seen
SIGNIFICANCE = 5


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
    chosen, nside = settings.instrument, min(settings.sky.nside, MOST_NSIDE)
    bands = len(chosen.bands_ghz)
    fewer = {"maps": min(chosen.maps, bands), "sub_bands": min(chosen.sub_bands, 8 * bands)}
    tried = settings.replace(instrument=fewer | {"spectrum": "flat"})

    def made_of_pixels() -> bool:
        if not pixels_are_open(settings):
            return not settings.sky.continuous
        too_fine = settings.sky.nside > nside
        return not too_fine and trials.prefer(_of_pixels(tried, nside), _smooth(tried, nside))

    def on_sky(model: Settings) -> Settings:
        # A map's pixels may be far too wide to tell where a peak looked, unless they are the sky's.
        return _of_pixels(model, nside) if pixels else _smooth(model, trials.peak_nside)

    pixels = made_of_pixels()
    if band_is_open(settings, trials.hardware):
        broad = with_band(tried, SUB_BANDS)
        if trials.prefer(on_sky(tried), on_sky(broad)):
            settings = settings.replace(instrument={"sub_bands": chosen.sub_bands})
        else:
            tried = broad
            pixels = pixels or made_of_pixels()
    settings = settings.replace(sky={"continuous": False}) if pixels else settings

    if not (trials.hardware.peaks or {"kmax", "peak_fraction"} & chosen.model_fields_set):
        one, two, three = (on_sky(tried).replace(instrument={"kmax": n}) for n in (1, 2, 3))
        if trials.prefer(one, two):
            return settings.replace(instrument={"kmax": 1}), 1
        deep = (
            model_for_real_sky(trials.stated.with_settings(settings)).settings.instrument.kmax > 2
        )
        if deep and trials.prefer(two, three):
            return settings, 2
    return settings, MOST_ORDERS


def _of_pixels(settings: Settings, nside: int) -> Settings:
    sky = {"nside": nside, "continuous": False, "detail_nside": None, "grid_nside": None}
    return settings.replace(sky=sky)


def _smooth(settings: Settings, nside: int) -> Settings:
    """With as many unknowns as a sky of these pixels."""
    grid = min(4 * nside, 2 * MOST_NSIDE)
    sky = {"nside": nside, "continuous": True, "detail_nside": nside, "grid_nside": grid}
    return settings.replace(sky=sky | {"projection": "nearest"})


class _WithinGroups(Operator):
    """Weights of zero or one, with each group's mean removed. It is a projection."""

    def __init__(self, like: Operator, valid: Tensor) -> None:
        super().__init__(like.output_space)
        self.valid = valid.reshape(*self.input_space.shape[:-1], -1, GROUP)

    def forward(self, values: Tensor) -> Tensor:
        groups = values.unflatten(-1, (-1, GROUP))
        return ((groups - groups.mean(-1, keepdim=True)) * self.valid).flatten(-2)

    adjoint = forward


class _Trials:
    """Some groups of samples, and least-squares maps of them."""

    def __init__(self, stated: Acquisition, read: Read) -> None:
        pointing, self.hardware = stated.pointing, stated.instrument.hardware
        self.stated = stated
        #: That of pixels about as wide as a peak.
        self.peak_nside = 2 ** round(np.log2(np.sqrt(np.pi / 3) / stated.instrument.peak_fwhm(150)))
        self._read, self._rows = read, _groups(stated)
        self._last: Tensor | None = None
        self._residuals: dict[str, Tensor] = {}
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
        """Whether the `simple` model fits better, by at least half of what sets the two apart.

        If it made the data, it lowers χ² by |δ|², with δ the difference of their fitted timelines.
        If the other did, it raises χ² by as much. Noise moves that by 2 σ |δ|.
        """
        ours, theirs = (self._residual(x) for x in (simple, real))
        gain = (theirs.square().sum() - ours.square().sum()).item()
        apart, noise = (ours - theirs).square().sum().item(), ours.square().mean().item()
        return gain > max(apart / 2, SIGNIFICANCE * 2 * (noise * apart) ** 0.5)

    def flat(self, settings: Settings) -> bool:
        """Whether each of a band's maps is flat across its sub-bands, with steps between them."""
        plain = _of_pixels(settings, min(settings.sky.nside, MOST_NSIDE // 2))
        return self.prefer(*(plain.replace(instrument={"spectrum": x}) for x in ("flat", "linear")))

    def _observing(self, settings: Settings) -> Operator:
        """H for a sky of I, with each focal plane's response to a uniform sky brought to one."""
        chain = Acquisition(settings.replace(sky={"stokes": "I"}), self.pointing, self.hardware)
        chain = chain.operator()[:"B"]
        uniform = chain(torch.ones(chain.input_space.shape)).double().mean((-2, -1), keepdim=True)
        return Sequential(chain, Scaling(chain.output_space, 1 / uniform))

    @torch.no_grad()
    def _residual(self, settings: Settings) -> Tensor:
        """Of a map by conjugate gradients, which start from the last map of the same shape."""
        if (key := settings.model_dump_json()) in self._residuals:
            return self._residuals[key]
        observe = self._observing(settings)
        weights = _WithinGroups(observe, self._data[1])
        data = self._data[0].reshape(observe.output_space.shape)
        hits = observe.adjoint(weights.valid.reshape(data.shape).float()).abs()
        ridge = RIDGE * hits.max()
        sky, passes = self._last, LATER_PASSES
        if sky is None or sky.shape != hits.shape:
            sky, passes = torch.zeros_like(hits), FIRST_PASSES
        source = observe.adjoint(weights(data - observe(sky))) - ridge * sky
        run = Iteration(sky, source, lambda run: len(run.alphas) >= passes)
        iterate(
            lambda x: observe.adjoint(weights(observe(x))) + ridge * x,
            lambda x: x / (hits + 10 * ridge),
            run,
        )
        self._last = run.solution
        self._residuals[key] = weights(data - observe(run.solution)).double()
        return self._residuals[key]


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
