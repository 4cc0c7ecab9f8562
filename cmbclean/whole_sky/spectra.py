"""The power spectrum of a cleaned whole sky, with its error."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from cmbclean.posterior import Spectrum
from cmbclean.settings import Survey
from operators.core.harmonics import Harmonics


class SpectrumCalibration(nn.Module):
    """A cleaned sky as R_ℓ s + e, where the error e has the power N_ℓ, measured on simulations."""

    response: Tensor
    noise: Tensor
    signal: Tensor

    def __init__(self, survey: Survey) -> None:
        super().__init__()
        self.harmonics = Harmonics.of_scalars(survey.nside)
        self.window = self.harmonics.window(survey.fwhm_deg) ** 2
        for name in ("response", "noise", "signal"):
            self.register_buffer(name, torch.ones(self.harmonics.lmax + 1, dtype=torch.float64))

    def measure(self, maps: NDArray) -> NDArray:
        """C_ℓ of maps (..., pixel), with the beam in it."""
        return self.harmonics.cross_spectra(self._alm(maps))

    def _alm(self, maps: NDArray) -> NDArray:
        return self.harmonics.analyse(self.harmonics.refine(maps.astype(float)))

    def fit(self, cleaned: NDArray, cmb: NDArray) -> None:
        found, true = self._alm(cleaned), self._alm(cmb)
        signal = self.harmonics.cross_spectra(true).mean(0)
        response = self.harmonics.cross_spectra(found, true).mean(0) / signal
        response[:2] = 1  # the CMB has no monopole or dipole
        noise = self.harmonics.cross_spectra(found - response[self.harmonics.ell] * true).mean(0)
        for buffer, values in (self.response, response), (self.noise, noise), (self.signal, signal):
            buffer.copy_(torch.as_tensor(values))

    def spectrum(self, mean: NDArray, foreseen: NDArray | None, draws: NDArray) -> Spectrum:
        """C = (Ĉ − N)/R², with σ² = (4 C N/R² + 2 N²/R⁴)/(2ℓ + 1).

        A method may have `foreseen` this sky's own N and Ĉ − C. `draws` has the mean and the
        standard deviation of the draws' spectra.
        """
        response, typical, signal = (x.cpu().numpy() for x in self.buffers())
        raw, modes = self.measure(mean), self.harmonics.modes
        if foreseen is None:
            noise, value = typical / response**2, (raw - typical) / response**2
        else:
            noise, value = foreseen[0], raw - foreseen[1]
        sigma = np.sqrt((4 * value.clip(0) * noise + 2 * noise**2) / modes)
        wiener = raw * signal / (response**2 * signal + typical)
        rows = value, sigma, np.sqrt(2 / modes) * signal, raw, wiener, *draws
        return Spectrum(np.arange(2, len(modes)), *((row / self.window)[2:] for row in rows))
