"""Derivatives of a readout in its constants. Each is a readout too, which the same kernel runs."""

from copy import copy
from typing import Any

import numpy as np
from numpy.typing import NDArray

from operators.kernels.bilinear import Rings, find_rates
from operators.kernels.threads import in_threads
from operators.readout import Readout


def in_response(readout: Readout, intensity: Any, polarised: Any) -> Readout:
    """For the rates d ln r_I and d ln r_P, which broadcast to (sub-band, detector)."""
    to_intensity, to_polarised = readout.response
    return readout.replace(response=np.array([to_intensity * intensity, to_polarised * polarised]))


def in_angle(readout: Readout, rate: float) -> Readout:
    """For a turn of every response to Q and U at the rate dχ."""
    return in_response(readout, 0, rate).replace(plate=readout.plate[:, ::-1] * [-1, 1])


def in_position(
    readout: Readout, rotations: NDArray, directions: NDArray, axes: NDArray
) -> list[Readout]:
    """Two terms, for the rates of change of a bilinear table's arrays of these names.

    The peaks move across the pixels, and their polarisation axes turn on the sky.
    """
    table = readout.table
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
    moved.shares = np.empty_like(table.shares)
    angle_rates = np.empty((*table.shares.shape[:2], frames.shape[-1]), np.float32)

    def work(samples: NDArray) -> None:
        for arrays in zip(frames, moved.shares, angle_rates, strict=True):
            find_rates(samples, *geometry, *arrays, np.empty((3, frames.shape[-1])))

    in_threads(work, table.samples)
    turned.shares = angle_rates.repeat(table.taps, axis=-1)
    turned.shares *= table.shares
    return [readout.replace(table=moved), in_angle(readout, 1).replace(table=turned)]
