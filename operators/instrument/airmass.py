"""The part of the atmosphere's transmission that changes along a scan."""

from typing import Any

import torch
from torch import Tensor, nn

from operators.core.base import Operator, constant
from operators.core.spaces import TimelineSpace

LOWEST_SINE = 0.1  # of the elevation, below which a flat atmosphere is no guide


class Airmass(Operator):
    """Tm: × exp(−(τ_dry + κ w)/sin e), at the `elevation` e of each sample, in radians.

    The parameter `water` is w, the precipitable water vapour in mm. `opacity` is κ, the zenith's
    for each mm, with one value for each focal plane.
    """

    symbol = "Tm"
    airmass: Tensor
    opacity: Tensor

    def __init__(
        self, space: TimelineSpace, elevation: Any, opacity: Any, water: float, dry: float = 0.0
    ) -> None:
        super().__init__(space)
        self.water, self.dry = nn.Parameter(constant(water), requires_grad=False), dry
        self.register_buffer("airmass", 1 / constant(elevation).sin().clamp(min=LOWEST_SINE))
        self.register_buffer("opacity", space.along(constant(opacity).squeeze(), "band"))

    def transmission(self) -> Tensor:
        return torch.exp(-(self.dry + self.opacity * self.water) * self.airmass)

    def forward(self, values: Tensor) -> Tensor:
        return values * self.transmission().to(values.dtype)

    def adjoint(self, values: Tensor) -> Tensor:
        return self.forward(values)
