"""Reconstructed maps, with their coverage and noise."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from inverses.solvers.covariance import PixelCovariance
from inverses.solvers.map_equations import MapEquations, well_covered
from inverses.solvers.normal import PATCH_SHARE
from inverses.solvers.solution import Solution, Status
from qubicml.errors import InputError
from qubicml.instrument.bands import MapBand
from qubicml.mapmaking.cuts import Cuts
from qubicml.mapmaking.goodness import ChiSquared
from qubicml.mapmaking.mistakes.search import Diagnosis
from qubicml.mapmaking.transfer import TransferFunction
from qubicml.units import UNSEEN

EDGE_SHARE = 0.2


def require_patch(equations: MapEquations) -> None:
    if not equations.patch.any():
        raise InputError(
            "no deep pixel is seen at enough angles to tell I, Q and U apart: "
            "the plate must turn, or the sky be 'I'"
        )


class FittedSource(NamedTuple):
    """A bright source in the maps. The lists have a value for each map."""

    body: str
    #: Its longitude and latitude about where it should be.
    offset_deg: tuple[float, ...]
    fwhm_deg: list[float]
    #: That of an even disc with its flux, in Rayleigh-Jeans kelvins.
    temperature_k: list[float]

    def __str__(self) -> str:
        left, up = 60 * np.array(self.offset_deg)
        return (
            f"{self.body}: {left:+.2f}′ in longitude and {up:+.2f}′ in latitude from its place; "
            f"FWHM {', '.join(f'{x:.3f}' for x in self.fwhm_deg)}°; "
            f"a disc at {', '.join(f'{x:.4g}' for x in self.temperature_k)} K"
        )


@dataclass(frozen=True, eq=False)
class Maps:
    """HEALPix maps in µK_CMB and RING order, with a first axis for the bands.

    The fields that end in `_seen` hold only `pixels`, the pixels that the scan saw.
    """

    nside: int
    bands: list[MapBand]
    method: str
    solution: Solution
    pixels: NDArray
    sky_seen: NDArray  # (map, stokes, pixel)
    solved_seen: NDArray  # (map, pixel)
    coverage_seen: NDArray  # (map, pixel)
    covariance_seen: NDArray  # (group, pixel, m, m), for groups of maps that share timelines
    noise_passes: int
    #: Of the timelines about the unbiased map.
    chi_squared: ChiSquared
    transfer: TransferFunction | None = None
    #: Of the first observation: "qubicsoft" puts a true sky about 0.2° off.
    astrometry: str = "full"
    splits: dict[str, "Split"] = field(default_factory=dict)
    #: What the cleaning cut from the timelines, or marginalised.
    cuts: Cuts = field(default_factory=Cuts)
    frame: str = "galactic"
    #: "nominal" if the unit rests on the read-out's nominal values, and on no calibration.
    scale: str = "absolute"
    source: FittedSource | None = None
    #: One that χ² cannot show, because the noise was estimated from what it leaves.
    mistake: Diagnosis | None = None

    @classmethod
    def of(
        cls,
        solution: Solution,
        equations: MapEquations,
        covariance: PixelCovariance,
        chi_squared: ChiSquared,
        bands: list[MapBand],
        noisy: bool = True,
    ) -> Self:
        """A solution of the equations, which is a failure if it does not fit its timelines."""
        if solution.status is Status.CONVERGED and chi_squared.misfits:
            solution = replace(solution, status=Status.MISFIT)
        return cls(
            nside=equations.space.nside,
            bands=bands,
            method="network, unbiased",
            solution=solution,
            pixels=equations.space.pixel_numbers,
            sky_seen=equations.by_map(solution.sky).numpy(),
            solved_seen=equations.solved.numpy(),
            coverage_seen=equations.coverage,
            covariance_seen=covariance.blocks.numpy()
            * noisy
            * chi_squared.added_variance(equations.groups)[:, None, None, None],
            noise_passes=covariance.passes,
            chi_squared=chi_squared,
        )

    def spoiled_by(self, mistake: Diagnosis | None) -> Self:
        """These maps, as a misfit if there is a mistake."""
        if mistake is None:
            return self
        return replace(self, solution=replace(self.solution, status=Status.MISFIT), mistake=mistake)

    def with_zero_level_of(self, uncleaned: "Maps") -> Self:
        """With the mean of I that the timelines gave as they came, in each map that their offsets
        moved by less than the noise. Offsets so alike cannot hide a large common one.
        """
        if not np.array_equal(self.pixels, uncleaned.pixels):
            return self
        sky, lost = self.sky_seen.copy(), list(self.cuts.zero_level_lost)
        for band in np.flatnonzero(lost):
            inside = self.patch[band, self.pixels]
            change = (uncleaned.sky_seen - sky)[band, 0, inside]
            if change.var() < np.square(self.sigma[band, 0, self.pixels[inside]]).mean():
                sky[band, 0] += change.mean()
                lost[band] = False
        return replace(self, sky_seen=sky, cuts=replace(self.cuts, zero_level_lost=tuple(lost)))

    def chi_squared_of(self, band: int) -> float:
        """The reduced χ² of the focal planes that one map came from."""
        groups = len(self.covariance_seen)
        return self.chi_squared.of_planes(slice(band * groups // len(self.bands), None, groups))

    @property
    def status(self) -> Status:
        return self.solution.status

    @property
    def failure(self) -> str:
        """Why the maps cannot be trusted, as words that follow their name; or nothing."""
        if self.mistake:
            return (
                f"does not fit the timelines of {self.mistake.name}, though their estimated noise "
                f"hides that from χ²; {self.mistake}"
            )
        if self.status is Status.MISFIT:
            worst = self.chi_squared.misfits
            more = f" and {len(worst) - 1} more" * (len(worst) > 1)
            return (
                f"does not fit the timelines of {worst[0]}{more} (reduced χ² "
                f"{self.chi_squared.by_file[worst[0]]:.4g}), so its σ is too small: check their "
                "noise, flags, pointing and instrument"
            )
        return f"is not converged: the solve {self.status}" if self.solution.failed else ""

    @property
    def frequencies(self) -> list[float]:
        """In GHz."""
        return [band.frequency_ghz for band in self.bands]

    @property
    def shrunk(self) -> bool:
        """Whether the method keeps only a part of the signal, as `transfer` says."""
        return self.transfer is not None

    @property
    def passes(self) -> int:
        """Applications of HᵀWH that the map took."""
        return self.solution.passes

    @property
    def history(self) -> list[float]:
        """The relative residual at each check."""
        return self.solution.history

    def whole_sky(self, seen: NDArray, fill: Any) -> NDArray:
        whole = np.full((*seen.shape[:-1], 12 * self.nside**2), fill, seen.dtype)
        whole[..., self.pixels] = seen
        return whole

    def where_solved(self, seen: NDArray) -> NDArray:
        return self.whole_sky(np.where(self.solved_seen[:, None], seen, UNSEEN), UNSEEN)

    @cached_property
    def sky(self) -> NDArray:
        """(map, stokes, pixel), UNSEEN where there is no solution."""
        return self.where_solved(self.sky_seen)

    @cached_property
    def sigma(self) -> NDArray:
        """The noise of each value of the unbiased `sky`."""
        variances = np.diagonal(self.covariance_seen, axis1=-2, axis2=-1).swapaxes(1, 2)
        return self.where_solved(np.sqrt(variances).reshape(self.sky_seen.shape))

    def covariance_between(self, first: tuple[int, int], second: tuple[int, int]) -> NDArray:
        """The noise covariance of two (map, stokes) pairs in µK², on the pixels seen."""
        maps, stokes, _ = self.sky_seen.shape
        size = maps * stokes // len(self.covariance_seen)
        (group, row), (other, column) = (divmod(m * stokes + s, size) for m, s in (first, second))
        values = self.covariance_seen[group, :, row, column] * (group == other)
        return np.where(self.solved_seen[first[0]] & self.solved_seen[second[0]], values, UNSEEN)

    def band_covariance(self, stokes: int = 0) -> NDArray:
        """Each pixel's covariance between maps in one Stokes parameter, as (map, map, pixel)."""
        pairs = [(band, stokes) for band in range(len(self.bands))]
        return self.whole_sky(
            np.array([[self.covariance_between(a, b) for b in pairs] for a in pairs]), UNSEEN
        )

    @property
    def coverage(self) -> NDArray:
        """(map, pixel): Hᵀ1, scaled to add up to the seconds observed by all detectors."""
        return self.whole_sky(self.coverage_seen, 0)

    @property
    def inseparable(self) -> NDArray:
        """(map, pixel): seen, but at too few angles to tell I, Q and U apart."""
        return self.whole_sky((self.coverage_seen > 0) & ~self.solved_seen, False)

    def _deeper_than(self, share: float) -> NDArray:
        deep = well_covered(self.coverage_seen, share)
        return self.whole_sky(deep & self.solved_seen, False)

    @property
    def patch(self) -> NDArray:
        """(map, pixel): coverage above 0.1 of its peak."""
        return self._deeper_than(PATCH_SHARE)

    @property
    def edge(self) -> NDArray:
        """(map, pixel): coverage from 0.1 to 0.2 of its peak."""
        return self.patch & ~self._deeper_than(EDGE_SHARE)


