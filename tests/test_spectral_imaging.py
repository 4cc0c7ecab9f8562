import healpy
import numpy as np
import pytest
from astropy import units
from conftest import make_acquisition, random_sky, relative_error

import qubicml
from qubicml.instrument.photon_noise import photon_nep


def banded(sub_bands, maps=1, kind="MB", **sections):
    return make_acquisition(
        3,
        instrument={"config": "FI", "type": kind, "sub_bands": sub_bands, "maps": maps},
        **sections,
    )


@pytest.mark.parametrize("sub_bands", [1, 4, 8])
def test_noise_and_units_do_not_depend_on_the_sub_bands(sub_bands):
    acquisition, single = banded(sub_bands), make_acquisition(3, instrument={"config": "FI"})
    np.testing.assert_allclose(
        photon_nep(acquisition.instrument, 150), photon_nep(single.instrument, 150)
    )
    sky = np.outer([100.0, 0, 0], np.ones(12288))
    maps = qubicml.reconstruct(qubicml.observe(acquisition, sky, noiseless=True))
    np.testing.assert_allclose(maps.sky[:, 0][maps.patch], 100, rtol=1e-3)


def test_one_focal_plane_for_both_bands_counts_the_detector_once():
    dual, wide = (qubicml.NoiseModel.of(banded(2, 2, kind)).sigma ** 2 for kind in ("DB", "UWB"))
    detector = qubicml.NoiseModel.of(banded(2, 2, "DB", noise={"photon": False})).sigma[0] ** 2
    np.testing.assert_allclose(wide[0], dual.sum(0) - detector)


def test_counts_that_do_not_divide_are_refused():
    with pytest.raises(qubicml.InputError, match="8 sub-bands and 3 maps"):
        banded(8, 3)


def test_the_stated_resolution_and_units_are_those_of_the_map():
    acquisition = make_acquisition(
        instrument={"type": "MB", "sub_bands": 4, "maps": 2, "peak_fwhm_deg": 4}
    )
    sky, bands = random_sky(acquisition)[0], acquisition.map_bands()
    assert bands[0].high_ghz == pytest.approx(bands[1].low_ghz)
    assert bands[0].fwhm_deg > 4 > bands[1].fwhm_deg
    for found, band in zip(qubicml.expected_maps(acquisition, sky), bands, strict=True):
        assert (
            relative_error(found[0], healpy.smoothing(sky[0], fwhm=np.radians(band.fwhm_deg)))
            < 3e-3
        )

    at = units.thermodynamic_temperature(acquisition.instrument.frequencies * units.GHz)
    skies = np.zeros((4, 3, 12288))
    skies[:, 0] = (1 * units.MJy / units.sr).to_value(units.uK, at)[:, None]
    observation = qubicml.observe(acquisition, skies, noiseless=True, presmoothed=True)
    maps = qubicml.reconstruct(observation)
    for found, patch, band in zip(maps.sky, maps.patch, bands, strict=True):
        assert found[0, patch].mean() * band.to_mjy_sr == pytest.approx(1, rel=2e-3)


@pytest.mark.slow
def test_a_linear_spectrum_removes_the_bias_of_dust_within_a_map():
    biases = {}
    for spectrum in ("flat", "linear"):
        acquisition = make_acquisition(
            instrument={"type": "MB", "sub_bands": 8, "maps": 2, "spectrum": spectrum}
        )
        skies = np.zeros((8, 3, 12288))
        skies[:, 0] = 20 * (acquisition.instrument.frequencies[:, None] / 150) ** 2.4
        maps = qubicml.reconstruct(
            qubicml.observe(acquisition, skies, noiseless=True, presmoothed=True)
        )
        truth = qubicml.expected_maps(acquisition, skies, presmoothed=True)
        biases[spectrum] = qubicml.rms_error(maps.sky, truth, maps.patch)[:, 0].max()
        np.testing.assert_allclose(
            acquisition.sub_band_shares @ acquisition.sub_band_mixing, np.eye(2), atol=1e-12
        )
    assert biases["flat"] > 0.5 > 5 * biases["linear"]


