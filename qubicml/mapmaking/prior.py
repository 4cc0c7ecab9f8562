"""External maps, such as Planck's, as a prior on the reconstruction."""

from typing import Any

import numpy as np

from inverses.solvers.normal import Prior
from qubicml.data.simulation import smooth
from qubicml.errors import InputError
from qubicml.instrument.acquisition import Acquisition
from qubicml.units import missing


def external_prior(
    acquisition: Acquisition, sky: Any, sigma: Any, fwhm_deg: float | None = None
) -> Prior:
    """A prior from one external map for each map sought, as (map, stokes, pixel) in µK_CMB.

    `sigma` is their noise in each pixel. NaN or UNSEEN in either leaves that pixel to the
    timelines. Maps with the beam `fwhm_deg` are smoothed to each band's resolution; without it they
    must have that resolution already.
    """
    space, bands = acquisition.sky_space, acquisition.map_bands()
    shape, stokes = (len(bands), *space.shape[-2:]), len(space.stokes)
    sky, sigma = (np.array(x, dtype=float, ndmin=3)[:, :stokes] for x in (sky, sigma))
    if sky.shape != shape:
        raise InputError(f"the prior needs one external map for each map, {shape}, not {sky.shape}")
    sky[missing(sky)] = np.nan
    if fwhm_deg is not None:
        finest = min(band.fwhm_deg for band in bands)
        if fwhm_deg > finest:
            raise InputError(
                f"external maps with a {fwhm_deg}° beam are coarser than the {finest:.3f}° sought"
            )
        extra = np.sqrt([band.fwhm_deg**2 - fwhm_deg**2 for band in bands])
        sky = smooth(sky, space.nside, np.radians(extra))
    unknown = np.isnan(sky) | missing(sigma)
    if not (unknown | (sigma > 0)).all():
        raise InputError("the external maps' noise must be above zero")
    return Prior(
        np.where(unknown, 0, sky).reshape(space.shape),
        np.where(unknown, np.inf, sigma).reshape(space.shape),
    )
