"""Fitting the parameters of the forward model to observations."""

from collections.abc import Sequence
from math import ceil
from os import PathLike
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from inverses.fitting.chain import is_bilinear
from inverses.fitting.descent import Descent, Progress, descend
from inverses.fitting.fisher import ROUGH, FisherMatrix, measure_fisher
from inverses.fitting.layout import Layout
from inverses.fitting.problem import Point, Problem
from operators.core.base import Operator
from operators.core.checks import require_linear
from operators.core.parameters import FitError
from qubicml.data.dataset import Dataset
from qubicml.data.noise import NoiseModel
from qubicml.errors import InputError
from qubicml.fitting.campaign import Campaign, KnownSky
from qubicml.fitting.cleaning import FitCleaning, shows_faults
from qubicml.fitting.parameters import Wanted, detectors_of, layout_for
from qubicml.fitting.residuals import (
    Reader,
    chi_squared_by_detector,
    is_known,
    noise_shown,
    pieces,
    write_pieces,
)
from qubicml.fitting.result import BILINEAR_CHAIN, Fit, with_bilinear
from qubicml.fitting.verdict import Verdict
from qubicml.mapmaking.cuts import Cuts
from qubicml.mapmaking.equations import Chain
from qubicml.mapmaking.map_maker import Sources
from qubicml.memory import BATCH_BYTES

# The χ² that a last step may be expected to gain, for each value: near the minimum, and at it.
NEAR, THERE = 1.0, 1e-3
ROUNDS = 3
# Chunks that were warmed up for one τ serve up to this multiple of it, to a part in 10⁵.
WARM_UP_SLACK = 1.7
POINTS_HELD = 3  # the start of a descent, its latest point and a trial


def calibrate(
    observation: Sources,
    parameters: Wanted,
    sky: Any = None,
    *,
    chain: Chain = None,
    presmoothed: bool = False,
    bilinear: bool = False,
    estimate_noise: bool = False,
    progress: Progress | None = None,
) -> Fit:
    """Minimise Σ (d − H(θ) s)ᵀ W (d − H(θ) s) and the priors over the parameters θ.

    The timelines are cleaned under the fitted instrument, if their dataset `cleans`.

    Args:
        observation: one, or a `Dataset` or a list of several. Under MPI, call it on all ranks.
        parameters: names such as "tau" or "gain:detector", or `Parameter`s.
        sky: s in µK_CMB, as `observe` takes it. Without it the fit is blind, and solves for s too.
        chain: H in place of the instrument's own, or a function that builds it from each
            observation's acquisition. Its operators' `torch.nn.Parameter`s can be fitted by name.
        presmoothed: the sky already holds the peak's Gaussian.
        bilinear: use the bilinear projection, whatever the observation's settings say.
        estimate_noise: take W from the residuals, as is done if an observation states no noise.
    """
    options = presmoothed, bilinear, estimate_noise, progress
    return Calibration(Dataset.of(observation), parameters, sky, chain, *options).fit


