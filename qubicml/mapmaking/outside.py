"""External maps as the sky outside the patch, which the side peaks see but hardly measure."""

import warnings
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from inverses.solvers.map_equations import well_covered
from inverses.solvers.normal import Prior
from qubicml.data.dataset import Dataset
from qubicml.data.external import ExternalMap
from qubicml.data.noise import NoiseModel
from qubicml.data.simulation import smooth
from qubicml.errors import InputError
from qubicml.instrument.bands import MapBand
from qubicml.mapmaking.equations import map_equations
from qubicml.mapmaking.map_maker import Sources
from qubicml.mapmaking.prior import external_prior
from qubicml.sky.emission import DUST_INDEX, DUST_TEMPERATURE_K, Component, emission

DUST = Component(1.0, 353, DUST_INDEX, temperature=DUST_TEMPERATURE_K)
LOWEST_GHZ = 90  # below which synchrotron is not faint beside the dust
BEAM_SLACK = 1.05  # a beam may be wider than a map's by this factor
NEGLIGIBLE_BEAM = 0.2  # of a pixel's side
LEAST_SIGMA = 1e-3  # in µK, for a noiseless map


def prior_outside_patch(sources: Sources, external: Sequence[ExternalMap] | None = None) -> Prior:
    """A prior that leaves each map's patch to the timelines, from `external` or the data's own.

    Each map takes the external map that has its own sub-bands, or else the least noisy sum of those
    from 90 GHz up that has its response to the CMB and to dust. One alone must lie in its band.
    """
    dataset = Dataset.of(sources)
    external, acquisition = dataset.external if external is None else external, dataset.acquisition
    nside, frequencies = acquisition.sky_space.nside, acquisition.instrument.frequencies
    if not external:
        raise InputError("the observations hold no external maps")
    if other := {x.nside for x in external} - {nside}:
        raise InputError(f"an external map is at nside {min(other)}, and the maps at {nside}")
    skies, sigmas = [], []
    for band, shares in zip(acquisition.map_bands(), acquisition.sub_band_shares, strict=True):
        parts = _mixture(external, band, frequencies[shares > 0], shares[shares > 0])
        skies.append(sum(weight * _under_beam(x, band.fwhm_deg) for weight, x in parts))
        sigmas.append(np.sqrt(np.sum([(weight * x.sigma) ** 2 for weight, x in parts], 0)))
    sigma = np.where(_patch(dataset)[:, None], np.inf, np.maximum(sigmas, LEAST_SIGMA))
    return external_prior(acquisition, skies, sigma)


def own_prior(dataset: Dataset) -> Prior | None:
    """That from the external maps which came with the observations, if they can serve."""
    if not (external := dataset.external):
        return None
    try:
        return prior_outside_patch(dataset, external)
    except InputError as error:
        warnings.warn(f"the external maps are not used, since {error}", stacklevel=2)
        return None


def _patch(dataset: Dataset) -> NDArray:
    """(map, pixel). The hit map is the same for any noise, so none need be estimated for it."""
    noise = [x.noise or NoiseModel.of(x.acquisition(0, 1)) for x in dataset.members]
    equations = map_equations(dataset.with_noise(noise), keep=False)
    patch = np.zeros((len(equations.coverage), 12 * equations.space.nside**2), bool)
    patch[:, equations.space.pixel_numbers] = well_covered(equations.coverage)
    return patch


def _under_beam(external: ExternalMap, fwhm_deg: float) -> NDArray:
    extra = np.radians(np.sqrt(max(fwhm_deg**2 - external.fwhm_deg**2, 0)))
    # A beam far below the pixels' size changes a map by less than its transforms would ring.
    negligible = extra < NEGLIGIBLE_BEAM * np.sqrt(np.pi / 3) / external.nside
    return external.sky if negligible else smooth(external.sky[None], external.nside, extra)[0]


def _mixture(
    external: Sequence[ExternalMap], band: MapBand, frequencies: NDArray, shares: NDArray
) -> list[tuple[float, ExternalMap]]:
    """The weights and the maps that stand for a map with these shares of its sub-bands."""
    usable = [
        x
        for x in external
        if x.frequency_ghz > LOWEST_GHZ
        and x.fwhm_deg <= BEAM_SLACK * band.fwhm_deg
        and np.isfinite(x.sigma).any()
    ]
    for x in usable:
        if x.frequencies_ghz.shape == shares.shape and np.allclose(x.frequencies_ghz, frequencies):
            return [(1, x)]
    dust = np.array([x.weights @ emission([DUST], x.frequencies_ghz)[:, 0] for x in usable])
    if len(np.unique(dust)) > 1:
        # The smallest weights, in units of each map's noise, that give both responses.
        noise = np.array([np.median(x.sigma[np.isfinite(x.sigma)]) + LEAST_SIGMA for x in usable])
        wanted = 1, shares @ emission([DUST], frequencies)[:, 0]
        weights = np.linalg.lstsq(np.array([1 / noise, dust / noise]), wanted)[0] / noise
        return list(zip(weights, usable, strict=True))
    if usable and band.low_ghz <= usable[0].frequency_ghz <= band.high_ghz:
        return [(1, usable[0])]
    raise InputError(
        f"no external maps can stand for the map at {band.frequency_ghz:.0f} GHz: it needs one in "
        f"its band, or two above {LOWEST_GHZ} GHz, with beams no wider than {band.fwhm_deg:.3g}°"
    )
