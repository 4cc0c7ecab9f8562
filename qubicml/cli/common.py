"""Options and steps that several commands share."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

import qubicml
from qubicml.errors import InputError

if TYPE_CHECKING:
    from qubicml import Acquisition, Dataset, Maps

NOT_CONVERGED = 3  # the exit status for a result that is written but cannot be trusted

SettingsFile = Annotated[
    Path, Argument(metavar="SETTINGS", help="TOML, or qubicsoft's .dict or YAML.")
]
Likelihood = Annotated[Path | None, Option(help="Further settings, such as fit_params.yml.")]
Calibration = Annotated[Path | None, Option(help="A folder of qubicsoft calibration files.")]
ObservationFiles = Annotated[
    list[Path], Argument(metavar="OBSERVATION...", help="From simulate or import.")
]
FixedPlate = Annotated[bool, Option("--fixed-plate", help="The plate really stood still.")]
Presmoothed = Annotated[bool, Option("--presmoothed", help="The sky holds the peak's Gaussian.")]
Memory = Annotated[
    float | None, Option(metavar="GIB", min=0, help="Work in chunks, within this on each rank.")
]
EstimateNoise = Annotated[bool, Option("--estimate-noise", help="From the timelines.")]


def read_skies(paths: list[Path], acquisition: "Acquisition", unit: str | None) -> list:
    """At the nside to which the model has detail."""
    sub_bands, bands = acquisition.instrument.frequencies, acquisition.map_bands()
    by_count = {len(sub_bands): list(sub_bands), len(bands): [band.frequency_ghz for band in bands]}
    frequencies = by_count.get(len(paths), [None] * len(paths))
    nside = acquisition.instrument.detail_nside
    return [
        qubicml.read_sky(path, nside, unit, nu) for path, nu in zip(paths, frequencies, strict=True)
    ]


def require_turning_plate(dataset: "Dataset", meant: bool) -> None:
    """A plate may stand still in each file, if it moves between them."""
    angles = {angle for outline in dataset.outlines for angle in outline.plate_range}
    if dataset.acquisition.sky_space.stokes != "I" and len(angles) == 1 and not meant:
        raise InputError(
            f"the half-wave plate never turns: angle_hwp is {angles.pop():g}° throughout. If that "
            "is so, --fixed-plate takes Q and U from the turning of the telescope alone"
        )


NoCleaning = Annotated[
    bool, Option("--no-cleaning", help="Use the timelines as they came, with no search for faults.")
]


def summary(output: Path, maps: "Maps") -> str:
    solved, seen = maps.solved_seen.sum(), (maps.coverage_seen > 0).sum()
    return (
        f"{output}: {maps.method}: {maps.solution}; "
        f"{solved} pixels solved, {max(seen - solved, 0)} inseparable; {maps.chi_squared}"
    ) + "".join(f"\n  {line}" for line in str(maps.cuts).splitlines())
