"""Bare timelines, as qubicsoft's users save them, to an observation."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from qubicml.data.hdf5 import CHUNK, flags_in, open_hdf5
from qubicml.data.noise import NoiseModel, stated_noise
from qubicml.data.observation import Observation, dead_detectors, recorded_shape, survey_samples
from qubicml.data.observation_file import creating_observation, read_span
from qubicml.errors import InputError, reading
from qubicml.instrument.acquisition import Acquisition
from qubicml.memory import BASE_BYTES, GIB, POINTING_BYTES, TIMELINE_BYTES, Needs, require_memory

BLOCK_BYTES = 0.25 * GIB  # for the samples that are copied at once, if no limit is given
WHAT = "timelines in HDF5 or .npy"


def _noise_of(acquisition: Acquisition) -> NoiseModel | None:
    """If the settings say nothing of the noise, it is left to be estimated from the timelines."""
    return stated_noise(acquisition) if "noise" in acquisition.settings.model_fields_set else None


@contextmanager
def _opened(path: str | PathLike) -> Iterator[tuple[Any, Any]]:
    """The timelines and any flags, as arrays that stay on disk."""
    with reading(path, WHAT):
        if Path(path).suffix.lower() == ".npy":
            yield np.load(path, "r", allow_pickle=False), None
            return
        with open_hdf5(path) as file:
            if "tod" not in file:
                raise InputError(f"there is no dataset 'tod' among {sorted(file)}")
            yield file["tod"], file.get("flags")


def read_samples(path: str | PathLike, acquisition: Acquisition, rows: NDArray) -> NDArray:
    """Every detector's readings at some rising `rows` of the file, with NaN where flagged."""
    shape = recorded_shape(acquisition)
    with _opened(path) as arrays:
        parts = []
        for own in np.split(rows, np.flatnonzero(np.diff(rows // CHUNK[-1])) + 1):
            tod, flags = read_span(*arrays, shape, own[0], own[-1] + 1)
            valid = survey_samples(tod, flags)[0]
            parts.append(
                (tod if valid is None else np.where(valid, tod, np.nan))[..., own - own[0]]
            )
    return np.concatenate(parts, -1)


def import_timelines(path: str | PathLike, acquisition: Acquisition) -> Observation:
    """An observation from timelines in W: `.npy`, or HDF5 with `tod` and optional `flags`."""
    shape = recorded_shape(acquisition)
    require_memory(math.prod(shape) * TIMELINE_BYTES, "import_to_file takes any length in chunks")
    with _opened(path) as arrays:
        observation = Observation.from_timelines(
            acquisition, *read_span(*arrays, shape, 0, shape[2])
        )
    return replace(observation, noise=_noise_of(acquisition))


def import_to_file(
    output: str | PathLike,
    path: str | PathLike,
    acquisition: Acquisition,
    *,
    memory_gib: float | None = None,
    overwrite: bool = False,
) -> int:
    """Write what `import_timelines` gives, within `memory_gib`. Returns the samples flagged."""
    planes, detectors, samples = shape = recorded_shape(acquisition)
    needs = Needs(BASE_BYTES + samples * POINTING_BYTES, planes * detectors * TIMELINE_BYTES)
    limit = needs.fixed + BLOCK_BYTES if memory_gib is None else memory_gib * GIB
    step = needs.samples_within(limit, 1)
    step -= step % CHUNK[-1] if step > CHUNK[-1] else 0

    def surveyed(start: int) -> tuple[NDArray, NDArray | None, NDArray, NDArray]:
        with _opened(path) as arrays:
            tod, flags = read_span(*arrays, shape, start, min(start + step, samples))
            return tod, *survey_samples(tod, flags)

    with _opened(path) as arrays:
        dtype = read_span(*arrays, shape, 0, 1)[0].dtype
    extremes, flagged = [], 0
    about = acquisition, _noise_of(acquisition), None, None, dtype, overwrite, shape
    with creating_observation(output, *about) as stored:
        for start in range(0, samples, step):
            tod, valid, *own = surveyed(start)
            extremes.append(own)
            if valid is not None and not valid.all():
                flags = flags_in(stored.file, shape)
                flags[..., start : start + step] = ~valid
                flagged, tod = flagged + int((~valid).sum()), np.where(valid, tod, 0)
            stored[..., start : start + step] = tod
        with reading(path, WHAT):
            dead = dead_detectors(np.min(extremes, 0)[0], np.max(extremes, 0)[1])
        for plane, detector in np.argwhere(dead[..., 0]):
            flags = flags_in(stored.file, shape)
            flagged += samples - int(flags[plane, detector].sum())
            flags[plane, detector], stored[plane, detector] = 1, 0
    return flagged
