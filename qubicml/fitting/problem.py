"""χ² as a function of the parameters, with the sky either known or solved for at each point."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from qubicml.data.noise import NoiseModel
from qubicml.data.observation import Observation
from qubicml.errors import InputError
from qubicml.fitting.free_sky import FreeSky
from qubicml.fitting.model import Model, WeightedJacobian, inner
from qubicml.fitting.parameters import Layout

# The χ² that a solve may leave unsolved for each value of the sky, where noise gives one.
SKY_ERROR = 1e-3


class Problem:
    """One observation, with its weights. `sky` is each sub-band's, or None for a blind fit."""

    def __init__(
        self, observation: Observation, noise: NoiseModel, layout: Layout, sky: NDArray | None
    ) -> None:
        self.acquisition = acquisition = observation.acquisition
        self.noise, self.layout = noise, layout
        self.tod = (
            torch.from_numpy(observation.tod).float().reshape(acquisition.timeline_space.shape)
        )
        self.weights = self.own_weights = noise.weights(acquisition, observation.valid)
        if noise.common_knee.any():
            apart = replace(noise, common_knee=0 * noise.common_knee)
            self.own_weights = apart.weights(acquisition, observation.valid)
        #: The χ² of an empty sky.
        self.power = inner(self.weights(self.tod), self.tod)
        self.samples = self.weights.count_valid()
        self.free_sky: FreeSky | None = None
        if sky is None:
            self.set_up_sky(layout.start)
        else:
            self.known_sky = torch.from_numpy(sky).float().reshape(acquisition.sub_band_space.shape)

    def _move_to(self, vector: NDArray) -> None:
        """Each instrument is made from the last, whose table it keeps if the peaks stay."""
        values = self.layout.by_name(self.layout.to_si(vector))
        self.acquisition = self.acquisition.with_constants(**values)

    def set_up_sky(self, vector: NDArray) -> None:
        self._move_to(vector)
        self.free_sky = FreeSky(
            self.acquisition, self.weights, self.power, "position" in self.layout.kinds
        )
        if self.freedom < self.free_sky.unknowns:
            raise InputError(
                f"{self.samples:,} samples are too few for a blind fit of a sky with "
                f"{self.free_sky.unknowns:,} values: give the sky, or scan for longer"
            )

    @property
    def freedom(self) -> int:
        """Samples less the values of the sky."""
        return self.samples - (self.free_sky.unknowns if self.free_sky else 0)

    def noise_level(self, chi_squared: float) -> float:
        """The reduced χ², with a floor where solves and rounding would stand in for the noise."""
        return max(chi_squared / self.freedom, min(0.01, 1e-9 * self.power), 1e-11 * self.power)

    def at(self, vector: NDArray, guess: Tensor | None = None, slack: float = 0.0) -> "Point":
        """A blind fit's sky is solved from `guess`, to within the noise or `slack` in χ²."""
        self._move_to(vector)
        if self.free_sky is None:
            return Point(self, vector, Model(self.acquisition), self.known_sky)
        model, share = (
            Model(self.acquisition, self.free_sky.pixels),
            SKY_ERROR * self.free_sky.unknowns,
        )
        rest = self.tod if guess is None else self.tod - model(guess)
        change, unsolved = self.free_sky.solve(
            model,
            rest,
            lambda chi_squared: max(slack, share * self.noise_level(chi_squared)),
            self.noise_level(inner(self.weights(rest), rest)),
        )
        return Point(self, vector, model, change if guess is None else guess + change, unsolved)

    def draw_noise(self, seed: Any) -> Tensor:
        return torch.from_numpy(self.noise.draw(self.acquisition, seed)).reshape(self.tod.shape)


@dataclass(frozen=True, eq=False)
class Point:
    """An instrument and a sky, and how well they explain the timelines."""

    problem: Problem
    vector: NDArray
    model: Model
    sky: Tensor
    unsolved: float = 0.0  # by how much a better sky could lower χ²

    @cached_property
    def signal(self) -> Tensor:
        return self.model(self.sky)

    @cached_property
    def residual(self) -> Tensor:
        return self.problem.tod - self.signal

    @cached_property
    def weighted_residual(self) -> Tensor:
        return self.problem.weights(self.residual)

    @cached_property
    def chi_squared(self) -> float:
        return inner(self.residual, self.weighted_residual)

    @property
    def noise_level(self) -> float:
        return self.problem.noise_level(self.chi_squared)

    @property
    def cost(self) -> float:
        """χ² with the priors."""
        return self.chi_squared + np.square(self.problem.layout.prior_terms(self.vector)[0]).sum()

    @cached_property
    def jacobian(self) -> WeightedJacobian:
        problem = self.problem
        return WeightedJacobian(
            self.model, problem.layout, self.sky, self.signal, problem.own_weights
        )

    @cached_property
    def sensitivity(self) -> NDArray:
        """√diag(JᵀWJ), with a floor, so that dividing by it does not blow rounding up."""
        problem = self.problem
        sharing = self.jacobian.gather(np.ones(problem.layout.places.shape)) / len(
            problem.layout.places
        )
        least = 1e-5 * problem.power * sharing / problem.layout.units(self.vector).clip(1e-6) ** 2
        return np.sqrt(np.maximum(self.jacobian.diagonal(), least))
