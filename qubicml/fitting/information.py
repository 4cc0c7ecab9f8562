"""The Fisher matrix of the parameters, F = JᵀWJ − JᵀWH (HᵀWH)⁻¹ HᵀWJ.

Only a blind fit has the second term: what the sky can absorb. Its exact part, from the sky's
symmetries, is taken off first. The rest costs a solve for each direction in the parameters, so
with many parameters only the directions that lose much are looked for. A common mode in the noise
takes information from a few directions too, and the same probes measure it.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from scipy import linalg
from torch import Tensor

from qubicml.fitting.free_sky import symmetries
from qubicml.fitting.model import as_rows, inner, row_products
from qubicml.fitting.null_space import NULL, null_space
from qubicml.fitting.problem import SKY_ERROR, Point

# Relative errors of the information along a probe: to steer the fit, and for its covariance.
ROUGH, FINE = 0.3, 0.01
# Up to this many values, every direction is probed.
FEW = 40
# The search ends after so many probes in a row that keep this share of a random one's information.
QUIET_PROBES, QUIET_SHARE = 3, 0.8
MAX_PROBES = 200
REFINEMENTS = 3


@dataclass(frozen=True, eq=False)
class Information:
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
        score = point.jacobian.adjoint(point.weighted_residual)
        if not len(self.skies):
            return score
        pull = point.model.adjoint(point.weighted_residual)
        return score + (self.skies.flatten(1) @ pull.flatten()).numpy() @ self.mixing


class _Probe(NamedTuple):
    """A joint change of the parameters and the sky, which changes the timelines by t."""

    direction: NDArray
    sky: NDArray
    image: NDArray  # JᵀW t
    pull: NDArray  # HᵀW t
    error: NDArray  # by how much a better sky could lower tᵀWt


class _Prober:
    """Works in coordinates in which the first approximation of F is the identity."""

    def __init__(self, point: Point, accuracy: float) -> None:
        self.point, self.accuracy, self.problem = point, accuracy, point.problem
        jacobian, self.matrix = point.jacobian, point.jacobian.gram()
        self.skies = torch.zeros(0, *point.sky.shape, dtype=torch.float64)
        self.mixing = np.zeros((0, len(self.matrix)))
        if self.problem.free_sky:
            self.skies = symmetries(point.sky)
            self.mimics = [point.model(sky) for sky in self.skies]
            weighted = [self.problem.own_weights(timelines) for timelines in self.mimics]
            overlaps = np.array([jacobian.adjoint(timelines) for timelines in weighted])
            self.mixing = -self._inverse_gram(weighted) @ overlaps
            self.matrix += overlaps.T @ self.mixing
            if self.problem.weights is not self.problem.own_weights:
                weighted = [self.problem.weights(timelines) for timelines in self.mimics]
            self.weighted_mimics, self.inverse_gram = (
                as_rows(weighted),
                self._inverse_gram(weighted),
            )
        self.null = null_space(self.matrix, point.sensitivity)

    def _inverse_gram(self, weighted: list[Tensor]) -> NDArray:
        gram = row_products(as_rows(self.mimics), as_rows(weighted)).sum(0)
        return linalg.pinvh(gram, rtol=1e-13)

    def information(self) -> Information:
        return Information(self.matrix, self.null, self.mixing, self.skies)

    def whiten(self) -> None:
        """Factorise the first approximation, with a unit of information for each null vector."""
        scale = self.point.sensitivity
        padding = scale[:, None] * linalg.orth(scale[:, None] * self.null)
        self.root = linalg.cholesky(self.matrix + padding @ padding.T, lower=True)
        self.unseen = linalg.qr(self.root.T @ self.null, mode="economic")[0]

    def probe(self, direction: NDArray, guess: NDArray | None = None) -> _Probe:
        point, problem = self.point, self.problem
        step = linalg.solve_triangular(
            self.root, direction, trans="T", lower=True, check_finite=False
        )
        timelines, sky, error = point.jacobian(step), torch.zeros(0), 0.0
        if problem.free_sky:
            sky = (
                self.information().sky_change(step)
                if guess is None
                else torch.from_numpy(guess).reshape(point.sky.shape)
            )
            timelines += point.model(sky)
            change, error = problem.free_sky.solve(
                point.model,
                -timelines,
                lambda left: self.accuracy * max(left, NULL),
                point.noise_level,
            )
            timelines += point.model(change)
            overlaps = row_products(self.weighted_mimics, as_rows([timelines])).sum(0)[:, 0]
            amounts = torch.from_numpy(-self.inverse_gram @ overlaps)
            sky = sky + change + torch.tensordot(amounts, self.skies, 1)
            for amount, mimic in zip(amounts.tolist(), self.mimics, strict=True):
                timelines.add_(mimic, alpha=amount)
        weighted = problem.weights(timelines)
        pull = point.model.adjoint(weighted) if problem.free_sky else sky
        image = linalg.solve_triangular(
            self.root, point.jacobian.adjoint(weighted), lower=True, check_finite=False
        )
        return _Probe(direction, sky.numpy().ravel(), image, pull.numpy().ravel(), np.array(error))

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

        Returns the share of its information that a random direction keeps, and whether it ended.
        """
        generator = np.random.default_rng(0)
        while True:
            vector, kept = generator.standard_normal(len(self.matrix)), list[float]()
            while len(kept) <= QUIET_PROBES or min(kept[-QUIET_PROBES:]) < QUIET_SHARE * kept[0]:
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

    def corrected(self, probes: list[_Probe], elsewhere: float, complete: bool) -> Information:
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
            return Information(matrix, null, self.mixing, self.skies, complete)
        steps = linalg.solve_triangular(self.root, directions, trans="T", lower=True)
        mixing = np.r_[self.mixing - self.mixing @ steps @ probed.T, probed.T]
        skies = torch.from_numpy(stack.sky).reshape(-1, *self.skies.shape[1:])
        return Information(matrix, null, mixing, torch.cat([self.skies, skies]), complete)


def _gram(first: _Probe, second: _Probe) -> NDArray:
    """tᵀWt between probes."""
    return first.direction @ second.image.T + first.sky @ second.pull.T


def needs_probes(point: Point) -> bool:
    problem = point.problem
    return problem.free_sky is not None or problem.weights is not problem.own_weights


def measure_information(point: Point, accuracy: float = FINE) -> Information:
    prober, layout, probes = _Prober(point, accuracy), point.problem.layout, list[_Probe]()
    if not needs_probes(point):
        return prober.information()
    prober.whiten()
    elsewhere, complete = 1.0, True
    if len(layout) <= FEW:
        prober.probe_along(np.eye(len(layout)), probes)
    else:
        together = np.array([layout.names == name for name in layout.shapes], dtype=float)
        prober.probe_along(together @ prober.root, probes)
        if accuracy < ROUGH:
            elsewhere, complete = prober.search(probes)
    return prober.corrected(probes, elsewhere, complete) if probes else prober.information()


def noise_in_the_sky(point: Point) -> Point:
    """The point with a map of noise alone for its sky, as loud as the residual."""
    problem, free_sky = point.problem, point.problem.free_sky
    assert free_sky is not None
    noise = problem.draw_noise(seed=[0, 0xF17])
    sky, _ = free_sky.solve(point.model, noise, lambda _: SKY_ERROR * free_sky.unknowns, 1.0)
    loudness = (
        point.chi_squared / inner(noise, problem.weights(noise)) * problem.samples / problem.freedom
    )
    return replace(point, sky=sky * loudness**0.5)
