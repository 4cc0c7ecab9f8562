"""The forward chains that start from the sub-bands' skies, and from the components."""

import numpy as np
from numpy.typing import NDArray

from operators.core.base import Operator
from operators.core.spaces import SkySpace
from operators.instrument.continuous_sky import ContinuousSky
from operators.instrument.regrouping import SubBands
from operators.instrument.scalings import Scaling
from qubicml.components.model import PIVOT_GHZ, SkyComponents
from qubicml.components.spectra import require_separable
from qubicml.instrument.acquisition import Acquisition
from qubicml.instrument.beams import FWHM_PER_SIGMA
from qubicml.instrument.sky_model import ELL, basis_of_fields, dust_power, sky_power

#: The power expected of each foreground within a pixel, over the dust's, in their own units.
POWERS = {"dust": 1.0, "synchrotron": 0.01, "co": 1000.0}


def _from_grid(acquisition: Acquisition, gains: NDArray | None) -> Operator:
    chain = acquisition.operator()["U":]
    return chain if gains is None else Scaling(chain.output_space, gains[..., None]) @ chain


def _onto_grid(chain: Operator, acquisition: Acquisition, maps: SkySpace, powers: list) -> Operator:
    if not acquisition.settings.sky.continuous:
        return chain
    basis, table = (
        basis_of_fields(acquisition.instrument, maps, np.array(powers)),
        acquisition.table,
    )
    return chain @ ContinuousSky(basis, table.pixels, table.taps > 1)


def sub_band_chain(acquisition: Acquisition, gains: NDArray | None = None) -> Operator:
    """H from the sub-bands' skies at the nside of their detail.

    `gains` multiply each (focal plane, detector).
    """
    skies = acquisition.sub_band_space.replace(nside=acquisition.instrument.detail_nside)
    powers = [sky_power(x) for x in acquisition.instrument.frequencies]
    return _onto_grid(_from_grid(acquisition, gains), acquisition, skies, powers)


def component_chain(
    model: SkyComponents, acquisition: Acquisition, gains: NDArray | None = None
) -> Operator:
    """H from the components, with the spectra that the fit starts from and no beams."""
    instrument, count = acquisition.instrument, len(model.components)
    mixing = require_separable(model, instrument.sub_bands)
    spread = SubBands(acquisition.sub_band_space.replace(bands=count), mixing)
    variance = np.square(instrument.peak_fwhm(instrument.frequencies) / FWHM_PER_SIGMA).mean()
    dust = dust_power(PIVOT_GHZ)
    powers = [
        (POWERS[name] * dust if name in POWERS else sky_power(PIVOT_GHZ) - dust)
        * np.exp(-variance * ELL**2)
        for name in model.components
    ]
    maps = acquisition.sky_space.replace(bands=count)
    return _onto_grid(_from_grid(acquisition, gains) @ spread, acquisition, maps, powers)
