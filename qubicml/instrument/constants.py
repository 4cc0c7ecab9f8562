"""The physical constants that can be set or fitted by name."""

import difflib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from qubicml.errors import InputError
from qubicml.instrument.model import Instrument

# A factor of exactly zero could not be divided out again.
POSITIVE = 1e-9, np.inf


@dataclass(frozen=True)
class Constant:
    """What it does to the timelines, its SI unit and the values for which the model holds."""

    kind: Literal["lag", "scale", "plate", "response", "peak", "position"]
    unit: str = ""
    bounds: tuple[float, float] = POSITIVE
    shared_only: bool = False

    @property
    def neutral(self) -> float:
        """The value that changes nothing: one for a factor, and zero for an offset."""
        return 1.0 if self.bounds == POSITIVE else 0.0


ANY = -np.inf, np.inf
PEAK = Constant("peak")
CONSTANTS = {
    "tau": Constant("lag", "s", (0, np.inf)),
    "gain": Constant("scale"),
    "atmosphere_transmission": Constant("scale"),
    "aperture": Constant("scale"),
    "bandwidth": Constant("scale"),
    "detector_area": Constant("scale", "m²"),
    "optics_transmission": Constant("scale"),
    "plate_angle": Constant("plate", "rad", ANY),
    "plate_efficiency": Constant("response"),
    "leakage": Constant("response", "", (-0.999, 0.999)),
    "focal_length": Constant("position", "m", (0.01, np.inf)),
    "horn_spacing": Constant("position", "m", (0.001, np.inf), shared_only=True),
    "pointing_x": Constant("position", "rad", ANY),
    "pointing_y": Constant("position", "rad", ANY),
    "pitch": Constant("position", "rad", ANY),
    "azimuth": Constant("position", "rad", ANY, shared_only=True),
    "elevation": Constant("position", "rad", ANY, shared_only=True),
}


class Constants:
    """One instrument's constants: those `given`, and the nominal rest."""

    def __init__(self, instrument: Instrument, given: Mapping[str, Any]) -> None:
        settings, hardware = instrument.settings, instrument.hardware
        self.shape = settings.instrument.planes, len(instrument)
        self.sub_bands = len(instrument.sub_bands)
        self.peak_names = [f"peak_{number}" for number in range(instrument.peak_count)]
        self.known = CONSTANTS | dict.fromkeys(self.peak_names, PEAK)
        self.nominal = {name: c.neutral for name, c in self.known.items()} | {
            "tau": instrument.for_each_detector(settings.instrument.tau_s, "tau"),
            "atmosphere_transmission": settings.sky.atmosphere_transmission,
            "detector_area": hardware.detectors.area_m2,
            "optics_transmission": instrument.optics_transmission(instrument.sub_bands[0]),
            "focal_length": settings.instrument.focal_length_m,
            "horn_spacing": hardware.horns.spacing_m,
        }
        self.given = given
        for name in self.given:
            low, high = self.describe(name).bounds
            if not ((low <= self[name]) & (self[name] <= high)).all():
                raise InputError(f"{name} must lie between {low:g} and {high:g}")

    def describe(self, name: str) -> Constant:
        if name not in self.known:
            close = difflib.get_close_matches(name, self.known, n=1)
            hint = f"did you mean {close[0]!r}?" if close else f"they are {', '.join(self.known)}"
            raise InputError(f"{name!r} is not one of the instrument's constants; {hint}")
        return self.known[name]

    def __getitem__(self, name: str) -> NDArray:
        """As (focal plane, detector), with length one where it does not vary."""
        return self.shaped(name, self.given.get(name, self.nominal.get(name)))

    def shaped(self, name: str, values: object) -> NDArray:
        """One value, or one for each focal plane, detector, or detector of each plane."""
        array, (planes, detectors) = np.asarray(values, dtype=float), self.shape
        shapes = {1: (1, 1)}
        if not self.describe(name).shared_only:
            shapes |= {
                planes: (planes, 1),
                detectors: (1, detectors),
                planes * detectors: self.shape,
            }
        if array.size not in shapes:
            sizes = " or ".join(map(str, shapes))
            raise InputError(f"{name} has {array.size} values, but this instrument takes {sizes}")
        return array.reshape(shapes[array.size])

    def by_sub_band(self, name: str) -> NDArray:
        """As (sub-band, detector)."""
        return np.broadcast_to(self[name], self.shape).repeat(self.sub_bands // self.shape[0], 0)

    def factor(self, name: str) -> float:
        """A scale's mean over its nominal value: the part that its own operator holds."""
        return float(self[name].mean() / self.nominal[name])

    def detector_gains(self) -> NDArray:
        """(sub-band, detector): the gain, times each scale's variation about its mean."""
        scales = [name for name, constant in self.known.items() if constant.kind == "scale"]
        variations = [self.by_sub_band(name) / self[name].mean() for name in scales]
        return self.factor("gain") * np.prod(variations, axis=0)

    def place_peaks_as(self, other: "Constants") -> bool:
        """Whether the two give the peaks the same directions and polarisation axes."""
        moving = [name for name, constant in self.known.items() if constant.kind == "position"]
        return all(np.array_equal(self[name], other[name]) for name in moving) and np.array_equal(
            self.detector_turns(), other.detector_turns()
        )

    def detector_turns(self) -> NDArray:
        """(sub-band, detector): the plate's angle offset less its mean, in radians."""
        return self.by_sub_band("plate_angle") - self["plate_angle"].mean()
