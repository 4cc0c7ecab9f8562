"""When a solve is good enough."""

import math
from dataclasses import dataclass
from itertools import pairwise
from typing import cast

import torch
from torch import Tensor

from inverses.solvers.conjugate_gradient import Iteration, dot
from inverses.solvers.map_equations import MapEquations
from inverses.solvers.normal import NormalEquations
from inverses.solvers.solution import Callback, Solution, Status

# The residual is judged on pixels deeper than this. Those seen a few times hold modes that take
# thousands of passes, and that the patch hardly feels.
JUDGED_DEPTH = 0.01
# Once the other pixels hold most of the residual, the error is taken as this many times the judged.
JUDGED_MARGIN = 3
# Where M overrates the data's weight, rᵀMr is small long before the error is. It takes a few steps
# to measure by how much.
LEAST_PASSES = 3
LEAST_AMPLIFICATION = 1.5
# Templates in the weights leave some smooth modes weak. Their error is large on the map while it
# is small in eᵀAe, so only this share of that is allowed, unless `Boosted` sees to them.
TEMPLATE_CAUTION = 0.1
# A smooth slope in frequency is nearly degenerate with its map, so its error weighs little in eᵀAe.
# Such a solve goes on to this many times the passes. A lower bound on eᵀAe would instead wait for
# the outskirts, whose residual falls far more slowly than the patch's error.
SLOPE_PASSES = 1.25
# Those outskirts can also keep the estimate of eᵀAe high for good. So it ends too once its maps
# have moved on the patch by under so many times the error allowed, while the passes grew by this
# factor.
SETTLED_ERRORS, SETTLING = 4.0, 1.4


@dataclass(frozen=True)
class Stopping:
    """A solve ends at whichever of these comes first.

    Args:
        tolerance: √(rᵀMr/bᵀMb).
        noise_share: the error eᵀAe for each pixel of the patch, where the noise gives one for each
            value. The default adds about 1% to a map's error. Only the two-level preconditioner
            makes the estimate of that error reliable, so with any other this is not used.
    """

    tolerance: float = 1e-5
    max_passes: int = 1000
    noise_share: float = 0.06


