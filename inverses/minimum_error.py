"""The minimum-error inverse of P: the unbiased map, then a learned filter on E and B."""

from collections.abc import Iterable
from functools import cached_property
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from inverses.chebyshev import ChebyshevInverse
from inverses.graph import CoObservationGraph
from inverses.solvers.blocks import inverse_root, times
from inverses.solvers.conjugate import Solution, conjugate_gradients, with_gradient
from inverses.training import minimise
from operators.core.harmonics import Harmonics
from operators.core.spaces import SpaceError
from operators.instrument.projection import Projection

KNOTS = 10
# Above this ratio of signal to noise the filter passes all, and a larger one only slows its solve.
MAX_SIGNAL_TO_NOISE = 1e4
TOLERANCE = 2e-3
MAX_STEPS = 1000


class MinimumErrorInverse(ChebyshevInverse):
    """(Q, U) → S (S + N)⁻¹ (Q, U), on each unbiased map; I is left as it is.

    N is each pixel's noise and S has the learned spectra of E and B, so the filter shrinks most
    where the map is shallow. The result is biased toward zero: see its transfer function.
    `log_spectra` is log(C_ℓ/N_ℓ) at knots even in √ℓ, with N_ℓ that of `training_variance`.
    """

    training_variance: Tensor

    def __init__(self, operator: Projection, graph: CoObservationGraph | None = None) -> None:
        super().__init__(operator, graph)
        if self.graph.space.stokes != "IQU":
            raise SpaceError("the minimum-error form filters E and B, so it needs an IQU sky")
        self.harmonics = Harmonics(self.graph.space)
        self.log_spectra = nn.Parameter(
            torch.zeros(2, KNOTS, dtype=torch.float64), requires_grad=False
        )
        self.register_buffer("training_variance", torch.tensor(0.0, dtype=torch.float64))
        root_ell = np.sqrt(np.arange(self.harmonics.lmax + 1))
        place = np.interp(root_ell, root_ell[[2, -1]], [0, KNOTS - 1])
        self._hats = torch.from_numpy(np.maximum(1 - np.abs(place - np.arange(KNOTS)[:, None]), 0))

    @cached_property
    def _noise(self) -> tuple[Tensor, float]:
        """R Rᵀ = N⁻¹: R as (map, pixel, 2, 2), in units of the least variance, and that unit."""
        graph = self.graph
        split = self.covariance.blocks.unflatten(-1, (-1, 3)).unflatten(-3, (-1, 3))
        own = split.diagonal(dim1=2, dim2=4).permute(0, 4, 1, 2, 3).flatten(0, 1)[..., 1:, 1:]
        unit = own[graph.solved].diagonal(dim1=-2, dim2=-1).mean(-1).min().item()
        return inverse_root(own / unit * graph.solved[..., None, None], stokes=2), unit

    def shrink(self, sky: Tensor) -> Tensor:
        """The filter, on one unbiased sky."""
        roots, unit = self._noise
        spectra = (self.log_spectra.double() @ self._hats).exp() * (
            self.training_variance.item() / unit or 1
        )
        spectra = spectra.clamp(max=MAX_SIGNAL_TO_NOISE)
        maps = [
            torch.cat([one[:1], self._wiener(one[1:], root, spectra)])
            for one, root in zip(self.graph.by_map(sky), roots, strict=True)
        ]
        return torch.stack(maps).reshape(sky.shape)

    def _wiener(self, maps: Tensor, root: Tensor, spectra: Tensor) -> Tensor:
        """S R (1 + RᵀSR)⁻¹ Rᵀ m."""

        def spread(whitened: Tensor) -> Tensor:
            return _HarmonicFilter.apply(times(root, whitened).T, spectra, self.harmonics)

        def system(whitened: Tensor) -> Tensor:
            return whitened + times(root.mT, spread(whitened).T)

        @torch.no_grad()
        def solve(source: Tensor) -> Tensor:
            steps = conjugate_gradients(system, torch.clone, torch.zeros_like(source), source)
            start = step = next(steps)
            for step in islice(steps, MAX_STEPS):
                if step.size < TOLERANCE**2 * start.size:
                    break
            return step.solution

        source = times(root.mT, maps.T)
        whitened = solve(source.detach())
        if source.requires_grad or spectra.requires_grad:
            whitened = with_gradient(whitened, source - system(whitened), solve)
        return spread(whitened)

    def finish(self, solution: Solution) -> Solution:
        solution.sky = self.shrink(solution.sky)
        return solution

    def learn(self, examples: Iterable[tuple[Tensor, Tensor]], steps: int = 1) -> None:
        """Minimise the error on the patch, from pairs of timelines and true skies on its pixels."""
        graph = self.graph
        with torch.no_grad():
            pairs = [
                (self.solve_projected(*graph.back_project(timelines), None).sky, sky)
                for timelines, sky in examples
            ]
        # For Gaussian skies the best spectra are the skies' own, so start from those.
        taper = graph.depth.sqrt()
        powers = []
        for _, sky in pairs:
            for one, window in zip(graph.by_map(sky), taper, strict=True):
                alm = self.harmonics.analyse((one[1:] * window).numpy())
                fraction = window.square().sum().item() / (12 * graph.space.nside**2)
                powers.append(self.harmonics.cross_spectra(alm, alm) / fraction)
        self.training_variance.fill_(self._noise[1])
        ratio = torch.from_numpy(np.mean(powers, axis=0)) / (
            self._noise[1] * self.harmonics.pixel_area
        )
        at_knots = ratio[:, 2:] @ self._hats[:, 2:].T / self._hats[:, 2:].sum(1).clamp(min=1e-9)
        self.log_spectra.data.copy_(at_knots.clamp(1e-6, MAX_SIGNAL_TO_NOISE).log())

        def losses() -> Iterable[Tensor]:
            for unbiased, sky in pairs:
                yield (
                    graph.by_map(self.shrink(unbiased) - sky).mT[graph.patch][:, 1:].square().mean()
                )

        minimise(losses, [self.log_spectra], steps)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, log_spectra [2×{KNOTS}]"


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
