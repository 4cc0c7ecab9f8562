"""Maps as missions publish them, brought to a model's unit, ordering, resolution and beam."""

from collections.abc import Sequence
from functools import cache, partial
from math import isqrt
from os import PathLike
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cmbclean.settings import Survey
from operators.core.harmonics import Harmonics
from operators.core.windows import beam_window, pixel_window
from qubicml.errors import InputError, reading
from qubicml.files.sky_file import healpix_table, read_mask, read_sky
from qubicml.files.sky_header import stated_frequency
from qubicml.sky.holes import filled
from qubicml.units import missing, nan_where_masked

MAX_SHARPENING = 2  # of the highest multipole
FREQUENCY_TOLERANCE = 0.08  # Planck's 30 GHz band is centred on 28.4
MAX_MISSING = 0.05  # of the sky


def require_bands(count: int, survey: Survey) -> None:
    if count != len(survey.frequencies_ghz):
        listed = ", ".join(f"{frequency:g}" for frequency in survey.frequencies_ghz)
        raise InputError(
            f"the model takes {len(survey.frequencies_ghz)} bands ({listed} GHz), not {count}"
        )


def with_holes_filled(maps: NDArray, holes: NDArray) -> NDArray:
    if holes.mean() > MAX_MISSING:
        raise InputError(
            f"{holes.mean():.0%} of the sky has no value, "
            f"and a whole-sky model fills at most {MAX_MISSING:.0%}"
        )
    return filled(maps, holes)


def to_resolution(sky: Any, fwhm_deg: float, survey: Survey) -> NDArray:
    """One RING map with a Gaussian beam of `fwhm_deg`, at the nside and beam of `survey`.

    Its a_ℓm up to 3 nside − 1 are multiplied by the ratio of the beams and of the pixel windows. A
    pixel is NaN if most of it has no value; smaller holes are filled.
    """
    import healpy

    sky, target = nan_where_masked(sky), Harmonics.of_scalars(survey.nside)
    nside, holes = healpy.npix2nside(len(sky)), missing(sky)
    if nside < survey.nside:
        raise InputError(f"its nside {nside} is coarser than the model's {survey.nside}")
    if not 0 <= fwhm_deg <= 180:
        raise InputError(f"a beam's FWHM is in degrees, from 0 to 180, not {fwhm_deg}")
    if nside == survey.nside and np.isclose(fwhm_deg, survey.fwhm_deg, 1e-3):
        return np.where(holes, np.nan, sky)
    present = beam_window(fwhm_deg, target.lmax) * pixel_window(nside, target.lmax)
    wanted = target.window(survey.fwhm_deg)
    if wanted[-1] > MAX_SHARPENING * present[-1]:
        raise InputError(
            f"a beam of {fwhm_deg:g}° is too wide for the model's {survey.fwhm_deg:g}° "
            "(the FWHM is in degrees, not arcminutes)"
        )
    # Plain quadrature is exact enough far below a map's own highest multipole.
    native, sky = Harmonics.of_scalars(nside, target.lmax), with_holes_filled(sky, holes)
    alm = native.analyse(native.refine(sky) if nside < 16 * survey.nside else sky)
    unknown = healpy.ud_grade(holes * 1.0, survey.nside) > 0.5 if holes.any() else False
    return np.where(unknown, np.nan, target.synthesise(alm * (wanted / present)[target.ell]))


def read_bands(
    paths: Sequence[str | PathLike],
    survey: Survey,
    fwhm_deg: Any,
    unit: Any = None,
    mask: Any = None,
) -> NDArray:
    """FITS maps in the survey's order of bands, as (band, pixel) for its cleaner.

    `fwhm_deg` is their beam, and `unit` serves where a header states none: one, or one for each.
    `mask` is a file whose zeros become holes.
    """
    require_bands(len(paths), survey)
    for name, given in ("beams", fwhm_deg), ("units", unit):
        if np.size(given) not in (1, len(paths)):
            raise InputError(
                f"{np.size(given)} {name} for {len(paths)} maps: give 1, or 1 for each"
            )
    for place, (path, frequency) in enumerate(zip(paths, survey.frequencies_ghz, strict=True), 1):
        with healpix_table(path) as table:
            stated = stated_frequency(table.header)
            if stated and abs(stated / frequency - 1) > FREQUENCY_TOLERANCE:
                raise InputError(
                    f"is at {stated:g} GHz, but the model's band {place} is at {frequency:g} GHz: "
                    "give the model's bands, in order of rising frequency"
                )

    kept_at = cache(partial(read_mask, mask))

    def read(path: str | PathLike, frequency: float, beam: float, fallback: Any) -> NDArray:
        temperature = read_sky(path, unit=fallback, frequency_ghz=frequency)[0]
        if mask:
            temperature[~kept_at(isqrt(len(temperature) // 12))] = np.nan
        with reading(path, "a HEALPix map"):
            return to_resolution(temperature, beam, survey)

    each = (np.broadcast_to(np.ravel(given), len(paths)) for given in (fwhm_deg, unit))
    maps = np.array(list(map(read, paths, survey.frequencies_ghz, *each)))
    if len(np.unique(np.nan_to_num(maps), axis=0)) < len(maps):
        raise InputError("two of the maps are the same, and each band needs its own")
    return maps
