"""A misfit's cause is named."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest
from conftest import make_acquisition
from typer.testing import CliRunner

import qubicml
from qubicml.cli import app

RANDOM = {"pointings": 300}
SWEEP = {"kind": "sweep", "period_s": 0.0064, "duration_h": 6e-4, "azimuth_speed_deg_s": 20}


def acquisition_of(scan=RANDOM, noise=None, **instrument):
    sections = {"sky": {"nside": 16}, "noise": {"years": 30} | (noise or {})}
    return make_acquisition(8, instrument={"config": "FI"} | instrument, scan=scan, **sections)


def timelines_of(acquisition):
    return qubicml.observe(acquisition, qubicml.simulate_sky(16, seed=0), seed=1).tod


@pytest.fixture(scope="module")
def true():
    return acquisition_of()


@pytest.fixture(scope="module")
def tod(true):
    return timelines_of(true)


def diagnosis_of(acquisition, tod):
    return qubicml.diagnose(qubicml.Observation.from_timelines(acquisition, tod))


@pytest.mark.parametrize(
    ("spoil", "cause", "words"),
    [
        (lambda x: np.roll(x, -1, -1), "shift in time", "1 sample early"),
        (lambda x: x[0].T.ravel(), "order of the axes", "transposed"),
        (lambda x: 1e3 * x, "noise level", "another unit than W"),
        (lambda x: np.random.default_rng(0).permuted(x, axis=1), None, "none of the usual"),
        (lambda x: x, None, "any fault lies in other samples"),
    ],
)
def test_faults_of_the_timelines(true, tod, spoil, cause, words):
    found = diagnosis_of(true, spoil(tod))
    assert found.cause == cause and words in str(found)


@pytest.mark.parametrize(("seen", "stated"), [(150, 220), (220, 150)])
def test_the_wrong_band(seen, stated):
    tod = timelines_of(acquisition_of(frequency_ghz=seen))
    found = diagnosis_of(acquisition_of(frequency_ghz=stated), tod)
    assert found.cause == "band" and f"of the {seen} GHz band" in str(found)
    assert found.tried["band"] == pytest.approx(1, abs=0.05)


def test_gains(true):
    gains = np.random.default_rng(0).normal(1, 0.2, true.tod_shape[1])
    found = diagnosis_of(true, timelines_of(true.with_constants(gain=gains)))
    assert found.cause == "gains"
    scatter = float(found.explanation.split("about ")[1].split("%")[0])
    assert scatter == pytest.approx(100 * gains.std(), rel=0.1)


def test_a_pitch_in_radians(true, tod):
    names = "azimuth", "elevation", "angle_hwp", "time"
    angles = {name: getattr(true.pointing, name) for name in names}
    wrong = qubicml.Pointing.from_angles(**angles, pitch=np.radians(true.pointing.pitch))
    assert "pitch is in radians" in str(diagnosis_of(true.with_pointing(wrong), tod))


def test_the_time_constant():
    found = diagnosis_of(acquisition_of(SWEEP), timelines_of(acquisition_of(SWEEP, tau_s=0.03)))
    assert found.cause == "time constant"
    assert float(found.explanation.split("about ")[1].split()[0]) == pytest.approx(30, rel=0.1)


def test_a_mistake_beside_real_faults(true, tod):
    sigma = qubicml.NoiseModel.of(true).sigma[..., None]
    faulty = np.roll(tod, 1, -1) + np.random.default_rng(0).normal(0, 1e3 * sigma)
    observation = qubicml.Observation.from_timelines(true, faulty)
    assert "1 sample late" in str(qubicml.diagnose(observation, qubicml.reconstruct(observation)))


@pytest.mark.parametrize("command", ["reconstruct", "batch"])
def test_the_commands_name_the_cause_in_the_file_that_fails(true, tod, tmp_path, command):
    good = qubicml.Observation.from_timelines(true, tod)
    qubicml.write_observation(tmp_path / "good.h5", good)
    qubicml.write_observation(tmp_path / "late.h5", replace(good, tod=np.roll(tod, 1, -1)))
    paths = [str(tmp_path / name) for name in ("good.h5", "late.h5", "out")]
    result = CliRunner().invoke(app, [command, *paths[:2], "-o", paths[2]], catch_exceptions=False)
    assert result.exit_code == 3
    assert f"1 sample late against the pointing (on a part of {paths[1]}" in result.stderr


def maps_with_estimated_noise(tod, scan=RANDOM):
    acquisition = acquisition_of(scan, {"estimate": True})
    return qubicml.reconstruct(qubicml.Observation.from_timelines(acquisition, tod))


GAINS = np.random.default_rng(0).normal(1, 0.1, (124, 1))
slow = partial(pytest.param, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda x: np.roll(x, 1, -1), "1 sample late"),
        slow(lambda x: x[0].T.ravel(), "transposed"),
        slow(lambda x: np.roll(x, 100, -1), "check that the pointing belongs"),
        slow(lambda x: x * GAINS, "gains differ"),
        slow(lambda x: timelines_of(acquisition_of(frequency_ghz=220)), "220 GHz band"),
    ],
)
def test_an_estimated_noise_does_not_hide_a_mistake(tod, spoil, words):
    maps = maps_with_estimated_noise(spoil(tod))
    assert not maps.chi_squared.misfits
    assert maps.status is qubicml.Status.MISFIT and words in maps.failure


@pytest.mark.slow
def test_an_estimated_noise_does_not_hide_the_time_constant():
    maps = maps_with_estimated_noise(timelines_of(acquisition_of(SWEEP, tau_s=0.03)), SWEEP)
    assert maps.status is qubicml.Status.MISFIT and maps.mistake.cause == "time constant"


@pytest.mark.slow
def test_drifts_and_an_empty_sky_are_no_mistakes():
    acquisition = acquisition_of(noise={"knee_hz": 0.05, "common_knee_hz": 0.05})
    noise = qubicml.NoiseModel.of(acquisition).draw(acquisition, 1)
    assert maps_with_estimated_noise(noise).status is qubicml.Status.CONVERGED
