"""Noise weights, W = N⁻¹, in 1/W²."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from operators.backends.cpu.squares import squares
from operators.backends.cpu.threads import in_threads
from operators.core.base import Operator, constant, in_turn
from operators.core.spaces import TimelineSpace
from operators.instrument.scalings import Scaling


class WhiteWeights(Operator):
    """W: × 1/σ² for each detector, and × 0 where a sample is not `valid`.

    `sigma` is in W, as (focal plane, detector) or anything that broadcasts to it; an infinite σ
    drops a detector. `valid` is a mask in the shape of the timelines, or one value for each sample.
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
        mask = None if valid is None else torch.as_tensor(valid).float()
        if mask is not None and mask.shape != (space.samples,):
            mask = mask.reshape(space.shape)
        self.register_buffer("mask", mask, persistent=False)

    def root(self) -> Scaling:
        """× 1/σ. It is applied twice because 1/σ² can overflow float32."""
        return Scaling(self.input_space, 1 / self.sigma.double())

    def stages(self) -> list[Operator]:
        masks = [] if self.mask is None else [Scaling(self.input_space, self.mask)]
        return [*masks, self.root(), self.root()]

    def forward(self, values: Tensor) -> Tensor:
        return in_turn(self.stages(), values)

    def adjoint(self, values: Tensor) -> Tensor:
        return self.forward(values)

    def whole_mask(self) -> Tensor:
        """One or zero for every sample of every detector, as a view."""
        return (torch.ones(()) if self.mask is None else self.mask).expand(self.input_space.shape)

    def chi_squared_by_detector(self, timelines: Tensor) -> NDArray:
        """Each detector's part of dᵀW d, summed in float64."""
        rows = timelines.reshape(-1, timelines.shape[-1]).contiguous().numpy(force=True)
        weights, sums = self.whole_mask().reshape(rows.shape).numpy(force=True), np.empty(len(rows))
        masked = self.mask is not None
        in_threads(lambda own: squares(own, rows, weights, masked, sums), np.arange(len(rows)))
        return (sums.reshape(*timelines.shape[:-1], 1) / self.sigma.numpy(force=True) ** 2)[..., 0]

    def valid_by_detector(self) -> NDArray:
        """The number of each detector's samples that have weight."""
        alive = self.sigma.isfinite().expand(*self.input_space.shape[:-1], 1)[..., 0]
        counts = self.input_space.samples if self.mask is None else self.mask.count_nonzero(-1)
        return (alive * counts).numpy(force=True)

    def count_valid(self) -> int:
        return int(self.valid_by_detector().sum())
