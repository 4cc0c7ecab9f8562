"""External maps on the pixels that the components are solved for."""

from collections.abc import Sequence

import numpy as np
import scipy  # loads its parts when they are first used, which keeps commands quick to start
import torch
from numpy.typing import NDArray

from inverses.solvers.channels import ExternalMaps
from operators.core.spaces import SkySpace
from qubicml.data.external import ExternalMap
from qubicml.data.simulation import pixel_averages
from qubicml.errors import InputError
from qubicml.instrument.beams import FWHM_PER_SIGMA
from qubicml.instrument.model import Instrument
from qubicml.instrument.sky_model import ELL, sky_power

NOISELESS_UK = 0.1  # the noise that weights a map which states none
# Pixels hold the sky's structure up to this ℓ for each unit of their nside.
FINEST_ELL = 2.5


def unresolved_variance(external: ExternalMap, instrument: Instrument) -> NDArray:
    """What a continuous sky adds to a pixel's (IQU, 1) from scales below its model's detail."""
    sky = instrument.settings.sky
    if not sky.continuous:
        return np.zeros((3, 1))
    radius = ELL / (3**0.5 * sky.nside)  # that of a disc as large as a pixel, times ℓ
    kept = np.square(2 * scipy.special.j1(radius) / radius)
    kept *= np.exp(-np.square(ELL * np.radians(external.fwhm_deg) / FWHM_PER_SIGMA))
    kept *= FINEST_ELL * instrument.detail_nside < ELL
    return (sky_power(external.frequency_ghz) @ kept)[[0, 1, 1], None]


def on_pixels(
    external: Sequence[ExternalMap], space: SkySpace, instrument: Instrument, free_offsets: bool
) -> ExternalMaps:
    """The maps and their weights, averaged over the pixels of `space`."""
    skies, weights = np.zeros((2, len(external), *space.shape[-2:]))
    seen = np.s_[: len(space.stokes), space.pixel_numbers]
    for number, one in enumerate(external):
        name = f"the external map at {one.frequency_ghz:.0f} GHz"
        if one.nside < space.nside:
            raise InputError(f"{name} has nside {one.nside}, below the {space.nside} sought")
        variance = pixel_averages(one.sigma**2, space.nside) * (space.nside / one.nside) ** 2
        variance = (variance + unresolved_variance(one, instrument))[seen]
        skies[number] = np.nan_to_num(pixel_averages(one.sky, space.nside)[seen])
        weights[number] = 1 / np.where(variance > 0, variance, NOISELESS_UK**2)
        if not weights[number].any():
            raise InputError(f"{name} has no value where the scan looks")
    children = (instrument.detail_nside // space.nside) ** 2
    return ExternalMaps(torch.from_numpy(skies), torch.from_numpy(weights), free_offsets, children)
