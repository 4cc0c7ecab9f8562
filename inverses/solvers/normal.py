"""The normal equations (HᵀWH + Π) x = HᵀW d + Π m, as a sum over chunks of data."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from inverses.solvers.terms import Chunks, Term
from operators.core.base import Operator, as_floats, constant
from operators.core.spaces import Space, SpaceError

# The patch is where a map is solved, and has more than this share of its greatest coverage.
PATCH_SHARE = 0.1

#: Data d, or a batch of them. With several chunks, a function that reads a chunk by its number.
Data = Any


@dataclass(frozen=True)
class Prior:
    """External maps and their white noise in each pixel, in the unit and shape of the maps sought.

    An infinite `sigma` says that nothing is known of a pixel.
    """

    sky: Any
    sigma: Any


class RightSide(NamedTuple):
    projected: Tensor  # b = HᵀW d + Π m
    power: NDArray | None  # the χ² of x = 0, without which a solve cannot stop within the noise


class NormalEquations:
    """A x = b for any linear model d = H x + n, with A = HᵀWH + Π and b = HᵀW d + Π m.

    Calling it gives A x. Vectors are float64 tensors in `space`, with any batch axes.

    Args:
        model: H, or `Chunks` whose terms add up.
        weights: W = N⁻¹; by default the identity.
        prior: the mean m and the errors Π^−½ of a Gaussian on each unknown.
        precision: of the passes over the samples. By default that of the data, or float64.
    """

    term_class: Callable[..., Term] = Term
    space: Space
    prior_weights: Tensor | None
    prior_mean: Tensor | None

    def __init__(
        self,
        model: Operator | Chunks,
        weights: Operator | None = None,
        prior: Prior | None = None,
        precision: torch.dtype | None = None,
    ) -> None:
        if isinstance(model, Operator):
            term = self.term_class(model, weights)
            model = Chunks([lambda: term])
        self.chunks, self.prior, self.precision = model, prior, precision
        self._survey()
        self.prior_weights, self.prior_mean = self._unpack(prior) if prior else (None, None)

    def _survey(self) -> None:
        spaces, counts = zip(*self.gather(lambda x: (x.space, x.valid_samples)), strict=True)
        if any(space != spaces[0] for space in spaces):
            raise SpaceError(f"every chunk must take {spaces[0]}")
        self.space, self.valid_samples = spaces[0], sum(counts)

    def _on_unknowns(self, values: Any) -> Tensor:
        return self.space.along(constant(values), *self.space.axes).expand(self.space.shape)

    def _unpack(self, prior: Prior) -> tuple[Tensor, Tensor]:
        mean, sigma = self._on_unknowns(prior.sky), self._on_unknowns(prior.sigma)
        if not (sigma > 0).all() or not (mean.isfinite() | sigma.isinf()).all():
            raise SpaceError(
                "a prior needs sigma above zero, and infinite where its sky is not finite"
            )
        return sigma**-2, torch.where(sigma.isinf(), 0, mean)

    # Sums over the chunks and the processes.

    def each(self, function: Callable[[Any], Any]) -> Iterator[Any]:
        """`function` of each of this process's terms, with one of them in memory at a time."""
        for make in self.chunks.terms:
            if (term := make()) is not None:
                result, term = function(term), None
                yield result

    def gather(self, function: Callable[[Any], Any]) -> list:
        """`function` of every process's terms."""
        own, processes = list(self.each(function)), self.chunks.processes
        return [x for part in processes.gather(own) for x in part] if processes else own

    def total(self, value: Any) -> Any:
        """The sum over the processes."""
        return self.chunks.processes.total(value) if self.chunks.processes else value

    def places(self, term: Any) -> Tensor | None:
        """Where a term's unknowns lie along the last axis, unless they are all of them."""
        return None

    def part_for(self, term: Any, values: Tensor) -> Tensor:
        places = self.places(term)
        return values if places is None else values.index_select(-1, places)

    def added(self, total: Any, part: Tensor, places: Tensor | None, axis: int = -1) -> Tensor:
        """`total`, which starts as 0, with one term's part."""
        if places is None:
            return total + part if isinstance(total, Tensor) else part
        if not isinstance(total, Tensor):
            shape = list(part.shape)
            shape[axis] = self.space.shape[-1]
            total = part.new_zeros(shape)
        return total.index_add_(axis, places, part)

    def sum(self, function: Callable[[Any], Tensor], axis: int = -1) -> Tensor:
        """Σ function(term), where each result has its term's unknowns along `axis`."""
        total: Any = 0
        for part, places in self.each(lambda term: (function(term), self.places(term))):
            total = self.added(total, part, places, axis)
        return self.total(total)

    @property
    def term(self) -> Any:
        """The only term."""
        if len(self.chunks.terms) != 1:
            raise ValueError("these data are in several chunks, so they have no single operator")
        return self.chunks.terms[0]()

    # The equations.

    def __call__(self, values: Tensor, precision: torch.dtype | None = None) -> Tensor:
        """A x, in one pass over the samples."""
        chosen = self.precision or precision or torch.float64
        product = self.sum(lambda term: term.product(self.part_for(term, values), chosen))
        return product if self.prior_weights is None else product + self.prior_weights * values

    @property
    def prior_pull(self) -> Tensor | float:
        """Π m, the prior's part of b."""
        if self.prior_weights is None or self.prior_mean is None:
            return 0.0
        return self.prior_weights * self.prior_mean

    def back_project(self, data: Data) -> RightSide:
        return back_project([self], data)[0]

    def observed(self, values: Tensor) -> Data:
        """H x, as `back_project` takes it."""

        def read(number: int) -> Tensor:
            term = self.chunks.terms[number]()
            return term.observe(self.part_for(term, values).to(self.precision or values.dtype))

        return read(0) if len(self.chunks.terms) == 1 else read

    @cached_property
    def degrees_of_freedom(self) -> int:
        """Measurements less unknowns."""
        known = 0 if self.prior_weights is None else int(self.prior_weights.count_nonzero())
        return self.valid_samples + known - math.prod(self.space.shape)

    @cached_property
    def diagonal(self) -> Tensor:
        """That of A, approximately."""
        total = self.sum(Term.diagonal)
        return total if self.prior_weights is None else total + self.prior_weights


