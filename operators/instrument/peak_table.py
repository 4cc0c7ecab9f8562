"""Where every peak looks at every sample: the only part of the pointing matrix that is stored."""

from functools import cached_property
from typing import NamedTuple, cast

import numpy as np
from ducc0.healpix import Healpix_Base
from numpy.typing import ArrayLike, NDArray

from operators.backends.cpu.batch import VISIT_DETECTORS
from operators.backends.cpu.bilinear import Rings, find_corners
from operators.backends.cpu.pixels import find_pixels, renumber
from operators.backends.cpu.runs import RUN_BLOCK, count_runs, expand_runs, fill_runs
from operators.backends.cpu.threads import in_threads
from operators.backends.rows import Runs

# A batch groups its visits by so many consecutive pixels.
VISIT_PIXELS = 256
# Runs of fewer samples than this on average are not worth merging.
LEAST_RUN = 12


class MergedRuns(NamedTuple):
    """What a slow scan's table can be made from again without finding its pixels."""

    pixels: NDArray
    runs: Runs


class PeakTable:
    """The pixels under the peaks, at four bytes a peak (32 with bilinear weights, 48 with turns).

    Args:
        nside: of the sky, a power of two.
        rotations: (sample, 3, 3), from Galactic axes to the instrument's.
        directions: (sub-band, detector, peak, 3), unit vectors n in the instrument's frame.
        axes: like `directions`, the unit vectors along which Q′ is positive.
        velocity: (sample, 3), the observer's in units of c on Galactic axes, for aberration.
        bilinear: share each peak between four pixels.
        merged: that of an earlier table with the same arguments.
        transport: if bilinear, turn each pixel's Q and U to the basis at the peak.

    Attributes:
        pixels: RING numbers of the pixels seen, in NESTED order so that neighbours are close.
        shape: (sub-band, sample, entry), that of `index`.
        shares: as in `Rows`.
    """

    def __init__(
        self,
        nside: int,
        rotations: ArrayLike,
        directions: ArrayLike,
        axes: ArrayLike,
        velocity: ArrayLike = 0.0,
        bilinear: bool = False,
        merged: MergedRuns | None = None,
        transport: bool = False,
    ) -> None:
        self.nside = nside
        self.rotations = np.array(rotations, dtype=float, order="C")
        self.velocity = np.zeros((len(self.rotations), 3)) + np.asarray(velocity)
        self.directions = np.array(directions, dtype=float)
        self.axes = np.array(axes, dtype=float)
        self.taps = 4 if bilinear else 1
        self._check_geometry()
        self._visits: dict[int, NDArray] = {}

        self.samples = np.arange(len(self.rotations))
        bands, detectors, peaks, _ = self.directions.shape
        self.shape = bands, len(self.samples), detectors * peaks * self.taps
        self.transport = transport and bilinear
        shares = bands, len(self.samples) * bilinear, self.shape[2] * (bilinear + self.transport)
        self.shares = np.empty(shares, np.float32)
        if merged:
            self.pixels, self.runs = merged
            return
        index, seen = np.empty(self.shape, np.uint32), np.zeros(12 * nside**2, dtype=bool)
        in_threads(lambda samples: self._locate(samples, index, seen), self.samples)
        ring = np.flatnonzero(seen)
        self.pixels = ring[np.argsort(self.nested(ring))]
        rows, position = index.reshape(-1, index.shape[-1]), self.position
        in_threads(lambda own: renumber(own, rows, position), np.arange(len(rows)))
        self.index = index

    @cached_property
    def position(self) -> NDArray:
        """For each RING pixel its position in `pixels`, or −1."""
        position = np.full(12 * self.nside**2, -1, dtype=np.int32)
        position[self.pixels] = np.arange(len(self.pixels))
        return position

    @cached_property
    def index(self) -> NDArray:
        """(sub-band, sample, entry): positions in `pixels`."""
        # A table that was made from merged runs has none until it is asked for.
        runs, index = cast(Runs, self.runs), np.empty(self.shape, np.uint32)
        in_threads(
            lambda own: expand_runs(own, runs, index, np.empty((2, self.shape[2]), int)),
            np.arange(runs.firsts.shape[1]),
        )
        return index

    @cached_property
    def runs(self) -> Runs | None:
        """`index` without its repeats, if peaks stay in their pixels long enough to gain by it."""
        (bands, samples, entries), index = self.shape, self.index
        tried = self.samples[1 :: samples // 16 + 1]
        if self.taps > 1 or samples < LEAST_RUN:
            return None
        if np.mean(index[:, tried] != index[:, tried - 1]) > 1 / LEAST_RUN:
            return None
        blocks = np.arange(-(-samples // RUN_BLOCK))
        counts = np.ones((bands, len(blocks), entries), np.uint32)
        in_threads(lambda own: count_runs(own, index, counts), blocks)
        ends = counts.cumsum(dtype=np.int64).reshape(counts.shape)
        runs = Runs(ends - counts, np.empty(ends.max(), np.uint16), np.empty(ends.max(), np.uint32))
        in_threads(lambda own: fill_runs(own, index, runs, np.empty((2, entries), int)), blocks)
        return runs

    @property
    def merged(self) -> MergedRuns | None:
        return self.runs and MergedRuns(self.pixels, self.runs)

    def _check_geometry(self) -> None:
        """The kernels index without bounds checks, so nothing off the sphere may reach them."""
        if not 1 <= self.nside <= 8192 or self.nside & (self.nside - 1):
            raise ValueError(f"nside must be a power of two up to 8192, not {self.nside}")
        products = self.rotations @ self.rotations.swapaxes(-1, -2)
        if products.shape[1:] != (3, 3) or not np.allclose(products, np.eye(3), 0, 1e-6):
            raise ValueError("rotations must be orthogonal matrices, as (sample, 3, 3)")
        for name, vectors in (("directions", self.directions), ("axes", self.axes)):
            shaped = vectors.ndim == 4 and vectors.shape == (*self.directions.shape[:3], 3)
            if not shaped or not np.allclose(np.linalg.norm(vectors, axis=-1), 1, 0, 1e-6):
                raise ValueError(f"{name} must be unit vectors, as (sub-band, detector, peak, 3)")
        if not (np.abs(self.velocity) < 1e-3).all():
            raise ValueError("the velocity must be below 1e-3, in units of c")

    def _locate(self, samples: NDArray, indices: NDArray, seen: NDArray) -> None:
        scratch = np.empty((3, self.shape[-1] // self.taps))
        for directions, index, shares in zip(self.directions, indices, self.shares, strict=True):
            columns = np.ascontiguousarray(directions.reshape(-1, 3).T)
            geometry = self.rotations, self.velocity, columns
            if self.taps == 1:
                find_pixels(samples, self.nside, *geometry, index, seen, scratch)
            else:
                find_corners(samples, Rings.at(self.nside), *geometry, index, shares, seen, scratch)

    def on_sky(self, sample: int) -> NDArray:
        """Galactic unit vectors of the peaks at one sample: Rᵀn − β, normalised."""
        vectors = self.directions @ self.rotations[sample] - self.velocity[sample]
        return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True)

    def nested(self, ring: NDArray) -> NDArray:
        """NESTED numbers of RING pixels."""
        return Healpix_Base(self.nside, "NEST").ring2nest(ring.astype(np.int64))

    @cached_property
    def samples_by_place(self) -> NDArray:
        """The samples in an order that keeps the pixels in use in the processor's cache."""
        boresight = np.ascontiguousarray(self.rotations[:, 2])
        return np.argsort(Healpix_Base(64, "NEST").vec2pix(boresight), kind="stable")

    def visits_by_place(self, band: int) -> NDArray:
        """Each (sample, first detector of a tile), in an order in which neighbours share pixels.

        Tiles are grouped by where their middle peak looks. Within a group they follow the angle of
        the square grid of peaks on the sky, so the other peaks move slowly too.
        """
        if band not in self._visits:
            directions = self.directions[band]
            firsts = np.arange(0, len(directions), VISIT_DETECTORS)
            middles = np.minimum(firsts + VISIT_DETECTORS // 2, len(directions) - 1)
            central = np.einsum("dki,di->dk", directions[middles], directions[middles].mean(1))
            entries = (middles * directions.shape[1] + central.argmax(1)) * self.taps
            x, y = self.rotations[:, :2, 2].T
            samples = np.argsort(np.arctan2(y, x) % (np.pi / 2))
            # Short keys are sorted in linear time; two groups that share one are merely mixed.
            groups = (self.index[band][:, entries][samples] // VISIT_PIXELS).astype(np.uint16)
            places, tiles = np.divmod(np.argsort(groups, None, kind="stable"), len(firsts))
            self._visits[band] = np.c_[samples[places], firsts[tiles]].astype(np.int32)
        return self._visits[band]

    @cached_property
    def basis(self) -> NDArray:
        """(sub-band, 6, entry): each entry's axis e₁, then n × e₁."""
        both = np.concatenate([self.axes, np.cross(self.directions, self.axes)], axis=-1)
        return np.ascontiguousarray(
            both.repeat(self.taps, axis=2).reshape(len(both), -1, 6).swapaxes(1, 2)
        )
