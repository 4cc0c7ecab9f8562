"""A quick look at a map's residual, which decides whether the timelines are searched for faults."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from inverses.solvers.map_term import MapTerm
from operators.noise.white import WhiteWeights
from qubicml.mapmaking.goodness import ChiSquared, allowed_chi_squared
from qubicml.ranks import Ranks

OUTLIER = 7.5  # in σ
BLOCK = 16  # samples that are summed, then as many of those sums, and so on


class Evidence:
    """Looks at each chunk's residuals for a batch of so many `members`, as χ² is measured."""

    def __init__(self, members: int) -> None:
        self._found = np.zeros(members, bool)

    def __call__(self, term: MapTerm, residuals: Tensor) -> None:
        for member in np.flatnonzero(~self._found):
            self._found[member] = _is_unlike_noise(term, residuals[member])

    def suspects(self, ranks: Ranks, goodness: list[ChiSquared]) -> list[bool]:
        """The members whose timelines may have faults."""
        found = np.any(ranks.gather(self._found), 0)
        return [bool(seen or _has_outliers(fit)) for seen, fit in zip(found, goodness, strict=True)]


def _has_outliers(fit: ChiSquared) -> bool:
    pairs = zip(fit.sums, fit.samples, strict=True)
    return bool(fit.misfits) or any((x > n * allowed_chi_squared(n)).any() for x, n in pairs)


def _is_unlike_noise(term: MapTerm, residual: Tensor) -> bool:
    """Whether it has an outlier, or more power on some long time scale than its weights expect.

    The residual is that of one set of timelines, and is overwritten.
    """
    white = term.white
    if type(term.weights) is WhiteWeights:
        values = residual if white.mask is None else residual.mul_(white.mask)
        scale: Any = 1 / white.sigma
    else:
        values, scale = term.weights(residual), white.sigma
    if (torch.maximum(values.amax(-1, True), -values.amin(-1, True)) * scale).max() > OUTLIER:
        return True
    while values.shape[-1] > 1:
        width = min(BLOCK, values.shape[-1])
        values = values.unfold(-1, width, width).sum(-1).double() * scale / np.sqrt(width)
        if values.square().mean() > allowed_chi_squared(values.numel()):
            return True
        scale = 1.0
    return False
