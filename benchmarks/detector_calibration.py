"""A blind fit of 992 gains and 992 time constants: the map's error, and the time taken.

python benchmarks/detector_calibration.py [JOB] [--seed N]
"""

import argparse
import time
from dataclasses import replace

import numpy as np

import qubicml

COMMON = qubicml.Settings(scan={"period_s": 0.0064, "seed": 11}, noise={"years": 3})
SWEEPS = {
    "kind": "sweep",
    "start": "2016-01-01 18:00:00",
    "scans": 8,
    "gap_s": 3000,
    "duration_h": 8 / 3600,
    "azimuth_speed_deg_s": 5,
    "pitch_speed_deg_s": 5,
    "plate": "spinning",
}
JOBS = {"random": {}, "sweeps": {"scan": SWEEPS}}


def timed(function, *arguments):
    start = time.process_time()
    return function(*arguments), time.process_time() - start


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("job", nargs="?", choices=JOBS, default="random")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    nominal = qubicml.Acquisition(COMMON.replace(**JOBS[arguments.job]))
    generator = np.random.default_rng(arguments.seed)
    scatter = generator.standard_normal((2, len(nominal.instrument)))
    truth = {"gain": 1 + 0.05 * scatter[0], "tau": 0.01 * (1 + 0.2 * scatter[1])}
    sky = qubicml.expected_maps(nominal, qubicml.simulate_sky(128, seed=generator))
    exact = qubicml.observe(nominal.with_constants(**truth), sky, presmoothed=True, seed=1)
    observation = replace(exact, acquisition=nominal)

    maps = {"nominal": qubicml.reconstruct(observation)}  # also loads the kernels
    network = qubicml.network_for(exact)
    maps["true"], first = timed(network.reconstruct, exact)
    _, further = timed(network.reconstruct, exact)
    fit, fitting = timed(qubicml.calibrate, observation, ["gain:detector", "tau:detector"])
    maps["fitted"] = qubicml.reconstruct(fit.apply(observation))

    print(fit)
    errors = {k: qubicml.rms_error(x.sky, sky, maps["true"].patch)[0] for k, x in maps.items()}
    for name, error in errors.items():
        ratios = error / errors["true"]
        print(f"{name:8} I and Q/U: {error.round(3)} µK, over the true {ratios.round(3)}")
    truth["gain"] /= truth["gain"].mean()
    for name, values in truth.items():
        pulls = (fit[name].value - values) / fit[name].sigma
        print(f"{name}: pulls have mean {np.nanmean(pulls):.2f} and width {np.nanstd(pulls):.2f}")
    print(
        f"{fitting:.0f} s: {fitting / first:.1f} reconstructions of {first:.1f} s, "
        f"or {fitting / further:.1f} of {further:.1f} s with the network already set up"
    )


if __name__ == "__main__":
    main()
