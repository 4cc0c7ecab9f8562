"""The outputs and settings of qubicsoft's frequency (FMM) and component (CMM) pipelines."""

import json
import shutil

import h5py
import numpy as np
import pytest
import yaml

import qubicml
from qubicml.files.qubicsoft_params import WITHOUT_EFFECT, settings_from_params
from qubicml.settings import Free


@pytest.fixture(scope="module")
def samples(shared):
    return shared / "qubic" / "pipelines"


@pytest.fixture(scope="module")
def fmm(samples):
    return qubicml.import_pipeline(samples / "fmm_db.h5")


def stored(path, *names):
    with h5py.File(path) as file:
        return [file[name][()] for name in names]


def edited(path, folder, group="parameters", change=lambda given: None, **datasets):
    copy = shutil.copyfile(path, folder / "edited.h5")
    with h5py.File(copy, "a") as file:
        given = json.loads(file[group].attrs["__json__"])
        change(given)
        file[group].attrs["__json__"] = json.dumps(given)
        for name, values in datasets.items():
            del file[name]
            file[name] = values
    return copy


def chi_squared_of(observation, sky):
    model = qubicml.observe(observation.acquisition, sky, noiseless=True).tod
    return np.square((observation.tod - model) / observation.noise.sigma[..., None]).mean((1, 2))


def test_the_true_sky_gives_their_timelines(samples, fmm):
    sky, patch = stored(samples / "fmm_db.h5", "maps_in", "seenpix")
    assert chi_squared_of(fmm, sky.mT) == pytest.approx(1, abs=0.01)
    # Within the patch the file holds the noiseless truth in place of Planck's data.
    assert all(np.array_equal(np.isnan(x.sky[0]), patch) for x in fmm.external)

    cmm = qubicml.import_pipeline(samples / "cmm_db.h5")
    components, mixing = stored(samples / "cmm_db.h5", "maps_in", "Atrue")
    skies = np.tensordot(mixing, components.mT, 1)
    assert chi_squared_of(cmm, skies[:8]) == pytest.approx(1, abs=0.01)
    assert [x.frequency_ghz for x in cmm.external] == pytest.approx([143, 217, 353])
    for planck, true in zip(cmm.external, skies[8:].reshape(3, 3, 3, -1).mean(1), strict=True):
        assert ((planck.sky - true) / planck.sigma).std(1) == pytest.approx(1, abs=0.02)
    assert cmm.external[2].sigma[1, 0] / cmm.external[0].sigma[1, 0] == pytest.approx(6.25, 0.02)


def test_with_the_true_sky_outside_the_patch_the_maps_are_theirs(samples, fmm):
    theirs, truth, patch = stored(samples / "fmm_db.h5", "maps", "maps_in_convolved", "seenpix")
    theirs, truth, region = theirs[:2].mT, truth.mT, np.array([patch, patch])
    sigma = np.broadcast_to(np.where(patch, np.inf, 1e-4), truth.shape)
    ours = qubicml.reconstruct(fmm, prior=qubicml.external_prior(fmm.acquisition, truth, sigma))
    noise = qubicml.rms_error(theirs, truth, region)
    assert (qubicml.rms_error(ours.sky, theirs, region) < 0.1 * noise).all()


@pytest.mark.slow
@pytest.mark.parametrize("name", ["fmm_db.h5", "cmm_db.h5"])
def test_the_commands_need_no_other_argument(samples, run, name):
    status, said = run("import", samples / name, "-o", "obs.h5")
    assert status == 0 and "qubicsoft's astrometry" in said and "external maps" in said
    assert run("reconstruct", "obs.h5", "--no-external", "-o", "alone.fits")[0] == 0
    assert run("reconstruct", "obs.h5", "-o", "planck.fits")[0] == 0
    alone, helped = (qubicml.read_maps(name) for name in ("alone.fits", "planck.fits"))
    assert alone.inseparable.sum() > 100 and not helped.inseparable.any()


