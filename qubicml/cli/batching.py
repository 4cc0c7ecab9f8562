"""The command `batch`."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

import qubicml
from qubicml.cli.common import (
    NOT_CONVERGED,
    FixedPlate,
    Memory,
    NoCleaning,
    require_turning_plate,
    summary,
)
from qubicml.console import Device, Overwrite, check_outputs, stages
from qubicml.errors import InputError
from qubicml.ranks import world

if TYPE_CHECKING:
    from qubicml import Dataset


def batch(
    observation_files: Annotated[
        list[Path], Argument(metavar="OBSERVATION...", help="All of one scan and instrument.")
    ],
    output: Annotated[
        Path, Option("--output", "-o", help="A folder for NAME.fits of each NAME.h5.")
    ],
    network: Annotated[Path | None, Option(help="A saved network for this scan.")] = None,
    fixed_plate: FixedPlate = False,
    no_cleaning: NoCleaning = False,
    memory: Memory = None,
    device: Device = "cpu",
    overwrite: Overwrite = False,
) -> None:
    """Make a map of each of many observations of one scan, which share their set-up and passes.

    A file that cannot be used is named and left out, and the others are written.
    """
    from qubicml.diagnosis.search import explained_failure
    from qubicml.mapmaking.map_maker import BATCH

    ranks = world()
    outputs = {path: output / f"{path.stem}.fits" for path in observation_files}
    output.mkdir(exist_ok=True)
    check_outputs([outputs[x] for x in observation_files], [*outputs, network], overwrite)
    refused: list[str] = []
    failed: list[str] = []

    @contextmanager
    def or_left_out(path: Path) -> Iterator[None]:
        try:
            yield
        except InputError as error:
            refused.append(str(error) if str(path) in str(error) else f"{path}: {error}")

    def opened(path: Path) -> "Dataset":
        dataset = qubicml.Dataset(
            path, memory, min(len(outputs), BATCH), False if no_cleaning else None
        )
        require_turning_plate(dataset, fixed_plate)
        return dataset

    with stages(len(outputs)) as stage:
        qubicml.set_device(device)
        datasets = {}
        for path in outputs:
            with or_left_out(path):
                datasets[path] = opened(path)
        maker, paths = None, []

        def suited() -> Iterator[tuple["qubicml.MapMaker", "Dataset"]]:
            nonlocal maker
            twin = None
            for path in _commonest_scan_first(datasets):
                with or_left_out(path):
                    dataset = datasets.pop(path)
                    if maker is None:
                        maker = (
                            qubicml.load_network(network, dataset=dataset)
                            if network
                            else qubicml.MapMaker(dataset)
                        )
                        dataset = maker.dataset
                    twin, dataset = maker.suited_to(dataset, twin)
                    paths.append(path)
                    yield twin, dataset

        for number, maps in enumerate(qubicml.MapMaker.in_batches(suited())):
            written = outputs[paths[number]]
            stage(written.name)
            if not ranks.rank:
                qubicml.write_maps(written, maps, overwrite)
                print(summary(written, maps), flush=True)
            if maps.solution.failed:
                # The files share a scan, so one diagnosis serves.
                why = maps.failure if failed else explained_failure(opened(paths[number]), maps)
                failed.append(f"{written} {why}")
    for message in refused + failed if not ranks.rank else []:
        print(f"error: {message}", file=sys.stderr)
    if refused or failed:
        raise typer.Exit(1 if refused else NOT_CONVERGED)


def _commonest_scan_first(datasets: dict[Path, "Dataset"]) -> list[Path]:
    """So that an odd file is the one refused, even if it was given first."""
    from qubicml.data.member import difference

    groups: list[tuple[dict, list[Path]]] = []
    for path, dataset in datasets.items():
        identity = dataset.outlines[0].identity
        if group := next((x for known, x in groups if not difference(known, identity)), None):
            group.append(path)
        else:
            groups.append((identity, [path]))
    return [path for _, group in sorted(groups, key=lambda x: -len(x[1])) for path in group]
