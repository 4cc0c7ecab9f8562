"""Options and steps that several commands share."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

import qubicml

if TYPE_CHECKING:
    from qubicml import Acquisition

NOT_CONVERGED = 3  # exit status

SettingsFile = Annotated[Path, Argument(metavar="SETTINGS", help="TOML, or a qubicsoft .dict.")]
Calibration = Annotated[Path | None, Option(help="A folder of qubicsoft calibration files.")]
ObservationFile = Annotated[Path, Argument(metavar="OBSERVATION", help="From simulate or import.")]
Presmoothed = Annotated[bool, Option("--presmoothed", help="The sky holds the peak's Gaussian.")]
Memory = Annotated[
    float | None, Option(metavar="GIB", min=0, help="Work in parts, within this on each rank.")
]
EstimateNoise = Annotated[bool, Option("--estimate-noise", help="From the timelines.")]


def read_skies(paths: list[Path], acquisition: "Acquisition", unit: str | None) -> list:
    sub_bands, bands = acquisition.instrument.frequencies, acquisition.map_bands()
    by_count = {len(sub_bands): list(sub_bands), len(bands): [band.frequency_ghz for band in bands]}
    frequencies = by_count.get(len(paths), [None] * len(paths))
    nside = acquisition.sky_space.nside
    return [
        qubicml.read_sky(path, nside, unit, nu) for path, nu in zip(paths, frequencies, strict=True)
    ]
