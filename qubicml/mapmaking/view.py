"""A dataset as its maps see it: in their frame, binned if it is fast, and less a bright source.

A source as bright as the Moon would show every flaw of a sky made of pixels. So it is fitted, the
rest of the timelines is mapped as any faint sky, and the fit is added to that map. Whatever the
fit has missed stays in the rest, and is mapped with it.
"""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from inverses.solvers.normal import Prior
from qubicml.data.binning import Binned, binned_whole
from qubicml.data.chunk_cleaning import ChunkCleaning, Stage
from qubicml.data.dataset import Dataset
from qubicml.data.member import Member, Outline
from qubicml.data.noise import NoiseModel
from qubicml.data.noise_estimation import fit_noise
from qubicml.data.observation import Observation
from qubicml.data.repairs import CUT, ScanRepair
from qubicml.data.scan_cleaning import Signals
from qubicml.instrument.acquisition import Acquisition
from qubicml.instrument.beams import FWHM_PER_SIGMA
from qubicml.instrument.frames import BODIES, in_frame, require_frame
from qubicml.mapmaking.cuts import Cuts
from qubicml.mapmaking.maps import FittedSource, Maps, Split
from qubicml.mapmaking.outside import own_prior
from qubicml.sources.finding import find_source
from qubicml.sources.fit import Residuals, SourceModel, away_from
from qubicml.sources.image import image, path_in_maps

# The rest of a bright source's field is taken to be within this share of its peak. That holds only
# the few modes that the scan hardly measures, and leaves a compact ghost nearly whole.
FIELD_SHARE = 0.03
NEAR_SIGMAS = 5  # of the source in a sample, below which its errors do not show


class _Taken(NamedTuple):
    """A source that was taken out of one observation, and its weight in the maps."""

    model: SourceModel
    path: NDArray
    weight: float


class View:
    """Make maps of its `dataset` with its `prior`, and give them to `finished`."""

    def __init__(self, dataset: Dataset, frame: str = "galactic") -> None:
        require_frame(frame)
        self.frame, self._given = frame, dataset
        self._binned: list[Binned] = []
        self._sources: list[_Taken] = []
        settings = [member.acquisition(0, 1).settings for member in dataset.members]
        self.scale = "nominal" if any(x.raw.scale == "nominal" for x in settings) else "absolute"
        if frame in BODIES or any(x.raw.scale or x.source.body for x in settings):
            members = list(map(self._prepared, dataset.members, dataset.outlines))
            self.dataset = Dataset(members, dataset.memory_gib, clean=dataset.cleans)
        else:
            self.dataset = (
                dataset if frame == "galactic" else dataset.with_acquisitions(self._turned)
            )

    def _turned(self, acquisition: Acquisition) -> Acquisition:
        return acquisition.with_pointing(in_frame(acquisition.pointing, self.frame))

    def _prepared(self, member: Member, outline: Outline) -> Member:
        self._binned.append(found := binned_whole(member, outline, self._given.cleans))
        observation, repairs, root = found.observation, None, found.width**0.5
        if noise := member.noise:
            noise = replace(noise, sigma=noise.sigma / root, coupling=noise.coupling / root)
        body = observation.acquisition.settings.source.body or self.frame * (self.frame in BODIES)
        if fit := body and find_source(observation, body):
            observation, away = self._less_source(observation, *fit)
            if noise is None:
                noise, repairs = self._noise_and_repairs(away)
        turned = self._turned(observation.acquisition)
        prepared = Member.of(replace(observation, acquisition=turned, noise=noise), member.name)
        return replace(prepared, external=member.external, repairs=repairs)

    def _less_source(
        self, observation: Observation, model: SourceModel, residuals: Residuals
    ) -> tuple[Observation, Observation]:
        """The rest of the timelines, and the same away from the source alone."""
        signal = (model.timelines() * residuals.valid).reshape(observation.tod.shape)
        sigmas = np.abs(signal) / residuals.noise.sigma[..., None]
        weight = np.square(sigmas).sum((0, 1))
        path = path_in_maps(model, self._turned(model.acquisition).optics.rotations, weight)
        self._sources.append(_Taken(model, path, weight.sum() / model.fluxes.mean() ** 2))
        rest = replace(observation, tod=observation.tod - signal)
        return rest, away_from(sigmas, rest, NEAR_SIGMAS)

    def _noise_and_repairs(self, away: Observation) -> tuple[NoiseModel, tuple[ScanRepair, ...]]:
        """From the samples away from the source, so that χ² holds whatever its model misses."""
        (chunk,) = Dataset(away).uncut().chunks
        if not self._given.cleans:
            return fit_noise(away.tod, away.valid, away.acquisition), ()
        nothing = np.zeros(chunk.tod_shape, np.float32)
        found = ChunkCleaning(chunk, Signals(nothing, nothing, None), None, 1.0, Stage.FINAL, 0.0)
        for scan in found.repairs:
            scan.cuts["file"] = len(self._binned) - 1
        own = (replace(x, noise=None) if x.noise == found.noise else x for x in found.repairs)
        return found.noise, tuple(own)

    @property
    def prior(self) -> Prior | None:
        """That of a bright source's field, or else of the observations' own external maps."""
        if self._sources:
            model = self._sources[0].model
            peak = np.abs(model.fluxes / (2 * np.pi * model.variances)).mean()
            return Prior(0.0, FIELD_SHARE * peak)
        return own_prior(self.dataset) if self.frame == "galactic" else None

    def finished(self, maps: Maps) -> Maps:
        """With the source put back, the frame named, and the cuts in the files' own samples."""
        splits = {
            k: Split(*map(self.finished, (x.first, x.second))) for k, x in maps.splits.items()
        }
        maps = replace(maps, frame=self.frame, scale=self.scale, splits=splits)
        if self._binned:
            maps = replace(maps, cuts=self._unbinned(maps.cuts))
        if not self._sources:
            return maps
        weights = [taken.weight for taken in self._sources]

        def mean(values: Any) -> Any:
            return np.average(list(values), 0, weights)

        sky = maps.sky_seen.copy()
        sky[:, 0] += mean(image(x.model, x.path, maps.nside, maps.pixels) for x in self._sources)
        models = [taken.model for taken in self._sources]
        variances = mean(x.acquisition.sub_band_shares @ x.variances for x in models)
        source = FittedSource(
            str(models[0].acquisition.settings.source.body),
            tuple(mean([x["longitude"], x["latitude"]] for x in models).tolist()),
            np.degrees(FWHM_PER_SIGMA * np.sqrt(variances)).tolist(),
            mean(x.acquisition.sub_band_shares @ x.temperatures for x in models).tolist(),
        )
        return replace(maps, sky_seen=sky, source=source)

    def _unbinned(self, cuts: Cuts) -> Cuts:
        tables = []
        for number, (scans, found) in enumerate(zip(cuts.repairs, self._binned, strict=True)):
            table = np.concatenate([np.zeros(0, CUT), *(scan.cuts for scan in scans or ())])
            table["start"] = found.starts[table["start"]]
            table["stop"] = found.starts[table["stop"] - 1] + found.width
            table = np.sort(np.concatenate([table, found.cuts]))
            table["file"] = number
            tables.append(table)
        shapes = [member.tod_shape for member in self._given.members]
        return replace(cuts, shapes=shapes, in_files=np.concatenate(tables))
