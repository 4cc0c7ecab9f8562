"""The four pixels around every peak, their shares, and how the shares change as the peaks move.

A value is interpolated in longitude on the rings above and below, then in colatitude between them.
Angles are in quarter turns.
"""

from typing import NamedTuple

import numpy as np
from ducc0.healpix import Healpix_Base
from numpy.typing import NDArray

from operators.backends.cpu.pixels import quarter_turns
from operators.backends.cpu.simd import use_widest_vectors
from operators.backends.cpu.threads import kernel

QUARTER_TURN = np.pi / 2


class Rings(NamedTuple):
    """HEALPix's rings, and one more at each pole that holds the pixels across that pole."""

    nside: int
    colatitude: NDArray
    first_longitude: NDArray
    first_pixel: NDArray
    pixels: NDArray
    height: NDArray  # cos θ

    @classmethod
    def at(cls, nside: int) -> "Rings":
        rings = {k: np.pad(x, 1, "edge") for k, x in Healpix_Base(nside, "RING").sht_info().items()}
        colatitude, longitude = rings["theta"] / QUARTER_TURN, rings["phi0"] / QUARTER_TURN
        colatitude[[0, -1]] = 0, 2
        longitude[[0, -1]] += 2
        counts = (rings[k].astype(int) for k in ("ringstart", "nphi"))
        return cls(nside, colatitude, longitude, *counts, np.cos(colatitude * QUARTER_TURN))  # type: ignore[call-arg]


@kernel
def _turned(rotation: NDArray, vectors: NDArray, e: int) -> tuple[float, float, float]:
    """Rᵀv, for column e of `vectors`."""
    x, y, z = vectors[0, e], vectors[1, e], vectors[2, e]
    return (
        rotation[0, 0] * x + rotation[1, 0] * y + rotation[2, 0] * z,
        rotation[0, 1] * x + rotation[1, 1] * y + rotation[2, 1] * z,
        rotation[0, 2] * x + rotation[1, 2] * y + rotation[2, 2] * z,
    )


@kernel
def _place(nside: int, rotation: NDArray, beta: NDArray, directions: NDArray, out: NDArray) -> None:
    """The colatitude, the longitude and the ring above of each Rᵀn − β, in the rows of `out`."""
    use_widest_vectors()
    for e in range(directions.shape[1]):
        x, y, z = _turned(rotation, directions, e)
        x, y, z = x - beta[0], y - beta[1], z - beta[2]
        height = z / np.sqrt(x * x + y * y + z * z)
        from_pole = np.floor(nside * np.sqrt(3 * max(1 - abs(height), 0.0)))
        in_cap = from_pole if height > 0 else 4 * nside - 1 - from_pole
        out[0, e] = quarter_turns(z, np.sqrt(x * x + y * y))
        out[1, e] = quarter_turns(x, y)
        out[2, e] = np.floor(nside * (2 - 1.5 * height)) if abs(height) <= 2 / 3 else in_cap


@kernel
def _on_ring(rings: Rings, ring: int, longitude: float) -> tuple[int, int, float]:
    """The pixels to the west and to the east, and the share of the second."""
    count, first = rings.pixels[ring], rings.first_pixel[ring]
    place = (longitude - rings.first_longitude[ring]) * count / 4
    column = int(np.floor(place))
    west = column + count if column < 0 else column
    return first + west, first + (west + 1 if west + 1 < count else 0), place - column


@kernel
def _between_rings(rings: Rings, ring: int, colatitude: float) -> tuple[float, float]:
    """The share of the ring below, and the distance between the two."""
    gap = rings.colatitude[ring + 1] - rings.colatitude[ring]
    return (colatitude - rings.colatitude[ring]) / gap, gap


@kernel
def _store(out: NDArray, rings: Rings, ring: int, a: float, b: float, c: float, d: float) -> None:
    """Write four shares. A pole's value is the mean of the four pixels around it."""
    if ring == 0:
        a = b = (a + b) / 4
        c, d = c + a, d + a
    elif ring == 4 * rings.nside - 1:
        c = d = (c + d) / 4
        a, b = a + c, b + c
    out[0], out[1], out[2], out[3] = a, b, c, d


@kernel
def _half_turn(rings: Rings, ring: int, pixels_east: float) -> float:
    """tan(ψ/2), where Q + iU turns by ψ = 2 cos θ Δφ on its way so far along a ring."""
    x = rings.height[ring] * pixels_east * 2 * np.pi / rings.pixels[ring]
    return x * (1 + x * x * (1 / 3 + x * x * 2 / 15)) if abs(x) < 0.1 else np.tan(x)


