"""What a recording says of itself: its ASICs' lags and signs, its gains, and where it points."""

from dataclasses import dataclass, replace
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from qubicml.data.binning import Binned, binned, samples_per_bin
from qubicml.data.model_choice import band_is_open
from qubicml.data.observation import Observation
from qubicml.errors import InputError
from qubicml.instrument.acquisition import Acquisition
from qubicml.instrument.astrometry import turn_to
from qubicml.instrument.bright_source import path_of_source
from qubicml.instrument.pointing import Pointing
from qubicml.raw.alignment import Aligned
from qubicml.raw.gains import Gains, combined, couplings, from_atmosphere, from_source
from qubicml.raw.lags import lag_between, lag_from_sweeps
from qubicml.raw.recording import Recording
from qubicml.raw.wiring import BLIND, DETECTORS, WIRING
from qubicml.settings import SourceSettings, TruthSettings
from qubicml.sources.fit import MOTIONS, Residuals, SourceFit, SourceModel, away_from, fit_source
from qubicml.sources.modulation import with_modulation
from qubicml.sources.search import search

# A long run is judged by so many stretches of so many bins: those nearest to the source.
STRETCHES, STRETCH_BINS = 4, 2048
FIELD_DEG = 35  # beyond which no peak of any weight sees a source
FIRST_STEPS, ROUNDS, STEPS = 5, 4, 3  # of the source's fit; of the gains; of that fit in the first
AGREEMENT_S = 0.3  # between the source's lags and the atmosphere's
WHOLE_BAND = 12  # sub-bands
# A simpler model must fit better by this much χ², and by this share of the source's own.
CLEARLY_BETTER, BETTER_SHARE = 30, 1e-3
NEGATIVE_UNTIL_S = 1_672_531_200  # 2023. Before that, more power gave fewer ADU.
LEAST_GLITCHES = 5


@dataclass(frozen=True, eq=False)
class SelfCalibration:
    """An ASIC's stamps run `lag_s` ahead of the mount's. Errors are NaN for what was not measured.

    A detector's timeline in W is its ADU times `watts_per_adu`, which holds its sign and its
    `gain`. `offsets_deg` were added to the azimuth, elevation and pitch. `basis` says in words what
    the lags, the signs and the gains rest on. `source` is the fit of a bright one, if one is seen,
    and `truth` is the model that it called for.
    """

    asics: list[int]
    lag_s: NDArray
    lag_error_s: NDArray
    sign: NDArray
    gain: NDArray
    gain_error: NDArray
    dead: NDArray
    saturated: NDArray
    watts_per_adu: NDArray
    offsets_deg: tuple[float, float, float]
    basis: dict[str, str]
    source: SourceFit | None
    truth: TruthSettings

    def arrays(self) -> dict[str, Any]:
        return {
            name: x for name, x in vars(self).items() if name not in ("basis", "source", "truth")
        }

    def __str__(self) -> str:
        lines = [
            f"ASIC {asic}: lag {lag:+.4f}"
            + f" ± {error:.4f}" * bool(error > 0)
            + f" s, sign {sign:+d}"
            for asic, lag, error, sign in zip(
                self.asics, self.lag_s, self.lag_error_s, self.sign.tolist(), strict=True
            )
        ]
        alive = np.abs(self.gain[self.watts_per_adu != 0])
        lines.append(
            f"{len(alive)} detectors work, with gains from {alive.min():.2f} to {alive.max():.2f}"
        )
        for name, which in ("dead", self.dead), ("saturated", self.saturated):
            if which.any():
                lines.append(f"{name} detectors: {', '.join(map(str, np.flatnonzero(which)))}")
        if any(self.offsets_deg):
            added = "azimuth {:+.3f}°, elevation {:+.3f}°, pitch {:+.3f}°".format(*self.offsets_deg)
            lines.append(f"added to the mount's readings: {added}")
        lines += [f"{name}: {words}" for name, words in self.basis.items()]
        if self.source:
            seen = self.source.model.acquisition
            count, peaks = len(seen.instrument.frequencies), seen.settings.instrument.kmax
            band = f"{count} sub-bands" if count > 1 else "one frequency"
            lines.append(f"{seen.settings.source.name} is seen through {band}, with kmax {peaks}")
        return "\n".join(lines)


def self_calibrate(recording: Recording, model: Acquisition) -> SelfCalibration:
    """For a `model` whose settings have the site, what is known and what is to be fitted."""
    found = _Calibrating(recording, model).result(look=True)
    # The coarse search can take the ground's pickup for a source, which the fit then does not find.
    mistaken = found.source and not found.source.is_seen
    return _Calibrating(recording, model).result(look=False) if mistaken else found


