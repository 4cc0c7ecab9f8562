"""χ² as a function of the parameters, with the sky either known or solved for at each point."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from inverses.fitting.chunks import Measured, PerChunk
from inverses.fitting.free_sky import FreeSky
from inverses.fitting.jacobian import inner
from inverses.fitting.layout import Layout
from inverses.fitting.model import Explained, Model
from inverses.fitting.symmetries import ahead_of_projection
from inverses.solvers.map_equations import MapEquations
from operators.core.parameters import FitError

# The χ² that a solve may leave unsolved for each value of the sky, where noise gives one.
SKY_ERROR = 1e-3


class Problem:
    """χ² = Σ (d − H(θ) s)ᵀ W (d − H(θ) s) over the chunks, for the θ of a layout.

    With `blind_at`, the sky is solved for, on the pixels that the instrument sees at that vector.
    """

    def __init__(
        self, data: PerChunk[Measured], layout: Layout, blind_at: NDArray | None = None
    ) -> None:
        self.data, self.layout = data, layout
        power, samples, joined = data.sums(_survey, 0.0, 0, 0)
        #: The χ² of an empty sky.
        self.power: float = power
        self.samples, self.joins_detectors = int(samples), bool(joined)
        self.free_sky: FreeSky | None = None
        if blind_at is not None:
            models = self._models(blind_at)
            #: The tensors that act on the sky before P does.
            self.ahead = ahead_of_projection(models, layout)
            self.free_sky = FreeSky(models, power, layout.moves_peaks)
            if self.freedom < self.free_sky.unknowns:
                raise FitError(
                    f"{self.samples:,} samples are too few for a blind fit of a sky with "
                    f"{self.free_sky.unknowns:,} values: give the sky, or scan for longer"
                )

    def _models(self, vector: NDArray) -> PerChunk[Model]:
        values = self.layout.by_name(self.layout.to_si(vector))
        embedding = self.free_sky.embedding if self.free_sky else None
        return self.data.map(lambda measured: Model(measured, values, embedding))

    @property
    def freedom(self) -> int:
        """Samples less the values of the sky."""
        return self.samples - (self.free_sky.unknowns if self.free_sky else 0)

    def noise_level(self, chi_squared: float) -> float:
        """The reduced χ², with a floor where solves and rounding would stand in for the noise."""
        return max(chi_squared / self.freedom, min(0.01, 1e-9 * self.power), 1e-11 * self.power)

    def allowed_unsolved(self, noise_level: float, slack: float) -> float:
        """The χ² that a blind fit's sky may leave."""
        return max(slack, SKY_ERROR * self.free_sky.unknowns * noise_level) if self.free_sky else 0

    def at(self, vector: NDArray, guess: Tensor | None = None, slack: float = 0.0) -> "Point":
        """A blind fit's sky is solved from `guess`, to within the noise or `slack` in χ²."""
        models = self._models(vector)
        if self.free_sky is None:
            return Point(self, vector, models)

        def unexplained(model: Model) -> tuple[Model, Tensor]:
            timelines = model.measured.timelines
            return model, timelines if guess is None else timelines - model(guess)

        free_sky = self.free_sky
        side = free_sky.right_side(models.map(unexplained))
        if guess is not None:
            side = side._replace(projected=side.projected - free_sky.prior * guess)
        change, unsolved = free_sky.solve(
            free_sky.equations(models, self.noise_level(cast(float, side.power))),
            side,
            lambda chi_squared: self.allowed_unsolved(self.noise_level(chi_squared), slack),
        )
        return Point(self, vector, models, change if guess is None else guess + change, unsolved)


def _survey(measured: Measured) -> tuple[float, int, bool]:
    power = inner(measured.weights(measured.timelines), measured.timelines)
    return power, measured.samples, measured.weights is not measured.own_weights


@dataclass(frozen=True, eq=False)
class Point:
    """An instrument and a sky, and how well they explain the timelines.

    `sky` is a blind fit's. Each property is a sum over all the processes.
    """

    problem: Problem
    vector: NDArray
    models: PerChunk[Model]
    sky: Tensor = field(default_factory=lambda: torch.zeros(0))
    unsolved: float = 0.0  # by how much a better sky could lower χ²

    @cached_property
    def chunks(self) -> PerChunk[Explained]:
        layout, solved = self.problem.layout, self.sky
        return self.models.map(
            lambda x: Explained(x, layout, solved if x.measured.sky is None else x.measured.sky)
        )

    @cached_property
    def chi_squared(self) -> float:
        return self.chunks.sum(lambda chunk: inner(chunk.residual, chunk.weighted_residual))

    @property
    def noise_level(self) -> float:
        return self.problem.noise_level(self.chi_squared)

    @property
    def cost(self) -> float:
        """χ² with the priors."""
        of_constants = np.square(self.problem.layout.prior_terms(self.vector)[0]).sum()
        return self.chi_squared + of_constants + (self._held_back * self.sky).sum().item()

    @property
    def _held_back(self) -> Tensor:
        """Π s, for a continuous sky's own prior."""
        return self.sky * (self.problem.free_sky.prior if self.problem.free_sky else 0)

    @cached_property
    def _linearised(self) -> tuple[NDArray, NDArray]:
        def both(chunk: Explained) -> tuple[NDArray, NDArray]:
            jacobian, weights = chunk.jacobian, chunk.measured.own_weights
            return jacobian.gram(weights), jacobian.adjoint(chunk.weighted_residual)

        size = len(self.vector)
        gram, score = self.chunks.sums(both, np.zeros((size, size)), np.zeros(size))
        if (bad := ~np.isfinite(gram.diagonal())).any():
            name = self.problem.layout.names[bad][0]
            raise FitError(f"the derivative in {name} is not finite: give it a start or bounds")
        return gram, score

    @property
    def gram(self) -> NDArray:
        """JᵀWJ, with each detector's own weights."""
        return self._linearised[0]

    @property
    def score(self) -> NDArray:
        """JᵀW r, which is −½ dχ²/dvector if the sky stays."""
        return self._linearised[1]

    @cached_property
    def equations(self) -> MapEquations:
        """Those of a blind fit's sky."""
        return cast(FreeSky, self.problem.free_sky).equations(self.models, self.noise_level)

    @cached_property
    def pull(self) -> Tensor:
        """HᵀW r − Π s, which is −½ d(cost)/dsky."""
        return (
            self.chunks.sum(lambda x: x.model.adjoint(x.weighted_residual), 0 * self.sky)
            - self._held_back
        )

    @cached_property
    def sensitivity(self) -> NDArray:
        """√diag(JᵀWJ), with a floor, so that dividing by it does not blow rounding up."""
        problem, layout = self.problem, self.problem.layout
        least = 1e-5 * problem.power * layout.sharing() / layout.scales(self.vector).clip(1e-6) ** 2
        return np.sqrt(np.maximum(self.gram.diagonal(), least))
