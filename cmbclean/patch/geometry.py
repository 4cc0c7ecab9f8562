"""What the cleaner knows of the maps of one observation: their pixels, bands, beams and noise."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any, Self

import numpy as np
import torch
from ducc0.healpix import Healpix_Base
from numpy.typing import NDArray
from torch import Tensor

from cmbclean.networks.averaging import neighbours
from cmbclean.patch.modes import Modes
from cmbclean.sphere import beam_window, pixel_window
from qubicml.errors import InputError
from qubicml.instrument.acquisition import Acquisition
from qubicml.mapmaking.prior import pixel_noise
from qubicml.settings import ExternalBand, Settings
from qubicml.units import missing

# The taper rises from zero to one between these shares of the greatest depth.
RIM_DEPTHS = 0.03, 0.1
DEPTH_SMOOTHING_DEG = 1.0
MIN_PIXELS = 100
NOISE_TOLERANCE = 0.25  # between the maps given and those that a model was made for
#: The rows T, E and B, or I, Q and U, in terms of temperature and polarisation.
KIND_OF_ROW = [0, 1, 1]


def require_cleanable(settings: Settings, external: Sequence[ExternalBand]) -> None:
    if settings.sky.stokes != "IQU":
        raise InputError("the cleaner of a patch needs maps of I, Q and U")
    if settings.instrument.maps + len(external) < 2:
        raise InputError(
            "cleaning needs two bands: raise instrument.maps, or add a [[run.external]]"
        )


@dataclass(frozen=True, eq=False)
class Patch:
    """The instrument's maps come first among the bands, then the external ones. In µK_CMB."""

    nside: int
    pixels: NDArray  # RING numbers
    deep: NDArray  # (pixel,): on the patch of every map, and not on the rim around it
    depth: NDArray  # (pixel,): the smoothed weight, over its greatest value
    sigma: NDArray  # (band, IQU, pixel)
    frequencies: NDArray  # (sub-band,), in GHz
    shares: NDArray  # (band, sub-band)
    own_bands: int
    beams: NDArray  # (band, TEB, ℓ): the response of each map to the sky
    window: NDArray  # (ℓ,): that of the cleaned map
    fwhm_deg: float  # the Gaussian in `window`: the widest of the instrument's
    #: (all or half the data, T or P, ℓ, band, band): the covariance of noise/σ, 1 if white.
    colour: NDArray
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
        depth = _smoothed(relative[solved], nside, solved)
        pixels, depth = solved[depth > RIM_DEPTHS[0]], depth[depth > RIM_DEPTHS[0]]
        deep = relative[pixels] > RIM_DEPTHS[1]
        if deep.sum() < MIN_PIXELS:
            raise InputError(
                f"only {deep.sum()} deep pixels are solved in every map, and cleaning needs "
                f"{MIN_PIXELS}: raise sky.nside or scan more"
            )

        instrument, lmax = acquisition.instrument, 3 * nside - 1
        shares = np.zeros((own + len(external), len(instrument.frequencies) + len(external)))
        shares[:own, : len(instrument.frequencies)] = acquisition.sub_band_shares
        shares[own:, len(instrument.frequencies) :] = np.eye(len(external))
        widths = np.degrees(instrument.peak_fwhm(instrument.frequencies))
        widths = np.r_[widths, [band.fwhm_deg for band in external]]
        pixel = pixel_window(nside, lmax) if with_pixel_window else 1
        beams = shares @ [beam_window(width, lmax) * pixel for width in widths]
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
            shares=shares,
            own_bands=own,
            beams=beams[:, None].repeat(3, 1),
            window=beam_window(fwhm, lmax) * pixel,
            fwhm_deg=fwhm,
            colour=np.eye(len(shares)) * np.ones((2, 2, lmax + 1, 1, 1)),
            systematics=np.zeros((0, len(shares), 3, len(pixels))),
        )

    def tensors(self) -> dict[str, Tensor]:
        return {x.name: torch.tensor(np.asarray(getattr(self, x.name))) for x in fields(self)}

    @classmethod
    def from_tensors(cls, tensors: dict[str, Tensor]) -> Self:
        return cls(**{name: x.numpy() if x.ndim else x.item() for name, x in tensors.items()})  # type: ignore[arg-type]

    @cached_property
    def modes(self) -> Modes:
        return Modes(self.nside, self.pixels)

    @property
    def pixel(self) -> NDArray:
        """The pixel window in `window`, or ones."""
        return self.window / beam_window(self.fwhm_deg, len(self.window) - 1)

    @cached_property
    def height(self) -> NDArray:
        """|sin b| of each pixel."""
        return np.abs(Healpix_Base(self.nside, "RING").pix2vec(self.pixels)[:, 2])

    @cached_property
    def taper(self) -> NDArray:
        """One on the deep pixels, falling smoothly to zero across the rim."""
        return np.sin(np.pi / 2 * np.interp(self.depth, RIM_DEPTHS, (0, 1))) ** 2

    @cached_property
    def weights(self) -> NDArray:
        """For spectra: the inverse of the noise's variance, tapered."""
        return self.taper * self.depth

    def noise_spectra(self, weights: NDArray, half: bool = False) -> NDArray:
        """N_ℓ of the weighted maps over ⟨weights²⟩, as (TEB, ℓ, band, band) in µK²."""
        shares = weights**2 / (weights**2).sum() * self.modes.harmonics.pixel_area
        white = np.einsum("asp,bsp,p->sab", self.sigma, self.sigma, shares)
        white[1:] = white[1:].mean(0)
        return self.colour[int(half), KIND_OF_ROW] * white[:, None]

    def select(self, maps: Any, external: Sequence[NDArray] = ()) -> NDArray:
        """`Maps` or `read_maps`, and whole external maps (IQU, pixel), as (band, IQU, pixel)."""
        expected = (self.shares @ self.frequencies)[: self.own_bands]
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
        wanted = (self.shares @ self.frequencies)[self.own_bands :]
        if len(external) != len(wanted):
            raise InputError(
                f"the model takes {len(wanted)} external maps ({_listed(wanted)} GHz), "
                f"not {len(external)}"
            )
        if any(np.shape(sky) != (3, 12 * self.nside**2) for sky in external):
            raise InputError(f"an external map needs I, Q and U at nside {self.nside}")
        bands = np.array([*own, *(np.asarray(sky)[:, self.pixels] for sky in external)])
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


def _smoothed(values: NDArray, nside: int, pixels: NDArray) -> NDArray:
    """Averaged over neighbours, with zero outside `pixels`, so that it falls toward every hole."""
    around, side = neighbours(nside, pixels) / 16, np.degrees(np.sqrt(np.pi / 3) / nside)
    for _ in range(round(2 * (DEPTH_SMOOTHING_DEG / side) ** 2) + 1):
        values = around @ values
    return values
