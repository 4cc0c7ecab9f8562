"""The rules by which the projection and its neighbours become one kernel."""

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from operators.core.base import Adjoint, Operator
from operators.core.blocks import BlockColumn, BlockRow, Multiple, Sum
from operators.core.fusion import Phase, Replacement, foldable, rule
from operators.core.spaces import SkySpace
from operators.instrument.bolometer import Bolometer
from operators.instrument.fused_pointing import FusedNormal, FusedProjection
from operators.instrument.polarisation import HalfWavePlate, Polariser
from operators.instrument.projection import Projection
from operators.instrument.regrouping import BandSum, Embedding, SubBands
from operators.instrument.scalings import Scaling


def _array(values: Tensor) -> NDArray:
    return values.double().numpy(force=True)


def _gains(operator: Operator) -> NDArray | None:
    """Its factor as (band, detector), if it only scales whole bands and detectors.

    An axis along which the factor does not vary has length one.
    """
    scaling = operator.operator if isinstance(operator, Adjoint) else operator
    if foldable(scaling, Multiple):
        return np.full((1, 1), scaling.factor)
    if not foldable(scaling, Scaling) or not scaling.varies_with <= {"band", "detector"}:
        return None
    axes, varies = scaling.input_space.axes, scaling.varies_with
    return _array(scaling.factor).reshape(
        [axes[name] if name in varies else 1 for name in ("band", "detector")]
    )


def _feeds_a_kernel(operator: Operator) -> bool:
    """Whether a projection that came next would absorb it."""
    return isinstance(operator.output_space, SkySpace) and (
        foldable(operator, Embedding)
        or foldable(operator, SubBands)
        or _gains(operator) is not None
    )


@rule(Phase.SIMPLIFY)
def enter_blocks(previous: Operator, blocks: Operator) -> Replacement:
    """[A; B] E = [A E; B E], so that each block's kernel can absorb E. So too for a sum."""
    if (foldable(blocks, BlockColumn) or foldable(blocks, Sum)) and _feeds_a_kernel(previous):
        return [blocks.with_blocks(block @ previous for block in blocks)]
    return None


@rule(Phase.SIMPLIFY)
def leave_blocks(blocks: Operator, following: Operator) -> Replacement:
    """Eᵀ [A B] = [Eᵀ A  Eᵀ B], the transpose of `enter_blocks`."""
    if (foldable(blocks, BlockRow) or foldable(blocks, Sum)) and _feeds_a_kernel(following.T):
        return [blocks.with_blocks(following @ block for block in blocks)]
    return None


@rule(Phase.FOLD)
def read_through_polariser(projection: Operator, plate: Operator, grid: Operator) -> Replacement:
    """L Hw P reads one number a sample."""
    if (
        foldable(projection, Projection)
        and foldable(plate, HalfWavePlate)
        and foldable(grid, Polariser)
    ):
        pointing = projection.pointing(_array(grid.response), _array(plate.phases()))
        return [FusedProjection(pointing, grid.output_space)]
    return None


@rule(Phase.FOLD)
def absorb_previous(previous: Operator, fused: Operator) -> Replacement:
    """A scaling of each band, the spread to sub-bands, and the choice of pixels."""
    if not isinstance(fused, FusedProjection):
        return None
    pointing, gains = fused.pointing, _gains(previous)
    if gains is not None:
        pointing = pointing.scaled(gains) if gains.size == 1 else pointing.fed(gains.ravel())
    elif foldable(previous, SubBands):
        pointing = pointing.replace(mixing=pointing.mixing @ _array(previous.mixing))
    elif not foldable(previous, Embedding):
        return None
    return [FusedProjection(pointing.replace(sky=previous.input_space), fused.output_space)]


@rule(Phase.FOLD)
def absorb_next(fused: Operator, following: Operator) -> Replacement:
    """A scaling of each band and detector, and the sum over sub-bands."""
    if not isinstance(fused, FusedProjection):
        return None
    if (gains := _gains(following)) is not None:
        pointing = fused.pointing.scaled(gains)
    elif foldable(following, BandSum):
        pointing = fused.pointing.replace(planes=following.output_space.bands)
    else:
        return None
    return [FusedProjection(pointing, following.output_space)]


@rule(Phase.FOLD)
def absorb_past_lag(fused: Operator, lag: Operator, following: Operator) -> Replacement:
    """A scaling of each detector commutes with B."""
    if foldable(lag, Bolometer) and following.output_space == lag.input_space:
        absorbed = absorb_next(fused, following)
        return absorbed and [*absorbed, lag]
    return None


@rule(Phase.PAIR)
def there_and_back(forth: Operator, back: Operator, mask: Tensor | None = None) -> Replacement:
    """Hᵀ W H needs no timelines."""
    if (
        isinstance(forth, FusedProjection)
        and isinstance(back.T, FusedProjection)
        and forth.pointing.differs_only_in_gain(back.T.pointing)
    ):
        return [FusedNormal(forth.pointing, back.T.pointing, mask)]
    return None


@rule(Phase.PAIR)
def there_masked_and_back(forth: Operator, mask: Operator, back: Operator) -> Replacement:
    """Nor does it with a weight for each sample."""
    if isinstance(forth, FusedProjection) and foldable(mask, Scaling):
        planes, detectors, samples = forth.pointing.timeline_shape
        shape = planes, detectors if "detector" in mask.varies_with else 1, samples
        return there_and_back(forth, back, mask.factor.detach().expand(shape))
    return None
