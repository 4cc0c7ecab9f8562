"""A first, coarse look for a bright source, whose place and lags may be degrees off."""

from dataclasses import replace

import erfa
import numpy as np
import scipy  # loads its parts when they are first used, which keeps commands quick to start
from numpy.typing import NDArray

from qubicml.data.events import medians
from qubicml.data.observation import Observation
from qubicml.instrument.acquisition import Acquisition
from qubicml.instrument.astrometry import turn_to
from qubicml.instrument.bright_source import Beam, line_of_sight
from qubicml.sources.fit import MOTIONS, SourceModel, rows_of

REACH_DEG = 3.5  # under half of the 8° between peaks
LONGEST_LAG_S = 3.0
CELLS_PER_SIGMA = 2
HIGH_PASS_CELLS = 4  # the σ of the mean that is taken off, which is twice a peak's
BRIGHTEST_PEAKS = 0.05  # of the highest, that are used
LEAST_SIGNIFICANCE = 30  # nominally in σ, which the filter and the ground overrate
BLOCK_SAMPLES = 1024


def high_passed(tod: NDArray, valid: NDArray, acquisition: Acquisition, width: float) -> NDArray:
    """Rows less their Gaussian mean over a σ of `width` samples. Straight lines bridge the gaps."""
    values, every = tod.astype(float), np.arange(tod.shape[-1])
    for row in np.flatnonzero(valid.any(-1) & ~valid.all(-1)):
        values[row] = np.interp(every, every[valid[row]], tod[row, valid[row]])
    for scan in np.split(values, acquisition.pointing.scan_starts[1:], 1):
        scan -= scipy.ndimage.gaussian_filter1d(scan, width, mode="nearest")
    return values


def without_common_mode(values: NDArray, valid: NDArray) -> tuple[NDArray, NDArray]:
    """Rows less what they share, and that mode. A source that a few see at once is not in it."""
    common = medians(values.T, valid.T)
    coupling = (values * valid) @ common / (valid @ common**2).clip(1e-300)
    return (values - coupling[:, None] * common) * valid, common


def search(
    model: SourceModel, observation: Observation, lags: bool = False, any_azimuth: bool = False
) -> tuple[SourceModel | None, float]:
    """The model at the place, lags and signs that match the timelines best, or None if none
    does; and the significance of that match.

    Each group's rising and falling sweeps are projected through the peaks onto two grids of
    azimuth and elevation about the source. A lag moves their two images opposite ways.
    """
    acquisition, samples = model.acquisition, len(model.axes)
    angles = line_of_sight(acquisition.settings.source, acquisition)
    angles[2] += model["pitch"]
    speed = np.gradient(angles[0]) / acquisition.pointing.period
    cell = np.degrees(np.sqrt(model.variances.mean())) / CELLS_PER_SIGMA
    usual = float(np.quantile(np.abs(speed), 0.75))
    shifts = int(LONGEST_LAG_S * usual / cell) * lags
    up, across = int(REACH_DEG / cell), int((180 if any_azimuth else 1.5 * REACH_DEG) / cell)
    shape = len(model.lags), 2, 2 * up + 1, 2 * (across + shifts) + 1

    tod, valid = rows_of(observation)
    stride = max(usual * np.cos(np.radians(angles[1].mean())) * acquisition.pointing.period, 1e-3)
    values = high_passed(tod, valid, acquisition, min(HIGH_PASS_CELLS * cell / stride, samples / 8))
    for rows in (model.groups == group for group in range(len(model.lags))):
        values[rows] = without_common_mode(values[rows], valid[rows])[0]
    noise = 1.48 * medians(np.abs(values), valid)
    weight = np.divide(1, noise**2, where=noise > 0, out=np.zeros_like(noise))

    beam, sums = _brightest(model.beam), np.zeros((2, np.prod(shape)))
    mount, source = turn_to(*angles), np.degrees(erfa.c2s(model.axes[..., 0]))
    for start in range(0, samples, BLOCK_SAMPLES):
        block = slice(start, start + BLOCK_SAMPLES)
        height = np.degrees(np.arcsin(beam.direction @ mount[block, :, 2].T)) - source[1, block]
        peak, sample = np.nonzero((np.abs(height) < up * cell) & valid[beam.row, block])
        height, sample, row = height[peak, sample], sample + start, beam.row[peak]
        north, east = np.einsum("pi,pij->jp", beam.direction[peak], mount[sample, :, :2])
        aside = (np.degrees(np.arctan2(east, north)) - source[0, sample] + 180) % 360 - 180
        near = np.abs(aside) < (across + shifts) * cell
        cells = np.rint([height / cell + up, aside / cell + across + shifts]).astype(int)
        places = np.ravel_multi_index(
            (model.groups[row], speed[sample] > 0, *cells), shape, mode="clip"
        )
        strength = beam.response[peak] * weight[row] * near
        for total, x in zip(sums, (values[row, sample], beam.response[peak]), strict=True):
            total += np.bincount(places, strength * x, len(total))
    widths = np.array([0, 0, 1, 1 / np.cos(np.radians(source[1].mean()))]) * CELLS_PER_SIGMA
    area = 2 * np.pi * widths[2] * widths[3]
    matched = scipy.ndimage.gaussian_filter(sums[0].reshape(shape), widths, mode="constant") * area
    power = scipy.ndimage.gaussian_filter(sums[1].reshape(shape), widths / 2**0.5) * area / 2

    def both_ways(images: NDArray) -> NDArray:
        """As (group, shift, elevation, azimuth)."""
        windows = np.lib.stride_tricks.sliding_window_view(images, 2 * across + 1, -1)
        return (windows[:, 1] + windows[:, 0, :, ::-1]).swapaxes(1, 2)

    scores = both_ways(matched) ** 2 / both_ways(power).clip(1e-3 * power.max() + 1e-300)
    total = scores.max(1).sum(0)
    if not (significance := float(total.max()) ** 0.5) > LEAST_SIGNIFICANCE:
        return None, 0.0
    row, column = np.unravel_index(total.argmax(), total.shape)
    best = scores[:, :, row, column]
    motions = model.motions.copy()
    motions[len(MOTIONS) :] = (best.argmax(1) - shifts) * best.any(1) * cell / (usual or 1)
    aside, above = (column - across) * cell, (row - up) * cell
    signs = np.sign(both_ways(matched)[range(len(best)), best.argmax(1), row, column])
    gains = np.where(signs, signs, 1)[model.groups]
    found = replace(model, motions=motions, gains=gains).moved(latitude=above)
    if any_azimuth:
        return found.moved(azimuth=-aside), significance
    return found.moved(longitude=-aside * np.cos(np.radians(source[1].mean()))), significance


def _brightest(beam: Beam) -> Beam:
    """Those of the middle sub-band of the first band that matter."""
    first = beam.sub_band[beam.row == beam.row.min()]
    beam = beam.where(beam.sub_band == np.quantile(first, 0.5, method="lower"))
    return beam.where(beam.response > BRIGHTEST_PEAKS * beam.response.max())
