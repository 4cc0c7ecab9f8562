"""Compiling a kernel, and dividing its work between threads."""

import zlib
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

import numba
import numpy as np
import torch
from numpy.typing import NDArray

Result = TypeVar("Result")

# numba's cache notices a change only in a kernel's own file, but kernels inline each other and the
# helpers in this folder. So the name under which each is cached has a checksum of them all.
_FOLDER = Path(__file__).parent
_SOURCES = [*sorted(_FOLDER.glob("*.py")), _FOLDER.parent / "rows.py"]
_CHECKSUM = zlib.crc32(b"".join(path.read_bytes() for path in _SOURCES))


def compiled(function: Callable[..., Any], **options: Any) -> Callable[..., Any]:
    """With numba's `options`, and kept on disk if the install or the user's home can be written."""
    function.__qualname__ += f"_{_CHECKSUM:08x}"
    dispatcher = numba.njit(nogil=True, **options)(function)
    with suppress(RuntimeError):  # numba found no folder to write in
        dispatcher.enable_caching()
    return dispatcher


def kernel(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compile `function` once for each machine, to run without the interpreter's lock.

    Reference counting is off, since threads would fight over the counts of the arrays that they
    share. A kernel therefore cannot allocate: its caller hands it scratch space.
    """
    fastmath = {"contract", "nsz", "nnan", "ninf"}
    return compiled(function, fastmath=fastmath, error_model="numpy", forceinline=True, _nrt=False)


def in_threads(work: Callable[[NDArray], Result], items: NDArray) -> list[Result]:
    """Call `work` on one run of `items` in each of `torch.get_num_threads()` threads."""
    runs = np.array_split(items, max(min(torch.get_num_threads(), len(items)), 1))
    if len(runs) == 1:
        return [work(items)]
    with ThreadPoolExecutor(len(runs)) as pool:
        return list(pool.map(work, runs))
