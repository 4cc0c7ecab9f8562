"""Measurements on an operator, for checking one that you have written."""

from weakref import WeakSet

import torch
from torch import Tensor

from operators.core.base import Operator
from operators.core.spaces import Space

# Relative errors above this are not rounding, even in an operator that computes in float32.
MISMATCH = 1e-4
# Linearity is tried on values above any sky's in µK, and below any timeline's in W.
LARGE, SMALL = 1e6, 1e-21

_found_linear: WeakSet[Operator] = WeakSet()


@torch.no_grad()
def dot_test(operator: Operator, dtype: torch.dtype = torch.float64, seed: int = 0) -> float:
    """|⟨y, Hx⟩ − ⟨Hᵀy, x⟩| / (|y| |Hx|) for random x and y: near rounding for a true adjoint."""
    generator = torch.Generator().manual_seed(seed)
    x = torch.randn(operator.input_space.shape, generator=generator, dtype=dtype)
    image = operator(x).double()
    # With y close to Hx the products are large, so that an error in the adjoint cannot hide.
    noise = torch.randn(image.shape, generator=generator, dtype=torch.float64)
    y = (image / image.square().mean().sqrt() + noise).to(dtype)
    difference = (y * image).sum() - (operator.T(y).double() * x).sum()
    return (difference.abs() / (y.double().norm() * image.norm())).item()


@torch.no_grad()
def condition_number(operator: Operator, cutoff: float = 1e-7) -> float:
    """cond(HᵀH) = (s_max/s_min)², over singular values above `cutoff` · s_max. It is dense."""
    values = torch.linalg.svdvals(operator.dense())
    return (values[0] / values[values > cutoff * values[0]][-1]).item() ** 2


def is_built_in(operator: Operator) -> bool:
    """Whether it computes only what a class of these packages does, which their tests check."""
    modules = (getattr(type(operator), name).__module__ for name in ("forward", "adjoint"))
    return all(module.startswith(("operators.", "inverses.")) for module in modules)


def random_values(space: Space, seed: int = 0) -> Tensor:
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(space.shape, generator=generator, dtype=torch.float64)


def mismatch(found: Tensor, expected: Tensor) -> float:
    """|found − expected|/|expected|, or infinity if that is not a number."""
    if torch.equal(found, expected):
        return 0.0
    return ((found - expected).norm() / expected.norm()).nan_to_num(torch.inf).item()


@torch.no_grad()
def require_linear(*operators: Operator) -> None:
    """Refuse any user's operator within these that is not linear, or whose adjoint is wrong."""
    for operator in (member for one in operators for member in one.modules()):
        if not isinstance(operator, Operator) or is_built_in(operator) or operator in _found_linear:
            continue
        name, (x, y) = (
            type(operator).__name__,
            (random_values(operator.input_space, n) for n in (0, 1)),
        )
        image = operator(LARGE * x) / LARGE
        added = mismatch(operator(LARGE * (x + y)) / LARGE - operator(y), image)
        scaled = mismatch(operator(-SMALL * x) / -SMALL, image)
        if max(added, scaled) > MISMATCH:
            raise ValueError(
                f"{name} is not linear, as map-making needs: H(a x + y) differs from a H x + H y. "
                "Take a known offset or distortion out of the timelines first"
            )
        if type(operator).adjoint is not Operator.adjoint and dot_test(operator) > MISMATCH:
            raise ValueError(f"the adjoint of {name} is not its transpose: mend it, or remove it")
        _found_linear.add(operator)
