"""The bolometer's lag, B."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from operators.backends.cpu.lag import lag
from operators.backends.cpu.threads import in_threads
from operators.core.base import Operator, View, constant
from operators.core.parameters import Constant, Coordinate, Derivative, Physical
from operators.core.spaces import TimelineSpace

TAU = Constant("s", (0, np.inf))
# A fit keeps τ above Δt over this, where exp(Δt/τ)² is still within float64's range.
SHORTEST_LAG = 300


@dataclass(frozen=True)
class LagCoordinate(Coordinate):
    """u = 1/(exp(Δt/τ) − 1). B⁻¹ is linear in u, so the slope of χ² in u stays where τ ≪ Δt."""

    period: float

    def from_si(self, values: NDArray) -> NDArray:
        with np.errstate(divide="ignore"):
            return 1 / np.expm1((self.period / values).clip(max=SHORTEST_LAG))

    def to_si(self, x: NDArray) -> NDArray:
        return self.period / np.log1p(1 / x)

    def slope(self, x: NDArray) -> NDArray:
        """dτ/du = τ²/(Δt u (1 + u))."""
        return self.to_si(x) ** 2 / (self.period * x * (1 + x))

    def scale(self, x: NDArray) -> NDArray:
        return np.ones_like(x)


class Bolometer(Physical):
    """B: y_t = a y_{t−1} + (1 − a) x_t, with a = exp(−Δt/τ) and y = x at the start of each scan.

    `tau` (a number, (detector,) or (focal plane, detector)) and `period` are in seconds. `starts`
    lists the first sample of each scan. τ is a parameter, frozen until `requires_grad_()`.
    """

    symbol = "B"

    def __init__(
        self, space: TimelineSpace, tau: Any, period: float, starts: Sequence[int] = (0,)
    ) -> None:
        super().__init__(space)
        self.tau = nn.Parameter(constant(tau), requires_grad=False)
        space.along(self.tau, "band", "detector")  # raises unless it broadcasts
        if (self.tau < 0).any() or period <= 0:
            raise ValueError("the bolometer needs tau ≥ 0 and period > 0")
        self.period = period
        self.edges = space.scan_edges(starts)
        self.constants = {"tau": replace(TAU, coordinate=LagCoordinate(period))}

    @property
    def values(self) -> Mapping[str, NDArray]:  # type: ignore[override]
        return {"tau": np.atleast_2d(self.tau.detach().cpu().double().numpy().copy())}

    def set_constants(self, values: Mapping[str, NDArray]) -> None:
        if (tau := values.get("tau")) is not None:
            tensor = constant(tau if len(tau) > 1 else tau.squeeze()).to(self.tau)
            self.tau = nn.Parameter(tensor, self.tau.requires_grad)

    def differentiate(self, name: str) -> Derivative:
        """dB/du = −B d(B⁻¹)/du B, and B⁻¹y = y + u (y_t − y_{t−1})."""
        return Derivative(terms=[(self, _Falls(self), self)])

    def decay(self) -> Tensor:
        """a, as (detector,) or (focal plane, detector)."""
        decay = torch.exp(-self.period / self.tau.double().clamp(min=1e-30))
        return decay.expand(*decay.shape[:-1], self.input_space.axes["detector"])

    def forward(self, values: Tensor) -> Tensor:
        return _Lag.apply(values, self.decay(), self.edges, False)

    def adjoint(self, values: Tensor) -> Tensor:
        return _Lag.apply(values, self.decay(), self.edges, True)

    def stages(self) -> list[Operator]:
        instant = not self.trainable and self.decay().max() < np.finfo(float).eps
        return [] if instant else [self]

    def plain(self) -> Operator:
        return PlainBolometer(self)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()} s, period={self.period:.4g} s"


def steps(values: Tensor, edges: NDArray) -> Tensor:
    """y_t − y_{t−1}, and zero at the start of each scan."""
    within = values.new_ones(values.shape[-1])
    within[edges[:-1]] = 0
    return values.diff(prepend=values[..., :1]) * within


class _Falls(View):
    """y_{t−1} − y_t, within the bolometer's scans."""

    operator: Bolometer

    def forward(self, values: Tensor) -> Tensor:
        return steps(values, self.operator.edges).neg_()


class _Lag(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, values: Tensor, decay: Tensor, edges: NDArray, transposed: bool
    ) -> Tensor:
        source = values.reshape(-1, values.shape[-1]).contiguous().numpy(force=True)
        out, a = np.empty_like(source), decay.numpy(force=True).ravel()
        in_threads(
            lambda rows: lag(rows, source, a, edges, transposed, out), np.arange(len(source))
        )
        result = torch.from_numpy(out.reshape(values.shape)).to(values.device)
        ctx.edges, ctx.transposed = edges, transposed
        ctx.save_for_backward(decay, result if ctx.needs_input_grad[1] else None)
        return result

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor | None, None, None]:
        decay, result = ctx.saved_tensors
        pulled = _Lag.apply(gradient, decay, ctx.edges, not ctx.transposed)
        if not ctx.needs_input_grad[1]:
            return pulled, None, None, None
        # dB = −B d(B⁻¹) B, and B⁻¹y = y + steps(y) a / (1 − a).
        left, right = (result, pulled) if ctx.transposed else (pulled, result)
        overlap = (left.double() * steps(right, ctx.edges)).sum(-1).sum_to_size(decay.shape)
        return pulled, -overlap / (1 - decay) ** 2, None, None


class PlainBolometer(View):
    """B as a loop over samples."""

    operator: Bolometer

    def forward(self, values: Tensor) -> Tensor:
        a, starts = self.operator.decay().to(values.dtype), set(self.operator.edges.tolist())
        out: list[Tensor] = []
        for t, sample in enumerate(values.unbind(-1)):
            out.append(sample if t in starts else a * out[-1] + (1 - a) * sample)
        return torch.stack(out, dim=-1)
