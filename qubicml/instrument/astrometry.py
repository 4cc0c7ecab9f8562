"""Rotations between the Galactic sky, the horizon and the instrument.

The horizon's axes are north, east and up, which are left-handed, as qubicsoft has them.
"""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import erfa
import numpy as np
from astropy import units
from astropy.time import Time, TimeDelta
from astropy.utils import iers
from numpy.typing import NDArray

from qubicml.errors import InputError
from qubicml.instrument.pointing_checks import is_unix_epoch

ALTITUDE_M = 4900
EPHEMERIS_STEP_S = 60  # across which a body's path is straight to half an arcsecond
# The air that refracts: in °C, its relative humidity, and the wavelength in µm.
AIR = 0.0, 0.3, 2000.0
LOWEST_REFRACTED_DEG = 5


@contextmanager
def offline() -> Iterator[None]:
    """Use the Earth-orientation and leap-second tables that are installed, whatever their age."""
    with (
        iers.conf.set_temp("auto_download", False),
        iers.conf.set_temp("auto_max_age", None),
        warnings.catch_warnings(),
    ):
        warnings.filterwarnings("ignore", ".*dubious year", erfa.ErfaWarning)
        yield


def galactic_to_horizon(
    astrometry: str, start: str, time: NDArray, latitude: float, longitude: float
) -> tuple[NDArray, NDArray]:
    """The rotation (sample, 3, 3), and the observer's velocity over c on Galactic axes (sample, 3).

    "qubicsoft" turns the J2000 sky by the mean sidereal time. "full" adds precession, nutation,
    UT1, polar motion and, through the velocity, aberration. `time` is in
    seconds since `start` (UTC), and the site is in degrees.
    """
    with offline():
        moments = _moments(start, time, astrometry == "full")
        if astrometry == "full":
            return _full(moments, latitude, longitude)
    to_meridian = erfa.rz(_sidereal_angle(moments.jd) + np.radians(longitude), np.eye(3))
    # qubicsoft takes the Hipparcos catalogue's matrix, of ten decimals, and makes it orthogonal.
    to_equator = np.linalg.qr(galactic_to_equator().round(10))[0]
    return _north_east_up(to_meridian, latitude) @ to_equator, np.zeros((len(time), 3))


def _sidereal_angle(julian_date: NDArray) -> NDArray:
    """Greenwich mean sidereal time in radians, by the almanac's series with UTC for UT1.

    Its coefficients are rounded as in qubicsoft, so that peaks fall in the same pixels.
    """
    days, fraction = np.divmod(julian_date - 0.5, 1)
    centuries = (days + 0.5 - erfa.DJ00) / erfa.DJC
    at_midnight = np.polyval([0.000025862, 2400.051336, 6.697374558], centuries)
    return (at_midnight + 24 * 1.002737909 * fraction) % 24 * np.pi / 12


def _north_east_up(to_meridian: NDArray, latitude: float) -> NDArray:
    """The rotation from ICRS to the horizon, given that to the site's meridian."""
    south_east_up = erfa.ry(np.pi / 2 - np.radians(latitude), to_meridian)
    return np.diag([-1, 1, 1]) @ south_east_up


def _moments(start: str, time: NDArray, leap_seconds: bool = True) -> Time:
    # Unix times leave out the leap seconds, in which the sky has turned by 0.1°.
    if leap_seconds and is_unix_epoch(start):
        return Time(time, format="unix")
    try:
        return Time(start, scale="utc") + TimeDelta(time, format="sec")
    except ValueError:
        raise InputError(f"the date {start!r} is not like '2016-01-01 00:00:00'") from None


def body_in_horizon(
    body: str, start: str, time: NDArray, latitude: float, longitude: float
) -> tuple[NDArray, NDArray]:
    """Its direction (sample, 3) and its distance in km, as seen from the site without air."""
    from astropy.coordinates import AltAz, EarthLocation, get_body

    steps = np.unique(time // EPHEMERIS_STEP_S)
    knots = np.union1d(steps, steps + 1) * EPHEMERIS_STEP_S
    site = EarthLocation.from_geodetic(longitude, latitude, ALTITUDE_M)
    with offline():
        moments = _moments(start, knots)
        place = get_body(body, moments, site, "builtin")
        place = place.transform_to(AltAz(obstime=moments, location=site))
    vectors = np.array([np.interp(time, knots, x) for x in place.cartesian.xyz.to_value("km")])
    distance = np.linalg.norm(vectors, axis=0)
    return (vectors / distance).T, distance


def unrefracted(elevation: NDArray, pressure_hpa: float) -> NDArray:
    """Where a line of sight points once it has left the air, in degrees."""
    first, third = erfa.refco(pressure_hpa, *AIR)
    tangent = 1 / np.tan(np.radians(elevation.clip(LOWEST_REFRACTED_DEG, 90)))
    return elevation - np.degrees(first * tangent + third * tangent**3)


def galactic_to_equator() -> NDArray:
    """The rotation from Galactic axes to ICRS."""
    return erfa.s2c(*erfa.g2icrs(*erfa.c2s(np.eye(3)))).T


def _full(moments: Time, latitude: float, longitude: float) -> tuple[NDArray, NDArray]:
    from astropy.coordinates import AltAz, EarthLocation
    from astropy.coordinates.erfa_astrom import ErfaAstromInterpolator

    site = EarthLocation.from_geodetic(longitude, latitude, ALTITUDE_M)
    earth = ErfaAstromInterpolator(300 * units.s).apco(AltAz(obstime=moments, location=site))
    to_meridian = erfa.rx(
        -earth["ypl"], erfa.ry(-earth["xpl"], erfa.rz(earth["eral"], earth["bpn"]))
    )
    to_equator = galactic_to_equator()
    return _north_east_up(to_meridian, latitude) @ to_equator, earth["v"] @ to_equator


def turn_to(
    longitude: NDArray | float, latitude: NDArray | float, roll: NDArray | float
) -> NDArray:
    """Rot(Z Y′ Z″; longitude, 90° − latitude, roll)ᵀ, whose z is that direction. In degrees."""
    first, second, third = np.radians(longitude), np.radians(90 - latitude), np.radians(roll)
    return erfa.rz(third, erfa.ry(second, erfa.rz(first, np.eye(3))))
