"""The default inverse of P: a Chebyshev filter that gives the unbiased map, and checks it."""

from collections.abc import Iterator
from typing import Any, cast

import numpy as np
import torch
from numpy.polynomial import chebyshev
from numpy.typing import NDArray
from torch import Tensor, nn

from inverses.base import inverts
from inverses.graph import CoObservationGraph
from inverses.projection import ProjectionInverse
from inverses.solvers.conjugate import (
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
from operators.backends.cpu.driver import LEAST_BATCH
from operators.backends.cpu.simd import BATCH_LANES
from operators.instrument.projection import Projection

MAX_TERMS = 18
# In the fit, the weight of the whole spectrum, relative to the residual that the filter leaves.
SPREAD_WEIGHT = 1.0
# The residual is judged on pixels deeper than this. Those seen a few times hold modes that take
# thousands of passes, and that the patch hardly feels.
JUDGED_DEPTH = 0.01
# Once the other pixels hold most of the residual, the error is taken as this many times the judged.
JUDGED_MARGIN = 3
# Where M overrates the data's weight, rᵀMr is small long before the error is. It takes a few steps
# to measure by how much.
LEAST_PASSES = 3


@inverts(Projection)
class ChebyshevInverse(ProjectionInverse):
    """x = Σ c_m T_m(2MA/λ − 1) M b, with b = HᵀW d and the two-level M ≈ A⁻¹.

    Each term costs one pass, and together they give the residual. If the map is not yet far within
    the noise, or for noiseless data within `tolerance`, the terms are weighted afresh, and then
    conjugate gradients go on for at most `max_passes` in all.
    Unless `fit` was called, the first timelines fit the c_m.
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
        solution = self.solve_projected(projected.detach(), power, callback)
        if projected.requires_grad or self.graph.normal.trainable:
            residual = projected - self.graph(solution.sky)
            solution.sky = with_gradient(solution.sky, residual, self._solve_for_gradient)
        return self.finish(solution)

    def solve_batch(self, timelines: Tensor) -> list[Solution]:
        """The members share the filter's passes. Each is then checked, and finished, by itself."""
        tracked = torch.is_grad_enabled() and (timelines.requires_grad or self.trainable)
        if tracked or len(timelines) < LEAST_BATCH or len(self.coefficients) > self.max_passes:
            return super().solve_batch(timelines)
        if not len(self.coefficients):
            first = self.solve(timelines[0])
            return [first, *self.solve_batch(timelines[1:])]
        solutions = []
        with torch.no_grad():
            for group in timelines.split(BATCH_LANES):
                projected, powers = self.graph.back_project(group)
                pairs = list(self._terms(projected, with_last_image=True))
                for member, power in enumerate(powers):
                    own = ((term[member], cast(Tensor, image)[member]) for term, image in pairs)
                    solution = self.solve_projected(projected[member], power, None, terms=own)
                    solutions.append(self.finish(solution))
        return solutions

    def finish(self, solution: Solution) -> Solution:
        """The last step of every solve, alone or in a batch."""
        return solution

    def _solve_for_gradient(self, gradient: Tensor) -> Tensor:
        solution = self.solve_projected(gradient, None, None, may_fit=False)
        if solution.failed:
            raise ConvergenceError(f"the gradient through P⁻¹ {solution}")
        return solution.sky

    @torch.no_grad()
    def solve_projected(
        self,
        projected: Tensor,
        power: float | None,
        callback: Callback | None,
        may_fit: bool = True,
        terms: Iterator[tuple[Tensor, Any]] | None = None,
    ) -> Solution:
        """From what `graph.back_project` gives, and the filter's `terms` if they are at hand."""
        monitor = _Monitor(self, projected, power, callback)
        sky, residual = torch.zeros_like(projected), projected
        if 0 < len(self.coefficients) <= self.max_passes:
            terms = terms or self._terms(projected, with_last_image=True)
            sky, residual = self._filter_and_check(projected, terms, monitor)
        elif may_fit and not len(self.coefficients):
            steps = monitor.follow(sky, residual, min(MAX_TERMS, self.max_passes))
            sky, residual = monitor.last.solution, monitor.last.residual
            if len(steps) > 1:
                self.coefficients.data, ceiling = _fit_to_steps(*np.array(steps).T)
                self.ceiling.fill_(ceiling)
                self.amplification.fill_(monitor.error.amplification)
        if monitor.solution.status is not Status.CONVERGED:
            monitor.follow(sky, residual, self.max_passes)
        if monitor.solution.failed:
            monitor.solution.sky = monitor.last_sound_sky
        return monitor.solution

    def _filter_and_check(
        self, projected: Tensor, pairs: Iterator[tuple[Tensor, Any]], monitor: "_Monitor"
    ) -> tuple[Tensor, Tensor]:
        """The filter's sky and residual or, if those will not do, the best its terms allow."""
        terms, images = (
            projected.new_empty(len(self.coefficients), projected.numel()) for _ in "ti"
        )

        def combine(weights: Tensor) -> tuple[Tensor, Tensor]:
            sky, image = (
                (weights @ x[: len(weights)]).reshape(projected.shape) for x in (terms, images)
            )
            return sky, projected - image

        sky = torch.zeros_like(projected)
        for order, (term, image) in enumerate(pairs):
            terms[order], images[order] = term.flatten(), image.flatten()
            sky = sky + self.coefficients[order] * term
            monitor.count_pass(sky)
        sky, residual = combine(self.coefficients.double())
        monitor.follow(sky, residual, limit=0)
        if monitor.solution.status is Status.CONVERGED:
            return sky, residual
        products = terms @ images.T
        scale = products.diagonal().clamp(min=np.finfo(float).tiny).rsqrt()
        inverse = torch.linalg.pinv(scale * products * scale[:, None], rtol=1e-7, hermitian=True)
        return combine(scale * (inverse @ (scale * (terms @ projected.flatten()))))

    def extra_repr(self) -> str:
        if not len(self.coefficients):
            return "coefficients not yet fitted"
        return f"coefficients=[{', '.join(f'{c:.3g}' for c in self.coefficients.tolist())}]"


def _fit_to_steps(lengths: NDArray, sizes: NDArray) -> tuple[Tensor, float]:
    """The c_m and λ, from each α and rᵀMr of a run of conjugate gradients.

    The run tridiagonalises MA, and so shows where the timelines lie in its spectrum. The c_m give
    the least χ² there. The run's own polynomial would too, but it can be wild between eigenvalues,
    so a little weight is spread over the whole range.
    """
    lengths, turns = lengths[1:], (sizes[1:] / sizes[:-1])[:-1]
    lanczos = np.diag(1 / lengths + np.r_[0, turns / lengths[:-1]])
    eigenvalues, vectors = np.linalg.eigh(lanczos + np.diag(np.sqrt(turns) / lengths[:-1], k=-1))
    ceiling, count = 1.05 * eigenvalues[-1], 4 * MAX_TERMS
    points = np.r_[eigenvalues, ceiling * (chebyshev.chebpts1(count) + 1) / 2]
    spread = np.full(count, SPREAD_WEIGHT * sizes[-1] / sizes[0] / count)
    weights = np.sqrt(np.r_[vectors[0] ** 2 / eigenvalues.clip(1e-12), spread])
    design = (
        chebyshev.chebvander(2 * points / ceiling - 1, len(lengths) - 1)
        * (points * weights)[:, None]
    )
    return torch.from_numpy(np.linalg.lstsq(design, weights)[0]), ceiling


class _Monitor:
    """Counts the passes of one solve, and judges when its map is good enough."""

    def __init__(
        self,
        inverse: ChebyshevInverse,
        projected: Tensor,
        power: float | None,
        callback: Callback | None,
    ) -> None:
        self.inverse, self.projected, self.callback = inverse, projected, callback
        self.power = None if power is None else float(power)
        graph = inverse.graph
        self.initial = dot(projected, inverse.precondition(projected))
        # Each further map on a focal plane adds smooth modes whose errors eᵀAe weighs too little.
        neighbours = max(len(graph.patch) // graph.groups - 1, 1)
        self.allowed = inverse.noise_share * int(graph.patch.sum()) / neighbours
        self.judged = graph.depth > JUDGED_DEPTH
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
        for step in conjugate_gradients(inverse.graph, inverse.precondition, sky, residual):
            self.last, solution.sky = step, step.solution
            judged, imbalance = self._judged_size(step)
            solution.history.append((judged / (self.initial or 1)) ** 0.5)
            if not solution.astray:
                self.last_sound_sky = step.solution
            if taken:
                self.count_pass(step.solution)
            taken.append((step.length, step.size))
            error = min(self.error(step), JUDGED_MARGIN * self.error.amplification * judged)
            within_noise = imbalance * error <= self.allowed * self._noise_level(step)
            within_noise &= solution.passes >= LEAST_PASSES
            converged = within_noise or solution.history[-1] <= inverse.tolerance
            if converged or solution.passes >= limit:
                solution.status = Status.CONVERGED if converged else Status.MAX_PASSES
                break
        return taken

    def _judged_size(self, step: Step) -> tuple[float, float]:
        """The part of rᵀMr on the pixels that are judged, and the worst map's over the mean."""
        graph = self.inverse.graph
        products = graph.by_map(step.residual * step.preconditioned).sum(1)
        sizes, pixels = (products.abs() * self.judged).sum(-1), graph.patch.sum(-1).clamp(min=1)
        total = sizes.sum().item()
        return total, (sizes / pixels).max().item() * pixels.sum().item() / (total or 1)

    def _noise_level(self, step: Step) -> float:
        """The reduced χ², but at most one: the noise in the data over the noise that W expects."""
        freedom = self.inverse.graph.degrees_of_freedom
        # With few samples to spare, χ² would mistake what is still unsolved for noise.
        if self.power is None or freedom < step.solution.numel():
            return 0.0
        return min((self.power - dot(step.solution, self.projected + step.residual)) / freedom, 1.0)
