"""The projection with its neighbours folded in, as the sweep kernel runs it."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import DTypeLike, NDArray
from torch import Tensor

from operators.backends.cpu.sweep import Rows
from operators.backends.passes import Pass, aligned_zeros, goes_by_runs
from operators.core.base import LinearKernel, Operator
from operators.core.spaces import SkySpace, Space
from operators.instrument.peak_table import PeakTable
from operators.instrument.regrouping import mix_bands


@dataclass(frozen=True, eq=False)
class FusedPointing:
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

    def by_plane(
        self, dtype: DTypeLike, indexed: bool = True
    ) -> Iterator[tuple[slice, slice, Rows]]:
        """For each focal plane: its sub-bands, the maps of its group, and its kernel's rows."""
        table, (groups, group_of) = self.table, self.group_of_plane
        count, size = len(self.mixing) // self.planes, self.mixing.shape[1] // groups
        weights = self.peak_weights[:, None] * self.response.swapaxes(0, 1)[..., None]
        weights = weights.repeat(table.taps, axis=-1)
        for plane, group in enumerate(group_of):
            bands = slice(plane * count, (plane + 1) * count)
            maps = slice(group * size, (group + 1) * size)
            rows = Rows(
                pixels=table.index[bands]
                if indexed
                else np.empty((0, 0, table.shape[2]), np.uint32),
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

    def run(self, skies: Tensor | None, timelines: Tensor | None, back: Self | None) -> Tensor:
        """One pass, for skies (member, map, stokes, pixel) or timelines (member, plane, …).

        Reads `skies` if given, and applies the transpose of `back` if given. With both, `timelines`
        may be one mask for all members, with an axis of one in place of the detectors if it can.
        """
        given = next(values for values in (skies, timelines) if values is not None)
        members, dtype, stokes = len(given), given.numpy().dtype, len(self.sky.stokes)
        in_sky, in_table = self.pixel_pairs()
        nothing = np.empty((0, 0), dtype)
        if back is None:
            out = timelines = torch.from_numpy(np.empty((members, *self.timeline_shape), dtype))
        else:
            out = given.new_zeros(members, *_sky_shape(self.sky))

        for plane, (bands, maps, rows) in enumerate(
            self.by_plane(dtype, not goes_by_runs(self.table))
        ):
            # Gains near 1e-20 would underflow float32 when applied twice: take their size out.
            read, write, scale = nothing, nothing, 1.0
            layers = rows.mixing[np.unique(rows.layers, return_index=True)[1]]
            mixed = None
            if skies is not None:
                scale = 1.0 if back is None else _size(self.gains[bands])
                read = _aligned(self.gains[bands] / scale, dtype)
                mixed = np.zeros((members, len(layers), stokes, len(self.table.pixels)), dtype)
                mixed[..., in_table] = _mix(layers, skies[:, maps][..., in_sky])
                mixed = mixed.swapaxes(2, 3)
            if back is not None:
                write = _aligned(back.gains[bands] / _size(back.gains[bands]), dtype)
                scale *= _size(back.gains[bands])
            data = None if timelines is None else timelines[:, plane].numpy()
            samples, data = self._visits(data, dtype, masks=skies is not None and back is not None)
            sums = Pass(self.table, plane, samples, rows, read, write).run(mixed, data)
            if sums is not None:
                added = torch.from_numpy(sums[..., :stokes]).mT[..., in_table].double()
                out[:, maps][..., in_sky] += _mix(scale * layers.T.astype(float), added).to(out)
        return out

    def _visits(
        self, data: NDArray | None, dtype: DTypeLike, masks: bool
    ) -> tuple[NDArray, NDArray]:
        """The samples to visit, and the timelines as the kernels take them."""
        by_place, nothing = self.table.samples_by_place, np.empty((1, 0, 0), dtype)
        if goes_by_runs(self.table):
            given = nothing if data is None else np.require(data, dtype, "C") if masks else data
            return self.table.samples, given
        # Without timelines to walk the order is free, and is chosen for the cache.
        if data is None:
            return by_place, nothing
        if not masks:
            return self.table.samples, data
        if data.shape[1] == 1 and np.isin(data, (0, 1)).all() and data.any():
            return by_place[data[0, 0, by_place] > 0], nothing
        whole = np.broadcast_to(data, (1, *self.timeline_shape[1:]))
        return self.table.samples, np.require(
            whole if data.shape[1] == 1 else data, dtype, ["C", "W"]
        )


def _mix(matrix: NDArray, skies: Tensor) -> Tensor:
    return skies * matrix.item() if matrix.size == 1 else mix_bands(torch.tensor(matrix), skies)


def _size(gains: NDArray) -> float:
    return float(np.abs(gains).max()) or 1.0


def _aligned(array: NDArray, dtype: DTypeLike) -> NDArray:
    copy = aligned_zeros(array.shape, dtype)
    copy[...] = array
    return copy


class FusedProjection(Operator):
    """A run of operators from the sky to timelines, in one pass over the samples."""

    kind = "fused"

    def __init__(self, pointing: FusedPointing, output_space: Space) -> None:
        super().__init__(pointing.sky, output_space)
        self.pointing = pointing

    def forward(self, values: Tensor) -> Tensor:
        return LinearKernel.apply(values, self._project, self._back_project)

    def adjoint(self, values: Tensor) -> Tensor:
        return LinearKernel.apply(values, self._back_project, self._project)

    def _project(self, skies: Tensor) -> Tensor:
        result = self.pointing.run(skies.reshape(-1, *_sky_shape(self.input_space)), None, None)
        return result.reshape(self.input_space.batch_of(skies) + self.output_space.shape)

    def _back_project(self, timelines: Tensor) -> Tensor:
        members = timelines.reshape(-1, *self.pointing.timeline_shape).contiguous()
        result = self.pointing.run(None, members, self.pointing)
        return result.reshape(self.output_space.batch_of(timelines) + self.input_space.shape)


class FusedNormal(Operator):
    """backᵀ · diag(mask) · forth, in one pass and without forming the timelines."""

    kind = "fused"

    def __init__(
        self, forth: FusedPointing, back: FusedPointing, mask: Tensor | None = None
    ) -> None:
        super().__init__(forth.sky)
        self.forth, self.back, self.mask = forth, back, mask

    def forward(self, values: Tensor) -> Tensor:
        return LinearKernel.apply(values, self._apply_once, self.T._apply_once)

    @property
    def T(self) -> "FusedNormal":
        return FusedNormal(self.back, self.forth, self.mask)

    def _apply_once(self, skies: Tensor) -> Tensor:
        members = skies.reshape(-1, *_sky_shape(self.input_space))
        mask = None if self.mask is None else self.mask[None]
        return self.forth.run(members, mask, self.back).reshape(skies.shape)


def _sky_shape(space: Space) -> tuple[int, ...]:
    return space.bands or 1, *space.shape[-2:]
