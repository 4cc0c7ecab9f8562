"""Observing a sky."""

import math
from functools import reduce
from typing import Any

import numpy as np
import torch
from ducc0.healpix import Healpix_Base
from numpy.typing import NDArray

from operators.core.spaces import SkySpace
from operators.instrument.interpolation import SmoothInterpolation
from operators.instrument.smoothing import PeakGaussian
from qubicml.atmosphere.emission import emission_timelines
from qubicml.data.faults import Faults
from qubicml.data.model_choice import model_for_truth
from qubicml.data.noise import NoiseModel, share_of_survey, stated_noise
from qubicml.data.observation import Observation
from qubicml.errors import InputError
from qubicml.instrument.acquisition import Acquisition
from qubicml.instrument.bright_source import source_timelines
from qubicml.memory import require_room_for_skies
from qubicml.units import missing, nan_where_masked


def observe(
    acquisition: Acquisition,
    sky: Any,
    noiseless: bool = False,
    presmoothed: bool = False,
    seed: int | None = None,
) -> Observation:
    """d = H G s + n, for a sky in µK_CMB, Galactic and RING.

    `sky` is (stokes, pixel), or (band, stokes, pixel) with one sky for all bands, each map or each
    sub-band. `presmoothed` says that it already holds the peak's Gaussian G. H and the sky's nside
    and sub-bands are those of `acquisition.truth`.
    """
    truth = acquisition.truth
    tod = signal_and_source(truth, sub_band_skies(truth, sky, presmoothed))
    if (seed := noise_seed(acquisition, noiseless, seed)) is not None:
        tod += NoiseModel.of(acquisition).draw(acquisition, seed)
        if truth.settings.atmosphere.emits:
            tod += emission_timelines(truth, seed, share_of_survey(truth))
        faults = Faults(acquisition, seed)
        for plane, values in enumerate(tod):
            faults.spoil(values, plane)
    return Observation(
        model_of_simulation(acquisition, sky, presmoothed),
        tod,
        noise=stated_noise(acquisition),
        seed=seed,
    )


def model_of_simulation(acquisition: Acquisition, sky: Any, presmoothed: bool) -> Acquisition:
    """The model to store with timelines of this sky.

    It is the acquisition, with what its settings leave unstated chosen to suit a finer `truth`, and
    with a slope in each map unless that is stated or the sky has none.
    """
    settings, chosen = acquisition.settings, acquisition.settings.instrument
    skies = math.prod(np.shape(sky)[:-2])
    if skies == chosen.sub_bands or not (presmoothed or chosen.maps > len(chosen.bands_ghz)):
        settings = settings.with_open_slopes()
    if settings.truth != type(settings.truth)():
        return model_for_truth(acquisition.with_settings(settings))
    return acquisition.with_settings(settings)


def noise_seed(acquisition: Acquisition, noiseless: bool, seed: int | None) -> int | None:
    """The one given, the settings', or a new one; None if there is to be no noise."""
    settings = acquisition.settings.noise
    if noiseless or not settings.simulate:
        return None
    seeds = seed, settings.seed, int(np.random.default_rng().integers(2**62))
    return next(x for x in seeds if x is not None)


def signal(acquisition: Acquisition, skies: NDArray) -> NDArray:
    """H s in float32, for the result of `sub_band_skies`."""
    skies = on_grid(acquisition, skies)
    seen = skies[..., acquisition.table.pixels]
    if holes := np.count_nonzero(np.isnan(seen).any((0, 1))):
        raise InputError(
            f"the sky has no value in {holes} of the {seen.shape[-1]} pixels that the scan sees"
        )
    with torch.no_grad():
        timelines = acquisition.operator()["U":](skies.reshape(acquisition.sub_band_space.shape))
    return timelines.float().numpy().reshape(acquisition.tod_shape)


def signal_and_source(acquisition: Acquisition, skies: NDArray) -> NDArray:
    """With the settings' bright source, if they have one."""
    tod = signal(acquisition, skies)
    return tod + source_timelines(acquisition) if acquisition.settings.source.body else tod


