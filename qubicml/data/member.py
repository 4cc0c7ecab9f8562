"""One observation of a dataset: how to read a stretch of it, and the little that is kept."""

import hashlib
import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from os import PathLike
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from qubicml.data.external import ExternalMap
from qubicml.data.noise import NoiseModel
from qubicml.data.observation import Observation
from qubicml.data.observation_file import ObservationFile, StoredObservation
from qubicml.data.repairs import ScanRepair
from qubicml.instrument.acquisition import Acquisition
from qubicml.memory import Needs

Source = Observation | StoredObservation | str | PathLike
BLOCK_SAMPLES = 2**17  # of the pointing, read at once for an outline
# The share of an earlier sample that a bolometer may be taken to have lost.
FORGOTTEN = 1e-9
SCAN_TOLERANCE = 1e-7


@dataclass(frozen=True, eq=False)
class Member:
    """`origin` is the array or the path that its timelines come from."""

    name: str
    origin: Any
    tod_shape: tuple[int, int, int]
    noise: NoiseModel | None
    seed: int | None
    #: Of the samples from a start up to a stop: their acquisition; their timelines and flags.
    acquisition: Callable[[int, int], Acquisition]
    read: Callable[[int, int], tuple[NDArray, NDArray | None]]
    #: Reads the external maps that came with it.
    external: Callable[[], tuple[ExternalMap, ...]]
    #: As its source gives it, whatever `noise` has become.
    stated_noise: NoiseModel | None = None
    #: What the cleaning found, or None if the timelines have not been searched.
    repairs: tuple[ScanRepair, ...] | None = None

    @classmethod
    def of(cls, source: "Source | Member", name: str) -> "Member":
        """`name` is for an observation in memory. A file goes by its path."""
        if isinstance(source, Member):
            return source
        if isinstance(source, Observation):
            tod, valid, shape = source.tod, source.valid, source.acquisition.tod_shape

            def read(start: int, stop: int) -> tuple[NDArray, NDArray | None]:
                flags = None if valid is None else ~valid[..., start:stop]
                return tod.reshape(shape)[..., start:stop], flags

            parts = _parts_of(source.acquisition)
            return cls(
                name,
                tod,
                shape,
                source.noise,
                source.seed,
                parts,
                read,
                lambda: source.external,
                source.noise,
            )
        if isinstance(source, StoredObservation):
            path, whole = os.fspath(source.path), source.acquisition
            about = whole.tod_shape, source.noise, source.seed
            return cls(
                path,
                path,
                *about,
                _parts_of(whole),
                source.read,
                lambda: source.external,
                source.noise,
            )
        file, path = ObservationFile(source), os.fspath(source)
        about = file.tod_shape, file.noise, file.seed
        return cls(path, path, *about, file.acquisition, file.read, file.external, file.noise)

    @property
    def in_memory(self) -> bool:
        """Then its flags are final, and its timelines are not checked again."""
        return not isinstance(self.origin, str)

    @property
    def samples(self) -> int:
        return self.tod_shape[-1]

    def changed(self, change: Callable[[Acquisition], Acquisition]) -> Self:
        return replace(self, acquisition=lambda *span: change(self.acquisition(*span)))


def _parts_of(whole: Acquisition) -> Callable[[int, int], Acquisition]:
    """The whole is given as it is, so that its pointing matrix is built once for all its users."""
    return lambda *span: whole if span == (0, len(whole.pointing)) else whole.part(*span)


