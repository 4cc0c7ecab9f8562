"""The operators that only multiply: U, T, A, F, D and I.

Their arguments are numbers or, for several sub-bands, one for each along the first axis.
"""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.constants import c, h, k, pi
from torch import Tensor

from operators.core.base import constant
from operators.core.parameters import Derivative, Physical, along_detectors, multiplier
from operators.core.spaces import SkySpace, Space, TimelineSpace
from operators.instrument.derivatives import GEOMETRY_STEP

ONE = np.ones((1, 1))


class Scaling(Physical):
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

    def _part(self, name: str, value: NDArray) -> NDArray:
        """What the factor is proportional to, for this value of a constant."""
        return value if "detector" in self.input_space.axes else value.mean(keepdims=True)

    def _follow(self, changes: Mapping[str, NDArray]) -> None:
        for name, value in changes.items():
            ratio = self._part(name, value) / self._part(name, self.values[name])
            self.factor = self.factor * along_detectors(self.input_space, ratio).to(self.factor)

    def differentiate(self, name: str) -> Derivative:
        return Derivative(rate=1 / self._part(name, self.values[name]))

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
    constants = {"atmosphere_transmission": multiplier()}

    def __init__(self, space: Space, transmission: Any = 1.0) -> None:
        super().__init__(space, space.along(constant(transmission), "band"))
        self.values = {"atmosphere_transmission": ONE * self.factor.mean().item()}


class Aperture(Scaling):
    """A: × N_horns π r², from W/m²/Hz to W/Hz; `radius` is a horn's effective radius in m."""

    symbol = "A"
    constants = {"aperture": multiplier()}
    values = {"aperture": ONE}

    def __init__(self, space: Space, horns: int, radius: Any) -> None:
        super().__init__(space, space.along(horns * pi * constant(radius) ** 2, "band"), "W/Hz")


class Filter(Scaling):
    """F: × the bandwidth in Hz, from W/Hz to W."""

    symbol = "F"
    constants = {"bandwidth": multiplier()}
    values = {"bandwidth": ONE}

    def __init__(self, space: Space, bandwidth: Any) -> None:
        super().__init__(space, space.along(constant(bandwidth), "band"), "W")


class DetectorIntegration(Scaling):
    """D: × Ω_detector b / Ω_beam, from W/sr to W.

    `solid_angle` is that of each detector, seen from the horns; `beam` is the secondary beam b at
    each detector divided by its solid angle, in 1/sr. They are for detectors of this `area` in m²
    and this `focal_length` in m. `at_focus` gives their product at any other focal length, as
    (sub-band, detector).
    """

    symbol = "D"
    constants = {"detector_area": multiplier("m²")}

    def __init__(
        self,
        space: TimelineSpace,
        solid_angle: Any,
        beam: Any,
        area: float | None = None,
        focal_length: NDArray = ONE,
        at_focus: Callable[[NDArray], NDArray] | None = None,
    ) -> None:
        product = constant(solid_angle) * constant(beam)
        super().__init__(space, space.along(product, "band", "detector"), "W")
        self.at_focus = at_focus
        self.values = ({"detector_area": ONE * area} if area else {}) | (
            {"focal_length": focal_length} if at_focus else {}
        )

    def _part(self, name: str, value: NDArray) -> NDArray:
        return self.at_focus(value) if self.at_focus and name == "focal_length" else value

    def differentiate(self, name: str) -> Derivative:
        if name != "focal_length":
            return super().differentiate(name)
        here, there = (self._part(name, self.values[name] + x) for x in (0, GEOMETRY_STEP))
        rate = along_detectors(self.output_space, (there / here - 1) / GEOMETRY_STEP)
        return Derivative(terms=[(self, Scaling(self.output_space, rate))])


class Transmission(Scaling):
    """I: × the transmission of the optics × each detector's efficiency.

    T, A and F act on the sky, so I holds what their constants vary by from detector to detector.
    """

    symbol = "I"
    constants = {"gain": multiplier(), "optics_transmission": multiplier()}

    def __init__(self, space: TimelineSpace, optics: Any, efficiency: Any) -> None:
        product = constant(optics)[..., None] * constant(efficiency)
        super().__init__(space, space.along(product, "band", "detector"))
        factors = "gain", *Atmosphere.constants, *Aperture.constants, *Filter.constants
        self.values = dict.fromkeys(factors, ONE) | {
            "optics_transmission": ONE * constant(optics).flatten()[0].item()
        }

    def _part(self, name: str, value: NDArray) -> NDArray:
        return value if name in self.constants else value / value.mean()

    def differentiate(self, name: str) -> Derivative:
        value = self.values[name]
        return Derivative(rate=1 / value - (0 if name in self.constants else 1 / value.mean()))
