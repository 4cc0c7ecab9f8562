"""Running a pass on the CPU: choosing its kernel, laying out its arrays and dividing its work."""

import math
from collections.abc import Callable
from typing import Any, cast

import numpy as np
import torch
from numpy.typing import DTypeLike, NDArray
from torch import Tensor

from operators.backends.cpu.batch import VISIT_DETECTORS, batch_pass
from operators.backends.cpu.runs import RUN_BLOCK, runs_pass
from operators.backends.cpu.simd import BATCH_LANES, LANES
from operators.backends.cpu.single import BLOCK_SAMPLES, single_pass
from operators.backends.cpu.threads import in_threads
from operators.backends.passes import HELD, Pass
from operators.backends.rows import Rows, Runs

# Entries handled together: few enough that their pixels stay in the first-level cache.
TILE_ENTRIES = 288
# Sums move to float64 after this many hits on the average pixel, so long scans lose no precision.
HITS_BETWEEN_FLUSHES = 256
# Fewer members than this are quicker one by one.
LEAST_BATCH = 4
# Two maps are best mixed at each reading. Only a batch on fewer pixels than this does better with
# its own kernel, on each mixture.
PAIRED_PIXELS = 100_000


def run_on_cpu(pass_: Pass, skies: Tensor | None, timelines: Tensor | None) -> Tensor | None:
    """Read `skies` (member, layer, stokes, pixel), or else `timelines` (member, detector, sample).

    A pass that writes returns sums like the skies, with at least their Stokes parameters. One that
    does not fills the timelines.
    """
    driver, data = _Driver(pass_), pass_.data(timelines).numpy()
    members = len(data if skies is None else skies)
    if pass_.table.runs is not None:
        method, together = driver.by_runs, 1
    elif members >= LEAST_BATCH:
        method, together = driver.batch, BATCH_LANES
    else:
        method, together = driver.single, 1
    groups = [slice(first, first + together) for first in range(0, members, together)]
    sums = [
        method(None if skies is None else skies[own], data if timelines is None else data[own])
        for own in groups
    ]
    if not pass_.writes:
        return None
    return torch.from_numpy(sums[0] if len(sums) == 1 else np.concatenate(sums)).mT


def suits_pairs(pass_: Pass, members: int) -> bool:
    """Whether its layers are all mixtures of the same two maps, and `run_pairs` is the quickest."""
    (layers, maps), table = pass_.layer_mixing.shape, pass_.table
    one_by_one = members < LEAST_BATCH or len(table.pixels) >= PAIRED_PIXELS
    return maps == 2 < layers and one_by_one and table.runs is None


def run_pairs(pass_: Pass, maps: Tensor | None, timelines: Tensor | None) -> Tensor | None:
    """As `run_on_cpu`, from and to the two maps themselves."""
    driver, data = _Driver(pass_), pass_.data(timelines).numpy()
    sums = [
        driver.pair(None if maps is None else maps[n], data[0 if timelines is None else n])
        for n in range(len(data if maps is None else maps))
    ]
    return torch.from_numpy(np.stack(sums)).mT if pass_.writes else None


