"""Means over neighbouring HEALPix pixels, on any set of pixels and across every face's edge."""

import numpy as np
import torch
from ducc0.healpix import Healpix_Base
from numpy.typing import NDArray
from scipy import sparse
from torch import Tensor, nn
from torch.nn import functional

from operators.core.base import LinearKernel
from qubicml.sky.neighbours import neighbours


class SparseProduct(nn.Module):
    """A sparse matrix times features (pixel, ...)."""

    columns: Tensor
    starts: Tensor
    weights: Tensor

    def __init__(self, matrix: sparse.csr_array) -> None:
        super().__init__()
        arrays = dict(columns=matrix.indices, starts=matrix.indptr[:-1])
        for name, array in arrays.items():
            self.register_buffer(name, torch.as_tensor(array).long(), persistent=False)
        self.register_buffer("weights", torch.as_tensor(matrix.data).float(), persistent=False)

    def forward(self, features: Tensor) -> Tensor:
        rows = features.reshape(len(features), -1).contiguous()
        sums = functional.embedding_bag(
            self.columns, rows, self.starts, mode="sum", per_sample_weights=self.weights
        )
        return sums.view(-1, *features.shape[1:])


class Averaging(nn.Module):
    """Each output is the mean of the inputs, weighted by its row of `weights`."""

    def __init__(self, weights: sparse.csr_array) -> None:
        super().__init__()
        means = sparse.diags_array(1 / weights.sum(1)) @ weights
        self.direct, self.transposed = SparseProduct(means.tocsr()), SparseProduct(means.T.tocsr())

    def forward(self, features: Tensor, times: int = 1) -> Tensor:
        for _ in range(times):
            features = LinearKernel.apply(features, self.direct, self.transposed)
        return features


class Level(nn.Module):
    """One resolution: `around` stays on it, `down` goes to half its nside, and `up` comes back."""

    def __init__(self, nside: int, pixels: NDArray) -> None:
        super().__init__()
        nested = Healpix_Base(nside, "RING").ring2nest(pixels)
        parents = Healpix_Base(nside // 2, "RING").nest2ring(nested // 4)
        self.coarse_pixels, places = np.unique(parents, return_inverse=True)
        children = sparse.csr_array((np.ones(len(pixels)), (places, np.arange(len(pixels)))))
        around = neighbours(nside, pixels)
        self.around, self.down = Averaging(around), Averaging(children)
        self.up = Averaging(around @ children.T)  # smooth, so that no parent's outline shows


def pyramid(nside: int, pixels: NDArray, count: int) -> list[Level]:
    """Up to `count` levels, each at half the nside of the one before."""
    levels: list[Level] = []
    while len(levels) < count and nside > 1:
        levels.append(Level(nside, pixels))
        nside, pixels = nside // 2, levels[-1].coarse_pixels
    return levels
