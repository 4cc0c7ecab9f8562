"""The commands, files, example and manual of the calibration."""

import json
import re
import runpy
import sys
from dataclasses import replace

import healpy
import numpy as np
import pytest
from astropy.io import fits
from conftest import ROOT, make_acquisition, random_sky, relative_error

import qubicml
from qubicml import cli
from qubicml.instrument.constants import CONSTANTS

MANUAL = ROOT / "docs" / "calibration.md"
STORED = ROOT / "tests" / "stored" / "fit_v1.json"
KNOWN_SKY = "calibrate obs.h5 --sky sky.fits --presmoothed -o fit.json"


@pytest.fixture(autouse=True)
def in_a_folder_of_its_own(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def run(monkeypatch, capsys):
    def call(line, *paths):
        monkeypatch.setattr(sys, "argv", ["qubicml", *line.split(), *map(str, paths)])
        with pytest.raises(SystemExit) as stop:
            cli.main()
        return stop.value.code, "".join(capsys.readouterr())

    return call


@pytest.fixture
def observed():
    """obs.h5 claims the nominal τ of 10 ms, and was taken with 13."""
    nominal = make_acquisition(
        16, sky={"nside": 16}, scan={"period_s": 0.0064}, noise={"years": 3e4}
    )
    sky = random_sky(nominal)
    true = qubicml.observe(nominal.with_constants(tau=0.013), sky, presmoothed=True, seed=1)
    qubicml.write_observation("obs.h5", replace(true, acquisition=nominal))
    healpy.write_map("sky.fits", sky, column_units="uK_CMB", dtype=float)
    return true


def test_tau_from_qubicsofts_timelines(run, reference, tmp_path):
    folder = reference / "td150_sweep"
    given = (folder / "settings.dict").read_text()
    (tmp_path / "slow.dict").write_text(re.sub(r"detector_tau.*", "detector_tau = 0.03", given))
    files = "--pointing", folder / "pointing.h5", "--tod", folder / "expected.h5"
    assert run("import slow.dict -o obs.h5", *files)[0] == 0
    assert qubicml.read_observation("obs.h5").acquisition.constants["tau"] == 0.03
    line = "calibrate obs.h5 --presmoothed --fit tau -o fit.json --sky"
    assert run(line, folder / "sky_0.fits")[0] == 0
    tau = json.loads((tmp_path / "fit.json").read_text())["tau"]
    assert tau["value"] == pytest.approx(0.01, rel=1e-6) and tau["sigma"] > 0


def test_calibrate_then_reconstruct(run, observed):
    status, output = run(f"{KNOWN_SKY} --fit tau,gain,aperture --residuals left.h5")
    assert status == 0 and "only the product of gain and aperture" in output
    left = qubicml.read_observation("left.h5")
    assert (left.tod / left.noise.sigma[..., None]).std() == pytest.approx(1, abs=0.03)

    status, output = run("reconstruct obs.h5 --fit fit.json --errors errors.fits -o maps.fits")
    assert status == 0 and "only the product" in output
    true = qubicml.reconstruct(observed)
    difference = (healpy.read_map("maps.fits", (0, 1, 2)) - true.sky) / true.sigma
    assert difference[..., true.patch[0]].std() < 0.3
    header, table = fits.getheader("errors.fits"), fits.getdata("errors.fits")
    assert (header["FORMVER"], header["LEFTOPEN"]) == (1, "gain,aperture")
    assert table.names[::3] == ["TOTAL_I", "NOISE_I", "CALIBRATION_I", "TAU_I"]
    total, noise = healpy.read_map("errors.fits", (0, 3))[:, true.patch[0]]
    assert (total > noise).all()


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (f"{KNOWN_SKY} --fit tau --start tau=10ms", "NAME=VALUE in SI units"),
        (f"{KNOWN_SKY} --fit tau --prior gain=1,0.1", "which --fit does not"),
        (f"{KNOWN_SKY} --fit tau --residuals obs.h5 --overwrite", "is an input"),
        ("calibrate obs.h5 --presmoothed --fit tau -o fit.json", "--sky, which is missing"),
        ("reconstruct obs.h5 --errors errors.fits -o maps.fits", "--fit is missing"),
        ("reconstruct obs.h5 --fit sky.fits -o maps.fits", "sky.fits: not readable as a fit"),
    ],
)
def test_refusals_write_nothing(run, observed, tmp_path, line, message):
    status, output = run(line)
    assert status == 1 and message in output
    assert sorted(path.name for path in tmp_path.iterdir()) == ["obs.h5", "sky.fits"]


