"""Whole skies to observe."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from operators.core.harmonics import Harmonics
from operators.core.spaces import SkySpace
from qubicml.memory import require_room_for_skies
from qubicml.sky.cmb import cmb_spectra
from qubicml.sky.fields import gaussian_sky
from qubicml.sky.foregrounds import built_in_foregrounds, pysm_foregrounds


def simulate_sky(
    nside: int,
    frequencies: Any = 150.0,
    r: float = 0.0,
    foregrounds: bool | str | Sequence[str] = True,
    seed: Any = None,
    dust_index_scatter: float = 0,
    bandwidths: Any = None,
) -> NDArray:
    """CMB and foregrounds in µK_CMB, Galactic and RING, with no beam: (frequency, IQU, pixel).

    `frequencies` are in GHz; a single number gives (IQU, pixel). `foregrounds` is True for the
    built-in dust and synchrotron, False for none, or names of PySM presets. `dust_index_scatter`
    is the spread of the built-in dust's spectral index across the sky. PySM's CO lines need
    `bandwidths`, in GHz: one, or one for each frequency.
    """
    every = np.atleast_1d(np.asarray(frequencies, dtype=float))
    if not ((every >= 1) & (every <= 3000)).all():
        raise ValueError(f"frequencies are in GHz, from 1 to 3000, not {frequencies}")
    if bandwidths is not None and not np.all((np.asarray(bandwidths) >= 0) & (bandwidths < every)):
        raise ValueError(f"bandwidths are in GHz, and below their frequencies, not {bandwidths}")
    require_room_for_skies(nside, len(every))
    harmonics = Harmonics(SkySpace(nside))
    for_cmb, for_galaxy = np.random.default_rng(seed).spawn(2)
    sky = np.tile(
        gaussian_sky(harmonics, cmb_spectra(harmonics.lmax, r), for_cmb), (len(every), 1, 1)
    )
    if foregrounds is True:
        sky += built_in_foregrounds(harmonics, every, for_galaxy, dust_index_scatter)
    elif foregrounds:
        presets = [foregrounds] if isinstance(foregrounds, str) else foregrounds
        sky += pysm_foregrounds(presets, nside, every, bandwidths)
    return sky if np.ndim(frequencies) else sky[0]
