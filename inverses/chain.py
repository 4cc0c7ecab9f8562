"""The inverse of a chain: its members' inverses, in reverse."""

from collections.abc import Callable
from typing import Any

from inverses.base import inverts
from inverses.graph import CoObservationGraph, is_structural
from inverses.solvers.normal import Prior
from operators.core.base import Operator
from operators.core.sequential import Sequential
from operators.instrument.projection import Projection
from operators.instrument.regrouping import SubBands


@inverts(Sequential)
def invert_chain(
    chain: Sequential,
    weights: Operator | None = None,
    prior: Prior | None = None,
    **choices: Callable[..., Any],
) -> Sequential:
    """`chain.inverse()`.

    The noise `weights` W and the `prior` are carried down to P⁻¹. `choices` name another inverse
    for a symbol, as in `B=ContinuousBolometerInverse`.
    """
    members = list(chain)
    chosen = {chain.index(symbol): inverse for symbol, inverse in choices.items()}
    inverses = []
    for place, member in enumerate(members):
        options = {}
        if isinstance(member, Projection):
            before, after = _solved_with_projection(members[:place]), members[place + 1 :]
            options["graph"] = CoObservationGraph(before, member, after, weights, prior)
        inverses.append(
            chosen[place](member, **options) if place in chosen else member.inverse(**options)
        )
    return Sequential(*reversed(inverses), fused=chain.fused)


def _solved_with_projection(before: list[Operator]) -> list[Operator]:
    """The scalings next to P, and all that follows S, since only the maps can be solved for."""
    start = len(before)
    while start and (
        is_structural(before[start - 1]) or any(isinstance(m, SubBands) for m in before[:start])
    ):
        start -= 1
    return before[start:]
