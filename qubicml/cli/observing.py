"""The commands that write an observation: `simulate` and `import`."""

from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

import qubicml
from qubicml.cli.common import (
    Calibration,
    Memory,
    Presmoothed,
    SettingsFile,
    read_skies,
)
from qubicml.console import Device, Output, Overwrite, Unit, check_outputs, stages
from qubicml.errors import InputError
from qubicml.ranks import world

if TYPE_CHECKING:
    from qubicml import Acquisition, Settings

HDF5_SUFFIXES = (".h5", ".hdf5")


def _acquisition(
    settings_file: Path, pointing: Path | None, calibration: Path | None
) -> "Acquisition":
    settings = qubicml.read_settings(settings_file, calibration)
    return qubicml.Acquisition(
        settings, qubicml.read_pointing(pointing, settings) if pointing else None
    )


def _model_of_timelines(stated: "Acquisition", tod: Path, simulated: bool) -> "Acquisition":
    from qubicml.data.importing import read_samples

    return qubicml.model_for_timelines(stated, partial(read_samples, tod, stated), simulated)


def _report(output: Path, acquisition: "Acquisition", count: int = 0) -> None:
    planes, detectors, samples = acquisition.tod_shape
    rate, flagged = 1 / acquisition.pointing.period, f", {count} samples flagged" if count else ""
    if (interpolated := acquisition.pointing.interpolated) is not None:
        absent = samples - len(acquisition.pointing.recorded)
        flagged += (
            f", {absent} rows absent and {interpolated.sum() - absent} lacking angles flagged"
        )
    print(
        f"{output}: {planes} × {detectors} detectors, {samples} samples at {rate:.6g} Hz{flagged}"
    )
    print(f"model: {acquisition.describe()}")


def simulate(
    settings: SettingsFile,
    output: Output,
    sky: Annotated[
        list[Path] | None,
        Option(help="A map: one for all bands, each map or each sub-band. Default: built in."),
    ] = None,
    pointing: Annotated[
        Path | None, Option(help="A qubicsoft pointing file, in place of the settings' scan.")
    ] = None,
    noiseless: Annotated[bool, Option("--noiseless", help="Add no noise.")] = False,
    presmoothed: Presmoothed = False,
    pysm: Annotated[
        list[str] | None, Option(help="A PySM preset, in place of the built-in foregrounds.")
    ] = None,
    r: Annotated[
        float, Option("--r", min=0, help="The built-in CMB's tensor-to-scalar ratio.")
    ] = 0,
    seed: Annotated[int | None, Option(min=0, help="For the noise and the built-in sky.")] = None,
    unit: Unit = None,
    calibration: Calibration = None,
    memory: Memory = None,
    device: Device = "cpu",
    overwrite: Overwrite = False,
) -> None:
    """Observe a sky, and write the observation."""
    leads = not world().rank
    check_outputs([output], [settings, pointing, *(sky or [])], overwrite)
    if sky and (pysm or r):
        raise InputError("--pysm and --r shape the built-in sky, so they cannot go with --sky")
    with stages(4) as stage:
        stage("scan")
        qubicml.set_device(device)
        acquisition = _acquisition(settings, pointing, calibration)
        stage("sky")
        truth = acquisition.truth
        if sky:
            skies: Any = read_skies(sky, truth, unit)
        else:
            nside, frequencies = truth.sky_space.nside, truth.instrument.frequencies
            chosen = acquisition.settings.noise.seed if seed is None else seed
            widths = [sub_band.width for sub_band in truth.instrument.sub_bands]
            stream = None if chosen is None else [chosen, 1]
            skies = qubicml.simulate_sky(
                nside, frequencies, r, pysm or True, stream, bandwidths=widths
            )
        stage("timelines")
        stored = qubicml.observe_to_file(
            output,
            acquisition,
            skies,
            noiseless,
            presmoothed,
            seed,
            memory_gib=memory,
            overwrite=overwrite,
        )
    if leads:
        _report(output, stored)


def _import_pipeline(source: Path, pointing: Path | None, output: Path, overwrite: bool) -> None:
    check_outputs([output], [source, pointing], overwrite)
    observation = qubicml.import_pipeline(source, pointing)
    qubicml.write_observation(output, observation, overwrite)
    _report(output, observation.acquisition, observation.flagged)
    if observation.external:
        print("external maps:", *(f"{x.frequency_ghz:.0f}" for x in observation.external), "GHz")


def _import_raw(settings: "Settings", paths: list[Path], output: Path, overwrite: bool) -> None:
    with stages(2) as stage:
        stage("reading and calibrating")
        acquisition, runs = qubicml.import_raw(output, paths, settings, overwrite=overwrite)
    _report(output, acquisition)
    print(*runs, sep="\n")


def import_(
    settings: Annotated[
        Path,
        Argument(metavar="SOURCE", help="Settings, or the HDF5 output of a qubicsoft pipeline."),
    ],
    output: Output,
    pointing: Annotated[Path | None, Option(help="A qubicsoft pointing file.")] = None,
    tod: Annotated[
        Path | None, Option(help="Timelines in W: .npy, or HDF5 with 'tod' and optional 'flags'.")
    ] = None,
    raw: Annotated[
        list[Path] | None,
        Option(help="A QubicStudio folder, a day of them, or a level-1 file. More may follow."),
    ] = None,
    more_raw: Annotated[list[Path] | None, Argument(hidden=True, metavar="")] = None,
    calibration: Calibration = None,
    memory: Memory = None,
    overwrite: Overwrite = False,
) -> None:
    """Make an observation from the telescope's files, from timelines, or from a pipeline's."""
    if more_raw and not raw:
        raise InputError(f"{more_raw[0]} follows no --raw")
    if raw:
        raw += more_raw or []
        if pointing or tod:
            raise InputError("--raw holds its own pointing and timelines")
        check_outputs([output], [settings, *raw], overwrite)
        stated = qubicml.read_settings(settings, calibration)
        return world().on_leader(lambda: _import_raw(stated, raw, output, overwrite))
    if settings.suffix.lower() in HDF5_SUFFIXES:
        if tod or calibration or memory:
            raise InputError("a pipeline's output states its own model and timelines")
        return world().on_leader(lambda: _import_pipeline(settings, pointing, output, overwrite))
    if not (pointing and tod):
        raise InputError(
            "settings need --pointing and --tod, or --raw; a pipeline's output ends in .h5"
        )

    def copy() -> None:
        check_outputs([output], [settings, pointing, tod], overwrite)
        with stages(4) as stage:
            stage("scan")
            acquisition = _acquisition(settings, pointing, calibration)
            stage("model")
            simulated = settings.suffix.lower() in (".dict", ".yaml", ".yml")
            acquisition = _model_of_timelines(acquisition, tod, simulated)
            stage("timelines")
            flagged = qubicml.import_to_file(
                output, tod, acquisition, memory_gib=memory, overwrite=overwrite
            )
        _report(output, acquisition, flagged)

    world().on_leader(copy)  # its time is the disk's, which more ranks would not shorten
