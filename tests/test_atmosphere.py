"""The air's transmission, a sky dip, and maps under a turbulent layer."""

from dataclasses import replace

import h5py
import numpy as np
import pytest
import torch
from conftest import make_acquisition, random_sky, relative_error
from raw_folders import START, write_mount, write_science

import qubicml
from qubicml.atmosphere.emission import emission_timelines, peaks_above_the_air
from qubicml.atmosphere.fit import fit_layers
from qubicml.atmosphere.layer import Layer, layer_weights
from qubicml.data.baselines import Templates
from qubicml.instrument.opacity import water_opacity
from qubicml.raw.wiring import WIRING

SWEEPS = {
    **{"kind": "sweep", "period_s": 0.2, "start": "2023-10-05 00:30:00", "duration_h": 0.05},
    **{"azimuth_speed_deg_s": 1.5, "azimuth_range_deg": 24, "plate": "stepped"},
}
LAYER = {"amplitude": 300, "wind_m_s": 10, "height_m": 1000, "wind_azimuth_deg": 60}


def windy(every=16, scan=None, **sections):
    return make_acquisition(
        every,
        instrument={"config": "FI", "peak_fwhm_deg": None},
        scan=SWEEPS | (scan or {}),
        noise={"years": None, "estimate": True},
        atmosphere={"layers": [LAYER], "ground_k": 0.05},
        **sections,
    )


def templates_of(acquisition):
    azimuth = acquisition.pointing.azimuth
    return replace(Templates.most_for(azimuth), in_time=1, in_azimuth=3).at(azimuth)


def test_the_opacity_is_that_of_am(shared):
    def table(name):
        return np.loadtxt(shared / "atmosphere" / f"h2o_{name}.out").T

    ghz, lines = table("lines_550hPa_280K_1mm")
    column, air = 3.343e21, 1.423e19  # molecules in a cm² for 1 mm, and of air in a cm³
    continuum = air * table("air_continuum")[1] + column / 3e5 * table("self_continuum")[1]
    for low, high in (131, 150), (150, 169), (192, 220), (220, 248):
        band = (ghz > low) & (ghz < high)
        expected = column * (lines + continuum)[band].mean()
        assert water_opacity(ghz[band]).mean() == pytest.approx(expected, rel=0.02)


