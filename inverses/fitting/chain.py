"""The parameters of a whole chain: finding them by name, setting them, and their derivatives."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from operators.core.base import Operator, in_turn
from operators.core.blocks import Blocks
from operators.core.fusion import foldable, fuse
from operators.core.parameters import (
    Constant,
    Derivative,
    FitError,
    Physical,
    along_detectors,
    copy_of,
    held_constants,
    tensor_derivative,
)
from operators.core.sequential import Sequential
from operators.instrument.projection import Projection
from operators.instrument.scalings import Scaling


class Owned(NamedTuple):
    """A parameter as its `operator` has it: a `tensor`, or else a physical constant."""

    operator: Operator
    name: str
    constant: Constant
    value: NDArray
    tensor: Tensor | None = None

    def is_in(self, operator: Operator) -> bool:
        if self.tensor is None:
            return any(self.name in held_constants(module) for module in operator.modules())
        return any(self.tensor is tensor for tensor in operator.parameters())


def _declared(operator: Operator) -> Mapping[str, Constant]:
    if isinstance(operator, Physical):
        return operator.constants
    listed = getattr(operator, "constants", None)
    listed = listed if isinstance(listed, Mapping) else {}
    declared = {name: x for name, x in listed.items() if isinstance(x, Constant)}
    if lacking := set(declared) - set(dict(operator.named_parameters())):
        raise FitError(
            f"{operator.label} lists {min(lacking)}, which is no torch.nn.Parameter of it"
        )
    return declared


def _owned(chain: Operator) -> list[Owned]:
    """Each once: a constant with the first operator to declare it, a tensor with the innermost."""
    found: dict[str | Tensor, Owned] = {}
    for operator in chain.modules():
        if not isinstance(operator, Operator):
            continue
        declared, held = _declared(operator), held_constants(operator)
        for name in filter(held.__contains__, declared):
            found.setdefault(name, Owned(operator, name, declared[name], held[name]))
        # A chain or a sum comes before its members, which then take their own tensors back.
        for name, tensor in operator.named_parameters():
            found.pop(tensor, None)
            if name not in held and tensor.numel():
                value = tensor.double().numpy(force=True).copy()
                found[tensor] = Owned(operator, name, declared.get(name, Constant()), value, tensor)
    return list(found.values())


def parameters_of(chain: Operator) -> dict[str, Owned]:
    """All that can be fitted. A name that is used twice takes its operator's: `Echo.share`."""
    found, named, repeats = _owned(chain), {}, Counter[str]()
    uses = Counter(owned.name for owned in found)
    for owned in found:
        name = owned.name if uses[owned.name] == 1 else f"{owned.operator.symbol}.{owned.name}"
        repeats[name] += 1
        named[name if repeats[name] == 1 else f"{name}_{repeats[name]}"] = owned
    return named


def with_parameters(chain: Sequential, values: Mapping[str, NDArray]) -> Sequential:
    """The chain with these values, in copies of the members that have them.

    A physical constant's values are (focal plane, detector), with length one where they are shared.
    """
    known, constants, tensors = parameters_of(chain), {}, {}
    for name, value in values.items():
        if name not in known:
            raise FitError(f"one of the chains has no parameter {name!r}")
        if (old := known[name].tensor) is None:
            constants[known[name].name] = value
        elif value.size != old.numel():
            raise FitError(
                f"{name} has {value.size} values in one chain and {old.numel()} in another"
            )
        else:
            new = torch.tensor(value).reshape(old.shape).to(old)
            tensors[old] = nn.Parameter(new, old.requires_grad)
    members = list(chain)
    for place, member in enumerate(members):
        if any(known[name].is_in(member) for name in values):
            members[place] = copy_of(member, tensors)
            set_constants(members[place], constants)
    return Sequential(*members, fused=chain.fused)


def set_constants(chain: Operator, values: Mapping[str, NDArray]) -> None:
    """Give physical constants these values, in place, in every operator that holds them."""
    for operator in chain.modules():
        if isinstance(operator, Physical) and operator.differentiable:
            operator.set_constants(values)


def as_chain(operator: Operator) -> Sequential:
    return operator if isinstance(operator, Sequential) else Sequential(operator)


def is_bilinear(chain: Operator) -> bool:
    """Whether it interpolates the sky, and so has derivatives in the peaks' positions."""
    return all(x.table.taps > 1 for x in chain.modules() if isinstance(x, Projection))


def run(operators: Sequence[Operator], values: Tensor) -> Tensor:
    """Apply the operators in turn, fused for this one use."""
    return in_turn(fuse(operators), values)


