"""The errors that a fit leaves in the maps."""

from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from scipy import linalg
from torch import Tensor

from inverses.fitting.chain import parameters_of
from inverses.fitting.chunks import PerChunk
from inverses.fitting.jacobian import Jacobian
from inverses.fitting.layout import Layout
from inverses.fitting.null_space import covariance_root
from inverses.solvers.conjugate_gradient import solve_to_share
from inverses.solvers.normal import Data, reader
from operators.core.sequential import Sequential
from qubicml.data.dataset import Dataset
from qubicml.data.member import difference
from qubicml.errors import InputError
from qubicml.fitting.campaign import Campaign
from qubicml.fitting.drawn import moved, spread_evenly
from qubicml.fitting.parameters import Parameter, detectors_of, layout_for
from qubicml.fitting.result import Fit, with_bilinear
from qubicml.mapmaking.equations import Chain
from qubicml.mapmaking.map_maker import MapMaker, Sources
from qubicml.mapmaking.maps import Maps
from qubicml.mapmaking.network import Network
from qubicml.mapmaking.training import with_noise

# The fraction of a map's square, weighted by HᵀWH, that its solve may miss.
SOLVE_ERROR = 2e-4
# Drawn instruments for each value whose error is too large to act linearly.
DRAWS_PER_VALUE = 8
# A pixel beyond so many σ is taken for signal, however noisy the rest of its map.
STANDS_OUT = 3


class MapErrors:
    """The uncertainty of the maps that the fitted instrument gives for an observation or a dataset.

    An error δθ moves the unbiased map by −R δθ, with R = (HᵀWH)⁻¹HᵀWJ, so the fit's covariance Σ
    adds R Σ Rᵀ to the map's. Where errors are too large for that (`fit.rough`), their part comes
    from reconstructing the map's own timelines with instruments drawn from them. What the fit lists
    as not determined is not in it. Maps are (map, stokes, pixel) in µK_CMB and UNSEEN where there
    is no solution.

    Under MPI every rank must build it and call `propagate`, after which any one may read it. All
    must call `draw`.

    Args:
        observation: the one that was fitted, or any other by the same instrument; or a dataset.
        network, maps: those of `fit.apply(observation)`, if they are at hand.
        probes: R Σ Rᵀ is exact up to so many fitted values, and else estimated from so many draws.
        chain: as given to `calibrate`. A `network` brings its own.
    """

    def __init__(
        self,
        fit: Fit,
        observation: Sources,
        network: Network | MapMaker | None = None,
        maps: Maps | None = None,
        probes: int = 64,
        *,
        chain: Chain = None,
    ) -> None:
        if network is not None and chain is not None:
            raise InputError("a network brings its own chain: give one or the other")
        given = network.map_maker if isinstance(network, Network) else network
        self.network, dataset = _set_up(fit, Dataset.of(observation), given, chain)
        self.maps = maps or self.network.maps_of([dataset])[0]
        self.network = self.network.that_made(self.maps)
        self.fit, self.probes = fit, probes

        campaign = Campaign(dataset, self.network.chain)
        self._layout = layout = _layout_of(fit, campaign.reference)
        campaign.require_same_detectors(layout)
        self._root = covariance_root(fit.covariance) / layout.si_slopes(layout.start)[:, None]
        equations = self.network.equations
        # Pixels that are barely seen hold wild values, which are no guide to the sky.
        limit = np.abs(self.maps.sky_seen * equations.patch.numpy()[:, None]).max()
        seen = self.maps.sky_seen.clip(-limit, limit)
        seen = seen * _signal_fraction(self.maps) if fit.rough.any() else seen
        self._sky = sky = equations.from_maps(
            torch.from_numpy(seen).float().reshape(equations.map_space.shape)
        )

        @torch.no_grad()
        def jacobian(term: Any) -> Jacobian:
            own = equations.part_for(term, sky)
            return Jacobian(term.observe, layout, own, term.observe(own))

        self._jacobians = PerChunk(equations.chunks.terms, dataset.resident).map(jacobian).makers

    @torch.no_grad()
    def _change(self, step: NDArray, number: int) -> Tensor:
        """J · step, for this rank's chunk of that number."""
        return self._jacobians[number]()(step)

    @torch.no_grad()
    def _map_of(self, timelines: Data, maker: MapMaker | None = None) -> NDArray:
        """On the pixels of `maps`, whichever map-maker solves for it."""
        ours, maker = self.network.equations, maker or self.network
        equations, preconditioner = maker.equations, maker.unmixing.preconditioner
        projected = equations.back_project(timelines).projected - equations.prior_pull
        sky, _ = solve_to_share(equations, preconditioner, projected, SOLVE_ERROR)
        sky = sky if equations is ours else ours.embedding.adjoint(equations.embedding(sky))
        return ours.by_map(sky).numpy()

    @torch.no_grad()
    def _drawn(self, step: NDArray) -> tuple[Data, MapMaker]:
        """For the instrument at `step`: (H′ − H) m, whose map is m less the one that H′ gives of
        the timelines H m; and its map-maker.
        """
        given, layout = self.network, self._layout
        fit = moved(self.fit, layout, step * layout.si_slopes(layout.start))
        if given.chain is None:
            maker = given.like(fit.apply(given.dataset), None)
        else:
            maker = given.like(given.dataset, fit.apply(given.chain))
        sky = maker.equations.embedding.adjoint(given.equations.embedding(self._sky))
        theirs, ours = (
            reader(x.observed(values), x.chunks)
            for x, values in ((maker.equations, sky), (given.equations, self._sky))
        )
        return lambda number: theirs(number) - ours(number), maker

    def propagate(self) -> None:
        """Do the solves behind `calibration`, `total` and `budget` now, not on their first use."""
        self._variances  # noqa: B018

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
            shifts = np.array([self._map_of(partial(self._change, step)) for step in steps.T])
            total = total + np.tensordot(mixing.T, shifts, 1)
            alone[name] = np.square(shifts).sum(0)
        if not self.fit.rough.any():
            return np.square(total).sum(0), alone
        # The rough values move along these axes, with whatever is correlated with them. Across
        # them the errors are independent of those, and small.
        axes = linalg.orth(errors[self.fit.rough].T)
        across = total - np.tensordot(axes @ axes.T, total, 1)
        count = max(min(DRAWS_PER_VALUE * axes.shape[1], self.probes), 2)
        steps = spread_evenly(count, axes.shape[1]) @ (errors @ axes).T
        along = sum(np.square(self._map_of(*self._drawn(step))) for step in steps) / count
        return np.square(across).sum(0) + along, alone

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
        """σ from each determined parameter alone, to first order.

        Errors are correlated, so these do not add up.
        """
        return {
            name: self.maps.where_solved(np.sqrt(variance))
            for name, variance in self._variances[1].items()
            if np.isfinite(self.fit[name].value).any()
        }

    def draw(self, generator: np.random.Generator, noise: bool = False) -> NDArray:
        """A random map of the calibration's error, and if asked of independent noise too.

        It costs one solve, and holds the correlations between pixels, bands and Stokes parameters.
        """
        step = self._root @ generator.standard_normal(len(self._root))
        linear = partial(self._change, step), self.network
        timelines, maker = self._drawn(step) if self.fit.rough.any() else linear
        if noise:
            timelines = with_noise(self.network.dataset, timelines, generator)
        return self.maps.where_solved(self._map_of(timelines, maker))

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


