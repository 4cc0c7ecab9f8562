"""The power spectrum of a cleaned whole sky, with its error."""

from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from cmbclean.settings import Survey
from cmbclean.sphere import Sphere


@dataclass(frozen=True)
class Spectrum:
    """C_ℓ in µK² from ℓ = 2, free of the beam and the pixel window."""

    ell: NDArray
    value: NDArray  # of this sky, less the errors' own power
    sigma: NDArray  # about this sky's true spectrum
    cosmic_variance: NDArray  # √(2/(2ℓ + 1)) C_ℓ: a sky's scatter about the theory
    raw: NDArray  # of the mean map
    wiener: NDArray  # the paper's: `raw` × ⟨true⟩/⟨raw⟩ over simulations
    draws_mean: NDArray  # over the maps μ of the draws
    draws_sigma: NDArray  # the paper's error bars


class SpectrumCalibration(nn.Module):
    """A cleaned sky as R_ℓ s + e, where the error e has the power N_ℓ, measured on simulations."""

    response: Tensor
    noise: Tensor
    signal: Tensor

    def __init__(self, survey: Survey) -> None:
        super().__init__()
        self.sphere = Sphere(survey.nside)
        self.window = self.sphere.window(survey.fwhm_deg) ** 2
        for name in ("response", "noise", "signal"):
            self.register_buffer(name, torch.ones(self.sphere.lmax + 1, dtype=torch.float64))

    def measure(self, maps: NDArray) -> NDArray:
        """C_ℓ of maps (..., pixel), with the beam in it."""
        alm = self.sphere.analyse(maps.astype(float), refined=True)
        return self.sphere.spectra(np.atleast_2d(alm)).reshape(*maps.shape[:-1], -1)

    def fit(self, cleaned: NDArray, cmb: NDArray) -> None:
        found, true = (self.sphere.analyse(x.astype(float), refined=True) for x in (cleaned, cmb))
        signal = self.sphere.spectra(true).mean(0)
        response = self.sphere.spectra(found, true).mean(0) / signal
        response[:2] = 1  # the CMB has no monopole or dipole
        noise = self.sphere.spectra(found - response[self.sphere.ell] * true).mean(0)
        for buffer, values in (self.response, response), (self.noise, noise), (self.signal, signal):
            buffer.copy_(torch.as_tensor(values))

    def spectrum(self, mean: NDArray, foreseen: NDArray | None, draws: NDArray) -> Spectrum:
        """C = (Ĉ − N)/R², with σ² = (4 C N/R² + 2 N²/R⁴)/(2ℓ + 1).

        A method may have `foreseen` this sky's own N and Ĉ − C. `draws` has the mean and the
        standard deviation of the draws' spectra.
        """
        response, typical, signal = (x.cpu().numpy() for x in self.buffers())
        raw, modes = self.measure(mean), self.sphere.modes
        if foreseen is None:
            noise, value = typical / response**2, (raw - typical) / response**2
        else:
            noise, value = foreseen[0], raw - foreseen[1]
        sigma = np.sqrt((4 * value.clip(0) * noise + 2 * noise**2) / modes)
        wiener = raw * signal / (response**2 * signal + typical)
        rows = value, sigma, np.sqrt(2 / modes) * signal, raw, wiener, *draws
        return Spectrum(np.arange(2, len(modes)), *((row / self.window)[2:] for row in rows))
