"""Simulated skies on a patch, with noise drawn from a model of the maps' own."""

from dataclasses import replace
from functools import cached_property, lru_cache

import numpy as np
from numpy.typing import NDArray

from cmbclean.patch.geometry import KIND_OF_ROW, Patch
from cmbclean.patch.settings import PatchSkies
from cmbclean.skies.simulator import Source, Split
from operators.core.harmonics import Harmonics
from qubicml.sky.cmb import cmb_spectra, tensor_spectra
from qubicml.sky.fields import gaussian_alm
from qubicml.sky.foregrounds import DUST, SYNCHROTRON

KEPT_SKIES = 256


class PatchSource(Source):
    """Skies whose maps are (band, IQU, pixel), and whose CMB is under the patch's `window`."""

    def __init__(self, patch: Patch, family: PatchSkies | None = None, seed: int = 0) -> None:
        self.patch, self.family, self.seed = patch, family or PatchSkies(), seed
        self.numbered = lru_cache(KEPT_SKIES)(self.numbered)  # type: ignore[method-assign]

    def components(
        self, harmonics: Harmonics, height: NDArray, generator: np.random.Generator
    ) -> tuple[float, NDArray, NDArray]:
        """r, the CMB's a_ℓm, and the foregrounds as (sub-band, IQU, pixel), all without a beam."""
        family, lmax = self.family, harmonics.lmax
        r = generator.uniform(*family.r)
        cmb = gaussian_alm(harmonics, cmb_spectra(lmax) + r * tensor_spectra(lmax), generator)
        foregrounds = np.zeros((len(self.patch.frequencies), 3, len(height)))
        for part in DUST, SYNCHROTRON:
            varied = replace(
                part,
                index_shift=generator.normal(0, family.index_sigma),
                index_scatter=generator.uniform(*family.index_scatter),
            )
            factor = np.exp(generator.uniform(*np.log(family.foreground_factor)))
            foregrounds += factor * varied.emission(
                harmonics, height, self.patch.frequencies, generator
            )
        return r, cmb, foregrounds

    def smoothed_cmb(self, alm: NDArray) -> NDArray:
        return self.patch.modes.synthesise(alm * self.patch.window[self.patch.modes.ell])

    def split(self, generator: np.random.Generator) -> tuple[NDArray, float]:
        """One sky's maps from each half of the data, as (2, band, IQU, pixel), and its r."""
        raise NotImplementedError

    def halves(self, number: int, split: Split = "test") -> tuple[NDArray, float]:
        """`split` for the sky that `draw` gives this number."""
        return self.split(self.generator(number, split))


class FastSource(PatchSource):
    """Each band's beam on the sky, plus noise σ_p (K_ℓ w) for white w, plus calibration errors.

    K_ℓ K_ℓᵀ is the patch's `colour`, which holds the noise's structure in ℓ and between bands.
    """

    def _signal(self, generator: np.random.Generator) -> tuple[NDArray, NDArray, float]:
        patch, modes = self.patch, self.patch.modes
        r, cmb, foregrounds = self.components(modes.harmonics, patch.height, generator)
        foregrounds = np.tensordot(patch.shares, foregrounds, 1)
        beams = patch.beams.take(modes.ell, -1)
        # Only the beam's change to the foregrounds passes through the cut sky's harmonics.
        alm = cmb * beams + modes.analyse(foregrounds * patch.taper) * (beams - 1)
        amounts = generator.standard_normal(len(patch.systematics))
        errors = np.tensordot(amounts / max(len(amounts), 1) ** 0.5, patch.systematics, 1)
        return foregrounds + modes.synthesise(alm) + errors, cmb, r

    @cached_property
    def _roots(self) -> NDArray:
        own = self.patch.own_bands
        sizes, axes = np.linalg.eigh(self.patch.colour[:, KIND_OF_ROW, :, :own, :own])
        return axes * np.sqrt(sizes.clip(0))[..., None, :] @ axes.swapaxes(-1, -2)

    def _noise(self, generator: np.random.Generator, copies: int) -> NDArray:
        """For all the data, or for each of its two halves, which share the external maps."""
        patch, modes, own = self.patch, self.patch.modes, self.patch.own_bands
        roots = self._roots[copies - 1]
        noise = generator.standard_normal((copies, *patch.sigma.shape))
        noise[:, own:] = noise[0, own:]
        finest = roots[:, -1]  # serves the modes that the pixels hold beyond the last ℓ
        for white in noise[:, :own]:
            changes = modes.mix(roots - finest[:, None], modes.analyse(white))
            white[:] = np.einsum("sab,bsp->asp", finest, white) + modes.synthesise(changes)
        return noise * patch.sigma

    def one(self, generator: np.random.Generator) -> tuple[NDArray, NDArray]:
        signal, cmb, _ = self._signal(generator)
        return self.patch.levelled(signal + self._noise(generator, 1)[0]), self.smoothed_cmb(cmb)

    def split(self, generator: np.random.Generator) -> tuple[NDArray, float]:
        signal, _, r = self._signal(generator)
        return self.patch.levelled(signal + self._noise(generator, 2)), r