def test_the_transmission_follows_the_elevation_and_the_frequency():
    instrument = {"config": "FI", "type": "DB", "sub_bands": 4, "maps": 4, "spectrum": "flat"}
    clear, wet = (
        make_acquisition(64, instrument=instrument, scan=SWEEPS, atmosphere={"water_mm": x})
        for x in (None, 2)
    )
    across = np.linspace(-0.5, 0.5, 99)
    for band, sub_band in enumerate(wet.instrument.sub_bands):
        sky = np.zeros(wet.sky_space.shape)
        sky[band, 0] = 1
        dimmed, whole = (x.operator()(sky)[band // 2, 0].numpy() for x in (wet, clear))
        opacity = 0.01 + 2 * water_opacity(sub_band.frequency + sub_band.width * across).mean()
        expected = np.exp(-opacity / np.sin(np.radians(wet.pointing.elevation)))
        np.testing.assert_allclose(dimmed / whole, expected, 0.006)
    chain = wet.operator()
    assert chain["Tm"].inverse().kind == "dynamic" and qubicml.dot_test(chain) < 1e-10


def dip(every, seconds=200, **atmosphere):
    time = np.arange(0, seconds, 0.1)
    elevation = 50 + 18 * np.sin(time / 8)
    model = make_acquisition(every, noise={"years": None}, atmosphere=atmosphere)
    pointing = qubicml.Pointing.from_angles(180, elevation, 0, time)
    return qubicml.Acquisition(model.settings, pointing, model.instrument.hardware)


def test_a_sky_dip_gives_the_water_vapour_or_the_gain():
    true = dip(8, water_mm=1.7, layers=[LAYER])
    observation = qubicml.observe(true, np.zeros(true.sky_space.shape), seed=0)
    found = qubicml.fit_sky_dip(observation)
    assert abs(found.water_mm - 1.7) < 4 * found.water_error < 0.1
    found = qubicml.fit_sky_dip(replace(observation, tod=0.8 * observation.tod), water_mm=1.7)
    assert abs(found.gain - 0.8) < 4 * found.gain_error < 0.04
    with pytest.raises(qubicml.InputError, match="needs 10° in elevation"):
        qubicml.fit_sky_dip(qubicml.Observation.of_scan(make_acquisition(scan=SWEEPS)))


@pytest.mark.slow
def test_a_raw_sky_dip_gives_the_scale(tmp_path):
    true = dip(1, water_mm=1.2)
    pointing = true.pointing
    watts = qubicml.observe(true, np.zeros(true.sky_space.shape), seed=0).tod[0]
    for asic, wired in enumerate(WIRING, 1):
        adu = watts[wired] * (1e6 / watts.max())
        write_science(tmp_path / "dip", asic, START + pointing.time, adu)
    write_mount(
        tmp_path / "dip", "axes", START + pointing.time, pointing.azimuth, pointing.elevation
    )
    settings = qubicml.Settings(
        instrument={"type": "single", "kmax": 1}, atmosphere={"water_mm": 1.2}
    )
    model, (run,) = qubicml.import_raw(tmp_path / "obs.h5", tmp_path / "dip", settings)
    assert model.settings.raw.scale == "sky dip" and "sky dip: a gain of" in str(run)
    with h5py.File(tmp_path / "obs.h5") as file:
        assert np.median(file["tod"][0].std(1) / watts.std(1)) == pytest.approx(1, abs=0.02)


def test_the_layer_has_its_stated_structure_function_and_any_part_is_made_alone():
    still = {"azimuth_range_deg": 1e-3, "azimuth_speed_deg_s": 1e-3, "pitch_limit_deg": 0}
    scan = SWEEPS | still | {"centre_deg": (0, 89.9), "duration_h": 0.3}
    air = {"layers": [LAYER], "outer_scale_m": 1e6}
    true = make_acquisition(99, instrument={"config": "FI", "kmax": 0}, scan=scan, atmosphere=air)
    watts = emission_timelines(true, 0)
    kelvins = watts[0] / peaks_above_the_air(true).response[:, None]
    # D(θ) = 4π ∫ (1 − J₀(2π α θ)) α^(−8/3) dα, times B². The grid lacks the longest waves.
    expected = 300e-6 * 4 * np.pi * 1.118 * (2 * np.pi * 0.01 * 30 * 0.2) ** (5 / 3)
    assert 0.4 < np.square(kelvins[:, 30:] - kelvins[:, :-30]).mean() / expected < 1.1
    assert relative_error(emission_timelines(true.part(900, 1200), 0), watts[..., 900:1200]) < 0.02


@pytest.fixture(scope="module")
def weighted():
    acquisition = windy()
    valid = np.random.default_rng(0).random(acquisition.tod_shape) > 0.01
    valid[:, 5], valid[..., 300:320] = False, False
    layers, sigma = (Layer(300, (0.005, 0.009), 0.002),), qubicml.NoiseModel.of(acquisition).sigma
    return acquisition, layer_weights(acquisition, sigma, valid, layers, templates_of(acquisition))


def test_the_weights_are_symmetric_and_ignore_flagged_values(weighted):
    _, weights = weighted
    x, y = (weights.draw(np.random.default_rng(seed)).double() for seed in (0, 1))
    assert (x * weights(y)).sum() == pytest.approx((y * weights(x)).sum(), abs=0.5)
    assert torch.equal(weights(x), weights(x + 1e-14 * (1 - weights.whole_mask())))
    assert (x * weights(x)).sum() / weights.count_valid() == pytest.approx(1, abs=0.05)


def test_the_weights_are_blind_to_each_detectors_templates():
    acquisition = windy()
    sigma, templates = qubicml.NoiseModel.of(acquisition).sigma, templates_of(acquisition)
    weights = layer_weights(acquisition, sigma, None, (Layer(300, (0, 0.01), 0.002),), templates)
    generator = np.random.default_rng(0)
    pickup = torch.from_numpy(sigma.T * generator.standard_normal((62, 4)) @ templates.T)
    assert (pickup * weights(pickup)).sum() < 1e-5 * (pickup.numpy() ** 2 / sigma.T**2).sum()


@pytest.mark.slow
def test_the_wind_is_found_and_white_noise_shows_none():
    acquisition = windy(8)
    noise, basis = qubicml.NoiseModel.of(acquisition), np.linalg.qr(templates_of(acquisition))[0]
    white, valid = noise.draw(acquisition, 0), np.ones(acquisition.tod_shape, bool)
    assert not fit_layers(acquisition, white, valid, noise.sigma)
    tod = white + emission_timelines(acquisition, 0)
    (layer,) = fit_layers(acquisition, tod - tod @ basis @ basis.T, valid, noise.sigma)
    assert layer.wind == pytest.approx((0.005, 0.00866), abs=0.0015)
    assert 200 < layer.amplitude < 450


@pytest.mark.slow
def test_maps_under_a_layer_have_honest_errors(tmp_path):
    true = windy(scan={"scans": 2, "gap_s": 9000}, faults={"offset": 1000, "glitches": 0.3})
    observation = qubicml.observe(true, sky := random_sky(true), presmoothed=True, seed=1)
    maps = qubicml.reconstruct(observation)
    assert not maps.failure and "weighted for an atmosphere in 2 scans" in str(maps.cuts)
    errors = (maps.sky[0] - sky)[:, maps.patch[0]]
    errors[0] -= errors[0].mean()
    assert (errors / maps.sigma[0][:, maps.patch[0]]).std() == pytest.approx(1, abs=0.25)

    smooth = true.with_settings(true.settings.replace(sky={"continuous": True}))
    dataset = qubicml.Dataset(replace(observation, acquisition=smooth))
    strong = [
        tuple(
            replace(x, layers=(replace(x.layers[0], contrast=1e5),)) for x in maps.cuts.repairs[0]
        )
    ]
    assert dataset.with_repairs(strong).acquisition.settings.sky.projection == "bilinear"
