"""Any number of observations, read in chunks by one process or many."""

from collections.abc import Callable, Iterable, Sequence
from copy import copy
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from qubicml.data.chunk import Chunk, Geometry, Samples
from qubicml.data.external import ExternalMap
from qubicml.data.member import Member, Outline, Source
from qubicml.data.noise import NoiseModel
from qubicml.data.observation import Observation, dead_detectors
from qubicml.data.observation_file import StoredObservation
from qubicml.data.overlaps import require_no_overlap
from qubicml.data.repairs import ScanRepair, checksum_of
from qubicml.data.scratch import Scratch
from qubicml.data.spans import Cutting, Plan, plan
from qubicml.errors import InputError, reading
from qubicml.instrument.acquisition import Acquisition
from qubicml.ranks import Ranks, world

# Maps whose frequencies or resolutions differ by more than this are not the same maps.
BAND_TOLERANCE = 0.01
# The search for faults holds about as much for each reading as so many members of a batch.
SEARCH_BATCH = 6


class Dataset:
    """Observations of the same maps, each with its own scan, noise, flags, detectors and constants.

    Those that cannot be joined are refused here, before any timelines are worked on. Under MPI, a
    dataset of files is divided between the ranks, and all of them must make the same calls on it.

    Args:
        sources: paths, `Observation`s, or results of `open_observation`; or one of these.
        memory_gib: the limit for each rank. Beyond it, chunks are read from disk as needed.
        batch: leave room for so many datasets of this scan to be solved together.
        clean: whether faults are searched for and repaired; by default as in the settings.
    """

    def __init__(
        self,
        sources: Source | Iterable[Source | Member],
        memory_gib: float | None = None,
        batch: int = 1,
        clean: bool | None = None,
    ) -> None:
        single = isinstance(sources, Observation | StoredObservation | str | PathLike)
        given: list = [sources] if single else list(sources)  # type: ignore[arg-type]
        if not given:
            raise InputError("a dataset needs at least one observation")
        self.members = [Member.of(x, f"observation {number}") for number, x in enumerate(given)]
        self.ranks = Ranks() if any(member.in_memory for member in self.members) else world()
        if len(set(self.ranks.gather(tuple(Path(x.name).name for x in self.members)))) > 1:
            raise InputError(
                "the ranks of an MPI job were given different files: start separate tasks "
                "without MPI, as with `srun --mpi=none`"
            )
        self.memory_gib, self.batch, self._clean = memory_gib, batch, clean
        self.cutting: Cutting = "any"
        self.selections: tuple[Callable[[Chunk], NDArray], ...] = ()
        self.outlines = self.ranks.map(Outline.of, self.members)
        _require_joinable(self.members, self.outlines)
        # What is known of each span, which the datasets that are derived from this one share.
        self._scratch = Scratch()
        self._geometries: dict[tuple, Geometry] = {}
        self._samples: dict[tuple, Samples] = {}
        self._chunks: list[Chunk] | None = None
        self._plan: Plan | None = None

    @classmethod
    def of(cls, sources: "Dataset | Source | Iterable[Source]") -> "Dataset":
        return sources if isinstance(sources, Dataset) else cls(sources)

    def __len__(self) -> int:
        return len(self.members)

    def __repr__(self) -> str:
        samples, held = sum(x.samples for x in self.members), "held" if self.resident else "read"
        chunks = len(self.plan.chunks)
        return f"Dataset: {len(self)} observations, {samples:,} samples, {held} in {chunks} chunks"

    # Datasets of the same observations.

    def _derived(self, **changes: Any) -> Self:
        other = copy(self)
        other._chunks = other._plan = None
        for name, value in changes.items():
            setattr(other, name, value)
        return other

    def with_acquisitions(self, change: Callable[[Acquisition], Acquisition]) -> Self:
        """With `change` applied to every chunk's acquisition, as to set a fit's constants."""
        members = [member.changed(change) for member in self.members]
        outlines = self.ranks.map(Outline.of, members)
        return self._derived(members=members, outlines=outlines, _geometries={})

    def with_noise(self, models: Sequence[NoiseModel | None]) -> Self:
        """With a model for each observation, or None where it is to be estimated."""
        pairs = zip(self.members, models, strict=True)
        return self._derived(members=[replace(member, noise=noise) for member, noise in pairs])

    def with_repairs(self, repairs: Sequence[tuple[ScanRepair, ...] | None]) -> Self:
        """With those that the cleaning found for each observation, or None to be rid of them.

        Under a strong atmosphere, a continuous sky is from then on interpolated on its grid.
        """
        pairs = zip(self.members, repairs, strict=True)
        other = self._derived(members=[replace(member, repairs=own) for member, own in pairs])
        layers = [x for scans in repairs for scan in scans or () for x in scan.layers]
        if not layers or not (model := self.acquisition).settings.sky.continuous:
            return other
        exposed = any(x.exposes_pixels(model.instrument.grid_nside) for x in layers)
        if not exposed or model.settings.sky.projection == "bilinear":
            return other
        other = other.with_acquisitions(
            lambda x: x.with_settings(x.settings.replace(sky={"projection": "bilinear"}))
        )
        # They are still the same observations, to a set-up that is saved or used again.
        outlines = zip(self.outlines, other.outlines, strict=True)
        other.outlines = [old._replace(needs=new.needs) for old, new in outlines]
        return other

    def select(self, mask: Callable[[Chunk], NDArray]) -> Self:
        """With only the samples where a chunk's mask, which broadcasts to its shape, is true."""
        return self._derived(selections=(*self.selections, mask))

    def with_room_for(self, batch: int) -> Self:
        """In chunks that leave room for a batch of so many."""
        return self._derived(batch=batch)

    def uncut(self) -> Self:
        """With each observation as one chunk, for operators that may mix any of its samples."""
        return self if self.cutting == "none" else self._derived(cutting="none")

    def leading(self) -> Self:
        """With only as much of each observation's start as makes one chunk."""
        return self._derived(cutting="start")

    def on_scans_of(self, other: "Dataset") -> Self:
        """Sharing the pointing matrices of a dataset with the same forward operators."""
        same = self.acquisition.settings.sky == other.acquisition.settings.sky
        return self._derived(_geometries=other._geometries) if same else self

    # Chunks.

    @property
    def plan(self) -> Plan:
        if self._plan is None:
            # The default limits leave room for a search anyway.
            searched = self.memory_gib is not None and self.cleans and self.noisy
            batch = self.batch + SEARCH_BATCH * searched
            limits = self.memory_gib, self.ranks.size, self.cutting, batch
            self._plan = self.ranks.on_leader(lambda: plan(self.members, self.outlines, *limits))
        return self._plan

    @property
    def resident(self) -> bool:
        """Whether every chunk stays in memory, with its timelines and its pointing matrix."""
        return self.plan.resident

    @property
    def chunks(self) -> list[Chunk]:
        """This rank's. The first call reads the timelines once, to find the unusable samples."""
        if self._chunks is None:
            scratch = None if self.resident else self._scratch
            own = [(n, span) for n, span, rank in self.plan.chunks if rank == self.ranks.rank]
            chunks: list[Chunk] = []

            def survey() -> list[tuple[int, Any]]:
                for number, span in own:
                    key, source = (number, span, self.resident), self.members[number]
                    if key not in self._samples:
                        self._samples[key] = Samples(source, span, scratch)
                    geometry = self._geometries.setdefault(key, Geometry(source, span, scratch))
                    chunks.append(Chunk(number, source, span, geometry, self._samples[key]))
                return [(x.member, x.samples.extremes) for x in chunks if x.samples.extremes]

            dead = self._dead([pair for part in self.ranks.each(survey) for pair in part])
            self._chunks = [
                replace(x, dead=dead.get(x.member), selections=self.selections) for x in chunks
            ]
        return self._chunks

    def _dead(self, extremes: list[tuple[int, Any]]) -> dict[int, NDArray]:
        by_member: dict[int, list] = {}
        for number, pair in extremes:
            by_member.setdefault(number, []).append(pair)
        dead = {}
        for number, pairs in by_member.items():
            with reading(self.members[number].name, "an observation"):
                dead[number] = dead_detectors(np.min(pairs, 0)[0], np.max(pairs, 0)[1])
        return {number: found for number, found in dead.items() if found.any()}

    def read(self, number: int) -> Tensor:
        """The timelines of this rank's chunk of that number."""
        return self.chunks[number].read()

    # What the observations have in common, and what tells them from others.

    @property
    def acquisition(self) -> Acquisition:
        """For the instrument and the maps: the first observation's, or a file's first sample's."""
        first = self.members[0]
        return first.acquisition(0, first.samples if first.in_memory else 1)

    @property
    def noise(self) -> list[NoiseModel | None]:
        return [member.noise for member in self.members]

    @property
    def external(self) -> tuple[ExternalMap, ...]:
        """The observations' external maps, read afresh. One that several hold counts once."""
        distinct: list[ExternalMap] = []
        for member in self.members:
            distinct += [x for x in member.external() if not any(map(x.same_as, distinct))]
        return tuple(distinct)

    @property
    def repairs(self) -> list[tuple[ScanRepair, ...] | None]:
        return [member.repairs for member in self.members]

    @property
    def cleans(self) -> bool:
        return self.acquisition.settings.cleaning.enabled if self._clean is None else self._clean

    @property
    def noisy(self) -> bool:
        """False for data that state zero noise, which are weighted evenly."""
        return not _silent(self.members[0])

    @property
    def flags_checksums(self) -> list[int]:
        """A number for each observation, which tells whether its samples are weighted alike."""
        sums = [checksum_of(repairs or ()) for repairs in self.repairs]
        for part in self.ranks.gather([(x.member, x.flags_checksum) for x in self.chunks]):
            for number, checksum in part:
                sums[number] = (sums[number] + checksum) % 2**64
        return sums


def _silent(member: Member) -> bool:
    return member.noise is not None and not member.noise.sigma.any()


def _require_joinable(members: Sequence[Member], outlines: Sequence[Outline]) -> None:
    def same(ours: Any, theirs: Any) -> bool:
        return (
            np.allclose(ours, theirs, BAND_TOLERANCE, 0) if type(ours) is list else ours == theirs
        )

    def shown(value: Any) -> str:
        return ", ".join(f"{x:.4g}" for x in value) if type(value) is list else repr(value)

    first = members[0]
    for member, outline in zip(members, outlines, strict=True):
        refusal = f"{member.name} cannot be joined with {first.name}"
        for key, value in outlines[0].maps.items():
            if not same(value, outline.maps[key]):
                theirs = shown(outline.maps[key])
                raise InputError(f"{refusal}: its {key} is {theirs}, not {shown(value)}")
        if _silent(member) != _silent(first):
            raise InputError(f"{refusal}: only one states zero noise, which no weights can express")
    require_no_overlap(members, outlines)
