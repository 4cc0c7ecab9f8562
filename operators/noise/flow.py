"""Noise weights for a pattern that drifts across the focal plane, as the atmosphere does.

A scan is cut into *legs* of steady motion. In each, the slow part of a few smooth *modes* of the
focal plane is predicted from its own recent past, and only the miss counts as noise. The sky
drifts at another velocity than the air, so it is not predicted and keeps its weight.
"""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import scipy  # loads its parts when they are first used, which keeps commands quick to start
import torch
from numpy.typing import NDArray
from torch import Tensor

from operators.core.base import LinearKernel
from operators.core.spaces import TimelineSpace
from operators.noise.white import WhiteWeights


@lru_cache(maxsize=32)
def cosines(samples: int, count: int) -> Tensor:
    """The first terms of the orthonormal cosine transform, as (sample, term)."""
    return torch.from_numpy(scipy.fft.idct(np.eye(count), n=samples, norm="ortho").T.copy()).float()


class Leg(NamedTuple):
    """Samples of steady motion, whose slow part is resampled in so many `steps`.

    `own` is each detector's own noise over its white level, for the first terms of `cosines`.
    `whitener` is L⁻¹, where L Lᵀ is the covariance of the modes at a few consecutive steps.
    """

    samples: slice
    steps: int
    own: Tensor
    whitener: Tensor


class Flow(NamedTuple):
    """One focal plane's model, for the detectors in `rows` and in units of their white noise.

    The `modes` are orthonormal, as (row, mode), and `strengths` are their variances in one step.
    """

    rows: Tensor
    modes: Tensor
    strengths: Tensor
    legs: list[Leg]


