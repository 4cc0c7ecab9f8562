"""A compact source as the peaks see it. It needs no pixels, so it is exact however bright."""

from collections.abc import Iterator
from dataclasses import dataclass, fields
from typing import Self

import erfa
import numpy as np
import scipy  # loads its parts when they are first used, which keeps commands quick to start
import torch
from numpy.typing import NDArray

from operators.instrument.bolometer import Bolometer
from qubicml.errors import InputError
from qubicml.instrument.acquisition import Acquisition
from qubicml.instrument.astrometry import turn_to, unrefracted
from qubicml.instrument.beams import FWHM_PER_SIGMA
from qubicml.instrument.frames import path_of
from qubicml.instrument.pointing import Pointing
from qubicml.settings import SourceSettings
from qubicml.units import to_cmb

DIAMETERS_KM = {
    **{"moon": 3474.8, "sun": 1_391_400, "mercury": 4879, "venus": 12_104, "mars": 6779},
    **{"jupiter": 139_822, "saturn": 116_464, "uranus": 50_724, "neptune": 49_244},
}
REACH = 4.2  # of a peak, in its σ, beyond which it holds under 2e-4 of its height
FAINTEST = 1e-4  # peak that is kept, over the brightest
BLOCK_SAMPLES, PROFILE_POINTS = 1024, 512


@dataclass(frozen=True, eq=False)
class Beam:
    """A list of all the peaks. A `row` counts the detectors of each focal plane in turn.

    `response` is in W for each µK_CMB under the peak, and `variance` is its σ² in radians².
    """

    row: NDArray
    sub_band: NDArray
    order: NDArray  # its place among its detector's peaks
    direction: NDArray  # (peak, 3), on the instrument's axes
    response: NDArray
    variance: NDArray

    @classmethod
    def of(cls, acquisition: Acquisition) -> Self:
        instrument, optics = acquisition.instrument, acquisition.optics
        weights = np.asarray(optics.weights)
        totals = sub_band_responses(acquisition)
        response = totals.sum(1)[..., None] * weights / weights.sum(-1)[..., None].clip(1e-300)
        sub_band, detector, order = kept = np.nonzero(response > FAINTEST * response.max())
        plane = totals.sum(-1).argmax(1)[sub_band]
        sigma = instrument.peak_fwhm(instrument.frequencies) / FWHM_PER_SIGMA
        row, directions = plane * len(instrument) + detector, np.asarray(optics.directions)
        return cls(row, sub_band, order, directions[kept], response[kept], sigma[sub_band] ** 2)

    def where(self, kept: NDArray) -> Self:
        return type(self)(*(getattr(self, field.name)[kept] for field in fields(self)))

    def crossings(self, source: NDArray, blur: float) -> Iterator[tuple[slice, NDArray]]:
        """Blocks of the samples, each with the pairs of a peak `i` and a sample `j` of the block
        at which the `source` (sample, 3) is in reach, and the angle `v` between them.

        `blur` is what the source's own size adds to a peak's variance.
        """
        peaks = scipy.spatial.cKDTree(self.direction)
        reach = REACH * np.sqrt(self.variance.max(initial=0) + max(blur, 0))
        for start in range(0, len(source), BLOCK_SAMPLES):
            block = slice(start, min(start + BLOCK_SAMPLES, len(source)))
            samples = scipy.spatial.cKDTree(source[block])
            yield block, peaks.sparse_distance_matrix(samples, reach, output_type="ndarray")


def sub_band_responses(acquisition: Acquisition) -> NDArray:
    """(sub-band, focal plane, detector): the W that 1 µK_CMB all over one sub-band's sky gives."""
    sky = {"nside": 1, "continuous": False, "detail_nside": None, "grid_nside": None}
    model = Acquisition(
        acquisition.settings.replace(sky=sky),
        acquisition.pointing.part(0, 1),
        acquisition.instrument.hardware,
    )
    space, count = model.sub_band_space, len(model.instrument.frequencies)
    uniform = torch.zeros(count, count, *space.shape[-2:]).double()
    uniform[range(count), range(count), 0] = 1
    # The plain chain, since a kernel would be compiled for each number of peaks.
    readings = model.operator()["U":"B"].plain()(uniform.reshape(count, *space.shape))
    return readings.numpy(force=True).reshape(count, *model.tod_shape[:2])


