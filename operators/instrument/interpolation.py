"""From a smooth sky's averages over pixels to its values on a finer grid."""

from functools import lru_cache, partial
from typing import NamedTuple

import numpy as np
import torch
from ducc0.healpix import Healpix_Base
from numpy.typing import NDArray
from torch import Tensor

from operators.backends.cpu.stencils import gather_from_children, spread_to_children
from operators.backends.cpu.threads import in_threads
from operators.core.base import LinearKernel, Operator
from operators.core.spaces import SkySpace, SpaceError

STENCIL = 21  # pixels that an interpolated value is taken from: five by five, less the corners
# The sky's correlation is taken as a sum of Gaussians with these variances, in pixel areas. That
# suits a scale-free sky under a beam with a FWHM of 1 to 2 pixels.
CORRELATION_VARIANCES = (1.0, 3.4, 17.0)
NUGGET = 1e-3  # the variance of what is not smooth, relative to each Gaussian's
TILE_PIXELS = 256  # consecutive NESTED pixels, whose stencils are worked out and kept together


def transport(sources: NDArray, targets: NDArray) -> NDArray:
    """The phase that carries Q + iU along the great circle between unit vectors (..., xyz)."""

    def basis(vectors: NDArray) -> NDArray:
        x, y, z = np.moveaxis(vectors, -1, 0)
        return np.stack([x * z - 1j * y, y * z + 1j * x, -(x * x + y * y)], -1)  # ∝ e_θ + i e_φ

    overlap = (basis(sources).conj() * basis(targets)).sum(-1)
    return (overlap / np.abs(overlap)) ** 2


def with_neighbours(grid: Healpix_Base, pixels: NDArray) -> NDArray:
    """Each pixel and the eight around it, along a new axis. It stands in for a missing eighth."""
    around = grid.neighbors(pixels)
    return np.concatenate([pixels[..., None], np.where(around < 0, pixels[..., None], around)], -1)


class Stencils(NamedTuple):
    """For some pixels, each of which has several children on the finer grid."""

    sources: NDArray  # (pixel, source): NESTED numbers, the pixel's own first
    weights: NDArray  # (pixel, child, source)
    inward: NDArray  # (pixel, source): the `transport` from each source to the pixel
    outward: NDArray  # (pixel, child): and from there to each child


def _correlation(first: Tensor, second: Tensor, blur: float) -> Tensor:
    """Between places in pixel widths, where averaging over both has added the variance `blur`."""
    squares = torch.cdist(first, second).square_()
    total = squares * -0.1  # the largest scales, which are plain gradients here
    for variance in CORRELATION_VARIANCES:
        total.add_((squares / (-2 * (variance + blur))).exp_(), alpha=variance / (variance + blur))
    return total


