"""Fitting the instrument's constants to an observation."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from ducc0.healpix import Healpix_Base
from numpy.typing import NDArray

from qubicml.data.noise import NoiseModel
from qubicml.data.observation import Observation
from qubicml.data.simulation import sub_band_skies
from qubicml.errors import InputError
from qubicml.fitting.descent import Descent, Progress, descend
from qubicml.fitting.information import ROUGH, measure_information
from qubicml.fitting.model import Model, as_rows, row_products
from qubicml.fitting.parameters import Layout, Wanted
from qubicml.fitting.problem import Point, Problem
from qubicml.fitting.result import Fit, with_bilinear
from qubicml.fitting.verdict import Verdict

# The χ² that a last step may be expected to gain, for each value: near the minimum, and at it.
NEAR, THERE = 1.0, 1e-3
ROUNDS = 3
# A sample is left out if the sky's holes hold more than this share of what it reads.
HOLE_SHARE = 1e-6
# Estimated noise is kept above this share of the timelines' RMS, well clear of float32's rounding.
QUIETEST = 1e-5


@torch.no_grad()
def calibrate(
    observation: Observation,
    parameters: Wanted,
    sky: Any = None,
    *,
    presmoothed: bool = False,
    bilinear: bool = False,
    estimate_noise: bool = False,
    progress: Progress | None = None,
) -> Fit:
    """Minimise (d − H(θ) s)ᵀ W (d − H(θ) s) and the priors over the constants θ.

    Args:
        parameters: names such as "tau" or "gain:detector", or `Parameter`s.
        sky: s in µK_CMB, as `observe` takes it. Without it the fit is blind, and solves for s too.
        presmoothed: the sky already holds the peak's Gaussian.
        bilinear: use the bilinear projection, whatever the observation's settings say.
        estimate_noise: take W from the residuals, as is done if the observation states no noise.
    """
    if bilinear:
        observation = replace(observation, acquisition=with_bilinear(observation.acquisition))
    acquisition = observation.acquisition
    layout = Layout(acquisition, parameters)
    moving = layout.names[layout.kinds == "position"]
    if moving.size and acquisition.settings.sky.projection != "bilinear":
        raise InputError(
            f"{moving[0]} needs the bilinear projection, since the nearest pixel has no gradient "
            "in position: give --bilinear (bilinear=True)"
        )
    if not observation.tod.any():
        raise InputError("the timelines are all zero")
    if sky is not None:
        sky = sub_band_skies(acquisition, sky, presmoothed)
        observation = _without_holes(observation, np.isnan(sky).any((0, 1)), bool(moving.size))
        sky = np.nan_to_num(sky)

    noise, vector = observation.noise, layout.start
    if estimate_noise or noise is None or not noise.sigma.any():
        guess = _noise_of(observation.tod, observation)
        point = _approach(Problem(observation, guess, layout, sky).at(vector), progress).point
        absorbed = (point.problem.samples / point.problem.freedom) ** 0.5
        noise, vector = _noise_of(_residuals(point) * absorbed, observation), point.vector

    problem = Problem(observation, noise, layout, sky)
    descent = _approach(problem.at(vector), progress)
    for _ in range(ROUNDS):
        point = _with_room_on_the_sky(descent.point)
        information = measure_information(point)
        descent = descend(point, information, THERE * len(layout), progress)
        if descent.gain < 10 * (NEAR * len(layout) + 1e-3 * (problem.samples - problem.freedom)):
            break

    point, verdict = descent.point, Verdict(descent.point, information)
    chi_squared = row_products(
        as_rows([point.residual]), as_rows([point.weighted_residual])
    ).ravel()
    counts = len(acquisition.pointing) if observation.valid is None else observation.valid.sum(-1)
    return Fit(
        estimates=verdict.estimates,
        covariance=verdict.covariance,
        degeneracies=verdict.degeneracies,
        blind=sky is None,
        bilinear=bool(bilinear or moving.size),
        converged=bool(descent.converged),
        covariance_complete=information.complete,
        chi_squared=point.chi_squared,
        degrees_of_freedom=problem.freedom - len(layout) + information.null.shape[1],
        detector_chi_squared=chi_squared / np.ravel(counts).clip(1),
        residuals=_residuals(point) * (1 if observation.valid is None else observation.valid),
    )


def _approach(point: Point, progress: Progress | None) -> Descent:
    return descend(point, measure_information(point, ROUGH), NEAR * len(point.vector), progress)


def _with_room_on_the_sky(point: Point) -> Point:
    """A blind fit's sky is set up afresh if the peaks have left its pixels."""
    problem = point.problem
    if (
        not problem.free_sky
        or np.isin(point.model.acquisition.table.pixels, problem.free_sky.pixels).all()
    ):
        return point
    problem.set_up_sky(point.vector)
    return problem.at(point.vector)


def _residuals(point: Point) -> NDArray:
    return point.residual.numpy().reshape(point.model.acquisition.tod_shape)


def _noise_of(timelines: NDArray, observation: Observation) -> NoiseModel:
    """The noise that `timelines` show: uniform and white if the observation states none at all."""
    from qubicml.data.noise_estimation import fit_noise

    def rms(values: NDArray) -> float:
        where = True if observation.valid is None else observation.valid
        return np.sqrt(np.square(values, dtype=float).mean(where=where))

    noise = observation.noise
    if noise is None or noise.sigma.any():
        noise = fit_noise(timelines, observation.valid, observation.acquisition)
    else:
        noise = replace(noise.white(), sigma=noise.sigma + rms(timelines))
    return replace(noise, sigma=noise.sigma.clip(QUIETEST * rms(observation.tod)))


def _without_holes(observation: Observation, holes: NDArray, moving: bool) -> Observation:
    """Flag the samples that read a pixel where the sky has no value, or may come to."""
    if not holes.any():
        return observation
    model = Model(observation.acquisition)
    if moving:
        around = Healpix_Base(model.space.nside, "RING").neighbors(np.flatnonzero(holes))
        holes[around[around >= 0]] = True
    skies = torch.zeros(2, *model.space.shape)
    skies[0, ..., 0, :], skies[1, ..., 0, :] = torch.from_numpy(holes), 1
    in_holes, in_all = model(skies).numpy().reshape(2, *observation.tod.shape)
    valid = in_holes <= HOLE_SHARE * in_all
    valid = valid if observation.valid is None else valid & observation.valid
    if not valid.any():
        raise InputError("every sample reads a pixel where the sky has no value")
    return replace(observation, tod=observation.tod * valid, valid=valid)
