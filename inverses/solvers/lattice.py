"""A coarse triangular lattice over the pixels seen, from which smooth skies are interpolated."""

import numpy as np
from ducc0.healpix import Healpix_Base
from numpy.typing import NDArray

from operators.core.spaces import SkySpace

ROW_HEIGHT = np.sqrt(3) / 2


def lattice(space: SkySpace, spacing: float, most: int) -> tuple[NDArray, NDArray]:
    """For each pixel, the three nodes around it and their barycentric shares, as (pixel, 3).

    Nodes are `spacing` radians apart, or as much further as keeps their number within `most`.
    """
    x, y = _flatten(Healpix_Base(space.nside, "RING").pix2vec(space.pixel_numbers))
    while True:
        # Coordinates along two sides of a triangle; each rhombus holds a lower and an upper one.
        column, across = np.divmod((x - y / np.sqrt(3)) / spacing, 1)
        row, along = np.divmod(y / (ROW_HEIGHT * spacing), 1)
        width = int(np.ptp(row)) + 2
        corner = ((column - column.min()) * width + row - row.min()).astype(np.int64)
        upper = across + along > 1
        corners = np.c_[corner + upper * (width + 1), corner + width, corner + 1]
        used = np.bincount(corners.ravel()) > 0
        if used.sum() <= most:
            break
        spacing *= 1.02 * np.sqrt(used.sum() / most)
    sides = np.where(upper, [1 - along, 1 - across], [across, along])
    return (used.cumsum() - 1)[corners], np.c_[np.abs(1 - across - along), *sides]


def _flatten(vectors: NDArray) -> NDArray:
    """Lambert's equal-area projection of unit vectors, about their mean direction."""
    _, _, (centre, *plane) = np.linalg.svd(vectors.mean(0, keepdims=True))
    height = np.einsum("pi,i->p", vectors, centre)
    height *= np.sign(height.sum()) or 1
    return np.einsum("pi,ji->jp", vectors, plane) * np.sqrt(2 / np.maximum(1 + height, 1e-9))
