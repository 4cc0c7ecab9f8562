"""Maps of skies that are finer and broader than the maps' own pixels and frequencies."""

from pathlib import Path

import h5py
import healpy
import numpy as np
import pytest
from astropy.io import fits
from conftest import make_acquisition, relative_error
from typer.testing import CliRunner

import qubicml
from operators.core.checks import dot_test
from operators.instrument.interpolation import SmoothInterpolation
from qubicml.cli import app
from qubicml.data.simulation import signal, sub_band_skies

# A peak eight times as wide as QUBIC's needs fewer pixels, and far less time for the same depth.
WIDE = {"config": "FI", "peak_fwhm_deg": 3.1, "type": "MB", "sub_bands": 3}
POLE = {"ra_deg": 12.86, "dec_deg": -27.13}


def wide(instrument=None, sky=None, **sections):
    return make_acquisition(
        8,
        instrument=WIDE | {"spectrum": "free"} | (instrument or {}),
        sky={"nside": 16, "continuous": True} | (sky or {}),
        truth={"nside": 64, "sub_bands": 6},
        noise={"years": 5e-5},
        **sections,
    )


@pytest.fixture(scope="module")
def skies():
    return qubicml.simulate_sky(64, wide().truth.instrument.frequencies, seed=1)


@pytest.fixture(scope="module")
def observation(skies):
    return qubicml.observe(wide(), skies, seed=2)


@pytest.fixture(scope="module")
def maker(observation):
    return qubicml.MapMaker(observation)


@pytest.fixture(scope="module")
def maps(maker):
    return maker.reconstruct(splits=["blocks"])


def widths(maps, truth):
    return qubicml.rms_error(maps.sky / maps.sigma, truth / maps.sigma, maps.patch)[0]


def uniform_polarisation(nside):
    """A constant tensor in space, which is smooth at the poles where its Q and U are not."""
    theta, phi = healpy.pix2ang(nside, np.arange(12 * nside**2))
    field = (np.cos(theta) * np.cos(phi) - 1j * np.sin(phi)) ** 2
    return np.array([np.sin(theta) * np.cos(phi), field.real, field.imag])


def test_interpolation_keeps_averages_and_holds_at_poles_and_across_faces():
    operator = SmoothInterpolation(qubicml.SkySpace(8), 32, np.arange(768))
    found, pixels = operator(uniform_polarisation(8)).numpy(), operator.output_space.pixels
    assert np.abs(found - uniform_polarisation(32)[:, pixels]).max() < 0.02
    nested = healpy.reorder(uniform_polarisation(8)[0], r2n=True)
    np.testing.assert_allclose(found[0].reshape(768, -1).mean(1), nested, atol=1e-6)
    assert dot_test(operator) < 1e-12


def test_bilinear_polarisation_is_as_good_at_the_pole_as_elsewhere():
    def error(transport=True, **scan):
        def read(nside, **sky):
            model = make_acquisition(8, sky={"nside": nside} | sky, scan={"pointings": 50} | scan)
            return signal(model, uniform_polarisation(nside)[None] * [[0], [1], [1]])

        found = read(16, projection="bilinear", transport=transport)
        return relative_error(found, read(128, projection="bilinear"))

    assert error(**POLE) < 0.003 and error(transport=False, **POLE) > 0.02


def test_a_finer_broader_sky_has_honest_errors(maps, maker, observation, skies):
    truth = qubicml.expected_maps(observation.acquisition, skies)
    assert not maps.failure
    # The patch has only a hundred pixels, so several draws of the noise are taken together.
    again = (qubicml.observe(observation.acquisition, skies, seed=seed) for seed in range(3, 7))
    squares = [widths(one, truth) ** 2 for one in (maps, *maker.reconstruct_many(again))]
    np.testing.assert_allclose(np.sqrt(np.mean(squares, 0)), 1, atol=0.2)
    np.testing.assert_allclose(maps.splits["blocks"].chi_squared, 1, atol=0.4)
    pixels = make_acquisition(8, instrument=WIDE, sky={"nside": 16})
    plain = qubicml.reconstruct(
        qubicml.Observation(pixels, observation.tod, noise=observation.noise)
    )
    assert widths(plain, truth)[0] > 3


