"""The errors that a fit leaves in the maps."""

from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from scipy import linalg
from torch import Tensor

from inverses.solvers.conjugate_gradient import solve_to_share
from qubicml.data.dataset import Dataset
from qubicml.data.observation import Observation
from qubicml.errors import InputError
from qubicml.fitting.model import Jacobian, Model
from qubicml.fitting.null_space import covariance_root
from qubicml.fitting.parameters import Layout, Parameter
from qubicml.fitting.result import Fit
from qubicml.mapmaking.map_maker import MapMaker
from qubicml.mapmaking.maps import Maps
from qubicml.mapmaking.network import Network

# The share of a map's square, weighted by HᵀWH, that its solve may miss.
SOLVE_ERROR = 2e-4


class MapErrors:
    """The uncertainty of the maps that the fitted instrument gives for an observation.

    An error δθ moves the unbiased map by −R δθ, with R = (HᵀWH)⁻¹HᵀWJ, so the fit's covariance Σ
    adds R Σ Rᵀ to the map's. What the fit lists as not determined is not in it. Maps are
    (map, stokes, pixel) in µK_CMB and UNSEEN where there is no solution.

    Args:
        observation: the one that was fitted, or any other by the same instrument.
        network, maps: those of `fit.apply(observation)`, if they are at hand.
        probes: R Σ Rᵀ is exact up to so many fitted values, and else estimated from so many draws.
    """

    def __init__(
        self,
        fit: Fit,
        observation: Observation,
        network: Network | None = None,
        maps: Maps | None = None,
        probes: int = 64,
    ) -> None:
        dataset = Dataset.of(observation).with_acquisitions(fit.apply)
        maker = network.map_maker if isinstance(network, Network) else network or MapMaker(dataset)
        self.network, dataset = maker.suited_to(dataset)
        self.maps = maps or self.network.maps_of([dataset])[0]
        self.fit, self.probes = fit, probes

        acquisition, graph = self.network.dataset.chunks[0].acquisition, self.network.equations
        scopes: dict[int, Any] = {acquisition.tod_shape[0]: "plane", 1: None}
        self._layout = layout = Layout(
            acquisition,
            [
                Parameter(name, scopes.get(e.value.size, "detector"))
                for name, e in fit.estimates.items()
            ],
        )
        if len(layout) != len(fit.covariance):
            raise InputError("the fit needs a value for each detector of each focal plane")
        self._root = covariance_root(fit.covariance) / layout.si_slopes(layout.start)[:, None]
        # Pixels that are barely seen hold wild values, which are no guide to the sky.
        limit = np.abs(self.maps.sky_seen * graph.patch.numpy()[:, None]).max()
        sky = torch.from_numpy(self.maps.sky_seen.clip(-limit, limit)).reshape(graph.space.shape)
        model = Model(acquisition, self.maps.pixels)
        self._jacobian = Jacobian(model, layout, sky, model(sky))

    @torch.no_grad()
    def _map_of(self, timelines: Tensor) -> NDArray:
        graph = self.network.equations
        size = timelines.abs().max().item() / graph.term.white.sigma.min().item() or 1.0
        projected = graph.observe.adjoint(graph.term.weights(timelines / size)).double() * size
        sky, _ = solve_to_share(graph, self.network.unmixing.preconditioner, projected, SOLVE_ERROR)
        return graph.by_map(sky).numpy()

    @cached_property
    def _variances(self) -> tuple[NDArray, dict[str, NDArray]]:
        """The diagonal of R Σ Rᵀ, and of the same with one parameter's errors alone."""
        layout, errors = self._layout, self._root
        if len(layout) > self.probes:
            # Orthogonal draws estimate a variance better than independent ones.
            draws = np.random.default_rng(0).standard_normal((len(layout), self.probes))
            errors = errors @ linalg.orth(draws) * np.sqrt(len(layout) / self.probes)
        total: Any = 0.0
        alone = {}
        for name in layout.shapes:
            own = errors * (layout.names == name)[:, None]
            steps, mixing = own, np.eye(own.shape[1])
            if (rank := np.count_nonzero(own.any(1))) < own.shape[1]:
                mixing = linalg.svd(own, full_matrices=False)[2][: max(rank, 1)]
                steps = own @ mixing.T
            moved = np.array([self._map_of(self._jacobian(step)) for step in steps.T])
            total = total + np.tensordot(mixing.T, moved, 1)
            alone[name] = np.square(moved).sum(0)
        return np.square(total).sum(0), alone

    @property
    def noise(self) -> NDArray:
        """σ from the noise, if the instrument were known."""
        return self.maps.sigma

    @property
    def calibration(self) -> NDArray:
        """σ from the errors of the fit."""
        return self.maps.where_solved(np.sqrt(self._variances[0]))

    @property
    def total(self) -> NDArray:
        """σ from both, whose variances add."""
        variance = self.noise[..., self.maps.pixels] ** 2 + self._variances[0]
        return self.maps.where_solved(np.sqrt(variance))

    @property
    def budget(self) -> dict[str, NDArray]:
        """σ from each determined parameter alone. Errors are correlated, so these do not add up."""
        return {
            name: self.maps.where_solved(np.sqrt(variance))
            for name, variance in self._variances[1].items()
            if np.isfinite(self.fit[name].value).any()
        }

    def draw(self, generator: np.random.Generator, noise: bool = False) -> NDArray:
        """A random map of the calibration's error, and if asked of independent noise too.

        It costs one solve, and holds the correlations between pixels, bands and Stokes parameters.
        """
        timelines = self._jacobian(self._root @ generator.standard_normal(len(self._root)))
        if noise:
            drawn = self.network.dataset.chunks[0].noise.draw(
                self.network.dataset.chunks[0].acquisition, generator
            )
            timelines += torch.from_numpy(drawn).reshape(timelines.shape)
        return self.maps.where_solved(self._map_of(timelines))

    def __str__(self) -> str:
        """The budget, as the RMS of σ on each map's patch."""
        rows = {
            "noise": self.noise,
            **self.budget,
            "calibration": self.calibration,
            "total": self.total,
        }
        width, stokes = max(map(len, rows)), self.network.equations.space.stokes
        heads = [f"{s} {band.frequency_ghz:.0f} GHz" for band in self.maps.bands for s in stokes]
        lines = ["µK".ljust(width) + "".join(f"{head:>11}" for head in heads)]
        for name, sigma in rows.items():
            pairs = zip(sigma, self.maps.patch, strict=True)
            sizes = np.sqrt([np.square(one[:, patch]).mean(-1) for one, patch in pairs]).ravel()
            lines.append(name.ljust(width) + "".join(f"{size:11.3g}" for size in sizes))
        return "\n".join(lines)
