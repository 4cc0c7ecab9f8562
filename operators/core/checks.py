"""Measurements on an operator, for checking one that you have written."""

import torch

from operators.core.base import Operator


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