class Monitor:
    """Follows one solve: keeps its `solution`, and tells its iterations when to stop.

    Args:
        power: the χ² of x = 0, if the solve may stop within the noise.
        amplification: the least that eᵀAe is over rᵀMr.
        step: for a fitted filter, the length of a last step along M r.
    """

    def __init__(
        self,
        equations: NormalEquations,
        stopping: Stopping,
        projected: Tensor,
        power: float | None,
        callback: Callback | None = None,
        amplification: float = LEAST_AMPLIFICATION,
        step: float = 0.0,
    ) -> None:
        self.step = step
        self.equations, self.stopping, self.callback = equations, stopping, callback
        self.projected, self.power, self.amplification = projected, power, amplification
        self.solution = Solution(torch.zeros_like(projected), Status.MAX_PASSES, 0)
        self._initial: float | None = None
        self._last_pass: int | None = None
        self._sound = self.solution.sky
        self._checked = 0, self.solution.sky

    def start(self, preconditioned: Tensor) -> None:
        """Take M b, to which residuals are referred.

        Each unknown counts by the data's share of its weight. Otherwise a tight prior would make
        bᵀMb so large that the tolerance is met before the other unknowns are solved.
        """
        if (prior := self.equations.prior_weights) is not None:
            data_share = 1 - prior / self.equations.diagonal
            preconditioned = preconditioned * data_share.nan_to_num(1, 1, 1).clamp(0, 1)
        self._initial = dot(self.projected, preconditioned)

    def count_pass(self, sky: Tensor) -> None:
        self.solution.sky = sky
        self.solution.passes += 1
        if self.callback:
            self.callback(self.solution)

    def __call__(self, run: Iteration) -> bool:
        solution = self.solution
        if self._initial is None:
            self.start(run.preconditioned)
        judged, imbalance = self._judged(run)
        solution.history.append((judged / (self._initial or 1)) ** 0.5)
        solution.sky = run.solution
        self._sound = self._sound if solution.astray else run.solution
        if run.alphas:
            self.count_pass(run.solution)
        converged = solution.history[-1] <= self.stopping.tolerance
        if not converged and solution.passes >= LEAST_PASSES:
            amplification = run.amplification(self.amplification)
            error = amplification * min(run.rhos[-1], JUDGED_MARGIN * judged)
            length, direction, left = self._last_step(run, amplification)
            within_noise = imbalance * error * left <= self._allowed(run)
            if within_noise and self.power is not None and self._last_pass is None:
                longer = SLOPE_PASSES if cast(MapEquations, self.equations).has_slopes else 1
                self._last_pass = min(round(longer * solution.passes), self.stopping.max_passes)
            if converged := solution.passes >= (self._last_pass or math.inf) or self._settled(run):
                solution.sky = run.solution.add(direction, alpha=length)
        solution.status = Status.CONVERGED if converged else Status.MAX_PASSES
        return converged or solution.passes >= self.stopping.max_passes

    def _settled(self, run: Iteration) -> bool:
        equations, (passes, earlier) = cast(MapEquations, self.equations), self._checked
        waiting = self.solution.passes < max(SETTLING * passes, 2 * LEAST_PASSES)
        if self.power is None or not equations.has_slopes or waiting:
            return False
        self._checked = self.solution.passes, run.solution
        change = equations.by_map((run.solution - earlier).square() * equations.diagonal).sum(1)
        allowed = SETTLED_ERRORS * self._allowed(run)
        return passes > 0 and change[equations.patch].sum().item() < allowed

    def _last_step(self, run: Iteration, amplification: float) -> tuple[float, Tensor, float]:
        """The length and direction of a step that needs no pass, and the share of the error left.

        A pass serves only to find a step's best length and the next residual. The lengths change
        slowly, and a last step has no use for a residual.
        """
        if self.step or len(run.alphas) < LEAST_PASSES:
            return self.step, run.preconditioned, 1 - self.step / amplification
        falls = [after / before for before, after in pairwise(run.rhos[-LEAST_PASSES:])]
        return min(run.alphas[-LEAST_PASSES:]), run.direction, min(max(falls), 1.0)

    def finish(self, run: Iteration) -> Solution:
        """After a failure the sky is the last that rounding had not led astray."""
        if run.stalled:
            self.solution.status = Status.STALLED
        if self.solution.failed:
            self.solution.sky = self._sound
        return self.solution

    def _judged(self, run: Iteration) -> tuple[float, float]:
        """The part of rᵀMr on the pixels that are judged, and the worst map's over the mean."""
        equations = self.equations
        if not isinstance(equations, MapEquations):
            return run.rhos[-1], 1.0
        products = equations.sum_by_map(run.residual * run.preconditioned)
        sizes = (products.abs() * (equations.depth > JUDGED_DEPTH)).sum(-1)
        pixels, total = equations.patch.sum(-1).clamp(min=1), sizes.sum().item()
        return total, (sizes / pixels).max().item() * pixels.sum().item() / (total or 1)

    def _allowed(self, run: Iteration) -> float:
        """The error eᵀAe that the noise hides: the lower of what W expects and what χ² shows."""
        equations = cast(MapEquations, self.equations)
        freedom = equations.degrees_of_freedom
        # With few samples to spare, χ² would mistake what is still unsolved for noise.
        if self.power is None or freedom < equations.valid_samples - freedom:
            return 0.0
        chi_squared = self.power - dot(run.solution, self.projected + run.residual)
        # Each further map on a focal plane adds smooth modes whose errors eᵀAe weighs too little.
        neighbours = max(len(equations.patch) // equations.groups - 1, 1)
        allowed = self.stopping.noise_share * int(equations.patch.sum()) / neighbours
        allowed *= TEMPLATE_CAUTION if equations.has_templates and not equations.has_flow else 1
        return allowed * min(chi_squared / freedom, 1.0)
