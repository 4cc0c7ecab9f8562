"""How the bands are cut into sub-bands, and which sub-bands feed each map."""

from dataclasses import dataclass

import numpy as np

from qubicml.settings import InstrumentSettings


@dataclass(frozen=True)
class SubBand:
    """A stretch of one band that is modelled at a single frequency. All in GHz."""

    band: int
    frequency: float
    width: float

    @property
    def edges(self) -> tuple[float, float]:
        return self.frequency - self.width / 2, self.frequency + self.width / 2


def cut_bands(settings: InstrumentSettings) -> list[SubBand]:
    """Log-spaced edges across ν(1 ± Δ/2), with each sub-band at the mid-point of its own."""
    bands, relative = settings.bands_ghz, settings.relative_bandwidth
    if settings.type == "single":
        return [SubBand(bands[0], settings.frequency_ghz, relative * settings.frequency_ghz)]
    edges = np.geomspace(1 - relative / 2, 1 + relative / 2, settings.sub_bands // len(bands) + 1)
    return [
        SubBand(band, float(band * (low + high) / 2), float(band * (high - low)))
        for band in bands
        for low, high in zip(edges[:-1], edges[1:], strict=True)
    ]
