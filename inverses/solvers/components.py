"""The map-making equation of components, which a mixing spreads over all the channels."""

from collections.abc import Mapping
from copy import copy
from functools import cached_property
from typing import Self

import torch
from numpy.typing import NDArray
from torch import Tensor

from inverses.solvers.channels import Channels
from inverses.solvers.map_equations import MapEquations
from inverses.solvers.pixel_blocks import damped, inverse_root, map_sizes
from inverses.solvers.terms import Chunks
from inverses.solvers.two_level import TwoLevel
from inverses.solvers.zero_level import ZeroLevel
from operators.instrument.mixing import BeamModes, Mixing

# Pixels with more than this many times the usual variance hold modes that no solve reaches.
TRUSTED_VARIANCE = 100
# Those modes turn with the spectra, so a preconditioner adds this share to their blocks' diagonals.
UNTRUSTED_DAMPING = 0.003


class ComponentEquations(MapEquations):
    """A = Kᵀ N K, where K = `mixing` · `fields` gives the channels' skies and N weighs them.

    The blocks, the coverage and so the preconditioner come from `chunks`, whose chains start from
    the components, with the spectra of the first `mixing` and no beams.

    Args:
        filters: the modes of the beams, from which `fields` is made. They act on `trusted` pixels
            alone, since they would carry the arbitrary values of the others across the sky.
        stored: the blocks of `chunks`.
    """

    def __init__(
        self,
        chunks: Chunks,
        channels: Channels,
        filters: NDArray,
        mixing: Mixing,
        stored: Mapping[str, Tensor],
    ) -> None:
        super().__init__(chunks, None, None, torch.float32, channels.space.pixels, stored)
        self.channels, self.filters, self.mixing = channels, filters, mixing
        count, stokes, _ = self.space.shape
        spectra = mixing.matrix[0, channels.space.shape[0] :, :count]
        known = torch.einsum("ka,kb,ksp->pabs", spectra, spectra, channels.external.weights)
        known = torch.diag_embed(known).transpose(2, 3).reshape(-1, count * stokes, count * stokes)
        self.blocks = self.data_blocks + known
        self.degrees_of_freedom += int(channels.external.weights.count_nonzero())

    def with_model(self, channels: Channels, mixing: Mixing) -> Self:
        """For other gains and spectra, which must be near enough to share the set-up."""
        self.fields, self._zero_level  # noqa: B018  (found once for both)
        other = copy(self)
        other.channels, other.mixing = channels, mixing
        return other

    def skies(self, components: Tensor) -> Tensor:
        """K x, in float32."""
        return self.mixing(self.fields(components.float()))

    def gathered(self, skies: Tensor) -> Tensor:
        """Kᵀ s, in float64."""
        return self.fields.adjoint(self.mixing.adjoint(skies).float()).double()

    def _normal(self, components: Tensor) -> Tensor:
        return self.gathered(self.channels.weigh(self.skies(components)))

    @cached_property
    def _zero_level(self) -> ZeroLevel | None:
        return ZeroLevel(self._normal, self.diagonal, self.patch) if self.has_templates else None

    def held_level(self, components: Tensor) -> Tensor | float:
        """The part of A x that holds the zero levels which the data leave free."""
        return self._zero_level(components) if self._zero_level else 0.0

    def __call__(self, values: Tensor, precision: torch.dtype | None = None) -> Tensor:
        return self._normal(values) + self.held_level(values)

    @cached_property
    def variances(self) -> Tensor:
        """Of each value if all other pixels were known, and infinite where nothing is."""
        variances = self.from_pixels(self.root.square().sum(-1))
        return variances.where(variances > 0, torch.inf)

    @cached_property
    def trusted(self) -> Tensor:
        """The pixels in which every value is well measured."""
        usual = self.variances[..., self.patch.all(0)].median(-1, keepdim=True).values
        return (self.variances < TRUSTED_VARIANCE * usual).flatten(0, 1).all(0)

    @cached_property
    def fields(self) -> BeamModes:
        return BeamModes(self.space, self.filters, self.trusted.numpy())

    def steadied(self, preconditioner: TwoLevel) -> TwoLevel:
        """Their preconditioner, changed so that it still serves when the spectra have moved."""
        stokes = len(self.space.stokes)
        sizes = map_sizes(self.blocks, stokes) * ~self.trusted[:, None]
        root = inverse_root(self.blocks + torch.diag_embed(UNTRUSTED_DAMPING * sizes), stokes)
        changes = {
            "block_inverses": root @ root.mT * self.gain**2,
            "transport": root @ self.root.mT @ damped(self.blocks, stokes),
        }
        other = copy(self)
        other.stored = preconditioner.state_dict() | changes
        return TwoLevel(other)