def reader(data: Data, chunks: Chunks) -> Callable[[int], Tensor]:
    if callable(data):
        return data
    if len(chunks.terms) != 1:
        raise ValueError("data in several chunks are given as a function of the chunk's number")
    return lambda _: as_floats(data)


def visit(
    systems: Sequence[NormalEquations], data: Data, function: Callable[[int, Any, Tensor], Any]
) -> Iterator[tuple[int, int, Any]]:
    """Read each chunk once for systems that weigh the same chunks differently, such as splits.

    Yields the numbers of the chunk and the system, and `function(system's number, term, data)`.
    """
    read = reader(data, systems[0].chunks)
    for number in range(len(systems[0].chunks.terms)):
        values = None
        for place, system in enumerate(systems):
            if (term := system.chunks.terms[number]()) is not None:
                values = read(number) if values is None else values
                result, term = function(place, term, values), None
                yield number, place, result


def back_project(systems: Sequence[NormalEquations], data: Data) -> list[RightSide]:
    """Each system's right side, in one reading of the data."""

    def project(place: int, term: Term, values: Tensor) -> tuple:
        system = systems[place]
        return *term.project_back(values, system.precision or values.dtype), system.places(term)

    sums: list[Any] = [0] * len(systems)
    powers: list[Any] = [0] * len(systems)
    for _, place, (part, power, places) in visit(systems, data, project):
        sums[place] = systems[place].added(sums[place], part, places)
        powers[place] = powers[place] + power
    sides = []
    for system, own, own_power in zip(systems, sums, powers, strict=True):
        projected, power = system.total(own), np.asarray(system.total(own_power))
        if system.prior_weights is not None and system.prior_mean is not None:
            pull = system.prior_weights * system.prior_mean
            projected, power = projected + pull, power + (pull * system.prior_mean).sum().item()
        sides.append(RightSide(projected, power))
    return sides
