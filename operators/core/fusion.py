"""The engine that rewrites a chain into fewer passes, and the rule that needs no instrument.

A rule takes a few neighbours, in the order in which they are applied, and returns what replaces
them or None. Each is written beside the operators that it knows, and entered with `@rule`.
"""

from collections.abc import Callable, Iterable
from enum import Enum, auto
from inspect import signature
from typing import TypeGuard, TypeVar

from operators.core.base import Adjoint, Compound, Operator

Replacement = list[Operator] | None
Rule = Callable[..., Replacement]
Kind = TypeVar("Kind", bound=Operator)


class Phase(Enum):
    """When a rule is tried. Each phase runs until none of its rules fits."""

    SIMPLIFY = auto()  # cancel inverses and multiply blocks out
    FOLD = auto()  # fold neighbours into a kernel; these rules also serve the transposed chain
    PAIR = auto()  # join a kernel to its transpose


_rules: dict[Phase, list[tuple[Rule, int]]] = {phase: [] for phase in Phase}


def rule(phase: Phase) -> Callable[[Rule], Rule]:
    """Enter a rule, which takes as many neighbours as it has arguments without a default."""

    def enter(function: Rule) -> Rule:
        width = sum(p.default is p.empty for p in signature(function).parameters.values())
        _rules[phase].append((function, width))
        return function

    return enter


def foldable(operator: Operator, kind: type[Kind]) -> TypeGuard[Kind]:
    """Whether it computes what `kind` does, and no gradient is wanted for its own tensors.

    Anything else runs as it is written.
    """
    return (
        isinstance(operator, kind)
        and type(operator).forward is kind.forward
        and (isinstance(operator, Compound) or not operator.trainable)
    )


@rule(Phase.SIMPLIFY)
def cancel(first: Operator, second: Operator) -> Replacement:
    """An operator beside its inverse is the identity."""
    return [] if second.undoes(first) or first.is_undone_by(second) else None


def _rewrite(chain: list[Operator], phase: Phase) -> list[Operator]:
    for function, width in _rules[phase]:
        for start in range(len(chain) - width + 1):
            replacement = function(*chain[start : start + width])
            if replacement is not None:
                return _rewrite(chain[:start] + replacement + chain[start + width :], phase)
    return chain


def _transposed(chain: list[Operator]) -> list[Operator]:
    return [operator.T for operator in reversed(chain)]


def fuse(operators: Iterable[Operator]) -> list[Operator]:
    """Operators that do what these do in turn, in as few passes as the rules allow."""
    chain = [stage for operator in operators for stage in operator.stages()]
    chain = _rewrite(chain, Phase.SIMPLIFY)
    # Hᵀ is folded first, to leave H its own scalings.
    if any(isinstance(operator, Adjoint) for operator in chain):
        chain = _transposed(_rewrite(_transposed(chain), Phase.FOLD))
    return _rewrite(_rewrite(chain, Phase.FOLD), Phase.PAIR)
