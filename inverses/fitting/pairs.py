"""Fitting one operator of a chain to pairs of timelines and true skies."""

from collections.abc import Iterable
from functools import partial
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from inverses.fitting.chain import Owned, parameters_of, set_constants
from inverses.fitting.chunks import Measured, PerChunk
from inverses.fitting.descent import descend
from inverses.fitting.fisher import measure_fisher
from inverses.fitting.layout import Layout, Unknown
from inverses.fitting.problem import Problem
from operators.core.base import Operator
from operators.core.parameters import FitError
from operators.core.sequential import Sequential
from operators.core.spaces import TimelineSpace
from operators.instrument.scalings import Scaling

# The χ² that a last step may be expected to gain, for each value.
TOLERANCE = 1e-3


@torch.no_grad()
def fit_to_pairs(
    chain: Sequential,
    module: Operator,
    pairs: Iterable[tuple[Tensor, Tensor]],
    weights: Operator,
    steps: int,
) -> list[float]:
    """Set the parameters of the chain's `module` to minimise Σ (d − H s)ᵀ W (d − H s).

    `pairs` are (d, s), and W must not join two detectors for the steps to be exact. Returns the
    mean of χ² over the samples, at the start and after each of at most `steps` steps.
    """
    own = {name: x for name, x in parameters_of(chain).items() if _is_fitted(x, module)}
    if not own and type(module).forward is Scaling.forward:
        return _fit_factor(chain, cast(Scaling, module), pairs, weights, steps)
    if not own:
        raise FitError(f"{module.label} has no parameter to fit")
    layout = Layout({name: Unknown.free(x.constant, _start(x, chain)) for name, x in own.items()})
    measured = [Measured(chain, d.float(), weights, weights, d.numel(), s) for d, s in pairs]
    if not measured:
        raise FitError("there is no pair of timelines and sky to fit to")
    data = PerChunk([partial(measured.__getitem__, number) for number in range(len(measured))])
    start = Problem(data, layout).at(layout.start)
    history = [start.chi_squared / start.problem.freedom]
    end = descend(
        start, measure_fisher(start), TOLERANCE * len(layout), lambda _, x: history.append(x), steps
    ).point

    for name, value in layout.by_name(layout.to_si(end.vector)).items():
        if (tensor := own[name].tensor) is not None:
            tensor.copy_(torch.from_numpy(value))
        else:
            set_constants(chain, {own[name].name: value})
    return history


def _fit_factor(chain: Sequential, scaling: Scaling, *arguments: Any) -> list[float]:
    """A scaling that has no named constant is fitted by its factor."""
    factor = torch.nn.Parameter(scaling.factor.clone())
    free = Scaling(scaling.input_space, factor, scaling.output_space.unit)
    history = fit_to_pairs(
        Sequential(*(free if x is scaling else x for x in chain)), free, *arguments
    )
    scaling.factor.copy_(factor)
    return history


def _is_fitted(owned: Owned, module: Operator) -> bool:
    """All of the module's own, but for a second overall factor, which would add nothing."""
    if not any(owned.operator is operator for operator in module.modules()):
        return False
    first = next(iter(getattr(owned.operator, "constants", ())), None)
    return not owned.constant.proportional or owned.name == first


def _start(owned: Owned, chain: Sequential) -> np.ndarray:
    """A value for each detector, if the operator has one and no other depends on it."""
    space, holders = owned.operator.output_space, sum(map(owned.is_in, chain))
    has_tensor = any(name == owned.name for name, _ in owned.operator.named_parameters())
    if (
        has_tensor
        or owned.constant.shared_only
        or holders > 1
        or not isinstance(space, TimelineSpace)
    ):
        return owned.value
    rows = chain.output_space.bands or 1, space.detectors
    return np.broadcast_to(owned.value, rows).copy()
