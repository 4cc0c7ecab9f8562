"""The set-up for the components of one dataset."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property, partial

import numpy as np
import torch
from ducc0.healpix import Healpix_Base
from numpy.typing import NDArray

from inverses.fitting.spectral import Fitted, SpectralFit
from inverses.fitting.spectral_response import Point
from inverses.solvers.channels import Channels, ExternalMaps
from inverses.solvers.components import ComponentEquations, component_equations
from inverses.solvers.map_equations import MapEquations
from inverses.solvers.map_term import in_nested_order
from inverses.solvers.solution import Callback
from inverses.solvers.stopping import Stopping
from operators.instrument.interpolation import children_of, with_neighbours
from operators.instrument.mixing import Mixing
from qubicml.components.beams import SHARPEST_DETAIL, Beams
from qubicml.components.chains import component_chain, sub_band_chain
from qubicml.components.external import on_pixels
from qubicml.components.model import SkyComponents
from qubicml.components.spectra import Channel, ChannelSpectra, require_separable
from qubicml.data.dataset import Dataset
from qubicml.data.external import ExternalMap
from qubicml.errors import InputError
from qubicml.mapmaking.equations import map_equations
from qubicml.mapmaking.evidence import Evidence
from qubicml.mapmaking.gains import measure_gains
from qubicml.mapmaking.goodness import ChiSquared, measure_chi_squared

# External maps are used this many pixels beyond those seen, where the beams reach.
MARGIN = 2
# Gains are settled once a further round would gain less than this in χ² for each.
GAIN_TOLERANCE = 0.05
SPOILT = 5  # a reduced χ² that is more likely from faults than from the first spectra


class Separator:
    """Holds the equations, the spectra and the `fit` for a dataset whose noise is known."""

    def __init__(
        self,
        dataset: Dataset,
        model: SkyComponents,
        external: Sequence[ExternalMap],
        stopping: Stopping,
        callback: Callback | None = None,
    ) -> None:
        self.dataset, self.model, self.stopping = dataset, model, stopping
        plain = map_equations(dataset, chain=partial(component_chain, model))
        nside, pixels = plain.space.nside, plain.space.pixel_numbers
        if external:
            for _ in range(MARGIN):
                pixels = np.unique(with_neighbours(Healpix_Base(nside, "RING"), pixels))
            plain = type(plain)(plain.chunks, pixels=in_nested_order(nside, pixels))
        self.space, instrument = plain.map_space, dataset.acquisition.instrument
        # Too few external maps would hold only a mixture of the zero levels that templates hide.
        too_few = plain.has_templates and len(external) < len(model.components)
        free_offsets = "offsets" in model.fit or too_few
        self.external = on_pixels(external, self.space, instrument, free_offsets)
        if (model.index_nside or 1) > nside:
            raise InputError(f"index_nside cannot be above the maps' nside, {nside}")
        coarse = Healpix_Base(model.index_nside or 1, "NEST")
        nested = Healpix_Base(nside, "NEST").ring2nest(self.space.pixels)
        #: That of the components where the channels see them.
        self.fine = children_of(self.space, instrument.detail_nside, nested)
        owners = nested // (nside // coarse.nside()) ** 2 * bool(model.index_nside)
        owners, self.regions = np.unique(owners, return_inverse=True)
        self.coarse_pixels = coarse.nest2ring(owners)

        self.spectra = spectra = self._spectra(plain, external)
        #: Each detector's gain over the mean of its focal plane, if they are fitted.
        self.gains = np.ones(dataset.members[0].tod_shape[:2]) if "gains" in model.fit else None
        equations = self.equations_of(dataset, self.external, plain, np.zeros(spectra.count))
        recalibrate = None if self.gains is None else self._recalibrated
        self.fit = SpectralFit(spectra, equations, stopping, recalibrate, callback)

    def _spectra(self, plain: MapEquations, external: Sequence[ExternalMap]) -> ChannelSpectra:
        model, acquisition = self.model, self.dataset.acquisition
        instrument, settings = acquisition.instrument, acquisition.settings
        channels = [*map(Channel.of_sub_band, instrument.sub_bands)]
        own = require_separable(model, instrument.sub_bands)[:, 0]
        deep = plain.depth[0] > 0.5
        depth = plain.data_blocks[0, deep, 0, 0].mean().item() / np.square(own).sum()
        others = self.external.weights[:, 0, deep].mean(-1).numpy()
        weights = np.r_[np.full(len(channels), depth), others]
        channels += map(Channel.of_external, external)

        spare = len(channels) > len(model.components)
        if not spare and (fitted := [x for x in model.fit if "_" in x]):
            raise InputError(
                f"{len(channels)} sub-bands cannot determine {fitted[0]} as well as "
                f"{len(channels)} components: add external maps"
            )
        known = model.beams is not None or not spare or settings.sky.continuous
        strength = float(model.beams is not False) if known else None
        beams = Beams(
            np.degrees(instrument.peak_fwhm(instrument.frequencies)),
            [x.fwhm_deg for x in external],
            weights,
            self.fine.nside,
            [0, 0.5, 1] if strength is None else [strength],
            SHARPEST_DETAIL if settings.sky.continuous else np.inf,
        )
        strength = 1.0 if strength is None and not len(beams.filters) else strength
        layout = len(instrument.sub_bands), settings.instrument.planes
        regions = len(self.coarse_pixels)
        return ChannelSpectra(model, channels, *layout, weights, regions, beams, strength)

    def _channels(self, dataset: Dataset, external: ExternalMaps) -> Channels:
        chain, pixels = partial(sub_band_chain, gains=self.gains), self.fine.pixel_numbers
        chunks = map_equations(dataset, chain=chain, pixels=pixels).chunks
        return Channels(chunks, pixels, dataset.read, external)

    def equations_of(
        self, dataset: Dataset, external: ExternalMaps, plain: MapEquations, vector: NDArray
    ) -> ComponentEquations:
        """For the dataset or a part of it, given the equations of its `component_chain`."""
        matrix = torch.from_numpy(self.spectra.matrix(vector)).flatten(-2)
        regions = self.regions.repeat(external.children)
        mixing = Mixing(self.fine.replace(bands=matrix.shape[-1]), matrix, regions)
        channels = self._channels(dataset, external)
        equations = component_equations(plain, channels, self.spectra.beams.filters, mixing)
        if not equations.patch.all(0).any():
            raise InputError(
                f"no deep pixel can tell {', '.join(self.model.components)} apart in every Stokes "
                "parameter: the plate must turn, or add external maps, or leave a component out"
            )
        return equations

    def _recalibrated(self, point: Point) -> Channels | None:
        """The detectors' gains hardly touch the maps or each other, so each is fitted by itself."""
        found = measure_gains(self.dataset, *point.equations.sub_bands(point.sky))
        weights = np.sum(found.weights, 0)
        errors = np.sum(np.multiply(found.errors, found.weights), 0) / weights.clip(1e-300)
        gains, alive = self.gains * (1 + errors), weights > 0
        gains = np.where(alive, gains / np.mean(gains, 1, where=alive, keepdims=True), 1)
        if (np.square(gains / self.gains - 1) * weights).sum() < GAIN_TOLERANCE * alive.sum():
            return None
        self.gains = gains
        return self._channels(self.dataset, self.external)

    @cached_property
    def first_point(self) -> Point:
        """The components and gains for the spectra that the fit starts from."""
        point = self.fit.at(np.zeros(self.spectra.count))
        if self.model.index_nside and any(point.equations.zero_level_lost):
            raise InputError(
                "an index that varies needs the foregrounds' zero levels, which these timelines "
                "have lost: give an external map for each component, and do not fit offsets"
            )
        return point

    @cached_property
    def fitted(self) -> Fitted:
        return self.fit.run(self.first_point, self.model.maps == "marginalised")

    @cached_property
    def goodness(self) -> tuple[ChiSquared, bool]:
        """`examined`, for its own fit."""
        return self.examined(self.fitted)

    @property
    def _is_spoilt(self) -> bool:
        return self.first_point.chi_squared > SPOILT * self.fit.equations.degrees_of_freedom

    @property
    def trusted_gains(self) -> NDArray | None:
        return None if self._is_spoilt else self.gains

    def shows_faults(self) -> bool:
        """Whether the timelines should be searched. Gross faults show before any fit."""
        return self._is_spoilt or self.goodness[1]

    def examined(self, fitted: Fitted) -> tuple[ChiSquared, bool]:
        """The χ² of the timelines, and whether their residual is unlike noise."""
        model_error = self.dataset.acquisition.settings.sky.model_error
        equations, evidence = fitted.equations, Evidence(1, model_error)
        (channels, skies), dataset = equations.sub_bands(fitted.solution.sky), self.dataset
        ((found,),) = measure_chi_squared(
            dataset, [channels], [skies[None]], channels.data, evidence
        )
        # The unknowns are taken from each detector in proportion to its samples.
        left = max(1 - equations.unknowns.sum() / equations.valid_samples, 0)
        found = replace(found, freedom=[x * left for x in found.samples], model_error=model_error)
        return found, evidence.suspects(dataset.ranks, [found])[0]
