"""Skies that pass through the instrument and its network, and the fast model measured from them."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from inverses.solvers.conjugate import ConvergenceError
from operators.core.harmonics import Harmonics
from operators.core.spaces import SkySpace
from operators.core.windows import beam_window
from qubicml.data.simulation import observe
from qubicml.errors import InputError
from qubicml.mapmaking.network import Network
from qubicml.mapmaking.transfer import measure_transfer
from qubicml.spectra.patch import Patch
from qubicml.spectra.simulations import PatchSkies, PatchSource
from qubicml.spectra.smoothing import smooth_in_ell

SPLIT_BLOCKS = 64
SYSTEMATICS_DRAWS = 8


def half_masks(samples: int) -> NDArray:
    """(2, sample): the two halves of the data, as blocks of time shared out in a shuffled order.

    Each pair of neighbouring blocks gives one to either half, and chance picks which, so that the
    split cannot keep step with the sweeps or the plate.
    """
    blocks = np.arange(samples) * SPLIT_BLOCKS // samples
    first = blocks % 2 == np.random.default_rng(0).integers(2, size=SPLIT_BLOCKS // 2)[blocks // 2]
    return np.array([first, ~first])


class InstrumentSource(PatchSource):
    """Each sky is observed with noise and reconstructed by `network`, which takes seconds."""

    def __init__(
        self, network: Network, patch: Patch, family: PatchSkies | None = None, seed: int = 0
    ) -> None:
        super().__init__(patch, family, seed)
        self.network, self.acquisition = network, network.acquisition
        self.places = self.acquisition.table.position[patch.pixels]

    @cached_property
    def half_networks(self) -> list[Network]:
        whole, samples = self.network, len(self.acquisition.pointing)
        valid = True if whole.valid is None else whole.valid
        networks = [
            Network(self.acquisition, noise=whole.noise, valid=valid & mask, train=False)
            for mask in half_masks(samples)
        ]
        if not all(half.graph.solved[:, self.places[self.patch.deep]].all() for half in networks):
            raise InputError("half of the data does not solve the whole patch: scan it for longer")
        return networks

    def _solve(self, network: Network, tod: NDArray) -> NDArray:
        solution = network.solve(tod)
        if solution.failed:
            raise ConvergenceError(f"a solve for the noise's model {solution}")
        return network.graph.by_map(solution.sky).numpy()[..., self.places]

    def reconstruct_halves(self, tod: NDArray) -> NDArray:
        """The instrument's maps from each half of these timelines, as (2, map, IQU, pixel)."""
        return np.array([self._solve(network, tod) for network in self.half_networks])

    def _observe(self, generator: np.random.Generator) -> tuple[NDArray, NDArray, NDArray, float]:
        """Noisy timelines, the bands' maps without the instrument's noise, the CMB's a_ℓm and r."""
        patch, own = self.patch, self.patch.own_bands
        whole = Harmonics(SkySpace(patch.nside))
        r, cmb, foregrounds = self.components(whole, generator)
        count, instrument = len(self.acquisition.instrument.sub_bands), self.acquisition.instrument
        widths = np.degrees(instrument.peak_fwhm(instrument.frequencies))
        beams = [
            *(beam_window(x, whole.lmax) * patch.pixel_window for x in widths),
            *patch.beams[own:, 0],
        ]
        seen = np.array(
            [
                sky + whole.synthesise(cmb * beam + whole.analyse(sky) * (beam - 1))
                for sky, beam in zip(foregrounds, np.take(beams, whole.ell, -1), strict=True)
            ]
        )
        tod = observe(self.acquisition, seen[:count], noiseless=True, presmoothed=True).tod
        tod += self.network.noise.draw(self.acquisition, generator)
        maps = np.tensordot(patch.bandpasses, seen[..., patch.pixels], 1)
        maps[own:] += generator.normal(0, patch.sigma[own:])
        return tod, maps, cmb, r

    def one(self, generator: np.random.Generator) -> tuple[NDArray, NDArray]:
        tod, maps, cmb, _ = self._observe(generator)
        maps[: self.patch.own_bands] = self._solve(self.network, tod)
        return self.patch.levelled(maps), self.smoothed_cmb(cmb)

    def split(self, generator: np.random.Generator) -> tuple[NDArray, float]:
        tod, maps, _, r = self._observe(generator)
        halves = np.array([maps, maps])
        halves[:, : self.patch.own_bands] = self.reconstruct_halves(tod)
        return self.patch.levelled(halves), r

    def measured_patch(
        self, skies: int = 4, errors: Any = None, callback: Callable[[], None] | None = None
    ) -> Patch:
        """The patch with the noise's spectra and the transfer function, as `FastSource` needs it.

        The noise is whatever reconstruction leaves on `skies` skies. `errors` is a `MapErrors` to
        draw the calibration's errors from. `callback` is called after each sky.
        """
        patch, own, whole, halves = self.patch, self.patch.own_bands, [], []
        for number in range(skies):
            tod, expected, *_ = self._observe(self.generator(number, "noise"))
            whole.append(self._solve(self.network, tod) - expected[:own])
            halves.extend(self.reconstruct_halves(tod) - expected[:own])
            if callback:
                callback()
        noise_spectra, beams = patch.noise_spectra.copy(), patch.beams.copy()
        noise_spectra[..., :own, :own] = [
            self._noise_spectra(residuals) for residuals in (whole, halves)
        ]
        beams[:own] *= self._transfer()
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

    def _transfer(self) -> NDArray:
        """(TEB, ℓ): what a solve of the usual length keeps of a noiseless sky."""
        network = self.network
        limits, passes = network.solver, len(network.unmixing.coefficients)  # type: ignore[arg-type]
        network.solver = limits.model_copy(update={"max_passes": max(passes, 1)})
        try:
            with torch.no_grad():
                transfer = measure_transfer(network.graph, lambda tod: network.solve(tod).sky)
        finally:
            network.solver = limits
        ell, centres = np.arange(len(self.patch.window)), np.convolve(transfer.edges, [0.5, 0.5])
        return np.array([np.interp(ell, centres[1:-1], row) for row in transfer.values])
