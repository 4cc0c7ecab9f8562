"""What to fit, and the vector of numbers that the fit moves."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from qubicml.errors import InputError
from qubicml.instrument.acquisition import Acquisition

# The fit keeps τ above Δt over this, where exp(Δt/τ)² is still within float64's range.
SHORTEST_LAG = 300
# The covariance is a dense matrix.
MAX_VALUES = 10_000


@dataclass(frozen=True)
class Parameter:
    """A constant to fit. Numbers are in SI units: one, or one for each fitted value.

    Args:
        each: fit a value for each "detector" or focal "plane", instead of one for all.
        start: by default the prior's mean, or else the instrument's own value.
        bounds: the least and the greatest value allowed.
        prior: the mean and the standard deviation of a Gaussian.
    """

    name: str
    each: Literal["detector", "plane"] | None = None
    start: Any = None
    bounds: tuple[Any, Any] = (-np.inf, np.inf)
    prior: tuple[Any, Any] | None = None

    @classmethod
    def parse(cls, text: str) -> "Parameter":
        """From a name such as "tau" or "gain:detector"."""
        name, _, each = text.strip().partition(":")
        return cls(name, each or None)  # type: ignore[arg-type]


Wanted = Iterable[Parameter | str] | Parameter | str


class Layout:
    """The parameters' values in one vector.

    The vector holds τ as u = 1/(exp(Δt/τ) − 1). B⁻¹ is linear in u, so the slope of χ² does not
    vanish where τ ≪ Δt. All else is in SI units.
    """

    def __init__(self, acquisition: Acquisition, wanted: Wanted) -> None:
        self.constants, self.period = acquisition.constants, acquisition.pointing.period
        parameters = self._expanded(wanted)
        self.shapes = {parameter.name: self._shape(parameter) for parameter in parameters}
        sizes = [planes * detectors for planes, detectors in self.shapes.values()]
        if sum(sizes) > MAX_VALUES:
            raise InputError(f"{sum(sizes):,} values are too many to fit: {MAX_VALUES:,} at most")
        #: The name of each value.
        self.names = np.repeat(list(self.shapes), sizes)
        self.kinds = np.array([self.constants.describe(name).kind for name in self.names])
        #: (row, parameter): the place in the vector that each detector of each plane reads.
        self.places = np.stack(
            [
                np.broadcast_to(places, self.constants.shape).ravel()
                for places in self.by_name(np.arange(len(self.names))).values()
            ],
            axis=1,
        )
        columns = np.concatenate([self._numbers(parameter) for parameter in parameters], axis=1)
        self.nominal, start, lower, upper, self.prior_mean, self.prior_sigma = columns
        self.start, self.lower, self.upper = map(self.from_si, (start, lower, upper))
        self.has_prior = np.isfinite(self.prior_sigma)

    def _expanded(self, wanted: Wanted) -> list[Parameter]:
        """With "peaks" as every peak but the central one, whose place the gain takes."""
        parameters = []
        for one in [wanted] if isinstance(wanted, Parameter | str) else wanted:
            one = Parameter.parse(one) if isinstance(one, str) else one
            names = self.constants.peak_names[1:] if one.name == "peaks" else [one.name]
            parameters += [replace(one, name=name) for name in names]
        names = [parameter.name for parameter in parameters]
        if not names:
            raise InputError("name at least one constant to fit")
        if twice := [name for name in names if names.count(name) > 1]:
            raise InputError(f"{twice[0]} is named twice")
        return parameters

    def _shape(self, parameter: Parameter) -> tuple[int, int]:
        name, each, whole = parameter.name, parameter.each, self.constants.shape
        shapes = {None: (1, 1), "plane": (whole[0], 1), "detector": whole}
        if each not in shapes:
            raise InputError(f"{name} can be fitted for each 'detector' or 'plane', not {each!r}")
        if self.constants.describe(name).shared_only and each:
            raise InputError(f"{name} is the same for every {each}")
        return shapes[each]

    def _numbers(self, parameter: Parameter) -> NDArray:
        """Rows of the nominal value, the start, the two bounds and the prior's mean and sigma."""
        name, shape = parameter.name, self.shapes[parameter.name]

        def spread(values: Any) -> NDArray:
            shaped = self.constants.shaped(name, values)
            if (np.array(shaped.shape) > shape).any():
                raise InputError(f"{name} is given {shaped.size} values, more than are fitted")
            return np.broadcast_to(shaped, shape).ravel()

        shared_axes = tuple(axis for axis in (0, 1) if shape[axis] == 1)
        nominal = spread(self.constants[name].mean(shared_axes, keepdims=True))
        mean, sigma = map(spread, parameter.prior or (nominal, np.inf))
        if not (np.isfinite(mean) & (sigma > 0)).all():
            raise InputError(f"the prior on {name} needs a finite mean, and a sigma above zero")
        least, most = self.constants.describe(name).bounds
        lower, upper = (spread(bound).clip(least, most) for bound in parameter.bounds)
        if not (lower < upper).all():
            raise InputError(
                f"the bounds of {name} must rise, and reach into {least:g} to {most:g}"
            )
        start = mean.clip(lower, upper) if parameter.start is None else spread(parameter.start)
        if not (np.isfinite(start) & (lower <= start) & (start <= upper)).all():
            raise InputError(f"{name} must start between {lower.max():g} and {upper.min():g}")
        return np.array([nominal, start, lower, upper, mean, sigma])

    def __len__(self) -> int:
        return len(self.names)

    def by_name(self, vector: NDArray) -> dict[str, NDArray]:
        """Each parameter's part, as (focal plane, detector) with length one where it is shared."""
        return {name: vector[self.names == name].reshape(to) for name, to in self.shapes.items()}

    def from_si(self, values: NDArray) -> NDArray:
        vector, lags = values.copy(), self.kinds == "lag"
        with np.errstate(divide="ignore"):
            vector[lags] = 1 / np.expm1((self.period / values[lags]).clip(max=SHORTEST_LAG))
        return vector

    def to_si(self, vector: NDArray) -> NDArray:
        values, lags = vector.copy(), self.kinds == "lag"
        values[lags] = self.period / np.log1p(1 / vector[lags])
        return values

    def si_slopes(self, vector: NDArray) -> NDArray:
        """The derivative of `to_si`: dτ/du = τ²/(Δt u (1 + u)), and one elsewhere."""
        slopes, lags = np.ones(len(self)), self.kinds == "lag"
        u = vector[lags]
        slopes[lags] = self.to_si(vector)[lags] ** 2 / (self.period * u * (1 + u))
        return slopes

    def prior_terms(self, vector: NDArray) -> tuple[NDArray, NDArray]:
        """(mean − value)/σ, and the derivative of value/σ in the vector."""
        misses = (self.prior_mean - self.to_si(vector)) / self.prior_sigma
        return misses, self.si_slopes(vector) / self.prior_sigma

    def units(self, vector: NDArray) -> NDArray:
        """A large change of each value: itself for a factor, and otherwise one."""
        return np.where(np.isin(self.kinds, ("scale", "peak")), vector, 1.0)
