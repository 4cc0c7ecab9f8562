"""The command `export`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import qubicml
from qubicml.console import Output, Overwrite, check_outputs


def export(
    result: Annotated[Path, Argument(help="Maps, components, or a run's spectra.safetensors.")],
    output: Output,
    like: Annotated[
        Path | None, Option(help="The pipeline's output that was imported, for its truth.")
    ] = None,
    truth: Annotated[
        Path | None, Option(help="Or the true maps, as in a run's truth.fits.")
    ] = None,
    overwrite: Overwrite = False,
) -> None:
    """Write a result in the HDF5 layout of qubicsoft's pipelines."""
    check_outputs([output], [result, like, truth], overwrite)
    qubicml.export_for_qubicsoft(output, result, like=like, truth=truth, overwrite=overwrite)
    print(f"{output}: for qubicsoft's HDF5Dict().load_dict")
