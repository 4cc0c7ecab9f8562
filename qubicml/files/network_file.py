"""Saved networks: arrays and names only, so loading one runs no code from the file."""

import json
from collections.abc import Callable, Mapping
from dataclasses import asdict
from os import PathLike
from typing import Any, cast, overload

import h5py
import numpy as np
import torch
from torch import Tensor

from inverses.base import Inverse
from inverses.projection import ProjectionInverse
from inverses.solvers.normal import Prior
from operators.core.sequential import Sequential
from qubicml.data import hdf5
from qubicml.data.dataset import Dataset
from qubicml.data.observation import Observation
from qubicml.errors import InputError
from qubicml.mapmaking.cleaning import cleaned, with_estimated_noise
from qubicml.mapmaking.map_maker import MapMaker, Weighting
from qubicml.mapmaking.network import Network
from qubicml.mapmaking.transfer import TransferFunction

VERSION = 2
# Names how the group `set_up` was computed. Under any other name it is computed again.
SET_UP = "two-level 1"


def save_network(
    path: str | PathLike, network: Network | MapMaker, overwrite: bool = False
) -> None:
    """Under MPI, call it on all ranks.

    The set-up for one observation in one chunk is stored with its acquisition, so that the file is
    all that is needed to use it. Any other keeps only what identifies each observation.
    """
    if isinstance(network, MapMaker) and network.chain is None and _is_whole(network.dataset):
        acquisition = network.dataset.chunks[0].acquisition
        whole = network.like(network.dataset, acquisition.full_operator(), same_weights=True)
        network = Network(acquisition, network.form, map_maker=whole)  # type: ignore[arg-type]
    maker = network.map_maker if isinstance(network, Network) else network
    weighting, state = maker.weighting, maker.state()
    transfer = maker.transfer if maker.unmixing.shrinks else None

    def write() -> None:
        with hdf5.creating(path, "network", VERSION, overwrite) as file:
            file.attrs.update(
                form=maker.form,
                follows_noise=maker.follows_noise,
                precision=torch.finfo(maker.equations.precision or torch.float32).bits,
                own_chain=maker.chain is not None,
                repaired=any(maker.dataset.repairs),
            )
            if isinstance(network, Network):
                _write_modules(file, network)
            else:
                _write_weighting(file, weighting)
            _write(file, "learned", maker.unmixing.state_dict())
            for name, record in ("prior", maker.prior), ("transfer", transfer):
                if record is not None:
                    hdf5.write_arrays(file, name, asdict(record))
            _write(file, "set_up", state)
            file["set_up"].attrs["method"] = SET_UP

    maker.dataset.ranks.on_leader(write)


def _is_whole(dataset: Dataset) -> bool:
    return len(dataset.plan.chunks) == dataset.ranks.size == 1 and not any(dataset.repairs)


def _write_modules(file: h5py.File, network: Network) -> None:
    hdf5.write_acquisition(file, network.acquisition, network.noise, network.valid)
    chain = cast(Sequential, network.map_maker.chain)
    file.attrs["modules"] = _names(chain) + _names(network)
    for place, operator in enumerate(chain):
        _write(file, f"operators/{place}", operator.state_dict())
    for place, inverse in _with_own_state(network):
        _write(file, f"inverses/{place}", inverse.own_state())


def _with_own_state(network: Network) -> list[tuple[int, Inverse]]:
    inverses = ((place, x) for place, x in enumerate(network) if isinstance(x, Inverse))
    return [(place, x) for place, x in inverses if not isinstance(x, ProjectionInverse)]


def _write_weighting(file: h5py.File, weighting: Weighting) -> None:
    rows = zip(weighting.identities, weighting.flags_checksums, weighting.noise, strict=True)
    for number, (identity, checksum, noise) in enumerate(rows):
        group = file.create_group(f"observations/{number}")
        group.attrs.update(identity=json.dumps(identity), flags_checksum=str(checksum))
        hdf5.write_arrays(group, "noise", noise.arrays() if noise else {})


@overload
def load_network(
    path: str | PathLike, chain: Sequential | None = ..., *, dataset: None = ..., **choices: Any
) -> Network: ...
@overload
def load_network(
    path: str | PathLike, chain: Any = ..., *, dataset: Dataset, **choices: Any
) -> MapMaker: ...
def load_network(
    path: str | PathLike,
    chain: Any = None,
    *,
    dataset: Dataset | None = None,
    **choices: Callable[..., Any],
) -> Network | MapMaker:
    """A saved network. If it had modules of your own, give the same `chain` and `choices` again.

    With a `dataset` of the same scans it gives a `MapMaker` for that. A file that was saved from
    several observations or chunks needs one.
    """
    with hdf5.opening(path, "network", VERSION) as file:
        if dataset is None and "observations" in file:
            raise InputError("it is the set-up for a dataset: give load_network that dataset")
        saved = _Saved(file, chain)
        if dataset is None:
            return saved.network(file, chain, choices)
        if "observations" in file:
            weighting = _read_weighting(file)
            if file.attrs["own_chain"] and chain is None:
                raise InputError("it was made with a chain of your own: give load_network the same")
        else:
            weighting = Weighting.of(Dataset(_scan_in(file)))
            weighting.require_scans_of(dataset)
            if chain is not None or not _holds_the_instruments_chain(file):
                chain = cast(Sequential, saved.network(file, chain, choices).map_maker.chain)
    return saved.map_maker(dataset, weighting, chain)


