"""A detector's baseline in one scan: its offset, its drift and its sweep-synchronous signal."""

from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np
from numpy.polynomial.legendre import legvander
from numpy.typing import NDArray

MOST_IN_TIME, MOST_IN_AZIMUTH = 40, 14
SAMPLES_PER_TEMPLATE = 12
# Added to the templates' products, so that two that are nearly alike can be fitted.
RIDGE = 1e-12
# A template is needed if it holds this many times the power that the detectors' own noise gives
# it, beyond chance. The common mode is one draw for all detectors, so it needs a wider margin.
WHITE_MARGIN, RED_MARGIN, COMMON_MARGIN = 1.3, 3.0, 16.0


@dataclass(frozen=True)
class Templates:
    """Legendre polynomials over a scan of so many `samples`: in time from degree 0, which is the
    offset, and in azimuth from degree 1. `centre` and `reach` give the azimuth's range in degrees.
    """

    samples: int
    centre: float
    reach: float
    in_time: int = 0
    in_azimuth: int = 0

    @classmethod
    def most_for(cls, azimuth: NDArray) -> Self:
        """As many as a scan with these azimuths can spare samples for."""
        centre = float(np.angle(np.exp(1j * np.radians(azimuth)).sum(), deg=True))
        around = _wrapped(azimuth - centre)
        low, high, spare = around.min(), around.max(), len(azimuth) // SAMPLES_PER_TEMPLATE
        in_azimuth = min(spare // 2, MOST_IN_AZIMUTH, len(np.unique(azimuth)) - 1)
        in_time = min(max(spare, 1), MOST_IN_TIME)
        return cls(len(azimuth), centre + (low + high) / 2, (high - low) / 2, in_time, in_azimuth)

    def __len__(self) -> int:
        return self.in_time + self.in_azimuth

    def at(self, azimuth: NDArray, first: int = 0) -> NDArray:
        """T as (sample, template), for the scan's samples from `first` on."""
        time = (2 * (first + np.arange(len(azimuth))) + 1) / self.samples - 1
        across = _wrapped(azimuth - self.centre) / (self.reach or 1)
        drifts, pickup = legvander(time, self.in_time), legvander(across, self.in_azimuth)
        return np.c_[drifts[:, :-1], pickup[:, 1:]]

    def columns_of(self, fewer: "Templates") -> NDArray:
        return np.r_[: fewer.in_time, self.in_time : self.in_time + fewer.in_azimuth].astype(int)


def _wrapped(degrees: NDArray) -> NDArray:
    return (degrees + 180) % 360 - 180


def ridged(grams: NDArray) -> NDArray:
    return grams + RIDGE * max(grams.max(initial=0), 1) * np.eye(grams.shape[-1])


class Spectrum(NamedTuple):
    """A typical detector's red noise over its white level, at the frequencies of a scan's FFT."""

    own: NDArray
    common: NDArray


def needed_templates(
    most: Templates,
    basis: NDArray,
    grams: NDArray,
    products: NDArray,
    red: Spectrum | None,
    from_model: NDArray,
    margin: float,
) -> Templates:
    """The fewest that leave only noise, given each row's TᵀM T and TᵀM r with r in units of σ.

    `from_model` is the same product for an error in the model, which is no reason for a template.
    All but the offset must hold a further `margin` times the detectors' white noise.
    Where drift and sweep-synchronous signal can stand for each other, the cheaper is taken.
    """
    if not len(products):
        return replace(most, in_time=0, in_azimuth=0)

    def last_needed(kept: NDArray, tried: NDArray) -> int:
        """How many of the columns `tried` add more than noise to those before them."""
        order = np.r_[kept, tried].astype(int)
        factors = np.linalg.cholesky(ridged(grams[:, order][:, :, order]))
        both = np.stack([products[:, order], from_model[:, order]], -1)
        power, mimicked = np.square(np.linalg.solve(factors, both)).mean(0).T
        allowed = WHITE_MARGIN * np.where(order, margin, 1) + RED_MARGIN * mimicked
        scatter = 2 / len(products)
        if red is not None:
            shapes = np.abs(np.fft.rfft(np.linalg.qr(basis[:, order])[0], axis=0)) ** 2
            shapes /= shapes.sum(0)
            allowed += RED_MARGIN * red.own @ shapes + COMMON_MARGIN * red.common @ shapes
        needed = (power > allowed * (1 + 5 * scatter**0.5 + 8 * scatter))[len(kept) :]
        return int(np.flatnonzero(needed).max(initial=-1)) + 1

    time, azimuth = np.arange(most.in_time), most.in_time + np.arange(most.in_azimuth)
    few_in_azimuth, few_in_time = last_needed(time, azimuth), last_needed(azimuth, time)
    choices = [(last_needed(azimuth[:few_in_azimuth], time), few_in_azimuth)]
    choices += [(few_in_time, last_needed(time[:few_in_time], azimuth))]
    in_time, in_azimuth = min(choices, key=sum)
    return replace(most, in_time=max(in_time, int(in_azimuth > 0)), in_azimuth=in_azimuth)
