"""The page of `qubicml inspect`."""

import re
from dataclasses import replace

import numpy as np
import pytest
from conftest import make_acquisition
from typer.testing import CliRunner

import qubicml
from qubicml.cli import app

SWEEP = {"kind": "sweep", "period_s": 0.05, "duration_h": 0.02, "azimuth_speed_deg_s": 4}


@pytest.fixture(scope="module")
def faulty():
    acquisition = make_acquisition(4, scan=SWEEP, sky={"nside": 16})
    observation = qubicml.observe(acquisition, qubicml.simulate_sky(16, seed=0), seed=1)
    sigma = observation.noise.sigma[..., None]
    tod = observation.tod + np.random.default_rng(0).normal(0, 1e3 * sigma)
    tod[0, 7, 500] += 1e5 * sigma[0, 7, 0]
    return replace(observation, tod=tod)


def test_the_figures_hold_the_timelines_and_their_noise(faulty):
    (overview,) = qubicml.inspect(faulty).overviews
    sigma, period = faulty.noise.sigma, faulty.acquisition.pointing.period
    assert np.nanmax(overview.ranges["as they came"][0, 7]) == faulty.tod[0, 7].max()
    assert np.nanmax(overview.ranges["cleaned"][0, 7]) < 1e3 * sigma[0, 7]
    assert np.median(overview.white_level / sigma) == pytest.approx((2 * period) ** 0.5, rel=0.03)
    upper = overview.frequencies > 0.5
    ratios = (overview.spectra["cleaned"] / overview.model_spectra)[..., upper]
    assert ratios.mean() == pytest.approx(1, abs=0.05)


def test_the_page_is_whole_and_a_name_stays_text(faulty, tmp_path):
    path = tmp_path / "<b>$\\x{{ 7 * 7 }}$.h5"
    qubicml.write_observation(path, faulty)
    assert CliRunner().invoke(app, ["inspect", str(path)], catch_exceptions=False).exit_code == 0
    page = path.with_suffix(".html").read_text()
    assert page.count('src="data:image/png') == page.count("src=") == 5
    assert "&lt;b&gt;$\\x{{ 7 * 7 }}$.h5" in page and "<b>" not in page
    assert re.search(r"<td>glitch</td><td>0</td><td>7</td><td>(49\d|500)<", page)
    with pytest.raises(qubicml.InputError, match="exists"):
        CliRunner().invoke(app, ["inspect", str(path)], catch_exceptions=False)


def test_timelines_that_make_no_map_are_still_shown():
    acquisition = make_acquisition(8, scan={"pointings": 40}, noise={"estimate": True})
    inspection = qubicml.inspect(qubicml.observe(acquisition, qubicml.simulate_sky(32), seed=0))
    assert "too few samples" in inspection.problem
    assert inspection.html().count("src=") == 5