def test_planck_is_mixed_to_each_maps_dust(samples):
    cmm = qubicml.import_pipeline(samples / "cmm_db.h5")
    components, mixing = stored(samples / "cmm_db.h5", "maps_in", "Atrue")
    truth = qubicml.expected_maps(cmm.acquisition, np.tensordot(mixing[:8], components.mT, 1))
    prior = qubicml.prior_outside_patch(cmm)
    known = np.isfinite(prior.sigma)
    assert 0.9 < known.mean() < 0.99
    assert ((prior.sky - truth) / prior.sigma)[known].std() == pytest.approx(1, abs=0.05)
    with pytest.raises(qubicml.InputError, match="no external maps can stand for the map at 15"):
        qubicml.prior_outside_patch(cmm, cmm.external[2:])


def test_a_run_on_several_ranks_saved_only_the_first(samples, fmm, tmp_path):
    (tod,) = stored(samples / "fmm_db.h5", "tod")
    part = np.r_[fmm.tod[:, :331].ravel(), tod[fmm.tod.size :]]
    three = edited(
        samples / "fmm_db.h5",
        tmp_path,
        "qubic_dict",
        lambda given: given.update(nprocs_instrument=3),
        tod=part,
    )
    with pytest.warns(UserWarning, match="first 331 of the 992"):
        observation = qubicml.import_pipeline(three)
    assert np.array_equal(observation.tod, np.where(np.arange(992)[:, None] < 331, fmm.tod, 0))
    assert observation.flagged == 2 * 661 * 200 and observation.external[1].same_as(fmm.external[1])


@pytest.mark.parametrize(
    ("group", "change", "cause"),
    [
        ("qubic_dict", lambda x: x.update(seed=None), "without a seed"),
        ("qubic_dict", lambda x: x.update(npointings=100), "its settings give 272128 values"),
        ("qubic_dict", lambda x: x.update(ripples=True), "ripples = True is not supported"),
        ("parameters", lambda x: x["QUBIC"]["POINTINGS"].update(pointings_file="x"), "--pointing"),
    ],
)
def test_outputs_that_cannot_be_used(samples, tmp_path, group, change, cause):
    with pytest.raises(qubicml.InputError, match=cause):
        qubicml.import_pipeline(edited(samples / "fmm_db.h5", tmp_path, group, change))


@pytest.mark.parametrize("name", ["fmm_db.h5", "cmm_db.h5"])
def test_a_runs_own_settings_give_its_scan_and_noise(samples, tmp_path, name):
    with h5py.File(samples / name) as file:
        params = json.loads(file["parameters"].attrs["__json__"])
    (tmp_path / "params.yml").write_text(yaml.safe_dump(params))
    ours = qubicml.Acquisition(qubicml.read_settings(tmp_path / "params.yml"))
    theirs = qubicml.import_pipeline(samples / name)
    assert qubicml.NoiseModel.of(ours) == theirs.noise
    sky = np.random.default_rng(0).normal(size=(3, 12288))
    tods = (
        qubicml.observe(x.part(0, 9), sky, noiseless=True).tod for x in (ours, theirs.acquisition)
    )
    assert np.array_equal(*tods)


def test_their_settings_files(samples):
    fmm = qubicml.read_settings(samples / "fmm_params.yaml", likelihood=samples / "fit_params.yml")
    assert (fmm.instrument.config, fmm.instrument.maps, fmm.scan.ra_deg) == ("TD", 2, 245)
    assert fmm.run.outside_patch and fmm.run.pysm == ("d0",) and fmm.run.bin_width == 30
    assert [band.frequency_ghz for band in fmm.run.external] == [100, 143, 217, 353]
    fit = fmm.likelihood
    assert (fit.r, fit.lensing, fit.dust_index) == (Free(low=-1, high=1), 1, 1.54)
    assert (fit.dust_amplitude, fit.walkers, fit.discard) == (Free(low=0, high=10), 50, 100)

    cmm = qubicml.read_settings(samples / "cmm_params.yml")
    unsmoothed = (qubicml.PLANCK[x].model_copy(update={"fwhm_deg": 0}) for x in (143, 217, 353))
    assert cmm.run.external == tuple(unsmoothed)
    model = qubicml.SkyComponents.of(**cmm.sky_components)
    assert (model.components, model.fit, model.bins) == (("cmb", "dust"), ("spectrum_dust",), 8)


