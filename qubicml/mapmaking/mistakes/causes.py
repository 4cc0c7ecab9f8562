"""The usual causes of a misfit. Each is a function that undoes it on an excerpt, in several ways.

It is given the excerpt and its trial as it came, and yields each way in words, with its trial.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from qubicml.data.noise import NoiseModel
from qubicml.instrument.acquisition import Acquisition
from qubicml.instrument.astrometry import turn_to
from qubicml.instrument.hardware import built_in_optics
from qubicml.instrument.pointing_checks import FULL_TURN
from qubicml.mapmaking.gains import measure_gains
from qubicml.mapmaking.goodness import allowed_chi_squared
from qubicml.mapmaking.mistakes.excerpt import Excerpt, Trial
from qubicml.settings import BANDS_GHZ

Attempts = Iterator[tuple[str, Trial]]
LONGEST_SHIFT = 64  # samples
# Timelines are read whole to reorder them, so longer ones are not tried.
MOST_REORDERED = 2**26
TAU_FACTORS, TAU_TRIALS = (0.05, 20), 8
# A bolometer this many times faster than the sampling has forgotten each sample by the next.
INSTANT = 50
GAIN_ROUNDS = 3
BEAM_HELPS = 0.97
WHOLE_BAND_SUB_BANDS = 6


def shift_in_time(excerpt: Excerpt, given: Trial) -> Attempts:
    """By a sample or two, and then further for as long as χ² falls."""

    @cache
    def shifted(by: int) -> Trial:
        return Trial(excerpt.observation(by)) if by else given

    def attempt(by: int) -> tuple[str, Trial]:
        how = f"{abs(by)} sample{'s' * (abs(by) > 1)} {'late' if by > 0 else 'early'}"
        return f"the timelines are shifted in time, {how} against the pointing", shifted(by)

    def chi_squared(by: int) -> float:
        return shifted(by).chi_squared

    nearest = 1, -1, 2, -2
    yield from map(attempt, nearest)
    best, step = min(0, *nearest, key=chi_squared), 2
    while step and 1 < abs(best) < LONGEST_SHIFT:
        found = min(best, best - step, best + step, key=chi_squared)
        best, step = found, step // 2 if found == best else 2 * step
        yield attempt(best)


def order_of_axes(excerpt: Excerpt, given: Trial) -> Attempts:
    planes, detectors, samples = shape = excerpt.member.tod_shape
    if planes > 1:
        observation = given.observation
        valid = None if observation.valid is None else observation.valid[::-1].copy()
        swapped = replace(observation, tod=observation.tod[::-1].copy(), valid=valid)
        yield "the two focal planes' timelines are in the wrong order", Trial(swapped)
    if math.prod(shape) > MOST_REORDERED or excerpt.member.repairs:
        return
    both = excerpt.read(0, samples)
    orders = {"(sample, detector)": ((samples, planes, detectors), (1, 2, 0))}
    if planes > 1:
        orders["(sample, detector, focal plane)"] = (samples, detectors, planes), (2, 1, 0)
    for name, (stored, axes) in orders.items():
        parts = (x.reshape(stored).transpose(axes)[..., excerpt.rows] for x in both)
        yield (
            f"the timelines are transposed: their axes were in the order {name}, and time must "
            "be the last",
            Trial(excerpt.holding(*parts)),
        )


def angles(excerpt: Excerpt, given: Trial) -> Attempts:
    """In radians, or of the other sign."""
    pointing, mount = excerpt.acquisition.pointing, ("azimuth", "elevation", "pitch")
    read = {name: getattr(pointing, name) for name in (*mount, "angle_hwp")}

    def trial(changes: dict[str, Any]) -> Trial:
        old, new = (turn_to(*(x[name] for name in mount)) for x in (read, read | changes))
        rotations = new @ old.swapaxes(1, 2) @ pointing.galactic_to_instrument
        changed = replace(pointing, **changes, galactic_to_instrument=rotations)
        acquisition = excerpt.acquisition.with_pointing(changed)
        return Trial(replace(given.observation, acquisition=acquisition))

    small = [name for name, x in read.items() if 0 < np.abs(x).max() <= FULL_TURN]
    # A spinning plate's angle may grow without end, in either unit.
    endless = ["angle_hwp"] * bool(np.abs(read["angle_hwp"]).max() > 360)
    for names in filter(None, dict.fromkeys([tuple(small), *zip(small + endless)])):
        verb = "are" if len(names) > 1 else "is"
        changes = {name: np.degrees(read[name]) for name in names}
        yield f"the pointing's {', '.join(names)} {verb} in radians, not degrees", trial(changes)
    for name in mount:
        if read[name].any() and (name != "elevation" or np.median(read[name]) < 0):
            yield f"the pointing's {name} has the wrong sign", trial({name: -read[name]})


def _with_instrument(excerpt: Excerpt, given: Trial, **instrument: Any) -> Trial:
    old = excerpt.acquisition
    settings, hardware = old.settings.replace(instrument=instrument), old.instrument.hardware
    chosen = settings.instrument
    optics = {x: built_in_optics(chosen.config, x) for x in chosen.bands_ghz} | hardware.optics
    new = Acquisition(settings, old.pointing, hardware.model_copy(update={"optics": optics}))
    return Trial(replace(given.observation, acquisition=new))


def band(excerpt: Excerpt, given: Trial) -> Attempts:
    chosen = excerpt.acquisition.settings.instrument
    if chosen.config == "TD" or len(chosen.bands_ghz) > 1:
        return
    (other,) = set(BANDS_GHZ) - set(chosen.bands_ghz)
    trial = _with_instrument(excerpt, given, frequency_ghz=other)
    # The other band has other noise too. More noise would lower any χ², so it counts only if the
    # other beam has helped by itself, and the two together leave nothing to explain.
    old, new = (NoiseModel.of(x.observation.acquisition).sigma for x in (given, trial))
    if trial.chi_squared < BEAM_HELPS * given.chi_squared and old.all():
        noise = cast(NoiseModel, given.observation.noise)
        noise = replace(noise, sigma=noise.sigma * new / old)
        noisier = Trial(replace(trial.observation, noise=noise))
        trial = noisier if noisier.chi_squared < allowed_chi_squared(trial.freedom) else trial
    yield (
        f"the timelines are of the {other} GHz band, and the settings give a frequency of "
        f"{chosen.frequency_ghz:g} GHz",
        trial,
    )


def bandwidth(excerpt: Excerpt, given: Trial) -> Attempts:
    if excerpt.acquisition.settings.instrument.type == "single":
        whole = {"type": "MB", "sub_bands": WHOLE_BAND_SUB_BANDS, "bandwidth_ghz": None}
        yield (
            "the timelines are of the whole band, and the settings give one frequency: set "
            "instrument.type to 'MB', with several sub_bands",
            _with_instrument(excerpt, given, **whole),
        )


def time_constant(excerpt: Excerpt, given: Trial) -> Attempts:
    """One factor on every τ, or on the sampling period if the settings give no τ."""
    from scipy.optimize import minimize_scalar

    acquisition = excerpt.acquisition
    tau, period = acquisition.constants["tau"], acquisition.pointing.period
    if 0 < tau.max() < period / INSTANT:
        return
    start = tau if tau.any() else tau + period

    @cache
    def trial(log_factor: float) -> Trial:
        changed = acquisition.with_constants(tau=start * np.exp(log_factor))
        return Trial(replace(given.observation, acquisition=changed))

    best = minimize_scalar(
        lambda x: trial(x).chi_squared,
        bounds=np.log(TAU_FACTORS),
        options={"maxiter": TAU_TRIALS, "xatol": 0.01},
    ).x
    yield (
        f"the bolometers' time constant τ is about {1e3 * start.mean() * np.exp(best):.2g} ms, not "
        f"{1e3 * tau.mean():.3g} ms: set instrument.tau_s, or run `qubicml calibrate --fit tau`",
        trial(best),
    )


def gains(excerpt: Excerpt, given: Trial) -> Attempts:
    """The map and the gains are fitted in turn."""
    trial, stated = given, excerpt.acquisition.constants["gain"]
    factors: NDArray = np.ones(excerpt.member.tod_shape[:2])
    for number in range(GAIN_ROUNDS):
        found = measure_gains(trial.dataset, trial.equations, trial.sky)
        if not number:
            used = found.weights[0] > 0
            # Unless the first round takes a tenth of the excess, later ones will not take half.
            taken = (found.errors[0] ** 2 * found.weights[0]).sum() / trial.freedom
            if taken < 0.1 * (trial.chi_squared - 1):
                return
        factors = factors * (1 + found.errors[0]).clip(0.01)
        changed = excerpt.acquisition.with_constants(gain=stated * factors)
        trial = Trial(replace(given.observation, acquisition=changed))
    yield (
        f"the detectors' gains differ from the settings' by about {factors[used].std():.1%}: run "
        "`qubicml calibrate --fit gain:detector`, and give its result to --fit",
        trial,
    )


#: By the names that a diagnosis reports, with the quickest to try first.
CAUSES: dict[str, Callable[[Excerpt, Trial], Attempts]] = {
    "gains": gains,
    "order of the axes": order_of_axes,
    "band": band,
    "shift in time": shift_in_time,
    "angles": angles,
    "time constant": time_constant,
    "bandwidth": bandwidth,
}
