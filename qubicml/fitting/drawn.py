"""Instruments drawn from a fit's errors."""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray
from scipy.special import ndtri

from inverses.fitting.layout import Layout
from qubicml.fitting.result import Fit


def spread_evenly(count: int, axes: int) -> NDArray:
    """(count, axes) normal numbers of unit variance: on each axis, one from each equal quantile."""
    values = ndtri((np.arange(count) + 0.5) / count)
    columns = np.tile(values / values.std(), (axes, 1))
    return np.random.default_rng(0).permuted(columns, axis=1).T


def moved(fit: Fit, layout: Layout, step: NDArray) -> Fit:
    """With its values changed by `step` in SI units, as far as their bounds allow.

    A factor moves by the same fraction in its logarithm. The map goes as its inverse, whose
    variance would be infinite if it could be drawn near zero.
    """
    estimates = {}
    for name, part in layout.by_name(step).items():
        value, constant = fit[name].applied, layout.constants[name]
        change = part.reshape(value.shape)
        value = value * np.exp(change / value) if constant.is_factor else value + change
        estimates[name] = replace(fit[name], applied=np.asarray(np.clip(value, *constant.bounds)))
    return replace(fit, estimates=estimates)
