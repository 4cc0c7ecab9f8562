"""The map-making equation of a continuous sky, whose detail and slopes are solved with its maps."""

from copy import copy
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, Self, cast

import torch
from ducc0.healpix import Healpix_Base
from numpy.typing import NDArray
from torch import Tensor

from inverses.solvers.map_equations import MapEquations
from inverses.solvers.map_term import MapTerm
from inverses.solvers.normal import Prior
from inverses.solvers.pixel_blocks import by_pixel, from_pixels, inverse_root, map_sizes
from inverses.solvers.preconditioners import BlockJacobi
from inverses.solvers.terms import Chunks
from inverses.solvers.two_level import TwoLevel
from operators.core.base import Operator, constant
from operators.core.sequential import Sequential
from operators.core.spaces import SkySpace
from operators.instrument.continuous_sky import ContinuousSky, MapsOfUnknowns, SkyBasis
from operators.instrument.interpolation import with_neighbours
from operators.instrument.regrouping import Embedding

# The weight that the timelines give a pixel's detail, relative to its average. The side peaks of
# different sub-bands add up less well on smaller scales.
DETAIL_WEIGHT = 0.8
# Interpolation lends a pixel about this share of the weight of each one around it.
LENT_WEIGHT = 0.015
# Beyond the scan's edge, many pixels with next to no weight feed the same few samples. The
# preconditioner would overrate them many times, so it gives each this share of the deepest one's.
LEAST_WEIGHT = 2e-7
# Timelines with no noise have unit weights. Against the prior they count as having this noise, in
# µK through the brightest peak.
NOISELESS_UK = 1.0
# The detail's error hardly reaches the maps, so a pixel's modes of it count as at most so many.
JUDGED_DETAILS = 3


class ContinuousTerm(MapTerm):
    """For a chain that starts with `ContinuousSky`.

    Its blocks, hits and coarse matrices are those of the fields, taken as flat in each pixel.
    """

    def __init__(self, chain: Operator, *arguments: Any) -> None:
        first, *rest = Sequential(chain)
        sky = cast(ContinuousSky, first)
        super().__init__(Sequential(*rest), *arguments)
        self.basis, self.sky, self.space = sky.basis, sky.input_space, sky.embedding.input_space
        self.observe = Sequential(*sky.steps, *rest)
        self.on_grid = Sequential(self.embedding, *rest)
        nested = self.projection.table.nested(self.embedding.input_space.pixel_numbers)
        own = Healpix_Base(self.space.nside, "NEST").ring2nest(self.space.pixel_numbers)
        #: For each pixel of the grid that is seen, the position of the map's pixel that holds it.
        self.owners = own[:-1].searchsorted(
            nested // (self.basis.grid_nside // self.space.nside) ** 2
        )

    def of_averages(self) -> Self:
        """With only the fields' averages as its unknowns. It serves for set-up, not for passes."""
        self.rows  # noqa: B018  (built once for both)
        term = copy(self)
        term.sky, term.space = (
            self.basis.fields,
            self.basis.fields.replace(pixels=self.space.pixels),
        )
        return term

    @torch.no_grad()
    def hits(self) -> Tensor:
        hits = self.on_grid.adjoint(self.white.whole_mask() * 1e20).double()
        hits = hits.reshape(-1, *hits.shape[-2:])[self.basis.map_places, 0] * self.period
        total = hits.new_zeros(len(hits), self.space.shape[-1])
        return total.index_add_(1, torch.from_numpy(self.owners), hits)

    @torch.no_grad()
    def blocks(self) -> Tensor:
        return self.rows.blocks(self.owners, self.space.shape[-1])

    def coarse_matrices(self, nodes: NDArray, shares: NDArray, *arguments: Any) -> Tensor:
        return super().coarse_matrices(nodes[:, self.owners], shares[:, self.owners], *arguments)


def _of_averages(make: Any) -> ContinuousTerm | None:
    term = make()
    return term and term.of_averages()


