"""Compare the three networks with PCG and the zero map, and draw the paper's Figure 2.

With no arguments it observes a new sky. PNGs are written to the current folder.
"""

import argparse
import time
from dataclasses import dataclass, field

import numpy as np
import torch
from matplotlib.figure import Figure

import qubicml

SETTINGS = qubicml.Settings(
    sky={"nside": 128},
    scan={"pointings": 3000, "radius_deg": 15, "seed": 7},
    noise={"years": 3},
)
# PCG's error on the patch has settled by then, long before qubicsoft's tolerance is met.
PCG_LIMITS = SETTINGS.solver.model_copy(update={"max_passes": 60})


@dataclass
class Result:
    sky: np.ndarray  # (map, stokes, pixel seen)
    set_up: float = 0.0
    seconds: float = 0.0
    passes: int = 0
    parameters: int = 0
    transfer: qubicml.TransferFunction | None = None
    trace: list = field(default_factory=list)  # (seconds, sky) after each pass


def timed(function, *arguments, **options):
    start = time.perf_counter()
    return function(*arguments, **options), time.perf_counter() - start


def run(solve, graph):
    """Time one solve, and keep its sky after each pass."""
    trace, start = [], time.perf_counter()
    solution = solve(lambda step: trace.append((time.perf_counter() - start, step.sky)))
    seconds = time.perf_counter() - start
    trace = [(when, graph.by_map(sky).numpy()) for when, sky in [*trace, (seconds, solution.sky)]]
    return Result(trace[-1][1], seconds=seconds, passes=solution.passes, trace=trace)


def compare(observation):
    """Each method's `Result`, and the unbiased maps. All are trained on the same simulations."""
    acquisition, tod = observation.acquisition, observation.tod
    noise = observation.noise or qubicml.estimate_noise(observation)
    options = {"noise": noise, "valid": observation.valid}
    examples = list(qubicml.simulated_examples(acquisition, 4, noise))
    unbiased, set_up = timed(qubicml.Network, acquisition, **options)
    graph, maps = unbiased.graph, unbiased.reconstruct(observation)
    results = {"zero map": Result(0 * maps.sky_seen)}

    def pcg(timelines, callback=None):
        return qubicml.solve_by_pcg(unbiased, timelines, callback=callback)

    limits, unbiased.solver = unbiased.solver, PCG_LIMITS
    plain = results["PCG"] = run(lambda callback: pcg(tod, callback), graph)
    plain.transfer = qubicml.measure_transfer(graph, lambda timelines: pcg(timelines).sky)
    unbiased.solver = limits

    polarised = graph.space.stokes == "IQU"
    if polarised:
        pairs = [(unbiased.reconstruct(timelines), sky) for timelines, sky in examples]
        wiener, fitting = timed(qubicml.IsotropicWiener, pairs)
        sky, filtering = timed(wiener, plain.sky)
        seconds = plain.seconds + filtering
        transfer = qubicml.measure_transfer(
            graph, lambda d: torch.tensor(wiener(unbiased.solve(d).sky))
        )
        results["PCG + Wiener"] = Result(
            sky,
            fitting,
            seconds,
            plain.passes,
            wiener.count_parameters(),
            transfer,
            [(seconds, sky)],
        )

    for form in ("paper", "unbiased", "minimum-error")[: 3 if polarised else 2]:
        network, training = unbiased, set_up
        if form != "unbiased":
            network, training = timed(qubicml.Network, acquisition, form, train=False, **options)
            training += timed(network.learn, examples)[1]
        result = run(lambda callback, network=network: network.solve(tod, callback), graph)
        result.set_up, result.parameters = training, network.count_parameters()
        result.transfer = network.transfer
        results[f"{form} network"] = result
    return results, maps


