"""Observing a sky in chunks, straight into a file."""

from collections.abc import Iterator
from os import PathLike
from typing import Any

from numpy.typing import NDArray

from qubicml.atmosphere.emission import emission_timelines
from qubicml.data.faults import Faults
from qubicml.data.member import Member, Outline
from qubicml.data.noise import NoiseModel, share_of_survey, stated_noise
from qubicml.data.observation import Observation
from qubicml.data.observation_file import creating_observation
from qubicml.data.simulation import (
    model_of_simulation,
    noise_seed,
    signal_and_source,
    sub_band_skies,
)
from qubicml.data.spans import Span, plan
from qubicml.instrument.acquisition import Acquisition
from qubicml.memory import GIB, available
from qubicml.ranks import Ranks, tasks_on_this_machine, world

DEFAULT_SHARE = 0.1  # of the machine's memory, for the samples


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
    claimed: Acquisition | None = None,
) -> Acquisition:
    """Write what `observe` gives, within `memory_gib` on each rank. Returns the model stored.

    Under MPI, call it on all ranks. The first one's scan and sky are used, and it alone writes.
    The file states the instrument that is `claimed`, if that is not the true one.
    """
    ranks = world()
    given = None if ranks.rank else sub_band_skies(acquisition.truth, sky, presmoothed)
    pointing, skies = ranks.from_leader((acquisition.pointing, given))
    acquisition = acquisition.with_pointing(pointing) if ranks.rank else acquisition
    noise = NoiseModel.of(acquisition)
    truth = acquisition.truth
    spans = ranks.on_leader(lambda: _spans(truth, noise, memory_gib, ranks.size))
    seed = ranks.on_leader(lambda: noise_seed(acquisition, noiseless, seed))
    parts = _signals(truth, skies, spans, ranks, seed)
    model = model_of_simulation(claimed or acquisition, sky, presmoothed)
    if ranks.rank:
        list(parts)
    else:
        about = model, stated_noise(acquisition), None, seed
        with creating_observation(path, *about, "f4", overwrite) as tod:
            for span, values in parts:
                tod[..., span.start : span.stop] = values
            # A detector's drifts are drawn over whole scans, so the noise goes by detectors.
            most = max(span.stop - span.first for span in spans)
            rows = max(most * tod.shape[1] // tod.shape[2], 1)
            if seed is not None:
                faults = Faults(acquisition, seed)
                for (plane, own), values in noise.blocks(acquisition, seed, rows):
                    tod[plane, own] = faults.spoil(tod[plane, own] + values, plane, own.start)
    ranks.from_leader(None)  # no rank goes on before the file is whole
    return model


def _spans(
    acquisition: Acquisition, noise: NoiseModel, memory_gib: float | None, ranks: int
) -> list[Span]:
    member = Member.of(Observation.of_scan(acquisition, noise=noise.white()), "the scan")
    outline = Outline.of(member)._replace(needs=acquisition.needs)  # with the whole pointing
    limit = (outline.needs.fixed + DEFAULT_SHARE * available(tasks_on_this_machine())) / GIB
    limit = limit if memory_gib is None else memory_gib
    return [span for _, span, _ in plan([member], [outline], limit, ranks).chunks]


def _signals(
    acquisition: Acquisition, skies: Any, spans: list[Span], ranks: Ranks, seed: int | None
) -> Iterator[tuple[Span, NDArray]]:
    """Each span's timelines on the leader, as the ranks make them side by side."""
    for first in range(0, len(spans), ranks.size):
        made = []
        for span in spans[first + ranks.rank :][:1]:
            values = signal_and_source(part := acquisition.part(span.first, span.stop), skies)
            if seed is not None and part.settings.atmosphere.emits:
                values += emission_timelines(part, seed, share_of_survey(acquisition))
            made.append((span, values[..., span.start - span.first :]))
        for own in ranks.to_leader(made):
            yield from own
