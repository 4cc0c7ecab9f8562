"""The cleaner's layers, regions, simulations and summaries."""

import healpy
import numpy as np
import pytest
import torch

import cmbclean
import qubicml
from cmbclean.networks.base import Prediction
from cmbclean.networks.flipout import FlipoutConvolution, FlipoutLinear
from cmbclean.posterior import summarise

SYNTHETIC = {"templates": "synthetic", "pysm_share": 0}


def test_the_regions_put_the_sphere_back_exactly_and_have_no_inner_seam():
    regions = cmbclean.Regions(16)
    sky = torch.randn(2, 3072, generator=torch.Generator().manual_seed(0))
    assert torch.equal(regions.join(regions.cut(sky)), sky)
    images = regions.cut(torch.arange(3072))
    assert [tuple(image.shape) for image in images] == [(16, 48)] * 4
    for image in images:
        around = healpy.get_all_neighbours(16, image[:, :-1].ravel().numpy())
        assert (around == image[:, 1:].ravel().numpy()).any(0).all()


@pytest.mark.parametrize("skies", [1, 8])
def test_flipout_has_the_moments_of_independent_weights(skies):
    layer, generator = FlipoutLinear(5, 3), torch.Generator().manual_seed(0)
    values = torch.randn(1, 1, 5, generator=generator).expand(1, skies, 5)
    with torch.no_grad():
        layer.spread.fill_(-1)
        drawn = torch.cat([layer(values, generator) for _ in range(3000)])
        spread = torch.nn.functional.softplus(layer.spread[0, 0]) * values[0, 0].norm()
        assert (drawn.mean(0) - layer(values, None)[0]).abs().max() < 0.07 * spread
    assert drawn.std(0).numpy() == pytest.approx(float(spread), rel=0.06)
    if skies > 1:
        assert abs(np.corrcoef(drawn[:, 0, 0], drawn[:, 1, 0])[0, 1]) < 0.07


def test_the_divergence_is_that_of_two_normals():
    layer, normal = FlipoutConvolution(2, 3, (3, 5)), torch.distributions.Normal
    posterior = normal(layer.weight, torch.nn.functional.softplus(layer.spread))
    expected = torch.distributions.kl_divergence(posterior, normal(0, 1)).sum()
    assert torch.allclose(layer.divergence(), expected)


def test_a_summary_is_the_mixtures_moments_and_density():
    means = np.random.default_rng(0).normal(3, 2, (4000, 2))
    posterior = summarise(Prediction(torch.tensor(x), torch.tensor([1.0, 2.0])) for x in means)
    assert posterior.mean == pytest.approx(means.mean(0))
    assert posterior.epistemic == pytest.approx(means.var(0))
    assert posterior.aleatoric == pytest.approx([1, 4])
    assert np.trapezoid(posterior.density, posterior.grid) == pytest.approx(1, abs=5e-3)
    assert posterior.best_fit == pytest.approx(3, abs=0.25)


@pytest.mark.parametrize("nside", [16, 32, 128])
def test_pixel_windows_are_healpixs(shared, nside):
    expected = healpy.pixwin(nside, datapath=shared / "sky" / "healpy-data")
    assert cmbclean.pixel_window(nside, 3 * nside - 1) == pytest.approx(expected, abs=1.5e-3)


def test_a_sky_depends_on_its_split_and_number_alone():
    source = cmbclean.Simulator(cmbclean.Settings(survey={"nside": 8}, skies=SYNTHETIC))
    assert np.array_equal(source.draw(3).maps[2], source.draw([2]).maps[0])
    splits = "training", "validation", "calibration", "test"
    cmb = np.concatenate([source.draw(2, split).cmb for split in splits])
    assert np.abs(np.corrcoef(cmb) - np.eye(8)).max() < 0.6


def test_noise_comes_from_variance_maps_beside_the_settings(tmp_path):
    healpy.write_map(tmp_path / "v.fits", np.full(3072, 4e-12), column_units="K_CMB^2", dtype=float)
    (tmp_path / "s.toml").write_text(
        '[survey]\nnside = 8\nfrequencies_ghz = [70, 100]\nvariance_maps = ["v.fits", "v.fits"]\n'
        '[skies]\ntemplates = "synthetic"\npysm_share = 0'
    )
    assert cmbclean.Simulator(cmbclean.read_settings(tmp_path / "s.toml")).noise == pytest.approx(1)


@pytest.mark.parametrize(
    "text, message",
    [
        ("[training]\nepoch = 3", "did you mean 'training.epochs'"),
        ("[survey]\nfrequencies_ghz = [70, 30]", "must rise"),
        ("[survey]\nfrequencies_ghz = [30, 70]", "7 of the 2 bands"),
        ("[model]\nregions = [[0, 1]]", "each once"),
    ],
)
def test_bad_settings_are_named(tmp_path, text, message):
    (tmp_path / "s.toml").write_text(text)
    with pytest.raises(qubicml.InputError, match=message):
        cmbclean.read_settings(tmp_path / "s.toml")
