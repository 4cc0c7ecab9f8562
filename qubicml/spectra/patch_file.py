"""A `Patch` on disk."""

from os import PathLike

from qubicml.errors import reading
from qubicml.files.tensors_file import read_tensors, write_tensors
from qubicml.spectra.patch import Patch

FORMAT = "cmbclean patch"


def save_patch(path: str | PathLike, patch: Patch, overwrite: bool = False) -> None:
    """Write a `Patch` with its noise model, as safetensors."""
    write_tensors(path, FORMAT, patch.tensors(), {}, overwrite)


def load_patch(path: str | PathLike) -> Patch:
    """The `Patch` that `save_patch` or a run wrote."""
    with reading(path, "a patch"):
        return Patch.from_tensors(read_tensors(path, FORMAT)[0])
