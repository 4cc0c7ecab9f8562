"""Timelines without the sky's I, which is so bright that only a full solve removes it."""

from collections.abc import Callable

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from inverses.solvers.conjugate_gradient import solve_to_share, solve_until
from inverses.solvers.continuous import preconditioner_of
from inverses.solvers.normal import Prior, reader
from operators.core.harmonics import Harmonics
from operators.core.spaces import SkySpace
from qubicml.mapmaking.equations import map_equations
from qubicml.mapmaking.map_maker import MapMaker

# The solves go on until so small a share of what the fit takes from Q and U is in doubt.
ERROR_SHARE, MOST_PASSES = 0.03, 200
# In the preconditioner, Q and U are held at zero by so many times each pixel's weight in I.
HOLD = 10
PROBE_ELL = 200  # the multipoles up to this hold nearly all that is known of r


@torch.no_grad()
def without_temperature(maker: MapMaker, sky: Tensor) -> tuple[Callable[[int], Tensor], NDArray]:
    """The timelines less their best fit by I alone, and the share of Q and U that they keep.

    `sky` is the maker's solution. Its own I would not serve, since it holds the large errors of the
    pixels in which I can hardly be told from Q and U. The fit's many unknowns take up a few percent
    of any polarised signal, which a smooth probe measures on each focal plane.
    """
    equations, dataset = maker.equations, maker.dataset
    only_i = torch.tensor([[1.0], [0], [0]], dtype=sky.dtype)
    weights = equations.embedding(equations.diagonal)[..., :1, :] * HOLD * (1 - only_i)
    held = Prior(0.0, weights.rsqrt())
    for_i = preconditioner_of(map_equations(dataset, held, maker.chain, stored=equations.state()))
    system = (lambda x: only_i * equations(x)), (lambda x: only_i * for_i(x))

    space = equations.map_space
    harmonics = Harmonics(
        SkySpace(space.nside, pixels=space.pixels), min(PROBE_ELL, 2 * space.nside)
    )
    smooth = harmonics.synthesise(harmonics.white_alm(3, np.random.default_rng(0)))
    maps = (
        (1 - only_i)
        * torch.from_numpy(smooth)
        * equations.depth[:, None]
        * equations.patch[:, None]
    )
    probe = equations.from_maps(maps.reshape(space.shape))
    image = equations(probe)
    taken, _ = solve_to_share(*system, only_i * image, ERROR_SHARE)
    lost, whole = (
        equations.sum_by_map(image * x).reshape(equations.groups, -1).sum(1) for x in (taken, probe)
    )
    kept = np.resize((1 - lost / whole).numpy(), dataset.members[0].tod_shape[0])

    enough = ERROR_SHARE * (1 - kept.mean()) * 2 * int(equations.patch.sum())
    change = solve_until(
        *system,
        only_i * equations((1 - only_i) * sky),
        lambda run: run.error() < enough or len(run.alphas) >= MOST_PASSES,
    )
    fitted = reader(equations.observed(only_i * sky + change.solution), equations.chunks)
    return (lambda number: dataset.read(number) - fitted(number)), kept
