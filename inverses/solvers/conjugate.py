"""Preconditioned conjugate gradients, step by step, and what a solve returns."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any, NamedTuple

import torch
from torch import Tensor

LinearMap = Callable[[Tensor], Tensor]
ASTRAY = 10


class Status(StrEnum):
    CONVERGED = "converged"
    MAX_PASSES = "reached the limit on passes"
    STALLED = "stalled in rounding errors"
    UNCHECKED = "not checked"


class ConvergenceError(ArithmeticError):
    """A solve that did not reach its accuracy."""


@dataclass
class Solution:
    """A sky, with the passes over the samples that it took and the relative residual after each."""

    sky: Tensor
    status: Status
    passes: int
    history: list[float] = field(default_factory=list)

    @property
    def failed(self) -> bool:
        return self.status in (Status.MAX_PASSES, Status.STALLED)

    @property
    def astray(self) -> bool:
        """Whether rounding has driven the latest residual far above the least."""
        return self.history[-1] > ASTRAY * min(self.history)

    def __str__(self) -> str:
        residual = f", residual {min(self.history):.1e}" if self.history else ""
        return f"{self.status} after {self.passes} passes{residual}"


#: Called with the solution so far, after each step.
Callback = Callable[[Solution], None]


class Step(NamedTuple):
    solution: Tensor
    residual: Tensor
    preconditioned: Tensor  # M r
    size: float  # rᵀ M r
    length: float  # α, how far this step went
    gain: float  # by how much it lowered the error's square eᵀ A e


def dot(first: Tensor, second: Tensor) -> float:
    return torch.dot(first.flatten(), second.flatten()).item()


def conjugate_gradients(
    normal: LinearMap, precondition: LinearMap, solution: Tensor, residual: Tensor
) -> Iterator[Step]:
    """The start, then each step toward A x = b. It ends only when rounding leaves no way down."""
    direction = precondition(residual)
    size = dot(residual, direction)
    yield Step(solution, residual, direction, size, 0.0, 0.0)
    while size > 0:
        image = normal(direction)
        curvature = dot(direction, image)
        if not curvature > 0:
            return
        length = size / curvature
        solution, residual = solution + length * direction, residual - length * image
        preconditioned, previous = precondition(residual), size
        size = dot(residual, preconditioned)
        if not 0 <= size < float("inf"):
            return
        yield Step(solution, residual, preconditioned, size, length, length * previous)
        direction = preconditioned + size / previous * direction


class ErrorEstimate:
    """eᵀAe ≈ amplification × rᵀMr, where the amplification is what the later steps have shown.

    The steps after any one add up to its error (Hestenes and Stiefel 1952), so the second half of
    a run measures the ratio at its middle.
    """

    def __init__(self, least: float = 1.5) -> None:
        self.amplification = self._least = least
        self._sizes: list[float] = []
        self._gains: list[float] = []

    def __call__(self, step: Step) -> float:
        self._sizes.append(step.size)
        self._gains.append(step.gain)
        middle = len(self._sizes) // 2
        if self._sizes[middle] > 0:
            self.amplification = max(
                self._least, sum(self._gains[middle + 1 :]) / self._sizes[middle]
            )
        return self.amplification * step.size


def with_gradient(solution: Tensor, residual: Tensor, solve: LinearMap) -> Tensor:
    """`solution` of A x = b, with the gradient dx = A⁻¹ d(b − A x) and no record of the steps."""
    return _Implicit.apply(solution, residual, solve)


class _Implicit(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, solution: Tensor, residual: Tensor, solve: LinearMap) -> Tensor:
        ctx.solve = solve
        return solution.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, Tensor, None]:
        return None, ctx.solve(gradient), None
