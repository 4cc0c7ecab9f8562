"""What an estimate of the CMB says about its own error, the CMB being smooth and Gaussian."""

from collections.abc import Sequence

import torch
from torch import Tensor

from cmbclean.networks.averaging import Level

ROUGHNESS_SCALES = 3
NEIGHBOURHOOD = 14  # pixels that count in two rounds of averaging
MEDIAN_TO_SIGMA = 1.48


def evidence_count(levels: Sequence[Level]) -> int:
    return ROUGHNESS_SCALES + len(levels[1:3]) + 1


def evidence(levels: Sequence[Level], estimate: Tensor, error: Tensor, shapes: Tensor) -> Tensor:
    """Guesses at the error of `estimate` (pixel, sky) in units of `error`, as (pixel, sky, guess).

    Each is scaled by error²/(error² + CMB²) or the like, so it vanishes where the error is small.
    `shapes` (pixel, sky, shape) are CMB-free maps of size 1 that the error may follow.
    """
    around = levels[0].around
    smooth = around(estimate)
    rough = estimate - smooth
    scales = torch.stack([rough - around(rough), rough, smooth - around(smooth, 3)], -1)
    cmb = MEDIAN_TO_SIGMA * scales[::7].detach().abs().median(0).values + 1e-6
    wiener = scales * error[..., None] / (cmb**2 + 0.1 * error[..., None] ** 2)
    with torch.no_grad():
        # Regress the rough part on the shapes', as an ILC would, locally and over the sky.
        columns = error[..., None] * shapes
        columns = torch.cat([columns - around(columns), rough[..., None]], -1)
        columns /= (cmb[:, 1] ** 2 + 0.03 * error**2).sqrt()[..., None]
        products = columns[..., :-1, None] * columns[..., None, :]
        ridge = shapes.shape[-1] * torch.eye(shapes.shape[-1], device=shapes.device)

        def solve(sums: Tensor) -> Tensor:
            return torch.linalg.solve(sums[..., :-1] + ridge, sums[..., -1])

        fits = [solve(products.sum(0, keepdim=True) / 3)]
        for depth, level in enumerate(levels[1:3], 1):
            products = levels[depth - 1].down(products)
            fit = solve(level.around(products, 2) * NEIGHBOURHOOD * 4**depth)
            for finer in reversed(levels[:depth]):
                fit = finer.up(fit)
            fits.append(fit)
    return torch.cat([wiener, torch.stack([(fit * shapes).sum(-1) for fit in fits], -1)], -1)
