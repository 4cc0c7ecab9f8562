"""Maps from an observation file that is read in parts, by one rank or by many."""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from os import PathLike
from typing import Any, Literal, cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from inverses.chebyshev import ChebyshevInverse
from inverses.graph import CoObservationGraph
from inverses.solvers.conjugate import Callback
from inverses.solvers.normal import NormalMatrix, Prior
from operators.instrument.regrouping import Embedding
from qubicml.data.noise import NoiseModel
from qubicml.data.observation import Observation, dead_detectors
from qubicml.data.observation_file import StoredObservation, open_observation
from qubicml.mapmaking.maps import Maps
from qubicml.mapmaking.reconstruction import Preconditioner, estimate_noise, pcg_for, require_method
from qubicml.ranks import world
from qubicml.settings import SolverSettings
from qubicml.streaming.share import Share, graph_of
from qubicml.streaming.spans import budget_for, cut


class SummedMatrix(NormalMatrix):
    """A, where `total` adds up a method of every rank's `Share`. `like` is any part's graph."""

    def __init__(
        self,
        total: Callable[..., Any],
        like: CoObservationGraph,
        stored: StoredObservation,
        prior: Prior | None,
    ) -> None:
        seen, lows, highs = zip(*total("survey"), strict=True)
        pixels = np.unique(np.concatenate(seen))
        pixels = pixels[np.argsort(like.table.nested(pixels))]
        super().__init__(Embedding(like.embedding.output_space, pixels), prior)
        dead = dead_detectors(np.min(lows, 0), np.max(highs, 0))
        self.total, self.valid_samples = total, total("settle", pixels, dead)
        self.gain, self.groups, self.precision = like.gain, like.groups, stored.precision
        self.timeline_shape = stored.acquisition.tod_shape

    def product(self, skies: Tensor) -> Tensor:
        return torch.from_numpy(self.total("product", skies.numpy()))

    def project_back(self, timelines: Any) -> tuple[Tensor, NDArray]:
        return torch.from_numpy(self.total("project_back")), self.total("power")

    def hits(self) -> Tensor:
        return torch.from_numpy(self.total("hits"))

    def coarse_matrices(self, nodes: NDArray, shares: NDArray, rows: int) -> Tensor:
        return torch.from_numpy(self.total("coarse_matrices", nodes, shares, rows))

    @cached_property
    def data_blocks(self) -> Tensor:  # type: ignore[override]
        return torch.from_numpy(self.total("data_blocks")).contiguous()


@torch.no_grad()
def reconstruct_file(
    source: str | PathLike | StoredObservation,
    method: Literal["network", "pcg"] = "network",
    *,
    memory_gib: float | None = None,
    prior: Prior | None = None,
    preconditioner: Preconditioner = "coverage",
    solver: SolverSettings | None = None,
    callback: Callback | None = None,
) -> Maps:
    """What `reconstruct` gives, within `memory_gib` on each rank. Under MPI, call it on all ranks.

    `source` is a path, or from `open_observation`. Noise that the file does not state is estimated
    from as much of its start as the memory holds.
    """
    require_method(method, preconditioner)
    stored = source if isinstance(source, StoredObservation) else open_observation(source)
    acquisition, ranks = stored.acquisition, world()
    most, room = ranks.from_leader(budget_for(acquisition, memory_gib, ranks.size))
    noise = stored.noise or ranks.from_leader(None if ranks.rank else _estimated(stored, most))
    assert noise is not None
    spans = cut(acquisition, most, ranks.size, keep_scans=noise.correlated)
    own = spans[ranks.rank :: ranks.size]
    share = Share(stored, noise, own, sum(x.stop - x.first for x in own) <= most, room)

    def solve(total: Callable[..., Any]) -> Maps:
        like = graph_of(acquisition.part(0, 1), noise.white())
        matrix = SummedMatrix(total, like, stored, prior)
        inverse = ChebyshevInverse(cast(Any, like.observe["P"]), cast(CoObservationGraph, matrix))
        vars(inverse).update(solver or acquisition.settings.solver)
        if method == "pcg":
            solution = pcg_for(inverse, None, preconditioner, callback)
        else:
            solution = inverse.solve_projected(*matrix.back_project(None), callback)
        name = "pcg" if method == "pcg" else "network, unbiased"
        return Maps.of(solution, inverse, acquisition, noise, name)

    return ranks.lead(share, solve)


def _estimated(stored: StoredObservation, most: int) -> NoiseModel:
    stop = min(most, len(stored.acquisition.pointing))
    first = Observation.from_timelines(stored.acquisition.part(0, stop), *stored.read(0, stop))
    return estimate_noise(replace(first, noise=None))
