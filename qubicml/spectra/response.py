"""What the timelines and the external maps know of the polarised sky: A = HᵀN⁻¹H on its a_ℓm."""

from collections.abc import Callable, Sequence
from copy import copy
from functools import cached_property, partial
from typing import Any, NamedTuple, Self

import numpy as np
import scipy  # loads its parts when they are first used, which keeps commands quick to start
import torch
from ducc0.healpix import Healpix_Base
from numpy.typing import NDArray
from torch import Tensor

from inverses.solvers.normal import Data, reader
from operators.core.base import Operator
from operators.core.harmonics import Harmonics
from operators.core.spaces import SkySpace
from operators.core.windows import beam_window, pixel_window
from qubicml.data.dataset import Dataset
from qubicml.data.external import ExternalMap
from qubicml.errors import InputError
from qubicml.instrument.acquisition import Acquisition
from qubicml.mapmaking.equations import map_equations
from qubicml.mapmaking.training import with_noise
from qubicml.settings import RunSettings
from qubicml.sky.neighbours import smoothed

# So many multipoles are modelled beyond the last bin, to take up the power that leaks into it.
GUARD = 40
# External maps are used where the timelines have over this share of their greatest weight.
EXTERNAL_DEPTH = 0.03


def smooth_nside(ell_max: int) -> int:
    """That at which the peaks read a smooth sky. In coarser pixels, fine E would alias into B."""
    return 128 if ell_max <= RunSettings().ell_max else 256


def polarised_model(acquisition: Acquisition, nside: int | None) -> Acquisition:
    """The same instrument with one map for each focal plane, for a smooth sky read at `nside`.

    With no nside, the sky is made of the maps' pixels.
    """
    settings = acquisition.settings
    sky: dict[str, Any] = {"continuous": False, "detail_nside": None, "grid_nside": None}
    if nside:
        # The maps' own pointing matrix, if it will serve, saves the memory of a second one.
        own = not settings.sky.continuous and settings.sky.nside == 2 * nside
        sky |= {"nside": 2 * nside if own else nside, "projection": "nearest"}
    settings = settings.replace(
        instrument={"maps": settings.instrument.planes, "spectrum": "flat"},
        sky=sky,
        truth=dict.fromkeys(type(settings.truth).model_fields),
    )
    return Acquisition(settings, acquisition.pointing, acquisition.instrument.hardware)


def _chain(acquisition: Acquisition, nside: int | None) -> Operator:
    """H from each sub-band's own sky."""
    model = polarised_model(acquisition, nside)
    grids = [(x.instrument.grid_nside, x.settings.sky.projection) for x in (acquisition, model)]
    shared = grids[0] == grids[1] and not acquisition.settings.sky.continuous
    return (acquisition if shared else model).operator()["U":]


class ExternalTerm(NamedTuple):
    """An external map on the pixels that are used."""

    harmonics: Harmonics
    sky: NDArray  # (QU, pixel)
    weights: NDArray  # (QU, pixel), in 1/µK²


