"""Noise weights that differ from scan to scan, and are blind to each detector's baseline."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from operators.core.base import LinearKernel
from operators.core.spaces import TimelineSpace
from operators.noise.white import WhiteWeights

# A combination of templates that keeps less of its power than this, among the others and on the
# valid samples, is left out.
LEAST_POWER = 1e-6


def gram_matrices(basis: NDArray, valid: NDArray) -> NDArray:
    """TᵀM T for each row's mask M, from T as (sample, template) and the masks as (row, sample)."""
    grams = np.repeat((basis.T @ basis)[None], len(valid), 0)
    for row in np.flatnonzero(~valid.all(-1)):
        if valid[row].mean() > 0.5:
            grams[row] -= (left_out := basis[~valid[row]]).T @ left_out
        else:
            grams[row] = (kept := basis[valid[row]]).T @ kept
    return grams


class ScanWeights(NamedTuple):
    """The weights of the samples from `start` on, and their templates as (sample, template)."""

    start: int
    weights: WhiteWeights
    templates: NDArray


class TemplateWeights(WhiteWeights):
    """W = Fᵀ W_scan F in each scan, where F = 1 − T (TᵀM T)⁻¹ TᵀM and M is the mask.

    F takes the best fit of the templates T off each detector, so W T = 0: no amount of them reaches
    the map. For white noise this is exactly their marginalisation. Samples that are in none of the
    `scans` have no weight. `sigma` is a typical level, to which `mask` refers each sample's weight.
    """

    def __init__(self, space: TimelineSpace, sigma: Any, scans: Sequence[ScanWeights]) -> None:
        super().__init__(space, sigma)
        self.mask = torch.zeros(space.shape)
        self._scans = [_Scan(*scan) for scan in scans]
        for scan in self._scans:
            level = (self.sigma / scan.weights.sigma).square()
            self.mask[..., scan.samples] = scan.weights.whole_mask() * level.float()

    def forward(self, values: Tensor) -> Tensor:
        return LinearKernel.apply(values, self._weigh, self._weigh)

    def adjoint(self, values: Tensor) -> Tensor:
        return self.forward(values)

    def _weigh(self, values: Tensor) -> Tensor:
        sources = values.cpu().reshape(-1, *self.input_space.shape)
        targets = torch.zeros_like(sources)
        for source, target in zip(sources, targets, strict=True):
            for scan in self._scans:
                target[..., scan.samples] = scan.weigh(source[..., scan.samples])
        return targets.reshape(values.shape).to(values.device)

    @property
    def baselines(self) -> list[tuple[int, NDArray]]:
        """Each scan's first sample, and its templates made orthonormal, as (sample, template)."""
        return [(scan.samples.start, scan.basis.numpy()) for scan in self._scans]

    @property
    def by_scan(self) -> list[tuple[slice, WhiteWeights]]:
        """Each scan's samples, and its weights before the templates."""
        return [(scan.samples, scan.weights) for scan in self._scans]

    def valid_by_detector(self) -> NDArray:
        """Less one for each template."""
        counts = super().valid_by_detector()
        return counts - sum(scan.ranks.reshape(counts.shape) for scan in self._scans)


class _Scan:
    def __init__(self, start: int, weights: WhiteWeights, templates: NDArray) -> None:
        self.weights, self.samples = weights, slice(start, start + len(templates))
        axes, sizes, _ = np.linalg.svd(templates, full_matrices=False)
        basis = axes[:, sizes > LEAST_POWER * sizes.max(initial=0)]
        self.mask = weights.whole_mask().reshape(-1, len(basis))
        powers, axes = np.linalg.eigh(gram_matrices(basis, self.mask.numpy() > 0))
        kept = powers > LEAST_POWER
        inverses = axes * (kept / powers.clip(LEAST_POWER))[:, None] @ axes.swapaxes(1, 2)
        self.basis, self.inverses = torch.from_numpy(basis), torch.from_numpy(inverses)
        self.ranks = kept.sum(-1)

    def _amplitudes(self, rows: Tensor, basis: Tensor) -> Tensor:
        return (self.inverses @ (rows @ basis).double()[..., None])[..., 0].to(rows.dtype)

    def weigh(self, values: Tensor) -> Tensor:
        basis, rows = self.basis.to(values.dtype), values.reshape(self.mask.shape) * self.mask
        rows.addmm_(self._amplitudes(rows, basis), basis.T, alpha=-1)
        weighted = self.weights(rows.reshape(values.shape))
        if type(self.weights) is WhiteWeights:
            return weighted  # which Fᵀ would leave as it is
        rows = weighted.reshape(rows.shape)
        rows.addmm_(self._amplitudes(rows, basis), basis.T, alpha=-1).mul_(self.mask)
        return rows.reshape(values.shape)
