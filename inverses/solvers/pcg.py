"""The baseline: preconditioned conjugate gradients, run as qubicsoft runs it."""

import torch
from torch import Tensor

from inverses.solvers.conjugate import Callback, LinearMap, Solution, Status, conjugate_gradients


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
    floor = torch.finfo(getattr(normal, "precision", projected.dtype)).eps

    def in_precision(function: LinearMap) -> LinearMap:
        def call(vector: Tensor) -> Tensor:
            scale = vector.abs().max().item() or 1.0
            return function((vector / scale).to(projected.dtype)).double() * scale

        return call

    start = torch.zeros_like(projected, dtype=torch.float64)
    steps = conjugate_gradients(
        in_precision(normal), in_precision(precondition or torch.clone), start, projected.double()
    )
    solution = Solution(start.to(projected.dtype), Status.STALLED, 0)
    sound = solution.sky
    for count, step in enumerate(steps):
        residual = step.residual.norm().item() / size if size else 0.0
        solution.sky, solution.passes = step.solution.to(projected.dtype), count * passes_per_step
        solution.history.append(residual)
        sound = sound if solution.astray else solution.sky
        if callback and count:
            callback(solution)
        if residual < max(tolerance, floor):
            solution.status = Status.CONVERGED if tolerance >= floor or not size else Status.STALLED
            break
        if solution.passes >= max_passes:
            solution.status = Status.MAX_PASSES
            break
    solution.sky = sound
    return solution
