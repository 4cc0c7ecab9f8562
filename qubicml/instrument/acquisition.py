"""An instrument, a scan and a sky: the forward operator H."""

from collections.abc import Callable
from copy import copy
from functools import cached_property, partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

import inverses  # noqa: F401  (pairs each operator with its inverse)
from operators.core.base import Operator, constant
from operators.core.parameters import Physical
from operators.core.sequential import Sequential
from operators.core.spaces import SkySpace, TimelineSpace
from operators.instrument import scalings
from operators.instrument.airmass import Airmass
from operators.instrument.bolometer import Bolometer
from operators.instrument.continuous_sky import ContinuousSky, SkyBasis, from_maps_alone
from operators.instrument.derivatives import Optics
from operators.instrument.peak_table import MergedRuns, PeakTable
from operators.instrument.polarisation import HalfWavePlate, Polariser
from operators.instrument.projection import Projection
from operators.instrument.regrouping import BandSum, SubBands
from operators.instrument.smoothing import PeakGaussian
from qubicml.instrument.bands import MapBand, SubBand
from qubicml.instrument.calibration_files import load_hardware
from qubicml.instrument.constants import Constants
from qubicml.instrument.hardware import Hardware
from qubicml.instrument.model import Instrument
from qubicml.instrument.opacity import sub_band_opacities
from qubicml.instrument.optics import (
    PeakGeometry,
    detector_acceptance,
    mount_rotations,
    trace_optics,
)
from qubicml.instrument.pointing import Pointing
from qubicml.instrument.sky_model import sky_basis
from qubicml.memory import Needs, available
from qubicml.settings import Settings
from qubicml.sky.emission import DUST_INDEX, DUST_TEMPERATURE_K, relative_emission

USUAL_AIRMASS = 1.3  # that at an elevation of 50°


