"""Each HEALPix pixel's neighbours, as a sparse matrix."""

import numpy as np
from ducc0.healpix import Healpix_Base
from numpy.typing import NDArray
from scipy import sparse

# The pixel itself, then its neighbours from the south-west: those that share an edge count double.
NEIGHBOUR_WEIGHTS = np.array([4.0, 2, 1, 2, 1, 2, 1, 2, 1])

SMOOTHING_DEG = 1.0


def neighbours(nside: int, pixels: NDArray) -> sparse.csr_array:
    """The weights of each RING pixel's neighbours among `pixels`."""
    around = np.c_[pixels, Healpix_Base(nside, "RING").neighbors(pixels)]
    places = np.full(12 * nside**2 + 1, -1)  # the last serves the missing eighth neighbour
    places[pixels] = np.arange(len(pixels))
    rows, sides = np.nonzero(places[around] >= 0)
    entries = NEIGHBOUR_WEIGHTS[sides], (rows, places[around[rows, sides]])
    return sparse.csr_array(entries, shape=(len(pixels), len(pixels)))


def smoothed(values: NDArray, nside: int, pixels: NDArray) -> NDArray:
    """Averaged over neighbours, with zero outside `pixels`, so that it falls toward every hole."""
    around, side = neighbours(nside, pixels) / 16, np.degrees(np.sqrt(np.pi / 3) / nside)
    for _ in range(round(2 * (SMOOTHING_DEG / side) ** 2) + 1):
        values = around @ values
    return values
