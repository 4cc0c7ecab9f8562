"""The graph of co-observed pixels: A = HᵀWH joins every two pixels that one sample reads."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial, reduce
from typing import Any, cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from inverses.blocks import inverse_root
from operators.base import Operator, constant
from operators.fusion import fuse
from operators.normal_matrix import coarse_matrix, pixel_blocks
from operators.polarisation import HalfWavePlate, Polariser
from operators.projection import Projection
from operators.readout import FusedProjection, Readout
from operators.regrouping import BandSum, Embedding, SubBands
from operators.scalings import Scaling
from operators.sequential import Sequential
from operators.spaces import SkySpace, SpaceError, TimelineSpace
from operators.weights import WhiteWeights

# The patch is where a map has more than this share of its greatest weight.
PATCH_SHARE = 0.1
# A pixel is not solved if mixing with its other parameters multiplies a variance by more than this.
MAX_INFLATION = 1e3


@dataclass(frozen=True)
class Prior:
    """External maps and their white noise in each pixel, in the unit and shape of the maps sought.

    An infinite `sigma` says that nothing is known of a pixel.
    """

    sky: Any
    sigma: Any


def is_structural(operator: Operator) -> bool:
    """Whether it only regroups values, or scales whole bands and detectors."""
    if isinstance(operator, Scaling):
        return type(operator).forward is Scaling.forward and operator.varies_with <= {
            "band",
            "detector",
        }
    return isinstance(operator, Embedding | SubBands | BandSum)


class CoObservationGraph(nn.Module):
    """A = HᵀWH + Π on the pixels seen, for H = after · P · before and a prior's weights Π.

    Vectors are float64 tensors in `space`, and passes over the samples run in `precision`: that of
    the latest timelines, unless it is fixed.
    """

    prior_weights: Tensor | None
    prior_sky: Tensor | None

    def __init__(
        self,
        before: Sequence[Operator],
        projection: Projection,
        after: Sequence[Operator],
        weights: Operator | None = None,
        prior: Prior | None = None,
    ) -> None:
        super().__init__()
        chain = Sequential(*before, projection, *after)
        sky, timelines = cast(SkySpace, chain.input_space), cast(TimelineSpace, chain.output_space)
        pixels = projection.table.pixels
        self.embedding = Embedding(
            sky, pixels if sky.pixels is None else pixels[np.isin(pixels, sky.pixels)]
        )
        self.space = self.embedding.input_space
        self.before, self.after, self.table = list(before), list(after), projection.table
        self.observe = chain @ self.embedding
        self.weights = weights or WhiteWeights(timelines)
        #: The part of the weights that the preconditioner can use.
        self.white = (
            self.weights if isinstance(self.weights, WhiteWeights) else WhiteWeights(timelines)
        )
        self.normal = Sequential(self.observe, self.weights, self.observe.T)
        self.precision, self.fixed_precision = torch.float32, False
        self.prior_weights, self.prior_sky = self._on_pixels(prior) if prior else (None, None)

    def _on_pixels(self, prior: Prior) -> tuple[Tensor, Tensor]:
        space = self.embedding.output_space
        sky, sigma = (
            self.embedding.adjoint(space.along(constant(x), *space.axes).expand(space.shape))
            for x in (prior.sky, prior.sigma)
        )
        if not (sigma > 0).all() or not (sky.isfinite() | sigma.isinf()).all():
            raise SpaceError(
                "a prior needs sigma above zero, and infinite where its sky is not finite"
            )
        return sigma**-2, torch.where(sigma.isinf(), 0, sky)

    def forward(self, sky: Tensor) -> Tensor:
        """A x, in one pass over the samples."""
        # At this size the timelines are near σ and the result near √A, all within float32's range.
        size = _largest(sky) * self.gain
        product = self.normal((sky / size).to(self.precision)).double() * size
        return product if self.prior_weights is None else product + self.prior_weights * sky

    def back_project(self, timelines: Tensor) -> tuple[Tensor, float]:
        """b = HᵀW d + Π m, and the χ² of an empty sky."""
        if not self.fixed_precision:
            self.precision = timelines.dtype
        size = _largest(timelines) / self.white.sigma.min().item()
        if not np.isfinite(size):
            raise ValueError(
                "the timelines hold NaN or inf: give those samples no weight, and zero"
            )
        scaled = (timelines / size).to(self.precision)
        weighted = self.weights(scaled)
        power = (
            torch.linalg.vecdot(weighted.detach(), scaled.detach()).double().sum().item() * size**2
        )
        projected = self.observe.adjoint(weighted).double() * size
        if self.prior_weights is None or self.prior_sky is None:
            return projected, power
        pull = self.prior_weights * self.prior_sky
        return projected + pull, power + (pull * self.prior_sky).sum().item()

    @cached_property
    def degrees_of_freedom(self) -> int:
        """Measurements less unknowns."""
        known = 0 if self.prior_weights is None else int(self.prior_weights.count_nonzero())
        return self.white.count_valid() + known - int(np.prod(self.space.shape))

    @cached_property
    def readouts(self) -> list[Readout]:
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
                cores = projection.stokes_readouts()
            else:
                cores = [projection.readout(grid.response.detach().double().numpy(), *plates[:1])]
            space = projection.output_space.replace(stokes=None)
            fused = [fuse([*before, FusedProjection(core, space), *after])[0] for core in cores]
        return [cast(FusedProjection, operator).readout for operator in fused]

    @cached_property
    def gain(self) -> float:
        """The largest entry of W^½ H."""
        sizes = [np.abs(r.peak_weights * r.gains[..., None]).max() for r in self.readouts]
        return float(max(sizes)) or 1.0

    @cached_property
    def groups(self) -> int:
        """Into how many equal runs the maps fall that no sample joins, such as two focal planes."""
        return self.readouts[0].group_of_plane[0]

    def by_pixel(self, sky: Tensor) -> Tensor:
        """A vector as (..., group, pixel, m), with m a group's maps × Stokes parameters."""
        return sky.reshape(*self.space.batch_of(sky), self.groups, -1, sky.shape[-1]).mT

    def from_pixels(self, values: Tensor) -> Tensor:
        return values.mT.reshape(*values.shape[:-3], *self.space.shape)

    def by_map(self, sky: Tensor) -> Tensor:
        """A vector as (map, stokes, pixel), whether or not the space has a band axis."""
        return sky.reshape(-1, *self.space.shape[-2:])

    def _assemble(self, part: Callable[..., Tensor], *by_group: NDArray) -> Tensor:
        """For each group, a part of HᵀWH from the `readouts`, in units of `gain`²."""
        mask = self.white.mask if len(self.readouts) == 1 else None
        groups: list[list[Tensor]] = [[] for _ in range(self.groups)]
        for readout in self.readouts:
            flags = None if mask is None else mask.float().reshape(readout.timeline_shape).numpy()
            unit = readout.replace(gains=readout.gains / self.gain)
            for plane, group in enumerate(readout.group_of_plane[1]):
                groups[group].append(part(unit, plane, flags, *(x[group] for x in by_group)))
        return torch.stack([reduce(Tensor.add_, parts) for parts in groups])

    def coarse_matrices(self, nodes: NDArray, shares: NDArray, rows: int) -> Tensor:
        """ZᵀHᵀWHZ for each group, in units of `gain`². See `normal_matrix.coarse_matrix`."""
        return self._assemble(
            partial(coarse_matrix, count=nodes.max() + 1, most=rows), nodes, shares
        )

    @cached_property
    def data_blocks(self) -> Tensor:
        """The part of HᵀWH within each pixel, as (group, pixel, m, m)."""
        return self._assemble(pixel_blocks) * self.gain**2

    @cached_property
    def blocks(self) -> Tensor:
        """D, the part of A within each pixel."""
        if self.prior_weights is None:
            return self.data_blocks
        return self.data_blocks + torch.diag_embed(self.by_pixel(self.prior_weights))

    @cached_property
    def root(self) -> Tensor:
        """R, with R Rᵀ = D⁻¹."""
        return inverse_root(self.blocks, len(self.space.stokes))

    def _diagonal(self, blocks: Tensor) -> Tensor:
        return self.by_map(self.from_pixels(blocks.diagonal(dim1=-2, dim2=-1)))

    @cached_property
    def depth(self) -> Tensor:
        """The weight of the timelines in I over its greatest value, as (map, pixel)."""
        weight = self._diagonal(self.data_blocks)[:, 0]
        return weight / weight.amax(-1, keepdim=True).clamp(min=np.finfo(float).tiny)

    @cached_property
    def solved(self) -> Tensor:
        """Where each map's Stokes parameters can be told apart, as (map, pixel)."""
        weight = self._diagonal(self.blocks)[:, 0]
        variance = self.by_map(self.from_pixels(self.root.square().sum(-1))).amax(1)
        return (weight > 0) & (weight * variance < MAX_INFLATION)

    @cached_property
    def patch(self) -> Tensor:
        """The deep, solved pixels, as (map, pixel)."""
        return self.solved & (self.depth > PATCH_SHARE)


def _largest(values: Tensor) -> float:
    low, high = values.detach().aminmax()
    return max(-low.item(), high.item()) or 1.0
