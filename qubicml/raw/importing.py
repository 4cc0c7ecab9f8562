"""From the telescope's own files to one observation."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from itertools import pairwise
from os import PathLike
from typing import Any

import numpy as np

from qubicml.data.binning import binned_whole
from qubicml.data.hdf5 import CHUNK, flags_in, write_arrays
from qubicml.data.member import Outline
from qubicml.data.model_choice import model_for_real_sky, with_band
from qubicml.data.observation_file import creating_observation
from qubicml.errors import InputError
from qubicml.fitting.sky_dip import fit_sky_dip, is_sky_dip
from qubicml.instrument.acquisition import Acquisition
from qubicml.instrument.pointing import ANGLES, Pointing
from qubicml.instrument.pointing_checks import UNIX_EPOCH, check_horizon
from qubicml.raw.alignment import Aligned
from qubicml.raw.reading import read_raw, recordings_in
from qubicml.raw.recording import Recording
from qubicml.raw.self_calibration import SelfCalibration, self_calibrate
from qubicml.raw.wiring import DETECTORS
from qubicml.settings import Settings

SITE = {"latitude_deg": -24.186961, "longitude_deg": -66.478277, "pressure_hpa": 555}
# The demonstrator stood in Salta until it went up to the site, in November 2022.
SALTA = {"latitude_deg": -24.731358, "longitude_deg": -65.409535, "pressure_hpa": 885}
SALTA_UNTIL_S = 1_667_260_800
BLOCK_SAMPLES = 8 * CHUNK[-1]
SAME_RATE = 1e-3
NSIDE = 256  # whose pixels widen the demonstrator's peak by 1%
# The faint rest of a bright source's field is mapped with so many sub-bands and peaks.
FEW_SUB_BANDS, FEW_PEAKS = 3, {"kmax": 2, "peak_fraction": 0.97}
LEAST_PLATE_ANGLES = 3
DIP = "sky dip"


@dataclass(frozen=True, eq=False)
class ImportedRun:
    """One folder, as the samples from `start` up to `stop`. `notes` name what was left out."""

    name: str
    start: int
    stop: int
    calibration: SelfCalibration
    notes: list[str]

    def __str__(self) -> str:
        lines = [*str(self.calibration).splitlines(), *self.notes]
        return "\n  ".join([f"{self.name}: samples {self.start} to {self.stop}", *lines])


def import_raw(
    output: str | PathLike,
    paths: str | PathLike | Iterable[str | PathLike],
    settings: Settings | None = None,
    *,
    overwrite: bool = False,
) -> tuple[Acquisition, list[ImportedRun]]:
    """Write QubicStudio folders or level-1 files as one self-calibrated observation."""
    given = [paths] if isinstance(paths, str | PathLike) else paths
    recordings = [read_raw(x) for path in given for x in recordings_in(path)]
    recordings.sort(key=lambda recording: recording.readouts[0].time[0])
    _require_one_after_another(recordings)
    model = _instrument(settings or Settings(), recordings[0])
    calibrations = [self_calibrate(recording, model) for recording in recordings]
    parts = [
        Aligned(recording, found.lag_s, found.watts_per_adu, found.offsets_deg)
        for recording, found in zip(recordings, calibrations, strict=True)
    ]
    parts, calibrations = _on_scale_of_dips(model, parts, calibrations)
    for part in parts:
        if abs(part.period / parts[0].period - 1) > SAME_RATE:
            raise InputError(
                f"{part.recording.name} is sampled at {1 / part.period:.5g} Hz and "
                f"{recordings[0].name} at {1 / parts[0].period:.5g} Hz: import each by itself"
            )
    blocks = [(x, a, min(a + BLOCK_SAMPLES, len(x.time))) for x in parts for a in _starts(x)]
    pointing = Pointing.joined([part.pointing(model, *span) for part, *span in blocks])
    check_horizon(pointing.elevation, continuous=True, recorded=True)
    model = _model_of_maps(model, pointing, calibrations)

    runs, done = list[Any](), 0
    with creating_observation(output, model, None, None, None, "f4", overwrite) as tod:
        flags = flags_in(tod.file, tod.shape)
        for part, start, stop in blocks:
            own = np.s_[..., done : (done := done + stop - start)]
            tod[own], flags[own] = part.read(start, stop)
        for number, (part, found) in enumerate(zip(parts, calibrations, strict=True)):
            start = runs[-1].stop if runs else 0
            about = part.recording.name, start, start + len(part.time), found, _notes(part)
            runs.append(run := ImportedRun(*about))
            write_arrays(tod.file, f"raw/{number}", found.arrays() | {"samples": about[1:3]})
            tod.file[f"raw/{number}"].attrs["report"] = str(run).encode(errors="replace").decode()
    return model, runs


def _on_scale_of_dips(
    model: Acquisition, parts: list[Aligned], calibrations: list[SelfCalibration]
) -> tuple[list[Aligned], list[SelfCalibration]]:
    """Given the water vapour, sky dips set the scale of any other runs, and are then left out."""
    if (water := model.settings.atmosphere.water_mm) is None:
        return parts, calibrations
    dips, others = [], []
    for part, found in zip(parts, calibrations, strict=True):
        if is_sky_dip(part.angles["azimuth"], part.angles["elevation"]):
            # Each detector sees its own airmass, which the common mode has taken for a gain.
            found = replace(found, watts_per_adu=found.watts_per_adu * found.gain)
            dips.append((replace(part, watts=found.watts_per_adu), found))
        else:
            others.append((part, found))
    if not dips:
        return parts, calibrations
    real = model_for_real_sky(model)
    members = [dip.member(real) for dip, _ in dips]
    fits = [fit_sky_dip(binned_whole(x, Outline.of(x), True).observation, water) for x in members]
    best = min(fits, key=lambda fit: fit.gain_error)
    if best.gain <= 0:
        raise InputError("the timelines fall as the sky dip nears the horizon: state raw.sign")
    parts, calibrations = [], []
    for part, found in others or dips:
        watts, basis = found.watts_per_adu / best.gain, found.basis | {DIP: str(best)}
        parts.append(replace(part, watts=watts))
        calibrations.append(replace(found, watts_per_adu=watts, basis=basis))
    return parts, calibrations


def _starts(part: Aligned) -> range:
    return range(0, len(part.time), BLOCK_SAMPLES)


def _require_one_after_another(recordings: list[Recording]) -> None:
    if not recordings:
        raise InputError("no folder is given")
    for one, other in pairwise(recordings):
        if other.readouts[0].time[0] < one.readouts[0].time[-1]:
            raise InputError(f"{one.name} and {other.name} overlap in time")


def _instrument(settings: Settings, recording: Recording) -> Acquisition:
    """The demonstrator at its site, with full astrometry."""
    time = recording.readouts[0].time[:1]
    site = SALTA if time[0] < SALTA_UNTIL_S else SITE
    scan = {name: x for name, x in site.items() if name not in settings.scan.model_fields_set}
    settings = settings.replace(scan=scan | {"astrometry": "full", "start": UNIX_EPOCH})
    if "config" not in settings.instrument.model_fields_set:
        settings = settings.replace(instrument={"config": "TD"})
    angles = dict.fromkeys(ANGLES, np.full(1, 45.0)) | {"time": time}
    model = Acquisition(settings, Pointing.from_exact(angles, settings.scan))
    if model.tod_shape[:2] != (1, DETECTORS):
        raise InputError(
            f"only the demonstrator's wiring is known, but the settings have {model.tod_shape[1]} "
            f"detectors and not its {DETECTORS}: set instrument.config to 'TD'"
        )
    return model


def _model_of_maps(
    model: Acquisition, pointing: Pointing, calibrations: list[SelfCalibration]
) -> Acquisition:
    """With what the settings leave unstated chosen to suit what was seen."""
    settings, hardware = model.settings, model.instrument.hardware
    seen = next((x for x in calibrations if x.source), None)
    sky: dict[str, Any] = {"nside": NSIDE} if seen else {}
    if seen or len(np.unique(pointing.angle_hwp % 90)) < LEAST_PLATE_ANGLES:
        sky["stokes"] = "I"
    scale = DIP if DIP in calibrations[0].basis else "nominal"
    scale = "source" if seen and settings.source.temperature_k else scale
    sky = {name: x for name, x in sky.items() if name not in settings.sky.model_fields_set}
    settings = settings.replace(sky=sky, raw={"scale": scale})
    if not seen:
        return model_for_real_sky(Acquisition(settings, pointing, hardware))
    if seen.truth.sub_bands and not settings.truth.sub_bands:
        settings = with_band(settings, FEW_SUB_BANDS)
    if (seen.truth.kmax or 0) > 1 and settings.truth.kmax is None:
        settings = settings.replace(instrument=FEW_PEAKS)
    source = {"body": settings.source.body or "moon"}
    settings = settings.replace(truth=dict(seen.truth), source=source)
    return Acquisition(settings, pointing, hardware)


def _notes(part: Aligned) -> list[str]:
    notes = [f"pointing: from {part.mount.kind}", *part.recording.notes]
    if part.recording.plate is None:
        notes.append("the half-wave plate's position is not recorded, and is taken as 0°")
    for cause, ticks in part.conditions.items():
        done = "NOT flagged, since that is nearly all" if part.ignores(cause) else "flagged"
        notes.append(f"{ticks.sum() * part.period:.2f} s in which {cause}: {done}")
    return notes
