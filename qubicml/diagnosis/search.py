"""The cause of a map's misfit."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from inverses.solvers.solution import Status
from qubicml.data.dataset import Dataset
from qubicml.errors import InputError
from qubicml.mapmaking.map_maker import Sources
from qubicml.mapmaking.maps import Maps
from qubicml.mapmaking.mistakes.search import Diagnosis, search


def diagnose(
    sources: Sources, maps: Maps | None = None, announce: Callable[[str], None] = lambda cause: None
) -> Diagnosis:
    """Undo each usual mistake on a small part of an observation, and see which mends its χ².

    The observation is the one that `maps` fit worst, or else the first. `announce` is called with
    the name of each cause as it is tried. Under MPI, call it on all ranks.
    """
    if maps and maps.mistake:
        return maps.mistake
    dataset = Dataset.of(sources)
    by_file = list(maps.chi_squared.by_file.values()) if maps else [0]
    number = int(np.argmax(by_file))
    member = dataset.members[number]
    if maps and maps.cuts:
        member = replace(member, repairs=maps.cuts.repairs[number])
    return dataset.ranks.on_leader(lambda: search(member, by_file[number], announce))


def explained_failure(dataset: Dataset, maps: Maps) -> str:
    """`maps.failure`, and for a misfit its diagnosis."""
    if maps.status is not Status.MISFIT or maps.mistake:
        return maps.failure
    try:
        return f"{maps.failure}; {diagnose(dataset, maps)}"
    except InputError:  # the excerpt alone makes no map
        return maps.failure
