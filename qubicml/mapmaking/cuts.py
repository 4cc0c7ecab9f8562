"""An account of what the cleaning did to a map's timelines."""

from dataclasses import dataclass, field
from typing import Self

import numpy as np
from numpy.typing import NDArray

from qubicml.atmosphere.layer import Layer
from qubicml.data.dataset import Dataset
from qubicml.data.repairs import CUT, Cause, ScanRepair

MOST_NAMED = 8
EVENTS = {Cause.GLITCH: "glitches", Cause.JUMP: "jumps"}


@dataclass(frozen=True, eq=False)
class Cuts:
    """False if the timelines were used as they came. `repairs` has an entry for each file.

    `dead` lists (file, focal plane, detector) for those that were constant or wholly flagged.
    """

    files: list[str] = field(default_factory=list)
    repairs: list[tuple[ScanRepair, ...] | None] = field(default_factory=list)
    shapes: list[tuple[int, int, int]] = field(default_factory=list)
    dead: list[tuple[int, int, int]] = field(default_factory=list)
    #: For each map, whether its mean in I is unknown. It is then zero on the patch.
    zero_level_lost: tuple[bool, ...] = ()
    #: For timelines that were binned: every cut, by the samples that the files hold.
    in_files: NDArray | None = None

    @classmethod
    def of(cls, dataset: Dataset, used: list[NDArray], zero_level_lost: tuple[bool, ...]) -> Self:
        """`used` counts the samples with weight, as (focal plane, detector) for each file."""
        files, repairs, shapes = (
            [getattr(member, name) for member in dataset.members]
            for name in ("name", "repairs", "tod_shape")
        )
        return cls(files, repairs, shapes, dead_among(used, _table(repairs)), zero_level_lost)

    @classmethod
    def without_map(cls, dataset: Dataset) -> Self:
        """Under MPI, call it on all ranks."""
        used = [np.zeros(member.tod_shape[:2], int) for member in dataset.members]
        for chunk in dataset.chunks:
            used[chunk.member] += np.count_nonzero(chunk.whole_mask, -1)
        return cls.of(dataset, [dataset.ranks.total(counts) for counts in used], ())

    def __bool__(self) -> bool:
        return any(self.repairs)

    @property
    def table(self) -> NDArray:
        """A record for each cut: file, plane, detector, start, stop, cause and step."""
        return _table(self.repairs) if self.in_files is None else self.in_files

    @property
    def samples(self) -> int:
        """How many were cut."""
        table = self.table
        return int((table["stop"] - table["start"]).sum())

    @property
    def share(self) -> float:
        """Of all the samples."""
        return self.samples / max(sum(int(np.prod(shape)) for shape in self.shapes), 1)

    @property
    def detectors(self) -> dict[str, list[tuple[int, int, int]]]:
        """By cause, the (file, focal plane, detector) that were faulty in some scan."""
        table, found = self.table, {"dead": self.dead}
        for cause in (cause for cause in Cause if cause not in EVENTS):
            own = table[table["cause"] == cause][["file", "plane", "detector"]]
            found[cause.name.lower()] = sorted(set(own.tolist()))
        return {name: detectors for name, detectors in found.items() if detectors}

    @property
    def events(self) -> dict[str, int]:
        """The numbers of glitches and of jumps."""
        causes = self.table["cause"]
        return {name: int(np.count_nonzero(causes == cause)) for cause, name in EVENTS.items()}

    @property
    def templates(self) -> tuple[int, int]:
        """The most polynomials that a detector has in one scan: in time, and in azimuth."""
        sets = [scan.templates for scans in self.repairs for scan in scans or ()]
        return max((x.in_time for x in sets), default=0), max(
            (x.in_azimuth for x in sets), default=0
        )

    @property
    def layers(self) -> list[Layer]:
        """The atmosphere of each scan that showed one, as its first focal plane saw it."""
        return [x.layers[0] for scans in self.repairs for x in scans or () if x.layers]

    def _name(self, file: int, plane: int, detector: int) -> str:
        where = f" of plane {plane}" * (self.shapes[file][0] > 1)
        return f"{detector}{where}" + f" in {self.files[file]}" * (len(self.files) > 1)

    def __str__(self) -> str:
        lines, (in_time, in_azimuth) = [], self.templates
        if self.samples:
            events = "".join(f"; {name}: {count}" for name, count in self.events.items() if count)
            lines.append(f"cut {self.samples:,} samples ({self.share:.2%}){events}")
        for cause, found in self.detectors.items():
            more = f" and {len(found) - MOST_NAMED} more" * (len(found) > MOST_NAMED)
            names = ", ".join(self._name(*at) for at in found[:MOST_NAMED])
            lines.append(f"{cause} detectors ({len(found)}): {names}{more}")
        if in_time:
            kinds = ["offsets"] + [f"drifts to degree {in_time - 1}"] * (in_time > 1)
            kinds += [f"sweep-synchronous signal to degree {in_azimuth}"] * (in_azimuth > 0)
            lines.append(f"marginalised for each detector: {', '.join(kinds)}")
        if any(scan.noise for scans in self.repairs for scan in scans or ()):
            lines.append("weighted by the noise that each scan shows")
        if layers := self.layers:
            middle = sorted(layers, key=lambda x: x.amplitude)[len(layers) // 2]
            lines.append(
                f"weighted for an atmosphere in {len(layers)} scans, typically of {middle}"
            )
        if any(self.zero_level_lost):
            lines.append("the zero level of I is lost: its mean on the patch is set to zero")
        return "\n".join(lines)


def dead_among(used: list[NDArray], table: NDArray) -> list[tuple[int, int, int]]:
    """The detectors of which no sample was used, although the `table` cuts none."""
    cut = set(table[["file", "plane", "detector"]].tolist())
    unused = [(n, a, b) for n, x in enumerate(used) for a, b in np.argwhere(x == 0).tolist()]
    return [x for x in unused if x not in cut]


def _table(repairs: list[tuple[ScanRepair, ...] | None]) -> NDArray:
    return np.concatenate([np.zeros(0, CUT), *(x.cuts for scans in repairs for x in scans or ())])
