"""How well a map explains its timelines: χ² overall, by file and by detector."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from inverses.solvers.map_equations import MapEquations
from inverses.solvers.map_term import MapTerm
from inverses.solvers.normal import Data, visit
from qubicml.data.dataset import Dataset

# A reduced χ² is bad if it exceeds one by this, and by five of its standard deviations. The slack
# allows for a noise level that is stated to 5%.
CHI_SQUARED_SLACK = 0.1


def allowed_chi_squared(freedom: Any) -> Any:
    """The greatest reduced χ² of a model that fits."""
    return 1 + CHI_SQUARED_SLACK + 5 * (2 / np.maximum(freedom, 1)) ** 0.5


@dataclass(frozen=True, eq=False)
class ChiSquared:
    """(d − H s)ᵀW (d − H s). The lists have a (focal plane, detector) array for each file.

    A detector's degrees of `freedom` are its valid `samples`, less its part of the map's unknowns
    in proportion to its weight.
    """

    files: list[str]
    sums: list[NDArray]
    freedom: list[NDArray]
    samples: list[NDArray]
    #: What the sky's model may add to a reduced χ² that fits. The maps' σ then holds it.
    model_error: float = 0.0

    def of_planes(self, planes: Any) -> float:
        """The reduced χ² of some focal planes."""
        total, freedom = (sum(x[planes].sum() for x in xs) for xs in (self.sums, self.freedom))
        return float(total / max(freedom, 1))

    def added_variance(self, groups: int) -> NDArray:
        """For each group of maps, the factor by which the sky's model raises their variance."""
        found = [self.of_planes(slice(group, None, groups)) for group in range(groups)]
        return np.clip(found, 1, 1 + self.model_error)

    @property
    def reduced(self) -> float:
        return self.of_planes(slice(None))

    def __float__(self) -> float:
        return self.reduced

    @property
    def by_file(self) -> dict[str, float]:
        rows = zip(self.files, self.sums, self.freedom, strict=True)
        return {name: float(sums.sum() / max(freedom.sum(), 1)) for name, sums, freedom in rows}

    @property
    def by_detector(self) -> dict[str, NDArray]:
        """For each file, as (focal plane, detector), and NaN for a detector with no weight."""
        rows = zip(self.files, self.sums, self.freedom, self.samples, strict=True)
        return {name: np.where(n > 0, x / free.clip(1), np.nan) for name, x, free, n in rows}

    @property
    def misfits(self) -> list[str]:
        """The files, worst first, in which a focal plane holds more than noise could leave.

        They are judged against their samples, since how the unknowns fall to each is approximate.
        """
        excess = {
            name: (
                sums.sum(1) / n.sum(1).clip(1) / (allowed_chi_squared(n.sum(1)) + self.model_error)
            ).max()
            for name, sums, n in zip(self.files, self.sums, self.samples, strict=True)
        }
        return sorted((name for name in excess if excess[name] > 1), key=lambda x: -excess[x])

    def __str__(self) -> str:
        text, by_file = f"reduced χ² {self.reduced:.4g}", self.by_file
        if len(by_file) > 1:
            worst = max(by_file, key=by_file.__getitem__)
            text += f"; by file {min(by_file.values()):.4g} to {by_file[worst]:.4g} ({worst})"
        by_detector = self.by_detector
        name = max(by_detector, key=lambda x: np.nan_to_num(by_detector[x]).max())
        values = np.nan_to_num(by_detector[name])
        plane, detector = np.unravel_index(values.argmax(), values.shape)
        where = f" of plane {plane}" * (len(values) > 1) + f" in {name}" * (len(by_file) > 1)
        return f"{text}; by detector up to {values.max():.4g} (detector {detector}{where})"

    def __add__(self, other: "ChiSquared") -> "ChiSquared":
        """For two parts of the same files."""
        pairs = (
            (self.sums, other.sums),
            (self.freedom, other.freedom),
            (self.samples, other.samples),
        )
        sums, freedom, samples = (list(map(np.add, *pair)) for pair in pairs)
        return ChiSquared(self.files, sums, freedom, samples, self.model_error)


def measure_chi_squared(
    dataset: Dataset,
    systems: Sequence[MapEquations],
    skies: Sequence[Tensor],
    data: Data,
    look: Callable | None = None,
) -> list[list[ChiSquared]]:
    """For each system of the dataset's chunks and each of its batch of skies, in one reading.

    `look` sees the first system's residuals, as in `MapTerm.chi_squared`.
    """

    def measure(place: int, term: MapTerm, values: Tensor) -> NDArray:
        """Rows of the valid samples, their weight, and each member's χ²."""
        system, rows = systems[place], term.rows
        own = system.part_for(term, skies[place])
        sums = term.chi_squared(
            own, values, system.precision or torch.float32, None if place else look
        )
        weight = term.valid_by_detector * rows.strength * (rows.gain / system.gain) ** 2
        return np.array([term.valid_by_detector, weight, *sums])

    own: dict[tuple[int, int], Any] = {}
    for number, place, found in visit(systems, data, measure):
        key = place, dataset.chunks[number].member
        own[key] = own.get(key, 0) + found
    parts, results = dataset.ranks.gather(own), []
    for place, (system, batch) in enumerate(zip(systems, skies, strict=True)):
        tables = [
            sum((x.get((place, n), 0) for x in parts), np.zeros((2 + len(batch), *m.tod_shape[:2])))
            for n, m in enumerate(dataset.members)
        ]
        results.append(_with_freedom(tables, system, [member.name for member in dataset.members]))
    return results


def _with_freedom(
    tables: list[NDArray], system: MapEquations, names: list[str]
) -> list[ChiSquared]:
    weight = np.sum([table[1].sum(1) for table in tables], 0)
    groups = np.arange(len(weight)) % system.groups
    unknowns = (system.unknowns / np.bincount(groups, weight).clip(1e-300)[: system.groups])[groups]
    samples = [table[0] for table in tables]
    freedom = [(table[0] - unknowns[:, None] * table[1]).clip(0) for table in tables]
    members = range(2, len(tables[0]))
    return [ChiSquared(names, [x[member] for x in tables], freedom, samples) for member in members]
