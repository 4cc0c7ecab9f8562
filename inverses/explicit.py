"""The co-observation graph written out edge by edge, for small problems and as a check."""

import math

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from inverses.solvers.map_equations import MapEquations
from operators.instrument.fused_pointing import FusedNormal

MAX_PAIRS = 2 * 10**9


def normal_matrix(graph: MapEquations) -> sparse.csr_array:
    """HᵀWH between the graph's (map, stokes, pixel) nodes, built without the kernels."""
    with torch.no_grad():
        plan = graph.term.normal.plan()
    if len(plan) > 1 or not isinstance(plan[0], FusedNormal):
        raise ValueError("the graph can be written out only when each sample is read by itself")
    (pointing,), stokes = graph.term.rows.pointings, len(graph.space.stokes)
    bands = len(pointing.mixing)
    per_row = pointing.table.shape[-1] // pointing.gains.shape[-1] * bands * stokes
    rows = math.prod(pointing.timeline_shape)
    if rows * (per_row / pointing.planes) ** 2 > MAX_PAIRS:
        raise MemoryError(f"{rows:,} samples are too many to write their graph out")

    projection = graph.term.projection
    pixels, weights, cos, sin = (x.detach().numpy() for x in projection.plain().entries())
    turned = (cos + 1j * sin) * (pointing.plate @ [1, 1j])[:, None]
    intensity, polarised = pointing.response[..., None, None]
    responses = [intensity + 0 * cos, polarised * turned.real, polarised * turned.imag][:stokes]
    values = np.array(responses) * weights * pointing.gains[:, :, None, None]

    count = graph.space.axes["pixel"]
    position = np.full(12 * graph.space.nside**2, -1)
    position[graph.space.pixel_numbers] = np.arange(count)
    first = (np.arange(bands) * stokes + np.arange(stokes)[:, None]) * count
    columns = first[:, :, None, None, None] + position[pixels].clip(0)
    lines = np.arange(rows).reshape(pointing.timeline_shape).repeat(bands // pointing.planes, 0)
    places = np.broadcast_to(lines[..., None], values.shape).ravel(), columns.ravel()
    values = (values * (position[pixels] >= 0)).ravel()
    matrix = sparse.csr_array((values, places), shape=(rows, bands * stokes * count))
    matrix = matrix @ sparse.kron(pointing.mixing, sparse.eye_array(stokes * count), "csr")
    mask = graph.term.white.whole_mask().numpy().ravel()
    return (matrix.T @ sparse.diags_array(mask.astype(float)) @ matrix).tocsr()


def grounded_edges(graph: MapEquations) -> tuple[Tensor, Tensor]:
    """Edges and weights whose Laplacian, degree − adjacency, is RᵀAR on all nodes but the last.

    A Laplacian's rows add up to zero and those of RᵀAR do not, so each node also has a one-way edge
    to a last node, the ground, which makes up the difference.
    """
    matrix = normal_matrix(graph)
    if graph.prior_weights is not None:
        matrix = matrix + sparse.diags_array(graph.prior_weights.numpy().ravel())
    ground = matrix.shape[0]
    nodes = graph.by_pixel(torch.arange(ground).reshape(graph.space.shape)).numpy()
    places = tuple(x.ravel() for x in np.broadcast_arrays(nodes[..., None], nodes[..., None, :]))
    root = sparse.csr_array((graph.root.numpy().ravel(), places), shape=matrix.shape)
    whitened = (root.T @ matrix @ root).tocoo()
    between = whitened.row != whitened.col
    sources = np.r_[whitened.row[between], np.arange(ground)]
    targets = np.r_[whitened.col[between], np.full(ground, ground)]
    weights = np.r_[-whitened.data[between], whitened.sum(axis=1)]
    return torch.from_numpy(np.array([sources, targets], dtype=np.int64)), torch.from_numpy(weights)
