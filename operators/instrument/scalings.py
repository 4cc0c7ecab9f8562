"""The operators that only multiply: U, T, A, F, D and I.

Their arguments are numbers or, for several sub-bands, one for each along the first axis.
"""

from typing import Any

import torch
from scipy.constants import c, h, k, pi
from torch import Tensor

from operators.core.base import Operator, constant
from operators.core.spaces import SkySpace, Space, TimelineSpace


class Scaling(Operator):
    """y = factor · x, where `factor` broadcasts over the space and `unit` is that of y.

    It is fused into the projection's kernel if it varies only with band and detector.
    """

    factor: Tensor

    def __init__(self, space: Space, factor: Any, unit: str | None = None) -> None:
        super().__init__(space, space.replace(unit=unit or space.unit))
        # A tensor is kept as it is, so that a Parameter stays trainable and a mask is not copied.
        factor = factor if isinstance(factor, Tensor) else constant(factor)
        space.along(factor.detach(), *space.axes)  # raises unless it broadcasts
        if isinstance(factor, torch.nn.Parameter):
            self.factor = factor
        else:
            self.register_buffer("factor", factor)

    def forward(self, values: Tensor) -> Tensor:
        return values * self.factor.to(values.dtype)

    def adjoint(self, values: Tensor) -> Tensor:
        return self.forward(values)

    @property
    def varies_with(self) -> set[str]:
        """The axes along which the factor has more than one value."""
        names = reversed(self.input_space.axes)
        return {
            name for name, size in zip(names, reversed(self.factor.shape), strict=False) if size > 1
        }


class UnitConversion(Scaling):
    """U: × 1e-6 Ω_pixel dB_ν/dT, from µK_CMB to W/m²/Hz; `frequency` in Hz, `temperature` in K."""

    symbol = "U"

    def __init__(self, space: SkySpace, frequency: Any, temperature: float = 2.7255) -> None:
        slope = planck_slope(constant(frequency), temperature)
        factor = 1e-6 * slope * pi / (3 * space.nside**2)
        super().__init__(space, space.along(factor, "band"), "W/m²/Hz")


def planck_slope(frequency: Tensor, temperature: float) -> Tensor:
    """dB_ν/dT = (2kν²/c²) x² eˣ / (eˣ − 1)², with x = hν/kT, in W/m²/sr/Hz/K."""
    x = h * frequency / (k * temperature)
    return 2 * k * (frequency / c) ** 2 * x**2 * x.exp() / x.expm1() ** 2


class Atmosphere(Scaling):
    """T: × the atmosphere's transmission."""

    symbol = "T"

    def __init__(self, space: Space, transmission: Any = 1.0) -> None:
        super().__init__(space, space.along(constant(transmission), "band"))


class Aperture(Scaling):
    """A: × N_horns π r², from W/m²/Hz to W/Hz; `radius` is a horn's effective radius in m."""

    symbol = "A"

    def __init__(self, space: Space, horns: int, radius: Any) -> None:
        super().__init__(space, space.along(horns * pi * constant(radius) ** 2, "band"), "W/Hz")


class Filter(Scaling):
    """F: × the bandwidth in Hz, from W/Hz to W."""

    symbol = "F"

    def __init__(self, space: Space, bandwidth: Any) -> None:
        super().__init__(space, space.along(constant(bandwidth), "band"), "W")


class DetectorIntegration(Scaling):
    """D: × Ω_detector b / Ω_beam, from W/sr to W.

    `solid_angle` is that of each detector, seen from the horns; `beam` is the secondary beam b at
    each detector divided by its solid angle, in 1/sr.
    """

    symbol = "D"

    def __init__(self, space: TimelineSpace, solid_angle: Any, beam: Any) -> None:
        factor = constant(solid_angle) * constant(beam)
        super().__init__(space, space.along(factor, "band", "detector"), "W")


class Transmission(Scaling):
    """I: × the transmission of the optics × each detector's efficiency."""

    symbol = "I"

    def __init__(self, space: TimelineSpace, optics: Any, efficiency: Any) -> None:
        factor = constant(optics)[..., None] * constant(efficiency)
        super().__init__(space, space.along(factor, "band", "detector"))
