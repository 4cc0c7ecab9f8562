"""Operators to and from pyoperators, whose arrays have the Stokes axis last, or none for I."""

import os
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from operators.core.base import LinearKernel, Operator
from operators.core.spaces import Space, SpaceError

# pyoperators fails on import if mpi4py is installed but finds no library, as on a login node.
try:
    from mpi4py import MPI  # noqa: F401
except (ImportError, RuntimeError):
    os.environ["PYOPERATORS_NO_MPI"] = "1"
import pyoperators


def _their_shape(space: Space) -> tuple[int, ...]:
    axes = dict(space.axes)
    stokes = axes.pop("stokes", 1)
    return (*axes.values(), *[stokes] * (stokes > 1))


def _to_theirs(values: Tensor, space: Space) -> NDArray:
    moved = values.movedim(list(space.axes).index("stokes"), -1) if space.stokes else values
    return moved.contiguous().numpy().reshape(_their_shape(space))


def _to_ours(values: NDArray, space: Space) -> Tensor:
    tensor = torch.from_numpy(np.array(values))
    if not space.stokes:
        return tensor.reshape(space.shape)
    others = [size for name, size in space.axes.items() if name != "stokes"]
    return tensor.reshape(*others, -1).movedim(-1, list(space.axes).index("stokes"))


def to_pyoperators(operator: Operator, precision: torch.dtype = torch.float64) -> Any:
    """`operator` as a `pyoperators.Operator` on float64 arrays, computed in `precision`.

    Convert a whole product such as `H.T @ W @ H` to keep it fused.
    """

    def wrap(ours: Operator) -> Callable[[NDArray, NDArray], None]:
        @torch.no_grad()
        def apply(source: NDArray, target: NDArray) -> None:
            values = _to_ours(source, ours.input_space).to(precision)
            target[...] = _to_theirs(ours(values), ours.output_space)

        return apply

    return pyoperators.Operator(
        direct=wrap(operator),
        transpose=wrap(operator.T),
        shapein=_their_shape(operator.input_space),
        shapeout=_their_shape(operator.output_space),
        dtype=float,
        flags="linear,real",
    )


class ForeignOperator(Operator):
    """A linear `pyoperators.Operator`, computed in float64."""

    def __init__(self, theirs: Any, input_space: Space, output_space: Space | None = None) -> None:
        super().__init__(input_space, output_space)
        if not theirs.flags.linear:
            raise SpaceError("only a linear pyoperators operator can join a chain")
        for shape, space in (
            (theirs.shapein, self.input_space),
            (theirs.shapeout, self.output_space),
        ):
            # qubicsoft flattens the timelines of several bands.
            if shape not in (None, _their_shape(space), (np.prod(space.shape),)):
                raise SpaceError(f"the operator's shape {shape} does not fit {space}")
        self.theirs = theirs
        self.symbol = type(theirs).__name__

    def forward(self, values: Tensor) -> Tensor:
        return LinearKernel.apply(values, self._direct, self._transposed)

    def adjoint(self, values: Tensor) -> Tensor:
        return LinearKernel.apply(values, self._transposed, self._direct)

    def _direct(self, values: Tensor) -> Tensor:
        return _apply(self.theirs, values, self.input_space, self.output_space)

    def _transposed(self, values: Tensor) -> Tensor:
        return _apply(self.theirs.T, values, self.output_space, self.input_space)


def _apply(theirs: Any, values: Tensor, source: Space, target: Space) -> Tensor:
    arrays = (_to_theirs(one.double(), source) for one in values.reshape(-1, *source.shape))
    results = [_to_ours(theirs(x.reshape(theirs.shapein or x.shape)), target) for x in arrays]
    return torch.stack(results).reshape(source.batch_of(values) + target.shape).to(values.dtype)


def from_pyoperators(
    theirs: Any, input_space: Space, output_space: Space | None = None
) -> Operator:
    """A linear `pyoperators.Operator` between the given spaces, for use in a chain."""
    return ForeignOperator(theirs, input_space, output_space)
