"""How the bands are cut into sub-bands, and which sub-bands feed each map."""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from qubicml.settings import InstrumentSettings
from qubicml.units import to_cmb


@dataclass(frozen=True)
class SubBand:
    """A stretch of one band that is modelled at a single frequency. All in GHz."""

    band: int
    frequency: float
    width: float

    @property
    def edges(self) -> tuple[float, float]:
        return self.frequency - self.width / 2, self.frequency + self.width / 2


@dataclass(frozen=True)
class MapBand:
    """What one map holds: the mean of its sub-bands' skies, weighted by the response to each."""

    frequency_ghz: float
    low_ghz: float
    high_ghz: float
    fwhm_deg: float
    #: From µK_CMB, for a source whose spectrum is flat in the other unit.
    to_mjy_sr: float
    to_uk_rj: float

    @classmethod
    def of(cls, sub_bands: list[SubBand], fwhm: NDArray, shares: NDArray) -> "MapBand":
        frequencies = np.array([sub_band.frequency for sub_band in sub_bands])
        edges = np.array([sub_band.edges for sub_band in sub_bands])[shares > 0]
        return cls(
            frequency_ghz=float(shares @ frequencies),
            low_ghz=float(edges.min()),
            high_ghz=float(edges.max()),
            fwhm_deg=float(np.degrees(np.sqrt(shares @ fwhm**2))),
            to_mjy_sr=float(1 / (shares * to_cmb("MJy/sr", frequencies)).sum()),
            to_uk_rj=float(1 / (shares * to_cmb("uK_RJ", frequencies)).sum()),
        )


def cut_bands(settings: InstrumentSettings) -> list[SubBand]:
    """Log-spaced edges across ν(1 ± Δ/2), with each sub-band at the mid-point of its own."""
    bands, relative = settings.bands_ghz, settings.relative_bandwidth
    if settings.type == "single":
        width = settings.bandwidth_ghz or relative * settings.frequency_ghz
        return [SubBand(bands[0], settings.frequency_ghz, width)]
    edges = np.geomspace(1 - relative / 2, 1 + relative / 2, settings.sub_bands // len(bands) + 1)
    return [
        SubBand(band, float(band * (low + high) / 2), float(band * (high - low)))
        for band in bands
        for low, high in pairwise(edges)
    ]
