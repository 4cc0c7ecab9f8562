"""The maps of one observation on their patch: their pixels, bands, beams and noise."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from inverses.solvers.normal import PATCH_SHARE
from operators.core.harmonics import Harmonics
from operators.core.spaces import SkySpace
from operators.core.windows import beam_window, pixel_window
from qubicml.data.external import pixel_noise
from qubicml.errors import InputError
from qubicml.instrument.acquisition import Acquisition
from qubicml.settings import ExternalBand, Settings
from qubicml.sky.neighbours import smoothed
from qubicml.units import missing, nan_where_masked

# The rim around the patch ends at this fraction of the peak coverage, where the taper reaches zero.
RIM_COVERAGE = 0.03
MIN_PIXELS = 100
NOISE_TOLERANCE = 0.25  # between the maps given and those that a model was made for
#: The rows T, E and B, or I, Q and U, in terms of temperature and polarisation.
KIND_OF_ROW = [0, 1, 1]
#: The fields that files hold under other names.
STORED_NAMES = {"bandpasses": "shares", "noise_spectra": "colour"}


def require_cleanable(settings: Settings, external: Sequence[ExternalBand]) -> None:
    if settings.sky.stokes != "IQU":
        raise InputError("the cleaner of a patch needs maps of I, Q and U")
    if settings.instrument.maps + len(external) < 2:
        raise InputError(
            "cleaning needs two bands: raise instrument.maps, or add a [[run.external]]"
        )


@dataclass(frozen=True, eq=False)
class Patch:
    """Maps on their patch, and on a rim around it across which they are tapered. In µK_CMB.

    The patch is that of `Maps.patch`: the solved pixels with a coverage above `PATCH_SHARE` of its
    peak, here in every map. The instrument's maps come first among the bands, then external ones.
    """

    nside: int
    pixels: NDArray  # RING numbers, of the patch and its rim
    deep: NDArray  # (pixel,): true on the patch, and false on the rim
    depth: NDArray  # (pixel,): the smoothed coverage, over its greatest value
    sigma: NDArray  # (band, IQU, pixel)
    frequencies: NDArray  # (sub-band,), in GHz
    bandpasses: NDArray  # (band, sub-band): each sub-band's weight in each map
    own_bands: int
    beams: NDArray  # (band, TEB, ℓ): the response of each map to the sky
    window: NDArray  # (ℓ,): that of the cleaned map
    fwhm_deg: float  # the Gaussian in `window`: the widest of the instrument's
    #: (all or half the data, T or P, ℓ, band, band): the covariance of noise/σ, 1 if white.
    noise_spectra: NDArray
    #: (draw, band, IQU, pixel): errors that the calibration may have left.
    systematics: NDArray

    @classmethod
    def of(
        cls,
        acquisition: Acquisition,
        maps: Any,
        external: Sequence[ExternalBand] = (),
        with_pixel_window: bool = False,
    ) -> Self:
        """From `Maps` or `read_maps`. The noise is white until `InstrumentSource` measures it."""
        nside, own = maps.nside, len(maps.sky)
        require_cleanable(acquisition.settings, external)
        solved = np.flatnonzero(~missing(maps.sigma).any((0, 1)))
        relative = (maps.coverage / maps.coverage.max(-1, keepdims=True)).min(0)
        depth = smoothed(relative[solved], nside, solved)
        pixels, depth = solved[depth > RIM_COVERAGE], depth[depth > RIM_COVERAGE]
        deep = relative[pixels] > PATCH_SHARE
        if deep.sum() < MIN_PIXELS:
            raise InputError(
                f"only {deep.sum()} pixels are on the patch of every map, and cleaning needs "
                f"{MIN_PIXELS}: raise sky.nside or scan more"
            )

        instrument, lmax = acquisition.instrument, 3 * nside - 1
        bandpasses = np.zeros((own + len(external), len(instrument.frequencies) + len(external)))
        bandpasses[:own, : len(instrument.frequencies)] = acquisition.sub_band_shares
        bandpasses[own:, len(instrument.frequencies) :] = np.eye(len(external))
        widths = np.degrees(instrument.peak_fwhm(instrument.frequencies))
        widths = np.r_[widths, [band.fwhm_deg for band in external]]
        pixel = pixel_window(nside, lmax) if with_pixel_window else 1
        beams = bandpasses @ [beam_window(width, lmax) * pixel for width in widths]
        fwhm = max(band.fwhm_deg for band in acquisition.map_bands())
        ones = np.ones(len(pixels))
        outside = [pixel_noise(band.noise_uk_arcmin, nside) * ones for band in external]
        return cls(
            nside=nside,
            pixels=pixels,
            deep=deep,
            depth=depth / depth.max(),
            sigma=np.array([*maps.sigma[..., pixels], *outside]),
            frequencies=np.r_[instrument.frequencies, [band.frequency_ghz for band in external]],
            bandpasses=bandpasses,
            own_bands=own,
            beams=beams[:, None].repeat(3, 1),
            window=beam_window(fwhm, lmax) * pixel,
            fwhm_deg=fwhm,
            noise_spectra=np.eye(len(bandpasses)) * np.ones((2, 2, lmax + 1, 1, 1)),
            systematics=np.zeros((0, len(bandpasses), 3, len(pixels))),
        )

    def tensors(self) -> dict[str, Tensor]:
        return {
            STORED_NAMES.get(x.name, x.name): torch.tensor(np.asarray(getattr(self, x.name)))
            for x in fields(self)
        }

    @classmethod
    def from_tensors(cls, tensors: dict[str, Tensor]) -> Self:
        stored = {x.name: tensors[STORED_NAMES.get(x.name, x.name)] for x in fields(cls)}
        return cls(**{name: x.numpy() if x.ndim else x.item() for name, x in stored.items()})  # type: ignore[arg-type]

    @property
    def band_frequencies(self) -> NDArray:
        """The mean frequency of each band, in GHz."""
        return self.bandpasses @ self.frequencies

    @cached_property
    def harmonics(self) -> Harmonics:
        return Harmonics(SkySpace(self.nside, pixels=self.pixels), single=True)

    @property
    def pixel_window(self) -> NDArray:
        """The pixel window in `window`, or ones."""
        return self.window / beam_window(self.fwhm_deg, len(self.window) - 1)

    @cached_property
    def taper(self) -> NDArray:
        """One on the patch, falling smoothly to zero across the rim."""
        return np.sin(np.pi / 2 * np.interp(self.depth, (RIM_COVERAGE, PATCH_SHARE), (0, 1))) ** 2

    @cached_property
    def weights(self) -> NDArray:
        """For spectra: the inverse of the noise's variance, tapered."""
        return self.taper * self.depth

    def noise_power(self, weights: NDArray, half: bool = False) -> NDArray:
        """N_ℓ of the weighted maps over ⟨weights²⟩, as (TEB, ℓ, band, band) in µK²."""
        areas = weights**2 / (weights**2).sum() * self.harmonics.pixel_area
        white = np.einsum("asp,bsp,p->sab", self.sigma, self.sigma, areas)
        white[1:] = white[1:].mean(0)
        return self.noise_spectra[int(half), KIND_OF_ROW] * white[:, None]

    def select(self, maps: Any, external: Sequence[NDArray] = ()) -> NDArray:
        """`Maps` or `read_maps`, and whole external maps (IQU, pixel), as (band, IQU, pixel)."""
        expected = self.band_frequencies[: self.own_bands]
        same = len(maps.sky) == len(expected) and np.allclose(maps.frequencies, expected, 0.01)
        if maps.nside != self.nside or not same:
            raise InputError(
                f"the model is for {_listed(expected)} GHz at nside {self.nside}, "
                f"and the maps are at {_listed(maps.frequencies)} GHz and nside {maps.nside}"
            )
        if maps.shrunk:
            raise InputError("the cleaner needs unbiased maps: reconstruct them without --form")
        sigma = maps.sigma[..., self.pixels]
        if missing(sigma).any():
            raise InputError("the model is for another scan: the maps do not cover its patch")
        change = np.median(np.abs(np.log(sigma.clip(1e-30) / self.sigma[: self.own_bands])))
        if change > np.log1p(NOISE_TOLERANCE):
            raise InputError("the model is for another scan or another level of noise")
        return self.joined(maps.sky[..., self.pixels], external)

    def joined(self, own: NDArray, external: Sequence[NDArray]) -> NDArray:
        """The instrument's bands on the patch, followed by that part of whole external maps."""
        wanted = self.band_frequencies[self.own_bands :]
        if len(external) != len(wanted):
            raise InputError(
                f"the model takes {len(wanted)} external maps ({_listed(wanted)} GHz), "
                f"not {len(external)}"
            )
        if any(np.shape(sky) != (3, 12 * self.nside**2) for sky in external):
            raise InputError(f"an external map needs I, Q and U at nside {self.nside}")
        bands = np.array([*own, *(nan_where_masked(sky)[:, self.pixels] for sky in external)])
        if missing(bands).any():
            raise InputError("a map has no value in some pixels of the patch")
        return self.levelled(bands)

    def levelled(self, bands: NDArray) -> NDArray:
        """Maps (..., band, IQU, pixel) less the external ones' zero levels, which are arbitrary."""
        external = bands[..., self.own_bands :, 0, :]
        external -= np.average(external, -1, self.depth, keepdims=True) if external.size else 0
        return bands


def _listed(frequencies: Any) -> str:
    return ", ".join(f"{frequency:.0f}" for frequency in frequencies)
