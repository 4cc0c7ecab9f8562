"""Measured beams as FITS: their peaks in qubicsoft's form, and the detectors' maps."""

from os import PathLike

from astropy.io import fits

from qubicml.files.healpix_fits import write_tables
from qubicml.settings import CalibrationSettings
from qubicml.sources.beam_maps import BeamMaps

VERSION = 1


def write_peaks(path: str | PathLike, beams: BeamMaps, overwrite: bool = False) -> None:
    """The file that `calibration.peaks` reads, for its default `peaks_nside`."""
    theta, phi, weight = beams.peaks
    weight = weight * (CalibrationSettings().peaks_nside / beams.nside) ** 2
    arrays = {"PHI": phi, "WEIGHT": weight, "FREQ": beams.frequencies_ghz}
    images = [fits.ImageHDU(values, name=name) for name, values in arrays.items()]
    write_tables(path, images, overwrite, theta, FORMAT="qubicml peaks", FORMVER=VERSION)


def write_beam_maps(path: str | PathLike, beams: BeamMaps, overwrite: bool = False) -> None:
    """Each detector's map of its own beam, and its fitted peaks, as FITS."""
    arrays = {"GRID": beams.grid, "CHANGES": beams.changes, "ERRORS": beams.errors}
    images = [fits.ImageHDU(values, name=name) for name, values in arrays.items()]
    write_tables(path, images, overwrite, beams.maps, FORMAT="qubicml beam maps", FORMVER=VERSION)
