"""The laws by which foregrounds change with frequency."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.constants import c, h, k

from qubicml.units import to_cmb

KELVIN_PER_GHZ = 1e9 * h / k
CO_LINE_GHZ = 230.538  # J = 2 → 1
DUST_INDEX, DUST_TEMPERATURE_K = 1.54, 20  # its mean law at high latitudes


@dataclass(frozen=True)
class Component:
    """T_RJ(ν) = amplitude × exp(index x + curvature x²) × g(ν)/g(pivot), with x = ln(ν/pivot).

    g is ν/(exp(hν/kT) − 1) for dust at `temperature` T in K, the table `emissivity` at ν/`peak`
    for spinning dust, and otherwise 1. Frequencies are in GHz and the amplitude is in µK_RJ. Each
    number but the pivot may be a map.
    """

    amplitude: Any
    pivot: float
    index: Any
    curvature: Any = 0.0
    temperature: Any = None
    peak: Any = None
    emissivity: Any = None

    def _shape(self, frequencies: Any) -> Any:
        if self.temperature is not None:
            return frequencies / np.expm1(KELVIN_PER_GHZ * frequencies / self.temperature)
        if self.emissivity is not None:
            return np.interp(frequencies / self.peak, *self.emissivity)
        return 1.0

    def brightness(self, frequencies: Any) -> NDArray:
        """(frequency, pixel) in µK_RJ."""
        column = np.reshape(frequencies, (-1, 1))
        x = np.log(column / self.pivot)
        scaling = np.exp(x * (self.index + self.curvature * x)) * self._shape(column)
        return scaling * (self.amplitude / self._shape(self.pivot))


def emission(components: Iterable[Component], frequencies: Any) -> NDArray:
    """Their sum, as (frequency, pixel) in µK_CMB."""
    total = sum(component.brightness(frequencies) for component in components)
    return total * to_cmb("uK_RJ", np.asarray(frequencies, dtype=float))[:, None]


def relative_emission(
    frequencies: Any, pivot: float, index: Any, temperature: Any = None
) -> NDArray:
    """The emission in µK_CMB over that at the pivot, as (frequency, pixel). See `Component`."""
    law = Component(1.0, pivot, index, temperature=temperature)
    emitted = emission([law], np.r_[pivot, frequencies])
    return emitted[1:] / emitted[0]


def co_line() -> float:
    """∫ T dν in µK_CMB GHz, for a CO line of 1 mK_RJ km/s."""
    return float(to_cmb("mK_RJ", CO_LINE_GHZ) * CO_LINE_GHZ * 1e3 / c)
