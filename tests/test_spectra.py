"""E and B straight from the timelines: the Wiener filter, band powers, likelihood and forecasts."""

import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from conftest import make_acquisition

import qubicml
from qubicml.spectra.temperature_fit import TemperatureFit

INSTRUMENT = {"config": "FI", "type": "DB", "sub_bands": 2, "maps": 2}
SETTINGS = """
instrument = {type = "DB", sub_bands = 2, maps = 2}
calibration = {hardware = "hardware.json"}
sky = {nside = 32}
scan = {pointings = 600, seed = 1}
noise = {years = 100}
run = {r = 0.2, external = [{}]}
"""


@pytest.fixture(scope="module")
def settings_file(tmp_path_factory):
    folder = tmp_path_factory.mktemp("settings")
    hardware = make_acquisition(16, instrument=INSTRUMENT).instrument.hardware
    (folder / "hardware.json").write_text(hardware.model_dump_json())
    (folder / "s.toml").write_text(SETTINGS)
    return folder / "s.toml"


@pytest.fixture(scope="module")
def settings(settings_file):
    return qubicml.read_settings(settings_file)


@pytest.fixture(scope="module")
def forecast(settings):
    return qubicml.Forecast(settings)


def draw_powers(forecast, seeds):
    solver, generators = forecast.estimator.solver, [np.random.default_rng(x) for x in seeds]
    skies = solver.times(solver.root, np.concatenate([solver.white(x) for x in generators]))
    return forecast.estimator(solver(forecast.set_up.simulated_sides(skies, generators)))


@pytest.fixture(scope="module")
def powers(forecast):
    return draw_powers(forecast, [0])[0]


def test_the_filter_solves_the_timelines_equations_and_not_its_preconditioners(forecast):
    solver, generator = forecast.estimator.solver, np.random.default_rng(0)
    sky = solver.times(solver.root, solver.white(generator))
    side = forecast.set_up.simulated_sides(sky, [generator])
    exact, rough = (
        np.std(z + solver.weighted(solver.times(solver.spectra, z)) - side) / side.std()
        for z in (solver(side), side - solver.approximate(solver.times(solver.spectra, side)))
    )
    assert exact < 0.01 and rough > 0.05


def test_sigma_is_near_its_bound(forecast):
    assert forecast.r.value == pytest.approx(0.2, abs=1e-4)
    assert forecast.bound < forecast.r.sigma < 1.2 * forecast.bound


def test_the_likelihoods_parameters_are_fixed_free_or_under_a_prior(powers):
    truth = qubicml.Likelihood(powers).start | {"r": 0.5, "dust_index": 1.6, "dust_amplitude": 3.0}
    powers = replace(powers, values=powers.expected(truth))
    free = qubicml.Likelihood(powers, {"dust_index": "free"})
    fit = free.fit()
    assert fit.values == pytest.approx(truth, abs=1e-3)
    assert free.loglike(**truth) == pytest.approx(0, abs=1e-9)
    along_r = free.loglike(**truth | {"r": 0.5 + np.array([-1, 1]) * fit.r.sigma})
    assert along_r[0] == pytest.approx(along_r[1]) and along_r[0] <= -0.5

    prior = {"dust_index": {"mean": 1.5, "sigma": fit.sigma["dust_index"]}}
    assert qubicml.Likelihood(powers, prior).fit().values["dust_index"] == pytest.approx(
        1.55, abs=0.02
    )
    bounded = qubicml.Likelihood(powers, {"r": {"high": 0.3}, "dust_slope": -0.42}).fit()
    assert bounded.r.value == pytest.approx(0.3) and "dust_slope" not in bounded.free
    with pytest.raises(qubicml.InputError, match="did you mean 'dust_index'"):
        free.loglike(dust_indx=1)


def test_the_chain_has_the_fits_width(powers):
    likelihood = qubicml.Likelihood(powers, {"steps": 400, "discard": 100})
    r, draws = likelihood.fit().r, likelihood.sample()["r"]
    assert abs(draws.mean() - r.value) < 0.3 * r.sigma
    assert draws.std() == pytest.approx(r.sigma, rel=0.15)


