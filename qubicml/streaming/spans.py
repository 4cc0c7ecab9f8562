"""Cutting a scan into parts that are worked on one at a time."""

from itertools import pairwise
from math import ceil, log
from typing import NamedTuple

import numpy as np

from operators.backends.cpu.runs import RUN_BLOCK
from qubicml.instrument.acquisition import Acquisition
from qubicml.memory import GIB, available

FORGOTTEN = 1e-9  # the share of an earlier sample that a bolometer may be taken to have lost
LEAST_SAMPLES = 64
DEFAULT_SPARE = 2 * GIB  # for the samples, if no limit is given and they do not all fit
RUNS_MARGIN = 1.5  # on the size of a scan's merged runs, as judged from its start
WHOLE_SHARE = 0.25  # of the machine's memory, up to which a job is held whole by default


class Span(NamedTuple):
    """The samples from `start` up to `stop`. Those from `first` only warm up the bolometers."""

    first: int
    start: int
    stop: int


def fits_whole(acquisition: Acquisition, share: float = WHOLE_SHARE) -> bool:
    return acquisition.needs.total(len(acquisition.pointing)) <= share * available()


class Budget(NamedTuple):
    """The most samples that one rank may hold, and the bytes left to keep parts' pixels in."""

    samples: int
    room: float


def budget_for(acquisition: Acquisition, memory_gib: float | None, ranks: int) -> Budget:
    needs, share = acquisition.needs, ceil(len(acquisition.pointing) / ranks) + _memory(acquisition)
    least = min(2 * _memory(acquisition) + LEAST_SAMPLES, share)
    limit = WHOLE_SHARE * available() if memory_gib is None else min(memory_gib * GIB, available())
    if needs.total(share) <= limit:
        return Budget(needs.samples_within(limit, least), 0)
    if memory_gib is None:
        limit = min(needs.total(least) + DEFAULT_SPARE, available())
    most = needs.samples_within(limit, least)
    runs = acquisition.part(0, min(most, RUN_BLOCK)).table.runs
    wanted = RUNS_MARGIN * sum(x.nbytes for x in runs or ()) * share / min(most, RUN_BLOCK)
    room = min(wanted, (limit - needs.total(least)) / 2)
    return Budget(needs.samples_within(limit - room, least), room)


def _memory(acquisition: Acquisition) -> int:
    """The samples that the slowest bolometer remembers."""
    return int(-log(FORGOTTEN) * acquisition.constants["tau"].max() / acquisition.pointing.period)


def cut(acquisition: Acquisition, most: int, ranks: int, keep_scans: bool = False) -> list[Span]:
    """Spans of at most `most` samples, equal and as many as a multiple of `ranks`.

    With `keep_scans`, only a scan that is too long by itself is cut.
    """
    samples, memory = len(acquisition.pointing), _memory(acquisition)
    starts, longest = np.array(acquisition.pointing.scan_starts), max(most - memory, 1)
    if keep_scans:
        edges, wanted = [0], min(longest, ceil(samples / ranks))
        for start, stop in pairwise([*starts, samples]):
            if stop - edges[-1] > wanted and start > edges[-1]:
                edges.append(start)
            if stop - start > most:
                edges += _equal(start, stop, ceil((stop - start) / longest))[1:]
        edges = sorted({*edges, samples})
    else:
        edges = _equal(0, samples, ranks * ceil(samples / (ranks * longest)))
    return [
        Span(int(max(start - memory, starts[starts <= start][-1])), int(start), int(stop))
        for start, stop in pairwise(edges)
    ]


def _equal(start: int, stop: int, count: int) -> list[int]:
    return sorted({start + (stop - start) * place // count for place in range(count + 1)})
