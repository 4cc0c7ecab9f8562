"""Whether maps resemble those that a model was trained on, and whether their order is right."""

from itertools import combinations, permutations

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from qubicml.errors import InputError

TRAITS = (
    "the spectrum of the foregrounds",
    "the brightness of the foregrounds",
    "the brightness of the cleanest band",
    "the fraction of small scales in the cleanest band",
)
CAUSES = (
    "check each map's frequency and unit",
    "check the units, and that the maps are not cleaned already",
    "check the units",
    "check the beam",
)
MARGINS = np.array([2, 2, 1.3, 1.15])  # beyond the range of training
BETTER_ORDER = 3  # how much better another order must fit
ALL_ORDERS = 8  # up to this many bands every order is tried; above, swaps and the reverse


def _spectral_moments(maps: NDArray) -> NDArray:
    """The mean of u uᵀ over the brightest tenth, for a pixel's CMB-free direction u in bands."""
    differences = maps - maps.mean(0)
    differences = differences - np.median(differences, 1, keepdims=True)
    lengths = np.linalg.norm(differences, axis=0)
    bright = lengths >= np.quantile(lengths, 0.9)
    directions = differences[:, bright] / (lengths[bright] + 1e-30)
    directions -= directions.mean(0)
    return directions @ directions.T / bright.sum()


def _spread(maps: NDArray) -> NDArray:
    """Each band's interquartile range."""
    return np.subtract(*np.quantile(maps, [0.75, 0.25], axis=-1))


class Familiarity(nn.Module):
    """The range of a few traits over simulated skies (band, RING pixel)."""

    precision: Tensor
    ranges: Tensor

    def __init__(self, bands: int) -> None:
        super().__init__()
        self.register_buffer("precision", torch.zeros(bands, bands, dtype=torch.float64))
        self.register_buffer("ranges", torch.zeros(2, len(TRAITS), dtype=torch.float64))

    def fit(self, skies: NDArray) -> None:
        moments = np.array([_spectral_moments(maps.astype(float)) for maps in skies])
        weights = np.ones(len(skies))
        for _ in range(4):  # a few odd skies must not widen the rest
            precision = np.linalg.pinv(np.average(moments, 0, weights), rcond=1e-12)
            weights = 1 / (1 + (moments * precision).sum((1, 2)))
        self.precision.copy_(torch.as_tensor(precision))
        traits = np.array([self._traits(maps.astype(float)) for maps in skies])
        lowest = traits.min(0) * [0, 1, 1, 1]  # no spectrum is too typical
        self.ranges.copy_(torch.as_tensor(np.array([lowest, traits.max(0)])))

    def _misfit(self, moments: NDArray) -> NDArray:
        return (moments * self.precision.cpu().numpy()).sum((-2, -1))

    def _traits(self, maps: NDArray) -> NDArray:
        cleanest = maps[_spread(maps).argmin()]
        smoothness = _spread(np.diff(cleanest)) / (_spread(cleanest) + 1e-30)
        foregrounds = _spread(maps - cleanest).max()
        return np.array(
            [self._misfit(_spectral_moments(maps)), foregrounds, _spread(cleanest), smoothness]
        )

    def require_order(self, maps: NDArray, frequencies: tuple[float, ...]) -> None:
        """Refuse maps whose foregrounds fit the bands far better in another order."""
        count, moments = len(maps), _spectral_moments(maps)
        if count <= ALL_ORDERS:
            orders = np.array(list(permutations(range(count))))
        else:
            swaps = [{a: b, b: a} for a, b in combinations(range(count), 2)]
            rows = [[swap.get(band, band) for band in range(count)] for swap in [{}, *swaps]]
            orders = np.array([*rows, rows[0][::-1]])
        misfits = self._misfit(moments[orders[:, :, None], orders[:, None]])
        best = misfits.argmin()
        if misfits[best] < min(misfits[0] / BETTER_ORDER, float(self.ranges[1, 0])):
            raise InputError(
                "the bands seem to be in the wrong order: their foregrounds fit "
                f"{', '.join(f'{nu:g}' for nu in frequencies)} GHz with the maps in the order "
                f"{', '.join(str(place + 1) for place in orders[best])}"
            )

    def doubts(self, maps: NDArray) -> list[str]:
        """A sentence for each trait that is well outside its range in training."""
        low, high = self.ranges.cpu().numpy()
        traits = self._traits(maps)
        outside = ~((low / MARGINS <= traits) & (traits <= high * MARGINS))
        return [
            f"{TRAITS[n]} is unlike anything in training "
            f"({traits[n]:.3g}, against {low[n]:.3g} to {high[n]:.3g}): {CAUSES[n]}"
            for n in np.flatnonzero(outside)
        ]
