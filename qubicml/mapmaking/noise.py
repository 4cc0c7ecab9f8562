"""The noise of each observation, from what a first map leaves of its timelines."""

from collections.abc import Callable
from typing import cast

import numpy as np
import torch
from numpy.typing import NDArray

from inverses.solvers.stopping import Stopping
from inverses.unmixing import UnbiasedUnmixing
from qubicml.data.dataset import Dataset
from qubicml.data.noise import NoiseModel
from qubicml.data.noise_estimation import fit_noise
from qubicml.data.observation import Observation
from qubicml.errors import InputError, reading
from qubicml.mapmaking.equations import Chain, map_equations

# The sky need not be converged to be taken out for an estimate of the noise.
ESTIMATION_PASSES = 30


def estimate_noise(observation: Observation) -> NoiseModel:
    """Whatever the observation states."""
    return cast(NoiseModel, with_estimated_noise(Dataset(observation).with_noise([None])).noise[0])


@torch.no_grad()
def with_estimated_noise(dataset: Dataset, chain: Chain = None) -> Dataset:
    """The dataset with a model for each observation that states none.

    Each is fitted to as much of its start as makes one chunk. All those starts then make one map
    with these weights, and each is fitted again to what that map leaves.
    """
    stated = dataset.noise
    if all(stated):
        return dataset
    starts = dataset.leading()

    def fitted(timelines: Callable[[int], NDArray]) -> list[NoiseModel | None]:
        def own() -> dict[int, NoiseModel]:
            found = {}
            for number, chunk in enumerate(starts.chunks):
                if stated[chunk.member] is None:
                    valid, shape = chunk.valid, chunk.tod_shape
                    valid = None if valid is None else np.broadcast_to(valid, shape)
                    with reading(chunk.source.name, "timelines with noise"):
                        tod = timelines(number).reshape(shape)
                        found[chunk.member] = fit_noise(tod, valid, chunk.geometry.bare())
            return found

        starts.chunks  # noqa: B018  (all ranks survey together, before any works alone)
        found = {n: model for part in dataset.ranks.each(own) for n, model in part.items()}
        return [found.get(number, model) for number, model in enumerate(stated)]

    first = fitted(lambda number: starts.read(number).numpy())
    equations = map_equations(starts.with_noise(first), chain=chain)
    if equations.degrees_of_freedom < equations.valid_samples / 2:
        raise InputError("the scan has too few samples for each pixel to estimate the noise from")
    solver = UnbiasedUnmixing(equations, Stopping(max_passes=ESTIMATION_PASSES)).solver
    signal = equations.observed(solver.solve(starts.read).sky)
    # The map has absorbed a share of the noise.
    restore = (equations.valid_samples / equations.degrees_of_freedom) ** 0.5

    def residual(number: int) -> NDArray:
        tod = starts.read(number)
        return (tod - (signal(number) if callable(signal) else signal)).mul_(restore).numpy()

    return dataset.with_noise(fitted(residual))
