"""Newton's method for the parameters of a mixing, with the components solved for at each step."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from inverses.fitting.spectral_response import Point, Response, Spectra
from inverses.fitting.template import Template
from inverses.solvers.channels import Channels
from inverses.solvers.components import ComponentEquations
from inverses.solvers.conjugate_gradient import dot
from inverses.solvers.continuous import preconditioner_of
from inverses.solvers.normal import RightSide
from inverses.solvers.solution import Callback, Solution, Status
from inverses.solvers.solver import ConjugateGradient
from inverses.solvers.stopping import Stopping
from operators.instrument.mixing import Mixing

MAX_STEPS = 30
# The fit ends with a step that gains less than this in χ² for each parameter.
TOLERANCE = 0.1
# In units of the prior's width: the longest step; the longest last one, which the components
# follow only to first order; and how far a `Response` serves.
LONGEST_STEP, LAST_STEP, REACH = 1.0, 0.03, 0.15
# A solve that lowers χ² by more than this factor has left errors of rounding, and is repeated.
STEEPEST_FALL = 1e6

#: Gives a point's channels with better gains, or None if theirs are good.
Recalibration = Callable[[Point], Channels | None]


class Fitted(NamedTuple):
    """`shifts` are the components' changes under independent errors of 1σ in the vector."""

    vector: NDArray
    covariance: NDArray
    equations: ComponentEquations
    solution: Solution
    shifts: Tensor
    trail: list[NDArray]


class SpectralFit:
    """Solves for the components, and for the `spectra` with them. It counts the passes."""

    def __init__(
        self,
        spectra: Spectra,
        equations: ComponentEquations,
        stopping: Stopping,
        recalibrate: Recalibration | None = None,
        callback: Callback | None = None,
    ) -> None:
        self.spectra, self.equations, self.stopping = spectra, equations, stopping
        self.recalibrate, self.callback = recalibrate, callback
        self._first = preconditioner_of(equations)
        self.preconditioner = equations.steadied(self._first)
        self._solutions: list[Solution] = []
        self._power = 0.0

    def _equations_at(self, vector: NDArray, channels: Channels) -> ComponentEquations:
        first, matrix = self.equations.mixing, torch.from_numpy(self.spectra.matrix(vector))
        mixing = Mixing(first.input_space, matrix.flatten(-2), first.regions)
        return self.equations.with_model(channels, mixing)

    def _solved(self, vector: NDArray, channels: Channels, guess: Tensor | None) -> Point:
        equations = self._equations_at(vector, channels)
        pull, power = channels.pull(None if guess is None else equations.skies(guess))
        sky = torch.zeros(equations.space.shape).double() if guess is None else guess
        self._power = self._power or power
        tolerance = self.stopping.tolerance * (self._power / power) ** 0.25 if power else 1
        stopping = replace(self.stopping, tolerance=tolerance)
        precondition = self._first if guess is None else self.preconditioner
        solver = ConjugateGradient(equations, precondition, stopping)
        held = equations.held(sky)
        side = RightSide(equations.gathered(pull) - held, np.array(power + dot(held, sky)))
        self._solutions.append(solution := solver.solve(side, self.callback))
        sky = sky + solution.sky
        point = Point(vector, equations, sky, *channels.pull(equations.skies(sky)))
        rough = guess is None and power > STEEPEST_FALL * point.chi_squared
        return self._solved(vector, channels, sky) if rough and not solution.failed else point

    def at(
        self, vector: NDArray, earlier: Point | None = None, guess: Tensor | None = None
    ) -> Point:
        """The best components and gains for this vector, from the gains of an `earlier` point."""
        point = self._solved(vector, (earlier or self).equations.channels, guess)
        for _ in range(MAX_STEPS if self.recalibrate else 0):
            if (channels := self.recalibrate(point)) is None:  # type: ignore[misc]
                break
            point = self._solved(vector, channels, point.sky)
        return point

    def run(self, point: Point, marginalised: bool = True) -> Fitted:
        """From a first `point`."""
        count, trail = self.spectra.count, [point.vector]
        if not count:
            nothing = np.zeros((0, 0)), point.equations, self.solution(point.sky)
            return Fitted(
                point.vector, *nothing, self.equations.maps_in(point.sky)[None][:0], trail
            )

        def measure(point: Point) -> Response:
            template = Template(self.equations, point.sky, marginalised)
            return Response(self.spectra, point, self.preconditioner, template)

        response, longest = measure(point), LONGEST_STEP
        for _ in range(MAX_STEPS):
            response = measure(point) if _beyond_reach(response, point.vector) else response
            precision = response.information + np.eye(count)
            step = np.linalg.solve(precision, response.score(point) - point.vector)
            level = np.clip(point.chi_squared / self.equations.valid_samples, 0.01, 1)
            converged = step @ precision @ step < TOLERANCE * count * level
            converged &= np.abs(step).max() < LAST_STEP
            if len(trail) > 1 and step @ (last := trail[-1] - trail[-2]) < 0:
                longest = max(np.abs(last).max() / 2, LAST_STEP)  # the last step went too far
            step /= max(np.abs(step).max() / longest, 1)
            step *= not (failed := self._solutions[-1].failed)
            sky = point.sky + response.sky_changes(point, step[None])[0]
            trail.append(point.vector + step)
            if converged or failed:
                break
            point = self.at(trail[-1], point, sky)
        sizes, axes = np.linalg.eigh(precision)
        errors = axes / np.sqrt(sizes)
        return Fitted(
            vector=trail[-1],
            covariance=errors @ errors.T,
            equations=self._equations_at(trail[-1], point.equations.channels),
            solution=self.solution(sky, converged),
            shifts=self.equations.maps_in(response.sky_changes(point, errors.T)),
            trail=trail,
        )

    def solution(self, sky: Tensor, converged: bool = True) -> Solution:
        """The components, with the passes of all its solves and the status of the last."""
        last, passes = self._solutions[-1], sum(x.passes for x in self._solutions)
        status = last.status if converged or last.failed else Status.MAX_STEPS
        return Solution(sky, status, passes, self._solutions[0].history)


def _beyond_reach(response: Response, vector: NDArray) -> bool:
    """Judged by the RMS move, in which each direction counts as well as it is determined."""
    moved, information = vector - response.vector, response.information
    determined = np.linalg.solve(information + np.eye(len(moved)), information)
    return bool(moved @ determined @ moved > REACH**2 * max(np.trace(determined), 1))
