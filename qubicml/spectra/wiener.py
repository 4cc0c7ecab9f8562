"""The exact Wiener filter of E and B: the map-making equations with a Gaussian prior."""

from functools import cached_property

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from inverses.solvers.conjugate_gradient import Iteration, solve_until
from inverses.solvers.solution import ConvergenceError
from qubicml.spectra.blocks import BlockFilter, PatchModes
from qubicml.spectra.response import Response

# A solve ends when its χ² is within this of the least, for each member.
TOLERANCE, MOST_PASSES = 2.0, 500


def matrix_power(matrices: NDArray, power: float) -> NDArray:
    """Of symmetric matrices, with their null directions left at zero."""
    sizes, axes = np.linalg.eigh(matrices)
    scaled = np.power(sizes, power, out=0 * sizes, where=sizes > 1e-12 * sizes[..., -1:].clip(0))
    return axes * scaled[..., None, :] @ axes.mT


class WienerSolver:
    """z = HᵀC⁻¹d = (1 + A S)⁻¹ b, with C = N + H S Hᵀ and b = HᵀN⁻¹d. The Wiener map is S z.

    Vectors are a_ℓm about the patch's centre, as (member, EB, field, coefficient).
    """

    def __init__(
        self, response: Response, modes: PatchModes, mixing: NDArray, spectra: NDArray
    ) -> None:
        self.response, self.modes, self.mixing, self.spectra = response, modes, mixing, spectra
        self.harmonics, self.approximate = response.harmonics, BlockFilter(modes, spectra)

    @cached_property
    def root(self) -> NDArray:
        return matrix_power(self.spectra, 0.5)

    def times(self, matrices: NDArray, alm: NDArray) -> NDArray:
        """Matrices (EB, ℓ, field, field) on each member."""
        return np.array([self.harmonics.mix(matrices, x.swapaxes(0, 1)) for x in alm]).swapaxes(
            1, 2
        )

    def white(self, generator: np.random.Generator) -> NDArray:
        """One member with C_ℓ = 1."""
        fields = self.modes.fields
        return self.harmonics.white_alm(2 * fields, generator).reshape(1, 2, fields, -1)

    def weighted(self, alm: NDArray) -> NDArray:
        """A x, in one pass over the samples."""
        return self.modes.to_centre(self.response(self.mixing, self.modes.to_galactic(alm)))

    def __call__(self, side: NDArray) -> NDArray:
        """z, by conjugate gradients on (1 + √S A √S) y = √S b."""
        # With m > 0 counted twice, the plain dot product is that of the maps.
        metric = np.sqrt(np.where(self.harmonics.m, 2.0, 1.0))
        filtered, image = side.copy(), 0 * side

        def packed(alm: NDArray) -> Tensor:
            scaled = np.ascontiguousarray(self.times(self.root, alm) * metric)
            return torch.view_as_real(torch.from_numpy(scaled))

        def unpacked(vector: Tensor) -> NDArray:
            return self.times(self.root, torch.view_as_complex(vector).numpy() / metric)

        def normal(vector: Tensor) -> Tensor:
            image[:] = self.weighted(unpacked(vector))
            return vector + packed(image)

        def stop(run: Iteration) -> bool:
            if run.alphas:
                filtered[:] -= run.alphas[-1] * image
            if len(run.alphas) > MOST_PASSES:
                raise ConvergenceError(
                    f"the Wiener filter did not converge in {MOST_PASSES} passes"
                )
            return run.rhos[-1] < TOLERANCE * len(side)

        run = solve_until(
            normal, lambda x: x - packed(self.approximate(unpacked(x))), packed(side), stop
        )
        if run.stalled:
            raise ConvergenceError("rounding stopped the Wiener filter: the noise is too low")
        # The preconditioner's next step needs no pass, and removes most of the error left.
        return filtered - self.approximate(unpacked(run.residual))
