"""The cheapest model of a real sky whose error is well under the noise."""

from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from qubicml.data.noise import NoiseModel
from qubicml.instrument.acquisition import Acquisition
from qubicml.instrument.beams import FWHM_PER_SIGMA
from qubicml.instrument.bright_source import sub_band_responses
from qubicml.instrument.hardware import Hardware
from qubicml.instrument.model import detail_nside
from qubicml.instrument.sky_model import ELL, sky_power
from qubicml.settings import MAX_NSIDE, InstrumentSettings, Settings

# The errors that the sub-bands, the peaks, the grid and the detail may each leave, as shares of the
# noise's RMS. That of the sub-bands is about twice as large in a map as the plane waves show.
BAND_SHARE, PEAK_SHARE, GRID_SHARE, DETAIL_SHARE = 0.25, 0.35, 0.5, 0.55
# Pixels hold the sky up to this many times their nside in ℓ. The side peaks fold some of the rest
# into the maps. The factor for that is measured on noiseless timelines of a finer sky.
HELD_ELL, ALIASING = 2.2, 0.3
PEAK_SPACING_RAD = 0.14
# The depth that a model is chosen for, unless the settings give one: an observation is usually
# one of many, whose errors in the model do not average down as their noise does.
SURVEY_YEARS = 3
# Errors are taken to average down over at most so many pointings.
MOST_POINTINGS = 10_000
SUB_BANDS = (3, 4, 6, 8, 12, 16)  # in each band
PEAKS = (
    (1, 1),
    (2, 0.98),
    (2, 0.99),
    (2, 0.997),
    (2, 0.999),
    (2, 1),
    (3, 0.9999),
)  # kmax, fraction
EXACT_SUB_BANDS = 24
MOST_ORDERS = 3
# The errors are measured on so many detectors, and plane waves.
DETECTORS, WAVES = 16, 256
WAVES_IN_A_BIN = 16
FIELD_SR = 0.45  # over which the survey's samples are spread


def band_is_open(settings: Settings, hardware: Hardware) -> bool:
    """Whether they leave unstated into how many sub-bands the band is cut."""
    chosen = settings.instrument
    one_frequency = chosen.bandwidth_ghz or chosen.frequency_ghz not in chosen.bands_ghz
    single = chosen.type == "single" and ("type" in chosen.model_fields_set or one_frequency)
    return not (single or hardware.peaks or "sub_bands" in chosen.model_fields_set)


def with_band(settings: Settings, sub_bands: int | None = None) -> Settings:
    """With the whole band, cut into at least so many `sub_bands` if those are given."""
    chosen = settings.instrument
    changes: dict[str, Any] = {"type": "MB"} if chosen.type == "single" else {}
    if sub_bands:
        changes["sub_bands"] = _in_all_bands(chosen, sub_bands)
    return settings.replace(instrument=changes)


