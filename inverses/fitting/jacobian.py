"""J, the derivative of one chunk's timelines in the vector of a fit."""

from collections.abc import Callable
from functools import cached_property

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from inverses.fitting.chain import AlongTensor, Owned, along_constant, parameters_of, run
from inverses.fitting.layout import Layout
from operators.core.base import Operator
from operators.core.fusion import foldable
from operators.core.parameters import FitError, Physical, along_detectors
from operators.core.sequential import Sequential
from operators.core.spaces import Space, TimelineSpace
from operators.instrument.regrouping import BandSum

# Samples whose products are summed together in float64.
BLOCK_SAMPLES = 2**16
# Two sets of timelines that differ by less than this fraction are the same but for rounding.
ROUNDING = 1e-5


class _Spread:
    """The columns of values that each reach many detectors. They are applied, and never stored."""

    def __init__(self, places: NDArray, times: Callable[[Tensor], Tensor]) -> None:
        self.places, self.times = places.ravel(), times

    @cached_property
    def _graph(self) -> tuple[Tensor, Tensor]:
        change = torch.zeros(len(self.places), dtype=torch.float64, requires_grad=True)
        with torch.enable_grad():
            return self.times(change), change

    def adjoint(self, timelines: Tensor) -> NDArray:
        image, change = self._graph
        return torch.autograd.grad(image, change, timelines.to(image), retain_graph=True)[0].numpy()


class Jacobian:
    """J, for `signal` = chain(sky).

    As a rule a detector's timeline depends only on its own values, so that one set of timelines
    holds all of a parameter's columns. Only otherwise does each value cost a pass of its own.
    """

    def __init__(self, chain: Sequential, layout: Layout, sky: Tensor, signal: Tensor) -> None:
        self.size, self.shape, self._spread = len(layout), signal.shape, list[_Spread]()
        known, columns, places = parameters_of(chain), [], []
        #: The unit of each value's column, which keeps W J within float32 whatever a tensor's size.
        self._units = np.ones(self.size)
        for name in layout.shapes:
            owned = known[name]._replace(constant=layout.constants[name])
            if owned.tensor is None:
                found = _of_constant(chain, owned, layout.places[name], sky, signal)
            else:
                found = _of_tensor(chain, owned, layout.places[name], sky)
            if isinstance(found, _Spread):
                self._spread.append(found)
            else:
                unit = 1.0 if owned.tensor is None else _largest(found[0]) / _largest(signal)
                self._units[found[1]] = unit
                columns.append((found[0] if unit == 1 else found[0] / unit).to(signal))
                by_row = along_detectors(chain.output_space, found[1].astype(float))
                places.append(by_row.expand(*self.shape[:-1], 1).flatten().long().numpy())
        rows = self.shape[:-1].numel()
        #: (row, parameter, sample), and as (row, parameter) the place in the vector of each.
        self._columns = as_rows(columns) if columns else signal.new_zeros(rows, 0, self.shape[-1])
        self._places = np.array(places, dtype=int).reshape(-1, rows).T

    def __call__(self, change: NDArray) -> Tensor:
        """J · change, as timelines."""
        factors = torch.from_numpy((change * self._units)[self._places]).to(self._columns)
        timelines = (factors[:, None] @ self._columns).reshape(self.shape)
        for spread in self._spread:
            timelines += spread.times(torch.from_numpy(change[spread.places]))
        return timelines

    def adjoint(self, timelines: Tensor) -> NDArray:
        result = np.zeros(self.size)
        np.add.at(result, self._places, row_products(self._columns, as_rows([timelines]))[..., 0])
        result *= self._units
        for spread in self._spread:
            result[spread.places] = spread.adjoint(timelines)
        return result

    def gram(self, weights: Operator) -> NDArray:
        """JᵀWJ, for weights that do not join two detectors."""
        matrix, places = np.zeros((self.size, self.size)), self._places
        if weighted := [weights(column.reshape(self.shape)) for column in self._columns.unbind(1)]:
            blocks = row_products(self._columns, as_rows(weighted))
            blocks *= self._units[places][:, :, None] * self._units[places][:, None]
            np.add.at(matrix, (places[:, :, None], places[:, None]), (blocks + blocks.mT) / 2)
        for spread in self._spread:
            for number, place in enumerate(spread.places):
                column = spread.times((torch.arange(len(spread.places)) == number).double())
                matrix[place] = matrix[:, place] = self.adjoint(weights(column))
        return matrix


