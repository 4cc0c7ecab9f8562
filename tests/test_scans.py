import numpy as np
import pytest
from astropy import units
from astropy.coordinates import AltAz, EarthLocation, SkyCoord
from astropy.time import Time
from conftest import make_acquisition, random_sky, relative_error

import qubicml
from qubicml.instrument.astrometry import ALTITUDE_M, offline, turn_to
from qubicml.instrument.scans import make_pointing

SWEEP = {
    "kind": "sweep",
    "duration_h": 0.01,
    "period_s": 0.1,
    "azimuth_speed_deg_s": 2,
    "azimuth_range_deg": 5,
}


@pytest.mark.parametrize(
    "start", ["2016-01-01 00:00:00", "2023-10-05 03:00:00", "2026-06-30 23:00:00"]
)
def test_full_astrometry_puts_every_peak_within_an_arcsecond_of_astropy(start):
    acquisition = make_acquisition(31, scan={"pointings": 12, "period_s": 7000, "start": start})
    pointing, table = acquisition.pointing, acquisition.table
    site = EarthLocation.from_geodetic(pointing.longitude, pointing.latitude, ALTITUDE_M)
    mounts = turn_to(pointing.azimuth, pointing.elevation, pointing.pitch)
    north, east, up = (table.directions.reshape(-1, 3) @ mounts).transpose(2, 0, 1)
    with offline():
        frame = AltAz(obstime=Time(start) + pointing.time[:, None] * units.s, location=site)
        theirs = SkyCoord(np.arctan2(east, north), np.arcsin(up), unit="rad", frame=frame).galactic
    ours = np.array([table.on_sky(t).reshape(-1, 3) for t in range(len(pointing))])
    offsets = np.linalg.norm(ours - np.moveaxis(theirs.cartesian.xyz.value, 0, -1), axis=-1)
    print(f"largest offset from astropy: {np.degrees(offsets.max()) * 3600:.3f} arcsec")
    assert np.degrees(offsets.max()) * 3600 < 1


def test_each_kind_of_settings_has_its_own_astrometry(tmp_path):
    (tmp_path / "a.dict").write_text("nside = 8\nnpointings = 5\nseed = 1")
    theirs = qubicml.Acquisition(qubicml.read_settings(tmp_path / "a.dict")).pointing
    ours = qubicml.Pointing.from_angles(
        theirs.azimuth, theirs.elevation, theirs.angle_hwp, theirs.time
    )
    assert (theirs.astrometry, ours.astrometry) == ("qubicsoft", "full")
    cosines = (theirs.galactic_to_instrument[:, 2] * ours.galactic_to_instrument[:, 2]).sum(-1)
    np.testing.assert_allclose(np.degrees(np.arccos(cosines)), 0.14, atol=0.06)


def test_the_copolar_basis_is_ludwigs_third():
    peaks = make_acquisition().instrument.peaks
    x, y, z = np.moveaxis(peaks.directions(), -1, 0)
    expected = np.stack([1 - x * x / (1 + z), -x * y / (1 + z), -x], -1)
    np.testing.assert_allclose(peaks.axes("copolar"), expected, atol=1e-14)


def test_plates():
    stepped, spinning = (
        make_acquisition(scan=SWEEP | {"plate": plate}).pointing
        for plate in ("stepped", "spinning")
    )
    np.testing.assert_array_equal(stepped.angle_hwp[25::50], [0, 15, 30, 45, 60, 75, 90])
    np.testing.assert_allclose(np.diff(np.unwrap(spinning.angle_hwp, period=360)), 36)


def dict_pointing(tmp_path, text):
    common = "nside = 8\nperiod = 1\nangspeed = 1\ndelta_az = 10\nduration = 90 / 3600\n"
    (tmp_path / "a.dict").write_text(common + text)
    return make_pointing(qubicml.read_settings(tmp_path / "a.dict").scan)


def test_a_dict_steps_the_plate_as_qubicsoft_does(tmp_path):
    # Five sweeps of 20 s are begun: four blocks of 90 // 4 samples, and two samples left at zero.
    plate = dict_pointing(tmp_path, "sweeping_pointing = True").angle_hwp
    np.testing.assert_array_equal(plate, np.repeat([0, 15, 30, 45, 0], [22, 22, 22, 22, 2]))
    assert not dict_pointing(tmp_path, "sweeping_pointing = True\ndelta_az = 60").angle_hwp.any()


def test_a_raster_fixed_to_the_ground_that_rests_at_each_turn(tmp_path):
    fixed = dict(apply=True, az=30, el=50, el_step=2, fix_hwp=True, fix_pitch=True)
    text = f"sweeping_pointing_deadtime = True\ndead_time = 5\nfix_azimuth = {fixed}"
    with pytest.warns(UserWarning, match="the sky turns"):
        pointing = dict_pointing(tmp_path, text)
    expected = np.interp(pointing.time % 30, [0, 10, 15, 25], [25, 35, 35, 25])
    np.testing.assert_allclose(pointing.azimuth, expected)
    np.testing.assert_allclose(pointing.elevation, np.repeat([47, 49, 51], 30))
    assert set(pointing.angle_hwp) == {15} and not pointing.pitch.any()


def test_repeated_pointings_differ_only_in_the_plate():
    pointing = make_acquisition(scan={"kind": "repeat", "pointings": 31}).pointing
    first, *others = pointing.galactic_to_instrument.reshape(3, 10, 3, 3)
    np.testing.assert_array_equal(others, [first, first])
    np.testing.assert_allclose(pointing.angle_hwp, np.repeat([0, 30, 60], 10))


def test_the_bolometer_forgets_across_a_gap():
    acquisition = make_acquisition(
        scan=SWEEP | {"scans": 3, "gap_s": 600}, instrument={"tau_s": 0.3}
    )
    assert acquisition.pointing.scan_starts == [0, 360, 720]
    assert acquisition.pointing.period == pytest.approx(0.1)
    chain, sky = acquisition.operator(), random_sky(acquisition)
    lagged, instant = chain(sky), chain[:"B"](sky)
    assert relative_error(lagged[:, 360], instant[:, 360]) < 1e-12
    assert relative_error(lagged[:, 361], instant[:, 361]) > 1e-3


def test_large_times_keep_their_rate():
    scan = qubicml.Settings(scan={"start": "1970-01-01 00:00:00"}).scan
    pointing = qubicml.Pointing.from_angles(0, 50, 0, 1.7e9 + 0.01 * np.arange(1000), scan=scan)
    assert 1 / pointing.period == pytest.approx(100, rel=1e-7)
    assert pointing.scan_starts == [0]


def test_a_scan_too_large_for_memory_is_refused_at_once():
    with pytest.raises(qubicml.InputError, match="GiB of memory"):
        qubicml.Acquisition(qubicml.Settings(scan={"pointings": 10**10}))
