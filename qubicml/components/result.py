"""Maps of components, with the parameters that were fitted along with them."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from inverses.solvers.solution import Status
from qubicml.components.model import SkyComponents
from qubicml.mapmaking.goodness import allowed_chi_squared
from qubicml.mapmaking.maps import Maps


class Estimate(NamedTuple):
    """A fitted parameter, with an entry for each of its coarse pixels, bins or focal planes."""

    values: NDArray
    covariance: NDArray
    #: Where it is the prior, and not the data, that sets the error.
    undetermined: NDArray
    #: (step, entry): the values from the start of the fit to its end.
    trail: NDArray

    @property
    def errors(self) -> NDArray:
        return np.sqrt(self.covariance.diagonal())

    @property
    def _shares(self) -> NDArray:
        return self.errors**-2 / (self.errors**-2).sum()

    @property
    def value(self) -> float:
        """The mean of the entries, weighted by their inverse variances."""
        return float(self._shares @ self.values)

    @property
    def error(self) -> float:
        """That of `value`."""
        return float(np.sqrt(self._shares @ self.covariance @ self._shares))

    def __str__(self) -> str:
        text, count = f"{self.value:.5g} ± {self.error:.2g}", len(self.values)
        if count > 1:
            text += f" on average, from {self.values.min():.4g} to {self.values.max():.4g}"
        if self.undetermined.any():
            which = f"{self.undetermined.sum()} of its {count} values" if count > 1 else "it"
            text += f"; the data cannot determine {which}"
        return text


class ExternalFit(NamedTuple):
    """How well the components explain an external map."""

    frequency_ghz: float
    chi_squared: float  # for each value, so below one by what the components absorb
    values: int

    @property
    def misfits(self) -> bool:
        return self.chi_squared > allowed_chi_squared(self.values)


@dataclass(frozen=True, eq=False, kw_only=True)
class Components(Maps):
    """`Maps` with a component in place of each band. σ and the covariance hold the fit's errors."""

    model: SkyComponents
    fitted: dict[str, Estimate]
    #: Of all the `fitted` entries, in their order.
    fitted_covariance: NDArray
    #: (error, component, stokes, pixel): the maps' changes under the fit's independent 1σ errors.
    shifts_seen: NDArray
    #: (coarse pixel, channel, component), for the sub-bands and then the external maps.
    mixing: NDArray
    channel_frequencies: NDArray
    #: For each pixel seen, which of the coarse pixels holds it; and their RING numbers.
    regions_seen: NDArray
    coarse_pixels: NDArray
    #: (focal plane, detector), if they were fitted.
    gains: NDArray | None
    external: list[ExternalFit]

    @property
    def names(self) -> tuple[str, ...]:
        return self.model.components

    @property
    def fwhm_deg(self) -> float:
        """The resolution of every component."""
        return self.bands[0].fwhm_deg

    @property
    def undetermined(self) -> list[str]:
        """The parameters of which the data leave some part to the prior."""
        return [name for name, estimate in self.fitted.items() if estimate.undetermined.any()]

    def parameter(self, name: str) -> tuple[float, float]:
        """An index or a temperature, and its error, which is zero unless it was fitted."""
        estimate = self.fitted.get(name)
        return (estimate.value, estimate.error) if estimate else (getattr(self.model, name), 0.0)

    @property
    def failure(self) -> str:
        misfits = [x for x in self.external if x.misfits]
        if self.status is not Status.MISFIT or self.chi_squared.misfits or not misfits:
            return super().failure
        return (
            f"does not fit the external map at {misfits[0].frequency_ghz:.0f} GHz (χ² "
            f"{misfits[0].chi_squared:.4g} for each value), so its σ is too small: check that "
            "map's unit, noise, beam and zero level, and whether a component or an index is missing"
        )
