"""Time qubicml beside the baseline, on one machine in one run, to the same error.

    python benchmarks/speed.py [JOB ...] [--quick] [--json FILE]

The baseline is timed up to its first pass whose errors on the patch, in I and in Q/U and in every
band, are all within 5% of a converged solve's. qubicml is timed to its own default stop, and its
errors must be that close too. A smaller error does not count: an early pass has one where noise
rules, because it has yet to recover the signal.
"""

import argparse
import json
import os
import sys
import tempfile
import time
import tracemalloc
from functools import cache
from pathlib import Path

import numpy as np
import torch
from baseline import Baseline
from timing import run_command, seconds

import qubicml

COMMON = qubicml.Settings(
    instrument={"spectrum": "flat"},
    scan={"seed": 11, "astrometry": "qubicsoft"},
    noise={"years": 3},
)
SWEEP = {"kind": "sweep", "duration_h": 5, "period_s": 1.8, "start": "2016-01-01 18:00:00"}
JOBS = {
    "standard": {"sky": {"nside": 256}, "scan": {"pointings": 10_000}},
    "nside-128": {},
    "220-ghz": {"instrument": {"frequency_ghz": 220}},
    "demonstrator": {
        "instrument": {"config": "TD"},
        "sky": {"nside": 256},
        "scan": {"pointings": 10_000},
    },
    "sweep": {"sky": {"nside": 256}, "scan": SWEEP},
    "2-maps": {"instrument": {"type": "DB", "sub_bands": 8, "maps": 2}},
    "4-maps": {"instrument": {"type": "DB", "sub_bands": 8, "maps": 4}},
    "8-maps": {"instrument": {"type": "DB", "sub_bands": 8, "maps": 8}},
    "4-maps-256": {
        "instrument": {"type": "DB", "sub_bands": 8, "maps": 4},
        "sky": {"nside": 256},
        "scan": {"pointings": 5000},
    },
}
MARGIN = 1.05
CONVERGED = {"tolerance": 1e-6, "max_passes": 80}
BASELINE_PASSES = 400
SAMPLED_PASSES = 6
BATCH = 32


def time_baseline(observation, good_enough, sky, known_passes=None):
    tracemalloc.start()
    start = time.perf_counter()
    baseline = Baseline(observation.acquisition)
    result = {"set_up_s": time.perf_counter() - start}
    baseline.solve(observation.tod, 1, lambda _: False)
    result["arrays_gib"] = tracemalloc.get_traced_memory()[1] / 2**30  # without its libraries
    tracemalloc.stop()
    theirs = np.ascontiguousarray(sky.swapaxes(1, 2)).reshape(baseline.forward.shapein)
    ours = observation.acquisition.operator()(sky.reshape(observation.acquisition.sky_space.shape))
    difference = baseline.forward(theirs).ravel() - ours.numpy().ravel()
    if np.mean(np.abs(difference) < 1e-5 * ours.std().item()) < 0.999:
        raise AssertionError("the baseline and qubicml give different timelines")
    normal = baseline.forward.T * baseline.forward
    result["normal_s"] = seconds(lambda: normal(theirs), 3)

    if known_passes:
        ends = []
        start = time.perf_counter()
        baseline.solve(observation.tod, SAMPLED_PASSES, lambda _: ends.append(time.perf_counter()))
        scaled = ends[0] - start + (known_passes - 1) * np.median(np.diff(ends))
        return result | {"solve_s": scaled, "passes": known_passes, "passes_timed": len(ends)}

    judging, verdicts = [], []

    def after_pass(estimate):
        judging.append(seconds(lambda: verdicts.append(good_enough(estimate))))
        return verdicts[-1]

    total = seconds(lambda: baseline.solve(observation.tod, BASELINE_PASSES, after_pass))
    return result | {
        "solve_s": total - sum(judging),
        "passes": len(verdicts),
        "reached": bool(verdicts[-1]),
    }


def time_qubicml(path, further, good_enough, folder, repeats):
    observation = qubicml.read_observation(path)
    chain = observation.acquisition.operator()
    normal, sky = chain.T @ chain, torch.randn(chain.input_space.shape)
    result = {"normal_s": seconds(lambda: normal(sky), 9)}
    result["first_map_s"] = seconds(
        lambda: qubicml.reconstruct(qubicml.read_observation(path)), repeats
    )
    network = qubicml.network_for(observation)
    network.reconstruct(observation)
    result["further_map_s"] = seconds(lambda: network.reconstruct(further[0]), repeats)
    if len(further) == BATCH:
        result["batch_map_s"] = (
            seconds(lambda: list(network.reconstruct_many(further)), repeats) / BATCH
        )
        last = list(network.reconstruct_many(further[-16:]))[-1]
        if not good_enough(last.sky, further[-1]):
            raise AssertionError("a batch's map is not as good as a converged one")
    runs = [
        run_command("reconstruct", path, "-o", folder / "maps.fits", "--overwrite")
        for _ in range(repeats)
    ]
    result["command_s"], result["command_gib"] = np.median(runs, axis=0)
    return result


