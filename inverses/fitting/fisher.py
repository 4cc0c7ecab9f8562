"""The Fisher matrix of the parameters, F = JᵀWJ − JᵀWH (HᵀWH)⁻¹ HᵀWJ.

Only a blind fit has the second term: what the sky can absorb. Its exact part, from the sky's
symmetries, is taken off first. The rest costs a solve for each direction in the parameters, so
with many parameters only the directions that lose much are looked for. A common mode in the noise
takes information from a few directions too, and the same probes measure it.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, cast

import numpy as np
import torch
from numpy.typing import NDArray
from scipy import linalg
from torch import Tensor

from inverses.fitting.jacobian import as_rows, row_products
from inverses.fitting.null_space import NULL, null_space
from inverses.fitting.problem import SKY_ERROR, Explained, Point
from inverses.fitting.symmetries import symmetries

# Relative errors of the information along a probe: to steer the fit, and for its covariance.
ROUGH, FINE = 0.3, 0.01
# Up to this many values, every direction is probed.
FEW = 40
# The search ends after so many probes in a row that keep this fraction of a random one's
# information.
QUIET_PROBES, QUIET_FRACTION = 3, 0.8
MAX_PROBES = 200
REFINEMENTS = 3


@dataclass(frozen=True, eq=False)
class FisherMatrix:
    """F at one point, its null vectors as columns, and how a blind fit's sky follows a step.

    The sky's change is Σ (mixing @ step)_k skies_k. `complete` says that the search came to an end.
    """

    matrix: NDArray
    null: NDArray
    mixing: NDArray
    skies: Tensor
    complete: bool = True

    def sky_change(self, step: NDArray) -> Tensor:
        return torch.tensordot(torch.from_numpy(self.mixing @ step), self.skies, 1)

    def score(self, point: Point) -> NDArray:
        """−½ dχ²/dvector. As the sky follows, an error in its solve counts only to second order."""
        if not len(self.skies):
            return point.score
        return point.score + (self.skies.flatten(1) @ point.pull.flatten()).numpy() @ self.mixing


class _Probe(NamedTuple):
    """A joint change of the parameters and the sky, which changes the timelines by t."""

    direction: NDArray
    sky: NDArray
    image: NDArray  # JᵀW t
    pull: NDArray  # HᵀW t
    error: NDArray  # by how much a better sky could lower tᵀWt


class _Mimics:
    """One chunk, with the timelines of the sky's symmetries."""

    def __init__(self, chunk: Explained, skies: Tensor) -> None:
        self.chunk, self.timelines = chunk, [chunk.model(sky) for sky in skies]

    @cached_property
    def weighted(self) -> Tensor:
        return as_rows([self.chunk.measured.weights(one) for one in self.timelines])

    def products(self) -> tuple[NDArray, NDArray, NDArray]:
        """With each detector's own weights, with J and each other; then the last in full."""
        measured, rows, own = self.chunk.measured, as_rows(self.timelines), self.weighted
        if measured.own_weights is not measured.weights:
            own = as_rows([measured.own_weights(one) for one in self.timelines])
        jacobian = self.chunk.jacobian
        overlaps = np.array([jacobian.adjoint(x.reshape(jacobian.shape)) for x in own.unbind(1)])
        gram = row_products(rows, own).sum(0)
        whole = gram if own is self.weighted else row_products(rows, self.weighted).sum(0)
        return overlaps, gram, whole


