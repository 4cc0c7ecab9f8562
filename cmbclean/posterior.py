"""The predictive posterior, summarised as its draws are made."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import chain, islice
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from cmbclean.networks.base import Method, Prediction
from qubicml.errors import InputError

PILOT_DRAWS = 8  # they place each pixel's grid
GRID = torch.linspace(-5, 5, 41)  # in standard deviations


@dataclass(frozen=True)
class Spectrum:
    """C_ℓ in µK² from ℓ = 2, free of the beam and the pixel window."""

    ell: NDArray
    value: NDArray  # of this sky, less the errors' own power
    sigma: NDArray  # about this sky's true spectrum
    cosmic_variance: NDArray  # √(2/(2ℓ + 1)) C_ℓ: a sky's scatter about the theory
    raw: NDArray  # of the mean map
    wiener: NDArray  # the paper's: `raw` × ⟨true⟩/⟨raw⟩ over simulations
    draws_mean: NDArray  # over the maps μ of the draws
    draws_sigma: NDArray  # the paper's error bars


@dataclass
class Posterior:
    """The mean over draws of the weights of N(μ, σ²). Maps are in µK_CMB, and NaN where unknown."""

    mean: NDArray
    aleatoric: NDArray  # the variance ⟨σ²⟩ that the data leave, in µK²
    epistemic: NDArray  # the variance of μ over the weights
    draws: int
    grid: NDArray | None = None  # (..., pixel, point): temperatures
    density: NDArray | None = None  # at those temperatures, in 1/µK
    error_spectra: NDArray | None = None
    spectrum: Spectrum | None = None
    doubts: list[str] = field(default_factory=list)

    @property
    def sigma(self) -> NDArray:
        """√(aleatoric + epistemic)."""
        return np.sqrt(self.aleatoric + self.epistemic)

    def __str__(self) -> str:
        medians = ", ".join(f"{x:.3g}" for x in np.nanmedian(np.atleast_2d(self.sigma), -1))
        return f"median standard deviation {medians} µK"

    @property
    def best_fit(self) -> NDArray:
        """Each pixel's mode, from a parabola through the logarithm of its density's top."""
        if self.grid is None or self.density is None:
            raise ValueError("this posterior was made without its densities")
        top = self.density.argmax(-1).clip(1, len(GRID) - 2)[..., None] + np.arange(-1, 2)
        left, middle, right = np.moveaxis(np.log(np.take_along_axis(self.density, top, -1)), -1, 0)
        _, centre, beyond = np.moveaxis(np.take_along_axis(self.grid, top, -1), -1, 0)
        return centre + (beyond - centre) * (right - left) / (2 * (2 * middle - left - right))


def predictions(
    method: Method, maps: NDArray, draws: int, seed: Any, scale: float = 1
) -> Iterator[Prediction]:
    """One sky's Normal for each draw of the weights, with σ times `scale`, on the CPU."""
    if draws < 1:
        raise InputError(f"the posterior needs at least 1 draw, not {draws}")
    generator = torch.Generator().manual_seed(int(np.random.default_rng(seed).integers(2**62)))
    device = next(method.buffers()).device
    with torch.no_grad():
        state = method.eval().encode(method.prepare(torch.tensor(maps[None]).to(device).float()))
    for _ in range(draws):
        with torch.no_grad():
            mean, sigma, spectrum = method.decode(state, generator)
        yield Prediction(
            mean[0].cpu(), scale * sigma[0].cpu(), None if spectrum is None else spectrum[0].cpu()
        )


def summarise(
    normals: Iterable[Prediction],
    densities: bool = True,
    visit: Callable[[Prediction], None] | None = None,
) -> Posterior:
    """The mixture's moments and densities, in memory that does not grow with the draws."""
    normals = iter(normals)
    pilot = list(islice(normals, PILOT_DRAWS))
    means, sigmas = torch.stack([x.mean for x in pilot]), torch.stack([x.sigma for x in pilot])
    centre = means.mean(0)
    width = (sigmas.square().mean(0) + means.var(0, correction=0)).sqrt()
    offsets = width[..., None] * GRID
    sums: dict[str, Tensor] = {}
    count = 0
    for normal in chain(pilot, normals):
        shift = normal.mean - centre
        terms = {"shift": shift, "square": shift**2, "variance": normal.sigma**2}
        if densities:
            pulls = (offsets - shift[..., None]).div_(normal.sigma[..., None])
            terms["density"] = (
                pulls.square_().clamp_(max=120).mul_(-0.5).exp_().div_(normal.sigma[..., None])
            )
        if normal.error_spectra is not None:
            terms["spectrum"] = normal.error_spectra
        for name, term in terms.items():
            sums[name] = sums[name].add_(term) if count else term.double()
        count += 1
        if visit:
            visit(normal)

    average = {name: total.numpy() / count for name, total in sums.items()}
    epistemic = (average["square"] - average["shift"] ** 2).clip(0)
    mean = centre.numpy() + average["shift"]
    posterior = Posterior(mean, average["variance"], epistemic, count)
    posterior.error_spectra = average.get("spectrum")
    if densities:
        posterior.grid = (centre[..., None] + offsets).numpy()
        posterior.density = average["density"] / np.sqrt(2 * np.pi)
    return posterior


def coverage_scale(pulls: NDArray) -> float:
    """The factor on σ that makes the 68% interval hold 68% of the errors of the median sky.

    A few skies are far harder than the rest, and must not widen the intervals of all.
    """
    return float(np.median(np.quantile(np.abs(pulls).reshape(len(pulls), -1), 0.6827, axis=1)))
