"""The errors of calibrated maps as FITS: one HEALPix table for each band."""

from os import PathLike

from qubicml.files.healpix_fits import Column, sky_table, write_tables
from qubicml.fitting.propagation import MapErrors

VERSION = 1


def write_errors(path: str | PathLike, errors: MapErrors, overwrite: bool = False) -> None:
    """Columns of σ such as TOTAL_I, NOISE_Q, CALIBRATION_U and, for each parameter, TAU_I."""
    kinds = {"total": errors.total, "noise": errors.noise, "calibration": errors.calibration}
    kinds |= errors.budget
    maps, tables = errors.maps, []
    for band, about in enumerate(maps.bands):
        columns = [
            Column(f"{name.upper()}_{stokes}", values[maps.pixels])
            for name, sigma in kinds.items()
            for stokes, values in zip("IQU", sigma[band], strict=False)
        ]
        tables.append(sky_table(f"BAND{band}", maps.nside, maps.pixels, columns))
        tables[-1].header["FREQ"] = about.frequency_ghz
    left_open = dict.fromkeys(name for one in errors.fit.degeneracies for name in one.names)
    write_tables(
        path,
        tables,
        overwrite,
        FORMAT="qubicml errors",
        FORMVER=VERSION,
        LEFTOPEN=",".join(left_open),
    )
