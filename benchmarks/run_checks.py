"""A run's checks on the demonstration: how good data fare, and data with errors in the gains.

python benchmarks/run_checks.py [SKIES [SCATTER ...]]
"""

import json
import sys
import tempfile
from importlib.resources import files
from pathlib import Path

import numpy as np

import qubicml


class Checked(Exception):
    pass


def until_checked(settings, folder):
    def announce(stage, outcome):
        if stage == "training":
            raise Checked

    try:
        qubicml.run(settings, folder, announce=announce)
    except qubicml.ConvergenceError as error:
        return str(error)
    except Checked:
        return json.loads((folder / "run.json").read_text())["stages"]["checks"]["details"]


def main(skies="10", *scatters):
    settings = qubicml.read_settings(files("qubicml.pipeline") / "demonstration.toml")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        print("as it is:", until_checked(settings, folder), flush=True)
        patch = qubicml.load_patch(folder / "patch.safetensors")
        dataset = qubicml.Dataset(folder / "observation.h5")
        maker, analysis = (
            qubicml.load_network(folder / "network.h5", dataset=dataset),
            qubicml.Analysis(patch),
        )
        sources = {
            "through the instrument": (qubicml.InstrumentSource(maker, patch), int(skies)),
            "from the fast model": (qubicml.FastSource(patch), 100),
        }
        for kind, (source, count) in sources.items():
            tests = [qubicml.null_tests(analysis, source.halves(n)[0]) for n in range(count)]
            ratios, one = np.array([x.ratio for y in tests for x in y.values()]), tests[0]["BB"]
            print(
                f"{count} skies {kind}: null power {ratios.mean():.3f} ± {ratios.std():.3f} (σ "
                f"{one.sigma:.3f}), at most {ratios.max():.3f}; {one.allowed:.3f} is allowed",
                flush=True,
            )
        for scatter in map(float, scatters or (0.03, 0.1)):
            changed = settings.replace(run={"detector_scatter": {"gain": scatter}})
            print(f"gains scatter by {scatter:.0%}:", until_checked(changed, folder), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
