"""Where the peaks look and how much they carry, for given constants."""

from typing import NamedTuple

import erfa
import numpy as np
from numpy.typing import NDArray

from qubicml.errors import InputError
from qubicml.instrument.constants import Constants
from qubicml.instrument.model import Instrument, Peaks
from qubicml.instrument.pointing import Pointing


class Optics(NamedTuple):
    """The arrays of P and D. The peaks are the nominal instrument's, in its order."""

    rotations: NDArray  # (sample, 3, 3)
    directions: NDArray  # (sub-band, detector, peak, 3)
    axes: NDArray  # like `directions`
    weights: NDArray  # (sub-band, detector, peak)
    solid_angles: NDArray  # (sub-band, detector), in sr
    secondary_beam: NDArray  # (sub-band, detector), in 1/sr


def trace_optics(nominal: Instrument, pointing: Pointing, constants: Constants) -> Optics:
    settings, hardware, numbers = nominal.settings, nominal.hardware, nominal.peak_numbers
    if hardware.peaks and {"focal_length", "horn_spacing"} & set(constants.given):
        raise InputError("peaks from a file do not move with focal_length or horn_spacing")
    horns = hardware.horns.model_copy(update={"spacing_m": constants["horn_spacing"].item()})
    hardware = hardware.model_copy(update={"horns": horns})
    focused = [
        (Instrument(settings, hardware, focal_length), sub_band)
        for focal_length, sub_band in zip(
            constants.by_sub_band("focal_length"), nominal.sub_bands, strict=True
        )
    ]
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
        solid_angles=np.array([instrument.detector_solid_angles for instrument, _ in focused]),
        secondary_beam=np.array([instrument.secondary_beam(band) for instrument, band in focused]),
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
