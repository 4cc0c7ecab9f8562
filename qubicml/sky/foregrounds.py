"""Galactic foregrounds: built-in dust and synchrotron, or PySM's presets."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from operators.core.harmonics import Harmonics
from qubicml.errors import InputError
from qubicml.sky.emission import DUST_INDEX, DUST_TEMPERATURE_K, relative_emission
from qubicml.sky.fields import gaussian_sky, power_law, unit_field

FIELD_HEIGHT = np.sin(np.radians(58))  # |sin b| of QUBIC's field
INDEX_KNEE = 20  # the ℓ below which an index's spectrum flattens, so that it varies within a patch


@dataclass(frozen=True)
class Foreground:
    """Log-normal emission that brightens toward the Galactic plane, with Gaussian E and B under it.

    Amplitudes are in µK_CMB at `pivot_ghz` and at the latitude of QUBIC's field. Powers are
    ℓ(ℓ + 1) C_ℓ/2π at ℓ = 80.
    """

    pivot_ghz: float
    index: float  # β, as in `Component`
    temperature: float | None  # of dust, in K
    mean: float
    tt: float
    ee: float
    bb: float
    slope: float
    plane_width: float  # in sin b
    index_scatter: float = 0  # the index's spread across the sky, with C_ℓ ∝ (ℓ + 20)⁻³

    def spectra(self, lmax: int) -> NDArray:
        """C_ℓ at the pivot, as rows TT, EE, BB and TE."""
        correlated = 0.35 * np.sqrt(self.tt * self.ee)
        return np.outer([self.tt, self.ee, self.bb, correlated], power_law(lmax, self.slope))

    def spectrum(self, frequencies: NDArray, index_shift: Any = 0.0) -> NDArray:
        """The emission in µK_CMB over that at the pivot, as (frequency, pixel).

        `index_shift` is added to the index. It is a map, or a number, which counts as one pixel.
        """
        index = self.index + index_shift
        return relative_emission(frequencies, self.pivot_ghz, index, self.temperature)

    def draw(
        self,
        harmonics: Harmonics,
        frequencies: NDArray,
        generator: np.random.Generator,
    ) -> NDArray:
        """A new sky on the pixels of `harmonics`, as (frequency, IQU, pixel) in µK_CMB."""
        height = np.abs(harmonics.directions[:, 2])
        sky = gaussian_sky(harmonics, self.spectra(harmonics.lmax), generator)
        contrast = sky[0] / self.mean
        profile = ((FIELD_HEIGHT + self.plane_width) / (height + self.plane_width)) ** 1.2
        envelope = profile * np.exp(contrast - contrast.var() / 2)
        template = np.array([self.mean * envelope, *(sky[1:] * envelope**0.8)])
        shift: Any = 0.0
        if self.index_scatter:
            shape = (np.arange(harmonics.lmax + 1) + INDEX_KNEE) ** -3.0
            shift = self.index_scatter * unit_field(harmonics, shape, generator)
        return self.spectrum(frequencies, shift)[:, None] * template


# Polarised amplitudes and spectra are near those that BICEP/Keck and Planck find in this field.
DUST = Foreground(
    pivot_ghz=353,
    index=DUST_INDEX,
    temperature=DUST_TEMPERATURE_K,
    mean=400,
    tt=400,
    ee=8.8,
    bb=4.4,
    slope=-0.42,
    plane_width=0.02,
)
SYNCHROTRON = Foreground(
    pivot_ghz=23,
    index=-3.1,
    temperature=None,
    mean=120,
    tt=60,
    ee=3,
    bb=1,
    slope=-0.8,
    plane_width=0.05,
)


def built_in_foregrounds(
    harmonics: Harmonics,
    frequencies: NDArray,
    generator: np.random.Generator,
    dust_index_scatter: float = 0,
) -> NDArray:
    """A new draw of dust and synchrotron, as (frequency, IQU, pixel) in µK_CMB."""
    dust, synchrotron = (
        part.draw(harmonics, frequencies, generator)
        for part in (replace(DUST, index_scatter=dust_index_scatter), SYNCHROTRON)
    )
    return dust + synchrotron


def pysm_sky(presets: Sequence[str], nside: int) -> Any:
    """A `pysm3.Sky` in µK_CMB. PySM finds its own templates."""
    for name in presets:
        _refuse_coarse_templates(name, _pysm_preset(name), nside)
    from pysm3 import Sky

    try:
        return Sky(nside=nside, preset_strings=list(presets), output_unit="uK_CMB")
    except OSError as error:
        raise InputError(f"PySM could not load a template: {error}") from None


def pysm_foregrounds(
    presets: Sequence[str], nside: int, frequencies: NDArray, bandwidths: Any = None
) -> NDArray:
    """PySM's presets, as (frequency, IQU, pixel) in µK_CMB.

    The continuum is that at each frequency. A CO line is spread over the band that holds it, of
    those `bandwidths` wide about the frequencies, all in GHz.
    """
    from astropy.units import GHz

    lines = [name for name in presets if _pysm_preset(name).get("class") == "COLines"]
    if lines and bandwidths is None:
        raise InputError(
            f"PySM's {lines[0]!r} is a set of lines, whose brightness depends on the width of the "
            "band: give bandwidths, in GHz"
        )
    total = np.zeros((len(frequencies), 3, 12 * nside**2))
    if continuum := [name for name in presets if name not in lines]:
        sky = pysm_sky(continuum, nside)
        for band, nu in zip(total, frequencies, strict=True):
            band += sky.get_emission(nu * GHz).value
    if lines:
        sky, widths = pysm_sky(lines, nside), np.broadcast_to(bandwidths, len(frequencies))
        for band, nu, width in zip(total, frequencies, widths, strict=True):
            if width:
                band += sky.get_emission((nu + width * np.linspace(-0.5, 0.5, 9)) * GHz).value
    return total


def _pysm_preset(name: str) -> dict:
    try:
        from pysm3.sky import PRESET_MODELS
    except ImportError:
        raise InputError("PySM presets need the 'pysm' extra: pip install '.[pysm]'") from None
    if name not in PRESET_MODELS:
        raise InputError(f"PySM has no preset {name!r}")
    return PRESET_MODELS[name]


def _refuse_coarse_templates(preset: str, configuration: dict, nside: int) -> None:
    """PySM would repeat their pixels without a word."""
    from astropy.io import fits
    from pysm3.utils import RemoteData

    for key, value in configuration.items():
        if isinstance(value, dict):
            _refuse_coarse_templates(preset, value, nside)
        elif key.lower() in ("map_i", "map_q", "map_u", "map_iqu") and "{nside}" not in value:
            try:
                native = fits.getval(RemoteData().get(value), "NSIDE", 1)
            except OSError as error:
                raise InputError(f"PySM could not load {value}: {error}") from None
            if native < nside:
                raise InputError(
                    f"PySM's {preset!r} has a template at nside {native}, coarser than {nside}: "
                    f"use nside {native} or less, or the built-in foregrounds"
                )
