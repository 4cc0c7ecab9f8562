"""The inverse of a chain: its members' inverses, in reverse."""

from collections.abc import Callable
from typing import Any

from inverses.base import Inverse, inverts
from inverses.projection import ChebyshevInverse
from inverses.solvers.continuous import equations_of
from inverses.solvers.normal import Prior
from inverses.solvers.stopping import Stopping
from inverses.unmixing import Unmixing
from operators.core.base import Operator
from operators.core.sequential import Sequential
from operators.instrument.projection import Projection


@inverts(Sequential)
def invert_chain(
    chain: Sequential,
    weights: Operator | None = None,
    prior: Prior | None = None,
    stopping: Stopping | None = None,
    unmixing: Unmixing | None = None,
    **choices: Callable[..., Any],
) -> Sequential:
    """`chain.inverse()`.

    The noise `weights` W, the `prior` and the rule for `stopping` are for P⁻¹, unless its
    `unmixing` is at hand. `choices` name another inverse for a symbol, as in
    `B=ContinuousBolometerInverse`.

    P⁻¹ solves for the chain's input, with every operator before P. If one of those has no inverse
    that undoes it, P⁻¹ stands for them all.
    """
    members = list(chain)
    chosen = {chain.index(symbol): inverse for symbol, inverse in choices.items()}

    def inverse_of(place: int) -> Operator:
        member = members[place]
        inverse = chosen[place](member) if place in chosen else member.inverse()
        if isinstance(inverse, Inverse):
            inverse.cancels()  # raises now, not at the first use
        return inverse

    middle = next((n for n, member in enumerate(members) if isinstance(member, Projection)), None)
    if middle is None:
        return Sequential(*map(inverse_of, reversed(range(len(members)))), fused=chain.fused)
    form: Any = chosen.get(middle, ChebyshevInverse)
    unmixing = unmixing or form.unmixing_class(equations_of(chain, weights, prior), stopping)
    paired = [n for n in range(middle) if n in chosen or type(members[n]).inverse_class]
    before = [inverse for n in paired if (inverse := inverse_of(n)).undoes(members[n])]
    to_maps = len(before) < middle
    inverses = [*([] if to_maps else before), form(members[middle], unmixing, to_maps)]
    inverses += map(inverse_of, range(middle + 1, len(members)))
    return Sequential(*reversed(inverses), fused=chain.fused)
