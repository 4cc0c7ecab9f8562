"""Keeping a chain's fused plan for as long as nothing that it was made from changes."""

from collections.abc import Iterator
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from operators.core.base import Operator
from operators.core.fusion import fuse

# An edit through a NumPy view or through `.data` leaves no mark on a tensor, so constants are
# compared by value. Maps and whole timelines would take too long, and a plan does not copy those.
SMALL_TENSOR = 2**16
SHORT_ROW = 128


class _Plan(NamedTuple):
    stages: list[Operator]
    members: list[Operator]
    sources: list[nn.Module]
    state: list[Any]
    # The state names objects and memory by address, which must not pass to others meanwhile.
    pinned: list[Any]


class PlanKeeper:
    """Fuses a chain when it is first applied, and again only after a change."""

    def __init__(self) -> None:
        self._plan: _Plan | None = None

    def __reduce__(self) -> tuple[type, tuple]:
        """A copy of a chain makes its own plan."""
        return PlanKeeper, ()

    def plan(self, members: list[Operator]) -> list[Operator]:
        kept = self._plan
        if kept and kept.members == members and kept.state == _state(kept.sources):
            return list(kept.stages)
        stages = fuse(members)
        roots = [*members, *(stage for member in members for stage in member.stages())]
        sources = list(dict.fromkeys(module for root in roots for module in root.modules()))
        pinned = [value for module in sources for value in _attributes(module)]
        tensors = [value for value in pinned if isinstance(value, Tensor)]
        # A plan that gradients flow through holds a graph, which can be used only once.
        if not (torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)):
            pinned += [tensor.detach() for tensor in tensors]
            self._plan = _Plan(stages, members, sources, _state(sources), pinned)
        return list(stages)


def _attributes(module: nn.Module) -> Iterator[Any]:
    held = vars(module), module._modules, module._parameters, module._buffers
    return chain.from_iterable(values.values() for values in held)


def _state(modules: list[nn.Module]) -> list[Any]:
    """A list that differs after any change to these modules which could change their plan."""
    state: list[Any] = [torch.is_inference_mode_enabled()]
    for module in modules:
        values = list(_attributes(module))
        state += map(id, values)
        state += [_tensor_state(x, module) for x in values if issubclass(type(x), Tensor)]
    return state


def _tensor_state(tensor: Tensor, owner: nn.Module) -> tuple:
    wants_gradient = tensor.requires_grad and torch.is_grad_enabled()
    edits = None if tensor.is_inference() else tensor._version
    if tensor.layout != torch.strided:
        return wants_gradient, edits
    compared = isinstance(owner, Operator) and tensor.is_cpu and _is_constant(tensor)
    values = tensor.numpy(force=True).tobytes() if compared else None
    return wants_gradient, edits, tensor.data_ptr(), tensor.shape, tensor.stride(), values


def _is_constant(tensor: Tensor) -> bool:
    """Whether it is small, one row (a value a sample), or has short rows (a value a peak)."""
    one_row, short_rows = tensor.shape[-2:-1] in ((), (1,)), tensor.shape[-1:] <= (SHORT_ROW,)
    # Integers are positions, which no one edits, and NumPy cannot hold bfloat16.
    suits = tensor.dtype not in (torch.int32, torch.int64, torch.bfloat16)
    return suits and (tensor.numel() <= SMALL_TENSOR or one_row or short_rows)
