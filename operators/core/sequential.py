"""Chains of operators."""

from __future__ import annotations

from itertools import pairwise
from typing import overload

from torch import Tensor

from operators.core.base import ARITHMETIC, Compound, Operator, in_turn
from operators.core.plans import PlanKeeper
from operators.core.spaces import require_same


class Sequential(Compound):
    """Operators applied in the order given, so `Sequential(U, T, A)` is `A @ T @ U`.

    Neighbours are fused into compiled kernels when the chain is first applied, and again after a
    module is swapped or a constant changes. Index it by position, slice or symbol.
    """

    fused: bool

    def __init__(self, *operators: Operator, fused: bool = True) -> None:
        self.check_members(operators)
        members: list[Operator] = []
        for operator in operators:
            if isinstance(operator, Sequential) and operator.fused == fused:
                members.extend(operator)
            else:
                members.append(operator)
        for first, second in pairwise(members):
            gives, takes = f"{first.label} gives", f"{second.label} takes"
            require_same(first.output_space, second.input_space, gives, takes)
        super().__init__(members, members[0].input_space, members[-1].output_space)
        self.fused, self._keeper = fused, PlanKeeper()

    def forward(self, values: Tensor) -> Tensor:
        return in_turn(self.plan(), values)

    def adjoint(self, values: Tensor) -> Tensor:
        steps = (stage.adjoint for stage in reversed(self.plan()))
        return in_turn(steps, self.output_space.tensor(values))

    def plan(self) -> list[Operator]:
        """What is run, after fusing."""
        return self._keeper.plan(list(self)) if self.fused else list(self)

    @property
    def T(self) -> Sequential:
        return Sequential(*(member.T for member in reversed(list(self))), fused=self.fused)

    def plain(self) -> Sequential:
        return Sequential(*(member.plain() for member in self), fused=False)

    def index(self, key: int | str) -> int:
        """The position of the one module with this symbol, such as "P" for P or its inverse."""
        if not isinstance(key, str):
            return range(len(self))[key]
        found = [place for place, member in enumerate(self) if key in (member.symbol, member.label)]
        if len(found) != 1:
            labels = " ".join(member.label for member in self)
            raise KeyError(f"{len(found)} modules are called {key!r} in the chain {labels}")
        return found[0]

    @overload
    def __getitem__(self, key: slice) -> Sequential: ...
    @overload
    def __getitem__(self, key: int | str) -> Operator: ...
    def __getitem__(self, key: int | str | slice) -> Operator:
        if not isinstance(key, slice):
            return list(self)[self.index(key)]
        start, stop = (self.index(e) if isinstance(e, str) else e for e in (key.start, key.stop))
        return Sequential(*list(self)[start : stop : key.step], fused=self.fused)

    def __setitem__(self, key: int | str, operator: Operator) -> None:
        members = list(self)
        members[self.index(key)] = operator
        swapped = Sequential(*members, fused=self.fused)
        self._modules = swapped._modules
        self.input_space, self.output_space = swapped.input_space, swapped.output_space


ARITHMETIC["@"] = Sequential
