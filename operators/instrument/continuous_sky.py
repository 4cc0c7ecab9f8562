"""A sky that holds more than its maps: detail within each pixel, and a slope within each band."""

from dataclasses import dataclass

import numpy as np
import torch
from ducc0.healpix import Healpix_Base
from numpy.typing import NDArray
from torch import Tensor

from operators.core.base import Operator, constant
from operators.core.sequential import Sequential
from operators.core.spaces import SkySpace
from operators.instrument.interpolation import SmoothInterpolation, children_of, with_neighbours
from operators.instrument.regrouping import Embedding


def places_in_pixel(side: int) -> NDArray:
    """(xy, child): where the side² NESTED children of a pixel lie, in children's widths."""
    return Healpix_Base(side, "NEST").pix2xyf(np.arange(side**2))[:, :2].T


def pixel_modes(side: int) -> NDArray:
    """(mode, child): orthogonal cosine patterns within a pixel, of RMS one. The first is flat."""
    waves = np.cos(np.pi / side * np.outer(np.arange(side), np.arange(side) + 0.5))
    waves[1:] *= np.sqrt(2)
    x, y = places_in_pixel(side)
    return (waves[:, None, x] * waves[None, :, y]).reshape(side**2, -1)


@dataclass(frozen=True, eq=False)
class SkyBasis:
    """The unknowns of a sky, as (mode × field, stokes, pixel) on the pixels of its `maps`.

    The *fields* are the maps, each followed by its slope in frequency if it has one. Mode 0 is a
    field's average over the pixel, and the others are its detail down to `detail_nside`.
    """

    maps: SkySpace
    detail_nside: int
    grid_nside: int  # of the pixels that P reads
    #: (mode, field, stokes): the RMS expected of each unknown, and infinity for the maps.
    sigma: NDArray
    #: (field, field): the fields' details in terms of unknowns that are independent.
    detail_mixing: NDArray

    @property
    def fields(self) -> SkySpace:
        return self.maps.replace(bands=self.maps.bands and self.sigma.shape[1])

    @property
    def unknowns(self) -> SkySpace:
        return self.maps.replace(bands=self.sigma[..., 0].size)

    @property
    def map_places(self) -> slice:
        """Where the maps lie along the first axis of the unknowns, and of the fields."""
        fields = self.sigma.shape[1]
        return slice(0, fields, fields // (self.maps.bands or 1))


class MapsOfUnknowns(Operator):
    """The maps among the unknowns on some RING `pixels`. Its adjoint sets the others to zero."""

    symbol = "R"

    def __init__(self, basis: SkyBasis, pixels: NDArray | None = None) -> None:
        super().__init__(basis.unknowns.replace(pixels=pixels), basis.maps.replace(pixels=pixels))
        self.places = basis.map_places

    def forward(self, values: Tensor) -> Tensor:
        shape = self.input_space.batch_of(values) + self.output_space.shape
        return values[..., self.places, :, :].reshape(shape)

    def adjoint(self, values: Tensor) -> Tensor:
        batch = self.output_space.batch_of(values)
        unknowns = values.new_zeros(batch + self.input_space.shape)
        unknowns[..., self.places, :, :] = values.reshape(*batch, -1, *values.shape[-2:])
        return unknowns


class PixelDetail(Operator):
    """The fields at `detail_nside`, as Σ mode · unknown within each of the NESTED `pixels`."""

    symbol = "V"
    input_space: SkySpace
    output_space: SkySpace
    modes: Tensor
    mixing: Tensor

    def __init__(self, basis: SkyBasis, pixels: NDArray) -> None:
        nside = basis.maps.nside
        super().__init__(
            children_of(basis.unknowns, nside, pixels),
            children_of(basis.fields, basis.detail_nside, pixels),
        )
        modes = pixel_modes(basis.detail_nside // nside)
        mixing = np.tile(basis.detail_mixing, (len(modes), 1, 1))
        mixing[0] = np.eye(mixing.shape[1])
        self.register_buffer("modes", constant(modes), persistent=False)
        self.register_buffer("mixing", constant(mixing), persistent=False)

    def forward(self, values: Tensor) -> Tensor:
        unknowns = values.reshape(-1, *self.mixing.shape[:2], values.shape[-2:].numel())
        mixed = (self.mixing.to(values.dtype) @ unknowns).flatten(2)
        children = mixed.mT @ self.modes.to(values.dtype)
        return children.reshape(self.input_space.batch_of(values) + self.output_space.shape)

    def adjoint(self, values: Tensor) -> Tensor:
        batch = self.output_space.batch_of(values)
        children = values.reshape(int(np.prod(batch)), -1, len(self.modes))
        mixed = (self.modes.to(values.dtype) @ children.mT).unflatten(2, (self.mixing.shape[1], -1))
        return (self.mixing.to(values.dtype).mT @ mixed).reshape(batch + self.input_space.shape)


class ContinuousSky(Operator):
    """C: from the unknowns of a `basis` to its fields on the grid, near the RING pixels `seen`.

    The fields are put together at `detail_nside` and interpolated smoothly from there, so that the
    average of a map's field over each pixel is that map. A `margin` leaves room for peaks to move.
    """

    symbol = "C"
    input_space: SkySpace
    output_space: SkySpace

    def __init__(self, basis: SkyBasis, seen: NDArray, margin: bool = False) -> None:
        nside, detail, grid = basis.maps.nside, basis.detail_nside, basis.grid_nside
        super().__init__(basis.unknowns, basis.fields.replace(nside=grid))
        self.basis = basis
        needed = read = np.unique(
            Healpix_Base(grid, "NEST").ring2nest(seen) // (grid // detail) ** 2
        )
        if margin:
            needed = read = np.unique(with_neighbours(Healpix_Base(detail, "NEST"), read))
        for _ in range(2 * (grid > detail)):
            needed = np.unique(with_neighbours(Healpix_Base(detail, "NEST"), needed))
        steps: list = [PixelDetail(basis, np.unique(needed // (detail // nside) ** 2))]
        if grid > detail:
            steps.append(SmoothInterpolation(steps[0].output_space, grid, read))
        #: Places the unknowns that matter on the whole sky.
        self.embedding = Embedding(self.input_space, steps[0].input_space.pixels)
        #: What is done to those unknowns, in turn.
        self.steps = torch.nn.ModuleList(
            [*steps, Embedding(self.output_space, steps[-1].output_space.pixels)]
        )

    def stages(self) -> list[Operator]:
        return [self.embedding.T, *self.steps]

    def forward(self, values: Tensor) -> Tensor:
        for stage in self.stages():
            values = stage(values)
        return values

    def adjoint(self, values: Tensor) -> Tensor:
        for stage in reversed(self.stages()):
            values = stage.adjoint(values)
        return values

    def extra_repr(self) -> str:
        basis = self.basis
        return f"detail to nside {basis.detail_nside}, read at nside {basis.grid_nside}"


def from_maps_alone(chain: Operator) -> Sequential:
    """The chain for a sky with no detail and no slope, if it starts with `ContinuousSky`."""
    first = next(iter(members := Sequential(chain)))
    if isinstance(first, ContinuousSky):
        return Sequential(MapsOfUnknowns(first.basis).T, members)
    return chain if isinstance(chain, Sequential) else members
