"""Whether half the difference between two splits holds only the noise that the analysis expects."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from qubicml.spectra.analysis import Analysis

# The power may exceed the model's by this, for the model's own errors, and by so many of its σ.
SLACK, SIGMAS = 0.2, 5
ROWS = {"EE": 1, "BB": 2}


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


def null_tests(analysis: Analysis, halves: NDArray) -> dict[str, NullTest]:
    """In EE and BB, for maps (2, band, IQU, pixel): the mean of tr(N_b⁻¹ D_b)/bands over the modes.

    D_b are the null map's band powers between the instrument's bands, in the bins that give r, and
    N_b those of the noise. They hold its correlation between pixels and between bands, which a χ²
    of each pixel's null/σ would leave out.
    """
    own, null = analysis.patch.own_bands, (halves[0] - halves[1]) / 2
    powers = analysis.measure(np.array([null, null]))[..., :own, :own]
    sigma, tests = float(2 / (own * analysis.modes.sum())) ** 0.5, {}
    for name, row in ROWS.items():
        whitened = np.linalg.solve(analysis.noise[row, :, :own, :own] / 2, powers[row])
        ratios = np.einsum("baa->b", whitened) / own
        tests[name] = NullTest(float(np.average(ratios, weights=analysis.modes)), sigma)
    return tests
