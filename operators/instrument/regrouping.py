"""Operators that move values between pixels, and between bands."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from operators.core.base import Operator, constant
from operators.core.spaces import SkySpace, SpaceError, TimelineSpace


class Embedding(Operator):
    """E: place values on the listed RING `pixels` into `space`, with zero elsewhere."""

    symbol = "E"
    input_space: SkySpace
    output_space: SkySpace
    positions: Tensor

    def __init__(self, space: SkySpace, pixels: Any) -> None:
        pixels = np.array(pixels)
        if pixels.dtype == bool:
            pixels = np.flatnonzero(pixels)
        position = np.full(12 * space.nside**2, -1)
        position[space.pixel_numbers] = np.arange(space.axes["pixel"])
        in_range = pixels.size and pixels.min() >= 0 and pixels.max() < len(position)
        if not in_range or (position[pixels] < 0).any() or np.bincount(pixels).max() > 1:
            raise SpaceError(f"pixels must be distinct RING numbers within {space}")
        super().__init__(space.replace(pixels=pixels), space)
        self.register_buffer("positions", torch.from_numpy(position[pixels]), persistent=False)

    def forward(self, values: Tensor) -> Tensor:
        sky = values.new_zeros(*values.shape[:-1], self.output_space.axes["pixel"])
        return sky.index_copy(-1, self.positions, values)

    def adjoint(self, values: Tensor) -> Tensor:
        return values.index_select(-1, self.positions)


class SubBands(Operator):
    """S: each sub-band's sky is Σ mixing[sub-band, map] · map."""

    symbol = "S"
    mixing: Tensor

    def __init__(self, space: SkySpace, mixing: Any) -> None:
        mixing = constant(mixing)
        if mixing.shape[1:] != (space.bands,) or torch.linalg.matrix_rank(mixing) < len(mixing.T):
            raise SpaceError(
                f"the mixing must be (sub-band, map) and tell apart the maps of {space}"
            )
        super().__init__(space, space.replace(bands=len(mixing)))
        self.register_buffer("mixing", mixing)

    def forward(self, values: Tensor) -> Tensor:
        return mix_bands(self.mixing, values)

    def adjoint(self, values: Tensor) -> Tensor:
        return mix_bands(self.mixing.T, values)


def mix_bands(matrix: Tensor, skies: Tensor) -> Tensor:
    return torch.einsum("ab,...bsp->...asp", matrix.to(skies.dtype), skies)


class BandSum(Operator):
    """Sum: add the power of the consecutive sub-bands on each of `planes` focal planes."""

    symbol = "Sum"

    def __init__(self, space: TimelineSpace, planes: int) -> None:
        if not space.bands or space.bands % planes or space.stokes:
            raise SpaceError(f"{space} cannot be added onto {planes} focal planes")
        super().__init__(space, space.replace(bands=planes))
        self.copies = space.bands // planes

    def forward(self, values: Tensor) -> Tensor:
        return values.unflatten(-3, (-1, self.copies)).sum(-3)

    def adjoint(self, values: Tensor) -> Tensor:
        return values.repeat_interleave(self.copies, dim=-3)