def _signal_fraction(maps: Maps) -> NDArray:
    """The factor on each pixel seen that leaves the maps the power they would have without noise.

    What an instrument's errors do to the noise is in its σ already. Only large ones make it matter
    that this would be counted twice.
    """
    sky, patch = maps.sky_seen, maps.patch[:, None, maps.pixels]
    variance = maps.sigma[..., maps.pixels].clip(0) ** 2
    noise, power = ((x * patch).sum(-1, keepdims=True) for x in (variance, sky**2))
    noisy = np.minimum(noise / power.clip(1e-300), STANDS_OUT**2 * variance / (sky**2).clip(1e-300))
    return np.sqrt(1 - noisy.clip(max=1))


def _set_up(
    fit: Fit, dataset: Dataset, maker: MapMaker | None, chain: Chain
) -> tuple[MapMaker, Dataset]:
    """The map-maker of the fitted instrument, and the data as it takes them."""
    if maker is None:
        if chain is None:
            maker = MapMaker(fit.apply(dataset))
        else:
            dataset = dataset.with_acquisitions(with_bilinear) if fit.bilinear else dataset
            maker = MapMaker(dataset, chain=fit.apply(chain))
        return maker, maker.dataset
    pairs = zip(maker.dataset.outlines, dataset.outlines, strict=False)
    alike = not any(difference(ours.identity, theirs.identity) for ours, theirs in pairs)
    return maker.suited_to(dataset if alike else fit.apply(dataset))


def _layout_of(fit: Fit, chain: Sequential) -> Layout:
    """The vector of the fit's covariance, for a chain that must have the fitted values."""
    fitted, (planes, _) = parameters_of(fit.apply(chain)), detectors_of(chain)
    scopes: dict[int, Any] = {planes: "plane", 1: None}
    wanted = []
    for name, owned in parameters_of(chain).items():
        if not np.allclose(owned.value, fitted[name].value, rtol=1e-6, atol=0):
            raise InputError(f"the network was made for another {name} than the fit's")
    for name, estimate in fit.estimates.items():
        each = scopes.get(estimate.value.size, "detector") if fitted[name].tensor is None else None
        wanted.append(Parameter(name, each))
    layout = layout_for(chain, wanted)
    if len(layout) != len(fit.covariance):
        raise InputError("the fit needs a value for each detector of each focal plane")
    return layout
