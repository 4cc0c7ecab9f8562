"""The map-making equation of a dataset."""

from collections.abc import Callable, Mapping
from functools import cache, partial

import torch
from numpy.typing import NDArray
from torch import Tensor

from inverses.solvers.continuous import equations_of, is_continuous, term_of
from inverses.solvers.map_equations import MapEquations
from inverses.solvers.map_term import MapTerm
from inverses.solvers.normal import Prior
from inverses.solvers.terms import Chunks
from operators.core.base import Operator
from qubicml.data.chunk import Chunk
from qubicml.data.dataset import Dataset
from qubicml.errors import InputError
from qubicml.instrument.acquisition import Acquisition

#: A forward chain in place of the instrument's own: for one observation the chain itself, and
#: otherwise a function that builds it from each one's acquisition.
Chain = Operator | Callable[[Acquisition], Operator] | None


def chain_of(chunk: Chunk, chain: Chain) -> tuple[Operator, Acquisition]:
    """A chunk's H, and its acquisition."""
    if isinstance(chain, Operator):
        return chain, chunk.geometry.bare()
    acquisition = chunk.acquisition
    return chain(acquisition) if chain else acquisition.full_operator(), acquisition


def _term_of(chunk: Chunk, chain: Chain) -> MapTerm | None:
    if (valid := chunk.valid) is not None and not valid.any():
        return None
    chain, acquisition = chain_of(chunk, chain)
    weights, within = chunk.weights(acquisition, valid), (chunk.span.first, chunk.source.samples)
    return term_of(
        chain, weights, acquisition.pointing.period, within, chunk.span.start - chunk.span.first
    )


def map_equations(
    dataset: Dataset,
    prior: Prior | None = None,
    chain: Chain = None,
    precision: torch.dtype = torch.float32,
    *,
    pixels: NDArray | None = None,
    stored: Mapping[str, Tensor] | None = None,
    keep: bool = True,
    slack: float = 1,
) -> MapEquations:
    """A sum over the dataset's chunks. `dataset.read` gives it the timelines.

    The terms of a dataset that is held in memory are built once, unless told not to `keep` them.
    `slack` multiplies the σ of a continuous sky's own prior.
    """
    if isinstance(chain, Operator) and len(dataset.plan.chunks) > 1:
        raise InputError("for several observations, give a function that builds each one's chain")
    terms: list = [partial(_term_of, chunk, chain) for chunk in dataset.chunks]
    terms = list(map(cache, terms)) if keep and dataset.resident else terms
    chunks = Chunks(terms, dataset.ranks if dataset.ranks.size > 1 else None)
    continuous = bool(dataset.acquisition.sky_basis)
    if continuous and chain is not None:
        continuous = is_continuous(
            chain if isinstance(chain, Operator) else chain(dataset.acquisition)
        )
    return equations_of(
        chunks, None, prior, precision, pixels, stored, continuous=continuous, slack=slack
    )
