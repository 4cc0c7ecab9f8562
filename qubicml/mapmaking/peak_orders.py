"""How many orders of peaks some timelines hold. A simulation may have fewer than the instrument."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from inverses.solvers.map_equations import MapEquations
from inverses.solvers.pcg import pcg
from inverses.solvers.preconditioners import BlockJacobi
from operators.core.base import Operator
from qubicml.instrument.acquisition import Acquisition

# The trial maps are of I alone, from so many samples of each detector, in so many passes.
SAMPLES, PASSES = 240, 12
SUB_BANDS = 3  # in each band
PIXEL_PER_FWHM = 5
# Fewer orders are believed if they lower χ² by this share, and by this many standard deviations.
LEAST_GAIN, SIGNIFICANCE = 0.005, 5
# A coarse map cannot tell that the second order is missing: it fits as well either way.
LEAST_ORDERS = 2
OUTLIER = 6  # in median absolute deviations


class _WithoutOffsets(Operator):
    def forward(self, values: Tensor) -> Tensor:
        return values - values.mean(-1, keepdim=True)

    adjoint = forward


def fewest_orders(acquisition: Acquisition, read: Callable[[NDArray], NDArray]) -> int:
    """The acquisition's kmax, or a lower one if that fits a coarse map of the timelines better.

    `read` gives the timelines at some of the recorded samples, with NaN where they are flagged.
    """
    pointing, chosen = acquisition.pointing, acquisition.settings.instrument
    if chosen.kmax <= LEAST_ORDERS:
        return chosen.kmax
    rows = np.unique(np.linspace(0, len(pointing.recorded) - 1, SAMPLES).astype(int))
    tod = np.ma.masked_invalid(read(rows)).astype(float)
    tod -= np.ma.median(tod, -1, keepdims=True)
    spread = np.ma.median(np.ma.median(abs(tod), -1), -1).filled(0)[:, None, None]
    if len(rows) < SAMPLES or not spread.all():
        return chosen.kmax
    data = torch.from_numpy(
        np.ma.masked_outside(tod / spread, -OUTLIER, OUTLIER).filled(0) * spread
    )

    arrays = {name: x for name, x in vars(pointing).items() if isinstance(x, np.ndarray)}
    few = replace(pointing, **{name: x[pointing.recorded[rows]] for name, x in arrays.items()})
    width = PIXEL_PER_FWHM * acquisition.instrument.peak_fwhm(150.0)
    nside = 2 ** max(round(np.log2(np.sqrt(np.pi / 3) / width)), 0)
    coarse = {"nside": nside, "stokes": "I", "projection": "nearest", "continuous": False}
    bands = len(chosen.bands_ghz)
    plain = {"spectrum": "flat", "peak_fraction": 1, "maps": bands, "sub_bands": SUB_BANDS * bands}

    def chi_squared(kmax: int) -> float:
        settings = acquisition.settings.replace(
            instrument=plain
            | {"kmax": kmax}
            | ({"sub_bands": 1} if chosen.type == "single" else {}),
            sky=coarse | {"detail_nside": None, "grid_nside": None},
        ).model_copy(update={"constants": {}})
        chain = Acquisition(settings, few, acquisition.instrument.hardware).operator()[:"B"]
        weights, timelines = (
            _WithoutOffsets(chain.output_space),
            data.reshape(chain.output_space.shape),
        )
        equations = MapEquations(chain, weights)
        side = equations.back_project(timelines)
        sky = pcg(equations, side.projected, BlockJacobi(equations), 1e-9, PASSES).sky
        residual = weights(timelines - equations.observe(sky))
        return residual.square().sum().item() / max(equations.degrees_of_freedom, 1)

    best, least = chosen.kmax, chi_squared(chosen.kmax)
    for kmax in range(chosen.kmax - 1, LEAST_ORDERS - 1, -1):
        # A gain g in χ², from a model that differs by that much, scatters by 2 √(g/N).
        needed = max(LEAST_GAIN, 4 * SIGNIFICANCE**2 / data.numel())
        if (found := chi_squared(kmax)) > (1 - needed) * least:
            break
        best, least = kmax, found
    return best
