"""What a user asks to have fitted, checked against the chain."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from inverses.fitting.chain import Owned, parameters_of
from inverses.fitting.layout import Layout, Unknown
from operators.core.sequential import Sequential
from operators.instrument.projection import PEAK
from qubicml.errors import InputError
from qubicml.instrument.constants import by_detector, instrument_constant, require_known

# The covariance is a dense matrix.
MAX_VALUES = 10_000


@dataclass(frozen=True)
class Parameter:
    """A parameter to fit. Numbers are in SI units: one, or one for each fitted value.

    Args:
        each: fit a value for each "detector" or focal "plane", instead of one for all. A
            tensor of your own operator is fitted in the shape that it has.
        start: by default the prior's mean, or else the instrument's own value.
        bounds: the least and the greatest value allowed.
        prior: the mean and the standard deviation of a Gaussian.
    """

    name: str
    each: Literal["detector", "plane"] | None = None
    start: Any = None
    bounds: tuple[Any, Any] = (-np.inf, np.inf)
    prior: tuple[Any, Any] | None = None

    @classmethod
    def parse(cls, text: str) -> "Parameter":
        """From a name such as "tau" or "gain:detector"."""
        name, _, each = text.strip().partition(":")
        return cls(name, each or None)  # type: ignore[arg-type]


Wanted = Iterable[Parameter | str] | Parameter | str


def find(name: str, known: dict[str, Owned]) -> Owned:
    require_known(name, known, "the chain's parameters")
    return known[name]


def detectors_of(chain: Sequential) -> tuple[int, int]:
    """The numbers of focal planes and of detectors on each."""
    return chain.output_space.bands or 1, chain.output_space.axes.get("detector", 1)


def shaped(name: str, values: Any, owned: Owned, chain: Sequential) -> NDArray:
    """`values` as the operator takes them: in its tensor's shape, or as (focal plane, detector)."""
    if owned.tensor is None:
        return by_detector(name, values, detectors_of(chain), owned.constant.shared_only)
    if np.size(values) not in (1, owned.value.size):
        raise InputError(f"{name} has {np.size(values)} values, but takes {owned.value.size}")
    return np.resize(np.asarray(values, dtype=float), owned.value.shape)


def layout_for(chain: Sequential, wanted: Wanted) -> Layout:
    """The vector of a fit of these parameters of the chain."""
    known, unknowns = parameters_of(chain), {}
    for parameter in _expanded(wanted, known):
        if parameter.name in unknowns:
            raise InputError(f"{parameter.name} is named twice")
        unknowns[parameter.name] = _unknown(parameter, find(parameter.name, known), chain)
    if not unknowns:
        raise InputError("name at least one constant to fit")
    if (size := sum(unknown.start.size for unknown in unknowns.values())) > MAX_VALUES:
        raise InputError(f"{size:,} values are too many to fit: {MAX_VALUES:,} at most")
    return Layout(unknowns)


def _expanded(wanted: Wanted, known: Iterable[str]) -> Iterator[Parameter]:
    """With "peaks" as every peak but the central one, whose place the gain takes."""
    peaks = [name for name in known if instrument_constant(name) is PEAK][1:]
    for one in [wanted] if isinstance(wanted, Parameter | str) else wanted:
        one = Parameter.parse(one) if isinstance(one, str) else one
        yield from (replace(one, name=x) for x in (peaks if one.name == "peaks" else [one.name]))


def _shape(parameter: Parameter, owned: Owned, chain: Sequential) -> tuple[int, ...]:
    name, each, whole = parameter.name, parameter.each, detectors_of(chain)
    shapes = {None: (1, 1), "plane": (whole[0], 1), "detector": whole}
    if each not in shapes:
        raise InputError(f"{name} can be fitted for each 'detector' or 'plane', not {each!r}")
    if owned.constant.shared_only and each:
        raise InputError(f"{name} is the same for every {each}")
    if owned.tensor is None:
        return shapes[each]
    if each and owned.value.size != np.prod(shapes[each]):
        raise InputError(
            f"{name} is fitted in its tensor's shape, {owned.value.shape}: give the tensor a value "
            f"for each {each}"
        )
    return owned.value.shape


def _unknown(parameter: Parameter, owned: Owned, chain: Sequential) -> Unknown:
    name, shape = parameter.name, _shape(parameter, owned, chain)

    def spread(values: Any) -> NDArray:
        array = shaped(name, values, owned, chain)
        if (np.array(array.shape) > shape).any():
            raise InputError(f"{name} is given {array.size} values, more than are fitted")
        return np.broadcast_to(array, shape)

    shared_axes = tuple(axis for axis, size in enumerate(shape) if size == 1)
    nominal = spread(owned.value.mean(shared_axes, keepdims=True))
    mean, sigma = map(spread, parameter.prior or (nominal, np.inf))
    if not (np.isfinite(mean) & (sigma > 0)).all():
        raise InputError(f"the prior on {name} needs a finite mean, and a sigma above zero")
    least, most = owned.constant.bounds
    lower, upper = (spread(bound).clip(least, most) for bound in parameter.bounds)
    if not (lower < upper).all():
        raise InputError(f"the bounds of {name} must rise, and reach into {least:g} to {most:g}")
    start = mean.clip(lower, upper) if parameter.start is None else spread(parameter.start)
    if not (np.isfinite(start) & (lower <= start) & (start <= upper)).all():
        raise InputError(f"{name} must start between {lower.max():g} and {upper.min():g}")
    return Unknown(owned.constant, nominal, start, lower, upper, mean, sigma)
