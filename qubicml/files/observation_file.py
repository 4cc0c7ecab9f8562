"""Observation files, and the bare timelines that they are imported from."""

from dataclasses import replace
from os import PathLike
from pathlib import Path

import h5py
import numpy as np
from numpy.typing import NDArray

from qubicml.acquisition import Acquisition
from qubicml.errors import InputError, reading
from qubicml.files.hdf5 import creating, opening, read_acquisition, write_acquisition
from qubicml.observation import Observation
from qubicml.settings import Settings

VERSION = 1


def write_observation(
    path: str | PathLike, observation: Observation, overwrite: bool = False
) -> None:
    with creating(path, "observation", VERSION, overwrite) as file:
        write_acquisition(file, observation.acquisition, observation.noise, observation.valid)
        file["tod"] = observation.tod
        file["tod"].attrs["unit"] = "W"
        if observation.seed is not None:
            file.attrs["noise_seed"] = str(observation.seed)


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
        return np.load(path, allow_pickle=False), None
    with h5py.File(path) as file:
        if "tod" not in file:
            raise InputError(f"there is no dataset 'tod' among {sorted(file)}")
        return file["tod"][()], file["flags"][()] if "flags" in file else None


def read_observation_settings(path: str | PathLike) -> Settings:
    with opening(path, "observation", VERSION) as file:
        return Settings.model_validate_json(file["settings"][()])


def read_observation(path: str | PathLike) -> Observation:
    with opening(path, "observation", VERSION) as file:
        acquisition, noise, flags = read_acquisition(file)
        seed = int(file.attrs["noise_seed"]) if "noise_seed" in file.attrs else None
        # The timelines are checked again, since users edit them in place.
        observation = Observation.from_timelines(acquisition, file["tod"][()], flags)
        return replace(observation, noise=noise, seed=seed)