def count_jacobi_passes(network, tod, good_enough):
    """From qubicml's own PCG, whose iterates are the baseline's."""

    def after_pass(solution):
        if good_enough(network.graph.embedding(solution.sky)):
            raise Reached(solution.passes)

    try:
        qubicml.solve_by_pcg(network, tod, callback=after_pass)
    except Reached as reached:
        return reached.args[0]
    raise AssertionError("PCG did not reach the converged error")


class Reached(Exception):
    pass


def run_job(name, folder, quick):
    acquisition = qubicml.Acquisition(COMMON.replace(**JOBS[name]))
    sky = qubicml.simulate_sky(
        acquisition.sky_space.nside, acquisition.instrument.frequencies, seed=21
    )
    truth = qubicml.expected_maps(acquisition, sky)
    observation, *further = (
        qubicml.observe(acquisition, truth, presmoothed=True, seed=22 + number)
        for number in range(1 + (1 if acquisition.sky_space.bands else BATCH))
    )
    qubicml.write_observation(folder / "observation.h5", observation, overwrite=True)

    network = qubicml.network_for(observation)
    maps = network.reconstruct(observation)
    patch = maps.patch

    @cache
    def converged_error(of):
        timelines = torch.from_numpy(of.tod).reshape(network.input_space.shape)
        projected, _ = network.graph.back_project(timelines)
        converged = qubicml.pcg(network.graph, projected, network["P"].precondition, **CONVERGED)
        return qubicml.rms_error(network.graph.embedding(converged.sky), truth, patch)

    best = converged_error(observation)
    ours = {
        "passes": maps.passes,
        "noise_passes": maps.noise_passes,
        "parameters": network.count_parameters(),
    }
    ours["error_ratio"] = (qubicml.rms_error(maps.sky, truth, patch) / best).max()

    def good_enough(estimate, of=observation):
        ratios = qubicml.rms_error(estimate, truth, patch) / converged_error(of)
        return (np.abs(ratios - 1) < MARGIN - 1).all()

    passes = count_jacobi_passes(network, observation.tod, good_enough) if quick else None
    ours |= time_qubicml(folder / "observation.h5", further, good_enough, folder, 1 if quick else 3)
    theirs = time_baseline(observation, good_enough, truth, passes)
    ratios = {
        "HᵀH": theirs["normal_s"] / ours["normal_s"],
        "first map, with both set-ups": (theirs["set_up_s"] + theirs["solve_s"])
        / ours["first_map_s"],
        "command, against the solve alone": theirs["solve_s"] / ours["command_s"],
        "each further map": theirs["solve_s"] / ours["further_map_s"],
        "passes": theirs["passes"] / ours["passes"],
        "memory": ours["command_gib"] / theirs["arrays_gib"],
    }
    if "batch_map_s" in ours:
        ratios["each map of a batch"] = theirs["solve_s"] / ours["batch_map_s"]
    return {
        "converged_error_uk": best.tolist(),
        "qubicml": ours,
        "baseline": theirs,
        "ratios": ratios,
    }


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        "jobs", nargs="*", metavar="JOB", help=f"of {', '.join(JOBS)}; default: standard"
    )
    parser.add_argument(
        "--quick", action="store_true", help="time each once; scale from 6 baseline passes"
    )
    parser.add_argument("--json", type=Path, help="write all figures here")
    arguments = parser.parse_args()
    if unknown := set(arguments.jobs) - set(JOBS):
        parser.error(f"no job {unknown.pop()!r}")
    results = {}
    for name in arguments.jobs or ["standard"]:
        with tempfile.TemporaryDirectory() as folder:
            results[name] = run_job(name, Path(folder), arguments.quick)
        print(f"{name}, on {os.cpu_count()} cores")
        for part in ("qubicml", "baseline", "ratios"):
            print(
                f"  {part}:",
                "; ".join(f"{key} {value:.3g}" for key, value in results[name][part].items()),
                flush=True,
            )
        if arguments.json:
            arguments.json.write_text(json.dumps(results, indent=1, ensure_ascii=False))
    if any(result["qubicml"]["error_ratio"] > MARGIN for result in results.values()):
        sys.exit(
            "qubicml's error is more than 5% above the converged one, so its times do not count"
        )


if __name__ == "__main__":
    main()
