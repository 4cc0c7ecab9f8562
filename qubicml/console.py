"""What the commands of both packages share: options, progress and the report of a failure."""

import gc
import os
import signal
import sys
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path
from typing import Annotated, Any

from rich import progress
from rich.console import Console
from typer import Option, Typer

from qubicml.atomic import require_writable, unfinished
from qubicml.errors import InputError
from qubicml.ranks import abort, joined_so_far

Output = Annotated[Path, Option("--output", "-o", help="The file to write.")]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace an existing file.")]
Unit = Annotated[str | None, Option(help="For maps whose header states none, such as uK_CMB.")]
Device = Annotated[str, Option(help="cpu or cuda.")]

QUIET_S = 10.0  # the least time between two lines of progress in a log


def new_app(purpose: str) -> Typer:
    return Typer(
        help=purpose,
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
    )


def _stop(number: int, _: Any) -> None:
    """End at once on Ctrl-C or a scheduler's SIGTERM. Libraries can swallow an exception."""
    for temporary in list(unfinished):
        temporary.unlink(missing_ok=True)
    Console(file=sys.__stderr__).show_cursor()
    os.write(2, b"error: interrupted; no file is left half written\n")
    os._exit(128 + number)


def run_app(app: Typer) -> None:
    """Run the command, and give any failure that is not a bug as one line."""
    # The many objects that torch makes on import live to the end: spare the collector the visits.
    gc.set_threshold(100_000)
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # torch takes huge pages, as NumPy does
    warnings.formatwarning = lambda message, *_, **__: f"warning: {message}\n"
    earlier = {number: signal.signal(number, _stop) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        app()
    except (ValueError, ArithmeticError, OSError, MemoryError) as error:
        cause = " ".join(str(error).split()) or type(error).__name__
        print(f"error: {cause}", file=sys.stderr)
        abort()
        sys.exit(1)
    finally:
        gc.freeze()
        for number, handler in earlier.items():
            signal.signal(number, handler)


@contextmanager
def stages(count: int) -> Iterator[Any]:
    """A progress bar, as a function that names the next stage, or with `again` this one.

    Where there is no terminal, a long command writes a line to its log now and then instead.
    """
    columns = progress.SpinnerColumn(), progress.BarColumn(), progress.TimeElapsedColumn()
    console = Console(stderr=True)
    text = progress.TextColumn("{task.description}", markup=False)
    with progress.Progress(
        *columns, text, console=console, transient=True, disable=not console.is_terminal
    ) as bar:
        task = bar.add_task("starting", total=count)
        finished = threading.Event()
        if not console.is_terminal:
            threading.Thread(target=_log, args=(bar.tasks[0], finished), daemon=True).start()
        try:
            yield lambda name, again=False: bar.update(task, description=name, advance=not again)
        finally:
            finished.set()


def _log(task: progress.Task, finished: threading.Event) -> None:
    """The lines grow rarer with time, so that a day's job writes under a hundred."""
    while not finished.wait(max(QUIET_S, (task.elapsed or 0) / 10)):
        if not joined_so_far().rank:
            elapsed = timedelta(seconds=round(task.elapsed or 0))
            print(f"[{elapsed}] {task.description}", file=sys.stderr, flush=True)


def check_outputs(outputs: list[Path | None], inputs: list[Path | None], overwrite: bool) -> None:
    taken = {path.resolve(): "an input" for path in inputs if path}
    for path in filter(None, outputs):
        if path.resolve() in taken:
            raise InputError(f"{path} is {taken[path.resolve()]}, and is not replaced")
        taken[path.resolve()] = "another output"
        require_writable(path, overwrite)
