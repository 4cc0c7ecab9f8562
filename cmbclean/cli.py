"""The `cmbclean` command. The library is imported only by the command that runs."""

import sys
from math import inf
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

import cmbclean
from qubicml.atomic import replacing
from qubicml.console import Device, Output, Overwrite, Unit, check_outputs, new_app, run_app, stages
from qubicml.errors import InputError

if TYPE_CHECKING:
    from cmbclean.training.trainer import Progress

app = new_app("From maps at several frequencies to the CMB, with its uncertainty.")


@app.command()
def train(
    settings: Annotated[
        str, Argument(metavar="SETTINGS", help="A TOML file, or the preset planck, wmap or paper.")
    ],
    output: Output,
    minutes: Annotated[
        float | None, Option(min=0, help="Stop training after this long, and keep the best so far.")
    ] = None,
    checkpoint: Annotated[
        Path | None,
        Option(help="Saved each epoch, and resumed if it exists. Default: OUTPUT.checkpoint."),
    ] = None,
    device: Device = "cpu",
    overwrite: Overwrite = False,
) -> None:
    """Train a model on simulations."""
    kept = checkpoint or output.with_name(f"{output.name}.checkpoint")
    check_outputs([output], [Path(settings), kept], overwrite)
    check_outputs([kept], [Path(settings)], overwrite=True)
    chosen = cmbclean.read_settings(settings)
    with stages(chosen.training.epochs) as stage:
        stage("simulating the first skies", again=True)

        def show(progress: "Progress") -> None:
            last = progress.validations[-1] if progress.validations else None
            ended = bool(last and last["step"] == progress.step)
            stage("calibrating" if progress.finished else f"step {progress.step}", again=not ended)
            if last and ended:
                print(
                    f"epoch {len(progress.validations)}, {progress.seconds:.0f} s: validation loss "
                    f"{last['loss']:.3f}, error {last['error']:.2f} µK",
                    flush=True,
                )

        cleaner = cmbclean.train(chosen, inf if minutes is None else minutes, kept, device, show)
    cmbclean.save(output, cleaner, overwrite)
    if cleaner.progress and not cleaner.progress.finished:
        print(f"{output}: out of time; run again with --overwrite to go on from {kept}")
        return
    if not checkpoint:
        kept.unlink(missing_ok=True)
    print(f"{output}: trained")


@app.command()
def apply(
    maps: Annotated[
        list[Path], Argument(metavar="MAP...", help="HEALPix FITS, in order of rising frequency.")
    ],
    model: Annotated[str, Option(help="planck, wmap, or a file from train or qubicml run.")],
    output: Output,
    fwhm: Annotated[
        str | None,
        Option(metavar="DEGREES", help="The maps' beam: one, or one for each with commas between."),
    ] = None,
    unit: Unit = None,
    mask: Annotated[
        Path | None, Option(help="Zero on sources to leave out, up to 5% of the sky.")
    ] = None,
    draws: Annotated[int, Option(min=1, help="Of the network's weights.")] = 1000,
    seed: Annotated[int, Option(min=0, help="For the draws.")] = 0,
    plot: Annotated[Path | None, Option(help="Draw the whole sky's posterior here.")] = None,
    device: Device = "cpu",
    overwrite: Overwrite = False,
) -> None:
    """Clean maps, and write the CMB's posterior mean and standard deviation."""
    check_outputs([output, plot], [*maps, Path(model), mask], overwrite)
    try:
        beams = fwhm and [float(beam) for beam in fwhm.split(",")]
    except ValueError:
        raise InputError(f"--fwhm takes degrees, such as 1 or 0.93,0.68, not {fwhm!r}") from None
    with stages(draws + 1) as stage:
        stage("reading")
        cleaner = cmbclean.load(model, device)
        if plot and cleaner.kind != cmbclean.WholeSkyCleaner.kind:
            raise InputError("--plot draws the whole sky; qubicml run's report draws a patch")
        bands = cleaner.read(maps, beams or None, unit and unit.split(","), mask)
        posterior = cleaner.clean(bands, draws, seed, lambda: stage("drawing"))
    cmbclean.write_posterior(output, posterior, cleaner, overwrite)
    print(f"{output}: nside {cleaner.nside}, {cleaner.fwhm_deg:.3g}° beam, {posterior}")
    for doubt in posterior.doubts:
        print(f"warning: {doubt}", file=sys.stderr)
    if plot:
        with replacing(plot, overwrite) as temporary:
            cmbclean.plot_posterior(posterior).savefig(temporary)


def main() -> None:
    run_app(app)
