"""One focal plane's pass over the samples: on the CPU, singly or in batches, or on a GPU."""

from typing import Any, NamedTuple, cast
from weakref import WeakKeyDictionary

import numpy as np
import torch
from numpy.typing import DTypeLike, NDArray

from operators.backends.cpu.batch_sweep import VISIT_DETECTORS, batch_sweep
from operators.backends.cpu.run_sweep import RUN_BLOCK, Runs, run_sweep
from operators.backends.cpu.simd import BATCH_LANES, LANES
from operators.backends.cpu.sweep import BLOCK_SAMPLES, Rows, sweep
from operators.backends.cpu.threads import in_threads

# Entries handled together: few enough that their pixels stay in the first-level cache.
TILE_ENTRIES = 288
# Sums move to float64 after this many hits on the average pixel, so long scans lose no precision.
HITS_BETWEEN_FLUSHES = 256
# Fewer members than this are quicker one by one.
LEAST_BATCH = 4
GPU_THREADS = 128

_device = "cpu"
_tables_on_gpu: WeakKeyDictionary[Any, dict] = WeakKeyDictionary()


def set_device(name: str) -> None:
    """Run every later pass over the samples on the "cpu", or with "cuda" on the GPU."""
    global _device
    if name not in ("cpu", "cuda"):
        raise ValueError(f"the device is cpu or cuda, not {name!r}")
    if name == "cuda":
        from numba import cuda

        if not cuda.is_available():
            raise ValueError("the device 'cuda' needs a GPU, and the extra: pip install '.[cuda]'")
    _device = name


def goes_by_runs(table: Any) -> bool:
    """Then a pass takes all the samples in order, and does not need the table's `index`."""
    return _device == "cpu" and table.runs is not None


