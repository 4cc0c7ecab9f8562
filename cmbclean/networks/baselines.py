"""Linear baselines on the whole sky: ILCs in pixels and in needlets, and weights for each pixel."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Generator, Tensor

from cmbclean.networks.base import Method, Prediction
from cmbclean.settings import Settings
from operators.core.harmonics import Harmonics
from operators.core.windows import beam_window


def ilc_weights(covariance: NDArray) -> NDArray:
    """w = C⁻¹1 / 1ᵀC⁻¹1, for covariances (..., band, band): the least variance with Σ w = 1."""
    ridge = 1e-12 * covariance * np.eye(covariance.shape[-1])
    weights = np.linalg.solve(covariance + ridge, np.ones(covariance.shape[-1]))
    return weights / weights.sum(-1, keepdims=True)


class Baseline(Method):
    """A fixed rule, whose σ in each pixel is its RMS error on the skies given to `start`."""

    sigma: Tensor

    def __init__(self, shape: tuple[int, ...]) -> None:
        super().__init__()
        self.register_buffer("sigma", torch.ones(shape))

    def estimate(self, maps: NDArray) -> NDArray:
        """The CMB of one sky."""
        raise NotImplementedError

    def start(self, maps: Tensor, cmb: Tensor) -> None:
        self.sigma.copy_((self.encode(maps) - cmb).square().mean(0).sqrt() + 1e-6)

    def encode(self, maps: Tensor) -> Tensor:
        estimates = [self.estimate(sky) for sky in maps.double().cpu().numpy()]
        return torch.as_tensor(np.array(estimates)).to(maps)

    def decode(self, state: Tensor, generator: Generator | None) -> Prediction:
        return Prediction(state, self.sigma.expand_as(state))


class PixelILC(Baseline):
    """One set of weights for the sky, from its own covariance between bands."""

    def __init__(self, settings: Settings) -> None:
        super().__init__((12 * settings.survey.nside**2,))

    def estimate(self, maps: NDArray) -> NDArray:
        return ilc_weights(np.cov(maps)) @ (maps - maps.mean(1, keepdims=True))


class NeedletILC(Baseline):
    """An ILC for each place and each cosine needlet, with their peaks evenly spaced in ℓ.

    Covariances are averaged over a Gaussian wide enough for the fraction of the CMB that chance
    correlations remove, (bands − 1)/modes, to be `ilc_bias`.
    """

    def __init__(self, settings: Settings) -> None:
        self.harmonics = harmonics = Harmonics.of_scalars(settings.survey.nside)
        super().__init__((harmonics.size,))
        count = settings.model.needlets
        distances = np.abs(
            np.linspace(0, count - 1, harmonics.lmax + 1) - np.arange(count)[:, None]
        )
        self.needlets = np.cos(np.pi / 2 * distances.clip(max=1))
        others = len(settings.survey.frequencies_ghz) - 1
        sky_fractions = others / settings.model.ilc_bias / (self.needlets**2 @ harmonics.modes)
        # A Gaussian of width σ averages over a fraction σ² of the sky.
        self.widths_deg = np.degrees(np.sqrt(sky_fractions * 8 * np.log(2)))

    def estimate(self, maps: NDArray) -> NDArray:
        harmonics, (first, second) = self.harmonics, np.triu_indices(len(maps))
        alm = harmonics.analyse(harmonics.refine(maps - maps.mean(1, keepdims=True)))
        cleaned = np.zeros_like(alm[0])
        for needlet, width in zip(self.needlets[:, harmonics.ell], self.widths_deg, strict=True):
            parts = harmonics.synthesise(alm * needlet)
            products = harmonics.filter(
                parts[first] * parts[second], beam_window(width, harmonics.lmax)
            )
            covariance = np.empty((harmonics.size, len(maps), len(maps)))
            covariance[:, first, second] = covariance[:, second, first] = products.T
            combined = (ilc_weights(covariance).T * parts).sum(0)
            cleaned += needlet * harmonics.analyse(harmonics.refine(combined))
        # What the harmonics cannot hold of each band is cleaned as by the pixel ILC.
        rest = maps - maps.mean(1, keepdims=True) - harmonics.synthesise(alm)
        return harmonics.synthesise(cleaned) + ilc_weights(np.cov(maps)) @ rest


class PixelWeights(Baseline):
    """For each pixel, the least-squares weights of the bands and a constant."""

    weights: Tensor

    def __init__(self, settings: Settings) -> None:
        super().__init__((12 * settings.survey.nside**2,))
        bands = len(settings.survey.frequencies_ghz)
        self.register_buffer(
            "weights", torch.zeros(bands + 1, len(self.sigma), dtype=torch.float64)
        )

    def start(self, maps: Tensor, cmb: Tensor) -> None:
        for part in torch.arange(len(self.sigma)).split(1024):
            design = torch.nn.functional.pad(maps[..., part].double(), (0, 0, 0, 1), value=1)
            wanted = cmb[:, part].double().T[..., None]
            solved = torch.linalg.lstsq(design.permute(2, 0, 1), wanted).solution
            self.weights[:, part] = solved[..., 0].T
        super().start(maps, cmb)

    def estimate(self, maps: NDArray) -> NDArray:
        weights = self.weights.cpu().numpy()
        return (weights[:-1] * maps).sum(0) + weights[-1]
