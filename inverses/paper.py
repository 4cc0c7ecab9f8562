"""The paper's inverse of P: a `ChebConv` of order 3 (Kardum 2025, equation 10)."""

from collections.abc import Iterable
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch_geometric.nn import ChebConv

from inverses.explicit import grounded_edges
from inverses.projection import ProjectionInverse
from inverses.solvers.map_equations import MapEquations
from inverses.solvers.normal import Data, RightSide
from inverses.solvers.pixel_blocks import times
from inverses.solvers.solution import Callback, Solution, Status
from inverses.solvers.stopping import Stopping
from inverses.unmixing import Unmixing

ORDER = 3


class KernelChebConv(ChebConv):
    """`ChebConv` that takes, in place of edges, a function which applies the scaled Laplacian."""

    def __norm__(self, edge_index: Any, *arguments: Any, **options: Any) -> tuple[Any, Any]:
        if callable(edge_index):
            return edge_index, None
        return super().__norm__(edge_index, *arguments, **options)

    def propagate(self, edge_index: Any, **inputs: Any) -> Tensor:
        if callable(edge_index):
            return edge_index(inputs["x"])
        return super().propagate(edge_index, **inputs)


class PaperUnmixing(Unmixing):
    """x = R Σ_{m ≤ 3} c_m T_m(2RᵀAR/λ − 1) Rᵀ b, with one set of c_m for I and one for Q and U.

    Three passes cannot unmix the peaks, and the result is not checked. Untrained, it is D⁻¹ b.
    With `explicit`, messages go along the graph's edges instead of through the kernel.
    """

    form, shrinks = "paper", True

    def __init__(
        self, equations: MapEquations, stopping: Stopping | None = None, explicit: bool = False
    ) -> None:
        super().__init__(equations, stopping)
        self.explicit = explicit
        #: No eigenvalue of RᵀAR exceeds the number of pixels that one sample reads.
        self.lambda_max = float(equations.pixels_per_sample)
        with torch.random.fork_rng(devices=[]):
            self.convolution = KernelChebConv(1, 2, K=ORDER + 1, normalization=None, bias=False)
        self.convolution.double().requires_grad_(False)
        self._set(torch.eye(ORDER + 1)[:, :1].expand(-1, 2))

    def _set(self, coefficients: Tensor) -> None:
        for layer, pair in zip(self.convolution.lins, coefficients, strict=True):
            layer.weight.data.copy_(pair[:, None])

    @cached_property
    def edges(self) -> tuple[Tensor, Tensor]:
        return grounded_edges(self.equations)

    def _turn(self, root: Tensor, sky: Tensor) -> Tensor:
        return self.equations.from_pixels(times(root, self.equations.by_pixel(sky)))

    def _laplacian(self, nodes: Tensor) -> Tensor:
        root, sky = self.equations.root, nodes.reshape(self.equations.space.shape)
        image = self._turn(root.mT, self.equations(self._turn(root, sky)))
        return 2 / self.lambda_max * image.reshape(nodes.shape) - nodes

    def filter(self, projected: Tensor) -> Tensor:
        nodes = self._turn(self.equations.root.mT, projected).reshape(-1, 1)
        if self.explicit:
            grounded = torch.cat([nodes, nodes.new_zeros(1, 1)])
            channels = self.convolution(grounded, *self.edges, lambda_max=self.lambda_max)[:-1]
        else:
            channels = self.convolution(nodes, self._laplacian)
        for_i, for_qu = self._turn(self.equations.root, channels.T.reshape(2, *projected.shape))
        return torch.cat([for_i[..., :1, :], for_qu[..., 1:, :]], dim=-2)

    def solve(
        self, side: RightSide, callback: Callback | None = None, precision: Any = None
    ) -> list[Solution]:
        members = side.projected.reshape(-1, *self.equations.space.shape)
        return [Solution(self.filter(member), Status.UNCHECKED, ORDER) for member in members]

    @torch.no_grad()
    def learn(self, examples: Iterable[tuple[Data, Tensor]]) -> None:
        """Least squares on the patch, from timelines and true skies on the pixels seen."""
        equations, columns, targets = self.equations, [], []
        for timelines, sky in examples:
            projected, terms = equations.back_project(timelines)[0], []
            for unit in torch.eye(ORDER + 1):
                self._set(unit[:, None].expand(-1, 2))
                terms.append(equations.by_map(self.filter(projected)).mT[equations.patch])
            columns.append(torch.stack(terms, dim=-1))
            targets.append(equations.by_map(sky).mT[equations.patch])
        design, target = torch.cat(columns), torch.cat(targets)
        parts = slice(0, 1), slice(1, 3) if target.shape[1] > 1 else slice(0, 1)
        fits = [
            torch.linalg.lstsq(design[:, p].flatten(0, 1), target[:, p].reshape(-1, 1))
            for p in parts
        ]
        self._set(torch.cat([fit.solution for fit in fits], dim=1))

    def extra_repr(self) -> str:
        channels = torch.cat([layer.weight for layer in self.convolution.lins], dim=1).tolist()
        lists = (", ".join(f"{c:.3g}" for c in channel) for channel in channels)
        return "ChebConv, I=[{}], QU=[{}]".format(*lists)


class PaperInverse(ProjectionInverse):
    """P⁻¹ by the paper's filter."""

    unmixing_class = PaperUnmixing
