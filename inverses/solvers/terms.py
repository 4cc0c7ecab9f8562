"""One chunk of data's terms in the normal equations, for any linear model."""

import math
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from operators.core.base import Operator
from operators.core.checks import require_linear
from operators.core.sequential import Sequential
from operators.instrument.scalings import Scaling

DIAGONAL_PROBES = 32


class Term:
    """HᵀWH and HᵀW d, for the model d = H x + n and the weights W = N⁻¹."""

    #: The largest entry of W^½ H, by which values are brought within float32's range.
    gain = 1.0

    def __init__(self, observe: Operator, weights: Operator | None = None) -> None:
        self.observe, self.space = observe, observe.input_space
        self.weights = Scaling(observe.output_space, 1.0) if weights is None else weights
        require_linear(observe, self.weights)

    @cached_property
    def normal(self) -> Sequential:
        return Sequential(self.observe, self.weights, self.observe.T)

    @cached_property
    def valid_samples(self) -> int:
        return math.prod(self.observe.output_space.shape)

    def product(self, values: Tensor, precision: torch.dtype) -> Tensor:
        """HᵀWH x, in float64, for one x or a batch."""
        # At this size the timelines are near σ and the result near √A, all within float32's range.
        low, high = values.detach().flatten(-len(self.space.shape)).aminmax(dim=-1)
        size = torch.maximum(-low, high)
        size = size.where(size > 0, 1).reshape(*size.shape, *[1] * len(self.space.shape))
        size = size * self.gain
        return self.normal((values / size).to(precision)).double() * size

    def project_back(self, data: Tensor, precision: torch.dtype) -> tuple[Tensor, NDArray]:
        """HᵀW d in float64, and dᵀW d, for one d or a batch."""
        weighted = self.weights(data := data.to(precision))
        power = (weighted * data).detach().flatten(-len(self.weights.input_space.shape)).sum(-1)
        require_finite(power.numpy())
        return self.observe.adjoint(weighted).double(), power.numpy()

    @torch.no_grad()
    def diagonal(self) -> Tensor:
        """That of HᵀWH, to about a quarter: the mean square of HᵀW^½ z over random signs z."""
        generator, shape = torch.Generator().manual_seed(0), self.weights.input_space.shape
        total = torch.zeros(self.space.shape, dtype=torch.float64)
        for _ in range(DIAGONAL_PROBES):
            signs = random_signs(shape, generator)
            root = (signs * self.weights(signs)).abs().sqrt()
            total += self.observe.adjoint(root * random_signs(shape, generator)).square()
        return total / DIAGONAL_PROBES


def random_signs(shape: Sequence[int], generator: torch.Generator) -> Tensor:
    return (2 * torch.randint(2, tuple(shape), generator=generator) - 1).double()


def require_finite(powers: NDArray) -> None:
    if not np.isfinite(powers).all():
        raise ValueError("the timelines hold NaN or inf: give those samples no weight, and zero")


class Processes(Protocol):
    """The processes between which the chunks are divided. All must make the same calls."""

    def total(self, value: Any) -> Any:
        """The sum of every process's number, array or tensor. One that has none gives 0."""

    def gather(self, value: Any) -> list:
        """Every process's value."""


class Chunks(NamedTuple):
    """This process's part of the data, as a function for each chunk that gives its term.

    A function may build its term afresh at each call, so that only one is in memory, and gives
    None for a chunk with no weight.
    """

    terms: Sequence[Callable[[], Any]]
    processes: Processes | None = None