class _Prober:
    """Works in coordinates in which the first approximation of F is the identity."""

    def __init__(self, point: Point, accuracy: float) -> None:
        self.point, self.accuracy, self.problem = point, accuracy, point.problem
        self.matrix, size = point.gram, len(point.vector)
        self.skies, self.mixing = torch.zeros(0, dtype=torch.float64), np.zeros((0, size))
        if self.problem.free_sky:
            self.skies = skies = symmetries(point.sky, point.models, self.problem.ahead)
            self.mimics = point.chunks.map(lambda chunk: _Mimics(chunk, skies))
            overlaps, own, whole = self.mimics.sums(
                _Mimics.products, *(np.zeros((len(skies), n)) for n in (size, *[len(skies)] * 2))
            )
            self.mixing = -linalg.pinvh(own, rtol=1e-13) @ overlaps
            self.matrix = self.matrix + overlaps.T @ self.mixing
            self.inverse_gram = linalg.pinvh(whole, rtol=1e-13)
        self.null = null_space(self.matrix, point.sensitivity)

    def fisher(self) -> FisherMatrix:
        return FisherMatrix(self.matrix, self.null, self.mixing, self.skies)

    def whiten(self) -> None:
        """Factorise the first approximation, with a unit of information for each null vector."""
        scale = self.point.sensitivity
        padding = scale[:, None] * linalg.orth(scale[:, None] * self.null)
        self.root = linalg.cholesky(self.matrix + padding @ padding.T, lower=True)
        self.unseen = linalg.qr(self.root.T @ self.null, mode="economic")[0]

    def probe(self, direction: NDArray, guess: NDArray | None = None) -> _Probe:
        step = linalg.solve_triangular(
            self.root, direction, trans="T", lower=True, check_finite=False
        )
        if self.problem.free_sky:
            start = self.fisher().sky_change(step) if guess is None else torch.from_numpy(guess)
            sky, image, pull, error = self._absorbed(step, start.reshape(self.point.sky.shape))
        else:
            sky, pull, error = torch.zeros(0), torch.zeros(0), 0.0
            image = self.point.chunks.sum(
                lambda x: x.jacobian.adjoint(x.measured.weights(x.jacobian(step))), 0 * step
            )
        image = linalg.solve_triangular(self.root, image, lower=True, check_finite=False)
        return _Probe(direction, sky.numpy().ravel(), image, pull.numpy().ravel(), np.array(error))

    def _absorbed(self, step: NDArray, start: Tensor) -> tuple[Tensor, NDArray, Tensor, float]:
        """The sky that best undoes a step, JᵀWt and HᵀWt of what is left, and the solve's error."""
        point, free_sky = self.point, self.problem.free_sky
        assert free_sky is not None
        first = self.mimics.map(lambda x: (x, x.chunk.jacobian(step).add_(x.chunk.model(start))))
        side = free_sky.right_side(first.map(lambda pair: (pair[0].chunk.model, pair[1])))
        excess, error = free_sky.solve(
            point.equations, side, lambda left: self.accuracy * max(left, NULL)
        )
        second = first.map(lambda pair: (pair[0], pair[1].sub_(pair[0].chunk.model(excess))))
        overlaps = second.sum(
            lambda pair: row_products(pair[0].weighted, as_rows([pair[1]])).sum(0)[:, 0],
            np.zeros(len(self.skies)),
        )
        amounts = -self.inverse_gram @ overlaps

        def projections(pair: tuple[_Mimics, Tensor]) -> tuple[NDArray, Tensor]:
            (mimics, timelines), chunk = pair, pair[0].chunk
            for amount, mimic in zip(amounts.tolist(), mimics.timelines, strict=True):
                timelines.add_(mimic, alpha=amount)
            weighted = chunk.measured.weights(timelines)
            return chunk.jacobian.adjoint(weighted), chunk.model.adjoint(weighted)

        image, pull = second.sums(projections, 0 * step, 0 * start)
        sky = start - excess + torch.tensordot(torch.from_numpy(amounts), self.skies, 1)
        return sky, image, pull, error

    def new_direction(self, vector: NDArray, probes: list[_Probe]) -> NDArray | None:
        """The unit vector along what is new in `vector`, if anything is."""
        known, size = (
            np.column_stack([self.unseen, *(p.direction for p in probes)]),
            linalg.norm(vector),
        )
        for _ in range(2):
            vector = vector - known @ (known.T @ vector)
        return vector / linalg.norm(vector) if linalg.norm(vector) > 1e-6 * size else None

    def probe_along(self, vectors: NDArray, probes: list[_Probe]) -> None:
        for vector in vectors:
            if (direction := self.new_direction(vector, probes)) is not None:
                probes.append(self.probe(direction))

    def search(self, probes: list[_Probe]) -> tuple[float, bool]:
        """Lanczos runs from random starts, until one finds no direction that loses much.

        Returns the fraction of its information that a random direction keeps, and whether it ended.
        """
        generator = np.random.default_rng(0)
        while True:
            vector, kept = generator.standard_normal(len(self.matrix)), list[float]()
            while len(kept) <= QUIET_PROBES or min(kept[-QUIET_PROBES:]) < QUIET_FRACTION * kept[0]:
                if (direction := self.new_direction(vector, probes)) is None:
                    break
                probes.append(probe := self.probe(direction))
                kept.append(_gram(probe, probe).item())
                vector = direction - probe.image
                if len(probes) >= MAX_PROBES:
                    return kept[0], False
            if len(kept) <= QUIET_PROBES + 1:
                return kept[0] if kept else 1.0, True

    def refined(self, probes: list[_Probe]) -> tuple[_Probe, NDArray]:
        """The eigenvectors among the probes, stacked, and their eigenvalues.

        A combination may keep far less than its parts, and so needs a better solve than they had.
        """
        stack = _Probe(*map(np.array, zip(*probes, strict=True)))
        for remaining in reversed(range(REFINEMENTS + 1)):
            gram = _gram(stack, stack)
            kept, turn = linalg.eigh((gram + gram.T) / 2)
            stack = _Probe._make([*(turn.T @ part for part in stack[:-1]), turn.T**2 @ stack.error])
            poor = np.flatnonzero((stack.error > 2 * self.accuracy * kept) & (kept > NULL / 10))
            if not remaining or not poor.size:
                break
            for place in poor:
                better = self.probe(stack.direction[place], stack.sky[place])
                for part, value in zip(stack, better, strict=True):
                    part[place] = value
        return stack, kept.clip(0)

    def corrected(self, probes: list[_Probe], elsewhere: float, complete: bool) -> FisherMatrix:
        """F as probed, and `elsewhere` times the first approximation in the other directions."""
        stack, kept = self.refined(probes)
        directions = stack.direction.T
        known = np.c_[self.unseen, directions]
        across = stack.image.T - known @ (known.T @ stack.image.T)
        seen = kept > NULL
        factor = self.root @ (directions * kept + across)[:, seen] / np.sqrt(kept[seen])
        probed = self.root @ directions
        matrix = elsewhere * (self.matrix - probed @ probed.T) + factor @ factor.T
        null = self.null if seen.all() else null_space(matrix, self.point.sensitivity)
        if not self.problem.free_sky:
            return FisherMatrix(matrix, null, self.mixing, self.skies, complete)
        steps = linalg.solve_triangular(self.root, directions, trans="T", lower=True)
        mixing = np.r_[self.mixing - self.mixing @ steps @ probed.T, probed.T]
        skies = torch.from_numpy(stack.sky).reshape(-1, *self.skies.shape[1:])
        return FisherMatrix(matrix, null, mixing, torch.cat([self.skies, skies]), complete)


