"""A run gives no r from maps that fail its checks."""

from dataclasses import replace

import healpy
import numpy as np
import pytest
from conftest import make_acquisition

import qubicml
from qubicml.data.splits import halves

INSTRUMENT = {"config": "FI", "type": "DB", "sub_bands": 2, "maps": 2}


@pytest.fixture(scope="module")
def good():
    acquisition = make_acquisition(16, instrument=INSTRUMENT, noise={"years": 30})
    sky = qubicml.simulate_sky(32, acquisition.instrument.frequencies, seed=0)
    return qubicml.observe(acquisition, sky, seed=1)


def checks_of(observation, folder):
    qubicml.write_observation(folder / "obs.h5", observation)
    settings = qubicml.Settings(
        run={"observation": folder / "obs.h5", "cleaner": False}, likelihood={"steps": 210}
    )
    return qubicml.run(settings, folder, overwrite=True)


@pytest.mark.slow
def test_offsets_are_marginalised_and_pass(good, tmp_path):
    offsets = np.random.default_rng(0).normal(0, 10 * good.noise.sigma[..., None])
    found = checks_of(replace(good, tod=good.tod + offsets), tmp_path)
    for test in found["checks"]["null"].values():
        assert abs(test["ratio"] - 1) < 3 * test["sigma"]
    assert not found["doubts"]


def with_gains(observation, scatter):
    gains = np.random.default_rng(0).normal(1, scatter, (*observation.tod.shape[:2], 1))
    return replace(observation, tod=observation.tod * gains)


@pytest.mark.slow
def test_large_errors_in_the_gains_are_named_and_leave_no_r(good, tmp_path):
    (tmp_path / "result.json").write_text("of an earlier run")
    with pytest.raises(qubicml.ConvergenceError, match="does not fit .* detectors' gains differ"):
        checks_of(with_gains(good, 0.1), tmp_path)
    assert not (tmp_path / "result.json").exists()


@pytest.mark.slow
def test_gains_that_chi_squared_allows_are_judged_by_their_effect_on_r(good, tmp_path, monkeypatch):
    """So small a scan measures r too poorly for them to move it by a whole σ."""
    monkeypatch.setattr("qubicml.pipeline.checks.GREATEST_SHIFT", 0.3)
    with pytest.raises(qubicml.ConvergenceError, match=r"no r .* off by 0\.[67]%, which moves r"):
        checks_of(with_gains(good, 0.007), tmp_path)


def test_a_polarised_signal_in_one_half_fails_the_null_test(good, tmp_path):
    stray = healpy.ud_grade(np.random.default_rng(0).normal(0, [[0], [1], [1]], (3, 3072)), 32)
    signal = qubicml.observe(good.acquisition, stray, noiseless=True, presmoothed=True).tod
    first = halves(qubicml.Dataset(good), "blocks")[0].chunks[0].valid
    with pytest.raises(qubicml.ConvergenceError, match="null test fails"):
        checks_of(replace(good, tod=good.tod + first * signal), tmp_path)


@pytest.mark.slow
def test_deep_data_on_a_sky_of_wide_pixels_give_r(tmp_path):
    settings = qubicml.Settings(
        instrument=INSTRUMENT,
        sky={"nside": 32},
        scan={"pointings": 300},
        noise={"years": 30},
        run={"external": [{}], "cleaner": False},
        likelihood={"steps": 210},
    )
    r = qubicml.run(settings, tmp_path)["r"]
    assert abs(r["value"]) < 3 * r["sigma"]
