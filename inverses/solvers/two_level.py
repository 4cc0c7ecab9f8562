"""M ≈ A⁻¹: each pixel's own block, and a dense solve for the smooth modes that it leaves slow."""

import math
from functools import cached_property, partial

import numpy as np
import torch
from scipy import sparse
from torch import Tensor, nn

from inverses.solvers.blocks import damped, inverse_root
from inverses.solvers.lattice import lattice
from inverses.solvers.normal import NormalMatrix
from operators.core.base import LinearKernel

# The coarse level: nodes well within the 8° between peaks, and closer where the 1° between one
# peak's places in two maps must be resolved, in a matrix that factorises in a moment.
SPACING_RAD = math.radians(3)
SPACING_BETWEEN_MAPS_RAD = math.radians(2)
SPACING_PIXELS = 2.5
MAX_UNKNOWNS = 5000
ROWS_PER_UNKNOWN = 60
MIN_ROWS = 100_000
# Added to the coarse matrix, which comes from a sample of rows, so that it overrates no mode: this
# share of the pixels' blocks, and this many bright hits for each row that the sample stands for.
COARSE_DAMPING = 0.002
COARSE_PSEUDO_HITS = 0.01


class TwoLevel(nn.Module):
    """M = D⁻¹ + Z (A_c⁻¹ − D_c⁻¹) Zᵀ, which is symmetric and positive.

    D holds the pixels' blocks and Z interpolates from a coarse lattice. A_c estimates ZᵀAZ, and D_c
    is ZᵀDZ with each row summed onto its diagonal block. Buffers are in units of `graph.gain`².
    """

    BUFFERS = ("nodes", "shares", "block_inverses", "node_inverses", "coarse_factor")
    nodes: Tensor
    shares: Tensor
    block_inverses: Tensor
    node_inverses: Tensor
    coarse_factor: Tensor

    def __init__(self, **buffers: Tensor) -> None:
        super().__init__()
        for name in self.BUFFERS:
            self.register_buffer(name, buffers[name])

    @classmethod
    def build(cls, graph: NormalMatrix) -> "TwoLevel":
        blocks = graph.blocks / graph.gain**2
        size, stokes = blocks.shape[-1], len(graph.space.stokes)
        pixel_size = math.sqrt(math.pi / 3) / graph.space.nside
        spacing = SPACING_RAD if size == stokes else SPACING_BETWEEN_MAPS_RAD
        spacing = max(spacing, SPACING_PIXELS * pixel_size)
        # Each group has its own lattice, on the pixels that its timelines see.
        nodes, shares = np.zeros((*blocks.shape[:2], 3), np.int64), np.zeros((*blocks.shape[:2], 3))
        for group, seen in enumerate(graph.data_blocks.flatten(2).any(-1).numpy()):
            if seen.any():
                space = graph.space.replace(pixels=graph.space.pixel_numbers[seen])
                nodes[group, seen], shares[group, seen] = lattice(
                    space, spacing, max(MAX_UNKNOWNS // size, 12)
                )
        count = int(nodes.max()) + 1
        rows = max(MIN_ROWS, ROWS_PER_UNKNOWN * count * size)
        matrices = graph.coarse_matrices(nodes, shares, rows)

        taps = torch.from_numpy(nodes), torch.from_numpy(shares)
        node_blocks = _restrict(blocks, *taps, count)
        skipped = max(math.prod(graph.timeline_shape[1:]) / rows - 1, 0)
        extra = COARSE_DAMPING * damped(
            node_blocks, stokes
        ) + COARSE_PSEUDO_HITS * skipped * torch.eye(size)
        if graph.prior_weights is not None:
            prior = graph.by_pixel(graph.prior_weights) / graph.gain**2
            extra += torch.diag_embed(_restrict(prior, *taps, count))
        by_node = matrices.view(-1, count, size, count, size)
        by_node.diagonal(dim1=1, dim2=3).add_(extra.permute(0, 2, 3, 1))
        node_root = inverse_root(node_blocks, stokes)
        return cls(
            nodes=taps[0],
            shares=taps[1],
            block_inverses=graph.root @ graph.root.mT * graph.gain**2,
            node_inverses=node_root @ node_root.mT,
            coarse_factor=_factorise(matrices),
        )

    @cached_property
    def _interpolation(self) -> tuple[sparse.csr_array, sparse.csr_array]:
        """Z and Zᵀ as sparse matrices, between the pixels and the nodes of all groups."""
        (groups, pixels, _), count = self.nodes.shape, self.node_inverses.shape[1]
        columns = (self.nodes + count * torch.arange(groups)[:, None, None]).flatten().numpy()
        entries = self.shares.double().flatten().numpy(), columns, np.arange(0, len(columns) + 1, 3)
        matrix = sparse.csr_array(entries, shape=(groups * pixels, groups * count))
        return matrix, matrix.T.tocsr()

    def forward(self, residual: Tensor) -> Tensor:
        """M r, for r given as (..., group, pixel, m)."""
        groups, pixels, size = residual.shape[-3:]
        columns = residual.reshape(-1, groups, pixels, size).permute(1, 2, 3, 0).contiguous()
        spread, gather = (partial(_sparse_product, matrix) for matrix in self._interpolation)
        coarse = LinearKernel.apply(columns, gather, spread)
        scale = coarse.detach().abs().amax((0, 1, 2)).clamp(min=np.finfo(float).tiny)
        factor, right = self.coarse_factor.float(), (coarse / scale).flatten(1, 2).float()
        halfway = torch.linalg.solve_triangular(factor, right, upper=False)
        solved = torch.linalg.solve_triangular(factor.mT, halfway, upper=True).reshape(coarse.shape)
        correction = solved * scale - self.node_inverses.double() @ coarse
        result = self.block_inverses.double() @ columns + LinearKernel.apply(
            correction, spread, gather
        )
        return result.permute(3, 0, 1, 2).reshape(residual.shape)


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
