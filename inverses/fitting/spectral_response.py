"""How the data respond to a mixing's parameters, once the components have absorbed all they can.

Let c be the components that fit best, r the weighted residual, and J x the change in the channels
that a parameter makes of components x. Noise leaves c and r independent, so (J t)ᵀ r has zero mean
at the true parameters for any template t that is made from c. With t = c, its root is where χ² is
least: the maps are *profiled*. With t the posterior mean of the sky, they are *marginalised*, and
the noise of c no longer adds to the parameters' scatter.
"""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import NamedTuple, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from inverses.fitting.template import Template
from inverses.solvers.components import ComponentEquations
from inverses.solvers.conjugate_gradient import Iteration, LinearMap, dot, iterate
from operators.backends.cpu.simd import BATCH_LANES

STEP = 1e-4  # for derivatives, in units of the prior's width
# The error eᵀAe that a solve may leave, as a share of what it measures.
RESPONSE_ERROR, NOISE_ERROR = 0.005, 0.05
# A direction whose solve leaves more than this share is taken to be absorbed by the components.
UNMEASURED = 0.3
MAX_PASSES = 150
BATCH_VALUES = 2**24  # in the channels' skies of a batch


class Spectra(Protocol):
    """A mixing matrix as a function of parameters, whose prior is a unit Gaussian about zero."""

    #: (channel,): the weight that each has in a typical pixel.
    weights: NDArray
    count: int

    def matrix(self, vector: NDArray) -> NDArray:
        """(region, channel, mode of the beams, component)."""


class Point(NamedTuple):
    """The components that fit best for a vector, with the `pull` and χ² of the channels there."""

    vector: NDArray
    equations: ComponentEquations
    sky: Tensor
    pull: Tensor
    chi_squared: float


def derivatives(spectra: Spectra, vector: NDArray, directions: NDArray) -> tuple[Tensor, Tensor]:
    """The matrix's derivative along each direction, as K X + K′.

    X (direction, region, component, component) is the part that each pixel's components can absorb
    by themselves. Returns K′ (direction, region, channel, field) and X.
    """
    matrix, root = spectra.matrix(vector), np.sqrt(spectra.weights)[:, None]
    ahead, behind = (
        np.array([spectra.matrix(vector + step * x) for x in directions]) for step in (STEP, -STEP)
    )
    slopes = (ahead - behind) / (2 * STEP)
    absorbed = np.linalg.pinv(matrix[:, :, 0] * root) @ (slopes[..., 0, :] * root)
    slopes -= matrix @ absorbed[:, :, None]
    return torch.from_numpy(slopes).flatten(-2), torch.from_numpy(absorbed)