def nside_of(skies: NDArray) -> int:
    return math.isqrt(skies.shape[-1] // 12)


def on_grid(acquisition: Acquisition, skies: NDArray) -> NDArray:
    """Skies at the nside that the peaks read. Coarser ones are interpolated where they are seen."""
    nside, grid = nside_of(skies), acquisition.sub_band_space
    if nside == grid.nside:
        return skies
    table = acquisition.table
    pixels = np.unique(table.nested(table.pixels) // (grid.nside // nside) ** 2)
    finer = SmoothInterpolation(grid.replace(nside=nside, bands=len(skies)), grid.nside, pixels)
    whole = np.zeros((*skies.shape[:2], 12 * grid.nside**2), np.float32)
    whole[..., finer.output_space.pixel_numbers] = finer(skies.astype(np.float32))
    return whole


def pixel_averages(skies: NDArray, nside: int) -> NDArray:
    """Whole RING skies (..., pixel), averaged over the pixels of an nside that is no finer."""
    if (finer := nside_of(skies)) == nside:
        return skies
    nested = Healpix_Base(nside, "NEST").ring2nest(np.arange(12 * nside**2))
    count, to_ring = (finer // nside) ** 2, Healpix_Base(finer, "NEST").nest2ring
    children = (skies[..., to_ring(nested * count + child)] for child in range(count))
    return reduce(np.add, children) / count


def sub_band_skies(acquisition: Acquisition, sky: Any, presmoothed: bool = False) -> NDArray:
    """What each sub-band sees, as (sub-band, stokes, pixel), NaN where the sky has no value.

    For a continuous model the sky may have any nside from the maps' to the grid's, and keeps it.
    """
    space, count = acquisition.sky_space, len(acquisition.instrument.sub_bands)
    skies = np.array(nan_where_masked(sky), dtype=float, ndmin=3)
    if (nside := nside_of(skies)).bit_count() == 1:
        space = space.replace(nside=min(max(nside, space.nside), acquisition.sub_band_space.nside))
    require_room_for_skies(space.nside, count)
    skies = skies[:, :1] if space.stokes == "I" and skies.shape[1] == 3 else skies
    allowed = sorted({1, space.bands or 1, count})
    if skies.shape[1:] != space.shape[-2:] or len(skies) not in allowed:
        choices = " or ".join(map(str, allowed))
        raise InputError(
            f"the sky has shape {np.shape(sky)}; give {choices} of shape {space.shape[-2:]}"
        )
    skies[missing(skies)] = np.nan
    if 1 < len(skies) < count:
        skies = np.array(
            [np.tensordot(row[row != 0], skies[row != 0], 1) for row in acquisition.sub_band_mixing]
        )
    skies = skies if len(skies) == count else skies.repeat(count, axis=0)
    widths = acquisition.instrument.peak_fwhm(acquisition.instrument.frequencies)
    for one, fwhm in () if presmoothed else zip(skies, widths, strict=True):
        one[:] = smooth(one[None], space.nside, fwhm)[0]
    return skies


def smooth(skies: NDArray, nside: int, fwhm: Any) -> NDArray:
    """Skies (band, stokes, pixel) under Gaussians in radians. NaN stays, and does not spread."""
    gaussian = PeakGaussian(SkySpace(nside, stokes="IQU"[: skies.shape[1]], bands=len(skies)), fwhm)
    known = ~np.isnan(skies).any(1, keepdims=True)
    # HEALPix's quadrature would leave ripples of 1e-3 of the mean near the poles.
    mean = np.zeros((*skies.shape[:2], 1))
    mean[:, :1] = np.nansum(skies[:, :1] * known, -1, keepdims=True) / known.sum(
        -1, keepdims=True
    ).clip(1)
    smoothed = gaussian(np.where(known, skies - mean, 0)).numpy()
    if not known.all():
        support = PeakGaussian(SkySpace(nside, stokes="I", bands=len(skies)), fwhm)(known).numpy()
        smoothed /= np.where(known, support, np.nan)
    return smoothed + mean


def maps_of(acquisition: Acquisition, skies: NDArray, nside: int | None = None) -> NDArray:
    """The result of `sub_band_skies`, weighted into maps and averaged over their pixels."""
    weighted = np.tensordot(acquisition.sub_band_shares, skies, 1)
    return pixel_averages(weighted, nside or acquisition.sky_space.nside)


def expected_maps(acquisition: Acquisition, sky: Any, presmoothed: bool = False) -> NDArray:
    """What reconstruction aims at, as (map, stokes, pixel), for a sky as `observe` takes it."""
    truth = acquisition.truth
    return maps_of(truth, sub_band_skies(truth, sky, presmoothed), acquisition.sky_space.nside)
