"""A bright source's place, width and spectrum, fitted to the timelines with no map between."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from typing import Self

import erfa
import numpy as np
import torch
from numpy.polynomial.legendre import legvander
from numpy.typing import NDArray

from operators.noise.templates import ScanWeights, TemplateWeights
from qubicml.data.baselines import Templates
from qubicml.data.noise import NoiseModel
from qubicml.data.noise_estimation import fit_noise
from qubicml.data.observation import Observation
from qubicml.instrument.acquisition import Acquisition
from qubicml.instrument.astrometry import turn_to
from qubicml.instrument.beams import FWHM_PER_SIGMA
from qubicml.instrument.bright_source import Beam, line_of_sight, path_of_source
from qubicml.instrument.frames import axes_about
from qubicml.units import to_cmb

#: What moves the source under the peaks: its place in its own frame, offsets in the mount's three
#: angles, all in degrees; and the lag of each group of detectors, in seconds.
MOTIONS = ("longitude", "latitude", "azimuth", "elevation", "pitch")
# Each has a prior of this width, which matters only where the scan cannot tell two apart.
PRIOR, STEP = 1.0, 1e-3
IN_TIME, IN_AZIMUTH = 2, 4  # the polynomials that each detector is allowed
SPECTRAL_DEGREE = 2
QUIETEST = 0.4  # detector's white level, over the typical one's
MOST_NEAR = 0.15  # share of the samples, which are those that see most of the source
LEAST_SIGNIFICANCE = 30  # below which a map of pixels holds the source well enough
MOST_STEPS, GAINS_DAMPING = 12, 1.1
LONGEST_STRIDE, SETTLED = 0.7, 2e-3  # of a step, in a peak's σ

Weigh = Callable[[NDArray], NDArray]


@dataclass(frozen=True, eq=False)
class SourceModel:
    """A Gaussian source, whose timelines are Σ response × flux/(2πσ²) × exp(−θ²/2σ²) over peaks.

    σ² is a peak's variance plus `blur`. The flux in each sub-band is a warm body's, times
    polynomials in frequency with the coefficients `spectrum`, in K_RJ sr. `motions` has a value for
    each of `MOTIONS` and then each group's lag. `groups` and `gains` have one for each row.
    """

    acquisition: Acquisition
    beam: Beam
    axes: NDArray  # (sample, 3, 3): from the source's frame to the horizon
    radius: float
    groups: NDArray
    gains: NDArray
    motions: NDArray
    blur: float
    spectrum: NDArray
    #: For a modulated source, its brightness at each sample over its mean.
    envelope: NDArray | float = 1.0

    @classmethod
    def of(cls, acquisition: Acquisition, groups: NDArray | None = None) -> Self:
        """The settings' source where it should be, with no flux yet."""
        towards, radius = path_of_source(acquisition.settings.source, acquisition.pointing)
        rows = acquisition.tod_shape[0] * acquisition.tod_shape[1]
        groups = np.zeros(rows, int) if groups is None else groups
        size, motions = float(radius.mean()), np.zeros(len(MOTIONS) + groups.max() + 1)
        about = axes_about(towards), size, groups, np.ones(rows), motions, size**2 / 4
        return cls(acquisition, Beam.of(acquisition), *about, np.zeros(len(_laws(acquisition))))

    def seen_by(self, acquisition: Acquisition) -> Self:
        """Through another model of the same instrument and scan, with no flux yet."""
        spectrum = np.zeros(len(_laws(acquisition)))
        return replace(self, acquisition=acquisition, beam=Beam.of(acquisition), spectrum=spectrum)

    def moved(self, **motions: float) -> Self:
        values = self.motions.copy()
        values[[MOTIONS.index(name) for name in motions]] = list(motions.values())
        return replace(self, motions=values)

    def __getitem__(self, name: str) -> float:
        return float(self.motions[MOTIONS.index(name)])

    @property
    def lags(self) -> NDArray:
        return self.motions[len(MOTIONS) :]

    @property
    def fluxes(self) -> NDArray:
        """For each sub-band, in µK_CMB sr."""
        return self.spectrum @ _laws(self.acquisition)

    @property
    def variances(self) -> NDArray:
        """For each sub-band, in radians²."""
        instrument = self.acquisition.instrument
        return (instrument.peak_fwhm(instrument.frequencies) / FWHM_PER_SIGMA) ** 2 + self.blur

    @property
    def heights(self) -> NDArray:
        """For each peak, in W for a unit of flux."""
        beam = self.beam
        return self.gains[beam.row] * beam.response / (2 * np.pi * (beam.variance + self.blur))

    @property
    def temperatures(self) -> NDArray:
        """For each sub-band, that of an even disc with its flux, in K_RJ."""
        per_kelvin = to_cmb("K_RJ", self.acquisition.instrument.frequencies)
        return self.fluxes / per_kelvin / (np.pi * self.radius**2)

    @cached_property
    def _angles(self) -> NDArray:
        return line_of_sight(self.acquisition.settings.source, self.acquisition)

    def direction(self, group: int = 0, motions: NDArray | None = None) -> NDArray:
        """Of the source on the instrument's axes, as (sample, 3)."""
        motions = self.motions if motions is None else motions
        time, lag = self.acquisition.pointing.time, motions[len(MOTIONS) + group]
        angles = [np.interp(time - lag, time, x) for x in self._angles] if lag else self._angles
        mount = turn_to(*(angles + motions[2 : len(MOTIONS), None]))
        return np.einsum("tij,tj->ti", mount, self.axes @ erfa.s2c(*np.radians(motions[:2])))

    def timelines(self, free: Sequence[int] | None = None) -> NDArray:
        """In W, as (row, sample). With `free`, a first axis holds instead their derivatives: by
        each coefficient of the spectrum, by the blur, and by the motions of those numbers.
        """
        laws, rows, samples = _laws(self.acquisition), len(self.gains), len(self.axes)
        sums = np.zeros((1 if free is None else len(laws) + 1 + len(free), rows, samples), "f4")
        for group in range(len(self.lags)):
            own = self.groups[self.beam.row] == group
            beam, source = self.beam.where(own), self.direction(group)
            sharpness = 1 / (beam.variance + self.blur)
            heights = self.heights[own] * self.fluxes[beam.sub_band]
            # What each peak adds to each sum, for a Gaussian of one.
            factors = [heights]
            if free is not None:
                factors = [*(self.heights[own] * laws[:, beam.sub_band]), heights * sharpness]
                factors += list(heights * sharpness * beam.direction.T) if free else []
            nudges = (np.eye(len(self.motions))[number] * STEP for number in free or ())
            rates = [(self.direction(group, self.motions + x) - source) / STEP for x in nudges]
            for block, pairs in beam.crossings(source, self.blur):
                peak, count = np.ascontiguousarray(pairs["i"]), block.stop - block.start
                half_square = pairs["v"] ** 2 / 2 * sharpness[peak]
                shape, places = np.exp(-half_square), beam.row[peak] * count + pairs["j"]
                terms = [factor[peak] * shape for factor in factors]
                if free is not None:
                    terms[len(laws)] *= half_square - 1
                found = np.array([np.bincount(places, x, rows * count) for x in terms])
                found = found.reshape(-1, rows, count)
                if free:
                    # The last three are the gradient, along which each motion takes the source.
                    moved = np.einsum("idt,mti->mdt", found[-3:], np.array(rates)[:, block])
                    found = np.concatenate([found[:-3], moved])
                sums[..., block] += found
        sums *= self.envelope
        return sums[0] if free is None else sums


