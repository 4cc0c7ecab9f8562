"""What the timelines' residuals say of the noise in E and B: its level, and the null tests."""

from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from qubicml.data.splits import SPLITS
from qubicml.spectra.response import Response
from qubicml.spectra.temperature_fit import Timelines

# The power may exceed the noise's by this, for errors in the noise's model, and by so many σ.
SLACK, SIGMAS = 0.2, 5
LOWEST_ELL = 20
# Each focal plane's samples are cut into about so many stretches, whose noise is independent.
STRETCHES = 1_000_000
PROBES = 2


class NullTest(NamedTuple):
    """The null map's power over the noise's, and the standard deviation that noise gives that."""

    ratio: float
    sigma: float

    @property
    def allowed(self) -> float:
        return 1 + SLACK + SIGMAS * self.sigma

    @property
    def passed(self) -> bool:
        return self.ratio <= self.allowed


@torch.no_grad()
def measure_noise(
    response: Response, residuals: Timelines, noise: Timelines, generator: np.random.Generator
) -> tuple[NDArray, dict[str, NullTest]]:
    """Each focal plane's noise over that of the weights, and EE and BB for each split.

    Both compare the residuals e with what the same fit leaves of a draw of the weights' `noise`.
    The level is the variance of sᵀW e over short stretches, for the timelines s of a random
    polarised sky on the patch. A null map is HᵀW e with one half of the data negated.
    """
    dataset, equations, harmonics = response.dataset, response.equations, response.harmonics
    splits = ["blocks", "time", "detector", *["file"] * (len(dataset) > 1)]
    masks = [SPLITS[name](dataset) for name in splits]
    skies = (harmonics.synthesise(harmonics.white_alm(2, generator)) for _ in range(PROBES))
    depth = response.depth.sum(0) / response.depth.max()
    probes = [response.observed(np.tile(x * depth, (response.sub_bands, 1, 1))) for x in skies]
    length = max(equations.valid_samples // response.planes // STRETCHES, 1)

    variances = np.zeros((2, response.planes))
    nulls: Any = 0
    for number, (make, chunk) in enumerate(
        zip(equations.chunks.terms, dataset.chunks, strict=True)
    ):
        if (term := make()) is None:
            continue
        weighted = [term.weights(read(number).float()) for read in (residuals, noise)]
        starts = np.arange(0, chunk.tod_shape[-1], length)
        for seen in (probe(number) for probe in probes):
            for total, values in zip(variances, weighted, strict=True):
                sums = np.add.reduceat((seen * values).numpy(), starts, -1)
                total += np.square(sums, dtype=float).reshape(response.planes, -1).sum(1)
        signs = [torch.from_numpy(np.where(mask(chunk), 1, -1).astype(np.int8)) for mask in masks]
        own = [term.observe.adjoint(sign * x).double() for x in weighted for sign in signs]
        nulls = equations.added(nulls, torch.stack(own), equations.places(term))
    levels = np.divide(*equations.total(variances))

    # Each multipole counts the same, so that the low ones, which hold r, are not swamped.
    counted = slice(LOWEST_ELL, response.ell_max)
    alm = harmonics.analyse(response.by_plane(response.maps_in(equations.total(nulls))))
    found, drawn = np.split(harmonics.cross_spectra(alm)[..., counted].sum(-1), 2)
    ratios = (found / (levels * drawn.mean((0, 2)))[:, None]).mean(1)
    area = depth.sum() ** 2 / (depth @ depth) * harmonics.pixel_area / (4 * np.pi)
    variance = 2 / (area * response.planes) * np.mean(1 / harmonics.modes[counted])
    sigma = float(np.sqrt(variance / len(harmonics.modes[counted]) * (1 + 1 / ratios.size)))
    return levels, {
        f"{spectrum} by {split}": NullTest(float(ratio), sigma)
        for split, row in zip(splits, ratios, strict=True)
        for spectrum, ratio in zip(("EE", "BB"), row, strict=True)
    }