class Outline(NamedTuple):
    """What planning needs of a member, in a size that does not grow with its samples."""

    #: Plain data that two members share if they have one forward operator.
    identity: dict[str, Any]
    #: What its maps are. Members can be joined if they share it.
    maps: dict[str, Any]
    needs: Needs  # with the pointing counted for each sample
    warm_up: int  # the samples that its slowest bolometer remembers
    scan_starts: NDArray
    plate_angles: NDArray  # those that it takes, in whole degrees below 90
    plate_range: tuple[float, float]
    date: str
    scan_times: NDArray  # of each scan's first sample, in seconds after the date
    period: float

    @property
    def unix_times(self) -> NDArray:
        """Of each scan's first sample."""
        from astropy.time import Time

        return Time(self.date).unix + self.scan_times

    @classmethod
    def of(cls, member: Member) -> "Outline":
        sketch, starts, angles, low, high = np.zeros(11), [0], set(), np.inf, -np.inf
        for start in range(0, member.samples, BLOCK_SAMPLES):
            # Each block overlaps the last by a sample, to see a gap between them.
            start, stop = max(start - 1, 0), min(start + BLOCK_SAMPLES, member.samples)
            acquisition = member.acquisition(start, stop)
            pointing = acquisition.pointing
            if not start:
                times = [pointing.time[0]]
            starts += [start + place for place in pointing.scan_starts[1:]]
            times += list(pointing.time[pointing.scan_starts[1:]])
            plate = pointing.angle_hwp
            angles |= set((np.unique(plate.round()) % 90).tolist())
            low, high = min(low, plate.min()), max(high, plate.max())
            rotations = pointing.galactic_to_instrument.reshape(-1, 9)
            columns = np.c_[rotations, plate, pointing.time - times[0]]
            weights = scrambled(np.arange(start, stop)) / 2.0**64 - 0.5
            sketch += (columns * weights[:, None]).sum(0)
        settings, bands = acquisition.settings, acquisition.map_bands()
        maps = {f"sky.{x}": getattr(settings.sky, x) for x in MAP_KEYS["sky"]}
        maps |= {f"instrument.{x}": getattr(settings.instrument, x) for x in MAP_KEYS["instrument"]}
        maps["detail's nside"] = acquisition.instrument.detail_nside
        maps["having a free slope"] = settings.instrument.has_slopes
        maps["frequency in GHz"] = [band.frequency_ghz for band in bands]
        maps["resolution in degrees"] = [band.fwhm_deg for band in bands]
        lag = acquisition.constants["tau"].max() / pointing.period
        return cls(
            identity={"scan": [member.samples, *sketch.tolist()]} | _instrument_of(acquisition),
            maps=maps,
            needs=acquisition.needs.with_pointing_in_parts(len(pointing)),
            warm_up=int(-np.log(FORGOTTEN) * lag),
            scan_starts=np.array(starts),
            plate_angles=np.array(sorted(angles)),
            plate_range=(float(low), float(high)),
            date=pointing.start,
            scan_times=np.array(times),
            period=pointing.period,
        )


MAP_KEYS = {
    "sky": ("nside", "stokes", "projection", "temperature_k", "continuous"),
    "instrument": ("type", "maps"),
}


def scrambled(numbers: NDArray) -> NDArray:
    """A fixed 64-bit integer for each number that looks random, for checksums that add up."""
    mixed = (numbers.astype(np.uint64) + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
    return (mixed ^ mixed >> np.uint64(31)) * np.uint64(0xBF58476D1CE4E5B9)


def digest(data: Any) -> str:
    return hashlib.sha256(data).hexdigest()[:16]


def _instrument_of(acquisition: Acquisition) -> dict[str, Any]:
    settings, constants = acquisition.settings, acquisition.constants
    described = {
        f"{section}.{name}": value
        for section in ("instrument", "sky")
        for name, value in getattr(settings, section).model_dump(mode="json").items()
        if name != "spectrum"  # which says what is solved for, not what was observed
    }
    air = settings.atmosphere
    described["atmosphere"] = None if air.water_mm is None else [air.water_mm, air.dry_opacity]
    for name in constants.known:
        described[name] = digest(np.broadcast_to(constants[name], constants.shape).tobytes())
    files = settings.calibration.peaks_nside, settings.calibration.peaks_hold_secondary_beam
    hardware = acquisition.instrument.hardware.model_dump_json()
    return described | {"calibration": digest(f"{hardware}{files}".encode())}


def difference(ours: dict[str, Any], theirs: dict[str, Any]) -> str | None:
    """None if two identities are of one forward operator, or else what differs."""
    if not np.allclose(ours["scan"], theirs["scan"], rtol=1e-12, atol=SCAN_TOLERANCE):
        return "scan"
    return next((x for x in ours if x != "scan" and ours[x] != theirs.get(x, ours[x])), None)
