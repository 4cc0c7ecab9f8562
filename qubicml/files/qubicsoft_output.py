"""What qubicsoft's frequency (FMM) and component (CMM) pipelines save, as an observation."""

import json
import warnings
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any

import h5py
import numpy as np
from numpy.typing import NDArray

from qubicml.data.external import ExternalMap
from qubicml.data.hdf5 import open_hdf5
from qubicml.data.observation import Observation
from qubicml.data.pointing_file import pointing_from_fields, stored_fields
from qubicml.errors import InputError, reading
from qubicml.files.qubicsoft_dict import settings_from_dict
from qubicml.files.qubicsoft_params import noise_of_pipeline
from qubicml.instrument.acquisition import Acquisition
from qubicml.instrument.pointing import Pointing
from qubicml.memory import TIMELINE_BYTES, require_memory
from qubicml.settings import Settings

WHAT = "the output of a qubicsoft pipeline"
# At a weight below this, qubicsoft leaves Planck out of the patch.
LEAST_PLANCK_WEIGHT = 1e-5
# Maps that are compared with FMM's own must be converged to well under a tenth of the noise.
FMM_NOISE_SHARE = 0.002


def import_pipeline(path: str | PathLike, pointing: str | PathLike | None = None) -> Observation:
    """The timelines and Planck's maps of a pipeline's output, with the model that made them.

    `pointing` replaces the `pointings_file` of a run that named one.
    """
    with reading(path, WHAT), open_hdf5(path) as file:
        components = "TOD_qubic" in file
        for name in ("qubic_dict", "parameters", "TOD_qubic" if components else "tod"):
            if name not in file:
                raise InputError(f"not {WHAT}, since it has no {name!r}")
        given, params = (
            json.loads(file[name].attrs["__json__"]) for name in ("qubic_dict", "parameters")
        )
        settings = _settings(given, params, components)
        acquisition = Acquisition(settings, _pointing(params, settings, pointing))
        tod = _timelines(file["TOD_qubic" if components else "tod"], acquisition, given, params)
        observation = Observation.from_timelines(acquisition, tod)
        external = _planck_of_cmm if components else _planck_of_fmm
        if components and np.ptp(file["g"]):
            warnings.warn(
                f"{path}: its detectors' gains were drawn at random, and are left to be fitted",
                stacklevel=2,
            )
        return replace(observation, external=tuple(external(file, acquisition, params)))


def _settings(given: dict[str, Any], params: dict[str, Any], components: bool) -> Settings:
    """The saved dictionary is the one that solved. The simulation's sub-bands are `nsub_in`."""
    qubic, bands = params["QUBIC"], 1 if given["instrument_type"] == "MB" else 2
    maps = bands if components else qubic["nrec"]
    changed = {"nf_sub": qubic["nsub_in"], "nf_recon": maps, "tol": None, "maxiter": None}
    settings = settings_from_dict(given | changed)
    # FMM gives all the sub-bands of a map the same sky, but CMM gives each its own foregrounds.
    varies = components or (qubic["convolution_in"] and maps <= bands)
    return settings.replace(
        instrument={
            "spectrum": "free" if varies else "flat",
            "peak_gaussian": qubic["convolution_in"],
        },
        noise=noise_of_pipeline(qubic["NOISE"], components),
        solver={} if components else {"noise_share": FMM_NOISE_SHARE},
    )


def _pointing(
    params: dict[str, Any], settings: Settings, given: str | PathLike | None
) -> Pointing | None:
    """None for a scan that the settings give. Of a file, FMM drops the pitch and the period."""
    named = params["QUBIC"].get("POINTINGS", {}).get("pointings_file")
    if named is None:
        if given:
            raise InputError("its scan came from its settings, so it takes no pointing file")
        if settings.scan.seed is None and settings.scan.kind != "sweep":
            raise InputError("its scan was drawn without a seed, and is not saved")
        return None
    if not given and not Path(named).is_file():
        raise InputError(f"its scan is in {named}, which is not here: give it with --pointing")
    fields = stored_fields(given or named) | {"pitch": 0.0, "period": 1.0}
    return pointing_from_fields(fields, settings)


