"""A fitted source as a part of maps."""

import numpy as np
from ducc0.healpix import Healpix_Base
from numpy.typing import NDArray

from qubicml.instrument.bright_source import REACH
from qubicml.sources.fit import SourceModel

POINTS_PER_SIGMA = 3  # at which a pixel is averaged
PLACES = 64  # along the path of a source that moves across the maps


def path_in_maps(model: SourceModel, to_instrument: NDArray, weight: NDArray) -> NDArray:
    """Directions (place, 3) that each hold an equal share of the `weight` of its samples.

    `to_instrument` turns the maps' axes into the instrument's at each sample.
    """
    shares = (np.arange(PLACES) + 0.5) / PLACES * weight.sum()
    samples = np.searchsorted(weight.cumsum(), shares)
    return np.einsum("tij,ti->tj", to_instrument[samples], model.direction()[samples])


def image(model: SourceModel, path: NDArray, nside: int, pixels: NDArray) -> NDArray:
    """In µK_CMB as (map, pixel): the source under each map's beam, averaged over RING `pixels`."""
    variances, width = model.variances, np.sqrt(np.pi / 3) / nside
    finer = 2 ** int(np.ceil(np.log2(max(POINTS_PER_SIGMA * width / variances.min() ** 0.5, 1))))
    coarse, reach = Healpix_Base(nside, "NEST"), REACH * variances.max() ** 0.5 + width
    nested = coarse.ring2nest(pixels.astype(np.int64))
    centres, values = coarse.pix2vec(nested), np.zeros((len(variances), len(pixels)))
    for place in path:
        near = np.flatnonzero(centres @ place > np.cos(reach))
        children = nested[near, None] * finer**2 + np.arange(finer**2)
        cosines = Healpix_Base(nside * finer, "NEST").pix2vec(children) @ place
        values[:, near] += np.exp((cosines - 1) / variances[:, None, None]).mean(-1)
    peaks = model.fluxes / (2 * np.pi * variances) / len(path)
    return model.acquisition.sub_band_shares @ (peaks[:, None] * values)
