"""Components straight from the timelines, with their spectra fitted."""

from dataclasses import replace
from functools import cache

import healpy
import numpy as np
import pytest
from astropy.io import fits
from conftest import ROOT, make_acquisition
from scipy.constants import c, h, k
from test_scale import memory_for

import qubicml
from qubicml.data.external import bandpass
from qubicml.data.simulation import smooth
from qubicml.sky.foregrounds import DUST

BETA = 1.62
SHARP = {"config": "FI", "type": "DB", "sub_bands": 4, "maps": 2, "peak_gaussian": False}


def dual_band(instrument=None, **sections):
    defaults = {"sky": {"nside": 16}, "scan": {"pointings": 200, "seed": 1}}
    return make_acquisition(16, instrument=SHARP | (instrument or {}), **defaults | sections)


@cache
def components(nside=16):
    """The CMB, dust, and a third map for synchrotron or CO."""
    harmonics, generator = qubicml.Harmonics(qubicml.SkySpace(nside)), np.random.default_rng(1)
    dust, third = (DUST.draw(harmonics, np.array([150.0]), generator)[0] for _ in range(2))
    return np.array([qubicml.simulate_sky(nside, foregrounds=False, seed=1), dust, third / 10])


def law(frequencies, index, temperature=None):
    """Written out afresh: µK_CMB over that at 150 GHz, as (frequency, 1, pixel)."""
    nu = 1e9 * np.r_[150, frequencies][:, None, None]
    x = h * nu / (k * 2.7255)
    emitted = (nu / nu[0]) ** index * np.expm1(x) ** 2 / (x**2 * np.exp(x))
    emitted = emitted * nu / np.expm1(h * nu / (k * temperature)) if temperature else emitted
    return emitted[1:] / emitted[0]


def sky_at(frequencies, beta=BETA, synchrotron=0, nside=16):
    cmb, dust, third = components(nside)
    return cmb + law(frequencies, beta, 20) * dust + synchrotron * law(frequencies, -2.9) * third


def planck(bands=(143, 217, 353), beams=False, nside=16, **sky):
    external, generator = [], np.random.default_rng(5)
    for band in (qubicml.PLANCK[name] for name in bands):
        frequencies, weights = bandpass(band)
        seen = np.tensordot(weights, sky_at(frequencies, nside=nside, **sky), 1)
        seen = smooth(seen[None], nside, np.radians(band.fwhm_deg))[0] if beams else seen
        one = replace(qubicml.ExternalMap.of(band, seen), fwhm_deg=band.fwhm_deg * beams)
        external.append(one.with_noise(generator))
    return tuple(external)


def observe(acquisition, skies=None, seed=2, **options):
    skies = sky_at(acquisition.instrument.frequencies) if skies is None else skies
    return qubicml.observe(acquisition, skies, seed=seed, **{"presmoothed": True} | options)


def assert_within_errors(result, truth=None, low=0.75, high=1.25):
    truth = (components() if truth is None else truth)[: len(result.names)]
    pulls = ((result.sky - truth) / result.sigma)[..., result.patch.all(0)]
    widths = np.sqrt(np.square(pulls).mean((1, 2)))
    assert result.status is qubicml.Status.CONVERGED
    assert (low < widths).all() and (widths < high).all(), widths


def assert_near(estimate, truth, most_error):
    assert (np.abs(estimate.values - truth) < 4 * estimate.errors).all(), estimate
    assert np.median(estimate.errors) < most_error


@pytest.fixture(scope="module")
def observation():
    return replace(observe(dual_band()), external=planck())


@pytest.fixture(scope="module")
def result(observation):
    return qubicml.separate(observation, fit="beta_dust", splits=["detector"])


def test_the_index_and_the_maps(result):
    assert_near(result.fitted["beta_dust"], BETA, 0.002)
    assert_within_errors(result)
    assert result.chi_squared.reduced == pytest.approx(1, abs=0.03) and not result.undetermined
    assert result.splits["detector"].chi_squared.mean() == pytest.approx(1, abs=0.2)


def test_the_indexs_error_moves_the_maps_as_stated(observation, result):
    beta, patch = result.fitted["beta_dust"], result.patch[0, result.pixels]
    moved = qubicml.separate(observation, beta_dust=beta.value + 20 * beta.error)
    change, shift = (moved.sky_seen - result.sky_seen)[:, 0, patch] / 20, result.shifts_seen[0]
    assert np.abs(change.mean(1)) == pytest.approx(np.abs(shift[:, 0, patch].mean(1)), rel=0.1)


def test_the_command_on_qubicsofts_file(run, shared):
    run("import", shared / "qubic" / "pipelines" / "cmm_db.h5", "-o", "obs.h5")
    arguments = "--components", "dust,cmb", "--fit", "beta_dust", "--beta-dust", 1.65
    status, output = run("separate", "obs.h5", *arguments, "-o", "c.fits")
    header = fits.getheader("c.fits", 1)
    assert status == 0 and "beta_dust: 1.54" in output
    assert abs(header["BETA_D"] - 1.54) < 3 * header["BETA_D_E"] < 0.003
    assert (header["EXTNAME"], header["STATUS"], header["TEMP_D"]) == ("DUST", "converged", 20)
    assert qubicml.read_maps("c.fits").chi_squared.reduced == pytest.approx(1, abs=0.01)