class Calibration:
    """Does the work of `calibrate`, and keeps the best model beside the `fit`."""

    @torch.no_grad()
    def __init__(
        self,
        dataset: Dataset,
        parameters: Wanted,
        sky: Any = None,
        chain: Chain = None,
        presmoothed: bool = False,
        bilinear: bool = False,
        estimate_noise: bool = False,
        progress: Progress | None = None,
    ) -> None:
        self._members, self._progress = dataset.members, progress
        dataset = dataset.with_acquisitions(with_bilinear) if bilinear else dataset
        self._campaign = campaign = Campaign(dataset, chain)
        self._layout = layout = layout_for(campaign.reference, parameters)
        require_linear(campaign.reference)
        campaign.require_same_detectors(layout)
        _require_bilinear(campaign, layout, bilinear)
        self._sky = None if sky is None else KnownSky(sky, presmoothed, campaign.acquisition)
        self._warmed_for = campaign.warmed_for
        self._dataset = self._usable(dataset if chain is None else dataset.uncut())
        try:
            descent, fisher = self._minimise(estimate_noise)
        except FitError as error:
            raise InputError(str(error)) from None
        self._point = descent.point
        self.fit = self._result(descent, fisher, bilinear or layout.moves_peaks)

    def _usable(self, dataset: Dataset) -> Dataset:
        """In chunks that leave room for the fit, and without the samples that read a hole."""
        dataset = dataset.with_room_for(_room_needed(dataset, self._layout, self._sky is None))
        total = dataset.ranks.total
        if not total(int(any(chunk.read().any() for chunk in dataset.chunks))):
            raise InputError("the timelines are all zero")
        if self._sky and self._sky.holes.any():
            dataset = dataset.select(self._campaign.clear_of(self._sky, self._layout.moves_peaks))
            if not total(int(any(chunk.whole_mask.any() for chunk in dataset.chunks))):
                raise InputError("every sample reads a pixel where the sky has no value")
        return dataset

    def _start(self, dataset: Dataset, vector: NDArray) -> Point:
        data = self._campaign.measured(dataset, self._sky)
        return Problem(data, self._layout, None if self._sky else vector).at(vector)

    def _approach(self, point: Point) -> Point:
        tolerance = NEAR * len(point.vector)
        return descend(point, measure_fisher(point, ROUGH), tolerance, self._progress).point

    def _rough_fit(self, dataset: Dataset, vector: NDArray) -> tuple[Point, Point]:
        start = self._start(dataset, vector)
        return start, self._approach(start)

    def _near_minimum(self, estimate_noise: bool) -> Point:
        """It leaves the dataset with its noise, and with repairs if the residual calls for them."""
        given, vector = self._dataset, self._layout.start
        stated = [None if estimate_noise and is_known(x) else x for x in given.noise]
        if not all(map(is_known, stated)):
            vector = self._estimate_noise(stated)
        start, point = self._rough_fit(self._dataset, vector)
        if not (given.cleans and given.noisy and None in given.repairs and shows_faults(point)):
            return point
        if vector is not self._layout.start:  # the faults may have led the noise's own fit astray
            start = self._start(self._dataset, self._layout.start)
        cleaning = FitCleaning(self._campaign, self._sky, self._rough_fit, start, point)
        repaired = cleaning.cleaned(given.with_noise(stated))
        if not any(repaired.repairs):
            return point
        self._dataset = repaired
        return self._rough_fit(repaired, cleaning.vector)[1]

    def _minimise(self, estimate_noise: bool) -> tuple[Descent, FisherMatrix]:
        size, point = len(self._layout), self._near_minimum(estimate_noise)
        for _ in range(ROUNDS):
            point = self._with_room(point)
            fisher = measure_fisher(point)
            descent = descend(point, fisher, THERE * size, self._progress)
            point, problem = descent.point, descent.point.problem
            if descent.gain < 10 * (NEAR * size + 1e-3 * (problem.samples - problem.freedom)):
                break
        return descent, fisher

    def _estimate_noise(self, stated: Sequence[NoiseModel | None]) -> NDArray:
        """Take it from the residuals of a rough fit, whose vector is returned.

        That fit uses as much of each observation's start as makes one chunk.
        """
        starts = self._dataset.leading()
        guess = noise_shown(starts, lambda number: starts.read(number).numpy(), stated)
        point = self._approach(self._start(starts.with_noise(guess), self._layout.start))
        residuals, absorbed = _residuals(point), point.problem.samples / point.problem.freedom
        noise = noise_shown(starts, lambda number: residuals(number) * absorbed**0.5, stated)
        self._dataset = self._dataset.with_noise(noise)
        return point.vector

    def _with_room(self, point: Point) -> Point:
        """Set up afresh if τ has outgrown the chunks' warm-up, or the peaks the sky's pixels."""
        dataset, layout, free_sky = self._dataset, self._layout, point.problem.free_sky
        tau = layout.to_si(point.vector)[layout.names == "tau"].max(initial=0)
        if len(dataset.plan.chunks) > len(dataset) and tau > WARM_UP_SLACK * self._warmed_for:
            self._dataset = dataset.with_acquisitions(lambda x: x.with_constants(tau=tau))
            self._warmed_for = tau
            return self._approach(self._start(self._dataset, point.vector))
        if free_sky and not free_sky.holds(point.models):
            return Problem(point.problem.data, layout, point.vector).at(point.vector)
        return point

    def _result(self, descent: Descent, fisher: FisherMatrix, bilinear: bool) -> Fit:
        point, dataset = descent.point, self._dataset
        verdict, by_detector, residuals = Verdict(point, fisher), np.zeros(0), None
        if not self._campaign.stranger:
            zeros = np.zeros((2, np.prod(detectors_of(self._campaign.reference))))
            chi_squared, counts = point.chunks.sum(chi_squared_by_detector, zeros)
            by_detector = chi_squared / counts.clip(1)
        if len(dataset) == 1 and dataset.members[0].in_memory:
            parts = [values for _, values, _ in pieces(dataset, 0, _residuals(point))]
            residuals = np.concatenate(parts, axis=-1) if len(parts) > 1 else parts[0]
        return Fit(
            estimates=verdict.estimates,
            covariance=verdict.covariance,
            degeneracies=verdict.degeneracies,
            blind=self._sky is None,
            bilinear=bilinear,
            converged=bool(descent.converged),
            covariance_complete=fisher.complete,
            chi_squared=float(point.chi_squared),
            degrees_of_freedom=point.problem.freedom - len(self._layout) + fisher.null.shape[1],
            detector_chi_squared=by_detector,
            residuals=residuals,
            cuts=Cuts.without_map(dataset) if any(dataset.repairs) else Cuts(),
        )

    @torch.no_grad()
    def write_residuals(self, paths: Sequence[str | PathLike], overwrite: bool = False) -> None:
        """Each observation less the model, chunk by chunk. All ranks call it; the first writes."""
        for number, (path, member) in enumerate(zip(paths, self._members, strict=True)):
            parts = pieces(self._dataset, number, _residuals(self._point))
            if self._dataset.ranks.rank:
                list(parts)
            else:
                fitted = self.fit.apply(member.acquisition(0, member.samples))
                write_pieces(path, fitted, member.noise, member.seed, parts, overwrite)


