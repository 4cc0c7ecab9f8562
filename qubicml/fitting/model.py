"""The timelines that an instrument would record, and their derivatives in its constants."""

from functools import cached_property
from typing import cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from operators.core.base import Operator
from operators.core.spaces import SkySpace
from operators.instrument import derivatives
from operators.instrument.bolometer import Bolometer, steps
from operators.instrument.fused_pointing import FusedPointing, FusedProjection
from operators.instrument.regrouping import Embedding
from qubicml.fitting.parameters import Layout
from qubicml.instrument.acquisition import Acquisition
from qubicml.instrument.optics import Optics

# In m or rad, for the rates of change of the peaks' directions, which are smooth and in float64.
GEOMETRY_STEP = 1e-8
# Samples whose products are summed together in float64.
CHUNK_SAMPLES = 2**16


class Model:
    """H as one fused pass and the lag, in float32, on the given RING `pixels` of the maps.

    Without `pixels` it reads each sub-band's whole sky.
    """

    def __init__(self, acquisition: Acquisition, pixels: NDArray | None = None) -> None:
        self.acquisition, chain = acquisition, acquisition.operator()
        if pixels is None:
            sweep = chain["U":"B"]
        else:
            sweep = chain[:"B"] @ Embedding(acquisition.sky_space, pixels)
        (fused,) = sweep.plan()
        self.sweep, self.lag = cast(FusedProjection, fused), cast(Bolometer, chain["B"])
        self.space, self.lags = cast(SkySpace, sweep.input_space), bool(self.lag.stages())

    def _lagged(self, timelines: Tensor) -> Tensor:
        return self.lag(timelines) if self.lags else timelines

    def __call__(self, sky: Tensor) -> Tensor:
        return self._lagged(self.sweep(sky.float()))

    def adjoint(self, timelines: Tensor) -> Tensor:
        return self.sweep.adjoint(self.lag.adjoint(timelines) if self.lags else timelines).double()

    def derivative(self, name: str, sky: Tensor, signal: Tensor) -> Tensor:
        """The rate of change of `signal` = H sky, with the constant moved for every detector.

        For τ it is the derivative in u = 1/(exp(Δt/τ) − 1), which is −B(y_t − y_{t−1}).
        """
        constants = self.acquisition.constants
        kind = constants.describe(name).kind
        if kind == "lag":
            return -self._lagged(steps(signal, self.lag.edges))
        if kind == "scale":
            values = torch.from_numpy(constants[name][..., None]).float()
            return (signal.reshape(self.acquisition.tod_shape) / values).reshape(signal.shape)
        terms = [
            FusedProjection(pointing, self.sweep.output_space)(sky.float())
            for pointing in self._derived_pointings(name, kind)
        ]
        return self._lagged(sum(terms[1:], terms[0]))

    def _derived_pointings(self, name: str, kind: str) -> list[FusedPointing]:
        acquisition, pointing = self.acquisition, self.sweep.pointing
        constants = acquisition.constants
        value = constants.by_sub_band(name)
        if kind == "plate":
            return [derivatives.in_angle(pointing, 4)]
        if name == "leakage":
            return [derivatives.in_response(pointing, 1 / (1 + value), -1 / (1 - value))]
        if kind == "response":
            return [derivatives.in_response(pointing, 0, 1 / value)]
        if kind == "peak":
            own = acquisition.instrument.peak_numbers == constants.peak_names.index(name)
            return [pointing.replace(peak_weights=pointing.peak_weights * own / value[..., None])]

        here = acquisition.optics
        there = acquisition.with_constants(**{name: constants[name] + GEOMETRY_STEP}).optics
        rates = Optics(*((b - a) / GEOMETRY_STEP for a, b in zip(here, there, strict=True)))
        terms = derivatives.in_position(pointing, rates.rotations, rates.directions, rates.axes)
        collected = (
            rates.solid_angles / here.solid_angles + rates.secondary_beam / here.secondary_beam
        )
        weights = rates.weights + here.weights * collected[..., None]
        return [*terms, pointing.replace(peak_weights=weights)] if weights.any() else terms


class Jacobian:
    """J, the derivative of H sky in a layout's vector.

    A detector's timeline depends only on its own values, so one timeline for each parameter holds
    the columns of all its values.
    """

    def __init__(self, model: Model, layout: Layout, sky: Tensor, signal: Tensor) -> None:
        self.layout, self.shape = layout, signal.shape
        self.columns = as_rows([model.derivative(name, sky, signal) for name in layout.shapes])

    def __call__(self, change: NDArray) -> Tensor:
        """J · change, as timelines."""
        factors = torch.from_numpy(change[self.layout.places]).float()
        return (factors[:, None] @ self.columns).reshape(self.shape)

    def adjoint(self, timelines: Tensor) -> NDArray:
        return self.gather(row_products(self.columns, as_rows([timelines]))[..., 0])

    def gather(self, by_row: NDArray) -> NDArray:
        """Add up numbers given as (row, parameter) onto the layout's vector."""
        return np.bincount(self.layout.places.ravel(), by_row.ravel())


class WeightedJacobian(Jacobian):
    """With JᵀWJ, for `weights` that do not join two detectors."""

    def __init__(
        self, model: Model, layout: Layout, sky: Tensor, signal: Tensor, weights: Operator
    ) -> None:
        super().__init__(model, layout, sky, signal)
        self.weights = weights

    @cached_property
    def blocks(self) -> NDArray:
        """(row, parameter, parameter): each detector's part of JᵀWJ."""
        weighted = [self.weights(column.reshape(self.shape)) for column in self.columns.unbind(1)]
        products = row_products(self.columns, as_rows(weighted))
        return (products + products.swapaxes(1, 2)) / 2

    def diagonal(self) -> NDArray:
        return self.gather(self.blocks.diagonal(axis1=1, axis2=2))

    def gram(self) -> NDArray:
        places, matrix = self.layout.places, np.zeros((len(self.layout),) * 2)
        np.add.at(matrix, (places[:, :, None], places[:, None]), self.blocks)
        return matrix


def as_rows(timelines: list[Tensor]) -> Tensor:
    """Sets of timelines as (row, set, sample), with a row for each detector of each plane."""
    rows = [one.reshape(-1, 1, one.shape[-1]) for one in timelines]
    return torch.cat(rows, dim=1) if len(rows) > 1 else rows[0]


def row_products(left: Tensor, right: Tensor) -> NDArray:
    """(row, left set, right set): sums over samples in float64, in which a degeneracy is exact."""
    chunk = max(1, CHUNK_SAMPLES // left[0].numel())
    pairs = zip(left.split(chunk), right.split(chunk), strict=True)
    return torch.cat([a.double() @ b.double().mT for a, b in pairs]).numpy()


def inner(first: Tensor, second: Tensor) -> float:
    """The dot product of two sets of timelines."""
    return float(row_products(as_rows([first]), as_rows([second])).sum())
