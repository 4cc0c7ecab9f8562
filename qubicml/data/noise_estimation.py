"""A noise model fitted to timelines from which the sky has been taken."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import scipy  # loads its parts when they are first used, which keeps commands quick to start
from numpy.typing import NDArray

from qubicml.data.events import SCATTER_SAMPLES, scatter
from qubicml.data.noise import NoiseModel
from qubicml.errors import InputError
from qubicml.instrument.acquisition import Acquisition

SLOPES = np.linspace(0.5, 3.5, 31)
BINS = 32
LEAST_SAMPLES = 32
LEAST_BLOCKS = 16  # of samples, whose changes measure the coupling to the common mode
# The couplings' mean size over their RMS. Below this, the mode is a few detectors' own noise.
LEAST_SHARED = 0.5
BRIDGE = 129  # samples in the local mean that fills a gap
# A red part is kept if it raises 2 log L by this much, plus two for each amplitude that it frees.
SIGNIFICANCE = 25
SCATTER_ERROR = 1.4  # the relative error of `scatter`, times the root of its samples
LEAST_CHANGE = 0.02  # in a focal plane's level between scans, below which it is not followed


class _Scan(NamedTuple):
    samples: slice
    lowest: int  # the first of its Fourier modes that is fitted


def rough_noise(tod: NDArray, valid: NDArray) -> NoiseModel:
    """White levels from timelines that still hold the sky. None is below the typical one."""
    rows = tod.reshape(-1, tod.shape[-1])
    sigma = scatter(rows, valid.reshape(rows.shape))
    typical = np.median(sigma[sigma > 0]) if sigma.any() else float(np.abs(tod).max()) or 1.0
    sigma = sigma.clip(typical).reshape(tod.shape[:2])
    return NoiseModel(sigma, 0 * sigma, sigma**0, sigma, 0 * sigma[:, 0], 2 * sigma[:, 0] ** 0)


def scan_levels(residual: NDArray, valid: NDArray, scans: Sequence[slice]) -> NDArray:
    """The white level in each scan over the usual one, as (scan, focal plane, detector).

    It is exactly one unless the detector, or its whole focal plane, differs by more than chance.
    """
    levels = np.ones((len(scans), *residual.shape[:2]))
    for plane, (values, present) in enumerate(zip(residual, valid, strict=True)):
        if len(scans) == 1:
            break
        sigma = np.ma.masked_equal([scatter(values[:, x], present[:, x]) for x in scans], 0)
        counts = np.array([np.count_nonzero(present[:, x], -1) for x in scans])
        logs = np.ma.log(np.ma.masked_where(counts < LEAST_SAMPLES, sigma))
        logs -= logs.mean(0)
        errors = SCATTER_ERROR / np.sqrt(counts.clip(1, SCATTER_SAMPLES))
        shared = np.ma.median(logs, 1, keepdims=True)
        shared -= np.ma.median(shared)
        chance = 5 * np.median(errors, 1, keepdims=True) / np.sqrt(logs.count(1)[:, None].clip(1))
        shared = (shared * (np.abs(shared) > LEAST_CHANGE + chance)).filled(0)
        own = logs - shared
        own -= np.ma.median(own, 0)
        levels[:, plane] = np.exp(shared + (own * (np.abs(own) > 5 * errors)).filled(0))
    return levels


def fit_noise(
    residual: NDArray,
    valid: NDArray | None,
    acquisition: Acquisition,
    parts: Sequence[slice] | None = None,
    lowest: Sequence[int] | None = None,
) -> NoiseModel:
    """Whittle's likelihood, for each detector's level and knee and for each plane's two slopes.

    `parts` are the scans, by default the pointing's. Modes below their `lowest` are ignored.
    """
    pointing = acquisition.pointing
    edges = acquisition.timeline_space.scan_edges(pointing.scan_starts)
    parts = parts or [slice(*pair) for pair in pairwise(edges)]
    scans = [
        _Scan(part, max(mode, 2))
        for part, mode in zip(parts, lowest or [0] * len(parts), strict=True)
        if part.stop - part.start >= LEAST_SAMPLES
    ]
    if not scans:
        raise InputError(
            f"noise can be estimated only from a scan of {LEAST_SAMPLES} samples or more"
        )
    valid = np.ones(residual.shape, bool) if valid is None else valid
    fits = [
        _fit_plane(*plane, scans, pointing.period) for plane in zip(residual, valid, strict=True)
    ]
    if not any(fits):
        raise InputError(
            "too few samples are unflagged, or they are constant, to estimate the noise"
        )
    # A focal plane that is wholly flagged takes another's model; it has no weight anyway.
    planes = [fit or next(filter(None, fits)) for fit in fits]
    return NoiseModel(**{name: np.array([plane[name] for plane in planes]) for name in planes[0]})


def _fit_plane(residual: NDArray, valid: NDArray, scans: list[_Scan], period: float) -> dict:
    """The arrays of one plane's model, or none if it has no noise to fit."""
    spread = scatter(residual, valid)
    for row in np.flatnonzero(spread == 0):  # as when most neighbours are equal, or flagged
        spread[row] = residual[row, valid[row]].astype(float).std() if valid[row].any() else 0
    counts = np.sum([np.count_nonzero(valid[:, scan.samples], -1) for scan in scans], 0)
    usable = (counts >= LEAST_SAMPLES) & (spread > 0)
    if not usable.any():
        return {}
    alive = np.flatnonzero(usable)
    valid, size = valid[alive], float(np.median(spread[alive]))
    values, weight = np.zeros(valid.shape, np.float32), (size / spread[alive]) ** 2
    freedom = counts[alive]
    for scan in scans:
        part, present = residual[alive, scan.samples] / size, valid[:, scan.samples]
        part -= part.sum(-1, keepdims=True, where=present) / present.sum(-1, keepdims=True).clip(1)
        values[:, scan.samples] = part * present
        freedom -= present.any(-1)

    coupling, common = _common_mode(values, valid, weight)
    fit = _fit_spectra(_Spectra.of(values - coupling[:, None] * common, valid, scans, period))
    together = _Spectra.of(common[None], np.atleast_2d(valid.any(0)), scans, period)
    # The detectors' own noise also reaches their mean.
    shares = (weight * coupling / ((weight * coupling**2).sum() or 1)) ** 2
    level, common_slope = _fit_excess(together, shares @ fit.model(together.frequency))
    if not level:
        fit = _fit_spectra(_Spectra.of(values, valid, scans, period))
    if not level and not fit.red.any() and max(scan.lowest for scan in scans) == 2:
        # The window costs half the modes, and white noise needs none.
        fit = replace(fit, white=np.einsum("dt,dt->d", values, values, dtype=float) / freedom)

    def for_all(found: NDArray) -> NDArray:
        """A dead detector takes the median; it has no weight anyway."""
        every = np.full(len(usable), np.median(found))
        every[alive] = found
        return every

    typical = np.median(fit.white)
    return {
        "sigma": size * for_all(np.sqrt(np.where(fit.white > 0, fit.white, typical))),
        "knee": for_all((fit.red / fit.white.clip(1e-300)) ** (1 / fit.slope)),
        "slope": np.full(len(usable), fit.slope),
        "coupling": size
        * np.sqrt(typical)
        * for_all(coupling if level else np.ones_like(coupling)),
        "common_knee": (level / typical) ** (1 / common_slope) if level else 0.0,
        "common_slope": common_slope,
    }