def _require_bilinear(campaign: Campaign, layout: Layout, asked: bool) -> None:
    moving = [name for name, constant in layout.constants.items() if constant.moves_peaks]
    if (asked or moving) and not is_bilinear(campaign.reference):
        fixed = isinstance(campaign.chain, Operator)
        raise InputError(
            f"{moving[0] if moving else 'bilinear=True'} needs the bilinear projection, since the "
            "nearest pixel has no gradient in position: "
            + (BILINEAR_CHAIN if fixed else "give --bilinear (bilinear=True)")
        )


def _room_needed(dataset: Dataset, layout: Layout, blind: bool) -> int:
    """The memory that a fit takes for each sample, as that of a batch of so many."""
    columns, maps = len(layout.shapes), dataset.outlines[0].maps["instrument.maps"]
    # A point holds its signal, two residuals and J; a blind one the sky's symmetries as well.
    copies = POINTS_HELD * (3 + columns) + 2 * columns + blind * (9 * maps + 3)
    extra = 4.0 * copies
    if layout.moves_peaks or layout.places.get("plate_angle", np.zeros(1)).size > 1:
        planes, detectors, _ = dataset.members[0].tod_shape
        extra += (POINTS_HELD + 1) * dataset.outlines[0].needs.per_sample / (planes * detectors)
    return 1 + ceil(extra / BATCH_BYTES)


def _residuals(point: Point) -> Reader:
    return lambda number: point.chunks.makers[number]().residual.numpy()
