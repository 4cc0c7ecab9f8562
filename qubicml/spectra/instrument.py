"""Skies that pass through the instrument and its network, and the fast model measured from them."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from inverses.solvers.normal import Data, back_project
from inverses.solvers.solution import ConvergenceError
from inverses.solvers.solver import ConjugateGradient
from inverses.unmixing import UnbiasedUnmixing, Unmixing
from operators.core.base import as_floats
from operators.core.harmonics import Harmonics
from operators.core.spaces import SkySpace
from operators.core.windows import beam_window
from qubicml.data.simulation import pixel_averages
from qubicml.errors import InputError
from qubicml.mapmaking.map_maker import MapMaker
from qubicml.mapmaking.network import Network
from qubicml.mapmaking.training import observe_dataset
from qubicml.mapmaking.transfer import measure_transfer
from qubicml.spectra.patch import Patch
from qubicml.spectra.simulations import PatchSkies, PatchSource
from qubicml.spectra.smoothing import smooth_in_ell

SYSTEMATICS_DRAWS = 8


class InstrumentSource(PatchSource):
    """Each sky is observed with noise and reconstructed by `network`, which takes seconds.

    Under MPI, all the ranks of its dataset must make the same calls.
    """

    def __init__(
        self,
        network: Network | MapMaker,
        patch: Patch,
        family: PatchSkies | None = None,
        seed: int = 0,
    ) -> None:
        super().__init__(patch, family, seed)
        self.maker = network.map_maker if isinstance(network, Network) else network
        self.acquisition = self.maker.acquisition
        self.places = self.maker.equations.positions_of(patch.pixels)

    @cached_property
    def halves_of_data(self) -> list[Unmixing]:
        parts = self.maker.equations_of_halves("blocks")
        if not all(part.solved[:, self.places[self.patch.deep]].all() for part in parts):
            raise InputError("half of the data does not solve the whole patch: scan it for longer")
        return [UnbiasedUnmixing(part, self.maker.unmixing.stopping) for part in parts]

    @torch.no_grad()
    def _solve(self, unmixings: Sequence[Unmixing], data: Data) -> tuple[NDArray, int]:
        """Each one's maps on the patch, in one reading; and the passes that the first took."""
        sides = back_project([unmixing.equations for unmixing in unmixings], data)
        solutions = [x.solve(side)[0] for x, side in zip(unmixings, sides, strict=True)]
        if failed := [solution for solution in solutions if solution.failed]:
            raise ConvergenceError(f"a solve for the noise's model {failed[0]}")
        skies = [self.maker.equations.by_map(x.sky).numpy()[..., self.places] for x in solutions]
        return np.array(skies), solutions[0].passes

    def reconstruct_halves(self, tod: Data) -> NDArray:
        """The maps of each half of some timelines, or a dataset's `read`: (2, map, IQU, pixel)."""
        if not callable(tod):
            tod = as_floats(tod).reshape(self.acquisition.timeline_space.shape)
        return self._solve(self.halves_of_data, tod)[0]

    def _observe(self, generator: np.random.Generator) -> tuple[Data, NDArray, NDArray, float]:
        """Noisy timelines, the bands' maps without the instrument's noise, the CMB's a_ℓm and r."""
        patch, own = self.patch, self.patch.own_bands
        # A continuous model is shown a sky with detail, whose effect on the maps counts as noise.
        whole = Harmonics(SkySpace(self.acquisition.instrument.detail_nside))
        r, cmb, foregrounds = self.components(whole, generator)
        count, instrument = len(self.acquisition.instrument.sub_bands), self.acquisition.instrument
        widths = np.degrees(instrument.peak_fwhm(instrument.frequencies))
        beams = (
            [
                *(beam_window(x, whole.lmax) * patch.pixel_window for x in widths),
                *patch.beams[own:, 0],
            ]
            if whole.nside == patch.nside
            else self._finer_beams(widths, whole)
        )
        seen = np.array(
            [
                sky + whole.synthesise(cmb * beam + whole.analyse(sky) * (beam - 1))
                for sky, beam in zip(foregrounds, np.take(beams, whole.ell, -1), strict=True)
            ]
        )
        tod = observe_dataset(self.maker.dataset, seen[:count], generator)
        maps = np.tensordot(
            patch.bandpasses, pixel_averages(seen, patch.nside)[..., patch.pixels], 1
        )
        maps[own:] += generator.normal(0, patch.sigma[own:])
        return tod, maps, cmb[:, whole.ell <= patch.harmonics.lmax], r

    def _finer_beams(self, widths: NDArray, whole: Harmonics) -> list[NDArray]:
        """For smaller pixels than the maps'. Averaging over those gives the rest of the window."""
        patch = self.patch
        # The external bands' Gaussians are known by their value at the last multipole.
        last = patch.harmonics.lmax
        kept = patch.beams[patch.own_bands :, 0, last] / patch.pixel_window[last]
        external = np.sqrt(np.log(kept) / np.log(beam_window(1.0, last)[last]))
        return [whole.window(fwhm) for fwhm in (*widths, *external)]

    def one(self, generator: np.random.Generator) -> tuple[NDArray, NDArray]:
        tod, maps, cmb, _ = self._observe(generator)
        maps[: self.patch.own_bands] = self._solve([self.maker.unmixing], tod)[0][0]
        return self.patch.levelled(maps), self.smoothed_cmb(cmb)

    def split(self, generator: np.random.Generator) -> tuple[NDArray, float]:
        tod, maps, _, r = self._observe(generator)
        halves = np.array([maps, maps])
        halves[:, : self.patch.own_bands] = self._solve(self.halves_of_data, tod)[0]
        return self.patch.levelled(halves), r

    def measured_patch(
        self, skies: int = 4, errors: Any = None, callback: Callable[[], None] | None = None
    ) -> Patch:
        """The patch with the noise's spectra and the transfer function, as `FastSource` needs it.

        The noise is whatever reconstruction leaves on `skies` skies. `errors` is a `MapErrors` to
        draw the calibration's errors from. `callback` is called after each sky.
        """
        patch, own, residuals = self.patch, self.patch.own_bands, []
        for number in range(skies):
            tod, expected, *_ = self._observe(self.generator(number, "noise"))
            found, passes = self._solve([self.maker.unmixing], tod)
            residuals.append(found[0] - expected[:own])
            if callback:
                callback()
        noise_spectra, beams = patch.noise_spectra.copy(), patch.beams.copy()
        whole = self._noise_spectra(residuals)
        noise_spectra[..., :own, :own] = whole, 2 * whole  # a half has half the samples
        beams[:own] *= self._transfer(passes)
        systematics = np.zeros((SYSTEMATICS_DRAWS if errors else 0, *patch.sigma.shape))
        for number, draw in enumerate(systematics):
            draw[:own] = errors.draw(self.generator(number, "systematics"))[..., patch.pixels]
        return replace(patch, noise_spectra=noise_spectra, beams=beams, systematics=systematics)

    def _noise_spectra(self, residuals: Sequence[NDArray]) -> NDArray:
        patch, harmonics = self.patch, self.patch.harmonics
        # The rim has more than its share of smooth noise: give it the weight that spectra do.
        window = patch.weights / np.sqrt(patch.depth)
        whitening = window / patch.sigma[: patch.own_bands]
        total = sum(harmonics.covariance(harmonics.analyse(x * whitening)) for x in residuals)
        white = (window**2).sum() * harmonics.pixel_area**2 / (4 * np.pi)
        temperature, e_modes, b_modes = np.asarray(total) / (white * len(residuals))
        polarisation = (e_modes + b_modes) / 2
        polarisation[:2] = polarisation[2]
        return smooth_in_ell(np.array([temperature, polarisation]))

    def _transfer(self, passes: int) -> NDArray:
        """(TEB, ℓ): what a solve of so many passes keeps of a noiseless sky."""
        unmixing = self.maker.unmixing
        solver = ConjugateGradient(
            unmixing.equations,
            unmixing.preconditioner,
            replace(unmixing.stopping, max_passes=passes),
        )
        transfer = measure_transfer(unmixing.equations, lambda data: solver.solve(data).sky)
        ell, centres = np.arange(len(self.patch.window)), np.convolve(transfer.edges, [0.5, 0.5])
        return np.array([np.interp(ell, centres[1:-1], row) for row in transfer.values])
