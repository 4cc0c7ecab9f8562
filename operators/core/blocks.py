"""Sums, multiples and block matrices of operators, and the rules that multiply them out."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from functools import reduce
from typing import Any, ClassVar

import torch
from torch import Tensor

from operators.core.base import ARITHMETIC, Compound, Operator
from operators.core.fusion import Phase, Replacement, foldable, rule
from operators.core.spaces import ProductSpace, Space, require_same


class Identity(Operator):
    """y = x."""

    symbol = "1"

    def __init__(self, space: Space) -> None:
        super().__init__(space)

    def forward(self, values: Tensor) -> Tensor:
        return values

    def adjoint(self, values: Tensor) -> Tensor:
        return values

    def stages(self) -> list[Operator]:
        return []


class Multiple(Operator):
    """y = factor · x for a plain number, as in `2 * H`. A factor to fit is a `Scaling`."""

    symbol = "×"

    def __init__(self, space: Space, factor: float) -> None:
        if not math.isfinite(factor):
            raise ValueError(f"an operator can be multiplied by a finite number, not {factor}")
        super().__init__(space)
        self.factor = float(factor)

    def forward(self, values: Tensor) -> Tensor:
        return values * self.factor

    def adjoint(self, values: Tensor) -> Tensor:
        return self.forward(values)

    def extra_repr(self) -> str:
        return f"factor={self.factor:.4g}"


class Blocks(Compound):
    """Operators side by side.

    Each takes its own part of the input, or else all take the whole of it. Each gives its own part
    of the output, or else what they give is added.
    """

    splits_input: ClassVar[bool]
    joins_output: ClassVar[bool]

    def __init__(self, *blocks: Operator) -> None:
        self.check_members(blocks)
        takes = _side(blocks, [block.input_space for block in blocks], self.splits_input, "takes")
        gives = _side(blocks, [block.output_space for block in blocks], self.joins_output, "gives")
        super().__init__(blocks, takes, gives)

    def forward(self, values: Tensor) -> Tensor:
        return _side_by_side(list(self), values, *self._products())

    def adjoint(self, values: Tensor) -> Tensor:
        return _side_by_side([block.adjoint for block in self], values, *self._products()[::-1])

    def _products(self) -> tuple[Any, Any]:
        """The spaces that it splits and joins, with None for a side that stays whole."""
        return (
            self.input_space if self.splits_input else None,
            self.output_space if self.joins_output else None,
        )

    @property
    def T(self) -> Operator:
        if not foldable(self, Blocks):
            return super().T
        return _arranged(self.joins_output, self.splits_input, (block.T for block in self))

    def plain(self) -> Blocks:
        return self.with_blocks(block.plain() for block in self)

    def with_blocks(self, blocks: Iterable[Operator]) -> Blocks:
        """Other operators, in the same arrangement."""
        return _arranged(self.splits_input, self.joins_output, blocks)

    def __getitem__(self, position: int) -> Operator:
        return list(self)[position]


class Sum(Blocks):
    """(A + B) x = A x + B x, for operators between the same two spaces."""

    symbol, splits_input, joins_output = "+", False, False

    def __init__(self, *terms: Operator) -> None:
        super().__init__(*(x for term in terms for x in (term if type(term) is Sum else [term])))


class BlockRow(Blocks):
    """[A B] (x, y) = A x + B y, such as a sky and templates in the same timelines."""

    symbol, splits_input, joins_output = "Row", True, False
    input_space: ProductSpace


class BlockColumn(Blocks):
    """[A; B] x = (A x, B x), such as one sky seen by two instruments."""

    symbol, splits_input, joins_output = "Column", False, True
    output_space: ProductSpace


class BlockDiagonal(Blocks):
    """diag(A, B) (x, y) = (A x, B y), such as the weights of independent observations."""

    symbol, splits_input, joins_output = "Diagonal", True, True
    input_space: ProductSpace
    output_space: ProductSpace


ARITHMETIC["+"], ARITHMETIC["*"] = Sum, Multiple


def _arranged(splits_input: bool, joins_output: bool, blocks: Iterable[Operator]) -> Blocks:
    if splits_input:
        return BlockDiagonal(*blocks) if joins_output else BlockRow(*blocks)
    return BlockColumn(*blocks) if joins_output else Sum(*blocks)


def _side(blocks: Sequence[Operator], spaces: list[Space], apart: bool, verb: str) -> Space:
    """The product of the blocks' spaces if they are kept apart, or else the one that all have."""
    if apart:
        return ProductSpace(*spaces)
    names = [f"block {place}, {block.label}, {verb}" for place, block in enumerate(blocks)]
    for space, name in zip(spaces, names, strict=True):
        require_same(spaces[0], space, names[0], name)
    return spaces[0]


def _side_by_side(
    functions: Sequence[Callable[[Tensor], Tensor]],
    values: Tensor,
    source: ProductSpace | None,
    target: ProductSpace | None,
) -> Tensor:
    """Each function on its part of `source` or on the whole, joined in `target` or added."""
    parts = source.split(values) if source else [values] * len(functions)
    results = (function(part) for function, part in zip(functions, parts, strict=True))
    return target.join(list(results)) if target else reduce(torch.add, results)


@rule(Phase.SIMPLIFY)
def multiply_blocks(first: Operator, second: Operator) -> Replacement:
    """[C D] [A; B] = C A + D B, and likewise wherever one's parts go straight to the other."""
    if (
        foldable(first, Blocks)
        and foldable(second, Blocks)
        and first.joins_output
        and second.splits_input
    ):
        products = (after @ before for before, after in zip(first, second, strict=True))
        return [_arranged(first.splits_input, second.joins_output, products)]
    return None


@rule(Phase.SIMPLIFY)
def scale_blocks(first: Operator, second: Operator) -> Replacement:
    """A number on either side goes into every block, where a kernel may absorb it."""
    for number, blocks in (first, second), (second, first):
        if foldable(number, Multiple) and foldable(blocks, Blocks):
            return [blocks.with_blocks(number.factor * block for block in blocks)]
    return None