class Response:
    """What is measured once near a `point`, and then serves for several steps.

    It takes two solves for each parameter. One finds the change z of the components that best hides
    J t, which leaves v = J t + K z. The other finds how much of the score's slope is only noise.

    Attributes:
        directions: as rows. They part what the components absorb in each pixel from the rest.
        variance, slope: of the score vᵀ r along those directions.
    """

    def __init__(
        self, spectra: Spectra, point: Point, precondition: LinearMap, template: Template
    ) -> None:
        self.spectra, self.vector, self.template = spectra, point.vector, template
        self.precondition, equations = precondition, point.equations
        each = derivatives(spectra, point.vector, np.eye(spectra.count))[0].numpy()
        rows = (each * np.sqrt(spectra.weights)[:, None]).reshape(spectra.count, -1)
        self.directions = np.linalg.eigh(rows @ rows.T)[1].T
        turns = derivatives(spectra, point.vector, self.directions)[0]
        size = int(np.clip(BATCH_VALUES // point.pull.numel(), 1, BATCH_LANES))
        skies = template(point.sky), template.filled(point.sky)
        fields, noisy = (equations.fields(x.float()) for x in skies)

        def changed(batch: Tensor) -> Tensor:
            return torch.stack([equations.mixing.by_region(turn, fields) for turn in batch])

        solved = [self._hidden(equations, changed(batch)) for batch in turns.split(size)]
        self.hidden = torch.cat([x.float() for x, _ in solved])
        variance, slope = [], []
        for batch, hidden in zip(turns.split(size), self.hidden.split(size), strict=True):
            weighted = equations.channels.weigh(changed(batch) + equations.skies(hidden))
            for pull, held in zip(weighted, equations.held(hidden.double()), strict=True):
                first, second = self._along(equations, turns, pull, held, fields, noisy)
                variance.append(first)
                slope.append(second)
        self.variance = (np.array(variance) + np.transpose(variance)) / 2
        noise = [self._noise_slope(point, turns, batch) for batch in turns.split(size)]
        errors = np.concatenate([errors for _, errors in solved])
        measured = errors < UNMEASURED * self.variance.diagonal()
        self.slope = (np.array(slope) - np.concatenate(noise).T) * measured * measured[:, None]

    def _solve(
        self, equations: ComponentEquations, sides: Tensor, stops: Sequence[Callable]
    ) -> list[Iteration]:
        def ending(stop: Callable) -> Callable[[Iteration], bool]:
            return lambda run: len(run.rhos) > MAX_PASSES or (len(run.rhos) > 2 and stop(run))

        runs = [Iteration(0 * x, x, ending(stop)) for x, stop in zip(sides, stops, strict=True)]
        iterate(equations, self.precondition, *runs)
        return runs

    def _hidden(self, equations: ComponentEquations, changes: Tensor) -> tuple[Tensor, NDArray]:
        """z for each change J t, and its error."""

        def stop_for(power: float) -> Callable[[Iteration], bool]:
            floor = 1 + 1e-5 * power
            return lambda run: run.error() <= RESPONSE_ERROR * max(power - sum(run.gains), floor)

        weighted = equations.channels.weigh(changes)
        stops = [stop_for(dot(x.double(), y)) for x, y in zip(changes, weighted, strict=True)]
        runs = self._solve(equations, -equations.gathered(weighted), stops)
        return torch.stack([x.solution for x in runs]), np.array([x.error() for x in runs])

    def _along(
        self,
        equations: ComponentEquations,
        turns: Tensor,
        pull: Tensor,
        held: Tensor,
        *many: Tensor,
    ) -> list[NDArray]:
        """(J x + K z)ᵀ pull + zᵀ held for each direction, given the fields of `many` x."""
        gathered = equations.gathered(pull) + held
        hidden = np.array([dot(z.double(), gathered) for z in self.hidden])
        gradients = (equations.mixing.gradient(pull, fields.double()) for fields in many)
        return [hidden + (turns.flatten(1) @ x.flatten()).numpy() for x in gradients]

    def _noise_slope(self, point: Point, turns: Tensor, batch: Tensor) -> NDArray:
        """As (batch, direction): a parameter moves c by A⁻¹Jᵀr too, and so the template."""
        equations, pull = point.equations, point.pull
        mixing, fields = equations.mixing, equations.fields
        sides = fields.adjoint(torch.stack([mixing.by_region(x.mT, pull) for x in batch]).float())
        sides = equations.from_maps(equations.maps_in(sides) * equations.trusted)
        stops = [lambda run: run.error() <= NOISE_ERROR * (1 + sum(run.gains))] * len(batch)
        moved = (self.template(x.solution) for x in self._solve(equations, sides.double(), stops))
        gradients = [mixing.gradient(pull, fields(x.float()).double()).flatten() for x in moved]
        return (torch.stack(gradients) @ turns.flatten(1).T).numpy()

    @cached_property
    def _weighing(self) -> NDArray:
        """From scores along the directions to −½ dχ²/dvector of an equivalent Gaussian."""
        floor = np.diag(1e-3 + 1e-6 * self.variance.diagonal())
        return self.directions.T @ np.linalg.solve(self.variance + floor, self.slope).T

    @cached_property
    def information(self) -> NDArray:
        """The inverse covariance of the vector, from the data alone."""
        return self._weighing @ self.slope @ self.directions

    def score(self, point: Point) -> NDArray:
        """The `information` times the step that the data call for."""
        equations, turns = point.equations, derivatives(self.spectra, point.vector, self.directions)
        fields = equations.fields(self.template(point.sky).float())
        (scores,) = self._along(equations, turns[0], point.pull, -equations.held(point.sky), fields)
        return self._weighing @ scores

    def sky_changes(self, point: Point, steps: NDArray) -> Tensor:
        """How the best components follow each of these steps (step, parameter) of the vector."""
        along = torch.from_numpy(steps @ self.directions.T).float()
        absorbed = derivatives(self.spectra, point.vector, steps)[1]
        changes = torch.tensordot(along, self.hidden, 1)
        for change, matrix in zip(changes, absorbed, strict=True):
            change -= point.equations.remixed(matrix, point.sky)
        return changes
