"""Export a qubicsoft acquisition for `qubicml import`. It needs qubicsoft's environment, not ours.

Copy this file beside your script, then either

    from export_qubicsoft import export
    export(acquisition, "folder", tod)

or, for the acquisition that a settings file describes,

    python export_qubicsoft.py SETTINGS.dict FOLDER

Values are read from the live objects, so a subset of detectors, closed horns or a changed time
constant come across.
"""

from __future__ import annotations

import json
import sys
from pathlib import Path
from typing import Any

import h5py
import numpy as np


def describe(acquisition: Any) -> tuple[dict, dict, dict]:
    """The settings, pointing and hardware of a `QubicAcquisition` or a `QubicInstrumentType`."""
    parts = getattr(acquisition, "subacqs", [acquisition])
    first, instruments = parts[0], [part.instrument for part in parts]
    if first.comm.size > 1:
        raise ValueError("export the acquisition from a run with one MPI process")
    settings = _settings(first)
    if parts[0] is not acquisition:
        if len(parts) != acquisition.nsub:
            raise ValueError("a CO line's extra sub-band cannot be exported")
        given = acquisition.dict
        keys = "instrument_type", "effective_duration150", "effective_duration220"
        settings.update({key: given.get(key) for key in keys}, filter_bandwidth=None)
        settings.update(MultiBand=True, nf_sub=acquisition.nsub, nf_recon=acquisition.nrec)
    return settings, _pointing(first.sampling), _hardware(instruments)


def _plain(value: Any) -> Any:
    """Numbers and lists in place of NumPy's, with one number for an array that does not vary."""
    array = np.asarray(value)
    return (array.flat[0] if array.ndim and (array == array.flat[0]).all() else array).tolist()


def _settings(acquisition: Any) -> dict:
    instrument, scene = acquisition.instrument, acquisition.scene
    detector, synthbeam, atmosphere = instrument.detector, instrument.synthbeam, scene.atmosphere
    if len(scene) != 12 * scene.nside**2:
        raise ValueError("export the acquisition before its scene is cut to some pixels")
    numbers = {
        "filter_nu": instrument.filter.nu,
        "filter_relative_bandwidth": instrument.FRBW,
        "filter_bandwidth": instrument.filter.bandwidth,
        "detector_nep": detector.nep,
        "detector_fknee": detector.fknee,
        "detector_fslope": detector.fslope,
        "detector_tau": detector.tau,
        "focal_length": -detector.center[0, 2],
        "polarizer": instrument.optics.polarizer,
        "synthbeam_kmax": synthbeam.kmax,
        "synthbeam_fraction": synthbeam.fraction,
        "synthbeam_peak150_fwhm": np.degrees(synthbeam.peak150.fwhm),
        "nside": scene.nside,
        "temperature": scene.temperature,
        "atmosphere_transmission": atmosphere.transmission,
        "period": acquisition.sampling.period,
    }
    for key in ("Temperature", "Emissivity"):
        numbers.update(
            {
                f"{key}Atmosphere{band}": instrument.d.get(f"{key}Atmosphere{band}")
                for band in (150, 220)
            }
        )
    return {key: _plain(value) for key, value in numbers.items()} | {
        "config": instrument.config,
        "kind": scene.kind,
        "absolute": scene.absolute,
        "ripples": bool(instrument.ripples),
        "interp_projection": bool(acquisition.interp_projection),
        "photon_noise": acquisition.photon_noise,
        "effective_duration": _plain(acquisition.effective_duration),
        "psd": acquisition.psd is not None or None,
    }


def _pointing(sampling: Any) -> dict:
    names = "azimuth", "elevation", "pitch", "angle_hwp", "time"
    return {name: np.zeros(len(sampling)) + getattr(sampling, name) for name in names} | {
        "date_obs": json.dumps(sampling.date_obs.utc.iso[0]),
        "latitude": float(sampling.latitude),
        "longitude": float(sampling.longitude),
        "period": sampling.period,
        "fix_az": bool(getattr(sampling, "fix_az", False)),
    }


