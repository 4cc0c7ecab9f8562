"""What maps must pass, beyond χ², before a run takes r from them."""

from collections.abc import Callable
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

from qubicml.mapmaking.gains import measure_gains
from qubicml.spectra.analysis import Analysis
from qubicml.spectra.instrument import InstrumentSource
from qubicml.spectra.null_test import null_tests

# Errors in the gains are taken as real from so many standard deviations.
SIGNIFICANT = 5
# By how many of its σ they may move r: with a warning, and at all.
DOUBTFUL_SHIFT, GREATEST_SHIFT = 0.3, 1.0
ADVICE = 'measure them, with fit = ["gain:detector"] in [run]'


@torch.no_grad()
def check_maps(
    instrument: InstrumentSource,
    analysis: Analysis,
    halves: NDArray,
    joined: Callable[[NDArray], NDArray],
) -> dict[str, Any]:
    """The figures of each check, with the `failures` and `doubts` in words.

    `halves` are the instrument's maps of two splits, and `joined` adds the external bands to such
    maps. Errors in the gains hardly raise χ², since the sky is a small part of each sample,
    yet turn I into Q and U. So they are measured, and r is found again without their effect.
    """
    maker, failures, doubts = instrument.maker, list[str](), list[str]()
    dataset, equations = maker.dataset, maker.equations
    sky = maker.solve(dataset.read)[0].sky
    gains, shift = measure_gains(dataset, equations, sky), 0.0
    if gains.significance > SIGNIFICANT:
        signal = equations.observed(sky)

        def from_gains(number: int) -> Tensor:
            seen = signal(number) if callable(signal) else signal
            errors = torch.from_numpy(gains.errors[dataset.chunks[number].member])
            return seen * errors.to(seen.dtype).reshape(*seen.shape[:-1], 1)

        mended = instrument.reconstruct_halves(lambda n: dataset.read(n) - from_gains(n))
        given, right = (
            analysis.tensor_ratio(analysis.measure(joined(x))) for x in (halves, mended)
        )
        shift = abs(given.value - right.value) / right.sigma
        found = (
            f"the detectors' gains are off by {gains.scatter:.1%}, which moves r by {shift:.1f} σ"
        )
        if shift > DOUBTFUL_SHIFT:
            (failures if shift > GREATEST_SHIFT else doubts).append(f"{found}: {ADVICE}")

    nulls = null_tests(analysis, joined(halves))
    if failed := [name for name, test in nulls.items() if not test.passed]:
        excess = " and ".join(f"{nulls[name].ratio:.3g} in {name}" for name in failed)
        failures.append(
            f"the null test fails: the difference between two halves of the data has {excess} "
            f"times the noise's power, where {nulls[failed[0]].allowed:.3g} is allowed; "
            "`qubicml inspect` and `reconstruct --split` help to find why"
        )
    return {
        "null": {name: test._asdict() | {"allowed": test.allowed} for name, test in nulls.items()},
        "gains": {"scatter": gains.scatter, "significance": gains.significance, "r_shift": shift},
        "failures": failures,
        "doubts": doubts,
    }
