"""The network: a chain's inverse, set up once for a scan and applied to any of its timelines."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from inverses.fitting.pairs import fit_to_pairs
from inverses.projection import ChebyshevInverse, MinimumErrorInverse, ProjectionInverse, Solve
from inverses.solvers.map_equations import MapEquations
from inverses.solvers.normal import Prior
from inverses.solvers.solution import Callback, Solution
from inverses.unmixing import Unmixing
from operators.core.base import as_floats
from operators.core.sequential import Sequential
from operators.instrument.continuous_sky import from_maps_alone
from qubicml.data.dataset import Dataset
from qubicml.data.noise import NoiseModel
from qubicml.data.observation import Observation
from qubicml.errors import InputError
from qubicml.instrument.acquisition import Acquisition
from qubicml.mapmaking.map_maker import Around, Form, MapMaker, Method, unmixing_class
from qubicml.mapmaking.maps import Maps
from qubicml.mapmaking.training import TRAINING_SKIES, simulated_examples
from qubicml.mapmaking.transfer import TransferFunction
from qubicml.settings import SolverSettings


class Network(Sequential):
    """H⁻¹ = U⁻¹ T⁻¹ A⁻¹ F⁻¹ P⁻¹ Hw⁻¹ L⁺ D⁻¹ I⁻¹ B⁻¹, from W to µK_CMB.

    Calling it gives a tensor and raises `ConvergenceError` rather than return a poor map;
    `reconstruct` gives `Maps`. Its `map_maker` does the work.

    Args:
        form: which P⁻¹.
        noise: for the weights. By default that of the settings, or of each observation given.
        valid: a mask of the samples to use.
        prior: external maps.
        chain: a forward chain in place of `acquisition.full_operator()`.
        train: fit P⁻¹ now, on simulations. Otherwise the unbiased form runs conjugate gradients.
        precision: of the passes over the samples.
        map_maker: one that is set up already for `chain`, in place of all the above.
        choices: other inverses by symbol, as in `B=ContinuousBolometerInverse`.
    """

    def __init__(
        self,
        acquisition: Acquisition,
        form: Form = "unbiased",
        *,
        noise: NoiseModel | None = None,
        valid: NDArray | None = None,
        prior: Prior | None = None,
        chain: Sequential | None = None,
        train: bool = True,
        precision: torch.dtype = torch.float32,
        map_maker: MapMaker | None = None,
        **choices: Callable[..., Any],
    ) -> None:
        inverse_of_p: Any = choices.get("P") or _inverse_of_p(form)
        maker = map_maker or MapMaker(
            Observation.of_scan(acquisition, valid, noise or NoiseModel.of(acquisition)),
            inverse_of_p.unmixing_class,
            prior=prior,
            chain=acquisition.full_operator() if chain is None else chain,
            precision=precision,
            follows_noise=noise is None,
        )
        forward = cast(Sequential, maker.chain)
        super().__init__(forward.inverse(unmixing=maker.unmixing, **choices | {"P": inverse_of_p}))
        self.acquisition, self.map_maker = acquisition, maker
        if train and not map_maker and chain is None and maker.unmixing.shrinks:
            self.learn(simulated_examples(acquisition, TRAINING_SKIES, noise))
        elif train and not map_maker:
            maker.train()

    @property
    def chain(self) -> Sequential:
        """H, from the maps."""
        return from_maps_alone(cast(Sequential, self.map_maker.chain))

    @property
    def unmixing(self) -> Unmixing:
        return self.map_maker.unmixing

    @property
    def graph(self) -> MapEquations:
        """The map-making equation, whose matrix is the graph of co-observed pixels."""
        return self.map_maker.equations

    @property
    def form(self) -> str:
        return self.map_maker.form

    @property
    def noise(self) -> NoiseModel:
        return self.map_maker.dataset.chunks[0].noise

    @property
    def valid(self) -> NDArray | None:
        return self.map_maker.dataset.chunks[0].valid

    @property
    def transfer(self) -> TransferFunction:
        """The share of the sky's signal that the network keeps."""
        return self.map_maker.transfer

    @property
    def solver(self) -> SolverSettings:
        """When to stop."""
        return self.map_maker.solver

    @solver.setter
    def solver(self, limits: SolverSettings) -> None:
        self.map_maker.solver = limits

    def count_parameters(self) -> int:
        """The number of values in its parameters, τ among them."""
        return sum(parameter.numel() for parameter in self.parameters())

    def _timelines(self, tod: Any) -> Tensor:
        values = as_floats(tod.tod if isinstance(tod, Observation) else tod)
        shape = self.input_space.shape
        return values.reshape(shape) if values.shape == self.acquisition.tod_shape else values

    def _examples(self, examples: Iterable[tuple[Any, Any]]) -> Iterator[tuple[Tensor, Tensor]]:
        for tod, sky in examples:
            yield self._timelines(tod), as_floats(sky).double().reshape(self.output_space.shape)

    def learn(self, examples: Iterable[tuple[Any, Any]]) -> None:
        """Train the paper's or the minimum-error P⁻¹ on pairs of timelines and true maps."""
        self.map_maker.learn(self._examples(examples))

    def retrain(
        self, module: int | str, examples: Iterable[tuple[Any, Any]], steps: int = 20
    ) -> list[float]:
        """Fit one module's constants to pairs of timelines and true maps; the rest stay frozen.

        It takes `calibrate`'s Gauss–Newton steps, and returns the timelines' χ² for each sample, at
        the start and after each step. P⁻¹ has no constants, and learns in closed form, in no steps.
        """
        chosen = self[module]
        if isinstance(chosen, ProjectionInverse):
            if self.unmixing.shrinks:
                self.learn(examples)
            else:
                cast(ChebyshevInverse, chosen).fit(next(self._examples(examples))[0])
            return []
        forward, weights = getattr(chosen, "operator", chosen), self.graph.term.weights
        history = fit_to_pairs(self.chain, forward, self._examples(examples), weights, steps)
        self.set_up_again()
        return history

    def set_up_again(self) -> None:
        """After a change to the constants, on which the preconditioner and σ depend."""
        self.map_maker = self.map_maker.like(self.map_maker.dataset, self.map_maker.chain)
        inverse = cast(ProjectionInverse, self["P"])
        self["P"] = type(inverse)(inverse.operator, self.unmixing, inverse.to_maps)

    @property
    def around(self) -> Around:
        """What is left of the other inverses, where they do not cancel."""
        plan, embedding = self.plan(), self.graph.embedding
        place = next(place for place, stage in enumerate(plan) if isinstance(stage, Solve))
        ahead, behind = plan[:place], plan[place + 1 :]
        return Around(
            Sequential(*ahead) if ahead else None,
            Sequential(embedding, *behind, embedding.T) if behind else None,
        )

    def solve(
        self, tod: Any, callback: Callback | None = None, method: Method = "network"
    ) -> Solution:
        """One set of timelines to a sky on the pixels seen, with its status instead of an error."""
        values = self._timelines(tod)
        if values.shape != self.input_space.shape:
            raise InputError(f"one set of {self.input_space} is needed, not {tuple(values.shape)}")
        return self.map_maker.solve(values, method, callback, self.around)[0]

    def solve_batch(self, tods: Sequence[Any]) -> list[Solution]:
        """`solve` for several sets of timelines, which share their passes over the samples."""
        values = torch.from_numpy(np.stack([self._timelines(tod).numpy() for tod in tods]))
        return self.map_maker.solve(values, around=self.around)

    def _observed(self, data: Any) -> Any:
        """Bare timelines take the network's flags and noise."""
        if isinstance(data, Observation | Dataset):
            return data
        flags = None if self.valid is None else ~self.valid
        observation = Observation.from_timelines(self.acquisition, data, flags)
        return Observation(self.acquisition, observation.tod, observation.valid, self.noise)

    def reconstruct(
        self,
        observation: Any,
        callback: Callback | None = None,
        *,
        method: Method = "network",
        splits: Sequence[str] = (),
    ) -> Maps:
        """The maps of an `Observation` of this scan, or of bare timelines. Check `status`."""
        data, around = self._observed(observation), self.around
        return self.map_maker.reconstruct(
            data, callback, method=method, splits=splits, around=around
        )

    def reconstruct_many(self, observations: Iterable[Any]) -> Iterator[Maps]:
        """`reconstruct` for each in turn, in batches of those with the same flags and noise."""
        return self.map_maker.reconstruct_many(map(self._observed, observations), self.around)


def _inverse_of_p(form: Form) -> type[ProjectionInverse]:
    if unmixing_class(form).form == "paper":
        from inverses.paper import PaperInverse

        return PaperInverse
    return ChebyshevInverse if form == "unbiased" else MinimumErrorInverse
