"""The `qubicml` command. The library is imported only by the command that runs."""

import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from rich import progress
from rich.console import Console
from typer import Argument, Option

import qubicml
from qubicml.errors import InputError
from qubicml.files.atomic import require_writable

if TYPE_CHECKING:
    from qubicml import Acquisition, Observation, Prior, Solution

app = typer.Typer(
    help="From QUBIC's timelines to maps of the sky.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
NOT_CONVERGED = 3  # exit status

SettingsFile = Annotated[Path, Argument(metavar="SETTINGS", help="TOML, or a qubicsoft .dict.")]
Output = Annotated[Path, Option("--output", "-o", help="The file to write.")]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace an existing file.")]
Calibration = Annotated[Path | None, Option(help="A folder of qubicsoft calibration files.")]
Unit = Annotated[str | None, Option(help="For maps whose header states none, such as uK_CMB.")]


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


@contextmanager
def _stages(count: int) -> Iterator[Any]:
    """A progress bar, as a function that names the next stage, or with `again` this one."""
    columns = progress.SpinnerColumn(), progress.BarColumn(), progress.TimeElapsedColumn()
    console = Console(stderr=True)
    text = progress.TextColumn("{task.description}", markup=False)
    with progress.Progress(
        *columns, text, console=console, transient=True, disable=not console.is_terminal
    ) as bar:
        task = bar.add_task("starting", total=count)
        yield lambda name, again=False: bar.update(task, description=name, advance=not again)


def _check_outputs(outputs: list[Path | None], inputs: list[Path | None], overwrite: bool) -> None:
    taken = {path.resolve(): "an input" for path in inputs if path}
    for path in filter(None, outputs):
        if path.resolve() in taken:
            raise InputError(f"{path} is {taken[path.resolve()]}, and is not replaced")
        taken[path.resolve()] = "another output"
        require_writable(path, overwrite)


def _acquisition(
    settings_file: Path, pointing: Path | None, calibration: Path | None
) -> "Acquisition":
    settings = qubicml.read_settings(settings_file, calibration)
    return qubicml.Acquisition(
        settings, qubicml.read_pointing(pointing, settings) if pointing else None
    )


def _read_skies(paths: list[Path], acquisition: "Acquisition", unit: str | None) -> list:
    sub_bands, bands = acquisition.instrument.frequencies, acquisition.map_bands()
    by_count = {len(sub_bands): list(sub_bands), len(bands): [band.frequency_ghz for band in bands]}
    frequencies = by_count.get(len(paths), [None] * len(paths))
    nside = acquisition.sky_space.nside
    return [
        qubicml.read_sky(path, nside, unit, nu) for path, nu in zip(paths, frequencies, strict=True)
    ]


def _report(output: Path, observation: "Observation") -> None:
    planes, detectors, samples = observation.tod.shape
    rate = 1 / observation.acquisition.pointing.period
    flagged = f", {observation.flagged} samples flagged" if observation.flagged else ""
    print(
        f"{output}: {planes} × {detectors} detectors, {samples} samples at {rate:.6g} Hz{flagged}"
    )


@app.command()
def simulate(
    settings: SettingsFile,
    output: Output,
    sky: Annotated[
        list[Path] | None,
        Option(help="A map: one for all bands, each map or each sub-band. Default: built in."),
    ] = None,
    pointing: Annotated[
        Path | None, Option(help="A qubicsoft pointing file, in place of the settings' scan.")
    ] = None,
    noiseless: Annotated[bool, Option("--noiseless", help="Add no noise.")] = False,
    presmoothed: Annotated[
        bool, Option("--presmoothed", help="The sky holds the peak's Gaussian.")
    ] = False,
    pysm: Annotated[
        list[str] | None, Option(help="A PySM preset, in place of the built-in foregrounds.")
    ] = None,
    r: Annotated[
        float, Option("--r", min=0, help="The built-in CMB's tensor-to-scalar ratio.")
    ] = 0,
    seed: Annotated[int | None, Option(min=0, help="For the noise and the built-in sky.")] = None,
    unit: Unit = None,
    calibration: Calibration = None,
    overwrite: Overwrite = False,
) -> None:
    """Observe a sky, and write the observation."""
    _check_outputs([output], [settings, pointing, *(sky or [])], overwrite)
    if sky and (pysm or r):
        raise InputError("--pysm and --r shape the built-in sky, so they cannot go with --sky")
    with _stages(5) as stage:
        stage("scan")
        acquisition = _acquisition(settings, pointing, calibration)
        stage("sky")
        if sky:
            skies: Any = _read_skies(sky, acquisition, unit)
        else:
            nside, frequencies = acquisition.sky_space.nside, acquisition.instrument.frequencies
            chosen = acquisition.settings.noise.seed if seed is None else seed
            skies = qubicml.simulate_sky(
                nside, frequencies, r, pysm or True, None if chosen is None else [chosen, 1]
            )
        stage("timelines")
        observation = qubicml.observe(acquisition, skies, noiseless, presmoothed, seed)
        stage("writing")
        qubicml.write_observation(output, observation, overwrite)
    _report(output, observation)


@app.command("import")
def import_(
    settings: SettingsFile,
    pointing: Annotated[Path, Option(help="A qubicsoft pointing file.")],
    tod: Annotated[
        Path, Option(help="Timelines in W: .npy, or HDF5 with 'tod' and optional 'flags'.")
    ],
    output: Output,
    calibration: Calibration = None,
    overwrite: Overwrite = False,
) -> None:
    """Join qubicsoft's settings, pointing and timelines into one observation."""
    _check_outputs([output], [settings, pointing, tod], overwrite)
    with _stages(4) as stage:
        stage("scan")
        acquisition = _acquisition(settings, pointing, calibration)
        stage("timelines")
        observation = qubicml.import_timelines(tod, acquisition)
        stage("writing")
        qubicml.write_observation(output, observation, overwrite)
    _report(output, observation)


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
    return qubicml.external_prior(acquisition, _read_skies(maps, acquisition, unit), sigmas, fwhm)


@app.command()
def reconstruct(
    observation_file: Annotated[
        Path, Argument(metavar="OBSERVATION", help="From simulate or import.")
    ],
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
    estimate_noise: Annotated[bool, Option("--estimate-noise", help="From the timelines.")] = False,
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
    unit: Unit = None,
    overwrite: Overwrite = False,
) -> None:
    """Make maps, with their coverage and noise, from an observation."""
    inputs = [observation_file, network, *(prior or []), *map(Path, prior_noise or [])]
    _check_outputs([output, save_network], inputs, overwrite)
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

    with _stages(5) as stage:
        stage("reading")
        observation = qubicml.read_observation(observation_file)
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

    solved, seen = maps.solved_seen.sum(), (maps.coverage_seen > 0).sum()
    print(
        f"{output}: {maps.method}: {maps.solution}; "
        f"{solved} pixels solved, {max(seen - solved, 0)} inseparable"
    )
    if maps.transfer is not None:
        print(f"share of the signal kept:\n{maps.transfer}")
    if maps.solution.failed:
        print(f"error: the solve {maps.status}, so {output} is not converged", file=sys.stderr)
        raise typer.Exit(NOT_CONVERGED)


def main() -> None:
    """Run the command, and give any failure that is not a bug as one line."""
    # The many objects that torch makes on import live to the end: spare the collector the visits.
    gc.set_threshold(100_000)
    try:
        app()
    except (ValueError, ArithmeticError, OSError, MemoryError) as error:
        sys.exit(f"error: {' '.join(str(error).split()) or type(error).__name__}")
    finally:
        gc.freeze()
