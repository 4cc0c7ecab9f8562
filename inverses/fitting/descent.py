"""Gauss–Newton steps down χ², within the bounds and across the degeneracies."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from inverses.fitting.fisher import (
    ROUGH,
    FisherMatrix,
    measure_fisher,
    needs_probes,
)
from inverses.fitting.null_space import leaving_alone, solve_across
from inverses.fitting.problem import Point

MAX_STEPS = 50
HALVINGS = 12
# A blind fit's sky may leave unsolved this fraction of the χ² that a step is expected to gain.
SLACK = 1e-3

#: Called after each step with its number and the reduced χ².
Progress = Callable[[int, float], None]


class Descent(NamedTuple):
    point: Point
    converged: bool
    steps: int
    gain: float  # in χ², over the noise level


def posterior_solve(
    point: Point, matrix: NDArray, null: NDArray, right: NDArray, pinned: NDArray
) -> NDArray:
    """(F + priors)⁻¹ right, with the `pinned` values and the degeneracies held still.

    Along a degeneracy it is the mean relative change that is held, such as the mean of the gains.
    """
    layout = point.problem.layout
    precision = layout.prior_terms(point.vector)[1] ** 2
    free = leaving_alone(null, layout.has_prior | pinned, point.sensitivity)
    units = layout.scales(point.vector) * layout.scales(layout.start)
    held = np.c_[free / units[:, None], np.arange(len(layout))[:, None] == np.flatnonzero(pinned)]
    scale = np.sqrt(point.sensitivity**2 + precision)
    return solve_across(matrix + np.diag(precision), held, scale, right)


def _step(point: Point, matrix: NDArray, null: NDArray, score: NDArray) -> tuple[NDArray, float]:
    """The step within the bounds, and the χ² that it should gain."""
    layout, vector = point.problem.layout, point.vector
    misses, slopes = layout.prior_terms(vector)
    score, least, most = score + misses * slopes, layout.lower - vector, layout.upper - vector
    pinned = ((least >= 0) & (score < 0)) | ((most <= 0) & (score > 0))
    step = np.zeros(len(layout))
    while True:
        step *= pinned
        right = score - matrix @ step - slopes**2 * step
        step += posterior_solve(point, matrix, null, right[:, None], pinned)[:, 0] * ~pinned
        outside, step = (step < least) | (step > most), step.clip(least, most)
        if not outside.any():
            return step, abs(step @ (2 * score - matrix @ step - slopes**2 * step))
        pinned |= outside


def _search_line(point: Point, fisher: FisherMatrix, step: NDArray, gain: float) -> Point | None:
    """The first of the step and its halves that lowers the cost, within the cost's own error."""
    problem = point.problem
    rounding = 1e-6 * (problem.power * point.noise_level) ** 0.5
    for fraction in 0.5 ** np.arange(HALVINGS):
        vector = (point.vector + fraction * step).clip(problem.layout.lower, problem.layout.upper)
        guess = point.sky + fisher.sky_change(fraction * step) if problem.free_sky else None
        trial = problem.at(vector, guess, SLACK * fraction * gain)
        # A sky that could not be solved as well as was asked excuses no more than that.
        asked = problem.allowed_unsolved(point.noise_level, SLACK * fraction * gain)
        if trial.cost <= point.cost + min(trial.unsolved, asked) + rounding:
            return trial
    return None


def _secant_update(matrix: NDArray, step: NDArray, fall: NDArray) -> NDArray:
    """BFGS: make the matrix agree with the `fall` of the score, if that is of a likely size."""
    expected = matrix @ step
    if not 0 < 0.02 * (step @ expected) < step @ fall < 5 * (step @ expected):
        return matrix
    pair = np.array([fall, expected])
    return matrix + (pair.T * [1 / (step @ fall), -1 / (step @ expected)]) @ pair


def descend(
    point: Point,
    fisher: FisherMatrix,
    tolerance: float,
    progress: Progress | None,
    steps: int = MAX_STEPS,
) -> Descent:
    """Go on until a step is expected to gain less than `tolerance` in χ², and take that one too.

    Where F takes solves to measure, it is rescaled and updated from step to step instead, unless
    it has just misled the fit.
    """
    start, matrix, score = point.cost, fisher.matrix, fisher.score(point)
    converged = False
    for count in range(1, steps + 1):
        step, gain = _step(point, matrix, fisher.null, score)
        converged = gain < tolerance * point.noise_level
        if (trial := _search_line(point, fisher, step, gain)) is None:
            break
        point, previous = trial, point
        if progress:
            progress(count, point.chi_squared / point.problem.freedom)
        if converged:
            break
        misled = previous.cost - point.cost < gain / 4 - 10 * point.noise_level - point.unsolved
        if misled or not needs_probes(point):
            fisher = measure_fisher(point, ROUGH)
            matrix, score = fisher.matrix, fisher.score(point)
            continue
        growth = point.sensitivity / previous.sensitivity
        score, previous_score = fisher.score(point), score
        matrix = _secant_update(
            matrix * growth * growth[:, None],
            point.vector - previous.vector,
            previous_score - score,
        )
    return Descent(point, converged, count, (start - point.cost) / point.noise_level)
