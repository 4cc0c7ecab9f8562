"""The half-wave plate Hw and the polariser L."""

from typing import Any

import torch
from torch import Tensor

from operators.core.base import Operator, constant
from operators.core.spaces import TimelineSpace


class HalfWavePlate(Operator):
    """Hw: Q″ = Q′ cos 4φ + U′ sin 4φ and U″ = −Q′ sin 4φ + U′ cos 4φ.

    `angle` is φ at each sample, in radians.
    """

    symbol = "Hw"
    angle: Tensor

    def __init__(self, space: TimelineSpace, angle: Any) -> None:
        super().__init__(space)
        self.register_buffer("angle", space.along(constant(angle), "sample").flatten())

    def phases(self) -> Tensor:
        """cos 4φ and sin 4φ, as (sample, 2)."""
        turn = 4 * self.angle.double().expand(self.input_space.axes["sample"])
        return torch.stack([turn.cos(), turn.sin()], dim=-1)

    def forward(self, values: Tensor) -> Tensor:
        cos, sin = self.phases().to(values.dtype).unbind(-1)
        return turn_polarisation(values, cos, sin, axis=-3)

    def adjoint(self, values: Tensor) -> Tensor:
        cos, sin = self.phases().to(values.dtype).unbind(-1)
        return turn_polarisation(values, cos, -sin, axis=-3)


def turn_polarisation(values: Tensor, cos: Tensor, sin: Tensor, axis: int) -> Tensor:
    """(I, Q cos + U sin, −Q sin + U cos) along `axis`; intensity alone is left as it is."""
    if values.shape[axis] == 1:
        return values
    i, q, u = values.unbind(axis)
    return torch.stack([i, cos * q + sin * u, cos * u - sin * q], dim=axis)


class Polariser(Operator):
    """L: ((1 + ε) I ± η (1 − ε) Q″)/2, with + for a detector of grid 0 and − for one of grid 1.

    ε is the `leakage` of the crossed polarisation and η the `efficiency` of the plate's modulation,
    as numbers, (detector,) or (sub-band, detector). Without the polariser (`present=False`), grid 0
    sees I and grid 1 sees nothing.
    """

    symbol = "L"
    response: Tensor

    def __init__(
        self,
        space: TimelineSpace,
        grid: Any = 0,
        present: bool = True,
        leakage: Any = 0.0,
        efficiency: Any = 1.0,
    ) -> None:
        super().__init__(space, space.replace(stokes=None))
        grid, leakage = constant(grid).expand(space.detectors), constant(leakage)
        through = (1 + leakage) / 2, (0.5 - grid) * (1 - leakage) * constant(efficiency)
        rows = torch.broadcast_tensors(*(through if present else (1 - grid, 0 * grid)))
        #: (2, detector) or (2, sub-band, detector): the response to I and to Q″.
        self.register_buffer("response", torch.stack(rows))

    def row(self, dtype: torch.dtype) -> Tensor:
        """Each detector's row of L, as (..., stokes, detector, 1)."""
        padded = torch.cat([self.response, torch.zeros_like(self.response[:1])])
        return padded[: self.input_space.axes["stokes"]].movedim(0, -2)[..., None].to(dtype)

    def forward(self, values: Tensor) -> Tensor:
        return (values * self.row(values.dtype)).sum(-3)

    def adjoint(self, values: Tensor) -> Tensor:
        return values.unsqueeze(-3) * self.row(values.dtype)