def _timelines(
    stored: h5py.Dataset, acquisition: Acquisition, given: dict[str, Any], params: dict[str, Any]
) -> NDArray:
    """With NaN for the detectors of the other MPI ranks, which the pipelines do not save."""
    planes, detectors, samples = acquisition.tod_shape
    require_memory(planes * detectors * samples * TIMELINE_BYTES, "use a larger machine")
    ranks = given.get("nprocs_instrument") or 1
    saved = -(-detectors // ranks)
    size, sky = planes * saved * samples, acquisition.sky_space
    planck = max(sky.bands or 1, 2) * 36 * sky.nside**2 * params["PLANCK"].get("external_data", 0)
    if stored.shape != (size + planck,):
        raise InputError(
            f"its timelines have shape {stored.shape}, but its settings give {size + planck} values"
        )
    if ranks > 1:
        warnings.warn(
            f"{stored.file.filename}: a run on {ranks} MPI ranks saves the timelines of only the "
            f"first {saved} of the {detectors} detectors, so the others are flagged",
            stacklevel=3,
        )
    tod = np.full(acquisition.tod_shape, np.nan)
    tod[:, :saved] = stored[:size].reshape(planes, saved, samples)
    return tod


def _planck_of_fmm(
    file: h5py.File, acquisition: Acquisition, params: dict[str, Any]
) -> list[ExternalMap]:
    """Each is the sky of one of QUBIC's maps, with the noise of Planck at 143 or 217 GHz.

    FMM averages the simulated sub-bands in runs of `nsub_out`/`nrec`. Each of those holds the mean
    foregrounds of its own run of `nsub_in`/`nrec`. The two differ if those numbers do.
    """
    if not params["PLANCK"]["external_data"]:
        return []
    truth, widths = file["maps_in_convolved"][()], file["fwhm_in"][()]
    skies = file["tod"][-truth.size :].reshape(truth.shape)
    frequencies, run = acquisition.instrument.frequencies, params["QUBIC"]["nsub_out"] // len(skies)
    map_of = np.arange(len(frequencies)) * len(skies) // len(frequencies)
    external = []
    for number, (sky, true) in enumerate(zip(skies, truth, strict=True)):
        own = slice(number * run, (number + 1) * run)
        if (weights := (map_of[own, None] == map_of).sum(0)).any():
            fwhm = np.degrees(np.sqrt(np.mean(widths[own] ** 2)))
            sigma = _planck_noise(sky.T - true.T, file["seenpix"][()], params["PLANCK"])
            held = weights > 0
            external.append(ExternalMap(sky.T, sigma, frequencies[held], fwhm, weights[held]))
    return external


def _planck_of_cmm(
    file: h5py.File, acquisition: Acquisition, params: dict[str, Any]
) -> list[ExternalMap]:
    """Each is the plain mean over `nsub_planck` frequencies, under QUBIC's narrowest beam."""
    import healpy

    nside, steps = acquisition.sky_space.nside, params["PLANCK"]["nsub_planck"]
    skies = file["TOD_external"][()].reshape(-1, 12 * nside**2, 3)
    components, external = file["maps_in"][()], []
    for number, sky in enumerate(skies):
        first = params["QUBIC"]["nsub_in"] + number * steps
        own = slice(first, first + steps)
        # The mixing is by component, or by coarse pixel and component.
        mixing, fwhm = file["Atrue"][own].mean(0).T, file["fwhm_in"][own][-1]
        mixing = healpy.ud_grade(mixing, nside) if mixing.ndim == 2 else mixing
        true = (components * mixing.reshape(len(components), -1, 1)).sum(0).T
        true = healpy.smoothing(true, fwhm=fwhm) if fwhm else true
        sigma = _planck_noise(sky.T - true, file["seenpix"][()], params["PLANCK"])
        external.append(ExternalMap(sky.T, sigma, file["nus_in"][own], np.degrees(fwhm)))
    return external


def _planck_noise(noise: NDArray, patch: NDArray, planck: dict[str, Any]) -> NDArray:
    """σ as (IQU, pixel). Its level is not saved, so it is measured on the `noise` that was drawn.

    In the patch the pipelines divide the noise by their weight for Planck. At a weight of zero they
    leave the true sky there, which is then not taken.
    """
    weight, outside = planck["weight_planck"], noise[:, ~patch]
    levels = np.sqrt([np.mean(outside[0] ** 2), *[np.mean(outside[1:] ** 2)] * 2])
    sigma = np.outer(levels * bool(planck["level_noise_planck"]), np.ones(len(patch)))
    sigma[:, patch] = sigma[:, patch] / min(weight, 1) if weight > LEAST_PLANCK_WEIGHT else np.inf
    return sigma
