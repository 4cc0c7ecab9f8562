"""Results in the HDF5 layout of qubicsoft's pipelines, which its `HDF5Dict` and notebooks read."""

import json
from collections.abc import Mapping
from os import PathLike
from pathlib import Path
from typing import Any

import h5py
import numpy as np
from numpy.typing import NDArray

from qubicml.data.hdf5 import creating, open_hdf5
from qubicml.data.observation_file import ObservationFile
from qubicml.errors import InputError, reading
from qubicml.files.maps_reader import read_maps
from qubicml.files.sky_file import opening_fits, read_sky
from qubicml.mapmaking.maps import Maps
from qubicml.settings import RunSettings
from qubicml.spectra.cmb_powers import bb_between
from qubicml.spectra.spectra_file import load_spectra

KIND, VERSION = "results for qubicsoft", 1
COMPONENTS = {"CMB": "CMB", "DUST": "Dust", "SYNCHROTRON": "Synchrotron", "CO": "CO"}
# What a pipeline's output says of its own solve, and not of its simulation.
OF_THEIR_SOLVE = ("duration", "gi", "all_gain")


def export_for_qubicsoft(
    path: str | PathLike,
    result: str | PathLike,
    *,
    like: str | PathLike | None = None,
    truth: str | PathLike | None = None,
    overwrite: bool = False,
) -> None:
    """Write a file of maps or components, or a run's `spectra.safetensors`, as qubicsoft would.

    Args:
        like: the pipeline's output that the timelines came from. Its truth, patch, timelines,
            settings and Planck maps are carried over.
        truth: otherwise, FITS with the true sky of each map as its first tables.
    """
    is_spectra = Path(result).suffix == ".safetensors"
    if bool(like) + bool(truth) + is_spectra > 1:
        raise InputError("maps take their truth from one file, and spectra from none")
    if is_spectra:
        values = _spectra(Path(result))
    else:
        maps = read_maps(result)
        if maps.frame != "galactic":
            raise InputError(f"{result}: qubicsoft's maps are Galactic, not {maps.frame}")
        values = _maps(maps) | _components(result, maps)
        values |= _true_skies(truth, maps) if truth else {}
    if not like:
        with creating(path, KIND, VERSION, overwrite) as file:
            _put(file, values if is_spectra else _with_residuals(values))
        return
    with reading(like, "the output of a qubicsoft pipeline"), open_hdf5(like) as theirs:
        values = _beside_theirs(_with_residuals(values | _their_truth(theirs, values)), theirs)
    with creating(path, KIND, VERSION, overwrite) as file, open_hdf5(like) as theirs:
        for name in theirs.keys() - {*values, *OF_THEIR_SOLVE}:
            theirs.copy(name, file)
        file.attrs.update({x: theirs.attrs[x] for x in theirs.attrs if x.endswith("_beta")})
        _put(file, values)


def _put(file: h5py.File, values: Mapping[str, Any]) -> None:
    """A number is an attribute, a dict is JSON on a group, and all else is a dataset."""
    for name, value in values.items():
        if isinstance(value, dict):
            file.create_group(name).attrs["__json__"] = json.dumps(value)
        elif np.ndim(value):
            file.create_dataset(name, data=value, compression="gzip")
        else:
            file.attrs[name] = value


def _maps(maps: Maps) -> dict[str, Any]:
    """Skies are (map, pixel, IQU), with zero where there is no solution. Widths are in radians."""
    import healpy

    def theirs(values: NDArray) -> NDArray:
        known = np.where(maps.whole_sky(maps.solved_seen, False)[:, None], values, 0)
        return np.pad(known, [(0, 0), (0, 3 - known.shape[1]), (0, 0)]).mT

    patch, run = maps.patch.all(0), RunSettings()
    middle = np.mean(healpy.pix2vec(maps.nside, np.flatnonzero(patch)), 1)
    spectrum = {"lmin": run.ell_min, "lmax": 2 * maps.nside - 1, "dl": run.bin_width}
    return {
        "maps": theirs(maps.sky),
        "maps_sigma": theirs(maps.sigma),
        "nus": maps.frequencies,
        "fwhm_rec": np.radians([band.fwhm_deg for band in maps.bands]),
        "coverage": maps.coverage[0],
        "seenpix": patch,
        "center": np.ravel(healpy.vec2ang(middle, lonlat=True)),
        "convergence": np.zeros(0),
        "parameters": {"SKY": {"nside": maps.nside}, "Spectrum": spectrum},
    }


