"""The baseline: preconditioned conjugate gradients, run as qubicsoft runs it."""

import torch
from torch import Tensor

from inverses.solvers.conjugate_gradient import Iteration, LinearMap, solve_until
from inverses.solvers.solution import Callback, Solution, Status


@torch.no_grad()
def pcg(
    normal: LinearMap,
    projected: Tensor,
    precondition: LinearMap | None = None,
    tolerance: float = 1e-5,
    max_passes: int = 300,
    callback: Callback | None = None,
    passes_per_step: int = 1,
) -> Solution:
    """Solve A x = b from zero until |b − A x| < tolerance · |b|.

    If the tolerance is not met, the status says so and the sky is the best finite iterate: the
    last that rounding has not led astray. The passes are in the precision of `projected`, and
    the sums in float64.
    """
    size = torch.linalg.vector_norm(projected, dtype=torch.float64).item()
    # Below this, the residual that the steps carry along no longer describes the iterate.
    floor = torch.finfo(getattr(normal, "precision", None) or projected.dtype).eps

    def in_precision(function: LinearMap) -> LinearMap:
        def call(vector: Tensor) -> Tensor:
            scale = vector.abs().max().item() or 1.0
            return function((vector / scale).to(projected.dtype)).double() * scale

        return call

    solution = Solution(torch.zeros_like(projected), Status.STALLED, 0)
    sound = solution.sky

    def stop(run: Iteration) -> bool:
        nonlocal sound
        residual = run.residual.norm().item() / size if size else 0.0
        solution.sky = run.solution.to(projected.dtype)
        solution.passes = len(run.alphas) * passes_per_step
        solution.history.append(residual)
        sound = sound if solution.astray else solution.sky
        if callback and run.alphas:
            callback(solution)
        if residual < max(tolerance, floor):
            solution.status = Status.CONVERGED if tolerance >= floor or not size else Status.STALLED
            return True
        if solution.passes >= max_passes:
            solution.status = Status.MAX_PASSES
        return solution.passes >= max_passes

    precondition = in_precision(precondition or torch.clone)
    solve_until(in_precision(normal), precondition, projected.double(), stop)
    solution.sky = sound
    return solution
