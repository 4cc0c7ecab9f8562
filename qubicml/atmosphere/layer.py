"""A turbulent layer that the wind carries, as a model of the noise that the detectors share."""

from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from operators.noise.flow import Flow, FlowWeights, Leg
from qubicml.atmosphere.emission import peaks_above_the_air, turbulent_power, turbulent_spectrum
from qubicml.atmosphere.legs import legs_of, motions
from qubicml.instrument.acquisition import Acquisition

MOST_MODES, MOST_SHARE = 160, 0.6  # the latter of the detectors
LAGS = 6  # the earlier steps from which each is predicted
OUTER_ELL = 12.0  # an outer scale of 500 m, at a height of 1 km
# The plane waves lie on a grid of this step in ℓ, which is divided in three near its origin. They
# reach so many times beyond the finest mode, and a step is as short as that many times calls for.
WAVE_STEP, FINE_CELLS, WAVE_REACH = 9.0, 2, 1.3
LARGE_ELL = 40  # the lowest multipole that matters for r
MOST_BIAS = 0.03  # of the signal there
LONGEST_STEP_S = 1.0
OWN_BAND = 3  # times the steps' frequencies, beyond which the noise is taken as white
#: Where a detector's own spectrum is given, in Hz. The first stands for the mean of a leg.
OWN_FREQUENCIES = np.r_[0, np.geomspace(0.02, 10, 12)]
VELOCITY_STEP = 0.5  # of the spread: legs whose velocities are as close share their predictions


@dataclass(frozen=True)
class Layer:
    """The atmosphere of one scan, as one focal plane sees it.

    Args:
        amplitude: of its spectrum toward the zenith at 150 GHz, in mK² rad^(−5/3).
        wind: its velocity to the north and to the east over its height, in rad/s.
        spread: the RMS of that along each axis, between heights and across the field.
        own: the rest of a detector's noise over its white level, at `OWN_FREQUENCIES`.
        contrast: its power over the white noise's, in the modes about `LARGE_ELL`.
    """

    amplitude: float
    wind: tuple[float, float]
    spread: float
    own: tuple[float, ...] = (1.0,) * len(OWN_FREQUENCIES)
    contrast: float = 0.0

    def own_at(self, frequency: NDArray) -> NDArray:
        return np.exp(np.interp(frequency, OWN_FREQUENCIES, np.log(self.own)))

    def exposes_pixels(self, nside: int) -> bool:
        """Whether a sky that is read at the nearest pixel would bias the maps' large scales.

        The steps between pixels would seem to measure those scales, without the layer's noise.
        """
        return self.contrast * LARGE_ELL**2 * np.pi / (3 * nside**2) / 12 > MOST_BIAS

    def __str__(self) -> str:
        speed, towards = np.degrees([np.hypot(*self.wind), np.arctan2(*self.wind[::-1])])
        return (
            f"{self.amplitude:.3g} mK² rad^(−5/3), drifting at {speed:.2f}°/s toward azimuth "
            f"{towards % 360:.0f}°"
        )


