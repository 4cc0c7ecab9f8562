"""Each pixel's noise covariance between maps and Stokes parameters: the blocks of A⁻¹."""

from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor

from inverses.solvers.conjugate_gradient import LinearMap, solve_to_share
from inverses.solvers.map_equations import MapEquations
from inverses.solvers.pixel_blocks import by_pixel, times
from inverses.solvers.terms import random_signs

# Pixels are pooled around these depths. Those below the last take its correction.
DEPTHS = (0.005, 0.02, 0.06, 0.15, 0.35, 0.6, 1.0)
# Relative errors in the variance: from stopping a solve, and from the randomness of the probes.
SOLVE_ERROR = 0.02
PROBE_ERROR = 0.06
MAX_PROBES = 8
PASS_BUDGET = 50  # after which no new probe is started


@dataclass(frozen=True)
class PixelCovariance:
    """`blocks` is (group, pixel, m, m); `passes` is what it cost."""

    blocks: Tensor
    passes: int


@torch.no_grad()
def pixel_covariance(equations: MapEquations, precondition: LinearMap) -> PixelCovariance:
    """R K Rᵀ, where D⁻¹ = R Rᵀ is the covariance if all other pixels were known.

    K is the block of (RᵀAR)⁻¹, which varies slowly with depth. For random signs z, the mean of
    z (RᵀAR)⁻¹z over pixels of like depth estimates it (Hutchinson 1990), and the part of that
    solution which does not follow z gives the estimate's own error.
    """
    if "covariance" in equations.stored:
        return PixelCovariance(equations.stored["covariance"], passes=0)
    root, stokes = equations.root, len(equations.space.stokes)
    deep = equations.solved & (equations.depth > DEPTHS[0])
    space = equations.map_space
    probed, on_patch = (
        by_pixel(x.repeat_interleave(stokes, 0).reshape(space.shape), space, equations.groups)
        for x in (deep, equations.patch)
    )
    pools = _pools(equations.depth.reshape(equations.groups, -1, equations.depth.shape[-1]).mean(1))
    unwhiten = equations.blocks @ root  # R⁻ᵀ

    generator = torch.Generator().manual_seed(0)
    products, counts = torch.zeros_like(root), torch.zeros_like(root)
    passes, variance = 0, 0.0
    for probes in range(1, MAX_PROBES + 1):
        signs = random_signs(probed.shape, generator) * probed
        solution, used = solve_to_share(
            partial(equations, precision=torch.float32),
            precondition,
            equations.from_pixels(times(unwhiten, signs)),
            SOLVE_ERROR,
        )
        whitened = times(unwhiten.mT, equations.by_pixel(solution))
        products += whitened[..., None] * signs[..., None, :]
        counts += signs.abs()[..., None] * signs.abs()[..., None, :]
        passes += used
        along = (whitened * signs * on_patch).sum(1)
        across = (whitened.square() * on_patch).sum(1) - along**2 / on_patch.sum(1).clamp(min=1)
        variance += (2 * across / along**2).nan_to_num(0, 0).max().item()
        if variance < (PROBE_ERROR * probes) ** 2 or passes >= PASS_BUDGET:
            break

    def pooled(values: Tensor) -> Tensor:
        return (pools.mT @ values.flatten(-2)).unflatten(-1, values.shape[-2:])

    # One pixel's worth of the identity keeps an empty pool defined.
    identity = torch.eye(root.shape[-1], dtype=root.dtype)
    factors = (pooled(products) + identity) / (pooled(counts) + 1)
    sizes, axes = torch.linalg.eigh((factors + factors.mT) / 2)
    factors = axes * sizes.clamp(min=1e-3 * sizes.amax(-1, keepdim=True))[..., None, :] @ axes.mT
    return PixelCovariance(
        root @ (pools @ factors.flatten(-2)).reshape(root.shape) @ root.mT, passes
    )


def _pools(depth: Tensor) -> Tensor:
    """Each pixel's share in the pools on either side of its depth, as (group, pixel, pool)."""
    place = np.interp(
        np.log(np.maximum(depth.numpy(), DEPTHS[0])), np.log(DEPTHS), range(len(DEPTHS))
    )
    return torch.from_numpy(np.maximum(1 - np.abs(place[..., None] - np.arange(len(DEPTHS))), 0))
