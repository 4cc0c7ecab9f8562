"""What real detectors' faults cost on sweeps, unflagged and with the noise unstated.

    python benchmarks/detector_faults.py [--draws N] [--every N] [--knee HZ]

Each draw is mapped three times: clean with the cleaning off, clean, and with every fault at once.
The last also has a source of 1e4 µK in its deepest pixel, whose flux is given over the true one.
A width is the RMS of (map − truth)/σ on the patch, about its mean in I if the zero level is lost.
"""

import argparse
import time

import numpy as np

import qubicml
from qubicml.instrument.calibration_files import load_hardware
from qubicml.instrument.hardware import Detectors

SETTINGS = qubicml.Settings(
    instrument={"config": "TD", "tau_s": 0.03},
    sky={"nside": 32},
    scan={
        "kind": "sweep",
        "period_s": 0.05,
        "start": "2023-10-05 00:00:00",
        "duration_h": 100 / 3600,
        "scans": 3,
        "gap_s": 3600,
        "azimuth_speed_deg_s": 2,
        "pitch_speed_deg_s": 1,
        "plate": "spinning",
        "plate_frequency_hz": 0.7,
    },
    noise={"years": 30, "estimate": True},
)
FAULTS = {"offset": 1000, "drift": 100, "sweep_synchronous": 30, "glitches": 1, "jumps": 0.2}
FAULTS |= dict.fromkeys(["dead", "stuck", "saturated", "noisy", "inverted", "miscalibrated"], 0.01)
SOURCE_UK = 1e4
CASES = {
    "clean, cleaning off": {"cleaning": {"enabled": False}},
    "clean": {},
    "every fault": {"faults": FAULTS},
}


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--draws", type=int, default=20)
    parser.add_argument("--every", type=int, default=4, help="keep one detector in so many")
    parser.add_argument("--knee", type=float, default=0, help="of 1/f noise, in Hz")
    arguments = parser.parse_args()
    settings = SETTINGS.replace(noise={"knee_hz": arguments.knee})
    hardware = load_hardware(settings)
    kept = {k: x[:: arguments.every] if isinstance(x, list) else x for k, x in hardware.detectors}
    hardware = hardware.model_copy(update={"detectors": Detectors(**kept)})
    acquisitions = {
        name: qubicml.Acquisition(settings.replace(**changes), hardware=hardware)
        for name, changes in CASES.items()
    }
    truth = qubicml.expected_maps(acquisitions["clean"], qubicml.simulate_sky(32, seed=1))
    rows = {name: [] for name in CASES}
    # This first map also loads the kernels, which is then in none of the times.
    first = qubicml.reconstruct(
        qubicml.observe(acquisitions["clean"], truth, presmoothed=True, seed=0)
    )
    source, fluxes = np.zeros_like(truth), []
    source[0, 0, deepest := first.coverage[0].argmax()] = SOURCE_UK
    for seed in range(arguments.draws):
        for name, acquisition in acquisitions.items():
            sky = truth + source * (name == "every fault")
            observation = qubicml.observe(acquisition, sky, presmoothed=True, seed=seed)
            start = time.process_time()
            maps = qubicml.reconstruct(observation)
            seconds = time.process_time() - start
            inside, errors = first.patch[0] & maps.patch[0], (maps.sky - sky)[0]
            errors[0] -= errors[0, inside].mean() * maps.cuts.zero_level_lost[0]
            flux, errors = 1 + errors[0, deepest] / SOURCE_UK, errors[:, inside]
            both = errors, errors / maps.sigma[0][:, inside]
            squares = [np.mean(x[part] ** 2) for x in both for part in (0, slice(1, None))]
            costs = 100 * maps.cuts.share, maps.passes, seconds
            rows[name].append([*squares, *costs, maps.solution.failed])
        fluxes.append(flux)
        print(
            f"after {seed + 1} draws; the source's flux is {min(fluxes):.4f} to {max(fluxes):.4f}"
        )
        columns = "I, µK", "Q/U, µK", "I width", "Q/U width", "cut, %", "passes", "CPU, s", "failed"
        print(" " * 20 + "".join(f"{column:>10}" for column in columns))
        for name, values in rows.items():
            means = np.mean(values, 0)
            figures = [*np.sqrt(means[:4]), *means[4:]]
            print(f"{name:20}" + "".join(f"{figure:10.3f}" for figure in figures), flush=True)


if __name__ == "__main__":
    main()
