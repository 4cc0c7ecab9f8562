"""qubicsoft's calibration files, read in place of the built-in hardware."""

from collections.abc import Callable
from configparser import ConfigParser, Error as ConfigError
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from qubicml.errors import InputError, reading
from qubicml.instrument import hardware as parts
from qubicml.instrument.beams import Beam, FittedBeam, GaussianBeam, TabulatedBeam
from qubicml.instrument.hardware import Component, Detectors, Hardware, Horns, MeasuredPeaks
from qubicml.settings import Settings

Part = TypeVar("Part")

# CC stands for the configuration, FFF for the band and X for the beam's version.
USUAL_NAMES = {
    "detectors": "CalQubic_DetArray_v4_CC.fits",
    "horns": "CalQubic_HornArray_CC.fits",
    "optics": "CalQubic_Optics_v3_CC_FFF.txt",
    "beam": "CalQubic_PrimBeam_vX.fits",
}
BEAM_VERSIONS = {"gaussian": "2", "fitted_beam": "3", "multi_freq": "4"}


def load_hardware(settings: Settings) -> Hardware:
    """The built-in hardware, with whatever the calibration settings replace."""
    files, config = settings.calibration, settings.instrument.config
    folder = files.folder or Path()
    if files.hardware:
        with reading(folder / files.hardware, "exported hardware"):
            return Hardware.model_validate_json((folder / files.hardware).read_bytes())

    def load(
        part: str, read: Callable[[Path], Part], built_in: Part | None, band: int = 150
    ) -> Part:
        name = getattr(files, part)
        if built_in is not None and not (name or files.folder):
            return built_in
        name = (name or USUAL_NAMES[part]).replace("_CC", f"_{config}").replace("_FFF", f"_{band}")
        path = folder / name.replace("_vX", f"_v{BEAM_VERSIONS[files.beam_shape]}")
        if not (files.folder or path.exists()):
            raise InputError(f"{path} is not built in: give its folder with --calibration")
        with reading(path, f"qubicsoft's {part} file"):
            return read(path)

    gaussian: Beam | None = GaussianBeam() if files.beam_shape == "gaussian" else None
    detectors = load("detectors", _read_detectors, parts.built_in_detectors(config))
    return Hardware(
        detectors=detectors.doubled() if settings.instrument.grids == 2 else detectors,
        horns=load("horns", _read_horns, parts.built_in_horns(config)),
        optics={
            band: load("optics", _read_optics, parts.built_in_optics(config, band), band)
            for band in settings.instrument.bands_ghz
        },
        beam=load("beam", _read_beam, gaussian),
        peaks=load("peaks", _read_peaks, None, settings.instrument.bands_ghz[0])
        if files.peaks
        else None,
    )


def _tables(path: Path) -> list[tuple[Any, Any]]:
    from astropy.io import fits

    with fits.open(path, memmap=False) as extensions:
        return [(extension.header, extension.data) for extension in extensions]


def _read_detectors(path: Path) -> Detectors:
    (header, _), *arrays = _tables(path)
    _, corners, removed, ordering, _, efficiency = (data for _, data in arrays)
    present = removed == 0
    order = np.argsort(ordering[present])
    x, y = np.moveaxis(corners[present][order], -1, 0)
    if header["FRAME"] == "ONAFP":  # a quarter turn from the instrument's frame
        x, y = y, -x
    return Detectors(
        centres_m=list(zip(x.mean(-1), y.mean(-1), strict=True)),
        efficiency=efficiency[present][order].tolist(),
        grid=[0] * len(order),
        area_m2=abs(x[0] @ np.roll(y[0], 1) - y[0] @ np.roll(x[0], 1)) / 2,
    )


def _read_horns(path: Path) -> Horns:
    _, (header, _), (_, removed) = _tables(path)
    return Horns(
        count=int((removed == 0).sum()),
        spacing_m=header["SPACING"],
        radius_m=header["RADIUS"],
        angle_deg=header["ANGLE"],
    )


def _read_optics(path: Path) -> list[Component]:
    parser = ConfigParser(inline_comment_prefixes="#", interpolation=None)
    try:
        parser.read_string("\n".join(map(str.strip, path.read_text("utf-8-sig").splitlines())))
        rows = [(name, *map(float, row.split(","))) for name, row in parser.items("components")]
    except ConfigError as error:
        raise ValueError(error) from None
    return [Component(*row) for row in rows]  # type: ignore[arg-type]


def _read_beam(path: Path) -> Beam:
    (header, _), *tables = _tables(path)
    if header["format version"] == "1.0":
        return GaussianBeam(fwhm_150_deg=header["FWHM"])
    if header["format version"] == "2.0":
        return FittedBeam(
            terms={int(keys["FREQ"]): data.tolist() for keys, data in tables},
            solid_angles={int(keys["FREQ"]): keys["OMEGA"] for keys, _ in tables},
        )
    names = "angles", "frequencies", "values", "solid_angles", "solid_angle_frequencies"
    return TabulatedBeam(
        **{name: data.tolist() for name, (_, data) in zip(names, tables, strict=True)}
    )


def _read_peaks(path: Path) -> MeasuredPeaks:
    *arrays, frequencies = (data for _, data in _tables(path))
    peaks = np.reshape(arrays, (3, len(frequencies), -1, arrays[0].shape[-1]))
    theta, phi, weight = np.where(np.isfinite(peaks).all(0), peaks, 0).tolist()
    in_ghz = frequencies / 1e9 if frequencies.min() > 1e6 else frequencies
    return MeasuredPeaks(frequencies_ghz=in_ghz.tolist(), theta=theta, phi=phi, weight=weight)
