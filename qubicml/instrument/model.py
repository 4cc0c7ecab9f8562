"""The instrument at each frequency: its peaks and the factors of its operators."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray
from scipy.constants import c

from qubicml.errors import InputError
from qubicml.instrument.bands import SubBand, cut_bands
from qubicml.instrument.beams import FWHM_PER_SIGMA
from qubicml.instrument.hardware import Hardware, MeasuredPeaks
from qubicml.memory import PEAK_BYTES, require_memory
from qubicml.settings import MAX_NSIDE, InstrumentSettings, Settings

PEAK_FWHM_DEG = {"FI": 0.39268176, "TD": 0.93}
# By default, a continuous sky has detail down to pixels of at most this share of a peak's width.
DETAIL_PER_FWHM = 1.0
# How far a sub-band may lie from a frequency of a synthesised-beam file, which gives whole GHz.
PEAK_FILE_SLACK_GHZ = 1.5


@dataclass(frozen=True)
class Peaks:
    """θ and φ in radians in the instrument's frame, and w, each as (sub-band, detector, peak)."""

    theta: NDArray
    phi: NDArray
    weight: NDArray

    def directions(self) -> NDArray:
        sin = np.sin(self.theta)
        return np.stack([sin * np.cos(self.phi), sin * np.sin(self.phi), np.cos(self.theta)], -1)

    def axes(self, basis: str) -> NDArray:
        """Where Q′ is positive: e_θ, or for Ludwig's third definition e_θ cos φ − e_φ sin φ."""
        cos, sin, height = np.cos(self.phi), np.sin(self.phi), np.cos(self.theta)
        along_theta = np.stack([height * cos, height * sin, -np.sin(self.theta)], -1)
        if basis == "qubicsoft":
            return along_theta
        along_phi = np.stack([-sin, cos, np.zeros_like(cos)], -1)
        return along_theta * cos[..., None] - along_phi * sin[..., None]


def peak_fwhm(chosen: InstrumentSettings, frequency: float | NDArray) -> NDArray:
    """In radians, at a frequency in GHz."""
    return np.radians(chosen.peak_fwhm_deg or PEAK_FWHM_DEG[chosen.config]) * 150 / frequency


def detail_nside(settings: Settings) -> int:
    """That of the widest pixels which hold all that the peaks resolve, and are within the maps'."""
    chosen = settings.instrument
    width = DETAIL_PER_FWHM * peak_fwhm(chosen, max(x.frequency for x in cut_bands(chosen)))
    return 2 ** int(np.ceil(np.log2(max(np.sqrt(np.pi / 3) / width, settings.sky.nside))))


