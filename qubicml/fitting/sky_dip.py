"""The water vapour or the absolute scale, from a scan that goes up and down in elevation."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from qubicml.atmosphere.emission import steady_emission
from qubicml.data.observation import Observation
from qubicml.errors import InputError
from qubicml.instrument.astrometry import turn_to

LEAST_RANGE_DEG = 10
# The timelines are averaged over so many stretches of time, and the errors come from leaving out
# each of so many runs of those in turn.
STRETCHES, RUNS = 256, 8
ROUNDS, WATER_STEP_MM = 4, 1e-3


class SkyDip(NamedTuple):
    """The precipitable water vapour in mm, and the detectors' median gain over the model's.

    One of the two was taken as known, and has no error.
    """

    water_mm: float
    water_error: float
    gain: float
    gain_error: float

    def __str__(self) -> str:
        if self.gain_error:
            return f"a gain of {self.gain:.4g} ± {self.gain_error:.2g}, for {self.water_mm:g} mm"
        return f"{self.water_mm:.3f} ± {self.water_error:.3f} mm of water vapour"


def is_sky_dip(azimuth: NDArray, elevation: NDArray) -> bool:
    """Whether a scan with these angles in degrees moves far in elevation, and in nothing else."""
    return bool(np.ptp(np.unwrap(azimuth, period=360)) < LEAST_RANGE_DEG <= np.ptp(elevation))


def fit_sky_dip(observation: Observation, water_mm: float | None = None) -> SkyDip:
    """Fit d = offset + g T (1 − exp(−(τ_dry + κ w)/sin e)), as all the peaks see it.

    The air is so thin that a dip measures only the product of the gain g and the opacity. So this
    gives the water vapour w for a gain of one, or with `water_mm` the gain.
    """
    acquisition, pointing = observation.acquisition, observation.acquisition.pointing
    if np.ptp(pointing.elevation) < LEAST_RANGE_DEG:
        raise InputError(
            f"a sky dip needs {LEAST_RANGE_DEG}° in elevation, and this scan has "
            f"{np.ptp(pointing.elevation):.1f}°"
        )
    samples = len(pointing)
    starts = np.unique(np.arange(STRETCHES) * samples // STRETCHES)
    lengths, tod = np.diff(starts, append=samples), observation.tod.reshape(-1, samples)
    valid = np.ones(tod.shape, bool) if observation.valid is None else observation.valid
    valid = np.broadcast_to(valid, acquisition.tod_shape).reshape(tod.shape)
    sums, counts = (np.add.reduceat(x, starts, -1, float) for x in (tod * valid, valid))
    sines = np.add.reduceat(np.sin(np.radians(pointing.elevation)) ** -1, starts) / lengths
    middles = starts + lengths // 2
    elevation = np.degrees(np.arcsin(1 / sines))
    mounts = turn_to(pointing.azimuth[middles], elevation, pointing.pitch[middles])
    # Changes between stretches hold no offsets, and weigh the turbulence's drifts about evenly.
    whole = counts > 0.9 * lengths
    used = whole[:, 1:] & whole[:, :-1] & ~np.isin(starts[1:], pointing.scan_starts)
    changes = np.diff(sums / counts.clip(1)) * used

    def model(water: float) -> NDArray:
        return np.diff(steady_emission(acquisition, mounts, water)) * used

    def amount(values: NDArray, shape: NDArray) -> tuple[float, float]:
        products, squares = (
            np.array([x.sum() for x in np.array_split((shape * y).sum(0), RUNS)])
            for y in (values, shape)
        )
        if np.count_nonzero(squares) < 2:
            raise InputError("too few samples of the sky dip are unflagged")
        partial = (products.sum() - products) / (squares.sum() - squares)
        return float(products.sum() / squares.sum()), float(partial.std() * (RUNS - 1) ** 0.5)

    if water_mm is not None:
        shape, seen = model(water_mm), used.any(1)
        gains = (changes * shape)[seen].sum(1) / np.square(shape[seen]).sum(1)
        return SkyDip(water_mm, 0.0, float(np.median(gains)), amount(changes, shape)[1])
    water = 1.0
    for _ in range(ROUNDS):
        here = model(water)
        step, error = amount(changes - here, (model(water + WATER_STEP_MM) - here) / WATER_STEP_MM)
        water = max(water + step, 0.0)
    return SkyDip(water, error, 1.0, 0.0)
