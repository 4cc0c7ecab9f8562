"""The contract of an inverse, and how it is paired with its operator."""

from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any, TypeVar

import torch
from torch import Tensor

from operators.core.base import Operator, View
from operators.core.checks import MISMATCH, is_built_in, mismatch, random_values

Paired = TypeVar("Paired", bound=Callable[..., Operator])


class Inverse(View):
    """Goes from `operator`'s output back to its input, and shares its parameters.

    `kind` is "analytic", "dynamic" (a formula with a physical parameter) or "learnable". An `exact`
    inverse undoes its operator from both sides, so the two cancel when they meet in a chain. That
    claim is tried on random values first, unless both are built in.
    """

    kind = "analytic"
    exact = True

    def __init__(self, operator: Any) -> None:
        super().__init__(operator, reverse=True)

    def inverse(self, **options: Any) -> Operator:
        return self.operator

    @cached_property
    def _round_trip_error(self) -> float:
        if is_built_in(self) and is_built_in(self.operator):
            return 0.0
        x, y = random_values(self.output_space), random_values(self.input_space)
        with torch.no_grad():
            return max(mismatch(self(self.operator(x)), x), mismatch(self.operator(self(y)), y))

    def cancels(self) -> bool:
        """`exact`, which is refused if it is not true."""
        if self.exact and self._round_trip_error > MISMATCH:
            raise ValueError(
                f"{type(self).__name__} is marked exact, but after {type(self.operator).__name__} "
                f"it leaves an error of {self._round_trip_error:.1e} of the input: mend it, or set "
                "exact = False"
            )
        return self.exact

    def undoes(self, previous: Operator) -> bool:
        return previous is self.operator and self.cancels()

    def is_undone_by(self, following: Operator) -> bool:
        return following is self.operator and self.cancels()

    def own_state(self) -> dict[str, Tensor]:
        """Its parameters and buffers, without those of the operator that it refers to."""
        tensors = self.state_dict(keep_vars=True).items()
        return {name: x for name, x in tensors if not name.startswith("operator.")}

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
