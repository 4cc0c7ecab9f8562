"""The `qubicml` command. The library is imported only by the command that runs."""

import gc
import sys

import typer

from qubicml.cli import calibrating, observing, reconstructing
from qubicml.cli.common import NOT_CONVERGED

__all__ = ["NOT_CONVERGED", "app", "main"]

app = typer.Typer(
    help="From QUBIC's timelines to maps of the sky.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.command()(observing.simulate)
app.command("import")(observing.import_)
app.command()(reconstructing.reconstruct)
app.command()(calibrating.calibrate)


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
