"""An observation's timelines, reduced in one reading to what a page can show of them."""

from itertools import pairwise

import numpy as np
from numpy.typing import NDArray
from scipy.signal import periodogram

from qubicml.data.chunk import Chunk
from qubicml.data.member import Member

TIME_BINS, FREQUENCY_BINS, TRACK_SAMPLES = 700, 40, 3000
SHORTEST_SCAN = 16
DETECTORS_AT_ONCE = 64


class Overview:
    """Arrays start with (focal plane, detector). `add` each of the observation's chunks to it.

    `ranges` has the least and the greatest value in each bin of time, and `spectra` the power in
    each bin of frequency. Both are for the timelines "as they came" and "cleaned"; the spectrum of
    the cleaned ones is of what the map leaves.
    """

    def __init__(self, member: Member) -> None:
        self.member, self.acquisition = member, member.acquisition(0, 1)
        shape, samples = member.tod_shape[:2], member.samples
        self.period, self.bins = self.acquisition.pointing.period, min(TIME_BINS, samples)
        self.edges = np.geomspace(0.99 / samples, 0.501, FREQUENCY_BINS + 1) / self.period
        kinds = "as they came", "cleaned"
        self.ranges = {kind: np.full((*shape, self.bins, 2), np.nan) for kind in kinds}
        self._power = {kind: np.zeros((*shape, FREQUENCY_BINS)) for kind in kinds}
        self._modes = {kind: np.zeros((*shape, FREQUENCY_BINS)) for kind in kinds}
        self._frequencies = np.zeros((2, FREQUENCY_BINS))  # their sum, and their count
        self.usable, self.kept = np.zeros((2, *shape), int)
        #: For some samples: the number, azimuth, elevation, plate angle and Galactic direction.
        self.track = np.zeros((0, 7))
        self.absent = self.interpolated = 0

    def add(self, chunk: Chunk, signal: NDArray | float) -> None:
        """`signal` is the map's timelines, or zero if there is no map."""
        (first, start, stop), shape = chunk.span, chunk.tod_shape
        own, numbers = np.s_[..., start - first :], np.arange(start, stop)
        usable = chunk.samples.usable()
        usable, kept = np.broadcast_to(True if usable is None else usable, shape), chunk.whole_mask
        came, cleaned = chunk.samples.timelines(), chunk.read().numpy().reshape(shape)
        pointing = chunk.geometry.bare().pointing.part(start - first, stop - first)
        scans = [slice(*pair) for pair in pairwise([*pointing.scan_starts, len(pointing)])]
        parts = {"as they came": (came, came, usable), "cleaned": (cleaned, cleaned - signal, kept)}
        for kind, (values, noise, valid) in parts.items():
            self._add_ranges(self.ranges[kind], np.where(valid, values, np.nan)[own], numbers)
            for scan in (scan for scan in scans if scan.stop - scan.start >= SHORTEST_SCAN):
                self._add_power(kind, noise[own][..., scan], valid[own][..., scan])
        self.usable += np.count_nonzero(usable[own], -1)
        self.kept += np.count_nonzero(kept[own], -1)
        angles = pointing.azimuth, pointing.elevation, pointing.angle_hwp
        track = np.column_stack([numbers, *angles, pointing.galactic_to_instrument[:, 2]])
        self.track = np.r_[self.track, track[:: -(-self.member.samples // TRACK_SAMPLES)]]
        self.absent += len(pointing) - len(pointing.recorded)
        self.interpolated += 0 if pointing.interpolated is None else pointing.interpolated.sum()

    def _add_ranges(self, ranges: NDArray, values: NDArray, numbers: NDArray) -> None:
        bins, starts = np.unique(numbers * self.bins // self.member.samples, return_index=True)
        for side, extreme in enumerate([np.fmin, np.fmax]):
            found = extreme.reduceat(values, starts, -1)
            ranges[..., bins, side] = extreme(ranges[..., bins, side], found)

    def _add_power(self, kind: str, values: NDArray, valid: NDArray) -> None:
        for first in range(0, values.shape[1], DETECTORS_AT_ONCE):
            rows = np.s_[:, first : first + DETECTORS_AT_ONCE]
            masked = np.ma.masked_where(~valid[rows], values[rows].astype(float))
            centred = (masked - masked.mean(-1, keepdims=True)).filled(0)
            frequencies, power = periodogram(centred, 1 / self.period, "hann", detrend=False)
            # The first mode has lost power with the mean, and the last may count only half.
            frequencies, power = frequencies[2:-1], power[..., 2:-1]
            inside = np.digitize(frequencies, self.edges)[:, None] == np.arange(FREQUENCY_BINS) + 1
            self._power[kind][rows] += power @ inside
            self._modes[kind][rows] += valid[rows].mean(-1, keepdims=True) * inside.sum(0)
        self._frequencies += [frequencies @ inside, inside.sum(0)]

    @property
    def frequencies(self) -> NDArray:
        """The mean of each bin in Hz, and NaN for one that is empty."""
        total, count = self._frequencies
        return total / np.where(count > 0, count, np.nan)

    @property
    def spectra(self) -> dict[str, NDArray]:
        """One-sided, in W²/Hz, and NaN where there are no data."""
        modes = {kind: np.where(x > 0, x, np.nan) for kind, x in self._modes.items()}
        return {kind: power / modes[kind] for kind, power in self._power.items()}

    @property
    def white_level(self) -> NDArray:
        """Each detector's noise in W/√Hz, from the top two octaves of what the map leaves."""
        top = self.edges[1:] > self.edges[-1] / 4
        power, modes = (x["cleaned"][..., top].sum(-1) for x in (self._power, self._modes))
        return np.sqrt(power / np.where(modes > 0, modes, np.nan))

    @property
    def model_spectra(self) -> NDArray | None:
        """Those of the noise that the map was weighted by, like `spectra`."""
        if (noise := self.member.noise) is None or not noise.sigma.any():
            return None
        frequencies = self.frequencies[:, None, None]
        own = noise.sigma**2 * (1 + (noise.knee / frequencies) ** noise.slope)
        common = (noise.common_knee[:, None] / frequencies) ** noise.common_slope[:, None]
        return np.moveaxis(own + noise.coupling**2 * common, 0, -1) * 2 * self.period
