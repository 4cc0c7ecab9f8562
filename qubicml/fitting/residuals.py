"""What a fit leaves of the timelines: the noise that it shows, and its files."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from os import PathLike

import numpy as np
from numpy.typing import NDArray

from inverses.fitting.jacobian import as_rows, row_products
from inverses.fitting.model import Explained
from qubicml.data.chunk import Chunk
from qubicml.data.dataset import Dataset
from qubicml.data.hdf5 import flags_in
from qubicml.data.noise import NoiseModel
from qubicml.data.observation_file import creating_observation
from qubicml.errors import reading
from qubicml.instrument.acquisition import Acquisition

# Estimated noise is kept above this fraction of the timelines' RMS, clear of float32's rounding.
QUIETEST = 1e-5

#: Timelines in W, for this rank's chunk of a given number.
Reader = Callable[[int], NDArray]


def chi_squared_by_detector(chunk: Explained) -> NDArray:
    """Each detector's χ², and its samples that have weight."""
    chi_squared = row_products(as_rows([chunk.residual]), as_rows([chunk.weighted_residual]))
    counts = chunk.measured.weights.valid_by_detector()  # type: ignore[operator]
    return np.array([chi_squared.ravel(), np.ravel(counts)])


def is_known(noise: NoiseModel | None) -> bool:
    """Whether it can weigh a fit."""
    return noise is not None and bool(noise.sigma.any())


def noise_shown(dataset: Dataset, timelines: Reader, stated: Sequence[NoiseModel | None]) -> list:
    """Each observation's noise: as `stated`, or if that is None or zero, as its `timelines` show.

    Each observation must be one chunk, as in `Dataset.leading`.
    """
    ranks, chunks = dataset.ranks, dataset.chunks

    def fitted() -> dict[int, NoiseModel]:
        return {
            chunk.member: _noise_of(timelines(number), chunk, stated[chunk.member])
            for number, chunk in enumerate(chunks)
            if not is_known(stated[chunk.member])
        }

    found = {member: noise for part in ranks.each(fitted) for member, noise in part.items()}
    return [found.get(member, noise) for member, noise in enumerate(stated)]


def _noise_of(timelines: NDArray, chunk: Chunk, stated: NoiseModel | None) -> NoiseModel:
    """It is uniform and white if the observation states that it has none at all."""
    from qubicml.data.noise_estimation import fit_noise

    valid = chunk.whole_mask

    def rms(values: NDArray) -> float:
        return np.sqrt(np.square(values.reshape(valid.shape), dtype=float).mean(where=valid))

    if stated is None:
        with reading(chunk.source.name, "timelines with noise"):
            noise = fit_noise(timelines.reshape(valid.shape), valid, chunk.geometry.bare())
    else:
        noise = replace(stated.white(), sigma=stated.sigma + rms(timelines))
    return replace(noise, sigma=noise.sigma.clip(QUIETEST * rms(chunk.read().numpy())))


def pieces(
    dataset: Dataset, member: int, timelines: Reader
) -> Iterator[tuple[slice, NDArray, NDArray]]:
    """One observation's chunks in turn: their samples, timelines, and mask of those with weight.

    All ranks must run it to its end, and only the first is given anything.
    """
    numbers = {(x.member, x.span): number for number, x in enumerate(dataset.chunks)}
    for span in (span for owner, span, _ in dataset.plan.chunks if owner == member):
        own = []
        if (number := numbers.get((member, span))) is not None:
            valid, warm = dataset.chunks[number].whole_mask, np.s_[..., span.start - span.first :]
            values = timelines(number).reshape(valid.shape)[warm] * valid[warm]
            own.append((slice(span.start, span.stop), values, valid[warm]))
        for part in dataset.ranks.to_leader(own):
            yield from part


def write_pieces(
    path: str | PathLike,
    acquisition: Acquisition,
    noise: NoiseModel | None,
    seed: int | None,
    parts: Iterator[tuple[slice, NDArray, NDArray]],
    overwrite: bool,
) -> None:
    """An observation's file from `pieces`, with the samples that have no weight flagged."""
    with creating_observation(path, acquisition, noise, None, seed, "f4", overwrite) as tod:
        for samples, values, valid in parts:
            tod[..., samples] = values
            if not valid.all():
                flags_in(tod.file, tod.shape)[..., samples] = ~valid
