"""The outputs and settings of qubicsoft's frequency (FMM) and component (CMM) pipelines."""

import json
import shutil

import h5py
import numpy as np
import pytest

import qubicml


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
