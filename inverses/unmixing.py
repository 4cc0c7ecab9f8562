"""The forms of P⁻¹'s work: from the right side of the map-making equation to the maps."""

from collections.abc import Iterable
from functools import cached_property
from typing import ClassVar

import torch
from torch import Tensor, nn

from inverses.filters import KNOTS, WienerFilter, require_polarised
from inverses.solvers.chebyshev import Chebyshev, Polynomial
from inverses.solvers.conjugate_gradient import with_gradient
from inverses.solvers.continuous import preconditioner_of
from inverses.solvers.covariance import PixelCovariance, pixel_covariance
from inverses.solvers.large_scales import Boosted
from inverses.solvers.map_equations import MapEquations
from inverses.solvers.normal import Data, RightSide
from inverses.solvers.solution import Callback, ConvergenceError, Solution, Status
from inverses.solvers.stopping import LEAST_AMPLIFICATION, Stopping
from operators.core.base import Operator


class Unmixing(nn.Module):
    """Its parameters and buffers are what it has learned, which serves other equations too."""

    form: ClassVar[str]
    #: Whether its maps keep only a part of the signal.
    shrinks: ClassVar[bool] = False

    def __init__(self, equations: MapEquations, stopping: Stopping | None = None) -> None:
        super().__init__()
        self.equations, self.stopping = equations, stopping or Stopping()

    @cached_property
    def preconditioner(self) -> Operator:
        plain = preconditioner_of(self.equations)
        return Boosted(plain, self.equations) if self.equations.has_flow else plain

    @cached_property
    def covariance(self) -> PixelCovariance:
        """The noise of the unbiased map."""
        return pixel_covariance(self.equations, self.preconditioner)

    def solve(
        self,
        side: RightSide,
        callback: Callback | None = None,
        precision: torch.dtype | None = None,
    ) -> list[Solution]:
        """The sky on the pixels seen, for each member of the right side's batch."""
        raise NotImplementedError

    def filter(self, projected: Tensor) -> Tensor:
        """The fixed linear map from HᵀW d to the sky, with no check."""
        raise NotImplementedError

    def learn(self, examples: Iterable[tuple[Data, Tensor]]) -> None:
        """From pairs of timelines and true skies on the pixels seen."""
        raise TypeError("the unbiased form needs no true sky: refit it with network['P'].fit(tod)")

    def take_learned(self, state: dict[str, Tensor]) -> None:
        """`load_state_dict`, for a filter that may have another number of terms."""
        for name, tensor in self.state_dict(keep_vars=True).items():
            tensor.data = state[name].detach().clone()


class UnbiasedUnmixing(Unmixing):
    """The solution of the equations, checked: by a `Chebyshev` filter once `fit` has given it
    coefficients, and until then by conjugate gradients with the same preconditioner.
    """

    form = "unbiased"
    lambda_max: Tensor
    amplification: Tensor

    def __init__(self, equations: MapEquations, stopping: Stopping | None = None) -> None:
        super().__init__(equations, stopping)
        self.coefficients = nn.Parameter(torch.zeros(0, dtype=torch.float64), requires_grad=False)
        self.register_buffer("lambda_max", torch.tensor(1.0, dtype=torch.float64))
        self.register_buffer("amplification", torch.tensor(LEAST_AMPLIFICATION).double())

    @property
    def solver(self) -> Chebyshev:
        polynomial = self.coefficients, self.lambda_max.item(), self.amplification.item()
        return Chebyshev(
            self.equations, self.preconditioner, Polynomial(*polynomial), self.stopping
        )

    def fit(self, data: Data) -> None:
        """Fit the coefficients, and their number, to minimise χ² for these timelines."""
        fitted = Chebyshev.fit(self.equations, self.preconditioner, data, self.stopping).polynomial
        self.coefficients.data = fitted.coefficients
        self.lambda_max.fill_(fitted.lambda_max)
        self.amplification.fill_(fitted.amplification)

    def filter(self, projected: Tensor) -> Tensor:
        return self.solver.filter(projected)

    def solve(
        self,
        side: RightSide,
        callback: Callback | None = None,
        precision: torch.dtype | None = None,
    ) -> list[Solution]:
        equations, tracked = self.equations, torch.is_grad_enabled()
        members = side.projected.reshape(-1, *equations.space.shape)
        if tracked and self.coefficients.requires_grad and (terms := len(self.coefficients)):
            # While the coefficients are trained, the output must be theirs alone.
            return [Solution(self.filter(x), Status.UNCHECKED, terms - 1) for x in members]
        solutions = self.solver.solve_batch(side, callback, precision)
        if members.requires_grad:
            for solution, projected in zip(solutions, members, strict=True):
                residual = projected - equations(solution.sky, precision)
                solution.sky = with_gradient(solution.sky, residual, self._solve_for_gradient)
        return solutions

    def _solve_for_gradient(self, gradient: Tensor) -> Tensor:
        solution = self.solver.solve(RightSide(gradient, None))
        if solution.failed:
            raise ConvergenceError(f"the gradient through P⁻¹ {solution}")
        return solution.sky

    def extra_repr(self) -> str:
        if not len(self.coefficients):
            return "no coefficients, so conjugate gradients"
        return f"coefficients=[{', '.join(f'{c:.3g}' for c in self.coefficients.tolist())}]"


class MinimumErrorUnmixing(UnbiasedUnmixing):
    """The unbiased map, then a learned `WienerFilter` on E and B."""

    form, shrinks = "minimum-error", True
    training_variance: Tensor

    def __init__(self, equations: MapEquations, stopping: Stopping | None = None) -> None:
        require_polarised(equations)
        super().__init__(equations, stopping)
        self.log_spectra = nn.Parameter(torch.zeros(2, KNOTS).double(), requires_grad=False)
        self.register_buffer("training_variance", torch.tensor(0.0, dtype=torch.float64))

    @cached_property
    def wiener(self) -> WienerFilter:
        learned = self.log_spectra, self.training_variance
        return WienerFilter(self.equations, self.covariance, *learned)

    def solve(
        self,
        side: RightSide,
        callback: Callback | None = None,
        precision: torch.dtype | None = None,
    ) -> list[Solution]:
        solutions = super().solve(side, callback, precision)
        for solution in solutions:
            solution.unfiltered, solution.sky = solution.sky, self.wiener(solution.sky)
        return solutions

    def learn(self, examples: Iterable[tuple[Data, Tensor]]) -> None:
        skies: list[Tensor] = []
        for data, sky in examples:
            if not skies:
                self.fit(data)
            skies.append(sky)
        self.wiener.learn(skies)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, log_spectra [2×{KNOTS}]"
