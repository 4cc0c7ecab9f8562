"""Fits recover the instrument, name what they cannot see, and state honest errors."""

from dataclasses import replace

import numpy as np
import pytest
from conftest import make_acquisition, random_sky, relative_error

import qubicml
from qubicml import Parameter, Standing
from qubicml.instrument.constants import CONSTANTS

FACTORS = ["atmosphere_transmission", "aperture", "bandwidth", "optics_transmission"]
FAST = {"period_s": 0.0064}


def tiny(every=16, **sections):
    """A deep scan by 16 detectors, at 156 Hz."""
    common = {"sky": {"nside": 16}, "scan": FAST, "noise": {"years": 300}}
    return make_acquisition(every, **common | sections)


def miscalibrated(nominal, seed=1, sky=None, **truth):
    """Timelines of the true instrument that claim to be the nominal one's, and their sky."""
    sky = random_sky(nominal) if sky is None else sky
    true = nominal.with_constants(**truth)
    observation = qubicml.observe(true, sky, noiseless=seed is None, presmoothed=True, seed=seed)
    return replace(observation, acquisition=nominal), sky


def fit_to(observed, parameters, **options):
    observation, sky = observed
    return qubicml.calibrate(observation, parameters, sky, presmoothed=True, **options)


def pulls(fit, truth):
    return np.hstack([(fit[name].value - x) / fit[name].sigma for name, x in truth.items()])


def assert_recovers(fit, truth):
    assert fit.converged and not fit.warnings
    assert np.abs(pulls(fit, truth)).max() < 4


def assert_undetermined(fit, names, words):
    for name in names:
        assert np.isnan(fit[name].value).all() and np.isnan(fit[name].sigma).all()
        assert (fit[name].standing == Standing.UNDETERMINED).all()
    assert any(set(d.names) == set(names) and words in d.reason for d in fit.degeneracies)
    assert words in str(fit)


@pytest.fixture(scope="module")
def nominal():
    return tiny()


@pytest.fixture(scope="module")
def bilinear():
    return tiny(sky={"nside": 16, "projection": "bilinear"})


@pytest.fixture(scope="module")
def slow_detectors(nominal):
    return miscalibrated(nominal, tau=0.013)


def test_a_chain_takes_each_constant_as_its_acquisition_does(bilinear):
    generator, values = np.random.default_rng(0), {}
    for name in [*CONSTANTS, "peak_2"]:
        size = 1 if bilinear.constants.describe(name).shared_only else 16
        values[name] = bilinear.constants[name].item() * generator.normal(1, 0.01, size)
        values[name] += 0 if values[name].any() else generator.normal(0, 0.01, size)
    estimates = {name: qubicml.Estimate(x, 0 * x, "", None, x) for name, x in values.items()}
    fit, sky = qubicml.Fit(estimates, None), random_sky(bilinear)
    chain, rebuilt = fit.apply(bilinear.operator()), fit.apply(bilinear).operator()
    assert relative_error(chain(sky), rebuilt(sky)) < 1e-12
    errors = qubicml.derivative_test(chain, step=1e-5)
    assert set(errors) == set(bilinear.constants.known) and max(errors.values()) < 0.03


def test_an_operator_and_its_inverse_share_the_fitted_value(slow_detectors):
    fit = fit_to(slow_detectors, "tau")
    network = qubicml.network_for(fit.apply(slow_detectors[0]))
    assert network["B"].tau is network.chain["B"].tau
    assert network["B"].tau.item() == fit["tau"].value