def test_every_route_gives_the_same_maps(maps, maker, observation, tmp_path):
    qubicml.write_observation(tmp_path / "obs.h5", observation)
    qubicml.save_network(tmp_path / "net.h5", maker)
    needs = observation.acquisition.needs
    chunks = qubicml.Dataset(tmp_path / "obs.h5", needs.total(450) / 2**30)
    assert len(chunks.plan.chunks) > 1
    saved = qubicml.load_network(tmp_path / "net.h5", dataset=chunks).reconstruct(chunks)
    batch = list(maker.reconstruct_many([observation] * 4))
    network = qubicml.Network(observation.acquisition, train=False)
    for sky in saved.sky, batch[3].sky, network(observation.tod).numpy():
        assert qubicml.rms_error(sky / maps.sigma, maps.sky / maps.sigma, maps.patch).max() < 0.3


@pytest.mark.parametrize("blind", [False, True])
@pytest.mark.slow
def test_a_constant_is_fitted_on_a_continuous_sky(skies, blind):
    model = wide({"sub_bands": 6})
    tod = qubicml.observe(model.with_constants(tau=0.4), skies, seed=3).tod
    known = None if blind else skies
    start = model.with_constants(tau=0.3)
    fit = qubicml.calibrate(qubicml.Observation.from_timelines(start, tod), ["tau"], known)
    assert fit.converged and fit.estimates["tau"].value == pytest.approx(0.4, abs=0.01)


def test_a_pair_of_maps_is_mixed_in_the_kernel_as_it_is_before(monkeypatch):
    def product():
        chain = wide(scan={"pointings": 20}).full_operator()
        values = np.random.default_rng(0).standard_normal(chain.input_space.shape)
        return chain(values), (chain.T @ chain)(values)

    expected = product()
    monkeypatch.setattr("operators.instrument.fused_pointing.suits_pairs", lambda *_: False)
    assert max(map(relative_error, product(), expected)) < 1e-12


def test_a_dusty_bands_slope_is_solved_for():
    def width(**spectrum):
        instrument = WIDE | {"frequency_ghz": 220, "peak_fwhm_deg": 0.393} | spectrum
        model = make_acquisition(8, instrument=instrument, sky={"nside": 16}, noise={"years": 10})
        sky = qubicml.simulate_sky(16, model.instrument.frequencies, seed=1)
        maps = qubicml.reconstruct(qubicml.observe(model, sky, seed=1))
        return widths(maps, qubicml.expected_maps(model, sky))

    assert width(spectrum="linear")[0] > 3
    assert abs(width() - 1).max() < 0.2 and abs(width(spectrum="qubicsoft") - 1).max() < 0.2


@pytest.mark.parametrize("years", [0.1, 3000])
@pytest.mark.slow
def test_noise_is_estimated_under_a_slope_without_inventing_offsets(years):
    instrument = {"type": "MB", "sub_bands": 4}
    model = make_acquisition(instrument=instrument, sky={"nside": 16}, noise={"years": years})
    sky = qubicml.simulate_sky(16, model.instrument.frequencies * 1.6, seed=1)
    stated = qubicml.observe(model, sky, seed=1)
    maps = qubicml.reconstruct(qubicml.Observation(stated.acquisition, stated.tod))
    assert not any(maps.cuts.zero_level_lost) and float(maps.chi_squared) == pytest.approx(
        1, abs=0.05
    )
    assert widths(maps, qubicml.reconstruct(stated).sky).max() < 0.3


