"""What observation and network files share: a format version, and the acquisition."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import fields
from os import PathLike

import h5py
import numpy as np
from numpy.typing import NDArray

from qubicml.acquisition import Acquisition
from qubicml.errors import InputError, reading, require_version
from qubicml.files.atomic import replacing
from qubicml.instrument.hardware import Hardware
from qubicml.noise.model import NoiseModel
from qubicml.pointing import Pointing
from qubicml.settings import Settings


@contextmanager
def creating(path: str | PathLike, kind: str, version: int, overwrite: bool) -> Iterator[h5py.File]:
    with replacing(path, overwrite) as temporary, h5py.File(temporary, "w") as file:
        file.attrs.update(format=f"qubicml {kind}", format_version=version)
        yield file


@contextmanager
def opening(path: str | PathLike, kind: str, version: int) -> Iterator[h5py.File]:
    with reading(path, f"a qubicml {kind}"), h5py.File(path) as file:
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
        group[key] = np.asarray(values)


def read_arrays(group: h5py.Group) -> dict[str, NDArray]:
    return {key: np.asarray(dataset[()]) for key, dataset in group.items()}


def write_acquisition(
    file: h5py.File, acquisition: Acquisition, noise: NoiseModel | None, valid: NDArray | None
) -> None:
    # The hardware is stored whole, so the names of the files that it came from are of no use.
    sources = {"folder", "detectors", "horns", "optics", "beam", "peaks", "hardware"}
    file["settings"] = acquisition.settings.model_dump_json(
        exclude={"calibration": sources, "run": True}
    )
    file["hardware"] = acquisition.instrument.hardware.model_dump_json()
    pointing = {field.name: getattr(acquisition.pointing, field.name) for field in fields(Pointing)}
    arrays = {name: x for name, x in pointing.items() if isinstance(x, np.ndarray)}
    write_arrays(file, "pointing", arrays)
    file["pointing"].attrs.update({name: x for name, x in pointing.items() if name not in arrays})
    if noise is not None:
        write_arrays(file, "noise", noise.arrays())
    if valid is not None:
        file.create_dataset(
            "flags", data=~valid, dtype="u1", compression="gzip", compression_opts=1
        )


def read_acquisition(file: h5py.File) -> tuple[Acquisition, NoiseModel | None]:
    acquisition = Acquisition(
        Settings.model_validate_json(file["settings"][()]),
        Pointing(**read_arrays(file["pointing"]), **file["pointing"].attrs),  # type: ignore[arg-type]
        Hardware.model_validate_json(file["hardware"][()]),
    )
    noise = NoiseModel(**read_arrays(file["noise"])) if "noise" in file else None
    return acquisition, noise