def _common_mode(values: NDArray, valid: NDArray, weight: NDArray) -> tuple[NDArray, NDArray]:
    """values ≈ coupling ⊗ common, by alternating least squares from equal couplings."""

    def mode(coupling: NDArray) -> NDArray:
        return (weight * coupling) @ values / ((weight * coupling**2) @ valid).clip(1e-30)

    common = mode(np.ones_like(weight))
    # Each detector's own drifts blur the longest time scales, and its white noise the shortest.
    widths = 4 ** np.arange(1, max(int(np.log2(len(common) / LEAST_BLOCKS) / 2), 1) + 1)
    tried = (_regress_changes(values, valid, common, width) for width in widths.tolist())
    coupling, errors = min(tried, key=lambda pair: np.median(pair[1]))
    # Keep only as much of their scatter as their own errors do not explain.
    unequal = np.square(coupling - 1)
    real = max(unequal.mean() - 2 * errors.mean(), 0)
    coupling = 1 + (coupling - 1) * real / (real + errors).clip(1e-30)
    coupling /= np.sqrt(np.mean(coupling**2)) or 1
    if np.abs(coupling).mean() < LEAST_SHARED:
        return np.ones_like(weight), common
    return coupling, mode(coupling)


def _regress_changes(
    values: NDArray, valid: NDArray, common: NDArray, width: int
) -> tuple[NDArray, NDArray]:
    """Each row's coupling and its variance, from the changes between blocks of `width` samples."""

    def sums(rows: NDArray) -> NDArray:
        whole = rows[:, : len(common) // width * width]
        return whole.reshape(len(rows), -1, width).sum(-1, dtype=float)

    counts = sums(valid)
    used = np.minimum(counts[:, 1:], counts[:, :-1]) > width / 2
    own, shared = (np.diff(sums(x) / counts.clip(1)) * used for x in (values, valid * common))
    strength = np.square(shared).sum(-1)
    coupling = np.where(strength > 0, (own * shared).sum(-1) / strength.clip(1e-30), 1)
    scatter = np.square(own - coupling[:, None] * shared).sum(-1) / used.sum(-1).clip(1)
    return coupling, scatter / strength.clip(1e-30)


@dataclass(frozen=True)
class _Spectra:
    """Periodograms in logarithmic bins, scaled so that white noise gives its variance."""

    frequency: NDArray
    modes: NDArray  # (row, bin): the independent complex modes in each
    power: NDArray  # (row, bin)

    @classmethod
    def of(cls, values: NDArray, valid: NDArray, scans: list[_Scan], period: float) -> "_Spectra":
        longest = max(scan.stop - scan.start for scan, _ in scans)
        edges = np.geomspace(2 / longest, 0.5, BINS + 1)[1:-1] / period
        (sums, modes), (logs, counts) = np.zeros((2, len(values), BINS)), np.zeros((2, BINS))
        for scan, lowest in scans:
            frequency = scipy.fft.rfftfreq(scan.stop - scan.start, period)[lowest:]
            bins = np.searchsorted(edges, frequency)
            counts += (own := np.bincount(bins, minlength=BINS))
            logs += np.bincount(bins, np.log(frequency), BINS)
            window = np.hanning(scan.stop - scan.start + 2)[1:-1]
            shares = window**2 / (window @ window)
            for row, present in enumerate(valid[:, scan]):
                # Flagged samples add no power, and count for no modes.
                power = _periodogram(values[row, scan], present, window)[lowest:]
                sums[row] += np.bincount(bins, power, BINS)
                modes[row] += own * (shares @ present)
        used = counts > 0
        power = sums[:, used] / modes[:, used].clip(1e-30)
        # Hann's window ties each mode to its neighbours, which leaves half of them independent.
        return cls(np.exp(logs[used] / counts[used]), modes[:, used] / 2, power)

    @property
    def mean(self) -> NDArray:
        """Each row's white level, if it is white."""
        return (self.power * self.modes).sum(-1) / self.modes.sum(-1).clip(1e-30)

    def misfit(self, model: NDArray) -> float:
        """−2 log L."""
        model = model.clip(1e-300)
        return 2 * float((self.modes * (self.power / model + np.log(model))).sum())


def _periodogram(values: NDArray, present: NDArray, window: NDArray) -> NDArray:
    """With gaps bridged by the local mean, so that a drift makes no edges."""
    if not present.all():
        sums, counts = (
            scipy.ndimage.uniform_filter1d(x.astype(float), BRIDGE)
            for x in (values * present, present)
        )
        known = np.flatnonzero(present)
        bridge = (
            np.interp(np.arange(len(values)), known, sums[known] / counts[known])
            if known.size
            else 0
        )
        values = np.where(present, values, bridge)
    return np.abs(scipy.fft.rfft(values * window)) ** 2 / (window @ window)


@dataclass(frozen=True)
class _Fit:
    white: NDArray
    red: NDArray
    slope: float

    def model(self, frequency: NDArray) -> NDArray:
        return self.white[:, None] + self.red[:, None] * frequency**-self.slope


def _fit_spectra(spectra: _Spectra) -> _Fit:
    """white + red · f^−slope for each row, by reweighted least squares at each slope."""
    mean = spectra.mean
    flat = _Fit(mean, 0 * mean, 1.0)
    fits = []
    for slope in SLOPES:
        basis = np.array([np.ones_like(spectra.frequency), spectra.frequency**-slope])
        model = spectra.power.mean(0) * (mean / (mean.mean() or 1))[:, None]
        for _ in range(4):
            weights = spectra.modes / (model / mean.clip(1e-300)[:, None]).clip(1e-30) ** 2
            normal = weights[:, None] * basis @ basis.T
            normal += np.eye(2) * (1e-12 * normal + 1e-200)
            white, red = np.linalg.solve(normal, ((weights * spectra.power) @ basis.T)[..., None])[
                ..., 0
            ].T
            fit = _Fit(
                np.where(red > 0, white.clip(1e-3 * spectra.power.min(-1)), mean),
                red.clip(0),
                slope,
            )
            model = fit.model(spectra.frequency)
        fits.append((spectra.misfit(model), fit))
    misfit, best = min(fits, key=lambda pair: pair[0])
    gain = spectra.misfit(flat.model(spectra.frequency)) - misfit
    return best if gain > SIGNIFICANCE + 2 * len(mean) else flat


def _fit_excess(spectra: _Spectra, floor: NDArray) -> tuple[float, float]:
    """Level at 1 Hz and slope of a power law above `floor`; level zero if there is none."""
    # The floor is known only roughly, and an excess at all frequencies is no drift.
    scale = (spectra.modes * spectra.power / floor.clip(1e-300)).sum() / spectra.modes.sum()
    best = min(map(spectra.misfit, (floor, scale * floor))) - SIGNIFICANCE, 0.0, 2.0
    for slope in SLOPES:
        shape, model, level = spectra.frequency**-slope, np.maximum(spectra.power[0], floor), 0.0
        for _ in range(8):
            weights = (
                spectra.modes[0] * shape / (model / model.max()).clip(1e-100) ** 2
                if model.any()
                else 0 * shape
            )
            level = max(weights @ (spectra.power[0] - floor) / (weights @ shape or 1), 0.0)
            model = floor + level * shape
        best = min(best, (spectra.misfit(model), level, slope))
    return best[1:]
