"""Settings files: the product's TOML, or qubicsoft's `.dict` and YAML."""

import tomllib
from collections.abc import Callable
from os import PathLike
from pathlib import Path

from qubicml.errors import InputError, reading
from qubicml.files.qubicsoft_dict import parse_dict, settings_from_dict
from qubicml.files.qubicsoft_params import parse_yaml, settings_from_params
from qubicml.settings import Settings, validate

MAX_BYTES = 2**20
YAML_SUFFIXES = (".yaml", ".yml")
FILE_NAMES = ("detectors", "horns", "optics", "beam", "peaks", "hardware")


def read_sections(path: Path, parse: Callable[[str], dict] = tomllib.loads) -> dict:
    """What a settings file says. Call it under `reading`."""
    if path.stat().st_size > MAX_BYTES:
        raise InputError("a settings file may be at most 1 MiB")
    if not (given := parse(path.read_text("utf-8-sig"))):
        raise InputError("holds no settings")
    return given


def read_settings(
    path: str | PathLike,
    calibration: str | PathLike | None = None,
    likelihood: str | PathLike | None = None,
) -> Settings:
    """Read TOML, a `.dict`, or the YAML of qubicsoft's pipelines.

    `calibration` is a folder of qubicsoft's files. `likelihood` is a further file, such as
    `fit_params.yml`, whose likelihood is taken, and whose choice among the external bands.
    """
    path = Path(path)
    with reading(path, "settings in UTF-8 text"):
        if path.suffix.lower() == ".dict":
            settings = settings_from_dict(read_sections(path, parse_dict))
        elif path.suffix.lower() in YAML_SUFFIXES:
            settings = settings_from_params(read_sections(path, parse_yaml))
        else:
            settings = validate(read_sections(path))
    settings = _with_likelihood(settings, likelihood) if likelihood else settings

    # Paths in a file are relative to that file.
    files, here = settings.calibration, path.resolve().parent
    if (run := settings.run).observation or run.external:
        bands = [
            dict(x) | {"map": x.map and here / x.map, "bandpass": x.bandpass and here / x.bandpass}
            for x in run.external
        ]
        paths = [here / x for x in run.observations]
        observation = paths[0] if len(paths) == 1 else paths or None
        settings = settings.replace(run={"observation": observation, "external": bands})
    if calibration or files.folder:
        folder = Path(calibration).resolve() if calibration else here / str(files.folder)
        return settings.replace(calibration={"folder": folder})
    names = {part: getattr(files, part) for part in FILE_NAMES}
    return settings.replace(
        calibration={part: str(here / name) for part, name in names.items() if name}
    )


def _with_likelihood(settings: Settings, path: str | PathLike) -> Settings:
    fit = read_settings(path)
    if "likelihood" not in fit.model_fields_set:
        raise InputError(f"{path} says nothing of the likelihood")
    if "external" in fit.run.model_fields_set:
        chosen = {band.frequency_ghz for band in fit.run.external}
        kept = [band for band in settings.run.external if band.frequency_ghz in chosen]
        settings = settings.replace(run={"external": kept})
    return settings.replace(likelihood=fit.likelihood.model_dump(exclude_unset=True))
