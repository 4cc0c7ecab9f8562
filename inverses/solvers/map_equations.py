"""The map-making equation: normal equations on the pixels seen, with what each pixel knows."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from inverses.solvers.map_term import MapTerm, in_nested_order
from inverses.solvers.normal import PATCH_SHARE, NormalEquations, Prior
from inverses.solvers.pixel_blocks import by_pixel, from_pixels, inverse_root
from inverses.solvers.terms import Chunks
from inverses.solvers.zero_level import ZeroLevel
from operators.core.base import Operator, constant
from operators.core.spaces import SkySpace, SpaceError
from operators.instrument.regrouping import Embedding
from operators.noise.flow import FlowWeights
from operators.noise.templates import TemplateWeights

# A pixel is not solved if mixing with its other parameters multiplies a variance by more than this.
MAX_INFLATION = 1e3


class _Facts(NamedTuple):
    """What the sum needs to know of each term before any pass."""

    sky: SkySpace
    groups: int
    unfused: bool
    keeps_shape: bool
    valid_samples: int
    seconds: float  # observed by one focal plane's detectors together
    gain: float  # of its `rows`
    rows: float  # that have weight, on one focal plane
    pixels_per_sample: int
    has_templates: bool
    has_flow: bool


class MapEquations(NormalEquations):
    """`NormalEquations` for a chain from the sky through P, whose unknowns are the pixels seen.

    A = HᵀWH joins every two pixels that one sample reads: it is the graph of co-observed pixels.
    `embedding` places a vector on the whole sky.

    Args:
        pixels: the RING numbers to solve for, which must include all that are seen.
        stored: the `state()` of the same equations, which spares the passes that made it.
    """

    term_class: type[MapTerm] = MapTerm
    #: Whether each map has a slope in frequency among the unknowns.
    has_slopes = False
    space: SkySpace

    def __init__(
        self,
        model: Operator | Chunks,
        weights: Operator | None = None,
        prior: Prior | None = None,
        precision: torch.dtype | None = None,
        pixels: NDArray | None = None,
        stored: Mapping[str, Tensor] | None = None,
    ) -> None:
        self._pixels = pixels
        super().__init__(model, weights, prior, precision)
        # Another processor may round a peak into another pixel.
        fits = stored and stored["blocks"].shape[1] == self.space.axes["pixel"]
        #: What it could use of `stored`.
        self.stored = dict(stored or {}) if fits else {}

    def _survey(self) -> None:
        seen: NDArray | None = None

        def note(term: MapTerm) -> _Facts:
            nonlocal seen
            own = term.space.pixel_numbers
            seen = own if seen is None else np.union1d(seen, own)
            shape = term.sky, term.groups, bool(term.unfused), term.keeps_shape
            rows = term.valid_samples / len(term.rows.strength)
            seconds = rows * term.period
            reads = term.projection.weights[:, 0].numel() * term.projection.table.taps
            templates = isinstance(term.weights, TemplateWeights)
            scans = cast(TemplateWeights, term.weights).by_scan if templates else []
            flow = any(isinstance(weights, FlowWeights) for _, weights in scans)
            return _Facts(
                *shape, term.valid_samples, seconds, term.rows.gain, rows, reads, templates, flow
            )

        if not (facts := self.gather(note)):
            raise SpaceError("no sample has any weight")
        first = facts[0]
        if any(other[:4] != first[:4] for other in facts):
            raise SpaceError(f"every chunk must see the same maps, {first.sky}, in the same way")
        if self._pixels is not None:
            seen = self._pixels
        elif len(facts) > 1 or self.chunks.processes:
            marks = np.zeros(12 * first.sky.nside**2, np.int32)
            marks[[] if seen is None else seen] = 1
            seen = in_nested_order(first.sky.nside, np.flatnonzero(self.total(marks)))
        self.embedding = Embedding(first.sky, seen)
        self.space = self.embedding.input_space
        #: That of the maps on the pixels seen, which here are all the unknowns.
        self.map_space = self.space
        #: Into how many equal runs the maps fall that no sample joins, such as two focal planes.
        self.groups: int = first.groups
        self.unfused, self.keeps_shape = first.unfused, first.keeps_shape
        self.valid_samples = sum(x.valid_samples for x in facts)
        self.pixels_per_sample = max(x.pixels_per_sample for x in facts)
        self.has_templates = any(x.has_templates for x in facts)
        self.has_flow = any(x.has_flow for x in facts)
        self.seconds = sum(x.seconds for x in facts)
        #: The largest entry of the terms' `rows`; and the weights of the noisiest term's rows and
        #: of all rows together, as numbers of rows of that size.
        self.gain: float = max(x.gain for x in facts)
        self.faintest_row: float = min(x.gain / self.gain for x in facts) ** 2
        self.weighted_rows: float = sum(x.rows * (x.gain / self.gain) ** 2 for x in facts)

    def __call__(self, values: Tensor, precision: torch.dtype | None = None) -> Tensor:
        product = self.product(values, precision)
        return product if self._zero_level is None else product + self.held_level(values)

    def product(self, values: Tensor, precision: torch.dtype | None = None) -> Tensor:
        """A x, without the `held_level`."""
        return super().__call__(values, precision)

    def held_level(self, values: Tensor) -> Tensor | float:
        """The part of A x that holds the zero levels which the data leave free."""
        if self._zero_level is None:
            return 0.0
        maps = self.maps_in(values)
        held = self._zero_level(maps.reshape(-1, *self._zero_level.even.shape))
        return self.from_maps(held.reshape(maps.shape))

    @cached_property
    @torch.no_grad()
    def _zero_level(self) -> ZeroLevel | None:
        def normal(sky: Tensor) -> Tensor:
            return self.by_map(self.product(self.from_maps(sky.reshape(self.map_space.shape))))

        return (
            ZeroLevel(normal, self.by_map(self.diagonal), self.patch)
            if self.has_templates
            else None
        )

    @property
    def zero_level_lost(self) -> tuple[bool, ...]:
        """For each map, whether offsets hide its mean in I, which is then zero on its patch."""
        return (
            tuple(self._zero_level.lost.tolist())
            if self._zero_level
            else (False,) * len(self.patch)
        )

    @cached_property
    def _position(self) -> NDArray:
        position = np.full(12 * self.space.nside**2, -1)
        position[self.space.pixel_numbers] = np.arange(self.space.axes["pixel"])
        return position

    def positions_of(self, pixels: NDArray) -> NDArray:
        """Where RING `pixels` lie along a vector's last axis, or −1 if they are not seen."""
        return self._position[pixels]

    def places(self, term: MapTerm) -> Tensor | None:
        own = term.space.pixel_numbers
        same = np.array_equal(own, self.space.pixel_numbers)
        return None if same else torch.from_numpy(self.positions_of(own))

    def _on_unknowns(self, values: Any) -> Tensor:
        sky = self.embedding.output_space
        return self.embedding.adjoint(sky.along(constant(values), *sky.axes).expand(sky.shape))

    @property
    def observe(self) -> Operator:
        """H on the pixels seen, if the data are one chunk."""
        return self.term.observe

    @property
    def own_prior(self) -> Tensor | float:
        """The part of Π that belongs to the sky's model, and not to external maps."""
        return 0.0

    @cached_property
    def chain_embedding(self) -> Embedding:
        """Places a vector where the chain takes it: on the whole sky, with all its unknowns."""
        return self.embedding

    def maps_in(self, vectors: Tensor) -> Tensor:
        """The part of vectors that lies in `map_space`."""
        return vectors

    def from_maps(self, maps: Tensor) -> Tensor:
        """The vectors that hold these maps and nothing else."""
        return maps

    def by_pixel(self, sky: Tensor) -> Tensor:
        """A vector's maps as (..., group, pixel, m), with m a group's maps × Stokes parameters."""
        return by_pixel(self.maps_in(sky), self.map_space, self.groups)

    def from_pixels(self, values: Tensor) -> Tensor:
        return self.from_maps(from_pixels(values, self.map_space))

    def by_map(self, sky: Tensor) -> Tensor:
        """A vector's maps as (map, stokes, pixel), whether or not the space has a band axis."""
        return self.maps_in(sky).reshape(-1, *self.space.shape[-2:])

    def sum_by_map(self, values: Tensor) -> Tensor:
        """A vector, added up over all the unknowns of each (map, pixel)."""
        return self.by_map(values).sum(1)

    def by_group(self, values: Tensor) -> Tensor:
        """A vector as (group, unknown)."""
        return values.reshape(self.groups, -1)

    def diagonal_of(self, blocks: Tensor) -> Tensor:
        """As (map, stokes, pixel)."""
        return self.by_map(self.from_pixels(blocks.diagonal(dim1=-2, dim2=-1)))

    def state(self) -> dict[str, Tensor]:
        return {"blocks": self.field_blocks, "coverage": torch.from_numpy(self.coverage)}

    @cached_property
    def field_blocks(self) -> Tensor:
        """The part of HᵀWH within each pixel, for all the sky's fields: (group, pixel, m, m)."""
        return self.stored["blocks"] if self.stored else self.sum(self.term_class.blocks, axis=1)

    @cached_property
    def data_blocks(self) -> Tensor:
        """Those of the maps, which here are the only fields."""
        return self.field_blocks

    @cached_property
    def blocks(self) -> Tensor:
        """D, the part of A within each pixel. `stored` may add those of external maps."""
        blocks = self.data_blocks
        blocks = blocks + self.stored["external"] if "external" in self.stored else blocks
        if self.prior_weights is None:
            return blocks
        return blocks + torch.diag_embed(self.by_pixel(self.prior_weights))

    @cached_property
    def diagonal(self) -> Tensor:
        return self.from_maps(self.diagonal_of(self.blocks).reshape(self.map_space.shape))

    @cached_property
    def root(self) -> Tensor:
        """R, with R Rᵀ = D⁻¹."""
        return inverse_root(self.blocks, len(self.space.stokes))

    @cached_property
    def coverage(self) -> NDArray:
        """The hit map Hᵀ1 in I as (map, pixel), scaled to add up to the detectors' seconds.

        Under a user's operator before P it is the weight instead, since Hᵀ1 may have any sign.
        """
        if "coverage" in self.stored:
            return self.stored["coverage"].numpy()
        hits = (self.depth if self.unfused else self.sum(lambda term: term.hits())).numpy()
        return hits * self.seconds / hits.sum(-1, keepdims=True).clip(1e-300)

    @cached_property
    def depth(self) -> Tensor:
        """The inverse-variance weight in I over its greatest value, as (map, pixel)."""
        weight = self.diagonal_of(self.data_blocks)[:, 0]
        return weight / weight.amax(-1, keepdim=True).clamp(min=np.finfo(float).tiny)

    @cached_property
    def solved(self) -> Tensor:
        """Where each map's Stokes parameters can be told apart, as (map, pixel)."""
        weight = self.diagonal_of(self.blocks)[:, 0]
        variance = self.by_map(self.from_pixels(self.root.square().sum(-1))).amax(1)
        return (weight > 0) & (weight * variance < MAX_INFLATION)

    @cached_property
    def patch(self) -> Tensor:
        """The well-covered, solved pixels, as (map, pixel)."""
        return self.solved & torch.from_numpy(well_covered(self.coverage))

    @property
    def residual_freedom(self) -> float:
        """The χ² that noise leaves in the timelines' residual."""
        return self.degrees_of_freedom

    @cached_property
    def unknowns(self) -> NDArray:
        """For each group, the number of values that the timelines constrain: tr(D_data D⁻¹)."""
        return ((self.data_blocks @ self.root) * self.root).sum((1, 2, 3)).numpy()


def well_covered(coverage: NDArray, share: float = PATCH_SHARE) -> NDArray:
    """Where each map's coverage is above this share of its peak."""
    return coverage > share * coverage.max(-1, keepdims=True)