@pytest.mark.slow
def test_reported_covariance_matches_100_noise_draws():
    acquisition = banded(4, 4, "DB", scan={"pointings": 500}, sky={"nside": 64})
    truth = qubicml.expected_maps(
        acquisition, qubicml.simulate_sky(64, acquisition.instrument.frequencies, seed=0)
    )
    network, signal = qubicml.Network(acquisition), acquisition.operator()(truth).float().numpy()
    noises = (network.noise.draw(acquisition, seed) for seed in range(100))
    draws = list(network.reconstruct_many(signal + noise for noise in noises))
    maps = draws[0]
    pulls = (np.array([draw.sky_seen for draw in draws]) - truth[..., maps.pixels]) / maps.sigma[
        ..., maps.pixels
    ]
    for region in (maps.patch, maps.edge):
        for band, where in enumerate(region[:, maps.pixels]):
            np.testing.assert_allclose(
                np.sqrt((pulls[:, band][..., where] ** 2).mean((0, 2))), 1, atol=0.1
            )
    both = maps.patch.all(0)
    covariance = maps.band_covariance()[..., both]
    stated = (covariance / (maps.sigma[:, 0, both] * maps.sigma[:, None, 0, both])).mean(-1)
    on_both = pulls[:, :, 0, both[maps.pixels]]
    np.testing.assert_allclose(
        np.einsum("dap,dbp->ab", on_both, on_both) / on_both[:, 0].size, stated, atol=0.1
    )
    # Sub-bands' peaks part by about a pixel here, so two maps are only partly confused: the draws
    # above confirm the stated −0.52 and −0.49 to 0.1.
    assert stated[0, 1] < -0.4 and stated[2, 3] < -0.4
    assert stated[1, 2] == 0


class TestPrior:
    def test_both_methods_give_the_posterior_mean(self):
        acquisition = make_acquisition(20, sky={"nside": 8}, scan={"pointings": 40})
        sky, sigma = random_sky(acquisition), np.array([[3.0], [5], [5]])
        external = sky + sigma * np.random.default_rng(1).standard_normal(sky.shape)
        observation = qubicml.observe(acquisition, sky, presmoothed=True, seed=0)
        prior = qubicml.external_prior(acquisition, external, sigma)

        pixels = acquisition.table.pixels
        matrix = (
            (acquisition.operator() @ qubicml.Embedding(acquisition.sky_space, pixels))
            .dense()
            .numpy()
        )
        whitened = matrix / observation.noise.sigma[0].repeat(40)[:, None]
        known = (np.ones(len(pixels)) / sigma**2).ravel()
        data = (observation.tod[0] / observation.noise.sigma.T).ravel()
        covariance = np.linalg.inv(whitened.T @ whitened + np.diag(known))
        expected = covariance @ (whitened.T @ data + known * external[:, pixels].ravel())
        for method in ("network", "pcg"):
            maps = qubicml.reconstruct(observation, method, prior=prior)
            assert maps.solved_seen.all()
            assert np.std((maps.sky_seen.ravel() - expected) / np.sqrt(covariance.diagonal())) < 0.1

    def test_unknown_pixels_are_left_to_the_timelines(self, small, small_observation):
        prior = qubicml.external_prior(small, np.full(small.sky_space.shape, qubicml.UNSEEN), 1.0)
        with_prior, without = (
            qubicml.reconstruct(small_observation, prior=p) for p in (prior, None)
        )
        np.testing.assert_allclose(with_prior.sky, without.sky, rtol=1e-6)


class TestBeams:
    @pytest.fixture
    def with_files(self, shared):
        def build(frequency, **calibration):
            files = calibration | {"folder": shared / "qubic" / "calfiles"}
            return make_acquisition(
                instrument={"config": "FI", "frequency_ghz": frequency}, calibration=files
            )

        return build

    def test_peaks_from_a_file_count_the_secondary_beam_once(self, with_files):
        peaks = "CalQubic_Synthbeam_Analytical_220_FI.fits"
        analytic, from_file = with_files(220), with_files(220, peaks=peaks)
        sky = random_sky(analytic)
        assert relative_error(from_file.operator()(sky), analytic.operator()(sky)) < 1e-6
        held = with_files(220, peaks=peaks, peaks_hold_secondary_beam=True).operator()["D"].factor
        beam = analytic.instrument.hardware.beam(analytic.instrument.detector_angles, 220)
        assert (
            relative_error(held.numpy().ravel() * beam, analytic.operator()["D"].factor.flatten())
            < 1e-12
        )

    def test_a_peaks_file_for_other_frequencies_or_detectors_is_refused(self, with_files):
        with pytest.raises(qubicml.InputError, match="220 GHz, not 150"):
            with_files(150, peaks="CalQubic_Synthbeam_Analytical_220_FI.fits")
        with pytest.raises(qubicml.InputError, match="10 detectors, not 992"):
            with_files(151, peaks="CalQubic_Synthbeam_Calibrated_Multifreq_FI.fits")

    @pytest.mark.parametrize("shape", ["fitted_beam", "multi_freq"])
    @pytest.mark.parametrize("frequency", [140, 150, 220])
    def test_primary_beams_integrate_to_their_solid_angle(self, with_files, shape, frequency):
        beam = with_files(frequency, beam_shape=shape).instrument.hardware.beam
        theta = np.linspace(0, np.pi / 4, 2000)
        integral = 2 * np.pi * np.trapezoid(beam(theta, frequency) * np.sin(theta), theta)
        assert beam.shape == shape
        assert integral == pytest.approx(beam.solid_angle(frequency), rel=0.1)
