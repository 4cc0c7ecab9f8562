"""Settings: what to observe and how to solve, validated as data."""

import difflib
from collections.abc import Mapping
from datetime import UTC, date, datetime
from pathlib import Path
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    field_validator,
    model_validator,
)

from qubicml.errors import InputError

BANDS_GHZ = (150, 220)
MAX_NSIDE = 2048
MAX_SUB_BANDS = 128

Positive = Annotated[float, Field(gt=0)]
NonNegative = Annotated[float, Field(ge=0)]
Fraction = Annotated[float, Field(gt=0, le=1)]
Body = Literal["moon", "sun", "mercury", "venus", "mars", "jupiter", "saturn", "uranus", "neptune"]
Share = Annotated[float, Field(ge=0, le=1)]


def _power_of_two(nside: int) -> int:
    if nside & (nside - 1):
        raise ValueError("must be a power of two")
    return nside


Nside = Annotated[int, Field(ge=1, le=MAX_NSIDE), AfterValidator(_power_of_two)]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


class Sections(Section):
    """Settings that are made of sections."""

    def replace(self, **sections: Mapping[str, Any]) -> Self:
        """A copy with some values changed: `settings.replace(sky={"nside": 64})`."""
        current = self.model_dump(exclude_unset=True)
        changed = {name: current.get(name, {}) | dict(new) for name, new in sections.items()}
        return validate(current | changed, model=type(self))


Model = TypeVar("Model", bound=Sections)


def _fewest_sub_bands(earlier: dict[str, Any]) -> int:
    return max(earlier.get("maps", 1), 2 if earlier.get("type") in ("DB", "UWB") else 1)


class InstrumentSettings(Section):
    config: Literal["FI", "TD"] = "FI"
    type: Literal["single", "MB", "DB", "UWB"] = "single"
    relative_bandwidth: Annotated[float, Field(gt=0, le=0.37)] = 0.25
    frequency_ghz: float = 150
    bandwidth_ghz: Positive | None = None
    maps: Annotated[int, Field(ge=1)] = 1
    sub_bands: int = Field(ge=1, le=MAX_SUB_BANDS, default_factory=_fewest_sub_bands)
    spectrum: Literal["linear", "flat", "free", "qubicsoft"] = "linear"
    kmax: Annotated[int, Field(ge=0, le=16)] = 1
    peak_fraction: Fraction = 1
    peak_fwhm_deg: Annotated[float, Field(gt=0, le=10)] | None = None
    peak_gaussian: bool = True  # false if the peaks read the sky unsmoothed
    grids: Literal[1, 2] = 1
    polariser: bool = True
    polarisation_basis: Literal["qubicsoft", "copolar"] = "qubicsoft"
    tau_s: NonNegative | tuple[NonNegative, ...] = 0.01
    focal_length_m: Positive = 0.3

    @field_validator("frequency_ghz")
    @classmethod
    def _within_a_band(cls, frequency: float) -> float:
        if not 120 <= frequency <= 260:
            raise ValueError("must be near 150 or 220 GHz: in GHz in TOML, in Hz in a .dict")
        return frequency

    @property
    def bands_ghz(self) -> tuple[int, ...]:
        """The bands observed."""
        if self.type in ("DB", "UWB"):
            return BANDS_GHZ
        return (min(BANDS_GHZ, key=lambda band: abs(band - self.frequency_ghz)),)

    @property
    def planes(self) -> int:
        return 2 if self.type == "DB" else 1

    @property
    def spectrum_is_open(self) -> bool:
        """Whether a map-maker may solve for a slope that the operator leaves out."""
        return self.spectrum == "qubicsoft" or "spectrum" not in self.model_fields_set

    @property
    def has_slopes(self) -> bool:
        """Whether each map has a slope of its own, since no neighbour in its band gives one."""
        return self.spectrum == "free" and self.sub_bands > self.maps <= len(self.bands_ghz)

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        bands, counts = self.bands_ghz, f"{self.sub_bands} sub-bands and {self.maps} maps"
        if len(bands) == 1 and abs(self.frequency_ghz / bands[0] - 1) > self.relative_bandwidth / 2:
            raise ValueError(f"{self.frequency_ghz:g} GHz is outside the {bands[0]} GHz band")
        if self.config == "TD" and bands != (150,):
            raise ValueError("the demonstrator has only the 150 GHz band")
        if self.type == "single" and (self.sub_bands, self.maps) != (1, 1):
            raise ValueError(f"{counts} need the type 'MB', 'DB' or 'UWB'")
        if self.type != "single" and self.bandwidth_ghz:
            raise ValueError(
                "sub-bands have their own widths: bandwidth_ghz is for the type 'single'"
            )
        if self.sub_bands % self.maps:
            raise ValueError(f"{counts}: the number of maps must divide that of sub-bands")
        if self.sub_bands % len(bands) or (self.maps % len(bands) and self.maps > 1):
            raise ValueError(f"{counts} cannot be shared equally by two bands")
        return self