class ContinuousEquations(MapEquations):
    """A = HᵀWH + Π on the unknowns of a `SkyBasis`, whose `sigma` gives all but the maps a prior.

    Solving for the rest marginalises it, in the maps and in their σ. `blocks`, `depth`, `patch`,
    `by_map`, `embedding` and the like are the maps', and `prior` is on the maps. `slack`
    multiplies the basis's `sigma`.
    """

    term_class = ContinuousTerm

    def __init__(
        self, model: Operator | Chunks, *arguments: Any, slack: float = 1, **options: Any
    ) -> None:
        self._slack = slack
        super().__init__(model, *arguments, **options)
        own = self.own_prior
        if self.prior_weights is None or self.prior_mean is None:
            self.prior_weights, self.prior_mean = own, torch.zeros(()).double().expand(own.shape)
        else:
            self.prior_weights = own + self.select.adjoint(self.prior_weights)
            self.prior_mean = self.select.adjoint(self.prior_mean)

    def _survey(self) -> None:
        super()._survey()
        basis, unweighted = self.gather(lambda x: (x.basis, bool((x.white.sigma == 1).all())))[0]
        sigma = self._slack * basis.sigma * (1 / (NOISELESS_UK * self.gain) if unweighted else 1)
        self.basis: SkyBasis = replace(basis, sigma=sigma)
        self.has_slopes = self.basis.map_places.step > 1
        #: Takes the maps out of a vector.
        self.select = MapsOfUnknowns(self.basis, self.space.pixels)
        self.map_space = cast(SkySpace, self.select.output_space)
        placed = Embedding(self.basis.maps, self.space.pixels)
        self.embedding = cast(Any, Sequential(self.select, placed))

    @property
    def own_prior(self) -> Tensor:
        return constant(self.basis.sigma**-2).flatten(0, 1)[..., None].expand(self.space.shape)

    @cached_property
    def chain_embedding(self) -> Embedding:
        return Embedding(self.basis.unknowns, self.space.pixels)

    def _on_unknowns(self, values: Any) -> Tensor:
        sky = self.basis.maps
        whole = sky.along(constant(values), *sky.axes).expand(sky.shape)
        return whole[..., self.space.pixel_numbers]

    def maps_in(self, vectors: Tensor) -> Tensor:
        return self.select(vectors)

    def from_maps(self, maps: Tensor) -> Tensor:
        return self.select.adjoint(maps)

    def sum_by_map(self, values: Tensor) -> Tensor:
        modes, maps = len(self.basis.sigma), self.map_space.bands or 1
        sums = values.reshape(modes, maps, -1, values.shape[-1]).sum(2)
        return sums[0] + sums[1:].sum(0) * min(JUDGED_DETAILS / max(modes - 1, 1), 1)

    def by_group(self, values: Tensor) -> Tensor:
        return values.reshape(len(self.basis.sigma), self.groups, -1).transpose(0, 1).flatten(1)

    @cached_property
    def data_blocks(self) -> Tensor:
        """Those of the maps, with the slopes marginalised."""
        blocks, stokes = self.field_blocks, len(self.space.stokes)
        if (step := self.basis.map_places.step) == 1:
            return blocks
        places = torch.arange(blocks.shape[-1]).reshape(-1, step, stokes)
        maps, slopes = places[:, 0].flatten(), places[:, 1:].flatten()
        prior = constant(self.basis.sigma[0] ** -2).reshape(self.groups, 1, -1)[..., slopes]
        among = blocks[..., slopes, :][..., slopes] + torch.diag_embed(prior)
        joining = blocks[..., maps, :][..., slopes] @ inverse_root(among, stokes)
        return blocks[..., maps, :][..., maps] - joining @ joining.mT

    def lendable(self, blocks: Tensor) -> Tensor:
        """The weights of which interpolation lends a share to the pixels around."""
        return torch.diag_embed(map_sizes(blocks, len(self.space.stokes)))

    @cached_property
    def averages(self) -> MapEquations:
        """For the fields' averages, as if they were maps of flat pixels. Only for set-up."""
        basis, pixels, blocks = self.basis, self.space.pixel_numbers, self.field_blocks
        if basis.grid_nside > basis.detail_nside:
            # Without what their neighbours lend, barely seen pixels would be given huge steps.
            around = with_neighbours(Healpix_Base(self.space.nside, "RING"), pixels)
            sides = torch.from_numpy(self.positions_of(around)).T
            lendable = self.lendable(blocks)
            lent = sum(lendable[:, x] * (x >= 0)[:, None, None] for x in sides)
            deepest = lendable[range(self.groups), lendable[..., 0, 0].argmax(1)][:, None]
            blocks = blocks + LENT_WEIGHT * lent + LEAST_WEIGHT * deepest
        placed = Embedding(basis.fields, pixels)
        weights = cast(Tensor, self.prior_weights)[: basis.sigma.shape[1]]
        prior = Prior(0.0, placed(weights.reshape(placed.input_space.shape)).rsqrt())
        chunks = self.chunks._replace(terms=[partial(_of_averages, x) for x in self.chunks.terms])
        return MapEquations(chunks, None, prior, None, pixels, self.stored | {"blocks": blocks})

    @cached_property
    def mode_inverses(self) -> Tensor:
        """(mode, group, pixel, m, m): the inverse of A's blocks for each mode of detail."""
        basis, stokes, groups = self.basis, len(self.space.stokes), self.groups
        size = len(basis.detail_mixing) // groups
        mixing = constant(basis.detail_mixing).reshape(groups, size, groups, size)
        mixing = torch.kron(
            mixing.diagonal(0, 0, 2).permute(2, 0, 1).contiguous(), torch.eye(stokes)[None].double()
        )
        blocks = DETAIL_WEIGHT * mixing.mT[:, None] @ self.averages.data_blocks @ mixing[:, None]
        inverses = blocks.new_empty(len(basis.sigma) - 1, *blocks.shape)
        for inverse, sigma in zip(inverses, constant(basis.sigma[1:]), strict=True):
            prior = torch.diag_embed(sigma.reshape(groups, 1, -1) ** -2)
            root = inverse_root(blocks + prior, stokes)
            torch.matmul(root, root.mT, out=inverse)
        return inverses

    @property
    def residual_freedom(self) -> float:
        return self.valid_samples - self.unknowns.sum()

    @cached_property
    def unknowns(self) -> NDArray:
        root = self.averages.root
        averages = ((self.field_blocks @ root) * root).sum((1, 2, 3))
        prior = constant(self.basis.sigma[1:] ** -2).reshape(-1, self.groups, 1, root.shape[-1])
        left_free = 1 - prior * self.mode_inverses.diagonal(dim1=-2, dim2=-1)
        return (averages + left_free.clamp(min=0).sum((0, 2, 3))).numpy()


