"""The data as functions of each channel's sky. A channel is a sub-band, or an external map."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from inverses.solvers.map_equations import MapEquations
from inverses.solvers.map_term import MapTerm
from inverses.solvers.normal import Data, visit
from inverses.solvers.terms import Chunks


@dataclass(frozen=True, eq=False)
class ExternalMaps:
    """Maps with white noise, and their `weights` 1/σ², both as (map, stokes, pixel).

    With `free_offsets`, each one's mean in I is marginalised. A pixel is the average of so many
    consecutive `children` of a channel's sky.
    """

    skies: Tensor
    weights: Tensor
    free_offsets: bool = False
    children: int = 1

    def __len__(self) -> int:
        return len(self.skies)

    def averages(self, skies: Tensor) -> Tensor:
        return skies.unflatten(-1, (self.skies.shape[-1], self.children)).mean(-1)

    def spread(self, maps: Tensor) -> Tensor:
        """The transpose of `averages`."""
        return maps.repeat_interleave(self.children, -1) / self.children

    def weigh(self, maps: Tensor) -> Tensor:
        """N⁻¹ times maps."""
        weighted = self.weights * maps
        if self.free_offsets:
            weights = self.weights[:, 0]
            offsets = weighted[..., 0, :].sum(-1, keepdim=True) / weights.sum(-1, keepdim=True)
            weighted[..., 0, :] -= weights * offsets.nan_to_num(0)
        return weighted

    def pixel_chi_squared(self, skies: Tensor) -> Tensor:
        """What each value adds to χ², for these skies of their channels."""
        return (self.weigh(self.skies - self.averages(skies)).square() / self.weights).nan_to_num(0)

    def halves(self) -> list["ExternalMaps"]:
        """Two versions with independent noise of twice the variance, whose mean is the original."""
        generator = torch.Generator().manual_seed(0)
        noise = torch.randn(self.skies.shape, generator=generator, dtype=torch.float64)
        noise *= self.weights.rsqrt().nan_to_num(posinf=0)
        skies = self.skies + noise, self.skies - noise
        return [replace(self, skies=x, weights=self.weights / 2) for x in skies]


class Channels(MapEquations):
    """χ² = (d − H s)ᵀW (d − H s) + (m − s)ᵀN⁻¹(m − s), for the skies s of all channels.

    Its terms' chains start from the sub-bands, whose skies are followed by those of the `external`
    maps m. It is never solved as it stands: a `Mixing` ties the channels together.
    """

    def __init__(self, chunks: Chunks, pixels: NDArray, data: Data, external: ExternalMaps) -> None:
        super().__init__(chunks, precision=torch.float32, pixels=pixels)
        self.data, self.external = data, external

    _zero_level = None  # it is the components' equations that hold theirs

    @cached_property
    def unknowns(self) -> NDArray:
        return np.zeros(self.groups)

    def split(self, skies: Tensor) -> tuple[Tensor, ...]:
        """Those of the sub-bands, and those of the external maps."""
        return skies.split([self.space.shape[0], len(self.external)], -3)

    def weigh(self, skies: Tensor) -> Tensor:
        """Half the Hessian of χ² times skies, in one pass over the samples."""
        (own, others), external = self.split(skies), self.external
        return torch.cat(
            [self(own), external.spread(external.weigh(external.averages(others)))], -3
        )

    def pull(self, skies: Tensor | None) -> tuple[Tensor, float]:
        """−½ dχ²/ds and χ², from one reading of the data. None is an empty sky."""
        own, others = (None, None) if skies is None else self.split(skies)

        def project(_: int, term: MapTerm, values: Tensor) -> tuple:
            if own is not None:
                values = values - term.observe(self.part_for(term, own))
            return *term.project_back(values, torch.float32), self.places(term)

        total: Any = 0
        chi_squared = 0.0
        for _, _, (part, power, places) in visit([self], self.data, project):
            total, chi_squared = self.added(total, part, places), chi_squared + float(power)
        misses = self.external.skies - (0 if others is None else self.external.averages(others))
        weighted = self.external.weigh(misses)
        chi_squared = self.total(chi_squared) + (weighted * misses).sum().item()
        return torch.cat([self.total(total), self.external.spread(weighted)]), chi_squared