class _Calibrating:
    """A coarse look sets the ASICs on the mount's clock, and a fit then refines that."""

    def __init__(self, recording: Recording, model: Acquisition) -> None:
        self.raw, self.readouts = model.settings.raw, recording.readouts
        count = len(self.readouts)
        self.groups, watts = np.zeros(DETECTORS, int), np.zeros(DETECTORS)
        for number, readout in enumerate(self.readouts):
            wired = readout.detectors[readout.detectors != BLIND]
            self.groups[wired], watts[wired] = number, readout.watts
        stated = [(self.raw.lag_s or [0] * len(WIRING))[x.asic - 1] for x in self.readouts]
        offsets = self.raw.azimuth_zero_deg or 0, 0, 0
        self.aligned = Aligned(recording, np.array(stated, float), watts, offsets)
        self.zero_unknown = self.aligned.mount.relative and self.raw.azimuth_zero_deg is None
        source = model.settings.source
        self.source = source if source.body else SourceSettings(body="moon")
        self.model = model.with_settings(model.settings.replace(source={"body": self.source.body}))
        self.lag_error, self.signs = np.full(count, np.nan), np.ones(count, int)
        self.basis = {"lags": "stated", "signs": "stated"}
        self.truth = model.settings.truth

    def result(self, look: bool) -> SelfCalibration:
        excerpt, in_reach = self.excerpt()
        found = self.coarse_source(excerpt) if look and in_reach else None
        self.align(excerpt, found)
        observation = self.excerpt()[0].observation
        if found:
            start = SourceModel.of(observation.acquisition, self.groups)
            place = {name: found[name] for name in ("longitude", "latitude")}
            fit, gains = self.refine(observation, start.moved(**place))
        else:
            bands, orders = _left_open(self.model)
            real = _as_fine_as(self.model, TruthSettings(sub_bands=bands[0], kmax=orders[0]))
            air = from_atmosphere(couplings(Residuals(observation)), real)
            fit, gains = None, combined(air, None)
        self.basis["gains"] = "nominal"
        measured = "gains" in self.raw.fit and gains.sure.any()
        if measured:
            self.basis["gains"] = "from the common mode" + f" and {self.name}" * bool(fit)

        read = self.aligned.watts != 0
        saturated = read & ~cast(NDArray, observation.valid)[0].any(-1)
        dead = read & ~saturated & gains.dead
        if not (works := read & ~saturated & ~dead).any():
            raise InputError(f"{self.aligned.recording.name}: every detector is dead or saturated")
        typical = float(np.median(gains.value[works])) if measured else 1.0
        gains = gains.over(typical) if measured else Gains(1.0 * works, np.nan * gains.error)
        scale = 1.0
        if fit and self.source.temperature_k:
            scale = self.source.temperature_k / (fit.model.temperatures.mean() * typical)
        return SelfCalibration(
            [readout.asic for readout in self.readouts],
            self.aligned.lags,
            self.lag_error,
            self.signs,
            gains.value * works,
            np.where(works, gains.error, np.nan),
            dead,
            saturated,
            self.aligned.watts * scale / np.where(works, gains.value, np.inf),
            self.aligned.offsets,
            self.basis,
            fit,
            self.truth,
        )

    @property
    def name(self) -> str:
        return self.source.name

    def excerpt(self) -> tuple[Binned, bool]:
        """The binned stretches that are judged, and whether the source comes near any."""
        aligned, member = self.aligned, self.aligned.member(self.model)
        every = {name: x[:: max(len(x) // 4096, 1)] for name, x in aligned.angles.items()}
        sparse = Pointing.from_exact(every, self.model.settings.scan)
        towards = path_of_source(self.source, sparse)[0]
        azimuth = np.degrees(np.arctan2(towards[:, 1], towards[:, 0]))
        sight = turn_to(azimuth if self.zero_unknown else sparse.azimuth, sparse.elevation, 0)[:, 2]
        away = np.degrees(np.arccos(np.einsum("ti,ti->t", sight, towards).clip(-1, 1)))
        away[towards[:, 2] < 0] = 180

        middle = len(aligned.time) // 2
        width = samples_per_bin(member.acquisition(max(middle - 2**14, 0), middle + 2**14))
        spans, length = aligned.scans, STRETCH_BINS * width
        if len(aligned.time) > STRETCHES * length:
            spans = [(x, min(x + length, b)) for a, b in spans for x in range(a, b, length)]
            nearness = np.interp(aligned.time, sparse.time, np.exp(-((away / 12) ** 2))) + 1e-6
            spans = sorted(sorted(spans, key=lambda x: -nearness[slice(*x)].sum())[:STRETCHES])
        return binned(member, width, spans), bool(away.min() < FIELD_DEG)

    def coarse_source(self, excerpt: Binned) -> SourceModel | None:
        """With the array at whichever quarter turn matches best, if that is to be fitted."""
        observation = excerpt.observation
        start = SourceModel.of(observation.acquisition, self.groups)
        turns = (0, 90, 180, 270) if "orientation" in self.raw.fit else (0,)
        options = self.raw.lag_s is None, self.zero_unknown
        tried = [search(start.moved(pitch=turn), observation, *options) for turn in turns]
        return max(tried, key=lambda pair: pair[1])[0]

    def align(self, excerpt: Binned, found: SourceModel | None) -> None:
        """Take the coarse lags, signs and offsets."""
        if not found and (needs := self._needs_a_source()):
            raise InputError(f"{self.aligned.recording.name}: {self.name} is not seen, and {needs}")
        count, observation = len(self.readouts), excerpt.observation
        rows = [self.groups == group for group in range(count)]
        pairs = [lag_between(observation, rows[0], other) for other in rows[1:]]
        later, signs = np.array([(0.0, 1), *pairs]).T
        later += self.aligned.lags_as_taken
        lags, offsets = self.aligned.lags, self.aligned.offsets
        if found:
            agree = signs.all() and np.ptp(found.lags - later) < AGREEMENT_S
            measured = later + (found.lags - later).mean() if agree else found.lags
            signs = np.array([found.gains[own][0] for own in rows])
            offsets = offsets[0] + found["azimuth"], 0, found["pitch"]
            basis = {"lags": f"from {self.name}", "signs": f"from {self.name}"}
        else:
            measured, basis = self._lags_without_source(later, bool(signs.all()))
            signs, basis["signs"] = self._signs_without_source(excerpt, np.where(signs, signs, 1))
        if self.raw.lag_s is None:
            lags, self.basis["lags"] = measured, basis["lags"]
        self.signs = np.full(count, self.raw.sign) if self.raw.sign else signs.astype(int)
        self.basis["signs"] = "stated" if self.raw.sign else basis["signs"]
        watts = self.aligned.watts * self.signs[self.groups]
        self.aligned = replace(self.aligned, lags=lags, watts=watts, offsets=offsets)

    def _needs_a_source(self) -> str:
        if self.zero_unknown:
            return "this mount's azimuth is relative: state raw.azimuth_zero_deg"
        if {"pointing", "orientation"} & set(self.raw.fit):
            return "raw.fit needs it to measure the pointing"
        return "source.temperature_k needs it for the scale" * bool(self.source.temperature_k)

    def _lags_without_source(self, later: NDArray, shared: bool) -> tuple[NDArray, dict[str, str]]:
        if self.raw.lag_s is not None:
            return later, {}
        self.aligned = replace(self.aligned, lags=later)
        between = "between the ASICs from the common mode" if shared else "the same for each ASIC"
        if found := lag_from_sweeps(self.excerpt()[0].observation):
            self.lag_error[:] = found[1]
            return later + found[0], {"lags": f"from the sweeps, and {between}"}
        return later, {"lags": f"NOT MEASURED against the mount (state raw.lag_s), and {between}"}

    def _signs_without_source(self, excerpt: Binned, relative: NDArray) -> tuple[NDArray, str]:
        """A cosmic ray can only warm a bolometer."""
        detectors = excerpt.cuts["detector"][excerpt.cuts["step"] == 0]
        votes = np.sign(excerpt.glitch_heights) * relative[self.groups[detectors]]
        if abs(votes.sum()) >= max(LEAST_GLITCHES, len(votes) / 2):
            return relative * np.sign(votes.sum()), "from the glitches"
        usual = -1 if self.aligned.time[0] < NEGATIVE_UNTIL_S else 1
        return relative * usual, "NOT MEASURED (state raw.sign), so as is usual for the date"

    def refine(self, observation: Observation, model: SourceModel) -> tuple[SourceFit, Gains]:
        """Fit the source, the noise and the gains in turns, and take the lags and the offsets."""
        pointing = "pointing" in self.raw.fit
        names = ["azimuth" if pointing or self.zero_unknown else "longitude"]
        names += ["elevation" if pointing else "latitude"]
        names += ["pitch"] * ("orientation" in self.raw.fit)
        if pointing:
            height = np.cos(np.radians(observation.acquisition.pointing.elevation.mean()))
            offsets = {"azimuth": model["longitude"] / height, "elevation": -model["latitude"]}
            model = model.moved(longitude=0, latitude=0, **offsets)
        free = [MOTIONS.index(name) for name in names]
        free += [len(MOTIONS) + x for x in range(len(self.readouts)) if self.raw.lag_s is None]

        # The first steps take the cheapest model, since they only have to place the source.
        residuals = Residuals(observation)
        weigh = residuals.weights(residuals.even_noise)
        model = fit_source(model, residuals.tod, weigh, free, FIRST_STEPS).model
        model = with_modulation(model, residuals)
        residuals = Residuals(observation, signal := model.timelines())
        coupled = couplings(Residuals(away_from(signal, observation), signal))
        bands, orders = _left_open(self.model)
        truths = [TruthSettings(sub_bands=count, kmax=orders[-1]) for count in bands]
        model = self._best_model(model, residuals, truths, coupled, None)
        for number in range(ROUNDS):
            model = with_modulation(model, residuals)
            signal = replace(model, gains=np.ones(DETECTORS)).timelines()
            residuals = Residuals(observation, model.gains[:, None] * signal)
            weigh, seen = residuals.weights(), None
            if number:  # until the source is well placed, that error would pass into the gains
                coupled = couplings(residuals)
                seen = from_source(residuals, signal, model.gains, weigh)
            if number == 1:  # only now is the fit good enough for the faint peaks to show
                truths = [TruthSettings(sub_bands=self.truth.sub_bands, kmax=x) for x in orders]
                model = self._best_model(model, residuals, truths, coupled, seen)
            gains = combined(from_atmosphere(coupled, model.acquisition), seen)
            following = "gains" in self.raw.fit and 0 < number < ROUNDS - 1
            options = 1 if number else STEPS, gains.error if following else 0.0
            fit = fit_source(self._with_gains(model, gains), residuals.tod, weigh, free, *options)
            model = fit.model

        aligned = self.aligned
        lags = aligned.lags
        if self.raw.lag_s is None:
            lags, self.lag_error = aligned.lags_as_taken + model.lags, fit.errors[len(MOTIONS) :]
        moved = tuple(np.add(aligned.offsets, [model[x] for x in MOTIONS[2:]]).tolist())
        self.aligned = replace(aligned, lags=lags, offsets=moved)
        return fit, gains

    def _with_gains(self, model: SourceModel, gains: Gains) -> SourceModel:
        return replace(model, gains=gains.value if "gains" in self.raw.fit else 1.0 * ~gains.dead)

    def _best_model(
        self,
        model: SourceModel,
        residuals: Residuals,
        truths: list[TruthSettings],
        coupled: Gains,
        seen: Gains | None,
    ) -> SourceModel:
        """The first of the `truths`, unless another plainly fits better, as for a simulation."""
        weigh, fits = residuals.weights(), []
        for truth in truths:
            fine = _as_fine_as(self.model.with_pointing(model.acquisition.pointing), truth)
            gains = combined(from_atmosphere(coupled, fine), seen)
            candidate = self._with_gains(model.seen_by(fine), gains)
            fits.append(fit_source(candidate, residuals.tod, weigh, [], 2))
        best = min(fits, key=lambda fit: fit.chi_squared)
        enough = best.chi_squared + CLEARLY_BETTER + BETTER_SHARE * best.significance**2
        number = next(n for n, fit in enumerate(fits) if fit.chi_squared <= enough)
        self.truth = truths[number]
        return fits[number].model


def _left_open(model: Acquisition) -> tuple[list[int | None], list[int | None]]:
    """The numbers of sub-bands and the orders of peaks that may hold, from the most real down."""
    settings, hardware = model.settings, model.instrument.hardware
    stated, truth = settings.instrument.model_fields_set, settings.truth
    bands, orders = [truth.sub_bands], [truth.kmax]
    if not truth.sub_bands and band_is_open(settings, hardware):
        bands = [WHOLE_BAND] if "type" in stated else [WHOLE_BAND, None]
    if not (truth.kmax is not None or {"kmax", "peak_fraction"} & stated or hardware.peaks):
        orders = [3, 2, 1]
    return bands, orders


def _as_fine_as(model: Acquisition, truth: TruthSettings) -> Acquisition:
    return model.with_settings(model.settings.replace(truth=dict(truth))).truth
