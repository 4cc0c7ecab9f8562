"""A fit's stated errors beside their scatter over noise draws, in the parameters and in the maps.

python benchmarks/calibration_errors.py {known,blind} [--years YEARS] [--draws N]

Every draw starts from the nominal instrument. Its fit is then used for the maps of the same
timelines, and of an independent observation so deep that the calibration's errors rule. Each map is
judged against the errors that its own fit gives.
"""

import argparse
from collections import defaultdict
from dataclasses import replace

import numpy as np

import qubicml
from qubicml.instrument.calibration_files import load_hardware

SETTINGS = qubicml.Settings(
    sky={"nside": 16, "projection": "bilinear"},
    scan={"period_s": 0.0064, "pointings": 600, "seed": 1},
)
DETECTOR_STEP, DEEPER = 31, 400
TRUTH = {
    "tau": 0.012,
    "gain": 1.04,
    "plate_angle": 0.03,
    "plate_efficiency": 0.95,
    "focal_length": 0.303,
    "pointing_x": 0.003,
    "pointing_y": -0.002,
    "pitch": 0.01,
    "peak_1": 1.05,
    "peak_2": 0.96,
    "peak_3": 1.02,
    "peak_4": 0.98,
}
# A blind fit must name these. They stay nominal in its truth, or its maps would have no true scale.
UNSEEN_BLIND = "gain", "plate_angle", "plate_efficiency"
# Noise differs from pixel to pixel, so the maps that it rules need only one draw in so many.
MAP_STEPS = {"same": 5, "deep": 1}


def acquisition_for(years):
    settings = SETTINGS.replace(noise={"years": years})
    hardware = load_hardware(settings)
    kept = {k: x[::DETECTOR_STEP] for k, x in hardware.detectors if isinstance(x, list)}
    fewer = hardware.model_copy(update={"detectors": hardware.detectors.model_copy(update=kept)})
    return qubicml.Acquisition(settings, hardware=fewer)


def rms(values, axis):
    return np.sqrt(np.mean(np.square(values), axis))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("way", choices=["known", "blind"])
    parser.add_argument("--years", type=float, default=3, help="that the scan stands for")
    parser.add_argument("--draws", type=int, default=200)
    arguments = parser.parse_args()
    blind = arguments.way == "blind"
    nominal = {
        "same": acquisition_for(arguments.years),
        "deep": acquisition_for(arguments.years * DEEPER),
    }
    truth = {k: x for k, x in TRUTH.items() if not (blind and k in UNSEEN_BLIND)}
    true = {job: acquisition.with_constants(**truth) for job, acquisition in nominal.items()}
    sky = qubicml.expected_maps(nominal["same"], qubicml.simulate_sky(16, seed=4))
    patch = qubicml.reconstruct(qubicml.observe(true["same"], sky, presmoothed=True, seed=0)).patch

    pulls, map_pulls, errors, reduced = defaultdict(list), defaultdict(list), {}, []
    for draw in range(arguments.draws):
        observed = {
            job: replace(
                qubicml.observe(true[job], sky, presmoothed=True, seed=2 * draw + place),
                acquisition=nominal[job],
            )
            for place, job in enumerate(nominal)
        }
        fit = qubicml.calibrate(observed["same"], TRUTH, None if blind else sky, presmoothed=True)
        if fit.converged:
            reduced.append(fit.reduced_chi_squared)
        for name, value in TRUTH.items():
            pulls[name].append((fit[name].value - value) / fit[name].sigma)
        for job, observation in observed.items():
            if draw % MAP_STEPS[job] == 0:
                errors[job] = qubicml.MapErrors(fit, observation)
                misses = errors[job].maps.sky - sky
                map_pulls[job].append((misses / errors[job].total)[0][:, patch[0]])

    print(f"{len(reduced)} fits converged, with a mean reduced χ² of {np.mean(reduced):.4f}")
    print(f"The last:\n{fit}\n\n(fit − truth)/σ: mean, width")
    for name, values in pulls.items():
        known = np.array(values)[np.isfinite(values)]
        figures = f"{known.mean():6.2f} {known.std():5.2f}" if known.size else ""
        print(f"{name:17}{figures:12}  undetermined in {len(values) - known.size}")
    for job, values in map_pulls.items():
        widths, held = rms(values, 0), np.mean(np.abs(values) < 1, (0, 2))
        print(
            f"\n{job}, {len(values)} maps of {patch.sum()} pixels: "
            f"scatter over σ in I, Q, U {rms(widths, 1).round(3)}, "
            f"5 to 95% of pixels {np.quantile(widths, [0.05, 0.95]).round(2)}, "
            f"within ±σ {(100 * held).round(1)}%\n{errors[job]}"
        )


if __name__ == "__main__":
    main()
