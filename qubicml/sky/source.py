"""Numbered simulations, with separate random streams for training, calibration and tests."""

from collections.abc import Iterable
from typing import Literal, NamedTuple, get_args

import numpy as np
from numpy.typing import NDArray

Stream = Literal["training", "validation", "calibration", "test", "noise", "systematics"]


class Skies(NamedTuple):
    """In µK_CMB, with a first axis for the skies."""

    maps: NDArray  # (sky, band, ...)
    cmb: NDArray  # (sky, ...)


class Source:
    """Skies by number. A sky depends on its seed, stream and number alone."""

    seed: int

    def one(self, generator: np.random.Generator) -> tuple[NDArray, NDArray]:
        """The maps and the CMB of one sky."""
        raise NotImplementedError

    def generator(self, number: int, stream: Stream) -> np.random.Generator:
        return np.random.default_rng([self.seed, get_args(Stream).index(stream), number])

    def numbered(self, number: int, stream: Stream) -> list[NDArray]:
        return [part.astype(np.float32) for part in self.one(self.generator(number, stream))]

    def draw(self, numbers: int | Iterable[int], stream: Stream = "test") -> Skies:
        """The skies with these numbers, or the first so many."""
        chosen = range(numbers) if isinstance(numbers, int) else numbers
        skies = [self.numbered(number, stream) for number in chosen]
        return Skies(*map(np.array, zip(*skies, strict=True)))
