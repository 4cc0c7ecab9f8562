"""Noise weights, W = N⁻¹, in 1/W²."""

from typing import Any

import torch
from torch import Tensor

from operators.base import Operator, constant
from operators.scalings import Scaling
from operators.spaces import TimelineSpace


class WhiteWeights(Operator):
    """W: × 1/σ² for each detector, and × 0 where a sample is not `valid`.

    `sigma` is in W, as (focal plane, detector) or anything that broadcasts to it; an infinite σ
    drops a detector. `valid` is a mask in the shape of the timelines.
    """

    symbol = "W"
    input_space: TimelineSpace
    sigma: Tensor
    mask: Tensor | None

    def __init__(self, space: TimelineSpace, sigma: Any = 1.0, valid: Any = None) -> None:
        super().__init__(space)
        sigma = constant(sigma)
        if not (sigma > 0).all():
            raise ValueError("each detector's sigma must be above zero")
        sigma = sigma.squeeze(0) if space.bands is None and sigma.ndim == 2 else sigma
        self.register_buffer("sigma", space.along(sigma, "band", "detector"))
        mask = None if valid is None else torch.as_tensor(valid).reshape(space.shape).float()
        self.register_buffer("mask", mask, persistent=False)

    def root(self) -> Scaling:
        """× 1/σ. It is applied twice because 1/σ² can overflow float32."""
        return Scaling(self.input_space, 1 / self.sigma.double())

    def stages(self) -> list[Operator]:
        masks = [] if self.mask is None else [Scaling(self.input_space, self.mask)]
        return [self.root(), self.root(), *masks]

    def forward(self, values: Tensor) -> Tensor:
        for stage in self.stages():
            values = stage(values)
        return values

    def adjoint(self, values: Tensor) -> Tensor:
        return self.forward(values)

    def count_valid(self) -> int:
        """The number of samples that have weight."""
        alive = self.sigma.isfinite().expand(*self.input_space.shape[:-1], 1)[..., 0]
        counts = self.input_space.samples if self.mask is None else self.mask.count_nonzero(-1)
        return int((alive * counts).sum())