class CalibrationSettings(Section):
    """Files that replace the built-in instrument. Names are qubicsoft's, with its wildcards."""

    folder: Path | None = None
    detectors: str | None = None
    horns: str | None = None
    optics: str | None = None
    beam_shape: Literal["gaussian", "fitted_beam", "multi_freq"] = "gaussian"
    beam: str | None = None
    peaks: str | None = None
    peaks_nside: Annotated[int, Field(ge=1)] = 256
    peaks_hold_secondary_beam: bool = False
    hardware: str | None = None


class SkySettings(Section):
    nside: Nside = 128
    stokes: Literal["I", "IQU"] = "IQU"
    projection: Literal["nearest", "bilinear"] = "nearest"
    temperature_k: Annotated[float, Field(ge=1)] = 2.7255
    atmosphere_transmission: Fraction = 1
    transport: bool = True
    continuous: bool = False
    detail_nside: Nside | None = None
    grid_nside: Nside | None = None
    contrast: Positive = 1
    model_error: NonNegative = 0

    @model_validator(mode="after")
    def _ever_finer(self) -> Self:
        stated = [x for x in (self.nside, self.detail_nside, self.grid_nside) if x]
        if stated != sorted(stated):
            raise ValueError("sky.nside, detail_nside and grid_nside must not fall in that order")
        if len(stated) > 1 and "continuous" in self.model_fields_set and not self.continuous:
            raise ValueError("sky.detail_nside and grid_nside are for a continuous sky")
        return self


class TruthSettings(Section):
    """What a simulation observes, where that is finer than the model which makes the maps."""

    nside: Nside | None = None
    sub_bands: Annotated[int, Field(ge=1, le=MAX_SUB_BANDS)] | None = None
    kmax: Annotated[int, Field(ge=0, le=16)] | None = None


class ScanSettings(Section):
    kind: Literal["random", "repeat", "sweep"] = "random"
    astrometry: Literal["full", "qubicsoft"] = "full"
    ra_deg: float = 0
    dec_deg: Annotated[float, Field(ge=-90, le=90)] = -57
    start: str = "2016-01-01 00:00:00"
    period_s: Positive = 1
    latitude_deg: Annotated[float, Field(ge=-90, le=90)] = -(24 + 11 / 60)
    longitude_deg: float = -(66 + 28 / 60)
    pressure_hpa: Annotated[float, Field(ge=0, le=1100)] = 0
    seed: Annotated[int, Field(ge=0, lt=2**32)] | None = None
    scans: Annotated[int, Field(ge=1)] = 1
    gap_s: NonNegative = 0
    # Random and repeated pointings
    pointings: Annotated[int, Field(ge=1)] = 3000
    radius_deg: Annotated[float, Field(ge=0, le=180)] = 15
    repeats: Annotated[int, Field(ge=1)] = 3
    # Sweeps
    duration_h: Positive = 1
    azimuth_speed_deg_s: Positive = 0.4
    azimuth_range_deg: Positive = 20
    sweeps_per_elevation: Annotated[int, Field(ge=1)] = 1
    turnaround_s: NonNegative = 0
    centre_deg: tuple[float, Annotated[float, Field(ge=-90, le=90)]] | None = None
    centre_on: Body | None = None
    elevation_step_deg: float = 0
    pitch_speed_deg_s: NonNegative = 0.1
    pitch_limit_deg: NonNegative = 10
    # The half-wave plate
    plate: Literal["random", "stepped", "spinning", "fixed", "qubicsoft", "site"] = "random"
    plate_step_deg: Positive = 15
    plate_frequency_hz: Positive = 1

    @field_validator("start", mode="before")
    @classmethod
    def _as_utc_text(cls, start: Any) -> Any:
        """TOML reads a date without quotes as a date."""
        if isinstance(start, datetime) and start.tzinfo:
            start = start.astimezone(UTC).replace(tzinfo=None)
        return str(start) if isinstance(start, date) else start