def misses(series: Tensor, whitener: Tensor) -> Tensor:
    """Of each step's prediction from those before it, whitened. Both are (step, mode)."""
    steps, modes = series.shape
    first = min(len(whitener) // modes - 1, steps)
    opening = whitener[: first * modes, : first * modes] @ series[:first].flatten()
    if steps == first:
        return opening.reshape(series.shape)
    windows = series.flatten().unfold(0, len(whitener), modes)
    return torch.cat([opening.reshape(first, modes), windows @ whitener[-modes:].T])


def _misses_transposed(values: Tensor, whitener: Tensor) -> Tensor:
    (steps, modes), series = values.shape, torch.zeros_like(values)
    first = min(len(whitener) // modes - 1, steps)
    opening = values[:first].flatten() @ whitener[: first * modes, : first * modes]
    series[:first] = opening.reshape(first, modes)
    for lag, part in enumerate((values[first:] @ whitener[-modes:]).split(modes, 1)):
        series[lag : lag + steps - first] += part
    return series


class FlowWeights(WhiteWeights):
    """W = N⁻¹ for one scan, with a `Flow` for each focal plane and its legs independent.

    Each detector's `templates` (sample, template) are marginalised under that noise. Flagged values
    are replaced by what the other detectors predict, so W is linear and the map is unbiased.
    `valid` must be false outside the flows' rows and legs.
    """

    def __init__(
        self,
        space: TimelineSpace,
        sigma: Any,
        valid: NDArray,
        flows: Sequence[Flow | None],
        templates: NDArray,
    ) -> None:
        super().__init__(space, sigma, valid)
        planes = valid.reshape(len(flows), space.detectors, space.samples)
        self._planes = [
            flow and _Plane(flow, mask, templates) for flow, mask in zip(flows, planes, strict=True)
        ]

    def forward(self, values: Tensor) -> Tensor:
        return LinearKernel.apply(values, self._weigh, self._weigh)

    def adjoint(self, values: Tensor) -> Tensor:
        return self.forward(values)

    def _weigh(self, values: Tensor) -> Tensor:
        inverse_sigma = (1 / self.sigma).to(values.dtype)
        scaled = (values.cpu() * inverse_sigma).mul_(self.whole_mask()).float()
        for member in scaled.view(-1, len(self._planes), *scaled.shape[-2:]):
            for rows, plane in zip(member, self._planes, strict=True):
                if plane:
                    rows[plane.flow.rows] = plane.weigh(rows[plane.flow.rows])
        return scaled.to(values.dtype).mul_(self.whole_mask()).mul_(inverse_sigma).to(values.device)

    def draw(self, generator: np.random.Generator) -> Tensor:
        """Noise in W, with the covariance that it stands for."""
        noise = torch.from_numpy(generator.standard_normal(self.input_space.shape, np.float32))
        for rows, plane in zip(noise.view(-1, *noise.shape[-2:]), self._planes, strict=True):
            if plane:
                rows[plane.flow.rows] = plane.coloured(rows[plane.flow.rows])
        return noise * self.sigma.float()


class _Plane:
    """Its timelines are (row, sample), in units of the white noise."""

    def __init__(self, flow: Flow, valid: NDArray, templates: NDArray) -> None:
        self.flow, within = flow, np.zeros(valid.shape[-1], bool)
        for leg in flow.legs:
            within[leg.samples] = True
        self.gaps = _Gaps(flow, ~valid[flow.rows] & within)
        axes, sizes, _ = np.linalg.svd(templates * within[:, None], full_matrices=False)
        self.basis = torch.from_numpy(axes[:, sizes > 1e-6 * sizes.max(initial=0)]).float()
        #: For each leg, the templates' terms as (template, term).
        self.terms = [self.basis[leg.samples].T @ _cosines_of(leg) for leg in flow.legs]
        self.own_inverse, self.mode_factor = self._template_weights()

    def _template_weights(self) -> tuple[Tensor, Tensor]:
        """(TᵀW T)⁻¹ beyond the modes, and the Cholesky factor of TᵀW T within them."""
        count, modes = self.basis.shape[1], self.flow.modes.shape[1]
        own, slow = torch.eye(count).double(), torch.zeros(count, count).double()
        products: dict[Tensor, Tensor] = {}
        for leg, terms in zip(self.flow.legs, self.terms, strict=True):
            whitened, order = (terms / leg.own.sqrt()).double(), len(leg.whitener) // modes
            own += whitened @ whitened.T - terms.double() @ terms.double().T
            series = whitened[:, : leg.steps] @ cosines(leg.steps, leg.steps).double().T
            slow += series @ series.T
            # Each miss is a row of the whitener, times a window of the templates.
            sums = products.setdefault(leg.whitener, own.new_zeros(order, *(count, order) * 2))
            padded = torch.nn.functional.pad(series, (0, order))
            for step in range(min(order - 1, leg.steps)):
                sums[step] += padded[:, :order, None, None] * padded[:, :order]
            windows = padded.unfold(1, order, 1)[:, : max(leg.steps - order + 1, 0)]
            sums[-1] += torch.einsum("jna,knb->jakb", windows, windows)
        within = torch.kron(torch.eye(modes).double(), own - slow)
        for whitener, sums in products.items():
            for rows, weights in zip(whitener.double().split(modes), sums, strict=True):
                pairs = (rows.T @ rows).reshape(-1, modes, len(sums), modes)
                within += torch.einsum("ambn,jakb->mjnk", pairs, weights).reshape(within.shape)
        within.diagonal().add_(1e-7)  # beyond the rounding of `own`
        return own.inverse().float(), torch.linalg.cholesky(within)

    def _change(self, leg: Leg, terms: Tensor) -> Tensor:
        """(W − 1) times one leg's terms."""
        modes, root, to_steps = self.flow.modes, leg.own.rsqrt(), cosines(leg.steps, leg.steps)
        whitened = terms * root
        series = to_steps @ (whitened[:, : leg.steps].T @ modes)
        weighted = _misses_transposed(misses(series, leg.whitener), leg.whitener)
        whitened[:, : leg.steps] += modes @ (to_steps.T @ (weighted - series)).T
        return whitened * root - terms

    def weigh(self, rows: Tensor) -> Tensor:
        legs, modes = self.flow.legs, self.flow.modes
        self.gaps.fill(rows)
        terms = [rows[:, leg.samples] @ _cosines_of(leg) for leg in legs]
        overlaps = rows @ self.basis
        for leg, own, templates in zip(legs, terms, self.terms, strict=True):
            overlaps += self._change(leg, own) @ templates.T
        within = modes.T @ overlaps
        solved = torch.cholesky_solve(within.double().reshape(-1, 1), self.mode_factor)
        amplitudes = (overlaps - modes @ within) @ self.own_inverse
        amplitudes += modes @ solved.float().reshape(within.shape)
        rows.addmm_(amplitudes, self.basis.T, alpha=-1)
        for leg, own, templates in zip(legs, terms, self.terms, strict=True):
            change = self._change(leg, own - amplitudes @ templates)
            rows[:, leg.samples].addmm_(change, _cosines_of(leg).T)
        self.gaps.fill_transposed(rows)
        return rows

    def coloured(self, white: Tensor) -> Tensor:
        modes, count = self.flow.modes, self.flow.modes.shape[1]
        for leg in self.flow.legs:
            terms, to_steps = (
                white[:, leg.samples] @ _cosines_of(leg),
                cosines(leg.steps, leg.steps),
            )
            wanted = to_steps @ (terms[:, : leg.steps].T @ modes)
            series = torch.zeros_like(wanted)
            for step in range(leg.steps):
                past = series[max(step + 1 - len(leg.whitener) // count, 0) : step].flatten()
                rows = leg.whitener[len(past) : len(past) + count, : len(past) + count]
                side = wanted[step] - rows[:, : len(past)] @ past
                series[step] = torch.linalg.solve(rows[:, len(past) :], side)
            red = terms.clone()
            red[:, : leg.steps] += modes @ (to_steps.T @ (series - wanted)).T
            white[:, leg.samples].addmm_(red * leg.own.sqrt() - terms, _cosines_of(leg).T)
        return white


def _cosines_of(leg: Leg) -> Tensor:
    return cosines(leg.samples.stop - leg.samples.start, len(leg.own))


class _Gaps:
    """Missing values x_m = −Q_mm⁻¹ Q_mo x_o, from the others at the same instant, whose inverse
    covariance is Q.
    """

    def __init__(self, flow: Flow, missing: NDArray) -> None:
        shares = flow.strengths / (1 + flow.strengths)
        self.precision = torch.eye(len(missing)) - flow.modes * shares @ flow.modes.T
        rows, samples = np.nonzero(missing)
        self.places = torch.from_numpy(rows), torch.from_numpy(samples)
        numbers, counts = np.unique(rows, return_counts=True)
        self.rows, self.counts = numbers.tolist(), counts.tolist()
        if len(rows):
            when = scipy.sparse.csr_array((np.ones(len(rows)), (np.arange(len(rows)), samples)))
            among = (when @ when.T).tocoo()
            among.data = self.precision.double().numpy()[rows[among.row], rows[among.col]]
            among += 1e-6 * scipy.sparse.eye_array(len(rows))
            self.solve = scipy.sparse.linalg.splu(among.tocsc()).solve

    def _solved(self, values: Tensor) -> Tensor:
        return torch.from_numpy(-self.solve(values.double().numpy())).float()

    def fill(self, timelines: Tensor) -> None:
        if self.rows:
            pairs = zip(self.rows, self.places[1].split(self.counts), strict=True)
            sides = [self.precision[row] @ timelines[:, samples] for row, samples in pairs]
            timelines[self.places] = self._solved(torch.cat(sides))

    def fill_transposed(self, timelines: Tensor) -> None:
        if self.rows:
            parts = self._solved(timelines[self.places]), self.places[1]
            for row, values, samples in zip(
                self.rows, *(x.split(self.counts) for x in parts), strict=True
            ):
                timelines.index_add_(1, samples, self.precision[row, :, None] * values)