def _components(path: str | PathLike, maps: Maps) -> dict[str, Any]:
    """What CMM's output has beyond FMM's; nothing for maps of bands."""
    with opening_fits(path, "components") as file:
        if "MIXING" not in file:
            return {}
        names = [COMPONENTS[table.name] for table in file[1 : 1 + len(maps.bands)]]
        header, mixing = file[1].header, file["MIXING"].data.astype(float)
        indices = [header[key] for key in ("BETA_D", "BETA_S") if key in header]
        values = {
            "comps_name": np.array(names, h5py.string_dtype()),
            "beta": [indices],
            "A": mixing[0],
            "nus_out": file["CHANNELS"].data.astype(float),
        }
        if "COARSE_PIXELS" in file:
            values |= {"A": mixing.swapaxes(0, 1), "A_pixels": file["COARSE_PIXELS"].data}
        if "DETECTOR_GAINS" in file:
            values["gi"] = file["DETECTOR_GAINS"].data.T.astype(float)
        return values


def _true_skies(path: str | PathLike, maps: Maps) -> dict[str, Any]:
    skies = np.array([read_sky(path, maps.nside, band=n).T for n in range(len(maps.bands))])
    return {"maps_in": skies, "maps_in_convolved": skies}


def _their_truth(theirs: h5py.File, ours: Mapping[str, Any]) -> dict[str, Any]:
    def described(values: Any, skies: Any) -> str:
        names = [x.decode() if type(x) is bytes else x for x in values.get("comps_name", [])]
        return f"{', '.join(names) or f'{len(skies)} bands'} in {skies.shape[1]} pixels"

    truth = theirs["maps_in_convolved"][()]
    if (held := described(theirs, truth)) != (given := described(ours, ours["maps"])):
        raise InputError(f"it holds {held}, and the result holds {given}")
    parameters = json.loads(theirs["parameters"].attrs["__json__"])
    return {"maps_in_convolved": truth, "seenpix": theirs["seenpix"][()], "parameters": parameters}


def _with_residuals(values: dict[str, Any]) -> dict[str, Any]:
    """With zeros off the patch. FMM's residual is the map less the truth; CMM's is the reverse."""
    patch = values["seenpix"][:, None]
    values = values | {"maps": values["maps"] * patch, "fsky": patch.mean()}
    if "maps_in_convolved" in values:
        sign = -1 if "comps_name" in values else 1
        values["maps_noise"] = sign * (values["maps"] - values["maps_in_convolved"]) * patch
    return values


def _beside_theirs(values: dict[str, Any], theirs: h5py.File) -> dict[str, Any]:
    """FMM lists Planck's bands after QUBIC's maps."""
    count, names = len(values["maps"]), ("maps", "maps_noise", "nus", "fwhm_rec")
    if "comps_name" in values:
        return values
    return values | {x: np.concatenate([values[x], theirs[x][count:]]) for x in names}


def _spectra(path: Path) -> dict[str, Any]:
    """BB between a run's maps and external bands. It has no noise bias, so `Nls` is zero."""
    powers, folder = load_spectra(path).powers, path.parent
    with reading(folder / "run.json", "a run's record"):
        run = RunSettings(**json.loads((folder / "run.json").read_text("utf-8"))["settings"]["run"])
    first = run.observations[0] if run.observations else folder / "observation.h5"
    shares, fields = ObservationFile(first).acquisition(0, 1).sub_band_shares, powers.fields

    def by_band(channels: NDArray) -> NDArray:
        return np.concatenate([shares @ channels[: shares.shape[1]], channels[shares.shape[1] :]])

    bands, maps = by_band(fields.mixing), _maps(read_maps(folder / "maps.fits"))
    spectra = [[bb_between(powers, left, right) for right in bands] for left in bands]
    values = np.array([[x.value for x in row] for row in spectra])
    maps["parameters"]["Spectrum"] |= {"lmin": run.ell_min, "dl": run.bin_width}
    return {
        "nus": by_band(fields.bandpasses @ fields.frequencies).round(),
        "ell": spectra[0][0].ell,
        "Dls": values,
        "Nls": np.zeros_like(values),
        "Dls_sigma": [[x.sigma for x in row] for row in spectra],
        "delta_ell": run.bin_width,
        "fsky": maps["seenpix"].mean(),
        "parameters": maps["parameters"] | {"QUBIC": {"nrec": len(shares)}},
    }
