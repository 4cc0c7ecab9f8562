"""The command `beams`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import qubicml
from qubicml.console import Output, Overwrite, check_outputs, stages


def beams(
    observation: Annotated[Path, Argument(help="A scan across the Moon, or another source.")],
    output: Output,
    maps: Annotated[Path | None, Option(help="Also write each detector's beam map here.")] = None,
    overwrite: Overwrite = False,
) -> None:
    """Fit each detector's peaks, and write them as a file that the settings can name."""
    check_outputs([output, maps], [observation], overwrite)
    with stages(2) as stage:
        stage("fitting")
        found = qubicml.measure_beams(observation)
    qubicml.write_peaks(output, found, overwrite)
    if maps:
        qubicml.write_beam_maps(maps, found, overwrite)
    count = len(found.frequencies_ghz)
    band = f", with instrument.type = 'MB' and instrument.sub_bands = {count}" * (count > 1)
    print(f"{output}: {found}\nname it as calibration.peaks{band}")
