"""The Galaxy's temperature as five components, and PySM's d1 s1 f1 a2 in that form."""

from dataclasses import replace
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from qubicml.sky.emission import Component
from qubicml.sky.foregrounds import pysm_sky


class Galaxy(NamedTuple):
    """The templates from which whole skies of foregrounds are drawn."""

    dust: Component
    synchrotron: Component
    free_free: Component
    spinning_dust: Component
    fast_spinning_dust: Component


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