class LayerView:
    """How one focal plane sees a layer during one scan, in units of its white noise `sigma`.

    The layer is a sum of plane waves, which each detector reads through all its peaks. Its `modes`
    are the patterns of the focal plane that hold the most of that.
    """

    def __init__(
        self,
        acquisition: Acquisition,
        plane: int,
        sigma: NDArray,
        valid: NDArray,
        most: int = MOST_MODES,
    ) -> None:
        self.period = acquisition.pointing.period
        self.rows, self.legs = legs_of(acquisition.pointing, valid)
        self.count = min(most, int(MOST_SHARE * len(self.rows))) if self.legs else 0
        if not self.count:
            return
        self.scanning, self.by_wind = motions(acquisition.pointing, self.legs)
        centres = acquisition.instrument.detector_centres[self.rows]
        sights = centres[:, :2] / centres[:, 2:]
        # Modes fill a disc of wavenumbers as they fill a focal plane that is about a disc too.
        self.finest = float(np.sqrt(2 * self.count / sights.var(0).sum()))
        highest = WAVE_REACH * self.finest * max(MOST_MODES / most, 1) ** 0.25
        self.waves, areas, readings = _readings(acquisition, plane, self.rows, highest)
        readings /= sigma[self.rows]

        # The layer is seen at a slant, which shortens its waves and deepens its contrast.
        slant = self.by_wind[len(self.legs) // 2]
        shrinking = abs(np.linalg.det(slant))  # the cube of the elevation's sine
        on_layer = np.linalg.norm(self.waves @ slant, axis=-1)
        power = turbulent_power(on_layer, OUTER_ELL) * shrinking ** (1 / 3) * areas
        seen = torch.from_numpy(readings * np.sqrt(power)[:, None] / (2 * np.pi))
        parts = torch.cat([seen.real, seen.imag])
        variances, modes = torch.linalg.eigh(parts.T @ parts)
        self.variances, self.modes = variances.flip(0)[: self.count], modes.flip(1)[:, : self.count]
        self.in_modes = seen @ self.modes.to(seen.dtype)

    def velocities(self, layer: Layer) -> NDArray:
        """(leg, xy): at which the line of sight crosses the layer."""
        return self.scanning - self.by_wind @ layer.wind

    def step(self, layer: Layer) -> float:
        """In seconds."""
        fastest = np.linalg.norm(self.velocities(layer), axis=-1).max() + layer.spread
        return max(min(np.pi / (WAVE_REACH * self.finest * fastest), LONGEST_STEP_S), self.period)

    def contrast(self, layer: Layer) -> float:
        """As a `Layer` holds it."""
        mode = min(int(self.count * (LARGE_ELL / self.finest) ** 2), self.count - 1)
        crossing = self.step(layer) * self.finest / LARGE_ELL / 2
        return float(self.variances[mode].item() * layer.amplitude * crossing / self.period)

    def sizes(self, leg: slice, step: float) -> tuple[int, NDArray]:
        """A leg's steps, and the frequencies of the terms whose noise is not taken as white."""
        samples = leg.stop - leg.start
        steps = min(max(round(samples * self.period / step), 1), samples)
        return steps, np.arange(min(OWN_BAND * steps, samples)) / (2 * samples * self.period)

    def whitener(self, layer: Layer, velocity: NDArray, step: float) -> Tensor:
        """As a `Leg` holds it."""
        turns, lags = self.waves @ velocity * step, np.arange(LAGS + 1)[:, None]
        weights = (
            layer.amplitude * step / self.period / layer.own_at(abs(turns) / (2 * np.pi * step))
        )
        weights /= 1 + (turns / np.pi) ** 16  # faster waves are not among the slow terms
        blur = np.square(self.waves).sum(-1) * (layer.spread * step) ** 2 / 2
        factors = torch.from_numpy(weights * np.exp(1j * turns * lags - blur * lags**2))
        moved, still = self.in_modes.T * factors[:, None], self.in_modes
        by_lag = moved.real @ still.real + moved.imag @ still.imag
        apart = torch.arange(LAGS + 1)[:, None] - torch.arange(LAGS + 1)
        covariance = by_lag[apart.abs()].transpose(1, 2).flatten(2).flatten(0, 1)
        blocks = torch.kron(apart >= 0, torch.ones(self.count, self.count, dtype=torch.bool))
        identity = torch.eye(len(covariance), dtype=covariance.dtype)
        factor = torch.linalg.cholesky(covariance.where(blocks, covariance.T) + identity)
        return torch.linalg.solve_triangular(factor, identity, upper=False).float()

    def flow(self, layer: Layer) -> Flow | None:
        if not self.count:
            return None
        step, velocities = self.step(layer), self.velocities(layer)
        keys = np.round(velocities / (VELOCITY_STEP * layer.spread))
        kinds = np.unique(keys, axis=0, return_inverse=True)[1].ravel()
        whiteners = [
            self.whitener(layer, velocities[kinds == kind].mean(0), step)
            for kind in range(kinds.max() + 1)
        ]
        legs = []
        for leg, kind in zip(self.legs, kinds, strict=True):
            steps, frequencies = self.sizes(leg, step)
            own = torch.from_numpy(layer.own_at(frequencies)).float()
            legs.append(Leg(leg, steps, own, whiteners[kind]))
        strengths = self.variances * layer.amplitude * step / self.period
        return Flow(torch.from_numpy(self.rows), self.modes.float(), strengths.float(), legs)


def _readings(
    acquisition: Acquisition, plane: int, rows: NDArray, highest: float
) -> tuple[NDArray, NDArray, NDArray]:
    """Wavenumbers (wave, xy) in a half plane, the area of the whole plane that each stands for, and
    what the detectors read of each wave of 1 K, in W as (wave, row).
    """
    beam, first = peaks_above_the_air(acquisition), plane * acquisition.tod_shape[1]
    response = beam.response * turbulent_spectrum(acquisition)[beam.sub_band]
    places = 2 * beam.direction[:, :2] / (1 + beam.direction[:, 2:])
    owns = [np.flatnonzero(beam.row == first + row) for row in rows]
    found = []
    for step, cells in (
        (WAVE_STEP, int(highest / WAVE_STEP) + FINE_CELLS),
        (WAVE_STEP / 3, 3 * FINE_CELLS + 1),
    ):
        xs, ys = step * np.arange(cells + 1), step * np.arange(-cells, cells + 1)
        along, across = np.exp(1j * places[:, :1] * xs), np.exp(1j * places[:, 1:] * ys)
        readings = np.array([(along[x].T * response[x] @ across[x]).ravel() for x in owns]).T
        waves = np.stack(np.meshgrid(xs, ys, indexing="ij"), -1).reshape(-1, 2)
        kept = np.ones(len(waves), bool)
        if step == WAVE_STEP:
            kept = (np.abs(waves).max(1) > FINE_CELLS * step) & (np.hypot(*waves.T) <= xs[-1])
        found.append((waves[kept], step**2 * np.where(waves[kept, 0], 2, 1), readings[kept]))
    waves, areas, readings = map(np.concatenate, zip(*found, strict=True))
    variance = beam.variance[np.concatenate(owns)].mean()
    return waves, areas, readings * np.exp(-np.square(waves).sum(-1, keepdims=True) * variance / 2)


def layer_weights(
    acquisition: Acquisition,
    sigma: NDArray,
    valid: NDArray | None,
    layers: tuple[Layer, ...],
    templates: NDArray,
) -> FlowWeights:
    """For one scan, with a layer for each focal plane and `sigma` as (focal plane, detector)."""
    valid = np.broadcast_to(True if valid is None else valid, acquisition.tod_shape)
    used, flows = np.zeros(valid.shape, bool), []
    for plane, layer in enumerate(layers):
        view = LayerView(acquisition, plane, sigma[plane], valid[plane])
        flows.append(view.flow(layer))
        for leg in view.legs if view.count else ():
            used[plane, view.rows, leg] = True
    return FlowWeights(acquisition.timeline_space, sigma, used & valid, flows, templates)
