"""The command `reconstruct`."""

import sys
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Option

import qubicml
from qubicml.cli.common import (
    NOT_CONVERGED,
    EstimateNoise,
    ObservationFile,
    read_skies,
)
from qubicml.console import Output, Overwrite, Unit, check_outputs, stages
from qubicml.errors import InputError, reading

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
    observation_file: ObservationFile,
    output: Output,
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
    fit_file: Annotated[
        Path | None, Option("--fit", help="Use the instrument that calibrate measured.")
    ] = None,
    errors_file: Annotated[
        Path | None, Option("--errors", help="With --fit: write the maps' errors here.")
    ] = None,
    unit: Unit = None,
    overwrite: Overwrite = False,
) -> None:
    """Make maps, with their coverage and noise, from an observation."""
    inputs = [observation_file, network, fit_file, *(prior or []), *map(Path, prior_noise or [])]
    check_outputs([output, save_network, errors_file], inputs, overwrite)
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
    if errors_file and not fit_file:
        raise InputError("--errors carries the errors of --fit into the maps, and --fit is missing")

    with stages(6 if errors_file else 5) as stage:
        stage("reading")
        observation = qubicml.read_observation(observation_file)
        if fit := fit_file and qubicml.read_fit(fit_file):
            with reading(fit_file, "a fit"):
                observation = fit.apply(observation)
        acquisition = observation.acquisition
        limits = {"tolerance": tolerance, "max_passes": max_passes, "noise_share": tolerance and 0}
        solver = acquisition.settings.replace(
            solver={k: v for k, v in limits.items() if v is not None}
        ).solver
        stage("setting up")
        if network:
            chosen = qubicml.load_network(network)
        else:
            known = (
                _prior(acquisition, prior, prior_noise or [], prior_fwhm, unit) if prior else None
            )
            chosen = qubicml.network_for(
                observation, (form or Form.unbiased).value, known, estimate_noise
            )
        chosen.solver = solver
        stage("solving")

        def show(solution: "Solution") -> None:
            residual = f", residual {solution.history[-1]:.1e}" if solution.history else ""
            stage(f"pass {solution.passes}{residual}", again=True)

        maps = qubicml.reconstruct(
            observation,
            method.value,
            network=chosen,
            preconditioner=preconditioner.value,
            callback=show,
        )
        stage("writing")
        qubicml.write_maps(output, maps, overwrite)
        if save_network:
            qubicml.save_network(save_network, chosen, overwrite)
        if fit and errors_file:
            stage("errors")
            errors = qubicml.MapErrors(fit, observation, chosen, maps)
            qubicml.write_errors(errors_file, errors, overwrite)

    solved, seen = maps.solved_seen.sum(), (maps.coverage_seen > 0).sum()
    print(
        f"{output}: {maps.method}: {maps.solution}; "
        f"{solved} pixels solved, {max(seen - solved, 0)} inseparable"
    )
    if maps.transfer is not None:
        print(f"share of the signal kept:\n{maps.transfer}")
    if errors_file:
        print(f"{errors_file}: RMS of sigma on the patch\n{errors}")
    if fit:
        for caveat in fit.caveats:
            print(f"{fit_file}: {caveat}", file=sys.stderr)
    if maps.solution.failed:
        print(f"error: the solve {maps.status}, so {output} is not converged", file=sys.stderr)
        raise typer.Exit(NOT_CONVERGED)
