"""The projection through the synthesised beam's peaks, P."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from operators.core.base import Operator, View, constant
from operators.core.fusion import Phase, Replacement, foldable, rule
from operators.core.parameters import Constant, Derivative, Physical, multiplier
from operators.core.spaces import SkySpace, SpaceError, TimelineSpace
from operators.instrument.derivatives import GEOMETRY_STEP, Geometry, Optics, rate_tables
from operators.instrument.fused_pointing import FusedPointing, FusedProjection
from operators.instrument.peak_table import PeakTable
from operators.instrument.polarisation import Turning, turn_polarisation

PEAK = multiplier(proportional=False)
_OFFSET = Constant("rad", moves_peaks=True)
_MOUNT_OFFSET = Constant("rad", shared_only=True, moves_peaks=True)
POSITIONS = {
    "focal_length": Constant("m", (0.01, np.inf), moves_peaks=True),
    "horn_spacing": Constant("m", (0.001, np.inf), shared_only=True, moves_peaks=True),
    "pointing_x": _OFFSET,
    "pointing_y": _OFFSET,
    "pitch": _OFFSET,
    "azimuth": _MOUNT_OFFSET,
    "elevation": _MOUNT_OFFSET,
}


class Projection(Physical):
    """P: Σ_k w_k (I, C Q + S U, −S Q + C U) over the pixels under a detector's peaks, in W/sr.

    With z the sky's pole and (e₁, e₂) the peak's axes, b = z·e₁, a = z·e₂,
    C = (b² − a²)/(a² + b²) and S = 2ab/(a² + b²). `weights` is w, as (sub-band, detector, peak).

    With the `geometry` that gave the table and the weights, it holds that geometry's constants.
    """

    symbol = "P"
    input_space: SkySpace
    output_space: TimelineSpace
    weights: Tensor

    def __init__(
        self, space: SkySpace, table: PeakTable, weights: Any, geometry: Geometry | None = None
    ) -> None:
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
        self.geometry = geometry
        if geometry:
            self.values = geometry.values
            self.constants = POSITIONS | dict.fromkeys(geometry.peak_names, PEAK)

    def _follow(self, changes: Mapping[str, NDArray]) -> None:
        assert self.geometry
        moved, table = self.geometry.moved(changes), self.table
        self.weights = self._like_own(moved.optics.weights).to(self.weights)
        if not all(map(np.array_equal, moved.optics[:3], self.geometry.optics[:3])):
            self.table = PeakTable(
                table.nside,
                *moved.optics[:3],
                table.velocity,
                table.taps > 1,
                transport=table.transport,
            )
        self.geometry = moved

    def _like_own(self, weights: NDArray) -> Tensor:
        """The geometry's weights, with any change that has been made to this operator's."""
        assert self.geometry
        traced = torch.from_numpy(self.geometry.optics.weights)
        edits = torch.where(traced != 0, self.weights.detach().cpu() / traced, 1)
        return torch.from_numpy(weights) * edits

    def differentiate(self, name: str) -> Derivative:
        """The peaks brighten, move across the pixels, and have their polarisation axes turned."""
        assert self.geometry
        if name not in self.constants:  # only its variation between detectors is here
            return Derivative()
        here, space = self.geometry.optics, self.input_space
        there = self.geometry.moved({name: self.values[name] + GEOMETRY_STEP}).optics
        rates = Optics(*((b - a) / GEOMETRY_STEP for a, b in zip(here, there, strict=True)))
        terms: list[tuple[Operator, ...]] = []
        if rates.weights.any():
            terms.append((Projection(space, self.table, self._like_own(rates.weights)),))
        if self.constants[name].moves_peaks:
            moving, turning = (
                Projection(space, table, self.weights) for table in rate_tables(self.table, rates)
            )
            terms += [(moving,), (turning, Turning(self.output_space, 1))]
        return Derivative(terms=terms)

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


class TurningProjection(Projection):
    """P and then `Turning`, as one operator that is fused as P is."""

    def __init__(self, projection: Projection, rate: float) -> None:
        super().__init__(projection.input_space, projection.table, projection.weights)
        self.rate = rate

    def pointing(self, response: Any, plate: Any = (1.0, 0.0)) -> FusedPointing:
        to_intensity, to_polarised = response
        quarter_turn = np.asarray(plate)[..., ::-1] * [-1, 1]
        return super().pointing((0 * to_intensity, self.rate * to_polarised), quarter_turn)


@rule(Phase.SIMPLIFY)
def turn_at_the_peaks(projection: Operator, turning: Operator) -> Replacement:
    """The derivative in an angle of polarisation runs in P's own kernel."""
    if type(projection) is Projection and not projection.trainable and foldable(turning, Turning):
        return [TurningProjection(projection, turning.rate)]
    return None


class PlainProjection(View):
    """P by torch's indexing. It holds several numbers for every peak of every sample."""

    operator: Projection

    def entries(self) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """RING pixel, w, C and S, each as (sub-band, detector, sample, entry)."""
        table, weights = self.operator.table, self.operator.weights
        shape = len(weights), len(table.samples), weights.shape[1], -1
        pixels = torch.from_numpy(table.pixels[table.index].reshape(shape)).transpose(1, 2)
        weights = weights.double().repeat_interleave(table.taps, dim=-1)[:, :, None]
        shares, tangents = (
            torch.from_numpy(x.reshape(shape)).transpose(1, 2) if x.size else None
            for x in np.split(table.shares, [table.shape[2]], -1)
        )
        weights = weights if shares is None else weights * shares
        b, a = (
            torch.from_numpy(np.einsum("bdki,ti->bdtk", axis, table.rotations[:, :, 2]))
            for axis in (table.axes, np.cross(table.directions, table.axes))
        )
        angle = 2 * torch.atan2(a, b).repeat_interleave(table.taps, dim=-1)
        angle = angle if tangents is None else angle + 2 * tangents.double().atan()
        return pixels, weights.expand(pixels.shape), angle.cos(), angle.sin()

    def forward(self, values: Tensor) -> Tensor:
        banded = self.input_space.bands is not None
        skies = values.unbind(-3) if banded else [values]
        timelines = []
        for sky, pixels, *floats in zip(skies, *self.entries(), strict=True):
            weights, cos, sin = (array.to(values.dtype) for array in floats)
            timelines.append((weights * turn_polarisation(sky[..., pixels], cos, sin, -4)).sum(-1))
        return torch.stack(timelines, dim=-4) if banded else timelines[0]
