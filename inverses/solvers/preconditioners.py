"""Preconditioners M ≈ A⁻¹ that treat each unknown or each pixel by itself."""

import torch
from torch import Tensor

from inverses.solvers.map_equations import MapEquations
from inverses.solvers.normal import NormalEquations
from inverses.solvers.pixel_blocks import times
from operators.core.base import Operator
from operators.instrument.scalings import Scaling


def _reciprocal(weight: Tensor) -> Tensor:
    return torch.where(weight > 0, 1 / weight, 0)


class Jacobi(Scaling):
    """M = 1/diag(A), for any equations."""

    symbol = "M"

    def __init__(self, equations: NormalEquations) -> None:
        super().__init__(equations.space, _reciprocal(equations.diagonal))


class InverseCoverage(Scaling):
    """qubicsoft's M = 1/(Hᵀ1), for each Stokes parameter. A prior's weight is added to scale."""

    symbol = "M"

    def __init__(self, equations: MapEquations) -> None:
        weight, space = torch.from_numpy(equations.coverage)[:, None], equations.space
        if equations.prior_weights is not None:
            scale = equations.diagonal_of(equations.data_blocks)[:, 0].sum() / weight.sum()
            weight = weight * scale + equations.by_map(equations.prior_weights)
        super().__init__(space, _reciprocal(weight).reshape(*space.shape[:-2], -1, space.shape[-1]))


class BlockJacobi(Operator):
    """M = D⁻¹, where D holds each pixel's block of A over its maps and Stokes parameters."""

    symbol = "M"

    def __init__(self, equations: MapEquations) -> None:
        super().__init__(equations.space)
        self.equations = equations

    def forward(self, residual: Tensor) -> Tensor:
        equations, root = self.equations, self.equations.root.to(residual.dtype)
        return equations.from_pixels(times(root, times(root.mT, equations.by_pixel(residual))))
