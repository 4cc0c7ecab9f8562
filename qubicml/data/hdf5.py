"""What observation and network files share: a format version, and the acquisition."""

import io
import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import fields
from os import PathLike
from typing import Any

import h5py
import numpy as np
from numpy.typing import DTypeLike, NDArray

from qubicml.atomic import replacing
from qubicml.data.noise import NoiseModel
from qubicml.errors import InputError, reading, require_version
from qubicml.instrument.acquisition import Acquisition
from qubicml.instrument.hardware import Hardware
from qubicml.instrument.pointing import Pointing
from qubicml.settings import Settings

CHUNK = 1, 31, 2048  # focal planes, detectors and samples


class _Target(io.FileIO):
    """Keeps a failure to write from HDF5, which would crash at exit, and raises it on closing."""

    failure: OSError | None = None

    def write(self, data: Any) -> int:
        left = memoryview(data).cast("B")
        try:
            while left and not self.failure:
                left = left[super().write(left) :]
        except OSError as error:
            self.failure = error
        return len(data)

    def truncate(self, size: Any = None) -> int:
        return size if self.failure else super().truncate(size)

    def __exit__(self, *error: Any) -> None:
        self.close()
        if self.failure:
            raise self.failure


@contextmanager
def creating(path: str | PathLike, kind: str, version: int, overwrite: bool) -> Iterator[h5py.File]:
    with (
        replacing(path, overwrite) as temporary,
        _Target(temporary, "w+") as target,
        h5py.File(target, "w") as file,
    ):
        file.attrs.update(format=f"qubicml {kind}", format_version=version)
        yield file


def open_hdf5(path: str | PathLike) -> h5py.File:
    """For reading, also where the file system refuses HDF5's lock, as NFS may."""
    try:
        return h5py.File(path)
    except OSError as error:
        if "unable to lock" not in str(error):
            raise
    # This is not the first try, since HDF5 refuses it for a file that the caller has open too.
    return h5py.File(path, locking=False)


@contextmanager
def opening(path: str | PathLike, kind: str, version: int) -> Iterator[h5py.File]:
    with reading(path, f"a qubicml {kind}, so cut or corrupt"), open_hdf5(path) as file:
        if file.attrs.get("format") != f"qubicml {kind}":
            hint = (
                "; `qubicml import` makes one from bare timelines" if kind == "observation" else ""
            )
            raise InputError(f"not a qubicml {kind}{hint}")
        require_version(file.attrs["format_version"], version)
        yield file


def write_arrays(file: h5py.Group, name: str, arrays: dict) -> None:
    group = file.create_group(name)
    for key, values in arrays.items():
        values = np.asarray(values)
        group.create_dataset(key, data=values, fletcher32=values.size > 1)


def create_timelines(
    file: h5py.File, name: str, shape: tuple[int, ...], dtype: DTypeLike, **options: Any
) -> h5py.Dataset:
    """With checksums, in chunks that suit reading by time and writing by detector."""
    chunks = tuple(map(min, shape, CHUNK[-len(shape) :]))
    return file.create_dataset(name, shape, dtype, chunks=chunks, fletcher32=True, **options)


def read_arrays(group: h5py.Group) -> dict[str, NDArray]:
    return {key: np.asarray(dataset[()]) for key, dataset in group.items()}


def write_acquisition(
    file: h5py.File, acquisition: Acquisition, noise: NoiseModel | None, valid: NDArray | None
) -> None:
    # The hardware is stored whole, so the names of the files that it came from are of no use.
    sources = {"folder", "detectors", "horns", "optics", "beam", "peaks", "hardware"}
    file["settings"] = acquisition.settings.model_dump_json(
        exclude={"calibration": sources, "run": True, "separation": True}
    )
    file["hardware"] = acquisition.instrument.hardware.model_dump_json()
    pointing = {field.name: getattr(acquisition.pointing, field.name) for field in fields(Pointing)}
    pointing = {name: x for name, x in pointing.items() if x is not None}
    arrays = {name: x for name, x in pointing.items() if isinstance(x, np.ndarray)}
    write_arrays(file, "pointing", arrays)
    file["pointing"].attrs.update({name: x for name, x in pointing.items() if name not in arrays})
    if noise is not None:
        write_arrays(file, "noise", noise.arrays())
    if valid is not None:
        flags_in(file, valid.shape)[...] = ~valid


def flags_in(file: h5py.File, shape: tuple[int, ...]) -> h5py.Dataset:
    """The file's flags, which start as zeros."""
    if "flags" not in file:
        create_timelines(file, "flags", shape, "u1", compression=1)
    return file["flags"]


def read_acquisition(file: h5py.File, samples: slice = slice(None)) -> Acquisition:
    arrays = {name: dataset[samples] for name, dataset in file["pointing"].items()}
    sections = json.loads(file["settings"][()])
    # Release 0.2.0 interpolated Q and U without turning them, and its files do not say so.
    sections["sky"].setdefault("transport", sections["sky"]["projection"] == "nearest")
    return Acquisition(
        Settings.model_validate(sections),
        Pointing(**arrays, **file["pointing"].attrs),
        Hardware.model_validate_json(file["hardware"][()]),
    )


def read_noise(group: h5py.Group) -> NoiseModel | None:
    return NoiseModel(**read_arrays(group["noise"])) if "noise" in group else None
