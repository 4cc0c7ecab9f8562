"""M ≈ A⁻¹: each pixel's own block, and a dense solve for the smooth modes that it leaves slow."""

import math
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from scipy import sparse
from torch import Tensor

from inverses.solvers.lattice import lattice
from inverses.solvers.map_equations import MapEquations
from inverses.solvers.map_term import MapTerm
from inverses.solvers.normal import PATCH_SHARE
from inverses.solvers.pixel_blocks import by_pixel, damped, from_pixels, inverse_root
from inverses.solvers.zero_level import even_on_patch
from operators.core.base import LinearKernel, Operator
from operators.core.spaces import SpaceError

# The coarse level: nodes well within the 8° between peaks, and closer where the 1° between one
# peak's places in two maps must be resolved, in a matrix that factorises in a moment.
SPACING_RAD = math.radians(3)
SPACING_BETWEEN_MAPS_RAD = math.radians(2)
SPACING_PIXELS = 2.5
MAX_UNKNOWNS = 5000
ROWS_PER_UNKNOWN = 60
MIN_ROWS = 100_000
MOST_OVERSAMPLING = 3  # to make up for the picked rows that are flagged
# Added to the coarse matrix, which comes from a sample of rows, so that it overrates no mode: this
# share of the pixels' blocks, and this many bright hits for each row that the sample stands for.
COARSE_DAMPING = 0.002
COARSE_PSEUDO_HITS = 0.01


class TwoLevel(Operator):
    """M = D⁻¹ + T Z (A_c⁻¹ − D_c⁻¹) Zᵀ Tᵀ, which is symmetric and positive.

    D holds the pixels' blocks and Z interpolates from a coarse lattice. A_c estimates ZᵀAZ, and D_c
    is ZᵀDZ with each row summed onto its diagonal block. Both leave out a user's operators before
    P, and T, otherwise one, carries the blocks that they then have to D.
    Buffers are in units of `equations.gain`².
    """

    symbol = "M"
    BUFFERS = ("nodes", "shares", "block_inverses", "node_inverses", "coarse_factor", "transport")
    nodes: Tensor
    shares: Tensor
    block_inverses: Tensor
    node_inverses: Tensor
    coarse_factor: Tensor
    transport: Tensor | None

    def __init__(self, equations: MapEquations) -> None:
        if not equations.keeps_shape:
            raise SpaceError("an operator before P changes the maps' shape: use BlockJacobi")
        super().__init__(equations.space)
        self.gain, self.map_space = equations.gain, equations.space
        buffers = equations.stored if "nodes" in equations.stored else _build(equations)
        for name in self.BUFFERS:
            self.register_buffer(name, buffers.get(name))

    @cached_property
    def _interpolation(self) -> tuple[sparse.csr_array, sparse.csr_array]:
        """Z and Zᵀ as sparse matrices, between the pixels and the nodes of all groups."""
        (groups, pixels, _), count = self.nodes.shape, self.node_inverses.shape[1]
        columns = (self.nodes + count * torch.arange(groups)[:, None, None]).flatten().numpy()
        entries = self.shares.double().flatten().numpy(), columns, np.arange(0, len(columns) + 1, 3)
        matrix = sparse.csr_array(entries, shape=(groups * pixels, groups * count))
        return matrix, matrix.T.tocsr()

    def forward(self, residual: Tensor) -> Tensor:
        values = by_pixel(residual.double(), self.map_space, len(self.nodes))
        columns = values.reshape(-1, *values.shape[-3:]).permute(1, 2, 3, 0).contiguous()
        if self.transport is None:
            result = self._smooth_part(columns)
        else:
            result = self.transport @ self._smooth_part(self.transport.mT @ columns)
        result = (result + self.block_inverses.double() @ columns) / self.gain**2
        result = result.permute(3, 0, 1, 2).reshape(values.shape)
        return from_pixels(result, self.map_space).to(residual.dtype)

    def adjoint(self, residual: Tensor) -> Tensor:
        return self.forward(residual)

    def _smooth_part(self, columns: Tensor) -> Tensor:
        """Z (A_c⁻¹ − D_c⁻¹) Zᵀ, for vectors given as (group, pixel, m, member)."""
        spread, gather = (partial(_sparse_product, matrix) for matrix in self._interpolation)
        coarse = LinearKernel.apply(columns, gather, spread)
        scale = coarse.detach().abs().amax((0, 1, 2)).clamp(min=np.finfo(float).tiny)
        factor, right = self.coarse_factor.float(), (coarse / scale).flatten(1, 2).float()
        halfway = torch.linalg.solve_triangular(factor, right, upper=False)
        solved = torch.linalg.solve_triangular(factor.mT, halfway, upper=True).reshape(coarse.shape)
        correction = solved * scale - self.node_inverses.double() @ coarse
        return LinearKernel.apply(correction, spread, gather)


