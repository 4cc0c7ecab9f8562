"""Observation files, and the bare timelines that they are imported from."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from os import PathLike
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import torch
from numpy.typing import DTypeLike, NDArray

from qubicml.data.hdf5 import (
    create_timelines,
    creating,
    opening,
    read_acquisition,
    write_acquisition,
)
from qubicml.data.noise import NoiseModel
from qubicml.data.observation import Observation, checked_floats
from qubicml.errors import InputError, reading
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
) -> Iterator[h5py.Dataset]:
    """The timelines of a new file, to be filled."""
    with creating(path, "observation", VERSION, overwrite) as file:
        write_acquisition(file, acquisition, noise, valid)
        if seed is not None:
            file.attrs["noise_seed"] = str(seed)
        tod = create_timelines(file, "tod", acquisition.tod_shape, dtype)
        tod.attrs["unit"] = "W"
        yield tod


def write_observation(
    path: str | PathLike, observation: Observation, overwrite: bool = False
) -> None:
    about = observation.acquisition, observation.noise, observation.valid, observation.seed
    with creating_observation(path, *about, observation.tod.dtype, overwrite) as tod:
        tod[...] = observation.tod


def import_timelines(path: str | PathLike, acquisition: Acquisition) -> Observation:
    """An observation from timelines in W: `.npy`, or HDF5 with `tod` and optional `flags`.

    If the settings say nothing of the noise, it is left to be estimated from the timelines.
    """
    with reading(path, "timelines in HDF5 or .npy"):
        observation = Observation.from_timelines(acquisition, *_read_timelines(Path(path)))
    noise_given = "noise" in acquisition.settings.model_fields_set
    return observation if noise_given else replace(observation, noise=None)


def _read_timelines(path: Path) -> tuple[NDArray, NDArray | None]:
    if path.suffix.lower() == ".npy":
        return np.array(_that_fit(np.load(path, "r", allow_pickle=False))), None
    with h5py.File(path) as file:
        if "tod" not in file:
            raise InputError(f"there is no dataset 'tod' among {sorted(file)}")
        return _that_fit(file["tod"])[()], file["flags"][()] if "flags" in file else None


def _that_fit(stored: Any) -> Any:
    advice = "`qubicml reconstruct` (reconstruct_file) reads an observation of any length in parts"
    require_memory(stored.size * TIMELINE_BYTES, advice)
    return stored


@dataclass(frozen=True)
class StoredObservation:
    """An observation whose timelines stay in their file until they are read."""

    path: str | PathLike
    acquisition: Acquisition
    noise: NoiseModel | None
    seed: int | None
    precision: torch.dtype

    def read(self, start: int, stop: int) -> tuple[NDArray, NDArray | None]:
        """The timelines and the flags of these samples."""
        with opening(self.path, "observation", VERSION) as file:
            # A whole read takes any shape, which `from_timelines` then judges.
            whole = (start, stop) == (0, len(self.acquisition.pointing))
            if not whole and file["tod"].shape != self.acquisition.tod_shape:
                raise InputError(f"its timelines are not of shape {self.acquisition.tod_shape}")
            part = () if whole else np.s_[..., start:stop]
            tod = _that_fit(file["tod"]) if whole else file["tod"]
            flags = file["flags"][part] if "flags" in file else None
            return checked_floats(tod[part]), flags

    def load(self) -> Observation:
        acquisition, samples = self.acquisition, len(self.acquisition.pointing)
        timelines = self.read(0, samples)
        # The timelines are checked again, since users edit them in place.
        with reading(self.path, "an observation"):
            observation = Observation.from_timelines(acquisition, *timelines)
        return replace(observation, noise=self.noise, seed=self.seed)


def open_observation(path: str | PathLike) -> StoredObservation:
    with opening(path, "observation", VERSION) as file:
        seed = int(file.attrs["noise_seed"]) if "noise_seed" in file.attrs else None
        precision = torch.float32 if file["tod"].dtype.itemsize == 4 else torch.float64
        return StoredObservation(path, *read_acquisition(file), seed, precision)


def read_observation(path: str | PathLike) -> Observation:
    return open_observation(path).load()
