"""Tensors with a JSON description, as safetensors. Patches, models and checkpoints are this."""

import json
import zlib
from collections.abc import Mapping
from os import PathLike
from typing import Any

from safetensors import safe_open
from safetensors.torch import save
from torch import Tensor

from qubicml.atomic import replacing
from qubicml.errors import InputError, require_version

VERSION = 1


def write_tensors(
    path: str | PathLike, kind: str, tensors: Mapping[str, Tensor], about: Any, overwrite: bool
) -> None:
    copies = {name: x.detach().cpu().contiguous().clone() for name, x in tensors.items()}
    metadata = dict(format=kind, version=str(VERSION), about=json.dumps(about), crc=_crc(copies))
    with replacing(path, overwrite) as temporary:
        temporary.write_bytes(save(copies, metadata))


def read_tensors(path: str | PathLike, kind: str) -> tuple[dict[str, Tensor], Any]:
    """Call it under `reading`, which names the file in any error."""
    with safe_open(path, "pt") as file:
        metadata, names = file.metadata() or {}, file.keys()
        if metadata.get("format") != kind:
            raise InputError(f"is not a {kind}")
        require_version(int(metadata["version"]), VERSION)
        tensors = {name: file.get_tensor(name) for name in names}
    if metadata["crc"] != _crc(tensors):
        raise InputError("is corrupt: its values do not match its checksum")
    return tensors, json.loads(metadata["about"])


def _crc(tensors: Mapping[str, Tensor]) -> str:
    return str(zlib.crc32(b"".join(tensors[name].numpy().tobytes() for name in sorted(tensors))))


def prefixed(prefix: str, tensors: Mapping[Any, Tensor]) -> dict[str, Tensor]:
    return {f"{prefix}.{name}": tensor for name, tensor in tensors.items()}


def under(prefix: str, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The inverse of `prefixed`, for the names that have the prefix."""
    start = f"{prefix}."
    return {name.removeprefix(start): x for name, x in tensors.items() if name.startswith(start)}
