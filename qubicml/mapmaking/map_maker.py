"""The set-up for a dataset's scans, and the one path from timelines to maps."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, Literal, NamedTuple, cast

import numpy as np
import torch
from torch import Tensor

from inverses.solvers.conjugate_gradient import LinearMap
from inverses.solvers.monopole import solve_about_monopole
from inverses.solvers.normal import Data, Prior, RightSide, back_project
from inverses.solvers.pcg import pcg
from inverses.solvers.preconditioners import InverseCoverage
from inverses.solvers.solution import Callback, Solution, Status
from inverses.solvers.stopping import Stopping
from inverses.solvers.two_level import TwoLevel
from inverses.unmixing import MinimumErrorUnmixing, UnbiasedUnmixing, Unmixing
from qubicml.data.dataset import Dataset
from qubicml.data.member import Source, difference
from qubicml.data.noise import NoiseModel
from qubicml.data.splits import halves
from qubicml.errors import InputError
from qubicml.mapmaking.cleaning import ROUND_PASSES, FirstMap, cleaned, with_estimated_noise
from qubicml.mapmaking.cuts import Cuts
from qubicml.mapmaking.equations import Chain, map_equations
from qubicml.mapmaking.evidence import Evidence
from qubicml.mapmaking.goodness import measure_chi_squared
from qubicml.mapmaking.maps import Maps, Split, require_patch
from qubicml.mapmaking.mistakes.absorbed import absorbed_mistake
from qubicml.mapmaking.training import TRAINING_SKIES, probe, training_examples
from qubicml.mapmaking.transfer import TransferFunction, measure_transfer
from qubicml.settings import SolverSettings

Form = Literal["unbiased", "paper", "minimum-error"]
#: The form's own solve, or qubicsoft's PCG with its preconditioner or with the unbiased filter.
Method = Literal["network", "pcg", "pcg with the network"]
Sources = Dataset | Source | Iterable[Source]
BATCH = 16  # as many as the kernel takes at once


def unmixing_class(form: Form | type[Unmixing]) -> type[Unmixing]:
    if form == "paper":
        from inverses.paper import PaperUnmixing

        return PaperUnmixing
    known = {"unbiased": UnbiasedUnmixing, "minimum-error": MinimumErrorUnmixing}
    if isinstance(form, str) and form not in known:
        raise InputError(f"the form is 'unbiased', 'paper' or 'minimum-error', not {form!r}")
    return known[form] if isinstance(form, str) else form


@dataclass(frozen=True)
class Weighting:
    """The scans, flags and noise that a set-up was made for, with an entry for each observation."""

    identities: list[dict[str, Any]]
    flags_checksums: list[int]
    noise: list[NoiseModel | None]

    @classmethod
    def of(cls, dataset: Dataset) -> "Weighting":
        return cls([x.identity for x in dataset.outlines], dataset.flags_checksums, dataset.noise)

    def require_scans_of(self, dataset: Dataset) -> None:
        if len(dataset) != len(self.identities):
            count = len(self.identities)
            raise InputError(f"the network was made for {count} observations, not {len(dataset)}")
        for ours, outline, member in zip(
            self.identities, dataset.outlines, dataset.members, strict=True
        ):
            if cause := difference(ours, outline.identity):
                whose = "the observation's" if member.in_memory else f"that of {member.name}"
                raise InputError(f"the network was made for another {cause} than {whose}")

    def suits(self, dataset: Dataset) -> bool:
        return self.noise == dataset.noise and self.flags_checksums == dataset.flags_checksums


class Around(NamedTuple):
    """A network's steps that do not cancel: on the timelines ahead of the solve, and on its sky."""

    ahead: LinearMap | None = None
    behind: LinearMap | None = None