class _Driver:
    """A pass as NumPy's arrays. Each kernel's method gives sums as (member, layer, pixel, …)."""

    def __init__(self, pass_: Pass) -> None:
        self.pass_, table = pass_, pass_.table
        # Merged runs stand in for the index, which may then never be made.
        unused = np.empty((0, 0, table.shape[2]), np.uint32)
        self.rows = Rows(
            pixels=table.index[pass_.bands] if table.runs is None else unused,
            shares=table.shares[pass_.bands],
            peaks=pass_.peaks,
            **{name: getattr(pass_, name).numpy() for name in HELD},
        )
        self.gains, self.dtype = (pass_.read.numpy(), pass_.write.numpy()), self.rows.basis.dtype

    def single(self, skies: Tensor | None, data: NDArray) -> NDArray:
        def kernel(samples: NDArray, cells: NDArray) -> None:
            single_pass(samples, self.rows, *self.gains, cells, data[0], *tile_scratch(self.rows))

        samples = self.pass_.samples.numpy()
        return self._in_threads(samples, lambda: self._cells(skies), kernel)[None]

    def pair(self, maps: Tensor | None, data: NDArray) -> NDArray:
        def start() -> tuple[NDArray, NDArray]:
            cells = aligned_zeros((1, len(self.pass_.table.pixels), 4, LANES), self.dtype)
            if maps is not None:
                cells[0, :, :2, : maps.shape[1]] = maps.permute(2, 0, 1).numpy()
            return cells, cells[0, :, 2:].swapaxes(0, 1)

        def kernel(samples: NDArray, cells: NDArray) -> None:
            single_pass(samples, self.rows, *self.gains, cells, data, *tile_scratch(self.rows))

        return self._in_threads(self.pass_.samples.numpy(), start, kernel)

    def by_runs(self, skies: Tensor | None, data: NDArray) -> NDArray:
        runs = cast(Runs, self.pass_.table.runs)
        runs = runs._replace(firsts=runs.firsts[self.pass_.bands])
        ramp = np.repeat(np.array([1, 0], self.dtype), BATCH_LANES)

        def kernel(blocks: NDArray, cells: NDArray) -> None:
            space = aligned_zeros((6, RUN_BLOCK + BATCH_LANES), self.dtype)
            scratch = space[:5], space[5], ramp
            runs_pass(blocks, self.rows, runs, *self.gains, cells, data[0], scratch)

        blocks = np.arange(runs.firsts.shape[1])
        return self._in_threads(blocks, lambda: self._cells(skies), kernel)[None]

    def batch(self, skies: Tensor | None, data: NDArray) -> NDArray:
        lanes, members = self._zeros(3, BATCH_LANES), len(data if skies is None else skies)
        if skies is not None:
            torch.from_numpy(lanes)[:, :, : skies.shape[2], :members] = skies.permute(1, 3, 2, 0)

        def start() -> tuple[NDArray, NDArray]:
            return (self._zeros(3, BATCH_LANES) if self.pass_.writes else lanes,) * 2

        tile, visits = self._visits()

        def kernel(own: NDArray, sums: NDArray) -> None:
            shapes = (
                (len(self.rows.layers), (tile * len(self.rows.peaks) + 16) * LANES),
                (tile, BATCH_LANES),
            )
            scratch = (aligned_zeros(shape, self.dtype) for shape in shapes)
            batch_pass(own, self.rows, *self.gains, lanes, sums, data, *scratch)

        return np.moveaxis(self._in_threads(visits, start, kernel), -1, 0)[:members]

    def _visits(self) -> tuple[int, NDArray]:
        """The size of a tile, and the (sample, first detector) of each in turn."""
        if not self.pass_.in_time_order:
            return VISIT_DETECTORS, self.pass_.visits_by_place
        tile, (_, samples, entries) = _tile(self.rows), self.pass_.table.shape
        firsts = np.arange(0, entries // len(self.rows.peaks), tile)
        visits = np.empty((-(-samples // BLOCK_SAMPLES), len(firsts), BLOCK_SAMPLES, 2), np.int32)
        visits[..., 0] = np.arange(len(visits) * BLOCK_SAMPLES).reshape(-1, 1, BLOCK_SAMPLES)
        visits[..., 1] = firsts[:, None]
        return tile, visits[visits[..., 0] < samples]

    def _zeros(self, *shape: int) -> NDArray:
        layers, pixels = len(self.pass_.layer_mixing), len(self.pass_.table.pixels)
        return aligned_zeros((layers, pixels, *shape), self.dtype)

    def _cells(self, skies: Tensor | None) -> tuple[NDArray, NDArray]:
        cells = self._zeros(2, LANES)
        if skies is not None:
            cells[:, :, 0, : skies.shape[2]] = skies[0].mT.numpy()
        return cells, cells[:, :, 1]

    def _in_threads(
        self,
        items: NDArray,
        start: Callable[[], tuple[NDArray, NDArray]],
        kernel: Callable[[NDArray, NDArray], None],
    ) -> NDArray:
        """`start()` gives a thread its cells and a view of their sums; `kernel` fills them."""
        pixels, samples_each = len(self.pass_.table.pixels), len(self.pass_.samples) / len(items)

        def work(own: NDArray) -> Any:
            cells, partial = start()
            if not self.pass_.writes:
                return kernel(own, cells)
            *earlier, last = between_flushes(own, self.rows, pixels, samples_each)
            total = np.zeros(partial.shape) if earlier else partial
            for some in earlier:
                kernel(some, cells)
                total += partial
                partial[...] = 0
            kernel(last, cells)
            return np.add(total, partial, out=total) if earlier else partial

        first, *others = in_threads(work, items)
        return sum(others, first) if self.pass_.writes else np.zeros((0, 0, 0, 0))


def aligned_zeros(shape: tuple[int, ...], dtype: DTypeLike) -> NDArray:
    """Zeros that start on a cache line."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    space = np.zeros(size + 64, np.uint8)
    return space[-space.ctypes.data % 64 :][:size].view(dtype).reshape(shape)


def _tile(rows: Rows) -> int:
    """How many detectors are taken together."""
    return max(16, TILE_ENTRIES // (len(rows.layers) * len(rows.peaks)) // 16 * 16)


def tile_scratch(rows: Rows) -> tuple[NDArray, NDArray]:
    """Space for the responses and the values of one tile of detectors."""
    tile, dtype = _tile(rows), rows.basis.dtype
    entries = -(-tile * len(rows.peaks) // BATCH_LANES) * BATCH_LANES
    return aligned_zeros((len(rows.layers), entries * LANES), dtype), np.empty(tile, dtype)


def between_flushes(
    items: NDArray, rows: Rows, pixels: int, samples_each: float = 1
) -> list[NDArray]:
    """Cut `items`, each worth so many samples, into parts after which sums move to float64."""
    hits = len(items) * samples_each * len(rows.layers) * rows.pixels.shape[-1] / pixels
    return np.array_split(items, min(len(items), 1 + int(hits / HITS_BETWEEN_FLUSHES)))
