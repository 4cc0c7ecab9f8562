"""Training, the shipped models, and the command `cmbclean`."""

import healpy
import numpy as np
import pytest
import torch
from astropy.io import fits
from typer.testing import CliRunner

import cmbclean
import qubicml
from cmbclean.cli import app

TINY = """
survey = {nside = 8, fwhm_deg = 7}
skies = {templates = "synthetic", pysm_share = 0}
model = {width = 8}
training = {epochs = 2, skies = 4, start_skies = 12, validation_skies = 2, calibration_skies = 12}
"""
HIGH = cmbclean.off_the_plane(32)


def command(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


@pytest.fixture
def tiny(tmp_path):
    (tmp_path / "tiny.toml").write_text(TINY)
    return cmbclean.read_settings(tmp_path / "tiny.toml")


@pytest.fixture(scope="module")
def wmap_files(shared):
    bands = "K", "Ka", "Q", "V", "W"
    return [shared / f"sky/wmap9/wmap_band_smth_imap_r7_9yr_{band}_v5.fits" for band in bands]


@pytest.fixture(scope="module")
def wmap():
    return cmbclean.load("wmap")


@pytest.fixture(scope="module")
def wmap_maps(wmap, wmap_files):
    return wmap.read(wmap_files, 1)


@pytest.mark.parametrize("method", ["unet", "purepath"])
@pytest.mark.slow
def test_an_interrupted_training_ends_as_an_unbroken_one(tiny, tmp_path, method):
    settings, state = tiny.replace(model={"method": method}), torch.get_rng_state()
    whole = cmbclean.train(settings)
    assert torch.equal(state, torch.get_rng_state())
    assert not cmbclean.train(settings, 0, tmp_path / "kept").progress.finished
    resumed = cmbclean.train(settings, checkpoint=tmp_path / "kept").state_dict()
    assert all(torch.equal(x, resumed[name]) for name, x in whole.state_dict().items())
    with pytest.raises(qubicml.InputError, match="other settings"):
        cmbclean.train(settings.replace(training={"seed": 1}), checkpoint=tmp_path / "kept")


def test_a_plateau_lowers_the_rate_and_then_stops(tiny):
    rules = dict(decay="plateau", plateau_epochs=1, patience=2, least_learning_rate=0)
    frozen = tiny.replace(training=rules | {"learning_rate": 1e-30, "epochs": 50})
    progress = cmbclean.train(frozen).progress
    assert (len(progress.validations), progress.rate_factor) == (3, 0.75**2)


@pytest.mark.parametrize("method", ["pixel-ilc", "needlet-ilc", "pixel-weights"])
def test_a_baseline_cleans_and_survives_its_file(tiny, tmp_path, method):
    cleaner = cmbclean.train(tiny.replace(model={"method": method}, training={"start_skies": 60}))
    cmbclean.save(tmp_path / "model", cleaner)
    (maps,), (cmb,) = cmbclean.Simulator(tiny).draw(1)
    mean = cmbclean.load(tmp_path / "model").clean(maps).mean
    assert np.array_equal(mean, cleaner.clean(maps).mean)
    assert np.std(mean - cmb) < 0.3 * np.std(maps - cmb, axis=1).min()


def test_the_train_command(tiny, tmp_path):
    result = command("train", tmp_path / "tiny.toml", "-o", tmp_path / "model")
    assert "epoch 2" in result.output and not list(tmp_path.glob("*.checkpoint"))
    assert cmbclean.load(tmp_path / "model").settings == tiny


def test_planck_halves_the_ilcs_error_with_honest_intervals(pysm_templates):
    cleaner = cmbclean.load("planck")
    settings = cleaner.settings.replace(
        skies={"pysm_share": 1, "by_pixel_share": 1},
        model={"method": "pixel-ilc"},
        training={"seed": 77},
    )
    skies = cmbclean.Simulator(settings).draw(12)
    ours, ilc = cleaner.moments(skies.maps), cmbclean.WholeSkyCleaner(settings).moments(skies.maps)
    for where in ..., HIGH:
        errors = [cmbclean.score(found, skies.cmb, where).error for found in (ours, ilc)]
        assert errors[0] < errors[1] / 2
    for where in HIGH, ~HIGH:
        _, within_68, within_95 = cmbclean.score(ours, skies.cmb, where)
        assert within_68 == pytest.approx(0.68, abs=0.03)
        assert within_95 == pytest.approx(0.95, abs=0.02)


def test_wmap_gives_commanders_map(shared, wmap, wmap_files, tmp_path):
    options = "--model", "wmap", "--fwhm", 1, "--draws", 30, "--plot", tmp_path / "cmb.png"
    result = command("apply", *wmap_files, *options, "-o", tmp_path / "cmb.fits")
    assert "warning" not in result.output and (tmp_path / "cmb.png").exists()
    mean, sigma = healpy.read_map(tmp_path / "cmb.fits", (0, 1), dtype=float)
    folder = shared / "sky" / "planck_cmb"
    commander = healpy.read_map(folder / "map_commander_nside_128.fits")
    kept = healpy.ud_grade(healpy.read_map(folder / "com_mask_cutoff_0.9_nside_128.fits"), 32) > 0.9
    left = cmbclean.without_dipole(mean - cmbclean.to_resolution(commander, 1, wmap.survey), kept)
    assert left.std() < 20 and left[HIGH].std() < 4.5
    assert np.median(sigma[HIGH]) < np.median(sigma[~HIGH])
    assert not qubicml.read_sky(tmp_path / "cmb.fits")[1:].any()
    assert fits.getdata(tmp_path / "cmb.fits", "SPECTRUM")["ELL"][0] == 2


def test_units_orderings_and_resolutions_give_one_input(wmap, wmap_files, wmap_maps, tmp_path):
    for number, path in enumerate(wmap_files):
        sky = healpy.read_map(path, nest=True, dtype=float) / 1e3
        healpy.write_map(tmp_path / f"{number}.fits.gz", sky, nest=True, dtype=float)
    paths = sorted(tmp_path.iterdir())
    assert wmap.read(paths, [1] * 5, "K_CMB") == pytest.approx(wmap_maps, abs=1e-6)
    with pytest.raises(qubicml.InputError, match="--unit"):
        wmap.read(paths, 1)


@pytest.mark.parametrize(
    "order, fwhm, message",
    [
        ([0, 1, 2, 3], 1, "takes 5 bands"),
        ([4, 3, 2, 1, 0], 1, "wrong order|rising frequency"),
        ([0, 2, 1, 3, 4], 1, "wrong order|rising frequency"),
        ([0, 1, 2, 3, 4], 60, "not arcminutes"),
        ([0, 1, 2, 3, 4], None, "--fwhm"),
    ],
)
def test_wrong_inputs_are_refused(wmap, wmap_files, order, fwhm, message):
    with pytest.raises(qubicml.InputError, match=message):
        wmap.clean(wmap.read([wmap_files[place] for place in order], fwhm), 1)


def test_unfamiliar_maps_are_doubted(wmap, wmap_maps):
    assert "check the units" in " ".join(wmap.clean(wmap_maps / 1e3, 1).doubts)


def test_holes_stay_holes_and_zero_levels_do_not_matter(wmap, wmap_maps):
    whole, changed = wmap.clean(wmap_maps, 4).mean, wmap_maps + 30 * np.arange(5)[:, None]
    changed[2, 100:103] = qubicml.UNSEEN
    mean = wmap.clean(changed, 4).mean
    assert list(np.flatnonzero(np.isnan(mean))) == [100, 101, 102]
    assert np.nanmedian(np.abs(mean - whole)) < 0.2


def test_masked_arrays_keep_their_masks(wmap, wmap_maps):
    bands = [healpy.ma(band.copy()) for band in wmap_maps]
    bands[2][100] = 1e6
    bands[2][100] = np.ma.masked
    flagged = np.array([band.filled(np.nan) for band in bands])
    for given in bands, np.ma.array(bands):
        np.testing.assert_array_equal(wmap.clean(given, 1).mean, wmap.clean(flagged, 1).mean)
    assert np.isnan(cmbclean.to_resolution(bands[2], 1.83, wmap.survey)[100])


def test_a_mask_makes_holes(wmap, wmap_files, tmp_path):
    healpy.write_map(tmp_path / "mask.fits", np.arange(12288) != 77, dtype=bool)
    maps = wmap.read(wmap_files, 1, mask=tmp_path / "mask.fits")
    assert list(np.flatnonzero(np.isnan(maps).any(0))) == [77]


def test_drawn_maps_have_the_posteriors_width(wmap, wmap_maps):
    posterior = wmap.clean(wmap_maps, 20)
    pulls = (np.array(list(wmap.draws(wmap_maps, 20))) - posterior.mean) / posterior.sigma
    assert pulls.std() == pytest.approx(1, abs=0.1)


def test_a_misspelt_model_is_told_the_names():
    with pytest.raises(qubicml.InputError, match="planck, wmap"):
        cmbclean.load("plank")