class TestKnownSky:
    def test_a_joint_fit(self):
        bilinear = tiny(sky={"nside": 16, "projection": "bilinear"}, noise={"years": 3e4})
        truth = {"tau": 0.013, "gain": 1.1, "plate_angle": 0.05, "plate_efficiency": 0.9}
        truth |= {"focal_length": 0.303, "pointing_x": 0.003, "elevation": -0.002, "peak_1": 0.9}
        observed = miscalibrated(bilinear, **truth)
        fit = fit_to(observed, truth)
        assert_recovers(fit, truth)
        assert not fit.degeneracies and 0.001 < fit.p_value < 0.999
        model = qubicml.observe(fit.apply(bilinear), observed[1], True, presmoothed=True)
        assert relative_error(fit.residuals, observed[0].tod - model.tod) < 1e-3

    @pytest.mark.parametrize("noise", [{}, {"knee_hz": 20, "common_knee_hz": 20}])
    def test_errors_match_the_scatter(self, noise):
        nominal, generator = tiny(4, noise={"years": 3e4} | noise), np.random.default_rng(0)
        spreads = {"tau": (0.01, 0.002), "gain": (1, 0.05), "plate_angle": (0, 0.02)}
        truth = {name: generator.normal(*x, 62) for name, x in spreads.items()}
        fit = fit_to(miscalibrated(nominal, **truth), [f"{name}:detector" for name in truth])
        assert_recovers(fit, truth)
        assert abs(pulls(fit, truth).mean()) < 0.2
        assert pulls(fit, truth).std() == pytest.approx(1, abs=0.15)

    def test_each_focal_plane(self):
        nominal = tiny(62, instrument={"config": "FI", "type": "DB", "sub_bands": 4, "maps": 2})
        truth = {"tau": [0.008, 0.014], "gain": [0.9, 1.2]}
        fit = fit_to(miscalibrated(nominal, **truth), ["tau:plane", "gain:plane"])
        assert_recovers(fit, truth)

    @pytest.mark.parametrize("start", [0, 0.03, 10])
    def test_any_start_of_tau(self, slow_detectors, start):
        assert_recovers(fit_to(slow_detectors, Parameter("tau", start=start)), {"tau": 0.013})

    def test_a_bound(self, slow_detectors):
        fit = fit_to(slow_detectors, Parameter("tau", bounds=(0, 0.011)))
        assert fit["tau"].value == pytest.approx(0.011)
        assert fit["tau"].standing == Standing.AT_BOUND

    def test_a_prior_is_averaged_with_the_data(self, slow_detectors):
        alone = fit_to(slow_detectors, "tau")["tau"]
        prior = alone.value + 2 * alone.sigma, alone.sigma
        both = fit_to(slow_detectors, Parameter("tau", prior=prior))["tau"]
        assert (both.value - alone.value) / alone.sigma == pytest.approx(1, abs=0.02)
        assert both.sigma / alone.sigma == pytest.approx(0.5**0.5, abs=0.02)

    def test_noise_from_the_residuals(self, slow_detectors):
        stated, (observation, sky) = fit_to(slow_detectors, "tau"), slow_detectors
        estimated = fit_to((replace(observation, noise=None), sky), "tau")
        assert estimated["tau"].sigma == pytest.approx(stated["tau"].sigma, rel=0.1)

    def test_zero_noise(self):
        silent = tiny(noise={"detector_nep": 0, "photon": False})
        fit = fit_to(miscalibrated(silent, tau=0.013), "tau")
        assert fit.converged and fit["tau"].value == pytest.approx(0.013, rel=1e-5)

    def test_holes_in_the_sky_are_left_out(self, slow_detectors):
        observation, sky = slow_detectors
        holed = sky.copy()
        holed[:, observation.acquisition.table.pixels[::20]] = qubicml.UNSEEN
        fit = fit_to((observation, holed), "tau")
        assert_recovers(fit, {"tau": 0.013})
        assert fit.degrees_of_freedom < 0.9 * observation.tod.size
        assert not np.isnan(holed).any()

    def test_a_wrong_model_is_warned_of(self, nominal):
        assert "reduced χ²" in fit_to(miscalibrated(nominal, tau=0.05), "gain").warnings[0]

    def test_errors_too_large_to_be_gaussian_are_warned_of(self):
        fit = fit_to(miscalibrated(tiny(noise={"years": 3})), ["gain", "plate_angle"])
        assert "errors of plate_angle are too large" in fit.warnings[0]


class TestBlind:
    def test_detectors_against_each_other(self):
        nominal, generator = tiny(4), np.random.default_rng(0)
        gains = generator.normal(1, 0.05, 62)
        truth = {"gain": gains / gains.mean(), "tau": generator.normal(0.01, 0.002, 62)}
        observation, sky = miscalibrated(nominal, **truth)
        fit = qubicml.calibrate(observation, ["gain:detector", "tau:detector"])
        assert_recovers(fit, truth)
        assert pulls(fit, truth).std() == pytest.approx(1, abs=0.15)
        assert (fit["gain"].standing == Standing.RELATIVE).all()
        assert "no overall gain" in str(fit)
        true, fitted = (
            qubicml.reconstruct(replace(observation, acquisition=acquisition))
            for acquisition in (nominal.with_constants(**truth), fit.apply(nominal))
        )
        least, ours = (qubicml.rms_error(x.sky, sky, true.patch) for x in (true, fitted))
        assert (ours < 1.1 * least).all()

    @pytest.mark.slow
    def test_pointing(self, bilinear):
        truth = {"focal_length": 0.302, "pointing_y": 0.002}
        assert_recovers(qubicml.calibrate(miscalibrated(bilinear, **truth)[0], truth), truth)


