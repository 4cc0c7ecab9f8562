"""A stretch of one observation: the unit in which data are read, weighed and solved."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from operators.backends.rows import Runs
from operators.instrument.peak_table import MergedRuns
from operators.noise.white import WhiteWeights
from qubicml.data.member import Member, scrambled
from qubicml.data.noise import NoiseModel
from qubicml.data.observation import survey_samples
from qubicml.data.repairs import Repairs
from qubicml.data.scratch import Scratch
from qubicml.data.spans import Span
from qubicml.errors import InputError
from qubicml.instrument.acquisition import Acquisition


class Geometry:
    """A span's acquisition. Without `scratch` it stays in memory, with its pointing matrix.

    Otherwise it is built at each use. A slow scan's merged runs then come back from `scratch`,
    since finding the pixels takes several times as long as a pass over them.
    """

    def __init__(self, source: Member, span: Span, scratch: Scratch | None) -> None:
        self.source, self.span, self.scratch = source, span, scratch
        self._kept: Acquisition | None = None
        self._merged: list[Callable[[], NDArray]] | None = None

    def bare(self) -> Acquisition:
        """For uses that need no pointing matrix."""
        acquisition = self._kept or self.source.acquisition(self.span.first, self.span.stop)
        self._kept = None if self.scratch else acquisition
        return acquisition

    def acquisition(self) -> Acquisition:
        acquisition = self.bare()
        if self._merged:
            pixels, *runs = (get() for get in self._merged)
            return acquisition.with_pointing(acquisition.pointing, MergedRuns(pixels, Runs(*runs)))
        if self.scratch and self._merged is None:
            merged = acquisition.table.merged
            arrays = [merged.pixels, *merged.runs] if merged else []
            room = self.scratch.has_room(sum(array.nbytes for array in arrays))
            self._merged = [self.scratch.put(array) for array in arrays if room]
        return acquisition


class Samples:
    """A span's timelines and which are usable. Building it reads them once, to find that out.

    Without `scratch` both stay in memory. `extremes` are each detector's least and greatest value,
    or None for an observation in memory, which has been judged already.
    """

    def __init__(self, source: Member, span: Span, scratch: Scratch | None) -> None:
        self._read, self._length = (
            lambda: source.read(span.first, span.stop),
            span.stop - span.first,
        )
        self._borrowed, self.extremes = source.in_memory, None
        tod, flags = self._read()
        if source.in_memory:
            usable = None if flags is None else ~flags
        else:
            usable, low, high = survey_samples(tod, flags)
            self.extremes = low, high
        usable = None if usable is None or usable.all() else usable
        self._tod = None if scratch else self._cleared(tod, usable)
        self._packed = (
            None if usable is None or not scratch else scratch.put(np.packbits(usable, -1))
        )
        self._usable = None if scratch else usable

    def _cleared(self, tod: NDArray, usable: NDArray | None) -> NDArray:
        if usable is not None and not self._borrowed:
            np.copyto(tod, 0, where=~usable)
        return tod

    def usable(self) -> NDArray | None:
        if self._packed:
            return np.unpackbits(self._packed(), -1, self._length).view(bool)
        return self._usable

    def timelines(self) -> NDArray:
        return self._cleared(self._read()[0], self.usable()) if self._tod is None else self._tod


@dataclass(frozen=True, eq=False)
class Chunk:
    """`member` is the number of `source` in its dataset, and `dead` marks its dead detectors."""

    member: int
    source: Member
    span: Span
    geometry: Geometry
    samples: Samples
    dead: NDArray | None = None
    selections: tuple[Callable[["Chunk"], NDArray], ...] = ()

    @property
    def acquisition(self) -> Acquisition:
        """Of its samples, from `span.first`."""
        return self.geometry.acquisition()

    @property
    def noise(self) -> NoiseModel:
        if self.source.noise is None:
            raise InputError(f"{self.source.name} states no noise: estimate it first")
        return self.source.noise

    @property
    def tod_shape(self) -> tuple[int, int, int]:
        return *self.source.tod_shape[:2], self.span.stop - self.span.first

    @property
    def repairs(self) -> Repairs | None:
        return Repairs(self.source.repairs, *self.span) if self.source.repairs else None

    @property
    def valid(self) -> NDArray | None:
        """None if every sample has weight. Otherwise a mask for each sample, or in `tod_shape`."""
        first, start, stop = self.span
        masks = [self.samples.usable(), None if self.dead is None else ~self.dead]
        masks += [np.arange(first, stop) >= start if first < start else None]
        masks += [self.repairs.kept(self.tod_shape) if self.repairs else None]
        valid = None
        for mask in (*masks, *(select(self) for select in self.selections)):
            valid = mask if valid is None else valid if mask is None else valid & mask
        if valid is None or valid.shape in (self.tod_shape[-1:], self.tod_shape):
            return valid
        return np.broadcast_to(valid, self.tod_shape).copy()

    @property
    def whole_mask(self) -> NDArray:
        """`valid` in `tod_shape`, as a view."""
        return np.broadcast_to(True if (valid := self.valid) is None else valid, self.tod_shape)

    def weights(self, acquisition: Acquisition, valid: NDArray | None) -> WhiteWeights:
        """W, given its `acquisition` and `valid`, which take time to get."""
        if self.repairs:
            return self.repairs.weights(self.noise, acquisition, valid)
        return self.noise.weights(acquisition, valid)

    def read(self) -> Tensor:
        """Its timelines in W, repaired, in the shape that H gives. Flagged and cut samples are
        zero, but those that only warm up the bolometers, or that a selection leaves out, are not.
        """
        tod = self.samples.timelines()
        if self.repairs:
            tod = self.repairs.applied(tod, self.samples.usable(), self.geometry.bare())
        tod = np.require(tod, requirements=["C", "W"])
        return torch.from_numpy(tod[0] if self.single_band else tod)

    @cached_property
    def single_band(self) -> bool:
        return self.geometry.bare().sky_space.bands is None

    @cached_property
    def flags_checksum(self) -> int:
        """Over an observation's chunks these add up to one number, however it is cut."""
        if (valid := self.valid) is None:
            return 0
        first, start, stop = self.span
        left_out = ~valid[..., start - first :].reshape(-1, stop - start)
        by_row = np.einsum("dt,t->d", left_out, scrambled(np.arange(start, stop)), dtype=np.uint64)
        rows = scrambled(2**40 + np.arange(self.tod_shape[0] * self.tod_shape[1])) | np.uint64(1)
        return int((by_row * rows).sum())
