"""One chunk's terms in the map-making equation, for a chain that holds the projection P."""

from collections.abc import Callable, Sequence
from functools import cached_property, partial, reduce
from typing import Any, cast

import numpy as np
import torch
from ducc0.healpix import Healpix_Base
from numpy.typing import NDArray
from torch import Tensor

from inverses.solvers.pixel_blocks import by_pixel, from_pixels, inverse_root
from inverses.solvers.terms import Term, random_signs, require_finite
from operators.core.base import Operator
from operators.core.blocks import Identity, Multiple
from operators.core.checks import require_linear
from operators.core.fusion import fuse
from operators.core.sequential import Sequential
from operators.core.spaces import SkySpace, SpaceError, TimelineSpace
from operators.instrument.bolometer import Bolometer
from operators.instrument.fused_pointing import FusedPointing, FusedProjection
from operators.instrument.normal_matrix import coarse_matrix, pixel_blocks
from operators.instrument.polarisation import HalfWavePlate, Polariser
from operators.instrument.projection import Projection
from operators.instrument.regrouping import BandSum, Embedding, SubBands
from operators.instrument.scalings import Scaling
from operators.noise.templates import TemplateWeights
from operators.noise.white import WhiteWeights

# For the blocks under an operator that mixes pixels. They leave each pixel's σ good to about 10%.
BLOCK_ROUNDS = 48
# A flagged sample that passes on less than a thousandth of itself makes no pixel solvable. The
# lag's tail never ends, and pixels that rest on it alone would be solved from rounding errors.
FAINTEST_WEIGHT = 1e-6


def is_structural(operator: Operator) -> bool:
    """Whether it only regroups values, or scales whole bands and detectors."""
    if isinstance(operator, Scaling):
        unchanged = type(operator).forward is Scaling.forward
        return unchanged and operator.varies_with <= {"band", "detector"}
    return type(operator) in (Embedding, SubBands, BandSum, Multiple, Identity)


def in_nested_order(nside: int, pixels: NDArray) -> NDArray:
    """RING numbers, ordered so that neighbours on the sky are close in memory."""
    return pixels[np.argsort(Healpix_Base(nside, "NEST").ring2nest(pixels.astype(np.int64)))]


class Rows:
    """The rows of W^½ H on `pixels`, as far as the kernels can write each from one sample.

    B, 1/f weights and a user's operators are left out, so these serve preconditioners and the
    shape of σ across the sky, never the solution itself.
    """

    def __init__(
        self,
        embedding: Embedding,
        before: Sequence[Operator],
        projection: Projection,
        after: Sequence[Operator],
        white: WhiteWeights,
        warm_up: int = 0,
    ) -> None:
        self.space, self.white, self.warm_up = embedding.input_space, white, warm_up
        self.lag = next((m for m in after if isinstance(m, Bolometer) and m.stages()), None)
        ahead = [embedding, *filter(is_structural, before)]
        behind = [*filter(is_structural, after), white.root()]
        grid = next((m for m in after if isinstance(m, Polariser)), None)
        plates = [m.phases().detach().numpy() for m in after if isinstance(m, HalfWavePlate)]
        with torch.no_grad():
            if grid is None:
                cores = projection.stokes_pointings()
            else:
                cores = [projection.pointing(grid.response.detach().double().numpy(), *plates[:1])]
            space = projection.output_space.replace(stokes=None)
            fused = [fuse([*ahead, FusedProjection(core, space), *behind])[0] for core in cores]
        self.pointings: list[FusedPointing] = [cast(FusedProjection, x).pointing for x in fused]
        first = self.pointings[0]
        entries = first.peak_weights * first.gains[..., None]
        #: The largest entry.
        self.gain = float(np.abs(entries).max()) or 1.0
        #: (focal plane, detector): the square of each one's row, in units of `gain`².
        self.strength = np.square(entries / self.gain).sum(-1)
        self.strength = self.strength.reshape(first.planes, -1, entries.shape[1]).sum(1)
        #: Into how many equal runs the maps fall that no sample joins, and each focal plane's run.
        self.groups, self.group_of_plane = first.group_of_plane

    @torch.no_grad()
    def _sample_weights(self) -> Tensor | None:
        """The mask. What a flagged sample saw still reaches the next ones through the lag, and a
        pixel that is seen in no other way would otherwise be left out of the solution.
        """
        mask = self.white.mask
        if mask is None or len(self.pointings) > 1:
            return None
        weights = self.white.whole_mask()
        flagged = not mask[..., self.warm_up :].all()
        if flagged and self.lag and self.lag.output_space == self.white.input_space:
            passed_on = self.lag.adjoint(weights).square_().clamp_(max=1)
            weights = passed_on.masked_fill_(passed_on < FAINTEST_WEIGHT, 0).maximum(weights)
            weights[..., : self.warm_up] = 0
        return weights.reshape(self.pointings[0].timeline_shape)

    def _assemble(self, part: Callable[..., Tensor], *by_group: NDArray) -> Tensor:
        """For each group, a part of HᵀWH in units of `gain`²."""
        flags = self._sample_weights()
        groups: list[list[Tensor]] = [[] for _ in range(self.groups)]
        for pointing in self.pointings:
            unit = pointing.replace(gains=pointing.gains / self.gain)
            for plane, group in enumerate(self.group_of_plane):
                groups[group].append(part(unit, plane, flags, *(x[group] for x in by_group)))
        return torch.stack([reduce(Tensor.add_, parts) for parts in groups])

    def blocks(self, owners: NDArray | None = None, count: int = 0) -> Tensor:
        """The part of HᵀWH within each pixel, as (group, pixel, m, m). See `pixel_blocks`."""
        return self._assemble(partial(pixel_blocks, owners=owners, count=count)).mul_(self.gain**2)

    def coarse_matrices(
        self, nodes: NDArray, shares: NDArray, count: int, most: int, within: tuple[int, int]
    ) -> Tensor:
        """ZᵀHᵀWHZ for each group, in units of `gain`². See `normal_matrix.coarse_matrix`."""
        baselines = self.white.baselines if isinstance(self.white, TemplateWeights) else []
        part = partial(coarse_matrix, count=count, most=most, within=within, baselines=baselines)
        return self._assemble(part, nodes, shares)


