"""Settings and models on disk."""

from dataclasses import asdict
from importlib.resources import files
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from cmbclean.cleaner import Cleaner, torch_device
from cmbclean.patch.cleaner import PatchCleaner
from cmbclean.settings import Settings
from cmbclean.training.trainer import Progress
from cmbclean.whole_sky.cleaner import WholeSkyCleaner
from qubicml.errors import InputError, reading
from qubicml.files.settings_file import read_sections
from qubicml.files.tensors_file import read_tensors, write_tensors
from qubicml.settings import validate

MODEL = "cmbclean model"
KINDS: dict[str, type[Cleaner]] = {kind.kind: kind for kind in (WholeSkyCleaner, PatchCleaner)}


def locate(name_or_path: str | PathLike, folder: str, what: str) -> Path:
    """The file that ships in `folder` under this name, or else the path itself."""
    shipped: dict[Any, Path] = {
        path.stem: path for path in Path(str(files("cmbclean") / folder)).iterdir()
    }
    path = shipped.get(name_or_path) or Path(name_or_path)
    if not path.is_file():
        raise InputError(f"{path} is no file, and none of the {what} {', '.join(sorted(shipped))}")
    return path


def read_settings(name_or_path: str | PathLike) -> Settings:
    """A preset (planck, wmap or paper), or a TOML file. Paths in it are relative to that file."""
    path = locate(name_or_path, "presets", "presets")
    with reading(path, "settings in UTF-8 text"):
        settings = validate(read_sections(path), model=Settings)
    found = tuple(str(path.resolve().parent / name) for name in settings.survey.variance_maps)
    return settings.replace(survey={"variance_maps": found})


def save(path: str | PathLike, cleaner: Cleaner, overwrite: bool = False) -> None:
    """Write a cleaner as safetensors, with its settings and its training's history."""
    history = cleaner.progress and asdict(cleaner.progress)
    about = {"kind": cleaner.kind, "settings": cleaner.describe(), "progress": history}
    write_tensors(path, MODEL, cleaner.state_dict(), about, overwrite)


def load(name_or_path: str | PathLike, device: str = "cpu") -> Cleaner:
    """A shipped model (planck or wmap), or a file from `save`."""
    path, target = locate(name_or_path, "models", "shipped models"), torch_device(device)
    with reading(path, "a cleaner's model"):
        tensors, about = read_tensors(path, MODEL)
        if not all(np.isfinite(tensor.numpy()).all() for tensor in tensors.values()):
            raise InputError("holds values that are not finite")
        cleaner = KINDS[about["kind"]].from_description(about["settings"], tensors)
        try:
            cleaner.load_state_dict(tensors)
        except RuntimeError:
            raise InputError("its weights do not fit its settings") from None
        cleaner.progress = about["progress"] and Progress(**about["progress"])
    return cleaner.to(target)
