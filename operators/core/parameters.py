"""An operator's parameters: what they are, how they are set, and the derivatives in them.

There are two sorts. Any `torch.nn.Parameter` of an operator is one, and autograd differentiates it.
The instrument's operators also hold named physical constants, from which their arrays are worked
out, and give the derivatives in those as operators that the compiled kernels can run.
"""

from collections.abc import Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from operators.core.base import Operator
from operators.core.plans import PlanKeeper
from operators.core.spaces import Space

Kind = TypeVar("Kind", bound=Operator)
UNBOUNDED = -np.inf, np.inf
# A factor of exactly zero could not be divided out again.
POSITIVE = 1e-9, np.inf


class FitError(ValueError):
    """A parameter that cannot be fitted as it is asked."""


@dataclass(frozen=True)
class Coordinate:
    """The number x that a fit moves in place of a value. Here it is the value itself."""

    def from_si(self, values: NDArray) -> NDArray:
        return values

    def to_si(self, x: NDArray) -> NDArray:
        return x

    def slope(self, x: NDArray) -> NDArray:
        """The derivative of `to_si`."""
        return np.ones_like(x)

    def scale(self, x: NDArray) -> NDArray:
        """A large change of x."""
        return np.abs(x).clip(1)


@dataclass(frozen=True)
class Constant:
    """What a fit should know of a parameter. An operator lists these by name in its `constants`.

    Args:
        unit: the SI unit.
        bounds: the values for which the operator holds.
        shared_only: it cannot differ between detectors.
        proportional: the timelines are proportional to it.
        moves_peaks: it changes where the peaks look.
        mimicked_as: what a blind fit lacks, in words, if a change of the sky can undo it.
        gaussian_within: a larger error is far from Gaussian. For a factor it is a relative error.
        coordinate: what a fit moves in its place, if χ² is far from quadratic in the value.
    """

    unit: str = ""
    bounds: tuple[float, float] = UNBOUNDED
    shared_only: bool = False
    proportional: bool = False
    moves_peaks: bool = False
    mimicked_as: str = "hold on this"
    gaussian_within: float = np.inf
    coordinate: Coordinate = Coordinate()

    @property
    def is_factor(self) -> bool:
        return self.bounds == POSITIVE

    def scale(self, x: NDArray) -> NDArray:
        """A large change of the coordinate x: x itself for a factor."""
        return x if self.is_factor else self.coordinate.scale(x)


def multiplier(
    unit: str = "", proportional: bool = True, mimicked_as: str = "overall gain"
) -> Constant:
    """A constant that multiplies the timelines, or a part of them."""
    return Constant(
        unit, POSITIVE, proportional=proportional, mimicked_as=mimicked_as, gaussian_within=0.2
    )


class Derivative(NamedTuple):
    """dA/dx = rate · A + Σ terms, with the constant's coordinate x moved for every detector.

    `rate` is (focal plane, detector), with length one where it does not vary. A term is some
    operators to apply in turn in place of A.
    """

    rate: NDArray = np.zeros((1, 1))
    terms: Sequence[Sequence[Operator]] = ()


class Physical(Operator):
    """An operator whose arrays follow from named physical constants.

    `values` has each as (focal plane, detector), with length one where it does not vary. Those in
    `constants` are its own; any others are another operator's, which it depends on too.
    """

    constants: Mapping[str, Constant] = {}
    values: Mapping[str, NDArray] = {}
    #: False for a subclass that has its own `forward`, to which the derivatives do not apply.
    differentiable = True

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if "forward" in vars(cls):
            cls.differentiable = "differentiate" in vars(cls)

    def set_constants(self, values: Mapping[str, NDArray]) -> None:
        """Take those of the `values` that it depends on."""
        held = self.values
        changes = {n: x for n, x in values.items() if n in held and not np.array_equal(x, held[n])}
        if changes:
            self._follow(changes)
            self.values = {**held, **changes}

    def _follow(self, changes: Mapping[str, NDArray]) -> None:
        """Replace the arrays by those for the `changes`. The old ones may be a copy's too."""
        raise NotImplementedError

    def differentiate(self, name: str) -> Derivative:
        raise NotImplementedError


def held_constants(operator: nn.Module) -> Mapping[str, NDArray]:
    """The values of the physical constants that `operator` can set and differentiate."""
    return operator.values if isinstance(operator, Physical) and operator.differentiable else {}


def along_detectors(space: Space, values: NDArray) -> Tensor:
    """Shape (focal plane, detector) values to broadcast over `space`, whatever its sub-bands."""
    if values.size == 1:
        return torch.tensor(values.item(), dtype=torch.float64)
    by_band = torch.tensor(values).repeat_interleave((space.bands or 1) // len(values), dim=0)
    return space.along(by_band if space.bands else by_band[0], "band", "detector")


def copy_of(operator: Kind, replacing: Mapping[Tensor, Tensor] | None = None) -> Kind:
    """A copy that shares the operator's arrays, except for the tensors that are replaced."""
    shared: dict[int, Any] = {}
    for module in operator.modules():
        held = *vars(module).values(), *module.parameters(False), *module.buffers(False)
        shared |= {id(x): x for x in held if not isinstance(x, dict | PlanKeeper)}
    return deepcopy(operator, shared | {id(old): new for old, new in (replacing or {}).items()})


def tensor_derivative(operator: Operator, tensor: Tensor, values: Tensor, change: Tensor) -> Tensor:
    """The change of operator(values), to first order, for this `change` of one of its tensors.

    It comes from the operator's `derivative(name, values, change)` if that gives one, and otherwise
    from autograd. It can itself be differentiated in `change`.
    """
    names = [name for name, x in operator.named_parameters(recurse=False) if x is tensor]
    written = getattr(operator, "derivative", None)
    if names and written and (result := written(names[0], values, change)) is not None:
        return result
    with torch.enable_grad():
        free = nn.Parameter(tensor.detach().clone())
        image = copy_of(operator, {tensor: free})(values)
        # Jᵀy is linear in y, so its derivative in y along the change is J · change.
        weights = torch.zeros_like(image, requires_grad=True)
        pulled = None
        if image.requires_grad:
            (pulled,) = torch.autograd.grad(
                image, free, weights, create_graph=True, allow_unused=True
            )
        if pulled is None:
            raise FitError(
                f"autograd finds no use of the parameter in {operator.label}: keep to torch "
                "operations in `forward`, or write `derivative`"
            )
        return torch.autograd.grad(
            pulled, weights, change.to(pulled.dtype), create_graph=change.requires_grad
        )[0]
