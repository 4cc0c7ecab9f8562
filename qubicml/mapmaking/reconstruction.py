"""From observations to their maps in one call, by either method."""

from collections.abc import Sequence
from typing import Any, Literal, overload

from inverses.solvers.normal import Prior
from inverses.solvers.solution import Callback, Solution
from qubicml.data.dataset import Dataset
from qubicml.data.observation import Observation
from qubicml.errors import InputError
from qubicml.mapmaking.cleaning import with_estimated_noise
from qubicml.mapmaking.map_maker import Form, MapMaker, Method, Sources
from qubicml.mapmaking.maps import Maps
from qubicml.mapmaking.network import Network
from qubicml.mapmaking.training import TRAINING_SKIES, training_examples
from qubicml.mapmaking.view import View
from qubicml.settings import SolverSettings

Preconditioner = Literal["coverage", "network"]


@overload
def network_for(
    sources: Observation, form: Form = ..., prior: Prior | None = ..., estimate: bool = ...
) -> Network: ...
@overload
def network_for(
    sources: Dataset, form: Form = ..., prior: Prior | None = ..., estimate: bool = ...
) -> MapMaker: ...
def network_for(
    sources: Sources, form: Form = "unbiased", prior: Prior | None = None, estimate: bool = False
) -> Network | MapMaker:
    """The set-up for these flags and this noise, which is estimated if absent or on request.

    One `Observation` gives a `Network`, and anything else a `MapMaker`. Only a form that shrinks
    the map is trained: the unbiased one takes no fewer passes for it.
    """
    dataset = Dataset.of(sources)
    dataset = dataset.with_noise([None] * len(dataset)) if estimate else dataset
    chain = None
    if isinstance(sources, Observation):
        dataset = with_estimated_noise(dataset.uncut())  # which may change how the sky is read
        chain = dataset.acquisition.full_operator()
    maker = MapMaker(dataset, form, prior=prior, chain=chain, follows_noise=not estimate)
    if maker.unmixing.shrinks:
        maker.learn(training_examples(maker.dataset, TRAINING_SKIES))
    return maker if chain is None else Network(maker.acquisition, form, map_maker=maker)


def method_of(method: str, preconditioner: str) -> Method:
    if method not in ("network", "pcg") or preconditioner not in ("coverage", "network"):
        raise InputError(
            "the method is 'network' or 'pcg'; the preconditioner 'coverage' or 'network'"
        )
    if method == "network":
        return "network"
    return "pcg" if preconditioner == "coverage" else "pcg with the network"


def reconstruct(
    observation: Sources,
    method: Literal["network", "pcg"] = "network",
    *,
    network: Network | MapMaker | None = None,
    prior: Prior | None = None,
    preconditioner: Preconditioner = "coverage",
    solver: SolverSettings | None = None,
    splits: Sequence[str] = (),
    frame: str = "galactic",
    callback: Callback | None = None,
) -> Maps:
    """The maps of an `Observation`, a `Dataset`, or what makes one. Check their `status`.

    PCG's `preconditioner` is qubicsoft's 1/(Hᵀ1), or the network. The `solver` says when to stop,
    and is by default the settings'. `splits` names ways to halve the data, for null maps.
    The `prior` is by default that of the observations' own external maps, outside the patch.
    The `frame` may also be "equatorial", "horizontal", "moon", "sun" or a planet's name.
    """
    chosen = method_of(method, preconditioner)
    if network is not None:
        if prior is not None or solver is not None or frame != "galactic":
            raise InputError(
                "a network carries its own prior and solver, and its frame: give them when it is "
                "set up"
            )
        return network.reconstruct(observation, callback, method=chosen, splits=splits)
    view = View(Dataset.of(observation), frame)
    maker = MapMaker(view.dataset, prior=prior or view.prior, solver=solver)
    if chosen == "pcg with the network":
        maker.train()
    return view.finished(maker.reconstruct(None, callback, method=chosen, splits=splits))


def reconstruct_file(
    source: Sources,
    method: Literal["network", "pcg"] = "network",
    *,
    memory_gib: float | None = None,
    **options: Any,
) -> Maps:
    """`reconstruct` for `Dataset(source, memory_gib)`. Under MPI, call it on all ranks."""
    return reconstruct(Dataset(source, memory_gib), method, **options)  # type: ignore[arg-type]


def solve_by_pcg(
    network: Network,
    tod: Any,
    preconditioner: Preconditioner = "coverage",
    callback: Callback | None = None,
) -> Solution:
    """PCG on the same equations as the network's, for a sky on the pixels seen."""
    return network.solve(tod, callback, method_of("pcg", preconditioner))
