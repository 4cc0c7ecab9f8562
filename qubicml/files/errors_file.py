"""The errors of calibrated maps as FITS: one HEALPix table for each band."""

from os import PathLike

import numpy as np
from astropy.io import fits

from qubicml.files.atomic import replacing
from qubicml.fitting.propagation import MapErrors
from qubicml.units import UNSEEN

VERSION = 1


def write_errors(path: str | PathLike, errors: MapErrors, overwrite: bool = False) -> None:
    """Columns of σ such as TOTAL_I, NOISE_Q, CALIBRATION_U and, for each parameter, TAU_I."""
    kinds = {"total": errors.total, "noise": errors.noise, "calibration": errors.calibration}
    kinds |= errors.budget
    file = fits.HDUList([fits.PrimaryHDU()])
    file[0].header.update(FORMAT="qubicml errors", FORMVER=VERSION)
    left_open = dict.fromkeys(name for one in errors.fit.degeneracies for name in one.names)
    file[0].header["LEFTOPEN"] = ",".join(left_open)
    for band, about in enumerate(errors.maps.bands):
        columns = [
            fits.Column(f"{name.upper()}_{stokes}", "E", "uK_CMB", array=values.astype(np.float32))
            for name, sigma in kinds.items()
            for stokes, values in zip("IQU", sigma[band], strict=False)
        ]
        table = fits.BinTableHDU.from_columns(columns, name=f"BAND{band}")
        table.header.update(PIXTYPE="HEALPIX", ORDERING="RING", COORDSYS="G", BAD_DATA=UNSEEN)
        table.header.update(NSIDE=errors.maps.nside, INDXSCHM="IMPLICIT", FREQ=about.frequency_ghz)
        file.append(table)
    with replacing(path, overwrite) as temporary:
        file.writeto(temporary)
