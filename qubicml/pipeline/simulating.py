"""A run's simulated observation, with the truth that its results are compared with."""

from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from qubicml.data.external import pixel_noise
from qubicml.data.simulation import maps_of, pixel_averages, smooth, sub_band_skies
from qubicml.data.simulation_file import observe_to_file
from qubicml.files.healpix_fits import write_skies
from qubicml.instrument.acquisition import Acquisition
from qubicml.ranks import world
from qubicml.settings import Settings
from qubicml.sky.simulation import simulate_sky

SKY, DETECTORS, EXTERNAL = range(1, 4)  # streams of random numbers


def _miscalibrated(acquisition: Acquisition, seed: list[int]) -> Acquisition:
    generator, constants = np.random.default_rng(seed), acquisition.constants
    values = {}
    for name, scatter in acquisition.settings.run.detector_scatter.items():
        bounds = constants.describe(name).bounds
        values[name] = generator.normal(constants[name], scatter, constants.shape).clip(*bounds)
    return acquisition.with_constants(**values)


def simulate(settings: Settings, observation: Path, truth: Path, memory_gib: float | None) -> None:
    """`truth` has a table for each map, for the CMB in the widest beam, and for each external band.

    The external bands hold their noise, since they stand for another instrument's data.
    """
    run, nside, acquisition = settings.run, settings.sky.nside, Acquisition(settings)
    finer = acquisition.truth
    fine, own, seed = finer.sky_space.nside, list(finer.instrument.frequencies), [run.seed, SKY]
    frequencies = own + [band.frequency_ghz for band in run.external]
    widths = [band.width for band in finer.instrument.sub_bands] + [0] * len(run.external)
    sky = simulate_sky(
        fine, frequencies, run.r, run.pysm or True, seed, run.dust_index_scatter, widths
    )
    seen = sub_band_skies(finer, sky[: len(own)])
    true = _miscalibrated(acquisition, [run.seed, DETECTORS])
    options: dict[str, Any] = {"memory_gib": memory_gib, "overwrite": True, "claimed": acquisition}
    observe_to_file(observation, true, seen, presmoothed=True, **options)
    if world().rank:
        return

    def under(fwhm_deg: float, stokes: NDArray) -> NDArray:
        return pixel_averages(smooth(stokes[None], fine, np.radians(fwhm_deg))[0], nside)

    maps = maps_of(finer, seen, nside)
    tables = {f"BAND{number}": band for number, band in enumerate(maps)}
    widest = max(band.fwhm_deg for band in acquisition.map_bands())
    tables["CMB"] = under(widest, simulate_sky(fine, own[0], run.r, False, seed))
    generator = np.random.default_rng([run.seed, EXTERNAL])
    for number, (band, stokes) in enumerate(zip(run.external, sky[len(own) :], strict=True)):
        sigma = pixel_noise(band.noise_uk_arcmin, nside)
        tables[f"EXTERNAL{number}"] = generator.normal(under(band.fwhm_deg, stokes), sigma)
    write_skies(truth, tables, nside, overwrite=True)
