"""A run's band powers on disk, with their covariance and window functions."""

from dataclasses import fields
from os import PathLike
from typing import Any, NamedTuple

import torch

from qubicml.errors import reading
from qubicml.files.tensors_file import prefixed, read_tensors, under, write_tensors
from qubicml.spectra.cmb_powers import SIX_SPECTRA, Spectrum
from qubicml.spectra.estimator import FieldPowers
from qubicml.spectra.sky_spectra import Fields

FORMAT = "qubicml spectra"


class Spectra(NamedTuple):
    powers: FieldPowers  # for a `Likelihood`
    cmb: dict[str, Spectrum]  # TT, EE, BB, TE, TB and EB


def save_spectra(path: str | PathLike, spectra: Spectra, overwrite: bool = False) -> None:
    powers = {x.name: getattr(spectra.powers, x.name) for x in fields(FieldPowers)}
    groups = {"fields": vars(powers.pop("fields")), "powers": powers}
    groups |= {name: spectrum._asdict() for name, spectrum in spectra.cmb.items()}
    arrays = {key: x for name, group in groups.items() for key, x in prefixed(name, group).items()}
    write_tensors(path, FORMAT, {key: torch.tensor(x) for key, x in arrays.items()}, {}, overwrite)


def load_spectra(path: str | PathLike) -> Spectra:
    """A run's band powers between its fields, and the CMB's six spectra in µK²."""
    with reading(path, "band powers"):
        arrays: Any = {key: x.numpy() for key, x in read_tensors(path, FORMAT)[0].items()}
        groups: Any = {name: under(name, arrays) for name in ("fields", "powers", *SIX_SPECTRA)}
        powers = FieldPowers(Fields(**groups["fields"]), **groups["powers"])
        return Spectra(powers, {name: Spectrum(**groups[name]) for name in SIX_SPECTRA})
