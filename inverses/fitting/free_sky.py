"""The sky of a blind fit: the maps that best explain given timelines."""

from collections.abc import Callable
from typing import Any, cast

import numpy as np
import torch
from ducc0.healpix import Healpix_Base
from torch import Tensor

from inverses.fitting.chunks import PerChunk
from inverses.fitting.jacobian import inner
from inverses.fitting.model import Model
from inverses.solvers.conjugate_gradient import Iteration, solve_until
from inverses.solvers.continuous import (
    equations_of,
    is_continuous,
    preconditioner_of,
    term_of,
)
from inverses.solvers.map_equations import MapEquations
from inverses.solvers.map_term import in_nested_order
from inverses.solvers.normal import Prior, RightSide
from inverses.solvers.terms import Chunks

# A solve is damped as by a prior about its start, with this fraction of the weight that the sky's
# own variance would give, but at most this fraction of the deepest pixel's. That stills only the
# pixels that a peak barely touches, whose noise would otherwise swamp the derivatives.
DAMPING_IN_SIGNAL, DAMPING_IN_DEPTH = 0.1, 1e-5
LEAST_PASSES, MAX_PASSES = 2, 150


class FreeSky:
    """The pixels and the preconditioner for the sky of any instrument near that of the `models`.

    `power` is the χ² of an empty sky. If the peaks may move, the pixels need a `margin`.
    """

    def __init__(self, models: PerChunk[Model], power: float, margin: bool) -> None:
        self._continuous = bool(models.sum(lambda model: int(is_continuous(model.whole_sky))))
        equations = self._equations(models)
        self.pixels, nside = equations.space.pixel_numbers, equations.space.nside
        if margin:
            around = Healpix_Base(nside, "RING").neighbors(self.pixels)
            self.pixels = in_nested_order(nside, np.union1d(around[around >= 0], self.pixels))
            equations = self._equations(models, pixels=self.pixels)
        self.embedding = equations.chain_embedding
        #: The weights of a continuous sky's own prior, or zero.
        self.prior = equations.own_prior
        blocks = equations.field_blocks
        depths = equations.data_blocks.diagonal(dim1=-2, dim2=-1)
        self._damping = min(
            DAMPING_IN_SIGNAL * depths.sum().item() / power, DAMPING_IN_DEPTH * depths.max().item()
        )
        damped = self._equations(
            models, self._damping, pixels=self.pixels, stored={"blocks": blocks}
        )
        self._preconditioner = preconditioner_of(damped)
        #: The number of the sky's values that the timelines constrain.
        self.unknowns = round((depths / (depths + self._damping)).sum().item())
        if self._continuous:
            self.unknowns = round(damped.unknowns.sum())

    def _equations(
        self, models: PerChunk[Model], damping: float = 0.0, **options: Any
    ) -> MapEquations:
        terms = Chunks(models.map(lambda model: model.term).makers, models.processes)
        prior = Prior(0.0, damping**-0.5) if damping else None
        return equations_of(
            terms, None, prior, torch.float32, continuous=self._continuous, **options
        )

    def holds(self, models: PerChunk[Model]) -> bool:
        """Whether its pixels are all that these models would read of a whole sky."""
        return not models.sum(
            lambda x: int(not np.isin(term_of(x.whole_sky).space.pixel_numbers, self.pixels).all())
        )

    def equations(self, models: PerChunk[Model], noise_level: float) -> MapEquations:
        """With less damping if the reduced χ² shows less noise than the weights expect."""
        return self._equations(models, self._damping * min(noise_level, 1), pixels=self.pixels)

    def right_side(self, timelines: PerChunk[tuple[Model, Tensor]]) -> RightSide:
        """HᵀW d and dᵀW d, for each chunk's model and timelines."""

        def project(pair: tuple[Model, Tensor]) -> tuple[Tensor, float]:
            weighted = pair[0].measured.weights(pair[1])
            return pair[0].adjoint(weighted), inner(weighted, pair[1])

        zero = torch.zeros(self.embedding.input_space.shape, dtype=torch.float64)
        return RightSide(*timelines.sums(project, zero, 0.0))

    def solve(
        self, equations: MapEquations, side: RightSide, allowed: Callable[[float], float]
    ) -> tuple[Tensor, float]:
        """The sky, and the χ² that it leaves unsolved, which is below `allowed` of the χ² left."""

        def stop(run: Iteration) -> bool:
            enough = run.error() <= allowed(cast(float, side.power) - sum(run.gains))
            return (len(run.alphas) >= LEAST_PASSES and enough) or len(run.rhos) >= MAX_PASSES

        run = solve_until(equations, self._preconditioner, side.projected, stop)
        return run.solution, run.error()
