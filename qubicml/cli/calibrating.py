"""The command `calibrate`."""

import sys
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Option

import qubicml
from qubicml.atomic import replacing
from qubicml.cli.common import (
    NOT_CONVERGED,
    EstimateNoise,
    Memory,
    NoCleaning,
    ObservationFiles,
    Presmoothed,
    read_skies,
)
from qubicml.console import Device, Output, Overwrite, Unit, check_outputs, stages
from qubicml.errors import InputError
from qubicml.ranks import world

if TYPE_CHECKING:
    from qubicml import Parameter

FORMS = {"start": "NAME=VALUE", "bounds": "NAME=LOW,HIGH", "prior": "NAME=MEAN,SIGMA"}


def _parameters(wanted: list[str], **options: list[str] | None) -> list["Parameter"]:
    parameters = [qubicml.Parameter.parse(name) for text in wanted for name in text.split(",")]
    names = [parameter.name for parameter in parameters]
    for option, texts in options.items():
        for text in texts or []:
            name, _, listed = text.partition("=")
            try:
                numbers = tuple(map(float, listed.split(",")))
            except ValueError:
                numbers = ()
            if len(numbers) != FORMS[option].count(",") + 1:
                raise InputError(f"--{option} takes {FORMS[option]} in SI units, not {text!r}")
            if name not in names:
                raise InputError(f"--{option} names {name!r}, which --fit does not")
            place = names.index(name)
            parameters[place] = replace(parameters[place], **{option: numbers})  # type: ignore[arg-type]
    return parameters


def calibrate(
    observation_files: ObservationFiles,
    fit: Annotated[
        list[str],
        Option(help="Constants, such as tau or tau,gain:detector; NAME:plane is also allowed."),
    ],
    output: Output,
    sky: Annotated[
        list[Path] | None,
        Option(help="The known sky, as for simulate. Without it the fit is blind."),
    ] = None,
    presmoothed: Presmoothed = False,
    start: Annotated[
        list[str] | None, Option(metavar=FORMS["start"], help="Default: the observation's value.")
    ] = None,
    bounds: Annotated[
        list[str] | None, Option(metavar=FORMS["bounds"], help="The range allowed.")
    ] = None,
    prior: Annotated[
        list[str] | None, Option(metavar=FORMS["prior"], help="A Gaussian prior.")
    ] = None,
    bilinear: Annotated[
        bool, Option("--bilinear", help="Interpolate the sky, as pointing and focal length need.")
    ] = False,
    estimate_noise: EstimateNoise = False,
    residuals: Annotated[
        list[Path] | None,
        Option(help="Write the timelines less the model here; give one for each observation."),
    ] = None,
    corner_plot: Annotated[Path | None, Option(help="Draw the shared values here.")] = None,
    detector_plot: Annotated[Path | None, Option(help="Draw the focal plane here.")] = None,
    no_cleaning: NoCleaning = False,
    unit: Unit = None,
    memory: Memory = None,
    device: Device = "cpu",
    overwrite: Overwrite = False,
) -> None:
    """Measure constants of the instrument from observations. All numbers are in SI units."""
    from qubicml.fitting.calibration import Calibration

    ranks, outputs = world(), [output, *(residuals or []), corner_plot, detector_plot]
    check_outputs(outputs, [*observation_files, *(sky or [])], overwrite)
    if residuals and len(residuals) != len(observation_files):
        raise InputError(
            f"give --residuals once for each of the {len(observation_files)} observations"
        )
    if (presmoothed or unit) and not sky:
        raise InputError("--presmoothed and --unit describe the map of --sky, which is missing")
    parameters = _parameters(fit, start=start, bounds=bounds, prior=prior)
    with stages(4) as stage:
        stage("reading")
        qubicml.set_device(device)
        dataset = qubicml.Dataset(observation_files, memory, clean=False if no_cleaning else None)
        skies = read_skies(sky, dataset.acquisition, unit) if sky else None
        stage("fitting")
        calibration = Calibration(
            dataset,
            parameters,
            skies,
            presmoothed=presmoothed,
            bilinear=bilinear,
            estimate_noise=estimate_noise,
            progress=lambda step, chi: stage(f"step {step}, reduced χ² {chi:.5g}", again=True),
        )
        stage("writing")
        result = calibration.fit
        ranks.on_leader(lambda: qubicml.write_fit(output, result, overwrite))
    if not ranks.rank:
        print(f"{output}: {'a blind fit' if result.blind else 'a fit to a known sky'}\n{result}")
    if residuals:
        calibration.write_residuals(residuals, overwrite)
    if ranks.rank:
        return
    if detector_plot:
        with replacing(detector_plot, overwrite) as temporary:
            qubicml.plot_focal_plane(result, dataset.acquisition).savefig(temporary)
    if corner_plot:
        with replacing(corner_plot, overwrite) as temporary:
            qubicml.plot_corner(result).savefig(temporary)
    if not result.converged:
        print(f"error: the fit did not converge, and {output} says so", file=sys.stderr)
        raise typer.Exit(NOT_CONVERGED)