class TestDegeneracies:
    def test_only_the_product_of_t_a_f_and_i_is_seen(self, nominal):
        observed = miscalibrated(nominal, aperture=1.2, tau=0.013)
        fit = fit_to(observed, ["tau", *FACTORS])
        assert_undetermined(fit, FACTORS, "only the product")
        assert_recovers(fit, {"tau": 0.013})
        after, before = (
            np.prod([x.constants[name] for name in FACTORS]) for x in (fit.apply(nominal), nominal)
        )
        assert after / before == pytest.approx(1.2, rel=0.01)

    def test_a_prior_settles_a_product(self, nominal):
        parameters = ["aperture", Parameter("bandwidth", prior=(1, 0.05))]
        fit = fit_to(miscalibrated(nominal, aperture=1.2), parameters)
        assert fit["aperture"].standing == Standing.PRIOR
        assert fit["aperture"].value == pytest.approx(1.2, rel=0.01)
        assert fit["aperture"].sigma == pytest.approx(1.2 * 0.05, rel=0.01)

    @pytest.mark.parametrize(
        ("name", "words"),
        [
            ("gain", "no overall gain"),
            ("plate_angle", "no overall polarisation angle"),
            ("plate_efficiency", "no overall polarised gain"),
        ],
    )
    def test_the_sky_of_a_blind_fit_makes_up_for(self, slow_detectors, name, words):
        fit = qubicml.calibrate(slow_detectors[0], ["tau", name])
        assert_undetermined(fit, [name], words)
        assert_recovers(fit, {"tau": 0.013})

    @pytest.mark.parametrize("seed", [None, 1, 2])
    @pytest.mark.parametrize("blind", [False, True])
    def test_tau_at_one_sample_a_second(self, seed, blind):
        observation, sky = miscalibrated(tiny(scan={"period_s": 1}), seed, tau=0.03)
        fit = fit_to((observation, None if blind else sky), "tau")
        assert_undetermined(fit, ["tau"], "cannot be seen at one sample every 1 s")
        assert fit.apply(observation).acquisition.constants["tau"] == 0.01

    def test_chance_gives_none_of_992_detectors_a_tau(self):
        nominal = tiny(1, instrument={"config": "FI"}, scan={"period_s": 1, "pointings": 100})
        fit = fit_to(miscalibrated(nominal), "tau:detector")
        assert_undetermined(fit, ["tau"], "cannot be seen")

    def test_the_plate_under_an_unpolarised_sky(self, nominal):
        observed = miscalibrated(nominal, sky=random_sky(nominal) * [[1], [0], [0]])
        assert_undetermined(fit_to(observed, "plate_angle"), ["plate_angle"], "do not depend")

    @pytest.mark.slow
    def test_gains_against_a_map_that_is_mostly_noise(self):
        observation, _ = miscalibrated(tiny(noise={"years": 3}), tau=0.013)
        fit = qubicml.calibrate(observation, "gain:detector")
        assert_undetermined(fit, ["gain"], "too noisy")
        assert "product" not in str(fit)

    def test_a_dead_detector(self, nominal):
        observation, sky = miscalibrated(nominal, gain=1.1)
        observation.tod[0, 3] = np.nan
        observation = qubicml.Observation.from_timelines(nominal, observation.tod)
        fit = fit_to((observation, sky), "gain:detector")
        assert np.flatnonzero(np.isnan(fit["gain"].value)).tolist() == [3]
        assert "gain (1 of 16 values)" in str(fit)
        assert fit.apply(nominal).constants["gain"][0, 3] == 1


@pytest.fixture(scope="module")
def job(slow_detectors):
    """A fit, and other timelines so deep that its errors rule in I."""
    fit = fit_to(slow_detectors, ["tau", "gain", "peak_1"])
    observation = miscalibrated(tiny(noise={"years": 3e5}), 2, tau=0.013)[0]
    return fit, observation, qubicml.MapErrors(fit, observation)


