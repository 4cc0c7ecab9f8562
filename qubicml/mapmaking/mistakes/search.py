"""Trying the usual causes of a misfit, and naming the one that fits."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace

import numpy as np

from qubicml.data.member import Member
from qubicml.errors import InputError
from qubicml.mapmaking.cleaning import estimate_noise
from qubicml.mapmaking.goodness import allowed_chi_squared
from qubicml.mapmaking.mistakes.causes import CAUSES
from qubicml.mapmaking.mistakes.excerpt import Excerpt, Trial

# A cause is named if undoing it takes this fraction of χ²'s excess over one, and at least so much.
EXPLAINED, LEAST_FALL = 0.5, 0.03
# The search ends at a cause that leaves this fraction of the excess, and a χ² that is allowed.
UNEXPLAINED = 0.03
# Residuals are white if neighbours, in time and on the focal plane, correlate by less than this.
WHITE = 0.05


@dataclass(frozen=True)
class Diagnosis:
    """What was found on an excerpt of the observation `name`.

    `cause` is a key of `tried`, "noise level" or None, and `explanation` says it in words.
    `chi_squared` is the excerpt's reduced χ² as it came, and `tried` the least for each cause.
    """

    name: str
    chi_squared: float
    cause: str | None = None
    explanation: str = ""
    tried: dict[str, float] = field(default_factory=dict)

    def __str__(self) -> str:
        if self.cause in self.tried:
            return (
                f"likely cause: {self.explanation} (on a part of {self.name}, that takes the "
                f"reduced χ² from {self.chi_squared:.4g} to {self.tried[str(self.cause)]:.4g})"
            )
        return f"likely cause: {self.explanation}" if self.cause else self.explanation


def search(
    member: Member,
    chi_squared: float,
    announce: Callable[[str], None] = lambda cause: None,
    noise_is_bound: bool = False,
) -> Diagnosis:
    """For an observation whose map, with its repairs, has this reduced χ².

    If its `noise_is_bound`, the true noise may be far lower, and so may the χ² of the right model.
    """
    # Repairs that were found under a wrong model can hide its mistake, so they come second.
    found = _search(replace(member, repairs=None), announce, noise_is_bound)
    if member.repairs and found.tried.get(str(found.cause), np.inf) > max(chi_squared, 1):
        return _search(member, announce, noise_is_bound)
    return found


def _search(member: Member, announce: Callable[[str], None], noise_is_bound: bool) -> Diagnosis:
    excerpt = Excerpt.of(member)
    if member.noise is None or not member.noise.sigma.any():
        member = replace(member, noise=estimate_noise(excerpt.observation()))
        excerpt = replace(excerpt, member=member)
    try:
        given = Trial(excerpt.observation())
    except (ValueError, ArithmeticError) as error:
        raise InputError(f"no map can be made of a part of {member.name}: {error}") from error
    excess, allowed = given.chi_squared - 1, allowed_chi_squared(given.freedom)
    best, tried = Diagnosis(member.name, given.chi_squared), dict[str, float]()
    least = given.chi_squared - max(EXPLAINED * excess, LEAST_FALL)
    enough = min(1 + UNEXPLAINED * excess, allowed) if excess > LEAST_FALL else 0
    enough = max(enough, UNEXPLAINED * given.chi_squared) if noise_is_bound else enough
    for cause, attempts in CAUSES.items():
        announce(cause)
        # A change may not suit this instrument, or may leave nothing to make a map of.
        with suppress(ValueError, ArithmeticError):
            for explanation, trial in attempts(excerpt, given):
                tried[cause] = min(trial.chi_squared, tried.get(cause, np.inf))
                if trial.chi_squared < least:
                    least = trial.chi_squared
                    best = replace(best, cause=cause, explanation=explanation)
                    if least < enough:
                        return replace(best, tried=tried)
    return replace(best if best.cause else _unexplained(best, given), tried=tried)


def _unexplained(diagnosis: Diagnosis, given: Trial) -> Diagnosis:
    """Errors of the model, unlike noise, are shared by neighbouring samples or detectors."""
    found = f"a part of {diagnosis.name} has a reduced χ² of {given.chi_squared:.4g}"
    if given.chi_squared < allowed_chi_squared(given.freedom):
        return replace(diagnosis, explanation=f"{found}, so any fault lies in other samples")
    left = np.nan_to_num(given.residuals()).astype(float)
    overlaps = (left[..., 1:] * left[..., :-1]).sum(), (left[:, 1:] * left[:, :-1]).sum()
    if max(overlaps) > WHITE * np.square(left).sum():
        explanation = (
            f"{found}, and none of the usual mistakes explains it: the residuals are correlated, "
            "as from unstated 1/f noise (try --estimate-noise) or too coarse a model of the sky"
        )
        return replace(diagnosis, explanation=explanation)
    explanation = (
        f"the residuals are white noise, {given.chi_squared**0.5:.4g} times what is stated: the "
        "timelines are in another unit than W, or the noise is understated (try --estimate-noise)"
    )
    return replace(diagnosis, cause="noise level", explanation=explanation)
