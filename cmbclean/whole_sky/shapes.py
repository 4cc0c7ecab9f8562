"""New shapes for the Galaxy: PySM's turned and distorted, or drawn from nothing."""

from dataclasses import dataclass, fields, replace

import numpy as np
from ducc0.healpix import Healpix_Base
from numpy.typing import NDArray
from scipy.spatial.transform import Rotation

from cmbclean.whole_sky.galaxy import Galaxy
from operators.core.harmonics import Harmonics
from qubicml.sky.emission import Component
from qubicml.sky.fields import unit_field

SPINNING_WIDTH = 0.5  # in ln ν


@dataclass(frozen=True)
class Dice:
    """Random numbers and random maps for one sky."""

    harmonics: Harmonics
    generator: np.random.Generator

    def chance(self, probability: float) -> bool:
        return self.generator.random() < probability

    def factor(self, low: float, high: float) -> float:
        """Uniform in its logarithm."""
        return low * (high / low) ** self.generator.random()

    def field(self, low: float = 0.5, high: float = 3.2) -> NDArray:
        """A map of variance 1 with C_ℓ ∝ (ℓ + 3)^−slope, for a slope from `low` to `high`."""
        shape = (np.arange(self.harmonics.lmax + 1) + 3.0) ** -self.generator.uniform(low, high)
        return unit_field(self.harmonics, shape, self.generator)

    def varying(self, mean: float, between_skies: float, across_the_sky: float) -> NDArray:
        """A map about a draw of N(mean, between_skies²). Its spread is up to `across_the_sky`."""
        spread = across_the_sky * self.factor(0.1, 1)
        return self.generator.normal(mean, between_skies) + spread * self.field()


def spinning(amplitude: NDArray, pivot: float, peak_ghz: NDArray, width: float) -> Component:
    """Spinning dust with a flux ∝ exp(−ln²(ν/peak)/2 width²)."""
    return Component(amplitude, pivot, np.log(peak_ghz / pivot) / width**2 - 2, -0.5 / width**2)


def turned(galaxy: Galaxy, dice: Dice) -> Galaxy:
    """Turned about the pole, mirrored half of the time, and tilted a third of the time."""
    if dice.chance(1 / 3):
        rotation = Rotation.random(rng=dice.generator)
    else:
        rotation = Rotation.from_euler("z", dice.generator.uniform(0, 2 * np.pi))
    directions = rotation.apply(dice.harmonics.directions) * (-1 if dice.chance(0.5) else 1)
    origins = Healpix_Base(dice.harmonics.nside, "RING").vec2pix(directions)

    def moved(part: Component) -> Component:
        values = {field.name: getattr(part, field.name) for field in fields(part)}
        maps = {name: x[origins] for name, x in values.items() if np.shape(x) == origins.shape}
        return replace(part, **maps)

    return Galaxy(*map(moved, galaxy))


def distorted(galaxy: Galaxy, dice: Dice) -> Galaxy:
    """Each amplitude with a new scale and contrast, times log-normal maps, shared and its own."""
    shared = dice.factor(0.5, 1.5) * np.exp(dice.varying(0, 0, 0.5))

    def changed(part: Component) -> Component:
        contrast = (part.amplitude / np.median(part.amplitude)).clip(1e-3)
        own = np.exp(dice.varying(0, 0.35, 0.6)) * contrast ** dice.generator.normal(0, 0.06)
        return replace(part, amplitude=part.amplitude * shared * own)

    return Galaxy(*map(changed, galaxy))


def synthetic(dice: Dice) -> Galaxy:
    """Log-normal emission around a warped disc with a bulge, near the Galaxy's brightness."""
    x, _, z = dice.harmonics.directions.T
    height = np.abs(z + 0.015 * dice.field(3, 4))
    gas, stars = dice.field(2.2, 3), dice.field(1.8, 2.6)

    def amplitude(median: float, thickness: float, power: float, clumps: NDArray) -> NDArray:
        bulge = 1 + 4 * np.exp(2.5 * (x - 1) - height / (3 * thickness))
        shape = bulge * np.exp(clumps) / (height + thickness * dice.factor(0.7, 1.5)) ** power
        return median * shape / np.median(shape)

    dust = amplitude(80, 0.025, 1.3, 0.7 * gas)
    cosmic_rays = 0.1 * gas + 0.1 * stars + 0.3 * dice.field(2.4, 3.2)
    return Galaxy(
        Component(dust, 545, dice.varying(1.54, 0, 0.05), temperature=dice.varying(21, 0, 2.5)),
        Component(amplitude(1.6e7, 0.05, 0.85, cosmic_rays), 0.408, dice.varying(-3, 0, 0.08)),
        Component(amplitude(18, 0.02, 1.5, 0.5 * gas + 0.9 * stars), 30, -2.14),
        spinning(0.6 * dust, 22.8, dice.varying(19, 0, 1), SPINNING_WIDTH),
        spinning(0.08 * dust, 41, np.array(33.0), SPINNING_WIDTH),
    )