@lru_cache(maxsize=4096)
def _stencils_of_tile(nside: int, finer: int, tile: int) -> Stencils:
    """Ordinary kriging, on the true places of the pixels, so it holds across faces and poles."""
    grid, children = Healpix_Base(nside, "NEST"), (finer // nside) ** 2
    pixels = np.arange(tile * TILE_PIXELS, min((tile + 1) * TILE_PIXELS, grid.npix()))
    near = np.sort(with_neighbours(grid, with_neighbours(grid, pixels)).reshape(len(pixels), -1))
    repeated = np.diff(near, prepend=-1) == 0
    near = np.take_along_axis(near, np.argsort(repeated, kind="stable")[:, :25], 1)
    centres = grid.pix2vec(pixels)[:, None]
    distances = np.square(grid.pix2vec(near) - centres).sum(-1)
    distances[np.sort(repeated)[:, :25]] = np.inf
    sources = np.take_along_axis(near, distances.round(12).argsort(kind="stable")[:, :STENCIL], 1)

    known = grid.pix2vec(sources)
    wanted = Healpix_Base(finer, "NEST").pix2vec(pixels[:, None] * children + np.arange(children))
    width = np.sqrt(np.pi / 3) / nside
    here, there = (torch.from_numpy((x - centres) / width) for x in (known, wanted))
    # The last row and column make the weights add up to one.
    among = torch.nn.functional.pad(_correlation(here, here, 2 / 12), (0, 1, 0, 1), value=1)
    among += NUGGET * torch.eye(STENCIL + 1)
    among[:, -1, -1] = 0
    toward = _correlation(here, there, (1 + 1 / children) / 12)
    weights = torch.linalg.solve(among, torch.nn.functional.pad(toward, (0, 0, 0, 1), value=1))
    weights = (weights - weights.mean(-1, keepdim=True))[:, :STENCIL].mT.numpy()
    weights[..., 0] += 1 - weights.sum(-1)
    phases = transport(known, centres), transport(centres, wanted)
    return Stencils(
        sources, weights.astype(np.float32, "C"), *(x.astype(np.complex64) for x in phases)
    )


def stencils_of(nside: int, finer: int, pixels: NDArray) -> Stencils:
    """For NESTED `pixels` in rising order."""
    tiles, places = np.divmod(pixels, TILE_PIXELS)
    numbers, starts = np.unique(tiles, return_index=True)
    parts = [
        [array[own] for array in _stencils_of_tile(nside, finer, tile)]
        for tile, own in zip(numbers.tolist(), np.split(places, starts[1:]), strict=True)
    ]
    return Stencils(*map(np.concatenate, zip(*parts, strict=True)))


class SmoothInterpolation(Operator):
    """child = Σ weight · pixel over the nearest pixels, from a sky's pixels to a `finer` nside.

    The children of a pixel average to its value. Q and U are carried between the pixels' bases by
    parallel transport. It gives the children of the NESTED `pixels`, whose neighbours within two
    steps must be in `space`.
    """

    symbol = "K"
    input_space: SkySpace
    output_space: SkySpace

    def __init__(self, space: SkySpace, finer: int, pixels: NDArray) -> None:
        stencils = stencils_of(space.nside, finer, pixels)
        position = np.full(12 * space.nside**2, -1, np.int32)
        held = Healpix_Base(space.nside, "NEST").ring2nest(space.pixel_numbers)
        position[held] = np.arange(len(held))
        sources = position[stencils.sources]
        if (sources < 0).any():
            raise SpaceError(f"{space} lacks some neighbours of the pixels to interpolate")
        super().__init__(space, children_of(space, finer, pixels))
        self.stencils = stencils._replace(sources=sources.view(np.uint32))

    def forward(self, values: Tensor) -> Tensor:
        return LinearKernel.apply(values, partial(self._run, False), partial(self._run, True))

    def adjoint(self, values: Tensor) -> Tensor:
        return LinearKernel.apply(values, partial(self._run, True), partial(self._run, False))

    def _run(self, transposed: bool, values: Tensor) -> Tensor:
        given = values.reshape(-1, *values.shape[-2:]).contiguous().numpy(force=True)
        space = self.input_space if transposed else self.output_space
        out = np.zeros((*given.shape[:2], space.shape[-1]), given.dtype)

        def work(numbers: NDArray) -> None:
            scratch = np.empty(
                (self.stencils.weights.shape[1 if transposed else 2], 3), given.dtype
            )
            if transposed:
                gather_from_children(numbers, self.stencils, out, given, scratch)
            else:
                spread_to_children(numbers, self.stencils, given, out, scratch)

        in_threads(work, np.arange(len(given)))
        return torch.from_numpy(out).reshape(*values.shape[:-1], -1).to(values.device)

    def extra_repr(self) -> str:
        return f"nside {self.input_space.nside} to {self.output_space.nside}"


def children_of(space: SkySpace, finer: int, pixels: NDArray) -> SkySpace:
    """The pixels of nside `finer` within NESTED `pixels` of a space's nside, in their order."""
    count = (finer // space.nside) ** 2
    nested = (pixels[:, None] * count + np.arange(count)).ravel()
    return space.replace(nside=finer, pixels=Healpix_Base(finer, "NEST").nest2ring(nested))