class ContinuousTwoLevel(TwoLevel):
    """`TwoLevel` on the fields' averages, and each pixel's blocks on its modes of detail."""

    mode_inverses: Tensor

    def __init__(self, equations: ContinuousEquations) -> None:
        super().__init__(equations.averages)
        self.input_space = self.output_space = equations.space
        self.register_buffer("mode_inverses", equations.mode_inverses, persistent=False)

    def forward(self, residual: Tensor) -> Tensor:
        if not len(self.mode_inverses):
            return (
                super().forward(residual.reshape(-1, *self.map_space.shape)).reshape(residual.shape)
            )
        fields, groups = self.map_space, len(self.nodes)
        modes = residual.reshape(-1, len(self.mode_inverses) + 1, *fields.shape)
        details = by_pixel(modes[:, 1:].double(), fields, groups).movedim(0, -1)
        details = from_pixels((self.mode_inverses @ details).movedim(-1, 0), fields)
        averages = super().forward(modes[:, :1])
        return torch.cat([averages, details.to(residual.dtype)], 1).reshape(residual.shape)

    def adjoint(self, residual: Tensor) -> Tensor:
        return self.forward(residual)


def preconditioner_of(equations: MapEquations) -> Operator:
    """The best that suits them."""
    if isinstance(equations, ContinuousEquations):
        return ContinuousTwoLevel(equations)
    return (TwoLevel if equations.keeps_shape else BlockJacobi)(equations)


def is_continuous(chain: Operator) -> bool:
    return isinstance(next(iter(Sequential(chain))), ContinuousSky)


def term_of(chain: Operator, *arguments: Any) -> MapTerm:
    """A `MapTerm` of the kind that suits the chain."""
    return (ContinuousTerm if is_continuous(chain) else MapTerm)(chain, *arguments)


def equations_of(
    model: Operator | Chunks,
    *arguments: Any,
    continuous: bool = False,
    slack: float = 1,
    **options: Any,
) -> MapEquations:
    """`MapEquations` of the kind that suits a chain, or chunks that are said to be `continuous`."""
    continuous = is_continuous(model) if isinstance(model, Operator) else continuous
    if continuous:
        return ContinuousEquations(model, *arguments, slack=slack, **options)
    return MapEquations(model, *arguments, **options)