def changed(value):
    if isinstance(value, list):
        return [changed(value[0]), *value[1:]]
    return not value if isinstance(value, bool) else (value or 1) * 2


@pytest.mark.parametrize("name", ["fmm_params.yaml", "cmm_params.yml", "fit_params.yml"])
def test_every_key_acts_or_is_refused_or_is_declared_idle(samples, name):
    def leaves(group, path=()):
        for key, value in group.items():
            yield from leaves(value, (*path, key)) if type(value) is dict else [(group, *path, key)]

    given = yaml.safe_load((samples / name).read_text())
    if name == "cmm_params.yml":
        given["Foregrounds"]["Synchrotron"]["Synchrotron_out"] = True
    before = settings_from_params(given)
    for group, *path in leaves(given):
        key, own = ".".join(path), dict(group)
        group[path[-1]] = changed(own[path[-1]])
        try:
            same = settings_from_params(given) == before
        except qubicml.InputError as error:
            assert path[-1] in str(error) or "maps" in str(error), key
        else:
            fixed = path[-1].startswith("bound") and own["fit"] is not True
            another_scan = path[-1] == "random_pointing"  # which is what no choice means
            assert same == (key in WITHOUT_EFFECT or fixed or another_scan), key
        group.update(own)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("SKY: {nsdie: 8}", "unknown setting 'SKY.nsdie'; did you mean 'SKY.nside'"),
        ("SKY: {nside: 100}", "SKY.nside: must be a power of two"),
        ("QUBIC: {NOISE: {ndet: [1]}}", "QUBIC.NOISE.ndet must be a number"),
        ("cmb: {r: {fit: false}}", "cmb.r.fit must be true, or"),
        ("CMB: &a {r: 0}\nSKY: *a", "aliases"),
        ("name: !!python/name:os.getcwd", "could not determine a constructor"),
        ("- 1", "key: value"),
        ("# nothing", "holds no settings"),
    ],
)
def test_bad_yaml_is_named(tmp_path, text, cause):
    (tmp_path / "params.yaml").write_text(text)
    with pytest.raises(qubicml.InputError, match=cause):
        qubicml.read_settings(tmp_path / "params.yaml")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "command"), [("fmm_db.h5", "reconstruct"), ("cmm_db.h5", "separate")]
)
def test_results_are_written_in_their_layout(samples, run, name, command):
    qubicml.write_observation("obs.h5", qubicml.import_pipeline(samples / name))
    assert run(command, "obs.h5", "-o", "result.fits")[0] == 0
    assert run("export", "result.fits", "--like", samples / name, "-o", "ours.h5")[0] == 0
    assert run("export", "result.fits", "-o", "alone.h5")[0] == 0
    with h5py.File("ours.h5") as ours, h5py.File(samples / name) as theirs:
        assert set(theirs) - set(ours) <= {"gi", "all_gain"}
        for key in "maps", "maps_noise", "fwhm_rec", "coverage":
            assert ours[key].shape == theirs[key].shape
        patch = theirs["seenpix"][()]
        pulls = ours["maps_noise"][:2, patch] / ours["maps_sigma"][:, patch]
        assert pulls.std() == pytest.approx(1, abs=0.15)
        centre = [theirs["center"][axis][()] for axis in "01"]
        assert ours["center"][()] == pytest.approx(centre, abs=3)
    other = "cmm_db.h5" if name == "fmm_db.h5" else "fmm_db.h5"
    status, said = run("export", "result.fits", "--like", samples / other, "-o", "wrong.h5")
    assert status == 1 and "CMB, Dust in 12288 pixels" in said
