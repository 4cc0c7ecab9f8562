"""From the components of the sky to what each channel sees of them, under its own beam."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from operators.core.base import LinearKernel, Operator, constant
from operators.core.harmonics import Harmonics
from operators.core.spaces import SkySpace, SpaceError
from operators.instrument.regrouping import mix_bands


class Mixing(Operator):
    """Mix: each channel's sky is Σ matrix[region, channel, component] · component.

    A channel is a sub-band or another instrument's band. `regions` gives each pixel's region, and
    without it the `matrix` is (channel, component) and serves the whole sky.
    """

    symbol = "Mix"
    input_space: SkySpace
    matrix: Tensor

    def __init__(self, space: SkySpace, matrix: Any, regions: NDArray | None = None) -> None:
        matrix, pixels = constant(matrix), space.axes["pixel"]
        if regions is None:
            matrix, regions = matrix[None], np.zeros(pixels, int)
        if matrix.ndim != 3 or matrix.shape[-1] != space.bands:
            raise SpaceError(f"the mixing must end in (channel, component) for {space}")
        if regions.shape != (pixels,) or not 0 <= regions.min() <= regions.max() < len(matrix):
            raise SpaceError(f"each pixel of {space} needs one of the {len(matrix)} regions")
        super().__init__(space, space.replace(bands=matrix.shape[1]))
        self.register_buffer("matrix", matrix)
        self.regions = regions
        # In NESTED order a coarse pixel is one run of pixels.
        starts = np.flatnonzero(np.diff(regions, prepend=-1))
        self._owners, self._lengths = regions[starts], np.diff(starts, append=pixels).tolist()

    def by_region(self, matrix: Tensor, values: Tensor) -> Tensor:
        """Mix `values` by another matrix for each region."""
        runs = zip(self._owners, values.split(self._lengths, -1), strict=True)
        parts = [mix_bands(matrix[region], run) for region, run in runs]
        return parts[0] if len(parts) == 1 else torch.cat(parts, -1)

    def forward(self, values: Tensor) -> Tensor:
        return self.by_region(self.matrix, values)

    def adjoint(self, values: Tensor) -> Tensor:
        return self.by_region(self.matrix.mT, values)

    def gradient(self, channels: Tensor, components: Tensor) -> Tensor:
        """That of channelsᵀ Mix components with respect to the `matrix`."""
        total = torch.zeros_like(self.matrix)
        splits = (values.split(self._lengths, -1) for values in (channels, components))
        for region, left, right in zip(self._owners, *splits, strict=True):
            total[region] += left.flatten(1) @ right.flatten(1).T
        return total


class BeamModes(Operator):
    """Gm: each map, followed by its versions under `filters` (filter, ℓ) that are zero at ℓ = 0.

    Any number of similar beams are sums of these few modes, so `Mixing` can then give each channel
    its own. The filters read and write only the pixels that are `inside`, and take I to stay level
    beyond them.
    """

    symbol = "Gm"
    input_space: SkySpace

    def __init__(self, space: SkySpace, filters: NDArray, inside: Any = True) -> None:
        super().__init__(space, space.replace(bands=(space.bands or 1) * (1 + len(filters))))
        self.harmonics, self.inside = Harmonics(space, filters.shape[1] - 1), inside
        # Each keeps its last value beyond the greatest ℓ, since a step there would ring and alias.
        self.filters = (filters - filters[:, -1:]).astype(np.float32)[:, self.harmonics.ell]
        uniform = np.ones((1, space.axes["pixel"]))
        #: (filter, stokes, pixel): the part of each that acts within a pixel.
        self.local = np.tile(filters[:, -1:, None], (1, *space.shape[-2:])) * inside
        self.local[:, :1] = -self._filtered(uniform)

    def _filtered(self, maps: NDArray) -> NDArray:
        filtered = np.empty((len(self.filters), *maps.shape), maps.dtype)
        alm = self.harmonics.analyse(maps * self.inside) if len(filtered) else 0
        for out, response in zip(filtered, self.filters, strict=True):
            out[...] = self.harmonics.synthesise(alm * response) * self.inside
        return filtered

    def _spread(self, values: Tensor) -> Tensor:
        maps = values.reshape(-1, self.input_space.bands or 1, *values.shape[-2:]).numpy()
        filtered = self._filtered(maps)
        filtered += self.local[:, None, None] * maps
        modes = torch.from_numpy(np.concatenate([maps, *filtered], 1))
        return modes.reshape(self.input_space.batch_of(values) + self.output_space.shape)

    def _gather(self, values: Tensor) -> Tensor:
        shape = -1, 1 + len(self.filters), self.input_space.bands or 1, *values.shape[-2:]
        plain, *others = values.reshape(shape).numpy().swapaxes(0, 1)
        maps, harmonics = plain.copy(), self.harmonics
        if others:
            pairs = zip(others, self.filters, strict=True)
            alm: Any = sum(harmonics.analyse(x * self.inside) * response for x, response in pairs)
            maps += harmonics.synthesise(alm) * self.inside
        for mode, local in zip(others, self.local, strict=True):
            maps += local * mode
        batch = self.output_space.batch_of(values)
        return torch.from_numpy(maps).reshape(batch + self.input_space.shape)

    def forward(self, values: Tensor) -> Tensor:
        return LinearKernel.apply(values, self._spread, self._gather)

    def adjoint(self, values: Tensor) -> Tensor:
        return LinearKernel.apply(values, self._gather, self._spread)
