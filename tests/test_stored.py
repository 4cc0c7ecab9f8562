"""Files that earlier releases wrote open, and mean what they meant."""

import json
import shutil

import h5py
import healpy
import numpy as np
import pytest
from conftest import ROOT

import cmbclean
import qubicml
from qubicml.pipeline.ledger import Ledger

STORED = ROOT / "tests" / "stored"
RUN = STORED / "run_v1"


def test_an_observation_a_network_and_maps():
    observation = qubicml.read_observation(STORED / "observation_v1.h5")
    assert observation.flagged == 3 and observation.noise.knee.all()
    maps = qubicml.load_network(STORED / "network_v1.h5").reconstruct(observation)
    stored = np.array([qubicml.read_sky(STORED / "maps_v1.fits.gz", band=n) for n in range(2)])
    assert np.array_equal(np.isnan(stored), maps.sky == qubicml.UNSEEN)
    assert np.nanmax(np.abs(stored - maps.sky) / maps.sigma) < 0.3


def test_an_observation_with_absent_rows():
    """Its timelines are stored without rows 7 and 8, and row 15 had no azimuth."""
    observation = qubicml.read_observation(STORED / "absent_rows_v1.h5")
    assert observation.acquisition.pointing.scan_starts == [0]
    assert np.flatnonzero(~observation.valid[0, 0]).tolist() == [7, 8, 15]
    expected = 1e-18 * np.arange(1, 25) * observation.valid[0, 0]
    np.testing.assert_allclose(observation.tod[0, 0], expected, rtol=1e-6)


def test_maps_with_and_without_their_goodness_of_fit(tmp_path):
    old = qubicml.read_maps(STORED / "maps_v1.fits.gz")
    qubicml.write_maps(tmp_path / "again.fits", old)
    assert np.isnan(old.chi_squared.reduced)
    assert np.array_equal(qubicml.read_maps(tmp_path / "again.fits").sky, old.sky)

    observation = qubicml.read_observation(STORED / "observation_external_v1.h5")
    assert [x.frequency_ghz for x in observation.external] == pytest.approx([143.5, 350.4], abs=0.1)
    fresh, stored = (
        qubicml.reconstruct(observation),
        qubicml.read_maps(STORED / "maps_chi2_v1.fits.gz"),
    )
    assert np.abs((fresh.sky - stored.sky) / fresh.sigma).max() < 0.3
    assert stored.chi_squared.reduced == pytest.approx(fresh.chi_squared.reduced, 1e-3)


def test_networks_of_version_2():
    observation = qubicml.read_observation(STORED / "observation_v1.h5")
    one = qubicml.load_network(STORED / "network_v2.h5").reconstruct(observation)

    def part(start, stop):
        arrays = (x[..., start:stop] for x in (observation.tod, observation.valid))
        acquisition = observation.acquisition.part(start, stop)
        return qubicml.Observation(acquisition, *arrays, observation.noise)

    halves = qubicml.Dataset([part(0, 50), part(50, 100)])
    two = qubicml.load_network(STORED / "dataset_network_v2.h5", dataset=halves).reconstruct()
    for maps, fresh in (one, qubicml.reconstruct(observation)), (two, qubicml.reconstruct(halves)):
        assert not maps.noise_passes and np.abs((maps.sky - fresh.sky) / maps.sigma).max() < 0.3


def test_errors():
    total, noise, calibration = healpy.read_map(STORED / "errors_v1.fits.gz", (0, 3, 6))
    solved = total > 0
    assert solved.any() and total[solved] == pytest.approx(np.hypot(noise, calibration)[solved])


def test_a_model_its_result_and_a_checkpoint(tmp_path):
    cleaner = cmbclean.load(STORED / "cleaner_v1.safetensors")
    posterior = cleaner.clean(np.random.default_rng(0).normal(0, 50, (7, 768)), 200)
    mean, sigma = healpy.read_map(STORED / "posterior_v1.fits.gz", (0, 1))
    assert np.abs((posterior.mean - mean) / sigma).mean() < 0.1
    assert np.median(posterior.sigma / sigma) == pytest.approx(1, abs=0.05)
    checkpoint = shutil.copy(STORED / "checkpoint_v1.safetensors", tmp_path)
    assert cmbclean.train(cleaner.settings, 0, checkpoint).progress.step == 2


def test_a_run():
    assert "report.html" in Ledger(RUN, {}, False, print).stages["report"]["outputs"]
    cleaner, patch = (
        cmbclean.load(RUN / "cleaner.safetensors"),
        cmbclean.load_patch(RUN / "patch.safetensors"),
    )
    posterior = cleaner.clean(qubicml.read_maps(RUN / "maps.fits.gz"), 20)
    stored = qubicml.read_sky(RUN / "cmb.fits.gz")[:, patch.pixels]
    assert np.abs((posterior.mean - stored) / posterior.sigma).mean() < 0.1

    halves = np.array([qubicml.read_sky(RUN / "halves.fits.gz", band=n) for n in range(4)])
    analysis = cmbclean.Analysis(patch, 8, 10)
    powers = analysis.measure(halves[..., patch.pixels].reshape(2, 2, 3, -1))
    r = json.loads((RUN / "result.json").read_text())["r"]
    assert analysis.tensor_ratio(powers).value == pytest.approx(r["value"], abs=r["sigma"] / 10)


def test_band_powers():
    powers, cmb = qubicml.load_spectra(STORED / "spectra_v1.safetensors")
    r = qubicml.Likelihood(powers, {"dust_amplitude": 0, "dust_slope": 0, "dust_index": 0}).fit().r
    assert r == pytest.approx((0.918, 0.174), abs=2e-3)
    ee = cmb["EE"]
    assert (np.abs(ee.value - ee.theory("EE")[0]) < 3 * ee.sigma).all()


def test_a_newer_format_is_named(tmp_path):
    newer = shutil.copy(STORED / "observation_v1.h5", tmp_path)
    with h5py.File(newer, "a") as file:
        file.attrs["format_version"] = 99
    with pytest.raises(qubicml.InputError, match="version 99 needs a newer"):
        qubicml.read_observation(newer)
