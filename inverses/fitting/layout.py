"""The vector of numbers that a fit moves."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from operators.core.parameters import Constant


class Unknown(NamedTuple):
    """One parameter to fit. The arrays are in SI units, and all have the shape that is fitted."""

    constant: Constant
    nominal: NDArray
    start: NDArray
    lower: NDArray
    upper: NDArray
    prior_mean: NDArray
    prior_sigma: NDArray

    @classmethod
    def free(cls, constant: Constant, value: NDArray) -> "Unknown":
        """Starting from `value`, with no prior and only the operator's own bounds."""
        lower, upper, sigma = (np.full(value.shape, x) for x in (*constant.bounds, np.inf))
        return cls(constant, value, value.clip(lower, upper), lower, upper, value, sigma)


class Layout:
    """The parameters' values in one vector, each in its constant's coordinate."""

    def __init__(self, unknowns: Mapping[str, Unknown]) -> None:
        self.constants = {name: unknown.constant for name, unknown in unknowns.items()}
        self.shapes = {name: unknown.start.shape for name, unknown in unknowns.items()}
        self._sizes = [unknown.start.size for unknown in unknowns.values()]
        #: The name of each value.
        self.names = np.repeat(list(unknowns), self._sizes)
        self.nominal, start, lower, upper, self.prior_mean, self.prior_sigma = np.concatenate(
            [np.reshape(unknown[1:], (6, -1)) for unknown in unknowns.values()], axis=1
        )
        self.start, self.lower, self.upper = map(self.from_si, (start, lower, upper))
        self.has_prior = np.isfinite(self.prior_sigma)
        #: Each parameter's places in the vector.
        self.places = self.by_name(np.arange(len(self)))
        self.moves_peaks = any(constant.moves_peaks for constant in self.constants.values())

    def __len__(self) -> int:
        return len(self.names)

    def by_name(self, vector: NDArray) -> dict[str, NDArray]:
        """Each parameter's part, in its shape."""
        parts = np.split(vector, np.cumsum(self._sizes)[:-1])
        return {
            name: x.reshape(self.shapes[name]) for name, x in zip(self.shapes, parts, strict=True)
        }

    def _each(self, function: Callable[[Constant, NDArray], NDArray], vector: NDArray) -> NDArray:
        parts = self.by_name(vector).items()
        return np.concatenate([function(self.constants[name], x.ravel()) for name, x in parts])

    def from_si(self, values: NDArray) -> NDArray:
        return self._each(lambda constant, x: constant.coordinate.from_si(x), values)

    def to_si(self, vector: NDArray) -> NDArray:
        return self._each(lambda constant, x: constant.coordinate.to_si(x), vector)

    def si_slopes(self, vector: NDArray) -> NDArray:
        """The derivative of `to_si`."""
        return self._each(lambda constant, x: constant.coordinate.slope(x), vector)

    def scales(self, vector: NDArray) -> NDArray:
        """A large change of each value."""
        return self._each(Constant.scale, vector)

    def sharing(self) -> NDArray:
        """The fraction of its parameter that each value is."""
        return 1 / np.repeat(self._sizes, self._sizes)

    def prior_terms(self, vector: NDArray) -> tuple[NDArray, NDArray]:
        """(mean − value)/σ, and the derivative of value/σ in the vector."""
        misses = (self.prior_mean - self.to_si(vector)) / self.prior_sigma
        return misses, self.si_slopes(vector) / self.prior_sigma