def _laws(acquisition: Acquisition) -> NDArray:
    """(coefficient, sub-band): the µK_CMB that 1 K_RJ of each polynomial gives in each band."""
    chosen, frequencies = acquisition.settings.instrument, acquisition.instrument.frequencies
    bands = len(chosen.bands_ghz)
    count = len(frequencies) // bands
    degree = min(max(SPECTRAL_DEGREE, chosen.maps // bands - 1), count - 1)
    polynomials = legvander((2 * np.arange(count) + 1) / count - 1, degree).T
    return np.kron(np.eye(bands), polynomials) * to_cmb("K_RJ", frequencies)


@dataclass(frozen=True, eq=False)
class SourceFit:
    """`errors` are those of the `model`'s motions, and zero for any that were not free.

    `significance` is the source's, in standard deviations, and `chi_squared` is that of the rest.
    """

    model: SourceModel
    errors: NDArray
    significance: float
    chi_squared: float

    @property
    def is_seen(self) -> bool:
        return self.significance > LEAST_SIGNIFICANCE


def rows_of(observation: Observation) -> tuple[NDArray, NDArray]:
    """Its timelines and which samples are valid, as (row, sample)."""
    tod = observation.tod.reshape(-1, observation.tod.shape[-1])
    valid = observation.valid
    return tod, np.ones(tod.shape, bool) if valid is None else valid.reshape(tod.shape)


def away_from(signal: NDArray, observation: Observation, least: float = 0.0) -> Observation:
    """With the samples flagged that see most of the `signal`, if that is above the `least`."""
    size = np.abs(signal).reshape(observation.tod.shape)
    valid = size <= max(least, np.quantile(size, 1 - MOST_NEAR))
    valid &= rows_of(observation)[1].reshape(size.shape)
    return replace(observation, tod=observation.tod * valid, valid=valid)


class Residuals:
    """Timelines as (row, sample), and the weights for what a `signal` leaves of them."""

    def __init__(self, observation: Observation, signal: NDArray | float = 0.0) -> None:
        self.acquisition = acquisition = observation.acquisition
        shape, pointing = acquisition.tod_shape, acquisition.pointing
        tod, self.valid = rows_of(observation)
        edges = acquisition.timeline_space.scan_edges(pointing.scan_starts).tolist()
        self._scans = [(slice(a, b), _baselines(pointing.azimuth[a:b])) for a, b in pairwise(edges)]
        level = tod - signal
        size = float(np.abs(level).max()) or 1.0
        white = replace(NoiseModel.of(acquisition).white(), sigma=np.full(shape[:2], size))
        #: What the signal and each detector's polynomials leave.
        self.rest = self.weights(white)(level) * np.float32(size**2)
        self.tod = self.rest + signal * self.valid
        noise = fit_noise(self.rest.reshape(shape), self.valid.reshape(shape), acquisition)
        # What is left of a source can pass for all of a detector's noise, white level included.
        self.noise = noise.with_white_level(noise.sigma.clip(QUIETEST * np.median(noise.sigma)))

    @property
    def even_noise(self) -> NoiseModel:
        """That of the quieter detectors for all, for while a source inflates the others'."""
        noise, alive = self.noise, self.valid.any(-1).reshape(self.noise.sigma.shape)
        typical = {x: np.quantile(getattr(noise, x)[alive], 0.25) for x in ("sigma", "knee")}
        return replace(noise, **{name: np.full(alive.shape, x) for name, x in typical.items()})

    def weights(self, noise: NoiseModel | None = None) -> Weigh:
        """W, which is blind to each detector's offset, drift and sweep-synchronous signal."""
        noise, acquisition = noise or self.noise, self.acquisition
        space, valid = acquisition.timeline_space, self.valid.reshape(acquisition.tod_shape)
        scans = [
            ScanWeights(x.start, noise.weights(acquisition.part(x.start, x.stop), valid[..., x]), t)
            for x, t in self._scans
        ]
        weights = TemplateWeights(space, noise.sigma, scans)

        def weigh(values: NDArray) -> NDArray:
            # At this size float32 holds the product, whatever the unit of the values.
            size = float(np.abs(values).max() / np.median(noise.sigma)) or 1.0
            scaled = torch.from_numpy((values / size).astype(np.float32)).reshape(space.shape)
            return weights(scaled).numpy().reshape(values.shape).astype(float) * size

        return weigh


def _baselines(azimuth: NDArray) -> NDArray:
    most = Templates.most_for(azimuth)
    few = {"in_time": min(most.in_time, IN_TIME), "in_azimuth": min(most.in_azimuth, IN_AZIMUTH)}
    return replace(most, **few).at(azimuth)


def fit_source(
    model: SourceModel,
    tod: NDArray,
    weigh: Weigh,
    free: Sequence[int],
    steps: int = MOST_STEPS,
    gain_errors: NDArray | float = 0.0,
) -> SourceFit:
    """Gauss–Newton from `model`, for its spectrum, its blur and the motions of numbers `free`.

    A model with no flux yet spends its first step on that. With the `gain_errors` of gains that
    fit best already, the steps allow for how the gains will follow.
    """
    count, weighted_tod = len(model.spectrum), weigh(tod)
    power, errors = np.vdot(tod, weighted_tod), np.zeros(len(model.motions))
    for _ in range(steps):
        sigma, lit = np.sqrt(model.variances.min()), model.spectrum.any()
        columns = model.timelines(free) if lit else model.timelines([])[:count]
        signal = np.tensordot(model.spectrum, columns[:count], 1)
        # (column, column or signal, row)
        products = np.array(
            [[np.einsum("dt,dt->d", w, x) for x in (*columns, signal)] for w in map(weigh, columns)]
        )
        fisher, with_signal = products[:, :-1].sum(-1), products[:, -1]
        projected = np.array([np.vdot(weighted_tod, x) for x in columns])
        side = projected - with_signal.sum(-1)
        # No gain is taken as less well known than its own signal here would make it.
        own = (model.spectrum @ with_signal[:count]).clip(1e-300)
        relative = gain_errors / np.abs(model.gains).clip(1e-9)
        with_gains = with_signal * np.minimum(relative, (GAINS_DAMPING * own) ** -0.5) * (own > 1)
        prior = np.r_[np.zeros(count), sigma**-4, np.full(len(free), PRIOR**-2)][: len(side)]
        covariance = _inverse(fisher - with_gains @ with_gains.T + np.diag(prior))
        changes, explained = covariance @ side, float(projected @ _inverse(fisher) @ projected)
        if not lit:
            model = replace(model, spectrum=changes)
            continue
        errors[list(free)] = np.sqrt(np.diag(covariance)[count + 1 :])
        moves = np.radians(np.abs(changes[count + 1 :])).max(initial=0)
        stride = max(abs(changes[count]) / sigma, moves) / sigma
        changes /= max(stride / LONGEST_STRIDE, 1)
        motions = model.motions.copy()
        motions[list(free)] += changes[count + 1 :]
        blur = float(max(model.blur + changes[count], -0.9 * model.beam.variance.min()))
        spectrum = model.spectrum + changes[:count]
        model = replace(model, motions=motions, blur=blur, spectrum=spectrum)
        if stride < SETTLED:
            break
    return SourceFit(model, errors, max(explained, 0) ** 0.5, float(power - explained))


def _inverse(matrix: NDArray) -> NDArray:
    """Of a symmetric matrix whose rows have any units, and whose null space is left out."""
    scale = np.outer(*2 * [np.abs(np.diag(matrix)).clip(1e-200) ** -0.5])
    return np.linalg.pinv(matrix * scale, 1e-8) * scale
