import subprocess
import sys

import h5py
import healpy
import numpy as np
import pytest
from astropy.io import fits

import qubicml
from qubicml import cli

SETTINGS = """
[instrument]
config = "TD"
[sky]
nside = 32
[scan]
pointings = 400
seed = 1
[noise]
years = 3
"""


@pytest.fixture
def observed(run, tmp_path):
    (tmp_path / "settings.toml").write_text(SETTINGS)
    sky = qubicml.simulate_sky(32, seed=0)
    healpy.write_map("sky.fits", sky, column_units="uK_CMB", dtype=float)
    assert (
        run(
            "simulate",
            "settings.toml",
            "--sky",
            "sky.fits",
            "--presmoothed",
            "--seed",
            1,
            "-o",
            "obs.h5",
        )[0]
        == 0
    )
    return sky


@pytest.mark.parametrize("method", ["network", pytest.param("pcg", marks=pytest.mark.slow)])
def test_the_main_job(run, reference, method):
    folder = reference / "fi150_mapmaking"
    inputs = (
        folder / "settings.dict",
        "--pointing",
        folder / "pointing.h5",
        "--tod",
        folder / "tod.h5",
    )
    assert run("import", *inputs, "-o", "obs.h5")[0] == 0
    status, output = run(
        "reconstruct", "obs.h5", *(["--method", "pcg"] * (method == "pcg")), "-o", "maps.fits"
    )
    assert status == 0 and "converged" in output
    assert method == "pcg" or fits.getval("maps.fits", "PASSES", 1) <= 10
    with h5py.File(folder / "expected.h5") as expected:
        coverage, theirs = expected["coverage_s"][()][None], expected["pcg_map"][()]
    sky, patch = qubicml.read_sky(folder / "sky_0.fits"), coverage > 0.1 * coverage.max()
    ours = qubicml.rms_error(healpy.read_map("maps.fits", (0, 1, 2)), sky, patch)
    np.testing.assert_allclose(ours, qubicml.rms_error(theirs, sky, patch), rtol=0.05)


@pytest.mark.parametrize("case", ["td150_sweep", "dual_band"])
def test_simulate_gives_qubicsofts_timelines_and_they_reconstruct(run, reference, case):
    folder = reference / case
    skies = [word for path in sorted(folder.glob("sky_*.fits")) for word in ("--sky", path)]
    options = "--pointing", folder / "pointing.h5", "--noiseless", "--presmoothed"
    assert run("simulate", folder / "settings.dict", *skies, *options, "-o", "obs.h5")[0] == 0
    with h5py.File("obs.h5") as ours, h5py.File(folder / "expected.h5") as theirs:
        expected = theirs["tod"][()].astype(float)
        assert np.mean(np.abs(ours["tod"][()] - expected) < 1e-5 * expected.std()) >= 0.999
    assert run("reconstruct", "obs.h5", "-o", "maps.fits")[0] == 0
    assert fits.getval("maps.fits", "NBANDS") == len(skies) // 2


def test_a_saved_network_is_reused(run, observed):
    assert run("reconstruct", "obs.h5", "--save-network", "net.h5", "-o", "first.fits")[0] == 0
    assert run("reconstruct", "obs.h5", "--network", "net.h5", "-o", "again.fits")[0] == 0
    first, again = (healpy.read_map(name, None) for name in ("first.fits", "again.fits"))
    np.testing.assert_array_equal(again[3:], first[3:])
    assert (np.abs(again - first)[:3] <= 0.1 * np.abs(first[4:7])).all()


def test_options_that_change_the_solve(run, observed):
    assert run("reconstruct", "obs.h5", "-o", "plain.fits")[0] == 0
    assert run("reconstruct", "obs.h5", "--estimate-noise", "-o", "estimated.fits")[0] == 0
    prior = "--prior", "sky.fits", "--prior-noise", "1,1"
    assert run("reconstruct", "obs.h5", *prior, "-o", "prior.fits")[0] == 0
    status, output = run("reconstruct", "obs.h5", "--form", "minimum-error", "-o", "filtered.fits")
    assert status == 0 and "signal kept" in output
    assert 0 < fits.getval("filtered.fits", "TFE0", 1) < 1

    coverage = healpy.read_map("plain.fits", 3)
    patch = coverage[None] > 0.1 * coverage.max()
    plain, estimated, helped, filtered = (
        qubicml.rms_error(healpy.read_map(f"{name}.fits", (0, 1, 2)), observed, patch)[0]
        for name in ("plain", "estimated", "prior", "filtered")
    )
    np.testing.assert_allclose(estimated, plain, rtol=0.05)
    assert (helped < 0.01 * plain).all()
    assert filtered[1] < 0.5 * plain[1]


def test_a_solve_that_does_not_converge_says_so(run, observed):
    status, output = run("reconstruct", "obs.h5", "--max-passes", 2, "-o", "maps.fits")
    assert status == cli.NOT_CONVERGED and "not converged" in output
    assert "limit" in fits.getval("maps.fits", "STATUS", 1)


def test_help_does_not_import_the_library():
    script = "import sys, qubicml.cli, cmbclean.cli; sys.exit('numpy' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0


def test_a_chain_has_its_inverse_whatever_was_imported_before():
    script = (
        "import qubicml as q;"
        "q.Acquisition(q.Settings(sky={'nside': 2}, scan={'pointings': 2})).operator().inverse()"
    )
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0


def test_every_public_name_resolves():
    assert all(getattr(qubicml, name) is not None for name in qubicml.__all__)
