"""Observations that hold the same samples, in whole or in part.

Equal times do not show that, since simulations often share a date. So where one observation starts
within another, their readings are compared.
"""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from qubicml.data.member import Member, Outline
from qubicml.errors import InputError

# Samples are compared around these, of which the second serves if the start is flagged.
MARKS = 0, 1024
REACH = 16  # samples on either side


def require_no_overlap(members: Sequence[Member], outlines: Sequence[Outline]) -> None:
    if len(members) < 2:
        return
    starts, holders = [outline.unix_times for outline in outlines], defaultdict(list)
    marks = np.unique(
        [
            times[0] + min(mark, member.samples // 2) * outline.period
            for member, outline, times in zip(members, outlines, starts, strict=True)
            for mark in MARKS
        ]
    )
    for member, outline, times in zip(members, outlines, starts, strict=True):
        stops = [*outline.scan_starts[1:], member.samples]
        for time, start, stop in zip(times, outline.scan_starts, stops, strict=True):
            samples = start + ((marks - time) / outline.period).round()
            for mark in np.flatnonzero((samples >= start) & (samples < stop)):
                holders[mark].append((member, int(samples[mark])))
    for held in (held for held in holders.values() if len(held) > 1):
        seen: dict[tuple[int, int], Member] = {}
        for member, sample in held:
            first = max(sample - REACH, 0)
            tod = np.nan_to_num(member.read(first, min(sample + REACH, member.samples))[0])
            readings = enumerate(np.moveaxis(tod, -1, 0), first - sample)
            for key in ((place, hash(x.tobytes())) for place, x in readings if x.any()):
                if (twin := seen.setdefault(key, member)) is not member:
                    raise InputError(
                        f"{member.name} holds some of the same timelines as {twin.name}, whose "
                        "noise would then count as independent"
                    )
