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
    UT1, polar motion and, through the velocity, aberration. Neither has refraction. `time` is in
    seconds since `start` (UTC), and the site is in degrees.
    """
    with offline():
        try:
            moments = Time(start, scale="utc") + TimeDelta(time, format="sec")
        except ValueError:
            raise InputError(f"the date {start!r} is not like '2016-01-01 00:00:00'") from None
        if astrometry == "full":
            # Unix times leave out the leap seconds, in which the sky has turned by 0.1°.
            moments = Time(time, format="unix") if is_unix_epoch(start) else moments
            return _full(moments, latitude, longitude)
        from pysimulators import (
            CartesianEquatorial2HorizontalOperator as ToHorizon,
            CartesianGalactic2EquatorialOperator as ToEquator,
        )

        rotations = ToHorizon("NE", moments, latitude, longitude).data @ ToEquator().data
        return rotations, np.zeros((len(time), 3))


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
    south_east_up = erfa.ry(np.pi / 2 - np.radians(latitude), to_meridian)
    to_equator = galactic_to_equator()
    return np.diag([-1, 1, 1]) @ south_east_up @ to_equator, earth["v"] @ to_equator


def turn_to(
    longitude: NDArray | float, latitude: NDArray | float, roll: NDArray | float
) -> NDArray:
    """Rot(Z Y′ Z″; longitude, 90° − latitude, roll)ᵀ, whose z is that direction. In degrees."""
    first, second, third = np.radians(longitude), np.radians(90 - latitude), np.radians(roll)
    return erfa.rz(third, erfa.ry(second, erfa.rz(first, np.eye(3))))
