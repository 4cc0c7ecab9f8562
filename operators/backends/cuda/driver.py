"""Running a pass on a GPU. torch owns the memory, and numba's kernel works on views of it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from numba import cuda
from torch import Tensor

from operators.backends.cuda.kernel import cuda_pass
from operators.backends.passes import Pass, Table

THREADS = 128

# A table is most of the data, so all its passes use one copy, which lives as long as it does.
_uploaded: WeakKeyDictionary[Table, dict[torch.device, list[Tensor]]] = WeakKeyDictionary()


def run_on_gpu(pass_: Pass, skies: Tensor | None, timelines: Tensor | None) -> Tensor | None:
    """As `run_on_cpu`, with one launch for each member."""
    device, data = pass_.basis.device, pass_.data(timelines)
    members = len(data if skies is None else skies)
    shape = len(pass_.layer_mixing), len(pass_.table.pixels), 3
    sky = pass_.basis.new_zeros(shape)
    sums = sky.new_zeros(members if pass_.writes else 1, *shape, dtype=torch.float64)
    rows = (
        *(entries[pass_.bands] for entries in _entries(pass_.table, device)),
        *(pass_.pole, pass_.plate, pass_.basis, pass_.weights, pass_.layers),
    )
    detectors = pass_.table.shape[2] // len(pass_.peaks)
    launch = cuda_pass[-(-len(pass_.samples) * detectors // THREADS), THREADS]
    for member in range(members):
        if skies is not None:
            sky[..., : skies.shape[2]] = skies[member].mT
        arrays = pass_.read, pass_.write, sky, sums[member % len(sums)], data[member % len(data)]
        with _lent_to_numba(device) as view:
            launch(view(pass_.samples), tuple(map(view, rows)), *map(view, arrays))
    return sums.mT if pass_.writes else None


def _entries(table: Table, device: torch.device) -> list[Tensor]:
    copies = _uploaded.setdefault(table, {})
    if device not in copies:
        arrays = table.index.view(np.int32), table.shares
        copies[device] = [torch.from_numpy(array).to(device) for array in arrays]
    return copies[device]


@contextmanager
def _lent_to_numba(device: torch.device) -> Iterator[Callable[[Tensor], Any]]:
    """Gives the function that views a tensor as numba's array.

    numba takes up the device that torch has made current, but is not told torch's stream, so each
    waits for the other.
    """
    if device.type == "cpu":  # the simulator
        yield Tensor.numpy
        return
    with torch.cuda.device(device):
        torch.cuda.synchronize()
        yield cuda.as_cuda_array
        torch.cuda.synchronize()
