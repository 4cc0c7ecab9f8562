"""Inverses of the identity, of a multiple and of a block diagonal."""

from typing import Any

from torch import Tensor

from inverses.base import Inverse, inverts
from operators.core.base import Operator
from operators.core.blocks import BlockDiagonal, Identity, Multiple
from operators.core.sequential import Sequential


@inverts(Identity)
class IdentityInverse(Inverse):
    """x = y."""

    def forward(self, values: Tensor) -> Tensor:
        return values


@inverts(Multiple)
class MultipleInverse(Inverse):
    """x = y / factor."""

    operator: Multiple

    def __init__(self, operator: Multiple) -> None:
        if operator.factor == 0:
            raise ValueError("an operator that is multiplied by zero has no inverse")
        super().__init__(operator)

    def forward(self, values: Tensor) -> Tensor:
        return values / self.operator.factor


@inverts(BlockDiagonal)
class BlockDiagonalInverse(Inverse):
    """diag(A, B)⁻¹ = diag(A⁻¹, B⁻¹), exact if each of those is. Every block gets the `options`."""

    def __init__(self, operator: BlockDiagonal, **options: Any) -> None:
        super().__init__(operator)
        self.blocks = BlockDiagonal(*(block.inverse(**options) for block in operator))

    @property
    def exact(self) -> bool:  # type: ignore[override]
        return all(getattr(member, "exact", False) for x in self.blocks for member in Sequential(x))

    def forward(self, values: Tensor) -> Tensor:
        return self.blocks(values)

    def adjoint(self, values: Tensor) -> Tensor:
        return self.blocks.adjoint(values)

    def stages(self) -> list[Operator]:
        return [self.blocks]
