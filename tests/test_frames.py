"""Frames, bright sources, and timelines in bins."""

import h5py
import healpy as hp
import numpy as np
import pytest
from astropy import units
from astropy.coordinates import AltAz, EarthLocation, SkyCoord, get_body
from astropy.io import fits
from astropy.time import Time
from conftest import ROOT, make_acquisition, relative_error
from raw_folders import moon_scan

import qubicml
from qubicml.data.binning import binned, samples_per_bin
from qubicml.data.member import Member
from qubicml.data.repairs import Cause
from qubicml.instrument.astrometry import AIR, offline
from qubicml.instrument.bright_source import path_of_source, source_timelines
from qubicml.instrument.calibration_files import load_hardware
from qubicml.instrument.frames import in_frame
from qubicml.sources.finding import find_source
from qubicml.units import to_cmb

DATE = "2026-03-28 00:00:00"
RASTER = {
    **{"kind": "sweep", "centre_on": "moon", "start": DATE, "plate": "site", "period_s": 0.2},
    **{"duration_h": 0.05, "azimuth_range_deg": 40, "azimuth_speed_deg_s": 3},
    **{"elevation_step_deg": 4, "pitch_limit_deg": 0},
}


def boresight(pointing, frame):
    return hp.vec2ang(in_frame(pointing, frame).galactic_to_instrument[:, 2], lonlat=True)


def pointing_at(body, pressure, azimuth=0.0, elevation=0.0):
    """Where astropy sees it through the air, plus offsets in degrees."""
    scan = qubicml.Settings(scan={"start": DATE, "pressure_hpa": pressure}).scan
    site = EarthLocation.from_geodetic(scan.longitude_deg, scan.latitude_deg, 4900)
    air = {"temperature": AIR[0] * units.deg_C, "relative_humidity": AIR[1]}
    air |= {"pressure": pressure * units.hPa, "obswl": AIR[2] * units.micron}
    with offline():
        when = Time(DATE) + 1013 * units.s
        seen = get_body(body, when, site) if isinstance(body, str) else body
        seen = seen.transform_to(AltAz(obstime=when, location=site, **air))
    angles = [seen.az.deg + azimuth], [seen.alt.deg + elevation]
    return qubicml.Pointing.from_angles(*angles, [0], [1013], scan=scan)


@pytest.mark.parametrize("body", ["moon", "jupiter"])
def test_a_body_is_at_the_centre_of_its_frame_with_the_zenith_north(body):
    longitude, latitude = boresight(pointing_at(body, 555), body)
    assert abs((longitude + 180) % 360 - 180) < 1 / 3600 and abs(latitude) < 1 / 3600
    assert boresight(pointing_at(body, 555, elevation=2), body)[1] == pytest.approx(2, abs=2e-3)
    assert 0.5 < boresight(pointing_at(body, 555, azimuth=-1), body)[0] < 1


def test_the_equatorial_frame_is_refracted_and_the_horizontal_one_is_the_mounts():
    pointing = pointing_at(SkyCoord(100, -50, unit="deg"), 555)
    turned = in_frame(pointing, "equatorial")
    found = hp.vec2ang(turned.galactic_to_instrument[:, 2] - turned.velocity, lonlat=True)
    np.testing.assert_allclose(np.ravel(found), [100, -50], atol=1 / 3600)
    expected = pointing.azimuth, pointing.elevation
    np.testing.assert_allclose(boresight(pointing, "horizontal"), expected)
    with pytest.raises(qubicml.InputError, match="the frame is one of .*; not 'pluto'"):
        in_frame(pointing, "pluto")


def test_the_site_steps_the_plate_up_and_down_between_sweeps():
    plate = make_acquisition(scan=RASTER | {"duration_h": 0.075}).pointing.angle_hwp
    steps = plate[np.flatnonzero(np.diff(plate, prepend=-1))]
    assert steps[:10].tolist() == [15, 30, 45, 60, 75, 60, 45, 30, 15, 30]


def test_a_disc_gives_what_the_chain_reads_of_its_pixels():
    source = {"body": "fixed", "place_deg": (30, 50), "diameter_deg": 2, "temperature_k": 7}
    acquisition = make_acquisition(
        31,
        instrument={"type": "MB", "sub_bands": 2, "peak_fwhm_deg": 3, "tau_s": 0.2},
        sky={"nside": 128, "stokes": "I"},
        scan=RASTER | {"centre_deg": (30, 50)},
        source=source,
    )
    towards = path_of_source(acquisition.settings.source, acquisition.pointing)[0][0]
    disc = np.zeros(12 * 512**2)
    disc[hp.query_disc(512, towards, np.radians(1))] = 7
    skies = to_cmb("K_RJ", acquisition.instrument.frequencies)[:, None, None]
    plain = acquisition.with_settings(
        acquisition.settings.model_copy(update={"source": qubicml.Settings().source})
    )
    turned = plain.with_pointing(in_frame(acquisition.pointing, "horizontal"))
    expected = qubicml.observe(turned, skies * hp.ud_grade(disc, 128), noiseless=True).tod
    found = source_timelines(acquisition)
    assert found.sum() / expected.sum() == pytest.approx(1, abs=0.02)
    assert relative_error(found, expected) < 0.12  # the pixels' own error


