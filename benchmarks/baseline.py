"""qubicsoft's method, from its own libraries: a stored sparse matrix, and Jacobi PCG.

Each sub-band is a `pysimulators.ProjectionOperator` on an `FSRRotation3dMatrix`, with the plate
folded into the matrix as qubicsoft folds it. Arrays have the Stokes axis last.
"""

import healpy
import numpy as np
import pyoperators as po
import pysimulators
from pyoperators.iterative.core import AbnormalStopIteration
from pysimulators.sparse import FSRRotation3dMatrix

import qubicml


def _projection(acquisition, band):
    peaks, nside = acquisition.instrument.peaks, acquisition.sky_space.nside
    rotations = acquisition.pointing.galactic_to_instrument
    directions, axes = peaks.directions()[band], peaks.axes("qubicsoft")[band]
    (detectors, count), samples = peaks.weight[band].shape, len(rotations)
    shape = detectors * samples * 3, 12 * nside**2 * 3
    matrix = FSRRotation3dMatrix(shape, ncolmax=count, dtype=np.float32, dtype_index=np.int32)
    entries, pole = matrix.data.reshape(detectors, samples, count), rotations[:, :, 2]
    for row, n, first, weight in zip(entries, directions, axes, peaks.weight[band], strict=True):
        row["index"] = healpy.vec2pix(nside, *(n @ rotations).transpose(2, 0, 1))
        b, a = pole @ first.T, pole @ np.cross(n, first).T
        scale = weight / (a * a + b * b)
        row["r11"], row["r22"], row["r32"] = weight, (b * b - a * a) * scale, -2 * a * b * scale
    return pysimulators.ProjectionOperator(matrix, shapeout=(detectors, samples, 3))


def _sub_band(acquisition, chain, band):
    """B I D L Hw P F A T U."""
    pointing, (_, detectors, samples) = acquisition.pointing, acquisition.tod_shape

    def factor(*symbols):
        product = np.prod(np.broadcast_arrays(*(chain[s].factor.numpy() for s in symbols)), axis=0)
        return (product[band] if acquisition.sky_space.bands else product).ravel()

    plate = po.Rotation3dOperator(
        "X", -4 * pointing.angle_hwp, degrees=True, shapein=(detectors, samples, 3)
    )
    grid = po.DenseBlockDiagonalOperator(
        np.tile([0.5, 0.5, 0], (detectors, 1, 1, 1)), shapein=plate.shapein
    )
    lag = chain["B"].tau.item() / pointing.period
    with po.rule_manager(inplace=True):
        return po.CompositionOperator(
            [
                pysimulators.ConvolutionTruncatedExponentialOperator(
                    lag, shapein=(detectors, samples)
                ),
                po.DiagonalOperator(factor("D", "I"), broadcast="rightward"),
                po.ReshapeOperator((detectors, samples, 1), (detectors, samples)) * grid,
                plate * _projection(acquisition, band),
                po.HomothetyOperator(factor("U", "T", "A", "F")[0]),
            ]
        )


def forward_operator(acquisition):
    """H, from (focal plane, map, pixel, 3) to (focal plane, detector, sample), less axes of one."""
    chain, chosen = acquisition.operator(), acquisition.settings.instrument
    parts = [_sub_band(acquisition, chain, band) for band in range(chosen.sub_bands)]
    feeds = chosen.sub_bands // chosen.maps
    maps = [po.AdditionOperator(parts[i : i + feeds]) for i in range(0, len(parts), feeds)]
    per_plane = chosen.maps // chosen.planes
    if len(maps) == 1:
        return maps[0]
    planes = [
        po.BlockRowOperator(maps[i : i + per_plane], new_axisin=0) if per_plane > 1 else maps[i]
        for i in range(0, len(maps), per_plane)
    ]
    return po.BlockDiagonalOperator(planes, new_axisin=0) if len(planes) > 1 else planes[0]


class Baseline:
    def __init__(self, acquisition):
        self.forward = forward_operator(acquisition)
        sigma = qubicml.NoiseModel.of(acquisition).sigma.reshape(self.forward.shapeout[:-1])
        self.weights = po.DiagonalOperator(
            sigma**-2, broadcast="rightward", shapein=self.forward.shapeout
        )
        self.normal = self.forward.T * self.weights * self.forward
        coverage = self.forward.T(np.ones(self.forward.shapeout))[..., 0]
        inverse = np.divide(1, coverage, out=np.zeros_like(coverage), where=coverage > 0)
        self.preconditioner = po.DiagonalOperator(inverse, broadcast="rightward")

    def solve(self, tod, passes, after_pass):
        """Run `pyoperators.pcg` until `after_pass(sky)` is true; sky is (map, stokes, pixel)."""

        def callback(solver):
            if after_pass(solver.x.reshape(-1, *solver.x.shape[-2:]).swapaxes(1, 2)):
                raise AbnormalStopIteration("stopped")

        projected = self.forward.T(self.weights(tod.astype(float).reshape(self.forward.shapeout)))
        po.pcg(
            self.normal, projected, M=self.preconditioner, tol=0, maxiter=passes, callback=callback
        )
