"""The command `reconstruct`."""

import sys
from enum import StrEnum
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
    read_skies,
    require_turning_plate,
    summary,
)
from qubicml.console import Device, Output, Overwrite, Unit, check_outputs, stages
from qubicml.errors import InputError, reading
from qubicml.ranks import world

if TYPE_CHECKING:
    from qubicml import Acquisition, Prior, Solution


class Method(StrEnum):
    network = "network"
    pcg = "pcg"


class Form(StrEnum):
    unbiased = "unbiased"
    paper = "paper"
    minimum_error = "minimum-error"


class Preconditioner(StrEnum):
    coverage = "coverage"
    network = "network"


def _prior(
    acquisition: "Acquisition",
    maps: list[Path],
    noises: list[str],
    fwhm: float | None,
    unit: str | None,
) -> "Prior":
    if len(noises) not in (1, len(maps)):
        raise InputError("--prior needs --prior-noise: one for all its maps, or one for each")
    nside, sigmas = acquisition.sky_space.nside, []
    for noise in noises:
        try:
            sigmas.append(qubicml.pixel_noise([float(level) for level in noise.split(",")], nside))
        except ValueError:
            sigmas.append(qubicml.read_sky(noise, unit=unit))
            if sigmas[-1].shape[-1] != 12 * nside**2:
                raise InputError(
                    f"{noise}: a noise map must be at the observation's nside, {nside}"
                ) from None
    return qubicml.external_prior(acquisition, read_skies(maps, acquisition, unit), sigmas, fwhm)


