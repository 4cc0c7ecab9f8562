"""Small symmetric matrices, one for each pixel, over its maps and their Stokes parameters."""

import torch
from torch import Tensor

from operators.core.spaces import Space

# Added to the diagonal, relative to each map's own mean, so that singular blocks can be inverted.
DAMPING = 1e-5


def by_pixel(sky: Tensor, space: Space, groups: int) -> Tensor:
    """Maps as (..., group, pixel, m), with m a group's maps × Stokes parameters."""
    return sky.reshape(*space.batch_of(sky), groups, -1, sky.shape[-1]).mT


def from_pixels(values: Tensor, space: Space) -> Tensor:
    return values.mT.reshape(*values.shape[:-3], *space.shape)


def times(blocks: Tensor, vectors: Tensor) -> Tensor:
    """Each (m, m) block times its vector of m."""
    return (blocks @ vectors[..., None])[..., 0]


def map_sizes(blocks: Tensor, stokes: int) -> Tensor:
    """The blocks' diagonals, averaged over the Stokes parameters of each map."""
    diagonal = blocks.diagonal(dim1=-2, dim2=-1)
    return diagonal.unflatten(-1, (-1, stokes)).mean(-1).repeat_interleave(stokes, dim=-1)


def damped(blocks: Tensor, stokes: int) -> Tensor:
    """Positive-definite versions of the blocks, with the identity where a map has no weight."""
    sizes = map_sizes(blocks, stokes)
    return blocks + torch.diag_embed(torch.where(sizes > 0, DAMPING * sizes, 1))


def inverse_root(blocks: Tensor, stokes: int) -> Tensor:
    """R with R Rᵀ the inverse of each damped block, and zero where a map has no weight."""
    factor = torch.linalg.cholesky(damped(blocks, stokes))
    identity = torch.eye(blocks.shape[-1], dtype=blocks.dtype).expand_as(blocks)
    root = torch.linalg.solve_triangular(factor, identity, upper=False).mT
    return (root * (map_sizes(blocks, stokes) > 0)[..., None]).contiguous()
