"""The layer that explains what the detectors share of a scan's residual."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import scipy  # loads its parts when they are first used, which keeps commands quick to start
import torch
from numpy.typing import NDArray
from torch import Tensor

from operators.noise.flow import cosines, misses
from qubicml.atmosphere.layer import MOST_MODES, OWN_FREQUENCIES, Layer, LayerView
from qubicml.instrument.acquisition import Acquisition
from qubicml.instrument.missing_angles import is_continuous

# The wind is fitted on so many modes and legs, and the detectors' own noise on so many legs.
FITTED_MODES, FITTED_LEGS, OWN_LEGS = 48, 8, 60
LEAST_DETECTORS, LEAST_LEGS = 16, 4
# There may be a layer if neighbours share this much more of their changes over so many seconds than
# all detectors do.
SHARED, SHARED_OVER_S = 0.1, 1.0
# An error in the sky's model does not drift, and is fainter than the calmest air ever measured.
LEAST_WIND, LEAST_AMPLITUDE = np.radians(0.1), 1.0
#: The fit's unit of velocity, its first guess of the spread, and the bounds on that and the wind.
UNIT = np.radians(0.5)
FIRST_SPREAD, SPREADS, FASTEST = 0.5, (0.04, 4.0), 8.0

#: Gives so many terms of a leg's `cosines`, as (row, term).
Terms = Callable[[slice, int], Tensor]


def neighbour_correlations(residuals: NDArray, centres: NDArray) -> NDArray:
    """Sums over one focal plane's detectors: of one, and of each one's correlation with its nearest
    neighbour and with the average other detector.
    """
    sizes = np.linalg.norm(residuals, axis=-1)
    rows, centres = residuals[sizes > 0] / sizes[sizes > 0, None], centres[sizes > 0]
    if (count := len(rows)) < 3:
        return np.zeros(3)
    # Two detectors may share a place, so the first that is found need not be the detector itself.
    nearest = scipy.spatial.KDTree(centres).query(centres, 2)[1].sum(-1) - np.arange(count)
    overall = (np.square(rows.sum(0)).sum() - count) / (count - 1)
    return np.array([count, np.vdot(rows, rows[nearest]), overall])


def fit_layers(
    acquisition: Acquisition, residual: NDArray, valid: NDArray, sigma: NDArray
) -> tuple[Layer, ...]:
    """One for each focal plane, or none. The residual is one scan's, in W and without baselines."""
    pointing, planes = acquisition.pointing, range(len(residual))
    if not is_continuous(pointing.azimuth, pointing.elevation) or not any(
        _is_shared(acquisition, residual[x], valid[x]) for x in planes
    ):
        return ()
    found = [_fitted(acquisition, x, residual[x], valid[x], sigma[x]) for x in planes]
    sure = [x for x in found if x and _is_air(x)]
    return tuple(layer or sure[0] for layer in found) if sure else ()


def _is_air(layer: Layer) -> bool:
    return layer.amplitude > LEAST_AMPLITUDE or np.hypot(*layer.wind) > max(
        LEAST_WIND, layer.spread
    )


def _is_shared(acquisition: Acquisition, residual: NDArray, valid: NDArray) -> bool:
    width = max(round(SHARED_OVER_S / acquisition.pointing.period), 1)
    starts = np.arange(0, residual.shape[-1], width)
    sums, counts = (np.add.reduceat(x, starts, -1, float) for x in (residual * valid, valid))
    changes = np.diff(sums / counts.clip(1)) * (np.minimum(counts[:, 1:], counts[:, :-1]) > 0)
    count, near, overall = neighbour_correlations(changes, acquisition.instrument.detector_centres)
    return count >= LEAST_DETECTORS and near - overall > SHARED * (count - overall)


