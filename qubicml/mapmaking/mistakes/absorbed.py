"""Mistakes that pass χ², because the noise was estimated from what they leave of the timelines.

Three signs are cheap to look for. Neighbouring detectors see nearly the same sky, so they share an
error in the model, and not their noise. Timelines that are out of order give a map with no sky. And
noise does not follow the sky's signal or its slope, as errors in gain and in timing do. The
atmosphere gives the first sign too, and a simulation of noise the second, so a sign only starts the
search for a cause.
"""

from typing import cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from inverses.solvers.covariance import PixelCovariance
from inverses.solvers.map_equations import MapEquations
from inverses.solvers.map_term import MapTerm
from inverses.solvers.normal import visit
from qubicml.atmosphere.fit import neighbour_correlations
from qubicml.data.dataset import Dataset
from qubicml.data.member import Member
from qubicml.data.noise import NoiseModel
from qubicml.errors import InputError
from qubicml.mapmaking.gains import measure_gains
from qubicml.mapmaking.goodness import CHI_SQUARED_SLACK
from qubicml.mapmaking.mistakes.search import Diagnosis, search

# The share of the residual's variance that neighbours have in common, beyond the whole focal plane:
# from which it is a sign, and from which an empty map beside it needs no known cause.
SHARED, MOSTLY_SHARED = 0.05, 0.15
# A map is empty if I scatters by less than so many σ, with a σ in µK that would show the CMB.
EMPTY_SCATTER, DEEP_UK = 3.0, 15.0
# With a σ above this, no mistake about the diffuse sky could show, while the atmosphere would.
SHALLOW_UK = 1000.0
# It follows the signal if that explains so many standard deviations of it, and this share of χ².
SIGNIFICANT, FOLLOWED = 10, 0.005
MOST_SAMPLES = 2**13  # of a chunk, on which neighbours are compared


def absorbed_mistake(
    dataset: Dataset,
    equations: MapEquations,
    sky: Tensor,
    covariance: PixelCovariance,
    observed: tuple[MapEquations, Tensor] | None = None,
) -> Diagnosis | None:
    """A mistake for which χ² would have failed, had the observations stated their noise.

    `sky` solves the `equations` of the dataset. Under MPI, call it on all ranks.
    `observed` are other equations and their sky, if it is those whose terms give the timelines.
    """
    estimated = [
        x.noise != x.stated_noise and not any(scan.layers for scan in x.repairs or ())
        for x in dataset.members
    ]
    if not any(estimated):
        return None
    scatter, sigma = _levels(equations, sky, covariance)
    if sigma.min() > SHALLOW_UK:
        return None
    empty = np.all((scatter < EMPTY_SCATTER * sigma) & (sigma < DEEP_UK))
    observed = observed or (equations, sky)
    shared, lag = (np.where(estimated, x, -np.inf) for x in _signs(dataset, *observed))
    least = FOLLOWED * equations.valid_samples
    worst = np.maximum(shared / SHARED, lag / max(SIGNIFICANT**2, least / len(dataset)))
    member = dataset.members[worst.argmax()]
    gains = measure_gains(dataset, *observed)
    uneven = gains.significance > SIGNIFICANT and gains.excess > least
    if not (worst.max() > 1 or empty or uneven):
        return None
    if found := dataset.ranks.on_leader(lambda: _cause(member)):
        return found
    explanation = (
        "neighbouring detectors see one sky, yet the map holds none: check that the pointing "
        "belongs to these timelines"
    )
    return (
        Diagnosis(member.name, 1.0, None, explanation)
        if empty and shared.max() > MOSTLY_SHARED
        else None
    )


def _cause(member: Member) -> Diagnosis | None:
    try:
        found = search(member, 1, noise_is_bound=True)
    except InputError:  # the excerpt alone makes no map
        return None
    # Weights for drifts hide most of a slow error, so any fall that names a cause then counts.
    slack = 0 if cast(NoiseModel, member.noise).correlated else CHI_SQUARED_SLACK
    after = found.tried.get(str(found.cause), np.inf)
    return found if (1 + slack) * after < found.chi_squared else None


def _levels(equations: MapEquations, sky: Tensor, covariance: PixelCovariance) -> NDArray:
    """The scatter of I and its σ on each patch, in µK, as (2, map)."""
    maps, variances = equations.by_map(sky)[:, 0], equations.diagonal_of(covariance.blocks)[:, 0]
    levels = [
        (values[patch].std(correction=0).item(), variance[patch].mean().sqrt().item())
        for values, variance, patch in zip(maps, variances, equations.patch, strict=True)
        if patch.any()
    ]
    return np.transpose(levels)


@torch.no_grad()
def _signs(dataset: Dataset, equations: MapEquations, sky: Tensor) -> tuple[NDArray, NDArray]:
    """For each observation: (ρ_near − ρ_any)/(1 − ρ_any), from the correlations ρ of its residuals
    r; and (ṡᵀW r)²/(ṡᵀW ṡ), the χ² that the slope ṡ of the map's timelines explains.
    """

    def measure(_: int, term: MapTerm, values: Tensor) -> tuple[NDArray, list[float]]:
        signal = term.observe(equations.part_for(term, sky).float())
        slope, left = signal.roll(-1, -1).sub_(signal.roll(1, -1)), signal.neg_().add_(values)
        weighted = term.weights(slope)
        products = [torch.linalg.vecdot(weighted, x).double().sum().item() for x in (left, slope)]
        every = np.s_[..., :: -(-values.shape[-1] // MOST_SAMPLES)]
        some = left[every].double() * term.white.whole_mask()[every]
        return some.numpy().reshape(*term.valid_by_detector.shape, -1), products

    sums = np.zeros((len(dataset), 5))
    for number, _, (planes, products) in visit([equations], dataset.read, measure):
        chunk = dataset.chunks[number]
        centres = np.array(chunk.geometry.bare().instrument.hardware.detectors.centres_m)
        correlations = planes.shape[-1] * sum(neighbour_correlations(x, centres) for x in planes)
        sums[chunk.member] += np.r_[correlations, products]
    weight, near, overall, along, strength = dataset.ranks.total(sums).T
    shared = (near - overall) / (weight - overall).clip(1e-300)
    return shared, along**2 / strength.clip(1e-300)
