"""Saved networks: arrays and names only, so loading one runs no code from the file."""

from collections.abc import Callable, Mapping
from os import PathLike
from typing import Any

import h5py
import torch
from torch import Tensor

from inverses.base import Inverse
from inverses.solvers.covariance import PixelCovariance
from inverses.solvers.normal import Prior
from inverses.solvers.two_level import TwoLevel
from operators.core.sequential import Sequential
from qubicml.data import hdf5
from qubicml.errors import InputError
from qubicml.mapmaking.network import Network
from qubicml.mapmaking.transfer import TransferFunction

VERSION = 1
# Names how the group `set_up` was computed. Under any other name it is computed again.
SET_UP = "two-level 1"


def save_network(path: str | PathLike, network: Network, overwrite: bool = False) -> None:
    """Store the network with its acquisition, so that the file is all that is needed to use it."""
    graph, unmixing = network.graph, network.unmixing
    with hdf5.creating(path, "network", VERSION, overwrite) as file:
        hdf5.write_acquisition(file, network.acquisition, network.noise, network.valid)
        file.attrs.update(
            form=network.form,
            modules=_names(network),
            follows_noise=network.follows_noise,
            precision=torch.finfo(graph.precision).bits,
        )
        for place, operator in enumerate(network.chain):
            _write(file, f"operators/{place}", operator.state_dict())
        for place, inverse in enumerate(network):
            _write(
                file,
                f"inverses/{place}",
                inverse.own_state() if isinstance(inverse, Inverse) else {},
            )
        if network.prior is not None:
            hdf5.write_arrays(file, "prior", vars(network.prior))
        if network.form != "unbiased":
            hdf5.write_arrays(file, "transfer", vars(network.transfer))
        whole = {"blocks": graph.data_blocks, "covariance": unmixing.covariance.blocks}
        _write(file, "set_up", unmixing.two_level.state_dict() | whole)
        file["set_up"].attrs["method"] = SET_UP


def load_network(
    path: str | PathLike, chain: Sequential | None = None, **choices: Callable[..., Any]
) -> Network:
    """A saved network. If it had modules of your own, give the same `chain` and `choices` again."""
    with hdf5.opening(path, "network", VERSION) as file:
        acquisition, noise = hdf5.read_acquisition(file)
        network = Network(
            acquisition,
            file.attrs["form"],
            noise=noise,
            valid=file["flags"][()] == 0 if "flags" in file else None,
            prior=Prior(**hdf5.read_arrays(file["prior"])) if "prior" in file else None,
            chain=chain,
            train=False,
            precision=torch.float64 if file.attrs["precision"] == 64 else torch.float32,
            **choices,
        )
        network.follows_noise = bool(file.attrs["follows_noise"])
        if (saved := list(file.attrs["modules"])) != _names(network):
            other = ", ".join(sorted(set(saved) ^ set(_names(network)))) or "their order"
            raise InputError(
                f"its modules differ ({other}): give load_network the same chain and choices"
            )
        for place, operator in enumerate(network.chain):
            state = _read(file[f"operators/{place}"])
            for name, tensor in operator.state_dict(keep_vars=True).items():
                tensor.data = state[name]
        for place, inverse in enumerate(network):
            if isinstance(inverse, Inverse):
                inverse.load_own_state(_read(file[f"inverses/{place}"]))
        if "transfer" in file:
            vars(network)["transfer"] = TransferFunction(**hdf5.read_arrays(file["transfer"]))
        if file["set_up"].attrs["method"] == SET_UP:
            _restore_set_up(network, _read(file["set_up"]))
    return network


def _restore_set_up(network: Network, arrays: dict[str, Tensor]) -> None:
    # Another processor may round a peak into another pixel.
    if arrays["blocks"].shape[1] == network.graph.space.axes["pixel"]:
        vars(network.graph)["data_blocks"] = arrays["blocks"]
        vars(network.unmixing).update(
            two_level=TwoLevel(**arrays), covariance=PixelCovariance(arrays["covariance"], passes=0)
        )


def _names(network: Network) -> list[str]:
    return [type(module).__name__ for module in (*network.chain, *network)]


def _write(file: h5py.File, name: str, tensors: Mapping[str, Tensor]) -> None:
    hdf5.write_arrays(file, name, {key: tensor.detach() for key, tensor in tensors.items()})


def _read(group: h5py.Group) -> dict[str, Tensor]:
    return {key: torch.from_numpy(values) for key, values in hdf5.read_arrays(group).items()}
