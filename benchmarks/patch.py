"""The cleaner and r on the dual-band instrument's maps, beside their baselines."""

import argparse
import time
from pathlib import Path

import numpy as np

import cmbclean
import qubicml

SETTINGS = qubicml.Settings(
    instrument={"type": "DB", "sub_bands": 8, "maps": 4},
    sky={"nside": 128},
    scan={"pointings": 3000, "seed": 1},
    noise={"years": 3},
)
BASELINES = ("none", "ilc", "parametric")


def built_in(r, scatter=0.0):
    """The built-in foregrounds, with dust whose index may vary across the patch."""
    return cmbclean.PatchSkies(
        r=(r, r), foreground_factor=(1, 1), index_sigma=0, index_scatter=(scatter, scatter)
    )


def measured(folder):
    """The network and the patch, which are kept in `folder` for the next job."""
    if not (folder / "patch.safetensors").exists():
        started, acquisition = time.perf_counter(), qubicml.Acquisition(SETTINGS)
        sky = qubicml.simulate_sky(128, acquisition.instrument.frequencies, seed=0)
        observation = qubicml.observe(acquisition, sky, seed=0)
        network = qubicml.network_for(observation)
        patch = cmbclean.Patch.of(acquisition, network.reconstruct(observation))
        qubicml.save_network(folder / "network.h5", network, overwrite=True)
        patch = cmbclean.InstrumentSource(network, patch).measured_patch()
        cmbclean.save_patch(folder / "patch.safetensors", patch)
        print(f"the maps and their noise's model took {time.perf_counter() - started:.0f} s")
    return folder / "network.h5", cmbclean.load_patch(folder / "patch.safetensors")


def maps(folder, count):
    """Methods that learnt from the fast model, on new skies from it and through the instrument."""
    network, patch = measured(folder)
    family, kept = built_in(0.03, 0.1), folder / f"observed_{count}.npz"
    if not kept.exists():
        source = cmbclean.InstrumentSource(qubicml.load_network(network), patch, family, seed=7)
        np.savez(kept, *source.draw(count))
    observed = list(np.load(kept).values())
    fast = cmbclean.FastSource(patch, family, seed=7).draw(count)
    source, methods = cmbclean.FastSource(patch), {"cleaner": {}}
    for wiener in False, True:
        for name in BASELINES:
            methods[name + wiener * " + Wiener"] = {"method": name, "wiener": wiener}
    print(f"{'':20} through the instrument: I, Q/U; the fast model: I, Q/U (µK, 68% held)")
    print(f"{'zero map':20} {observed[1][:, 1:, patch.deep].std():19.3f}")
    for name, model in methods.items():
        started = time.perf_counter()
        few = {"calibration_skies": 2, "start_skies": 60 if model["wiener"] else 2} if model else {}
        cleaner = cmbclean.train_on_patch(source, cmbclean.PatchSettings(model=model, training=few))
        line = f"{name:20}"
        for skies, cmb in observed, fast:
            found = cleaner.moments(skies)
            for rows in slice(1), slice(1, 3):
                error, within_68, _ = cmbclean.score(found, cmb, (rows, patch.deep))
                line += f"{error:7.3f} {within_68:5.1%}" if not model else f"{error:7.3f}      "
        print(f"{line} {time.perf_counter() - started:4.0f} s", flush=True)
        if not model:
            cmbclean.save(folder / "cleaner.safetensors", cleaner, overwrite=True)


def ratio(folder, count):
    _, patch = measured(folder)
    analysis = cmbclean.Analysis(patch).calibrate(cmbclean.FastSource(patch))
    print(f"σ(r) is widened by {analysis.widening:.2f}")
    print("scatter of the index, r, method: bias/σ, scatter of r, mean σ, 68% held")
    for seed, (scatter, r) in enumerate((s, r) for s in (0, 0.2) for r in (0, 0.03, 0.1)):
        source = cmbclean.FastSource(patch, built_in(r, scatter), seed=20 + seed)
        powers = [analysis.measure(source.halves(number)[0]) for number in range(count)]
        for method in "pairs", *BASELINES:
            value, sigma = np.array([analysis.tensor_ratio(x, method) for x in powers]).T
            held, bias = np.mean(np.abs(value - r) < sigma), (value.mean() - r) / sigma.mean()
            print(
                f"{scatter:3} {r:4} {method:10} {bias:5.2f} {value.std(ddof=1):.4f} "
                f"{sigma.mean():.4f} {held:4.0%}",
                flush=True,
            )


def pull(folder, count):
    """How much of a change in the true BB the cleaner's own maps show. Run `maps` first."""
    _, patch = measured(folder)
    cleaner, powers = cmbclean.load(folder / "cleaner.safetensors"), []
    bandpowers = cmbclean.Bandpowers(patch.harmonics, patch.weights, [2, 30, 130, 384])
    for r in 0, 0.3:
        skies = cmbclean.FastSource(patch, built_in(r), seed=3).draw(count)
        means = [x.mean for x in cleaner.moments(skies.maps)]
        powers.append([np.mean([bandpowers.of(x, x)[2, 1] for x in y]) for y in (means, skies.cmb)])
    shown, true = np.diff(powers, axis=0)[0]
    print(f"the cleaner's maps show {shown / true:.2f} of a change in BB at ℓ = 30 to 130")


def observed_ratio(folder, count):
    """r through the instrument, as a check on the fast model."""
    network, patch = measured(folder)
    source = cmbclean.InstrumentSource(qubicml.load_network(network), patch, built_in(0.1), seed=40)
    analysis = cmbclean.Analysis(patch).calibrate(cmbclean.FastSource(patch))
    pulls, spectra = [], []
    for number in range(count):
        powers = analysis.measure(source.halves(number)[0])
        value, sigma = analysis.tensor_ratio(powers)
        found = analysis.spectra(powers)
        pulls.append((value - 0.1) / sigma)
        spectra.append((found.value - found.lensed - 0.1 * found.tensor) / found.sigma)
    print(f"(r − truth)/σ: mean {np.mean(pulls):.2f}, width {np.std(pulls, ddof=1):.2f}")
    print("TT, EE, BB, TE: means", np.mean(spectra, (0, 2)).round(2), end=", ")
    print("widths", np.std(spectra, (0, 2)).round(2))


if __name__ == "__main__":
    jobs = {"maps": maps, "ratio": ratio, "pull": pull, "observed-ratio": observed_ratio}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", choices=jobs)
    parser.add_argument("skies", type=int)
    parser.add_argument("--folder", type=Path, default=Path("patch_benchmark"))
    given = parser.parse_args()
    given.folder.mkdir(exist_ok=True)
    jobs[given.job](given.folder, given.skies)