def test_a_plot_that_fails_leaves_the_fit(run, observed):
    status, output = run(f"{KNOWN_SKY} --fit tau:detector --corner-plot corner.png")
    assert status == 1 and "shared, determined" in output
    assert qubicml.read_fit("fit.json")["tau"].value.shape == (16,)


def test_a_fit_survives_its_file(observed):
    fit = qubicml.calibrate(observed, ["tau", "gain:detector", "plate_angle"])
    qubicml.write_fit("fit.json", fit)
    again = qubicml.read_fit("fit.json")
    assert str(again) == str(fit)
    np.testing.assert_allclose(again.covariance, fit.covariance, rtol=1e-12)
    assert again.apply(observed).acquisition.settings == fit.apply(observed).acquisition.settings


def test_version_1_still_opens(observed):
    fit = qubicml.read_fit(STORED)
    assert fit.blind and fit["tau"].value == pytest.approx(0.013, rel=0.02)
    assert (fit["gain"].standing == qubicml.Standing.RELATIVE).all()
    assert np.isnan(fit["plate_angle"].value) and len(fit.degeneracies) == 2
    assert fit.covariance.shape == (18, 18)
    assert fit.apply(observed).acquisition.constants["gain"].shape == (1, 16)


def test_sorted_keys_keep_the_covariance(tmp_path):
    (tmp_path / "fit.json").write_text(json.dumps(json.loads(STORED.read_text()), sort_keys=True))
    ours, stored = qubicml.read_fit("fit.json"), qubicml.read_fit(STORED)
    assert str(ours) == str(stored) and np.array_equal(ours.covariance, stored.covariance)


def test_a_fit_written_by_hand(observed, tmp_path):
    (tmp_path / "fit.json").write_text('{"gain": {"value": 1, "sigma": 0.01}}', "utf-8-sig")
    errors = qubicml.MapErrors(qubicml.read_fit("fit.json"), observed)
    patch = errors.maps.patch[0]
    ours, expected = errors.calibration[..., patch], 0.01 * abs(errors.maps.sky[..., patch])
    assert relative_error(ours, expected) < 0.05


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[]", "holds no parameter"),
        ('{"tau": {"value": 0.01', "not readable"),
        ('{"tau": 0.01}', "tau: "),
        ('{"tau": {"value": "0,01"}}', "tau.value"),
        ('{"tau": {"value": NaN}}', "tau.value"),
        ('{"tau": {"value": 10, "unit": "ms"}}', "must be in s"),
        ('{"tau": {"value": 0.01, "sigma": -1}}', "negative"),
        ('{"tau": {"value": [1, 2], "sigma": [1]}}', "differ in length"),
        ('{"tau": {"value": 1}, "tau": {"value": 2}}', "given twice"),
        ('{"tau": {"value": 1}, "fit": {"covariance": [[1], [0, 1]]}}', "lower triangle"),
        ('{"tau": {"value": 1}, "fit": {"order": ["gain"], "covariance": [[1]]}}', "is for gain"),
        ('{"tau": {"value": 1}, "fit": {"format_version": 2}}', "newer qubicml"),
    ],
)
def test_bad_files(tmp_path, text, message):
    (tmp_path / "fit.json").write_text(text)
    with pytest.raises(qubicml.InputError, match=f"^fit.json: .*{message}"):
        qubicml.read_fit("fit.json")


def test_constants_in_the_settings(tmp_path):
    (block,) = re.findall(r"```toml\n(.*?)```", MANUAL.read_text(), re.S)
    (tmp_path / "settings.toml").write_text(block)
    settings = qubicml.read_settings("settings.toml").replace(scan={"pointings": 10})
    assert qubicml.Acquisition(settings).operator()["B"].tau == 0.012
    with pytest.raises(qubicml.InputError, match="leakage must lie between"):
        qubicml.Acquisition(settings.replace(constants={"leakage": 2}))


@pytest.mark.slow
def test_the_example(capsys, tmp_path):
    runpy.run_path(str(ROOT / "examples" / "calibrate.py"))
    output = capsys.readouterr().out
    before, after, noise = map(float, re.findall(r"(\S+) µK (?:of false|in Q and U)", output))
    assert before > 3 * noise and after < 1.1 * noise
    assert len(list(tmp_path.glob("calibration_*.png"))) == 3


def test_the_manual(tmp_path):
    page = MANUAL.read_text()
    (tmp_path / "page.py").write_text("\n".join(re.findall(r"```python\n(.*?)```", page, re.S)))
    names = runpy.run_path("page.py")
    assert names["fit"].converged and not names["fit"].warnings
    assert [name for name in CONSTANTS if f"`{name}`" not in page] == []
