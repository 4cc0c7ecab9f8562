"""Numbered draws of a survey's maps, each with the CMB in it."""

from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from cmbclean.settings import Settings
from cmbclean.whole_sky.galaxy import Galaxy, pysm_galaxy, scattered
from cmbclean.whole_sky.shapes import Dice
from cmbclean.whole_sky.wide import wide_foregrounds
from operators.core.harmonics import Harmonics
from operators.core.windows import beam_window, pixel_window
from qubicml.data.external import pixel_noise
from qubicml.files.sky_file import read_variance
from qubicml.sky.cmb import cmb_spectra, temperature_responses
from qubicml.sky.emission import emission
from qubicml.sky.fields import scalar_field
from qubicml.sky.source import Source


class Simulator(Source):
    """CMB, foregrounds and noise under the survey's beam. `galaxy` replaces PySM's templates."""

    def __init__(self, settings: Settings, galaxy: Galaxy | None = None) -> None:
        self.survey, self.family, self.seed = (
            settings.survey,
            settings.skies,
            settings.training.seed,
        )
        self.frequencies = np.array(self.survey.frequencies_ghz)
        self.harmonics = Harmonics.of_scalars(self.survey.nside)
        self.beam = beam_window(self.survey.fwhm_deg, self.harmonics.lmax)
        self.galaxy = galaxy
        if galaxy is None and self.family.templates == "pysm":
            self.galaxy = pysm_galaxy(self.survey.nside)

    @cached_property
    def noise(self) -> NDArray:
        """σ of each band's pixels before smoothing, as (band, pixel) or (band, 1)."""
        nside = self.survey.nside
        if self.survey.variance_maps:
            bands = zip(self.survey.variance_maps, self.frequencies, strict=True)
            return np.sqrt([read_variance(path, nside, frequency) for path, frequency in bands])
        return np.array([pixel_noise((x, x), nside)[0] for x in self.survey.noise_uk_arcmin])

    def cmb_spectrum(self, generator: np.random.Generator) -> NDArray:
        """Lensed TT for six parameters drawn about Planck's, to first order in ln C_ℓ."""
        responses = temperature_responses(self.harmonics.lmax)
        departures = generator.standard_normal(len(responses))
        return cmb_spectra(self.harmonics.lmax)[0] * np.exp(departures @ responses)

    def one(self, generator: np.random.Generator) -> tuple[NDArray, NDArray]:
        window = self.harmonics.window(self.survey.fwhm_deg)
        cmb = scalar_field(self.harmonics, self.cmb_spectrum(generator) * window**2, generator)
        noise = self.noise * generator.standard_normal((len(self.frequencies), len(cmb)))
        if self.galaxy is None or generator.random() >= self.family.pysm_share:
            return self._wide(cmb, noise, Dice(self.harmonics, generator)), cmb
        by_pixel = generator.random() < self.family.by_pixel_share
        galaxy = scattered(self.galaxy, self.family.scatter, by_pixel, generator)
        others = emission(galaxy, self.frequencies) + noise
        return cmb + self.harmonics.filter(self.harmonics.refine(others), self.beam), cmb

    def _wide(self, cmb: NDArray, noise: NDArray, dice: Dice) -> NDArray:
        """The wide family, through an instrument whose noise, gains and beams are a little off."""
        harmonics, column = self.harmonics, (len(self.frequencies), 1)
        normal = dice.generator.normal
        foregrounds = wide_foregrounds(self.galaxy, self.frequencies, dice)
        noise = noise * np.exp(dice.varying(0, 0.25, 0.4) + normal(0, 0.12, column))
        window = self.beam * pixel_window(harmonics.nside, harmonics.lmax) ** dice.chance(0.5)
        if dice.chance(0.3):
            unsmoothed = dice.chance(0.3)
            return (
                cmb
                + harmonics.filter(foregrounds + noise * (not unsmoothed), window)
                + noise * unsmoothed
            )

        knee = dice.factor(1, 30) * np.exp(normal(0, 0.3, column))
        drifts = np.sqrt(1 + knee / (1 + np.arange(harmonics.lmax + 1)))
        windows = window ** normal(1, dice.factor(1e-3, 0.01), column)
        alm = harmonics.analyse(foregrounds) + harmonics.analyse(noise) * drifts[:, harmonics.ell]
        dipoles = normal(0, dice.factor(0.1, 2), (column[0], 3)) @ harmonics.directions.T
        gains = normal(1, dice.factor(2e-4, 3e-3), column)
        return gains * (cmb + harmonics.synthesise(alm * windows[:, harmonics.ell])) + dipoles
