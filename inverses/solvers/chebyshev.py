"""A fitted Chebyshev filter on the graph of co-observed pixels, which checks its result."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple, Self

import numpy as np
import torch
from numpy.polynomial import chebyshev
from numpy.typing import NDArray
from torch import Tensor

from inverses.solvers.conjugate_gradient import Iteration, LinearMap, iterate, together
from inverses.solvers.normal import Data, NormalEquations
from inverses.solvers.solver import ConjugateGradient
from inverses.solvers.stopping import LEAST_AMPLIFICATION, Monitor, Stopping

MAX_TERMS = 18
# In the fit, the weight of the whole spectrum, relative to the residual that the filter leaves.
SPREAD_WEIGHT = 1.0
# The check's own M r gives one more step, of this over λ. Any below two lowers every mode's error.
LAST_STEP, USUAL_LAMBDA_MAX = 1.4, 2.0


class Polynomial(NamedTuple):
    """The c_m and λ of a filter, and the eᵀAe over rᵀMr that its fit showed."""

    coefficients: Tensor
    lambda_max: float = 1.0
    amplification: float = LEAST_AMPLIFICATION


class Chebyshev(ConjugateGradient):
    """x = Σ c_m T_m(2MA/λ − 1) M b, with M ≈ A⁻¹.

    Each term costs one pass, and together they give the residual. If that does not satisfy
    `stopping`, the terms are weighted afresh, and then conjugate gradients go on. With no
    coefficients, conjugate gradients do it all.
    """

    def __init__(
        self,
        equations: NormalEquations,
        preconditioner: LinearMap,
        polynomial: Polynomial,
        stopping: Stopping | None = None,
    ) -> None:
        super().__init__(equations, preconditioner, stopping)
        self.polynomial, self.amplification = polynomial, polynomial.amplification
        if len(polynomial.coefficients):
            self.step = LAST_STEP / polynomial.lambda_max

    @classmethod
    @torch.no_grad()
    def fit(
        cls,
        equations: NormalEquations,
        preconditioner: LinearMap,
        data: Data,
        stopping: Stopping | None = None,
    ) -> Self:
        """The filter with the least χ² for data like these, and as many terms as they need."""
        stopping = stopping or Stopping()
        brief = replace(stopping, max_passes=min(MAX_TERMS, stopping.max_passes))
        (monitor,), normal = ConjugateGradient(equations, preconditioner, brief).monitors(data)
        monitor.step = LAST_STEP / USUAL_LAMBDA_MAX
        run = Iteration(monitor.solution.sky, monitor.projected, monitor)
        iterate(normal, preconditioner, run)
        polynomial = Polynomial(torch.zeros(0, dtype=torch.float64))
        if steps := len(run.rhos) - 1:
            fitted = _fit_to_steps(np.array(run.alphas[:steps]), np.array(run.rhos))
            polynomial = Polynomial(*fitted, run.amplification())
        return cls(equations, preconditioner, polynomial, stopping)

    def _terms(
        self, normal: LinearMap, projected: Tensor, with_last_image: bool
    ) -> Iterator[tuple[Tensor, Tensor | None]]:
        """Each T_m(2MA/λ − 1) M b, and its product with A."""
        previous, term = None, self.preconditioner(projected)
        for remaining in reversed(range(len(self.polynomial.coefficients))):
            image = normal(term) if remaining or with_last_image else None
            yield term, image
            if remaining and image is not None:
                turned = self.preconditioner(image) * (2 / self.polynomial.lambda_max) - term
                previous, term = term, turned if previous is None else 2 * turned - previous

    def filter(self, projected: Tensor) -> Tensor:
        """The fixed, symmetric map from b to x, with no check. With no coefficients it is M."""
        if not len(coefficients := self.polynomial.coefficients):
            return self.preconditioner(projected)
        terms = self._terms(self.equations, projected, with_last_image=False)
        pairs = zip(coefficients, terms, strict=True)
        return sum((c * term for c, (term, _) in pairs), torch.zeros_like(projected))

    def _approach(self, normal: LinearMap, monitors: list[Monitor]) -> list[tuple[Tensor, Tensor]]:
        coefficients = self.polynomial.coefficients.double()
        if not 0 < len(coefficients) <= self.stopping.max_passes:
            return super()._approach(normal, monitors)
        projected = torch.stack([monitor.projected for monitor in monitors])
        terms, images = projected.new_empty(
            2, len(monitors), len(coefficients), *projected.shape[1:]
        )
        skies = torch.zeros_like(projected)
        for order, (term, image) in enumerate(self._terms(normal, projected, True)):
            terms[:, order], images[:, order] = term, image
            skies = skies.add(term, alpha=coefficients[order].item())
            for monitor, sky in zip(monitors, skies, strict=True):
                monitor.count_pass(sky)

        def combine(member: int, weights: Tensor) -> tuple[Tensor, Tensor]:
            sky, image = (torch.tensordot(weights, x[member], 1) for x in (terms, images))
            return sky, projected[member] - image

        starts = [combine(member, coefficients) for member in range(len(monitors))]
        checks = together(self.preconditioner, [residual for _, residual in starts])
        for member, (monitor, check) in enumerate(zip(monitors, checks, strict=True)):
            monitor.start(terms[member, 0])
            Iteration(*starts[member], monitor).turn(check)
            if monitor.solution.failed:
                best = _best_weights(terms[member], images[member], projected[member])
                starts[member] = combine(member, best)
        return starts


def _best_weights(terms: Tensor, images: Tensor, projected: Tensor) -> Tensor:
    """Those of the least χ² that the terms allow."""
    terms, images = terms.flatten(1), images.flatten(1)
    products = terms @ images.T
    scale = products.diagonal().clamp(min=np.finfo(float).tiny).rsqrt()
    inverse = torch.linalg.pinv(scale * products * scale[:, None], rtol=1e-7, hermitian=True)
    return scale * (inverse @ (scale * (terms @ projected.flatten())))


def _fit_to_steps(alphas: NDArray, rhos: NDArray) -> tuple[Tensor, float]:
    """The c_m and λ, from each α and rᵀMr of a run of conjugate gradients.

    The run tridiagonalises MA, and so shows where the timelines lie in its spectrum. The c_m give
    the least χ² there. The run's own polynomial would too, but it can be wild between eigenvalues,
    so a little weight is spread over the whole range.
    """
    betas = (rhos[1:] / rhos[:-1])[:-1]
    lanczos = np.diag(1 / alphas + np.r_[0, betas / alphas[:-1]])
    eigenvalues, vectors = np.linalg.eigh(lanczos + np.diag(np.sqrt(betas) / alphas[:-1], k=-1))
    lambda_max, count = 1.05 * eigenvalues[-1], 4 * MAX_TERMS
    points = np.r_[eigenvalues, lambda_max * (chebyshev.chebpts1(count) + 1) / 2]
    spread = np.full(count, SPREAD_WEIGHT * rhos[-1] / rhos[0] / count)
    weights = np.sqrt(np.r_[vectors[0] ** 2 / eigenvalues.clip(1e-12), spread])
    design = (
        chebyshev.chebvander(2 * points / lambda_max - 1, len(alphas) - 1)
        * (points * weights)[:, None]
    )
    return torch.from_numpy(np.linalg.lstsq(design, weights)[0]), lambda_max
