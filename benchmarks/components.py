"""The errors and the cost of component separation, on simulations of the CMB and dust.

python benchmarks/components.py draws [--draws N]    pulls of the index and the maps, with Planck
python benchmarks/components.py faint [--draws N]    profiled and marginalised, with noisy dust maps
python benchmarks/components.py varying [--draws N]  an index on coarse pixels
python benchmarks/components.py papers               the papers' job, to r by the command
"""

import argparse
import json
import resource
import tempfile
from dataclasses import replace
from pathlib import Path

import healpy
import numpy as np
from astropy.io import fits
from timing import run_command

import qubicml
from qubicml.data.external import bandpass
from qubicml.data.simulation import smooth
from qubicml.instrument.calibration_files import load_hardware
from qubicml.instrument.hardware import Detectors
from qubicml.sky.emission import relative_emission
from qubicml.sky.foregrounds import DUST

BETA = 1.6  # not where the fit starts


def dual_band(nside, pointings, sub_bands=8, every=1, years=3, **instrument):
    """The full instrument, with one detector in `every`."""
    settings = qubicml.Settings(
        instrument={"type": "DB", "sub_bands": sub_bands, "maps": 2} | instrument,
        sky={"nside": nside},
        scan={"pointings": pointings, "seed": 1},
        noise={"years": years},
    )
    hardware = load_hardware(settings)
    kept = {name: x[::every] if isinstance(x, list) else x for name, x in hardware.detectors}
    hardware = hardware.model_copy(update={"detectors": Detectors(**kept)})
    return qubicml.Acquisition(settings, hardware=hardware)


def components(nside, seed):
    harmonics = qubicml.Harmonics(qubicml.SkySpace(nside))
    dust = DUST.draw(harmonics, np.array([150.0]), np.random.default_rng([seed, 1]))[0]
    return np.array([qubicml.simulate_sky(nside, foregrounds=False, seed=seed), dust])


def simulate(acquisition, sky, bands, seed, beta=BETA):
    """With Planck's `bands`, which have their beams if the peaks do."""

    def at(frequencies):
        return sky[0] + relative_emission(frequencies, 150, beta, 20)[:, None] * sky[1]

    beams, external = acquisition.settings.instrument.peak_gaussian, []
    for band in (qubicml.PLANCK[name] for name in bands):
        frequencies, weights = bandpass(band)
        seen = np.tensordot(weights, at(frequencies), 1)
        if beams:
            seen = smooth(seen[None], acquisition.sky_space.nside, np.radians(band.fwhm_deg))[0]
        one = replace(qubicml.ExternalMap.of(band, seen), fwhm_deg=band.fwhm_deg * beams)
        external.append(one.with_noise(np.random.default_rng([seed, 2, len(external)])))
    skies = at(acquisition.instrument.frequencies)
    observation = qubicml.observe(acquisition, skies, presmoothed=not beams, seed=seed)
    return replace(observation, external=tuple(external))


def mean_squares(result, sky):
    """Of (map − truth)/σ on the patch, as (component, stokes)."""
    return np.square((result.sky - sky) / result.sigma)[..., result.patch.all(0)].mean(-1)


def report(name, rows):
    values, errors, squares = map(np.array, zip(*rows, strict=True))
    pulls = values / errors
    print(
        f"{name}, {len(rows)} draws: RMS error of β {np.sqrt(np.square(values).mean()):.2g}, "
        f"median σ {np.median(errors):.2g}; pulls' mean {pulls.mean():.2f}, width {pulls.std():.2f}"
        f"; widths in the maps {np.sqrt(squares.mean(0)).round(2).tolist()}",
        flush=True,
    )


def draws(count):
    """As qubicsoft's stored component job, with a new sky and new noise each time."""
    acquisition, rows = dual_band(32, 200, every=8, peak_gaussian=False), []
    for seed in range(100, 100 + count):
        sky = components(32, seed)
        observation = simulate(acquisition, sky, (143, 217, 353), seed)
        result = qubicml.separate(observation, fit="beta_dust")
        beta = result.fitted["beta_dust"]
        rows.append((beta.value - BETA, beta.error, mean_squares(result, sky)))
        if len(rows) % 20 == 0 or len(rows) == count:
            report("with Planck", rows)


def faint(count):
    """QUBIC alone, with dust maps that are noisy in each pixel."""
    acquisition = dual_band(32, 300, 4, every=16, years=0.3, peak_gaussian=False)
    rows = {"marginalised": [], "profiled": []}
    for seed in range(100, 100 + count):
        sky = components(32, seed)
        observation = simulate(acquisition, sky, (), seed)
        for maps, own in rows.items():
            result = qubicml.separate(observation, fit="beta_dust", maps=maps)
            beta = result.fitted["beta_dust"]
            own.append((beta.value - BETA, beta.error, mean_squares(result, sky)))
            print(f"{maps}: {beta}; {result.solution}, in {len(beta.trail) - 1} steps", flush=True)
    for name, own in rows.items():
        report(name, own)


def varying(count):
    acquisition, rows = dual_band(32, 200, every=8, peak_gaussian=False), []
    for seed in range(100, 100 + count):
        sky, coarse = components(32, seed), np.random.default_rng(seed).normal(BETA, 0.1, 192)
        observation = simulate(acquisition, sky, (143, 217, 353), seed, healpy.ud_grade(coarse, 32))
        result = qubicml.separate(observation, fit="beta_dust", index_nside=4)
        beta, squares = result.fitted["beta_dust"], mean_squares(result, sky)
        misses = beta.values - coarse[result.coarse_pixels]
        rows += [(*pair, squares) for pair in zip(misses, beta.errors, strict=True)]
        print(f"{result.solution}, in {len(beta.trail) - 1} steps for {len(misses)} indices")
    report("each coarse pixel", rows)


def papers(_):
    with tempfile.TemporaryDirectory() as folder:
        given, settings, sky = Path(folder, "obs.h5"), Path(folder, "s.toml"), components(256, 100)
        settings.write_text('run = {components = ["cmb", "dust"], cleaner = false}')
        found = Path(folder, "run", "components.fits")
        qubicml.write_observation(
            given, simulate(dual_band(256, 5000, 16), sky, qubicml.PLANCK, 100)
        )
        seconds, peak = run_command("run", settings, "--observation", given, "-o", found.parent)
        used = resource.getrusage(resource.RUSAGE_CHILDREN)
        print(f"{seconds:.0f} s, {used.ru_utime + used.ru_stime:.0f} s of CPU, {peak:.2f} GiB")
        print("r:", json.loads(found.with_name("result.json").read_text())["r"])
        maps, header = qubicml.read_maps(found), fits.getheader(found, 1)
        print({key: header[key] for key in ("STATUS", "PASSES", "CHI2", "BETA_D", "BETA_D_E")})
    pulls = (maps.sky - smooth(sky, 256, np.radians(header["FWHM"]))) / maps.sigma
    patch = maps.patch.all(0)
    print("widths in the maps", np.sqrt(np.square(pulls[..., patch]).mean(-1)).round(2).tolist())


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    jobs = {job.__name__: job for job in (draws, faint, varying, papers)}
    parser.add_argument("job", choices=jobs)
    parser.add_argument("--draws", type=int, default=100)
    arguments = parser.parse_args()
    jobs[arguments.job](arguments.draws)


if __name__ == "__main__":
    main()
