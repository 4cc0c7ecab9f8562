"""The projection with its neighbours folded in, as the sweep kernel runs it."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import DTypeLike, NDArray
from torch import Tensor

from operators.base import LinearKernel, Operator
from operators.kernels.simd import LANES
from operators.kernels.sweep import Rows, sweep
from operators.kernels.threads import in_threads
from operators.peak_table import PeakTable
from operators.spaces import SkySpace, Space

# Entries handled together: few enough that their pixels stay in the first-level cache.
TILE_ENTRIES = 288
# Sums move to float64 after this many hits on the average pixel, so long scans lose no precision.
HITS_BETWEEN_FLUSHES = 1024


@dataclass(frozen=True, eq=False)
class Readout:
    """d[plane, detector, t] = Σ_band gain Σ_peak w (r_I I + r_P Q″), on each sub-band's sky."""

    table: PeakTable
    sky: SkySpace
    peak_weights: NDArray  # (sub-band, detector, peak): w
    response: NDArray  # (2, sub-band, detector): r_I, r_P
    plate: NDArray  # (sample, 2): cos 4φ, sin 4φ
    gains: NDArray  # (sub-band, detector)
    mixing: NDArray  # (sub-band, map): each sub-band's sky as a sum of maps
    planes: int  # consecutive sub-bands are added in this many groups

    def replace(self, **changes: Any) -> Self:
        return replace(self, **changes)

    def scaled(self, factor: NDArray) -> Self:
        """With its output multiplied by `factor`, which broadcasts over (plane, detector)."""
        by_plane = self.gains.reshape(self.planes, -1, self.gains.shape[-1])
        return self.replace(gains=(by_plane * factor[:, None]).reshape(self.gains.shape))

    def fed(self, factor: NDArray) -> Self:
        """With each of its maps multiplied by `factor`, whose size goes into the gains."""
        scale = np.abs(factor * (self.mixing != 0)).max(1, keepdims=True)
        mixing = np.divide(self.mixing * factor, scale, out=self.mixing.copy(), where=scale > 0)
        return self.replace(gains=self.gains * scale, mixing=mixing)

    def differs_only_in_gain(self, other: Self) -> bool:
        arrays = "peak_weights", "response", "plate", "mixing"
        return (
            self.table is other.table
            and (self.sky, self.planes) == (other.sky, other.planes)
            and all(np.array_equal(getattr(self, name), getattr(other, name)) for name in arrays)
        )

    @property
    def timeline_shape(self) -> tuple[int, int, int]:
        return self.planes, self.gains.shape[-1], len(self.plate)

    @cached_property
    def group_of_plane(self) -> tuple[int, NDArray]:
        """The most equal runs of maps such that no plane joins two, and each plane's run."""
        maps = self.mixing.shape[1]
        for groups in range(maps, 0, -1):
            if maps % groups == 0:
                seen = self.mixing.reshape(self.planes, -1, groups, maps // groups).any((1, 3))
                if (seen.sum(1) == 1).all():
                    break
        return groups, seen.argmax(1)

    def by_plane(self, dtype: DTypeLike) -> Iterator[tuple[slice, slice, Rows]]:
        """For each focal plane: its sub-bands, the maps of its group, and its kernel's rows."""
        table, (groups, group_of) = self.table, self.group_of_plane
        count, size = len(self.mixing) // self.planes, self.mixing.shape[1] // groups
        weights = self.peak_weights[:, None] * self.response.swapaxes(0, 1)[..., None]
        weights = weights.repeat(table.taps, axis=-1)
        for plane, group in enumerate(group_of):
            bands = slice(plane * count, (plane + 1) * count)
            maps = slice(group * size, (group + 1) * size)
            rows = Rows(
                pixels=table.index[bands],
                shares=table.shares[bands].astype(dtype, copy=False),
                pole=_aligned(table.rotations[:, :, 2], dtype),
                plate=_aligned(self.plate, dtype),
                basis=_aligned(table.basis[bands], dtype),
                weights=_aligned(weights[bands].reshape(count, 2, -1), dtype),
                mixing=_aligned(self.mixing[bands, maps], dtype),
                layers=np.unique(self.mixing[bands], axis=0, return_inverse=True)[1].ravel(),
                peaks=(0,) * weights.shape[-1],
            )
            yield bands, maps, rows

    def pixel_pairs(self) -> tuple[NDArray | slice, NDArray | slice]:
        """Positions of the same pixels in the sky's space and in the table."""
        if self.sky.pixels is None:
            return self.table.pixels, slice(None)
        if np.array_equal(self.sky.pixels, self.table.pixels):
            return slice(None), slice(None)
        in_table = self.table.position[self.sky.pixels]
        return np.flatnonzero(in_table >= 0), in_table[in_table >= 0]

    def run(
        self,
        sky: NDArray | None,
        timelines: NDArray | None,
        back: Self | None,
    ) -> NDArray:
        """One pass, for one sky (map, stokes, pixel) or set of timelines (plane, detector, sample).

        Reads `sky` if given, multiplies by `timelines` if given, and applies the transpose of
        `back` if given.
        """
        dtype = next(array.dtype for array in (sky, timelines) if array is not None)
        table, stokes = self.table, len(self.sky.stokes)
        in_sky, in_table = self.pixel_pairs()
        nothing = np.empty((0, 0), dtype)
        if back is None:
            out = timelines = np.empty(self.timeline_shape, dtype)
        else:
            out = np.zeros((self.sky.bands or 1, stokes, self.sky.axes["pixel"]), dtype)
        # Timelines are walked in order; without them the order is free, and chosen for the cache.
        samples = table.samples_by_place if timelines is None else table.samples

        for plane, (bands, maps, rows) in enumerate(self.by_plane(dtype)):
            # Gains near 1e-20 would underflow float32 when applied twice: take their size out.
            read, write, scale = nothing, nothing, 1.0
            if sky is not None:
                scale = 1.0 if back is None else _size(self.gains[bands])
                read = _aligned(self.gains[bands] / scale, dtype)
            if back is not None:
                write = _aligned(back.gains[bands] / _size(back.gains[bands]), dtype)
                scale *= _size(back.gains[bands])
            layers = rows.mixing[np.unique(rows.layers, return_index=True)[1]]
            cells = np.zeros((len(layers), len(table.pixels), 2, LANES), dtype)
            if sky is not None:
                mixed = np.einsum("lm,msp->lsp", layers, sky[maps][:, :, in_sky])
                cells[:, in_table, 0, :stokes] = mixed.swapaxes(1, 2)
            data = nothing if timelines is None else np.require(timelines[plane], dtype, ["C", "W"])
            sums = _sweep_in_threads(samples, rows, read, write, cells, data)
            if back is not None:
                out[maps][:, :, in_sky] += np.einsum(
                    "lm,lps->msp", scale * layers.astype(float), sums[:, in_table, :stokes]
                )
        return out


def _size(gains: NDArray) -> float:
    return float(np.abs(gains).max()) or 1.0


def _aligned(array: NDArray, dtype: DTypeLike) -> NDArray:
    """A contiguous copy that starts on a cache line, as torch's allocator arranges."""
    copy = torch.empty(array.shape, dtype=getattr(torch, np.dtype(dtype).name)).numpy()
    copy[...] = array
    return copy


def tile_scratch(rows: Rows) -> tuple[NDArray, NDArray]:
    """Space for the responses and the values of one tile of detectors."""
    bands, peaks, dtype = len(rows.layers), len(rows.peaks), rows.basis.dtype
    tile = max(16, TILE_ENTRIES // (bands * peaks) // 16 * 16)
    return _aligned(np.zeros((bands, tile * peaks * LANES)), dtype), np.empty(tile, dtype)


def between_flushes(samples: NDArray, rows: Rows, pixels: int) -> list[NDArray]:
    """Cut `samples` into the runs after which sums move to float64."""
    hits = len(samples) * len(rows.layers) * rows.pixels.shape[-1] / pixels
    return np.array_split(samples, min(len(samples), 1 + int(hits / HITS_BETWEEN_FLUSHES)))


def _sweep_in_threads(
    samples: NDArray, rows: Rows, read: NDArray, write: NDArray, cells: NDArray, timelines: NDArray
) -> Any:
    def work(own_samples: NDArray) -> NDArray:
        scratch = tile_scratch(rows)
        if not write.size:
            sweep(own_samples, rows, read, write, cells, timelines, *scratch)
            return np.zeros(0)
        own_cells, sums = _aligned(cells, cells.dtype), np.zeros(cells[:, :, 1].shape)
        for run in between_flushes(own_samples, rows, cells.shape[1]):
            sweep(run, rows, read, write, own_cells, timelines, *scratch)
            sums += own_cells[:, :, 1]
            own_cells[:, :, 1] = 0
        return sums

    return sum(in_threads(work, samples))


def _each(values: Tensor, source: Space, target: Space, shape: tuple, run: Any) -> Tensor:
    """Apply `run` to each member of a batch, seen as an array of the given shape."""
    batch = source.batch_of(values)
    results = [torch.from_numpy(run(member.numpy())) for member in values.reshape(-1, *shape)]
    stacked = results[0] if len(results) == 1 else torch.stack(results)
    return stacked.reshape(batch + target.shape)


class FusedProjection(Operator):
    """A run of operators from the sky to timelines, in one pass over the samples."""

    kind = "fused"

    def __init__(self, readout: Readout, output_space: Space) -> None:
        super().__init__(readout.sky, output_space)
        self.readout = readout

    def forward(self, values: Tensor) -> Tensor:
        return LinearKernel.apply(values, self._project, self._back_project)

    def adjoint(self, values: Tensor) -> Tensor:
        return LinearKernel.apply(values, self._back_project, self._project)

    def _project(self, sky: Tensor) -> Tensor:
        readout, shape = self.readout, _sky_shape(self.input_space)
        return _each(
            sky,
            self.input_space,
            self.output_space,
            shape,
            lambda one: readout.run(one, None, None),
        )

    def _back_project(self, timelines: Tensor) -> Tensor:
        readout, spaces = self.readout, (self.output_space, self.input_space)
        return _each(
            timelines, *spaces, readout.timeline_shape, lambda one: readout.run(None, one, readout)
        )


class FusedNormal(Operator):
    """backᵀ · diag(mask) · forth, in one pass and without forming the timelines."""

    kind = "fused"

    def __init__(self, forth: Readout, back: Readout, mask: NDArray | None = None) -> None:
        super().__init__(forth.sky)
        self.forth, self.back, self.mask = forth, back, mask

    def forward(self, values: Tensor) -> Tensor:
        return LinearKernel.apply(values, self._apply_once, self.T._apply_once)

    @property
    def T(self) -> "FusedNormal":
        return FusedNormal(self.back, self.forth, self.mask)

    def _apply_once(self, sky: Tensor) -> Tensor:
        space, shape = self.input_space, _sky_shape(self.input_space)
        return _each(
            sky, space, space, shape, lambda one: self.forth.run(one, self.mask, self.back)
        )


def _sky_shape(space: Space) -> tuple[int, ...]:
    return space.bands or 1, *space.shape[-2:]
