"""What a job will need of memory, estimated before any is taken."""

import os
import resource
from collections.abc import Iterator
from contextlib import suppress
from math import log2
from pathlib import Path
from typing import NamedTuple

import psutil

from qubicml.errors import InputError
from qubicml.settings import Settings

GIB = 2**30
BASE_BYTES = 0.45 * GIB  # the libraries
COARSE_BYTES = 0.3 * GIB  # for each focal plane, when its lattice is as large as allowed
POINTING_BYTES = 300  # a sample's angles and rotation, with their copies
TIMELINE_BYTES = 16  # the copies of a reading that are alive at once
BATCH_BYTES = 12  # the same, for each further member of a batch
SKY_SHARE = 0.1  # that the peaks reach from QUBIC's field
SOLVER_VECTORS = 48
SKY_COPIES, SKY_WORK = 4, 3  # maps alive while skies are smoothed: for each sky, and beside those
GRID_BYTES = 50  # the copies of a value that a pass reads and writes
PEAK_BYTES = 200  # a peak's angles, weight and axes, with their copies
OWN_CGROUPS, CGROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


def available(tasks: int = 1) -> int:
    """The bytes for each of so many `tasks` that share this machine.

    That is its memory, or less if a container, a scheduler or ulimit says so.
    """
    shared = psutil.virtual_memory().total, _allocated_by_slurm(), *_cgroup_limits()
    limits = resource.getrlimit(resource.RLIMIT_AS)[0], *(limit // tasks for limit in shared)
    return min(limit for limit in limits if limit > 0)


def _allocated_by_slurm() -> int:
    """On this machine, or zero. Some clusters enforce it by watching the job, with no cgroup."""
    names = "SLURM_MEM_PER_NODE", "SLURM_MEM_PER_CPU", "SLURM_CPUS_ON_NODE"
    per_node, per_core, cores = (int(os.environ.get(name) or 0) for name in names)
    return 2**20 * (per_node or per_core * cores)


def _cgroup_limits() -> Iterator[int]:
    """Those of this process's cgroup and of all above it, in version 1 or 2."""
    for line in OWN_CGROUPS.read_text().splitlines() if OWN_CGROUPS.exists() else ():
        _, controllers, path = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        own, name = Path(path.lstrip("/")), "memory.limit_in_bytes" if controllers else "memory.max"
        for group in own, *own.parents:
            with suppress(OSError, ValueError):  # a container hides some, and "max" is no limit
                yield int((CGROUPS / controllers / group / name).read_text())


def require_memory(needed: float, advice: str, limit: float | None = None) -> None:
    """Refuse `needed` bytes beyond `limit`, which is by default all that is available."""
    limit = available() if limit is None else limit
    if needed > limit:
        raise InputError(
            f"this needs {needed / GIB:,.1f} GiB of memory and has {limit / GIB:.1f} GiB; {advice}"
        )


def require_room_for_skies(nside: int, count: int) -> None:
    """For drawing or smoothing `count` whole skies."""
    per_pixel = 24 * (SKY_COPIES * count + SKY_WORK)
    fitting = 2 ** int(log2(available() / (12 * per_pixel)) / 2)
    require_memory(12 * nside**2 * per_pixel, f"{count} skies fit at nside {fitting}")


class Needs(NamedTuple):
    """Bytes: whatever the length of the scan, and for each sample that is held."""

    fixed: float
    per_sample: float

    @classmethod
    def of(cls, settings: Settings, samples: int, detectors: int, peaks: int) -> "Needs":
        instrument, sky = settings.instrument, settings.sky
        values, pixels = instrument.maps * len(sky.stokes), 12 * sky.nside**2
        per_pixel_seen = 8 * values * (SOLVER_VECTORS + 8 * values // instrument.planes)
        per_pixel = SKY_SHARE * per_pixel_seen + 24 * values  # the second is the file of maps
        several = instrument.maps > instrument.planes
        fixed = BASE_BYTES + COARSE_BYTES * (instrument.planes if several else 0.5)
        entries = (
            instrument.sub_bands
            * peaks
            * (4 if sky.projection == "nearest" else 32 + 16 * sky.transport)
        )
        return cls(
            fixed + pixels * per_pixel + samples * POINTING_BYTES,
            detectors * (instrument.planes * TIMELINE_BYTES + entries),
        )

    def with_finer_sky(self, unknowns: int, on_grid: int) -> "Needs":
        """For so many values over the whole sphere: to solve for, and in the sub-bands' skies."""
        more = SKY_SHARE * (8 * SOLVER_VECTORS * unknowns + GRID_BYTES * on_grid)
        return Needs(self.fixed + more, self.per_sample)

    def with_pointing_in_parts(self, samples: int) -> "Needs":
        """If the pointing of these samples is read along with their timelines."""
        return Needs(self.fixed - samples * POINTING_BYTES, self.per_sample + POINTING_BYTES)

    def for_batch(self, members: int, tod_shape: tuple[int, int, int]) -> "Needs":
        readings = (members - 1) * tod_shape[0] * tod_shape[1]
        return Needs(self.fixed, self.per_sample + readings * BATCH_BYTES)

    def total(self, samples: int) -> float:
        return self.fixed + samples * self.per_sample

    def samples_within(self, limit: float, least: int) -> int:
        """How many samples can be held in `limit` bytes. Fewer than `least` is an error."""
        samples = int((limit - self.fixed) // self.per_sample)
        advice = (
            f"that holds {samples:,} samples at once: the commands, observe_to_file and a "
            "Dataset take longer scans in chunks"
            if samples > 0
            else "lower sky.nside, instrument.maps or the length of the scan"
        )
        if samples < least:
            require_memory(self.total(least), advice, limit)
        return samples
