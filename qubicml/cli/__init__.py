"""The `qubicml` command. The library is imported only by the command that runs."""

from qubicml.cli import (
    batching,
    beams,
    calibrating,
    exporting,
    inspecting,
    observing,
    reconstructing,
    running,
    separating,
)
from qubicml.cli.common import NOT_CONVERGED
from qubicml.console import new_app, run_app

__all__ = ["NOT_CONVERGED", "app", "main"]

app = new_app("From QUBIC's timelines to maps of the sky.")
app.command()(running.init)
app.command()(running.run)
app.command()(running.forecast)
app.command()(observing.simulate)
app.command("import")(observing.import_)
app.command()(inspecting.inspect)
app.command()(reconstructing.reconstruct)
app.command()(separating.separate)
app.command()(exporting.export)
app.command()(batching.batch)
app.command()(calibrating.calibrate)
app.command()(beams.beams)


def main() -> None:
    run_app(app)
