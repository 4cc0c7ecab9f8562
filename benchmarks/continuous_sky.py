"""Maps of a continuous, broadband sky, beside those of a sky that is made of their pixels.

The sky is at nside 1024, and is seen through 16 sub-bands with kmax 2 and three years of noise.
The maps are made with the model that `qubicml import` chooses from only nside and the noise. The
sky of pixels is seen through that model's sub-bands and peaks, and solved with the nearest pixel.
"""

import resource
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import Annotated

import numpy as np
import typer
from ducc0.healpix import Healpix_Base

import qubicml
from operators.core.harmonics import Harmonics
from operators.core.windows import beam_window
from qubicml.data.simulation import signal
from qubicml.sky.cmb import cmb_spectra
from qubicml.sky.fields import gaussian_alm
from qubicml.sky.foregrounds import DUST

NSIDE, LMAX, SUB_BANDS = 1024, 1800, 16
SCANS = {
    "random": {},
    "dusty": {},  # at 220 GHz
    "pole": {"ra_deg": 12.86, "dec_deg": -27.13},
    # One day, at one sample in the time that it takes to cross a peak.
    "sweeps": {"kind": "sweep", "duration_h": 24, "azimuth_speed_deg_s": 0.05, "period_s": 8.64},
}


def observed(settings: qubicml.Settings) -> dict[str, np.ndarray]:
    """Noiseless timelines, made one sub-band at a time, and the true map on the pixels seen."""
    truth = {"type": "MB", "sub_bands": SUB_BANDS, "kmax": 2}
    whole = qubicml.Acquisition(settings.replace(instrument=truth, sky={"nside": NSIDE}))
    axes = whole.pointing.galactic_to_instrument[:, 2]
    directions = Healpix_Base(NSIDE, "RING").pix2vec(np.arange(12 * NSIDE**2))
    reach = np.arccos(axes @ axes.mean(0) / np.linalg.norm(axes.mean(0))).max() + np.radians(40)
    near = np.flatnonzero(directions @ axes.mean(0) > np.cos(reach) * np.linalg.norm(axes.mean(0)))
    harmonics = Harmonics(qubicml.SkySpace(NSIDE, pixels=near), LMAX, single=True)
    generator = np.random.default_rng(1)
    cmb = gaussian_alm(harmonics, cmb_spectra(LMAX), generator)
    dust = harmonics.analyse(DUST.draw(harmonics, np.array([DUST.pivot_ghz]), generator)[0])
    tod, mean, sky = 0, 0, np.zeros((3, 12 * NSIDE**2), np.float32)
    for band, share in zip(whole.instrument.sub_bands, whole.sub_band_shares[0], strict=True):
        alone = {"frequency_ghz": band.frequency, "bandwidth_ghz": band.width, "kmax": 2}
        one = qubicml.Acquisition(
            settings.replace(instrument=alone, sky={"nside": NSIDE}), whole.pointing
        )
        beam = beam_window(one.map_bands()[0].fwhm_deg, LMAX)[harmonics.ell]
        alm = cmb + dust * DUST.spectrum(np.array([band.frequency])).item()
        sky[:, near] = harmonics.synthesise(alm * beam)
        tod, mean = tod + signal(one, sky[None]), mean + np.float32(share) * sky
    return {"tod": tod, "sky": qubicml.pixel_averages(mean, 256)}


def report(name: str, settings: qubicml.Settings, tod: np.ndarray, truth: np.ndarray) -> None:
    acquisition = qubicml.Acquisition(settings)
    start = time.process_time()
    maps = qubicml.reconstruct(
        qubicml.Observation(acquisition, tod, noise=qubicml.NoiseModel.of(acquisition))
    )
    seconds, gib = time.process_time() - start, resource.getrusage(0).ru_maxrss / 2**20
    error = qubicml.rms_error(maps.sky, truth, maps.patch)[0]
    width = qubicml.rms_error(maps.sky / maps.sigma, truth / maps.sigma, maps.patch)[0]
    print(
        f"{name}: error {error.round(3)} µK, width {width.round(3)}, {maps.status}, "
        f"χ² {float(maps.chi_squared):.3f}, {maps.passes} + {maps.noise_passes} passes, "
        f"{seconds:.0f} s of CPU, {gib:.1f} GiB",
        flush=True,
    )


def pixel_timelines(settings: qubicml.Settings, truth: np.ndarray) -> np.ndarray:
    return qubicml.observe(qubicml.Acquisition(settings), truth, presmoothed=True, seed=2).tod


def apart(function, *arguments):
    """In a process of its own, so that its peak memory is its own."""
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def main(
    case: Annotated[str, typer.Argument(help=" or ".join(SCANS))] = "random",
    nside: Annotated[list[int], typer.Option()] = [128, 256],  # noqa: B006
    pointings: int = 10_000,
    spectrum: Annotated[
        list[str], typer.Option(help="Of the sky of pixels' model: flat, or free for a slope.")
    ] = ["flat"],  # noqa: B006
    keep: Annotated[Path | None, typer.Option(help="An .npz for the truth, to use again.")] = None,
) -> None:
    settings = qubicml.Settings(
        instrument={"frequency_ghz": 220 if case == "dusty" else 150},
        scan={"pointings": pointings, "seed": 1} | SCANS[case],
        noise={"years": 3},
    )
    made = np.load(keep) if keep and keep.exists() else apart(observed, settings)
    if keep and not keep.exists():
        np.savez(keep, **made)
    for size in nside:
        stated = qubicml.Acquisition(settings.replace(sky={"nside": size}))
        tod = made["tod"] + qubicml.NoiseModel.of(stated).draw(stated, 2)
        chosen = qubicml.model_for_timelines(stated, lambda rows, tod=tod: tod[..., rows])
        print(f"{case}, nside {size}: {chosen.describe()}", flush=True)
        truth = qubicml.pixel_averages(made["sky"], size)
        apart(report, "continuous", chosen.settings, tod, truth)
        for kind in filter(None, spectrum):
            pixels = chosen.settings.replace(
                instrument={"spectrum": kind},
                sky={"continuous": False, "grid_nside": None, "model_error": 0},
            )
            apart(report, f"pixels, {kind}", pixels, apart(pixel_timelines, pixels, truth), truth)


if __name__ == "__main__":
    typer.run(main)
