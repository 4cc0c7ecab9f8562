"""The graph of co-observed pixels: A = HᵀWH joins every two pixels that one sample reads."""

from collections.abc import Callable, Sequence
from functools import cached_property, partial, reduce
from typing import Any, cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from inverses.solvers.normal import NormalMatrix, Prior
from operators.core.base import Operator
from operators.core.fusion import fuse
from operators.core.sequential import Sequential
from operators.core.spaces import SkySpace, TimelineSpace
from operators.instrument.fused_pointing import FusedPointing, FusedProjection
from operators.instrument.normal_matrix import coarse_matrix, pixel_blocks
from operators.instrument.polarisation import HalfWavePlate, Polariser
from operators.instrument.projection import Projection
from operators.instrument.regrouping import BandSum, Embedding, SubBands
from operators.instrument.scalings import Scaling
from operators.noise.white import WhiteWeights


def is_structural(operator: Operator) -> bool:
    """Whether it only regroups values, or scales whole bands and detectors."""
    if isinstance(operator, Scaling):
        return type(operator).forward is Scaling.forward and operator.varies_with <= {
            "band",
            "detector",
        }
    return isinstance(operator, Embedding | SubBands | BandSum)


class CoObservationGraph(NormalMatrix):
    """A for H = after · P · before, with all its samples in memory.

    Its `precision` is that of the latest timelines, unless it is fixed.
    """

    def __init__(
        self,
        before: Sequence[Operator],
        projection: Projection,
        after: Sequence[Operator],
        weights: Operator | None = None,
        prior: Prior | None = None,
    ) -> None:
        chain = Sequential(*before, projection, *after)
        sky, timelines = cast(SkySpace, chain.input_space), cast(TimelineSpace, chain.output_space)
        pixels = projection.table.pixels
        pixels = pixels if sky.pixels is None else pixels[np.isin(pixels, sky.pixels)]
        super().__init__(Embedding(sky, pixels), prior)
        self.timeline_shape = timelines.bands or 1, timelines.detectors, timelines.samples
        self.before, self.after, self.table = list(before), list(after), projection.table
        self.observe = chain @ self.embedding
        self.weights = weights or WhiteWeights(timelines)
        #: The part of the weights that the preconditioner can use.
        self.white = (
            self.weights if isinstance(self.weights, WhiteWeights) else WhiteWeights(timelines)
        )
        self.normal = Sequential(self.observe, self.weights, self.observe.T)
        self.fixed_precision = False

    def product(self, skies: Tensor) -> Tensor:
        # At this size the timelines are near σ and the result near √A, all within float32's range.
        low, high = skies.detach().flatten(-len(self.space.shape)).aminmax(dim=-1)
        size = self._each(torch.maximum(-low, high)) * self.gain
        return self.normal((skies / size).to(self.precision)).double() * size

    def _each(self, sizes: Tensor) -> Tensor:
        """A size for each member of a batch, shaped to divide its skies, and never zero."""
        return sizes.where(sizes > 0, 1).reshape(*sizes.shape, *[1] * len(self.space.shape))

    def project_back(self, timelines: Tensor) -> tuple[Tensor, NDArray]:
        if not self.fixed_precision:
            self.precision = timelines.dtype
        space = self.weights.input_space
        batch, members = space.batch_of(timelines), timelines.reshape(-1, *space.shape)
        powers = np.array([self.white.chi_squared(member) for member in members])
        if not np.isfinite(powers).all():
            raise ValueError(
                "the timelines hold NaN or inf: give those samples no weight, and zero"
            )
        # At this size the weighted timelines are near one, whatever the unit of W.
        size = (powers.max() / max(self.valid_samples, 1)) ** 0.5 / self.white.sigma.min().item()
        size, members = size or 1.0, members.to(self.precision)
        if type(self.weights) is WhiteWeights:
            # The kernel absorbs these scalings, so the timelines are not copied. A mask is
            # applied by itself, and must come first: d/size alone would underflow float32.
            back = Sequential(self.weights, Scaling(space, 1 / size), self.observe.T)(members)
        else:
            scaled = members / size
            weighted = self.weights(scaled)
            products = torch.linalg.vecdot(weighted.detach(), scaled.detach()).double()
            powers = products.flatten(1).sum(1).numpy() * size**2
            back = self.observe.adjoint(weighted)
        return back.double().reshape(batch + self.space.shape) * size, powers.reshape(batch)

    @torch.no_grad()
    def hits(self) -> Tensor:
        return self.observe.adjoint(self.white.whole_mask() * 1e20).double()

    @cached_property
    def valid_samples(self) -> int:  # type: ignore[override]
        return self.white.count_valid()

    @cached_property
    def pointings(self) -> list[FusedPointing]:
        """Rows of W^½ H, as far as each depends on one sample alone.

        B, drifts and operators of other kinds are left out. Those only lower the weight of a mode,
        so the preconditioner errs on the safe side.
        """
        projection = cast(Projection, self.observe[len(self.before) + 1])
        before = [self.embedding, *filter(is_structural, self.before)]
        after = [*filter(is_structural, self.after), self.white.root()]
        grid = next((m for m in self.after if isinstance(m, Polariser)), None)
        plates = [m.phases().detach().numpy() for m in self.after if isinstance(m, HalfWavePlate)]
        with torch.no_grad():
            if grid is None:
                cores = projection.stokes_pointings()
            else:
                cores = [projection.pointing(grid.response.detach().double().numpy(), *plates[:1])]
            space = projection.output_space.replace(stokes=None)
            fused = [fuse([*before, FusedProjection(core, space), *after])[0] for core in cores]
        return [cast(FusedProjection, operator).pointing for operator in fused]

    @cached_property
    def gain(self) -> float:  # type: ignore[override]
        sizes = [np.abs(r.peak_weights * r.gains[..., None]).max() for r in self.pointings]
        return float(max(sizes)) or 1.0

    @cached_property
    def groups(self) -> int:  # type: ignore[override]
        return self.pointings[0].group_of_plane[0]

    def _assemble(self, part: Callable[..., Tensor], *by_group: NDArray) -> Tensor:
        """For each group, a part of HᵀWH from the `pointings`, in units of `gain`²."""
        masked = self.white.mask is not None and len(self.pointings) == 1
        flags = self.white.whole_mask().reshape(self.timeline_shape) if masked else None
        groups: list[list[Tensor]] = [[] for _ in range(self.groups)]
        for pointing in self.pointings:
            unit = pointing.replace(gains=pointing.gains / self.gain)
            for plane, group in enumerate(pointing.group_of_plane[1]):
                groups[group].append(part(unit, plane, flags, *(x[group] for x in by_group)))
        return torch.stack([reduce(Tensor.add_, parts) for parts in groups])

    def coarse_matrices(
        self, nodes: NDArray, shares: NDArray, rows: int, count: int = 0, within: Any = None
    ) -> Tensor:
        """For a part of a scan, `count` has all its nodes and `within` is as in `coarse_matrix`."""
        within, count = within or (0, self.timeline_shape[-1]), count or nodes.max() + 1
        part = partial(coarse_matrix, count=count, most=rows, within=within)
        return self._assemble(part, nodes, shares)

    @cached_property
    def data_blocks(self) -> Tensor:  # type: ignore[override]
        return self._assemble(pixel_blocks) * self.gain**2
