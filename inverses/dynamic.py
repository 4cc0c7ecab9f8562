"""Inverses that share a physical parameter: the time constant τ, or the air's water vapour."""

import torch
from torch import Tensor, nn

from inverses.base import Inverse, inverts
from operators.instrument.airmass import Airmass
from operators.instrument.bolometer import Bolometer, steps


@inverts(Airmass)
class AirmassInverse(Inverse):
    """Tm⁻¹: × exp((τ_dry + κ w)/sin e), with the operator's own water vapour w."""

    kind = "dynamic"
    operator: Airmass

    def forward(self, values: Tensor) -> Tensor:
        return values / self.operator.transmission().to(values.dtype)


@inverts(Bolometer)
class BolometerInverse(Inverse):
    """B⁻¹: x_t = (y_t − a y_{t−1}) / (1 − a), with a = exp(−Δt/τ). Exact on sampled data."""

    kind = "dynamic"
    operator: Bolometer

    @property
    def tau(self) -> nn.Parameter:
        """In seconds. It is the operator's own."""
        return self.operator.tau

    def forward(self, values: Tensor) -> Tensor:
        decay = self.operator.decay()[..., None]
        return values + steps(values, self.operator.edges) * (decay / (1 - decay)).to(values.dtype)


class ContinuousBolometerInverse(BolometerInverse):
    """B⁻¹ = 1 + iωτ, the limit of Δt ≪ τ, applied to each scan in Fourier space."""

    exact = False

    def forward(self, values: Tensor) -> Tensor:
        edges, scans = self.operator.edges, []
        for scan in values.tensor_split(edges[1:-1].tolist(), dim=-1):
            # With its mirror image the scan is periodic without a jump, which would ring.
            mirrored = torch.cat([scan, scan.flip(-1)], dim=-1)
            omega = (
                2
                * torch.pi
                * torch.fft.rfftfreq(mirrored.shape[-1], self.operator.period, dtype=torch.float64)
            )
            spectrum = torch.fft.rfft(mirrored)
            response = (1 + 1j * omega * self.tau[..., None]).to(spectrum.dtype)
            scans.append(torch.fft.irfft(spectrum * response)[..., : scan.shape[-1]])
        return torch.cat(scans, dim=-1)