def _fitted(
    acquisition: Acquisition, plane: int, residual: NDArray, valid: NDArray, sigma: NDArray
) -> Layer | None:
    few, full = (LayerView(acquisition, plane, sigma, valid, x) for x in (FITTED_MODES, MOST_MODES))
    if len(few.rows) < LEAST_DETECTORS or len(few.legs) < LEAST_LEGS:
        return None

    def terms(leg: slice, count: int) -> Tensor:
        values, present = residual[few.rows, leg] / sigma[few.rows, None], valid[few.rows, leg]
        for row in np.flatnonzero(~present.all(-1) & present.any(-1)):
            known = np.flatnonzero(present[row])
            values[row] = np.interp(np.arange(values.shape[-1]), known, values[row, known])
        return torch.from_numpy(values).float() @ cosines(values.shape[-1], count)

    # A first step for any likely wind, which is then made again for the wind that is found.
    layer = Layer(1.0, (0.0, 0.0), 2 * UNIT)
    layer = replace(layer, own=_own_spectrum(full, terms, full.step(layer)))
    layer = _most_likely(few, terms, layer)
    own = _own_spectrum(full, terms, full.step(layer))
    return replace(layer, own=own, contrast=full.contrast(layer))


def _spread_out(view: LayerView, most: int) -> NDArray:
    """The numbers of some of the longer legs, from all over the scan and in both directions."""
    lengths = np.array([x.stop - x.start for x in view.legs])
    longer = np.flatnonzero(lengths >= lengths.max() / 2)
    return np.random.default_rng(0).permutation(longer)[:most]


def _own_spectrum(view: LayerView, terms: Terms, step: float) -> tuple[float, ...]:
    """From what lies beyond the modes."""
    sums, counts = np.zeros((2, len(OWN_FREQUENCIES)))
    for number in _spread_out(view, OWN_LEGS):
        frequencies = view.sizes(view.legs[number], step)[1]
        values = terms(view.legs[number], len(frequencies)).double()
        beyond = values - view.modes @ (view.modes.T @ values)
        nearest = np.interp(frequencies, OWN_FREQUENCIES, range(len(sums))).round().astype(int)
        sums += np.bincount(nearest, beyond.square().sum(0), len(sums))
        counts += np.bincount(nearest, minlength=len(sums)) * (len(view.rows) - view.count)
    known = counts > 0
    levels = np.interp(OWN_FREQUENCIES, OWN_FREQUENCIES[known], sums[known] / counts[known])
    return tuple(levels.clip(0.1).tolist())


def _most_likely(view: LayerView, terms: Terms, start: Layer) -> Layer:
    step, numbers, series = view.step(start), _spread_out(view, FITTED_LEGS), []
    for leg in (view.legs[number] for number in numbers):
        steps, frequencies = view.sizes(leg, step)
        whitened = terms(leg, steps) / torch.from_numpy(start.own_at(frequencies[:steps])).sqrt()
        series.append(cosines(steps, steps) @ (whitened.T @ view.modes).float())
    values = sum(x.numel() for x in series)

    def layer_at(point: NDArray) -> Layer:
        amplitude, spread = np.exp(point[[0, 3]]).tolist()
        return Layer(
            amplitude, tuple((UNIT * point[1:3]).tolist()), float(UNIT * spread), start.own
        )

    def misfit(point: NDArray) -> float:
        """−2 ln L for each value."""
        layer, total = layer_at(point), 0.0
        for velocity, own in zip(view.velocities(layer)[numbers], series, strict=True):
            whitener = view.whitener(layer, velocity, step).double()
            logs = whitener.diagonal().log().reshape(-1, view.count).sum(1)
            total += misses(own.double(), whitener).square().sum().item()
            total -= 2 * logs[torch.arange(len(own)).clamp(max=len(logs) - 1)].sum().item()
        return total / values

    # The first modes are left out of the first guess, since they hold any other common signal.
    found = torch.cat(series).square().mean(0) / (view.variances * step / view.period)
    guess = np.log(found[view.count // 8 : view.count // 2].median().item())
    bounds = (guess - 12, guess + 5), *[(-FASTEST, FASTEST)] * 2, np.log(SPREADS)
    options = {"eps": 2e-3, "ftol": 1e-4, "maxiter": 30}
    point = [guess, 0, 0, np.log(FIRST_SPREAD)]
    return layer_at(scipy.optimize.minimize(misfit, point, bounds=bounds, options=options).x)