@dataclass(frozen=True, eq=False)
class Split:
    """The maps of two halves of the data, whose noise is independent."""

    first: Maps
    second: Maps

    @cached_property
    def null(self) -> Maps:
        """Half their difference, in which the sky cancels, with the noise that it should hold."""
        first, second = self.first, self.second
        worse = max(first, second, key=lambda maps: (maps.solution.failed, maps.passes))
        sky, solved = (first.sky_seen - second.sky_seen) / 2, first.solved_seen & second.solved_seen
        coverage = 2 * np.minimum(first.coverage_seen, second.coverage_seen)
        for band, patch in enumerate(well_covered(coverage) & solved):
            if patch.any() and any(any(x.cuts.zero_level_lost[band:][:1]) for x in (first, second)):
                sky[band, 0] -= sky[band, 0, patch].mean()
        return replace(
            worse,
            method="null map",
            sky_seen=sky,
            solved_seen=solved,
            coverage_seen=coverage,
            covariance_seen=(first.covariance_seen + second.covariance_seen) / 4,
            chi_squared=first.chi_squared + second.chi_squared,
        )

    @property
    def chi_squared(self) -> NDArray:
        """The mean of (null/σ)² on its patch, as (map, stokes): one if it holds only that noise.

        It is NaN where the halves share no pixel, or the data state no noise.
        """
        null = self.null
        inside = null.patch[:, None, null.pixels] & (null.sigma[..., null.pixels] > 0)
        pulls = null.sky_seen / np.where(inside, null.sigma[..., null.pixels], np.inf)
        return np.square(pulls).sum(-1) / np.where(inside.any(-1), inside.sum(-1), np.nan)

    def __str__(self) -> str:
        rows = zip(self.null.frequencies, self.chi_squared, strict=True)
        return "; ".join(
            f"{frequency:.0f} GHz " + ", ".join(map("{} {:.3g}".format, "IQU", values))
            for frequency, values in rows
        )


def rms_error(sky: Any, truth: Any, region: NDArray) -> NDArray:
    """The RMS difference over `region` (map, pixel), as (map, 2): in I, and in Q and U together."""
    errors = np.reshape(np.asarray(sky) - np.asarray(truth), (len(region), -1, region.shape[-1]))
    squares = np.array(
        [np.square(one[:, where]).mean(-1) for one, where in zip(errors, region, strict=True)]
    )
    polarised = squares[:, 1:].mean(-1) if squares.shape[1] > 1 else np.zeros(len(squares))
    return np.sqrt(np.c_[squares[:, 0], polarised])
