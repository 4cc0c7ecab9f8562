"""The default model: a U-Net that chooses, pixel by pixel, what to subtract from one band."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Generator, Tensor, nn

from cmbclean.networks.averaging import pyramid
from cmbclean.networks.base import Method, Prediction, interval_loss
from cmbclean.networks.evidence import evidence, evidence_count
from cmbclean.networks.ladder import Ladder
from cmbclean.networks.unet import BayesianHead, Block, UNet, zeroed
from cmbclean.settings import Settings
from operators.core.harmonics import Harmonics

LEVELS = 4
CLEANEST_GHZ = 85
SMOOTHINGS = (0, 1, 4)  # each scale of templates is the one before, averaged so many times
SPECTRUM_KNOTS = 10
FITTED_PIXELS = 1_000_000


class Estimate(NamedTuple):
    """The CMB and its typical error in µK, and maps that it may follow: (pixel, sky, ...)."""

    cmb: Tensor
    error: Tensor
    templates: Tensor

    def corrected(self, outputs: Tensor) -> "Estimate":
        """Less a₀ + Σ a_k t_k errors, and with its error times e^b, for outputs (a₀, b, a_k...)."""
        correction = outputs[..., 0] + (outputs[..., 2:] * self.templates).sum(-1) / 3
        error = self.error * outputs[..., 1].clamp(-6, 6).exp()
        return Estimate(self.cmb - self.error * correction, error, self.templates)


class WholeSkyUNet(Method):
    """ŝ = d_ref − Σ a_k t_k, where the templates t are differences between bands, on three scales.

    A difference holds no CMB, so the bands' weights sum to one whatever the U-Net chooses. It
    starts from the linear solution for each pixel's brightness, and corrects that twice. The CMB's
    statistics enter only through `evidence`, where foregrounds leave an error of the CMB's size.
    """

    typical: Tensor
    knots: Tensor

    def __init__(self, settings: Settings) -> None:
        super().__init__()
        survey, model = settings.survey, settings.model
        distances = np.abs(np.log(np.array(survey.frequencies_ghz) / CLEANEST_GHZ))
        self.reference = int(distances.argmin())
        self.others = [band for band in range(len(distances)) if band != self.reference]
        self.harmonics = Harmonics.of_scalars(survey.nside)
        levels = pyramid(survey.nside, np.arange(self.harmonics.size), LEVELS)
        self.pyramid, self.levels, self.around = nn.ModuleList(levels), levels, levels[0].around
        count = len(SMOOTHINGS) * len(self.others)
        self.ladder = Ladder(count)
        clues = evidence_count(levels)
        self.unet = UNet(levels, count + clues + 2, model.width, model.repeats)
        self.first_correction = zeroed(nn.Linear(model.width, count + clues + 2))
        self.second_look = nn.Linear(clues, model.width)
        self.blocks = nn.ModuleList(Block(model.width) for _ in range(2))
        self.head = BayesianHead(model.width, count + clues + 2)
        self.spectrum = zeroed(nn.Linear(model.width, 2 * SPECTRUM_KNOTS))
        self.register_buffer("typical", torch.ones(len(self.others)))
        place = torch.arange(self.harmonics.lmax + 1.0).sqrt()
        place *= (SPECTRUM_KNOTS - 1) / place[-1]
        hats = (1 - (place - torch.arange(SPECTRUM_KNOTS)[:, None]).abs()).clamp(0)
        self.register_buffer("knots", hats, persistent=False)

    def _differences(self, maps: Tensor) -> tuple[Tensor, Tensor]:
        """(pixel, sky, band), less their level in the faintest quarter, and that quarter's weights.

        So the maps' zero levels, which no mission knows well, do not matter.
        """
        differences = (maps[:, self.others] - maps[:, self.reference, None]).permute(2, 0, 1)
        total = self.around(differences.sum(-1), 4)
        faint = (total <= total[::7].quantile(0.25, 0)).to(maps)
        faint = faint / faint.sum(0)
        return differences - (faint[..., None] * differences).sum(0), faint

    def _templates(self, differences: Tensor) -> tuple[Tensor, Tensor]:
        """The templates over the local brightness, and that brightness."""
        power = self.around((differences / self.typical).square().mean(-1))
        brightness, scales = (power + 0.1).sqrt(), []
        for times in SMOOTHINGS:
            differences = self.around(differences, times)
            scales.append(differences)
        return torch.cat(scales, -1) / brightness[..., None], brightness

    def start(self, maps: Tensor, cmb: Tensor) -> None:
        differences, faint = self._differences(maps)
        self.typical.copy_(differences.abs().flatten(0, 1).median(0).values + 1e-6)
        templates, brightness = self._templates(differences)
        foreground = (maps[:, self.reference] - cmb).T
        target = (foreground - (faint * foreground).sum(0)) / brightness
        some = slice(None, None, 1 + 2 * (target.numel() // (2 * FITTED_PIXELS)))
        samples = templates.flatten(0, 1), brightness.log().flatten(), target.flatten()
        self.ladder.fit(*(values[some] for values in samples))

    def _with_evidence(self, cmb: Tensor, error: Tensor, whitened: Tensor) -> Estimate:
        clues = evidence(self.levels, cmb, error, whitened[..., : len(self.others)])
        return Estimate(cmb, error, torch.cat([whitened, clues], -1))

    def encode(self, maps: Tensor) -> tuple[Estimate, Tensor]:
        templates, brightness = self._templates(self._differences(maps)[0])
        whitened, foreground, error = self.ladder(templates, brightness.log())
        linear = maps[:, self.reference].T - brightness * foreground
        first = self._with_evidence(linear, brightness * error, whitened)
        surprise = whitened.square().mean(-1).add(0.1).log()
        summary = torch.stack([brightness.log() / 2, surprise], -1)
        features = self.unet(torch.cat([first.templates.asinh(), summary], -1))

        cmb, error, _ = first.corrected(self.first_correction(features))
        second = self._with_evidence(cmb, error, whitened)
        features = features + self.second_look(second.templates[..., whitened.shape[-1] :].asinh())
        for block in self.blocks:
            features = block(features, self.levels[0])
        return second, features

    def decode(self, state: tuple[Estimate, Tensor], generator: Generator | None) -> Prediction:
        estimate, features = state
        mean, sigma, _ = estimate.corrected(self.head(features, generator))
        variance = sigma.detach().square()
        pooled = torch.einsum("ps,psc->sc", variance / variance.sum(0), features)
        shape, sign = (self.spectrum(pooled).unflatten(1, (2, -1)) @ self.knots).unbind(1)
        power = 4 * np.pi / len(mean) * variance.mean(0)[:, None] * shape.exp()
        spectra = torch.stack([power, power.detach() * sign.tanh()], 1)
        return Prediction((mean - mean.mean(0).detach()).T, sigma.T, spectra)  # no monopole

    def loss(self, prediction: Prediction, cmb: Tensor) -> Tensor:
        mean, sigma, spectra = prediction
        assert spectra is not None
        error, precision = mean - cmb, sigma.detach() ** -2
        # The monopole's error comes from the plane: faint pixels must not be pulled to mend it.
        offset = (precision * error.detach()).sum(1, True) / precision.sum(1, True)
        wrong, true = (self.harmonics.analyse(x.detach().cpu().numpy()) for x in (error, cmb))
        power, cross, signal = (
            torch.as_tensor(self.harmonics.cross_spectra(*pair)[:, 2:]).to(mean)
            for pair in ((wrong, wrong), (wrong, true), (true, true))
        )
        foreseen, excess = spectra[..., 2:].unbind(1)
        modes = torch.as_tensor(self.harmonics.modes[2:]).to(mean)
        scatter = foreseen.detach() * (4 * signal + 2 * foreseen.detach()) / modes
        # Both are likelihoods with long tails, so that one odd sky cannot upset a step.
        misfit = 9 * (power / foreseen / 8).log1p() + foreseen.log()
        misfit += 2.5 * ((power + 2 * cross - excess) ** 2 / scatter / 4).log1p()
        return interval_loss(error, sigma, offset) + 0.1 * misfit.mean()
