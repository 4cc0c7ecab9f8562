"""A run's simulated observation, with the truth that its results are compared with."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from ducc0.healpix import Healpix_Base, vec2ang
from numpy.typing import NDArray

from operators.core.harmonics import Harmonics
from operators.core.spaces import SkySpace
from operators.core.windows import beam_window
from qubicml.data.external import bandpass, pixel_noise
from qubicml.data.simulation import maps_of, nside_of, pixel_averages, smooth
from qubicml.data.simulation_file import observe_to_file
from qubicml.files.healpix_fits import write_skies
from qubicml.instrument.acquisition import Acquisition
from qubicml.ranks import world
from qubicml.settings import Settings
from qubicml.sky.simulation import simulate_sky
from qubicml.spectra.response import smooth_nside

SKY, DETECTORS, EXTERNAL = range(1, 4)  # streams of random numbers
MARGIN = np.radians(5)  # around all that a scan sees


def _miscalibrated(acquisition: Acquisition, seed: list[int]) -> Acquisition:
    generator, constants = np.random.default_rng(seed), acquisition.constants
    values = {}
    for name, scatter in acquisition.settings.run.detector_scatter.items():
        bounds = constants.describe(name).bounds
        values[name] = generator.normal(constants[name], scatter, constants.shape).clip(*bounds)
    return acquisition.with_constants(**values)


def _near_scan(acquisition: Acquisition) -> Harmonics:
    """On a cap that holds all that the peaks see."""
    axes, nside = acquisition.pointing.galactic_to_instrument[:, 2], acquisition.sky_space.nside
    centre = axes.mean(0) / np.linalg.norm(axes.mean(0))
    reach = np.arccos((axes @ centre).clip(-1, 1)).max() + acquisition.instrument.peaks.theta.max()
    grid = Healpix_Base(nside, "RING")
    runs = grid.query_disc(vec2ang(centre), min(reach + MARGIN, np.pi))
    pixels = np.concatenate([np.arange(*run) for run in runs])
    return Harmonics(SkySpace(nside, pixels=pixels), single=True)


def _smooth_near(cap: Harmonics, stokes: NDArray, fwhm_deg: float) -> NDArray:
    """Under a Gaussian, and NaN beyond the cap. For a fine sky it is ten times as fast."""
    whole, pixels = np.full_like(stokes, np.nan), cap.space.pixel_numbers
    window = beam_window(fwhm_deg, cap.lmax, np.array([[0], [2], [2]]))
    mean = stokes[:, pixels].mean(1, keepdims=True) * [[1], [0], [0]]
    whole[:, pixels] = cap.filter(stokes[:, pixels] - mean, window) + mean
    return whole


def _smooth_whole(stokes: NDArray, fwhm_deg: float) -> NDArray:
    return smooth(stokes[None], nside_of(stokes), np.radians(fwhm_deg))[0]


def simulate(settings: Settings, paths: Sequence[Path], memory_gib: float | None) -> None:
    """Write the observation, the truth, and any external bands in pixels that suit the spectra.

    The truth has a table for each map, for the CMB in the widest beam, and for each external band.
    The external bands hold their noise, since they stand for another instrument's data.
    """
    observation, truth, external = paths
    run, nside, acquisition = settings.run, settings.sky.nside, Acquisition(settings)
    finer = acquisition.truth
    fine, own, seed = finer.sky_space.nside, list(finer.instrument.frequencies), [run.seed, SKY]
    bandpasses = [bandpass(band) for band in run.external]
    frequencies = own + [nu for each, _ in bandpasses for nu in each]
    widths = [band.width for band in finer.instrument.sub_bands] + [0] * (
        len(frequencies) - len(own)
    )
    foregrounds = run.foregrounds and (run.pysm or True)
    sky = simulate_sky(fine, frequencies, run.r, foregrounds, seed, run.dust_index_scatter, widths)
    blurred = partial(_smooth_near, _near_scan(finer)) if fine > nside else _smooth_whole
    peaks = finer.instrument.peak_fwhm(finer.instrument.frequencies)
    seen = sky[: len(own)]
    for one, fwhm in zip(seen, peaks, strict=True):
        one[:] = blurred(one, np.degrees(fwhm))
    true = _miscalibrated(acquisition, [run.seed, DETECTORS])
    options: dict[str, Any] = {"memory_gib": memory_gib, "overwrite": True, "claimed": acquisition}
    observe_to_file(observation, true, seen, presmoothed=True, **options)
    if world().rank:
        return

    def under(fwhm_deg: float, stokes: NDArray, nside: int = nside) -> NDArray:
        return pixel_averages(blurred(stokes, fwhm_deg), nside)

    maps = maps_of(finer, seen, nside)
    tables = {f"BAND{number}": band for number, band in enumerate(maps)}
    widest = max(band.fwhm_deg for band in acquisition.map_bands())
    tables["CMB"] = under(widest, simulate_sky(fine, own[0], run.r, False, seed))
    generator = np.random.default_rng([run.seed, EXTERNAL])
    bands, rest, wanted = (
        {},
        iter(sky[len(own) :]),
        min(max(nside, smooth_nside(run.ell_max)), fine),
    )
    for number, (band, (_, weights)) in enumerate(zip(run.external, bandpasses, strict=True)):
        stokes: Any = sum(weight * next(rest) for weight in weights)
        sigma = pixel_noise(band.noise_uk_arcmin, wanted)
        bands[f"EXTERNAL{number}"] = generator.normal(under(band.fwhm_deg, stokes, wanted), sigma)
    tables |= {name: pixel_averages(band, nside) for name, band in bands.items()}
    write_skies(truth, tables, nside, overwrite=True)
    if bands:
        write_skies(external, bands, wanted, overwrite=True)
