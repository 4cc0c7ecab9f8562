"""What a fit returns."""

from dataclasses import dataclass, field, replace
from enum import StrEnum
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray
from scipy.special import chdtrc

from inverses.fitting.chain import as_chain, is_bilinear, parameters_of, with_parameters
from operators.core.base import Operator
from operators.core.sequential import Sequential
from qubicml.data.dataset import Dataset
from qubicml.data.observation import Observation
from qubicml.errors import InputError
from qubicml.fitting.parameters import find, shaped
from qubicml.instrument.acquisition import Acquisition
from qubicml.instrument.constants import instrument_constant, require_known, require_within
from qubicml.mapmaking.cuts import Cuts
from qubicml.mapmaking.goodness import allowed_chi_squared

Target = TypeVar("Target")
BILINEAR_CHAIN = 'build the chain from settings with sky.projection = "bilinear"'


class Standing(StrEnum):
    """What a fitted number rests on."""

    MEASURED = "measured"
    RELATIVE = "relative"  # to the mean over the detectors, which stays where it started
    PRIOR = "prior"  # the data leave a direction open, and a prior closes it
    AT_BOUND = "at bound"
    UNDETERMINED = "undetermined"


@dataclass(frozen=True, eq=False)
class Estimate:
    """One parameter in SI units: arrays of no axis if it is shared, and otherwise of one.

    `value` and `sigma` are NaN where it is undetermined. `applied` is what `Fit.apply` sets: there,
    one choice that explains the timelines, or NaN to leave the instrument's own value.
    """

    value: NDArray
    sigma: NDArray
    unit: str
    standing: NDArray
    applied: NDArray

    def __str__(self) -> str:
        kinds, counts = np.unique(self.standing, return_counts=True)
        known = np.isfinite(self.value)
        if not known.any():
            return Standing.UNDETERMINED
        if not self.value.ndim:
            remark = "" if kinds[0] == Standing.MEASURED else f"({kinds[0]})"
            return " ".join(
                filter(None, [f"{self.value:.6g} ± {self.sigma:.2g}", self.unit, remark])
            )
        tally = ", ".join(f"{count} {kind}" for kind, count in zip(kinds, counts, strict=True))
        span = f"{self.value[known].min():.4g} to {self.value[known].max():.4g} {self.unit}"
        return f"{span.strip()}, median error {np.median(self.sigma[known]):.2g} ({tally})"


@dataclass(frozen=True)
class Degeneracy:
    """Parameters of which the timelines leave some combination open, and why, in words."""

    names: tuple[str, ...]
    reason: str


