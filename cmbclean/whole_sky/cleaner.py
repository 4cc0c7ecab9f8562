"""Cleaning whole-sky temperature maps."""

from collections.abc import Callable, Iterator, Sequence
from math import inf
from os import PathLike
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from cmbclean.cleaner import Cleaner, torch_device
from cmbclean.networks.base import Method, Prediction
from cmbclean.networks.baselines import NeedletILC, PixelILC, PixelWeights
from cmbclean.networks.purepath import PurePath
from cmbclean.networks.whole_sky import WholeSkyUNet
from cmbclean.posterior import Posterior, predictions, summarise
from cmbclean.scores import off_the_plane
from cmbclean.settings import Settings
from cmbclean.training.trainer import Progress
from cmbclean.whole_sky.familiarity import Familiarity
from cmbclean.whole_sky.inputs import (
    LEAST_DIPOLE_UK,
    describe_dipole,
    fitted_dipole,
    require_ring_order,
)
from cmbclean.whole_sky.published import read_bands, require_bands, with_holes_filled
from cmbclean.whole_sky.simulator import Simulator
from cmbclean.whole_sky.spectra import SpectrumCalibration
from qubicml.errors import InputError
from qubicml.sky.fields import unit_field
from qubicml.sky.source import Skies
from qubicml.units import missing, nan_where_masked

METHODS: dict[str, Callable[[Settings], Method]] = {
    "unet": WholeSkyUNet,
    "purepath": PurePath,
    "pixel-ilc": PixelILC,
    "needlet-ilc": NeedletILC,
    "pixel-weights": PixelWeights,
}


class WholeSkyCleaner(Cleaner):
    """Takes (band, pixel) in µK_CMB, RING, at the nside and beam of `survey`."""

    kind = "whole sky"

    def __init__(self, settings: Settings) -> None:
        super().__init__(lambda: METHODS[settings.model.method](settings), settings.training)
        self.settings, self.survey = settings, settings.survey
        self.familiarity = Familiarity(len(self.survey.frequencies_ghz))
        self.spectra = SpectrumCalibration(self.survey)
        self.nside, self.fwhm_deg = self.survey.nside, self.survey.fwhm_deg
        self.pixels = np.arange(12 * self.nside**2)

    def describe(self) -> dict[str, Any]:
        return self.settings.model_dump(mode="json")

    @classmethod
    def from_description(cls, description: dict[str, Any], tensors: dict[str, Tensor]) -> Self:
        return cls(Settings.model_validate(description))

    def calibrate(self, skies: Skies, cleaned: NDArray) -> None:
        self.familiarity.fit(skies.maps)
        self.spectra.fit(cleaned, skies.cmb)

    def read(
        self, paths: Sequence[Path], fwhm_deg: Any = None, unit: Any = None, mask: Any = None
    ) -> NDArray:
        require_bands(len(paths), self.survey)
        if fwhm_deg is None:
            raise InputError("give the maps' beam with --fwhm, in degrees")
        return read_bands(paths, self.survey, fwhm_deg, unit, mask)

    def _checked(self, maps: Any) -> tuple[NDArray, NDArray, list[str]]:
        """The maps with their holes filled and no dipole; the holes; and what was removed."""
        maps = np.atleast_2d(nan_where_masked(maps))
        require_bands(len(maps), self.survey)
        if maps.shape[1:] != (self.spectra.harmonics.size,):
            raise InputError(
                f"the model takes (band, pixel) at nside {self.survey.nside}, not {maps.shape}: "
                "`to_resolution` brings maps to it"
            )
        holes, directions = missing(maps).any(0), self.spectra.harmonics.directions
        require_ring_order(np.where(holes, 0, maps), self.nside)
        dipole = self._dipole(maps, holes)
        maps = with_holes_filled(maps - directions @ dipole if dipole.any() else maps, holes)
        self.familiarity.require_order(maps, self.survey.frequencies_ghz)
        return maps, holes, [describe_dipole(dipole)] if dipole.any() else []

    def _dipole(self, maps: NDArray, holes: NDArray) -> NDArray:
        """The one that all the bands hold, in µK as (xyz), or zero if it is slight."""
        directions, kept = self.spectra.harmonics.directions, off_the_plane(self.nside) & ~holes
        dipole = fitted_dipole(with_holes_filled(maps, holes)[:, kept], directions[kept])
        if np.linalg.norm(dipole) > LEAST_DIPOLE_UK:
            # Foregrounds add to that fit. The cleaned sky, whose CMB has none, shows how much.
            rest = with_holes_filled(maps - directions @ dipole, holes)
            dipole += fitted_dipole(
                next(self.predictions(rest, 1, 0)).mean.numpy()[None], directions
            )
        return dipole * (np.linalg.norm(dipole) > LEAST_DIPOLE_UK)

    def clean(
        self,
        maps: Any,
        draws: int = 1000,
        seed: Any = 0,
        callback: Callable[[], None] | None = None,
    ) -> Posterior:
        maps, holes, notes = self._checked(maps)
        harmonics = self.spectra.harmonics
        powers = np.zeros((2, harmonics.lmax + 1))

        def visit(normal: Prediction) -> None:
            powers[:] += harmonics.cross_spectra(harmonics.analyse(normal.mean.numpy()[None])) ** [
                [1],
                [2],
            ]
            if callback:
                callback()

        posterior = summarise(self.predictions(maps, draws, seed), visit=visit)
        mean, square = powers / posterior.draws
        scatter = np.array([mean, np.sqrt((square - mean**2).clip(0))])
        posterior.spectrum = self.spectra.spectrum(posterior.mean, posterior.error_spectra, scatter)
        posterior.doubts = notes + self.familiarity.doubts(maps)
        for values in (posterior.mean, posterior.aleatoric, posterior.epistemic, posterior.grid):
            values[holes] = np.nan  # type: ignore[index]
        return posterior

    def draws(self, maps: Any, count: int, seed: Any = 0) -> Iterator[NDArray]:
        """Whole maps from the posterior, one at a time, with errors correlated as N_ℓ says."""
        maps, holes, _ = self._checked(maps)
        for_weights, for_errors = np.random.default_rng(seed).spawn(2)
        typical = self.spectra.noise.cpu()
        for mean, sigma, spectrum in predictions(self.method, maps, count, for_weights):
            shape = (typical if spectrum is None else spectrum[0]).numpy()
            errors = sigma.numpy() * unit_field(self.spectra.harmonics, shape, for_errors)
            yield np.where(holes, np.nan, mean.numpy() + float(self.sigma_scale) * errors)


def train(
    settings: Settings,
    minutes: float = inf,
    checkpoint: str | PathLike | None = None,
    device: str = "cpu",
    callback: Callable[[Progress], None] | None = None,
) -> WholeSkyCleaner:
    """A cleaner trained on the settings' simulations: see `Cleaner.fit`."""
    cleaner = WholeSkyCleaner(settings).to(torch_device(device))
    return cleaner.fit(Simulator(settings), minutes, checkpoint, callback)
