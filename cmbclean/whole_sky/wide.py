"""The wide family: foregrounds that differ from PySM's in every way that the real sky may."""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from cmbclean.whole_sky.galaxy import Galaxy, scattered
from cmbclean.whole_sky.shapes import SPINNING_WIDTH, Dice, distorted, spinning, synthetic, turned
from qubicml.sky.emission import KELVIN_PER_GHZ, Component, emission
from qubicml.units import T_CMB, to_cmb

CO_LINES_GHZ = np.array([115.27, 230.54, 345.8])
CO_UK_CMB = np.array([14.0, 26.0, 50.0])  # for 1 K km/s in the first line, in bands like Planck's
HALF_BAND = 0.17  # of the frequency


def wide_foregrounds(templates: Galaxy | None, frequencies: NDArray, dice: Dice) -> NDArray:
    """One draw as (frequency, pixel) in µK_CMB. Without `templates` every shape is synthetic."""
    galaxy = synthetic(dice) if templates is None or dice.chance(0.3) else templates
    galaxy = turned(galaxy, dice)
    if dice.chance(0.85):
        galaxy = distorted(galaxy, dice)
    if dice.chance(0.25):
        return emission(_with_scatter(galaxy, dice), frequencies)

    galaxy = _with_new_spectra(galaxy, dice)
    # A band's centre is uncertain, and its width moves that centre toward the brighter side.
    centres = frequencies * np.exp(
        dice.generator.normal(0, dice.factor(2e-3, 0.02), len(frequencies))
    )
    shift = np.exp(dice.generator.uniform(0, 0.02))
    dust, *falling = galaxy
    return (
        _seen([dust, _infrared_background(dice)], centres * shift, frequencies)
        + _seen([*falling, _radio_sources(dust, dice)], centres / shift, frequencies)
        + _carbon_monoxide(dust, frequencies, dice)
        + _clusters(frequencies, dice)
    )


def _seen(components: list[Component], effective: NDArray, nominal: NDArray) -> NDArray:
    """Emission at the `effective` frequencies, in bands that are calibrated at the `nominal`."""
    recalibration = to_cmb("uK_RJ", nominal) / to_cmb("uK_RJ", effective)
    return emission(components, effective) * recalibration[:, None]


def _at_23_ghz(synchrotron: Component) -> Component:
    return replace(synchrotron, amplitude=synchrotron.brightness(23)[0], pivot=23)


def _with_scatter(galaxy: Galaxy, dice: Dice) -> Galaxy:
    """The paper's scatter, at other sizes and read in its other possible senses."""
    scatter, by_pixel = dice.generator.uniform(0.04, 0.12), dice.chance(0.75)
    if dice.chance(0.3):
        galaxy = galaxy._replace(synchrotron=_at_23_ghz(galaxy.synchrotron))
    changed = scattered(galaxy, scatter, by_pixel, dice.generator)
    if dice.chance(0.4):
        free_free = replace(changed.free_free, index=galaxy.free_free.index)
        changed = changed._replace(free_free=free_free)
    if (slow := changed.spinning_dust).peak is not None and dice.chance(0.3):
        factor = dice.generator.normal(1, scatter, slow.peak.shape if by_pixel else None)
        changed = changed._replace(spinning_dust=replace(slow, peak=slow.peak * factor))
    return changed


def _with_new_spectra(galaxy: Galaxy, dice: Dice) -> Galaxy:
    dust, synchrotron, free_free, slow, fast = galaxy
    normal = dice.generator.normal
    # From 0 at the poles to about 1 in the inner plane, for trends with brightness.
    depth = np.log1p(dust.amplitude / np.median(dust.amplitude)) / 5
    dust_index = dice.varying(1.55, 0.08, 0.2) + normal(0.05, 0.1) * depth
    temperature = (dice.varying(20, 1.5, 3) + normal(0, 2) * depth).clip(10)
    # Below about 250 GHz dust may flatten or steepen: the curvature turns on that point.
    millimetre = Component(
        dust.brightness(250)[0], 250, dust_index, normal(0.01, 0.02), temperature
    )
    synchrotron_index = dice.varying(-3.05, 0.12, 0.3) + normal(0.15, 0.15) * depth
    peaks = (
        np.exp(dice.varying(np.log(peak), 0.12, 0.2) + normal(0.05, 0.1) * depth)
        for peak in (20, 32)
    )
    return Galaxy(
        millimetre,
        replace(_at_23_ghz(synchrotron), index=synchrotron_index, curvature=normal(-0.02, 0.04)),
        replace(free_free, index=dice.varying(-2.125, 0.015, 0.02), curvature=-0.008),
        *(
            spinning(part.amplitude, part.pivot, peak, SPINNING_WIDTH * dice.factor(0.8, 1.25))
            for part, peak in zip((slow, fast), peaks, strict=True)
        ),
    )


def _points(count: int, power: float, dice: Dice, odds: NDArray | None = None) -> NDArray:
    """A map of `count` sources above 1, with N(> S) ∝ S^−power up to 100."""
    places = dice.generator.choice(dice.harmonics.size, count, p=odds)
    fluxes = dice.generator.uniform(100**-power, 1, count) ** (-1 / power)
    return np.bincount(places, fluxes, dice.harmonics.size)


def _radio_sources(dust: Component, dice: Dice) -> Component:
    """Quasars, about 300 of them above 1 Jy, and bright sources in the Galaxy, at 40 GHz."""
    number = dice.factor(0.3, 1.7)
    odds = dust.amplitude.clip(0) / dust.amplitude.clip(0).sum()
    janskys = 0.3 * _points(int(1600 * number), 1.4, dice)
    janskys += 5 * _points(int(80 * number), 0.9, dice, odds)
    per_jansky = (
        to_cmb("MJy/sr", 40) / to_cmb("uK_RJ", 40) * 1e-6 * dice.harmonics.size / (4 * np.pi)
    )
    return Component(janskys * per_jansky, 40, dice.generator.normal(-2.25, 0.28, len(janskys)))


def _infrared_background(dice: Dice) -> Component:
    """About 1 µK_RJ on the scale of two degrees, at 353 GHz."""
    amplitude = dice.factor(0.3, 2) * dice.harmonics.nside / 32 * dice.field(0.5, 1.2)
    return Component(amplitude, 353, dice.generator.normal(1.2, 0.15), temperature=14.0)


def _carbon_monoxide(dust: Component, frequencies: NDArray, dice: Dice) -> NDArray:
    """Lines from the densest dust, in the bands that hold them."""
    column = dust.brightness(353)[0].clip(0)
    intensity = 0.012 * column**2 / (column + 500) * np.exp(dice.varying(-0.3, 0.5, 0.6))
    inside = np.abs(CO_LINES_GHZ / frequencies[:, None] - 1) < HALF_BAND
    lines = CO_UK_CMB * np.exp(dice.generator.normal(0, 0.2, 3)) * dice.chance(0.8)
    return np.outer(inside @ lines, intensity * np.exp(dice.varying(0, 0, 0.1)))


def _clusters(frequencies: NDArray, dice: Dice) -> NDArray:
    """The thermal Sunyaev-Zeldovich effect: ΔT = T y (x coth(x/2) − 4), with x = hν/kT."""
    x = KELVIN_PER_GHZ * frequencies / T_CMB
    compton = (
        5e-8 * dice.factor(0.3, 1.5) * (dice.harmonics.nside / 32) ** 2 * _points(1500, 1.5, dice)
    )
    return 1e6 * T_CMB * np.outer(x / np.tanh(x / 2) - 4, compton)