def test_a_wrong_index_is_reported(run, observation):
    qubicml.write_observation("obs.h5", observation)
    status, output = run("separate", "obs.h5", "--beta-dust", 1.3, "--no-cleaning", "-o", "c.fits")
    assert status == 3 and "does not fit" in output
    assert fits.getval("c.fits", "STATUS", 2) == qubicml.Status.MISFIT


@pytest.mark.parametrize("smoothed", [True, False])
def test_the_data_show_whether_the_sub_bands_have_beams(smoothed):
    acquisition = dual_band({"peak_gaussian": True, "peak_fwhm_deg": 2}, noise={"years": 0.01})
    observation = observe(acquisition, presmoothed=not smoothed)
    result = qubicml.separate(observation, beta_dust=BETA, external=planck(beams=smoothed))
    assert result.fitted["beams"].value == pytest.approx(float(smoothed), abs=0.03)
    truth = smooth(components(), 16, np.radians(result.fwhm_deg)) if smoothed else None
    # Smoothing at this nside makes the Galactic plane ring, which the dust follows only roughly.
    assert_within_errors(result, truth, high=np.array([1.25, 2 if smoothed else 1.25]))


def test_an_index_that_varies():
    coarse = np.random.default_rng(0).normal(BETA, 0.1, 48)
    acquisition, beta = dual_band(), healpy.ud_grade(coarse, 16)
    observation = observe(acquisition, sky_at(acquisition.instrument.frequencies, beta))
    result = qubicml.separate(
        observation, fit="beta_dust", index_nside=2, external=planck(beta=beta)
    )
    assert_near(result.fitted["beta_dust"], coarse[result.coarse_pixels], 0.01)
    assert_within_errors(result)


def test_what_cannot_be_determined_is_named_and_widens_sigma(observation):
    fixed = qubicml.separate(observation, beta_dust=BETA, external=[])
    free = qubicml.separate(observation, fit="beta_dust,temperature_dust", external=[])
    assert "temperature_dust" in free.undetermined
    assert np.median((free.sigma / fixed.sigma)[1, 0, fixed.patch[1]]) > 2
    assert_within_errors(free, low=0.5)


@pytest.mark.slow
def test_synchrotron_and_the_co_line():
    acquisition = dual_band({"sub_bands": 8})
    skies, line = (
        sky_at(acquisition.instrument.frequencies, synchrotron=1),
        components()[2, :, ::-1],
    )
    # 1 mK km/s is 1000 µK_RJ over ν/c × 1 km/s, within the sub-band from 218 to 232 GHz.
    x, width = h * 230.538e9 / (k * 2.7255), acquisition.instrument.sub_bands[6].width
    area = 1e3 * 230.538 * 1e3 / c * np.expm1(x) ** 2 / (x**2 * np.exp(x))
    skies[6] += 100 * line * area / width
    result = qubicml.separate(
        observe(acquisition, skies),
        "cmb,dust,synchrotron,co",
        "beta_dust,beta_synchrotron",
        external=planck((30, 70, 143, 353), synchrotron=1),
    )
    assert_near(result.fitted["beta_synchrotron"], -2.9, 0.05)
    assert_within_errors(result, np.array([*components(), 100 * line]))


@pytest.mark.slow
def test_a_blind_spectrum():
    acquisition, factors = dual_band(), np.array([1.1, 1.1, 0.93, 0.93])
    skies = sky_at(acquisition.instrument.frequencies) - components()[0]
    observation = observe(acquisition, components()[0] + factors[:, None, None] * skies)
    options = dict(fit="spectrum_dust", bins=2, beta_dust=BETA, external=planck())
    result = qubicml.separate(observation, **options)
    assert_near(result.fitted["spectrum_dust"], factors[::2], 0.005)
    assert_within_errors(result)


@pytest.mark.slow
def test_gains_and_offsets(observation):
    gains = np.random.default_rng(0).normal(1.05, 0.1, observation.tod.shape[:2])
    signal = observe(observation.acquisition, noiseless=True).tod
    tod = (observation.tod + (gains[..., None] - 1) * signal).astype(np.float32)
    raised = [replace(x, sky=x.sky + np.array([[50], [0], [0]])) for x in observation.external]
    result = qubicml.separate(
        replace(observation, tod=tod), fit="beta_dust,gains,offsets", external=raised
    )
    assert np.abs(result.gains / gains - 1).mean() < 0.01
    assert_near(result.fitted["beta_dust"], BETA, 0.005)
    assert_within_errors(result)


