"""A noise model fitted to timelines from which the sky has been taken."""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray
from scipy import fft
from scipy.ndimage import uniform_filter1d

from qubicml.data.noise import NoiseModel
from qubicml.errors import InputError
from qubicml.instrument.acquisition import Acquisition

SLOPES = np.linspace(0.5, 3.5, 31)
BINS = 32
LEAST_SAMPLES = 32
BRIDGE = 129  # samples in the local mean that fills a gap
# A red part is kept if it raises 2 log L by this much, plus two for each amplitude that it frees.
SIGNIFICANCE = 25


def fit_noise(residual: NDArray, valid: NDArray | None, acquisition: Acquisition) -> NoiseModel:
    """Whittle's likelihood, for each detector's level and knee and for each plane's two slopes."""
    pointing = acquisition.pointing
    edges = acquisition.timeline_space.scan_edges(pointing.scan_starts)
    scans = [slice(a, b) for a, b in pairwise(edges) if b - a >= LEAST_SAMPLES]
    if not scans:
        raise InputError(
            f"noise can be estimated only from a scan of {LEAST_SAMPLES} samples or more"
        )
    valid = np.ones(residual.shape, bool) if valid is None else valid
    planes = [
        _fit_plane(*plane, scans, pointing.period) for plane in zip(residual, valid, strict=True)
    ]
    return NoiseModel(**{name: np.array([plane[name] for plane in planes]) for name in planes[0]})


def _fit_plane(residual: NDArray, valid: NDArray, scans: list[slice], period: float) -> dict:
    alive = valid.sum(-1) >= LEAST_SAMPLES
    if not alive.any():
        raise InputError("too few samples are unflagged to estimate the noise")
    valid, size = valid[alive], float(np.abs(residual).max()) or 1.0
    values = residual[alive] / size * valid
    for scan in scans:
        part, present = values[:, scan], valid[:, scan]
        part -= part.sum(-1, keepdims=True) / present.sum(-1, keepdims=True).clip(1) * present
    spread = np.sqrt(
        np.square(np.diff(values) * valid[:, 1:] * valid[:, :-1]).sum(-1) / valid.sum(-1)
    )
    weight = np.divide(1, spread**2, out=np.zeros_like(spread), where=spread > 0)

    coupling, common = _common_mode(values, valid, weight)
    fit = _fit_spectra(_Spectra.of(values - coupling[:, None] * common, valid, scans, period))
    together = _Spectra.of(common[None], valid.any(0)[None], scans, period)
    # The detectors' own noise also reaches their mean.
    shares = (weight * coupling / ((weight * coupling**2).sum() or 1)) ** 2
    level, common_slope = _fit_excess(together, shares @ fit.model(together.frequency))
    if not level:
        fit = _fit_spectra(_Spectra.of(values, valid, scans, period))

    def for_all(found: NDArray) -> NDArray:
        """A dead detector takes the median; it has no weight anyway."""
        every = np.full(len(alive), np.median(found))
        every[alive] = found
        return every

    typical = np.median(fit.white)
    return {
        "sigma": size * for_all(np.sqrt(np.where(fit.white > 0, fit.white, typical))),
        "knee": for_all((fit.red / fit.white.clip(1e-300)) ** (1 / fit.slope)),
        "slope": np.full(len(alive), fit.slope),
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
    coupling = values @ common / (valid @ common**2).clip(1e-30)
    # Keep only as much of their scatter as their own errors do not explain.
    scatter = np.square(coupling - 1)
    errors = (
        np.square(values - coupling[:, None] * common).sum(-1)
        / valid.sum(-1)
        / (valid @ common**2).clip(1e-30)
    )
    real = max(scatter.mean() - 2 * errors.mean(), 0)
    coupling = 1 + (coupling - 1) * real / (real + errors).clip(1e-30)
    coupling /= np.sqrt(np.mean(coupling**2)) or 1
    return coupling, mode(coupling)


@dataclass(frozen=True)
class _Spectra:
    """Periodograms in logarithmic bins, scaled so that white noise gives its variance."""

    frequency: NDArray
    modes: NDArray  # independent complex modes in each bin
    power: NDArray  # (row, bin)

    @classmethod
    def of(cls, values: NDArray, valid: NDArray, scans: list[slice], period: float) -> "_Spectra":
        longest = max(scan.stop - scan.start for scan in scans)
        edges = np.geomspace(2 / longest, 0.5, BINS + 1)[1:-1] / period
        sums, logs, counts = np.zeros((len(values), BINS)), np.zeros(BINS), np.zeros(BINS)
        for scan in scans:
            frequency = fft.rfftfreq(scan.stop - scan.start, period)[2:]
            bins = np.searchsorted(edges, frequency)
            counts += np.bincount(bins, minlength=BINS)
            logs += np.bincount(bins, np.log(frequency), BINS)
            for row, present in enumerate(valid[:, scan]):
                power = _periodogram(values[row, scan], present)[2:]
                sums[row] += np.bincount(bins, power, BINS)
        used = counts > 0
        # Hann's window ties each mode to its neighbours, which leaves half of them independent.
        return cls(
            np.exp(logs[used] / counts[used]), counts[used] / 2, sums[:, used] / counts[used]
        )

    def misfit(self, model: NDArray) -> float:
        """−2 log L."""
        model = model.clip(1e-300)
        return 2 * float((self.modes * (self.power / model + np.log(model))).sum())


def _periodogram(values: NDArray, present: NDArray) -> NDArray:
    """With gaps bridged by the local mean, so that they add no power and take their share of it."""
    window = np.hanning(len(values))
    if not present.all():
        sums, counts = (
            uniform_filter1d(x.astype(float), BRIDGE) for x in (values * present, present)
        )
        known = np.flatnonzero(present)
        bridge = (
            np.interp(np.arange(len(values)), known, sums[known] / counts[known])
            if known.size
            else 0
        )
        values = np.where(present, values, bridge)
    return np.abs(fft.rfft(values * window)) ** 2 / max(window**2 @ present, 1)


@dataclass(frozen=True)
class _Fit:
    white: NDArray
    red: NDArray
    slope: float

    def model(self, frequency: NDArray) -> NDArray:
        return self.white[:, None] + self.red[:, None] * frequency**-self.slope


def _fit_spectra(spectra: _Spectra) -> _Fit:
    """white + red · f^−slope for each row, by reweighted least squares at each slope."""
    mean = spectra.power @ spectra.modes / spectra.modes.sum()
    flat = _Fit(mean, 0 * mean, 1.0)
    fits = []
    for slope in SLOPES:
        basis = np.array([np.ones_like(spectra.frequency), spectra.frequency**-slope])
        model = spectra.power.mean(0) * (mean / (mean.mean() or 1))[:, None]
        for _ in range(4):
            weights = spectra.modes / (model / mean.clip(1e-300)[:, None]).clip(1e-30) ** 2
            normal = np.einsum("rb,ib,jb->rij", weights, basis, basis)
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
    best = spectra.misfit(floor) - SIGNIFICANCE, 0.0, 2.0
    for slope in SLOPES:
        shape, model, level = spectra.frequency**-slope, np.maximum(spectra.power[0], floor), 0.0
        for _ in range(8):
            weights = (
                spectra.modes * shape / (model / model.max()).clip(1e-100) ** 2
                if model.any()
                else 0 * shape
            )
            level = max(weights @ (spectra.power[0] - floor) / (weights @ shape or 1), 0.0)
            model = floor + level * shape
        best = min(best, (spectra.misfit(model), level, slope))
    return best[1:]
