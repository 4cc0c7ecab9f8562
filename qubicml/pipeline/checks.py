"""What timelines must pass, beyond χ², before a run takes r from them."""

from typing import Any

import torch
from torch import Tensor

from inverses.solvers.normal import reader
from qubicml.mapmaking.gains import measure_gains
from qubicml.mapmaking.map_maker import MapMaker
from qubicml.spectra.likelihood import Likelihood
from qubicml.spectra.polarisation import Polarisation

# Errors in the gains are taken as real from so many standard deviations.
SIGNIFICANT = 5
# By how many of its σ they may move r: with a warning, and at all.
DOUBTFUL_SHIFT, GREATEST_SHIFT = 0.3, 1.0
ADVICE = 'measure them, with fit = ["gain:detector"] in [run]'


@torch.no_grad()
def check_timelines(maker: MapMaker, sky: Tensor, polarisation: Polarisation) -> dict[str, Any]:
    """The figures of each check, with the `failures` and `doubts` in words.

    `sky` is the maker's solution. Errors in the gains hardly raise χ², since the sky is a small
    part of each sample, yet turn I into Q and U. So they are measured, and r is found again without
    their effect.
    """
    dataset, equations, failures, doubts = maker.dataset, maker.equations, list[str](), list[str]()
    gains, shift = measure_gains(dataset, equations, sky), 0.0
    if gains.significance > SIGNIFICANT:
        signal = reader(equations.observed(sky), equations.chunks)

        def from_gains(number: int) -> Tensor:
            seen, errors = signal(number), gains.errors[dataset.chunks[number].member]
            return seen * torch.from_numpy(errors).to(seen.dtype).reshape(*seen.shape[:-1], 1)

        given, right = (
            Likelihood(powers, polarisation.settings.likelihood).fit().r
            for powers in (polarisation.powers, *polarisation.powers_without([from_gains]))
        )
        shift = abs(given.value - right.value) / right.sigma
        found = (
            f"the detectors' gains are off by {gains.scatter:.1%}, which moves r by {shift:.1f} σ"
        )
        if shift > DOUBTFUL_SHIFT:
            (failures if shift > GREATEST_SHIFT else doubts).append(f"{found}: {ADVICE}")

    nulls = polarisation.null_tests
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
        "noise_factors": polarisation.noise_factors.tolist(),
        "failures": failures,
        "doubts": doubts,
    }
