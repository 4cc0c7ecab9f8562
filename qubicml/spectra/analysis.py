"""The CMB's spectra and r, from maps of the two halves of the data.

This needs no timelines, and gives about twice the σ(r) of `Polarisation`.
"""

from collections.abc import Callable
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from qubicml.errors import InputError
from qubicml.sky.cmb import cmb_spectra, tensor_spectra
from qubicml.sky.foregrounds import DUST
from qubicml.spectra.band_weights import INDEX_SIGMA, band_weights, dust_spectrum
from qubicml.spectra.bandpowers import Bandpowers
from qubicml.spectra.cross_spectra import CrossSpectra, least_squares
from qubicml.spectra.likelihood import TensorRatio
from qubicml.spectra.patch import Patch
from qubicml.spectra.simulations import PatchSource
from qubicml.spectra.wiener import matrix_power
from qubicml.units import missing, nan_where_masked

BB = 2
ROWS = [0, 1, 2, 0], [0, 1, 2, 1]  # T, E or B on each side of TT, EE, BB and TE
BASELINES = ("none", "ilc", "parametric")
FIT_ROUNDS = 3
# The mean and σ of the prior on the variance of the dust's index across the patch. In BB it seems
# three times its true size, since it also turns the dust's E into B.
INDEX_VARIANCE = 0.04, 0.3


class PatchSpectra(NamedTuple):
    """D_ℓ in µK², as rows TT, EE, BB and TE: free of dust, noise bias, beams and transfer."""

    ell: NDArray
    value: NDArray
    sigma: NDArray  # about the theory, so with cosmic variance
    lensed: NDArray  # the theory for r = 0
    tensor: NDArray  # and what r = 1 adds


def require_bins(nside: int, ell_min: int, width: int) -> None:
    if ell_min + width > 2 * nside:
        raise InputError(f"no bin of {width} from ℓ = {ell_min} ends by 2 nside: raise sky.nside")


