"""Against what qubicsoft computed."""

import h5py
import numpy as np
import pytest
from conftest import from_reference, relative_error

import qubicml
from qubicml.instrument.photon_noise import photon_nep

SINGLE = ["fi150", "fi220", "fi150_bilinear", "td150_sweep"]
CASES = [*SINGLE, "dual_band", "wide_band"]


@pytest.fixture
def case(request, reference):
    folder = reference / request.param
    with h5py.File(folder / "expected.h5") as expected:
        skies = [qubicml.read_sky(path) for path in sorted(folder.glob("sky_*.fits"))]
        yield from_reference(folder), np.array(skies), expected


@pytest.mark.parametrize("case", CASES, indirect=True)
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_timelines(case, dtype):
    acquisition, skies, expected = case
    chain, theirs = acquisition.operator(), expected["tod"][()].astype(float)
    ours = chain(skies.reshape(chain.input_space.shape).astype(dtype)).numpy()
    assert ours.dtype == dtype
    assert np.mean(np.abs(ours - theirs) < 1e-5 * theirs.std()) >= 0.999


@pytest.mark.parametrize("case", CASES, indirect=True)
def test_factors_and_peaks(case):
    acquisition, _, expected = case
    chain, instrument = acquisition.operator(), acquisition.instrument
    count, close = len(instrument.sub_bands), np.testing.assert_allclose
    close(instrument.detector_centres, expected["detector_center_m"], rtol=1e-6)
    close(
        acquisition.pointing.galactic_to_instrument, expected["galactic_to_instrument"], atol=1e-12
    )
    for band, frequency in enumerate(instrument.frequencies):
        theirs = expected[f"subband_{band}"]
        for symbol in "UTAFDI":
            factor = chain[symbol].factor.numpy()
            close(
                factor.reshape(count, -1)[band] if factor.ndim else factor,
                theirs[symbol][()],
                rtol=1e-6,
            )
        close(1e9 * frequency, theirs["frequency_hz"][()], rtol=1e-9)
        close(instrument.peak_fwhm(frequency), theirs["peak_fwhm_rad"][()], rtol=1e-6)
        close(instrument.peaks.weight[band], theirs["peak_weight"], rtol=1e-6)
        close(instrument.peaks.theta[band], theirs["peak_theta_rad"], rtol=1e-6)


@pytest.mark.parametrize("case", SINGLE, indirect=True)
def test_photon_nep(case):
    acquisition, _, expected = case
    ours = photon_nep(acquisition.instrument, acquisition.settings.instrument.bands_ghz[0])
    np.testing.assert_allclose(ours, expected["subband_0/photon_nep"], rtol=1e-6)


@pytest.mark.parametrize("case", ["fi150"], indirect=True)
def test_adjoint(case):
    acquisition, _, expected = case
    ours = acquisition.operator().T(expected["tod"][()].astype(float)).numpy()
    theirs = expected["adjoint_of_tod"][()]
    seen = theirs[0, 0] != 0
    assert np.array_equal(ours[0, 0] != 0, seen)
    scale = theirs[..., seen].std(-1, keepdims=True)
    assert np.mean(np.abs(ours - theirs)[..., seen] < 1e-5 * scale) >= 0.999


@pytest.mark.parametrize("name", ["fi150", "td150_sweep"])
def test_a_seed_gives_qubicsofts_scan(reference, name):
    theirs = from_reference(reference / name)
    ours = qubicml.Acquisition(theirs.settings).pointing
    np.testing.assert_allclose(
        ours.galactic_to_instrument, theirs.pointing.galactic_to_instrument, atol=1e-9
    )
    if name == "fi150":  # qubicsoft does not seed the plate of a sweep
        np.testing.assert_array_equal(ours.angle_hwp, theirs.pointing.angle_hwp)


@pytest.mark.parametrize("name", ["fi220", "td150_sweep", "dual_band"])
def test_calibration_files_give_the_built_in_instrument(shared, reference, name):
    built_in = from_reference(reference / name)
    settings = qubicml.read_settings(
        reference / name / "settings.dict", shared / "qubic" / "calfiles"
    )
    loaded = qubicml.Acquisition(settings, built_in.pointing)
    assert loaded.instrument.hardware.optics == built_in.instrument.hardware.optics
    sky = np.random.default_rng(0).standard_normal(built_in.sky_space.shape)
    assert relative_error(loaded.operator()(sky), built_in.operator()(sky)) < 1e-9


class TestMapMaking:
    @pytest.fixture
    def job(self, reference):
        folder = reference / "fi150_mapmaking"
        observation = qubicml.import_timelines(folder / "tod.h5", from_reference(folder))
        with h5py.File(folder / "expected.h5") as file:
            expected = {name: file[name][()] for name in ("coverage_s", "noise_sigma_w", "pcg_map")}
        return observation, qubicml.read_sky(folder / "sky_0.fits")[None], expected

    def test_default_network(self, job):
        observation, sky, expected = job
        maps = qubicml.reconstruct(observation)
        assert maps.status is qubicml.Status.CONVERGED
        assert maps.passes <= 10
        np.testing.assert_allclose(observation.noise.sigma[0], expected["noise_sigma_w"], rtol=1e-6)
        assert relative_error(maps.coverage[0], expected["coverage_s"]) < 1e-5
        for region in (maps.patch, maps.edge):
            theirs = qubicml.rms_error(expected["pcg_map"], sky, region)
            np.testing.assert_allclose(qubicml.rms_error(maps.sky, sky, region), theirs, rtol=0.05)
        pulls = ((maps.sky - sky) / maps.sigma)[0][:, maps.patch[0]]
        np.testing.assert_allclose(pulls.std(-1), 1, atol=0.05)

    @pytest.mark.slow
    def test_pcg(self, job):
        observation, sky, expected = job
        maps = qubicml.reconstruct(observation, "pcg")
        assert maps.status is qubicml.Status.CONVERGED
        theirs = qubicml.rms_error(expected["pcg_map"], sky, maps.patch)
        assert (qubicml.rms_error(maps.sky, expected["pcg_map"], maps.patch) < 0.02 * theirs).all()

    @pytest.mark.slow
    def test_minimum_error_network_on_unseen_skies(self, job):
        observation, sky, expected = job
        network = qubicml.Network(observation.acquisition, "minimum-error")
        unbiased = qubicml.network_for(observation)
        assert network.count_parameters() < 40
        trials = [(observation.tod, sky, expected["pcg_map"])]
        for tod, truth in qubicml.simulated_examples(observation.acquisition, 2, seed=5):
            projected, _ = unbiased.graph.back_project(unbiased._timelines(tod))
            converged = qubicml.pcg(unbiased.graph, projected, unbiased["P"].precondition)
            trials.append((tod, truth, unbiased.graph.embedding(converged.sky)))
        maps = unbiased.reconstruct(observation)
        for tod, truth, pcg_map in trials:
            estimate = network(tod)
            for region in (maps.patch, maps.edge):
                ours, pcg, zero = (
                    qubicml.rms_error(x, truth, region)[0] for x in (estimate, pcg_map, 0 * truth)
                )
                assert ours[1] < min(0.6 * pcg[1], zero[1])
                assert ours[0] < 1.05 * pcg[0]
