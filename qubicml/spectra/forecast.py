"""σ(r) and its Cramér–Rao bound for any settings, and how the estimate fares on many skies."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from qubicml.data.dataset import Dataset
from qubicml.data.external import ExternalMap
from qubicml.data.noise import NoiseModel
from qubicml.data.observation import Observation
from qubicml.errors import InputError
from qubicml.instrument.acquisition import Acquisition
from qubicml.instrument.scans import samples_in
from qubicml.settings import Free, LikelihoodSettings, Settings
from qubicml.spectra.estimator import QuadraticEstimator, bin_edges
from qubicml.spectra.likelihood import Likelihood, TensorRatio
from qubicml.spectra.response import Response, smooth_nside
from qubicml.spectra.set_up import SetUp
from qubicml.spectra.sky_spectra import BUILT_IN, FOREGROUNDS, physical, starting_values

# A longer scan with white noise is sampled more coarsely, for the same time in all.
MOST_SAMPLES = 10_000
SKIES = 2  # a stream of random numbers


def likelihood_for(settings: LikelihoodSettings, components: Sequence[str]) -> LikelihoodSettings:
    """With the foregrounds that are named, and no others."""
    if unknown := set(components) - {"cmb", *FOREGROUNDS}:
        raise InputError(f"a forecast takes cmb, dust and synchrotron, and not {min(unknown)!r}")
    if "cmb" not in components:
        raise InputError("r needs the component cmb")
    changes: dict[str, Any] = {}
    for name in FOREGROUNDS:
        if name not in components:
            changes |= {x: BUILT_IN[x] for x in (f"{name}_slope", f"{name}_index", "correlation")}
            changes[f"{name}_amplitude"] = 0.0
        elif getattr(settings, f"{name}_amplitude") == 0:
            changes[f"{name}_amplitude"] = Free()
    return settings.model_copy(update=changes)


def _thinned(settings: Settings) -> Settings:
    scan, noise = settings.scan, settings.noise
    stride = samples_in(scan) / MOST_SAMPLES
    if stride <= 1 or noise.knee_hz or noise.common_knee_hz:
        return settings
    # So slow a sampling could keep step with a spinning plate.
    plate = "random" if scan.plate == "spinning" else scan.plate
    pointings = max(round(scan.pointings / stride), scan.repeats)
    stride = stride if scan.kind == "sweep" else scan.pointings / pointings
    changes = {"pointings": pointings, "period_s": scan.period_s * stride, "plate": plate}
    return settings.replace(scan=changes)


class Forecast:
    """The estimator of a run, set up for a sky of these `components` with `run.r`.

    The foregrounds have the values at which `[likelihood]` starts. Each `[[run.external]]` counts.

    Attributes:
        fit: the fit of the band powers that this sky gives on average.
        bound: the least σ(r) that any unbiased estimator can have, with the same priors.
    """

    def __init__(self, settings: Settings, components: str | Sequence[str] = "cmb,dust") -> None:
        names = components.split(",") if isinstance(components, str) else components
        self.components, chosen = [name.strip() for name in names], settings.run
        self.likelihood = likelihood_for(settings.likelihood, self.components)
        if not isinstance(self.likelihood.r, Free):
            raise InputError("likelihood.r is fixed, so there is no r to forecast")
        self.seed, settings = chosen.seed, _thinned(settings.seeded())
        acquisition = Acquisition(settings)
        nside = settings.sky.nside
        pixelated = acquisition.truth.sky_space.nside == nside and not chosen.pixel_window
        empty = np.zeros((3, 12 * (nside if pixelated else smooth_nside(chosen.ell_max)) ** 2))
        silent = np.zeros(acquisition.tod_shape, np.float32)
        dataset = Dataset(Observation(acquisition, silent, noise=NoiseModel.of(acquisition)))
        external = [ExternalMap.of(band, empty) for band in chosen.external]
        response = Response(dataset, external, pixelated, chosen.ell_max)
        edges = bin_edges(response, chosen.ell_min, chosen.bin_width)

        self.truth = physical(starting_values(self.likelihood) | {"r": chosen.r})
        self.set_up = SetUp(response, self.likelihood)
        solver = self.set_up.solver(self.truth)
        self.estimator = QuadraticEstimator(solver, self.set_up.fields, edges, seed=self.seed)
        powers = self.estimator(0 * solver.white(np.random.default_rng(0)))[0]
        powers = replace(powers, values=powers.expected(self.truth))
        likelihood = Likelihood(powers, self.likelihood)
        self.fit = likelihood.fit()
        fisher = self.estimator.fisher(self.truth, likelihood.free)
        self.bound = float(np.sqrt(likelihood.covariance_for(fisher)[0, 0]))

    @property
    def r(self) -> TensorRatio:
        return self.fit.r

    def realisations(self, numbers: Sequence[int]) -> list[TensorRatio]:
        """r for the Gaussian skies with these numbers, each with its own noise in the timelines."""
        solver = self.estimator.solver
        generators = [np.random.default_rng([self.seed, SKIES, number]) for number in numbers]
        skies = solver.times(solver.root, np.concatenate([solver.white(x) for x in generators]))
        found = self.estimator(solver(self.set_up.simulated_sides(skies, generators)))
        return [Likelihood(powers, self.likelihood).fit().r for powers in found]
