"""Derivatives of a fused pointing in its constants, which the same kernel runs."""

from copy import copy
from typing import Any

import numpy as np
from numpy.typing import NDArray

from operators.backends.cpu.bilinear import Rings, find_rates
from operators.backends.cpu.threads import in_threads
from operators.instrument.fused_pointing import FusedPointing


def in_response(pointing: FusedPointing, intensity: Any, polarised: Any) -> FusedPointing:
    """For the rates d ln r_I and d ln r_P, which broadcast to (sub-band, detector)."""
    to_intensity, to_polarised = pointing.response
    return pointing.replace(response=np.array([to_intensity * intensity, to_polarised * polarised]))


def in_angle(pointing: FusedPointing, rate: float) -> FusedPointing:
    """For a turn of every response to Q and U at the rate dχ."""
    return in_response(pointing, 0, rate).replace(plate=pointing.plate[:, ::-1] * [-1, 1])


def in_position(
    pointing: FusedPointing, rotations: NDArray, directions: NDArray, axes: NDArray
) -> list[FusedPointing]:
    """Two terms, for the rates of change of a bilinear table's arrays of these names.

    The peaks move across the pixels, and their polarisation axes turn on the sky.
    """
    table = pointing.table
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
    return [pointing.replace(table=moved), in_angle(pointing, 1).replace(table=turned)]