@kernel
def find_corners(
    samples: NDArray,
    rings: Rings,
    rotations: NDArray,
    velocity: NDArray,
    directions: NDArray,
    index: NDArray,
    shares: NDArray,
    seen: NDArray,
    places: NDArray,
) -> None:
    """As `find_pixels`, with four entries for each peak. `places` has three rows of scratch."""
    for t in samples:
        _place(rings.nside, rotations[t], velocity[t], directions, places)
        for e in range(directions.shape[1]):
            ring, pixels = int(places[2, e]), index[t, 4 * e :]
            down, _ = _between_rings(rings, ring, places[0, e])
            pixels[0], pixels[1], upper = _on_ring(rings, ring, places[1, e])
            pixels[2], pixels[3], lower = _on_ring(rings, ring + 1, places[1, e])
            a, b = (1 - down) * (1 - upper), (1 - down) * upper
            _store(shares[t, 4 * e :], rings, ring, a, b, down * (1 - lower), down * lower)
            if shares.shape[1] > index.shape[1]:
                turns = shares[t, index.shape[1] + 4 * e :]
                for tap in range(4):
                    east = (upper if tap < 2 else lower) - tap % 2
                    turns[tap] = _half_turn(rings, ring + tap // 2, east)
        for pixel in index[t]:
            if not seen[pixel]:
                seen[pixel] = True


@kernel
def _moving(rotations: NDArray, vectors: NDArray, e: int) -> tuple[float, float, float]:
    """d(Rᵀv), where each array is a pair of a value and its rate of change."""
    x, y, z = _turned(rotations[0], vectors[1], e)
    more_x, more_y, more_z = _turned(rotations[1], vectors[0], e)
    return x + more_x, y + more_y, z + more_z


@kernel
def find_rates(
    samples: NDArray,
    rings: Rings,
    rotations: NDArray,
    velocity: NDArray,
    frames: NDArray,
    share_rates: NDArray,
    angle_rates: NDArray,
    places: NDArray,
) -> None:
    """The rate of change of each entry's share, and of its polarisation angle χ.

    `rotations` is (sample, 2, 3, 3) and `frames` is (3, 2, 3, peak), for n, e₁ and e₂. The axis of
    two holds each value and its rate of change.
    """
    directions, first_axes, second_axes = frames[0], frames[1], frames[2]
    for t in samples:
        rotation, beta = rotations[t], velocity[t]
        _place(rings.nside, rotation[0], beta, directions[0], places)
        for e in range(directions.shape[2]):
            x, y, z = _turned(rotation[0], directions[0], e)
            x, y, z = x - beta[0], y - beta[1], z - beta[2]
            dx, dy, dz = _moving(rotation, directions, e)
            square = x * x + y * y + 1e-30
            east = (x * dy - y * dx) / (square * QUARTER_TURN)
            south = z * (x * dx + y * dy) - square * dz
            south /= np.sqrt(square) * (square + z * z) * QUARTER_TURN

            ring = int(places[2, e])
            down, gap = _between_rings(rings, ring, places[0, e])
            upper = _on_ring(rings, ring, places[1, e])[2]
            lower = _on_ring(rings, ring + 1, places[1, e])[2]
            fall = south / gap
            above = (1 - down) * east * rings.pixels[ring] / 4
            below = down * east * rings.pixels[ring + 1] / 4
            a, b = -fall * (1 - upper) - above, above - fall * upper
            c, d = fall * (1 - lower) - below, fall * lower + below
            _store(share_rates[t, 4 * e :], rings, ring, a, b, c, d)

            # χ = 2 atan2(a, b), with b and a the heights of e₁ and e₂ on the sky.
            b, db = _turned(rotation[0], first_axes[0], e)[2], _moving(rotation, first_axes, e)[2]
            a, da = _turned(rotation[0], second_axes[0], e)[2], _moving(rotation, second_axes, e)[2]
            rate = 2 * (b * da - a * db) / (a * a + b * b + 1e-30)
            transported = share_rates.shape[1] > angle_rates.shape[1]
            for tap in range(4):
                turning = 2 * QUARTER_TURN * east * rings.height[ring + tap // 2]
                angle_rates[t, 4 * e + tap] = rate + transported * turning
