"""Time stamps, angles and timelines as a telescope records them, and as users get them wrong."""

import sys
import warnings

import h5py
import numpy as np
import pytest
from conftest import make_acquisition, random_sky

import qubicml
from qubicml.cli import main

PERIOD, COUNT = 1 / 156.25, 1500
SWEEP = {
    "kind": "sweep",
    "period_s": PERIOD,
    "duration_h": (COUNT - 0.5) * PERIOD / 3600,
    "azimuth_speed_deg_s": 8,
    "pitch_speed_deg_s": 10,
    "plate": "spinning",
}
LOST = np.random.default_rng(0).choice(np.arange(20, COUNT - 20), 18, replace=False)
KEPT = np.delete(np.arange(COUNT), LOST)
STAMPS = {
    "exact": lambda rows: rows * PERIOD,
    "jitter": lambda rows: np.random.default_rng(1).normal(rows * PERIOD, 1.5e-3),
    "rounded to 10 ms": lambda rows: np.round(rows * PERIOD, 2),
    "rounded to 5 ms": lambda rows: np.round(rows * PERIOD / 5e-3) * 5e-3,
    "bursts": lambda rows: rows * PERIOD - rows % 10 * (PERIOD - 1e-4),
}


@pytest.fixture(scope="module")
def swept():
    acquisition = make_acquisition(scan=SWEEP, sky={"nside": 16}, solver={"noise_share": 0})
    sky = random_sky(acquisition)
    return qubicml.observe(acquisition, sky, noiseless=True, presmoothed=True), sky


def columns_of(pointing, rows=slice(None)):
    names = "azimuth", "elevation", "pitch", "angle_hwp", "time"
    return {name: getattr(pointing, name)[rows].copy() for name in names}


def error_of(sources, sky):
    maps = qubicml.reconstruct(sources)
    return qubicml.rms_error(maps.sky, sky, maps.patch).max()


@pytest.mark.parametrize("rows", [np.arange(COUNT), KEPT], ids=["whole", "with rows lost"])
@pytest.mark.parametrize("kind", STAMPS)
def test_the_steady_clock_is_found(kind, rows):
    pointing = qubicml.Pointing.from_angles(rows * 0.01, 50, 0, 100 + STAMPS[kind](rows))
    assert 1 / pointing.period == pytest.approx(156.25, rel=1e-4)
    assert pointing.scan_starts == [0] and len(pointing) == COUNT
    # Stamps cannot tell where in its burst a row was lost.
    misplaced = {"exact": 0, "bursts": 10}.get(kind, 2) * len(LOST)
    assert np.count_nonzero(pointing.recorded - rows) <= misplaced


def test_pauses_and_jumps_still_start_scans():
    rows = np.arange(COUNT)
    time = STAMPS["jitter"](rows) + 600 * (rows >= 500) + 0.5 * (rows >= 1000)
    pointing = qubicml.Pointing.from_angles(rows * 0.01 + 30 * (rows >= 1000), 50, 0, time)
    assert pointing.scan_starts == [0, 500, 1000] and pointing.absent is None