def path_of_source(source: SourceSettings, pointing: Pointing) -> tuple[NDArray, NDArray]:
    """Its direction on the horizon's axes at each sample, and its radius in radians."""
    if source.place_deg:
        direction = np.tile(erfa.s2c(*np.radians(source.place_deg)), (len(pointing), 1))
        return direction, np.full(len(pointing), np.radians(source.diameter_deg / 2))
    direction, distance = path_of(str(source.body), pointing)
    return direction, DIAMETERS_KM[str(source.body)] / 2 / distance


def line_of_sight(source: SourceSettings, acquisition: Acquisition) -> NDArray:
    """The azimuth, elevation and pitch in degrees, as (3, sample), once the mount's offsets and
    the air between it and the source are allowed for.
    """
    pointing, constants = acquisition.pointing, acquisition.constants
    azimuth, elevation = (np.degrees(constants[name].item()) for name in ("azimuth", "elevation"))
    pressure = 0 if source.place_deg else pointing.pressure_hpa
    elevation = unrefracted(pointing.elevation + elevation, pressure)
    return np.unwrap([pointing.azimuth + azimuth, elevation, pointing.pitch], period=360)


def source_timelines(acquisition: Acquisition) -> NDArray:
    """What the detectors read of the settings' source, in W and in `tod_shape`.

    It is an unpolarised disc of even brightness, with the spectrum of a warm body. A modulated one
    swings as a sine between zero and twice its temperature.
    """
    source, pointing = acquisition.settings.source, acquisition.pointing
    if source.temperature_k is None:
        raise InputError(f"a simulation of {source.name} needs source.temperature_k")
    towards, radius = path_of_source(source, pointing)
    seen = np.einsum("tij,tj->ti", turn_to(*line_of_sight(source, acquisition)), towards)
    beam, (planes, detectors, _) = Beam.of(acquisition), acquisition.tod_shape
    brightness = source.temperature_k * to_cmb("K_RJ", acquisition.instrument.frequencies)
    heights, sigma = beam.response * brightness[beam.sub_band], np.sqrt(beam.variance)
    # The share of a Gaussian that a disc covers, by their distance in units of σ.
    distances = np.linspace(0, REACH + (size := radius.mean()) / sigma.min(), PROFILE_POINTS)
    widths = np.array([sigma[beam.sub_band == x].max(initial=1e-9) for x in range(len(brightness))])
    profiles = scipy.special.chndtr((size / widths[:, None]) ** 2, 2, distances**2)
    tod = np.zeros((planes * detectors, len(pointing)), np.float32)
    for block, pairs in beam.crossings(seen, size**2):
        peak, count = pairs["i"], block.stop - block.start
        places = beam.sub_band[peak], pairs["v"] / sigma[peak] / distances[1]
        values = heights[peak] * scipy.ndimage.map_coordinates(profiles, places, order=1)
        sums = np.bincount(beam.row[peak] * count + pairs["j"], values, len(tod) * count)
        tod[:, block] = sums.reshape(-1, count)
    if source.modulation_hz:
        tod *= 1 + np.sin(2 * np.pi * source.modulation_hz * pointing.time)
    return lagged(acquisition, tod)


def lagged(acquisition: Acquisition, powers: NDArray) -> NDArray:
    """The bolometers' response to these powers, in `tod_shape`."""
    space, tau, pointing = (
        acquisition.timeline_space,
        acquisition.constants["tau"],
        acquisition.pointing,
    )
    tau = tau if acquisition.tod_shape[0] > 1 else tau[0]
    lag = Bolometer(space, tau, pointing.period, pointing.scan_starts)
    return lag(powers.reshape(space.shape)).numpy(force=True).reshape(acquisition.tod_shape)
