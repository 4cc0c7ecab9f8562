"""The map-making equation of components, which a mixing spreads over all the channels."""

from copy import copy
from functools import cached_property
from typing import Self

import torch
from ducc0.healpix import Healpix_Base
from numpy.typing import NDArray
from torch import Tensor

from inverses.solvers.channels import Channels
from inverses.solvers.continuous import ContinuousEquations, ContinuousTwoLevel
from inverses.solvers.map_equations import MapEquations
from inverses.solvers.pixel_blocks import damped, inverse_root, map_sizes
from inverses.solvers.two_level import TwoLevel
from operators.core.base import Operator
from operators.instrument.continuous_sky import PixelDetail
from operators.instrument.mixing import BeamModes, Mixing

# Pixels with more than this many times the usual variance hold modes that no solve reaches.
TRUSTED_VARIANCE = 100
# Those modes turn with the spectra, so a preconditioner adds this share to their blocks' diagonals.
UNTRUSTED_DAMPING = 0.003
# Interpolation reaches pixels with almost no weight, which a solve would slowly fill with millions
# of µK. A prior holds them: at least this wide, and at most this share of the deepest one's weight.
BRIGHTEST_UK, FAINTEST_WEIGHT = 2000, 1e-6


def _with_steadied(equations: MapEquations, first: Operator, trusted: Tensor) -> MapEquations:
    """A copy that stores the `first` preconditioner, damped on the pixels that are not trusted."""
    blocks, stokes = equations.blocks, len(equations.space.stokes)
    sizes = map_sizes(blocks, stokes) * ~trusted[:, None]
    root = inverse_root(blocks + torch.diag_embed(UNTRUSTED_DAMPING * sizes), stokes)
    other = copy(equations)
    other.stored = first.state_dict() | {
        "block_inverses": root @ root.mT * equations.gain**2,
        "transport": root @ equations.root.mT @ damped(blocks, stokes),
    }
    return other


class ComponentEquations(MapEquations):
    """A = Kᵀ N K + Π, where K = `mixing` · `fields` gives the channels' skies and N weighs them.

    Args:
        plain: the equations of a chain that starts from the components, with spectra near those of
            the `mixing` and no beams. They give the blocks, the coverage and the preconditioner.
        filters: the modes of the beams, from which `fields` is made. They act on `trusted` pixels
            alone, since they would carry the arbitrary values of the others across the sky.
    """

    def __init__(
        self, plain: MapEquations, channels: Channels, filters: NDArray, mixing: Mixing
    ) -> None:
        count, stokes, _ = plain.map_space.shape
        spectra, weights = (
            mixing.matrix[0, channels.space.shape[0] :, :count],
            channels.external.weights,
        )
        known = torch.diag_embed(torch.einsum("ka,kb,ksp->pabs", spectra, spectra, weights))
        known = known.transpose(2, 3).reshape(-1, count * stokes, count * stokes)
        stored = {"blocks": plain.field_blocks, "external": known}
        self._deepest = plain.field_blocks[..., 0, 0].max().item()
        super().__init__(plain.chunks, None, None, torch.float32, plain.space.pixels, stored)
        self.channels, self.filters, self.mixing = channels, filters, mixing
        self.degrees_of_freedom += int(weights.count_nonzero())

    def with_model(self, channels: Channels, mixing: Mixing) -> Self:
        """For other gains and spectra, which must be near enough to share the set-up."""
        self.fields, self._zero_level  # noqa: B018  (found once for both)
        other = copy(self)
        other.channels, other.mixing = channels, mixing
        return other

    @cached_property
    def variances(self) -> Tensor:
        """Of each value of the maps if all other pixels were known; infinite where nothing is."""
        variances = self.by_map(self.from_pixels(self.root.square().sum(-1)))
        return variances.where(variances > 0, torch.inf)

    @cached_property
    def trusted(self) -> Tensor:
        """The pixels in which every value is well measured."""
        usual = self.variances[..., self.patch.all(0)].median(-1, keepdim=True).values
        return (self.variances < TRUSTED_VARIANCE * usual).flatten(0, 1).all(0)

    @cached_property
    def fields(self) -> Operator:
        """From a vector to the components on the channels' pixels, each with its beam's modes."""
        return BeamModes(self.space, self.filters, self.trusted.numpy())

    def skies(self, components: Tensor) -> Tensor:
        """K x, in float32."""
        return self.mixing(self.fields(components.float()))

    def sub_bands(self, components: Tensor) -> tuple[Channels, Tensor]:
        """The channels, and the skies from which their terms give the timelines."""
        return self.channels, self.channels.split(self.skies(components))[0]

    def gathered(self, skies: Tensor) -> Tensor:
        """Kᵀ s, in float64."""
        return self.fields.adjoint(self.mixing.adjoint(skies).float()).double()

    def product(self, values: Tensor, precision: torch.dtype | None = None) -> Tensor:
        return self.gathered(self.channels.weigh(self.skies(values))) + self._prior_pull(values)

    def held(self, values: Tensor) -> Tensor:
        """The part of A x that is not the data's."""
        return self._prior_pull(values) + self.held_level(values)

    def _prior_pull(self, values: Tensor) -> Tensor:
        return values * (0 if self.prior_weights is None else self.prior_weights)

    def remixed(self, matrix: Tensor, values: Tensor) -> Tensor:
        """A vector's components, mixed among themselves by a matrix for each region."""
        regions = self.mixing.regions[:: self.channels.external.children]
        by_mode = values.reshape(-1, *self.map_space.shape)
        return Mixing(self.map_space, matrix, regions)(by_mode).reshape(values.shape)

    def steadied(self, preconditioner: Operator) -> Operator:
        """Their preconditioner, changed so that it still serves when the spectra have moved."""
        return TwoLevel(_with_steadied(self, preconditioner, self.trusted))


class ContinuousComponentEquations(ComponentEquations, ContinuousEquations):
    """Each component has detail within its pixels, and the beams act on that too."""

    @property
    def own_prior(self) -> Tensor:
        faint = min(BRIGHTEST_UK**-2, FAINTEST_WEIGHT * self._deepest)
        return super().own_prior + self.from_maps(torch.full(self.map_space.shape, faint).double())

    @cached_property
    def fields(self) -> Operator:
        nested = Healpix_Base(self.space.nside, "NEST").ring2nest(self.space.pixels)
        detail = PixelDetail(self.basis, nested)
        inside = self.trusted.numpy().repeat(self.channels.external.children)
        return BeamModes(detail.output_space, self.filters, inside) @ detail

    def lendable(self, blocks: Tensor) -> Tensor:
        """A mixture of components that a pixel hardly measures is not lent any weight either."""
        count, stokes, _ = self.map_space.shape
        between = blocks.reshape(-1, count, stokes, count, stokes).diagonal(0, 2, 4).mean(-1)
        return torch.kron(between, torch.eye(stokes)[None].double())[None]

    def steadied(self, preconditioner: Operator) -> Operator:
        other = copy(self)
        other.averages = _with_steadied(self.averages, preconditioner, self.trusted)
        return ContinuousTwoLevel(other)


def component_equations(
    plain: MapEquations, channels: Channels, filters: NDArray, mixing: Mixing
) -> ComponentEquations:
    """Of the kind that suits the `plain` ones."""
    continuous = isinstance(plain, ContinuousEquations)
    kind = ContinuousComponentEquations if continuous else ComponentEquations
    return kind(plain, channels, filters, mixing)
