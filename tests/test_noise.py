import numpy as np
import pytest
import torch
from conftest import make_acquisition, random_sky, relative_error

import qubicml
from qubicml.data.noise_estimation import fit_noise

RED = {"knee_hz": 0.05, "slope": 1.5, "common_knee_hz": 0.03, "common_slope": 2.5}


def gaps(shape, share=0.05, length=8, seed=0):
    """Runs of flagged samples."""
    runs = np.random.default_rng(seed).random((*shape[:-1], shape[-1] // length + 1)) < share
    return runs.repeat(length, axis=-1)[..., : shape[-1]]


@pytest.mark.parametrize(("period", "rms"), [(1, 3.32e-17), (0.01, 3.32e-16)])
def test_white_level(period, rms):
    noise = {"detector_nep": 4.7e-17, "photon": False, "years": None}
    acquisition = make_acquisition(scan={"period_s": period}, noise=noise)
    draw = qubicml.NoiseModel.of(acquisition).draw(acquisition, 0)
    assert draw.astype(float).std() == pytest.approx(rms, rel=0.01, abs=0)


def test_seeds(small):
    sky = random_sky(small)
    first, other = (qubicml.observe(small, sky, presmoothed=True) for _ in range(2))
    assert not np.array_equal(first.tod, other.tod)
    assert np.array_equal(
        first.tod, qubicml.observe(small, sky, presmoothed=True, seed=first.seed).tod
    )


def test_draws_have_the_models_cross_spectrum():
    from scipy.signal import welch

    acquisition = make_acquisition(31, scan={"pointings": 2**16}, noise=RED | {"photon": False})
    model = qubicml.NoiseModel.of(acquisition)
    draw = model.draw(acquisition, 0)[0] / model.sigma.T
    frequency, own = welch((draw[0] - draw[1]) / np.sqrt(2), nperseg=1024)
    _, together = welch(draw.mean(0), nperseg=1024)
    expected = 2 * (1 + (0.05 / frequency[8:]) ** 1.5)
    for part in np.array_split(np.arange(len(expected)), [10, 60]):
        assert np.mean((own[8:] / expected)[part]) == pytest.approx(1, abs=0.1)
        common = expected / len(draw) + 2 * (0.03 / frequency[8:]) ** 2.5
        assert np.mean((together[8:] / common)[part]) == pytest.approx(1, abs=0.1)


class TestCorrelatedWeights:
    @pytest.fixture
    def problem(self):
        """Small enough to write out H, and the covariance of the samples that are kept."""
        scan = {
            "kind": "sweep",
            "duration_h": 0.125,
            "azimuth_speed_deg_s": 1.3,
            "pitch_speed_deg_s": 0.3,
        }
        noise = {"knee_hz": 0.05, "common_knee_hz": 0.1}
        acquisition = make_acquisition(
            31, sky={"nside": 8}, scan=scan, instrument={"tau_s": 1.5}, noise=noise
        )
        model, valid = qubicml.NoiseModel.of(acquisition), ~gaps(acquisition.tod_shape)
        samples, unit = valid.shape[-1], model.sigma.max()
        frequency = np.maximum(np.fft.rfftfreq(2 * samples), 0.5 / samples)
        lags = np.abs(np.arange(samples) - np.arange(samples)[:, None])
        own, common = (
            np.fft.irfft(power)[lags] for power in (1 + 0.05 / frequency, (0.1 / frequency) ** 2)
        )
        sigma, coupling = model.sigma[0] / unit, model.coupling[0] / unit
        covariance = np.kron(np.diag(sigma**2), own) + np.kron(np.outer(coupling, coupling), common)
        seen = acquisition.operator() @ qubicml.Embedding(
            acquisition.sky_space, acquisition.table.pixels
        )
        return acquisition, model, valid, seen.dense().numpy() / unit, covariance, unit

    def test_the_maps_variance_is_near_the_least_possible(self, problem):
        acquisition, model, valid, matrix, covariance, unit = problem
        kept = valid.ravel()
        best = np.linalg.pinv(
            matrix[kept].T @ np.linalg.solve(covariance[kept][:, kept], matrix[kept]), 1e-10
        )
        deep = np.square(matrix).sum(0) > 0.05 * np.square(matrix).sum(0).max()

        def error(noise):
            columns = matrix.T.reshape(-1, *acquisition.timeline_space.shape)
            weighted = (
                noise.weights(acquisition, valid)(columns).numpy().reshape(len(columns), -1)
                * unit**2
            )
            estimator = np.linalg.pinv(weighted @ matrix, 1e-10) @ weighted
            assert not estimator[:, ~kept].any()
            np.testing.assert_allclose(
                (estimator @ matrix)[deep], np.eye(len(deep))[deep], atol=1e-5
            )
            return np.sqrt(
                np.diag(estimator @ covariance @ estimator.T)[deep].mean()
                / best.diagonal()[deep].mean()
            )

        assert 1 <= error(model) < 1.1
        assert error(model.white()) > 1.3

    @pytest.mark.parametrize("method", ["network", "pcg"])
    def test_both_methods_are_unbiased(self, method):
        acquisition = make_acquisition(noise=RED, scan={"scans": 2, "gap_s": 50, "pointings": 300})
        sky = random_sky(acquisition)
        tod = qubicml.observe(acquisition, sky, noiseless=True, presmoothed=True).tod
        observation = qubicml.Observation.from_timelines(acquisition, tod, gaps(tod.shape))
        maps = qubicml.reconstruct(observation, method)
        assert (qubicml.rms_error(maps.sky, sky, maps.patch) < 0.05).all()


class TestBadSamples:
    def test_flags_nan_and_dead_detectors_are_left_out(self, small, small_network):
        sky = random_sky(small)
        tod = qubicml.observe(small, sky, noiseless=True, presmoothed=True).tod
        flags = gaps(tod.shape)
        flags[0, :5] = False
        tod[flags] = 1e-12
        tod[0, 0, 5:9], tod[0, 1, 7], tod[0, 2, 0] = np.nan, np.inf, qubicml.UNSEEN
        tod[0, 3], tod[0, 4] = 0, 3e-18
        before = tod.copy()
        observation = qubicml.Observation.from_timelines(small, tod, flags)
        np.testing.assert_array_equal(tod, before)
        assert observation.flagged == flags.sum() + 6 + 2 * 600
        # This network was set up with no flags.
        for maps in (
            small_network.reconstruct(observation),
            qubicml.reconstruct(observation, "pcg"),
        ):
            assert (qubicml.rms_error(maps.sky, sky, maps.patch) < 0.05).all()
            assert maps.coverage.sum() == pytest.approx(tod.size - observation.flagged)
        with pytest.raises(ValueError, match="NaN"):
            small_network(tod)

    @pytest.mark.parametrize(
        ("spoil", "cause"),
        [
            (lambda tod: tod[0].T, r"shape \(600, 248\)"),
            (lambda tod: tod * np.nan, "every sample"),
            (lambda tod: tod * 1e18, "not in W"),
            (lambda tod: tod.astype(int), "int64"),
        ],
    )
    def test_refusals(self, small, small_observation, spoil, cause):
        with pytest.raises(qubicml.InputError, match=cause):
            qubicml.Observation.from_timelines(small, spoil(small_observation.tod))


class TestEstimation:
    @pytest.mark.parametrize("flagged", [False, True])
    def test_the_model_is_recovered(self, flagged):
        acquisition = make_acquisition(
            4, scan={"pointings": 4000, "scans": 2, "gap_s": 99}, noise=RED
        )
        model = qubicml.NoiseModel.of(acquisition)
        valid = ~gaps(acquisition.tod_shape) if flagged else None
        found = fit_noise(model.draw(acquisition, 1), valid, acquisition)
        np.testing.assert_allclose(found.sigma, model.sigma, rtol=0.08)
        assert np.median(found.knee) == pytest.approx(0.05, rel=0.15)
        assert found.slope[0, 0] == pytest.approx(1.5, abs=0.2)
        assert found.common_knee[0] == pytest.approx(0.03, rel=0.25)
        assert found.common_slope[0] == pytest.approx(2.5, abs=0.4)

    def test_one_detectors_own_wander_is_no_common_mode(self):
        acquisition = make_acquisition(8, scan={"pointings": 2000})
        true = qubicml.NoiseModel.of(acquisition)
        noise = true.draw(acquisition, 0)
        noise[0, 3] += true.sigma[0, 3] * np.random.default_rng(0).standard_normal(2000).cumsum()
        assert (fit_noise(noise, None, acquisition).sigma > 0.8 * true.sigma).all()

    def test_white_noise_under_a_bright_sky_is_found_white(self):
        acquisition = make_acquisition(noise={"estimate": True})
        observation = qubicml.observe(
            acquisition, 10 * random_sky(acquisition), presmoothed=True, seed=0
        )
        assert observation.noise is None
        found = qubicml.estimate_noise(observation)
        assert not found.knee.any() and not found.common_knee.any()
        assert np.mean(found.sigma / qubicml.NoiseModel.of(acquisition).sigma) == pytest.approx(
            1, abs=0.02
        )

    @pytest.mark.slow
    def test_estimated_weights_do_as_well_as_the_true_ones(self):
        acquisition = make_acquisition(
            scan={"pointings": 2000}, noise=RED | {"common_knee_hz": 0.3, "estimate": True}
        )
        sky, model = random_sky(acquisition), qubicml.NoiseModel.of(acquisition)
        observation = qubicml.observe(acquisition, sky, presmoothed=True, seed=0)
        networks = [
            None,
            *(qubicml.Network(acquisition, noise=n, train=False) for n in (model, model.white())),
        ]
        # The cleaning would find the drifts that white weights leave.
        data = observation, observation, qubicml.Dataset(observation, clean=False)
        maps = [qubicml.reconstruct(x, network=n) for x, n in zip(data, networks, strict=True)]
        estimated, true, white = (qubicml.rms_error(m.sky, sky, m.patch) for m in maps)
        assert (estimated < 1.05 * true).all() and (white > 2 * true).all()


def test_weights_far_below_the_white_level_do_not_end_the_solve_at_zero():
    acquisition = make_acquisition(4, sky={"nside": 16}, noise={"knee_hz": 3000})
    sky = random_sky(acquisition)
    observation = qubicml.observe(acquisition, sky, presmoothed=True, seed=0)
    tight = acquisition.settings.replace(solver={"noise_share": 1e-3}).solver
    maps, best = (qubicml.reconstruct(observation, solver=solver) for solver in (None, tight))
    noise = qubicml.rms_error(best.sky, sky, maps.patch)
    assert (qubicml.rms_error(maps.sky, best.sky, maps.patch) < 0.3 * noise).all()


def test_weights_are_safe_in_float32(small):
    weights = qubicml.WhiteWeights(small.timeline_space, 1e-21)
    tod = torch.full(small.timeline_space.shape, 1e-20)
    assert relative_error(weights(tod), np.full(tod.shape, 1e22)) < 1e-6
