"""Where the peaks look and how much they carry, for given constants."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

import erfa
import numpy as np
from numpy.typing import NDArray

from operators.instrument.derivatives import Optics
from operators.instrument.projection import POSITIONS
from qubicml.errors import InputError
from qubicml.instrument.bands import SubBand
from qubicml.instrument.constants import Constants
from qubicml.instrument.hardware import Hardware
from qubicml.instrument.model import Instrument, Peaks
from qubicml.instrument.pointing import Pointing


@dataclass(frozen=True, eq=False)
class PeakGeometry:
    """The `Geometry` of P: its optics, and how they follow the constants."""

    instrument: Instrument
    pointing: Pointing
    constants: Constants
    optics: Optics

    @property
    def peak_names(self) -> list[str]:
        return self.constants.peak_names

    @cached_property
    def values(self) -> Mapping[str, NDArray]:
        return {x: self.constants[x] for x in (*POSITIONS, *self.peak_names, "plate_angle")}

    def moved(self, changes: Mapping[str, NDArray]) -> "PeakGeometry":
        constants = Constants(self.instrument, {**self.constants.given, **changes})
        # One angle for all detectors is the plate's alone, and leaves the optics as they are.
        same = set(changes) == {"plate_angle"} and constants.place_peaks_as(self.constants)
        optics = self.optics if same else trace_optics(self.instrument, self.pointing, constants)
        return PeakGeometry(self.instrument, self.pointing, constants, optics)


def _focused(
    nominal: Instrument, hardware: Hardware, focal_length: NDArray
) -> list[tuple[Instrument, SubBand]]:
    """Each sub-band, with an instrument of its plane's part of the (plane, detector) lengths."""
    lengths = np.broadcast_to(focal_length, (len(focal_length), len(nominal)))
    planes = [Instrument(nominal.settings, hardware, length) for length in lengths]
    count = len(nominal.sub_bands)
    return [(planes[i * len(planes) // count], band) for i, band in enumerate(nominal.sub_bands)]


def detector_acceptance(nominal: Instrument, focal_length: NDArray) -> NDArray:
    """(sub-band, detector): each detector's solid angle times the secondary beam, for D."""
    focused = _focused(nominal, nominal.hardware, focal_length)
    return np.array([one.detector_solid_angles * one.secondary_beam(band) for one, band in focused])


def trace_optics(nominal: Instrument, pointing: Pointing, constants: Constants) -> Optics:
    """The peaks are the nominal instrument's, in its order."""
    settings, hardware, numbers = nominal.settings, nominal.hardware, nominal.peak_numbers
    if hardware.peaks and {"focal_length", "horn_spacing"} & set(constants.given):
        raise InputError("peaks from a file do not move with focal_length or horn_spacing")
    horns = hardware.horns.model_copy(update={"spacing_m": constants["horn_spacing"].item()})
    hardware = hardware.model_copy(update={"horns": horns})
    focused = _focused(nominal, hardware, constants["focal_length"])
    every = np.stack([instrument.every_peak(band.frequency) for instrument, band in focused], 1)
    every[2] *= np.stack([constants.by_sub_band(name) for name in constants.peak_names], -1)
    peaks = Peaks(*np.take_along_axis(every, numbers[None], -1))

    directions, axes = peaks.directions(), peaks.axes(settings.instrument.polarisation_basis)
    # Turning a detector's axes by −2δ does for it what turning the plate by δ does.
    turn = -2 * constants.detector_turns()[..., None, None]
    axes = axes * np.cos(turn) + np.cross(directions, axes) * np.sin(turn)
    x, y, pitch = (constants.by_sub_band(name) for name in ("pointing_x", "pointing_y", "pitch"))
    offsets = erfa.rv2m(np.stack([-y, x, pitch], -1))
    return Optics(
        rotations=mount_rotations(pointing, constants),
        directions=directions @ offsets,
        axes=axes @ offsets,
        weights=peaks.weight * (nominal.peaks.weight != 0),
    )


def mount_rotations(pointing: Pointing, constants: Constants) -> NDArray:
    """From Galactic axes to the instrument's, with the offsets in the mount's readings."""
    azimuth, elevation = (np.degrees(constants[name].item()) for name in ("azimuth", "elevation"))
    if not (azimuth or elevation):
        return pointing.galactic_to_instrument
    from qubicml.instrument.astrometry import turn_to

    read = turn_to(pointing.azimuth, pointing.elevation, pointing.pitch)
    true = turn_to(pointing.azimuth + azimuth, pointing.elevation + elevation, pointing.pitch)
    return true @ read.swapaxes(1, 2) @ pointing.galactic_to_instrument
