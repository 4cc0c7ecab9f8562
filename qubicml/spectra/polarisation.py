"""E and B straight from a dataset's timelines: their band powers, null tests and Wiener maps."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from inverses.solvers.normal import Data
from inverses.solvers.solution import ConvergenceError
from qubicml.data.external import ExternalMap
from qubicml.errors import InputError
from qubicml.instrument.acquisition import Acquisition
from qubicml.mapmaking.map_maker import MapMaker
from qubicml.mapmaking.maps import Maps
from qubicml.mapmaking.network import Network
from qubicml.settings import Settings, unknown_key
from qubicml.spectra.blocks import BlockFilter
from qubicml.spectra.estimator import FieldPowers, QuadraticEstimator, bin_edges
from qubicml.spectra.likelihood import Likelihood
from qubicml.spectra.null_test import measure_noise
from qubicml.spectra.response import Response
from qubicml.spectra.set_up import SetUp
from qubicml.spectra.sky_spectra import BUILT_IN, physical, starting_values
from qubicml.spectra.temperature_fit import TemperatureFit, residuals_of_maps
from qubicml.spectra.wiener_maps import WienerMaps

# The estimator is made again about its own fit, until that changes its weights by less than this.
SETTLED, MOST_ROUNDS = 0.1, 5


def is_pixelated(acquisition: Acquisition, simulated: bool) -> bool:
    """Whether the timelines come from a sky that is made of the maps' own pixels."""
    if not acquisition.settings.instrument.peak_gaussian:
        return True
    return simulated and acquisition.truth.sky_space.nside == acquisition.sky_space.nside


class _Estimate(NamedTuple):
    estimator: QuadraticEstimator
    filtered: NDArray
    powers: FieldPowers


class Polarisation:
    """The polarised sky's part of a dataset's timelines, and of external maps about its patch.

    Under MPI, all the ranks of the dataset must make the same calls.

    Args:
        maker, maps: a `MapMaker` or network, and the maps that it made of its own dataset.
        external: by default the maps that came with the observations.
        settings: for their `[likelihood]`, and for the bins, seed and `pixel_window` of `[run]`.

    Attributes:
        noise_factors: each focal plane's noise in E and B, as a variance over the stated one.
        null_tests: of EE and BB, for each of several splits of the data.
    """

    def __init__(
        self,
        maker: MapMaker | Network,
        maps: Maps,
        external: Sequence[ExternalMap] | None = None,
        settings: Settings | None = None,
    ) -> None:
        maker = (maker.map_maker if isinstance(maker, Network) else maker).that_made(maps)
        if maps.solution.failed or maker.unmixing.shrinks:
            raise InputError(
                "spectra need unbiased maps that have converged and fit their timelines"
            )
        dataset, self.settings = maker.dataset, settings or maker.acquisition.settings
        chosen = self.settings.run
        pixelated = is_pixelated(dataset.acquisition, dataset.members[0].seed is not None)
        pixelated = pixelated if chosen.pixel_window is None else not chosen.pixel_window
        external = dataset.external if external is None else external
        response = Response(dataset, external, pixelated, chosen.ell_max)
        self._edges = bin_edges(response, chosen.ell_min, chosen.bin_width)
        self._start = physical(starting_values(self.settings.likelihood))
        self._set_up = first = SetUp(response, self.settings.likelihood)

        temperature = TemperatureFit(maker)
        read, kept = temperature.data_less_fit(maps.solution.sky), temperature.signal_kept
        projected = response.back_project(read)
        skies = [x.sky[None] for x in response.external]
        generator = np.random.default_rng([chosen.seed, 1])
        noise = response.noise(generator)
        if pixelated:  # such a sky has more in its pixels than any a_ℓm can hold
            residuals = residuals_of_maps(maker, maps.solution.sky, noise)
        else:
            solver = first.solver(self._start)
            found = solver.times(solver.spectra, solver(first.right_side(projected, skies)))
            fitted = response.synthesise(first.fields.mixing, first.modes.to_galactic(found))[0][0]
            seen = response.observed(fitted)
            residuals = (lambda n: read(n) - seen(n)), temperature.less_fit(noise)
        levels, self.null_tests = measure_noise(response, *residuals, generator)
        self.noise_factors = levels * temperature.noise_kept / kept**2
        self._set_up = first.with_noise_factors(self.noise_factors)
        self._side = self._set_up.right_side(projected / response.by_sub_band(kept), skies)

    @cached_property
    def _estimate(self) -> _Estimate:
        set_up, values = self._set_up, self._start
        for number in range(MOST_ROUNDS):
            # The first round only finds the sky's rough power, and spares itself the probes.
            solver = set_up.solver(values)
            about = set_up.fields, self._edges, number > 0, self.settings.run.seed
            estimator, filtered = QuadraticEstimator(solver, *about), solver(self._side)
            (powers,) = estimator(filtered)
            values = physical(Likelihood(powers, self.settings.likelihood).fit().values)
            if number and self._settled(solver.approximate, set_up.solver(values).approximate):
                return _Estimate(estimator, filtered, powers)
        raise ConvergenceError("the likelihood's model does not settle on these band powers")

    def _settled(self, before: BlockFilter, after: BlockFilter) -> bool:
        old, new = (
            np.add.reduceat(np.einsum("lff->lf", x.traces[1]), self._edges[:-1])[1:-1]
            for x in (before, after)
        )
        return bool(np.abs(new / old - 1).mean(0).max() < SETTLED)

    @property
    def powers(self) -> FieldPowers:
        """The band powers of EE, BB and EB."""
        return self._estimate.powers

    def powers_without(self, errors: Sequence[Data]) -> list[FieldPowers]:
        """The band powers if each of these signals were taken out of the timelines."""
        estimator, filtered, _ = self._estimate
        response = self._set_up.response
        projected = np.concatenate([response.back_project(error) for error in errors])
        none = [np.zeros((len(errors), *x.sky.shape)) for x in response.external]
        return estimator(filtered - estimator.solver(self._set_up.right_side(projected, none)))

    def powers_allowing_for(self, errors: Sequence[Data]) -> FieldPowers:
        """With the effect of these draws of a systematic error added to the covariance."""
        shifts = np.array([x.values - self.powers.values for x in self.powers_without(errors)])
        added = np.tensordot(shifts, shifts, (0, 0)) / len(shifts)
        return replace(self.powers, covariance=self.powers.covariance + added)

    def wiener(self, values: Mapping[str, float] | None = None) -> WienerMaps:
        """Under the prior that the likelihood's parameters give, such as a fit's `values`."""
        for name in (values or {}).keys() - BUILT_IN.keys():
            raise unknown_key(name, list(BUILT_IN))
        return WienerMaps(self._set_up, self._side, physical({**self._start, **(values or {})}))
