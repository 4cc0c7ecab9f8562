"""A Gaussian likelihood for the cross-spectra between all bands and the two halves of the data."""

import numpy as np
from numpy.typing import NDArray


class CrossSpectra:
    """The distinct spectra between bands, less the external auto-spectra, which hold noise."""

    def __init__(self, bands: int, own_bands: int) -> None:
        first, second = np.triu_indices(bands)
        kept = (first != second) | (first < own_bands)
        self.first, self.second = first[kept], second[kept]

    def __call__(self, matrices: NDArray) -> NDArray:
        """(..., band, band) → (..., pair), as the mean of both orders."""
        return (matrices + matrices.swapaxes(-1, -2))[..., self.first, self.second] / 2

    def whitening(self, common: NDArray, apart: NDArray, modes: NDArray) -> NDArray:
        """L⁻¹ for each bin, where L Lᵀ = [(T_ac T_bd + T_ad T_bc) + (the same in S)]/2ν.

        S is the power `common` to the halves, T − S what they hold `apart`, and ν the `modes`.
        """
        a, b, c, d = self.first[:, None], self.second[:, None], self.first, self.second
        total = sum(
            x[:, a, c] * x[:, b, d] + x[:, a, d] * x[:, b, c] for x in (common + apart, common)
        )
        covariance = total / (2 * modes[:, None, None])
        return np.linalg.inv(np.linalg.cholesky(covariance * (1 + 1e-9 * np.eye(len(c)))))


def least_squares(
    whitening: NDArray, data: NDArray, common: NDArray, each_bin: NDArray, precisions: NDArray
) -> tuple[NDArray, NDArray]:
    """The amplitudes of the templates `common` (bin, pair, k) in `data` (bin, pair), and their σ.

    The amplitudes of `each_bin` (bin, pair, j) are free in every bin, and are marginalised over.
    `precisions` are those of priors about zero.
    """
    free = np.linalg.qr(whitening @ each_bin)[0]
    columns = whitening @ np.concatenate([common, data[..., None]], -1)
    columns = (columns - free @ (free.swapaxes(1, 2) @ columns)).reshape(-1, columns.shape[-1])
    products = columns.T @ columns
    covariance = np.linalg.inv(products[:-1, :-1] + np.diag(precisions))
    return covariance @ products[:-1, -1], np.sqrt(covariance.diagonal())
