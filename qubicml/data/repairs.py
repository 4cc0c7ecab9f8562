"""What is done to the timelines as they are read. The stored ones stay as they came."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from enum import IntEnum
from zlib import crc32

import numpy as np
from numpy.typing import NDArray

from operators.noise.templates import ScanWeights, TemplateWeights
from operators.noise.white import WhiteWeights
from qubicml.atmosphere.layer import Layer, layer_weights
from qubicml.data.baselines import Templates
from qubicml.data.noise import NoiseModel
from qubicml.instrument.acquisition import Acquisition


class Cause(IntEnum):
    """Why samples were cut. Files of maps hold these numbers."""

    GLITCH = 1
    JUMP = 2
    STUCK = 3
    SATURATED = 4
    NOISY = 5
    INVERTED = 6
    MISCALIBRATED = 7
    UNSTABLE = 8


#: Samples from `start` up to `stop` that are left out. A jump's `step`, in W, is taken off the rest
#: of its scan.
CUT = np.dtype(
    [(name, "i8") for name in ("file", "plane", "detector", "start", "stop", "cause")]
    + [("step", "f8")]
)


@dataclass(frozen=True, eq=False)
class ScanRepair:
    """For an observation's samples from `start` up to `stop`.

    `amplitudes` are those of the `templates` in W, as (focal plane, detector, template). They are
    subtracted only so that float32 holds what is left: the weights marginalise them. `noise` is
    None where it is the observation's. `level` is the typical detector's residual RMS, in W.
    `layers` has the atmosphere that each focal plane sees, if it is modelled. It then takes the
    place of the noise's drifts.
    """

    start: int
    stop: int
    cuts: NDArray
    templates: Templates
    amplitudes: NDArray
    noise: NoiseModel | None
    level: float
    layers: tuple[Layer, ...] = ()

    @property
    def needed(self) -> bool:
        return bool(len(self.cuts) or len(self.templates) or self.noise)


def checksum_of(scans: Iterable[ScanRepair]) -> int:
    """Of what they change in the weights beside the cuts, and zero if that is nothing."""
    total = 0
    for scan in (scan for scan in scans if len(scan.templates) or scan.noise):
        total = crc32(repr((scan.start, scan.templates, *scan.layers)).encode(), total)
        for values in scan.noise.arrays().values() if scan.noise else ():
            total = crc32(values.tobytes(), total)
    return total


@dataclass(frozen=True, eq=False)
class Repairs:
    """Those of a chunk's samples: from `first`, and with weight from `start` up to `stop`."""

    scans: tuple[ScanRepair, ...]
    first: int
    start: int
    stop: int

    def _overlaps(self) -> Iterator[tuple[ScanRepair, slice]]:
        """Each scan that the chunk holds a part of, and where in the chunk."""
        for scan in self.scans:
            start, stop = max(scan.start, self.start), min(scan.stop, self.stop)
            if start < stop:
                yield scan, slice(start - self.first, stop - self.first)

    def _basis(self, scan: ScanRepair, part: slice, acquisition: Acquisition) -> NDArray:
        into_scan = self.first + part.start - scan.start
        return scan.templates.at(acquisition.pointing.azimuth[part], into_scan)

    def kept(self, shape: tuple[int, int, int]) -> NDArray | None:
        """A mask of the samples that are not cut, or None if that is all."""
        cuts = [cut for scan, _ in self._overlaps() for cut in scan.cuts.tolist()]
        if not cuts:
            return None
        kept = np.ones(shape, bool)
        for _, plane, detector, start, stop, *_ in cuts:
            kept[plane, detector, max(start - self.first, 0) : max(stop - self.first, 0)] = False
        return kept

    def applied(self, tod: NDArray, usable: NDArray | None, acquisition: Acquisition) -> NDArray:
        """A copy of the timelines without jumps and baselines, and zero where flagged or cut."""
        tod = tod.copy()
        for scan, part in self._overlaps():
            basis = self._basis(scan, part, acquisition)
            for plane, amplitudes in enumerate(scan.amplitudes):
                baseline = amplitudes @ basis.T
                for jump in scan.cuts[(scan.cuts["step"] != 0) & (scan.cuts["plane"] == plane)]:
                    since = max(jump["start"] - self.first - part.start, 0)
                    baseline[jump["detector"], since:] += jump["step"]
                tod[plane, :, part] -= baseline
        for mask in usable, self.kept(tod.shape):
            if mask is not None:
                tod *= mask
        return tod

    def weights(
        self, noise: NoiseModel, acquisition: Acquisition, valid: NDArray | None
    ) -> WhiteWeights:
        overlaps = list(self._overlaps())
        if not any(len(scan.templates) or scan.noise for scan, _ in overlaps):
            return noise.weights(acquisition, valid)
        scans = []
        for scan, part in overlaps:
            own, basis = (
                acquisition.part(part.start, part.stop),
                self._basis(scan, part, acquisition),
            )
            model, kept = scan.noise or noise, valid if valid is None else valid[..., part]
            if scan.layers:
                weights: WhiteWeights = layer_weights(own, model.sigma, kept, scan.layers, basis)
            else:
                weights = model.weights(own, kept)
            scans.append(ScanWeights(part.start, weights, basis))
        weights = TemplateWeights(acquisition.timeline_space, noise.sigma, scans)
        if any(x.templates.size or type(x.weights) is not WhiteWeights for x in scans):
            return weights
        # Levels alone are a mask, which the kernels take in.
        return WhiteWeights(acquisition.timeline_space, noise.sigma, weights.mask)
