"""Faults and noise, from what a map leaves of the timelines, in turns with the map itself.

A gross fault spoils the first map, and so every detector's residual. Each round therefore searches
the timelines as they came, under the map that the last round's repairs gave, until nothing changes.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from typing import NamedTuple, cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from inverses.solvers.conjugate_gradient import dot
from inverses.solvers.map_equations import MapEquations
from inverses.solvers.monopole import solve_about_monopole
from inverses.solvers.stopping import Stopping
from inverses.unmixing import UnbiasedUnmixing
from operators.core.base import Operator
from qubicml.data.chunk import Chunk
from qubicml.data.chunk_cleaning import ChunkCleaning, Stage
from qubicml.data.dataset import Dataset
from qubicml.data.member import Member, Source
from qubicml.data.noise import NoiseModel
from qubicml.data.noise_estimation import fit_noise, rough_noise
from qubicml.data.observation import Observation
from qubicml.data.repairs import ScanRepair
from qubicml.data.scan_cleaning import Signals
from qubicml.errors import InputError, reading
from qubicml.mapmaking.cuts import Cuts
from qubicml.mapmaking.equations import Chain, chain_of, map_equations
from qubicml.mapmaking.trial_skies import TrialSkies

MOST_ROUNDS = 10
ROUGH_ROUNDS = 7  # at most, after which every round is of the final stage
ROUND_PASSES = 80  # the sky need not be converged to be taken out
# The prior's σ is first widened by this, and again while χ² shows its weight to be over 4 times
# what the true noise would give it.
FIRST_SLACK, ENOUGH_SLACK = 8.0, 1 / 4
LEAST_FREEDOM = 1e-3
SETTLED = 0.05  # the relative change in the repairs, or in the residual, that ends the rounds


class FirstMap(NamedTuple):
    equations: MapEquations
    sky: Tensor


class Explanation(NamedTuple):
    """What a model gives for each chunk, and its degrees of freedom over its samples."""

    signals: Callable[[Chunk], Signals]
    freedom: float


def estimate_noise(observation: Observation) -> NoiseModel:
    """Whatever the observation states."""
    return cast(NoiseModel, with_estimated_noise(Dataset(observation).with_noise([None])).noise[0])


def with_estimated_noise(dataset: Dataset, chain: Chain = None) -> Dataset:
    """The dataset with a model for each observation that states none, for which it is `cleaned`."""
    return dataset if all(dataset.noise) else cleaned(dataset, chain)


def clean(sources: Dataset | Source | Iterable[Source]) -> tuple[Dataset, Cuts]:
    """Search the timelines for faults, and estimate their noise where it is not stated.

    Each of the dataset's `chunks` then has the cleaned timelines as `read()`, those that came as
    `samples.timelines()`, the mask of what is kept as `valid`, and its `noise`.
    """
    dataset = cleaned(Dataset.of(sources))
    return dataset, Cuts.without_map(dataset)


@torch.no_grad()
def cleaned(dataset: Dataset, chain: Chain = None, first: FirstMap | None = None) -> Dataset:
    """The dataset with its repairs, and with its noise where that is not stated.

    Its chunks then read the repaired timelines, and its weights leave out what is cut. `first` is
    a map of the dataset as it is, if there is one already.
    """
    if not dataset.noisy or (all(dataset.noise) and not dataset.cleans):
        return dataset

    def explain(current: Dataset) -> Explanation:
        opening = None in current.repairs
        rough = opening and not all(dataset.noise) and bool(dataset.acquisition.sky_basis)
        equations, sky = first if first and opening else _solve(current, chain, rough)
        freedom = equations.residual_freedom
        if not all(dataset.noise) and freedom < equations.valid_samples / 2:
            raise InputError(
                "the scan has too few samples for each pixel to estimate the noise from"
            )
        skies = TrialSkies(equations, sky, dataset.acquisition, after_cuts=any(current.repairs))
        return Explanation(
            lambda chunk: skies.signals(
                chain_of(chunk, chain)[0] @ equations.chain_embedding, chunk
            ),
            freedom / equations.valid_samples,
        )

    # A chain that is already built cannot be made as smooth as an atmosphere calls for.
    fixed = isinstance(chain, Operator) and dataset.acquisition.settings.sky.continuous
    return in_rounds(dataset, explain, seek_layers=not fixed)


def in_rounds(
    dataset: Dataset, explain: Callable[[Dataset], Explanation], seek_layers: bool = False
) -> Dataset:
    """`cleaned`, for any model that `explain` fits to the dataset with each round's repairs."""
    stated, count, stage = dataset.noise, len(dataset), Stage.FIRST
    # With no noise stated, a dataset is cut between its scans if it can be.
    raw = dataset.with_noise([None] * count).with_repairs([None] * count)
    current = raw.with_noise(_rough_noise(raw, stated))
    for number in range(MOST_ROUNDS):
        earlier, examine = (
            current,
            partial(_examined, raw, stated, current, explain(current), seek_layers),
        )
        stage = Stage.FINAL if number >= ROUGH_ROUNDS else stage
        current = examine(stage)
        if stage is Stage.ROUGH and _settled(earlier, current):
            stage = Stage.FINAL
            current = examine(stage)
        if _settled(earlier, current):
            break
        stage = max(stage, Stage.ROUGH)
    return current


