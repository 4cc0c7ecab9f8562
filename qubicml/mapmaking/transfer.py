"""How much of the sky's signal a method keeps, at each angular scale."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from inverses.solvers.map_equations import MapEquations
from inverses.solvers.normal import Data
from operators.core.harmonics import Harmonics

BINS = 6


@dataclass(frozen=True, eq=False)
class TransferFunction:
    """Σ C_ℓ(output × input) / Σ C_ℓ(input) between each pair of `edges`: 1 for an unbiased map.

    `values` has the rows T, E and B. It scales a map; its square scales a power spectrum.
    """

    edges: NDArray
    values: NDArray

    def __str__(self) -> str:
        rows = ["ℓ " + "".join(f"{f'{a}–{b - 1}':>10}" for a, b in pairwise(self.edges))]
        rows += [
            name + " " + "".join(f"{x:10.2f}" for x in row)
            for name, row in zip("TEB", self.values, strict=False)
        ]
        return "\n".join(rows)


@torch.no_grad()
def measure_transfer(equations: MapEquations, method: Callable[[Data], Tensor]) -> TransferFunction:
    """Pass noiseless skies of pure T, E and B through `method`, and compare them on the patch.

    `method` takes timelines to a sky on the pixels seen. Each sky is white, and the same in
    every map.
    """
    harmonics, stokes = Harmonics(equations.space), len(equations.space.stokes)
    edges = np.unique(np.linspace(2, harmonics.lmax + 1, BINS + 1).astype(int))
    taper = (equations.depth.sqrt() * equations.patch).numpy()
    white = harmonics.white_alm(stokes, np.random.default_rng(0)) * np.sqrt(harmonics.pixel_area)
    values = np.zeros((stokes, len(edges) - 1))
    for row, only in enumerate(np.eye(stokes)):
        sky = harmonics.synthesise(white * only[:, None])
        timelines = equations.observed(
            equations.from_maps(torch.from_numpy(sky).expand(equations.map_space.shape))
        )
        kept, given = np.zeros((2, harmonics.lmax + 1))
        for output, window in zip(equations.by_map(method(timelines)).numpy(), taper, strict=True):
            before, after = harmonics.analyse(sky * window), harmonics.analyse(output * window)
            kept += harmonics.cross_spectra(before, after)[row]
            given += harmonics.cross_spectra(before, before)[row]
        values[row] = np.add.reduceat(kept, edges[:-1]) / np.add.reduceat(given, edges[:-1])
    return TransferFunction(edges, values)
