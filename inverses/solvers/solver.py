"""The contract of a solver, and conjugate gradients as one."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from inverses.solvers.conjugate_gradient import Iteration, LinearMap, iterate
from inverses.solvers.large_scales import Boosted
from inverses.solvers.map_equations import MapEquations
from inverses.solvers.normal import Data, NormalEquations, RightSide
from inverses.solvers.solution import Callback, Solution
from inverses.solvers.stopping import LEAST_AMPLIFICATION, Monitor, Stopping
from inverses.solvers.two_level import TwoLevel
from operators.backends.cpu.driver import LEAST_BATCH
from operators.core.base import as_floats


class ConjugateGradient:
    """Solves A x = b by preconditioned conjugate gradients, from zero.

    It keeps nothing from one solve to the next. The members of a batch share their passes over the
    samples, and each stops by itself.
    """

    #: As `Monitor` takes them.
    amplification, step = LEAST_AMPLIFICATION, 0.0

    def __init__(
        self,
        equations: NormalEquations,
        preconditioner: LinearMap | None = None,
        stopping: Stopping | None = None,
    ) -> None:
        self.equations, self.stopping = equations, stopping or Stopping()
        self.preconditioner = torch.clone if preconditioner is None else preconditioner

    def solve(self, data: Data | RightSide, callback: Callback | None = None) -> Solution:
        """For one set of data, or its right side."""
        (solution,) = self.solve_batch(data, callback)
        return solution

    @torch.no_grad()
    def solve_batch(
        self,
        data: Data | RightSide,
        callback: Callback | None = None,
        precision: torch.dtype | None = None,
    ) -> list[Solution]:
        """For each set along the batch axes. `precision` is for a right side's passes."""
        monitors, normal = self.monitors(data, callback, precision)
        groups = [monitors] if len(monitors) >= LEAST_BATCH else [[one] for one in monitors]
        return [solution for group in groups for solution in self._in_step(normal, group)]

    def _in_step(self, normal: LinearMap, monitors: list[Monitor]) -> list[Solution]:
        starts = self._approach(normal, monitors)
        pairs = [(one, Iteration(*start, one)) for start, one in zip(starts, monitors, strict=True)]
        iterate(normal, self.preconditioner, *(run for one, run in pairs if one.solution.failed))
        return [monitor.finish(run) for monitor, run in pairs]

    def monitors(
        self, data: Any, callback: Callback | None = None, precision: torch.dtype | None = None
    ) -> tuple[list[Monitor], LinearMap]:
        """One for each member of the batch; and A, in the precision for these data."""
        equations = self.equations
        if not isinstance(data, RightSide):
            if not callable(data):
                data = equations.term.weights.input_space.tensor(data)
                precision = data.dtype
            data = equations.back_project(data)
        members = as_floats(data.projected).detach().double().reshape(-1, *equations.space.shape)
        powers: Sequence = [None] * len(members)
        trusted = isinstance(equations, MapEquations) and isinstance(
            self.preconditioner, TwoLevel | Boosted
        )
        if trusted and data.power is not None:
            powers = np.ravel(data.power).tolist()
        monitors = [
            Monitor(equations, self.stopping, *pair, callback, self.amplification, self.step)
            for pair in zip(members, powers, strict=True)
        ]
        return monitors, partial(equations, precision=precision)

    def _approach(self, normal: LinearMap, monitors: list[Monitor]) -> list[tuple[Tensor, Tensor]]:
        """Where each member's conjugate gradients start, and the residual there."""
        return [(monitor.solution.sky, monitor.projected) for monitor in monitors]
