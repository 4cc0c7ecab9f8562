"""Skies whose monopole is so bright that a relative tolerance would end the solve too soon."""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from inverses.solvers.map_equations import MapEquations
from inverses.solvers.normal import Data, RightSide, reader
from inverses.solvers.solution import Solution

BRIGHT = 10  # times the scatter of I on the patch


def solve_about_monopole(
    equations: MapEquations,
    solve: Callable[[RightSide], list[Solution]],
    data: Data,
    side: RightSide | None = None,
) -> list[Solution]:
    """`solve` for the data's right `side`. Where that shows a bright monopole x₀, it gives instead
    x₀ plus the solution for d − H x₀, in which float32 and the tolerance go to the rest of the sky.
    """
    solutions = solve(side or equations.back_project(data))
    monopoles = torch.stack([_bright_monopole(equations, x) for x in solutions])
    if not monopoles.any():
        return solutions
    read = reader(data, equations.chunks)

    def remainder(number: int) -> Tensor:
        term, values = equations.chunks.terms[number](), read(number)
        seen = term.observe(equations.part_for(term, monopoles).double())
        return (values.reshape(seen.shape) - seen).to(values.dtype)

    projected, power = equations.back_project(remainder)
    if equations.prior_weights is not None and equations.prior_mean is not None:
        pull = equations.prior_weights * monopoles
        excess = (pull * (monopoles - 2 * equations.prior_mean)).flatten(1).sum(1)
        projected, power = projected - pull, power + excess.numpy()
    rows = zip(solutions, solve(RightSide(projected, power)), monopoles, strict=True)
    return [_raised(rest, x, first.passes) if x.any() else first for first, rest, x in rows]


def _bright_monopole(equations: MapEquations, solution: Solution) -> Tensor:
    """As a sky, which is zero unless it is bright."""
    sky = (solution.sky if solution.unfiltered is None else solution.unfiltered).detach()
    monopole = torch.zeros(sky.shape, dtype=torch.float64)
    for number, patch in enumerate(equations.patch):
        values = equations.by_map(sky)[number, 0, patch]
        if len(values) > 1 and not solution.failed and values.mean().abs() > BRIGHT * values.std():
            equations.by_map(monopole)[number, 0] = values.mean()
    return monopole


def _raised(solution: Solution, monopole: Tensor, passes: int) -> Solution:
    unfiltered = None if solution.unfiltered is None else solution.unfiltered + monopole
    sky = solution.sky + monopole
    return replace(solution, sky=sky, unfiltered=unfiltered, passes=solution.passes + passes)
