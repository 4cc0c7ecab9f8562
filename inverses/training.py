"""Fitting a few parameters while all others stay frozen."""

from collections.abc import Callable, Iterable

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.utils import parameters_to_vector

# The first step moves the parameters by this share of their mean size.
FIRST_STEP = 0.2


def minimise(
    losses: Callable[[], Iterable[Tensor]], parameters: Iterable[Tensor], steps: int
) -> list[float]:
    """Lower the sum of `losses()` by L-BFGS, for at most `steps` steps. Returns each sum tried."""
    from scipy.optimize import minimize

    chosen = [parameter for parameter in parameters if parameter.numel()]
    if not chosen:
        raise ValueError("there is no parameter to train")
    wanted = [parameter.requires_grad for parameter in chosen]
    start = parameters_to_vector(chosen).detach().double()
    scale = torch.cat(
        [(p.detach().abs().mean() or torch.tensor(1.0)).expand(p.numel()) for p in chosen]
    )
    scale, best = FIRST_STEP * scale.double(), np.zeros(len(start))
    history: list[float] = []

    def move(offset: NDArray) -> None:
        values = (start + scale * torch.from_numpy(offset)).split([p.numel() for p in chosen])
        for parameter, value in zip(chosen, values, strict=True):
            parameter.data.copy_(value.reshape(parameter.shape))

    def evaluate(offset: NDArray) -> tuple[float, NDArray]:
        move(offset)
        total, gradient = 0.0, torch.zeros_like(start)
        for loss in losses():
            total += loss.item()
            gradient += parameters_to_vector(
                torch.autograd.grad(loss, chosen, materialize_grads=True)
            )
        if not history or total < min(history):
            best[:] = offset
        history.append(total)
        unit = history[0] or 1.0
        return total / unit, (gradient * scale).numpy() / unit

    try:
        for parameter in chosen:
            parameter.requires_grad_()
        with torch.enable_grad():
            limits = {"maxiter": steps, "maxfun": 2 * steps}
            minimize(evaluate, best.copy(), jac=True, method="L-BFGS-B", options=limits)
    finally:
        move(best)
        for parameter, flag in zip(chosen, wanted, strict=True):
            parameter.requires_grad_(flag)
    return history
