"""Arrays that are put aside on disk between passes, so that memory does not grow with the data."""

import shutil
import tempfile
import weakref
from collections.abc import Callable
from functools import cached_property
from typing import IO

import numpy as np
from numpy.typing import NDArray

from qubicml.errors import InputError
from qubicml.memory import GIB

LEFT_FREE = GIB


class Scratch:
    """A nameless file in TMPDIR, which the system removes however the process ends."""

    @cached_property
    def _file(self) -> IO[bytes]:
        file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, file.close)
        return file

    def has_room(self, size: int) -> bool:
        return shutil.disk_usage(tempfile.gettempdir()).free > size + LEFT_FREE

    def put(self, array: NDArray) -> Callable[[], NDArray]:
        """Write an array, and return what reads it back."""
        shape, dtype, offset = array.shape, array.dtype, self._file.seek(0, 2)
        try:
            self._file.write(np.ascontiguousarray(array).data)
            self._file.flush()
        except OSError as error:
            folder = tempfile.gettempdir()
            raise InputError(
                f"{folder}: {error.strerror}; let TMPDIR name another folder"
            ) from None

        def get() -> NDArray:
            self._file.seek(offset)
            return np.fromfile(self._file, dtype, int(np.prod(shape))).reshape(shape)

        return get
