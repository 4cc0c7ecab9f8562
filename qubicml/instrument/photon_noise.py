"""Photon noise, with the sources and solid angles of the QUBIC collaboration's budget."""

import numpy as np
from numpy.typing import NDArray
from scipy.constants import c, h, k

from qubicml.errors import InputError
from qubicml.instrument.bands import SubBand
from qubicml.instrument.hardware import Component
from qubicml.instrument.model import Instrument

# Solid angles in sr under which a detector sees the cold stop, and the combiner's mirrors.
COLD_STOP = 0.09
COMBINER = np.pi / 5
# ∫ x⁴/(eˣ − 1) dx and ∫ x⁴/(eˣ − 1)² dx over all frequencies, for the last, unfiltered, element.
WHOLE_SPECTRUM = (24.9, 1.1)
HORNS = "ba2ba"


def photon_nep(instrument: Instrument, band: int) -> NDArray:
    """Each detector's photon NEP over a whole band, in W/√Hz, however it is cut into sub-bands.

    A source with occupation n, seen with efficiency η through g modes a second, adds
    2 (hν)² g ηn (1 + ηn) to NEP².
    """
    settings, hardware = instrument.settings, instrument.hardware
    single = settings.instrument.type == "single"
    centre = instrument.sub_bands[0] if single else SubBand(band, band, 0)
    frequency, width = 1e9 * band, 1e9 * band * settings.instrument.relative_bandwidth
    parts = [*_sky(instrument, centre.frequency), *hardware.optics[band]]
    names = [part.name for part in parts]
    if HORNS not in names:
        raise InputError(f"photon noise needs the horns, {HORNS!r}, in the optics table")
    horns = names.index(HORNS)
    transmissions = np.array([part.transmission for part in parts])
    efficiency, area = np.array(hardware.detectors.efficiency), hardware.detectors.area_m2
    beam = hardware.beam(instrument.detector_angles, centre.frequency)
    through_horns = hardware.horns.count * np.pi * instrument.detector_solid_angles * beam

    def thermal(
        part: Component, eta: NDArray, etendue: NDArray | float, whole: bool = False
    ) -> NDArray:
        shot, bunching = (
            WHOLE_SPECTRUM if whole else _integrals(part.temperature_k, frequency, width)
        )
        scale = (k * part.temperature_k) ** 5 / (c**2 * h**3)
        return 2 * part.polarisations * etendue * scale * eta * (shot + eta * bunching)

    # The cryostat around the horns, through the last four elements.
    total = thermal(parts[horns], efficiency * transmissions[-4:].prod(), area * COLD_STOP)
    for place, part in enumerate(parts):
        eta = part.emissivity * transmissions[place + 1 :].prod() * efficiency
        if place < horns:
            etendue = through_horns * instrument.horn_radius(centre) ** 2
            modes = part.polarisations * etendue * (frequency / c) ** 2 * width
            occupation = eta / np.expm1(h * frequency / (k * part.temperature_k))
            total += 2 * (h * frequency) ** 2 * modes * occupation * (1 + occupation)
        elif place == horns:
            total += thermal(part, eta, through_horns * hardware.horns.radius_m**2)
        elif place == len(parts) - 1:
            total += thermal(part, eta, area * np.pi, whole=True)
        else:
            fills_view = band == 150 and place >= len(parts) - 4
            solid_angle = COLD_STOP if place == horns + 2 else np.pi if fills_view else COMBINER
            total += thermal(part, eta, area * solid_angle * beam)
    return np.sqrt(total)


def _sky(instrument: Instrument, frequency: float) -> list[Component]:
    """The CMB and the atmosphere. A sky above 100 K is a laboratory wall, with no atmosphere."""
    sky, noise = instrument.settings.sky, instrument.settings.noise
    share = (frequency - 150) / (220 - 150)
    temperature = (1 - share) * noise.atmosphere_150_k + share * noise.atmosphere_220_k
    emissivity = (1 - share) * noise.emissivity_150 + share * noise.emissivity_220
    emissivity = max(emissivity, 0) if sky.temperature_k <= 100 else 0
    return [
        Component("cmb", sky.temperature_k, 1, 1, 1),
        Component("atmosphere", temperature, sky.atmosphere_transmission, emissivity, 1),
    ]


def _integrals(temperature: float, frequency: float, width: float) -> tuple[float, float]:
    """∫ x⁴ n dx and ∫ x⁴ n² dx across the band, with x = hν/kT and n = 1/(eˣ − 1)."""
    nodes, weights = np.polynomial.legendre.leggauss(24)
    x = h * (frequency + nodes * width / 2) / (k * temperature)
    measure, occupation = weights * x**4 * h * width / (2 * k * temperature), 1 / np.expm1(x)
    return measure @ occupation, measure @ occupation**2