def constant_derivative(operator: Operator, owned: Owned) -> Derivative:
    """By the product rule, through chains and blocks.

    A rate that differs between detectors is right only if no later operator mixes them.
    """
    if owned.name in held_constants(operator):
        assert isinstance(operator, Physical)
        return _in_coordinate(operator, owned)
    if not owned.is_in(operator):
        return Derivative()
    rate, terms = np.zeros((1, 1)), list[Sequence[Operator]]()
    if foldable(operator, Sequential):
        members = list(operator)
        for place, member in enumerate(members):
            own = constant_derivative(member, owned)
            rate = rate + own.rate
            terms += [(*members[:place], *term, *members[place + 1 :]) for term in own.terms]
    elif foldable(operator, Blocks):
        for place, block in enumerate(operator):
            own, space = constant_derivative(block, owned), block.output_space
            scaled = [(block, Scaling(space, along_detectors(space, own.rate)))]
            for term in *own.terms, *(scaled if own.rate.any() else []):
                blocks = [0 * other for other in operator]
                blocks[place] = Sequential(*term)
                terms.append((operator.with_blocks(blocks),))
    else:
        raise FitError(f"{owned.name} cannot be fitted inside {operator.label}")
    return Derivative(rate, terms)


def _in_coordinate(operator: Physical, owned: Owned) -> Derivative:
    """The operator's own coordinate may not be the fit's, as for τ at another sampling rate."""
    rate, terms = operator.differentiate(owned.name)
    ours = owned.constant.coordinate
    theirs = operator.constants.get(owned.name, owned.constant).coordinate
    if ours == theirs:
        return Derivative(rate, terms)
    value, space = operator.values[owned.name], operator.output_space
    ratio = ours.slope(ours.from_si(value)) / theirs.slope(theirs.from_si(value))
    scaling = Scaling(space, along_detectors(space, ratio))
    return Derivative(rate * ratio, [(*term, scaling) for term in terms])


def along_constant(chain: Sequential, owned: Owned, sky: Tensor, signal: Tensor) -> Tensor:
    """The rate of change of `signal` = chain(sky), with a constant moved for every detector."""
    rate, terms = constant_derivative(chain, owned)
    members = tuple(chain)
    parts = [
        run(term[len(members) :], signal)
        if tuple(term[: len(members)]) == members
        else run(term, sky)
        for term in terms
    ]
    if rate.any() or not parts:
        parts.append(signal * along_detectors(chain.output_space, rate).to(signal))
    return sum(parts[1:], parts[0])


class AlongTensor:
    """The change of chain(sky), to first order, for a change of one tensor's coordinates."""

    def __init__(self, chain: Sequential, owned: Owned, sky: Tensor) -> None:
        assert owned.tensor is not None
        self.members, self.tensor = list(chain), owned.tensor
        coordinate = owned.constant.coordinate
        self.slopes = torch.as_tensor(coordinate.slope(coordinate.from_si(owned.value)))
        places = [place for place, member in enumerate(self.members) if owned.is_in(member)]
        self.inputs = {place: run(self.members[:place], sky) for place in places}

    def __call__(self, change: Tensor) -> Tensor:
        change = change.reshape(self.tensor.shape) * self.slopes
        parts = [
            run(
                self.members[place + 1 :],
                tensor_derivative(self.members[place], self.tensor, given, change.to(given)),
            )
            for place, given in self.inputs.items()
        ]
        return sum(parts[1:], parts[0])


@torch.no_grad()
def derivative_test(operator: Operator, step: float = 1e-4, seed: int = 0) -> dict[str, float]:
    """For each parameter, the relative error of its derivative against a central difference.

    A true derivative gives about `step`², or the rounding of the operator's tensors over `step`.
    A look-up of the nearest pixel has no derivative in the peaks' positions, so those are left out.
    """
    given, generator = Sequential(operator), torch.Generator().manual_seed(seed)
    x = torch.randn(given.input_space.shape, generator=generator, dtype=torch.float64)
    errors = {}
    for name, owned in parameters_of(given).items():
        constant, coordinate = owned.constant, owned.constant.coordinate
        if constant.moves_peaks and not is_bilinear(given):
            continue
        here = coordinate.from_si(owned.value)
        size = step * constant.scale(here).max()
        lowest, highest = coordinate.from_si(np.array(constant.bounds, dtype=float))
        here = here.clip(lowest + 2 * size, highest - 2 * size)
        change = torch.ones(here.shape, dtype=torch.float64)
        if owned.tensor is not None:
            change.uniform_(-1, 1, generator=generator)
        below, chain, above = (
            with_parameters(given, {name: coordinate.to_si(here + side * size * change.numpy())})
            for side in (-1, 0, 1)
        )
        if owned.tensor is None:
            stated = along_constant(chain, owned, x, chain(x))
        else:
            stated = AlongTensor(chain, parameters_of(chain)[name], x)(change)
        difference = (above(x) - below(x)) / (2 * size)
        scale = max(difference.norm().item(), stated.norm().item()) or 1.0
        errors[name] = (stated - difference).norm().item() / scale
    return errors
