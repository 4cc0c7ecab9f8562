"""Directions in the parameters that the data do not constrain, and solving in spite of them."""

import numpy as np
from numpy.typing import NDArray
from scipy import linalg

# A direction with less than this fraction of its parameters' separate information has none.
NULL = 1e-7


def null_space(matrix: NDArray, scale: NDArray) -> NDArray:
    """The null vectors of a Fisher matrix as columns, each with only the values that take part.

    A value takes part if a direction at the threshold would outweigh the rest of its variance.
    """
    unit = matrix / scale / scale[:, None]
    if _is_positive(unit - NULL * np.eye(len(unit))):
        return np.zeros((len(unit), 0))
    _, vectors = linalg.eigh(unit, subset_by_value=(-np.inf, NULL))
    variances = linalg.inv(unit + vectors @ vectors.T).diagonal()
    # In echelon form, degeneracies that have nothing to do with each other come apart.
    pivots = linalg.qr(vectors.T, mode="r", pivoting=True)[1][: vectors.shape[1]]
    vectors = linalg.solve(vectors[pivots].T, vectors.T).T
    vectors /= linalg.norm(vectors, axis=0)
    return np.where(vectors**2 > NULL * variances[:, None] / 2, vectors, 0) / scale[:, None]


def _is_positive(matrix: NDArray) -> bool:
    return linalg.lapack.dpotrf(matrix)[1] == 0


def leaving_alone(null: NDArray, fixed: NDArray, scale: NDArray) -> NDArray:
    """The combinations of the null vectors that move none of the `fixed` values."""
    touching = null[fixed].any(0)
    if not touching.any():
        return null
    unit = null[:, touching] * scale[:, None]
    combined = unit @ linalg.null_space(unit[fixed], rcond=1e-4)
    combined[fixed[:, None] | (np.abs(combined) < 1e-6)] = 0
    return np.c_[null[:, ~touching], combined / scale[:, None]]


def solve_across(matrix: NDArray, held: NDArray, scale: NDArray, right: NDArray) -> NDArray:
    """The x with heldᵀx = 0 that is nearest to solving matrix x = right, for columns `right`."""
    held = held / scale[:, None]
    held /= linalg.norm(held, axis=0)
    count = held.shape[1]
    bordered = np.block(
        [[matrix / scale / scale[:, None], held], [held.T, np.zeros((count, count))]]
    )
    right = np.pad(right / scale[:, None], [(0, count), (0, 0)])
    return np.linalg.solve(bordered, right)[: len(matrix)] / scale[:, None]


def covariance_root(covariance: NDArray) -> NDArray:
    """A square L with L Lᵀ = covariance, which may be singular and mix very different units."""
    sigmas = np.sqrt(covariance.diagonal().clip(0))
    scale = np.where(sigmas > 0, sigmas, 1)
    factor, order, rank, _ = linalg.lapack.dpstrf(covariance / scale / scale[:, None], lower=True)
    return (np.tril(factor) * (np.arange(len(factor)) < rank))[np.argsort(order)] * sigmas[:, None]
