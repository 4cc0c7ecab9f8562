"""The inverse of P, as a member of a chain."""

from typing import Any, ClassVar, cast

import torch
from torch import Tensor

from inverses.base import Inverse, inverts
from inverses.solvers.map_equations import MapEquations
from inverses.solvers.solution import ConvergenceError
from inverses.unmixing import MinimumErrorUnmixing, UnbiasedUnmixing, Unmixing
from operators.core.base import Operator, as_floats
from operators.instrument.projection import Projection


class ProjectionInverse(Inverse):
    """P⁻¹ ≈ before · (HᵀWH)⁻¹ HᵀW · after, for H = after · P · before.

    The inverses ahead of it have mixed and rescaled the noise, and L⁺ has spread one number over
    three, so it weighs its input by afterᵀ W after. In a fused network those inverses cancel
    against `after`, and the timelines go straight to the kernel. Pixels never seen are zero.

    With `to_maps` it leaves `before` out, and gives the maps themselves.
    """

    kind = "learnable"
    exact = False
    operator: Projection
    unmixing_class: ClassVar[type[Unmixing]]

    def __init__(
        self, operator: Projection, unmixing: Unmixing | None = None, to_maps: bool = False
    ) -> None:
        super().__init__(operator)
        self.unmixing = unmixing or self.unmixing_class(MapEquations(operator))
        self.to_maps = to_maps
        if to_maps:
            self.output_space = self.equations.embedding.output_space

    @property
    def equations(self) -> MapEquations:
        return self.unmixing.equations

    def precondition(self, residual: Tensor) -> Tensor:
        """M r, for one r or a batch."""
        return self.unmixing.preconditioner(residual)

    def stages(self) -> list[Operator]:
        term = self.equations.term
        return [*term.after, Solve(self.unmixing), *([] if self.to_maps else term.before)]

    def forward(self, values: Tensor) -> Tensor:
        for stage in self.stages():
            values = stage(values)
        return values

    def extra_repr(self) -> str:
        return self.unmixing.extra_repr()


@inverts(Projection)
class ChebyshevInverse(ProjectionInverse):
    """The default P⁻¹, which gives the unbiased map and checks it."""

    unmixing_class = UnbiasedUnmixing

    def fit(self, timelines: Any) -> None:
        """Fit the filter's coefficients to minimise χ² for these timelines."""
        shaped = as_floats(timelines).reshape(self.equations.observe.output_space.shape)
        cast(UnbiasedUnmixing, self.unmixing).fit(shaped)


class MinimumErrorInverse(ChebyshevInverse):
    """P⁻¹ with a learned filter on E and B."""

    unmixing_class = MinimumErrorUnmixing


class Solve(Operator):
    """The step of P⁻¹ from the detectors' timelines to the maps."""

    kind = "fused"

    def __init__(self, unmixing: Unmixing) -> None:
        equations = unmixing.equations
        super().__init__(equations.observe.output_space, equations.embedding.output_space)
        self.unmixing = unmixing

    def forward(self, values: Tensor) -> Tensor:
        equations, skies = self.unmixing.equations, []
        for solution in self.unmixing.solve(equations.back_project(values), None, values.dtype):
            if solution.failed:
                raise ConvergenceError(f"P⁻¹ {solution}")
            skies.append(equations.embedding(solution.sky.to(values.dtype)))
        batch = self.input_space.batch_of(values)
        return torch.stack(skies).reshape(batch + self.output_space.shape)
