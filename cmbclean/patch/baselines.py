"""Linear baselines on a patch: no cleaning, an ILC and a parametric fit of the dust."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor, nn

from cmbclean.networks.baselines import Baseline
from cmbclean.patch.filters import HarmonicFilter
from cmbclean.patch.network import DEPTH_POWERS
from cmbclean.patch.settings import PatchModel
from qubicml.spectra.band_weights import (
    INDEX_SIGMA,
    band_weights,
    constrained_weights,
    dust_spectrum,
)
from qubicml.spectra.patch import Patch
from qubicml.spectra.smoothing import smooth_in_ell


class PatchBaseline(Baseline):
    """Weights for each ℓ of T, E and B that keep the CMB whole, and perhaps a Wiener filter.

    The ILC takes its covariance from the sky that it cleans, and the parametric fit its index. The
    Wiener filter is the best of those that `PatchUNet` starts from, given this one map.
    """

    def __init__(self, patch: Patch, model: PatchModel) -> None:
        super().__init__((3, len(patch.pixels)))
        self.patch, self.method = patch, model.method
        self.filter = HarmonicFilter(patch, len(patch.bandpasses), DEPTH_POWERS[0])
        self.noise = patch.noise_power(self.filter.weights)
        self.beams = np.moveaxis(patch.beams / patch.window, 0, -1)
        wieners = [HarmonicFilter(patch, 1, power) for power in DEPTH_POWERS if model.wiener]
        self.wieners = nn.ModuleList(wieners)

    def _index_shift(self, total: NDArray) -> float:
        """The peak of the spectral likelihood (Stompor et al. 2009) times the prior."""
        from scipy.optimize import minimize_scalar

        pseudo = (self.filter.weights**2).sum() / (12 * self.patch.nside**2)
        modes = self.patch.harmonics.modes * self.patch.deep.sum() / (12 * self.patch.nside**2)
        scatter = np.linalg.solve(self.noise, total / pseudo)

        def misfit(shift: Any) -> float:
            responses = np.stack([self.beams, self.beams * dust_spectrum(self.patch, shift)], -1)
            fitted = responses @ constrained_weights(self.noise, responses)
            left = np.einsum("slab,slab->l", np.eye(total.shape[-1]) - fitted, scatter)
            return left[2:] @ modes[2:] + (shift / INDEX_SIGMA) ** 2

        return minimize_scalar(misfit, bounds=(-0.5, 0.5), options={"xatol": 2e-3}).x

    def _combined(self, maps: NDArray) -> NDArray:
        harmonics, inputs = self.patch.harmonics, self.filter.inputs(maps)
        own = harmonics.covariance(inputs[:-1])
        shift = self._index_shift(own) if self.method == "parametric" else 0
        gains = band_weights(
            self.method, self.patch, self.beams, self.noise, smooth_in_ell(own), shift
        )
        gains[0, :, 0] -= 1
        return self.filter.filtered(maps, inputs, np.pad(gains, [(0, 0), (0, 0), (0, 1)]))

    def start(self, maps: Tensor, cmb: Tensor) -> None:
        if self.wieners:
            combined, true = np.array([[self._combined(sky)] for sky in maps.numpy()]), cmb.numpy()
            errors = []
            for wiener in self.wieners:
                wiener.fit(combined, true)  # type: ignore[operator]
                left = np.array([wiener(sky) for sky in combined]) - true
                errors.append(np.square(left[:, 1:, self.patch.deep]).mean())
            for place, wiener in enumerate(self.wieners):
                wiener.get_buffer("gains").mul_(int(place == np.argmin(errors)))
        super().start(maps, cmb)

    def estimate(self, maps: NDArray) -> NDArray:
        combined = self._combined(maps)
        chosen = [wiener for wiener in self.wieners if wiener.gains.any()]  # type: ignore[operator]
        return chosen[0](combined[None]) if chosen else combined
