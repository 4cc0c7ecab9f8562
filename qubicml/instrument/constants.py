"""The physical constants that can be set or fitted by name."""

import difflib
import re
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from operators.core.parameters import Constant
from operators.instrument import scalings
from operators.instrument.bolometer import TAU
from operators.instrument.polarisation import HalfWavePlate, Polariser
from operators.instrument.projection import PEAK, POSITIONS
from qubicml.errors import InputError
from qubicml.instrument.model import Instrument

#: All that the instrument's operators declare, but for the peaks, whose number varies.
CONSTANTS: dict[str, Constant] = {
    "tau": TAU,
    **scalings.Transmission.constants,
    **scalings.Atmosphere.constants,
    **scalings.Aperture.constants,
    **scalings.Filter.constants,
    **scalings.DetectorIntegration.constants,
    **HalfWavePlate.constants,
    **Polariser.constants,
    **POSITIONS,
}


def instrument_constant(name: str) -> Constant | None:
    """The instrument's constant of this name, if there is one."""
    return PEAK if re.fullmatch(r"peak_\d+", name) else CONSTANTS.get(name)


def require_known(name: str, known: Collection[str], what: str) -> None:
    if name not in known:
        close = difflib.get_close_matches(name, known, n=1)
        hint = f"did you mean {close[0]!r}?" if close else f"they are {', '.join(known)}"
        raise InputError(f"{name!r} is not one of {what}; {hint}")


def require_within(name: str, values: NDArray, constant: Constant) -> None:
    low, high = constant.bounds
    if not ((low <= values) & (values <= high)).all():
        raise InputError(f"{name} must lie between {low:g} and {high:g}")


def by_detector(name: str, values: Any, shape: tuple[int, int], shared_only: bool) -> NDArray:
    """One value, or one for each focal plane, detector, or detector of each plane.

    The result is (focal plane, detector), with length one where it does not vary.
    """
    array, (planes, detectors) = np.asarray(values, dtype=float), shape
    shapes = {1: (1, 1)}
    if not shared_only:
        shapes |= {planes: (planes, 1), detectors: (1, detectors), planes * detectors: shape}
    if array.size not in shapes:
        sizes = " or ".join(map(str, shapes))
        raise InputError(f"{name} has {array.size} values, but this instrument takes {sizes}")
    return array.reshape(shapes[array.size])


class Constants:
    """One instrument's constants: those `given`, and the nominal rest."""

    def __init__(self, instrument: Instrument, given: Mapping[str, Any]) -> None:
        settings, hardware = instrument.settings, instrument.hardware
        self.shape = settings.instrument.planes, len(instrument)
        self.sub_bands = len(instrument.sub_bands)
        self.peak_names = [f"peak_{number}" for number in range(instrument.peak_count)]
        self.known = CONSTANTS | dict.fromkeys(self.peak_names, PEAK)
        self.nominal = {name: float(c.is_factor) for name, c in self.known.items()} | {
            "tau": instrument.for_each_detector(settings.instrument.tau_s, "tau"),
            "atmosphere_transmission": settings.sky.atmosphere_transmission,
            "detector_area": hardware.detectors.area_m2,
            "optics_transmission": instrument.optics_transmission(instrument.sub_bands[0]),
            "focal_length": settings.instrument.focal_length_m,
            "horn_spacing": hardware.horns.spacing_m,
        }
        self.given = given
        for name in self.given:
            require_within(name, self[name], self.describe(name))

    def describe(self, name: str) -> Constant:
        require_known(name, self.known, "the instrument's constants")
        return self.known[name]

    def __getitem__(self, name: str) -> NDArray:
        """As (focal plane, detector), with length one where it does not vary."""
        return self.shaped(name, self.given.get(name, self.nominal.get(name)))

    def shaped(self, name: str, values: object) -> NDArray:
        return by_detector(name, values, self.shape, self.describe(name).shared_only)

    def by_sub_band(self, name: str) -> NDArray:
        """As (sub-band, detector)."""
        return np.broadcast_to(self[name], self.shape).repeat(self.sub_bands // self.shape[0], 0)

    def place_peaks_as(self, other: "Constants") -> bool:
        """Whether the two give the peaks the same directions and polarisation axes."""
        return all(
            np.array_equal(self[name], other[name]) for name in POSITIONS
        ) and np.array_equal(self.detector_turns(), other.detector_turns())

    def detector_turns(self) -> NDArray:
        """(sub-band, detector): the plate's angle offset less its mean, in radians."""
        return self.by_sub_band("plate_angle") - self["plate_angle"].mean()
