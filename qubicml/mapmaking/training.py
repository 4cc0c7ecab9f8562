"""Simulated timelines of a dataset's scans, for training and for measuring the noise."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from inverses.solvers.map_equations import MapEquations
from inverses.solvers.normal import Data
from operators.core.harmonics import Harmonics
from operators.instrument.continuous_sky import from_maps_alone
from operators.noise.flow import FlowWeights
from operators.noise.templates import TemplateWeights
from qubicml.data.chunk import Chunk
from qubicml.data.dataset import Dataset
from qubicml.data.noise import NoiseModel
from qubicml.data.observation import Observation
from qubicml.data.simulation import maps_of, signal, sub_band_skies
from qubicml.instrument.acquisition import Acquisition
from qubicml.mapmaking.equations import Chain, chain_of
from qubicml.sky.fields import gaussian_sky, power_law
from qubicml.sky.simulation import simulate_sky

TRAINING_SKIES = 4
# Keeps the seeds of training apart from the small numbers that users choose.
TRAINING_STREAM = 0x7EA1_0000_0000


def with_noise(
    dataset: Dataset, noiseless: Callable[[int], Any], generator: np.random.Generator
) -> Data:
    """Each chunk's `noiseless` timelines, with a draw of its noise. Read each chunk once."""
    whole = len(dataset.plan.chunks) == 1
    entropy = 0 if whole else int(generator.integers(2**62))

    def read(number: int) -> Tensor:
        chunk = dataset.chunks[number]
        acquisition = chunk.geometry.bare()
        seed: Any = generator if whole else [entropy, chunk.member, chunk.span.start]
        noise = torch.from_numpy(chunk.noise.draw(acquisition, seed))
        _draw_atmospheres(chunk, noise, np.random.default_rng(seed if whole else [*seed, 1]))
        noisy = torch.as_tensor(noiseless(number)).reshape(noise.shape) + noise
        return noisy.reshape(acquisition.timeline_space.shape)

    if whole and not dataset.chunks:
        generator.spawn(dataset.members[0].tod_shape[0])  # keeps step with the rank that draws
    return read(0) if whole and dataset.chunks else read


def _draw_atmospheres(chunk: Chunk, noise: Tensor, generator: np.random.Generator) -> None:
    """In place of the `noise` of the scans that are weighted for one."""
    if any(scan.layers for scan in chunk.source.repairs or ()):
        weights = chunk.weights(chunk.geometry.bare(), chunk.valid)
        for samples, own in weights.by_scan if isinstance(weights, TemplateWeights) else ():
            if isinstance(own, FlowWeights):
                noise[..., samples] = own.draw(generator)


def observe_dataset(dataset: Dataset, skies: NDArray, generator: np.random.Generator) -> Data:
    """Noisy timelines of each sub-band's sky, which holds the peak's Gaussian already."""
    return with_noise(dataset, lambda n: signal(dataset.chunks[n].acquisition, skies), generator)


@torch.no_grad()
def probe(dataset: Dataset, equations: MapEquations) -> Data:
    """Noisy timelines of a sky with about the CMB's power, on the pixels seen alone."""
    harmonics, generator = Harmonics(equations.space), np.random.default_rng(TRAINING_STREAM)
    spectra = np.outer([2000, 0.5, 0.05, 0], power_law(harmonics.lmax, 0))
    sky = gaussian_sky(harmonics, spectra, generator)[: len(equations.space.stokes)]
    seen = equations.observed(
        equations.from_maps(torch.from_numpy(sky).expand(equations.map_space.shape))
    )
    return with_noise(dataset, seen if callable(seen) else lambda _: seen, generator)


def training_examples(
    dataset: Dataset, count: int, seed: int = TRAINING_STREAM, chain: Chain = None
) -> Iterator[tuple[Data, NDArray]]:
    """Noisy timelines and true maps of the built-in sky.

    A user's `chain` starts from the maps, so it sees them in place of each sub-band's own sky.
    """
    acquisition = dataset.acquisition
    for generator in np.random.default_rng(seed).spawn(count):
        frequencies = acquisition.instrument.frequencies
        sky = simulate_sky(acquisition.instrument.detail_nside, frequencies, seed=generator)
        seen = sub_band_skies(acquisition, sky)
        maps = maps_of(acquisition, seen)

        def through_chain(number: int, maps: NDArray = maps) -> Tensor:
            own = from_maps_alone(chain_of(dataset.chunks[number], chain)[0])
            return own(maps.reshape(own.input_space.shape)).detach().float()

        if chain is None:
            yield observe_dataset(dataset, seen, generator), maps
        else:
            yield with_noise(dataset, through_chain, generator), maps


def simulated_examples(
    acquisition: Acquisition,
    count: int,
    noise: NoiseModel | None = None,
    seed: int = TRAINING_STREAM,
) -> Iterator[tuple[NDArray, NDArray]]:
    """Noisy timelines and true maps of the built-in sky. Training uses the default `seed`."""
    scan = Dataset(Observation.of_scan(acquisition, noise=noise or NoiseModel.of(acquisition)))
    for tod, maps in training_examples(scan.uncut(), count, seed):
        yield tod.numpy().reshape(acquisition.tod_shape), maps
