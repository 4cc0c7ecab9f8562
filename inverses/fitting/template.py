"""A quick estimate of the signal in noisy maps, under a prior with the same power on all scales."""

from typing import NamedTuple

import numpy as np
import torch
from ducc0.healpix import Healpix_Base
from torch import Tensor

from inverses.solvers.components import ComponentEquations
from operators.core.spaces import SkySpace

# The sky's power is measured between pixels of this nside, where it stands well above the noise.
MEASURED_NSIDE = 16
TINY = 1e-300


class _Level(NamedTuple):
    parents: Tensor  # of each pixel, on the next coarser level
    shares: Tensor  # of each pixel in its parent's mean
    trust: Tensor  # the share of its difference from the parent that is kept


class Shrinkage:
    """The posterior mean on the tree of NESTED pixels, where each is its parent plus a scatter.

    It is a fixed linear filter. The scatter is measured on `maps`, whose noise is taken as white
    with these `variances`. The pixels of `space` must be in NESTED order.
    """

    def __init__(self, space: SkySpace, maps: Tensor, variances: Tensor) -> None:
        nested, nside = Healpix_Base(space.nside, "NEST").ring2nest(space.pixels), space.nside
        self._tree = []
        for _ in range(nside.bit_length() - 1):
            nested, parents = np.unique(nested // 4, return_inverse=True)
            self._tree.append(torch.from_numpy(parents))
        self._levels = self._weighed(variances, self._scatter(maps, 1 / variances, nside))

    def _scatter(self, maps: Tensor, weights: Tensor, nside: int) -> Tensor:
        """The variance of a pixel about its parent, for each map and Stokes parameter."""
        scatter = torch.zeros(*maps.shape[:-1], 1).double()
        for parents in self._tree[: max(nside // MEASURED_NSIDE, 1).bit_length()]:
            totals = _summed(weights, parents)
            means = _summed(weights * maps, parents) / totals.clamp(min=TINY)
            squares = weights * (maps - means[..., parents]).square()
            scatter = squares.sum(-1, keepdim=True) / weights.sum(-1, keepdim=True).clamp(min=TINY)
            maps, weights = means, totals
        return scatter.clamp(min=TINY) * 4 / 3

    def _weighed(self, variances: Tensor, scatter: Tensor) -> list[_Level]:
        levels = []
        for parents in self._tree:
            weights = 1 / (variances + scatter)
            totals = _summed(weights, parents)
            shares = weights / totals.clamp(min=TINY)[..., parents]
            levels.append(_Level(parents, shares, scatter * weights))
            variances = 1 / totals
        return levels

    def __call__(self, maps: Tensor) -> Tensor:
        means = [maps]
        for level in self._levels:
            means.append(_summed(level.shares * means[-1], level.parents))
        estimate = means.pop()
        for level in reversed(self._levels):
            estimate = torch.lerp(estimate[..., level.parents], means.pop(), level.trust)
        return estimate


class Template:
    """The linear filter from the best maps to the template t that their spectra are fitted with.

    Pixels that are not `trusted` are filled in from around them. The others are kept as they are
    unless the maps are `marginalised`. Detail within pixels is left out, since its prior makes it
    depend on the residual.
    """

    def __init__(self, equations: ComponentEquations, sky: Tensor, marginalised: bool) -> None:
        self.equations, trusted = equations, equations.trusted
        variances = equations.variances.where(trusted, torch.inf)
        self._shrink = Shrinkage(equations.map_space, equations.maps_in(sky), variances)
        self._kept = trusted & (not marginalised)

    def filled(self, sky: Tensor) -> Tensor:
        """The vector, changed only in the pixels that are not trusted."""
        return sky.where(self.equations.trusted, self(sky))

    def __call__(self, sky: Tensor) -> Tensor:
        maps = self.equations.maps_in(sky)
        return self.equations.from_maps(maps.where(self._kept, self._shrink(maps)))


def _summed(values: Tensor, parents: Tensor) -> Tensor:
    return values.new_zeros(*values.shape[:-1], int(parents[-1]) + 1).index_add_(
        -1, parents, values
    )
