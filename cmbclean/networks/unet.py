"""A U-Net on HEALPix pixels, with a Bayesian last block. Features are (pixel, sky, …)."""

from collections.abc import Sequence

import torch
from torch import Generator, Tensor, nn
from torch.nn import functional

from cmbclean.networks.averaging import Level
from cmbclean.networks.flipout import FlipoutLinear


def zeroed(layer: nn.Module) -> nn.Module:
    """The layer, set to give zero until it is trained."""
    for name in ("weight", "bias"):
        nn.init.zeros_(layer.get_parameter(name))
    return layer


class Block(nn.Module):
    """x + W₂ silu(W₁ [x, the mean of x's neighbours]): the same in every direction."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.own, self.around = nn.Linear(width, width), nn.Linear(width, width, bias=False)
        self.out = nn.Linear(width, width)

    def forward(self, features: Tensor, level: Level) -> Tensor:
        mixed = self.own(features) + self.around(level.around(features))
        return features + self.out(functional.silu(mixed))


class UNet(nn.Module):
    """Blocks on the way down and up `levels`. At the bottom every pixel sees the sky's mean."""

    def __init__(self, levels: Sequence[Level], inputs: int, width: int, repeats: int) -> None:
        super().__init__()
        self.levels = list(levels)  # their owner registers them
        self.first = nn.Linear(inputs, width)
        self.descent = nn.ModuleList(Block(width) for _ in levels)
        self.ascent = nn.ModuleList(Block(width) for _ in range(repeats * len(levels)))
        self.returns = nn.ModuleList(nn.Linear(width, width) for _ in levels)
        self.whole_sky = nn.Sequential(
            nn.Linear(2 * width, width), nn.SiLU(), nn.Linear(width, width)
        )

    def forward(self, inputs: Tensor) -> Tensor:
        features, skips = self.first(inputs), []
        for block, level in zip(self.descent, self.levels, strict=True):
            skips.append(block(features, level))
            features = level.down(skips[-1])
        moments = torch.cat([features.mean(0), features.abs().mean(0)], -1)
        features = features + self.whole_sky(moments)
        for depth, level in reversed(list(enumerate(self.levels))):
            features = skips[depth] + level.up(self.returns[depth](features))
            for block in self.ascent[depth :: len(self.levels)]:
                features = block(features, level)
        return features


class BayesianHead(nn.Module):
    """A residual block and an output layer, all Flipout. Its outputs start near zero."""

    def __init__(self, width: int, outputs: int) -> None:
        super().__init__()
        self.hidden = FlipoutLinear(width, width)
        self.output = zeroed(FlipoutLinear(width, outputs))

    def forward(self, features: Tensor, generator: Generator | None) -> Tensor:
        return self.output(features + functional.silu(self.hidden(features, generator)), generator)
