"""Data in chunks, and what is worked out from each."""

from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from typing import Any, Generic, NamedTuple, TypeVar

from torch import Tensor

from inverses.solvers.terms import Processes
from operators.core.base import Operator
from operators.core.sequential import Sequential

Item = TypeVar("Item")
Mapped = TypeVar("Mapped")


class Measured(NamedTuple):
    """One chunk of d = chain(sky) + n, in float32.

    `own_weights` are the `weights` without any part that joins two detectors, and the same object
    if there is none. `sky` is None in a blind fit, which needs the last two. `within` is as in
    `MapTerm`.
    """

    chain: Sequential
    timelines: Tensor
    weights: Operator
    own_weights: Operator
    samples: int  # that have weight
    sky: Tensor | None = None
    draw_noise: Callable[[], Tensor] | None = None
    within: tuple[int, int] | None = None


class PerChunk(Generic[Item]):
    """Something for each of this process's chunks: kept if `resident`, or else made at each use.

    Its sums are over all the `processes`, so every one of them must ask.
    """

    def __init__(
        self,
        makers: Sequence[Callable[[], Item]],
        resident: bool = True,
        processes: Processes | None = None,
    ) -> None:
        self.makers: list[Callable[[], Item]] = [cache(x) if resident else x for x in makers]
        self.resident, self.processes = resident, processes

    def __iter__(self) -> Iterator[Item]:
        return (make() for make in self.makers)

    def map(self, function: Callable[[Item], Mapped]) -> "PerChunk[Mapped]":
        makers = [partial(lambda make: function(make()), make) for make in self.makers]
        return PerChunk(makers, self.resident, self.processes)

    def sums(self, function: Callable[[Item], tuple], *zeros: Any) -> tuple:
        """Add up each of the results, onto `zeros` of their shapes."""
        sums = list(zeros)
        for results in map(function, self):
            for place, result in enumerate(results):
                sums[place] += result
        return tuple(map(self.processes.total, sums) if self.processes else sums)

    def sum(self, function: Callable[[Item], Any], zero: Any = 0.0) -> Any:
        return self.sums(lambda item: (function(item),), zero)[0]
