"""Observing a sky in parts, straight into a file."""

from collections.abc import Iterator
from os import PathLike
from typing import Any

from numpy.typing import NDArray

from qubicml.data.noise import NoiseModel
from qubicml.data.observation_file import creating_observation
from qubicml.data.simulation import noise_seed, signal, sub_band_skies
from qubicml.instrument.acquisition import Acquisition
from qubicml.ranks import Ranks, world
from qubicml.streaming.spans import Span, budget_for, cut


def observe_to_file(
    path: str | PathLike,
    acquisition: Acquisition,
    sky: Any,
    noiseless: bool = False,
    presmoothed: bool = False,
    seed: int | None = None,
    *,
    memory_gib: float | None = None,
    overwrite: bool = False,
) -> None:
    """Write what `observe` gives, within `memory_gib` on each rank.

    Under MPI, call it on all ranks. The first one's scan and sky are used, and it alone writes.
    """
    ranks = world()
    given = None if ranks.rank else sub_band_skies(acquisition, sky, presmoothed)
    most = budget_for(acquisition, memory_gib, ranks.size).samples
    pointing, skies, most = ranks.from_leader((acquisition.pointing, given, most))
    acquisition = Acquisition(acquisition.settings, pointing, acquisition.instrument.hardware)
    parts = _signals(acquisition, skies, cut(acquisition, most, ranks.size), ranks)
    if ranks.rank:
        list(parts)
    else:
        noise, seed = NoiseModel.of(acquisition), noise_seed(acquisition, noiseless, seed)
        stated = None if acquisition.settings.noise.estimate else noise
        with creating_observation(path, acquisition, stated, None, seed, "f4", overwrite) as tod:
            for span, values in parts:
                tod[..., span.start : span.stop] = values
            # A detector's drifts are drawn over whole scans, so the noise goes by detectors.
            rows = max(most * tod.shape[1] // tod.shape[2], 1)
            for place, values in noise.blocks(acquisition, seed, rows) if seed is not None else ():
                tod[place] += values
    ranks.from_leader(None)  # no rank goes on before the file is whole


def _signals(
    acquisition: Acquisition, skies: Any, spans: list[Span], ranks: Ranks
) -> Iterator[tuple[Span, NDArray]]:
    """Each span's timelines on the leader, as the ranks make them side by side."""
    for first in range(0, len(spans), ranks.size):
        made = []
        for span in spans[first + ranks.rank :][:1]:
            values = signal(acquisition.part(span.first, span.stop), skies)
            made.append((span, values[..., span.start - span.first :]))
        for own in ranks.gather(made):
            yield from own
