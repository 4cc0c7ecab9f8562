"""What a solve returns."""

from collections.abc import Callable
from dataclasses import dataclass, field
from enum import StrEnum

from torch import Tensor

ASTRAY = 10


class Status(StrEnum):
    """How a solve ended. Its value is the text that a map's header gives as `STATUS`."""

    CONVERGED = "converged"
    MAX_PASSES = "reached the limit on passes"
    MAX_STEPS = "reached the limit on the steps of its fit"
    STALLED = "stalled in rounding errors"
    UNCHECKED = "not checked"
    MISFIT = "does not fit its timelines"


class ConvergenceError(ArithmeticError):
    """A solve that did not reach its accuracy."""


@dataclass
class Solution:
    """The unknowns, with the passes over the samples that they took and the residual after each.

    If a map filter has shrunk `sky`, then `unfiltered` is what the solve gave.
    """

    sky: Tensor
    status: Status
    passes: int
    history: list[float] = field(default_factory=list)
    unfiltered: Tensor | None = None

    @property
    def failed(self) -> bool:
        return self.status not in (Status.CONVERGED, Status.UNCHECKED)

    @property
    def astray(self) -> bool:
        """Whether rounding has driven the latest residual far above the least."""
        return self.history[-1] > ASTRAY * min(self.history)

    def __str__(self) -> str:
        residual = f", residual {min(self.history):.1e}" if self.history else ""
        return f"{self.status} after {self.passes} passes{residual}"


#: Called with the solution so far, after each step.
Callback = Callable[[Solution], None]
