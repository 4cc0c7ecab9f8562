"""Layers whose weights are independent Normals, sampled by Flipout (Wen et al. 2018)."""

import torch
from torch import Tensor, nn
from torch.nn import functional

INITIAL_SPREAD = -5.0  # softplus gives σ = 0.007


class Flipout(nn.Module):
    """y = W̄x + r ∘ ΔW(s ∘ x), with one ΔW ~ N(0, σ²) a batch and random signs r and s a sky.

    The prior of each weight is N(0, 1). The bias is a plain parameter.
    """

    def __init__(self, plain: nn.Linear | nn.Conv2d) -> None:
        super().__init__()
        self.weight, self.bias = plain.weight, plain.bias
        self.spread = nn.Parameter(torch.full_like(plain.weight, INITIAL_SPREAD))

    def multiply(self, values: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        raise NotImplementedError

    def sign_shape(self, values: Tensor) -> tuple[int, ...]:
        """(sky, channel), shaped to multiply `values`."""
        raise NotImplementedError

    def forward(self, values: Tensor, generator: torch.Generator | None) -> Tensor:
        if generator is None:
            return self.multiply(values, self.weight, self.bias)

        def signs(like: Tensor) -> Tensor:
            return (2 * torch.randint(2, self.sign_shape(like), generator=generator) - 1).to(like)

        noise = torch.randn(self.weight.shape, generator=generator).to(self.weight)
        change = functional.softplus(self.spread) * noise
        if self.sign_shape(values)[0] == 1:  # one sky needs no signs, and so half the work
            return self.multiply(values, self.weight + change, self.bias)
        mean = self.multiply(values, self.weight, self.bias)
        return torch.addcmul(mean, self.multiply(values * signs(values), change, None), signs(mean))

    def divergence(self) -> Tensor:
        """KL(N(W̄, σ²) ‖ N(0, 1)) = Σ (W̄² + σ² − 1)/2 − ln σ."""
        sigma = functional.softplus(self.spread)
        return ((self.weight**2 + sigma**2 - 1) / 2 - sigma.log()).sum()


class FlipoutConvolution(Flipout):
    """On images (sky, channel, row, column), padded with zeros."""

    def __init__(self, inputs: int, outputs: int, kernel: tuple[int, int], stride: int = 1) -> None:
        super().__init__(nn.Conv2d(inputs, outputs, kernel))
        self.stride, self.padding = stride, (kernel[0] // 2, kernel[1] // 2)

    def multiply(self, values: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return functional.conv2d(values, weight, bias, self.stride, self.padding)

    def sign_shape(self, values: Tensor) -> tuple[int, ...]:
        return (*values.shape[:2], 1, 1)


class FlipoutLinear(Flipout):
    """On features (pixel, sky, channel)."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__(nn.Linear(inputs, outputs))

    def multiply(self, values: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return functional.linear(values, weight, bias)

    def sign_shape(self, values: Tensor) -> tuple[int, ...]:
        return values.shape[1:]
