"""A small part of an observation, on which a change to the model can be tried quickly."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
import torch
from numpy.typing import NDArray

from inverses.solvers.stopping import Stopping
from inverses.unmixing import UnbiasedUnmixing
from qubicml.data.chunk import Chunk, Geometry, Samples
from qubicml.data.dataset import Dataset
from qubicml.data.member import Member
from qubicml.data.model_choice import with_band
from qubicml.data.observation import Observation, survey_samples
from qubicml.data.spans import Span
from qubicml.instrument.acquisition import Acquisition
from qubicml.instrument.pointing import Pointing
from qubicml.mapmaking.equations import map_equations
from qubicml.mapmaking.goodness import measure_chi_squared

# An excerpt has this many peaks on the sky, over all its detectors and samples, within these limits
# on the samples.
PEAKS, SAMPLES = 3e6, (150, 1500)
MOST_BLOCKS, SHORTEST_BLOCK = 16, 20
# The first samples of a block, for this many time constants, only warm up the bolometers.
WARM_UP = 15
TRIAL_PASSES = 40
QUICK_SUB_BANDS = 4  # in each band


@dataclass(frozen=True, eq=False)
class Excerpt:
    """Blocks of `length` samples from `starts`, spread over an observation so that they cross."""

    member: Member
    starts: NDArray
    length: int
    warm_up: int

    @classmethod
    def of(cls, member: Member) -> Self:
        first = member.acquisition(0, 1)
        samples = int(np.clip(PEAKS / first.instrument.peaks.weight.size, *SAMPLES))
        warm_up = int(WARM_UP * first.constants["tau"].max() / first.pointing.period)
        length = max(3 * warm_up, SHORTEST_BLOCK, samples // MOST_BLOCKS)
        count = max(samples // (length - warm_up), 2)
        if count * (length + 2) >= member.samples:
            return cls(member, np.zeros(1, int), member.samples, 0)
        starts = np.linspace(0, member.samples - length, count).astype(int)
        return cls(member, starts, length, warm_up)

    @cached_property
    def rows(self) -> NDArray:
        """The numbers of its samples in the observation."""
        return (self.starts[:, None] + np.arange(self.length)).ravel()

    @cached_property
    def acquisition(self) -> Acquisition:
        parts = [self.member.acquisition(int(x), int(x) + self.length) for x in self.starts]
        return _quick(parts[0].with_pointing(Pointing.joined([part.pointing for part in parts])))

    def observation(self, shift: int = 0) -> Observation:
        """With the timelines of `shift` samples later."""
        shape, samples = self.acquisition.tod_shape, self.member.samples
        tod, valid = np.zeros(shape, np.float32), np.zeros(shape, bool)
        for number, start in enumerate(self.starts + shift):
            first, stop = int(max(start, 0)), int(min(start + self.length, samples))
            if first < stop:
                place = number * self.length - start + np.arange(first, stop)
                tod[..., place], valid[..., place] = self.read(first, stop)
        return self.holding(tod, valid)

    def read(self, start: int, stop: int) -> tuple[NDArray, NDArray]:
        """Some of the observation's timelines, with any repairs, and where they are valid."""
        member, span = self.member, Span(start, start, stop)
        source = Geometry(member, span, None), Samples(member, span, None)
        chunk = Chunk(0, member, span, *source)
        return chunk.read().numpy().reshape(chunk.tod_shape), chunk.whole_mask

    def holding(self, tod: NDArray, valid: NDArray) -> Observation:
        """With these timelines. Detectors that are constant in it get no weight."""
        tod = np.where(valid, tod, 0)
        _, low, high = survey_samples(tod, ~valid)
        valid = valid & (low < high) & (np.arange(len(self.rows)) % self.length >= self.warm_up)
        return Observation(self.acquisition, tod, None if valid.all() else valid, self.member.noise)


def _quick(model: Acquisition) -> Acquisition:
    """A continuous model without the refinements that cost most, and that any mistake outweighs."""
    settings, instrument = model.settings, model.instrument
    if not settings.sky.continuous or instrument.hardware.peaks or settings.constants:
        return model
    chosen = settings.instrument
    if chosen.sub_bands > QUICK_SUB_BANDS * len(chosen.bands_ghz):
        settings = with_band(settings, QUICK_SUB_BANDS)
    grid = min(instrument.grid_nside, 2 * instrument.detail_nside)
    fewer = {"kmax": min(chosen.kmax, 1), "peak_fraction": 1}
    return model.with_settings(settings.replace(instrument=fewer, sky={"grid_nside": grid}))


class Trial:
    """The map of an excerpt's observation, and the reduced χ² that it leaves."""

    @torch.no_grad()
    def __init__(self, observation: Observation) -> None:
        self.observation, self.dataset = observation, Dataset(observation)
        self.equations = equations = map_equations(self.dataset)
        solver = UnbiasedUnmixing(equations, Stopping(max_passes=TRIAL_PASSES)).solver
        self.sky = solver.solve(self.dataset.read).sky
        found = measure_chi_squared(self.dataset, [equations], [self.sky[None]], self.dataset.read)
        self.chi_squared, self.freedom = found[0][0].reduced, found[0][0].freedom[0].sum()

    @torch.no_grad()
    def residuals(self) -> NDArray:
        """What the map leaves of the timelines, over σ, and NaN where they have no weight."""
        observation = self.observation
        signal = self.equations.observed(self.sky).numpy().reshape(observation.tod.shape)
        left = (observation.tod - signal) / self.dataset.chunks[0].noise.sigma[..., None]
        return left if observation.valid is None else np.where(observation.valid, left, np.nan)
