"""A fit is the same however its data are divided between observations, chunks and ranks."""

from dataclasses import replace

import healpy
import numpy as np
import pytest
from conftest import random_sky, relative_error
from test_calibration import assert_recovers, fit_to, miscalibrated, tiny
from test_scale import BIN, mpiexec

import qubicml
from qubicml.fitting.calibration import Calibration

TRUTH = {"tau": 0.03, "gain": 1.05}


def in_chunks(paths):
    """With room for about 350 samples of a fit."""
    needs = qubicml.Dataset(paths).outlines[0].needs
    return qubicml.Dataset(paths, needs.total(1300) / 2**30)


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    """Its τ is three times what it states, so its first chunks have too short a warm-up."""
    observation, sky = miscalibrated(tiny(noise={"years": 3e4}, scan={"period_s": 0.0064}), **TRUTH)
    path = tmp_path_factory.mktemp("calibration") / "obs.h5"
    qubicml.write_observation(path, observation)
    return observation, sky, path


def test_two_observations_at_other_sampling_rates():
    scans = {"period_s": 0.0128, "seed": 2}, {"period_s": 0.0064}
    pairs = [miscalibrated(tiny(scan=x), seed, **TRUTH) for seed, x in enumerate(scans)]
    alone = [fit_to(pair, TRUTH) for pair in pairs]
    both = fit_to(([pair[0] for pair in pairs], pairs[0][1]), TRUTH)
    assert_recovers(both, TRUTH)
    expected = np.linalg.inv(sum(np.linalg.inv(fit.covariance) for fit in alone))
    np.testing.assert_allclose(both.covariance, expected, rtol=0.02)
    assert both.residuals is None and both.detector_chi_squared == pytest.approx(1, abs=0.2)


def test_other_detectors_share_only_shared_values():
    sky = random_sky(tiny())
    observations = [miscalibrated(tiny(n), n, sky, **TRUTH)[0] for n in (16, 31)]
    unknown = [observations[0], replace(observations[1], noise=None)]
    assert_recovers(fit_to((unknown, sky), TRUTH), TRUTH)
    with pytest.raises(qubicml.InputError, match="observation 1 has other detectors"):
        fit_to((observations, sky), "gain:detector")


@pytest.mark.parametrize("blind", [False, True])
def test_chunks_give_the_fit_of_the_whole(stored, blind, tmp_path):
    observation, sky, path = stored
    dataset, wanted = in_chunks(path), ["tau", "gain:detector"]
    if blind:  # with few pixels, since each iteration of each solve reads the file
        coarse = tiny(sky={"nside": 2}, noise={"years": 3e4})
        observation, sky, wanted = miscalibrated(coarse)[0], None, ["tau"]
        qubicml.write_observation(tmp_path / "coarse.h5", observation)
        dataset = in_chunks(tmp_path / "coarse.h5")
    whole = fit_to((observation, sky), wanted)
    chunked = Calibration(dataset, wanted, sky, presmoothed=True)
    assert not chunked._dataset.resident and len(chunked._dataset.chunks) > 1
    for name, estimate in whole.estimates.items():
        assert (abs(chunked.fit[name].value - estimate.value) < 0.1 * estimate.sigma).all()
        np.testing.assert_allclose(chunked.fit[name].sigma, estimate.sigma, rtol=0.02)
    assert chunked.fit.chi_squared == pytest.approx(whole.chi_squared, rel=1e-3)
    chunked.write_residuals([tmp_path / "left.h5"])
    left = qubicml.read_observation(tmp_path / "left.h5")
    assert left.valid is None and relative_error(left.tod, whole.residuals) < 0.02


def test_noise_is_estimated_from_chunks(stored):
    observation, sky, path = stored
    stated = fit_to((observation, sky), TRUTH)
    estimated = fit_to((in_chunks(path), sky), TRUTH, estimate_noise=True)
    np.testing.assert_allclose(estimated["tau"].sigma, stated["tau"].sigma, rtol=0.1)


def test_chunks_give_the_map_errors_of_the_whole(stored):
    observation, sky, path = stored
    fit = fit_to((observation, sky), "tau")
    whole, chunked = (qubicml.MapErrors(fit, x) for x in (observation, in_chunks(path)))
    patch = whole.maps.patch[0]
    assert relative_error(chunked.calibration[..., patch], whole.calibration[..., patch]) < 0.05


def test_two_ranks_give_one_ranks_fit(stored, tmp_path):
    observation, sky, path = stored
    healpy.write_map(tmp_path / "sky.fits", sky, column_units="uK_CMB", dtype=float)
    options = "--fit tau,gain:detector --sky sky.fits --presmoothed --estimate-noise -o fit.json"
    options += " --residuals left.h5"
    done = mpiexec("-n", 2, "-wdir", tmp_path, BIN / "qubicml", "calibrate", path, *options.split())
    assert done.returncode == 0 and done.stdout.count("known sky") == 1, done.stderr
    whole = fit_to((observation, sky), ["tau", "gain:detector"], estimate_noise=True)
    shared = qubicml.read_fit(tmp_path / "fit.json")
    assert abs(shared["tau"].value - whole["tau"].value) < 0.1 * whole["tau"].sigma
    np.testing.assert_allclose(shared.detector_chi_squared, whole.detector_chi_squared, rtol=1e-3)
    assert (
        relative_error(qubicml.read_observation(tmp_path / "left.h5").tod, whole.residuals) < 0.02
    )


def test_a_cleaned_dataset_is_fitted_without_its_faults():
    observation, sky = miscalibrated(tiny(4), gain=1.05)
    sigma = observation.noise.sigma[..., None]
    tod = observation.tod + 1000 * sigma * np.random.default_rng(0).standard_normal(sigma.shape)
    faulty = replace(observation, tod=tod.astype(np.float32))
    assert_recovers(fit_to((qubicml.clean(faulty)[0], sky), "gain"), {"gain": 1.05})
