"""Noise weights for 1/f drifts, a mode common to a focal plane, and gaps."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch
from ducc0.fft import good_size
from torch import Tensor

from operators.core.base import LinearKernel, constant
from operators.core.spaces import TimelineSpace
from operators.noise.white import WhiteWeights

# Samples filtered together, few enough to stay in the processor's cache.
CHUNK_SAMPLES = 2**19
PADDING = 1.25
# A local mean is trusted down to this fraction of valid samples around it.
LEAST_SUPPORT = 0.05


def red_spectrum(frequency: Any, knee: Any, slope: Any, duration: float) -> Any:
    """(knee/f)^slope, level below 1/(2 duration), which a scan cannot tell from zero."""
    return (knee / frequency.clip(min=0.5 / duration)) ** slope


class CorrelatedWeights(WhiteWeights):
    """W = SᵀS, where S whitens noise with the cross-spectrum

        N_de(f) = σ_d² (1 + (knee/f)^slope) δ_de + c_d c_e (common_knee/f)^common_slope.

    S takes off the common mode and then each detector's drift. Each is a local mean over the valid
    samples alone, so gaps and the ends of scans let no drift through. W is linear and ignores
    flagged values, so the map is unbiased; far from gaps it is N⁻¹.

    `knee` (Hz), `slope` and `coupling` (c, in W) broadcast to (focal plane, detector), and the
    common mode's knee and slope to (focal plane,). Scans begin at `starts` and are independent.
    """

    def __init__(
        self,
        space: TimelineSpace,
        sigma: Any,
        valid: Any = None,
        *,
        period: float,
        starts: Sequence[int] = (0,),
        knee: Any = 0.0,
        slope: Any = 1.0,
        coupling: Any = 0.0,
        common_knee: Any = 0.0,
        common_slope: Any = 2.0,
    ) -> None:
        super().__init__(space, sigma, valid)
        shape = space.bands or 1, space.detectors
        sigma = self.sigma.expand(*space.shape[:-1], 1).reshape(shape)
        knee, slope, coupling = (constant(x).expand(shape) for x in (knee, slope, coupling))
        common = torch.stack([constant(x).expand(shape[0]) for x in (common_knee, common_slope)], 1)
        masks = None if self.mask is None else self.whole_mask().reshape(*shape, -1)
        self._pieces = [
            (
                (plane, slice(None), slice(start, stop)),
                _ScanWhitener(
                    torch.ones(1, stop - start) if masks is None else masks[plane, :, start:stop],
                    period,
                    sigma[plane],
                    (knee[plane], slope[plane]),
                    coupling[plane],
                    common[plane],
                ),
            )
            for plane in range(shape[0])
            for start, stop in pairwise(space.scan_edges(starts).tolist())
        ]

    def forward(self, values: Tensor) -> Tensor:
        return LinearKernel.apply(values, self._weigh, self._weigh)

    def adjoint(self, values: Tensor) -> Tensor:
        return self.forward(values)

    def _weigh(self, values: Tensor) -> Tensor:
        space = self.input_space
        sources = values.cpu().reshape(-1, space.bands or 1, space.detectors, space.samples)
        targets = torch.empty_like(sources)
        for source, target in zip(sources, targets, strict=True):
            for place, whitener in self._pieces:
                whitener.weigh(source[place], target[place])
        return targets.reshape(values.shape).to(values.device)


class _LocalMean:
    """k(0) · (k ∗ x)/(k ∗ support) for a low-pass k, where x is zero wherever the support is."""

    def __init__(self, response: Tensor, length: int, support: Tensor) -> None:
        self.response, self.length = response.float(), length
        whole = self.response[:, :1]
        fraction = self._convolve(support, self.response) / whole.clamp(min=1e-30)
        self.scale = fraction.clamp_(min=LEAST_SUPPORT).reciprocal_()

    def _convolve(self, values: Tensor, response: Tensor) -> Tensor:
        spectrum = torch.fft.rfft(values, self.length)
        return torch.fft.irfft(spectrum * response, self.length)[:, : values.shape[-1]]

    def __call__(self, values: Tensor, rows: slice = slice(None)) -> Tensor:
        return self._convolve(values, _rows(self.response, rows)).mul_(_rows(self.scale, rows))

    def transposed(self, values: Tensor, rows: slice = slice(None)) -> Tensor:
        return self._convolve(values * _rows(self.scale, rows), _rows(self.response, rows))


def _rows(values: Tensor, rows: slice) -> Tensor:
    """The rows, or the one row that all detectors share."""
    return values if len(values) == 1 else values[rows]


class _ScanWhitener:
    """SᵀS for one scan of one focal plane."""

    def __init__(
        self,
        mask: Tensor,
        period: float,
        sigma: Tensor,
        drift: tuple[Tensor, Tensor],
        coupling: Tensor,
        common: Tensor,
    ) -> None:
        samples = mask.shape[-1]
        length = good_size(int(PADDING * samples) + 1, True)
        frequency = torch.fft.rfftfreq(length, period, dtype=torch.float64)
        self.mask, self.inverse_sigma = mask, 1 / sigma[:, None]
        self.chunk = max(1, CHUNK_SAMPLES // length)

        shared = all(x.min() == x.max() for x in drift)
        knee, slope = (x[:1, None] if shared else x[:, None] for x in drift)
        own = 1 + red_spectrum(frequency, knee, slope, samples * period)
        self.drift = _LocalMean(1 - own**-0.5, length, mask) if knee.any() else None

        # The common mode lies along one unit vector in the space of whitened detectors.
        direction = coupling / sigma
        strength = direction.square().sum()
        self.common = None
        if strength > 0 and common[0] > 0:
            self.direction = direction / strength.sqrt()
            excess = (
                strength
                * red_spectrum(frequency, common[0], common[1], samples * period)
                / own.mean(0)
            )
            support = mask if len(mask) == 1 else self.direction.square().float()[None] @ mask
            self.common = _LocalMean(1 - (1 + excess[None]) ** -0.5, length, support)

    def weigh(self, source: Tensor, out: Tensor) -> None:
        inverse_sigma = self.inverse_sigma.to(out.dtype)
        chunks = [slice(first, first + self.chunk) for first in range(0, len(out), self.chunk)]
        torch.mul(source, inverse_sigma, out=out).mul_(self.mask)
        if self.common:
            direction = self.direction.to(out.dtype)[:, None]
            out.addcmul_(direction, self.common(direction.T @ out), value=-1).mul_(self.mask)
        if self.drift:
            for rows in chunks:
                part, mask = out[rows], _rows(self.mask, rows)
                part.sub_(self.drift(part, rows)).mul_(mask)
                part.sub_(self.drift.transposed(part, rows)).mul_(mask)
        if self.common:
            out.addcmul_(direction, self.common.transposed(direction.T @ out), value=-1).mul_(
                self.mask
            )
        out.mul_(inverse_sigma)
