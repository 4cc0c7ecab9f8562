"""Maps of a continuous, broadband sky, beside those of a sky that is made of their pixels.

The sky is at nside 1024, and is seen through 16 sub-bands with kmax 2 and three years of noise.
The maps are made with the model that `import --real-sky` chooses from only nside and the noise,
and has found that the timelines hold two orders of peaks.
"""

import resource
import time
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


def report(name: str, observation: qubicml.Observation, truth: np.ndarray) -> None:
    start = time.process_time()
    maps = qubicml.reconstruct(observation)
    seconds, gib = time.process_time() - start, resource.getrusage(0).ru_maxrss / 2**20
    error = qubicml.rms_error(maps.sky, truth, maps.patch)[0]
    width = qubicml.rms_error(maps.sky / maps.sigma, truth / maps.sigma, maps.patch)[0]
    print(
        f"{name}: error {error.round(3)} µK, width {width.round(3)}, "
        f"χ² {float(maps.chi_squared):.3f}, {maps.passes} + {maps.noise_passes} passes, "
        f"{seconds:.0f} s of CPU, {gib:.1f} GiB so far",
        flush=True,
    )


def main(
    case: Annotated[str, typer.Argument(help=" or ".join(SCANS))] = "random",
    nside: Annotated[list[int], typer.Option()] = [128, 256],  # noqa: B006
    pointings: int = 10_000,
    pixels: Annotated[bool, typer.Option(help="Also a sky of pixels, with its own model.")] = True,
    keep: Annotated[Path | None, typer.Option(help="An .npz for the truth, to use again.")] = None,
) -> None:
    settings = qubicml.Settings(
        instrument={"frequency_ghz": 220 if case == "dusty" else 150},
        scan={"pointings": pointings, "seed": 1} | SCANS[case],
        noise={"years": 3},
    )
    made = np.load(keep) if keep and keep.exists() else observed(settings)
    if keep and not keep.exists():
        np.savez(keep, **made)
    for size in nside:
        chosen = qubicml.model_for_real_sky(
            qubicml.Acquisition(settings.replace(sky={"nside": size})), most_orders=2
        )
        print(chosen.describe(), flush=True)
        noise, truth = qubicml.NoiseModel.of(chosen), qubicml.pixel_averages(made["sky"], size)
        tod = made["tod"] + noise.draw(chosen, 2)
        report(
            "continuous",
            qubicml.Observation(chosen.part(0, len(chosen.pointing)), tod, noise=noise),
            truth,
        )
        if pixels:
            flat = chosen.settings.replace(
                instrument={"spectrum": "flat"},
                sky={"continuous": False, "detail_nside": None, "grid_nside": None},
            )
            own = qubicml.Acquisition(flat, chosen.pointing)
            report("pixels", qubicml.observe(own, truth, presmoothed=True, seed=2), truth)


if __name__ == "__main__":
    typer.run(main)
