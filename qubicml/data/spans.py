"""Cutting observations into spans that fit the memory, and dividing those between ranks."""

from collections.abc import Sequence
from itertools import pairwise
from math import ceil, gcd
from typing import Literal, NamedTuple

import numpy as np

from qubicml.data.member import Member, Outline
from qubicml.memory import GIB, Needs, available
from qubicml.ranks import tasks_on_this_machine

LEAST_SAMPLES = 64
DEFAULT_SPARE = 2 * GIB  # for the samples, if no limit is given and they do not all fit
WHOLE_SHARE = 0.5  # of the machine's memory, up to which a job is held whole by default

#: Wherever it suits; never within an observation; or to keep only as much of its start as fits.
Cutting = Literal["any", "none", "start"]


class Span(NamedTuple):
    """The samples from `start` up to `stop`. Those from `first` only warm up the bolometers."""

    first: int
    start: int
    stop: int


class Plan(NamedTuple):
    """Each chunk as its member's number, its span and its rank; and whether all stay in memory."""

    chunks: list[tuple[int, Span, int]]
    resident: bool


def plan(
    members: Sequence[Member],
    outlines: Sequence[Outline],
    memory_gib: float | None,
    ranks: int,
    cutting: Cutting = "any",
    batch: int = 1,
) -> Plan:
    """For `batch` sets of timelines at once."""
    needs = [x.needs.for_batch(batch, m.tod_shape) for x, m in zip(outlines, members, strict=True)]
    fixed = max(one.fixed for one in needs)
    needs = [Needs(fixed, one.per_sample) for one in needs]
    total = sum(one.per_sample * m.samples for one, m in zip(needs, members, strict=True))
    # Spans are as good as the whole with white noise. Otherwise a scan is cut only if it must be.
    unbroken = [cutting != "any" or not m.noise or m.noise.correlated for m in members]
    limit: float = available(tasks_on_this_machine())
    limit = limit if memory_gib is None else min(memory_gib * GIB, limit)
    if memory_gib is None and not all(m.in_memory for m in members):
        longest = [
            one.total(_longest_scan(outline, member) if cutting == "any" else member.samples)
            for one, outline, member, keep in zip(needs, outlines, members, unbroken, strict=True)
            if keep
        ]
        usual = WHOLE_SHARE * limit if fixed + total / ranks <= WHOLE_SHARE * limit else 0
        limit = min(max(1.01 * usual, fixed + DEFAULT_SPARE, *longest), limit)

    pieces = []
    multiple = ranks // gcd(ranks, len(members)) if len(members) < 4 * ranks else 1
    for number, (member, outline, own) in enumerate(zip(members, outlines, needs, strict=True)):
        least = member.samples if cutting == "none" else 2 * outline.warm_up + LEAST_SAMPLES
        most = own.samples_within(limit, min(least, member.samples))
        if cutting == "any":
            spans = cut(outline, member.samples, most, multiple, unbroken[number])
        else:
            spans = [Span(0, 0, min(most, member.samples))]
        pieces += [(number, span, (span.stop - span.first) * own.per_sample) for span in spans]
    loads, chunks = [0.0] * ranks, []
    for number, span, size in pieces:
        rank = loads.index(min(loads))
        loads[rank] += size
        chunks.append((number, span, rank))
    return Plan(chunks, fixed + max(loads) <= limit)


def _longest_scan(outline: Outline, member: Member) -> int:
    return int(np.diff([*outline.scan_starts, member.samples]).max()) + 1


def cut(outline: Outline, samples: int, most: int, multiple: int, keep_scans: bool) -> list[Span]:
    """Spans of at most `most` samples, equal and as many as a multiple of `multiple`.

    With `keep_scans`, only a scan that is too long by itself is cut.
    """
    starts, longest = outline.scan_starts, max(most - outline.warm_up, 1)
    if multiple == 1 and samples <= most:
        edges = [0, samples]
    elif keep_scans:
        edges, wanted = [0], min(longest, ceil(samples / multiple))
        for start, stop in pairwise([*starts, samples]):
            if stop - edges[-1] > wanted and start > edges[-1]:
                edges.append(start)
            if stop - start > most:
                edges += _equal(start, stop, ceil((stop - start) / longest))[1:]
        edges = sorted({*edges, samples})
    else:
        edges = _equal(0, samples, multiple * ceil(samples / (multiple * longest)))
    return [
        Span(int(max(start - outline.warm_up, starts[starts <= start][-1])), int(start), int(stop))
        for start, stop in pairwise(edges)
    ]


def _equal(start: int, stop: int, count: int) -> list[int]:
    return sorted({start + (stop - start) * place // count for place in range(count + 1)})