class Acquisition:
    """The forward model. The pointing and the hardware come from the settings unless given."""

    def __init__(
        self, settings: Settings, pointing: Pointing | None = None, hardware: Hardware | None = None
    ) -> None:
        self.settings = settings
        self.instrument = Instrument(settings, hardware or load_hardware(settings))
        self.constants = Constants(self.instrument, settings.constants)
        chosen = settings.instrument
        banded = chosen.type != "single"
        self.sky_space = SkySpace(
            nside=settings.sky.nside,
            stokes=settings.sky.stokes,
            bands=chosen.maps if banded else None,
        )
        self.sub_band_space = self.sky_space.replace(
            nside=self.instrument.grid_nside, bands=chosen.sub_bands if banded else None
        )

        if pointing is None:
            from qubicml.instrument.scans import make_pointing, samples_in

            self._needs(samples_in(settings.scan)).samples_within(available(), 1)
            pointing = make_pointing(settings.scan)
        self.pointing = pointing
        self._optics: Optics | None = None
        self._acceptance: NDArray | None = None
        self._table: PeakTable | None = None
        self._merged: MergedRuns | None = None

    @property
    def tod_shape(self) -> tuple[int, int, int]:
        """(focal plane, detector, sample), as files hold timelines."""
        return self.settings.instrument.planes, len(self.instrument), len(self.pointing)

    @property
    def timeline_space(self) -> TimelineSpace:
        planes, detectors, samples = self.tod_shape
        return TimelineSpace(detectors, samples, bands=self.sky_space.bands and planes)

    def part(self, start: int, stop: int) -> "Acquisition":
        """The same instrument, for these samples alone."""
        return self.with_pointing(self.pointing.part(start, stop))

    def with_pointing(self, pointing: Pointing, merged: MergedRuns | None = None) -> "Acquisition":
        """The same instrument on another scan, whose `table.merged` may be at hand."""
        other = copy(self)
        other._optics = self.optics._replace(rotations=mount_rotations(pointing, self.constants))
        other.pointing, other._table, other._merged = pointing, None, merged
        return other

    def with_settings(self, settings: Settings) -> "Acquisition":
        """Another model of the same scan and hardware."""
        if settings is self.settings:
            return self
        other = Acquisition(settings, self.pointing, self.instrument.hardware)
        if settings == self.settings.replace(instrument={"spectrum": settings.instrument.spectrum}):
            other._optics, other._table, other._merged = self._optics, self._table, self._merged
        return other

    def with_constants(self, **values: Any) -> "Acquisition":
        """A copy with other values of some constants, in SI units: `with_constants(tau=0.02)`."""
        changed = copy(self)
        changed.settings = self.settings.replace(
            constants={name: np.ravel(x).tolist() for name, x in values.items()}
        )
        changed.constants = Constants(self.instrument, changed.settings.constants)
        changed._optics = changed._acceptance = None
        if not changed.constants.place_peaks_as(self.constants):
            changed._table = changed._merged = None
        return changed

    @property
    def truth(self) -> "Acquisition":
        """What a simulation observes with: this model, made as fine as the settings' `truth` says.

        Its sky is one of pixels, which for a continuous model are by default those of the grid.
        """
        truth, chosen = self.settings.truth, self.settings.instrument
        if truth == type(truth)() and not self.settings.sky.continuous:
            return self
        instrument: dict[str, Any] = {}
        if truth.sub_bands:
            kind = "MB" if chosen.type == "single" else chosen.type
            instrument |= {"type": kind, "sub_bands": truth.sub_bands}
        if truth.kmax is not None:
            instrument |= {"kmax": truth.kmax, "peak_fraction": 1}
        sky = {"continuous": False, "detail_nside": None, "grid_nside": None}
        settings = self.settings.replace(
            instrument=instrument,
            sky=sky | {"nside": truth.nside or self.instrument.grid_nside},
            truth=dict.fromkeys(type(truth).model_fields),
        )
        return self.with_settings(settings)

    def describe(self) -> str:
        """The model, in a line."""
        chosen, instrument = self.settings.instrument, self.instrument
        sky = f"a sky of pixels at nside {instrument.grid_nside}"
        if self.settings.sky.continuous:
            sky = (
                f"a continuous sky with detail to nside {instrument.detail_nside}, "
                f"read at nside {instrument.grid_nside}"
            )
        astrometry = "full astrometry"
        if self.pointing.astrometry == "qubicsoft":
            astrometry = "qubicsoft's astrometry, which puts a true sky about 0.2° off"
        bands = "one frequency" if chosen.type == "single" else f"{chosen.sub_bands} sub-bands"
        bands += " with a free slope" * chosen.has_slopes
        return (
            f"{sky}; {bands}{', unsmoothed' * (not chosen.peak_gaussian)}; "
            f"{instrument.peak_numbers.shape[-1]} peaks; {astrometry}"
        )

    def _needs(self, samples: int) -> Needs:
        instrument = self.instrument
        needs = Needs.of(self.settings, samples, *instrument.peaks.weight.shape[1:])
        if not self.sky_basis:
            return needs
        return needs.with_finer_sky(self.sky_basis.unknowns.size, self.sub_band_space.size)

    @property
    def needs(self) -> Needs:
        """The memory that making its maps takes."""
        return self._needs(len(self.pointing))

    @property
    def optics(self) -> Optics:
        if self._optics is None:
            self._optics = trace_optics(self.instrument, self.pointing, self.constants)
        return self._optics

    @property
    def acceptance(self) -> NDArray:
        """(sub-band, detector): each detector's solid angle times the secondary beam."""
        if self._acceptance is None:
            self._acceptance = detector_acceptance(self.instrument, self.constants["focal_length"])
        return self._acceptance

    @property
    def table(self) -> PeakTable:
        """The pointing matrix: built once, and shared by every chain."""
        if self._table is None:
            self.needs.samples_within(available(), len(self.pointing))
            self._table = PeakTable(
                self.instrument.grid_nside,
                self.optics.rotations,
                self.optics.directions,
                self.optics.axes,
                self.pointing.velocity,
                bilinear=self.settings.sky.projection == "bilinear",
                merged=self._merged,
                transport=self.settings.sky.transport and self.settings.sky.stokes != "I",
            )
        return self._table

    def operator(self) -> Sequential:
        """A new chain H = B I D L Hw P F A T U, from µK_CMB to W.

        With sub-bands, S comes first and spreads the maps over them, and Sum adds them up before B.
        A continuous sky is interpolated from the maps before that. With `atmosphere.water_mm`, Tm
        comes just before B.
        """
        return (
            from_maps_alone(self.full_operator())
            if self.settings.sky.continuous
            else self._chain(None)
        )

    def full_operator(self) -> Sequential:
        """The chain that maps are solved with: from a `sky_basis`'s unknowns, if there is one."""
        return self._chain(self.sky_basis)

    def _chain(self, basis: SkyBasis | None) -> Sequential:
        instrument, settings, pointing = self.instrument, self.settings, self.pointing
        hardware, banded = instrument.hardware, self.sky_space.bands is not None
        constants, optics, chain = self.constants, self.optics, list[Operator]()

        def add(operator_class: Callable[..., Operator], *arguments: object) -> None:
            chain.append(
                operator_class(chain[-1].output_space if chain else self.sky_space, *arguments)
            )

        def by_band(values: NDArray) -> NDArray:
            return values if banded else values[0]

        def each(quantity: Callable[[SubBand], Any]) -> NDArray:
            return by_band(np.array([quantity(sub_band) for sub_band in instrument.sub_bands]))

        if basis:
            chain.append(ContinuousSky(basis, self.table.pixels, self.table.taps > 1))
        if banded:
            add(SubBands, self.field_mixing if basis else self.sub_band_mixing)
        add(scalings.UnitConversion, each(lambda s: 1e9 * s.frequency), settings.sky.temperature_k)
        air, clear = settings.atmosphere, settings.sky.atmosphere_transmission
        opacities = sub_band_opacities(instrument.sub_bands).reshape(self.tod_shape[0], -1)
        # T holds what the opacity varies by within a focal plane's band, and Tm holds its mean.
        uneven = (opacities - opacities.mean(1, keepdims=True)).ravel() * USUAL_AIRMASS
        add(
            scalings.Atmosphere,
            clear * (by_band(np.exp(-uneven * air.water_mm)) if air.water_mm else 1),
        )
        add(
            scalings.Aperture,
            hardware.horns.count - hardware.horns.closed,
            each(instrument.horn_radius),
        )
        add(scalings.Filter, each(lambda s: 1e9 * s.width))
        geometry = PeakGeometry(instrument, pointing, constants, optics)
        add(Projection, self.table, optics.weights, geometry)
        add(HalfWavePlate, np.radians(pointing.angle_hwp))
        add(Polariser, hardware.detectors.grid, settings.instrument.polariser)
        add(
            scalings.DetectorIntegration,
            by_band(self.acceptance),
            1.0,
            hardware.detectors.area_m2,
            constants["focal_length"],
            partial(detector_acceptance, instrument),
        )
        add(
            scalings.Transmission,
            each(instrument.optics_transmission),
            np.broadcast_to(hardware.detectors.efficiency, len(instrument)),
        )
        if banded:
            add(BandSum, settings.instrument.planes)
        if air.water_mm is not None:
            elevation = np.radians(pointing.elevation)
            add(Airmass, elevation, opacities.mean(1), air.water_mm, air.dry_opacity)
        add(Bolometer, 0.0, pointing.period, pointing.scan_starts)
        values = {name: constants[name] for name in ("tau", *constants.given)}
        for operator in chain:
            if isinstance(operator, Physical):
                operator.set_constants(values)
        return Sequential(*chain)

    def peak_gaussian(self) -> PeakGaussian:
        """The smoothing of each sub-band's sky by its own peak."""
        return PeakGaussian(
            self.sub_band_space, self.instrument.peak_fwhm(self.instrument.frequencies)
        )

    @cached_property
    def sub_band_shares(self) -> NDArray:
        """(map, sub-band): each one's share in its map's response to a uniform sky in µK_CMB."""
        instrument, maps = self.instrument, self.settings.instrument.maps
        slopes = scalings.planck_slope(
            constant(1e9 * instrument.frequencies), self.settings.sky.temperature_k
        )
        response = slopes.numpy() * [
            sub_band.width
            * instrument.horn_radius(sub_band) ** 2
            * instrument.optics_transmission(sub_band)
            * (
                instrument.detector_solid_angles
                * instrument.secondary_beam(sub_band)
                @ weights.sum(-1)
            )
            for sub_band, weights in zip(instrument.sub_bands, instrument.peaks.weight, strict=True)
        ]
        shares = np.eye(maps).repeat(len(response) // maps, axis=1) * response
        return shares / shares.sum(1, keepdims=True)

    @cached_property
    def sub_band_mixing(self) -> NDArray:
        """(sub-band, map): the sky of each sub-band in terms of the maps.

        A "flat" spectrum gives a sub-band its own map. A "linear" one adds the slope across the
        neighbouring maps of the same band, and still leaves each map the mean of its sub-bands.
        """
        shares, frequencies = self.sub_band_shares, self.instrument.frequencies
        chosen, own = self.settings.instrument, (shares > 0).T.astype(float)
        per_band = chosen.maps // len(chosen.bands_ghz)
        if chosen.spectrum in ("flat", "qubicsoft") or per_band < 2:
            return own
        centres = shares @ frequencies
        runs = np.arange(chosen.maps).reshape(-1, per_band)
        slopes = np.concatenate(
            [np.gradient(np.eye(chosen.maps)[run], centres[run], axis=0) for run in runs]
        )
        return own + (frequencies - own @ centres)[:, None] * (own @ slopes)

    @cached_property
    def field_mixing(self) -> NDArray:
        """`sub_band_mixing`, with a column after each map for its slope if it has one."""
        own, frequencies = self.sub_band_mixing, self.instrument.frequencies
        if not self.settings.instrument.has_slopes:
            return own
        # A slope is given the curvature of dust, which is most of it on the scales that matter.
        shares, step = self.sub_band_shares, 1e-3
        centres = shares @ frequencies
        wanted = np.r_[frequencies, centres, centres * (1 + step)]
        dust = relative_emission(wanted, 150, DUST_INDEX, DUST_TEMPERATURE_K)
        at_sub_bands, at_centres, above = np.split(
            dust[:, 0], len(frequencies) + np.r_[0, len(centres)]
        )
        offsets = (at_sub_bands[:, None] - shares @ at_sub_bands) * step / (above - at_centres)
        return np.stack([own, own * offsets], -1).reshape(len(own), -1)

    @cached_property
    def sky_basis(self) -> SkyBasis | None:
        """The unknowns of a sky that is continuous or has slopes; None if they are the maps."""
        if not (self.settings.sky.continuous or self.settings.instrument.has_slopes):
            return None
        return sky_basis(self.instrument, self.sky_space, self.map_bands())

    def map_bands(self) -> list[MapBand]:
        """The frequency, resolution and unit conversions of each map."""
        instrument = self.instrument
        fwhm = instrument.peak_fwhm(instrument.frequencies)
        return [MapBand.of(instrument.sub_bands, fwhm, shares) for shares in self.sub_band_shares]
