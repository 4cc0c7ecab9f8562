"""Finding and reading the telescope's recordings."""

from os import PathLike
from pathlib import Path

from qubicml.errors import InputError
from qubicml.raw.recording import Recording


def read_raw(path: str | PathLike) -> Recording:
    """A QubicStudio folder or a level-1 file. Its timelines stay on disk until they are read."""
    if Path(path).is_dir():
        from qubicml.raw.folder import read_folder

        return read_folder(Path(path))
    from qubicml.raw.level1 import read_level1

    return read_level1(Path(path))


def recordings_in(path: str | PathLike) -> list[Path]:
    """The path itself, or the QubicStudio folders in a day's folder."""
    path = Path(path)
    if not path.is_dir() or (path / "Sums").is_dir():
        return [path]
    if not (found := sorted(sums.parent for sums in path.glob("*/Sums"))):
        raise InputError(f"{path}: not a QubicStudio folder, which holds Sums/science-asic*.fits")
    return found
