"""The network: a chain's inverse, set up once for a scan and applied to any of its timelines."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from typing import Any, Literal, cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from inverses.chebyshev import ChebyshevInverse
from inverses.graph import CoObservationGraph
from inverses.minimum_error import MinimumErrorInverse
from inverses.projection import ProjectionInverse, Solve
from inverses.solvers.conjugate import Callback, Solution
from inverses.solvers.normal import Prior
from inverses.training import minimise
from operators.backends.cpu.simd import BATCH_LANES
from operators.core.base import as_floats
from operators.core.harmonics import Harmonics
from operators.core.sequential import Sequential
from qubicml.data.noise import NoiseModel
from qubicml.data.observation import Observation
from qubicml.data.simulation import observe, sub_band_skies
from qubicml.errors import InputError
from qubicml.instrument.acquisition import Acquisition
from qubicml.mapmaking.maps import Maps
from qubicml.mapmaking.transfer import TransferFunction, measure_transfer
from qubicml.settings import SolverSettings
from qubicml.sky.fields import gaussian_sky, power_law
from qubicml.sky.simulation import simulate_sky

Form = Literal["unbiased", "paper", "minimum-error"]
TRAINING_SKIES = 4
# Keeps the seeds of training apart from the small numbers that users choose.
TRAINING_STREAM = 0x7EA1_0000_0000


class Network(Sequential):
    """H⁻¹ = U⁻¹ T⁻¹ A⁻¹ F⁻¹ P⁻¹ Hw⁻¹ L⁺ D⁻¹ I⁻¹ B⁻¹, from W to µK_CMB.

    Calling it gives a tensor and raises `ConvergenceError` rather than return a poor map;
    `reconstruct` gives `Maps`.

    Args:
        form: which P⁻¹.
        noise: for the weights. By default that of the settings, or of each observation given.
        valid: a mask of the samples to use.
        prior: external maps.
        chain: a forward chain in place of `acquisition.operator()`.
        train: fit P⁻¹ now, on simulations. Otherwise the unbiased form fits its first timelines.
        precision: of the passes over the samples.
        choices: other inverses by symbol, as in `B=ContinuousBolometerInverse`.
    """

    chain: Sequential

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
        **choices: Callable[..., Any],
    ) -> None:
        follows_noise = noise is None
        noise, chain = noise or NoiseModel.of(acquisition), chain or acquisition.operator()
        inverse_of_p = _projection_inverse(form)
        weights = noise.weights(acquisition, valid)
        super().__init__(
            chain.inverse(weights=weights, prior=prior, **{"P": inverse_of_p} | choices)
        )
        self.acquisition, self.form, self.noise, self.valid, self.prior = (
            acquisition,
            form,
            noise,
            valid,
            prior,
        )
        self.choices: dict[str, Any] = choices
        self.follows_noise = follows_noise
        vars(self)["chain"] = chain  # not a member of this chain
        self.graph.precision, self.graph.fixed_precision = precision, True
        self.solver = acquisition.settings.solver
        if train and form == "unbiased":
            cast(ChebyshevInverse, self.unmixing).fit(self._probe())
        elif train:
            self.learn(simulated_examples(acquisition, TRAINING_SKIES, noise))

    @property
    def unmixing(self) -> ProjectionInverse:
        """P⁻¹."""
        return cast(ProjectionInverse, self["P"])

    @property
    def graph(self) -> CoObservationGraph:
        return self.unmixing.graph

    @property
    def solver(self) -> SolverSettings:
        """When to stop."""
        return SolverSettings(
            **{name: getattr(self.unmixing, name) for name in SolverSettings.model_fields}
        )

    @solver.setter
    def solver(self, limits: SolverSettings) -> None:
        vars(self.unmixing).update(limits)

    def _probe(self) -> Tensor:
        """Noisy timelines of a sky with about the CMB's power, on the pixels seen alone."""
        graph, harmonics = self.graph, Harmonics(self.graph.space)
        generator = np.random.default_rng(TRAINING_STREAM)
        spectra = np.outer([2000, 0.5, 0.05, 0], power_law(harmonics.lmax, 0))
        sky = torch.from_numpy(
            gaussian_sky(harmonics, spectra, generator)[: len(graph.space.stokes)]
        )
        with torch.no_grad():
            signal = graph.observe(sky.expand(graph.space.shape).to(graph.precision))
        return signal + torch.from_numpy(self.noise.draw(self.acquisition, generator)).reshape(
            signal.shape
        )

    def _timelines(self, tod: Any) -> Tensor:
        values = as_floats(tod.tod if isinstance(tod, Observation) else tod)
        shape = self.input_space.shape
        return values.reshape(shape) if values.shape == self.acquisition.tod_shape else values

    def _examples(self, examples: Iterable[tuple[Any, Any]]) -> Iterator[tuple[Tensor, Tensor]]:
        for tod, sky in examples:
            yield self._timelines(tod), as_floats(sky).double().reshape(self.output_space.shape)

    def learn(self, examples: Iterable[tuple[Any, Any]]) -> None:
        """Train the paper's or the minimum-error P⁻¹ on pairs of timelines and true maps."""
        if self.form == "unbiased":
            raise TypeError(
                "the unbiased form needs no true sky: refit it with network['P'].fit(tod)"
            )
        pairs = ((tod, self.graph.embedding.adjoint(sky)) for tod, sky in self._examples(examples))
        self.unmixing.learn(pairs)  # type: ignore[operator]
        _forget_cached(self)

    def retrain(
        self, module: int | str, examples: Iterable[tuple[Any, Any]], steps: int = 20
    ) -> list[float]:
        """Fit one module's constants to pairs of timelines and true maps; the rest stay frozen.

        Returns the mean square error on the patch, in µK², at each trial.
        """
        pairs, graph, chosen = list(self._examples(examples)), self.graph, self[module]
        own: list[Tensor] = [
            p for name, p in chosen.named_parameters() if not name.startswith("graph.")
        ]
        own = own or list(chosen.buffers())  # an analytic inverse has its operator's constants

        def losses() -> Iterator[Tensor]:
            for tod, sky in pairs:
                error = graph.by_map(graph.embedding.adjoint(self(tod).double() - sky))
                yield error.mT[graph.patch].square().mean() / len(pairs)

        history = minimise(losses, own, steps)
        # The graph may have changed with the module.
        _forget_cached(self, *([] if chosen is self.unmixing else [self.unmixing, graph]))
        return history

    def count_parameters(self) -> int:
        """The number of values in its parameters, τ among them."""
        return sum(parameter.numel() for parameter in self.parameters())

    @cached_property
    def transfer(self) -> TransferFunction:
        """The share of the sky's signal that the network keeps."""
        return measure_transfer(self.graph, lambda tod: self.solve(tod).sky)

    @torch.no_grad()
    def solve(self, tod: Any, callback: Callback | None = None) -> Solution:
        """One set of timelines to a sky on the pixels seen, with its status instead of an error."""
        values = self._timelines(tod)
        if values.shape != self.input_space.shape:
            raise InputError(f"one set of {self.input_space} is needed, not {tuple(values.shape)}")
        return self._around_solve(values, lambda x: [self.unmixing.solve(x, callback)])[0]

    @torch.no_grad()
    def solve_batch(self, tods: Sequence[Any]) -> list[Solution]:
        """`solve` for several sets of timelines, which share their passes over the samples."""
        values = np.stack([self._timelines(tod).numpy() for tod in tods])
        return self._around_solve(torch.from_numpy(values), self.unmixing.solve_batch)

    def _around_solve(
        self, values: Tensor, solve: Callable[[Tensor], list[Solution]]
    ) -> list[Solution]:
        plan, embedding = self.plan(), self.graph.embedding
        place = next(place for place, stage in enumerate(plan) if isinstance(stage, Solve))
        for stage in plan[:place]:
            values = stage(values)
        solutions = solve(values)
        for solution in solutions if plan[place + 1 :] else []:
            after = Sequential(embedding, *plan[place + 1 :])
            solution.sky = embedding.adjoint(after(solution.sky))
        return solutions

    def reconstruct(self, observation: Any, callback: Callback | None = None) -> Maps:
        """The maps of an `Observation` of this scan, or of bare timelines. Check `status`."""
        network, tod = self.suited_to(observation)
        return network._labelled(network.solve(tod, callback))

    def reconstruct_many(self, observations: Iterable[Any]) -> Iterator[Maps]:
        """`reconstruct` for each in turn, in batches of those with the same flags and noise."""
        network, waiting = self, list[NDArray]()
        for observation in observations:
            suited, tod = self.suited_to(observation, network)
            if waiting and (suited is not network or len(waiting) == BATCH_LANES):
                yield from map(network._labelled, network.solve_batch(waiting))
                waiting = []
            network = suited
            waiting.append(tod)
        yield from map(network._labelled, network.solve_batch(waiting) if waiting else [])

    def _labelled(self, solution: Solution) -> Maps:
        transfer = None if self.form == "unbiased" else self.transfer
        return self.as_maps(solution, f"network, {self.form}", transfer)

    def suited_to(
        self, observation: Any, twin: "Network | None" = None
    ) -> tuple["Network", NDArray]:
        """This network, or a twin with the observation's own flags and noise; and the timelines.

        An earlier `twin` is used again if it suits.
        """
        if isinstance(observation, Observation):
            if difference := self.acquisition.difference_from(observation.acquisition):
                raise InputError(
                    f"the network was made for another {difference} than the observation's"
                )
            noise = observation.noise if self.follows_noise and observation.noise else self.noise
        else:
            flags = None if self.valid is None else ~self.valid
            observation, noise = (
                Observation.from_timelines(self.acquisition, observation, flags),
                self.noise,
            )
        for known in filter(None, (self, twin)):
            if noise == known.noise and np.array_equal(known.valid, observation.valid):  # type: ignore[arg-type]
                return known, observation.tod
        twin = Network(
            self.acquisition,
            self.form,
            noise=noise,
            valid=observation.valid,
            prior=self.prior,
            chain=self.chain,
            train=False,
            precision=self.graph.precision,
            **self.choices,
        )
        twin.solver = self.solver
        for place, member in enumerate(self):
            if member is self.unmixing:
                twin.unmixing.load_own_state(self.unmixing.own_state())
            else:
                twin[place] = member
        return twin, observation.tod

    def as_maps(
        self, solution: Solution, method: str, transfer: TransferFunction | None = None
    ) -> Maps:
        """A solution on this network's pixels, with their coverage and noise."""
        return Maps.of(solution, self.unmixing, self.acquisition, self.noise, method, transfer)


