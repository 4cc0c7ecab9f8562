"""Time every feature, through the library and the commands, on a small and a large job.

    python benchmarks/breadth.py [small] [large] [--json FILE]

A small library call is timed twice, since the first may compile. Commands include their start-up.
"""

import argparse
import json
import tempfile
from contextlib import chdir
from pathlib import Path

import healpy
import numpy as np
from timing import run_command, seconds

import cmbclean
import qubicml

SIZES = {"small": (32, 500), "large": (256, 6000)}  # nside and pointings
SETTINGS = "sky = {{nside = {}}}\nscan = {{pointings = {}, seed = 3}}\nnoise = {{years = 3}}\n"
BANDS = {"type": "DB", "sub_bands": 4, "maps": 4}
BATCH = 16


def library_jobs(settings):
    acquisition, nside = qubicml.Acquisition(settings), settings.sky.nside
    sky = qubicml.simulate_sky(nside, seed=1)
    observation = qubicml.observe(acquisition, sky, seed=2)
    network, fit = qubicml.Network(acquisition), qubicml.calibrate(observation, ["gain"], sky)
    maps, cleaner = network.reconstruct(observation), cmbclean.load("planck")
    built_in = cleaner.settings.replace(skies={"templates": "synthetic", "pysm_share": 0})
    bands = cmbclean.Simulator(built_in).draw(1).maps[0]

    for number, band in enumerate([sky, *healpy.ud_grade(bands, nside)]):
        healpy.write_map(f"{number}.fits", band, column_units="uK_CMB", dtype=float)
    for number in range(BATCH):
        qubicml.write_observation(f"obs{number}.h5", observation)
    qubicml.save_network("network.h5", network)

    def first_map(**sections):
        other = qubicml.observe(qubicml.Acquisition(settings.replace(**sections)), sky, seed=2)
        return lambda: qubicml.reconstruct(other)

    in_parts = acquisition.needs.total(len(acquisition.pointing) // 4) / 2**30
    return {
        "sky": lambda: qubicml.simulate_sky(nside, seed=1),
        "scan": lambda: qubicml.Acquisition(settings).table,
        "observe": lambda: qubicml.observe(acquisition, sky, seed=2),
        "first map": first_map(),
        "first map, bilinear": first_map(sky={"projection": "bilinear"}),
        "first map, 1/f": first_map(noise={"knee_hz": 0.01}),
        "first map, 4 bands": first_map(instrument=BANDS),
        "first map, 4 parts": lambda: qubicml.reconstruct_file("obs0.h5", memory_gib=in_parts),
        "further map": lambda: network.reconstruct(observation),
        f"batch of {BATCH}": lambda: list(network.reconstruct_many([observation] * BATCH)),
        "estimate the noise": lambda: qubicml.estimate_noise(observation),
        "write maps": lambda: qubicml.write_maps("maps.fits", maps, overwrite=True),
        "load a network": lambda: qubicml.load_network("network.h5"),
        "fit to a known sky": lambda: qubicml.calibrate(observation, ["gain", "plate_angle"], sky),
        "fit 992 gains blind": lambda: qubicml.calibrate(observation, ["gain:detector"]),
        "map errors": lambda: qubicml.MapErrors(fit, observation).total,
        "clean, 1,000 draws": lambda: cleaner.clean(bands),
    }


COMMANDS = {
    "qubicml --help": "",
    "qubicml simulate": "settings.toml --sky 0.fits -o out.h5",
    "qubicml reconstruct": "obs0.h5 -o out.fits",
    "qubicml reconstruct --network": "network.h5 obs0.h5 -o again.fits",
    "qubicml batch": " ".join(f"obs{number}.h5" for number in range(BATCH)) + " -o out",
    "qubicml calibrate": "obs0.h5 --sky 0.fits --fit gain -o fit.json",
    "cmbclean apply": " ".join(f"{n}.fits" for n in range(1, 8))
    + " --model planck --fwhm 1.83 -o c",
}


def measure(size):
    Path("settings.toml").write_text(SETTINGS.format(*SIZES[size]))
    for name, job in library_jobs(qubicml.read_settings("settings.toml")).items():
        yield name, {"seconds": float(np.min([seconds(job) for _ in range(1 + (size == "small"))]))}
    commands = COMMANDS
    if size == "large":
        run_command("init", "-o", "demonstration.toml")
        commands = commands | {"qubicml run": "demonstration.toml -o run"}
    for name, arguments in commands.items():
        package, *words = f"{name} {arguments}".split()
        yield name, dict(zip(("seconds", "gib"), run_command(*words, package=package), strict=True))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sizes", nargs="*", default=list(SIZES))
    parser.add_argument("--json", type=Path)
    given, results = parser.parse_args(), {}
    for size in given.sizes:
        with tempfile.TemporaryDirectory() as folder, chdir(folder):
            for name, figures in measure(size):
                results.setdefault(size, {})[name] = figures
                print(
                    f"{size:6} {name:30}",
                    *(f"{x:7.2f} {key}" for key, x in figures.items()),
                    flush=True,
                )
    if given.json:
        given.json.write_text(json.dumps(results, indent=1))