def test_a_forecast_resumes_and_replaces_no_other(run, settings_file, tmp_path):
    def forecast(*options):
        status, output = run("forecast", settings_file, *options, "-o", "f.json")
        return status, output, json.loads((tmp_path / "f.json").read_text())

    first = forecast("--components", "cmb", "--realisations", 1)[2]
    assert list(first["r"]) == ["value", "sigma", "upper_limit_95"]
    assert first["parameters"]["dust_amplitude"] == {"value": 0, "sigma": 0}
    first["realisations"]["each"][0][0] = 7
    (tmp_path / "f.json").write_text(json.dumps(first))
    each = forecast("--components", "cmb", "--realisations", 2)[2]["realisations"]["each"]
    assert len(each) == 2 and each[0][0] == 7
    assert "not this forecast" in forecast("--realisations", 2)[1]
    assert "exists" in forecast("--components", "cmb")[1]
    assert "not 'co'" in forecast("--components", "cmb,co", "--overwrite")[1]


@pytest.mark.slow
def test_band_powers_and_r_scatter_as_stated(forecast):
    found = [
        x for first in range(0, 128, 16) for x in draw_powers(forecast, range(first, first + 16))
    ]
    sigma = np.sqrt(np.einsum("bpbp->bp", found[0].covariance))
    pulls = ([x.values for x in found] - found[0].expected(forecast.truth)) / sigma
    assert np.abs(pulls.mean(0)).max() < 0.45 and pulls.std() == pytest.approx(1, abs=0.07)
    value, sigma = np.array([qubicml.Likelihood(x).fit().r for x in found]).T
    assert abs(value.mean() - 0.2) < 0.3 * sigma.mean()
    assert value.std() == pytest.approx(sigma.mean(), rel=0.17)


def observed(settings, factor=1):
    acquisition = qubicml.Acquisition(settings.replace(instrument={"peak_gaussian": False}))
    sky = qubicml.simulate_sky(32, acquisition.instrument.frequencies, foregrounds=False, seed=3)
    observation = qubicml.observe(acquisition, sky, presmoothed=True, seed=4)
    noise = replace(observation.noise, sigma=factor * observation.noise.sigma)
    maker = qubicml.MapMaker(replace(observation, noise=noise))
    return sky[0], maker, maker.reconstruct()


@pytest.mark.slow
def test_the_noise_is_measured_and_not_taken_as_stated(settings):
    right, overstated = (qubicml.Polarisation(*observed(settings, x)[1:]) for x in (1, 1.3))
    assert overstated.noise_factors * 1.3**2 == pytest.approx(right.noise_factors, rel=0.02)
    one, other = (qubicml.Likelihood(x.powers).fit().r for x in (right, overstated))
    assert other == pytest.approx(one, abs=0.1 * one.sigma) and abs(one.value) < 3 * one.sigma


@pytest.mark.slow
def test_the_fit_of_i_takes_as_much_from_q_and_u_as_it_states():
    acquisition = make_acquisition(
        4,
        instrument=INSTRUMENT | {"peak_fwhm_deg": 3},
        sky={"nside": 16, "continuous": True, "detail_nside": 64},
        noise={"years": 1e-3},
    )
    sky = qubicml.simulate_sky(128, foregrounds=False, seed=1) * [[0], [1], [1]]
    maker = qubicml.MapMaker(qubicml.observe(acquisition, sky, seed=0))
    signal = torch.from_numpy(qubicml.observe(acquisition, sky, noiseless=True).tod)
    fit, equations = TemperatureFit(maker), maker.equations
    whole, kept = (
        equations.by_map(equations.back_project(x).projected)[:, 1:]
        for x in (signal, fit.less_fit(lambda _: signal))
    )
    lost = 1 - (whole * kept).sum() / whole.square().sum()
    assert lost > 0.03 and 1 - fit.signal_kept.mean() == pytest.approx(lost, rel=0.25)


def test_the_truth_lies_among_the_constrained_realisations(settings):
    sky, maker, maps = observed(settings.replace(likelihood={"dust_amplitude": 0}))
    wiener, patch = qubicml.Polarisation(maker, maps).wiener(), maps.patch[0]
    mean, true = wiener.mean().cmb[:, patch], sky[1:, patch]
    spread = np.std([wiener.draw(seed).cmb[:, patch] - mean for seed in range(3)])
    assert (mean - true).std() == pytest.approx(spread, rel=0.1)
    assert (mean - true).std() < 0.8 * (maps.sky[:, 1:, patch].mean(0) - true).std()
