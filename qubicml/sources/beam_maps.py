"""Each detector's own beam, from a scan across a bright source: its map, and its peaks."""

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from qubicml.data.binning import binned_whole
from qubicml.data.dataset import Dataset
from qubicml.data.member import Source
from qubicml.errors import InputError
from qubicml.instrument.beams import FWHM_PER_SIGMA
from qubicml.sources.finding import find_source
from qubicml.sources.fit import Residuals, SourceModel
from qubicml.sources.search import high_passed, without_common_mode

# A peak is taken to be within these of the model's: in its height, and in its place in its own σ.
# One sweep through a peak cannot tell the two apart, and one that no sweep crosses stays as it was.
HEIGHT_PRIOR, PLACE_PRIOR = 0.3, 0.5
STEPS = 6
DRIFT_BINS = 30  # the σ of the mean that is taken off what the fit leaves, which is ten peaks'
REACH_DEG, PIXELS_PER_FWHM = 20, 3


@dataclass(frozen=True, eq=False)
class BeamMaps:
    """`maps` are (detector, y, x) on the instrument's axes, at direction cosines of `grid`. Each
    is the detector's reading of the source there, over the highest of all, and NaN if it has none.

    `peaks` has θ and φ in radians and the weight, as (3, sub-band, detector, peak), for a sky at
    `nside`. `changes` and their `errors` are (detector, peak, 3): in the height, as a fraction of
    the model's, and in x and y, in degrees.
    """

    maps: NDArray
    grid: NDArray
    frequencies_ghz: NDArray
    peaks: NDArray
    nside: int
    changes: NDArray
    errors: NDArray

    @property
    def measured(self) -> NDArray:
        """(detector, peak): those whose height the scan knows better than the prior."""
        return self.errors[..., 0] < HEIGHT_PRIOR / 2

    def __str__(self) -> str:
        heights, *places = self.changes[self.measured].T
        return (
            f"{self.measured.sum()} peaks of {self.measured.any(1).sum()} detectors measured; they "
            f"differ from the model's by {heights.std():.1%} in height and "
            f"{60 * np.sqrt(np.mean(np.square(places)) * 2):.1f}′ in place (RMS)"
        )


def measure_beams(source: Source) -> BeamMaps:
    """From an observation of its settings' source. A peak's changes are shared by its sub-bands."""
    dataset = Dataset(source)
    member, body = dataset.members[0], dataset.acquisition.settings.source.body or "moon"
    if member.tod_shape[0] > 1:
        raise InputError("a file of peaks holds one focal plane, and this instrument has two")
    observation = binned_whole(member, dataset.outlines[0], dataset.cleans).observation
    if not (found := find_source(observation, body)):
        raise InputError(f"{member.name} shows no source: state it under [source]")
    nominal, residuals = found
    optics, instrument = nominal.acquisition.optics, nominal.acquisition.instrument
    sigma = np.sqrt(nominal.variances.mean())
    prior = np.array([HEIGHT_PRIOR, PLACE_PRIOR * sigma, PLACE_PRIOR * sigma])
    changes, model = np.zeros((*optics.weights.shape[1:], 3)), nominal
    for number in range(STEPS):
        signal = model.timelines()
        residuals = Residuals(observation, signal) if number == STEPS // 2 else residuals
        fisher, side = _normal_equations(model, changes[..., 0], residuals, signal)
        covariance = np.linalg.inv(fisher * np.outer(prior, prior) + np.eye(3))
        changes += prior * (covariance @ (prior * side - changes / prior)[..., None])[..., 0]
        changes[..., 0] = changes[..., 0].clip(-0.99)
        own, beam = changes[nominal.beam.row, nominal.beam.order], nominal.beam
        moved = replace(
            beam, direction=_moved(beam.direction, own), response=beam.response * (1 + own[:, 0])
        )
        model = replace(nominal, beam=moved)

    x, y, z = np.moveaxis(_moved(optics.directions, changes), -1, 0)
    peaks = np.array([np.arccos(z), np.arctan2(y, x), optics.weights * (1 + changes[..., 0])])
    units = np.array([1, 180 / np.pi, 180 / np.pi])
    errors = prior * np.sqrt(covariance.diagonal(0, -2, -1))
    about = instrument.frequencies, peaks, instrument.grid_nside, changes * units, errors * units
    maps, grid = _maps(model, residuals)
    return BeamMaps(maps, grid, *about)