def _solve(dataset: Dataset, chain: Chain, rough: bool) -> FirstMap:
    """`rough` noise holds the sky's signal too. Beside it, the prior on the sky's detail and slopes
    would leave them in the residual, to be taken for faults. So that prior is widened to match.
    """
    slack = FIRST_SLACK if rough else 1.0
    while True:
        equations = map_equations(dataset, chain=chain, slack=slack)
        solve = UnbiasedUnmixing(equations, Stopping(max_passes=ROUND_PASSES)).solve
        side = equations.back_project(dataset.read)
        sky = solve_about_monopole(equations, solve, dataset.read, side)[0].sky
        left = (
            float(cast(NDArray, side.power)) - dot(sky, side.projected)
        ) / equations.valid_samples
        if not rough or left * slack**2 > ENOUGH_SLACK or slack >= FIRST_SLACK**3:
            return FirstMap(equations, sky)
        slack *= FIRST_SLACK


def _with_weight(dataset: Dataset) -> Iterator[Chunk]:
    return (chunk for chunk in dataset.chunks if chunk.whole_mask.any())


def _rough_noise(raw: Dataset, stated: list[NoiseModel | None]) -> list[NoiseModel | None]:
    def own() -> dict[int, NoiseModel]:
        found = {}
        for chunk in _with_weight(raw):
            if stated[chunk.member] is None and chunk.member not in found:
                tod = chunk.read().numpy().reshape(chunk.tod_shape)
                found[chunk.member] = rough_noise(tod, chunk.whole_mask)
        return found

    raw.chunks  # noqa: B018  (all ranks survey together, before any works alone)
    found = {number: model for part in raw.ranks.each(own)[::-1] for number, model in part.items()}
    return [found.get(number, model) for number, model in enumerate(stated)]


def _examined(
    raw: Dataset,
    stated: list[NoiseModel | None],
    earlier: Dataset,
    explanation: Explanation,
    seek_layers: bool,
    stage: Stage,
) -> Dataset:
    """With the repairs and the noise that the residual of a model of `earlier` calls for."""
    cleans, absorbed = raw.cleans, max(explanation.freedom, LEAST_FREEDOM) ** -0.5

    def examine(chunk: Chunk) -> tuple[NoiseModel, list[ScanRepair]]:
        signals, known = explanation.signals(chunk), stated[chunk.member]
        if cleans:
            level = np.median([x.level for x in earlier.repairs[chunk.member] or ()] or 0.0)
            air = seek_layers and stage is Stage.FINAL
            found = ChunkCleaning(chunk, signals, known, absorbed, stage, float(level), air)
            return found.noise, found.repairs
        residual = (chunk.read().numpy().reshape(chunk.tod_shape) - signals.whole) * absorbed
        return known or fit_noise(residual, chunk.whole_mask, chunk.geometry.bare()), []

    def own() -> list[tuple]:
        found = []
        for chunk in _with_weight(raw):
            with reading(chunk.source.name, "timelines with noise"):
                found.append((chunk.member, chunk.span.start, *examine(chunk)))
        return found

    noise, repairs = list(stated), [list[ScanRepair]() for _ in stated]
    parts = (found for part in raw.ranks.each(own) for found in part)
    for number, _, model, scans in sorted(parts, key=lambda found: found[:2]):
        noise[number] = noise[number] or model
        repairs[number] += [
            replace(x, noise=None) if x.noise == noise[number] else x for x in scans
        ]
    needed = [tuple(scans) if any(x.needed for x in scans) else () for scans in repairs]
    return raw.with_noise(noise).with_repairs(needed)


def _settled(earlier: Dataset, later: Dataset) -> bool:
    """Whether a map with the later weights would leave about the same residual."""

    def summary(member: Member) -> NDArray:
        scans, noise = member.repairs or (), cast(NoiseModel, member.noise)
        return np.array(
            [
                sum(len(scan.templates) for scan in scans),
                sum(scan.level for scan in scans),
                sum(len(scan.cuts) for scan in scans),
                noise.correlated,
                sum(len(scan.layers) for scan in scans),
            ]
        )

    before, after = (np.transpose(list(map(summary, x.members))) for x in (earlier, later))
    steady = np.abs(after - before) <= SETTLED * before
    # Events near the threshold come and go, so a few more or fewer are no reason to go on.
    steady[2] |= (before[1] > 0) & (np.abs(after[2] - before[2]) <= 3 * before[2] ** 0.5)
    return bool(steady.all())
