"""The laws by which foregrounds change with frequency."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.constants import h, k

from qubicml.units import to_cmb

KELVIN_PER_GHZ = 1e9 * h / k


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
