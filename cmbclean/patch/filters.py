"""Linear estimates of the CMB, with weights for the bands that depend on ℓ."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from qubicml.spectra.patch import Patch
from qubicml.spectra.smoothing import smooth_in_ell

LEAST_TAPER = 0.3  # that is divided out again


class HarmonicFilter(nn.Module):
    """ŝ = Σ_band g_ℓ ∗ (w x)/w in each of T, E and B, for weights w = taper × depth^power.

    One more input, the first band's T, tells of E through TE. In I the filter gives the change to
    the first band, so that the bright CMB does not pass through the harmonics of a cut sky.
    """

    gains: Tensor

    def __init__(self, patch: Patch, bands: int, power: float) -> None:
        super().__init__()
        self.harmonics, self.weights = patch.harmonics, patch.taper * patch.depth**power
        self.divisor = patch.taper.clip(LEAST_TAPER) * patch.depth**power
        self.register_buffer("gains", torch.zeros(3, self.harmonics.lmax + 1, bands + 1))

    def inputs(self, maps: NDArray) -> NDArray:
        """(band + 1, TEB, coefficient)."""
        alm = self.harmonics.analyse(maps * self.weights)
        return np.concatenate([alm, alm[:1, :1] * np.array([[0], [1], [0]], "f4")])

    def fit(self, skies: NDArray, cmb: NDArray) -> None:
        """The gains of least squared error over these skies: a Wiener filter of all the bands."""
        total: NDArray = np.zeros(())
        for maps, true in zip(skies, cmb, strict=True):
            wanted = self.harmonics.analyse((true - _temperature(maps[0])) * self.weights)
            total = total + self.harmonics.covariance(np.array([*self.inputs(maps), wanted]))
        total = smooth_in_ell(total)
        among, cross = total[..., :-1, :-1], total[..., :-1, -1:]
        ridge = (1e-9 * among + 1e-20) * np.eye(among.shape[-1])
        self.gains.copy_(torch.as_tensor(np.linalg.solve(among + ridge, cross)[..., 0]))

    def filtered(self, maps: NDArray, inputs: NDArray, gains: NDArray) -> NDArray:
        change = self.harmonics.synthesise(self.harmonics.mix(gains[..., None, :], inputs)[0])
        return _temperature(maps[0]) + change / self.divisor

    def forward(self, maps: NDArray) -> NDArray:
        """(band, IQU, pixel) → (IQU, pixel)."""
        return self.filtered(maps, self.inputs(maps), self.gains.cpu().numpy())


def _temperature(sky: NDArray) -> NDArray:
    return sky * np.array([[1], [0], [0]], "f4")