def test_absent_rows_and_missing_angles_give_the_map_of_flagged_ones(swept, tmp_path, monkeypatch):
    observation, sky = swept
    settings, tod = observation.acquisition.settings, observation.tod[..., KEPT]
    columns = columns_of(observation.acquisition.pointing, KEPT)
    columns["azimuth"][300:310] = np.nan
    acquisition = qubicml.Acquisition(settings, qubicml.Pointing.from_angles(**columns))
    recorded = qubicml.Observation.from_timelines(acquisition, tod)
    assert recorded.flagged == 28 * 248
    flagged = qubicml.Observation.from_timelines(
        observation.acquisition, observation.tod, ~recorded.valid
    )
    least = error_of(flagged, sky)
    assert error_of(recorded, sky) < 2 * least

    monkeypatch.chdir(tmp_path)
    (tmp_path / "s.toml").write_text(
        "instrument = {config = 'TD'}\nsky = {nside = 16}\nnoise = {years = 3}"
    )
    np.save("tod.npy", tod)
    with h5py.File("p.h5", "w") as file:
        file.update(columns)
    line = "qubicml import s.toml --pointing p.h5 --tod tod.npy -o obs.h5"
    monkeypatch.setattr(sys, "argv", line.split())
    with pytest.raises(SystemExit, match="0"):
        main()
    with h5py.File("obs.h5") as file:
        np.testing.assert_array_equal(file["tod"], tod)
    stored = qubicml.open_observation("obs.h5")
    np.testing.assert_array_equal(stored.load().tod, recorded.tod)
    np.testing.assert_array_equal(stored.load().valid, recorded.valid)
    for start, stop in (LOST[0], LOST[0] + 1), (LOST[1], COUNT), (5, LOST[2] + 1):
        values, flags = stored.read(start, stop)
        np.testing.assert_array_equal(values * ~flags, recorded.tod[..., start:stop])


def test_a_mask_is_a_flag(small, small_observation):
    mask = np.random.default_rng(0).random(small.tod_shape) < 0.01
    tod = np.ma.array(np.where(mask, 1e-12, small_observation.tod), mask=mask)
    flags = np.arange(600) < 5
    for given in tod, list(tod[0]):
        observation = qubicml.Observation.from_timelines(small, given, flags)
        np.testing.assert_array_equal(observation.valid, ~mask & ~flags)


def test_timelines_in_picowatts_are_refused(small, small_observation):
    with pytest.raises(qubicml.InputError, match="not in W.*pW"):
        qubicml.Observation.from_timelines(small, 1e12 * small_observation.tod)


UNIX = 1_696_474_800  # 2023-10-05 03:00:00
MISTAKES = {
    "angles seem to be in radians": lambda x: {
        name: np.radians(values) for name, values in x.items() if name != "time"
    },
    "angle_hwp .* in radians": lambda x: {"angle_hwp": np.radians(x["angle_hwp"])},
    "float32": lambda x: {"time": np.float32(UNIX + x["time"])},
    "Unix times, but date_obs": lambda x: {"time": UNIX + x["time"]},
    "100% of the scan is below the horizon": lambda x: {"elevation": -x["elevation"]},
}


@pytest.mark.parametrize("message", MISTAKES)
def test_mistakes_in_a_pointing_file_are_named(swept, tmp_path, message):
    columns = columns_of(swept[0].acquisition.pointing)
    with h5py.File(tmp_path / "p.h5", "w") as file:
        file.update(columns | MISTAKES[message](columns))
        file.attrs["date_obs"] = "2023-10-05 03:00:00"
    with pytest.raises(qubicml.InputError, match=message):
        qubicml.read_pointing(tmp_path / "p.h5")


def test_unix_times_with_no_date_give_the_same_sky():
    scan = qubicml.Settings(scan={"start": "2023-10-05 03:00:00"}).scan
    dated = qubicml.Pointing.from_angles(0, 50, 0, np.arange(3.0), scan=scan)
    unix = qubicml.Pointing.from_angles(0, 50, 0, UNIX + np.arange(3.0))
    np.testing.assert_allclose(unix.galactic_to_instrument, dated.galactic_to_instrument, atol=1e-8)


def test_random_pointings_may_lie_below_the_horizon():
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        columns = columns_of(make_acquisition(scan={"period_s": 144}).pointing)
        assert qubicml.Pointing.from_angles(**columns).elevation.min() < -10
    with pytest.warns(UserWarning, match="below the horizon"):
        make_acquisition(scan=SWEEP | {"dec_deg": 80})


def test_a_null_value_in_a_fit_written_by_hand_is_refused(tmp_path):
    (tmp_path / "fit.json").write_text('{"tau": {"value": null, "sigma": 0}}')
    with pytest.raises(qubicml.InputError, match="value of tau is null"):
        qubicml.read_fit(tmp_path / "fit.json")
