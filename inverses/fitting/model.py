"""One chunk's model at given parameters, and how well it explains the chunk's timelines."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

from numpy.typing import NDArray
from torch import Tensor

from inverses.fitting.chain import with_parameters
from inverses.fitting.chunks import Measured
from inverses.fitting.jacobian import Jacobian
from inverses.fitting.layout import Layout
from inverses.solvers.continuous import is_continuous, term_of
from inverses.solvers.map_term import MapTerm
from operators.core.base import Operator


class Model:
    """H(θ) in float32, after an `embedding` of the pixels that are solved for, if there is one."""

    def __init__(
        self, measured: Measured, values: Mapping[str, NDArray], embedding: Operator | None = None
    ) -> None:
        self.measured, self.whole_sky = measured, with_parameters(measured.chain, values)
        self.chain = self.whole_sky @ embedding if embedding else self.whole_sky

    def __call__(self, sky: Tensor) -> Tensor:
        return self.chain(sky.float())

    def adjoint(self, timelines: Tensor) -> Tensor:
        return self.chain.adjoint(timelines).double()

    @cached_property
    def term(self) -> MapTerm:
        """Its part in the map-making equation."""
        chain = self.whole_sky if is_continuous(self.whole_sky) else self.chain
        return term_of(chain, self.measured.weights, 1.0, self.measured.within)


@dataclass(frozen=True, eq=False)
class Explained:
    """A chunk's model with a sky."""

    model: Model
    layout: Layout
    sky: Tensor

    @property
    def measured(self) -> Measured:
        return self.model.measured

    @cached_property
    def signal(self) -> Tensor:
        return self.model(self.sky)

    @cached_property
    def residual(self) -> Tensor:
        return self.measured.timelines - self.signal

    @cached_property
    def weighted_residual(self) -> Tensor:
        return self.measured.weights(self.residual)

    @cached_property
    def jacobian(self) -> Jacobian:
        return Jacobian(self.model.chain, self.layout, self.sky.float(), self.signal)
