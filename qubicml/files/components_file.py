"""Components as FITS: a file of maps with a table for each, and what was fitted with them."""

from os import PathLike

import numpy as np
from astropy.io import fits

from qubicml.components.result import Components
from qubicml.files.healpix_fits import Column
from qubicml.files.maps_file import band_table, write_bands

#: Each parameter's key in the header, its component, and its comment.
KEYS = {
    "beta_dust": ("BETA_D", "dust", "the dust's spectral index"),
    "temperature_dust": ("TEMP_D", "dust", "[K] the dust's temperature"),
    "beta_synchrotron": ("BETA_S", "synchrotron", "the synchrotron's spectral index"),
}
CO_UNIT = "mK_RJ km/s"


def write_components(path: str | PathLike, result: Components, overwrite: bool = False) -> None:
    """docs/formats.md describes the file, which `read_maps` reads."""
    tables = [
        band_table(result, number, [] if number else _varying(result))
        for number in range(len(result.names))
    ]
    for name, table in zip(result.names, tables, strict=True):
        table.name = name.upper()
        for column in table.columns if name == "co" else []:
            column.unit = column.unit and column.unit.replace("uK_CMB", f"({CO_UNIT})")
    first = tables[0].header
    for name, (key, component, comment) in KEYS.items():
        if component in result.names:
            value, error = result.parameter(name)
            first[key], first[f"{key}_E"] = (value, comment), (error, "its error; 0 if held fixed")
    first["FITTED"], first["UNDETERM"] = ",".join(result.fitted), ",".join(result.undetermined)
    for number, external in enumerate(result.external):
        first[f"EXTFRQ{number}"] = external.frequency_ghz, "[GHz] an external map"
        first[f"EXTCHI{number}"] = external.chi_squared, "its chi-squared for each value"
    images = {"MIXING": result.mixing, "CHANNELS": result.channel_frequencies}
    images |= {name.upper(): np.array([x.values, x.errors]) for name, x in result.fitted.items()}
    if result.fitted:
        images["COVARIANCE"] = result.fitted_covariance
    if result.gains is not None:
        images["DETECTOR_GAINS"] = result.gains
    if result.model.index_nside:
        images["COARSE_PIXELS"] = result.coarse_pixels
    more = [fits.ImageHDU(values, name=name) for name, values in images.items()]
    write_bands(path, result, tables, overwrite, more)


def _varying(result: Components) -> list[Column]:
    """Maps of the indices that vary on coarse pixels, and of their errors."""
    columns = []
    for name, estimate in result.fitted.items():
        if result.model.index_nside and name.startswith("beta"):
            key, places = KEYS[name][0], result.regions_seen
            columns += [Column(key, estimate.values[places], "")]
            columns += [Column(f"SIGMA_{key}", estimate.errors[places], "")]
    return columns
