"""Foreground components, and PySM's d1 s1 f1 a2 in that form."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.constants import h, k

from qubicml.sky.foregrounds import pysm_sky
from qubicml.units import to_cmb

KELVIN_PER_GHZ = 1e9 * h / k


@dataclass(frozen=True)
class Component:
    """T_RJ(ν) = amplitude × exp(index x + curvature x²) × g(ν)/g(pivot), with x = ln(ν/pivot).

    g is ν/(exp(hν/kT) − 1) for dust at `temperature` T in K, the table `emissivity` at ν/`peak`
    for spinning dust, and otherwise 1. Frequencies are in GHz and the amplitude is in µK_RJ. The
    amplitude is a map, and each other number may be one.
    """

    amplitude: NDArray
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


class Galaxy(NamedTuple):
    dust: Component
    synchrotron: Component
    free_free: Component
    spinning_dust: Component
    fast_spinning_dust: Component


def emission(components: Iterable[Component], frequencies: Any) -> NDArray:
    """Their sum, as (frequency, pixel) in µK_CMB."""
    total = sum(component.brightness(frequencies) for component in components)
    return total * to_cmb("uK_RJ", np.asarray(frequencies, dtype=float))[:, None]


@cache
def pysm_galaxy(nside: int) -> Galaxy:
    """The temperature of PySM's d1 s1 f1 a2, from its templates."""
    dust, synchrotron, free_free, spinning = pysm_sky(["d1", "s1", "f1", "a2"], nside).components

    def component(model: Any, index: Any, **others: Any) -> Component:
        amplitude, pivot = np.asarray(model.I_ref, dtype=float), float(model.freq_ref_I.value)
        arrays = {name: np.asarray(value, dtype=float) for name, value in others.items()}
        return Component(amplitude, pivot, np.asarray(index, dtype=float), **arrays)

    return Galaxy(
        component(dust, dust.mbb_index, temperature=dust.mbb_temperature),
        component(synchrotron, synchrotron.pl_index),
        component(free_free, free_free.pl_index),
        *(
            component(part, -2, peak=part.freq_peak, emissivity=part.emissivity)
            for part in spinning.components
        ),
    )


def scattered(
    galaxy: Galaxy, scatter: float, by_pixel: bool, generator: np.random.Generator
) -> Galaxy:
    """Each amplitude and spectral index times its own draw of N(1, scatter²).

    Spinning dust has no index: its table is its spectrum.
    """

    def factor() -> Any:
        return generator.normal(1, scatter, len(galaxy.dust.amplitude) if by_pixel else None)

    scaled = [replace(part, amplitude=part.amplitude * factor()) for part in galaxy]
    return Galaxy(*(replace(part, index=part.index * factor()) for part in scaled[:3]), *scaled[3:])
