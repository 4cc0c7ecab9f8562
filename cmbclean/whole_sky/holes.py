"""Pixels with no value."""

import numpy as np
from ducc0.healpix import Healpix_Base
from numpy.typing import NDArray

from qubicml.errors import InputError

MAX_MISSING = 0.05  # of the sky


def filled(maps: NDArray, holes: NDArray) -> NDArray:
    """RING maps (..., pixel) with `holes` filled from their rims inward, by neighbours' means."""
    if not holes.any():
        return maps
    if holes.mean() > MAX_MISSING:
        raise InputError(
            f"{holes.mean():.0%} of the sky has no value, "
            f"and a whole-sky model fills at most {MAX_MISSING:.0%}"
        )
    pixels = np.flatnonzero(holes)
    around = Healpix_Base(round((len(holes) / 12) ** 0.5), "RING").neighbors(pixels)
    maps, known = np.where(holes, 0, maps), np.r_[~holes, False]  # −1 is a missing neighbour
    while len(pixels):
        counted = known[around]
        rim = counted.any(1)
        sums = (maps[..., around[rim]] * counted[rim]).sum(-1)
        maps[..., pixels[rim]], known[pixels[rim]] = sums / counted[rim].sum(1), True
        pixels, around = pixels[~rim], around[~rim]
    return maps