class MapTerm(Term):
    """For H = after · P · before, on the pixels of the maps that reach the timelines.

    Args:
        period: the seconds between samples, for the coverage.
        within: the chunk's first sample in its observation, and the length of that observation.
        warm_up: how many of its first samples are another chunk's, and only warm up the bolometers.
    """

    space: SkySpace

    def __init__(
        self,
        chain: Operator,
        weights: Operator | None = None,
        period: float = 1.0,
        within: tuple[int, int] | None = None,
        warm_up: int = 0,
    ) -> None:
        self.warm_up = warm_up
        chain = Sequential(chain)
        places = [place for place, member in enumerate(chain) if isinstance(member, Projection)]
        sky, timelines = chain.input_space, chain.output_space
        if len(places) != 1 or not isinstance(sky, SkySpace):
            raise SpaceError("maps need a chain from a sky with one P: use NormalEquations")
        members = list(chain)
        self.before, self.after = members[: places[0]], members[places[0] + 1 :]
        self.projection, self.sky = cast(Projection, members[places[0]]), sky
        require_linear(*self.before)
        others = [place for place, member in enumerate(self.before) if not is_structural(member)]
        #: The operators ahead of P up to the last that the kernels cannot take in; often none.
        self.unfused = self.before[: others[-1] + 1] if others else []
        self.embedding = Embedding(sky, self._pixels())
        super().__init__(
            chain @ self.embedding,
            WhiteWeights(cast(TimelineSpace, timelines)) if weights is None else weights,
        )
        #: The part of the weights that the preconditioner can use.
        self.white = (
            self.weights
            if isinstance(self.weights, WhiteWeights)
            else WhiteWeights(cast(TimelineSpace, timelines))
        )
        self.period, self.within = period, within or (0, timelines.shape[-1])

    def _seen_in(self, space: SkySpace) -> NDArray:
        seen = self.projection.table.pixels
        return seen if space.pixels is None else seen[np.isin(seen, space.pixels)]

    @torch.no_grad()
    def _pixels(self) -> NDArray:
        if not self.unfused:
            return self._seen_in(self.sky)
        space = cast(SkySpace, self.unfused[-1].output_space)
        placed = Embedding(space, self._seen_in(space))
        generator = torch.Generator().manual_seed(0)
        probe = torch.randn(placed.input_space.shape, generator=generator, dtype=torch.float64)
        reach = Sequential(*self.unfused).adjoint(placed(probe)).abs().flatten(0, -2).amax(0)
        reached = (reach > 1e-12 * reach.max()).numpy()
        return in_nested_order(self.sky.nside, self.sky.pixel_numbers[reached])

    @cached_property
    def _inner_rows(self) -> Rows:
        """From what the `unfused` operators give."""
        if not self.unfused:
            return Rows(
                self.embedding, self.before, self.projection, self.after, self.white, self.warm_up
            )
        space = cast(SkySpace, self.unfused[-1].output_space)
        placed, rest = Embedding(space, self._seen_in(space)), self.before[len(self.unfused) :]
        return Rows(placed, rest, self.projection, self.after, self.white, self.warm_up)

    @property
    def keeps_shape(self) -> bool:
        """Whether the chain still starts from these maps without the user's operators before P."""
        others = (member for member in self.unfused if not is_structural(member))
        return all(x.input_space.shape == x.output_space.shape for x in others)

    @cached_property
    def rows(self) -> Rows:
        """From the maps if `keeps_shape`, and without the user's operators."""
        if self.unfused and self.keeps_shape:
            return Rows(
                self.embedding, self.before, self.projection, self.after, self.white, self.warm_up
            )
        return self._inner_rows

    @property
    def groups(self) -> int:
        return self.rows.groups if self.keeps_shape else 1

    @cached_property
    def gain(self) -> float:  # type: ignore[override]
        if not self.unfused:
            return self.rows.gain
        with torch.no_grad():
            signs = random_signs(self.sky.shape, torch.Generator().manual_seed(0))
            return self._inner_rows.gain * Sequential(*self.unfused)(signs).abs().max().item()

    @cached_property
    def valid_by_detector(self) -> NDArray:
        """(focal plane, detector): the samples that have weight."""
        return self.white.valid_by_detector().reshape(self.rows.strength.shape)

    @cached_property
    def valid_samples(self) -> int:
        return self.white.count_valid()

    def _chi_squared(self, timelines: Tensor) -> tuple[NDArray, float, Tensor | None]:
        """dᵀW d for (member, detector); a size; and W d over that size, unless W is white."""
        squares = np.array([self.white.chi_squared_by_detector(x).ravel() for x in timelines])
        require_finite(squares)
        # At this size the weighted timelines are near one, whatever the unit of W.
        size = (squares.sum(1).max() / max(self.valid_samples, 1)) ** 0.5
        size = size / self.white.sigma.min().item() or 1.0
        if type(self.weights) is WhiteWeights:
            return squares, size, None
        scaled = timelines / size
        weighted = self.weights(scaled)
        products = torch.linalg.vecdot(weighted.detach(), scaled.detach()).double()
        return products.flatten(1).numpy() * size**2, size, weighted

    def project_back(self, data: Tensor, precision: torch.dtype) -> tuple[Tensor, NDArray]:
        space = self.weights.input_space
        batch, members = space.batch_of(data), data.reshape(-1, *space.shape).to(precision)
        squares, size, weighted = self._chi_squared(members)
        if weighted is None:
            # The kernel absorbs these scalings, so the timelines are not copied. A mask is
            # applied by itself, and must come first: d/size alone would underflow float32.
            back = Sequential(self.weights, Scaling(space, 1 / size), self.observe.T)(members)
        else:
            back = self.observe.adjoint(weighted)
        return back.double().reshape(batch + self.space.shape) * size, squares.sum(1).reshape(batch)

    @torch.no_grad()
    def chi_squared(
        self, skies: Tensor, data: Tensor, precision: torch.dtype, look: Callable | None = None
    ) -> NDArray:
        """(d − H x)ᵀW (d − H x) as (member, focal plane, detector), for a batch of x and d.

        `look` is then given the term and H x − d, which it may overwrite.
        """
        residuals = self.observe(skies.to(precision))
        squares = self._chi_squared(residuals.sub_(data.reshape(residuals.shape)))[0]
        if look:
            look(self, residuals)
        return squares.reshape(len(skies), *self.rows.strength.shape)

    @torch.no_grad()
    def hits(self) -> Tensor:
        """Hᵀ1 in I over the valid samples, times the period and 1e20, as (map, pixel)."""
        hits = self.observe.adjoint(self.white.whole_mask() * 1e20).double()
        return hits.reshape(-1, *hits.shape[-2:])[:, 0] * self.period

    def coarse_matrices(self, nodes: NDArray, shares: NDArray, *arguments: Any) -> Tensor:
        """`Rows.coarse_matrices`, for the nodes of its own pixels."""
        return self.rows.coarse_matrices(nodes, shares, *arguments)

    @torch.no_grad()
    def blocks(self) -> Tensor:
        """The part of HᵀWH within each pixel, as (group, pixel, m, m).

        With C the `unfused` operators and L Lᵀ the blocks behind them, it is the sum of v vᵀ for
        v = Cᵀ L z, where z is a column of L with a random sign in each pixel. That is exact unless
        C mixes pixels, and is then averaged over draws.
        """
        inner = self._inner_rows
        blocks = inner.blocks()
        if not self.unfused:
            return blocks
        root = blocks @ inverse_root(blocks, len(inner.space.stokes))
        placed = Embedding(cast(SkySpace, self.unfused[-1].output_space), inner.space.pixels)
        back = Sequential(placed, Sequential(self.embedding, *self.unfused).T)
        generator = torch.Generator().manual_seed(0)

        def draw() -> Tensor:
            signed = (x * random_signs((*x.shape[:2], 1), generator) for x in root.unbind(-1))
            images = [back(from_pixels(column, inner.space)) for column in signed]
            columns = by_pixel(torch.stack(images), self.space, self.groups).movedim(0, -1)
            return columns @ columns.mT

        first, second = draw(), draw()
        if (first - second).norm() <= 1e-6 * first.norm():
            return first
        return sum((draw() for _ in range(BLOCK_ROUNDS - 2)), first + second) / BLOCK_ROUNDS
