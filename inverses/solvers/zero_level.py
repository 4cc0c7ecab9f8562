"""The zero level of a map whose detectors' offsets are marginalised."""

from collections.abc import Callable

import torch
from torch import Tensor

# A map's monopole is lost if the data give it less than this share of its pixels' own weights.
# Float32 leaves it about 1e-7.
LEAST_WEIGHT = 1e-4
# With known offsets it has about this many times those weights, as a preconditioner expects.
USUAL_WEIGHT = 4.0


def even_on_patch(diagonal: Tensor, patch: Tensor) -> Tensor:
    """The u of `ZeroLevel` for every map, as (map, stokes, pixel)."""
    even = torch.zeros_like(diagonal)
    size = (USUAL_WEIGHT * diagonal[:, 0].sum(-1)).sqrt() / patch.sum(-1).clamp(min=1)
    even[:, 0] = patch * size[:, None]
    return even


class ZeroLevel:
    """A term u uᵀ for each map whose monopole A leaves free, with u even in I on its patch.

    A x = b has a solution for any mean of I there. With this term the solution is the one whose
    mean is zero, and the inverse is its covariance.

    Args:
        normal: A, for vectors as (..., map, stokes, pixel).
        diagonal: that of A with white weights, as (map, stokes, pixel).
        patch: as (map, pixel).
    """

    def __init__(self, normal: Callable[[Tensor], Tensor], diagonal: Tensor, patch: Tensor) -> None:
        weights = diagonal[:, 0].sum(-1)
        kept = torch.zeros_like(weights)
        for number in range(len(diagonal)):
            monopole = torch.zeros_like(diagonal)
            monopole[number, 0] = 1
            kept[number] = normal(monopole)[number, 0].sum()
        self.lost = (kept < LEAST_WEIGHT * weights) & patch.any(-1)
        self.even = even_on_patch(diagonal, patch) * self.lost[:, None, None]

    def __call__(self, values: Tensor) -> Tensor:
        return self.even * (self.even * values).sum((-2, -1), keepdim=True)
