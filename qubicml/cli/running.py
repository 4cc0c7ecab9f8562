"""The commands `init`, `run` and `forecast`."""

import sys
from importlib.resources import files
from pathlib import Path
from typing import Annotated

from typer import Exit, Option

import qubicml
from qubicml.cli.common import NOT_CONVERGED, Calibration, Likelihood, Memory, SettingsFile
from qubicml.console import Device, Output, Overwrite, check_outputs, stages
from qubicml.pipeline.ledger import write_text
from qubicml.ranks import world


def init(output: Output, overwrite: Overwrite = False) -> None:
    """Write a short settings file, which as it stands is the demonstration."""
    text = (files("qubicml.pipeline") / "demonstration.toml").read_text("utf-8")
    write_text(output, text, overwrite)
    print(f"{output}: settings for `qubicml run {output} -o FOLDER`")


def run(
    settings: SettingsFile,
    output: Annotated[Path, Option("--output", "-o", help="The folder to write, or to resume.")],
    observation: Annotated[
        list[Path] | None, Option(help="In place of run.observation; give it for each file.")
    ] = None,
    calibration: Calibration = None,
    likelihood: Likelihood = None,
    memory: Memory = None,
    device: Device = "cpu",
    overwrite: Annotated[
        bool, Option("--overwrite", help="Replace files there that no earlier run wrote.")
    ] = False,
) -> None:
    """From a simulation or an observation to a cleaned CMB, its spectra, r and a report."""
    from qubicml.files.settings_file import YAML_SUFFIXES

    qubicml.set_device(device)
    chosen = qubicml.read_settings(settings, calibration, likelihood)
    if observation:
        chosen = chosen.replace(run={"observation": [path.resolve() for path in observation]})
        if settings.suffix.lower() in YAML_SUFFIXES:  # whose Planck bands are to be simulated
            chosen = chosen.replace(run={"external": []})
    with stages(9) as stage:

        def announce(name: str, outcome: str) -> None:
            stage(name, again=not outcome)
            if outcome:
                print(f"{name} {outcome}", flush=True)

        try:
            result = qubicml.run(chosen, output, overwrite, device, announce, memory)
        except qubicml.ConvergenceError as error:
            if not world().rank:
                print(f"error: {error}", file=sys.stderr)
            raise Exit(NOT_CONVERGED) from None
    if world().rank:
        return
    for doubt in result["doubts"]:
        print(f"warning: {doubt}", file=sys.stderr)
    value, sigma, limit = result["r"].values()
    print(
        f"r = {value:.3f} ± {sigma:.3f}, and r < {limit:.3f} at 95%: see {output / 'report.html'}"
    )


def forecast(
    settings: SettingsFile,
    output: Output,
    components: Annotated[
        str, Option(help="The sky, as simulated and as fitted: cmb, dust and synchrotron.")
    ] = "cmb,dust",
    realisations: Annotated[
        int, Option(min=0, help="Also measure r on so many skies. The same command resumes.")
    ] = 0,
    calibration: Calibration = None,
    likelihood: Likelihood = None,
    overwrite: Overwrite = False,
) -> None:
    """σ(r) for these settings, and the least that their timelines allow."""
    check_outputs([output], [settings], True)
    chosen = qubicml.read_settings(settings, calibration, likelihood)

    def announce(done: int) -> None:
        if done and not world().rank:
            print(f"{done} of {realisations} realisations", flush=True)

    result = qubicml.forecast(chosen, output, components, realisations, overwrite, announce)
    if world().rank:
        return
    print(f"{output}: σ(r) = {result['r']['sigma']:.3g}, and its bound is {result['bound']:.3g}")
    if found := result.get("realisations"):
        print(
            f"on {found['count']} skies, r has a bias of {found['bias']:.2g} and a scatter of "
            f"{found['scatter']:.3g}, and its 68% interval holds {found['within_68']:.0%}"
        )
