"""Which back end runs a pass: that of the device on which its input or its operator lives."""

from collections.abc import Callable
from typing import NamedTuple

import numba
import torch
from torch import Tensor

from operators.backends.cpu.driver import run_on_cpu
from operators.backends.passes import Pass

CPU = torch.device("cpu")


class Backend(NamedTuple):
    """`run(pass, skies, timelines)` takes tensors on `device`; see `run_on_cpu`."""

    device: torch.device
    run: Callable[[Pass, Tensor | None, Tensor | None], Tensor | None]


_default = Backend(CPU, run_on_cpu)


def set_device(name: str) -> None:
    """Run later passes whose operator and input are both on the CPU there, or on "cuda"."""
    global _default
    if name not in ("cpu", "cuda"):
        raise ValueError(f"the device is cpu or cuda, not {name!r}")
    _default = Backend(CPU, run_on_cpu) if name == "cpu" else _cuda(None)


def backend_for(*tensors: Tensor) -> Backend:
    """That of the first of these that is not on the CPU, or else the default."""
    device = next((tensor.device for tensor in tensors if not tensor.is_cpu), None)
    if device is None:
        return _default
    if device.type != "cuda":
        raise ValueError(f"passes over the samples run on cpu or cuda, not on {device.type}")
    return _cuda(device.index)


def _cuda(number: int | None) -> Backend:
    from numba import cuda

    simulated = numba.config.ENABLE_CUDASIM  # type: ignore[attr-defined]
    if not cuda.is_available() or not (simulated or torch.cuda.is_available()):
        raise ValueError(
            "the device 'cuda' needs a GPU, a CUDA build of torch, and the extra: "
            "pip install '.[cuda]'"
        )
    from operators.backends.cuda.driver import run_on_gpu

    if simulated:  # numba's simulator works in the CPU's memory
        return Backend(CPU, run_on_gpu)
    number = torch.cuda.current_device() if number is None else number
    return Backend(torch.device("cuda", number), run_on_gpu)