class _Saved:
    """What every network file holds, whatever its version."""

    def __init__(self, file: h5py.File, chain: Any) -> None:
        self.form, self.follows_noise = file.attrs["form"], bool(file.attrs["follows_noise"])
        self.precision = torch.float64 if file.attrs["precision"] == 64 else torch.float32
        self.prior = Prior(**hdf5.read_arrays(file["prior"])) if "prior" in file else None
        self.repaired, self.transfer = bool(file.attrs.get("repaired")), None
        if "transfer" in file:
            self.transfer = TransferFunction(**hdf5.read_arrays(file["transfer"]))
        current = file["set_up"].attrs["method"] == SET_UP
        # A file of one scan's network cannot tell which repairs its set-up was made with.
        current &= "observations" in file or not self.repaired
        if "learned" in file:
            self.learned = _read(file["learned"])
        else:
            # Version 1 kept it with P⁻¹, and left a user's operators before P out of the set-up.
            states = map(_read, file["inverses"].values())
            keys = {"ceiling", "convolution.lins.0.weight"}
            self.learned = next(state for state in states if keys & set(state))
            self.learned["lambda_max"] = self.learned.get("ceiling", torch.ones(()))
            current &= chain is None
        self.set_up = _read(file["set_up"]) if current else None

    def _built(
        self, dataset: Dataset, chain: Any, same_weights: bool, form: Any = None
    ) -> MapMaker:
        maker = MapMaker(
            dataset,
            form or self.form,
            prior=self.prior,
            chain=chain,
            precision=self.precision,
            follows_noise=self.follows_noise,
            stored=self.set_up if same_weights else None,
            transfer=self.transfer if same_weights else None,
        )
        maker.unmixing.take_learned(self.learned)
        return maker

    def map_maker(self, dataset: Dataset, weighting: Weighting, chain: Any) -> MapMaker:
        weighting.require_scans_of(dataset)
        dataset = dataset if chain is None else dataset.uncut()
        dataset = dataset if self.follows_noise else dataset.with_noise(weighting.noise)
        dataset = with_estimated_noise(dataset, chain)
        if self.repaired and None in dataset.repairs:
            dataset = cleaned(dataset, chain)
        return self._built(dataset, chain, weighting.suits(dataset))

    def network(self, file: h5py.File, chain: Sequential | None, choices: dict) -> Network:
        scan, saved = _scan_in(file), list(file.attrs["modules"])
        chain = scan.acquisition.full_operator() if chain is None else chain
        count = len(file["operators"])
        _require_modules(saved[:count], _names(chain))
        for place, operator in enumerate(chain):
            state = _read(file[f"operators/{place}"])
            for name, tensor in operator.state_dict(keep_vars=True).items():
                tensor.data = state[name]
        form = getattr(choices.get("P"), "unmixing_class", None)
        maker = self._built(Dataset(scan), chain, True, form)
        network = Network(scan.acquisition, self.form, map_maker=maker, **choices)
        # Version 1 also lists inverses that P⁻¹ now stands for, which come last.
        _require_modules(saved[count:][: len(network)], _names(network))
        for place, inverse in _with_own_state(network):
            inverse.load_own_state(_read(file[f"inverses/{place}"]))
        return network


def _scan_in(file: h5py.File) -> Observation:
    valid = file["flags"][()] == 0 if "flags" in file else None
    return Observation.of_scan(hdf5.read_acquisition(file), valid, hdf5.read_noise(file))


def _holds_the_instruments_chain(file: h5py.File) -> bool:
    """Not a user's, and not retrained, so that each chunk can build its own part of it."""
    chain = hdf5.read_acquisition(file, slice(1)).full_operator()
    if list(file.attrs["modules"])[: len(file["operators"])] != _names(chain):
        return False
    return all(
        np.allclose(np.ravel(file[f"operators/{place}/{name}"])[: x.numel()], x.flatten(), 1e-9, 0)
        for place, operator in enumerate(chain)
        for name, x in operator.state_dict().items()
    )


def _read_weighting(file: h5py.File) -> Weighting:
    groups = [file[f"observations/{number}"] for number in range(len(file["observations"]))]
    return Weighting(
        [json.loads(group.attrs["identity"]) for group in groups],
        [int(group.attrs["flags_checksum"]) for group in groups],
        [hdf5.read_noise(group) for group in groups],
    )


def _require_modules(saved: list[str], given: list[str]) -> None:
    if saved != given:
        other = ", ".join(sorted(set(saved) ^ set(given))) or "their order"
        raise InputError(
            f"its modules differ ({other}): give load_network the same chain and choices"
        )


def _names(chain: Sequential) -> list[str]:
    return [type(module).__name__ for module in chain]


def _write(file: h5py.File, name: str, tensors: Mapping[str, Tensor]) -> None:
    hdf5.write_arrays(file, name, {key: tensor.detach() for key, tensor in tensors.items()})


def _read(group: h5py.Group) -> dict[str, Tensor]:
    return {key: torch.from_numpy(values) for key, values in hdf5.read_arrays(group).items()}