def test_a_model_with_slopes_still_takes_maps():
    instrument = {"config": "FI", "type": "MB", "sub_bands": 2}
    built = make_acquisition(8, instrument=instrument, sky={"nside": 16})
    sky = qubicml.simulate_sky(16, built.instrument.frequencies, seed=1)
    observation, maps = qubicml.observe(built, sky, seed=1), qubicml.expected_maps(built, sky)
    network = qubicml.network_for(observation)
    assert observation.acquisition.sky_basis and not built.sky_basis
    for chain in observation.acquisition.operator(), network.chain:
        assert relative_error(chain(maps), built.operator()(maps)) < 1e-6
    assert np.isfinite(network.retrain("B", [(observation.tod, maps)], steps=1)).all()
    assert qubicml.Network(built, train=False).reconstruct(observation).sky.shape == maps.shape


def test_the_model_follows_the_depth_and_obeys_what_is_stated():
    def chosen(**sections):
        stated = make_acquisition(8, **{"instrument": {"config": "FI"}} | sections)
        return qubicml.model_for_real_sky(stated).settings

    deep, shallow = chosen(), chosen(noise={"years": 1e-4})
    assert deep.sky.continuous and deep.instrument.has_slopes and deep.instrument.kmax > 1
    assert deep.instrument.sub_bands > shallow.instrument.sub_bands > 1
    stated = chosen(instrument={"type": "single", "kmax": 1}, sky={"projection": "nearest"})
    assert not stated.sky.continuous
    assert (stated.instrument.sub_bands, stated.instrument.kmax) == (1, 1)


@pytest.mark.parametrize(
    ("made_with", "nside", "found"),
    [
        ({}, 16, ("single", 1, False)),
        ({"kmax": 2}, 64, ("single", 2, True)),
        ({"type": "MB", "sub_bands": 5}, 16, ("MB", 1, False)),
        ({"type": "MB", "sub_bands": 5, "kmax": 2}, 64, ("MB", 2, True)),
    ],
)
def test_timelines_tell_the_model_that_made_them(skies, made_with, nside, found):
    def model(instrument, nside):
        instrument = {"config": "FI", "peak_fwhm_deg": 2} | instrument
        sections = {"scan": {"pointings": 200}, "noise": {"years": 1e-3}}
        return make_acquisition(8, instrument=instrument, sky={"nside": nside}, **sections)

    tod = qubicml.observe(
        model(made_with, nside), qubicml.pixel_averages(skies[0], nside), seed=0
    ).tod
    tod += 100 * tod.std() * np.random.default_rng(0).standard_normal((tod.shape[1], 1))
    tod[0, 3, 50], tod[0, 5], tod[0, 7, ::9] = 1e4 * tod.std(), 0, np.nan
    settings = qubicml.model_for_timelines(model({}, 16), lambda rows: tod[..., rows]).settings
    assert (settings.instrument.type, settings.instrument.kmax, settings.sky.continuous) == found


@pytest.mark.slow
def test_noise_alone_leaves_the_real_instrument():
    stated = make_acquisition(8, instrument={"config": "FI", "peak_fwhm_deg": 2}, sky={"nside": 16})
    tod = np.random.default_rng(0).standard_normal(stated.tod_shape)
    found = qubicml.model_for_timelines(stated, lambda rows: tod[..., rows])
    assert found.settings == qubicml.model_for_real_sky(stated).settings


def imported(observation, name, settings):
    """What `qubicml import` prints and stores, in the current folder."""
    Path(name).write_text(settings)
    np.save("tod.npy", observation.tod)
    with h5py.File("pointing.h5", "w") as file:
        for key in ("azimuth", "elevation", "pitch", "angle_hwp", "time"):
            file[key] = getattr(observation.acquisition.pointing, key)
    command = f"import {name} --pointing pointing.h5 --tod tod.npy -o obs.h5"
    output = CliRunner().invoke(app, command.split(), catch_exceptions=False).output
    return output, qubicml.read_observation("obs.h5")


