"""What an operator takes and gives: a shape, a unit and, on the sky, a set of pixels."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from torch import Tensor


class SpaceError(ValueError):
    """Operators or data that do not fit together."""


@dataclass(frozen=True, eq=False, kw_only=True)
class Space:
    """Arrays whose last axes are `shape`; any axes before those are a batch.

    `bands` (maps, sub-bands or focal planes) and `stokes` each add an axis unless they are None.
    """

    unit: str
    stokes: str | None = None
    bands: int | None = None

    @property
    def axes(self) -> dict[str, int]:
        sizes = {"band": self.bands, "stokes": len(self.stokes) if self.stokes else None}
        return {name: size for name, size in sizes.items() if size}

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.axes.values())

    def replace(self, **changes: Any) -> Self:
        """A copy with some fields changed."""
        return replace(self, **changes)

    def batch_of(self, values: Tensor) -> tuple[int, ...]:
        """The batch axes of `values`, which must belong to this space."""
        if tuple(values.shape[-len(self.shape) :]) != self.shape:
            raise SpaceError(f"an array of shape {tuple(values.shape)} is not {self}")
        return tuple(values.shape[: -len(self.shape)])

    def along(self, values: Tensor, *names: str) -> Tensor:
        """Shape `values`, given along the named axes, to broadcast over this space."""
        sizes = [size if name in names else 1 for name, size in self.axes.items()]
        expected = [size for name, size in self.axes.items() if name in names]
        try:
            return values.expand(expected).reshape(sizes) if values.ndim else values
        except RuntimeError:
            raise SpaceError(
                f"{tuple(values.shape)} values do not fit the {' and '.join(names)} axes of {self}"
            ) from None

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and all(
            value is vars(other)[name] or np.array_equal(value, vars(other)[name])
            for name, value in vars(self).items()
        )

    def __str__(self) -> str:
        axes = [
            self.stokes if name == "stokes" else f"{n} {name}s" for name, n in self.axes.items()
        ]
        return f"({', '.join(map(str, axes))}) in {self.unit}"


@dataclass(frozen=True, eq=False)
class SkySpace(Space):
    """Galactic HEALPix maps, (band, stokes, pixel): all pixels in RING order, or those listed."""

    nside: int
    _: KW_ONLY
    stokes: str = "IQU"
    unit: str = "µK_CMB"
    pixels: NDArray | None = None

    def __post_init__(self) -> None:
        if self.stokes not in ("I", "IQU"):
            raise SpaceError(f"a sky is 'I' or 'IQU', not {self.stokes!r}")

    @property
    def axes(self) -> dict[str, int]:
        count = 12 * self.nside**2 if self.pixels is None else len(self.pixels)
        return super().axes | {"pixel": count}

    @property
    def pixel_numbers(self) -> NDArray:
        """The RING number of each pixel along the last axis."""
        return np.arange(12 * self.nside**2) if self.pixels is None else self.pixels

    def __str__(self) -> str:
        part = "a sky" if self.pixels is None else "part of a sky"
        return f"{part} at nside {self.nside} {super().__str__()}"


@dataclass(frozen=True, eq=False)
class TimelineSpace(Space):
    """Timelines, (band, stokes, detector, sample)."""

    detectors: int
    samples: int
    _: KW_ONLY
    unit: str = "W"

    @property
    def axes(self) -> dict[str, int]:
        return super().axes | {"detector": self.detectors, "sample": self.samples}

    def scan_edges(self, starts: Sequence[int]) -> NDArray:
        """The first sample of each scan, then the number of samples."""
        edges = np.array([*starts, self.samples], dtype=np.int64)
        if edges[0] != 0 or (np.diff(edges) <= 0).any():
            raise SpaceError(f"scans must start at 0, in order, within {self.samples} samples")
        return edges

    def __str__(self) -> str:
        return f"timelines {super().__str__()}"