@pytest.mark.slow
def test_several_faulty_files(tmp_path):
    paths = [tmp_path / f"{seed}.h5" for seed in (1, 2)]
    for seed, path in enumerate(paths):
        faulty = dual_band(
            scan={"pointings": 200, "seed": seed}, faults={"offset": 99, "glitches": 0.3}
        )
        qubicml.write_observation(path, replace(observe(faulty, seed=seed), external=planck()))
    result = qubicml.separate(qubicml.Dataset(paths), fit="beta_dust")
    assert result.cuts.samples and len(result.external) == 3
    assert_near(result.fitted["beta_dust"], BETA, 0.002)
    assert result.chi_squared.reduced == pytest.approx(1, abs=0.03)


@pytest.mark.slow
def test_noise_that_is_estimated(observation, tmp_path):
    qubicml.write_observation(tmp_path / "obs.h5", replace(observation, noise=None))
    result = qubicml.separate(qubicml.Dataset(tmp_path / "obs.h5"), fit="beta_dust")
    assert_near(result.fitted["beta_dust"], BETA, 0.002)
    assert_within_errors(result)


@pytest.mark.slow
def test_a_file_beyond_memory(observation, result, tmp_path):
    qubicml.write_observation(tmp_path / "obs.h5", observation)
    dataset = qubicml.Dataset(tmp_path / "obs.h5", memory_for(observation.acquisition, 110))
    chunked = qubicml.separate(dataset, fit="beta_dust")
    assert not dataset.resident and len(dataset.chunks) > 1
    assert np.abs((chunked.sky - result.sky) / result.sigma)[..., result.patch[0]].max() < 0.3


@pytest.mark.slow
def test_a_continuous_sky():
    acquisition = dual_band(
        {"peak_gaussian": True, "peak_fwhm_deg": 3, "sub_bands": 6},
        sky={"nside": 16, "continuous": True},
        truth={"nside": 128, "sub_bands": 12},
        scan={"pointings": 600, "seed": 1},
        noise={"years": 1e-4},
    )
    skies = sky_at(acquisition.truth.instrument.frequencies, nside=128)
    observation = observe(acquisition, skies, presmoothed=False)
    result = qubicml.separate(observation, fit="beta_dust", external=planck(beams=True, nside=128))
    assert_near(result.fitted["beta_dust"], BETA, 0.02)
    truth = smooth(components(128), 128, np.radians(result.fwhm_deg))
    assert_within_errors(result, qubicml.pixel_averages(truth, 16))


@pytest.mark.parametrize(
    ("instrument", "options", "cause"),
    [
        ({}, {"components": "cmb,ame"}, "'cmb', 'dust', 'synchrotron' or 'co'"),
        ({}, {"components": "cmb,cmb"}, "twice"),
        ({}, {"fit": "beta_synchrotron"}, "synchrotron is not a component"),
        ({}, {"index_nside": 2}, "needs beta_dust"),
        ({}, {"fit": "spectrum_dust", "bins": 3}, "cannot share 4 sub-bands"),
        ({"type": "single", "sub_bands": 1, "maps": 1}, {}, "single frequency"),
        ({"type": "MB"}, {"components": "cmb,co"}, "holds the CO line"),
        ({"sub_bands": 2}, {"components": "cmb,dust,synchrotron"}, "higher instrument.sub_bands"),
        ({"sub_bands": 2}, {"fit": "beta_dust"}, "cannot determine beta_dust"),
    ],
)
def test_refusals(instrument, options, cause):
    acquisition = dual_band(instrument, scan={"pointings": 5})
    with pytest.raises(qubicml.InputError, match=cause):
        qubicml.separate(observe(acquisition, components()[0]), **options)


@pytest.mark.parametrize(("name", "nominal"), [("HFI", 353), ("HFI", 217), ("LFI", 30)])
def test_a_measured_bandpass(shared, name, nominal):
    path = shared / "sky" / "planck_bandpasses" / f"{name}_BANDPASS_F{nominal:03}_reformat.txt"
    weighs = "intensity" if name == "HFI" else "temperature"
    band = qubicml.ExternalBand(frequency_ghz=nominal, bandpass=path, bandpass_weighs=weighs)
    frequencies, weights = bandpass(band)
    nu, passed = np.loadtxt(path).T
    nu, passed = nu[nu < 2 * nominal], passed[nu < 2 * nominal]
    x = h * 1e9 * nu / (k * 2.7255)
    response = passed * x ** (4 if name == "HFI" else 2) * np.exp(x) / np.expm1(x) ** 2
    exact = np.trapezoid(response * law(nu, 1.54, 20).ravel(), nu) / np.trapezoid(response, nu)
    assert weights @ law(frequencies, 1.54, 20).ravel() == pytest.approx(exact, rel=1e-3)


def test_a_stored_file():
    path = ROOT / "tests" / "stored" / "components_v1.fits.gz"
    stored, header = qubicml.read_maps(path), fits.getheader(path, 1)
    assert abs(header["BETA_D"] - BETA) < 3 * header["BETA_D_E"] < 0.01
    pulls = ((stored.sky - components()[:2]) / stored.sigma)[stored.sky != qubicml.UNSEEN]
    assert pulls.std() == pytest.approx(1, abs=0.1)
