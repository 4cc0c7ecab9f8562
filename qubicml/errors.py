"""Errors whose message is meant for the user."""

from collections.abc import Iterator
from contextlib import contextmanager
from os import PathLike


class InputError(ValueError):
    """A file or setting that cannot be used. The message names it and the cause."""


@contextmanager
def reading(path: str | PathLike, what: str) -> Iterator[None]:
    """Report any failure to read `path` as an `InputError` that names it."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    except FileNotFoundError:
        raise InputError(f"{path}: no such file") from None
    except Exception as error:  # a damaged file can make its library raise anything
        raise InputError(f"{path}: not readable as {what} ({error})") from error


def require_version(found: int, newest: int) -> None:
    if found > newest:
        raise InputError(f"format version {found} needs a newer qubicml; this one reads {newest}")
