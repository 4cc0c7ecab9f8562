"""Writing a file whole or not at all."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from os import PathLike
from pathlib import Path
from uuid import uuid4

from qubicml.errors import InputError

#: A pattern for the files that a killed writer leaves.
TEMPORARY = f".{'[0-9a-f]' * 32}.*"
#: This process's own, while they are being written.
unfinished: set[Path] = set()


def require_writable(path: str | PathLike, overwrite: bool) -> None:
    """Refuse now what would be refused after the work is done."""
    path = Path(path)
    if path.exists() and not path.is_file():
        raise InputError(f"{path} is not a plain file")
    if path.exists() and not overwrite:
        raise InputError(f"{path} exists: replace it with --overwrite (overwrite=True)")
    if not os.access(path.resolve().parent, os.W_OK):
        raise InputError(f"{path}: its folder does not exist or cannot be written")


@contextmanager
def replacing(path: str | PathLike, overwrite: bool) -> Iterator[Path]:
    """A temporary path beside `path`, with the same ending, that takes its place on success."""
    require_writable(path, overwrite)
    target = Path(path).resolve()
    temporary = target.with_name(f".{uuid4().hex}{target.suffix}")
    unfinished.add(temporary)
    try:
        yield temporary
        with temporary.open("r+b") as file:
            os.fsync(file.fileno())
        require_writable(path, overwrite)
        temporary.replace(target)
    except OSError as error:
        cause = os.strerror(error.errno) if error.errno else f"is the disk full? ({error})"
        raise InputError(f"{path} could not be written: {cause}") from error
    finally:
        temporary.unlink(missing_ok=True)
        unfinished.discard(temporary)
