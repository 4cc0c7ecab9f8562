"""The command `separate`."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Option

import qubicml
from qubicml.cli.common import (
    NOT_CONVERGED,
    EstimateNoise,
    FixedPlate,
    Memory,
    NoCleaning,
    ObservationFiles,
    require_turning_plate,
    summary,
)
from qubicml.console import Device, Output, Overwrite, check_outputs, stages
from qubicml.errors import InputError, reading
from qubicml.ranks import world

if TYPE_CHECKING:
    from qubicml import ExternalMap, Solution


def _external_maps(path: Path, nside: int) -> list["ExternalMap"]:
    if not (bands := qubicml.read_settings(path).run.external):
        raise InputError(f"{path} has no [[run.external]]")
    return [qubicml.read_external(band, nside) for band in bands]


def separate(
    observation_files: ObservationFiles,
    output: Output,
    components: Annotated[
        str | None,
        Option(help="Some of cmb, dust, synchrotron and co, with commas. Default: cmb,dust."),
    ] = None,
    fit: Annotated[
        list[str] | None,
        Option(
            help="Fit these too: beta_dust, beta_synchrotron, temperature_dust, spectrum_dust, "
            "spectrum_synchrotron, gains, offsets; several with commas."
        ),
    ] = None,
    beta_dust: Annotated[float | None, Option(help="Its value or start. Default: 1.54.")] = None,
    beta_synchrotron: Annotated[float | None, Option(help="Likewise. Default: -3.1.")] = None,
    temperature_dust: Annotated[float | None, Option(help="Likewise, in K. Default: 20.")] = None,
    index_nside: Annotated[
        int | None, Option(help="Fitted indices vary on pixels of this nside.")
    ] = None,
    bins: Annotated[
        int | None, Option(help="Of a fitted spectrum. Default: one for each sub-band.")
    ] = None,
    maps: Annotated[
        str | None, Option(help="In the fit: marginalised, the default, or profiled.")
    ] = None,
    beams: Annotated[
        bool | None, Option(help="Whether each sub-band has its own beam. Default: fitted.")
    ] = None,
    settings_file: Annotated[
        Path | None, Option("--settings", help="Its [separation] gives these options' defaults.")
    ] = None,
    external: Annotated[
        Path | None, Option(help="Settings whose [[run.external]] name further maps.")
    ] = None,
    no_external: Annotated[
        bool, Option("--no-external", help="Leave out the maps that the observations hold.")
    ] = False,
    instrument: Annotated[
        Path | None, Option(help="Use the instrument that calibrate measured.")
    ] = None,
    max_passes: Annotated[int | None, Option(help="For each solve.")] = None,
    estimate_noise: EstimateNoise = False,
    fixed_plate: FixedPlate = False,
    no_cleaning: NoCleaning = False,
    memory: Memory = None,
    device: Device = "cpu",
    overwrite: Overwrite = False,
) -> None:
    """Solve for maps of the CMB and the foregrounds, straight from the timelines."""
    check_outputs([output], [*observation_files, settings_file, external, instrument], overwrite)
    given: dict[str, Any] = dict(
        components=components,
        fit=fit and ",".join(fit),
        beta_dust=beta_dust,
        beta_synchrotron=beta_synchrotron,
        temperature_dust=temperature_dust,
        index_nside=index_nside,
        bins=bins,
        maps=maps,
        beams=beams,
    )
    stated = qubicml.read_settings(settings_file).sky_components if settings_file else {}
    model = qubicml.SkyComponents.of(**stated | {k: v for k, v in given.items() if v is not None})
    with stages(3) as stage:
        stage("reading")
        qubicml.set_device(device)
        dataset = qubicml.Dataset(observation_files, memory, clean=False if no_cleaning else None)
        if instrument:
            measured = qubicml.read_fit(instrument)
            with reading(instrument, "a fit"):
                dataset = dataset.with_acquisitions(measured.apply)
        require_turning_plate(dataset, fixed_plate)
        dataset = dataset.with_noise([None] * len(dataset)) if estimate_noise else dataset
        settings = dataset.acquisition.settings
        limits = {} if max_passes is None else {"max_passes": max_passes}
        others = [] if no_external else list(dataset.external)
        others += _external_maps(external, settings.sky.nside) if external else []

        def show(solution: "Solution") -> None:
            stage(f"solving, pass {solution.passes}", again=True)

        stage("setting up")
        solver = settings.replace(solver=limits).solver
        result = qubicml.separate(
            dataset, external=others, solver=solver, callback=show, **dict(model)
        )
        stage("writing")
    if world().rank:
        return

    qubicml.write_components(output, result, overwrite)
    print(summary(output, result))
    for name, estimate in result.fitted.items():
        print(f"  {name}: {estimate}")
    for one in result.external:
        print(f"  external map at {one.frequency_ghz:.0f} GHz: χ² {one.chi_squared:.3g} a value")
    if result.undetermined:
        names = ", ".join(result.undetermined)
        print(f"warning: the data cannot determine {names}; σ allows for that", file=sys.stderr)
    if result.failure:
        print(f"error: {output} {result.failure}", file=sys.stderr)
        raise typer.Exit(NOT_CONVERGED)