def print_table(results, maps, truth):
    print(
        f"{'':23}{'set-up':>7}{'solve':>7}{'':19}"
        f"{'patch, µK':>14}{'edge, µK':>14}{'signal kept':>18}"
    )
    names = "".join(f"{name:>7}" for name in ("I", "Q/U") * 2) + "".join(
        f"{name:>6}" for name in "TEB"
    )
    print(f"{'method':23}{'s':>7}{'s':>7}{'passes':>7}{'parameters':>12}{names}")
    for name, result in results.items():
        regions = (region[:, maps.pixels] for region in (maps.patch, maps.edge))
        errors = np.concatenate([qubicml.rms_error(result.sky, truth, r).mean(0) for r in regions])
        kept = result.transfer.values.mean(1) if result.transfer else np.zeros(3)
        print(
            f"{name:23}{result.set_up:7.1f}{result.seconds:7.2f}{result.passes:7}{result.parameters:12}"
            + "".join(f"{error:7.2f}" for error in errors)
            + "".join(f"{share:6.2f}" for share in kept)
        )
    print("'signal kept' is the transfer function's mean over ℓ; compare_transfer.png has it by ℓ.")


def draw_maps(results, maps, truth):
    """The first band."""
    for stokes, name in enumerate("IQU"[: truth.shape[1]]):
        estimates = {
            method: maps.whole_sky(result.sky[0, stokes], 0)
            for method, result in results.items()
            if method != "zero map"
        }
        figure = qubicml.plot_comparison(
            maps.whole_sky(truth[0, stokes], 0), estimates, maps.patch[0], name
        )
        figure.savefig(f"compare_{name}.png", dpi=90)


def draw_curves(results, maps, truth):
    timing, scales = (Figure(figsize=(10, 4), layout="constrained") for _ in range(2))
    time_axes, scale_axes = timing.subplots(1, 2), scales.subplots(1, 3, sharey=True)
    patch = maps.patch[:, maps.pixels]
    for place, (method, result) in enumerate(results.items()):
        style = {"color": f"C{place - 1}" if place else "0.5", "label": method}
        skies = [sky for _, sky in result.trace] or [result.sky]
        errors = np.array([qubicml.rms_error(sky, truth, patch).mean(0) for sky in skies])
        for axis, error in zip(time_axes, errors.T, strict=True):
            if result.trace:
                axis.loglog(
                    [when for when, _ in result.trace], error, "o-", markevery=[-1], **style
                )
            else:
                axis.axhline(error[0], linestyle=":", **style)
        if result.transfer:
            for axis, values in zip(scale_axes, result.transfer.values, strict=False):
                axis.stairs(
                    values, result.transfer.edges, baseline=None, linewidth=4 - 0.6 * place, **style
                )
    for axis, name in zip(time_axes, ("I", "Q and U"), strict=True):
        axis.set(title=name, xlabel="time to solve, s", ylabel="RMS error on the patch, µK")
    for axis, name in zip(scale_axes, "TEB", strict=True):
        axis.set(title=name, xlabel="ℓ", ylim=(0, 1.25))
    scale_axes[0].set_ylabel("share of the signal kept")
    time_axes[0].legend()
    scale_axes[0].legend()
    timing.savefig("compare_time.png", dpi=100)
    scales.savefig("compare_transfer.png", dpi=100)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "observation", nargs="?", help="from `qubicml simulate` or `qubicml import`"
    )
    parser.add_argument(
        "sky", nargs="*", help="its true sky as the maps should show it, one for each map"
    )
    arguments = parser.parse_args()
    if arguments.observation and not arguments.sky:
        parser.error("an observation needs its true sky")

    if arguments.observation:
        observation = qubicml.read_observation(arguments.observation)
        acquisition = observation.acquisition
        skies = [qubicml.read_sky(path, acquisition.sky_space.nside) for path in arguments.sky]
        truth = qubicml.expected_maps(acquisition, skies, presmoothed=True)
    else:
        acquisition = qubicml.Acquisition(SETTINGS)
        sky = qubicml.simulate_sky(SETTINGS.sky.nside, seed=1)
        observation, truth = (
            qubicml.observe(acquisition, sky, seed=2),
            qubicml.expected_maps(acquisition, sky),
        )

    results, maps = compare(observation)
    for show in (print_table, draw_maps, draw_curves):
        show(results, maps, truth[..., maps.pixels])


if __name__ == "__main__":
    try:
        main()
    except qubicml.InputError as error:
        raise SystemExit(f"error: {error}") from None