def _of_constant(
    chain: Sequential, owned: Owned, places: NDArray, sky: Tensor, signal: Tensor
) -> tuple[Tensor, NDArray] | _Spread:
    members = list(chain)
    cut = len(members) if places.size == 1 else _first_mixing(members, owned, places.shape)
    head, tail = Sequential(*members[:cut]), members[cut:]
    column = along_constant(head, owned, sky, head(sky) if tail else signal)
    if not tail:
        return column, places
    own = along_detectors(head.output_space, (places - places.min()).astype(float)).long()
    return _Spread(places, lambda change: run(tail, change[own] * column))


def _first_mixing(members: list[Operator], owned: Owned, shape: tuple[int, ...]) -> int:
    """The place, after the operators that hold a constant, of the first that mixes detectors."""
    holders = [
        place
        for place, member in enumerate(members)
        if owned.is_in(member) and isinstance(member.output_space, TimelineSpace)
    ]
    if holders and all(isinstance(members[place], Physical) for place in holders):
        later = range(holders[0] + 1, len(members))
        cut = next((x for x in later if _mixes_detectors(members[x], shape)), len(members))
        if cut > holders[-1]:
            return cut
    raise FitError(f"in this chain {owned.name} can be fitted only as one value for all detectors")


def _mixes_detectors(operator: Operator, shape: tuple[int, ...]) -> bool:
    """Whether it fails to pass on a factor for each (focal plane, detector) of this shape."""
    if foldable(operator, BandSum) or (isinstance(operator, Physical) and operator.differentiable):
        return False
    spaces = operator.input_space, operator.output_space
    if not _rows_of(spaces[0]) or _rows_of(spaces[0]) != _rows_of(spaces[1]):
        return True
    factors = np.random.default_rng(0).standard_normal(shape)
    before, after = (along_detectors(space, factors).float() for space in spaces)
    given = torch.randn(spaces[0].shape, generator=torch.Generator().manual_seed(0))
    return not _same(operator(before * given), after * operator(given))


def _of_tensor(
    chain: Sequential, owned: Owned, places: NDArray, sky: Tensor
) -> tuple[Tensor, NDArray] | _Spread:
    planes, detectors = _rows_of(chain.output_space) or (1, 1)
    shapes = {x * y: (x, y) for x in (planes, 1) for y in (detectors, 1)}
    if shape := shapes.get(places.size):
        along = AlongTensor(chain, owned, sky)
        column = along(torch.ones(places.size))
        factors = np.random.default_rng(0).standard_normal(shape)
        if places.size == 1 or _same(
            along(torch.from_numpy(factors)), along_detectors(chain.output_space, factors) * column
        ):
            return column, places.reshape(shape)
    return _Spread(places, AlongTensor(chain, owned, sky.double()))


def _rows_of(space: Space) -> tuple[int, int] | None:
    return (space.bands or 1, space.detectors) if isinstance(space, TimelineSpace) else None


def _largest(values: Tensor) -> float:
    return values.abs().max().item() or 1.0


def _same(first: Tensor, second: Tensor) -> bool:
    return bool((first - second).double().norm() <= ROUNDING * second.double().norm())


def as_rows(timelines: list[Tensor]) -> Tensor:
    """Sets of timelines as (row, set, sample), with a row for each detector of each plane."""
    rows = [one.reshape(-1, 1, one.shape[-1]) for one in timelines]
    return torch.cat(rows, dim=1) if len(rows) > 1 else rows[0]


def row_products(left: Tensor, right: Tensor) -> NDArray:
    """(row, left set, right set): sums over samples in float64, in which a degeneracy is exact."""
    rows = max(1, BLOCK_SAMPLES // max(left[0].numel(), 1))
    pairs = zip(left.split(rows), right.split(rows), strict=True)
    return torch.cat([a.double() @ b.double().mT for a, b in pairs]).numpy()


def inner(first: Tensor, second: Tensor) -> float:
    """The dot product of two sets of timelines."""
    return float(row_products(as_rows([first]), as_rows([second])).sum())
