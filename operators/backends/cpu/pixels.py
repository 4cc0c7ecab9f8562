"""The HEALPix pixel under every peak at every sample (Górski et al. 2005, RING scheme).

The arithmetic is double precision and has no branch or library call, so it vectorises.
"""

import numpy as np
from numpy.polynomial import Chebyshev, Polynomial
from numpy.typing import NDArray

from operators.backends.cpu.simd import use_widest_vectors
from operators.backends.cpu.threads import kernel

_TAN_EIGHTH = np.tan(np.pi / 8)

# atan(t) / t in quarter turns, as a polynomial in t², within 1e-15 for |t| ≤ tan(π/8).
_ARCTANGENT = tuple(
    Chebyshev.interpolate(
        lambda square: np.arctan(np.sqrt(square)) / np.sqrt(square) * 2 / np.pi,
        deg=10,
        domain=[0, _TAN_EIGHTH**2],
    )
    .convert(kind=Polynomial)
    .coef[::-1]
)


@kernel
def quarter_turns(x: float, y: float) -> float:
    """Longitude of (x, y) in [0, 4]."""
    small, large = min(abs(x), abs(y)), max(abs(x), abs(y), 1e-300)
    folded = small > _TAN_EIGHTH * large
    tangent = (small - large if folded else small) / (small + large if folded else large)
    series = 0.0
    for coefficient in _ARCTANGENT:
        series = series * (tangent * tangent) + coefficient
    angle = series * tangent + (0.5 if folded else 0.0)
    angle = 1 - angle if abs(y) > abs(x) else angle
    angle = 2 - angle if x < 0 else angle
    return 4 - angle if y < 0 else angle


@kernel
def _ring_pixel(nside: float, z: float, longitude: float) -> float:
    # Equatorial belt: count the rising and falling pixel edges to the west.
    rising = np.floor(nside * (0.5 + longitude - 0.75 * z))
    falling = np.floor(nside * (0.5 + longitude + 0.75 * z))
    ring = nside + rising - falling
    column = np.floor(0.5 * (rising + falling - nside + 1) + (0.5 * ring - np.floor(0.5 * ring)))
    column = column - 4 * nside if column >= 4 * nside else column
    in_belt = 2 * nside * (nside - 1) + 4 * nside * ring + column

    # Polar caps: rings are counted from the nearer pole.
    across = longitude - np.floor(longitude)
    radius = nside * np.sqrt(3 * max(1 - abs(z), 0.0))
    ring = np.floor(across * radius) + np.floor((1 - across) * radius) + 1
    column = min(np.floor(longitude * ring), 4 * ring - 1)
    first = 2 * ring * (ring - 1) if z > 0 else 12 * nside * nside - 2 * ring * (ring + 1)
    return in_belt if abs(z) <= 2 / 3 else first + column


@kernel
def find_pixels(
    samples: NDArray,
    nside: int,
    rotations: NDArray,
    velocity: NDArray,
    directions: NDArray,
    index: NDArray,
    seen: NDArray,
    scratch: NDArray,
) -> None:
    """Set index[t, e] to the pixel holding Rᵀn − β, and mark it in `seen`.

    R is rotations[t], n is directions[:, e] and β is velocity[t], in units of c. `scratch` has two
    rows as long as `directions`.
    """
    use_widest_vectors()
    nx, ny, nz = directions[0], directions[1], directions[2]
    z, longitude = scratch[0], scratch[1]
    for t in samples:
        (xx, xy, xz), (yx, yy, yz), (zx, zy, zz) = rotations[t, 0], rotations[t, 1], rotations[t, 2]
        beta_x, beta_y, beta_z = velocity[t]
        for e in range(len(nx)):
            x = xx * nx[e] + yx * ny[e] + zx * nz[e] - beta_x
            y = xy * nx[e] + yy * ny[e] + zy * nz[e] - beta_y
            height = xz * nx[e] + yz * ny[e] + zz * nz[e] - beta_z
            # The length is within 1e-4 of one, where this series for its inverse is within 3e-12.
            excess = x * x + y * y + height * height - 1
            z[e] = height * (1 - excess * (0.5 - 0.375 * excess))
            longitude[e] = quarter_turns(x, y)
        row = index[t]
        for e in range(len(nx)):
            row[e] = np.int32(_ring_pixel(float(nside), z[e], longitude[e]))
        for pixel in row:
            # Reading first keeps threads from fighting over cache lines that are already set.
            if not seen[pixel]:
                seen[pixel] = True


@kernel
def renumber(samples: NDArray, index: NDArray, new_number: NDArray) -> None:
    """Replace each entry i of the given rows of `index` by new_number[i]."""
    for t in samples:
        row = index[t]
        for e in range(len(row)):
            row[e] = new_number[row[e]]
