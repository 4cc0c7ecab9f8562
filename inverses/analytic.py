"""Inverses in closed form."""

import torch
from torch import Tensor

from inverses.base import Inverse, inverts
from operators.core.base import Operator
from operators.instrument.mixing import Mixing
from operators.instrument.polarisation import HalfWavePlate, Polariser
from operators.instrument.regrouping import BandSum, Embedding, SubBands, mix_bands
from operators.instrument.scalings import Scaling


def _reciprocal(values: Tensor) -> Tensor:
    """1/x, and zero where x is zero."""
    return (values != 0) / torch.where(values != 0, values, 1)


@inverts(Scaling)
class ScalingInverse(Inverse):
    """x = y / factor, for U, T, A, F, D and I. Exact unless a factor is zero, which gives 0."""

    operator: Scaling

    @property
    def exact(self) -> bool:  # type: ignore[override]
        return bool(self.operator.factor.all())

    def forward(self, values: Tensor) -> Tensor:
        return values * _reciprocal(self.operator.factor.double()).to(values.dtype)


@inverts(HalfWavePlate)
class HalfWavePlateInverse(Inverse):
    """Hw⁻¹ = Hwᵀ, the turn by −4φ."""

    def forward(self, values: Tensor) -> Tensor:
        return self.operator.adjoint(values)


@inverts(Polariser)
class PolariserPseudoInverse(Inverse):
    """L⁺ = Lᵀ (L Lᵀ)⁻¹, the smallest (I, Q″, U″) that gives the power measured.

    L L⁺ = 1, but L keeps one number of three: only many angles together restore Q and U.
    """

    operator: Polariser

    def _squared_length(self) -> Tensor:
        return self.operator.row(torch.float64).square().sum(-3)

    @property
    def exact(self) -> bool:  # type: ignore[override]
        return self.output_space.stokes == "I" and self.is_undone_by(self.operator)

    def is_undone_by(self, following: Operator) -> bool:
        return following is self.operator and bool(self._squared_length().all())

    def forward(self, values: Tensor) -> Tensor:
        return self.operator.adjoint(values * _reciprocal(self._squared_length()).to(values.dtype))


@inverts(BandSum)
class BandSumPseudoInverse(Inverse):
    """Share a focal plane's power equally between its sub-bands; P⁻¹ does the unmixing."""

    operator: BandSum
    exact = False

    def is_undone_by(self, following: Operator) -> bool:
        return following is self.operator

    def forward(self, values: Tensor) -> Tensor:
        return self.operator.adjoint(values) / self.operator.copies


@inverts(SubBands, Embedding)
class SpreadPseudoInverse(Inverse):
    """For S and E: the maps that best fit the sub-bands, or the values on the listed pixels."""

    exact = False

    def undoes(self, previous: Operator) -> bool:
        return previous is self.operator

    def forward(self, values: Tensor) -> Tensor:
        if isinstance(self.operator, SubBands):
            return mix_bands(torch.linalg.pinv(self.operator.mixing), values)
        return self.operator.adjoint(values)


@inverts(Mixing)
class MixingPseudoInverse(Inverse):
    """The components that best fit the channels in each pixel, with equal weights."""

    operator: Mixing
    exact = False

    def undoes(self, previous: Operator) -> bool:
        matrix = self.operator.matrix
        return previous is self.operator and bool(
            (torch.linalg.matrix_rank(matrix) == matrix.shape[-1]).all()
        )

    def forward(self, values: Tensor) -> Tensor:
        return self.operator.by_region(torch.linalg.pinv(self.operator.matrix), values)