def reconstruct(
    observation_files: ObservationFiles,
    output: Output,
    frame: Annotated[
        str, Option(help="galactic, equatorial, horizontal, moon, sun, or a planet's name.")
    ] = "galactic",
    method: Annotated[Method, Option(help="How to solve.")] = Method.network,
    form: Annotated[Form | None, Option(help="The network's P⁻¹. Default: unbiased.")] = None,
    network: Annotated[Path | None, Option(help="A saved network for this scan.")] = None,
    save_network: Annotated[Path | None, Option(help="Save the network here.")] = None,
    preconditioner: Annotated[Preconditioner, Option(help="For PCG.")] = Preconditioner.coverage,
    tolerance: Annotated[
        float | None, Option(help="Solve to this residual, whatever the noise.")
    ] = None,
    max_passes: Annotated[int | None, Option(help="In place of the settings'.")] = None,
    estimate_noise: EstimateNoise = False,
    prior: Annotated[
        list[Path] | None, Option(help="An external map; give one for each map.")
    ] = None,
    prior_noise: Annotated[
        list[str] | None,
        Option(help="Its noise: 'I,P' in µK·arcmin, or a map of each pixel's sigma."),
    ] = None,
    prior_fwhm: Annotated[
        float | None, Option(help="Its beam in degrees, if finer than the maps'.")
    ] = None,
    no_external: Annotated[
        bool,
        Option("--no-external", help="Leave out the external maps that the observations hold."),
    ] = False,
    fit_file: Annotated[
        Path | None, Option("--fit", help="Use the instrument that calibrate measured.")
    ] = None,
    errors_file: Annotated[
        Path | None, Option("--errors", help="With --fit: write the maps' errors here.")
    ] = None,
    split: Annotated[
        list[str] | None,
        Option(
            help="Also map two halves of the data, and their null map, beside the output. "
            "By file, time, blocks, detector, direction or plate; several with commas."
        ),
    ] = None,
    fixed_plate: FixedPlate = False,
    no_cleaning: NoCleaning = False,
    unit: Unit = None,
    memory: Memory = None,
    device: Device = "cpu",
    overwrite: Overwrite = False,
) -> None:
    """Make one set of maps, with their coverage, noise and χ², from all the observations."""
    from qubicml.data.splits import require_splits
    from qubicml.diagnosis.search import explained_failure
    from qubicml.files.maps_file import split_paths
    from qubicml.mapmaking.view import View

    ranks, splits = world(), [name.strip() for text in split or [] for name in text.split(",")]
    inputs = [*observation_files, network, fit_file, *(prior or []), *map(Path, prior_noise or [])]
    beside = [path for name in dict.fromkeys(splits) for path in split_paths(output, name)]
    check_outputs([output, save_network, errors_file, *beside], inputs, overwrite)
    if network and (form or prior or estimate_noise):
        raise InputError(
            "--form, --prior and --estimate-noise go with a new network, not with --network"
        )
    if method is Method.pcg and form not in (None, Form.unbiased):
        raise InputError("--form chooses a network, so it cannot go with --method pcg")
    if (prior_noise or prior_fwhm) and not prior:
        raise InputError(
            "--prior-noise and --prior-fwhm describe the maps of --prior, which is missing"
        )
    if prior and frame != "galactic":
        raise InputError("the maps of --prior are Galactic, so it cannot go with another --frame")
    if errors_file and not fit_file:
        raise InputError("--errors carries the errors of --fit into the maps, and --fit is missing")

    with stages(6 if errors_file else 5) as stage:
        stage("reading")
        qubicml.set_device(device)
        dataset = qubicml.Dataset(observation_files, memory, clean=False if no_cleaning else None)
        if fit := fit_file and qubicml.read_fit(fit_file):
            with reading(fit_file, "a fit"):
                dataset = dataset.with_acquisitions(fit.apply)
        require_turning_plate(dataset, fixed_plate)
        require_splits(dataset, splits)
        view = View(dataset, frame)
        dataset = view.dataset
        acquisition = dataset.acquisition
        limits = {"tolerance": tolerance, "max_passes": max_passes, "noise_share": tolerance and 0}
        solver = acquisition.settings.replace(
            solver={k: v for k, v in limits.items() if v is not None}
        ).solver
        known = _prior(acquisition, prior, prior_noise or [], prior_fwhm, unit) if prior else None
        known = known if prior or network or no_external else view.prior

        def show(solution: "Solution") -> None:
            residual = f", residual {solution.history[-1]:.1e}" if solution.history else ""
            stage(f"pass {solution.passes}{residual}", again=True)

        stage("setting up")
        if network:
            maker = qubicml.load_network(network, dataset=dataset)
        else:
            kind: Any = (form or Form.unbiased).value
            maker = qubicml.network_for(dataset, kind, known, estimate_noise)
        maker.solver = solver
        stage("solving")
        options: dict[str, Any] = {"preconditioner": preconditioner.value, "callback": show}
        maps = qubicml.reconstruct(
            maker.dataset, method.value, network=maker, splits=splits, **options
        )
        stage("writing")
        finished = view.finished(maps)
        if not ranks.rank:
            qubicml.write_maps(output, finished, overwrite)
            qubicml.write_splits(output, finished, overwrite)
        if save_network:
            qubicml.save_network(save_network, maker, overwrite)
        if fit and errors_file:
            stage("errors")
            maker = maker.that_made(maps)
            errors = qubicml.MapErrors(fit, maker.dataset, maker, maps)
            budget = str(errors)  # which every rank helps to solve for
            if not ranks.rank:
                qubicml.write_errors(errors_file, errors, overwrite)
        stage("checking", again=True)
        failure = explained_failure(maker.dataset, maps)
    if ranks.rank:
        return

    print(summary(output, finished))
    if finished.source:
        print(f"  {finished.source}")
    if finished.scale == "nominal":
        print("  the unit is µK_CMB only if the read-out and the optics have their nominal gains")
    if known and not prior and not finished.source:
        print("  the sky outside the patch is from the external maps")
    if len(dataset) > 1:
        for name, value in maps.chi_squared.by_file.items():
            print(f"  {name}: reduced χ² {value:.4g}")
    for name, halves in maps.splits.items():
        print(f"{split_paths(output, name)[-1]}: reduced χ² of the null map: {halves}")
    if maps.transfer is not None:
        print(f"share of the signal kept:\n{maps.transfer}")
    if errors_file:
        print(f"{errors_file}: RMS of sigma on the patch\n{budget}")
    if fit:
        for caveat in fit.caveats:
            print(f"{fit_file}: {caveat}", file=sys.stderr)
    parts = {output: failure} | {
        split_paths(output, name)[-1]: halves.null.failure for name, halves in maps.splits.items()
    }
    if failures := [f"{path} {words}" for path, words in parts.items() if words]:
        print(f"error: {failures[0]}", file=sys.stderr)
        raise typer.Exit(NOT_CONVERGED)
