"""What every inverse of P shares."""

from functools import cached_property

import torch
from torch import Tensor

from inverses.base import Inverse
from inverses.graph import CoObservationGraph
from inverses.solvers.conjugate import Callback, ConvergenceError, Solution
from inverses.solvers.covariance import PixelCovariance, estimate_covariance
from inverses.solvers.two_level import TwoLevel
from operators.core.base import Operator
from operators.instrument.projection import Projection

# This adds about one per cent to the map's error.
NOISE_SHARE = 0.06


class ProjectionInverse(Inverse):
    """P⁻¹ ≈ before · (HᵀWH)⁻¹ HᵀW · after, for H = after · P · before.

    The inverses ahead of it have mixed and rescaled the noise, and L⁺ has spread one number over
    three, so it weighs its input by afterᵀ W after. In a fused network those inverses cancel
    against `after`, and the timelines go straight to the kernel. Pixels never seen are zero.
    """

    kind = "learnable"
    exact = False
    operator: Projection
    #: For the forms that check their residual.
    tolerance, max_passes = 1e-5, 1000
    #: The error eᵀAe allowed for each pixel of the patch, where noise gives one for each value.
    noise_share = NOISE_SHARE

    def __init__(self, operator: Projection, graph: CoObservationGraph | None = None) -> None:
        super().__init__(operator)
        self.graph = graph or CoObservationGraph([], operator, [])

    def solve(self, timelines: Tensor, callback: Callback | None = None) -> Solution:
        """The sky on the graph's pixels, from one set of timelines in the output space of H."""
        raise NotImplementedError

    def solve_batch(self, timelines: Tensor) -> list[Solution]:
        """`solve` for each set along the first axis."""
        return [self.solve(member) for member in timelines]

    def filter(self, projected: Tensor) -> Tensor:
        """The fixed linear map from HᵀW d to the sky, with no check."""
        raise NotImplementedError

    @cached_property
    def two_level(self) -> TwoLevel:
        return TwoLevel.build(self.graph)

    def precondition(self, residual: Tensor) -> Tensor:
        """M r, for one r or a batch."""
        graph = self.graph
        return graph.from_pixels(self.two_level(graph.by_pixel(residual))) / graph.gain**2

    @cached_property
    def covariance(self) -> PixelCovariance:
        """The noise of the unbiased map."""
        return estimate_covariance(self.graph, self.precondition)

    def stages(self) -> list[Operator]:
        return [*self.graph.after, Solve(self), *self.graph.before]

    def forward(self, values: Tensor) -> Tensor:
        for stage in self.stages():
            values = stage(values)
        return values


class Solve(Operator):
    """The step of P⁻¹ from the detectors' timelines to the maps."""

    kind = "fused"

    def __init__(self, inverse: ProjectionInverse) -> None:
        super().__init__(inverse.graph.observe.output_space, inverse.graph.embedding.output_space)
        self.source = inverse

    def forward(self, values: Tensor) -> Tensor:
        skies = []
        for solution in self.source.solve_batch(values.reshape(-1, *self.input_space.shape)):
            if solution.failed:
                raise ConvergenceError(f"P⁻¹ {solution}")
            skies.append(self.source.graph.embedding(solution.sky.to(values.dtype)))
        return torch.stack(skies).reshape(
            self.input_space.batch_of(values) + self.output_space.shape
        )
