"""From an observation to its maps in one call, by either method."""

from typing import Any, Literal, cast

import torch
from torch import Tensor

from inverses.chebyshev import ChebyshevInverse
from inverses.projection import ProjectionInverse
from inverses.solvers.conjugate import Callback, Solution
from inverses.solvers.normal import NormalMatrix, Prior
from inverses.solvers.pcg import pcg
from qubicml.data.noise import NoiseModel
from qubicml.data.observation import Observation
from qubicml.errors import InputError
from qubicml.mapmaking.maps import Maps
from qubicml.mapmaking.network import Form, Network
from qubicml.settings import SolverSettings

Preconditioner = Literal["coverage", "network"]
# The sky need not be converged to be taken out for an estimate of the noise.
ESTIMATION_PASSES = 30


def network_for(
    observation: Observation,
    form: Form = "unbiased",
    prior: Prior | None = None,
    estimate: bool = False,
) -> Network:
    """A network with the observation's flags and noise, estimated if absent or on request.

    The unbiased form is left to fit itself to the first timelines, which costs no extra pass.
    """
    noise = estimate_noise(observation) if estimate or not observation.noise else observation.noise
    acquisition, valid = observation.acquisition, observation.valid
    network = Network(
        acquisition, form, noise=noise, valid=valid, prior=prior, train=form != "unbiased"
    )
    network.follows_noise = not estimate
    return network


def require_method(method: str, preconditioner: str) -> None:
    if method not in ("network", "pcg") or preconditioner not in ("coverage", "network"):
        raise InputError(
            "the method is 'network' or 'pcg'; the preconditioner 'coverage' or 'network'"
        )


def reconstruct(
    observation: Observation,
    method: Literal["network", "pcg"] = "network",
    *,
    network: Network | None = None,
    prior: Prior | None = None,
    preconditioner: Preconditioner = "coverage",
    callback: Callback | None = None,
) -> Maps:
    """The maps, by the network or by PCG with the settings' `tolerance` and `max_passes`.

    PCG's `preconditioner` is qubicsoft's 1/(Hᵀ1), or the network. Check the maps' `status`.
    """
    require_method(method, preconditioner)
    if network is not None and prior is not None:
        raise InputError(
            "a network carries its own prior: give the prior when the network is set up"
        )
    network = network or network_for(observation, prior=prior)
    if method == "network":
        return network.reconstruct(observation, callback)
    network, tod = network.suited_to(observation)
    return network.as_maps(solve_by_pcg(network, tod, preconditioner, callback), "pcg")


@torch.no_grad()
def solve_by_pcg(
    network: Network,
    tod: Any,
    preconditioner: Preconditioner = "coverage",
    callback: Callback | None = None,
) -> Solution:
    """PCG on the same equations as the network's, for a sky on the pixels seen."""
    if preconditioner == "network" and network.form != "unbiased":
        raise InputError("only the unbiased network is symmetric, as a preconditioner must be")
    timelines = torch.as_tensor(tod).reshape(network.input_space.shape)
    return pcg_for(network.unmixing, timelines, preconditioner, callback)


def pcg_for(
    inverse: ProjectionInverse, timelines: Any, preconditioner: str, callback: Callback | None
) -> Solution:
    graph, limits = inverse.graph, (inverse.tolerance, inverse.max_passes, callback)
    projected, power = graph.back_project(timelines)
    if preconditioner == "coverage":
        scale = _jacobi_scale(graph)
        return pcg(graph, projected, lambda residual: residual * scale, *limits)
    chebyshev = cast(ChebyshevInverse, inverse)
    if not len(chebyshev.coefficients):
        chebyshev.solve_projected(projected, power, None)
    return pcg(graph, projected, inverse.filter, *limits, max(len(chebyshev.coefficients), 1))


def _jacobi_scale(graph: NormalMatrix) -> Tensor:
    """1/(Hᵀ1), for each Stokes parameter. A prior's weight is added on the same scale."""
    weight = torch.from_numpy(graph.coverage)[:, None]
    if graph.prior_weights is not None:
        from_data = graph.by_map(graph.from_pixels(graph.data_blocks.diagonal(dim1=-2, dim2=-1)))
        weight = weight * from_data[:, 0].sum() / weight.sum() + graph.by_map(graph.prior_weights)
    return torch.where(weight > 0, 1 / weight, 0).reshape(
        *graph.space.shape[:-2], -1, weight.shape[-1]
    )


def estimate_noise(observation: Observation) -> NoiseModel:
    """Fit the timelines, make a map with those weights, and fit what that map leaves."""
    from qubicml.data.noise_estimation import fit_noise

    acquisition, valid = observation.acquisition, observation.valid
    first = fit_noise(observation.tod, valid, acquisition)
    network = Network(acquisition, noise=first, valid=valid, train=False)
    network.solver = SolverSettings(max_passes=ESTIMATION_PASSES)
    graph = network.graph
    if graph.degrees_of_freedom < graph.valid_samples / 2:
        raise InputError("the scan has too few samples for each pixel to estimate the noise from")
    signal = (
        graph.observe(network.solve(observation.tod).sky).numpy().reshape(observation.tod.shape)
    )
    # The map has absorbed a share of the noise.
    restore = (graph.valid_samples / graph.degrees_of_freedom) ** 0.5
    return fit_noise(
        ((observation.tod - signal) * restore).astype(observation.tod.dtype), valid, acquisition
    )
