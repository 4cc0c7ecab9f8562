"""The half-wave plate Hw and the polariser L."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from operators.core.base import Operator, constant
from operators.core.parameters import (
    Constant,
    Derivative,
    Physical,
    along_detectors,
    copy_of,
    multiplier,
)
from operators.core.spaces import Space, TimelineSpace


class HalfWavePlate(Physical):
    """Hw: Q″ = Q′ cos 4φ + U′ sin 4φ and U″ = −Q′ sin 4φ + U′ cos 4φ.

    `angle` is φ at each sample, in radians. The constant `plate_angle` is added to it; P holds what
    that varies by from detector to detector.
    """

    symbol = "Hw"
    constants = {
        "plate_angle": Constant(
            "rad", mimicked_as="overall polarisation angle", gaussian_within=0.08
        )
    }
    values = {"plate_angle": np.zeros((1, 1))}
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

    def _follow(self, changes: Mapping[str, NDArray]) -> None:
        turn = changes["plate_angle"].mean() - self.values["plate_angle"].mean()
        self.angle = self.angle + turn

    def differentiate(self, name: str) -> Derivative:
        return Derivative(terms=[(Turning(self.input_space, 4), self)])


class Turning(Operator):
    """rate · (0, U, −Q): how the Stokes parameters change as Q and U turn at this rate."""

    def __init__(self, space: Space, rate: float) -> None:
        super().__init__(space)
        self.rate = rate

    def forward(self, values: Tensor) -> Tensor:
        if values.shape[-3] == 1:
            return 0 * values
        i, q, u = values.unbind(-3)
        return self.rate * torch.stack([0 * i, u, -q], dim=-3)


def turn_polarisation(values: Tensor, cos: Tensor, sin: Tensor, axis: int) -> Tensor:
    """(I, Q cos + U sin, −Q sin + U cos) along `axis`; intensity alone is left as it is."""
    if values.shape[axis] == 1:
        return values
    i, q, u = values.unbind(axis)
    return torch.stack([i, cos * q + sin * u, cos * u - sin * q], dim=axis)


class Polariser(Physical):
    """L: ((1 + ε) I ± η (1 − ε) Q″)/2, with + for a detector of grid 0 and − for one of grid 1.

    ε is the `leakage` of the crossed polarisation and η the `efficiency` of the plate's modulation,
    as numbers, (detector,) or (sub-band, detector). Without the polariser (`present=False`), grid 0
    sees I and grid 1 sees nothing.
    """

    symbol = "L"
    constants = {
        "plate_efficiency": multiplier(proportional=False, mimicked_as="overall polarised gain"),
        "leakage": Constant("", (-0.999, 0.999), mimicked_as="overall polarised gain"),
    }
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
        self.grid, self.present = constant(grid).expand(space.detectors).numpy(), present
        given = {"plate_efficiency": efficiency, "leakage": leakage}
        self.values = {name: np.atleast_2d(constant(x).numpy()) for name, x in given.items()}
        #: (2, detector) or (2, sub-band, detector): the response to I and to Q″.
        self.register_buffer("response", self._response({}))

    def _response(self, changes: Mapping[str, NDArray]) -> Tensor:
        values, grid = {**self.values, **changes}, torch.tensor(self.grid)[:, None]
        efficiency, leakage = (
            along_detectors(self.output_space, values[x]) for x in self.constants
        )
        through = (1 + leakage) / 2, (0.5 - grid) * (1 - leakage) * efficiency
        rows = torch.broadcast_tensors(*(through if self.present else (1 - grid, 0 * grid)))
        return torch.stack(rows)[..., 0]

    def _follow(self, changes: Mapping[str, NDArray]) -> None:
        self.response = self._response(changes).to(self.response)

    def differentiate(self, name: str) -> Derivative:
        """The response is linear in each constant."""
        slope, one = copy_of(self), np.ones((1, 1))
        slope.response = self._response({name: one}) - self._response({name: 0 * one})
        return Derivative(terms=[(slope,)])

    def row(self, dtype: torch.dtype) -> Tensor:
        """Each detector's row of L, as (..., stokes, detector, 1)."""
        padded = torch.cat([self.response, torch.zeros_like(self.response[:1])])
        return padded[: self.input_space.axes["stokes"]].movedim(0, -2)[..., None].to(dtype)

    def forward(self, values: Tensor) -> Tensor:
        return (values * self.row(values.dtype)).sum(-3)

    def adjoint(self, values: Tensor) -> Tensor:
        return values.unsqueeze(-3) * self.row(values.dtype)