def _in_all_bands(chosen: InstrumentSettings, in_each: int) -> int:
    """A number of sub-bands that the bands and the maps can share."""
    multiple = max(chosen.maps, len(chosen.bands_ghz))
    return -(-in_each * len(chosen.bands_ghz) // multiple) * multiple


def pixels_are_open(settings: Settings) -> bool:
    """Whether they leave unstated if the sky is made of pixels. Stating "nearest" says it is."""
    sky = settings.sky
    nearest = "projection" in sky.model_fields_set and sky.projection == "nearest"
    return not (nearest or "continuous" in sky.model_fields_set)


def model_for_real_sky(acquisition: Acquisition, most_orders: int = MOST_ORDERS) -> Acquisition:
    """With what its settings leave unstated chosen to suit timelines of the real sky.

    That is a continuous sky seen through the whole band, with a slope in each map, and with as many
    sub-bands, peaks and pixels of the grid as the depth calls for, up to a kmax of `most_orders`.
    """
    settings, hardware = acquisition.settings, acquisition.instrument.hardware
    stated = settings.instrument.model_fields_set
    counts, peaks = [dict[str, Any]()], [dict[str, Any]()]
    if band_is_open(settings, hardware):
        settings = with_band(settings)
        numbers = {_in_all_bands(settings.instrument, n) for n in (*SUB_BANDS, EXACT_SUB_BANDS)}
        counts = [{"sub_bands": count} for count in sorted(numbers)]
    if not ({"kmax", "peak_fraction"} & stated or hardware.peaks):
        options = [*(x for x in PEAKS if x[0] <= most_orders), (most_orders, 1)]
        peaks = [{"kmax": kmax, "peak_fraction": share} for kmax, share in options]

    probe = _Probe(acquisition, settings)
    two_orders = {"kmax": min(most_orders, 2)} if len(peaks) > 1 else {}
    middle = counts[len(counts) // 2]
    for choices, others, share in (counts, two_orders, BAND_SHARE), (peaks, middle, PEAK_SHARE):
        if len(choices) > 1:
            error_of = partial(probe.model_error, probe.readings(others | choices[-1]))
            best = next((x for x in choices[:-2] if error_of(others | x) <= share), choices[-2])
            settings = settings.replace(instrument=best)
    settings = settings.with_open_slopes()
    if pixels_are_open(settings):
        # This serves what "bilinear" asks for, with no smoothing of its own and at far less cost.
        settings = settings.replace(sky={"continuous": True, "projection": "nearest"})
    if settings.sky.continuous:
        settings = _with_grid(acquisition.with_settings(settings), probe)
    return acquisition.with_settings(settings)


def _with_grid(model: Acquisition, probe: "_Probe") -> Settings:
    """With enough detail, a grid that is fine enough, and a bound on the error that it leaves."""
    settings, detail = model.settings, model.instrument.detail_nside
    may_refine = not settings.sky.detail_nside and 2 * detail <= (
        settings.sky.grid_nside or MAX_NSIDE
    )
    if may_refine and probe.aliasing(settings, detail) > DETAIL_SHARE:
        settings = settings.replace(sky={"detail_nside": 2 * detail})
        model = model.with_settings(settings)
    sky = settings.sky
    error_at_one = probe.grid_error(settings)
    # None is tried below twice the detail: what that misses would alias into the maps as a bias.
    grid = model.instrument.grid_nside
    if not sky.grid_nside and error_at_one / grid > GRID_SHARE:
        grid = min(4 * detail, MAX_NSIDE)
    bound = round(2 * (error_at_one / grid) ** 2, 3) if error_at_one < np.inf else 0
    found = {"grid_nside": grid} | (
        {} if "model_error" in sky.model_fields_set else {"model_error": bound}
    )
    return settings.replace(sky=found)


def made_of_pixels(settings: Settings, nside: int) -> Settings:
    """For a simulated sky of these pixels, where the settings leave it open.

    A grid that is finer than they are would take their steps for the sky's own curvature.
    """
    sky = settings.sky
    if nside <= sky.nside and not sky.continuous:
        return settings.replace(sky={"continuous": False})
    open_ = sky.continuous or pixels_are_open(settings)
    if not open_ or sky.grid_nside or nside < (sky.detail_nside or 0):
        return settings
    changes = {"continuous": True, "projection": "nearest", "grid_nside": nside}
    exact = nside <= (sky.detail_nside or detail_nside(settings))
    return settings.replace(sky=changes | ({"model_error": sky.model_error} if exact else {}))


def model_for_truth(acquisition: Acquisition) -> Acquisition:
    """`model_for_real_sky`, in the respects in which the settings' `truth` is finer than they."""
    settings, truth = acquisition.settings, acquisition.settings.truth
    chosen, simulated = settings.instrument, dict[str, Any]()
    if not truth.sub_bands:
        simulated |= {"type": chosen.type, "sub_bands": chosen.sub_bands}
    if (truth.kmax or 0) <= 1:
        simulated |= {"kmax": chosen.kmax}
    settings = settings.replace(instrument=simulated)
    model = model_for_real_sky(acquisition.with_settings(settings), truth.kmax or MOST_ORDERS)
    nside = acquisition.truth.sky_space.nside
    if nside > model.instrument.grid_nside and truth.nside:
        return model
    settings = made_of_pixels(settings, nside)
    return model_for_real_sky(acquisition.with_settings(settings), truth.kmax or MOST_ORDERS)


class _Probe:
    """What some detectors read of plane waves, which together have the power of the sky in I."""

    def __init__(self, acquisition: Acquisition, settings: Settings) -> None:
        self.settings = settings.replace(
            instrument={"tau_s": 0},
            sky={"nside": 1, "continuous": False, "detail_nside": None, "grid_nside": None},
        ).model_copy(update={"constants": {}})
        hardware, count = acquisition.instrument.hardware, len(acquisition.instrument)
        generator = np.random.default_rng(0)
        picked = np.arange(count) if hardware.peaks else generator.permutation(count)[:DETECTORS]
        lists = "centres_m", "efficiency", "grid"
        few = {name: [getattr(hardware.detectors, name)[n] for n in picked] for name in lists}
        self.pointing, self.hardware = (
            acquisition.pointing.part(0, 1),
            hardware.model_copy(update={"detectors": hardware.detectors.model_copy(update=few)}),
        )

        years = settings.noise.years or SURVEY_YEARS
        deep = acquisition.with_settings(settings.replace(noise={"years": years}))
        averaged = max(len(acquisition.pointing) / MOST_POINTINGS, 1)
        self.sigma = NoiseModel.of(deep).sigma[:, picked, None] / averaged**0.5
        self.pixel_area = np.pi / 3 / settings.sky.nside**2
        self.hits = count * len(acquisition.pointing) / averaged * self.pixel_area / FIELD_SR

        power = sky_power(max(settings.instrument.bands_ghz))[0]
        places = np.linspace(0, power.sum(), WAVES + 2)[1:-1]
        self.ell = np.interp(places, power.cumsum(), ELL)
        self.waves = self.ell * np.exp(2j * np.pi * generator.random(WAVES))
        self.amplitude = np.sqrt(power.sum())

    def by_peak(self, changes: dict[str, Any]) -> tuple[NDArray, NDArray]:
        """Responses in W as (sub-band, plane, detector, peak), and the waves under each peak."""
        model = Acquisition(self.settings.replace(instrument=changes), self.pointing, self.hardware)
        instrument, gains = model.instrument, sub_band_responses(model)[..., None]
        peaks = instrument.peaks
        theta, phi, weight = peaks.theta, peaks.phi, peaks.weight
        phases = ((theta * np.exp(-1j * phi))[..., None] * self.waves).real
        widths = instrument.peak_fwhm(instrument.frequencies)[:, None, None, None] / FWHM_PER_SIGMA
        waves = self.amplitude * np.exp(1j * phases - (widths * self.ell) ** 2 / 2)
        return gains * (weight / weight.sum(-1, keepdims=True).clip(1e-300))[:, None], waves

    def readings(self, changes: dict[str, Any]) -> NDArray:
        """(plane, detector, wave), with some of the instrument's settings changed."""
        return np.einsum("bfdp,bdpw->fdw", *self.by_peak(changes))

    def error(self, differences: NDArray) -> float:
        """Their RMS over the noise's, on the worse focal plane."""
        if not self.sigma.all():
            return np.inf
        return float(np.sqrt(np.square(np.abs(differences) / self.sigma).mean((1, 2)).max()))

    def model_error(self, exact: NDArray, changes: dict[str, Any]) -> float:
        """In a sample, and in a pixel from the part that follows the sky and does not average."""
        differences = self.readings(changes) - exact
        along, total = (
            (exact.conj() * x).real.reshape(*exact.shape[:2], -1, WAVES_IN_A_BIN).sum((1, 3))
            for x in (differences, exact)
        )
        bias = (along / total).repeat(WAVES_IN_A_BIN, -1)[:, None] * exact
        bias *= np.exp(-(self.ell**2) * self.pixel_area / 24) * self.hits**0.5
        return float(np.hypot(self.error(differences), self.error(bias)))

    def aliasing(self, settings: Settings, nside: int) -> float:
        """The maps' error in I over their noise, from what is finer than pixels of this nside."""
        readings = self.readings({"sub_bands": settings.instrument.sub_bands})
        area = np.pi / 3 / nside**2
        coupling, hits = area**0.25 / PEAK_SPACING_RAD**0.5, self.hits * 4 * area / self.pixel_area
        return (
            ALIASING * coupling * hits**0.5 * self.error(readings * (self.ell > HELD_ELL * nside))
        )

    def grid_error(self, settings: Settings) -> float:
        """Times the nside. The nearest pixel is off by its width over √12 along each axis."""
        responses, waves = self.by_peak({"sub_bands": settings.instrument.sub_bands})
        offset = np.sqrt(np.pi / 3 / 12)
        # As if each peak kept its pixel across the band, as the central one does.
        squares = np.square(np.einsum("bfdp,bdpw->fdpw", responses, np.abs(waves))).sum(2)
        return self.error(np.sqrt(squares) * self.ell * offset)
