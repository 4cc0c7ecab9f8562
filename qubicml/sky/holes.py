"""Filling the pixels with no value, so that a harmonic transform does not ring around them."""

from math import isqrt

import numpy as np
from ducc0.healpix import Healpix_Base
from numpy.typing import NDArray


def filled(maps: NDArray, holes: NDArray) -> NDArray:
    """RING maps (..., pixel) with `holes` filled from their rims inward, by neighbours' means."""
    if not holes.any():
        return maps
    grid = Healpix_Base(isqrt(len(holes) // 12), "RING")
    maps, known = np.where(holes, 0, maps), np.r_[~holes, False]  # −1 is a missing neighbour
    candidates = np.flatnonzero(holes)
    while len(candidates):
        around = grid.neighbors(candidates)
        on_rim = known[around].any(1)
        rim, around = candidates[on_rim], around[on_rim]
        counted = known[around]
        maps[..., rim] = (maps[..., around] * counted).sum(-1) / counted.sum(1)
        known[rim] = True
        candidates = np.unique(around[(around >= 0) & ~known[around]])
    return maps
