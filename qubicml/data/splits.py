"""Ways to divide a dataset into two halves whose noise is independent."""

from collections.abc import Callable, Iterable

import numpy as np
from numpy.typing import NDArray

from qubicml.data.chunk import Chunk
from qubicml.data.dataset import Dataset
from qubicml.errors import InputError

#: For a chunk, where its samples belong to the first half.
Mask = Callable[[Chunk], NDArray]
BLOCKS = 64
# A plate at more angles than this is taken to spin, and its turn is cut into sectors.
MOST_PLATE_STEPS, PLATE_SECTOR_DEG = 24, 7.5


def _by_file(dataset: Dataset) -> Mask:
    """Every other observation."""
    return lambda chunk: np.full(chunk.tod_shape[-1], chunk.member % 2 == 0)


def _elapsed(dataset: Dataset) -> Mask:
    """For each sample, the fraction of all that come before it, with files in order of date."""
    counts = np.array([member.samples for member in dataset.members])
    order = np.zeros(1, int)
    if len(dataset) > 1:
        order = np.argsort([x.unix_times[0] for x in dataset.outlines], kind="stable")
    earlier = np.empty_like(counts)
    earlier[order] = counts[order].cumsum() - counts[order]
    return lambda x: (earlier[x.member] + np.arange(x.span.first, x.span.stop)) / counts.sum()


def _by_time(dataset: Dataset) -> Mask:
    """The earlier and the later half."""
    elapsed = _elapsed(dataset)
    return lambda chunk: elapsed(chunk) < 0.5


def _by_blocks(dataset: Dataset) -> Mask:
    """Blocks of time. Each pair of neighbours gives one to either half, and chance picks which, so
    that the split cannot keep step with the sweeps or the plate.
    """
    elapsed, choices = _elapsed(dataset), np.random.default_rng(0).integers(2, size=BLOCKS // 2)

    def mask(chunk: Chunk) -> NDArray:
        blocks = (elapsed(chunk) * BLOCKS).astype(int)
        return blocks % 2 == choices[blocks // 2]

    return mask


def _by_detector(dataset: Dataset) -> Mask:
    """Every other detector."""
    return lambda chunk: np.arange(chunk.tod_shape[1])[:, None] % 2 == 0


def _by_direction(dataset: Dataset) -> Mask:
    """Rising and falling azimuth."""

    def mask(chunk: Chunk) -> NDArray:
        first, _, stop = chunk.span
        azimuth = chunk.source.acquisition(max(first - 1, 0), stop).pointing.azimuth
        rising = (np.diff(azimuth) + 180) % 360 > 180
        return rising if first else np.r_[True, rising]

    return mask


def _by_plate(dataset: Dataset) -> Mask:
    """Every other angle of the half-wave plate, so that each half can still tell Q from U."""
    steps = np.unique(np.concatenate([outline.plate_angles for outline in dataset.outlines]))

    def mask(chunk: Chunk) -> NDArray:
        angles = chunk.geometry.bare().pointing.angle_hwp
        if len(steps) > MOST_PLATE_STEPS:
            return angles // PLATE_SECTOR_DEG % 2 == 0
        return np.searchsorted(steps, angles.round() % 90) % 2 == 0

    return mask


SPLITS = {
    "file": _by_file,
    "time": _by_time,
    "blocks": _by_blocks,
    "detector": _by_detector,
    "direction": _by_direction,
    "plate": _by_plate,
}


def require_splits(dataset: Dataset, names: Iterable[str]) -> None:
    for name in names:
        if name not in SPLITS:
            raise InputError(f"there is no split by {name!r}: they are {', '.join(SPLITS)}")
        if name == "file" and len(dataset) < 2:
            raise InputError("a split by file needs at least two observations")


def halves(dataset: Dataset, name: str) -> tuple[Dataset, Dataset]:
    require_splits(dataset, [name])
    mask = SPLITS[name](dataset)
    return dataset.select(mask), dataset.select(lambda chunk: ~mask(chunk))
