"""The projection with its neighbours folded in, and the operators that run it in one pass."""

from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import DTypeLike, NDArray
from torch import Tensor, nn

from operators.backends.cpu.driver import aligned_zeros, run_on_cpu, run_pairs, suits_pairs
from operators.backends.cpu.simd import BATCH_LANES
from operators.backends.devices import CPU, Backend, backend_for
from operators.backends.passes import Pass
from operators.backends.rows import Rows
from operators.core.base import LinearKernel, Operator
from operators.core.spaces import SkySpace, Space
from operators.instrument.peak_table import PeakTable
from operators.instrument.regrouping import mix_bands

CACHED_VALUES = 2**17
# These numbers of entries have kernels of their own. All others share one, which is compiled once.
UNROLLED_PEAKS = (9, 36)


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
    device: torch.device = CPU  # that of the operators that were folded in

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
        """Whether one kernel can serve both. Their skies may list different pixels."""
        arrays = "peak_weights", "response", "plate", "mixing"
        return (
            self.table is other.table
            and (self.sky.shape[:-1], self.planes) == (other.sky.shape[:-1], other.planes)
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

    def bands_of(self, plane: int) -> slice:
        """The sub-bands on a focal plane."""
        count = len(self.mixing) // self.planes
        return slice(plane * count, (plane + 1) * count)

    def maps_of(self, plane: int) -> slice:
        """The maps of a focal plane's group."""
        groups, group_of = self.group_of_plane
        size, group = self.mixing.shape[1] // groups, int(group_of[plane])
        return slice(group * size, (group + 1) * size)

    def rows(self, plane: int, dtype: DTypeLike) -> Rows:
        """A focal plane's rows, but for their `pixels`, which the table makes only if asked."""
        table, bands = self.table, self.bands_of(plane)
        weights = self.peak_weights[bands, None] * self.response.swapaxes(0, 1)[bands, ..., None]
        weights = weights.repeat(table.taps, axis=-1)
        peaks = weights.shape[-1]
        return Rows(
            pixels=np.empty((0, 0, 0), np.uint32),
            shares=table.shares[bands],
            pole=_aligned(table.rotations[:, :, 2], dtype),
            plate=_aligned(self.plate, dtype),
            basis=_aligned(table.basis[bands], dtype, BATCH_LANES),
            weights=_aligned(weights.reshape(len(weights), 2, -1), dtype, BATCH_LANES),
            mixing=_aligned(self.mixing[bands, self.maps_of(plane)], dtype),
            layers=np.unique(self.mixing[bands], axis=0, return_inverse=True)[1].ravel(),
            peaks=(0,) * peaks if peaks in UNROLLED_PEAKS else np.empty(peaks, np.uint8),
        )

    def pixel_pairs(self) -> tuple[NDArray | slice, NDArray | slice]:
        """Positions of the same pixels in the sky's space and in the table."""
        if self.sky.pixels is None:
            return self.table.pixels, slice(None)
        if np.array_equal(self.sky.pixels, self.table.pixels):
            return slice(None), slice(None)
        in_table = self.table.position[self.sky.pixels]
        return np.flatnonzero(in_table >= 0), in_table[in_table >= 0]


def _aligned(array: NDArray, dtype: DTypeLike, padding: int = 0) -> NDArray:
    """A copy that starts on a cache line, with so many zeros after each row."""
    copy = aligned_zeros((*array.shape[:-1], array.shape[-1] + padding), dtype)
    copy[..., : array.shape[-1]] = array
    return copy


class _SeenPixels(nn.Module):
    """Moves values between the pixels of a pointing's sky and those of its table."""

    in_sky: Tensor | None
    in_table: Tensor | None

    def __init__(self, pointing: FusedPointing) -> None:
        super().__init__()
        self.sky_size, self.table_size = pointing.sky.shape[-1], len(pointing.table.pixels)
        for name, places in zip(("in_sky", "in_table"), pointing.pixel_pairs(), strict=True):
            listed = None if isinstance(places, slice) else torch.from_numpy(places).long()
            self.register_buffer(name, listed, persistent=False)

    def to_table(self, values: Tensor) -> Tensor:
        return _moved(values, self.in_sky, self.in_table, self.table_size)

    def to_sky(self, values: Tensor) -> Tensor:
        return _moved(values, self.in_table, self.in_sky, self.sky_size)


def _moved(values: Tensor, source: Tensor | None, target: Tensor | None, size: int) -> Tensor:
    """out[..., target] = values[..., source] and zero elsewhere, where None is every pixel."""
    rows = values.flatten(0, -2)
    rows = rows if source is None else rows.index_select(1, source)
    rows = rows if target is None else _zeros(rows, len(rows), size).index_copy_(1, target, rows)
    return rows.unflatten(0, values.shape[:-1])


class CompiledPointing(nn.Module):
    """backᵀ · diag(mask) · forth in one precision, with every array ready for the kernels.

    Without `forth` it takes timelines, and without `back` it gives them. `mask` is (focal plane,
    detector, sample), with an axis of one in place of the detectors if it can.
    """

    def __init__(
        self,
        forth: FusedPointing | None,
        back: FusedPointing | None,
        mask: Tensor | None,
        dtype: torch.dtype,
    ) -> None:
        super().__init__()
        self.pointing = pointing = next(side for side in (forth, back) if side)
        self.source, self.target = (side and _SeenPixels(side) for side in (forth, back))
        self.passes: Any = nn.ModuleList()
        self.scales = []
        for plane in range(pointing.planes):
            bands = pointing.bands_of(plane)
            read, write = (side.gains[bands] if side else None for side in (forth, back))
            # Gains near 1e-20 would underflow float32 when applied twice: take their size out.
            scale = 1.0
            if write is not None:
                write, scale = write / _size(write), _size(write)
                if read is not None:
                    read, scale = read / _size(read), scale * _size(read)
            rows = pointing.rows(plane, np.float32 if dtype == torch.float32 else np.float64)
            own_mask = None if mask is None else mask[plane]
            self.passes.append(Pass(pointing.table, bands, rows, read, write, own_mask))
            self.scales.append(scale)

    @property
    def dtype(self) -> torch.dtype:
        return self.passes[0].basis.dtype

    def forward(self, values: Tensor, backend: Backend) -> Tensor:
        """From and to skies (member, map, stokes, pixel) or timelines (member, plane, …)."""
        pointing, stokes = self.pointing, len(self.pointing.sky.stokes)
        if any(buffer.device != backend.device for buffer in self.buffers()):
            self.to(backend.device)
        values = values.to(backend.device)
        skies = self.source.to_table(values) if self.source else None
        timelines = None if self.source else values.contiguous()
        if self.target:
            maps, pixels = pointing.mixing.shape[1], len(pointing.table.pixels)
            out = _zeros(values, len(values), maps, stokes, pixels)
        else:
            out = timelines = _zeros(values, len(values), *pointing.timeline_shape)

        for plane, (pass_, scale) in enumerate(zip(self.passes, self.scales, strict=True)):
            own, mixing = pointing.maps_of(plane), pass_.layer_mixing
            run = backend.run
            if run is run_on_cpu and suits_pairs(pass_, len(values)):
                run, mixing = run_pairs, torch.eye(2)
            layers = None if skies is None else _mix(mixing, skies[:, own])
            sums = run(pass_, layers, None if timelines is None else timelines[:, plane])
            if sums is not None:
                _add_mixed(out[:, own], scale * mixing.T.double(), sums[:, :, :stokes])
        return self.target.to_sky(out) if self.target else out


def _mix(matrix: Tensor, skies: Tensor) -> Tensor:
    return skies * matrix if matrix.numel() == 1 else mix_bands(matrix, skies)


def _add_mixed(out: Tensor, matrix: Tensor, sums: Tensor) -> None:
    """out += matrix · sums, in float64.

    The kernels lay their sums out by pixel, so the CPU takes as many at a time as its cache holds.
    """
    pixels = max(CACHED_VALUES // sums[..., 0].numel(), 1) if sums.is_cpu else sums.shape[-1]
    for target, source in zip(out.split(pixels, -1), sums.split(pixels, -1), strict=True):
        target += _mix(matrix, source.double())


def _size(gains: NDArray) -> float:
    return float(np.abs(gains).max()) or 1.0


def _zeros(like: Tensor, *shape: int) -> Tensor:
    # NumPy asks for huge pages, which the system hands over several times faster than torch's.
    if like.is_cpu:
        return torch.from_numpy(np.zeros(shape, like.numpy().dtype))
    return like.new_zeros(shape)


class _Fused(Operator):
    """Compiles each direction of a pass when it is first run in a precision, and keeps it."""

    kind = "fused"
    #: Holds nothing, and tells to which device the operator has been moved.
    anchor: Tensor

    def __init__(self, takes: Space, gives: Space, device: torch.device) -> None:
        super().__init__(takes, gives)
        self.register_buffer("anchor", torch.empty(0, device=device), persistent=False)
        self.compiled: Any = nn.ModuleDict()

    def sides(self) -> tuple[FusedPointing | None, FusedPointing | None, Tensor | None]:
        """The `forth`, `back` and `mask` of its `CompiledPointing`."""
        raise NotImplementedError

    def forward(self, values: Tensor) -> Tensor:
        return LinearKernel.apply(values, partial(self._run, False), partial(self._run, True))

    def adjoint(self, values: Tensor) -> Tensor:
        return LinearKernel.apply(values, partial(self._run, True), partial(self._run, False))

    def _run(self, transposed: bool, values: Tensor) -> Tensor:
        (forth, back, mask), takes, gives = self.sides(), self.input_space, self.output_space
        if transposed:
            forth, back, takes, gives = back, forth, gives, takes
        backend, key = backend_for(values, self.anchor), f"{transposed=}, {values.itemsize} bytes"
        if key not in self.compiled or self.compiled[key].dtype != values.dtype:
            self.compiled[key] = CompiledPointing(forth, back, mask, values.dtype)
        members = values.reshape(-1, takes.bands or 1, *takes.shape[-2:])
        result = self.compiled[key](members, backend).to(values.device)
        return result.reshape(takes.batch_of(values) + gives.shape)

    def extra_repr(self) -> str:
        return ""


class FusedProjection(_Fused):
    """A run of operators from the sky to timelines, in one pass over the samples."""

    def __init__(self, pointing: FusedPointing, output_space: Space) -> None:
        super().__init__(pointing.sky, output_space, pointing.device)
        self.pointing = pointing

    def sides(self) -> tuple[FusedPointing, None, None]:
        return self.pointing, None, None


class FusedNormal(_Fused):
    """backᵀ · diag(mask) · forth, in one pass and without forming the timelines."""

    def __init__(
        self, forth: FusedPointing, back: FusedPointing, mask: Tensor | None = None
    ) -> None:
        super().__init__(forth.sky, back.sky, forth.device)
        self.forth, self.back, self.mask = forth, back, mask

    def sides(self) -> tuple[FusedPointing, FusedPointing, Tensor | None]:
        return self.forth, self.back, self.mask
