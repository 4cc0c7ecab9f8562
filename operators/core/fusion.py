"""The rules by which `Sequential` turns neighbours into one kernel.

A rule takes a few neighbours, in the order in which they are applied, and returns what replaces
them or None. An operator is folded into a kernel only if no gradient is wanted for its tensors and
it computes what its class here does; anything else runs as it is written.
"""

from collections.abc import Callable
from inspect import signature
from typing import TypeGuard, TypeVar

from numpy.typing import NDArray
from torch import Tensor

from operators.core.base import Adjoint, Operator
from operators.instrument.bolometer import Bolometer
from operators.instrument.fused_pointing import FusedNormal, FusedProjection
from operators.instrument.polarisation import HalfWavePlate, Polariser
from operators.instrument.projection import Projection
from operators.instrument.regrouping import BandSum, Embedding, SubBands
from operators.instrument.scalings import Scaling

Replacement = list[Operator] | None
Kind = TypeVar("Kind", bound=Operator)


def _foldable(operator: Operator, kind: type[Kind]) -> TypeGuard[Kind]:
    return (
        isinstance(operator, kind)
        and type(operator).forward is kind.forward
        and not operator.trainable
    )


def _factor(scaling: Scaling) -> NDArray:
    return scaling.factor.detach().double().numpy()


def _by_band_and_detector(scaling: Scaling) -> NDArray:
    """The factor as (band, detector), with length one where it does not vary."""
    axes, varies = scaling.input_space.axes, scaling.varies_with
    return _factor(scaling).reshape([axes[n] if n in varies else 1 for n in ("band", "detector")])


def cancel(first: Operator, second: Operator) -> Replacement:
    """An operator beside its inverse is the identity."""
    return [] if second.undoes(first) or first.is_undone_by(second) else None


def read_through_polariser(projection: Operator, plate: Operator, grid: Operator) -> Replacement:
    """L Hw P reads one number a sample."""
    if (
        _foldable(projection, Projection)
        and _foldable(plate, HalfWavePlate)
        and _foldable(grid, Polariser)
    ):
        response, phases = grid.response.detach().double(), plate.phases().detach()
        pointing = projection.pointing(response.numpy(), phases.numpy())
        return [FusedProjection(pointing, grid.output_space)]
    return None


def absorb_previous(previous: Operator, fused: Operator) -> Replacement:
    """A scaling of each band, the spread to sub-bands, and the choice of pixels."""
    if not isinstance(fused, FusedProjection):
        return None
    pointing = fused.pointing
    if _foldable(previous, Scaling) and previous.varies_with <= {"band"}:
        pointing = pointing.fed(_by_band_and_detector(previous).ravel())
    elif _foldable(previous, SubBands):
        pointing = pointing.replace(
            mixing=pointing.mixing @ previous.mixing.detach().double().numpy()
        )
    elif not _foldable(previous, Embedding):
        return None
    return [FusedProjection(pointing.replace(sky=previous.input_space), fused.output_space)]


def absorb_next(fused: Operator, following: Operator) -> Replacement:
    """A scaling of each band and detector, and the sum over sub-bands."""
    if not isinstance(fused, FusedProjection):
        return None
    scaling = following.operator if isinstance(following, Adjoint) else following
    if _foldable(scaling, Scaling) and scaling.varies_with <= {"band", "detector"}:
        pointing = fused.pointing.scaled(_by_band_and_detector(scaling))
    elif _foldable(following, BandSum):
        pointing = fused.pointing.replace(planes=following.output_space.bands)
    else:
        return None
    return [FusedProjection(pointing, following.output_space)]


def absorb_past_lag(fused: Operator, lag: Operator, following: Operator) -> Replacement:
    """A scaling of each detector commutes with B."""
    if _foldable(lag, Bolometer) and following.output_space == lag.input_space:
        absorbed = absorb_next(fused, following)
        return absorbed and [*absorbed, lag]
    return None


def there_and_back(forth: Operator, back: Operator, mask: Tensor | None = None) -> Replacement:
    """Hᵀ W H needs no timelines."""
    if (
        isinstance(forth, FusedProjection)
        and isinstance(back.T, FusedProjection)
        and forth.pointing.differs_only_in_gain(back.T.pointing)
    ):
        return [FusedNormal(forth.pointing, back.T.pointing, mask)]
    return None


def there_masked_and_back(forth: Operator, mask: Operator, back: Operator) -> Replacement:
    """Nor does it with a weight for each sample."""
    if isinstance(forth, FusedProjection) and _foldable(mask, Scaling):
        planes, detectors, samples = forth.pointing.timeline_shape
        shape = planes, detectors if "detector" in mask.varies_with else 1, samples
        return there_and_back(forth, back, mask.factor.detach().expand(shape))
    return None


def _rewrite(chain: list[Operator], *rules: Callable[..., Replacement]) -> list[Operator]:
    """Apply the rules until none fits."""
    for rule in rules:
        width = sum(p.default is p.empty for p in signature(rule).parameters.values())
        for start in range(len(chain) - width + 1):
            replacement = rule(*chain[start : start + width])
            if replacement is not None:
                return _rewrite(chain[:start] + replacement + chain[start + width :], *rules)
    return chain


def _fold(chain: list[Operator]) -> list[Operator]:
    return _rewrite(chain, read_through_polariser, absorb_previous, absorb_next, absorb_past_lag)


def _transposed(chain: list[Operator]) -> list[Operator]:
    return [operator.T for operator in reversed(chain)]


def _is_back_projection(operator: Operator) -> bool:
    return isinstance(operator, Adjoint) and isinstance(operator.operator, Projection)


def fuse(chain: list[Operator]) -> list[Operator]:
    """Operators that do what `chain` does, in as few passes as the rules allow."""
    chain = _rewrite([stage for operator in chain for stage in operator.stages()], cancel)
    # The same rules serve Hᵀ, on the transposed chain. It goes first, to leave H its own scalings.
    if any(map(_is_back_projection, chain)):
        chain = _transposed(_fold(_transposed(chain)))
    return _rewrite(_fold(chain), there_and_back, there_masked_and_back)
