"""What the detectors read of the air and of the ground, for simulated timelines."""

from functools import lru_cache
from itertools import pairwise

import numpy as np
import scipy  # loads its parts when they are first used, which keeps commands quick to start
import torch
from numpy.typing import NDArray

from operators.instrument.airmass import LOWEST_SINE
from qubicml.instrument.acquisition import Acquisition
from qubicml.instrument.astrometry import turn_to
from qubicml.instrument.bright_source import Beam, lagged
from qubicml.instrument.missing_angles import strides
from qubicml.instrument.opacity import sub_band_opacities, water_opacity
from qubicml.settings import LayerSettings
from qubicml.units import to_cmb

KOLMOGOROV = 11 / 3  # the power of 1/ℓ in the spectrum of a thick turbulent layer
GRID = 4096  # cells along each side of a layer, which repeats beyond them
CELLS_PER_FWHM, KNOTS_PER_FWHM = 2.5, 4
VALUES_AT_ONCE = 2**22
# The ground's pickup has so many waves around the horizon, and differs by this share of itself
# between the middle of the focal plane and its edge.
GROUND_WAVES, GROUND_TILT = 12, 0.3
STREAM = 3  # of random numbers


def peaks_above_the_air(acquisition: Acquisition) -> Beam:
    """With each one's response in W for 1 K of Rayleigh-Jeans temperature at the window."""
    settings = acquisition.settings.replace(
        atmosphere={"water_mm": None}, sky={"atmosphere_transmission": 1}
    )
    beam = Beam.of(acquisition.with_settings(settings))
    in_cmb = to_cmb("K_RJ", acquisition.instrument.frequencies)[beam.sub_band]
    return Beam(**vars(beam) | {"response": beam.response * in_cmb})


def turbulent_spectrum(acquisition: Acquisition) -> NDArray:
    """Each sub-band's change in brightness with the water vapour, over that at 150 GHz."""
    return sub_band_opacities(acquisition.instrument.sub_bands) / water_opacity(np.array(150.0))


def turbulent_power(ell: NDArray, outer_ell: float) -> NDArray:
    """C_ℓ toward the zenith in K² sr, for an amplitude of 1 mK² rad^(−5/3)."""
    return 1e-6 * (np.hypot(ell, outer_ell) / (2 * np.pi)) ** -KOLMOGOROV


def steady_emission(acquisition: Acquisition, mounts: NDArray, water_mm: float) -> NDArray:
    """T (1 − exp(−τ/sin e)) through every peak, in W as (row, mount), for `turn_to`'s rotations."""
    beam, settings = peaks_above_the_air(acquisition), acquisition.settings
    opacity = settings.atmosphere.dry_opacity + water_mm * sub_band_opacities(
        acquisition.instrument.sub_bands
    )
    weights = _by_row(acquisition, beam, settings.noise.atmosphere_150_k * beam.response)
    return np.hstack(
        [
            weights
            @ -np.expm1(
                -opacity[beam.sub_band, None] / (beam.direction @ some[..., 2].T).clip(LOWEST_SINE)
            )
            for some in _in_blocks(mounts, beam)
        ]
    )


def emission_timelines(acquisition: Acquisition, seed: int, share: float = 1.0) -> NDArray:
    """The air's steady emission, its turbulent layers and the ground, in W and in `tod_shape`.

    They depend on the `seed` and the time alone, so any part of a scan can be made by itself. The
    turbulence's variance is multiplied by `share`, as the noise's is if the scan stands for years.
    """
    chosen, pointing = acquisition.settings.atmosphere, acquisition.pointing
    knots = _knots(acquisition)
    mounts = turn_to(pointing.azimuth[knots], pointing.elevation[knots], pointing.pitch[knots])
    total = _ground(acquisition, pointing.azimuth[knots], seed)
    if chosen.water_mm is not None:
        total += steady_emission(acquisition, mounts, chosen.water_mm)
    for number, layer in enumerate(chosen.layers):
        stream = seed, STREAM, number + 1
        total += share**0.5 * _turbulence(acquisition, layer, mounts, pointing.time[knots], stream)
    samples = np.arange(len(pointing))
    tod = np.array([np.interp(samples, knots, row).astype(np.float32) for row in total])
    # The bolometers are taken to have settled on the first value of each scan.
    for start, stop in pairwise([*pointing.scan_starts, len(pointing)]):
        first = tod[:, start, None].copy()
        part = tod[:, start:stop]
        part[:] = lagged(acquisition.part(start, stop), part - first).reshape(part.shape) + first
    return tod.reshape(acquisition.tod_shape)


def _by_row(acquisition: Acquisition, beam: Beam, weights: NDArray) -> "scipy.sparse.csr_array":
    shape = np.prod(acquisition.tod_shape[:2]), len(weights)
    return scipy.sparse.csr_array((weights, (beam.row, np.arange(len(weights)))), shape)


