"""What the filter and the estimator need of a scan, whatever its timelines hold."""

from collections.abc import Mapping, Sequence
from copy import copy
from typing import Self

import numpy as np
import torch
from numpy.typing import NDArray

from qubicml.settings import LikelihoodSettings
from qubicml.spectra.blocks import PatchModes
from qubicml.spectra.isotropic import IsotropicResponse
from qubicml.spectra.response import Response
from qubicml.spectra.sky_spectra import Fields
from qubicml.spectra.wiener import WienerSolver


class SetUp:
    """The `fields` are those that the likelihood's settings call for."""

    def __init__(self, response: Response, settings: LikelihoodSettings) -> None:
        self.response, self.isotropic = response, IsotropicResponse.of(response)
        weights = self.isotropic.channel_weights()
        self.fields = Fields.of(response.frequencies, response.bandpasses, weights, settings)
        self.modes = PatchModes(response, self.isotropic, self.fields.mixing)

    def with_noise_factors(self, factors: NDArray) -> Self:
        other = copy(self)
        other.response = self.response.with_noise_factors(factors)
        other.modes = PatchModes(other.response, self.isotropic, self.fields.mixing)
        return other

    def solver(self, values: Mapping[str, float]) -> WienerSolver:
        """For the prior that these values of the likelihood's parameters give."""
        spectra = self.fields.spectra(values, self.response.lmax)
        return WienerSolver(self.response, self.modes, self.fields.mixing, spectra)

    def right_side(self, projected: NDArray, external: Sequence[NDArray]) -> NDArray:
        """The solver's b, for what `Response.analyse` takes."""
        return self.modes.to_centre(self.response.analyse(self.fields.mixing, projected, external))

    def simulated_sides(self, skies: NDArray, generators: Sequence[np.random.Generator]) -> NDArray:
        """b for each of a batch of skies, observed with new noise in the timelines and maps."""
        response, mixing = self.response, self.fields.mixing
        own, external = response.synthesise(mixing, self.modes.to_galactic(skies))
        draws = [response.noise(generator) for generator in generators]
        noise = response.back_project(lambda n: torch.stack([draw(n) for draw in draws]))
        sizes = response.by_sub_band(np.sqrt(response.noise_factors))
        projected = response.through_timelines(own) + noise * sizes
        for maps, term in zip(external, response.external, strict=True):
            maps += [generator.normal(0, term.weights**-0.5) for generator in generators]
        return self.right_side(projected, external)
