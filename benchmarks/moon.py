"""From a folder to the Moon by the two commands, against the truth and the one-detector method.

python benchmarks/moon.py WORK --script make_dataset.py --mount plc --seeds 11 12
python benchmarks/moon.py WORK --seeds 11 --maps 3      # our own simulation, of the whole band
"""

import argparse
import json
import resource
import shutil
import subprocess
import sys
from pathlib import Path

import h5py
import healpy as hp
import numpy as np
from astropy.io import fits
from scipy import optimize, signal

import qubicml
from qubicml.data.repairs import Cause
from qubicml.instrument.bright_source import Beam
from qubicml.instrument.frames import in_frame

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from raw_folders import moon_scan

DISC_FWHM = np.sqrt(2 * np.log(2))  # of the Gaussian with a disc's variance, over its radius


def from_script(script, folder, seed, mount):
    subprocess.run(
        [sys.executable, script, folder, f"--seed={seed}", f"--mount={mount}"], check=True
    )
    truth = json.loads((folder.parent / "truth.json").read_text())
    wired = sorted(
        (x for x in truth["channels"] if x["detector"] >= 0), key=lambda x: x["detector"]
    )
    truth |= {name: np.array([x[name] for x in wired]) for name in ("state", "gain")}
    return truth | {"jumps": [(x["detector"], t) for x in wired for t in x["jumps_unix"]]}


def command(*arguments):
    """Its CPU seconds."""
    before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    subprocess.run([sys.executable, "-m", "qubicml", *map(str, arguments), "--overwrite"])
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before


def shape_of(sky):
    """A round Gaussian's offset in arcminutes and FWHM in degrees, and the worst ghost's share."""
    x, y, z = hp.pix2vec(hp.get_nside(sky), np.arange(len(sky)))
    away = np.degrees(np.arccos(x))
    core = (away < 2) & np.isfinite(sky)

    def gaussian(place, height, left, up, fwhm):
        return height * 2 ** (-4 * ((place[0] - left) ** 2 + (place[1] - up) ** 2) / fwhm**2)

    places, peak = np.degrees([y[core], z[core]]), sky[core].max()
    height, *centre, fwhm = optimize.curve_fit(gaussian, places, sky[core] / peak, [1, 0, 0, 1])[0]
    ghost = np.nanmax(np.abs(sky[(away > 3) & (away < 14)])) / (height * peak)
    return 60 * np.hypot(*centre), abs(fwhm), ghost


def one_detector(path, nside=256):
    """The team's method, given our lags and the detector's place: bridge the Moon's passages,
    high-pass at four times the sweeps' frequency, put the passages back and bin. The medians over
    the ten working detectors nearest to the axis, whose side peaks are faintest; and the map of
    the one that saw most.
    """
    stored = qubicml.open_observation(path)
    pointing, beam = stored.acquisition.pointing, Beam.of(stored.acquisition.truth)
    rotations = in_frame(pointing, "moon").galactic_to_instrument
    centres = stored.acquisition.instrument.detector_centres
    high_pass = signal.butter(2, 4 / 60, "highpass", fs=1 / pointing.period, output="sos")
    with h5py.File(path) as file:
        working = np.flatnonzero(file["raw/0/gain"][()])
        rows = working[np.argsort(np.hypot(*centres[working, :2].T))[:10]]
        timelines = [(file["tod"][0, row], file["flags"][0, row] == 0) for row in rows]
    found, skies, every = [], [], np.arange(len(pointing))
    for row, (tod, valid) in zip(rows, timelines, strict=True):
        tod = signal.medfilt(np.interp(every, every[valid], tod[valid]), 15)
        passing = (rotations[:, :, 0] @ beam.direction[beam.row == row].T).max(1) > np.cos(0.035)
        bridged = np.interp(every, every[~passing], tod[~passing])
        filtered = signal.sosfiltfilt(high_pass, bridged) + tod - bridged
        sight = -centres[row] / np.linalg.norm(centres[row]) @ rotations
        pixels, count = hp.vec2pix(nside, *sight.T), 12 * nside**2
        hits = np.bincount(pixels, minlength=count)
        sky = np.bincount(pixels, filtered, count) / np.where(hits, hits, np.nan)
        skies.append(sky)
        try:
            found.append(shape_of(sky))
        except (RuntimeError, ValueError, TypeError):  # its sweeps missed the Moon
            found.append([np.nan] * 3)
    return np.nanmedian(found, 0), skies[np.nanargmax([np.nanmax(x) for x in skies])]


