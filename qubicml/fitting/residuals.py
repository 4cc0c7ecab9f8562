"""What a fit leaves of the timelines: the noise that it shows, and its files."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from os import PathLike

import numpy as np
from numpy.typing import NDArray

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


def count_valid(chunk: Chunk) -> int:
    return int(np.count_nonzero(_valid(chunk)))


def _valid(chunk: Chunk) -> NDArray:
    valid = chunk.valid
    return np.broadcast_to(True if valid is None else valid, chunk.tod_shape)


def noise_shown(dataset: Dataset, timelines: Reader, wanted: Sequence[bool]) -> list:
    """Each observation's noise: if `wanted`, what the `timelines` of its fullest chunk show."""
    ranks, chunks = dataset.ranks, dataset.chunks
    own = [(count_valid(x), -x.span.start, x.member) for x in chunks if wanted[x.member]]
    ranked = sorted(entry for part in ranks.gather(own) for entry in part)
    fullest = {member: -before for _, before, member in ranked}

    def fitted() -> dict[int, NoiseModel]:
        return {
            chunk.member: _noise_of(timelines(number).reshape(chunk.tod_shape), chunk)
            for number, chunk in enumerate(chunks)
            if fullest.get(chunk.member) == chunk.span.start
        }

    found = {member: noise for part in ranks.each(fitted) for member, noise in part.items()}
    return [found.get(member, stated) for member, stated in enumerate(dataset.noise)]


def _noise_of(timelines: NDArray, chunk: Chunk) -> NoiseModel:
    """It is uniform and white if the observation states that it has none at all."""
    from qubicml.data.noise_estimation import fit_noise

    noise, valid = chunk.source.noise, _valid(chunk)

    def rms(values: NDArray) -> float:
        return np.sqrt(np.square(values.reshape(valid.shape), dtype=float).mean(where=valid))

    if noise is None or noise.sigma.any():
        with reading(chunk.source.name, "timelines with noise"):
            noise = fit_noise(timelines, valid, chunk.geometry.bare())
    else:
        noise = replace(noise.white(), sigma=noise.sigma + rms(timelines))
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
            valid, warm = _valid(dataset.chunks[number]), np.s_[..., span.start - span.first :]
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
