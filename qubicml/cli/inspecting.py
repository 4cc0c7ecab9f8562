"""The command `inspect`."""

import sys
from pathlib import Path
from typing import Annotated

from typer import Option

import qubicml
from qubicml.cli.common import Memory, ObservationFiles
from qubicml.console import Device, Overwrite, check_outputs, stages


def inspect(
    observation_files: ObservationFiles,
    output: Annotated[
        Path | None, Option("--output", "-o", help="Default: NAME.html beside the first NAME.h5.")
    ] = None,
    memory: Memory = None,
    device: Device = "cpu",
    overwrite: Overwrite = False,
) -> None:
    """Write one page with the scan, the timelines, their noise, the focal plane and the cuts."""
    output = output or observation_files[0].with_suffix(".html")
    check_outputs([output], [*observation_files], overwrite)
    with stages(3) as stage:
        stage("mapping")
        qubicml.set_device(device)
        inspection = qubicml.inspect(qubicml.Dataset(observation_files, memory))
        stage("drawing")
        qubicml.write_inspection(output, inspection, overwrite)
    print(f"{output}: {inspection.maps.chi_squared if inspection.maps else 'no map'}")
    if inspection.problem:
        print(f"warning: {inspection.problem}", file=sys.stderr)