class Pass(NamedTuple):
    """What to do at `samples`: see `sweep`. Gains that do not apply are empty."""

    table: Any
    plane: int
    samples: NDArray
    rows: Rows
    read: NDArray
    write: NDArray

    def run(self, skies: NDArray | None, timelines: NDArray) -> NDArray | None:
        """From skies (member, layer, pixel, stokes) to sums like them, if it writes.

        `timelines` is (member, detector, sample), or a mask for all, or empty.
        """
        members = len(timelines if skies is None else skies)
        masked = self.read.size and self.write.size
        method, together = self._single, 1
        if _device == "cuda":
            method = self._on_gpu
        elif goes_by_runs(self.table):
            method = self._by_runs
        elif members >= LEAST_BATCH:
            method, together = self._wide, BATCH_LANES
        parts = [slice(first, first + together) for first in range(0, members, together)]
        sums = [
            method(None if skies is None else skies[x], timelines if masked else timelines[x])
            for x in parts
        ]
        if not self.write.size:
            return None
        return sums[0] if len(sums) == 1 else np.concatenate(sums)

    def _zeros(self, *shape: int, dtype: DTypeLike | None = None) -> NDArray:
        layers = self.rows.layers.max() + 1
        return aligned_zeros((layers, len(self.table.pixels), *shape), dtype or self.read.dtype)

    def _in_threads(self, items: NDArray, start: Any, kernel: Any) -> NDArray:
        """`start()` gives a thread its cells and a view of their sums; `kernel` fills them."""

        def work(samples: NDArray) -> Any:
            cells, partial = start()
            if not self.write.size:
                return kernel(samples, cells)
            *earlier, last = between_flushes(
                samples, self.rows, len(self.table.pixels), len(self.samples) / len(items)
            )
            total = np.zeros(partial.shape) if earlier else 0
            for run in earlier:
                kernel(run, cells)
                total += partial
                partial[...] = 0
            kernel(last, cells)
            return total + partial if earlier else partial

        first, *others = in_threads(work, items)
        return sum(others, first) if self.write.size else np.zeros((0, 0, 0, 0))

    def _cells(self, skies: NDArray | None) -> tuple[NDArray, NDArray]:
        cells = self._zeros(2, LANES)
        if skies is not None:
            cells[:, :, 0, : skies.shape[-1]] = skies[0]
        return cells, cells[:, :, 1]

    def _single(self, skies: NDArray | None, timelines: NDArray) -> NDArray:
        def kernel(samples: NDArray, cells: NDArray) -> None:
            gains = self.read, self.write
            sweep(samples, self.rows, *gains, cells, timelines[0], *tile_scratch(self.rows))

        return self._in_threads(self.samples, lambda: self._cells(skies), kernel)[None]

    def _by_runs(self, skies: NDArray | None, timelines: NDArray) -> NDArray:
        runs, dtype, plane = cast(Runs, self.table.runs), self.read.dtype, self.plane
        firsts = runs.firsts.reshape(-1, len(self.rows.layers), *runs.firsts.shape[1:])[plane]
        own, ramp = runs._replace(firsts=firsts), np.repeat(np.array([1, 0], dtype), BATCH_LANES)

        def kernel(blocks: NDArray, cells: NDArray) -> None:
            space = aligned_zeros((6, RUN_BLOCK + BATCH_LANES), dtype)
            scratch, gains = (space[:5], space[5], ramp), (self.read, self.write)
            run_sweep(blocks, self.rows, own, *gains, cells, timelines[0], scratch)

        blocks = np.arange(firsts.shape[1])
        return self._in_threads(blocks, lambda: self._cells(skies), kernel)[None]

    def _wide(self, skies: NDArray | None, timelines: NDArray) -> NDArray:
        lanes, members = self._zeros(3, BATCH_LANES), len(timelines if skies is None else skies)
        if skies is not None:
            target = torch.from_numpy(lanes)[:, :, : skies.shape[-1], :members]
            target.copy_(torch.from_numpy(skies).permute(1, 2, 3, 0))

        def start() -> tuple[NDArray, NDArray]:
            return (self._zeros(3, BATCH_LANES) if self.write.size else lanes,) * 2

        tile, visits = self._visits(timelines.size > 0)

        def kernel(own: NDArray, sums: NDArray) -> None:
            shapes = (
                (len(self.rows.layers), (tile * len(self.rows.peaks) + 16) * LANES),
                (tile, BATCH_LANES),
            )
            scratch = (aligned_zeros(shape, lanes.dtype) for shape in shapes)
            batch_sweep(own, self.rows, self.read, self.write, lanes, sums, timelines, *scratch)

        return np.moveaxis(self._in_threads(visits, start, kernel), -1, 0)[:members]

    def _visits(self, in_time_order: bool) -> tuple[int, NDArray]:
        """The size of a tile, and the (sample, first detector) of each in turn."""
        table, samples = self.table, self.samples
        if not in_time_order:
            visits = table.visits_by_place(self.plane * len(self.rows.layers))
            whole = len(samples) == len(table.samples)
            return VISIT_DETECTORS, visits if whole else visits[
                np.isin(visits[:, 0], samples, kind="table")
            ]
        tile = len(tile_scratch(self.rows)[1])
        times, firsts = np.meshgrid(samples, np.arange(0, table.directions.shape[1], tile))
        order = np.argsort(times.ravel() // BLOCK_SAMPLES, kind="stable")
        return tile, np.c_[times.ravel(), firsts.ravel()].astype(np.int32)[order]

    def _on_gpu(self, skies: NDArray | None, timelines: NDArray) -> NDArray:
        from numba import cuda

        from operators.backends.cuda.cuda_sweep import cuda_sweep

        rows, sky, sums = self.rows, self._zeros(3), self._zeros(3, dtype=float)
        if skies is not None:
            sky[..., : skies.shape[-1]] = skies[0]
        # The pixels under the peaks are most of the data, and stay there between passes.
        kept, key = (
            _tables_on_gpu.setdefault(self.table, {}),
            (self.plane, len(rows.layers), sky.dtype),
        )
        if key not in kept:
            kept[key] = cuda.to_device(rows.pixels), cuda.to_device(rows.shares)
        small = map(cuda.to_device, (rows.pole, rows.plate, rows.basis, rows.weights, rows.layers))
        arrays = self.samples, self.read, self.write, sky, sums, timelines[0]
        samples, read, write, sky, added, data = map(cuda.to_device, arrays)
        blocks = -(-len(samples) * max(read.shape[1], write.shape[1]) // GPU_THREADS)
        cuda_sweep[blocks, GPU_THREADS](
            samples, (*kept[key], *small), read, write, sky, added, data
        )
        if not self.write.size:
            data.copy_to_host(timelines[0])
        return added.copy_to_host()[None]


def aligned_zeros(shape: tuple[int, ...], dtype: DTypeLike) -> NDArray:
    """Zeros that start on a cache line."""
    size = int(np.prod(shape)) * np.dtype(dtype).itemsize
    space = np.zeros(size + 64, np.uint8)
    return space[-space.ctypes.data % 64 :][:size].view(dtype).reshape(shape)


def tile_scratch(rows: Rows) -> tuple[NDArray, NDArray]:
    """Space for the responses and the values of one tile of detectors."""
    bands, peaks, dtype = len(rows.layers), len(rows.peaks), rows.basis.dtype
    tile = max(16, TILE_ENTRIES // (bands * peaks) // 16 * 16)
    return aligned_zeros((bands, tile * peaks * LANES), dtype), np.empty(tile, dtype)


def between_flushes(items: NDArray, rows: Rows, pixels: int, share: float = 1) -> list[NDArray]:
    """Cut `items`, each this `share` of a sample, into runs after which sums move to float64."""
    hits = len(items) * share * len(rows.layers) * rows.pixels.shape[-1] / pixels
    return np.array_split(items, min(len(items), 1 + int(hits / HITS_BETWEEN_FLUSHES)))
