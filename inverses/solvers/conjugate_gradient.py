"""The one loop of preconditioned conjugate gradients, for one right side or many in step."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

LinearMap = Callable[[Tensor], Tensor]


def dot(first: Tensor, second: Tensor) -> float:
    return torch.dot(first.flatten(), second.flatten()).item()


class Iteration:
    """One run toward A x = b, from `solution` and its `residual`, until `stop(self)` is true.

    Attributes:
        alphas, rhos: the length of each step, and rᵀMr at the start and after each step.
        stalled: rounding left no way down before `stop` was satisfied.
    """

    preconditioned: Tensor  # M r
    direction: Tensor

    def __init__(
        self, solution: Tensor, residual: Tensor, stop: Callable[["Iteration"], bool]
    ) -> None:
        self.solution, self.residual, self.stop = solution, residual, stop
        self.alphas: list[float] = []
        self.rhos: list[float] = []
        self.stalled = False

    @property
    def gains(self) -> list[float]:
        """By how much each step lowered the error's square eᵀAe, and so χ²."""
        return [alpha * rho for alpha, rho in zip(self.alphas, self.rhos, strict=False)]

    def error(self, least: float = 1.5) -> float:
        """An estimate of eᵀAe."""
        return self.amplification(least) * self.rhos[-1]

    def amplification(self, least: float = 1.5) -> float:
        """eᵀAe over rᵀMr, as far as the run has shown it to be above `least`.

        The steps after any one add up to its error (Hestenes and Stiefel 1952), so the second half
        of a run measures the ratio at its middle. No step is shorter than the least ratio, which
        is far above one where M overrates every mode, as under strong 1/f noise.
        """
        least *= max(min(self.alphas, default=1), 1)
        middle = len(self.rhos) // 2
        rho = self.rhos[middle]
        return max(least, sum(self.gains[middle:]) / rho) if rho > 0 else least

    def turn(self, preconditioned: Tensor) -> bool:
        """Take M r, and choose the next direction. Returns whether to go on."""
        rho = dot(self.residual, preconditioned)
        if not 0 <= rho < float("inf"):
            self.stalled = True
            return False
        self.preconditioned = preconditioned
        self.direction = (
            preconditioned.add(self.direction, alpha=rho / self.rhos[-1])
            if self.rhos
            else preconditioned
        )
        self.rhos.append(rho)
        if self.stop(self):
            return False
        self.stalled = rho == 0
        return not self.stalled

    def advance(self, image: Tensor) -> bool:
        """Take A times the direction, and step along it. Returns whether that was possible."""
        curvature = dot(self.direction, image)
        self.stalled = not curvature > 0
        if not self.stalled:
            self.alphas.append(alpha := self.rhos[-1] / curvature)
            self.solution = self.solution.add(self.direction, alpha=alpha)
            self.residual = self.residual.add(image, alpha=-alpha)
        return not self.stalled


def together(function: LinearMap, vectors: Sequence[Tensor]) -> Sequence[Tensor]:
    """`function` of each vector, in one call. A single one is passed without a batch axis."""
    if len(vectors) < 2:
        return [function(vector) for vector in vectors]
    return function(torch.stack(list(vectors))).contiguous().unbind()


@torch.no_grad()
def iterate(normal: LinearMap, precondition: LinearMap, *runs: Iteration) -> None:
    """Take the runs to their ends. They share each product with A and M, and nothing else."""
    active = list(runs)
    while active:
        images = together(precondition, [run.residual for run in active])
        active = [run for run, image in zip(active, images, strict=True) if run.turn(image)]
        images = together(normal, [run.direction for run in active])
        active = [run for run, image in zip(active, images, strict=True) if run.advance(image)]


def solve_until(
    normal: LinearMap, precondition: LinearMap, source: Tensor, stop: Callable[[Iteration], bool]
) -> Iteration:
    """One finished run toward A x = `source`, from zero."""
    run = Iteration(torch.zeros_like(source), source, stop)
    iterate(normal, precondition, run)
    return run


def solve_to_share(
    normal: LinearMap, precondition: LinearMap, source: Tensor, share: float, max_passes: int = 200
) -> tuple[Tensor, int]:
    """x = A⁻¹ source, up to an error eᵀAe of this share of xᵀAx, and the passes that it took."""

    def stop(run: Iteration) -> bool:
        return run.error() <= share * sum(run.gains) or len(run.rhos) >= max_passes

    run = solve_until(normal, precondition, source, stop)
    return run.solution, len(run.alphas)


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
