"""The sky of a blind fit: the maps that best explain given timelines."""

from collections.abc import Callable
from itertools import islice
from typing import cast

import numpy as np
import torch
from ducc0.healpix import Healpix_Base
from torch import Tensor

from inverses.projection import ProjectionInverse
from inverses.solvers.conjugate import ErrorEstimate, conjugate_gradients
from operators.core.base import Operator
from operators.core.sequential import Sequential
from qubicml.fitting.model import Model, inner
from qubicml.instrument.acquisition import Acquisition

# A solve is damped as by a prior about its start, with this share of the weight that the sky's own
# variance would give, but at most this share of the deepest pixel's. That stills only the pixels
# that a peak barely touches, whose noise would otherwise swamp the derivatives.
DAMPING_IN_SIGNAL, DAMPING_IN_DEPTH = 0.1, 1e-5
LEAST_PASSES, MAX_PASSES = 2, 150


class FreeSky:
    """Solves for the sky with any instrument near the one that it was set up for.

    `power` is the χ² of an empty sky. If the peaks may move, the pixels need a `margin`.
    """

    def __init__(
        self, acquisition: Acquisition, weights: Operator, power: float, margin: bool
    ) -> None:
        self.weights = weights
        inverse = cast(Sequential, acquisition.operator().inverse(weights=weights))
        self._inverse = cast(ProjectionInverse, inverse["P"])
        graph = self._inverse.graph
        depths = graph.data_blocks.diagonal(dim1=-2, dim2=-1)
        self._damping = min(
            DAMPING_IN_SIGNAL * depths.sum().item() / power, DAMPING_IN_DEPTH * depths.max().item()
        )
        graph.prior_weights = torch.full(graph.space.shape, self._damping, dtype=torch.float64)
        self.pixels = seen = graph.space.pixel_numbers
        if margin:
            around = Healpix_Base(graph.space.nside, "RING").neighbors(seen)
            self.pixels = np.r_[seen, np.setdiff1d(around[around >= 0], seen)]
        #: The number of the sky's values that the timelines constrain.
        self.unknowns = round((depths / (depths + self._damping)).sum().item())

    def _precondition(self, residual: Tensor) -> Tensor:
        seen = self._inverse.graph.space.axes["pixel"]
        within = self._inverse.precondition(residual[..., :seen])
        return torch.cat([within, residual[..., seen:] / self._damping], dim=-1)

    def solve(
        self, model: Model, timelines: Tensor, allowed: Callable[[float], float], noise_level: float
    ) -> tuple[Tensor, float]:
        """The sky, and the χ² that it leaves unsolved, which is below `allowed` of the χ² left."""
        damping = self._damping * min(noise_level, 1)
        weighted = self.weights(timelines)
        chi_squared, projected = inner(weighted, timelines), model.adjoint(weighted)

        def normal(sky: Tensor) -> Tensor:
            size = sky.abs().max()
            return model.adjoint(self.weights(model(sky / size))) * size + damping * sky

        steps = conjugate_gradients(normal, self._precondition, 0 * projected, projected)
        estimate = ErrorEstimate()
        for passes, step in enumerate(islice(steps, MAX_PASSES)):
            chi_squared, error = chi_squared - step.gain, estimate(step)
            if passes >= LEAST_PASSES and error <= allowed(chi_squared):
                break
        return step.solution, error


def symmetries(sky: Tensor) -> Tensor:
    """Changes of each map that a change of the instrument may mimic exactly, along a first axis.

    They are a scaling of I, a scaling of Q and U, and a turn of Q into U.
    """
    maps = sky.reshape(-1, *sky.shape[-2:])
    generators = torch.tensor(
        [
            [[1, 0, 0], [0, 0, 0], [0, 0, 0]],
            [[0, 0, 0], [0, 1, 0], [0, 0, 1]],
            [[0, 0, 0], [0, 0, 1], [0, -1, 0]],
        ],
        dtype=sky.dtype,
    )[: maps.shape[1], : maps.shape[1], : maps.shape[1]]
    own = torch.eye(len(maps), dtype=sky.dtype)
    return torch.einsum("km,gab,mbp->kgmap", own, generators, maps).reshape(-1, *sky.shape)