def draw(folder, observation, joint, single):
    """The manual's two pictures."""
    import matplotlib.pyplot as plt

    with h5py.File(observation) as file:
        rows = np.flatnonzero(file["raw/0/gain"][()])[[40, 100, 150, 200]]
        time, tod = file["pointing/time"][::4], file["tod"][0, rows, ::4]
        tod = np.where(file["flags"][0, rows, ::4], np.nan, tod)
    figure, axes = plt.subplots(figsize=(8, 2.8), layout="constrained")
    for number, (row, values) in enumerate(zip(rows, 1e12 * tod, strict=True)):
        level = values - np.nanmedian(values) + 0.3 * number
        axes.plot(time - time[0], level, lw=0.5, label=f"detector {row}")
    axes.set(xlabel="time, s", ylabel="pW, offset")
    figure.legend(loc="outside right", frameon=False)
    figure.savefig(folder / "moon-timelines.png", dpi=80)

    figure, panels = plt.subplots(1, 2, figsize=(8, 3.7), layout="constrained", sharey=True)
    steps = np.linspace(-15, 15, 131)
    pixels = hp.ang2pix(hp.get_nside(joint), *np.meshgrid(-steps, steps), lonlat=True)
    for axes, sky, title in zip(
        panels, (single, joint), ("One detector", "All, unmixed"), strict=True
    ):
        style = {"cmap": plt.get_cmap("RdBu_r").with_extremes(bad="0.85"), "vmin": -10, "vmax": 10}
        peak = np.nanmax(sky[hp.query_disc(hp.get_nside(sky), [1, 0, 0], 0.02)])
        image = axes.imshow(
            100 * sky[pixels] / peak, origin="lower", extent=(15, -15, -15, 15), **style
        )
        axes.set(title=title, xlabel="longitude, °")
    panels[0].set_ylabel("latitude, °")
    figure.colorbar(image, label="% of the Moon's peak", extend="max")
    figure.savefig(folder / "moon-maps.png", dpi=80)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", type=Path)
    parser.add_argument("--script", type=Path)
    parser.add_argument("--mount", default="plc")
    parser.add_argument("--seeds", type=int, nargs="+", default=[11])
    parser.add_argument("--maps", type=int, default=1)
    parser.add_argument("--figures", type=Path)
    given = parser.parse_args()
    folder, settings = given.work / "moon", given.work / "settings.toml"
    observation, output = given.work / "obs.h5", given.work / "maps.fits"
    for seed in given.seeds:
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
        text = "[instrument]\nconfig = 'TD'\n"
        if given.script:
            truth = from_script(given.script, folder, seed, given.mount)
            widths = [truth["fwhm_deg"]]
        else:
            bands = {"type": "MB", "sub_bands": 24, "maps": given.maps, "kmax": 3}
            truth = moon_scan(folder, seed, mount=given.mount, instrument=bands)
            disc = DISC_FWHM * 0.26
            widths = [np.hypot(x.fwhm_deg, disc) for x in truth["acquisition"].map_bands()]
            text += "type = 'MB'\nsub_bands = 3\nmaps = 3\n[truth]\nsub_bands = 12\n" * (
                given.maps == 3
            )
        settings.write_text(text)
        seconds = command("import", settings, "--raw", folder, "-o", observation)
        seconds = seconds, command("reconstruct", observation, "--frame", "moon", "-o", output)

        with h5py.File(observation) as file:
            found, time = {k: x[()] for k, x in file["raw/0"].items()}, file["pointing/time"][()]
        ratios = (found["gain"] / truth["gain"])[truth["state"] == "good"]
        ratios = ratios / np.median(ratios) - 1
        wrong = sum((found[x] != (truth["state"] == x)).sum() for x in ("dead", "saturated"))
        cuts = fits.getdata(output, "CUTS")
        jumps = cuts[cuts[:, 5] == Cause.JUMP].astype(int)
        seen = sum(any(abs(time[jumps[jumps[:, 2] == d, 3]] - t) < 0.2) for d, t in truth["jumps"])
        print(
            f"== seed {seed}, {given.mount}: CPU {seconds[0]:.0f} + {seconds[1]:.0f} s; "
            f"lags within {1e3 * np.abs(found['lag_s'] - truth['lag_s']).max():.1f} ms; "
            f"gains {ratios.std():.2%} RMS, {np.abs(ratios).max():.2%} at worst; "
            f"{wrong} channels misjudged; {seen} of {len(truth['jumps'])} jumps, "
            f"{len(jumps) - seen} others"
        )
        maps = qubicml.read_maps(output)
        for band, width in enumerate(widths):
            offset, fwhm, ghost = shape_of(maps.sky[band, 0])
            header = fits.getheader(output, 1 + band)
            print(
                f"== {header['FREQ']:.0f} GHz: {offset:.2f}′ off; width {fwhm / width - 1:+.1%}; "
                f"ghosts {ghost:.2%}; χ² {header['CHI2']:.3f}; {header['SRCTEMP']:.2f} K"
            )
        (offset, fwhm, ghost), single = one_detector(observation)
        if given.figures:
            draw(given.figures, observation, maps.sky[0, 0], single)
        print(
            f"== one detector: {offset:.1f}′ off; width {fwhm / np.mean(widths) - 1:+.0%}; "
            f"ghosts {ghost:.0%}",
            flush=True,
        )


if __name__ == "__main__":
    main()
