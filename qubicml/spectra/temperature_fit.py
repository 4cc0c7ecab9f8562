"""Timelines without the sky's I, which is so bright that only a full solve removes it."""

from collections.abc import Callable

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from inverses.solvers.conjugate_gradient import solve_to_share, solve_until
from inverses.solvers.continuous import preconditioner_of
from inverses.solvers.map_equations import MapEquations
from inverses.solvers.normal import Prior, reader
from operators.core.harmonics import Harmonics
from operators.core.spaces import SkySpace
from qubicml.mapmaking.equations import map_equations
from qubicml.mapmaking.map_maker import MapMaker

# The solves go on until so small a share of what the fit takes from Q and U is in doubt.
ERROR_SHARE, MOST_PASSES = 0.03, 200
# A probe or a draw of noise gets at most so many, since what is then left lies on the rim.
PROBE_PASSES = 12
# In the preconditioner, Q and U are held at zero by so many times each pixel's weight in I.
HOLD = 10
PROBE_ELL = 200  # the multipoles up to this hold nearly all that is known of r
ONLY_I = torch.tensor([[1.0], [0], [0]], dtype=torch.float64)

#: Reads timelines by the number of their chunk.
Timelines = Callable[[int], Tensor]


def _without(equations: MapEquations, read: Timelines, sky: Tensor) -> Timelines:
    fitted = reader(equations.observed(sky), equations.chunks)
    return lambda number: read(number) - fitted(number)


@torch.no_grad()
def residuals_of_maps(
    maker: MapMaker, sky: Tensor, noise: Timelines
) -> tuple[Timelines, Timelines]:
    """What the maker's solution leaves of its timelines, and what its own maps leave of `noise`."""
    equations = maker.equations
    side = equations.back_project(noise).projected - equations.prior_pull
    fitted, _ = solve_to_share(
        equations, maker.unmixing.preconditioner, side, ERROR_SHARE, PROBE_PASSES
    )
    return _without(equations, maker.dataset.read, sky), _without(equations, noise, fitted)


class TemperatureFit:
    """The fit P d of a maker's timelines d by I alone, with the maps' own model of the sky.

    Its many unknowns take up several percent of any polarised signal s, which a smooth probe
    measures on each focal plane.

    Attributes:
        signal_kept: sᵀW (1 − P) s over sᵀW s.
        noise_kept: the variance of sᵀW (1 − P) n over that of sᵀW n, for the weights' noise n.
    """

    @torch.no_grad()
    def __init__(self, maker: MapMaker) -> None:
        self.equations, self.dataset = equations, dataset = maker.equations, maker.dataset
        weights = equations.embedding(equations.diagonal)[..., :1, :] * HOLD * (1 - ONLY_I)
        held = Prior(0.0, weights.rsqrt())
        for_i = preconditioner_of(
            map_equations(dataset, held, maker.chain, stored=equations.state())
        )
        self._system = (lambda x: ONLY_I * equations(x)), (lambda x: ONLY_I * for_i(x))

        probe = self._probe()
        image = equations(probe)
        taken, _ = solve_to_share(*self._system, ONLY_I * image, ERROR_SHARE, PROBE_PASSES)
        prior = 0 if equations.prior_weights is None else equations.prior_weights
        whole = self._by_plane(probe * (image - prior * probe))
        self.signal_kept = 1 - self._by_plane(image * taken) / whole
        self.noise_kept = self.signal_kept - self._by_plane(prior * taken**2) / whole

    def _probe(self) -> Tensor:
        """Random Q and U, whose weight goes as the depth squared, as that of band powers does."""
        equations, space = self.equations, self.equations.map_space
        harmonics = Harmonics(
            SkySpace(space.nside, pixels=space.pixels), min(PROBE_ELL, 2 * space.nside)
        )
        smooth = harmonics.synthesise(harmonics.white_alm(3, np.random.default_rng(0)))
        maps = (1 - ONLY_I) * torch.from_numpy(smooth) * equations.depth[:, None].sqrt()
        return equations.from_maps(maps.reshape(space.shape))

    def _by_plane(self, products: Tensor) -> NDArray:
        sums = self.equations.by_group(products).sum(1).numpy()
        return np.resize(sums, self.dataset.members[0].tod_shape[0])

    @torch.no_grad()
    def data_less_fit(self, sky: Tensor) -> Timelines:
        """(1 − P) d, starting from the maker's solution. That sky's own I would not serve, since it
        holds the large errors of the pixels in which I can hardly be told from Q and U.
        """
        equations = self.equations
        enough = ERROR_SHARE * (1 - self.signal_kept.mean()) * 2 * int(equations.patch.sum())
        change = solve_until(
            *self._system,
            ONLY_I * equations((1 - ONLY_I) * sky),
            lambda run: run.error() < enough or len(run.alphas) >= MOST_PASSES,
        )
        return _without(equations, self.dataset.read, ONLY_I * sky + change.solution)

    @torch.no_grad()
    def less_fit(self, read: Timelines) -> Timelines:
        """(1 − P) n, for timelines that hold no bright sky."""
        equations = self.equations
        side = equations.back_project(read).projected - equations.prior_pull
        return _without(
            equations,
            read,
            solve_to_share(*self._system, ONLY_I * side, ERROR_SHARE, PROBE_PASSES)[0],
        )
