"""What an array of whole-sky maps may hold that no header says: another ordering, or the dipole."""

import numpy as np
from ducc0.healpix import Healpix_Base
from numpy.typing import NDArray

from qubicml.errors import InputError

# Maps are NESTED if, read in that order, neighbours differ by less than this share as much.
SMOOTHER = 0.7
# On a cut sky, the CMB's other multipoles alone give a dipole of about half of this.
LEAST_DIPOLE_UK = 30


def require_ring_order(maps: NDArray, nside: int) -> None:
    """Refuse maps (band, pixel) that are plainly smoother when they are read as NESTED."""

    def roughness(scheme: str) -> NDArray:
        around = Healpix_Base(nside, scheme).neighbors(np.arange(maps.shape[1]))
        sides = around[:, ::2]  # every pixel has these four
        return np.median(np.abs(maps[:, sides] - maps[..., None]).mean(-1), -1)

    nested = roughness("NEST") < SMOOTHER * roughness("RING")
    if nested.any():
        which = "the maps" if nested.all() else f"the maps numbered {np.flatnonzero(nested) + 1}"
        raise InputError(
            f"{which} seem to be in NESTED order, and an array must be in RING order: "
            "use healpy.reorder(maps, n2r=True)"
        )


def fitted_dipole(maps: NDArray, directions: NDArray) -> NDArray:
    """In µK as (xyz), beside a monopole, on the one of the maps (band, pixel) that it fits best."""
    design = np.c_[np.ones(len(directions)), directions]
    amplitudes, residuals, *_ = np.linalg.lstsq(design, maps.T)
    return amplitudes[1:, residuals.argmin()]


def describe_dipole(dipole: NDArray) -> str:
    x, y, z = dipole
    longitude, latitude = np.degrees([np.arctan2(y, x), np.arctan2(z, np.hypot(x, y))])
    return (
        f"a dipole of {np.linalg.norm(dipole):.0f} µK toward l = {longitude % 360:.1f}°, "
        f"b = {latitude:.1f}° was removed from every band"
    )