@dataclass(frozen=True, eq=False)
class Fit:
    """Index it by a parameter's name for its `Estimate`.

    `covariance` is over all the values in the order of `estimates`, with the degeneracies held
    still. `residuals` are the timelines less the model in W, for one observation in memory,
    and `cuts` is what the cleaning did to them. A file keeps neither.
    """

    estimates: dict[str, Estimate]
    covariance: NDArray
    degeneracies: tuple[Degeneracy, ...] = ()
    blind: bool = False
    bilinear: bool = False
    converged: bool = True
    covariance_complete: bool = True
    chi_squared: float = 0.0
    degrees_of_freedom: int = 0
    detector_chi_squared: NDArray = field(default_factory=lambda: np.zeros(0))
    residuals: NDArray | None = None
    cuts: Cuts = field(default_factory=Cuts)

    def __getitem__(self, name: str) -> Estimate:
        return self.estimates[name]

    @property
    def reduced_chi_squared(self) -> float:
        return self.chi_squared / max(self.degrees_of_freedom, 1)

    @property
    def p_value(self) -> float:
        """The chance of a larger χ², if the model and the noise's weights are exact."""
        return float(chdtrc(max(self.degrees_of_freedom, 1), self.chi_squared))

    @property
    def rough(self) -> NDArray:
        """For each value of the `covariance`, whether its error is too large to act linearly."""
        return np.concatenate([_rough(*pair) for pair in self.estimates.items()])

    @property
    def warnings(self) -> list[str]:
        """Reasons not to trust the numbers."""
        allowed = allowed_chi_squared(self.degrees_of_freedom)
        rough = [name for name, estimate in self.estimates.items() if _rough(name, estimate).any()]
        checks = {
            "the fit did not converge": not self.converged,
            f"the reduced χ² is {self.reduced_chi_squared:.3g}: the sky, the noise or a constant "
            "that was not fitted is wrong, and the errors are too small": self.reduced_chi_squared
            > allowed,
            "the scan leaves too many weak directions to measure them all, so the errors may be "
            "too small": not self.covariance_complete,
            f"the errors of {', '.join(rough)} are too large to be Gaussian, so they are only "
            "a guide, and their share in the maps' errors comes from drawn instruments": rough,
        }
        return [warning for warning, applies in checks.items() if applies]

    @property
    def caveats(self) -> list[str]:
        """The degeneracies and the warnings, a line each."""
        lines = [f"not determined: {degeneracy.reason}" for degeneracy in self.degeneracies]
        return lines + [f"warning: {warning}" for warning in self.warnings]

    def apply(self, target: Target) -> Target:
        """A copy of an acquisition, observation, dataset or chain, with the fitted values.

        A function from an acquisition to its chain gives another. Only that or a chain can take
        the parameters of your own operators.
        """
        return self._applied(target)

    def _applied(self, target: Any) -> Any:
        if isinstance(target, Observation):
            return replace(target, acquisition=self._to_acquisition(target.acquisition))
        if isinstance(target, Dataset):
            return target.with_acquisitions(self._to_acquisition)
        if isinstance(target, Acquisition):
            return self._to_acquisition(target)
        if isinstance(target, Operator):
            return self._to_chain(target)
        return lambda given: self._to_chain(
            target(with_bilinear(given) if self.bilinear else given)
        )

    def _to_acquisition(self, acquisition: Acquisition) -> Acquisition:
        acquisition = with_bilinear(acquisition) if self.bilinear else acquisition
        constants, values = acquisition.constants, {}
        what = "the instrument's constants (apply a fit of your own operator to its chain)"
        for name, estimate in self.estimates.items():
            require_known(name, constants.known, what)
            values[name] = _or_else(constants.shaped(name, estimate.applied), constants[name])
        return acquisition.with_constants(**values)

    def _to_chain(self, given: Operator) -> Sequential:
        chain = as_chain(given)
        if self.bilinear and not is_bilinear(chain):
            raise InputError(f"the fit is for the bilinear projection: {BILINEAR_CHAIN}")
        known, values = parameters_of(chain), {}
        for name, estimate in self.estimates.items():
            owned = find(name, known)
            if estimate.unit not in ("", owned.constant.unit):
                raise InputError(
                    f"{name} must be in {owned.constant.unit or 'no unit'}, not {estimate.unit!r}"
                )
            values[name] = _or_else(shaped(name, estimate.applied, owned, chain), owned.value)
            require_within(name, values[name], owned.constant)
        return with_parameters(chain, values)

    def __str__(self) -> str:
        width = max(map(len, self.estimates))
        lines = [f"{name:{width}}  {estimate}" for name, estimate in self.estimates.items()]
        if self.degrees_of_freedom:
            lines.append(
                f"χ² = {self.chi_squared:.7g} for {self.degrees_of_freedom} degrees of freedom, "
                f"p = {self.p_value:.2g}"
            )
        return "\n".join(lines + str(self.cuts).splitlines() + self.caveats)


def _or_else(applied: NDArray, own: NDArray) -> NDArray:
    gaps = np.isnan(applied)
    return np.where(gaps, own, applied) if gaps.any() else applied


def _rough(name: str, estimate: Estimate) -> NDArray:
    if not (constant := instrument_constant(name)):
        return np.zeros(estimate.value.size, bool)
    scale = estimate.value if constant.is_factor else 1
    return np.ravel(estimate.sigma > constant.gaussian_within * scale)


def with_bilinear(acquisition: Acquisition) -> Acquisition:
    if acquisition.settings.sky.projection == "bilinear":
        return acquisition
    settings = acquisition.settings.replace(sky={"projection": "bilinear"})
    return Acquisition(settings, acquisition.pointing, acquisition.instrument.hardware)
