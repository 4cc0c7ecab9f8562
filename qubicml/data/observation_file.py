"""Observation files."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from os import PathLike
from typing import Any

import h5py
import numpy as np
from numpy.typing import DTypeLike, NDArray

from qubicml.data.external import ExternalMap
from qubicml.data.hdf5 import (
    create_timelines,
    creating,
    opening,
    read_acquisition,
    read_arrays,
    read_noise,
    write_acquisition,
    write_arrays,
)
from qubicml.data.noise import NoiseModel
from qubicml.data.observation import Observation, checked_floats, on_every_sample, require_shape
from qubicml.errors import reading
from qubicml.instrument.acquisition import Acquisition
from qubicml.memory import TIMELINE_BYTES, require_memory

VERSION = 1


@contextmanager
def creating_observation(
    path: str | PathLike,
    acquisition: Acquisition,
    noise: NoiseModel | None,
    valid: NDArray | None,
    seed: int | None,
    dtype: DTypeLike,
    overwrite: bool,
    shape: tuple[int, int, int] | None = None,
    external: Sequence[ExternalMap] = (),
) -> Iterator[h5py.Dataset]:
    """The timelines of a new file, to be filled. Their `shape` may leave out the absent rows."""
    with creating(path, "observation", VERSION, overwrite) as file:
        write_acquisition(file, acquisition, noise, valid)
        if seed is not None:
            file.attrs["noise_seed"] = str(seed)
        for number, band in enumerate(external):
            write_arrays(file, f"external/{number}", band.arrays())
        tod = create_timelines(file, "tod", shape or acquisition.tod_shape, dtype)
        tod.attrs["unit"] = "W"
        yield tod


def write_observation(
    path: str | PathLike, observation: Observation, overwrite: bool = False
) -> None:
    """As HDF5, with its settings, hardware, pointing, flags and noise."""
    about = observation.acquisition, observation.noise, observation.valid, observation.seed
    dtype, external = observation.tod.dtype, observation.external
    with creating_observation(path, *about, dtype, overwrite, external=external) as tod:
        tod[...] = observation.tod


def read_span(
    tod: Any, flags: Any, shape: tuple[int, int, int], start: int, stop: int
) -> tuple[NDArray, NDArray | None]:
    """Some samples of timelines and flags that are on disk, in any of the shapes allowed."""

    def span_of(stored: Any, what: str) -> NDArray:
        require_shape(stored.shape, shape, what)
        if stored.ndim == 1 and stop - start < shape[2]:
            rows = range(0, stored.shape[0], shape[2])
            values = np.array([stored[row + start : row + stop] for row in rows])
        else:
            values = stored[...] if stored.ndim == 1 else stored[..., start:stop]
        return np.require(values, requirements=["W", "E"]).reshape(*shape[:2], stop - start)

    if flags is not None:
        flags = flags[start:stop] if flags.shape == shape[2:] else span_of(flags, "the flags")
    return checked_floats(span_of(tod, "the timelines")), flags


class ObservationFile:
    """Reads any stretch of a file, and keeps neither its pointing nor its timelines."""

    def __init__(self, path: str | PathLike) -> None:
        self.path = path
        with opening(path, "observation", VERSION) as file:
            self.seed = int(file.attrs["noise_seed"]) if "noise_seed" in file.attrs else None
            self.noise = read_noise(file)
            planes, detectors, _ = read_acquisition(file, slice(1)).tod_shape
            self.tod_shape = planes, detectors, len(file["pointing/time"])
            # Imported timelines are stored as they came, without the rows that are absent.
            whole = file["tod"].size == math.prod(self.tod_shape)
            absent = () if whole else file["pointing"].get("absent", ())
            self._absent = np.flatnonzero(absent[:])
            self._stored_shape = planes, detectors, self.tod_shape[2] - len(self._absent)
            require_shape(file["tod"].shape, self._stored_shape, "the timelines")

    def acquisition(self, start: int, stop: int) -> Acquisition:
        with opening(self.path, "observation", VERSION) as file:
            return read_acquisition(file, slice(start, stop))

    def external(self) -> tuple[ExternalMap, ...]:
        with opening(self.path, "observation", VERSION) as file:
            bands = file.get("external", {})
            stored: list[Any] = [read_arrays(bands[str(n)]) for n in range(len(bands))]
            return tuple(ExternalMap(**arrays) for arrays in stored)

    def read(self, start: int, stop: int) -> tuple[NDArray, NDArray | None]:
        """The timelines and the flags of these samples."""
        with opening(self.path, "observation", VERSION) as file:
            rows = (edge - int(np.searchsorted(self._absent, edge)) for edge in (start, stop))
            stored = read_span(file["tod"], file.get("flags"), self._stored_shape, *rows)
            marks = (file["pointing"].get(name) for name in ("interpolated", "absent"))
            return on_every_sample(*stored, *(x and x[start:stop] for x in marks))


@dataclass(frozen=True)
class StoredObservation:
    """An observation whose timelines stay in their file until they are read."""

    path: str | PathLike
    acquisition: Acquisition
    noise: NoiseModel | None
    seed: int | None
    read: Callable[[int, int], tuple[NDArray, NDArray | None]]
    external: tuple[ExternalMap, ...] = ()

    def load(self) -> Observation:
        shape = self.acquisition.tod_shape
        advice = "`qubicml reconstruct` and a Dataset read an observation of any length in chunks"
        require_memory(math.prod(shape) * TIMELINE_BYTES, advice)
        timelines = self.read(0, shape[2])
        # The timelines are checked again, since users edit them in place.
        with reading(self.path, "an observation"):
            observation = Observation.from_timelines(self.acquisition, *timelines)
        return replace(observation, noise=self.noise, seed=self.seed, external=self.external)


def open_observation(path: str | PathLike) -> StoredObservation:
    """An observation file, whose timelines are read only in the parts that are asked for."""
    file = ObservationFile(path)
    acquisition = file.acquisition(0, file.tod_shape[2])
    return StoredObservation(path, acquisition, file.noise, file.seed, file.read, file.external())


def read_observation(path: str | PathLike) -> Observation:
    """A whole observation file, in memory."""
    return open_observation(path).load()