def _build(equations: MapEquations) -> dict[str, Tensor]:
    unit, stokes = equations.gain**2, len(equations.space.stokes)
    buffers = {"block_inverses": equations.root @ equations.root.mT * unit}
    if equations.unfused:
        blocks = from_data = equations.sum(lambda term: term.rows.blocks(), axis=1) / unit
        turned = (blocks @ inverse_root(blocks, stokes)).mT
        buffers["transport"] = equations.root @ turned * equations.gain
    else:
        blocks, from_data = equations.blocks / unit, equations.data_blocks
    nodes, shares = _lattices(equations, from_data.flatten(2).any(-1).numpy())
    size, count = blocks.shape[-1], int(nodes.max()) + 1
    rows = max(MIN_ROWS, ROWS_PER_UNKNOWN * count * size)
    matrices = _coarse_matrices(equations, nodes, shares, rows)

    taps = torch.from_numpy(nodes), torch.from_numpy(shares)
    node_blocks = _restrict(blocks, *taps, count)
    skipped = max(equations.weighted_rows / rows - equations.faintest_row, 0)
    extra = COARSE_DAMPING * damped(node_blocks, stokes)
    extra += COARSE_PSEUDO_HITS * skipped * torch.eye(size)
    if equations.blocks is not equations.data_blocks and not equations.unfused:
        extra += _restrict(blocks - from_data / unit, *taps, count)  # a prior, or external maps
    if equations.has_templates:
        matrices += _zero_level(equations, *taps, count)
    by_node = matrices.view(-1, count, size, count, size)
    by_node.diagonal(dim1=1, dim2=3).add_(extra.permute(0, 2, 3, 1))
    node_root = inverse_root(node_blocks, stokes)
    return buffers | {
        "nodes": taps[0],
        "shares": taps[1],
        "node_inverses": node_root @ node_root.mT,
        "coarse_factor": _factorise(matrices),
    }


def _lattices(equations: MapEquations, seen: NDArray) -> tuple[NDArray, NDArray]:
    """Nodes and shares as (group, pixel, 3). Each group's lattice covers what it has `seen`."""
    space, size = equations.space, equations.blocks.shape[-1]
    spacing = SPACING_RAD if size == len(space.stokes) else SPACING_BETWEEN_MAPS_RAD
    spacing = max(spacing, SPACING_PIXELS * math.sqrt(math.pi / 3) / space.nside)
    nodes, shares = np.zeros((*seen.shape, 3), np.int64), np.zeros((*seen.shape, 3))
    for group, own in enumerate(seen):
        if own.any():
            nodes[group, own], shares[group, own] = lattice(
                space.replace(pixels=space.pixel_numbers[own]),
                spacing,
                max(MAX_UNKNOWNS // size, 12),
            )
    return nodes, shares


def _coarse_matrices(equations: MapEquations, nodes: NDArray, shares: NDArray, rows: int) -> Tensor:
    """ZᵀHᵀWHZ from about so many `rows`, which each observation gives by its weight."""

    def part(term: MapTerm) -> Tensor:
        own, at = term.rows, equations.positions_of(term.space.pixel_numbers)
        weight = (own.gain / equations.gain) ** 2
        in_all = own.strength.shape[1] * term.within[1] * weight
        most = max(round(rows * min(in_all / equations.weighted_rows, MOST_OVERSAMPLING)), 1)
        taps = nodes[:, at], shares[:, at]
        return term.coarse_matrices(*taps, nodes.max() + 1, most, term.within).mul_(weight)

    total: Any = 0
    for matrices in equations.each(part):
        total = matrices.add_(total)
    return equations.total(total)


def _zero_level(equations: MapEquations, nodes: Tensor, shares: Tensor, count: int) -> Tensor:
    """ZᵀuuᵀZ, for the terms with which the equations hold the monopoles that templates hide."""
    deep = equations.depth > PATCH_SHARE  # nearly the patch, and known without a pass
    even = even_on_patch(equations.by_map(equations.diagonal), deep) / equations.gain
    apart = torch.eye(len(even))[..., None, None] * even
    columns = equations.by_pixel(apart.reshape(-1, *equations.space.shape)).movedim(0, -1)
    coarse = _restrict(columns, nodes, shares, count).flatten(1, 2).float()
    return coarse @ coarse.mT


def _sparse_product(matrix: sparse.csr_array, values: Tensor) -> Tensor:
    """The matrix times values (group, pixel or node, ...)."""
    product = matrix @ values.reshape(matrix.shape[1], -1).numpy()
    return torch.from_numpy(product).reshape(len(values), -1, *values.shape[2:])


def _restrict(values: Tensor, nodes: Tensor, shares: Tensor, count: int) -> Tensor:
    """Zᵀ, from (group, pixel, ...) to (group, node, ...)."""
    terms = values.reshape(*values.shape[:2], -1).mT[:, :, None] * shares.mT[:, None]
    places = nodes.mT.flatten(1)[:, None].expand(-1, terms.shape[1], -1)
    sums = terms.new_zeros(*terms.shape[:2], count).scatter_add(-1, places, terms.flatten(2))
    return sums.mT.reshape(len(values), count, *values.shape[2:])


def _factorise(matrices: Tensor) -> Tensor:
    """Cholesky factors, after the least boost of the diagonal that outweighs float32's rounding."""
    for boost in (1e-5, 1e-4, 1e-3, 1e-2):
        matrices.diagonal(dim1=-2, dim2=-1).mul_(1 + boost)
        factors, failed = torch.linalg.cholesky_ex(matrices)
        if not failed.any():
            return factors
    raise ArithmeticError("the coarse matrix is not positive: are the gains and weights finite?")
