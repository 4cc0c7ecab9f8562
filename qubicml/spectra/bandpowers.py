"""Band powers on a cut sky, by MASTER (Hivon et al. 2002)."""

from typing import Any

import numpy as np
from ducc0.misc.experimental import coupling_matrix_rect
from numpy.typing import NDArray

from operators.core.harmonics import Harmonics

SPECTRA = ("TT", "EE", "BB", "TE")


class Bandpowers:
    """D_b = Σ K⁻¹ ⟨ℓ(ℓ + 1) C̃_ℓ/2π⟩_b, from the spectra C̃ of the maps times `weights`.

    K is the binned coupling of the multipoles, and of E with B, so its inverse removes the mean
    leakage from E to B. A bin runs from one of `edges` up to the next. Spectra come in the order
    TT, EE, BB, TE, and `beam` (b_ℓ, in amplitude) is divided out.
    """

    def __init__(self, harmonics: Harmonics, weights: NDArray, edges: Any, beam: Any = 1.0) -> None:
        self.harmonics, self.weights, self.edges = harmonics, weights, np.asarray(edges)
        ell = np.arange(harmonics.lmax + 1)
        inside = (ell >= self.edges[:-1, None]) & (ell < self.edges[1:, None])
        to_power = ell * (ell + 1) / (2 * np.pi)
        self._binning = inside * to_power / inside.sum(1, keepdims=True)
        self.ell = inside @ ell / inside.sum(1)
        #: C_ℓ for D_ℓ = 1.
        self.flat = np.divide(1, to_power, out=np.zeros(len(ell)), where=ell > 0)

        mask = harmonics.analyse(weights[None])
        power = harmonics.cross_spectra(mask, mask).repeat(3, 0)
        matrices = coupling_matrix_rect(power, (0, 1, 4), np.zeros((4, len(ell), len(ell))))
        scalar, mixed, same, crossed = self._binning @ (matrices * harmonics.modes * beam**2)
        none = np.zeros_like(same)
        coupling = np.block(
            [
                [scalar, none, none, none],
                [none, same, crossed, none],
                [none, crossed, same, none],
                [none, none, none, mixed],
            ]
        )
        self._decoupling = np.linalg.inv(coupling @ np.kron(np.eye(4), (inside * self.flat).T))
        #: (spectrum × bin, spectrum × ℓ): what each C_ℓ adds to each band power.
        self.windows = self._decoupling @ coupling

    def analyse(self, maps: NDArray) -> NDArray:
        """The a_ℓm of maps (band, IQU, pixel), weighted, and less the weighted mean of I."""
        means = np.average(maps, -1, self.weights, keepdims=True) * [[1], [0], [0]]
        return self.harmonics.analyse((maps - means) * self.weights)

    def between(self, first: NDArray, second: NDArray) -> NDArray:
        """For two results of `analyse`, (spectrum, bin, band, band) in µK². TE is ½(TE + ET)."""
        rows = self.harmonics.covariance(first[:, [0, 1, 2, 0, 1]], second[:, [0, 1, 2, 1, 0]])
        pseudo = np.array([*rows[:3], rows[3:].mean(0)])
        binned = self._binning @ pseudo.reshape(4, self.harmonics.lmax + 1, -1)
        return (self._decoupling @ np.concatenate(binned)).reshape(4, -1, *pseudo.shape[2:])

    def of(self, first: NDArray, second: NDArray) -> NDArray:
        """(spectrum, bin) between two maps (IQU, pixel)."""
        return self.between(self.analyse(first[None]), self.analyse(second[None]))[..., 0, 0]

    def averaged(self, spectra: NDArray) -> NDArray:
        """The plain mean of D_ℓ in each bin, for C_ℓ as (spectrum, ℓ, ...)."""
        return np.einsum("bl,sl...->sb...", self._binning, spectra)

    def expected(self, spectra: NDArray) -> NDArray:
        """The mean band powers (spectrum, bin, ...) of a sky with C_ℓ as (spectrum, ℓ, ...)."""
        flat = spectra.reshape(self.windows.shape[1], -1)
        return (self.windows @ flat).reshape(4, -1, *spectra.shape[2:])
