"""The map filter of least error: a learned Wiener filter on E and B."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from inverses.solvers.conjugate_gradient import Iteration, solve_until, with_gradient
from inverses.solvers.covariance import PixelCovariance
from inverses.solvers.map_equations import MapEquations
from inverses.solvers.pixel_blocks import inverse_root, times
from operators.core.base import as_floats
from operators.core.harmonics import Harmonics
from operators.core.spaces import SpaceError

KNOTS = 10
# Above this ratio of signal to noise the filter passes all, and a larger one only slows its solve.
MAX_SIGNAL_TO_NOISE = 1e4
TOLERANCE = 2e-3
MAX_STEPS = 1000


def require_polarised(equations: MapEquations) -> None:
    if equations.space.stokes != "IQU":
        raise SpaceError("the minimum-error form filters E and B, so it needs an IQU sky")


class WienerFilter:
    """(Q, U) → S (S + N)⁻¹ (Q, U), on each unbiased map of the equations; I is left as it is.

    N is each pixel's noise and S has the learned spectra of E and B, so the filter shrinks most
    where the map is shallow. The result is biased toward zero: see its transfer function.
    `log_spectra` is log(C_ℓ/N_ℓ) at knots even in √ℓ, with N_ℓ that of `training_variance`.
    `learn` sets both in place.
    """

    def __init__(
        self,
        equations: MapEquations,
        covariance: PixelCovariance,
        log_spectra: Tensor | None = None,
        training_variance: Tensor | None = None,
    ) -> None:
        require_polarised(equations)
        self.equations, self.harmonics = equations, Harmonics(equations.space)
        self.log_spectra = torch.zeros(2, KNOTS).double() if log_spectra is None else log_spectra
        self.training_variance = (
            torch.zeros(()).double() if training_variance is None else training_variance
        )
        root_ell = np.sqrt(np.arange(self.harmonics.lmax + 1))
        place = np.interp(root_ell, root_ell[[2, -1]], [0, KNOTS - 1])
        self._hats = torch.from_numpy(np.maximum(1 - np.abs(place - np.arange(KNOTS)[:, None]), 0))

        split, solved = (
            covariance.blocks.unflatten(-1, (-1, 3)).unflatten(-3, (-1, 3)),
            equations.solved,
        )
        own = split.diagonal(dim1=2, dim2=4).permute(0, 4, 1, 2, 3).flatten(0, 1)[..., 1:, 1:]
        #: The least variance, and in its units R, with R Rᵀ = N⁻¹, as (map, pixel, 2, 2).
        self._unit = own[solved].diagonal(dim1=-2, dim2=-1).mean(-1).min().item()
        self._roots = inverse_root(own / self._unit * solved[..., None, None], stokes=2)

    def __call__(self, sky: Tensor) -> Tensor:
        """For one unbiased sky on the pixels seen."""
        scale = self.training_variance.item() / self._unit or 1
        spectra = (self.log_spectra.double() @ self._hats).exp() * scale
        spectra = spectra.clamp(max=MAX_SIGNAL_TO_NOISE)
        maps = [
            torch.cat([one[:1], self._wiener(one[1:], root, spectra)])
            for one, root in zip(self.equations.by_map(sky), self._roots, strict=True)
        ]
        return self.equations.from_maps(torch.stack(maps).reshape(self.equations.map_space.shape))

    def _wiener(self, maps: Tensor, root: Tensor, spectra: Tensor) -> Tensor:
        """S R (1 + RᵀSR)⁻¹ Rᵀ m."""

        def spread(whitened: Tensor) -> Tensor:
            return _HarmonicFilter.apply(times(root, whitened).T, spectra, self.harmonics)

        def system(whitened: Tensor) -> Tensor:
            return whitened + times(root.mT, spread(whitened).T)

        def stop(run: Iteration) -> bool:
            return run.rhos[-1] < TOLERANCE**2 * run.rhos[0] or len(run.alphas) >= MAX_STEPS

        def solve(source: Tensor) -> Tensor:
            return solve_until(system, torch.clone, source, stop).solution

        source = times(root.mT, maps.T)
        whitened = solve(source.detach())
        if source.requires_grad or spectra.requires_grad:
            whitened = with_gradient(whitened, source - system(whitened), solve)
        return spread(whitened)

    def learn(self, skies: Iterable[Any]) -> None:
        """Take S from true skies on the pixels seen, which is best if they are Gaussian."""
        equations = self.equations
        taper = equations.depth.sqrt()
        powers = []
        for sky in map(as_floats, skies):
            for one, window in zip(equations.by_map(sky), taper, strict=True):
                alm = self.harmonics.analyse((one[1:] * window).numpy())
                fraction = window.square().sum().item() / (12 * equations.space.nside**2)
                powers.append(self.harmonics.cross_spectra(alm, alm) / fraction)
        self.training_variance.fill_(self._unit)
        ratio = torch.from_numpy(np.mean(powers, axis=0)) / (self._unit * self.harmonics.pixel_area)
        at_knots = ratio[:, 2:] @ self._hats[:, 2:].T / self._hats[:, 2:].sum(1).clamp(min=1e-9)
        self.log_spectra.data.copy_(at_knots.clamp(1e-6, MAX_SIGNAL_TO_NOISE).log())


class _HarmonicFilter(torch.autograd.Function):
    """`Harmonics.filter` in float32, differentiable in the maps and in the response."""

    @staticmethod
    def forward(ctx: Any, maps: Tensor, response: Tensor, harmonics: Harmonics) -> Tensor:
        ctx.harmonics = harmonics
        ctx.save_for_backward(maps, response)
        filtered = harmonics.filter(
            maps.detach().float().numpy(), response.detach().float().numpy()
        )
        return torch.from_numpy(filtered).double()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, None]:
        (maps, response), harmonics = ctx.saved_tensors, ctx.harmonics
        alms = (harmonics.analyse(x.detach().numpy()) for x in (gradient, maps))
        modes = (2 * np.arange(harmonics.lmax + 1) + 1) / harmonics.pixel_area
        by_ell = torch.from_numpy(harmonics.cross_spectra(*alms) * modes)
        return _HarmonicFilter.apply(gradient, response, harmonics), by_ell, None
