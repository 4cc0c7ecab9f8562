"""One map from many files of sweeps with unequal noise, together far beyond the memory allowed.

    python benchmarks/campaign.py FOLDER [--files 30] [--memory 0.8] [--small] [CHECK ...]

The files are simulated into FOLDER once, and hold ten times `--memory` in all. The checks are
`accuracy` (errors and null maps over σ), `singles` (against the best average of each file's own
map), `growth` (a tenth of the files) and `ranks` (two of one thread each). `--small` makes the same
sweeps with the demonstrator at a fortieth of the rate, which takes minutes instead of hours.
"""

import argparse
import os
import sys
from datetime import datetime, timedelta
from pathlib import Path

import numpy as np
from astropy.io import fits
from timing import run_command

import qubicml

NSIDE, PERIOD_S, DETECTORS = 128, 0.0064, 992
SPLITS = "file,time,detector,direction,plate"


def simulate(folder, files, memory, small):
    """Each night looks at the field at another hour, with 1 to 3 times the least noise."""
    common = qubicml.Settings(sky={"nside": NSIDE}, instrument={"config": "TD" if small else "FI"})
    brief = qubicml.Acquisition(common.replace(scan={"pointings": 1}))
    seen = qubicml.expected_maps(brief, qubicml.simulate_sky(NSIDE, seed=1))
    hours = 10 * memory * 2**30 / (4 * DETECTORS * files) * PERIOD_S / 3600
    period = 40 * PERIOD_S if small else PERIOD_S
    paths = [folder / f"night_{number:03}.h5" for number in range(files)]
    for number, path in enumerate(paths):
        start = datetime(2016, 1, 1, 17) + timedelta(days=number, hours=number * 0.618 % 1 * 9)
        scan = {"kind": "sweep", "start": start, "duration_h": hours, "period_s": period}
        scan |= {"plate": "stepped", "azimuth_speed_deg_s": 1, "azimuth_range_deg": 30}
        noise = {"years": 0.3 / (1 + number * 0.414 % 1 * 2) ** 2, "seed": number}
        settings = common.replace(scan=scan, noise=noise)
        if not path.exists():
            qubicml.observe_to_file(path, qubicml.Acquisition(settings), seen, presmoothed=True)
    return paths, seen


def processor_seconds():
    return os.times().children_user + os.times().children_system


def reconstruct(paths, output, memory, *options, **launch):
    arguments = *paths, "--memory", memory, *options, "-o", output, "--overwrite"
    before = processor_seconds()
    wall, peak = run_command("reconstruct", *arguments, **launch)
    took, header = processor_seconds() - before, fits.getheader(output, 1)
    print(
        f"{len(paths)} files{', '.join(['', *map(str, options)])}: {wall:.0f} s, "
        f"{took:.0f} s of CPU, "
        f"{peak:.2f} GiB, {header['PASSES']} passes, reduced χ² {header['CHI2']:.4f}",
        flush=True,
    )
    return qubicml.read_maps(output), took, peak


def rms(values, patch):
    return np.sqrt(np.mean(values[0][:, patch] ** 2, -1)).round(3)


def best_average(paths):
    """Each file's own map, weighted in each pixel by its inverse covariance of I, Q and U."""
    weights, sums = np.zeros((12 * NSIDE**2, 3, 3)), np.zeros((12 * NSIDE**2, 3, 1))
    for path in paths:
        maps = qubicml.reconstruct(path)
        solved = maps.solved_seen[0]
        weight, pixels = np.linalg.inv(maps.covariance_seen[0, solved]), maps.pixels[solved]
        weights[pixels] += weight
        sums[pixels] += weight @ maps.sky_seen[0].T[solved, :, None]
    return (np.linalg.pinv(weights) @ sums).T


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder", type=Path)
    parser.add_argument("checks", nargs="*", default=["accuracy", "singles", "growth", "ranks"])
    parser.add_argument("--files", type=int, default=30)
    parser.add_argument("--memory", type=float, default=0.8)
    parser.add_argument("--small", action="store_true")
    given = parser.parse_intermixed_args()
    folder, memory = given.folder, given.memory
    folder.mkdir(exist_ok=True)
    paths, truth = simulate(folder, given.files, memory, given.small)
    memory = 4 if given.small else memory
    print(f"{sum(path.stat().st_size for path in paths) / 2**30:.1f} GiB of files", flush=True)

    maps, took, peak = reconstruct(paths, folder / "all.fits", memory)
    patch = maps.patch[0]
    print(f"{patch.sum()} pixels; error in µK", rms(maps.sky - truth, patch))
    print("error over σ", rms((maps.sky - truth) / maps.sigma, patch), flush=True)
    if "growth" in given.checks:
        _, shorter, lower = reconstruct(paths[: len(paths) // 10], folder / "tenth.fits", memory)
        print(
            f"ten times the files: {took / shorter:.1f} in CPU time, {peak / lower:.2f} in memory"
        )
    if "ranks" in given.checks:
        os.environ["OMP_NUM_THREADS"] = "1"
        launcher = [Path(sys.executable).with_name("mpiexec"), "-n", 2]
        shared, *_ = reconstruct(paths, folder / "ranks.fits", memory, launcher=launcher)
        del os.environ["OMP_NUM_THREADS"]
        apart = np.sqrt(np.mean(((shared.sky - maps.sky) / maps.sigma)[0][:, patch] ** 2))
        print(f"two ranks differ by {apart:.1e} σ", flush=True)
    if "accuracy" in given.checks:
        reconstruct(paths, folder / "split.fits", memory, "--split", SPLITS)
        for name in SPLITS.split(","):
            header = fits.getheader(folder / f"split.{name}_null.fits", 1)
            print(
                f"null map by {name}: width", np.sqrt([header[f"NULL_{s}"] for s in "IQU"]).round(3)
            )
    if "singles" in given.checks:
        print(
            "the best average of single maps: error in µK", rms(best_average(paths) - truth, patch)
        )


if __name__ == "__main__":
    main()
