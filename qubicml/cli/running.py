"""The commands `init` and `run`."""

import sys
from importlib.resources import files
from pathlib import Path
from typing import Annotated

from typer import Option

import qubicml
from qubicml.cli.common import Calibration, SettingsFile
from qubicml.console import Device, Output, Overwrite, stages
from qubicml.pipeline.ledger import write_text
from qubicml.ranks import require_one_rank


def init(output: Output, overwrite: Overwrite = False) -> None:
    """Write a short settings file, which as it stands is the demonstration."""
    text = (files("qubicml.pipeline") / "demonstration.toml").read_text("utf-8")
    write_text(output, text, overwrite)
    print(f"{output}: settings for `qubicml run {output} -o FOLDER`")


def run(
    settings: SettingsFile,
    output: Annotated[Path, Option("--output", "-o", help="The folder to write, or to resume.")],
    observation: Annotated[Path | None, Option(help="In place of run.observation.")] = None,
    calibration: Calibration = None,
    device: Device = "cpu",
    overwrite: Annotated[
        bool, Option("--overwrite", help="Replace files there that no earlier run wrote.")
    ] = False,
) -> None:
    """From a simulation or an observation to a cleaned CMB, its spectra, r and a report."""
    require_one_rank("run")
    qubicml.set_device(device)
    chosen = qubicml.read_settings(settings, calibration)
    if observation:
        chosen = chosen.replace(run={"observation": observation.resolve()})
    with stages(8) as stage:

        def announce(name: str, outcome: str) -> None:
            stage(name, again=not outcome)
            if outcome:
                print(f"{name} {outcome}", flush=True)

        result = qubicml.run(chosen, output, overwrite, device, announce)
    for doubt in result["doubts"]:
        print(f"warning: {doubt}", file=sys.stderr)
    value, sigma, limit = result["r"].values()
    print(
        f"r = {value:.3f} ± {sigma:.3f}, and r < {limit:.3f} at 95%: see {output / 'report.html'}"
    )