class Response:
    """The equations of E and B in each *channel*: every sub-band, and then every external map.

    A sky is given as fields (member, EB, field, coefficient) and a `mixing` (channel, field) that
    says how bright each field is in each channel. I takes no part.

    Args:
        pixelated: the sky is made of the maps' pixels, as in a simulation with no `[truth]`.
    """

    def __init__(
        self, dataset: Dataset, external: Sequence[ExternalMap], pixelated: bool, ell_max: int
    ) -> None:
        if dataset.acquisition.sky_space.stokes != "IQU":
            raise InputError('E and B need sky.stokes = "IQU"')
        if not dataset.noisy or not all(x.sigma[1:].all() for x in external):
            raise InputError("the noise is zero, so there is nothing to weigh the bands by")
        self.dataset, self.pixelated = dataset, pixelated
        nside = None if pixelated else smooth_nside(ell_max)
        self.model = polarised_model(dataset.acquisition, nside)
        self.equations = map_equations(dataset, chain=partial(_chain, nside=nside))
        instrument, space = self.model.instrument, self.equations.space
        self.nside, self.planes = space.nside, self.model.settings.instrument.planes
        self.lmax, self.sub_bands = (
            min(ell_max + GUARD, 3 * self.nside - 1),
            len(instrument.frequencies),
        )
        #: Bins end before this multipole, or at it.
        self.ell_max = min(ell_max, 2 * self.nside + 1)
        self.harmonics = Harmonics(
            SkySpace(self.nside, pixels=space.pixels), self.lmax, single=True
        )
        #: The variance of each focal plane's noise, over that of the weights.
        self.noise_factors = np.ones(self.planes)

        #: The frequencies in GHz, and their weights in each channel.
        self.frequencies = np.concatenate(
            [instrument.frequencies, *(x.frequencies_ghz for x in external)]
        )
        self.bandpasses = scipy.linalg.block_diag(
            np.eye(self.sub_bands), *(x.weights for x in external)
        )
        widths = np.degrees(instrument.peak_fwhm(instrument.frequencies))
        beams = [*((x, self.nside) for x in widths), *((x.fwhm_deg, x.nside) for x in external)]
        #: (channel, ℓ)
        self.windows = np.array([self._window(*beam) for beam in beams])
        self.external = [self._external_term(band) for band in external]

    def _window(self, fwhm_deg: float, nside: int) -> NDArray:
        pixel = 1 if self.pixelated else pixel_window(nside, self.lmax)
        return beam_window(fwhm_deg, self.lmax, 2) * pixel

    def _external_term(self, band: ExternalMap) -> ExternalTerm:
        depth = smoothed(self.depth.sum(0), self.nside, self.equations.space.pixel_numbers)
        region = np.zeros(12 * self.nside**2, bool)
        region[self.equations.space.pixel_numbers] = depth > EXTERNAL_DEPTH * depth.max()
        centres = Healpix_Base(band.nside, "RING").pix2vec(np.arange(12 * band.nside**2))
        inside = region[Healpix_Base(self.nside, "RING").vec2pix(centres)]
        pixels = np.flatnonzero(inside & np.isfinite(band.sigma[1:]).all(0))
        if not len(pixels):
            raise InputError(f"the external map at {band.frequency_ghz:g} GHz misses the patch")
        harmonics = Harmonics(SkySpace(band.nside, pixels=pixels), self.lmax, single=True)
        return ExternalTerm(harmonics, band.sky[1:, pixels], band.sigma[1:, pixels] ** -2)

    def with_noise_factors(self, factors: NDArray) -> Self:
        other = copy(self)
        other.noise_factors = np.asarray(factors)
        return other

    @cached_property
    def depth(self) -> NDArray:
        """(focal plane, pixel): the diagonal of A in Q and U, from one probe, so good to 20%."""
        signs = np.random.default_rng(0).choice([-1.0, 1.0], (2, self.harmonics.size))
        product = self.through_timelines(np.tile(signs, (1, self.sub_bands, 1, 1)))
        return (self.by_plane(product)[0] * signs).mean(1)

    # Between the sub-bands' maps (member, sub-band, QU, pixel) and the timelines.

    def vectors(self, maps: NDArray) -> Tensor:
        padded = np.pad(maps, [(0, 0), (0, 0), (1, 0), (0, 0)])
        return torch.from_numpy(padded).reshape(-1, *self.equations.space.shape)

    def maps_in(self, vectors: Tensor) -> NDArray:
        return vectors.numpy().reshape(-1, self.sub_bands, 3, self.harmonics.size)[:, :, 1:]

    def by_plane(self, maps: NDArray) -> NDArray:
        """Summed over the sub-bands of each focal plane."""
        return maps.reshape(len(maps), self.planes, -1, *maps.shape[2:]).sum(2)

    def by_sub_band(self, values: NDArray) -> NDArray:
        """A number for each focal plane, as a factor on maps."""
        return values.repeat(self.sub_bands // self.planes)[:, None, None]

    @torch.no_grad()
    def through_timelines(self, maps: NDArray) -> NDArray:
        """HᵀWH of each, in one pass."""
        equations, vectors = self.equations, self.vectors(maps)
        return self.maps_in(
            equations.sum(lambda x: x.product(equations.part_for(x, vectors), torch.float32))
        )

    @torch.no_grad()
    def back_project(self, data: Data) -> NDArray:
        """HᵀW d, for timelines or a batch."""
        return self.maps_in(self.equations.back_project(data).projected)

    def observed(self, maps: NDArray) -> Callable[[int], Tensor]:
        """Reads the timelines of one member's maps, by chunk."""
        seen = self.equations.observed(self.vectors(maps[None])[0])
        return reader(seen, self.equations.chunks)

    def noise(self, generator: np.random.Generator) -> Callable[[int], Tensor]:
        """Reads a draw of the noise that the weights stand for, by chunk."""
        chunks = self.dataset.chunks
        drawn = with_noise(self.dataset, lambda n: torch.zeros(chunks[n].tod_shape), generator)
        return reader(drawn, self.equations.chunks)

    # Between fields and channels.

    def _each_channel(self) -> list[Harmonics]:
        return [self.harmonics] * self.sub_bands + [x.harmonics for x in self.external]

    def synthesise(self, mixing: NDArray, fields: NDArray) -> tuple[NDArray, list[NDArray]]:
        """The sub-bands' maps, and each external one as (member, QU, pixel)."""
        fields, ell = fields.astype(np.complex64), self.harmonics.ell
        parts = zip(self._each_channel(), np.float32(mixing), np.float32(self.windows), strict=True)  # type: ignore[call-overload]
        maps = [x.synthesise(row @ fields * window[ell]) for x, row, window in parts]
        return np.stack(maps[: self.sub_bands], 1), maps[self.sub_bands :]

    def analyse(self, mixing: NDArray, projected: NDArray, external: Sequence[NDArray]) -> NDArray:
        """b on the fields, from `back_project` of the timelines and from the external maps."""
        weighted = [
            *(projected / self.by_sub_band(self.noise_factors)).swapaxes(0, 1),
            *(x * term.weights for x, term in zip(external, self.external, strict=True)),
        ]
        parts = zip(self._each_channel(), weighted, self.windows, strict=True)
        alm = [x.analyse(maps) * np.float32(w / x.pixel_area)[x.ell] for x, maps, w in parts]  # type: ignore[index]
        return (np.float32(mixing.T) @ np.stack(alm, -2)).astype(complex)

    def __call__(self, mixing: NDArray, fields: NDArray) -> NDArray:
        """A on the fields."""
        own, external = self.synthesise(mixing, fields)
        return self.analyse(mixing, self.through_timelines(own), external)
