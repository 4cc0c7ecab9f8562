"""The channels' Gaussian beams, as sums of a few modes about one that they are referred to."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from qubicml.instrument.beams import FWHM_PER_SIGMA

SKY_POWER = 2500  # the CMB's D_ℓ in I, roughly, in µK²
# The modes that are left out may add this to χ² in each pixel.
NEGLECTED = 0.005
# Detail that the peaks have all but erased is sharpened for a finer channel by at most this. More
# would give it weights that the preconditioner does not know of.
SHARPEST_DETAIL = 3.0


class Beams:
    """b_ℓ of each channel over that of the components is 1 + Σ_mode share · filter.

    The components have the RMS width of the sub-bands' peaks. A `strength` multiplies the squares
    of the peaks' widths: it is one for a real sky, and zero for a simulation without beams.

    Args:
        peaks_deg, external_deg: the FWHM of each sub-band and of each external map.
        weights: of each channel in a pixel, which say how many modes are needed.
        strengths: those that are to be served.
        sharpest: the most that a channel's b_ℓ may be over that of the components.
    """

    def __init__(
        self,
        peaks_deg: NDArray,
        external_deg: Sequence[float],
        weights: NDArray,
        nside: int,
        strengths: Sequence[float],
        sharpest: float = np.inf,
    ) -> None:
        self._sharpest = sharpest
        self.reference_deg = float(np.sqrt(np.square(peaks_deg).mean()))
        self._scaled = np.r_[np.square(peaks_deg), np.zeros(len(external_deg))]
        self._scaled -= self.reference_deg**2
        self._fixed = np.r_[np.zeros(len(peaks_deg)), np.square(external_deg)]
        ell = np.arange(3 * nside)
        self._decay = ell * (ell + 1) * (np.radians(1) / FWHM_PER_SIGMA) ** 2 / 2
        # Structure that the peaks erase need not be followed, as if it were sharpened again.
        self._sky = np.sqrt(SKY_POWER / (ell + 1)) * np.exp(-self._decay * self.reference_deg**2)
        rows = np.concatenate([self._changes(x) * np.sqrt(weights)[:, None] for x in strengths])
        mixtures, sizes, self._modes = np.linalg.svd(rows * self._sky, full_matrices=False)
        count = np.count_nonzero(np.cumsum(sizes[::-1] ** 2) > NEGLECTED * len(strengths))
        self._modes = self._modes[:count]
        filters = mixtures[:, :count].T @ rows / sizes[:count, None]
        self._sizes = np.abs(filters).max(1, initial=0)
        #: (mode, ℓ), each with a greatest size of one.
        self.filters = filters / self._sizes[:, None]

    def _changes(self, strength: float) -> NDArray:
        logs = -np.outer(self._fixed + strength * self._scaled, self._decay)
        return np.expm1(np.minimum(logs, np.log(self._sharpest)))

    def shares(self, strength: float) -> NDArray:
        """(channel, 1 + mode): one for the components themselves, and the share of each filter."""
        shares = (self._changes(strength) * self._sky) @ self._modes.T * self._sizes
        return np.c_[np.ones(len(shares)), shares]

    def fwhm_deg(self, strength: float) -> float:
        """That of the components."""
        return self.reference_deg * max(strength, 0) ** 0.5
