"""The opacity of the air above the site."""

import numpy as np
from numpy.typing import NDArray

from qubicml.instrument.bands import SubBand

# A fit from 130 to 250 GHz to the `am` model, for 1 mm of water at 550 hPa and 280 K: the line's
# frequency, height and half width, and the continuum's terms in ν² and ν⁴ at that frequency.
LINE_GHZ, LINE_HEIGHT, LINE_WIDTH_GHZ = 183.31, 1.5624, 1.7328
CONTINUUM = 0.01729, 0.0024
POINTS = 32  # across a sub-band


def water_opacity(frequency_ghz: NDArray) -> NDArray:
    """τ toward the zenith, for each mm of precipitable water vapour."""
    squared = np.square(frequency_ghz / LINE_GHZ)
    line = sum(1 / (1 + ((frequency_ghz + x) / LINE_WIDTH_GHZ) ** 2) for x in (-LINE_GHZ, LINE_GHZ))
    return squared * (LINE_HEIGHT * line + CONTINUUM[0] + CONTINUUM[1] * squared)


def sub_band_opacities(sub_bands: list[SubBand]) -> NDArray:
    """The mean of `water_opacity` over each."""
    across = (np.arange(POINTS) + 0.5) / POINTS - 0.5
    return np.array([water_opacity(x.frequency + x.width * across).mean() for x in sub_bands])
