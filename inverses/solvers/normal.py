"""The normal matrix A = HᵀWH + Π on the pixels seen, however its samples are held."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from inverses.solvers.blocks import inverse_root
from operators.core.base import constant
from operators.core.spaces import SpaceError
from operators.instrument.regrouping import Embedding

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


class NormalMatrix(nn.Module):
    """A, for a prior's weights Π. A subclass gives the sums over the samples.

    Vectors are float64 tensors in `space`, and passes over the samples run in `precision`.
    """

    prior_weights: Tensor | None
    prior_sky: Tensor | None
    #: The largest entry of W^½ H.
    gain: float
    #: Into how many equal runs the maps fall that no sample joins, such as two focal planes.
    groups: int
    #: Of all focal planes, and those among them that have weight.
    timeline_shape: tuple[int, int, int]
    valid_samples: int
    #: The part of HᵀWH within each pixel, as (group, pixel, m, m).
    data_blocks: Tensor

    def __init__(self, embedding: Embedding, prior: Prior | None) -> None:
        super().__init__()
        self.embedding, self.space = embedding, embedding.input_space
        self.precision = torch.float32
        self.prior_weights, self.prior_sky = self._on_pixels(prior) if prior else (None, None)

    def product(self, skies: Tensor) -> Tensor:
        """HᵀWH x."""
        raise NotImplementedError

    def project_back(self, timelines: Any) -> tuple[Tensor, NDArray]:
        """HᵀW d and dᵀW d."""
        raise NotImplementedError

    def hits(self) -> Tensor:
        """Hᵀ1 over the valid samples, to any scale."""
        raise NotImplementedError

    def coarse_matrices(self, nodes: NDArray, shares: NDArray, rows: int) -> Tensor:
        """ZᵀHᵀWHZ for each group, in units of `gain`². See `normal_matrix.coarse_matrix`."""
        raise NotImplementedError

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
        """A x, in one pass over the samples, for one x or a batch."""
        product = self.product(sky)
        return product if self.prior_weights is None else product + self.prior_weights * sky

    def back_project(self, timelines: Any) -> tuple[Tensor, Any]:
        """b = HᵀW d + Π m, and the χ² of an empty sky, for one d or a batch."""
        projected, power = self.project_back(timelines)
        if self.prior_weights is None or self.prior_sky is None:
            return projected, power
        pull = self.prior_weights * self.prior_sky
        return projected + pull, power + (pull * self.prior_sky).sum().item()

    @cached_property
    def degrees_of_freedom(self) -> int:
        """Measurements less unknowns."""
        known = 0 if self.prior_weights is None else int(self.prior_weights.count_nonzero())
        return self.valid_samples + known - int(np.prod(self.space.shape))

    @cached_property
    def coverage(self) -> NDArray:
        """Hᵀ1 in I as (map, pixel), scaled to add up to the valid samples of a focal plane."""
        hits = self.by_map(self.hits())[:, 0].numpy()
        samples = self.valid_samples / self.timeline_shape[0]
        return hits * samples / hits.sum(-1, keepdims=True).clip(1e-300)

    def by_pixel(self, sky: Tensor) -> Tensor:
        """A vector as (..., group, pixel, m), with m a group's maps × Stokes parameters."""
        return sky.reshape(*self.space.batch_of(sky), self.groups, -1, sky.shape[-1]).mT

    def from_pixels(self, values: Tensor) -> Tensor:
        return values.mT.reshape(*values.shape[:-3], *self.space.shape)

    def by_map(self, sky: Tensor) -> Tensor:
        """A vector as (map, stokes, pixel), whether or not the space has a band axis."""
        return sky.reshape(-1, *self.space.shape[-2:])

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
