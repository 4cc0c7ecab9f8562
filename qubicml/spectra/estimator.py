"""The quadratic maximum-likelihood estimator of EE, BB and EB between all fields (Tegmark 1997)."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from qubicml.errors import InputError
from qubicml.sky.fields import power_law
from qubicml.spectra.response import Response
from qubicml.spectra.sky_spectra import Fields
from qubicml.spectra.wiener import WienerSolver, matrix_power

# Probes are added, so many at a time, until their error is this share of a band power's σ.
PROBE_GROUP, PROBE_ERROR, MOST_PROBES = 3, 0.1, 24
POLARISED = ("EE", "BB", "EB")


def bin_edges(response: Response, ell_min: int, width: int) -> NDArray:
    """The first and the last bin only take up the power beside the others."""
    inner = np.arange(ell_min, response.ell_max + 1, width)
    if len(inner) < 2:
        raise InputError(f"no bin of {width} from ℓ = {ell_min} ends by 2 nside: raise sky.nside")
    return np.r_[2, inner, response.lmax + 1]


def pairs_of(fields: int) -> tuple[NDArray, NDArray]:
    """The distinct pairs among the fields' E and then their B."""
    return np.triu_indices(2 * fields)


def pairs_in(spectrum: str, fields: int) -> NDArray:
    """Which of `pairs_of` belong to "EE", "BB" or "EB"."""
    first, second = (x // fields for x in pairs_of(fields))
    return np.flatnonzero(first + second == spectrum.count("B"))


def as_pairs(spectra: NDArray) -> NDArray:
    """From (EB, ..., field, field) to (..., pair), with no EB."""
    none = 0 * spectra[0]
    whole = np.block([[spectra[0], none], [none, spectra[1]]])
    return whole[..., *pairs_of(spectra.shape[-1])]


@dataclass(frozen=True, eq=False)
class FieldPowers:
    """Band powers D_ℓ in µK² between the `fields`, free of noise bias, beams and leakage from E.

    Their mean is Σ windows[bin, pair, ℓ, pair′] C_ℓ[pair′], within each of EE, BB and EB.
    """

    fields: Fields
    edges: NDArray  # a bin runs from one up to the next
    values: NDArray  # (bin, pair)
    covariance: NDArray  # (bin, pair, bin, pair), with cosmic variance
    windows: NDArray

    @property
    def ell(self) -> NDArray:
        return (self.edges[:-1] + self.edges[1:] - 1) / 2

    def expected(self, values: Mapping[str, float]) -> NDArray:
        """The mean of `values`, for a sky with these parameters of the likelihood."""
        spectra = self.fields.spectra(values, self.windows.shape[2] - 1)
        return np.tensordot(self.windows, as_pairs(spectra))

    def only(self, spectrum: str) -> tuple[NDArray, NDArray, NDArray]:
        """The values, covariance and windows of "EE", "BB" or "EB"."""
        own = pairs_in(spectrum, self.fields.mixing.shape[1])
        return self.values[:, own], *(x[:, own][..., own] for x in (self.covariance, self.windows))  # type: ignore[return-value]


class QuadraticEstimator:
    """D = D₀ + F⁻¹(q − ⟨q⟩), from the band powers q of z = HᵀC⁻¹d, about the solver's spectra D₀.

    ⟨q⟩ and the Fisher matrix F are traces of G = HᵀC⁻¹H. They are exact for the isotropic response,
    and random probes through the timelines measure what the true one changes. The error that the
    probes leave is in the covariance.
    """

    def __init__(
        self,
        solver: WienerSolver,
        fields: Fields,
        edges: NDArray,
        probed: bool = True,
        seed: int = 0,
    ) -> None:
        self.solver, self.fields, self.edges = solver, fields, edges
        harmonics, count = solver.harmonics, solver.modes.fields
        self._pairs = first, second = pairs_of(count)
        ell = np.arange(harmonics.lmax + 1)
        self._inside = (ell >= edges[:-1, None]) & (ell < edges[1:, None])
        self._binning = self._inside * power_law(harmonics.lmax, 0)

        coupling = solver.approximate.coupling(self._binning)[:, first, second]
        self._coupling = coupling[..., first, second] + coupling[..., second, first] * (
            first != second
        )
        self._mean = self._binning @ as_pairs(solver.approximate.traces)
        #: (bin, EB × field): the square root of the true G over the isotropic one.
        self._scales = np.ones((len(self._binning), 2 * count))
        self._decouple()
        self.probes, self.probe_error = 0, 0.0
        if probed:
            self._probe(np.random.default_rng([seed, 0]))

    def _decouple(self) -> None:
        first, second = self._pairs
        scales = self._scales[:, first] * self._scales[:, second]
        coupling = self._coupling * scales[..., None, None] * (self._inside.T @ scales)
        fisher = np.einsum("bplq,cl->bpcq", coupling, self._binning)
        self._inverse = np.linalg.inv(fisher.reshape(scales.size, -1))
        covariance = self._inverse * np.tile(1 + (first == second), len(scales))
        self._covariance = (covariance + covariance.T) / 2
        windows = (self._inverse @ coupling.reshape(scales.size, -1)).reshape(coupling.shape)
        kind = sum(x // self.solver.modes.fields for x in self._pairs)
        self._windows = windows * (kind[:, None, None] == kind)  # type: ignore[index]

    def band_powers(self, left: NDArray, right: NDArray) -> NDArray:
        """q between two batches, as (member, bin, pair)."""
        harmonics, (first, second) = self.solver.harmonics, self._pairs
        sides = (x.reshape(len(x), -1, x.shape[-1]) for x in (left, right))
        products = np.array([harmonics.covariance(*pair) for pair in zip(*sides, strict=True)])
        both = (products[..., first, second] + products[..., second, first]) / 2
        return self._binning * harmonics.modes @ both

    def _probe(self, generator: np.random.Generator) -> None:
        solver, own = self.solver, self._pairs[0] == self._pairs[1]
        # In these units every field and multipole weighs the same in G.
        typical = solver.approximate.traces / solver.harmonics.modes[:, None, None]
        typical /= solver.modes.sky_fraction
        shifts, squares = list[NDArray](), np.zeros((2, *self._scales.shape))
        while len(shifts) < MOST_PROBES:
            white = np.concatenate([solver.white(generator) for _ in range(PROBE_GROUP)])
            probes = solver.times(matrix_power(typical, -0.5), white)
            images = solver(solver.weighted(probes)), solver.approximate(probes)
            duals = solver.times(matrix_power(typical, 0.5), white)
            shifts.extend(self.band_powers(duals, images[0] - images[1]))
            squares += [self.band_powers(x, x).sum(0)[:, own] for x in images]
            self._scales = (squares[0] / squares[1]) ** 0.25
            self._decouple()
            errors = np.var(np.reshape(shifts, (len(shifts), -1)) @ self._inverse.T, 0, ddof=1)
            ratios = (errors / self._covariance.diagonal()).reshape(self._mean.shape)
            variance = ratios[1:-1, pairs_in("BB", solver.modes.fields)].mean() / len(shifts)
            self.probes, self.probe_error = len(shifts), float(np.sqrt(variance))
            if self.probe_error < PROBE_ERROR:
                break
        self._mean = self._mean + np.mean(shifts, 0)

    def __call__(self, filtered: NDArray) -> list[FieldPowers]:
        """For each member of the solver's result."""
        shape = self._mean.shape
        excess = (self.band_powers(filtered, filtered) - self._mean).reshape(len(filtered), -1)
        expected = np.tensordot(self._windows, as_pairs(self.solver.spectra))
        values = expected + (excess @ self._inverse.T).reshape(-1, *shape)
        covariance = self._covariance.reshape(shape * 2)[1:-1, :, 1:-1] * (1 + self.probe_error**2)
        about = covariance, self._windows[1:-1]
        return [FieldPowers(self.fields, self.edges[1:-1], x[1:-1], *about) for x in values]

    def fisher(self, values: Mapping[str, float], names: list[str]) -> NDArray:
        """½ Tr[(C⁻¹∂C)²] of these parameters, from every mode of E and B within the bins."""
        lmax, step = self.solver.harmonics.lmax, 1e-4
        at = self.fields.spectra(values, lmax)
        moved = [self.fields.spectra({**values, x: values[x] + step}, lmax) for x in names]
        scales = (self._inside[1:-1].T @ self._scales[1:-1]).reshape(lmax + 1, 2, -1).swapaxes(0, 1)
        derivatives = (moved - at) / step * scales[..., None] * scales[..., None, :]
        return self.solver.approximate.fisher(derivatives)