class Instrument:
    """The hardware, as the settings use it. Frequencies are in GHz and all else is SI."""

    def __init__(
        self, settings: Settings, hardware: Hardware, focal_length: NDArray | None = None
    ) -> None:
        if lacking := set(settings.instrument.bands_ghz) - set(hardware.optics):
            raise InputError(f"the hardware has no optics for the {min(lacking)} GHz band")
        self.settings = settings
        self.hardware = hardware
        self.sub_bands = cut_bands(settings.instrument)
        self.frequencies = np.array([sub_band.frequency for sub_band in self.sub_bands])
        #: The nside to which the sky has detail, and that of the pixels which the peaks read.
        self.detail_nside, self.grid_nside = self._resolutions()
        places = np.array(hardware.detectors.centres_m)
        if focal_length is None:
            focal_length = np.full(len(places), settings.instrument.focal_length_m)
        self.detector_centres = np.c_[places, -focal_length]
        self.detector_angles = np.arctan2(np.hypot(*places.T), focal_length)
        #: area · cos³θ / f², in sr.
        self.detector_solid_angles = (
            hardware.detectors.area_m2 * np.cos(self.detector_angles) ** 3 / focal_length**2
        )

    def __len__(self) -> int:
        return len(self.detector_centres)

    def _resolutions(self) -> tuple[int, int]:
        sky = self.settings.sky
        if not sky.continuous:
            return sky.nside, sky.nside
        detail = sky.detail_nside or min(detail_nside(self.settings), sky.grid_nside or MAX_NSIDE)
        return detail, sky.grid_nside or min(2 * detail, MAX_NSIDE)

    def for_each_detector(self, values: float | tuple[float, ...], name: str) -> NDArray:
        if np.size(values) not in (1, len(self)):
            raise InputError(f"{name} has {np.size(values)} values for {len(self)} detectors")
        return np.asarray(values)

    def peak_fwhm(self, frequency: float | NDArray) -> NDArray:
        """That of the Gaussian under which a peak reads the sky, in radians."""
        return self.settings.instrument.peak_gaussian * self._peak_width(frequency)

    def _peak_width(self, frequency: float | NDArray) -> NDArray:
        return peak_fwhm(self.settings.instrument, frequency)

    def horn_radius(self, sub_band: SubBand) -> float:
        """The effective radius: r² = λ²/(π Ω_beam) where the horns have one mode."""
        if sub_band.band == 220:
            return self.hardware.horns.radius_m
        solid_angle = self.hardware.beam.solid_angle(sub_band.frequency)
        return c / (1e9 * sub_band.frequency) / np.sqrt(np.pi * solid_angle)

    def secondary_beam(self, sub_band: SubBand) -> NDArray:
        """The beam at each detector over its solid angle, unless the peaks already hold it."""
        beam, frequency = self.hardware.beam, sub_band.frequency
        held = self.hardware.peaks and self.settings.calibration.peaks_hold_secondary_beam
        profile = np.ones(len(self)) if held else beam(self.detector_angles, frequency)
        return profile / beam.solid_angle(frequency)

    def optics_transmission(self, sub_band: SubBand) -> float:
        return float(np.prod([part.transmission for part in self.hardware.optics[sub_band.band]]))

    def every_peak(self, frequency: float) -> NDArray:
        """θ, φ and w as (3, detector, peak): from the central peak outward, or as in their file."""
        measured = self.hardware.peaks
        peaks = (
            self._measured_peaks(measured, frequency)
            if measured
            else self._interference_peaks(frequency)
        )
        return np.where(np.isfinite(peaks).all(0), peaks, 0)

    @cached_property
    def _every_peak(self) -> NDArray:
        count = len(self.frequencies) * self.every_peak(self.frequencies[0])[0].size
        require_memory(count * PEAK_BYTES, "lower instrument.kmax or instrument.sub_bands")
        return np.stack([self.every_peak(frequency) for frequency in self.frequencies], axis=1)

    @property
    def peak_count(self) -> int:
        """Before the faint ones are dropped."""
        return self._every_peak.shape[-1]

    @cached_property
    def peak_numbers(self) -> NDArray:
        """The brightest peaks that reach `peak_fraction` of each detector's total, in order.

        The brightest is repeated where a detector needs fewer than others, so no pixel is added.
        """
        weight = self._every_peak[2]
        order = np.argsort(-weight, axis=-1, kind="stable")
        total = np.take_along_axis(weight, order, -1).cumsum(-1)
        reached = total >= self.settings.instrument.peak_fraction * total[..., -1:]
        counts = reached.argmax(-1)[..., None] + 1
        kept = np.arange(counts.max()) < counts
        return np.where(kept, order[..., : counts.max()], order[..., :1])

    @cached_property
    def peaks(self) -> Peaks:
        """Those of `peak_numbers`, where the repeats have no weight."""
        numbers = self.peak_numbers
        theta, phi, weight = np.take_along_axis(self._every_peak, numbers[None], -1)
        weight[..., 1:] *= numbers[..., 1:] != numbers[..., :1]
        return Peaks(theta, phi, weight)

    def _interference_peaks(self, frequency: float) -> NDArray:
        """x + iy = −(p_x + i p_y)/|p| − λ k/spacing, and w = beam(θ) N_horns Ω_peak/Ω_pixel."""
        horns, kmax = self.hardware.horns, self.settings.instrument.kmax
        steps = np.arange(-kmax, kmax + 1)
        orders = (steps[:, None] + 1j * steps).ravel() * np.exp(1j * np.radians(horns.angle_deg))
        orders = orders[np.argsort(np.abs(orders).round(6), kind="stable")]
        x, y, _ = self.detector_centres.T / np.linalg.norm(self.detector_centres, axis=1)
        places = -(x + 1j * y)[:, None] - c / (1e9 * frequency) * orders / horns.spacing_m
        theta = np.arcsin(np.minimum(np.abs(places), 1))
        profile = np.where(np.abs(places) < 1, self.hardware.beam(theta, frequency), 0)
        peak_area = 2 * np.pi * (self._peak_width(frequency) / FWHM_PER_SIGMA) ** 2
        pixel_area = np.pi / (3 * self.grid_nside**2)
        return np.array([theta, np.angle(places), profile * horns.count * peak_area / pixel_area])

    def _measured_peaks(self, measured: MeasuredPeaks, frequency: float) -> NDArray:
        offsets = np.abs(np.array(measured.frequencies_ghz) - frequency)
        if offsets.min() > PEAK_FILE_SLACK_GHZ:
            held = ", ".join(f"{nu:g}" for nu in measured.frequencies_ghz)
            raise InputError(f"the peaks' file is for {held} GHz, not {frequency:.1f} GHz")
        row = offsets.argmin()
        peaks = np.array([measured.theta[row], measured.phi[row], measured.weight[row]])
        if peaks.shape[1] != len(self):
            raise InputError(f"the peaks' file has {peaks.shape[1]} detectors, not {len(self)}")
        peaks[2] *= (self.grid_nside / self.settings.calibration.peaks_nside) ** 2
        return peaks
