"""What every method of cleaning offers."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from cmbclean.networks.flipout import Flipout


class Prediction(NamedTuple):
    """A Normal for each pixel of each sky, in µK_CMB."""

    mean: Tensor
    sigma: Tensor
    #: (sky, 2, ℓ) in µK², if foreseen: the error's power, and the mean's less the CMB's.
    error_spectra: Tensor | None = None


def interval_loss(error: Tensor, sigma: Tensor, offset: Tensor | float = 0) -> Tensor:
    """A Normal's negative log-likelihood, mended in three ways for errors with long tails.

    The mean's part is linear beyond 3σ, and weighted by σ so that the worst pixels, which make the
    RMS, are not given up. σ and 2σ are fitted as the 68.3% and 95.4% quantiles of |error|.
    """
    fixed = sigma.detach()
    pulls = (error - offset) / fixed
    fit = functional.huber_loss(pulls, torch.zeros_like(pulls), reduction="none", delta=3)
    loss = (fixed / fixed.mean(-1, True) * (fit + fixed.log())).mean()
    for width, level in (1, 0.6827), (2, 0.9545):
        beyond = ((error.detach().abs() + 1e-3 * fixed) / (width * sigma)).log()
        loss = loss + torch.maximum(level * beyond, (level - 1) * beyond).mean()
    return loss


class Method(nn.Module):
    """Maps (sky, band, ...) → `Prediction` (sky, ...), in three steps: only `decode` is random."""

    def start(self, maps: Tensor, cmb: Tensor) -> None:
        """Fit whatever has a closed form."""

    def prepare(self, maps: Tensor) -> Tensor:
        """The work that training cannot change, which it does once for a sky that it reuses."""
        return maps

    def encode(self, prepared: Tensor) -> Any:
        return prepared

    def decode(self, state: Any, generator: torch.Generator | None) -> Prediction:
        """For one draw of the weights, or with no generator for their mean."""
        raise NotImplementedError

    def forward(self, maps: Tensor, generator: torch.Generator | None = None) -> Prediction:
        return self.decode(self.encode(self.prepare(maps)), generator)

    def loss(self, prediction: Prediction, cmb: Tensor) -> Tensor:
        """−log P(cmb | maps, weights) less its constant, for each pixel on average."""
        return (
            ((prediction.mean - cmb) / prediction.sigma) ** 2 / 2 + prediction.sigma.log()
        ).mean()

    @property
    def random_layers(self) -> list[Flipout]:
        return [layer for layer in self.modules() if isinstance(layer, Flipout)]

    def divergence(self) -> Tensor:
        """KL(Q ‖ prior) of all the weights."""
        return torch.stack([layer.divergence() for layer in self.random_layers]).sum()
