"""One focal plane's pass over the samples, prepared once for any back end."""

from functools import cached_property
from typing import Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from operators.backends.rows import Rows, Runs

# The fields of `Rows` that a pass holds. The rest are the table's, and are not copied.
HELD = "pole", "plate", "basis", "weights", "mixing", "layers"


class Table(Protocol):
    """What the back ends ask of a `PeakTable`."""

    shape: tuple[int, int, int]
    pixels: NDArray
    samples: NDArray
    shares: NDArray

    @property
    def index(self) -> NDArray: ...
    @property
    def runs(self) -> Runs | None: ...
    @property
    def samples_by_place(self) -> NDArray: ...
    def visits_by_place(self, band: int) -> NDArray: ...


class Pass(nn.Module):
    """The constant arguments of a kernel, as buffers that follow `.to()` and are not saved.

    Args:
        table: holds the pixels of this plane's sub-bands, `bands`.
        read: the gains (sub-band, detector) from the sky to the detectors, or None.
        write: those back to the sky, or None.
        mask: between the two, a weight for each (detector, sample), or one row for all detectors.
    """

    pole: Tensor
    plate: Tensor
    basis: Tensor
    weights: Tensor
    mixing: Tensor
    layers: Tensor
    read: Tensor
    write: Tensor
    mask: Tensor
    #: (layer, map): the distinct rows of `mixing`. A layer is the sky that some sub-bands read.
    layer_mixing: Tensor
    #: Those to visit, in order.
    samples: Tensor

    def __init__(
        self,
        table: Table,
        bands: slice,
        rows: Rows,
        read: NDArray | None,
        write: NDArray | None,
        mask: Tensor | None,
    ) -> None:
        super().__init__()
        self.table, self.bands, self.peaks = table, bands, rows.peaks
        self.reads, self.writes = read is not None, write is not None
        # Timelines are walked in order. Without them the order is chosen for the cache.
        self.in_time_order = (
            not (self.reads and self.writes)
            or (mask is not None and len(mask) > 1)
            or table.runs is not None
        )
        samples = table.samples if self.in_time_order else table.samples_by_place
        if mask is not None and not self.in_time_order and mask.any():
            samples = samples[(mask[0] != 0).numpy(force=True)[samples]]

        dtype = rows.basis.dtype
        arrays = {name: getattr(rows, name) for name in HELD}
        arrays["layer_mixing"] = rows.mixing[np.unique(rows.layers, return_index=True)[1]]
        arrays["samples"] = samples
        for name, gains in ("read", read), ("write", write), ("mask", None):
            arrays[name] = np.empty((0, 0), dtype) if gains is None else gains.astype(dtype, "C")
        for name, array in arrays.items():
            self.register_buffer(name, torch.from_numpy(array), persistent=False)
        if mask is not None:
            self.mask = mask

    def data(self, timelines: Tensor | None) -> Tensor:
        """The kernels' (member, detector, sample): the timelines, or the mask as one member."""
        return self.mask.to(self.basis.dtype).contiguous()[None] if timelines is None else timelines

    @cached_property
    def visits_by_place(self) -> NDArray:
        """The table's, at the `samples` alone."""
        visits = self.table.visits_by_place(self.bands.start)
        if len(self.samples) == len(self.table.samples):
            return visits
        return visits[np.isin(visits[:, 0], self.samples.numpy(force=True), kind="table")]
