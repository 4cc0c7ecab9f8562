"""The default inverse of P: a Chebyshev filter that gives the unbiased map, and checks it."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from numpy.polynomial import Chebyshev
from torch import Tensor, nn

from inverses.base import inverts
from inverses.conjugate import (
    Callback,
    ConvergenceError,
    ErrorEstimate,
    Solution,
    Status,
    Step,
    conjugate_gradients,
    dot,
    with_gradient,
)
from inverses.graph import CoObservationGraph
from inverses.projection import ProjectionInverse
from operators.projection import Projection

MAX_TERMS = 16
# The error eᵀAe that is allowed, in units of the noise's own, for each pixel of the patch.
# It adds about one per cent to the map's error.
NOISE_SHARE = 0.06
# Timelines far quieter than their weights say must reach this residual, if not `tolerance`.
FALLBACK_RESIDUAL = 1e-3


@inverts(Projection)
class ChebyshevInverse(ProjectionInverse):
    """x = Σ c_m T_m(2MA/λ − 1) M b, with b = HᵀW d and the two-level M ≈ A⁻¹.

    Each term costs one pass, and together they give the residual. If the map is not yet far within
    the noise, or for noiseless data within `tolerance`, conjugate gradients go on from it for at
    most `max_passes` in all. Unless `fit` was called, the first timelines fit the c_m.
    """

    ceiling: Tensor
    amplification: Tensor

    def __init__(self, operator: Projection, graph: CoObservationGraph | None = None) -> None:
        super().__init__(operator, graph)
        self.coefficients = nn.Parameter(torch.zeros(0, dtype=torch.float64), requires_grad=False)
        self.register_buffer("ceiling", torch.tensor(1.0, dtype=torch.float64))
        self.register_buffer("amplification", torch.tensor(ErrorEstimate().amplification).double())

    def fit(self, timelines: Any) -> Solution:
        """Fit the c_m, and their number, to minimise χ² for these timelines, and solve them."""
        self.coefficients.data = self.coefficients.new_zeros(0)
        return self.solve(torch.as_tensor(timelines))

    def _terms(
        self, projected: Tensor, with_last_image: bool
    ) -> Iterator[tuple[Tensor, Tensor | None]]:
        """Each T_m(L) M b, and its product with A."""
        previous, term = None, self.precondition(projected)
        for remaining in reversed(range(len(self.coefficients))):
            image = self.graph(term) if remaining or with_last_image else None
            yield term, image
            if remaining and image is not None:
                turned = self.precondition(image) * (2 / self.ceiling.item()) - term
                previous, term = term, turned if previous is None else 2 * turned - previous

    def filter(self, projected: Tensor) -> Tensor:
        pairs = zip(self.coefficients, self._terms(projected, with_last_image=False), strict=True)
        return sum((c * term for c, (term, _) in pairs), torch.zeros_like(projected))

    def solve(self, timelines: Tensor, callback: Callback | None = None) -> Solution:
        projected, power = self.graph.back_project(timelines)
        if torch.is_grad_enabled() and self.coefficients.requires_grad and len(self.coefficients):
            # While the c_m are trained, the output must be theirs alone.
            return Solution(self.filter(projected), Status.UNCHECKED, len(self.coefficients) - 1)
        solution = self._solve(projected.detach(), power, callback)
        if projected.requires_grad or self.graph.normal.trainable:
            residual = projected - self.graph(solution.sky)
            solution.sky = with_gradient(solution.sky, residual, self._solve_for_gradient)
        return solution

    def _solve_for_gradient(self, gradient: Tensor) -> Tensor:
        solution = self._solve(gradient, None, None, may_fit=False)
        if solution.failed and min(solution.history) > FALLBACK_RESIDUAL:
            raise ConvergenceError(f"the gradient through P⁻¹ {solution}")
        return solution.sky

    @torch.no_grad()
    def _solve(
        self,
        projected: Tensor,
        power: float | None,
        callback: Callback | None,
        may_fit: bool = True,
    ) -> Solution:
        monitor = _Monitor(self, projected, power, callback)
        sky, residual = torch.zeros_like(projected), projected
        if 0 < len(self.coefficients) <= self.max_passes:
            pairs = zip(
                self.coefficients, self._terms(projected, with_last_image=True), strict=True
            )
            for coefficient, (term, image) in pairs:
                sky, residual = sky + coefficient * term, residual - coefficient * image
                monitor.count_pass(sky)
        elif may_fit and not len(self.coefficients):
            steps = monitor.follow(sky, residual, min(MAX_TERMS, self.max_passes))
            sky, residual = monitor.last.solution, monitor.last.residual
            self._adopt(steps, monitor.error.amplification)
        if monitor.solution.status is not Status.CONVERGED:
            monitor.follow(sky, residual, self.max_passes)
        return monitor.solution

    def _adopt(self, steps: list[tuple[float, float]], amplification: float) -> None:
        """Take over the polynomial that conjugate gradients built, from each (α, rᵀMr)."""
        if len(steps) < 2:
            return
        lengths, sizes = np.array(steps).T
        lengths, turns = lengths[1:], sizes[1:] / sizes[:-1]
        # The same steps tridiagonalise MA, which gives its largest eigenvalue.
        lanczos = np.diag(1 / lengths + np.r_[0, turns[:-1] / lengths[:-1]])
        lanczos += np.diag(np.sqrt(turns[:-1]) / lengths[:-1], k=-1)
        ceiling = 1.05 * np.linalg.eigvalsh(lanczos)[-1]
        variable = Chebyshev.identity(domain=[0, ceiling])
        solution, residual, direction = 0 * variable, variable**0, variable**0
        for length, turn in zip(lengths, turns, strict=True):
            solution = solution + length * direction
            residual = residual - length * variable * direction
            direction = residual + turn * direction
        self.coefficients.data = torch.tensor(solution.coef)
        self.ceiling.fill_(ceiling)
        self.amplification.fill_(amplification)

    def extra_repr(self) -> str:
        if not len(self.coefficients):
            return "coefficients not yet fitted"
        return f"coefficients=[{', '.join(f'{c:.3g}' for c in self.coefficients.tolist())}]"


class _Monitor:
    """Counts the passes of one solve, and judges when its map is good enough."""

    def __init__(
        self,
        inverse: ChebyshevInverse,
        projected: Tensor,
        power: float | None,
        callback: Callback | None,
    ) -> None:
        self.inverse, self.projected, self.power, self.callback = (
            inverse,
            projected,
            power,
            callback,
        )
        self.initial = dot(projected, inverse.precondition(projected))
        self.allowed = NOISE_SHARE * int(inverse.graph.patch.sum())
        self.solution = Solution(torch.zeros_like(projected), Status.MAX_PASSES, 0)

    def count_pass(self, sky: Tensor) -> None:
        self.solution.sky = sky
        self.solution.passes += 1
        if self.callback:
            self.callback(self.solution)

    def follow(self, sky: Tensor, residual: Tensor, limit: int) -> list[tuple[float, float]]:
        """Run conjugate gradients until converged or at `limit` passes. Returns each (α, rᵀMr)."""
        inverse, solution = self.inverse, self.solution
        fitted = len(inverse.coefficients) > 0
        self.error = ErrorEstimate(inverse.amplification.item()) if fitted else ErrorEstimate()
        taken: list[tuple[float, float]] = []
        solution.status = Status.STALLED
        for self.last in conjugate_gradients(inverse.graph, inverse.precondition, sky, residual):
            step, error = self.last, self.error(self.last)
            relative = (step.size / self.initial) ** 0.5 if self.initial else 0.0
            solution.history.append(relative)
            if taken:
                self.count_pass(step.solution)
            taken.append((step.length, step.size))
            if relative <= inverse.tolerance or error <= self.allowed * self._noise_level(step):
                solution.status = Status.CONVERGED
            elif solution.passes < limit:
                continue
            elif (
                limit == inverse.max_passes
                and relative <= FALLBACK_RESIDUAL
                and error <= self.allowed
            ):
                solution.status = Status.CONVERGED
            else:
                solution.status = Status.MAX_PASSES
            break
        return taken

    def _noise_level(self, step: Step) -> float:
        """The reduced χ², but at most one: the noise in the data over the noise that W expects."""
        freedom = self.inverse.graph.degrees_of_freedom
        if self.power is None or freedom <= 0:
            return 0.0
        return min((self.power - dot(step.solution, self.projected + step.residual)) / freedom, 1.0)
