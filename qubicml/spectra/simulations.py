"""Simulated skies on a patch, with noise drawn from a model of the maps' own."""

from dataclasses import replace
from functools import cached_property, lru_cache

import numpy as np
from numpy.typing import NDArray

from operators.core.harmonics import Harmonics
from qubicml.settings import NonNegative, Positive, Section
from qubicml.sky.cmb import cmb_spectra, tensor_spectra
from qubicml.sky.fields import gaussian_alm
from qubicml.sky.foregrounds import DUST, SYNCHROTRON
from qubicml.sky.source import Source, Stream
from qubicml.spectra.patch import KIND_OF_ROW, Patch

KEPT_SKIES = 256


class PatchSkies(Section):
    """The range of the simulated skies. A pair is the least and the greatest value."""

    r: tuple[NonNegative, NonNegative] = (0, 0.15)
    foreground_factor: tuple[Positive, Positive] = (0.5, 2)  # on the built-in amplitudes
    index_sigma: NonNegative = 0.1  # of a spectral index, between skies
    index_scatter: tuple[NonNegative, NonNegative] = (0, 0.2)  # its spread across one sky


class PatchSource(Source):
    """Skies whose maps are (band, IQU, pixel), and whose CMB is under the patch's `window`."""

    def __init__(self, patch: Patch, family: PatchSkies | None = None, seed: int = 0) -> None:
        self.patch, self.family, self.seed = patch, family or PatchSkies(), seed
        self.numbered = lru_cache(KEPT_SKIES)(self.numbered)  # type: ignore[method-assign]

    def components(
        self, harmonics: Harmonics, generator: np.random.Generator
    ) -> tuple[float, NDArray, NDArray]:
        """r, the CMB's a_ℓm, and the foregrounds as (sub-band, IQU, pixel), all without a beam."""
        family, lmax = self.family, harmonics.lmax
        r = generator.uniform(*family.r)
        cmb = gaussian_alm(harmonics, cmb_spectra(lmax) + r * tensor_spectra(lmax), generator)
        foregrounds = np.zeros((len(self.patch.frequencies), 3, harmonics.size))
        for part in DUST, SYNCHROTRON:
            varied = replace(
                part,
                index=part.index + generator.normal(0, family.index_sigma),
                index_scatter=generator.uniform(*family.index_scatter),
            )
            factor = np.exp(generator.uniform(*np.log(family.foreground_factor)))
            foregrounds += factor * varied.draw(harmonics, self.patch.frequencies, generator)
        return r, cmb, foregrounds

    def smoothed_cmb(self, alm: NDArray) -> NDArray:
        return self.patch.harmonics.synthesise(alm * self.patch.window[self.patch.harmonics.ell])

    def split(self, generator: np.random.Generator) -> tuple[NDArray, float]:
        """One sky's maps from each half of the data, as (2, band, IQU, pixel), and its r."""
        raise NotImplementedError

    def halves(self, number: int, stream: Stream = "test") -> tuple[NDArray, float]:
        """`split` for the sky that `draw` gives this number."""
        return self.split(self.generator(number, stream))


class FastSource(PatchSource):
    """Each band's beam on the sky, plus noise σ_p (K_ℓ w) for white w, plus calibration errors.

    K_ℓ K_ℓᵀ is the patch's `noise_spectra`: the noise's structure in ℓ and between bands.
    """

    def _signal(self, generator: np.random.Generator) -> tuple[NDArray, NDArray, float]:
        patch, harmonics = self.patch, self.patch.harmonics
        r, cmb, foregrounds = self.components(harmonics, generator)
        foregrounds = np.tensordot(patch.bandpasses, foregrounds, 1)
        beams = patch.beams.take(harmonics.ell, -1)
        # Only the beam's change to the foregrounds passes through the cut sky's harmonics.
        alm = cmb * beams + harmonics.analyse(foregrounds * patch.taper) * (beams - 1)
        amounts = generator.standard_normal(len(patch.systematics))
        errors = np.tensordot(amounts / max(len(amounts), 1) ** 0.5, patch.systematics, 1)
        return foregrounds + harmonics.synthesise(alm) + errors, cmb, r

    @cached_property
    def _roots(self) -> NDArray:
        own = self.patch.own_bands
        sizes, axes = np.linalg.eigh(self.patch.noise_spectra[:, KIND_OF_ROW, :, :own, :own])
        return axes * np.sqrt(sizes.clip(0))[..., None, :] @ axes.swapaxes(-1, -2)

    def _noise(self, generator: np.random.Generator, copies: int) -> NDArray:
        """For all the data, or for each of its two halves, which have the same external maps."""
        patch, harmonics, own = self.patch, self.patch.harmonics, self.patch.own_bands
        roots = self._roots[copies - 1]
        noise = generator.standard_normal((copies, *patch.sigma.shape))
        noise[:, own:] = noise[0, own:]
        finest = roots[:, -1]  # serves the modes that the pixels hold beyond the last ℓ
        for white in noise[:, :own]:
            changes = harmonics.mix(roots - finest[:, None], harmonics.analyse(white))
            white[:] = np.einsum("sab,bsp->asp", finest, white) + harmonics.synthesise(changes)
        return noise * patch.sigma

    def one(self, generator: np.random.Generator) -> tuple[NDArray, NDArray]:
        signal, cmb, _ = self._signal(generator)
        return self.patch.levelled(signal + self._noise(generator, 1)[0]), self.smoothed_cmb(cmb)

    def split(self, generator: np.random.Generator) -> tuple[NDArray, float]:
        signal, _, r = self._signal(generator)
        return self.patch.levelled(signal + self._noise(generator, 2)), r
