"""What a fit returns."""

from dataclasses import dataclass, field, replace
from enum import StrEnum
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray
from scipy.special import chdtrc

from qubicml.data.observation import Observation
from qubicml.instrument.acquisition import Acquisition
from qubicml.instrument.constants import CONSTANTS, PEAK

Target = TypeVar("Target", Acquisition, Observation)
# A reduced χ² is bad if it exceeds one by this, and by five of its standard deviations.
CHI_SQUARED_SLACK = 0.1
# Errors are far from Gaussian above this share of a factor, or this many radians of the plate.
ROUGH_FACTOR, ROUGH_ANGLE = 0.2, 0.08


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
    still. `residuals` are the timelines less the model in W, which a file does not keep.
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
    def warnings(self) -> list[str]:
        """Reasons not to trust the numbers."""
        allowed = 1 + CHI_SQUARED_SLACK + 5 * (2 / max(self.degrees_of_freedom, 1)) ** 0.5
        rough = [name for name, estimate in self.estimates.items() if _is_rough(name, estimate)]
        checks = {
            "the fit did not converge": not self.converged,
            f"the reduced χ² is {self.reduced_chi_squared:.3g}: the sky, the noise or a constant "
            "that was not fitted is wrong, and the errors are too small": self.reduced_chi_squared
            > allowed,
            "the scan leaves too many weak directions to measure them all, so the errors may be "
            "too small": not self.covariance_complete,
            f"the errors of {', '.join(rough)} are too large to be Gaussian, so they and their "
            "share in the maps' errors are only a guide": rough,
        }
        return [warning for warning, applies in checks.items() if applies]

    @property
    def caveats(self) -> list[str]:
        """The degeneracies and the warnings, a line each."""
        lines = [f"not determined: {degeneracy.reason}" for degeneracy in self.degeneracies]
        return lines + [f"warning: {warning}" for warning in self.warnings]

    def apply(self, target: Target) -> Target:
        """The acquisition or the observation, with the fitted instrument."""
        if isinstance(target, Observation):
            return replace(target, acquisition=self.apply(target.acquisition))
        acquisition = with_bilinear(target) if self.bilinear else target
        constants, values = acquisition.constants, {}
        for name, estimate in self.estimates.items():
            applied = constants.shaped(name, estimate.applied)
            gaps = np.isnan(applied)
            values[name] = np.where(gaps, constants[name], applied) if gaps.any() else applied
        return acquisition.with_constants(**values)

    def __str__(self) -> str:
        width = max(map(len, self.estimates))
        lines = [f"{name:{width}}  {estimate}" for name, estimate in self.estimates.items()]
        if self.degrees_of_freedom:
            lines.append(
                f"χ² = {self.chi_squared:.7g} for {self.degrees_of_freedom} degrees of freedom, "
                f"p = {self.p_value:.2g}"
            )
        return "\n".join(lines + self.caveats)


def _is_rough(name: str, estimate: Estimate) -> bool:
    constant = CONSTANTS.get(name, PEAK)
    if constant.kind == "plate":
        return bool((estimate.sigma > ROUGH_ANGLE).any())
    return constant.neutral == 1 and bool((estimate.sigma > ROUGH_FACTOR * estimate.value).any())


def with_bilinear(acquisition: Acquisition) -> Acquisition:
    if acquisition.settings.sky.projection == "bilinear":
        return acquisition
    settings = acquisition.settings.replace(sky={"projection": "bilinear"})
    return Acquisition(settings, acquisition.pointing, acquisition.instrument.hardware)
