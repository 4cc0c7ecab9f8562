"""The skies that the cleaning sees timelines through: a map, its deep part and its sources."""

import numpy as np
import torch
from ducc0.healpix import Healpix_Base
from numpy.typing import NDArray
from torch import Tensor

from inverses.solvers.map_equations import MapEquations
from operators.core.base import Operator
from qubicml.data.chunk import Chunk
from qubicml.data.events import medians
from qubicml.data.scan_cleaning import Signals
from qubicml.instrument.acquisition import Acquisition
from qubicml.instrument.beams import FWHM_PER_SIGMA

DEEP_HITS = 10  # samples, each shared among its peaks: one then has little sway over its pixel
FEW_HITS, RIM_DEPTH = 1, 0.05
# A pixel is bright if it stands out by this many times the map's scatter. A source smaller than the
# pixel may reach the samples at up to so many times that excess. Less is allowed where the peak is
# nearly as wide as a pixel, and in a pixel that one glitch could have made bright.
BRIGHT, MOST_CONTRAST = 5.0, 20.0


def _contrast(acquisition: Acquisition) -> float:
    """The most that a point source's peak can be, over its mean in the brightest of four pixels."""
    instrument, nside = acquisition.instrument, acquisition.sky_space.nside
    width = instrument.peak_fwhm(instrument.frequencies).min() / FWHM_PER_SIGMA
    return min(2 + 4 * (np.pi / 3 / nside**2) / max(2 * np.pi * width**2, 1e-30), MOST_CONTRAST)


class TrialSkies:
    def __init__(
        self, equations: MapEquations, sky: Tensor, acquisition: Acquisition, after_cuts: bool
    ) -> None:
        self.equations, self.sky = equations, sky
        maps = equations.by_map(sky).numpy()
        hits = equations.coverage * equations.valid_samples / (equations.groups * equations.seconds)
        patch, solved = equations.patch.numpy(), equations.solved.numpy()
        self.monopole, self.guard = np.zeros((2, *maps.shape))
        self.monopole[:, 0] = 1
        around_median = maps - self.monopole * medians(maps[:, 0], patch)[:, None, None]
        self.deep = around_median * (solved & ((hits > DEEP_HITS) | patch))[:, None]
        away = np.abs(around_median[:, 0])
        usual = BRIGHT * 1.48 * medians(away, patch)[:, None]
        contrast = _contrast(acquisition)
        excess = (away - usual) * np.minimum(hits / DEEP_HITS, contrast)
        self.guard[:, 0] = [self._spread_to_neighbours(values) for values in excess]
        # Cuts can leave a pixel on the rim unknown, which must not keep its samples cut.
        self.guard[:, 0] += usual * (~solved | (hits < FEW_HITS))
        if after_cuts:
            wild = (np.abs(around_median).sum(1) - usual).clip(0)
            self.guard[:, 0] += 2 * wild * (equations.depth.numpy() < RIM_DEPTH)

    def _spread_to_neighbours(self, excess: NDArray) -> NDArray:
        space, spread = self.equations.space, excess.clip(0)
        if (bright := np.flatnonzero(spread)).size:
            pixels = space.pixel_numbers[bright].astype(np.int64)
            around = Healpix_Base(space.nside, "RING").neighbors(pixels)
            places = np.where(around < 0, -1, self.equations.positions_of(around))
            sizes = np.broadcast_to(excess[bright, None], places.shape)
            np.maximum.at(spread, places[places >= 0], sizes[places >= 0])
        return spread

    def signals(self, observe: Operator, chunk: Chunk) -> Signals:
        """Through the chunk's H, which takes the pixels of the equations."""

        def seen(sky: NDArray) -> NDArray:
            maps = torch.from_numpy(sky).reshape(self.equations.map_space.shape)
            return observe(self.equations.from_maps(maps).float()).numpy().reshape(chunk.tod_shape)

        whole = observe(self.sky.float()).numpy().reshape(chunk.tod_shape)
        zero_level = np.zeros((*chunk.tod_shape[:2], 1))
        if any(self.equations.zero_level_lost):
            # Without its monopole the map would leave offsets that the detectors may not have.
            monopole = seen(self.monopole)[..., -1]
            rests = chunk.read().numpy().reshape(chunk.tod_shape) - whole
            for plane, valid in enumerate(chunk.whole_mask):
                alive = valid.any(-1) & (monopole[plane] != 0)
                levels = medians(rests[plane], valid)[alive] / monopole[plane, alive]
                zero_level[plane, :, 0] = (np.median(levels) if alive.any() else 0) * monopole[
                    plane
                ]
            whole += zero_level
        guard = np.abs(seen(self.guard)) if self.guard.any() else None
        return Signals(whole, seen(self.deep), guard, zero_level)


def known_signals(whole: NDArray) -> Signals:
    """For the timelines of a sky that is given, whose sources show in the timelines themselves."""
    deep = whole - np.median(whole, -1, keepdims=True)
    away = np.abs(deep)
    excess = (away - BRIGHT * 1.48 * np.median(away, -1, keepdims=True)).clip(0)
    return Signals(whole, deep, MOST_CONTRAST * excess if excess.any() else None)
