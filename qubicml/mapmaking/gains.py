"""The errors in the detectors' gains that a map's residuals show."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from inverses.solvers.map_equations import MapEquations
from inverses.solvers.map_term import MapTerm
from inverses.solvers.normal import visit
from qubicml.data.dataset import Dataset


@dataclass(frozen=True, eq=False)
class GainErrors:
    """Each detector's sᵀW (d − s) / sᵀW s for the map's timelines s, and its weight sᵀW s.

    Both are (focal plane, detector) for each observation. The map has absorbed the mean error.
    """

    errors: list[NDArray]
    weights: list[NDArray]

    @property
    def _count(self) -> int:
        return sum(map(np.count_nonzero, self.weights))

    @property
    def excess(self) -> float:
        """What fitting the gains takes from χ², beyond what noise would give."""
        pairs = zip(self.errors, self.weights, strict=True)
        return float(sum((error**2 * weight).sum() for error, weight in pairs) - self._count)

    @property
    def scatter(self) -> float:
        """The RMS of the true errors, without that of their measurement."""
        return (max(self.excess, 0) / sum(x.sum() for x in self.weights)) ** 0.5

    @property
    def significance(self) -> float:
        """Of the `scatter`, in standard deviations."""
        return self.excess / (2 * max(self._count, 1)) ** 0.5


@torch.no_grad()
def measure_gains(dataset: Dataset, equations: MapEquations, sky: Tensor) -> GainErrors:
    """For the solution `sky` of the dataset's equations, in one reading of the timelines."""

    def products(_: int, term: MapTerm, values: Tensor) -> NDArray:
        signal = term.observe(equations.part_for(term, sky).float()).double()
        weighted = term.weights(signal)
        return np.array([torch.linalg.vecdot(weighted, x) for x in (values - signal, signal)])

    own: list[Any] = [np.zeros((2, *member.tod_shape[:2])) for member in dataset.members]
    for number, _, found in visit([equations], dataset.read, products):
        total = own[dataset.chunks[number].member]
        total += found.reshape(total.shape)
    totals = [np.sum(parts, 0) for parts in zip(*dataset.ranks.gather(own), strict=True)]
    errors = [overlap / np.where(weight > 0, weight, np.inf) for overlap, weight in totals]
    return GainErrors(errors, [weight.clip(0) for _, weight in totals])
