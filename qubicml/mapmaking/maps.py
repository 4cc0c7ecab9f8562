"""Reconstructed maps, with their coverage and noise."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from inverses.projection import ProjectionInverse
from inverses.solvers.conjugate import Solution, Status
from inverses.solvers.normal import PATCH_SHARE
from qubicml.data.noise import NoiseModel
from qubicml.errors import InputError
from qubicml.instrument.acquisition import Acquisition
from qubicml.instrument.bands import MapBand
from qubicml.mapmaking.transfer import TransferFunction
from qubicml.units import UNSEEN

EDGE_SHARE = 0.2


@dataclass(frozen=True, eq=False)
class Maps:
    """Galactic HEALPix maps in µK_CMB and RING order, with a first axis for the bands.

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
    transfer: TransferFunction | None = None

    @classmethod
    def of(
        cls,
        solution: Solution,
        inverse: ProjectionInverse,
        acquisition: Acquisition,
        noise: NoiseModel,
        method: str,
        transfer: TransferFunction | None = None,
    ) -> Self:
        """A solution on the pixels of `inverse`, with their coverage and noise."""
        graph = inverse.graph
        if not graph.patch.any():
            raise InputError(
                "no deep pixel is seen at enough angles to tell I, Q and U apart: "
                "the plate must turn, or the sky be 'I'"
            )
        return cls(
            nside=graph.space.nside,
            bands=acquisition.map_bands(),
            method=method,
            solution=solution,
            pixels=graph.space.pixel_numbers,
            sky_seen=graph.by_map(solution.sky).numpy(),
            solved_seen=graph.solved.numpy(),
            coverage_seen=graph.coverage * acquisition.pointing.period,
            covariance_seen=inverse.covariance.blocks.numpy() * noise.sigma.any(),
            noise_passes=inverse.covariance.passes,
            transfer=transfer,
        )

    @property
    def status(self) -> Status:
        return self.solution.status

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
        deep = self.coverage_seen > share * self.coverage_seen.max(-1, keepdims=True)
        return self.whole_sky(deep & self.solved_seen, False)

    @property
    def patch(self) -> NDArray:
        """(map, pixel): coverage above 0.1 of its peak."""
        return self._deeper_than(PATCH_SHARE)

    @property
    def edge(self) -> NDArray:
        """(map, pixel): coverage from 0.1 to 0.2 of its peak."""
        return self.patch & ~self._deeper_than(EDGE_SHARE)


def rms_error(sky: Any, truth: Any, region: NDArray) -> NDArray:
    """The RMS difference over `region` (map, pixel), as (map, 2): in I, and in Q and U together."""
    errors = np.reshape(np.asarray(sky) - np.asarray(truth), (len(region), -1, region.shape[-1]))
    squares = np.array(
        [np.square(one[:, where]).mean(-1) for one, where in zip(errors, region, strict=True)]
    )
    polarised = squares[:, 1:].mean(-1) if squares.shape[1] > 1 else np.zeros(len(squares))
    return np.sqrt(np.c_[squares[:, 0], polarised])