@pytest.mark.parametrize("more", ["", 'sky.projection = "bilinear"'])
def test_import_chooses_a_model_and_says_so(tmp_path, monkeypatch, observation, skies, more):
    monkeypatch.chdir(tmp_path)
    Path("hardware.json").write_text(observation.acquisition.instrument.hardware.model_dump_json())
    settings = (
        'instrument.peak_fwhm_deg = 3.1\ncalibration.hardware = "hardware.json"\n'
        f"sky.nside = 16\nnoise.years = 5e-5\n{more}"
    )
    output, stored = imported(observation, "settings.toml", settings)
    assert "a continuous sky" in output and "free slope; 9 peaks; full astrometry" in output
    maps = qubicml.reconstruct(stored)
    truth = qubicml.expected_maps(observation.acquisition, skies)
    assert not maps.failure and abs(widths(maps, truth) - 1).max() < 0.25


@pytest.mark.parametrize(
    ("maps", "per_map", "found"), [(1, False, "free"), (2, False, "free"), (2, True, "flat")]
)
def test_a_dict_takes_a_slope_unless_its_timelines_have_none(
    tmp_path, monkeypatch, maps, per_map, found
):
    monkeypatch.chdir(tmp_path)
    keys = dict(
        config="TD", instrument_type="MB", nf_sub=4, nf_recon=maps, nside=16, npointings=200
    )
    keys |= dict(
        MultiBand=True, random_pointing=True, seed=1, effective_duration=3000, detector_nep=2e-16
    )
    settings = "\n".join(f"{key} = {value!r}" for key, value in keys.items())
    Path("made.dict").write_text(settings)
    built = qubicml.Acquisition(qubicml.read_settings("made.dict"))
    sky = qubicml.simulate_sky(16, built.instrument.frequencies * 1.6, seed=1)
    sky = qubicml.expected_maps(built, sky) if per_map else sky
    output, stored = imported(qubicml.observe(built, sky, seed=1), "settings.dict", settings)
    assert "qubicsoft's astrometry" in output
    assert stored.acquisition.settings.instrument.spectrum == found
    result = qubicml.reconstruct(stored)
    qubicml.write_maps("maps.fits", result)
    assert fits.getval("maps.fits", "ASTROM", 1) == "qubicsoft" and not result.failure
    assert abs(widths(result, qubicml.expected_maps(built, sky)) - 1).max() < 0.25


@pytest.mark.slow
@pytest.mark.parametrize("maps", [2, 4])
def test_two_bands_of_a_continuous_sky_have_honest_errors(maps):
    model = make_acquisition(
        8,
        instrument=WIDE | {"type": "DB", "sub_bands": 8, "maps": maps},
        sky={"nside": 16},
        truth={"nside": 128, "sub_bands": 12},
        noise={"years": 5e-5},
    )
    sky = qubicml.simulate_sky(128, model.truth.instrument.frequencies, seed=1)
    found = qubicml.reconstruct(qubicml.observe(model, sky, seed=1))
    truth = qubicml.expected_maps(model, sky)
    pulls = qubicml.rms_error(found.sky / found.sigma, truth / found.sigma, found.patch)
    assert not found.failure and abs(np.sqrt(np.mean(pulls**2, 0)) - 1).max() < 0.25


def test_a_masked_sky_keeps_its_mask():
    sky = np.ma.masked_array(np.ones((3, 12 * 32**2)), np.zeros((3, 12 * 32**2), bool))
    sky[:, 5] = np.ma.masked
    assert np.flatnonzero(np.isnan(sub_band_skies(make_acquisition(), sky)[0, 0])) == [5]


@pytest.mark.slow
def test_a_shift_is_named_under_the_real_instruments_model(observation):
    finer = {"sub_bands": 6, "kmax": 2}
    model = observation.acquisition
    model = model.with_settings(model.settings.replace(instrument=finer))
    shifted = qubicml.Observation(model, np.roll(observation.tod, 1, -1), noise=observation.noise)
    assert qubicml.diagnose(shifted).cause == "shift in time"
