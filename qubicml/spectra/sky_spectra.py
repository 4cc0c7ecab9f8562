"""The model of EE and BB: tensors, lensing, and power laws of dust and synchrotron."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from qubicml.settings import Free, LikelihoodSettings
from qubicml.sky.cmb import cmb_spectra, tensor_spectra
from qubicml.sky.fields import power_law
from qubicml.sky.foregrounds import DUST, SYNCHROTRON

FOREGROUNDS = {"dust": DUST, "synchrotron": SYNCHROTRON}
#: The parameters, with their values for the built-in sky.
BUILT_IN = {"r": 0.0, "lensing": 1.0}
for _name, _part in FOREGROUNDS.items():
    BUILT_IN |= {f"{_name}_amplitude": _part.bb, f"{_name}_slope": _part.slope}
    BUILT_IN |= {f"{_name}_index": _part.index}
BUILT_IN["correlation"] = 0.0
# An emission law gives no field of its own if the earlier ones hold all but this share of it.
LEAST_NEW = 1e-6


def starting_values(settings: LikelihoodSettings) -> dict[str, float]:
    """Each parameter's fixed value, its stated mean, or the built-in one within its bounds."""
    values = {}
    for name, built_in in BUILT_IN.items():
        value = getattr(settings, name)
        if isinstance(value, Free):
            value = np.clip(built_in if value.mean is None else value.mean, *bounds_of(value))
        values[name] = float(value)
    return values


def bounds_of(free: Free) -> tuple[float, float]:
    return -np.inf if free.low is None else free.low, np.inf if free.high is None else free.high


def physical(values: Mapping[str, float]) -> dict[str, float]:
    """The nearest values that a sky can have."""
    powers = "r", "lensing", "dust_amplitude", "synchrotron_amplitude"
    correlation = {"correlation": float(np.clip(values["correlation"], -1, 1))}
    return {**values, **{name: max(values[name], 0.0) for name in powers}, **correlation}


@dataclass(frozen=True, eq=False)
class Fields:
    """The few combinations of the channels that hold the sky.

    The first is the CMB's law. The others are what each foreground's law adds to those before it,
    and its derivative by the index if that is fitted. They are orthonormal under `weights`.
    """

    frequencies: NDArray  # in GHz
    bandpasses: NDArray  # (channel, frequency)
    weights: NDArray  # (channel,): its share of the data's weight
    mixing: NDArray  # (channel, field)

    @classmethod
    def of(
        cls,
        frequencies: NDArray,
        bandpasses: NDArray,
        weights: NDArray,
        settings: LikelihoodSettings,
    ) -> Self:
        laws, start = list[NDArray](), starting_values(settings)
        for name, part in FOREGROUNDS.items():
            if getattr(settings, f"{name}_amplitude") != 0:
                shifts = start[f"{name}_index"] - part.index + np.array([0, -0.01, 0.01])
                law, below, above = (bandpasses @ part.spectrum(frequencies, shifts)).T
                fitted = isinstance(getattr(settings, f"{name}_index"), Free)
                laws += [law, above - below] if fitted else [law]
        mixing = np.ones((len(weights), 1))
        for law in laws:
            new = law - mixing @ (mixing.T @ (weights * law))
            if (size := np.sqrt(weights @ new**2)) > LEAST_NEW * np.sqrt(weights @ law**2):
                mixing = np.c_[mixing, new / size]
        return cls(frequencies, bandpasses, weights, mixing)

    def law(self, name: str, index: Any = None) -> NDArray:
        """A component's brightness in each field, as (..., field) for indices (...)."""
        if name == "cmb":
            return np.eye(self.mixing.shape[1])[0]
        part = FOREGROUNDS[name]
        channels = self.bandpasses @ part.spectrum(self.frequencies, np.ravel(index) - part.index)
        return (channels.T * self.weights @ self.mixing).reshape(*np.shape(index), -1)

    def terms(
        self, values: Mapping[str, Any], lmax: int, row: int
    ) -> list[tuple[NDArray, NDArray]]:
        """Each term's C_ℓ (..., ℓ) and matrix (..., field, field), in EE (`row` 1) or BB (2)."""
        r, lensing = (np.asarray(values[name])[..., None] for name in ("r", "lensing"))
        cmb = r * tensor_spectra(lmax)[row] + (lensing if row == 2 else 1) * cmb_spectra(lmax)[row]
        terms, powers, laws = [(cmb, np.outer(self.law("cmb"), self.law("cmb")))], [], []
        for name, part in FOREGROUNDS.items():
            amplitude, slope = (np.asarray(values[f"{name}_{x}"]) for x in ("amplitude", "slope"))
            shape = power_law(lmax, 0) * (np.arange(lmax + 1).clip(1) / 80) ** slope[..., None]
            powers.append(amplitude[..., None] * shape * (1 if row == 2 else part.ee / part.bb))
            laws.append(law := self.law(name, values[f"{name}_index"]))
            terms.append((powers[-1], law[..., None] * law[..., None, :]))
        shared = np.asarray(values["correlation"])[..., None] * np.sqrt(
            np.abs(powers[0] * powers[1])
        )
        crossed = laws[0][..., None] * laws[1][..., None, :]
        return [*terms, (shared, crossed + crossed.mT)]

    def spectra(self, values: Mapping[str, float], lmax: int) -> NDArray:
        """C_ℓ in µK² as (EB, ℓ, field, field). A foreground's EE is in the built-in ratio to BB."""
        by_row = (self.terms(values, lmax, row) for row in (1, 2))
        return np.array([sum(x[:, None, None] * matrix for x, matrix in row) for row in by_row])
