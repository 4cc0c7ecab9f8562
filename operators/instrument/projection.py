"""The projection through the synthesised beam's peaks, P."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from operators.core.base import Operator, View, constant
from operators.core.spaces import SkySpace, SpaceError, TimelineSpace
from operators.instrument.fused_pointing import FusedPointing, FusedProjection
from operators.instrument.peak_table import PeakTable
from operators.instrument.polarisation import turn_polarisation


class Projection(Operator):
    """P: Σ_k w_k (I, C Q + S U, −S Q + C U) over the pixels under a detector's peaks, in W/sr.

    With z the sky's pole and (e₁, e₂) the peak's axes, b = z·e₁, a = z·e₂,
    C = (b² − a²)/(a² + b²) and S = 2ab/(a² + b²). `weights` is w, as (sub-band, detector, peak).
    """

    symbol = "P"
    input_space: SkySpace
    output_space: TimelineSpace
    weights: Tensor

    def __init__(self, space: SkySpace, table: PeakTable, weights: Any) -> None:
        bands, detectors, peaks, _ = table.directions.shape
        if (space.nside, space.bands or 1) != (table.nside, bands) or space.pixels is not None:
            raise SpaceError(f"{bands} whole skies at nside {table.nside} are needed, not {space}")
        timelines = TimelineSpace(
            detectors=detectors,
            samples=len(table.samples),
            unit=f"{space.unit}/sr",
            stokes=space.stokes,
            bands=space.bands,
        )
        super().__init__(space, timelines)
        self.table = table
        self.register_buffer("weights", constant(weights).expand(bands, detectors, peaks).clone())

    def pointing(self, response: Any, plate: Any = (1.0, 0.0)) -> FusedPointing:
        """P, then a plate with the phases (cos 4φ, sin 4φ), then a response to (I, Q″)."""
        shape, bands = self.weights.shape[:2], len(self.weights)
        return FusedPointing(
            table=self.table,
            sky=self.input_space,
            peak_weights=self.weights.double().numpy(force=True),
            response=np.array([np.broadcast_to(row, shape) for row in response], dtype=float),
            plate=np.broadcast_to(plate, (self.output_space.samples, 2)),
            gains=np.ones(shape),
            mixing=np.eye(bands),
            planes=bands,
            device=self.weights.device,
        )

    def stokes_pointings(self) -> list[FusedPointing]:
        """One pointing for each of I, Q′ and U′."""
        pointings = self.pointing((1, 0)), self.pointing((0, 1)), self.pointing((0, 1), (0, 1))
        return list(pointings[: len(self.input_space.stokes)])

    def _by_stokes(self) -> list[FusedProjection]:
        space = self.output_space.replace(stokes=None)
        return [FusedProjection(pointing, space) for pointing in self.stokes_pointings()]

    def forward(self, values: Tensor) -> Tensor:
        if self.trainable:
            return self.plain()(values)
        return torch.stack([part(values) for part in self._by_stokes()], dim=-3)

    def adjoint(self, values: Tensor) -> Tensor:
        if self.trainable:
            return self.plain().adjoint(values)
        pairs = zip(self._by_stokes(), values.unbind(-3), strict=True)
        return torch.stack([part.adjoint(timelines) for part, timelines in pairs]).sum(0)

    def plain(self) -> "PlainProjection":
        return PlainProjection(self)

    def extra_repr(self) -> str:
        scheme = "nearest" if self.table.taps == 1 else "bilinear"
        return f"{super().extra_repr()}, {scheme}, {len(self.table.pixels)} pixels seen"


class PlainProjection(View):
    """P by torch's indexing. It holds several numbers for every peak of every sample."""

    operator: Projection

    def entries(self) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """RING pixel, w, C and S, each as (sub-band, detector, sample, entry)."""
        table, weights = self.operator.table, self.operator.weights
        shape = len(weights), len(table.samples), weights.shape[1], -1
        pixels = torch.from_numpy(table.pixels[table.index].reshape(shape)).transpose(1, 2)
        weights = weights.double().repeat_interleave(table.taps, dim=-1)[:, :, None]
        if table.taps > 1:
            weights = weights * torch.from_numpy(table.shares.reshape(shape)).transpose(1, 2)
        b, a = (
            torch.from_numpy(np.einsum("bdki,ti->bdtk", axis, table.rotations[:, :, 2]))
            for axis in (table.axes, np.cross(table.directions, table.axes))
        )
        angle = 2 * torch.atan2(a, b).repeat_interleave(table.taps, dim=-1)
        return pixels, weights.expand(pixels.shape), angle.cos(), angle.sin()

    def forward(self, values: Tensor) -> Tensor:
        banded = self.input_space.bands is not None
        skies = values.unbind(-3) if banded else [values]
        timelines = []
        for sky, pixels, *floats in zip(skies, *self.entries(), strict=True):
            weights, cos, sin = (array.to(values.dtype) for array in floats)
            timelines.append((weights * turn_polarisation(sky[..., pixels], cos, sin, -4)).sum(-1))
        return torch.stack(timelines, dim=-4) if banded else timelines[0]