def test_binning_takes_out_jumps_and_glitches_but_not_a_bright_source():
    scan = RASTER | {"period_s": 1 / 157, "azimuth_speed_deg_s": 2, "duration_h": 0.032}
    acquisition = make_acquisition(31, scan=scan | {"elevation_step_deg": 0, "plate": "fixed"})
    samples = np.arange(len(acquisition.pointing))
    smooth = 3000 * np.exp(-0.5 * ((samples % 2900 - 1450) / 50) ** 2) + np.zeros((8, 1))
    tod = smooth + np.random.default_rng(0).standard_normal(smooth.shape)
    tod[2, 900:] += 80
    tod[3, 16_380:] -= 80  # at the edge of a block
    tod[4, 5000:5003] += [200, 80, 20]
    member = Member.of(qubicml.Observation(acquisition, 1e-17 * tod[None]), "fast")
    width = samples_per_bin(acquisition)
    found = binned(member, width, [(0, len(samples))])
    events = [(d, round(start, -1), cause) for _, _, d, start, _, cause, _ in found.cuts.tolist()]
    assert events == [(2, 900, Cause.JUMP), (3, 16_380, Cause.JUMP), (4, 5000, Cause.GLITCH)]
    means = smooth[:, : len(found.starts) * width].reshape(8, -1, width).mean(-1)
    observation = found.observation
    assert width > 10 and observation.valid.mean() > 0.99
    assert np.abs(observation.tod / 1e-17 - means)[observation.valid].max() < 2.5
    delay = found.starts + (width - 1) / 2 - 157 * observation.acquisition.pointing.time
    np.testing.assert_allclose(delay, 1 / np.expm1(1 / 1.57), 1e-6)


def test_a_map_is_made_in_the_frame_that_is_asked_for(run):
    acquisition = make_acquisition(8, sky={"nside": 16, "stokes": "I"})
    sky = np.random.default_rng(0).normal(0, 1e3, (1, 12 * 16**2))
    turned = acquisition.with_pointing(in_frame(acquisition.pointing, "equatorial"))
    tod = qubicml.observe(turned, sky, presmoothed=True, seed=1).tod
    qubicml.write_observation("obs.h5", qubicml.Observation.from_timelines(acquisition, tod))
    assert run("reconstruct", "obs.h5", "--frame", "equatorial", "-o", "maps.fits")[0] == 0
    maps = qubicml.read_maps("maps.fits")
    deep = maps.coverage[0] > 0.3 * maps.coverage.max()
    assert relative_error(maps.sky[0, 0, deep], sky[0, deep]) < 0.02
    assert fits.getval("maps.fits", "COORDSYS", 1) == "C"


def source_scan(**source):
    """A fine raster across a fixed source, with wide peaks."""
    return make_acquisition(
        16,
        instrument={"peak_fwhm_deg": 2},
        sky={"stokes": "I"},
        scan=RASTER
        | {"centre_deg": (30, 40), "elevation_step_deg": 1.2, "azimuth_speed_deg_s": 6}
        | {"period_s": 0.05, "duration_h": 0.1, "plate": "fixed"},
        source={"body": "fixed", "place_deg": (30, 40), "temperature_k": 1e4} | source,
    )


def with_noise(claimed, tod):
    noise = np.random.default_rng(0).normal(0, 0.003 * tod.max(), tod.shape)
    return qubicml.Observation(claimed, (tod + noise).astype("f4"))


@pytest.mark.slow
def test_measured_peaks_are_read_back_as_the_beam(run):
    nominal = source_scan()
    offsets = np.radians(np.random.default_rng(1).normal(0, 0.15, 16))
    tod = source_timelines(nominal.with_constants(pointing_x=offsets, peak_2=1.25))
    qubicml.write_observation("obs.h5", with_noise(nominal, tod))
    assert run("beams", "obs.h5", "-o", "peaks.fits", "--maps", "maps.fits")[0] == 0
    peaks = load_hardware(nominal.settings.replace(calibration={"peaks": "peaks.fits"})).peaks
    hardware = nominal.instrument.hardware.model_copy(update={"peaks": peaks})
    found = source_timelines(qubicml.Acquisition(nominal.settings, nominal.pointing, hardware))
    assert relative_error(source_timelines(nominal), tod) > 0.1
    assert relative_error(found * tod.sum() / found.sum(), tod) < 0.02
    assert found.sum() == pytest.approx(tod.sum(), rel=0.1)
    maps, grid = fits.getdata("maps.fits"), fits.getdata("maps.fits", "GRID")
    y, x = np.unravel_index(np.nanargmax(maps[15]), maps[15].shape)
    brightest = nominal.optics.directions[0, 15, 0]
    np.testing.assert_allclose([grid[x], grid[y]], brightest[:2], atol=np.radians(0.8))


