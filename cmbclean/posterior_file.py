"""A cleaned CMB as FITS."""

from dataclasses import asdict
from os import PathLike

import numpy as np
from astropy.io import fits
from astropy.table import Table

from cmbclean.cleaner import Cleaner
from cmbclean.posterior import Posterior
from qubicml.files.healpix_fits import STOKES_COLUMNS, Column, sky_table, write_tables

VERSION = 1


def write_posterior(
    path: str | PathLike, posterior: Posterior, cleaner: Cleaner, overwrite: bool = False
) -> None:
    """The mean, then its standard deviation, the best fit and the two parts of the variance."""
    mean = np.atleast_2d(posterior.mean)
    columns = [Column(*pair) for pair in zip(STOKES_COLUMNS, mean, strict=False)]
    kinds = {
        "SIGMA": posterior.sigma,
        "BEST_FIT": posterior.best_fit,
        "SIGMA_ALEATORIC": np.sqrt(posterior.aleatoric),
        "SIGMA_EPISTEMIC": np.sqrt(posterior.epistemic),
    }
    for kind, maps in kinds.items():
        rows = zip("IQU", np.atleast_2d(maps), strict=False)
        columns += [Column(f"{kind}_{stokes}", values) for stokes, values in rows]
    tables = [sky_table("CMB", cleaner.nside, cleaner.pixels, columns)]
    tables[0].header.update(FWHM=(cleaner.fwhm_deg, "[deg]"), DRAWS=posterior.draws)
    for number, doubt in enumerate(posterior.doubts):
        tables[0].header[f"DOUBT{number}"] = doubt
    if posterior.spectrum:
        powers = {name.upper(): values for name, values in asdict(posterior.spectrum).items()}
        tables.append(fits.BinTableHDU(Table(powers), name="SPECTRUM"))
    write_tables(path, tables, overwrite, FORMAT="cmbclean posterior", FORMVER=VERSION)