class SourceSettings(Section):
    """A bright, compact source: a body of the solar system, or one that is fixed to the ground."""

    body: Literal[Body, "fixed"] | None = None
    temperature_k: Positive | None = None  # of its disc, in Rayleigh-Jeans kelvins
    # A fixed source
    place_deg: tuple[float, Annotated[float, Field(ge=-90, le=90)]] | None = None
    diameter_deg: Annotated[float, Field(gt=0, le=2)] = 0.1
    modulation_hz: NonNegative = 0

    @property
    def name(self) -> str:
        named = str(self.body).capitalize()
        return {"Fixed": "the source", "Moon": "the Moon", "Sun": "the Sun"}.get(named, named)

    @model_validator(mode="after")
    def _placed(self) -> Self:
        if (self.body == "fixed") != (self.place_deg is not None):
            raise ValueError("source.place_deg goes with the body 'fixed', which needs it")
        return self


class RawSettings(Section):
    """How the telescope's own files are imported. What is not stated is measured."""

    lag_s: tuple[float, float] | None = None
    sign: Literal[-1, 1] | None = None
    azimuth_zero_deg: float | None = None
    fit: tuple[Literal["gains", "pointing", "orientation"], ...] = ("gains",)
    #: What the timelines' scale rests on. An import writes it.
    scale: Literal["nominal", "source", "sky dip"] | None = None


class NoiseSettings(Section):
    simulate: bool = True
    estimate: bool = False
    seed: Annotated[int, Field(ge=0)] | None = None
    detector_nep: NonNegative | tuple[NonNegative, ...] | None = None
    photon: bool = True
    photon_factor_150: NonNegative = 1
    photon_factor_220: NonNegative = 1
    years: Positive | None = None
    years_220: Positive | None = None
    knee_hz: NonNegative = 0
    slope: Annotated[float, Field(gt=0, le=4)] = 1
    common_knee_hz: NonNegative = 0
    common_slope: Annotated[float, Field(gt=0, le=4)] = 2
    atmosphere_150_k: Positive = 270
    atmosphere_220_k: Positive = 270
    emissivity_150: Annotated[float, Field(ge=0, le=1)] = 0.081
    emissivity_220: Annotated[float, Field(ge=0, le=1)] = 0.138


class LayerSettings(Section):
    """A turbulent layer of water vapour, which the wind carries along."""

    amplitude: NonNegative = 300  # in mK² rad^(−5/3), toward the zenith at 150 GHz
    height_m: Annotated[float, Field(ge=100)] = 1000
    wind_m_s: Annotated[float, Field(ge=0, le=100)] = 10
    wind_azimuth_deg: float = 90  # toward which it blows
    veer_deg_h: float = 0


class AtmosphereSettings(Section):
    """The air's transmission; and its emission and the ground's, which are simulated as noise."""

    water_mm: Annotated[float, Field(ge=0, le=50)] | None = None
    dry_opacity: Annotated[float, Field(ge=0, le=1)] = 0.01
    layers: Annotated[tuple[LayerSettings, ...], Field(max_length=4)] = ()
    outer_scale_m: Positive = 500
    ground_k: NonNegative = 0

    @property
    def emits(self) -> bool:
        return self.water_mm is not None or bool(self.layers or self.ground_k)


class FaultSettings(Section):
    """Real detectors' faults, which are simulated with the noise. Sizes are in units of its σ."""

    offset: NonNegative = 0
    drift: NonNegative = 0
    sweep_synchronous: NonNegative = 0
    # The mean number for each detector in each scan, and their size
    glitches: Annotated[float, Field(ge=0, le=1e6)] = 0
    glitch_height: Annotated[float, Field(ge=1)] = 1e5
    jumps: Annotated[float, Field(ge=0, le=1e4)] = 0
    jump_height: NonNegative = 1e4
    # The share of the detectors that have each
    dead: Share = 0
    stuck: Share = 0
    saturated: Share = 0
    noisy: Share = 0
    noise_factor: NonNegative = 1000
    inverted: Share = 0
    miscalibrated: Share = 0
    gain_factor: float = 1000

    @model_validator(mode="after")
    def _some_work(self) -> Self:
        broken = self.dead + self.stuck + self.saturated + self.noisy + self.inverted
        if broken + self.miscalibrated >= 1:
            raise ValueError("the shares of faulty detectors must add up to less than one")
        return self


class CleaningSettings(Section):
    enabled: bool = True


class SolverSettings(Section):
    tolerance: Annotated[float, Field(gt=0, lt=1)] = 1e-5
    max_passes: Annotated[int, Field(ge=1)] = 1000
    noise_share: NonNegative = 0.06


