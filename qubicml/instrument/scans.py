"""Scanning strategies. With qubicsoft's astrometry and seed, the directions are qubicsoft's."""

import numpy as np
from numpy.typing import NDArray

from qubicml.errors import InputError
from qubicml.instrument.astrometry import (
    body_in_horizon,
    galactic_to_equator,
    galactic_to_horizon,
    turn_to,
)
from qubicml.instrument.pointing import Pointing
from qubicml.instrument.pointing_checks import check_horizon
from qubicml.settings import ScanSettings

Random = np.random.RandomState  # the generator whose stream qubicsoft's seeds refer to


def samples_in(scan: ScanSettings) -> int:
    """The number of samples in all the scans."""
    if scan.kind == "sweep":
        return scan.scans * int(np.ceil(scan.duration_h * 3600 / scan.period_s))
    repeats = scan.repeats if scan.kind == "repeat" else 1
    return scan.scans * (scan.pointings // repeats * repeats)


def make_pointing(scan: ScanSettings) -> Pointing:
    """The pointing of `scan.scans` scans, with `scan.gap_s` seconds between them."""
    random, count = Random(scan.seed), samples_in(scan) // scan.scans
    if not count:
        raise InputError(f"{scan.pointings} pointings cannot be repeated {scan.repeats} times")
    strategy = {"random": _random, "repeat": _repeated, "sweep": _sweeps}[scan.kind]
    elapsed = np.arange(count) * scan.period_s
    starts = np.arange(scan.scans) * (count * scan.period_s + scan.gap_s)
    parts = [strategy(scan, start, elapsed, random) for start in starts]
    joined = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
    check_horizon(joined["elevation"], scan.kind == "sweep", recorded=False)
    return Pointing.from_exact(joined, scan)


def _random(scan: ScanSettings, start: float, elapsed: NDArray, random: Random) -> dict:
    """Uniform in a cap around the target and in pitch, whatever the horizon."""
    count = len(elapsed)
    edge = np.cos(np.radians(scan.radius_deg))
    height, longitude = edge + (1 - edge) * random.rand(count), 2 * np.pi * random.rand(count)
    radius, pitch = np.sqrt(1 - height**2), 360 * random.rand(count)
    in_cap = np.c_[radius * np.cos(longitude), radius * np.sin(longitude), height]
    angles = _horizontal(scan, start + elapsed, in_cap @ turn_to(scan.ra_deg, scan.dec_deg, 0))
    plate = _plate(scan, start + elapsed, np.arange(count), random)
    return angles | {"pitch": pitch, "angle_hwp": plate, "time": start + elapsed}


def _repeated(scan: ScanSettings, start: float, elapsed: NDArray, random: Random) -> dict:
    """The same random pointings, at the same times, for each of several angles of the plate."""
    once = _random(scan, start, elapsed[: len(elapsed) // scan.repeats], random)
    plate = (90 * np.arange(scan.repeats) / scan.repeats).repeat(len(once["time"]))
    return {name: np.tile(x, scan.repeats) for name, x in once.items()} | {"angle_hwp": plate}


def _sweeps(scan: ScanSettings, start: float, elapsed: NDArray, random: Random) -> dict:
    """To and fro in azimuth, with the elevation changed in steps.

    The sweeps follow the target, or raster a field fixed to the ground: about `centre_deg`, or
    about where the body `centre_on` stands half way through.
    """
    one_way = scan.azimuth_range_deg / scan.azimuth_speed_deg_s
    leg = one_way + scan.turnaround_s
    sweep = (elapsed / (2 * leg)).astype(int)
    _, step = np.unique(sweep // scan.sweeps_per_elevation, return_inverse=True)
    if centre := scan.centre_deg or _place_of_body(scan, start + elapsed.mean()):
        azimuth, middle = centre
        elevation = middle + scan.elevation_step_deg * (step - (step[-1] + 1) / 2)
    else:
        target = _horizontal(scan, start + elapsed, turn_to(scan.ra_deg, scan.dec_deg, 0)[2])
        azimuth = target["azimuth"]
        elevation = (np.bincount(step, target["elevation"]) / np.bincount(step))[step]
    legs, into_leg = np.divmod(elapsed, leg)
    moving = elapsed - legs * scan.turnaround_s - (into_leg - one_way).clip(0)
    return {
        "azimuth": azimuth + _zigzag(moving * scan.azimuth_speed_deg_s, scan.azimuth_range_deg),
        "elevation": elevation,
        "pitch": _zigzag(elapsed * scan.pitch_speed_deg_s, 2 * scan.pitch_limit_deg),
        "angle_hwp": _plate(scan, start + elapsed, sweep, random),
        "time": start + elapsed,
    }


def _place_of_body(scan: ScanSettings, time: float) -> tuple[float, float] | None:
    if not scan.centre_on:
        return None
    site = scan.latitude_deg, scan.longitude_deg
    angles = _angles(body_in_horizon(scan.centre_on, scan.start, np.array([time]), *site)[0])
    return angles["azimuth"].item(), angles["elevation"].item()


def _zigzag(travel: NDArray, span: float) -> NDArray:
    """From −span/2 up to span/2 and back."""
    return span / 2 - np.abs(travel % (2 * span) - span) if span else np.zeros_like(travel)


def _plate(scan: ScanSettings, time: NDArray, step: NDArray, random: Random) -> NDArray:
    """Spinning, fixed, or at positions from 0° to 90°: at random, or the next at each `step`."""
    if scan.plate == "spinning":
        return 360 * (time * scan.plate_frequency_hz % 1)
    if scan.plate == "fixed":
        return np.full(len(time), scan.plate_step_deg)
    if scan.plate == "site":  # up and down between its second and its sixth position
        return (3 + _zigzag(step, 4)) * scan.plate_step_deg
    if scan.plate == "qubicsoft":
        step = _equal_blocks(len(time), step[-1])
    positions = int(90 / scan.plate_step_deg + 1)
    chosen = random.randint(0, positions, len(time)) if scan.plate == "random" else step % positions
    return chosen * scan.plate_step_deg


def _equal_blocks(samples: int, blocks: int) -> NDArray:
    """Each sample's block, and 0 for those left over.

    qubicsoft steps the half-wave plate so, with one block fewer than the sweeps that were begun.
    """
    block = np.arange(samples) // max(samples // max(blocks, 1), 1)
    return np.where(block < blocks, block, 0)


def _horizontal(scan: ScanSettings, time: NDArray, equatorial: NDArray) -> dict:
    """Azimuth and elevation of ICRS unit vectors."""
    site = scan.latitude_deg, scan.longitude_deg
    to_horizon, velocity = galactic_to_horizon(scan.astrometry, scan.start, time, *site)
    apparent = equatorial @ galactic_to_equator() + velocity
    return _angles(np.einsum("tij,tj->ti", to_horizon, apparent))


def _angles(directions: NDArray) -> dict:
    north, east, up = directions.T
    return {
        "azimuth": np.degrees(np.arctan2(east, north)) % 360,
        "elevation": np.degrees(np.arctan2(up, np.hypot(north, east))),
    }