def _forget_cached(*owners: object) -> None:
    for owner in owners:
        for name in list(vars(owner)):
            if isinstance(getattr(type(owner), name, None), cached_property):
                delattr(owner, name)


def _projection_inverse(form: Form) -> type[ProjectionInverse]:
    if form == "paper":
        from inverses.paper import PaperInverse

        return PaperInverse
    if form not in ("unbiased", "minimum-error"):
        raise InputError(f"the form is 'unbiased', 'paper' or 'minimum-error', not {form!r}")
    return ChebyshevInverse if form == "unbiased" else MinimumErrorInverse


def simulated_examples(
    acquisition: Acquisition,
    count: int,
    noise: NoiseModel | None = None,
    seed: int = TRAINING_STREAM,
) -> Iterator[tuple[NDArray, NDArray]]:
    """Noisy timelines and true maps of the built-in sky. Training uses the default `seed`."""
    noise = noise or NoiseModel.of(acquisition)
    for generator in np.random.default_rng(seed).spawn(count):
        sky = simulate_sky(
            acquisition.sky_space.nside, acquisition.instrument.frequencies, seed=generator
        )
        seen = sub_band_skies(acquisition, sky)
        tod = observe(acquisition, seen, noiseless=True, presmoothed=True).tod
        yield (
            tod + noise.draw(acquisition, generator),
            np.tensordot(acquisition.sub_band_shares, seen, 1),
        )
