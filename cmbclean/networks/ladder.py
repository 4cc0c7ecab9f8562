"""The best linear estimate for each rung of a ladder, such as brightness, blended between rungs."""

import torch
from torch import Tensor, nn

RUNGS = 8
REWEIGHTINGS = 3


class Ladder(nn.Module):
    """Templates t and a height h → whitened templates, the regression β(h)·t of a target, its σ(h).

    Rung k holds the inverse Cholesky factor of the covariance of (t, target) near its height.
    """

    span: Tensor
    matrices: Tensor
    log_errors: Tensor

    def __init__(self, templates: int) -> None:
        super().__init__()
        self.register_buffer("span", torch.tensor([0.0, 1.0]))
        self.register_buffer("matrices", torch.zeros(templates, RUNGS, templates + 1))
        self.register_buffer("log_errors", torch.zeros(RUNGS))

    def _distances(self, heights: Tensor) -> Tensor:
        low, high = self.span
        place = ((heights - low) / (high - low)).clamp(0, 1) * (RUNGS - 1)
        return (place[..., None] - torch.arange(RUNGS, device=place.device)).abs()

    def fit(self, templates: Tensor, heights: Tensor, target: Tensor) -> None:
        """From samples (sample, template). Outliers count less, as under a Student's t."""
        self.span.copy_(heights.quantile(heights.new_tensor([0.005, 0.999])) + self.span / 100)
        samples = torch.cat([templates, target[:, None]], -1).double()
        size = samples.shape[1]
        for rung, nearness in enumerate(torch.exp(-2 * self._distances(heights).T.double() ** 2)):
            near = nearness > 1e-3 * nearness.max()
            rows, weights = samples[near], nearness[near] / nearness[near].sum()
            trust = torch.ones_like(weights)
            for _ in range(REWEIGHTINGS):
                covariance = rows.T @ (rows * (weights * trust)[:, None])
                covariance += torch.diag(1e-11 * covariance.diag() + 1e-16 * covariance.trace())
                whitening = torch.linalg.cholesky(covariance).inverse()
                trust = (size + 4) / (4 + (rows @ whitening.T).square().sum(1))
            self.matrices[:, rung, :-1] = whitening[:-1, :-1].T
            self.matrices[:, rung, -1] = -whitening[-1, :-1] / whitening[-1, -1]
            self.log_errors[rung] = -whitening[-1, -1].log()

    def forward(self, templates: Tensor, heights: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        hats = (1 - self._distances(heights)).clamp(0)
        spread = (templates[..., None] * hats[..., None, :]).flatten(-2)
        blended = spread @ self.matrices.flatten(0, 1)
        return blended[..., :-1], blended[..., -1], (hats @ self.log_errors).exp()