def _in_blocks(values: NDArray, beam: Beam) -> list[NDArray]:
    return np.array_split(
        values, min(len(values) * len(beam.row) // VALUES_AT_ONCE + 1, len(values))
    )


def _fwhm(acquisition: Acquisition) -> float:
    instrument = acquisition.instrument
    return float(instrument.peak_fwhm(instrument.frequencies).mean())


def _knots(acquisition: Acquisition) -> NDArray:
    """The samples between which the emission is close to a straight line."""
    pointing, layers = acquisition.pointing, acquisition.settings.atmosphere.layers
    wind = np.degrees(max((x.wind_m_s / x.height_m for x in layers), default=0))
    steps = strides(pointing.azimuth, pointing.elevation) + wind * np.abs(np.diff(pointing.time))
    travel = np.r_[0, steps.cumsum()] * KNOTS_PER_FWHM / np.degrees(_fwhm(acquisition))
    crossings = np.flatnonzero(np.diff(np.floor(travel)))
    sudden = np.flatnonzero(steps > 3 * np.median(steps)) if len(steps) else crossings
    return np.unique(np.r_[0, crossings + 1, sudden, sudden + 1, len(pointing) - 1])


@lru_cache(maxsize=4)
def _layer(fwhm: float, outer_ell: float, stream: tuple[int, ...]) -> torch.Tensor:
    """Its brightness under the peak's Gaussian, in K for an amplitude of one."""
    cell = fwhm / CELLS_PER_FWHM
    along, across = (2 * np.pi * f(GRID, cell) for f in (np.fft.fftfreq, np.fft.rfftfreq))
    ell = np.hypot(along[:, None], across).astype(np.float32)
    root = np.sqrt(turbulent_power(ell, outer_ell)) * 0.5 ** ((ell * fwhm / 4 / np.log(2)) ** 2)
    white = np.random.default_rng(stream).standard_normal((GRID, GRID), np.float32)
    field = scipy.fft.irfft2(scipy.fft.rfft2(white) * (root / cell).astype(np.float32))
    return torch.from_numpy(np.pad(field, (0, 1), "wrap"))


def _turbulence(
    acquisition: Acquisition, layer: LayerSettings, mounts: NDArray, time: NDArray, stream: tuple
) -> NDArray:
    """Places on the layer are in units of its height."""
    beam, fwhm = peaks_above_the_air(acquisition), _fwhm(acquisition)
    outer_ell = 2 * np.pi * layer.height_m / acquisition.settings.atmosphere.outer_scale_m
    field, side = _layer(fwhm, outer_ell, stream), GRID * fwhm / CELLS_PER_FWHM
    response = beam.response * turbulent_spectrum(acquisition)[beam.sub_band]
    weights = _by_row(acquisition, beam, response * layer.amplitude**0.5)
    # The wind veers steadily, so the air moves along an arc whose chord has the mean direction.
    turned = np.radians(layer.veer_deg_h) * time / 3600
    heading = np.exp(1j * (np.radians(layer.wind_azimuth_deg) + turned / 2))
    blown = layer.wind_m_s / layer.height_m * time * np.sinc(turned / 2 / np.pi) * heading
    blown = np.c_[blown.real, blown.imag] % side
    directions, parts = torch.from_numpy(beam.direction).float(), []
    for some, shift in zip(_in_blocks(mounts, beam), _in_blocks(blown, beam), strict=True):
        sight = directions @ torch.from_numpy(some).float()
        airmass = 1 / sight[..., 2:].clamp(min=LOWEST_SINE)
        places = (sight[..., :2] * airmass - torch.from_numpy(shift).float()[:, None]) % side
        values = torch.nn.functional.grid_sample(
            field[None, None], places[None] * (2 / side) - 1, align_corners=True
        )
        parts.append(weights @ (values[0, 0] * airmass[..., 0]).numpy().T)
    return np.hstack(parts)


def _ground(acquisition: Acquisition, azimuth: NDArray, seed: int) -> NDArray:
    """A smooth function of the azimuth, with a gradient across the focal plane that is another."""
    beam, generator = peaks_above_the_air(acquisition), np.random.default_rng([seed, STREAM, 0])
    response = np.bincount(beam.row, beam.response, np.prod(acquisition.tod_shape[:2]))
    centres = acquisition.instrument.detector_centres[:, :2]
    centres = np.resize(centres - centres.mean(0), (len(response), 2))
    shapes = np.c_[np.ones(len(response)), GROUND_TILT * centres / (np.abs(centres).max() or 1)]
    waves = np.arange(1, GROUND_WAVES + 1)[:, None] * np.radians(azimuth)
    phases = generator.uniform(0, 2 * np.pi, (3, GROUND_WAVES, 1))
    profiles = np.cos(waves + phases).sum(1) * (2 / GROUND_WAVES) ** 0.5
    return acquisition.settings.atmosphere.ground_k * response[:, None] * (shapes @ profiles)