class ExternalBand(Section):
    """Another instrument's map of I, Q and U. The defaults are Planck's at 353 GHz."""

    frequency_ghz: Annotated[float, Field(ge=1, le=1000)] = 353
    relative_bandwidth: Share = 0  # of a top hat; zero is one frequency
    bandpass: Path | None = None  # a measured one, as columns of GHz and transmission
    bandpass_weighs: Literal["intensity", "temperature"] = "intensity"
    fwhm_deg: Annotated[float, Field(ge=0, le=5)] = 0.082
    noise_uk_arcmin: tuple[Positive, Positive] = (154, 440)
    map: Path | None = None  # simulated if absent
    unit: str | None = None


#: Planck's polarised bands by their names in GHz, as qubicsoft's pipelines simulate them.
PLANCK = {
    name: ExternalBand(
        frequency_ghz=name, relative_bandwidth=0.2, fwhm_deg=arcmin / 60, noise_uk_arcmin=noise
    )
    for name, arcmin, noise in [
        (30, 32.29, (150, 210)),
        (44, 27.94, (162, 240)),
        (70, 13.08, (210, 300)),
        (100, 9.66, (77.4, 118)),
        (143, 7.22, (33, 70.2)),
        (217, 4.90, (46.8, 105)),
        (353, 4.92, (154, 439)),
    ]
}


class RunSettings(Section):
    """What `qubicml run` does beyond making maps."""

    seed: Annotated[int, Field(ge=0, lt=2**32)] = 0
    observation: Path | Annotated[tuple[Path, ...], Field(min_length=1)] | None = None
    external: tuple[ExternalBand, ...] = ()
    # The simulation, if there is no observation
    r: Annotated[float, Field(ge=0, le=10)] = 0
    foregrounds: bool = True
    pysm: tuple[str, ...] = ()
    dust_index_scatter: Annotated[float, Field(ge=0, le=1)] = 0
    detector_scatter: dict[str, NonNegative] = {}
    # Calibration, cleaning and spectra
    fit: tuple[str, ...] = ()
    outside_patch: bool = False
    components: tuple[Literal["cmb", "dust", "synchrotron", "co"], ...] = ()
    cleaner: bool = True
    instrument_skies: Annotated[int, Field(ge=2, le=1000)] = 4
    training_skies: Annotated[int, Field(ge=4, le=10_000)] = 120
    epochs: Annotated[int, Field(ge=1)] = 4
    error_skies: Annotated[int, Field(ge=4, le=100_000)] = 200
    ell_min: Annotated[int, Field(ge=4)] = 20
    ell_max: Annotated[int, Field(le=520)] = 260
    bin_width: Annotated[int, Field(ge=10)] = 20
    pixel_window: bool | None = None

    @model_validator(mode="after")
    def _holds_a_bin(self) -> Self:
        if self.ell_min + self.bin_width > self.ell_max:
            raise ValueError("run.ell_max must be at least run.ell_min + run.bin_width")
        return self

    @property
    def observations(self) -> tuple[Path, ...]:
        return (self.observation,) if isinstance(self.observation, Path) else self.observation or ()


class Free(Section):
    """A parameter that is fitted: between two bounds, and under a Gaussian prior if it has `sigma`.

    `mean` is that prior's centre, and where the fit starts. By default it is the built-in sky's.
    """

    mean: float | None = None
    sigma: Positive | None = None
    low: float | None = None
    high: float | None = None

    @model_validator(mode="after")
    def _in_order(self) -> Self:
        if self.low is not None and self.high is not None and self.low >= self.high:
            raise ValueError("low must be below high")
        return self


def _free_by_name(value: Any) -> Any:
    if isinstance(value, str) and value != "free":
        raise ValueError('must be a number, "free", or a table such as {mean = 1, sigma = 0.1}')
    if isinstance(value, bool):
        raise ValueError('must be a number, "free" or a table, and not true or false')
    value = {} if value == "free" else value
    if isinstance(value, dict) and (unknown := value.keys() - Free.model_fields.keys()):
        raise ValueError(f"takes mean, sigma, low and high, and not {min(unknown)!r}")
    return Free.model_validate(value) if isinstance(value, dict) else value


#: A number fixes a parameter.
Unknown = Annotated[float | Free, BeforeValidator(_free_by_name)]


class LikelihoodSettings(Section):
    """The model of BB. Amplitudes are D_ℓ at ℓ = 80 in µK², at 353 GHz and at 23 GHz."""

    r: Unknown = Free()
    lensing: Unknown = 1.0
    dust_amplitude: Unknown = Free()
    dust_slope: Unknown = Free(mean=-0.42, sigma=0.3)
    dust_index: Unknown = Free(mean=1.54, sigma=0.1)
    synchrotron_amplitude: Unknown = 0.0
    synchrotron_slope: Unknown = -0.8
    synchrotron_index: Unknown = -3.1
    correlation: Unknown = 0.0
    # The sampler
    walkers: Annotated[int, Field(ge=20, le=10_000)] = 32
    steps: Annotated[int, Field(ge=2, le=1_000_000)] = 1000
    discard: Annotated[int, Field(ge=0)] = 200

    @model_validator(mode="after")
    def _some_kept(self) -> Self:
        if self.discard >= self.steps:
            raise ValueError("likelihood.discard must be below likelihood.steps")
        return self


