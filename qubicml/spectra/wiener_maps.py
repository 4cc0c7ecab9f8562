"""The Wiener map of Q and U, and constrained realisations about it."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from operators.core.harmonics import Harmonics
from operators.core.spaces import SkySpace
from qubicml.spectra.set_up import SetUp
from qubicml.spectra.wiener import matrix_power


class PolarisedSky(NamedTuple):
    """Q and U in µK_CMB on the whole sky, Galactic and RING, with no beam."""

    cmb: NDArray  # (QU, pixel)
    channels: NDArray  # (channel, QU, pixel): all that each sub-band and external map sees


class WienerMaps:
    """The posterior of the sky s under a Gaussian prior S: its mean is (S⁻¹ + HᵀN⁻¹H)⁻¹ HᵀN⁻¹d."""

    def __init__(self, set_up: SetUp, side: NDArray, values: Mapping[str, float]) -> None:
        self._set_up, self._side, self._solver = set_up, side, set_up.solver(values)
        alone = {**values, "dust_amplitude": 0, "synchrotron_amplitude": 0}
        cmb = set_up.fields.spectra(alone, set_up.response.lmax)
        self._priors = cmb, self._solver.spectra - cmb

    def _maps(self, cmb: NDArray, foregrounds: NDArray) -> PolarisedSky:
        response, turned = self._set_up.response, self._set_up.modes.to_galactic
        whole = Harmonics(SkySpace(response.nside), response.lmax)
        fields = whole.synthesise(turned(cmb + foregrounds)[0].swapaxes(0, 1))
        channels = np.tensordot(self._set_up.fields.mixing, fields, 1)
        return PolarisedSky(whole.synthesise(turned(cmb[0, :, 0])), channels)

    def mean(self) -> PolarisedSky:
        """The Wiener map."""
        filtered = self._solver(self._side)
        return self._maps(*(self._solver.times(prior, filtered) for prior in self._priors))

    def draw(self, seed: Any = None) -> PolarisedSky:
        """A constrained realisation: a new sky, plus the Wiener map of the data less its own."""
        solver, generator = self._solver, np.random.default_rng(seed)
        skies = [solver.times(matrix_power(x, 0.5), solver.white(generator)) for x in self._priors]
        filtered = solver(self._side - self._set_up.simulated_sides(np.add(*skies), [generator]))
        pairs = zip(skies, self._priors, strict=True)
        return self._maps(*(sky + solver.times(prior, filtered) for sky, prior in pairs))
