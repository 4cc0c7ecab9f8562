"""Muon (Jordan et al. 2024): momentum, with each matrix's step made orthogonal."""

from collections import defaultdict
from collections.abc import Iterable

import torch
from torch import Tensor

MOMENTUM = 0.9
WEIGHT_DECAY = 0.02
QUINTIC = (3.4445, -4.775, 2.0315)  # five steps of it bring singular values near 1


class Muon(torch.optim.Optimizer):
    """Matrices of one shape go together, in float32: torch's own works on one at a time in
    bfloat16, which on a CPU costs a third as much as the network.
    """

    def __init__(self, matrices: Iterable[Tensor], rate: float) -> None:
        super().__init__(matrices, {"lr": rate})

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        (group,), by_shape = self.param_groups, defaultdict(list)
        for matrix in group["params"]:
            by_shape[matrix.shape].append(matrix)
        for shape, matrices in by_shape.items():
            ahead = []
            for matrix in matrices:
                average = self.state[matrix].setdefault("average", torch.zeros_like(matrix))
                ahead.append(matrix.grad.lerp(average.lerp_(matrix.grad, 1 - MOMENTUM), MOMENTUM))
            steps = torch.stack(ahead)
            steps /= steps.norm(dim=(1, 2), keepdim=True) + 1e-20
            for _ in range(5):
                gram = steps @ steps.mT
                steps = QUINTIC[0] * steps + (QUINTIC[1] * gram + QUINTIC[2] * gram @ gram) @ steps
            size = 0.2 * max(shape) ** 0.5  # gives Adam's RMS, so that one rate serves both
            for matrix, step in zip(matrices, steps, strict=True):
                matrix -= group["lr"] * (size * step + WEIGHT_DECAY * matrix)
