"""The operator contract: forward, adjoint, an input space and an output space."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from numbers import Real
from typing import Any, ClassVar, cast

import torch
from torch import Tensor, nn

from operators.core.spaces import Space, as_floats

#: What `@`, `+` and `*` build. Those operators are written on top of this contract, so each
#: enters itself here, and importing `operators.core` imports them all.
ARITHMETIC: dict[str, Callable[..., Any]] = {}


def constant(values: Any) -> Tensor:
    """A physical constant as an operator keeps it: its own copy, in float64."""
    return as_floats(values).detach().double().clone()


def in_turn(steps: Iterable[Callable[[Tensor], Tensor]], values: Tensor) -> Tensor:
    """Apply each step to what the one before it gave."""
    for step in steps:
        values = step(values)
    return values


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
        return super().__call__(self.input_space.tensor(values))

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

    def __matmul__(self, first: Operator) -> Any:
        """The `Sequential` that applies `first`, then this."""
        return ARITHMETIC["@"](first, self) if isinstance(first, Operator) else NotImplemented

    def __add__(self, other: Operator) -> Any:
        """The `Sum` of the two."""
        return ARITHMETIC["+"](self, other) if isinstance(other, Operator) else NotImplemented

    def __mul__(self, factor: float) -> Any:
        """The `Sequential` of this and a `Multiple`."""
        if not isinstance(factor, Real):
            return NotImplemented
        return ARITHMETIC["*"](self.output_space, factor) @ self

    __rmul__ = __mul__
    # Without this, a NumPy number on the left would take a chain for a list of its members.
    __array_ufunc__ = None

    def __neg__(self) -> Any:
        return -1 * self

    def __sub__(self, other: Operator) -> Any:
        return self + -other if isinstance(other, Operator) else NotImplemented

    def inverse(self, **options: Any) -> Operator:
        """The inverse that is paired with this operator."""
        inverse_class = type(self).inverse_class
        if inverse_class is None:
            name = type(self).__name__
            raise TypeError(f"{name} has no inverse: write one and mark it with @inverts({name})")
        return inverse_class(self, **options)

    def dense(self) -> Tensor:
        """The matrix, in float64, between the flattened spaces. For small problems."""
        size = self.input_space.size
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


class Compound(Operator):
    """An operator that is made of a list of others, its members."""

    def __init__(self, members: Sequence[Operator], takes: Space, gives: Space) -> None:
        super().__init__(takes, gives)
        for position, member in enumerate(members):
            self.add_module(str(position), member)

    @classmethod
    def check_members(cls, members: Sequence[Any]) -> None:
        if not members:
            raise ValueError(f"a {cls.__name__} needs at least one operator")
        for member in members:
            if not isinstance(member, Operator):
                raise TypeError(f"a {cls.__name__} holds Operators, not {type(member).__name__}")

    def __iter__(self) -> Iterator[Operator]:
        return iter(cast(list[Operator], self._modules.values()))

    def __len__(self) -> int:
        return len(self._modules)

    def __repr__(self) -> str:
        rows: list[tuple[str, ...]] = [("", "", "module", "kind", "gives", "parameters")]
        rows += [(str(position), *member.columns()) for position, member in enumerate(self)]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
        return "\n  ".join(
            [f"{type(self).__name__}: {self.input_space} → {self.output_space}", *lines]
        )

    def extra_repr(self) -> str:
        return " ".join(member.label for member in self)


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