class TestMapErrors:
    def test_against_maps_of_shifted_instruments(self, job):
        fit, observation, errors = job
        calibrated, patch = fit.apply(observation), errors.maps.patch[0]
        values = np.array([estimate.value for estimate in fit.estimates.values()])

        def shift(step):
            constants = dict(zip(fit.estimates, values + step, strict=True))
            moved = calibrated.acquisition.with_constants(**constants)
            return qubicml.reconstruct(replace(calibrated, acquisition=moved)).sky - errors.maps.sky

        together = np.sqrt(sum(shift(x) ** 2 for x in np.linalg.cholesky(fit.covariance).T))
        assert relative_error(errors.calibration[..., patch], together[..., patch]) < 0.05
        alone = abs(shift([fit["tau"].sigma, 0, 0]))
        assert relative_error(errors.budget["tau"][..., patch], alone[..., patch]) < 0.05

    def test_apart_and_together(self, job):
        errors = job[2]
        solved = errors.maps.sky != qubicml.UNSEEN
        np.testing.assert_allclose(
            errors.total[solved], np.hypot(errors.noise, errors.calibration)[solved]
        )
        assert (errors.total[~solved] == qubicml.UNSEEN).all()

    @pytest.mark.parametrize("noise", [False, True])
    @pytest.mark.slow
    def test_draws_have_the_stated_scatter(self, job, noise):
        fit, _, errors = job
        if noise:
            errors = qubicml.MapErrors(fit, miscalibrated(tiny(), 2, tau=0.013)[0])
        generator, stated = np.random.default_rng(0), errors.total if noise else errors.calibration
        draws = np.array([errors.draw(generator, noise) for _ in range(10 if noise else 60)])
        ratios = (draws / stated)[..., errors.maps.patch[0]]
        assert np.sqrt(np.mean(ratios**2)) == pytest.approx(1, abs=0.1)

    @pytest.mark.slow
    def test_probes_estimate_the_exact_variance(self, slow_detectors):
        fit = fit_to(slow_detectors, "tau:detector")
        exact = qubicml.MapErrors(fit, slow_detectors[0])
        probed = qubicml.MapErrors(fit, slow_detectors[0], exact.network, exact.maps, probes=8)
        sizes = [qubicml.rms_error(x.calibration, 0, exact.maps.patch) for x in (exact, probed)]
        np.testing.assert_allclose(*sizes, rtol=0.15)

    def test_large_errors_come_from_drawn_instruments(self, nominal, tmp_path):
        """The map goes as the inverse of the gain, so its errors are skewed, and wider."""
        (tmp_path / "fit.json").write_text('{"gain": {"value": 1, "sigma": 0.5}}')
        errors = qubicml.MapErrors(
            qubicml.read_fit(tmp_path / "fit.json"), miscalibrated(nominal)[0]
        )
        patch = errors.maps.patch[0]
        sky = errors.maps.sky[0, 0, patch]
        gain = np.random.default_rng(3).lognormal(0, 0.5)
        drawn = errors.draw(np.random.default_rng(3))[0, 0, patch]
        assert relative_error(drawn, sky * (1 - 1 / gain)) < 0.05
        assert 0.54 < np.median(errors.calibration[0, 0, patch] / abs(sky)) < 0.62
        assert relative_error(errors.budget["gain"][0, 0, patch], 0.5 * abs(sky)) < 0.05

    def test_what_is_undetermined_has_no_budget(self, slow_detectors):
        fit = qubicml.calibrate(slow_detectors[0], ["tau", "gain"])
        assert list(qubicml.MapErrors(fit, slow_detectors[0]).budget) == ["tau"]

    def test_a_prior_gives_it_one(self, slow_detectors):
        fit = qubicml.calibrate(slow_detectors[0], ["tau", Parameter("gain", prior=(1, 0.02))])
        errors = qubicml.MapErrors(fit, slow_detectors[0])
        ours, expected = errors.budget["gain"], 0.02 * abs(errors.maps.sky)
        patch = errors.maps.patch[0]
        assert relative_error(ours[..., patch], expected[..., patch]) < 0.05


@pytest.mark.slow
def test_a_solve_led_astray_keeps_its_last_sound_map():
    """Pixels that a bilinear peak barely touches let float32's rounding grow without end."""
    acquisition = tiny(sky={"nside": 16, "projection": "bilinear"}, noise={"years": 3})
    observation, _ = miscalibrated(acquisition)
    network = qubicml.network_for(observation)
    maps = network.reconstruct(observation)
    network.solver = network.solver.model_copy(update={"noise_share": 0, "tolerance": 1e-9})
    pushed = network.reconstruct(observation)
    assert pushed.solution.failed and max(pushed.history[50:]) > 1000 * min(pushed.history)
    noise = qubicml.rms_error(maps.sigma, 0, maps.patch)
    assert (qubicml.rms_error(pushed.sky, maps.sky, maps.patch) < noise).all()


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ([], "at least one"),
        ("tua", "did you mean 'tau'"),
        (["tau", "tau:detector"], "named twice"),
        ("tau:pixel", "'detector' or 'plane'"),
        ("azimuth:detector", "same for every detector"),
        ("focal_length", "needs the bilinear projection"),
        (Parameter("tau", start=np.nan), "must start between"),
        (Parameter("tau", bounds=(2, 1)), "must rise"),
        (Parameter("tau", prior=(0.01, 0)), "sigma above zero"),
        (Parameter("tau", "detector", start=[0.01, 0.02]), "2 values"),
    ],
)
def test_refusals(slow_detectors, parameters, message):
    with pytest.raises(qubicml.InputError, match=message):
        fit_to(slow_detectors, parameters)
