"""From the best fit and its Fisher matrix to values, errors and named degeneracies."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray
from scipy import linalg, sparse
from scipy.sparse.csgraph import connected_components
from scipy.special import ndtri

from inverses.fitting.descent import posterior_solve
from inverses.fitting.fisher import (
    ROUGH,
    FisherMatrix,
    measure_fisher,
    noise_in_the_sky,
)
from inverses.fitting.null_space import NULL, covariance_root, leaving_alone
from inverses.fitting.problem import Point
from operators.instrument.bolometer import LagCoordinate
from qubicml.fitting.result import Degeneracy, Estimate, Standing

# Below this many periods, τ is far from linear in u. It then counts as measured only if u is above
# rounding, and so far above zero that noise puts any value of the fit there with this chance.
SHORT_LAG, LEAST_LAG, FALSE_ALARM = 0.5, 1e-5, 1e-4
# Of the fraction of a blind fit's information that is only noise in its map: what can be ignored,
# the most that can be told from all of it, and what leaves a value undetermined.
NEGLIGIBLE_FRACTION, LARGEST_FRACTION, HOPELESS_FRACTION = 0.03, 0.95, 0.75
MOSTLY_NOISE = 0.5
FAR = 0.9  # of a large change, which for a factor is its own value


class Verdict:
    """`estimates`, their `covariance` in SI units, and the `degeneracies`."""

    def __init__(self, point: Point, fisher: FisherMatrix) -> None:
        self.point, self.fisher, self.layout = point, fisher, point.problem.layout
        layout, vector, null = self.layout, point.vector, fisher.null
        self.free = leaving_alone(null, layout.has_prior, point.sensitivity)
        self.standing = np.full(len(layout), Standing.MEASURED, dtype=object)
        self.standing[(vector <= layout.lower) | (vector >= layout.upper)] = Standing.AT_BOUND
        self.standing[null.any(1)] = Standing.PRIOR
        self._mark_open_values()
        self.values = layout.to_si(vector)
        self.applied = self.values.copy()

        self.covariance = posterior_solve(
            point, fisher.matrix, null, np.eye(len(layout)), np.zeros(len(layout), bool)
        )
        spurious = self._allow_for_noise_in_the_sky() if point.problem.free_sky else []
        unseen = [x for name in layout.shapes for x in self._unseen_lags(name)]
        slopes = layout.si_slopes(vector)
        self.covariance = (self.covariance + self.covariance.T) / 2 * slopes * slopes[:, None]
        self.degeneracies = (*self._exact_degeneracies(), *spurious, *unseen)

    def _mark_open_values(self) -> None:
        """Detectors that share a degeneracy are still measured against each other."""
        layout = self.layout
        for name in set(layout.names[self.free.any(1)]):
            places = np.flatnonzero((layout.names == name) & self.free.any(1))
            part = self.free[places][:, self.free[places].any(0)]
            fractions = np.square(linalg.orth(part / linalg.norm(part, axis=0), 1e-3)).sum(1)
            self.standing[places] = np.where(
                fractions < 0.4, Standing.RELATIVE, Standing.UNDETERMINED
            )

    def _withhold(self, places: NDArray) -> None:
        self.standing[places], self.applied[places] = Standing.UNDETERMINED, np.nan
        self.covariance[places] = self.covariance[:, places] = 0

    def _names(self, places: NDArray) -> tuple[str, ...]:
        return tuple(dict.fromkeys(self.layout.names[places].tolist()))

    def _in_words(self, places: NDArray) -> str:
        """The parameters, with how many of their values are meant if not all."""
        words = []
        for name in self._names(places):
            own = self.layout.names == name
            count, total = (own & places).sum(), own.sum()
            words.append(name if count == total else f"{name} ({count} of {total} values)")
        return " and ".join(filter(None, [", ".join(words[:-1]), words[-1]]))

    def _allow_for_noise_in_the_sky(self) -> list[Degeneracy]:
        """Widen the covariance of a blind fit, whose J comes from a noisy map.

        If a fraction φ of F in some direction is that noise, the curvature of χ² there is only
        1 − φ of F while the score keeps its variance, so the variance is larger by 1/(1 − φ)².
        """
        noisy, before = noise_in_the_sky(self.point), self.covariance.diagonal().copy()
        if _largest_eigenvalue(self.covariance, noisy.gram) < NEGLIGIBLE_FRACTION:
            return []
        root, fractions, axes = _spurious_fractions(self.covariance, noisy)
        widened = root @ axes / (1 - fractions.clip(0, LARGEST_FRACTION))
        self.covariance = widened @ widened.T
        lost = (before > 0) & (self.covariance.diagonal() * (1 - HOPELESS_FRACTION) ** 2 > before)
        lost |= self._following_noise()
        if not lost.any():
            return []
        self._withhold(lost)
        reason = f"the map is too noisy to measure {self._in_words(lost)} against it"
        return [Degeneracy(self._names(lost), reason)]

    def _following_noise(self) -> NDArray:
        """The parameters that went far from a start at which most of F was the map's noise.

        Such a fit shapes the instrument to that noise, and φ at its end no longer shows it.
        """
        layout, problem = self.layout, self.point.problem
        far = np.abs(self.point.vector - layout.start) > FAR * layout.scales(layout.start)
        if far.any():
            start, unpinned = problem.at(layout.start), np.zeros(len(layout), bool)
            fisher, identity = measure_fisher(start, ROUGH), np.eye(len(layout))
            covariance = posterior_solve(start, fisher.matrix, fisher.null, identity, unpinned)
            far &= _spurious_fractions(covariance, noise_in_the_sky(start))[1].max() > MOSTLY_NOISE
        return np.isin(layout.names, layout.names[far])

    def _unseen_lags(self, name: str) -> Iterator[Degeneracy]:
        """Where τ ≪ Δt the error in τ is far from Gaussian, and the data give only a limit."""
        layout, vector = self.layout, self.point.vector
        coordinate = layout.constants[name].coordinate
        if not isinstance(coordinate, LagCoordinate):
            return
        variances = self.covariance.diagonal().clip(0) * min(self.point.noise_level, 1)
        lags = (layout.names == name) & ~layout.has_prior
        sigmas = -ndtri(FALSE_ALARM / max(lags.sum(), 1))
        reach = np.maximum(sigmas * np.sqrt(variances), LEAST_LAG)
        short = np.minimum(layout.nominal, self.values) < SHORT_LAG * coordinate.period
        unseen = lags & short & (vector < reach) & (self.standing != Standing.UNDETERMINED)
        if not unseen.any():
            return
        limits = layout.to_si(vector + reach)
        self._withhold(unseen)
        refuted = unseen & (layout.nominal > limits)
        self.applied[refuted] = self.values[refuted]
        yield Degeneracy(
            self._names(unseen),
            f"{self._in_words(unseen)} cannot be seen at one sample every "
            f"{coordinate.period:.3g} s in this noise; it is below {limits[unseen].max():.2g} s",
        )

    def _exact_degeneracies(self) -> Iterator[Degeneracy]:
        """One for each cause, from the groups of null vectors that share a value."""
        null, layout = self.fisher.null, self.layout
        support = sparse.csr_array(null != 0)
        count, group_of = connected_components(support.T @ support)
        # A null vector that changes the timelines of a fixed sky is one that the sky makes up for.
        gram, sensitivity = self.point.gram, self.point.sensitivity
        through_sky = (null * (gram @ null)).sum(0) > 100 * NULL * (sensitivity**2 @ null**2)
        causes: dict[str, NDArray] = {}
        for group in range(count):
            places = np.asarray(null[:, group_of == group].any(1))
            constants = [layout.constants[name] for name in self._names(places)]
            # Without a free sky, nothing joins two detectors' values of one constant.
            across_detectors = places.sum() > len(self._names(places)) == 1
            if across_detectors or through_sky[group_of == group].any():
                spots = {constant.mimicked_as for constant in constants}
                cause = (
                    f"a blind fit has no {' or '.join(sorted(spots))}: the sky can make up for {{}}"
                )
            elif places.sum() == 1:
                cause = "the timelines do not depend on {}"
                self.applied[places & ~layout.has_prior] = np.nan
            elif all(constant.proportional for constant in constants):
                cause = "only the product of {} is seen" + self._product(places)
            else:
                cause = "a change in one of {} can be undone by the others"
            if not self.free[places].any():
                cause += "; a prior settles it"
            causes[cause] = causes.get(cause, False) | places
        for cause, places in causes.items():
            yield Degeneracy(self._names(places), cause.format(self._in_words(places)))

    def _product(self, places: NDArray) -> str:
        """Its value and error, if the factors are shared by all detectors."""
        if any(self.layout.places[name].size > 1 for name in self._names(places)):
            return ""
        product = self.values[places].prod()
        slopes = product / self.values[places]
        sigma = np.sqrt(slopes @ self.covariance[np.ix_(places, places)] @ slopes)
        return f", which is {product:.6g} ± {sigma:.2g}"

    @property
    def estimates(self) -> dict[str, Estimate]:
        known = np.where(self.standing == Standing.UNDETERMINED, np.nan, 1)
        sigmas = np.sqrt(self.covariance.diagonal().clip(0))
        columns = self.values * known, sigmas * known, self.standing.astype(str), self.applied
        estimates = {}
        for name in self.layout.shapes:
            value, sigma, standing, applied = (
                x[self.layout.names == name].squeeze() for x in columns
            )
            unit = self.layout.constants[name].unit
            estimates[name] = Estimate(value, sigma, unit, standing, applied)
        return estimates


def _spurious_fractions(covariance: NDArray, noisy: Point) -> tuple[NDArray, NDArray, NDArray]:
    """The covariance's root, and in its terms the eigenvalues φ and axes of the noise's F."""
    root = covariance_root(covariance)
    fractions, axes = linalg.eigh(root.T @ measure_fisher(noisy, ROUGH / 3).matrix @ root)
    return root, fractions, axes


def _largest_eigenvalue(first: NDArray, second: NDArray, steps: int = 20) -> float:
    """Of the product of two positive matrices, by power iteration."""
    vector, size = first @ np.sqrt(second.diagonal().clip(0)), 0.0
    for _ in range(steps):
        image = second @ vector
        if not (length := vector @ image) > 0:
            break
        vector = first @ image / np.sqrt(length)
        size = vector @ image / np.sqrt(length)
    return size
