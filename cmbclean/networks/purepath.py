"""PUREPath, as its paper describes it: a multi-encoder Bayesian U-Net for each flat region."""

import torch
from torch import Generator, Tensor, nn
from torch.nn import functional

from cmbclean.networks.base import Method, Prediction
from cmbclean.networks.flipout import FlipoutConvolution
from cmbclean.networks.regions import Regions
from cmbclean.settings import Settings

KERNEL = (3, 5)
LEVELS = 3


class Activated(nn.Module):
    """A Flipout convolution and a parametric ReLU, with batch normalisation after it if asked."""

    def __init__(
        self,
        inputs: int,
        outputs: int,
        kernel: tuple[int, int] = KERNEL,
        stride: int = 1,
        normalised: bool = False,
    ) -> None:
        super().__init__()
        self.convolution = FlipoutConvolution(inputs, outputs, kernel, stride)
        self.activation = nn.PReLU(outputs)
        self.norm = nn.BatchNorm2d(outputs) if normalised else nn.Identity()

    def forward(self, images: Tensor, generator: Generator | None) -> Tensor:
        return self.norm(self.activation(self.convolution(images, generator)))


class Encoder(nn.Module):
    """One band's image → its features at each level, then in the latent space."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.extract = nn.ModuleList(Activated(n, width) for n in [1, *[width] * (LEVELS - 1)])
        self.halve = nn.ModuleList(Activated(width, width, stride=2) for _ in range(LEVELS))

    def forward(self, images: Tensor, generator: Generator | None) -> list[Tensor]:
        levels = []
        for extract, halve in zip(self.extract, self.halve, strict=True):
            levels.append(extract(images, generator))
            images = halve(levels[-1], generator)
        return [*levels, images]


class Residual(nn.Module):
    """x + three normalised convolutions of x: 1×1, 3×5 and 1×1."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        shapes = (inputs, (1, 1)), (inputs, KERNEL), (outputs, (1, 1))
        layers = [Activated(inputs, n, kernel, normalised=True) for n, kernel in shapes]
        # Starting as the identity keeps 18 of these in a row trainable.
        nn.init.zeros_(layers[-1].norm.get_parameter("weight"))
        self.layers, self.added_channels = nn.ModuleList(layers), outputs - inputs

    def forward(self, images: Tensor, generator: Generator | None) -> Tensor:
        change = images
        for layer in self.layers:
            change = layer(change, generator)
        return functional.pad(images, (0, 0, 0, 0, 0, self.added_channels)) + change


class RegionNetwork(nn.Module):
    """Images (sky, band, row, column) → the mean and the raw spread (sky, 2, row, column)."""

    def __init__(self, bands: int, width: int, repeats: int) -> None:
        super().__init__()
        self.encoders = nn.ModuleList(Encoder(width) for _ in range(bands))
        filters = (width, width), (width, 2 * width), (2 * width, 2 * width)
        self.merge = nn.ModuleList(Activated(n + width, n, (1, 1)) for n, _ in filters)
        self.residuals = nn.ModuleList(
            Residual(outputs if repeat else inputs, outputs)
            for inputs, outputs in filters
            for repeat in range(repeats)
        )
        self.repeats = repeats
        self.output = Activated(2 * width, 2, (1, 1))
        nn.init.ones_(self.output.activation.weight)  # the CMB has both signs

    def forward(self, images: Tensor, generator: Generator | None) -> Tensor:
        bands = zip(self.encoders, images.split(1, 1), strict=True)
        encoded = [encoder(band, generator) for encoder, band in bands]
        *skips, features = (sum(level[1:], level[0]) for level in zip(*encoded, strict=True))
        for level, merge in enumerate(self.merge):
            skip = skips[-1 - level]
            doubled = functional.interpolate(features, skip.shape[-2:])
            joined = torch.cat([doubled, skip], 1).contiguous(memory_format=torch.channels_last)
            features = merge(joined, generator)
            for residual in self.residuals[level * self.repeats : (level + 1) * self.repeats]:
                features = residual(features, generator)
        return self.output(features, generator)


class PurePath(Method):
    """Each band is divided by its RMS in training, and the output is in units of the CMB's."""

    band_rms: Tensor
    cmb_rms: Tensor

    def __init__(self, settings: Settings) -> None:
        super().__init__()
        bands, model = len(settings.survey.frequencies_ghz), settings.model
        self.regions = Regions(settings.survey.nside, model.regions)
        self.networks = nn.ModuleList(
            RegionNetwork(bands, model.width, model.repeats) for _ in model.regions
        )
        self.register_buffer("band_rms", torch.ones(bands, 1))
        self.register_buffer("cmb_rms", torch.ones(()))

    def start(self, maps: Tensor, cmb: Tensor) -> None:
        self.band_rms.copy_(maps.std((0, 2))[:, None])
        self.cmb_rms.copy_(cmb.std())

    def encode(self, maps: Tensor) -> list[Tensor]:
        return self.regions.cut(maps / self.band_rms)

    def decode(self, state: list[Tensor], generator: Generator | None) -> Prediction:
        pairs = zip(self.networks, state, strict=True)
        joined = self.regions.join([network(images, generator) for network, images in pairs])
        mean, spread = joined.unbind(1)
        return Prediction(self.cmb_rms * mean, self.cmb_rms * (functional.softplus(spread) + 1e-4))
