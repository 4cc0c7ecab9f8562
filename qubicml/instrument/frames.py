"""The frames that maps are made in."""

from dataclasses import replace
from typing import get_args

import numpy as np
from numpy.typing import NDArray

from qubicml.errors import InputError
from qubicml.instrument.astrometry import (
    body_in_horizon,
    galactic_to_equator,
    turn_to,
    unrefracted,
)
from qubicml.instrument.pointing import Pointing
from qubicml.settings import Body

BODIES = get_args(Body)
FRAMES = ("galactic", "equatorial", "horizontal", *BODIES)


def require_frame(frame: str) -> None:
    if frame not in FRAMES:
        raise InputError(f"the frame is one of {', '.join(FRAMES)}; not {frame!r}")


def in_frame(pointing: Pointing, frame: str) -> Pointing:
    """With the frame's axes in place of the Galactic ones.

    The equatorial frame is ICRS. The horizontal one has the azimuth as its longitude and the
    mount's elevation as its latitude. A body is at longitude 0 and latitude 0 of its own frame.
    """
    require_frame(frame)
    if frame == "galactic":
        return pointing
    if frame == "equatorial":
        back = galactic_to_equator().T
        rotations, velocity = pointing.galactic_to_instrument @ back, pointing.velocity @ back
        return replace(pointing, galactic_to_instrument=rotations, velocity=velocity)
    pressure = pointing.pressure_hpa * (frame in BODIES)
    rotations = turn_to(pointing.azimuth, unrefracted(pointing.elevation, pressure), pointing.pitch)
    if frame in BODIES:
        rotations = rotations @ axes_about(path_of(frame, pointing)[0])
    return replace(pointing, galactic_to_instrument=rotations, velocity=0 * pointing.velocity)


def path_of(body: str, pointing: Pointing) -> tuple[NDArray, NDArray]:
    """`body_in_horizon` at each sample."""
    site = pointing.latitude, pointing.longitude
    return body_in_horizon(body, pointing.start, pointing.time, *site)


def axes_about(directions: NDArray) -> NDArray:
    """Rotations to the horizon from axes with x along each direction, and z toward the zenith.

    The longitude rises to the left of an observer, as it does on any map of the sky.
    """
    left = np.cross(directions, [0, 0, 1])
    left /= np.linalg.norm(left, axis=-1, keepdims=True)
    return np.stack([directions, left, np.cross(left, directions)], -1)
