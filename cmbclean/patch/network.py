"""The default model on a patch: linear filters blended by depth, and a U-Net that corrects them."""

import numpy as np
import torch
from torch import Generator, Tensor, nn

from cmbclean.networks.averaging import pyramid
from cmbclean.networks.base import Method, Prediction, interval_loss
from cmbclean.networks.ladder import Ladder
from cmbclean.networks.unet import BayesianHead, UNet
from cmbclean.networks.whole_sky import FITTED_PIXELS, Estimate
from cmbclean.patch.filters import HarmonicFilter
from cmbclean.patch.settings import PatchModel
from qubicml.spectra.patch import KIND_OF_ROW, Patch

LEVELS = 3
# Weighting by depth suits the modes that noise rules, and even weights those that the CMB does.
DEPTH_POWERS = (0.5, 1.0, 0.0)
DUST_SMOOTHING = 4


class PatchUNet(Method):
    """ŝ = ŝ₀ + β(depth)·t − the U-Net's correction, in each of I, Q and U.

    ŝ₀ is the first `HarmonicFilter`'s estimate. The templates t are ŝ₀, the departures from it of
    the other filters and of each band, and the smoothed difference between the outermost bands.
    """

    heights: Tensor

    def __init__(self, patch: Patch, model: PatchModel) -> None:
        super().__init__()
        bands, order = len(patch.bandpasses), np.argsort(patch.band_frequencies)
        self.outermost = int(order[0]), int(order[-1])
        self.filters = nn.ModuleList(HarmonicFilter(patch, bands, power) for power in DEPTH_POWERS)
        levels = pyramid(patch.nside, patch.pixels, LEVELS)
        self.pyramid, self.around = nn.ModuleList(levels), levels[0].around
        count = len(DEPTH_POWERS) + bands + 1
        self.ladders = nn.ModuleList(Ladder(count) for _ in "TP")
        self.unet = UNet(levels, 3 * count + 1, model.width, 1)
        self.head = BayesianHead(model.width, 3 * (count + 2))
        heights = torch.as_tensor(np.log(patch.depth)).float()
        self.register_buffer("heights", heights[:, None], persistent=False)

    def prepare(self, maps: Tensor) -> Tensor:
        """The templates, as (sky, IQU, pixel, template)."""
        estimates = [[each(sky) for each in self.filters] for sky in maps.cpu().numpy()]
        first, *others = torch.as_tensor(np.array(estimates)).to(maps).unbind(1)
        dust = (maps[:, self.outermost[1]] - maps[:, self.outermost[0]]).movedim(-1, 0)
        dust = self.around(dust, DUST_SMOOTHING).movedim(0, -1)
        return torch.stack([first, *(x - first for x in (*others, *maps.unbind(1))), dust], -1)

    def start(self, maps: Tensor, cmb: Tensor) -> None:
        for each in self.filters:
            each.fit(maps.numpy(), cmb.numpy())  # type: ignore[operator]
        count = max(2, FITTED_PIXELS // (4 * cmb.shape[-1]))
        templates = self.prepare(maps[:count])
        errors = cmb[:count] - templates[..., 0]
        for ladder, rows in zip(self.ladders, ([0], [1, 2]), strict=True):
            heights = self.heights[:, 0].expand_as(errors[:, rows]).flatten()
            ladder.fit(templates[:, rows].flatten(0, 2), heights, errors[:, rows].flatten())  # type: ignore[operator]

    def linear(self, prepared: Tensor) -> Estimate:
        """The estimate before the U-Net, as (pixel, sky, IQU), with the whitened templates."""
        templates = prepared.permute(2, 0, 1, 3)
        heights = self.heights.expand(templates.shape[:2])
        rows = [
            self.ladders[kind](templates[:, :, row], heights)
            for row, kind in enumerate(KIND_OF_ROW)
        ]
        whitened, change, error = (torch.stack(part, 2) for part in zip(*rows, strict=True))
        return Estimate(templates[..., 0] + change, error, whitened)

    def encode(self, prepared: Tensor) -> tuple[Estimate, Tensor]:
        estimate = self.linear(prepared)
        heights = self.heights.expand(estimate.cmb.shape[:2])[..., None]
        return estimate, self.unet(torch.cat([estimate.templates.flatten(2).asinh(), heights], -1))

    def decode(self, state: tuple[Estimate, Tensor], generator: Generator | None) -> Prediction:
        estimate, features = state
        mean, sigma, _ = estimate.corrected(self.head(features, generator).unflatten(-1, (3, -1)))
        return Prediction(mean.movedim(0, -1), sigma.movedim(0, -1))

    def loss(self, prediction: Prediction, cmb: Tensor) -> Tensor:
        return interval_loss(prediction.mean - cmb, prediction.sigma)
