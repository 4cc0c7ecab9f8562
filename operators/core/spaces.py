"""What an operator takes and gives: a shape, a unit and, on the sky, a set of pixels."""

import math
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor


def as_floats(values: Any) -> Tensor:
    """`values` as a tensor: float32 stays float32, and anything else becomes float64."""
    if isinstance(values, Tensor):
        return values if values.dtype == torch.float32 else values.double()
    array = np.asarray(values)
    dtype = np.float32 if array.dtype.type is np.float32 else np.float64
    return torch.from_numpy(np.require(array, dtype, ["C", "W"]))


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

    @property
    def size(self) -> int:
        """How many numbers one member holds."""
        return math.prod(self.shape)

    def tensor(self, values: Any) -> Tensor:
        """`values` as a tensor of floats, which must belong to this space."""
        values = as_floats(values)
        self.batch_of(values)
        return values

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


@dataclass(frozen=True, eq=False, init=False)
class ProductSpace(Space):
    """One array from each of several spaces, flattened and laid end to end along the last axis.

    Each part keeps its own unit.
    """

    spaces: tuple[Space, ...]

    def __init__(self, *spaces: Space) -> None:
        if not spaces or not all(isinstance(space, Space) for space in spaces):
            raise SpaceError("a product needs one or more spaces, each as an argument of its own")
        super().__init__(unit=", ".join(space.unit for space in spaces))
        object.__setattr__(self, "spaces", spaces)  # as a frozen dataclass sets its fields

    @property
    def axes(self) -> dict[str, int]:
        return {"value": sum(space.size for space in self.spaces)}

    def split(self, values: Any) -> tuple[Tensor, ...]:
        """The parts of `values`, as views in the shapes of their own spaces."""
        parts = self.tensor(values).split([space.size for space in self.spaces], dim=-1)
        return tuple(
            part.unflatten(-1, space.shape) for part, space in zip(parts, self.spaces, strict=True)
        )

    def join(self, parts: Sequence[Any]) -> Tensor:
        """The inverse of `split`. The parts must have the same batch axes."""
        if len(parts) != len(self.spaces):
            raise SpaceError(f"{len(parts)} parts are given for the {len(self.spaces)} of {self}")
        flat = [
            space.tensor(part).flatten(-len(space.shape))
            for part, space in zip(parts, self.spaces, strict=True)
        ]
        batches = [tuple(part.shape[:-1]) for part in flat]
        if len(set(batches)) > 1:
            raise SpaceError(f"the parts have different batch axes: {batches}")
        return torch.cat(flat, dim=-1)

    def tensor(self, values: Any) -> Tensor:
        """A tuple or a list is taken as the parts."""
        return self.join(values) if isinstance(values, tuple | list) else super().tensor(values)

    def replace(self, **changes: Any) -> Self:
        if changes not in ({}, {"unit": self.unit}):
            raise SpaceError(f"{self} can be changed only through its parts")
        return self

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ProductSpace) and self.spaces == other.spaces

    def __str__(self) -> str:
        return f"[{'; '.join(map(str, self.spaces))}]"


def require_same(first: Space, second: Space, of_first: str, of_second: str) -> None:
    """Raise "`of_first` one space, but `of_second` another" unless the two are equal."""
    if first != second:
        pixels = ", on other pixels" if str(first) == str(second) else ""
        raise SpaceError(f"{of_first} {first}, but {of_second} {second}{pixels}")
