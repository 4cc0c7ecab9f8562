"""The commands `reconstruct` and `batch`."""

import sys
from dataclasses import replace
from enum import StrEnum
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Argument, Option

import qubicml
from qubicml.cli.common import (
    NOT_CONVERGED,
    EstimateNoise,
    Memory,
    ObservationFile,
    read_skies,
)
from qubicml.console import Device, Output, Overwrite, Unit, check_outputs, stages
from qubicml.errors import InputError, reading
from qubicml.ranks import require_one_rank, world

if TYPE_CHECKING:
    from qubicml import Acquisition, Maps, Prior, Solution
    from qubicml.data.observation_file import StoredObservation


FixedPlate = Annotated[bool, Option("--fixed-plate", help="The plate really stood still.")]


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


def _suits_memory(stored: "StoredObservation") -> bool:
    """Parts are as good with white noise. Otherwise the job is held whole if it can be."""
    from qubicml.streaming.spans import fits_whole

    white = stored.noise is not None and not stored.noise.correlated
    return fits_whole(stored.acquisition) if white else fits_whole(stored.acquisition, 1)


def _require_turning_plate(acquisition: "Acquisition", meant: bool) -> None:
    angles = acquisition.pointing.angle_hwp
    if acquisition.sky_space.stokes != "I" and angles.min() == angles.max() and not meant:
        raise InputError(
            f"the half-wave plate never turns: angle_hwp is {angles[0]:g}° throughout. If that is "
            "so, --fixed-plate takes Q and U from the turning of the telescope alone"
        )


def _summary(output: Path, maps: "Maps") -> str:
    solved, seen = maps.solved_seen.sum(), (maps.coverage_seen > 0).sum()
    return (
        f"{output}: {maps.method}: {maps.solution}; "
        f"{solved} pixels solved, {max(seen - solved, 0)} inseparable"
    )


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
    fixed_plate: FixedPlate = False,
    unit: Unit = None,
    memory: Memory = None,
    device: Device = "cpu",
    overwrite: Overwrite = False,
) -> None:
    """Make maps, with their coverage and noise, from an observation."""
    ranks = world()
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

    whole_only = network or save_network or errors_file or form not in (None, Form.unbiased)
    if whole_only and (memory is not None or ranks.size > 1):
        raise InputError(
            "--network, --save-network, --form and --errors need the timelines in one process's "
            "memory, so they cannot go with --memory or MPI"
        )

    with stages(6 if errors_file else 5) as stage:
        stage("reading")
        qubicml.set_device(device)
        stored = qubicml.open_observation(observation_file)
        if fit := fit_file and qubicml.read_fit(fit_file):
            with reading(fit_file, "a fit"):
                stored = replace(stored, acquisition=fit.apply(stored.acquisition))
        acquisition = stored.acquisition
        _require_turning_plate(acquisition, fixed_plate)
        limits = {"tolerance": tolerance, "max_passes": max_passes, "noise_share": tolerance and 0}
        solver = acquisition.settings.replace(
            solver={k: v for k, v in limits.items() if v is not None}
        ).solver
        known = _prior(acquisition, prior, prior_noise or [], prior_fwhm, unit) if prior else None

        def show(solution: "Solution") -> None:
            residual = f", residual {solution.history[-1]:.1e}" if solution.history else ""
            stage(f"pass {solution.passes}{residual}", again=True)

        stage("setting up")
        options: dict[str, Any] = {"preconditioner": preconditioner.value, "callback": show}
        stored = replace(stored, noise=None) if estimate_noise else stored
        if memory is None and ranks.size == 1 and (whole_only or _suits_memory(stored)):
            observation = stored.load()
            if network:
                chosen = qubicml.load_network(network)
            else:
                kind: Any = (form or Form.unbiased).value
                chosen = qubicml.network_for(observation, kind, known, estimate_noise)
            chosen.solver = solver
            stage("solving")
            maps = qubicml.reconstruct(observation, method.value, network=chosen, **options)
        else:
            stage("solving in parts")
            options |= {"memory_gib": memory, "prior": known, "solver": solver}
            maps = qubicml.reconstruct_file(stored, method.value, **options)
        if ranks.rank:
            return
        stage("writing")
        qubicml.write_maps(output, maps, overwrite)
        if save_network:
            qubicml.save_network(save_network, chosen, overwrite)
        if fit and errors_file:
            stage("errors")
            errors = qubicml.MapErrors(fit, observation, chosen, maps)
            qubicml.write_errors(errors_file, errors, overwrite)

    print(_summary(output, maps))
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


def batch(
    observation_files: Annotated[
        list[Path], Argument(metavar="OBSERVATION...", help="All of one scan and instrument.")
    ],
    output: Annotated[
        Path, Option("--output", "-o", help="A folder for NAME.fits of each NAME.h5.")
    ],
    network: Annotated[Path | None, Option(help="A saved network for this scan.")] = None,
    fixed_plate: FixedPlate = False,
    device: Device = "cpu",
    overwrite: Overwrite = False,
) -> None:
    """Make the maps of many observations of one scan, which share their set-up and passes."""
    require_one_rank("batch")
    outputs = [output / f"{path.stem}.fits" for path in observation_files]
    output.mkdir(exist_ok=True)
    check_outputs([*outputs], [*observation_files, network], overwrite)
    failed = []
    with stages(len(outputs)) as stage:
        qubicml.set_device(device)
        first, others = qubicml.read_observation(observation_files[0]), observation_files[1:]
        _require_turning_plate(first.acquisition, fixed_plate)
        chosen = qubicml.load_network(network) if network else qubicml.network_for(first)
        every = chosen.reconstruct_many(chain([first], map(qubicml.read_observation, others)))
        for path, maps in zip(outputs, every, strict=True):
            stage(path.name)
            qubicml.write_maps(path, maps, overwrite)
            print(_summary(path, maps), flush=True)
            failed += [str(path)] * maps.solution.failed
    if failed:
        print(f"error: not converged: {', '.join(failed)}", file=sys.stderr)
        raise typer.Exit(NOT_CONVERGED)
