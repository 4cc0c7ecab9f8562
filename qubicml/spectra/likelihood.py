"""The likelihood of r, lensing and the foregrounds, for the band powers of BB."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import scipy  # loads its parts when they are first used, which keeps commands quick to start
from numpy.typing import NDArray
from scipy.special import log_ndtr, ndtri_exp

from qubicml.errors import InputError
from qubicml.settings import Free, LikelihoodSettings, unknown_key, validate
from qubicml.spectra.estimator import FieldPowers
from qubicml.spectra.sky_spectra import BUILT_IN, bounds_of, starting_values

# A parameter that neither the data nor a prior determines is given this σ, and not infinity.
WIDEST = 1e6


class TensorRatio(NamedTuple):
    """The likelihood of r is N(value, sigma²), and `value` may be negative."""

    value: float
    sigma: float

    def upper_limit(self, level: float = 0.95) -> float:
        """For a prior that is flat in r ≥ 0."""
        beyond = np.log1p(-level) + log_ndtr(self.value / self.sigma)
        return float(self.value - self.sigma * ndtri_exp(beyond))

    def summary(self) -> dict[str, float]:
        """As `result.json` holds it."""
        return self._asdict() | {"upper_limit_95": self.upper_limit()}


class BestFit(NamedTuple):
    """The posterior's peak, and its width there."""

    values: dict[str, float]  # of every parameter
    free: list[str]
    covariance: NDArray  # of the free ones
    chi_squared: float  # of the band powers
    degrees_of_freedom: int

    @property
    def sigma(self) -> dict[str, float]:
        return dict(zip(self.free, np.sqrt(self.covariance.diagonal()).tolist(), strict=True))

    @property
    def r(self) -> TensorRatio:
        if "r" not in self.free:
            raise InputError("likelihood.r is fixed, so there is no r to give")
        return TensorRatio(self.values["r"], self.sigma["r"])

    def summary(self) -> dict[str, dict[str, float]]:
        """Each parameter's value and σ, which is zero if it is fixed."""
        return {x: {"value": y, "sigma": self.sigma.get(x, 0.0)} for x, y in self.values.items()}


class Likelihood:
    """Gaussian in the band powers of BB between all fields, whose model for two channels is

        D = r D_tensor + A_L D_lensing + A_d f f′ x^α_d + A_s g g′ x^α_s
            + ε √|A_d A_s| (f g′ + g f′) x^((α_d + α_s)/2)

    with x = ℓ/80, and f and g the laws of dust and synchrotron. `settings` may be a dict.
    """

    def __init__(self, powers: FieldPowers, settings: Any = None) -> None:
        self.powers = powers
        self.settings: LikelihoodSettings = validate({"likelihood": settings or {}}).likelihood
        self.start = starting_values(self.settings)
        stated = {name: getattr(self.settings, name) for name in BUILT_IN}
        free = {name: x for name, x in stated.items() if isinstance(x, Free)}
        #: The names of the parameters that are fitted.
        self.free = list(free)
        self._low, self._high = np.reshape([bounds_of(x) for x in free.values()], (-1, 2)).T
        self._means = np.array(
            [self.start[k] if x.mean is None else x.mean for k, x in free.items()]
        )
        self._widths = np.array([x.sigma or np.inf for x in free.values()])

        values, covariance, windows = powers.only("BB")
        root = np.linalg.cholesky(covariance.reshape(values.size, -1))
        self._data, self._windows = (
            np.linalg.solve(root, x.reshape(values.size, -1)) for x in (values, windows)
        )

    def _residuals(self, values: Mapping[str, Any]) -> NDArray:
        fields = self.powers.fields
        pairs = np.triu_indices(fields.mixing.shape[1])
        terms = fields.terms(values, self.powers.windows.shape[2] - 1, 2)
        spectra: Any = sum(x[..., None] * matrix[..., *pairs][..., None, :] for x, matrix in terms)
        return self._data[:, 0] - spectra.reshape(*spectra.shape[:-2], -1) @ self._windows.T

    def loglike(self, **values: Any) -> Any:
        """−χ²/2, without the priors. A parameter that is not given keeps its value in `start`.

        Values may be arrays that broadcast together.
        """
        for name in values.keys() - BUILT_IN.keys():
            raise unknown_key(name, list(BUILT_IN))
        return -0.5 * np.square(self._residuals(self.start | values)).sum(-1)

    def log_posterior(self, points: NDArray) -> Any:
        """With the priors and the bounds, for points (..., free parameter)."""
        points = np.asarray(points)
        total = self.loglike(**dict(zip(self.free, np.moveaxis(points, -1, 0), strict=True)))
        total = total - 0.5 * np.square((points - self._means) / self._widths).sum(-1)
        return np.where(((points >= self._low) & (points <= self._high)).all(-1), total, -np.inf)

    def covariance_for(self, fisher: NDArray) -> NDArray:
        """Of the free parameters, from their Fisher matrix and their priors and bounds."""
        spans = (self._high - self._low).clip(max=WIDEST)
        return np.linalg.inv(fisher + np.diag(self._widths**-2 + 12 / spans**2))

    def fit(self) -> BestFit:
        def values_at(point: NDArray) -> dict[str, float]:
            return self.start | dict(zip(self.free, point.tolist(), strict=True))

        def residuals(point: NDArray) -> NDArray:
            return np.r_[self._residuals(values_at(point)), (point - self._means) / self._widths]

        if not self.free:
            raise InputError("every parameter of the likelihood is fixed")
        start, count = [self.start[name] for name in self.free], len(self._data)
        bounds = self._low, self._high
        found = scipy.optimize.least_squares(residuals, start, "3-point", bounds)
        covariance = self.covariance_for(found.jac[:count].T @ found.jac[:count])
        chi_squared, unknowns = found.fun[:count] @ found.fun[:count], np.isinf(self._widths).sum()
        return BestFit(
            values_at(found.x), self.free, covariance, float(chi_squared), int(count - unknowns)
        )

    def sample(self, seed: int = 0) -> dict[str, NDArray]:
        """Draws of each free parameter from the posterior by emcee, as (step, walker)."""
        import emcee

        settings, best, generator = self.settings, self.fit(), np.random.default_rng(seed)
        peak = np.array([best.values[name] for name in self.free])
        spread = np.sqrt(best.covariance.diagonal()).clip(max=1)
        limits = ((x - peak) / spread for x in (self._low, self._high))
        shape = settings.walkers, len(peak)
        starts = scipy.stats.truncnorm(*limits, peak, spread).rvs(shape, generator)
        sampler = emcee.EnsembleSampler(*shape, self.log_posterior, vectorize=True)
        state = emcee.State(starts, random_state=np.random.RandomState(seed).get_state())
        sampler.run_mcmc(state, settings.steps)
        chain = sampler.get_chain(discard=settings.discard)
        return dict(zip(self.free, np.moveaxis(chain, -1, 0), strict=True))