def _moved(directions: NDArray, changes: NDArray) -> NDArray:
    moved = directions + changes[..., 1:] @ np.eye(2, 3)
    return moved / np.linalg.norm(moved, axis=-1, keepdims=True)


def _normal_equations(
    model: SourceModel, heights: NDArray, residuals: Residuals, signal: NDArray
) -> tuple[NDArray, NDArray]:
    """For each peak's three changes, as (detector, peak, 3, 3) and (detector, peak, 3).

    A detector crosses its peaks one at a time, so W is applied to the sum of them all, each at
    the same size.
    """
    beam = model.beam
    source, variance, weigh = model.direction(), beam.variance + model.blur, residuals.weights()
    blocks = list(beam.crossings(source, model.blur))
    peak = np.hstack([pairs["i"] for _, pairs in blocks])
    sample = np.hstack([pairs["j"] + block.start for block, pairs in blocks])
    across = source[sample] - beam.direction[peak]
    values = (model.heights * model.fluxes[beam.sub_band])[peak]
    values *= np.exp(-np.square(across).sum(-1) / 2 / variance[peak])
    values *= np.broadcast_to(model.envelope, len(source))[sample]
    row, order = beam.row[peak], beam.order[peak]
    columns = [values / (1 + heights[row, order]), *(values * across[:, :2].T / variance[peak])]
    places, owners = row * len(source) + sample, row * heights.shape[1] + order
    sizes = np.sqrt(np.bincount(owners, values**2, heights.size).clip(1e-300))[owners]
    sums = [np.bincount(places, x / sizes, signal.size).reshape(signal.shape) for x in columns]
    weighted = [weigh(x).ravel()[places] * sizes for x in sums]
    weighted.append(weigh(residuals.tod - signal).ravel()[places])
    products = [[np.bincount(owners, x * w, heights.size) for w in weighted] for x in columns]
    found = np.moveaxis(np.array(products), -1, 0).reshape(*heights.shape, 3, 4)
    sizes, axes = np.linalg.eigh(found[..., :3] + found[..., :3].swapaxes(-1, -2))
    return axes * sizes.clip(0)[..., None, :] / 2 @ axes.swapaxes(-1, -2), found[..., 3]


def _maps(model: SourceModel, residuals: Residuals) -> tuple[NDArray, NDArray]:
    """The fit, plus what it leaves once the common mode and the slowest drifts are taken out."""
    signal, noise = model.timelines(), residuals.noise
    rest = high_passed(residuals.tod - signal, residuals.valid, model.acquisition, DRIFT_BINS)
    rest = without_common_mode(rest / noise.sigma.reshape(-1, 1), residuals.valid)[0]
    values = signal + rest * noise.sigma.reshape(-1, 1)
    width = FWHM_PER_SIGMA * np.sqrt(model.variances.mean()) / PIXELS_PER_FWHM
    half = int(np.sin(np.radians(REACH_DEG)) / width)
    source, side = model.direction(), 2 * half + 1
    x, y = np.rint(source[:, :2].T / width).astype(int) + half
    inside = (np.minimum(x, y) >= 0) & (np.maximum(x, y) < side) & (source[:, 2] > 0)
    pixels, envelope = (y * side + x)[inside], np.broadcast_to(model.envelope, len(x))[inside]
    maps = np.empty((len(values), side**2), np.float32)
    for own, row, valid in zip(maps, values[:, inside], residuals.valid[:, inside], strict=True):
        weights = np.bincount(pixels, valid * envelope**2, side**2)
        own[:] = np.bincount(pixels, valid * envelope * row, side**2) / np.where(
            weights, weights, np.nan
        )
    return maps.reshape(-1, side, side) / np.nanmax(maps), width * np.arange(-half, half + 1)
