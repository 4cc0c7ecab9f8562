"""The geometry that places P's peaks, and how its pointing matrix changes as they move."""

from collections.abc import Mapping
from copy import copy
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from operators.backends.cpu.bilinear import Rings, find_rates
from operators.backends.cpu.threads import in_threads
from operators.instrument.peak_table import PeakTable

# In m or rad, for the rates of change of the optics, which are smooth and in float64.
GEOMETRY_STEP = 1e-8


class Optics(NamedTuple):
    """Where the peaks look and how much they carry."""

    rotations: NDArray  # (sample, 3, 3)
    directions: NDArray  # (sub-band, detector, peak, 3)
    axes: NDArray  # like `directions`
    weights: NDArray  # (sub-band, detector, peak)


class Geometry(Protocol):
    """The optics as a function of named constants."""

    @property
    def optics(self) -> Optics: ...

    @property
    def values(self) -> Mapping[str, NDArray]:
        """All the constants that the optics depend on, as (focal plane, detector)."""

    @property
    def peak_names(self) -> list[str]:
        """Those that are a factor on one peak, from the centre outward."""

    def moved(self, changes: Mapping[str, NDArray]) -> "Geometry":
        """The same with other values of some constants."""


def rate_tables(table: PeakTable, rates: Optics) -> tuple[PeakTable, PeakTable]:
    """Two copies of a bilinear table, for the `rates` of change of its optics.

    In the first each interpolation weight is replaced by its rate of change. In the second it is
    multiplied by the rate at which the peak's Q and U turn.
    """
    rotations, directions, axes, _ = rates
    if table.taps == 1:
        raise ValueError("a look-up of the nearest pixel has no derivative in position")
    second_axes = np.cross(table.directions, table.axes)
    second_rates = np.cross(directions, table.axes) + np.cross(table.directions, axes)
    pairs = np.array(
        [[table.directions, directions], [table.axes, axes], [second_axes, second_rates]]
    )
    frames = np.ascontiguousarray(pairs.reshape(*pairs.shape[:3], -1, 3).transpose(2, 0, 1, 4, 3))
    geometry = Rings.at(table.nside), np.stack([table.rotations, rotations], 1), table.velocity
    moved, turned = copy(table), copy(table)
    moved.shares = table.shares.copy()
    angle_rates = np.empty(table.shape, np.float32)

    def work(samples: NDArray) -> None:
        for arrays in zip(frames, moved.shares, angle_rates, strict=True):
            find_rates(samples, *geometry, *arrays, np.empty((3, frames.shape[-1])))

    in_threads(work, table.samples)
    turned.shares = table.shares.copy()
    turned.shares[..., : table.shape[2]] *= angle_rates
    return moved, turned