class Analysis:
    """Fits of the CMB and the dust to `measure`'s band powers. `calibrate` it before use.

    Bins are `width` wide from `ell_min`, and those that end by 2 nside are used.
    """

    def __init__(self, patch: Patch, ell_min: int = 20, width: int = 20) -> None:
        self.patch, harmonics, own = patch, patch.harmonics, patch.own_bands
        require_bins(patch.nside, ell_min, width)
        edges = np.r_[2, np.arange(ell_min, harmonics.lmax + 2 - width, width), harmonics.lmax + 1]
        self.used = (edges[:-1] >= ell_min) & (edges[1:] <= 2 * patch.nside + 1)
        weights = patch.weights
        self.bandpowers = Bandpowers(harmonics, weights, edges)
        self.cross_spectra = CrossSpectra(len(patch.bandpasses), own)

        left, right = (np.moveaxis(patch.beams[:, rows], 0, -1) for rows in ROWS)
        beams = left[..., None] * right[..., None, :]
        flat = np.tile(self.bandpowers.flat, (4, 1))
        theories = cmb_spectra(harmonics.lmax), tensor_spectra(harmonics.lmax)
        #: Each spectrum's own theory, and what the others' changes within a bin leak into it.
        alone = np.eye(4)[..., None]
        self.theory = np.array(
            [np.einsum("ssb->sb", [self._binned(x * row) for row in alone]) for x in theories]
        )
        self.leakage = self._binned(theories[0]) - self.theory[0]
        self.lensed, self.tensor, self.dust, self.flat = (
            self._binned(spectra[..., None, None] * beams)
            for spectra in (*theories, DUST.spectra(harmonics.lmax), flat)
        )
        # Decoupling the bins could leave the noise with a negative variance, so they are averaged.
        noise = self.bandpowers.averaged(patch.noise_power(weights, half=True)[ROWS[1]])[
            :, self.used
        ]
        external = np.arange(len(patch.bandpasses)) >= own
        # Both halves hold the same external maps, and so the same noise in them.
        self.common_noise, self.noise = noise * np.diag(external), noise * ~np.diag(external)
        # The weighted noise has a variance ∝ weights²/depth in each pixel.
        variance = weights**2 / patch.depth
        sky_fraction = variance.sum() ** 2 / (variance**2).sum() / (12 * patch.nside**2)
        self.modes = np.diff(edges**2)[self.used] * sky_fraction
        self.widening = 1.0  # of σ(r), for what the count of modes misses
        self.scatter = np.full(self.theory.shape[1:], np.nan)

    def _binned(self, spectra: NDArray) -> NDArray:
        return self.bandpowers.expected(spectra)[:, self.used]

    def measure(self, halves: NDArray) -> NDArray:
        """(spectrum, bin, band, band) between the maps (2, band, IQU, pixel) of the two halves."""
        halves = nan_where_masked(halves)
        if missing(halves).any():
            raise InputError("a half's map has no value in some pixels of the patch")
        return self.bandpowers.between(*map(self.bandpowers.analyse, halves))[:, self.used]

    def _dust(self, index_shift: float) -> NDArray:
        """(spectrum, bin, band, band) for the built-in amplitude."""
        spectrum = dust_spectrum(self.patch, index_shift)
        return self.dust * np.outer(spectrum, spectrum)

    def _whitening(self, row: int, signal: NDArray) -> NDArray:
        return self.cross_spectra.whitening(
            matrix_power(signal, 1) + self.common_noise[row], self.noise[row], self.modes
        )

    def _fit(self, powers: NDArray) -> tuple[TensorRatio, float, float]:
        """r, the dust's power over the built-in, and its index less the built-in.

        The dust's power is free in each bin. Its mean over the bins serves only for the covariance,
        and for the index's two terms: the slope, and half the curvature, which its variance across
        the patch multiplies.
        """
        distinct, lensed, tensor = self.cross_spectra, self.lensed[BB], self.tensor[BB]
        data, r, power, shift = distinct(powers[BB] - lensed), 0.0, 1.0, 0.0
        for _ in range(FIT_ROUNDS):
            dust = self._dust(shift)[BB]
            whitening = self._whitening(BB, lensed + max(r, 0) * tensor + power * dust)
            common = np.stack([distinct(tensor), distinct(dust)], -1)
            found, _ = least_squares(whitening, data, common, common[..., :0], np.zeros(2))
            power = max(found[1], 0)
            below, above = (self._dust(shift + step)[BB] for step in (-1e-2, 1e-2))
            slope = power * distinct(above - below) / 2e-2
            by_variance = power * distinct(above - 2 * dust + below) / 2e-4
            (r, shift, _), sigma = least_squares(
                whitening,
                data + shift * slope - INDEX_VARIANCE[0] * by_variance,
                np.stack([distinct(tensor), slope, by_variance], -1),
                common[..., 1:],
                np.array([0, INDEX_SIGMA**-2, INDEX_VARIANCE[1] ** -2]),
            )
        return TensorRatio(float(r), float(sigma[0])), power, shift

    def _baseline(self, powers: NDArray, method: str) -> TensorRatio:
        """The fit to the BB of one cleaned map, whose weights know the built-in dust."""
        noise = self.noise[BB] / 2 + self.common_noise[BB]
        beams, dust = np.sqrt(np.einsum("baa->ba", self.flat[BB])), self._dust(0)[BB]
        weights = band_weights(method, self.patch, beams, noise, noise + dust)
        parts = powers[BB], self.lensed[BB], self.tensor[BB], dust
        data, lensed, tensor, dust, common, apart = (
            np.einsum("ba,bac,bc->b", weights, x, weights)
            for x in (*parts, self.common_noise[BB], self.noise[BB])
        )
        r = 0.0
        for _ in range(FIT_ROUNDS):
            signal = lensed + max(r, 0) * tensor + dust + common
            scaled = tensor * self.modes / ((signal + apart) ** 2 + signal**2)
            r = scaled @ (data - lensed - common) / (scaled @ tensor)
        return TensorRatio(float(r), float(scaled @ tensor) ** -0.5)

    def tensor_ratio(self, powers: NDArray, method: str = "pairs") -> TensorRatio:
        """From all pairs of bands, or from one map cleaned by "none", "ilc" or "parametric"."""
        found = self._fit(powers)[0] if method == "pairs" else self._baseline(powers, method)
        return TensorRatio(found.value, found.sigma * self.widening)

    def spectra(self, powers: NDArray) -> PatchSpectra:
        """In each bin, the CMB's power beside a free power of dust with the fitted index."""
        _, power, shift = self._fit(powers)
        dust, value = self._dust(shift), np.zeros_like(self.scatter)
        for row, like in enumerate(ROWS[1]):
            whitening = self._whitening(like, self.lensed[like] + power * dust[like])
            design = whitening @ np.stack(
                [self.cross_spectra(x[row]) for x in (self.flat, dust)], -1
            )
            data = whitening @ self.cross_spectra(powers[row])[..., None]
            value[row] = (np.linalg.pinv(design) @ data)[:, 0, 0]
        return PatchSpectra(
            self.bandpowers.ell[self.used], value - self.leakage, self.scatter, *self.theory
        )

    def calibrate(
        self, source: PatchSource, skies: int = 200, callback: Callable[[], None] | None = None
    ) -> Self:
        """Take the spectra's errors from simulations, and scale σ(r) to the scatter of r."""
        errors, pulls = [], []
        for number in range(skies):
            halves, r = source.halves(number, "calibration")
            powers = self.measure(halves)
            errors.append(self.spectra(powers).value - self.theory[0] - r * self.theory[1])
            fit = self._fit(powers)[0]
            pulls.append((fit.value - r) / fit.sigma)
            if callback:
                callback()
        self.scatter = np.sqrt(np.mean(np.square(errors), 0))
        self.widening = float(np.sqrt(np.mean(np.square(pulls))))
        return self
