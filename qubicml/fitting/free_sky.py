"""The sky of a blind fit: the maps that best explain given timelines."""

from collections.abc import Callable

import numpy as np
import torch
from ducc0.healpix import Healpix_Base
from torch import Tensor

from inverses.solvers.conjugate_gradient import Iteration, solve_until
from inverses.solvers.map_equations import MapEquations
from inverses.solvers.normal import Prior
from inverses.solvers.two_level import TwoLevel
from operators.core.base import Operator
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
        graph = MapEquations(chain := acquisition.operator(), weights)
        depths = graph.data_blocks.diagonal(dim1=-2, dim2=-1)
        self._damping = min(
            DAMPING_IN_SIGNAL * depths.sum().item() / power, DAMPING_IN_DEPTH * depths.max().item()
        )
        prior = Prior(0.0, self._damping**-0.5)
        self._two_level = TwoLevel(
            MapEquations(chain, weights, prior, stored={"blocks": graph.data_blocks})
        )
        self.pixels = seen = graph.space.pixel_numbers
        if margin:
            around = Healpix_Base(graph.space.nside, "RING").neighbors(seen)
            self.pixels = np.r_[seen, np.setdiff1d(around[around >= 0], seen)]
        #: The number of the sky's values that the timelines constrain.
        self.unknowns = round((depths / (depths + self._damping)).sum().item())

    def _precondition(self, residual: Tensor) -> Tensor:
        seen = self._two_level.input_space.axes["pixel"]
        within = self._two_level(residual[..., :seen])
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

        def stop(run: Iteration) -> bool:
            enough = run.error() <= allowed(chi_squared - sum(run.gains))
            return (len(run.alphas) >= LEAST_PASSES and enough) or len(run.rhos) >= MAX_PASSES

        run = solve_until(normal, self._precondition, projected, stop)
        return run.solution, run.error()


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
