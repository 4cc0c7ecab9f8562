"""Timelines together with all that is needed to reconstruct them."""

import math
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from qubicml.data.external import ExternalMap
from qubicml.data.noise import NoiseModel, stated_noise
from qubicml.errors import InputError
from qubicml.instrument.acquisition import Acquisition
from qubicml.units import UNSEEN

# No detector reads this many watts: larger values are UNSEEN, or not in W.
MAX_POWER_W = 1e-3
ROUNDING = 1e-4  # of a constant timeline that was computed in float32
# A bolometer saturates well below this, so only a glitch could reach it. The sky in pW does.
MAX_USUAL_POWER_W = 1e-9


@dataclass(frozen=True, eq=False)
class Observation:
    """Build one with `from_timelines` or `observe`.

    `tod` is (focal plane, detector, sample) in W, and zero where it is not `valid`. `valid` is None
    if no sample is flagged, and `noise` is None if it is to be estimated from the timelines.
    """

    acquisition: Acquisition
    tod: NDArray
    valid: NDArray | None = None
    noise: NoiseModel | None = None
    seed: int | None = None  # of the simulated noise
    external: tuple[ExternalMap, ...] = ()  # other instruments' maps of the same sky

    @classmethod
    def from_timelines(cls, acquisition: Acquisition, tod: Any, flags: Any = None) -> Self:
        """Samples are left out if `flags` is not zero, if they are masked, NaN, inf or UNSEEN, if
        their angles are missing, or if their detector is dead: constant while others are not. The
        rows that the pointing found absent may be absent here too. The noise is the settings'.
        """
        pointing, masked = acquisition.pointing, np.ma.asarray(tod)
        whole = masked.size == math.prod(acquisition.tod_shape)
        shape = acquisition.tod_shape if whole else recorded_shape(acquisition)
        tod = checked_floats(_shaped(np.asarray(masked.data), shape, "the timelines"))
        if flags is not None:
            flags = np.ma.asarray(flags).filled(1)
            flags = flags if flags.shape == shape[-1:] else _shaped(flags, shape, "the flags")
        if np.ma.is_masked(masked):
            flags = flagged_too(flags, np.ma.getmaskarray(masked).reshape(shape))
        tod, flags = on_every_sample(tod, flags, pointing.interpolated, pointing.absent)
        valid, low, high = survey_samples(tod, flags)
        if (dead := dead_detectors(low, high)).any():
            valid = (np.ones(tod.shape, bool) if valid is None else valid) & ~dead
        valid = None if valid is None or valid.all() else valid
        tod = tod if valid is None else np.where(valid, tod, 0)
        return cls(acquisition, tod, valid, stated_noise(acquisition))

    @classmethod
    def of_scan(
        cls, acquisition: Acquisition, valid: Any = None, noise: NoiseModel | None = None
    ) -> Self:
        """With timelines of zeros that take no memory, for what is set up before any data."""
        tod = np.broadcast_to(np.float32(0), acquisition.tod_shape)
        if valid is not None:
            valid = np.asarray(valid, bool)
            valid = (
                valid if valid.shape == tod.shape[-1:] else _shaped(valid, tod.shape, "the masks")
            )
        return cls(acquisition, tod, valid, noise)

    @property
    def flagged(self) -> int:
        """The number of samples left out."""
        return 0 if self.valid is None else self.valid.size - int(np.count_nonzero(self.valid))


def recorded_shape(acquisition: Acquisition) -> tuple[int, int, int]:
    """That of its timelines without the rows that are absent."""
    return *acquisition.tod_shape[:2], len(acquisition.pointing.recorded)


def flagged_too(flags: NDArray | None, more: NDArray | None) -> NDArray | None:
    return flags if more is None else more if flags is None else (flags != 0) | more


def on_every_sample(
    tod: NDArray, flags: NDArray | None, interpolated: NDArray | None, absent: NDArray | None
) -> tuple[NDArray, NDArray | None]:
    """Timelines and flags with zeros for any rows that they lack, and flagged where the pointing
    is `interpolated`.
    """

    def spread(values: NDArray) -> NDArray:
        if absent is None or values.shape[-1] == len(absent):
            return values
        whole = np.zeros((*values.shape[:-1], len(absent)), values.dtype)
        whole[..., ~absent] = values
        return whole

    return spread(tod), flagged_too(None if flags is None else spread(flags), interpolated)


def require_shape(found: tuple[int, ...], shape: tuple[int, int, int], what: str) -> None:
    planes, detectors, samples = shape
    if found not in (shape, (planes * detectors, samples), (math.prod(shape),)):
        raise InputError(
            f"{what} have shape {found}, but the settings and the pointing give "
            f"{planes} focal plane(s), {detectors} detectors and {samples} samples"
        )


def _shaped(values: NDArray, shape: tuple[int, int, int], what: str) -> NDArray:
    require_shape(values.shape, shape, what)
    return values.reshape(shape)


def checked_floats(tod: NDArray) -> NDArray:
    if tod.dtype.kind != "f" or tod.dtype.itemsize < 4:
        raise InputError(f"the timelines must be float32 or float64 values in W, not {tod.dtype}")
    return tod.astype(np.float32 if tod.dtype.itemsize == 4 else np.float64, copy=False)


def survey_samples(tod: NDArray, flags: Any) -> tuple[NDArray | None, NDArray, NDArray]:
    """Which samples are usable, unless plainly all, and each detector's least and greatest."""
    low, high = tod.min(-1, keepdims=True), tod.max(-1, keepdims=True)
    valid = None
    if flags is not None or not (np.isfinite(high).all() and (low > UNSEEN / 2).all()):
        valid = np.isfinite(tod) & (tod > UNSEEN / 2)
        if flags is not None:
            flags = np.asarray(flags)
            every = flags.shape == tod.shape[-1:]
            valid &= (flags if every else _shaped(flags, tod.shape, "the flags")) == 0
        low = tod.min(-1, keepdims=True, where=valid, initial=np.inf)
        high = tod.max(-1, keepdims=True, where=valid, initial=-np.inf)
    return valid, low, high


def dead_detectors(low: NDArray, high: NDArray) -> NDArray:
    """From the range of each over the whole observation, which is checked too."""
    if (low > high).all():
        raise InputError("every sample of the timelines is flagged or not finite")
    reach = np.maximum(high, -low)[low <= high]
    if reach.max() > MAX_POWER_W or np.median(reach) > MAX_USUAL_POWER_W:
        raise InputError(
            f"the timelines reach {reach.max():.3g}, so they are not in W (about 1e-18): check "
            "their unit, and multiply values in pW by 1e-12"
        )
    # A uniform sky without noise gives constant timelines too, but then for every detector.
    constant, silent = high == low, (high == 0) & (low == 0)
    varying = high - low > ROUNDING * np.maximum(high, -low)
    return constant if constant.mean() < 0.5 or varying.any() else silent & ~silent.all()
