"""The operator contract: forward, adjoint, an input space and an output space."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn

from operators.core.spaces import Space

if TYPE_CHECKING:
    from operators.core.sequential import Sequential


def as_floats(values: Any) -> Tensor:
    """`values` as a tensor: float32 stays float32, and anything else becomes float64."""
    if isinstance(values, Tensor):
        return values if values.dtype == torch.float32 else values.double()
    array = np.asarray(values)
    dtype = np.float32 if array.dtype.type is np.float32 else np.float64
    return torch.from_numpy(np.require(array, dtype, ["C", "W"]))


def constant(values: Any) -> Tensor:
    """A physical constant as an operator keeps it: its own copy, in float64."""
    return as_floats(values).detach().double().clone()


class Operator(nn.Module):
    """A linear map between two spaces, which works in the precision of its input.

    A subclass writes `forward` with torch operations, on any number of leading batch axes. Its
    adjoint then comes from autograd unless it writes `adjoint` too.
    """

    symbol = ""
    kind = "forward"
    #: Set by `inverses.inverts`.
    inverse_class: ClassVar[Callable[..., Operator] | None] = None

    def __init__(self, input_space: Space, output_space: Space | None = None) -> None:
        super().__init__()
        self.input_space = input_space
        self.output_space = output_space or input_space
        self.symbol = self.symbol or type(self).__name__

    def __init_subclass__(cls) -> None:
        """A subclass with its own `forward` inherits nothing that was derived from its parent's."""
        if "forward" in vars(cls):
            for name in {"adjoint", "stages", "plain", "inverse_class"} - set(vars(cls)):
                setattr(cls, name, vars(Operator)[name])

    def __call__(self, values: Any) -> Tensor:
        values = as_floats(values)
        self.input_space.batch_of(values)
        return super().__call__(values)

    def adjoint(self, values: Tensor) -> Tensor:
        """Apply the transpose."""
        origin = values.new_zeros(self.output_space.batch_of(values) + self.input_space.shape)
        tracked = torch.is_grad_enabled() and (values.requires_grad or self.trainable)
        with torch.enable_grad():
            image = self.forward(origin.requires_grad_())
            return torch.autograd.grad(image, origin, values, create_graph=tracked)[0]

    @property
    def T(self) -> Operator:
        """The transpose, as an operator."""
        return Adjoint(self)

    def __matmul__(self, first: Operator) -> Sequential:
        from operators.core.sequential import Sequential

        return Sequential(first, self) if isinstance(first, Operator) else NotImplemented

    def inverse(self, **options: Any) -> Operator:
        """The inverse that is paired with this operator."""
        inverse_class = type(self).inverse_class
        if inverse_class is None:
            name = type(self).__name__
            raise TypeError(f"{name} has no inverse: write one and mark it with @inverts({name})")
        return inverse_class(self, **options)

    def dense(self) -> Tensor:
        """The matrix, in float64, between the flattened spaces. For small problems."""
        size = math.prod(self.input_space.shape)
        basis = torch.eye(size, dtype=torch.float64).reshape(size, *self.input_space.shape)
        return self(basis).reshape(size, -1).T

    @property
    def trainable(self) -> bool:
        """Whether a gradient is now wanted for any of its tensors, which rules out fusing it."""
        tensors = (*self.parameters(), *self.buffers())
        return torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)

    # What `Sequential` asks of an operator before fusing.

    def stages(self) -> list[Operator]:
        """Simpler operators that do the same when applied in turn; none for the identity."""
        return [self]

    def undoes(self, previous: Operator) -> bool:
        """Whether `previous`, then this, is the identity."""
        return False

    def is_undone_by(self, following: Operator) -> bool:
        """Whether this, then `following`, is the identity."""
        return False

    def plain(self) -> Operator:
        """The same operator without compiled kernels, as a check on them."""
        return self

    # Printing.

    @property
    def label(self) -> str:
        return self.symbol

    def extra_repr(self) -> str:
        own = [*self.named_parameters(recurse=False), *self.named_buffers(recurse=False)]
        return ", ".join(f"{name}={_summary(values)}" for name, values in own)

    def columns(self) -> tuple[str, ...]:
        """This operator's row in a printed chain."""
        return self.label, type(self).__name__, self.kind, self.output_space.unit, self.extra_repr()

    def __repr__(self) -> str:
        return (
            f"{type(self).__name__}({self.extra_repr()}): {self.input_space} → {self.output_space}"
        )


def _summary(values: Tensor) -> str:
    if not values.numel():
        return "unset"
    low, high = (float(bound) for bound in values.detach().aminmax())
    text = f"{low:.4g}" if low == high else f"{low:.3g}…{high:.3g}"
    return text if values.numel() == 1 else f"{text} [{'×'.join(map(str, values.shape))}]"


class View(Operator):
    """An operator that is defined by another, and shares its parameters."""

    def __init__(self, operator: Operator, reverse: bool = False) -> None:
        spaces = operator.input_space, operator.output_space
        super().__init__(*(reversed(spaces) if reverse else spaces))
        self.operator = operator
        self.symbol = operator.symbol

    def extra_repr(self) -> str:
        return self.operator.extra_repr()


class Adjoint(View):
    """The transpose of an operator."""

    kind = "adjoint"

    def __init__(self, operator: Operator) -> None:
        super().__init__(operator, reverse=True)

    def forward(self, values: Tensor) -> Tensor:
        return self.operator.adjoint(values)

    def adjoint(self, values: Tensor) -> Tensor:
        return self.operator(values)

    @property
    def T(self) -> Operator:
        return self.operator

    def stages(self) -> list[Operator]:
        stages = self.operator.stages()
        return [self] if stages == [self.operator] else [stage.T for stage in reversed(stages)]

    def plain(self) -> Operator:
        return self.operator.plain().T

    @property
    def label(self) -> str:
        return f"{self.operator.label}ᵀ"


class LinearKernel(torch.autograd.Function):
    """Give autograd a linear map that runs outside torch, from the map and its transpose."""

    @staticmethod
    def forward(ctx: Any, values: Tensor, direct: Callable, transposed: Callable) -> Tensor:
        ctx.pair = transposed, direct
        return direct(values.detach())

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return LinearKernel.apply(gradient, *ctx.pair), None, None