class MapMaker:
    """Set up once for the scans of a dataset, and applied to any timelines of those scans.

    Args:
        form: of P⁻¹. One that shrinks the map must `train` or `learn` before use.
        prior: external maps.
        chain: in place of the instrument's own. Observations are then never cut into chunks.
        solver: when to stop; by default as in the first observation's settings.
        follows_noise: weigh other data by their own noise, not by this dataset's.
        stored, transfer: an earlier `state()` and `transfer` for the same weighting.
    """

    def __init__(
        self,
        sources: Sources,
        form: Form | type[Unmixing] = "unbiased",
        *,
        prior: Prior | None = None,
        chain: Chain = None,
        solver: SolverSettings | None = None,
        precision: torch.dtype = torch.float32,
        follows_noise: bool = True,
        stored: Mapping[str, Tensor] | None = None,
        transfer: TransferFunction | None = None,
    ) -> None:
        kind, dataset = unmixing_class(form), Dataset.of(sources)
        dataset = dataset if chain is None else dataset.uncut()
        self.dataset = with_estimated_noise(dataset, chain)
        self.prior, self.chain, self.follows_noise = prior, chain, follows_noise
        self.acquisition = dataset.acquisition
        self.equations = map_equations(self.dataset, prior, chain, precision, stored=stored)
        self.unmixing = kind(self.equations)
        self.solver = solver or self.acquisition.settings.solver
        self._transfer = transfer

    @property
    def form(self) -> str:
        return self.unmixing.form

    @property
    def solver(self) -> SolverSettings:
        """When to stop."""
        stopping = self.unmixing.stopping
        return SolverSettings(**{x: getattr(stopping, x) for x in SolverSettings.model_fields})

    @solver.setter
    def solver(self, limits: SolverSettings) -> None:
        self.unmixing.stopping = Stopping(**dict(limits))

    @cached_property
    def weighting(self) -> Weighting:
        return Weighting.of(self.dataset)

    def state(self) -> dict[str, Tensor]:
        """What its set-up has computed from the scans, flags and noise."""
        preconditioner = self.unmixing.preconditioner
        coarse = preconditioner.state_dict() if isinstance(preconditioner, TwoLevel) else {}
        return self.equations.state() | coarse | {"covariance": self.unmixing.covariance.blocks}

    # Training.

    def train(self) -> None:
        """Fit P⁻¹ to simulations of the built-in sky."""
        if self.unmixing.shrinks:
            self.learn(training_examples(self.dataset, TRAINING_SKIES, chain=self.chain))
        else:
            cast(UnbiasedUnmixing, self.unmixing).fit(probe(self.dataset, self.equations))

    def learn(self, examples: Iterable[tuple[Data, Any]]) -> None:
        """Train a form that shrinks the map, on pairs of timelines and true maps."""
        embedding = self.equations.embedding
        shape = embedding.output_space.shape
        skies = ((data, torch.as_tensor(sky).double().reshape(shape)) for data, sky in examples)
        self.unmixing.learn((data, embedding.adjoint(sky)) for data, sky in skies)
        self._transfer = None

    @property
    def transfer(self) -> TransferFunction:
        """The share of the sky's signal that it keeps."""
        if self._transfer is None:
            self._transfer = measure_transfer(self.equations, lambda data: self.solve(data)[0].sky)
        return self._transfer

    # Other data of the same scans.

    def like(self, dataset: Dataset, chain: Chain, same_weights: bool = False) -> "MapMaker":
        """For another dataset or chain, with what this one has learned."""
        twin = MapMaker(
            dataset,
            type(self.unmixing),
            prior=self.prior,
            chain=chain,
            solver=self.solver,
            precision=cast(torch.dtype, self.equations.precision),
            follows_noise=self.follows_noise,
            stored=self.state() if same_weights else None,
            transfer=self._transfer if same_weights else None,
        )
        twin.unmixing.take_learned(self.unmixing.state_dict())
        return twin

    def suited_to(
        self, sources: Sources, twin: "MapMaker | None" = None
    ) -> tuple["MapMaker", Dataset]:
        """This one, or a twin for the data's own flags and noise; and the data, with that noise.

        An earlier `twin` is used again if it suits.
        """
        dataset = Dataset.of(sources)
        if dataset is self.dataset:
            return self, dataset
        self.weighting.require_scans_of(dataset)
        dataset = (dataset if self.chain is None else dataset.uncut()).on_scans_of(self.dataset)
        # The noise of its own timelines has been estimated already.
        noise = [
            theirs.noise
            if self.follows_noise and (theirs.noise or theirs.origin is not ours.origin)
            else ours.noise
            for ours, theirs in zip(self.dataset.members, dataset.members, strict=True)
        ]
        pairs = zip(self.dataset.members, dataset.members, strict=True)
        repairs = [
            (ours if ours.origin is x.origin and not x.noise else x).repairs for ours, x in pairs
        ]
        dataset = with_estimated_noise(dataset.with_noise(noise).with_repairs(repairs), self.chain)
        for known in filter(None, (self, twin)):
            if known.weighting.suits(dataset):
                same_chunks = known.dataset.plan.chunks == dataset.plan.chunks
                return known if same_chunks else known.like(dataset, self.chain, True), dataset
        return self.like(dataset, self.chain), dataset

    # Solving.

    @torch.no_grad()
    def solve(
        self,
        data: Data | RightSide,
        method: Method = "network",
        callback: Callback | None = None,
        around: Around = Around(),  # noqa: B008
        side: RightSide | None = None,
    ) -> list[Solution]:
        """The skies on the pixels seen, for timelines with this weighting or for a batch.

        `side` is their right side, if that is at hand.
        """
        equations, unmixing = self.equations, self.unmixing

        def solve(side: RightSide) -> list[Solution]:
            if method == "network":
                return unmixing.solve(side, callback)
            limits = unmixing.stopping.tolerance, unmixing.stopping.max_passes, callback
            precondition, passes = self._pcg_preconditioner(method)
            members = side.projected.reshape(-1, *equations.space.shape)
            return [pcg(equations, x, precondition, *limits, passes) for x in members]

        if isinstance(data, RightSide):
            solutions = solve(data)
        else:
            solutions = solve_about_monopole(equations, solve, _with(around, data), side)
        for solution in solutions if around.behind else []:
            solution.sky = cast(LinearMap, around.behind)(solution.sky)
        return solutions

    def _pcg_preconditioner(self, method: Method) -> tuple[LinearMap, int]:
        """And the passes that a step takes with it."""
        if method == "pcg" and self.equations.map_space is not self.equations.space:
            return self.unmixing.preconditioner, 1  # a hit map says nothing of detail and slopes
        if method == "pcg":
            return InverseCoverage(self.equations), 1
        if self.unmixing.shrinks:
            raise InputError("only the unbiased network is symmetric, as a preconditioner must be")
        return self.unmixing.filter, max(len(cast(Tensor, self.unmixing.coefficients)), 1)

    def reconstruct(
        self,
        sources: Sources | None = None,
        callback: Callback | None = None,
        *,
        method: Method = "network",
        splits: Sequence[str] = (),
        around: Around = Around(),  # noqa: B008
    ) -> Maps:
        """The maps of its own dataset, or of other data of its scans. Check their `status`.

        Each of the `splits` adds the unbiased maps of two halves of the data, and their null map.
        """
        maker, dataset = self.suited_to(self.dataset if sources is None else sources)
        return maker.maps_of([dataset], method, callback, splits, around)[0]

    def reconstruct_many(
        self,
        many: Iterable[Sources],
        around: Around = Around(),  # noqa: B008
    ) -> Iterator[Maps]:
        """`reconstruct` for each in turn, in batches of those with the same flags and noise."""

        def suited() -> Iterator[tuple[MapMaker, Dataset]]:
            twin = None
            for number, sources in enumerate(many):
                try:
                    twin, dataset = self.suited_to(sources, twin)
                except InputError as error:
                    raise InputError(f"item {number} of the batch: {error}") from None
                yield twin, dataset

        return self.in_batches(suited(), around)

    @staticmethod
    def in_batches(
        suited: Iterable[tuple["MapMaker", Dataset]],
        around: Around = Around(),  # noqa: B008
    ) -> Iterator[Maps]:
        """The maps for results of `suited_to`. Bad input loses none of the maps before it."""
        pairs, maker, waiting = iter(suited), None, list[Dataset]()
        while True:
            failure = None
            try:
                following, dataset = next(pairs, (None, None))
            except InputError as error:
                following, dataset, failure = None, None, error
            if maker and (following is not maker or len(waiting) == BATCH):
                yield from maker.maps_of(waiting, around=around)
                waiting = []
            if failure:
                raise failure
            if dataset is None:
                return
            maker = following
            waiting.append(dataset)

    @torch.no_grad()
    def maps_of(
        self,
        datasets: Sequence[Dataset],
        method: Method = "network",
        callback: Callback | None = None,
        splits: Sequence[str] = (),
        around: Around = Around(),  # noqa: B008
    ) -> list[Maps]:
        """For datasets that it suits. One that shows faults is cleaned, and solved again."""
        options = method, callback, splits, around
        unsearched = [None in x.repairs and x.noisy and x.cleans for x in datasets]
        model_error = self.acquisition.settings.sky.model_error
        evidence = Evidence(len(datasets), model_error) if any(unsearched) else None
        results = self._maps_as_they_are(datasets, *options, evidence)
        goodness = [maps.chi_squared for maps in results]
        suspects = evidence.suspects(self.dataset.ranks, goodness) if evidence else unsearched
        for member in np.flatnonzero(np.logical_and(unsearched, suspects)).tolist():
            results[member] = self._after_cleaning(datasets[member], results[member], options)
        return results

    def _after_cleaning(self, dataset: Dataset, maps: Maps, options: tuple) -> Maps:
        solution = maps.solution
        if solution.status is Status.MAX_PASSES and solution.passes < ROUND_PASSES:
            return maps
        sky = solution.sky if solution.unfiltered is None else solution.unfiltered
        dataset = cleaned(dataset, self.chain, FirstMap(self.equations, sky))
        if not any(dataset.repairs):
            return maps
        (better,) = self.like(dataset, self.chain)._maps_as_they_are([dataset], *options)
        # Where the model is what is wrong, the timelines are left as they came.
        futile = (
            better.chi_squared.misfits and float(better.chi_squared) > float(maps.chi_squared) / 2
        )
        return maps if futile else better.with_zero_level_of(maps)

    def that_made(self, maps: Maps) -> "MapMaker":
        """This one, or if the `maps` of its dataset were cleaned, a twin with their weights."""
        if not maps.cuts or maps.cuts.repairs == self.dataset.repairs:
            return self
        return self.like(self.dataset.with_repairs(maps.cuts.repairs), self.chain)

    def _maps_as_they_are(
        self,
        datasets: Sequence[Dataset],
        method: Method,
        callback: Callback | None,
        splits: Sequence[str],
        around: Around,
        evidence: Evidence | None = None,
    ) -> list[Maps]:
        """It reads the datasets once to project back, and once for χ²."""
        require_patch(self.equations)
        splits = list(dict.fromkeys(splits))
        parts = [part for name in splits for part in self.equations_of_halves(name, keep=False)]
        systems, read = [self.equations, *parts], _stacked(datasets)
        whole, *sides = back_project(systems, _with(around, read))
        solved = [(self.solve(read, method, callback, around, whole), self.unmixing.covariance)]
        for part, side in zip(parts, sides, strict=True):
            unmixing = UnbiasedUnmixing(part, self.unmixing.stopping)
            solve = partial(unmixing.solve, callback=callback)
            solutions = solve_about_monopole(part, solve, _with(around, read), side)
            solved.append((solutions, unmixing.covariance))
        skies = [
            torch.stack([x.sky if x.unfiltered is None else x.unfiltered for x in solutions])
            for solutions, _ in solved
        ]
        goodness = measure_chi_squared(self.dataset, systems, skies, read, evidence)

        bands, noisy = self.acquisition.map_bands(), self.dataset.noisy
        label = f"network, {self.form}" if method == "network" else "pcg"
        transfer = self.transfer if method == "network" and self.unmixing.shrinks else None
        results, model_error = [], self.acquisition.settings.sky.model_error
        for member, dataset in enumerate(datasets):
            names = [one.name for one in dataset.members]
            maps, *others = (
                Maps.of(
                    solutions[member],
                    system,
                    noise,
                    replace(fits[member], files=names, model_error=model_error),
                    bands,
                    noisy,
                )
                for system, (solutions, noise), fits in zip(systems, solved, goodness, strict=True)
            )
            maps, *others = (
                replace(x, cuts=Cuts.of(dataset, maps.chi_squared.samples, system.zero_level_lost))
                for x, system in zip([maps, *others], systems, strict=True)
            )
            if maps.status is Status.CONVERGED:
                known = self.equations, skies[0][member], self.unmixing.covariance
                maps = maps.spoiled_by(absorbed_mistake(dataset, *known))
            pairs = {x: Split(*others[2 * n : 2 * n + 2]) for n, x in enumerate(splits)}
            results.append(
                replace(
                    maps,
                    method=label,
                    astrometry=dataset.acquisition.pointing.astrometry,
                    transfer=transfer,
                    splits=pairs,
                )
            )
        return results

    def equations_of_halves(self, split: str, keep: bool = True) -> list[Any]:
        """On the same pixels. They have no prior, which the two halves would share."""
        precision, pixels = self.equations.precision, self.equations.space.pixel_numbers
        parts = []
        for half in halves(self.dataset, split):
            try:
                part = map_equations(half, None, self.chain, precision, pixels=pixels, keep=keep)  # type: ignore[arg-type]
                require_patch(part)
            except ValueError as error:
                raise InputError(f"in one half of the split by {split}, {error}") from None
            parts.append(part)
        return parts


def _with(around: Around, data: Data) -> Data:
    if (ahead := around.ahead) is None:
        return data
    return (lambda number: ahead(data(number))) if callable(data) else ahead(data)


def _stacked(datasets: Sequence[Dataset]) -> Data:
    """Reads a chunk of each dataset, as a batch. Those that are held are stacked only once."""
    if len(datasets) == 1:
        return datasets[0].read
    kept: dict[int, Tensor] = {}

    def read(number: int) -> Tensor:
        batch = kept.get(number)
        if batch is None:
            batch = torch.from_numpy(np.stack([dataset.read(number) for dataset in datasets]))
        if datasets[0].resident:
            kept[number] = batch
        return batch

    return read
