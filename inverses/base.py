"""The contract of an inverse, and how it is paired with its operator."""

from collections.abc import Callable, Mapping
from itertools import chain
from typing import Any, TypeVar

from torch import Tensor

from operators.core.base import Operator, View

Paired = TypeVar("Paired", bound=Callable[..., Operator])


class Inverse(View):
    """Goes from `operator`'s output back to its input, and shares its parameters.

    `kind` is "analytic", "dynamic" (a formula with a physical parameter) or "learnable". An `exact`
    inverse undoes its operator from both sides, so the two cancel when they meet in a chain.
    """

    kind = "analytic"
    exact = True

    def __init__(self, operator: Any) -> None:
        super().__init__(operator, reverse=True)

    def inverse(self, **options: Any) -> Operator:
        return self.operator

    def undoes(self, previous: Operator) -> bool:
        return self.exact and previous is self.operator

    def is_undone_by(self, following: Operator) -> bool:
        return self.exact and following is self.operator

    def own_state(self) -> dict[str, Tensor]:
        """Its parameters and buffers, without those of the operators that it refers to."""
        tensors = chain(self.named_parameters(), self.named_buffers())
        return {name: x for name, x in tensors if not name.startswith(("operator.", "graph."))}

    def load_own_state(self, state: Mapping[str, Tensor]) -> None:
        for name, tensor in self.own_state().items():
            tensor.data = state[name].detach().clone()

    @property
    def label(self) -> str:
        return f"{self.operator.label}⁻¹"

    def columns(self) -> tuple[str, ...]:
        label, name, kind, *rest = super().columns()
        return label, name, f"{kind}, {'exact' if self.exact else 'approximate'}", *rest


def inverts(*operator_classes: type[Operator]) -> Callable[[Paired], Paired]:
    """Mark a class as the inverse that `operator.inverse()` gives for these operators."""

    def pair(inverse_class: Paired) -> Paired:
        for operator_class in operator_classes:
            operator_class.inverse_class = inverse_class
        return inverse_class

    return pair
