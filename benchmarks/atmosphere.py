"""Maps of sweeps under a turbulent atmosphere, beside those of a filter.

python benchmarks/atmosphere.py [--plate stepped|spinning] [--rate HZ] [--every N] [--draws N]

The truth has two layers with different winds, the ground's pickup and a finer sky than the model.
The filter takes out each detector's baselines, the common mode and all below a frequency, which is
the best of several. Its map is divided by its transfer function. Errors are RMS in µK on the patch,
for the multipoles from 40 to 200.
"""

import time
from dataclasses import replace
from itertools import pairwise

import numpy as np
import scipy
import torch
import typer

import qubicml
from qubicml.data.baselines import Templates
from qubicml.instrument.calibration_files import load_hardware
from qubicml.instrument.hardware import Detectors
from qubicml.settings import SolverSettings

NSIDE, EDGES = 128, [40, 70, 110, 150, 200]
LAYERS = [{"amplitude": 220}, {"amplitude": 80, "height_m": 2000, "wind_m_s": 16}]
LAYERS[1]["wind_azimuth_deg"] = 105
CUT_OFFS_HZ = 0.1, 0.3, 0.6


def acquisition_for(plate, rate, every, minutes):
    scan = {"kind": "sweep", "start": "2023-10-05 00:30:00", "scans": 4, "gap_s": 5400}
    scan |= {"period_s": 1 / rate, "duration_h": minutes / 60, "plate": plate}
    scan |= {"azimuth_speed_deg_s": 1.5, "azimuth_range_deg": 24, "plate_frequency_hz": 0.7}
    settings = qubicml.Settings(
        instrument={"type": "single", "kmax": 1},
        sky={"nside": NSIDE, "continuous": True, "detail_nside": NSIDE, "grid_nside": 2 * NSIDE},
        truth={"nside": 4 * NSIDE},
        scan=scan,
        noise={"estimate": True},
        atmosphere={"layers": LAYERS, "ground_k": 0.05},
    )
    hardware = load_hardware(settings)
    kept = {k: x[::every] if isinstance(x, list) else x for k, x in hardware.detectors}
    hardware = hardware.model_copy(update={"detectors": Detectors(**kept)})
    return qubicml.Acquisition(settings, hardware=hardware)


def filtered(acquisition, tod, cut_off):
    pointing, parts = acquisition.pointing, []
    high_pass = scipy.signal.butter(4, cut_off, "highpass", fs=1 / pointing.period, output="sos")
    for start, stop in pairwise([*pointing.scan_starts, len(pointing)]):
        azimuth, rows = pointing.azimuth[start:stop], tod[0, :, start:stop].astype(float)
        templates = replace(Templates.most_for(azimuth), in_time=1, in_azimuth=8).at(azimuth)
        basis = np.linalg.qr(templates)[0]
        rows = scipy.signal.sosfiltfilt(high_pass, rows - rows @ basis @ basis.T)
        common = rows.mean(0)
        parts.append(rows - np.outer(rows @ common / (common @ common), common))
    return torch.from_numpy(np.hstack(parts)).float()


class Patch:
    """Band powers of whole skies on it, as (I or Q/U, bin) in µK²."""

    def __init__(self, maps):
        self.pixels = np.flatnonzero(maps.patch[0])
        self.weights = maps.coverage[0, self.pixels] / maps.coverage.max() - 0.1
        self.harmonics = qubicml.Harmonics(qubicml.SkySpace(NSIDE, pixels=self.pixels), EDGES[-1])

    def __call__(self, first, second):
        skies = (np.asarray(x).reshape(3, -1)[:, self.pixels] for x in (first, second))
        level = (x - np.average(x, -1, self.weights)[:, None] for x in skies)
        alm = (self.harmonics.analyse(x * self.weights) for x in level)
        power = self.harmonics.cross_spectra(*alm) * self.harmonics.modes
        power = np.add.reduceat(power, EDGES, -1)[:, :-1] / (self.weights @ self.weights)
        return np.array([power[0], power[1:].mean(0)]) / self.harmonics.pixel_area


def main(
    plate: str = "stepped", rate: float = 156.25, every: int = 4, minutes: float = 3, draws: int = 1
) -> None:
    acquisition = acquisition_for(plate, rate, every, minutes)
    sky = qubicml.simulate_sky(4 * NSIDE, seed=1)
    truth = qubicml.expected_maps(acquisition, sky)
    signal = qubicml.observe(acquisition, sky, noiseless=True).tod
    pixels = {"continuous": False, "detail_nside": None, "grid_nside": None}
    plain = acquisition.with_settings(
        acquisition.settings.replace(sky=pixels, truth={"nside": None})
    )
    # Q and U are too faint beside I for their transfer function to be measured with it.
    masks = [[1], [0], [0]], [[0], [1], [1]]
    apart = [qubicml.observe(acquisition, sky * x, noiseless=True).tod for x in masks]
    white = qubicml.NoiseModel.of(plain)
    simple = qubicml.MapMaker(
        qubicml.Observation(plain, signal, noise=white),
        solver=SolverSettings(tolerance=3e-3),
    )

    def map_of(maker, tod):
        return maker.equations.embedding(maker.solve(torch.as_tensor(tod))[0].sky)

    for seed in range(draws):
        observation, start = qubicml.observe(acquisition, sky, seed=seed), time.process_time()
        maker = qubicml.MapMaker(observation)
        maps = maker.reconstruct()
        seconds, patch, errors = time.process_time() - start, Patch(maps), maps.sky[0] - truth[0]
        errors[0] -= errors[0, patch.pixels].mean()
        widths = qubicml.rms_error(errors / maps.sigma, 0 * errors, maps.patch)[0]
        print(f"{maps.solution}, {maps.chi_squared}, {seconds:.0f} s of CPU\n{maps.cuts}")
        print(f"widths {widths.round(2)}; error {np.sqrt(patch(errors, errors).sum(1)).round()}")
        print(f"error in I, by bin {np.sqrt(patch(errors, errors)[0]).round()}")
        whole = patch(truth, truth)
        if not seed:
            maker.solver = SolverSettings(max_passes=maps.passes, noise_share=0)
            kept = patch(map_of(maker, signal[0]), truth) / whole
            print(f"transfer function in I {kept[0].round(2)}", flush=True)
            stable = map_of(simple, white.draw(plain, seed)[0])
            print(f"under stable air: {np.sqrt(patch(stable, stable).sum(1)).round()}")
        for cut_off in CUT_OFFS_HZ:
            kept = [
                patch(map_of(simple, filtered(plain, x, cut_off)), truth) / whole for x in apart
            ]
            noise = map_of(simple, filtered(plain, observation.tod - signal, cut_off))
            undone = patch(noise, noise) / np.array([kept[0][0], kept[1][1]]) ** 2
            print(f"filter at {cut_off} Hz: {np.sqrt(undone.sum(1)).round()}", flush=True)


if __name__ == "__main__":
    typer.run(main)