def _hardware(instruments: list) -> dict:
    first = instruments[0]
    detector, horn = first.detector, first.horn
    by_band = {150 if one.filter.nu < 185e9 else 220: one for one in instruments}
    return {
        "detectors": {
            "centres_m": detector.center[:, :2].tolist(),
            "efficiency": (np.zeros(len(first)) + detector.efficiency).tolist(),
            "grid": ((np.zeros(len(first), int) + detector.quadrant - 1) // 4).tolist(),
            "area_m2": float(detector.area),
        },
        "horns": {
            "count": len(horn),
            "closed": len(horn) - int(np.sum(horn.open)),
            "spacing_m": float(horn.spacing),
            "radius_m": float(horn.radius),
            "angle_deg": float(horn.angle),
        },
        "optics": {
            band: [[name.decode(), *rest] for name, *rest in one.optics.components.tolist()]
            for band, one in by_band.items()
        },
        "beam": _beam(by_band),
        "peaks": _peaks(first) if first.use_file else None,
    }


def _beam(by_band: dict) -> dict:
    beams = {band: one.primary_beam for band, one in by_band.items()}
    beam = next(iter(beams.values()))
    if hasattr(beam, "par"):
        return {
            "shape": "fitted_beam",
            "terms": {band: one.par.tolist() for band, one in beams.items()},
            "solid_angles": {
                band: one.solid_angle * (one.nu / band) ** 2 for band, one in beams.items()
            },
        }
    if hasattr(beam, "parbeam"):
        names = "angles", "frequencies", "values", "solid_angles", "solid_angle_frequencies"
        tables = beam.parth, beam.parfr, beam.parbeam, beam.alpha, beam.xspl
        return {"shape": "multi_freq"} | {
            name: x.tolist() for name, x in zip(names, tables, strict=True)
        }
    gaussian: dict[str, Any] = {"shape": "gaussian"}
    if 150 in beams:
        gaussian["fwhm_150_deg"] = np.degrees(beams[150].fwhm) * beams[150].nu / 150
    if 220 in beams:
        gaussian["sigma_220_rad"] = beams[220].sigma * beams[220].nu / 220
    return gaussian


def _peaks(instrument: Any) -> dict:
    frequencies = np.asarray(instrument.freqs, dtype=float)
    tables = {
        "theta": instrument.thetafits,
        "phi": instrument.phifits,
        "weight": instrument.valfits,
    }
    shape = len(frequencies), -1, instrument.valfits.shape[-1]
    peaks = {name: np.nan_to_num(x).reshape(shape).tolist() for name, x in tables.items()}
    return peaks | {
        "frequencies_ghz": (frequencies / (1e9 if frequencies.min() > 1e6 else 1)).tolist()
    }


def export(acquisition: Any, folder: str | Path, tod: Any = None) -> None:
    """Make `folder`, with settings.dict, hardware.json, pointing.h5 and, if given, tod.h5."""
    settings, pointing, hardware = describe(acquisition)
    folder = Path(folder)
    folder.mkdir(parents=True)
    lines = [
        f"{key} = {value!r}\n" for key, value in (settings | {"hardware": "hardware.json"}).items()
    ]
    (folder / "settings.dict").write_text("".join(lines))
    (folder / "hardware.json").write_text(json.dumps(hardware))
    with h5py.File(folder / "pointing.h5", "w") as file:
        for name, value in pointing.items():
            (file if np.ndim(value) else file.attrs)[name] = value
    if tod is not None:
        with h5py.File(folder / "tod.h5", "w") as file:
            file["tod"] = np.asarray(tod)


def _from_settings(path: str) -> Any:
    from qubic.lib.Instrument.Qacquisition import QubicAcquisition, QubicInstrumentType
    from qubic.lib.Instrument.Qinstrument import QubicInstrument
    from qubic.lib.Qdictionary import qubicDict
    from qubic.lib.Qsamplings import get_pointing
    from qubic.lib.Qscene import QubicScene

    given = qubicDict()
    given.read_from_file(str(Path(path).resolve(strict=True)))
    if given["MultiBand"]:
        return QubicInstrumentType(given, given["nf_sub"], int(np.ravel(given["nf_recon"])[0]))
    return QubicAcquisition(QubicInstrument(given), get_pointing(given), QubicScene(given), given)


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    export(_from_settings(sys.argv[1]), sys.argv[2])
