"""How the cost grows: with the pointings, with ranks, and for an hour of real scanning."""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numba
import numpy as np
import torch
from astropy.io import fits
from speed import COMMON, JOBS
from timing import run_command, seconds

import qubicml
from operators.backends.cpu.threads import in_threads

SCANNING = """
sky.nside = 256
noise.seed = 1
[scan]
kind = "sweep"
start = 2016-01-01 21:00:00
duration_h = {hours}
period_s = 0.0064
plate = "stepped"
"""


def observed(folder, **sections):
    acquisition = qubicml.Acquisition(COMMON.replace(**JOBS["standard"]).replace(**sections))
    sky = qubicml.simulate_sky(256, seed=21)
    qubicml.observe_to_file(folder / "obs.h5", acquisition, sky, seed=22, overwrite=True)
    return folder / "obs.h5"


def reconstruct(folder, *options, **launch):
    arguments = folder / "obs.h5", *options, "-o", folder / "maps.fits", "--overwrite"
    return run_command("reconstruct", *arguments, **launch)


def pointings(folder, _):
    """The library's first map, which has no start-up to hide the growth behind."""
    times = []
    for count in 10_000, 100_000:
        path = observed(folder, scan={"pointings": count})
        times.append(seconds(lambda x=path: qubicml.reconstruct(qubicml.read_observation(x)), 3))
        command, peak = reconstruct(folder)
        print(f"{count:,}: {times[-1]:.1f} s; the command {command:.1f} s and {peak:.1f} GiB")
    print(f"ten times the pointings take {times[1] / times[0]:.1f} times as long")


def ranks(folder, _):
    """Ranks of one thread each: the whole command, and the library's call without the start-up."""
    mpiexec = Path(sys.executable).with_name("mpiexec")
    for count in 10_000, 100_000:
        path = observed(folder, scan={"pointings": count})
        call = f"lambda: qubicml.reconstruct_file({str(path)!r})"
        best = f"min(timing.seconds({call}) for _ in 'ab')"
        script = f"import qubicml, timing; print('%.3f ' % {best}, end='')"
        os.environ["OMP_NUM_THREADS"], times, maps = "1", [], []
        for size in "12":
            launcher = [mpiexec, "-n", size]
            printed = subprocess.check_output(
                [*launcher, sys.executable, "-c", script], cwd=Path(__file__).parent
            )
            times.append([reconstruct(folder, launcher=launcher)[0], float(printed.split()[0])])
            maps.append(qubicml.read_maps(folder / "maps.fits"))
        for name, (one, two) in zip(("command", "library"), np.transpose(times), strict=True):
            print(f"{count:,}, {name}: {one:.1f} s and {two:.1f} s, {one / two:.2f} times as fast")
        patch = maps[0].patch[0]
        one, two = (x.sky[0][:, patch] for x in maps)
        print(f"the maps differ by {np.linalg.norm(two - one) / np.linalg.norm(one):.1e}")


def hour(folder, hours):
    """992 detectors at 156.25 Hz with τ = 10 ms, through the commands with no options."""
    (folder / "scan.toml").write_text(SCANNING.format(hours=hours))
    took, peak = run_command("simulate", folder / "scan.toml", "-o", folder / "obs.h5")
    print(f"simulate: {took:.0f} s and {peak:.1f} GiB", flush=True)
    took, peak = reconstruct(folder)
    passes, maps = (
        fits.getval(folder / "maps.fits", "PASSES", 1),
        qubicml.read_maps(folder / "maps.fits"),
    )
    print(f"reconstruct: {took:.0f} s and {peak:.1f} GiB, in {passes} passes")
    acquisition = qubicml.open_observation(folder / "obs.h5").acquisition
    truth = qubicml.expected_maps(acquisition, qubicml.simulate_sky(256, seed=[1, 1]))
    pulls = ((maps.sky - truth) / maps.sigma)[0][:, maps.patch[0]]
    print("residuals over the reported noise, in I, Q and U:", pulls.std(1).round(2))


@numba.njit(nogil=True)
def _gather(places, cells):
    total = np.float32(0)
    for place in places:
        total += cells[place, 0]
    return total


def limits(folder, _):
    """The standard job's kernels in ns an entry, beside the machine's own rates."""
    acquisition = qubicml.Acquisition(COMMON.replace(**JOBS["standard"]))
    index, chain = acquisition.table.index.ravel(), acquisition.operator()
    cells, sky = np.ones((index.max() + 1, 8), "f4"), torch.randn(16, *chain.input_space.shape)
    seen = chain @ qubicml.Embedding(chain.input_space, acquisition.table.pixels)
    sky = sky[..., acquisition.table.pixels]
    normal, tod = seen.T @ seen, seen(sky[0])
    jobs = {
        "reading the index": lambda: in_threads(np.max, index),
        "gathering one value for each entry": lambda: in_threads(
            lambda x: _gather(x, cells), index
        ),
        "finding the pixels": lambda: acquisition.part(0, len(acquisition.pointing)).table,
        "H": lambda: seen(sky[0]),
        "Hᵀ": lambda: seen.T(tod * 1e36),
        "HᵀH": lambda: normal(sky[0]),
        "HᵀH for 16 skies": lambda: normal(sky),
    }
    for name, job in jobs.items():
        print(f"{name}: {1e9 * seconds(job, 5) / index.size:.2f}")


if __name__ == "__main__":
    jobs = {job.__name__: job for job in (pointings, ranks, hour, limits)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", choices=jobs)
    parser.add_argument("--hours", type=float, default=1)
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        jobs[given.job](Path(scratch), given.hours)
