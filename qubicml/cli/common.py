"""Options and steps that several commands share."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from rich import progress
from rich.console import Console
from typer import Argument, Option

import qubicml
from qubicml.errors import InputError
from qubicml.files.atomic import require_writable

if TYPE_CHECKING:
    from qubicml import Acquisition

NOT_CONVERGED = 3  # exit status

ObservationFile = Annotated[Path, Argument(metavar="OBSERVATION", help="From simulate or import.")]
Output = Annotated[Path, Option("--output", "-o", help="The file to write.")]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace an existing file.")]
Unit = Annotated[str | None, Option(help="For maps whose header states none, such as uK_CMB.")]
Presmoothed = Annotated[bool, Option("--presmoothed", help="The sky holds the peak's Gaussian.")]
EstimateNoise = Annotated[bool, Option("--estimate-noise", help="From the timelines.")]


@contextmanager
def stages(count: int) -> Iterator[Any]:
    """A progress bar, as a function that names the next stage, or with `again` this one."""
    columns = progress.SpinnerColumn(), progress.BarColumn(), progress.TimeElapsedColumn()
    console = Console(stderr=True)
    text = progress.TextColumn("{task.description}", markup=False)
    with progress.Progress(
        *columns, text, console=console, transient=True, disable=not console.is_terminal
    ) as bar:
        task = bar.add_task("starting", total=count)
        yield lambda name, again=False: bar.update(task, description=name, advance=not again)


def check_outputs(outputs: list[Path | None], inputs: list[Path | None], overwrite: bool) -> None:
    taken = {path.resolve(): "an input" for path in inputs if path}
    for path in filter(None, outputs):
        if path.resolve() in taken:
            raise InputError(f"{path} is {taken[path.resolve()]}, and is not replaced")
        taken[path.resolve()] = "another output"
        require_writable(path, overwrite)


def read_skies(paths: list[Path], acquisition: "Acquisition", unit: str | None) -> list:
    sub_bands, bands = acquisition.instrument.frequencies, acquisition.map_bands()
    by_count = {len(sub_bands): list(sub_bands), len(bands): [band.frequency_ghz for band in bands]}
    frequencies = by_count.get(len(paths), [None] * len(paths))
    nside = acquisition.sky_space.nside
    return [
        qubicml.read_sky(path, nside, unit, nu) for path, nu in zip(paths, frequencies, strict=True)
    ]