class Settings(Sections):
    """All settings. Each section may be given as a dict: `Settings(sky={"nside": 256})`."""

    instrument: InstrumentSettings = InstrumentSettings()
    calibration: CalibrationSettings = CalibrationSettings()
    sky: SkySettings = SkySettings()
    truth: TruthSettings = TruthSettings()
    scan: ScanSettings = ScanSettings()
    source: SourceSettings = SourceSettings()
    raw: RawSettings = RawSettings()
    noise: NoiseSettings = NoiseSettings()
    atmosphere: AtmosphereSettings = AtmosphereSettings()
    faults: FaultSettings = FaultSettings()
    cleaning: CleaningSettings = CleaningSettings()
    solver: SolverSettings = SolverSettings()
    run: RunSettings = RunSettings()
    likelihood: LikelihoodSettings = LikelihoodSettings()
    #: Arguments of `separate`, which checks them.
    separation: dict[str, str | bool | float | tuple[str, ...]] = {}
    #: Values of the instrument's named constants, in SI units, in place of the nominal ones.
    constants: dict[str, float | tuple[float, ...]] = {}

    @property
    def sky_components(self) -> dict[str, Any]:
        """The arguments of `separate` that are stated."""
        names = self.run.components
        return ({"components": names} if names else {}) | self.separation

    def with_open_slopes(self) -> Self:
        """With a slope in frequency within each map, unless the spectrum is stated."""
        chosen = self.instrument
        if chosen.spectrum_is_open and chosen.sub_bands > chosen.maps:
            return self.replace(instrument={"spectrum": "free"})
        return self

    def seeded(self) -> Self:
        """With `run.seed` for the scan and the noise, if they have none."""
        unseeded = [name for name in ("scan", "noise") if getattr(self, name).seed is None]
        return self.replace(**{name: {"seed": self.run.seed} for name in unseeded})

    @model_validator(mode="after")
    def _truth_holds_the_maps(self) -> Self:
        truth, chosen = self.truth, self.instrument
        if (truth.nside or self.sky.nside) < self.sky.nside:
            raise ValueError("truth.nside cannot be below sky.nside")
        if (truth.sub_bands or 0) % max(chosen.maps, len(chosen.bands_ghz)):
            raise ValueError("truth.sub_bands must be a multiple of the maps and of the bands")
        if truth.sub_bands and chosen.bandwidth_ghz:
            raise ValueError("truth.sub_bands cut the whole band, so cannot go with bandwidth_ghz")
        return self

    @model_validator(mode="after")
    def _a_continuous_sky_is_smooth(self) -> Self:
        if self.sky.continuous and not self.instrument.peak_gaussian:
            raise ValueError("a continuous sky needs instrument.peak_gaussian")
        return self

    @model_validator(mode="after")
    def _polarisation_needs_the_polariser(self) -> Self:
        if self.sky.stokes != "I" and not self.instrument.polariser:
            raise ValueError("without the polariser only an 'I' sky can be observed")
        return self


def validate(
    sections: Mapping[str, Any],
    names: Mapping[str, str] | None = None,
    model: type[Model] = Settings,  # type: ignore[assignment]
) -> Model:
    """Settings from nested dicts, or an `InputError` of one line, which calls keys by `names`."""
    try:
        return model.model_validate(sections)
    except ValidationError as failure:
        error = failure.errors()[0]
    key = ".".join(map(str, error["loc"][:2]))
    if error["type"] == "extra_forbidden":
        known = [
            name if len(error["loc"]) == 1 and not hint else f"{name}.{hint}"
            for name, section in model().model_dump().items()
            for hint in ("", *section)
        ]
        raise unknown_key(key, known)
    problem = error["msg"].removeprefix("Value error, ")
    if len(error["loc"]) > 1:
        problem = f"{(names or {}).get(key, key)}: {problem}"
    raise InputError(problem)


def unknown_key(key: str, known: list[str]) -> InputError:
    close = difflib.get_close_matches(key, known, n=1, cutoff=0.5)
    hint = f"; did you mean {close[0]!r}?" if close else ""
    return InputError(f"unknown setting {key!r}{hint}")