def _gram(first: _Probe, second: _Probe) -> NDArray:
    """tᵀWt between probes."""
    return first.direction @ second.image.T + first.sky @ second.pull.T


def needs_probes(point: Point) -> bool:
    problem = point.problem
    return problem.free_sky is not None or problem.joins_detectors


def measure_fisher(point: Point, accuracy: float = FINE) -> FisherMatrix:
    prober, layout, probes = _Prober(point, accuracy), point.problem.layout, list[_Probe]()
    if not needs_probes(point):
        return prober.fisher()
    prober.whiten()
    elsewhere, complete = 1.0, True
    if len(layout) <= FEW:
        prober.probe_along(np.eye(len(layout)), probes)
    else:
        together = np.array([layout.names == name for name in layout.shapes], dtype=float)
        prober.probe_along(together @ prober.root, probes)
        if accuracy < ROUGH:
            elsewhere, complete = prober.search(probes)
    return prober.corrected(probes, elsewhere, complete) if probes else prober.fisher()


def noise_in_the_sky(point: Point) -> Point:
    """The point with a map of noise alone for its sky, as loud as the residual."""
    problem, free_sky = point.problem, point.problem.free_sky
    assert free_sky is not None
    noise = free_sky.right_side(
        point.models.map(lambda model: (model, cast(Callable, model.measured.draw_noise)()))
    )
    equations = free_sky.equations(point.models, 1.0)
    sky, _ = free_sky.solve(equations, noise, lambda _: SKY_ERROR * free_sky.unknowns)
    loudness = point.chi_squared / cast(float, noise.power) * problem.samples / problem.freedom
    return replace(point, sky=sky * loudness**0.5)