def test_stored_peaks_keep_their_meaning():
    nominal = make_acquisition(16, instrument={"peak_fwhm_deg": 2})
    settings = nominal.settings.replace(
        calibration={"peaks": str(ROOT / "tests/stored/peaks_v1.fits.gz")}
    )
    hardware = nominal.instrument.hardware.model_copy(
        update={"peaks": load_hardware(settings).peaks}
    )
    stored = qubicml.Acquisition(nominal.settings, nominal.pointing, hardware).instrument.peaks
    peaks = nominal.instrument.peaks
    np.testing.assert_allclose(stored.weight.sum(), peaks.weight.sum(), 0.1)
    np.testing.assert_allclose(
        stored.directions()[0, 15, 0], peaks.directions()[0, 15, 0], atol=0.01
    )


def test_a_modulated_source_is_fitted_at_its_true_frequency():
    tod = source_timelines(source_scan(modulation_hz=1.213))
    model, _ = find_source(with_noise(source_scan(modulation_hz=1.2), tod), "fixed")
    assert relative_error(model.timelines(), tod[0]) < 0.02
    assert model.temperatures == pytest.approx(1e4, rel=0.02)


@pytest.mark.slow
def test_without_a_source_the_air_the_ground_and_the_glitches_calibrate(tmp_path):
    truth = moon_scan(tmp_path, 4, rate=40.37, seconds=600, moon_k=1e-9)
    stated = qubicml.Settings(instrument={"type": "single", "kmax": 1}, sky={"continuous": False})
    found = qubicml.import_raw(tmp_path / "obs.h5", tmp_path, stated)[1][0].calibration
    errors, good = found.lag_s - truth["lag_s"], truth["state"] == "good"
    assert found.source is None and (found.sign == truth["sign"]).all()
    assert np.ptp(errors) < 0.01 and abs(errors[0]) < min(4 * found.lag_error_s[0], 0.15)
    assert np.std(np.log((found.gain / truth["gain"])[good])) < 0.02
    assert np.array_equal(found.dead, truth["state"] == "dead")


@pytest.mark.slow
def test_two_commands_go_from_a_folder_to_the_moon(run, tmp_path):
    truth = moon_scan("moon", 3, rate=60.37, seconds=330, mount="laboratory")
    (tmp_path / "td.toml").write_text(
        "source = {body = 'moon', temperature_k = 220}\nsky.nside = 128"
    )
    status, text = run("import", "td.toml", "--raw", "moon", "-o", "obs.h5")
    assert status == 0, text
    with h5py.File("obs.h5") as file:
        found = {name: values[()] for name, values in file["raw/0"].items()}
        time = file["pointing/time"][()]
    good = truth["state"] == "good"
    assert np.abs(found["lag_s"] - truth["lag_s"]).max() < 0.01
    assert (found["sign"] == truth["sign"]).all()
    assert np.std(np.log((found["gain"] / truth["gain"])[good])) < 0.02
    assert all(np.array_equal(found[x], truth["state"] == x) for x in ("dead", "saturated"))

    status, text = run("reconstruct", "obs.h5", "--frame", "moon", "-o", "maps.fits")
    assert status == 0, text
    header, cuts = fits.getheader("maps.fits", 1), fits.getdata("maps.fits", "CUTS")
    jumps = cuts[cuts[:, 5] == Cause.JUMP]
    near = [np.abs(time[jumps[jumps[:, 2] == d, 3].astype(int)] - t) for d, t in truth["jumps"]]
    assert np.mean([(x < 0.2).any() for x in near]) >= 0.95
    assert header["SCALE"] == "absolute" and header["CHI2"] == pytest.approx(1, abs=0.05)
    sky = qubicml.read_maps("maps.fits").sky[0, 0]
    vectors = np.array(hp.pix2vec(128, np.arange(len(sky))))
    away = np.degrees(np.arccos(vectors[0]))
    core = sky[away < 2]
    assert np.degrees(np.abs(vectors[1:, away < 2] @ core / core.sum())).max() < 1 / 60
    assert np.abs(sky[(away > 3) & (away < 14) & (sky != qubicml.UNSEEN)]).max() < 0.02 * core.max()
    radius = path_of_source(truth["acquisition"].settings.source, truth["acquisition"].pointing)[1]
    flux = 220 * to_cmb("K_RJ", 150) * np.pi * radius.mean() ** 2
    assert core.sum() * hp.nside2pixarea(128) == pytest.approx(flux, rel=0.02)
