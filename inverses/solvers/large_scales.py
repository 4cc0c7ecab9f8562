"""A preconditioner's boost for the scales from which correlated noise takes most of the weight."""

import numpy as np
import scipy  # loads its parts when they are first used, which keeps commands quick to start
import torch
from numpy.typing import NDArray
from torch import Tensor

from inverses.solvers.map_equations import MapEquations
from inverses.solvers.normal import PATCH_SHARE
from operators.core.base import Operator
from operators.core.harmonics import Harmonics
from operators.core.spaces import SkySpace

#: The multipoles at which the response is measured.
KNOTS = np.array([6, 12, 24, 48, 96, 192, 384])
LEAST_LOG = np.log(1e-6)  # of that response, below which rounding rules
DEPTH_ELL = 15  # to which the depth is smoothed


class Boosted(Operator):
    """M + S^−½ F S^−½, for a preconditioner M that takes the noise as white.

    S is the maps' smoothed depth. F_ℓ = 1/K_ℓ − 1 where that is positive, and K_ℓ is the response
    of S^−½ A S^−½ in I and in Q and U, which a pass over a random sky measures at each knot.
    """

    symbol = "M"

    @torch.no_grad()
    def __init__(self, inner: Operator, equations: MapEquations) -> None:
        super().__init__(equations.space)
        self.inner, self.equations, space = inner, equations, equations.map_space
        pixels = SkySpace(space.nside, pixels=space.pixels)
        self.harmonics = harmonics = Harmonics(pixels, min(2 * space.nside, KNOTS[-1]))
        ell, scalars = np.arange(harmonics.lmax + 1), Harmonics(pixels, harmonics.lmax, scalar=True)
        weights = equations.diagonal_of(equations.data_blocks).numpy()
        depth = scalars.filter(equations.depth.numpy(), np.exp(-np.square(ell / DEPTH_ELL) / 2))
        depth = depth.clip(0)[:, None]
        sizes = weights.sum(-1, keepdims=True) / depth.sum(-1, keepdims=True).clip(1e-300)
        #: S^−½ as (map, stokes, pixel).
        self.roots = (sizes > 0) / np.sqrt(sizes * (depth + PATCH_SHARE)).clip(1e-150)

        generator, knots, logs = np.random.default_rng(0), KNOTS[ell[-1] >= KNOTS], []
        for knot in knots:
            band = np.exp(-np.square(4 * np.log(ell.clip(1) / knot)))[harmonics.ell]
            alm = np.array([harmonics.white_alm(len(x), generator) * band for x in weights])
            probe = harmonics.synthesise(alm) * self.roots
            image = self._maps_in(equations.product(self._vectors(probe), torch.float32))[0]
            found, white = ((probe * x).sum(-1) for x in (image, probe * weights))
            found[:, 1:], white[:, 1:] = (x[:, 1:].sum(1, keepdims=True) for x in (found, white))
            logs.append(np.log(found.clip(1e-300) / white.clip(1e-300)).clip(LEAST_LOG))
        between = scipy.interpolate.make_interp_spline(
            np.log(knots), logs, k=min(len(knots) - 1, 1)
        )
        response = np.exp(np.moveaxis(between(np.log(ell.clip(knots[0], knots[-1]))), 0, -1))
        self.boosts = (1 / response - 1).clip(0)

    def _maps_in(self, vectors: Tensor) -> NDArray:
        return self.equations.maps_in(vectors).reshape(-1, *self.roots.shape).numpy(force=True)

    def _vectors(self, maps: NDArray) -> Tensor:
        shape = -1, *self.equations.map_space.shape
        return self.equations.from_maps(torch.from_numpy(maps).reshape(shape))

    def forward(self, residual: Tensor) -> Tensor:
        boost = (
            self.harmonics.filter(self._maps_in(residual) * self.roots, self.boosts) * self.roots
        )
        return self.inner(residual) + self._vectors(boost).reshape(residual.shape).to(
            residual.dtype
        )

    def adjoint(self, residual: Tensor) -> Tensor:
        return self.forward(residual)
