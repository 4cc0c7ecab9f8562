"""The cleaner on a cut sky, its spectra and r, and the run that joins them to the map-maker."""

import json
import runpy
import shutil
from dataclasses import replace

import healpy
import numpy as np
import pytest
from conftest import ROOT, make_acquisition
from filelock import FileLock
from typer.testing import CliRunner

import cmbclean
import cmbclean.cli
import qubicml
import qubicml.cli
from qubicml.pipeline.run import OUTPUTS, Run

SETTINGS = """
instrument = {type = "DB", sub_bands = 2, maps = 2}
calibration = {hardware = "hardware.json"}
sky = {nside = 32}
scan = {pointings = 1200}
noise = {years = 300}
[run]
r = 0.1
fit = ["gain:detector"]
detector_scatter = {gain = 0.01}
instrument_skies = 3
training_skies = 40
epochs = 1
external = [{}]
[likelihood]
steps = 60
discard = 10
"""


def command(app, *arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


def stages_done(settings, folder):
    outcomes = {}
    qubicml.run(settings, folder, announce=outcomes.__setitem__)
    return [name for name, outcome in outcomes.items() if outcome.startswith("took")]


@pytest.fixture(scope="module")
def settings_file(tmp_path_factory):
    folder = tmp_path_factory.mktemp("settings")
    hardware = make_acquisition(
        16, instrument={"config": "FI", "type": "DB", "sub_bands": 2}
    ).instrument.hardware
    (folder / "hardware.json").write_text(hardware.model_dump_json())
    (folder / "run.toml").write_text(SETTINGS)
    return folder / "run.toml"


@pytest.fixture(scope="module")
def settings(settings_file):
    return qubicml.read_settings(settings_file)


@pytest.fixture(scope="module")
def finished(settings_file):
    folder = settings_file.with_name("run")
    assert "r = " in command(qubicml.cli.app, "run", settings_file, "-o", folder).output
    return folder


@pytest.fixture
def copy(finished, tmp_path):
    return shutil.copytree(finished, tmp_path / "run")


@pytest.fixture(scope="module")
def patch(finished):
    return cmbclean.load_patch(finished / "patch.safetensors")


def test_band_powers_are_namasters():
    names = runpy.run_path(str(ROOT / "benchmarks" / "namaster.py"))
    maps, weights, beam = names["case"]()
    pixels = np.flatnonzero(weights)
    ours = qubicml.Bandpowers(
        qubicml.Harmonics(qubicml.SkySpace(128, pixels=pixels)),
        weights[pixels],
        names["EDGES"],
        beam,
    )
    theirs = json.loads((ROOT / "tests" / "stored" / "namaster.json").read_text())
    ratios = ours.of(*maps[..., pixels]) / list(theirs.values())
    print(f"the largest difference from NaMaster is {np.abs(ratios - 1).max():.1e}")
    assert ratios == pytest.approx(1, abs=0.01)


def test_e_does_not_leak_into_b_on_average(patch):
    bandpowers = cmbclean.Bandpowers(patch.harmonics, patch.weights, [2, 20, 40, 60, 80, 96])
    generator, harmonics, found = np.random.default_rng(0), patch.harmonics, []
    for _ in range(200):
        alm = harmonics.white_alm(3, generator) * np.sqrt(bandpowers.flat)[harmonics.ell]
        sky = patch.harmonics.synthesise(alm * [[0], [1], [0]])
        found.append(bandpowers.of(sky, sky)[1:3, 1:3])
    ee, bb = np.mean(found, 0)
    assert ee == pytest.approx(1, abs=0.08) and np.abs(bb).max() < 0.02


def test_the_patch_is_that_of_the_maps(finished, patch):
    observation = qubicml.read_observation(finished / "observation.h5")
    maps = qubicml.reconstruct(qubicml.read_fit(finished / "fit.json").apply(observation))
    assert np.array_equal(patch.pixels[patch.deep], np.flatnonzero(maps.patch.all(0)))
    assert not patch.deep.all()


def test_the_fast_model_has_the_instruments_noise(finished, patch):
    nothing = cmbclean.PatchSkies(r=(0, 0), foreground_factor=(1e-6, 1e-6))
    network = qubicml.load_network(finished / "network.h5")
    sources = (
        cmbclean.InstrumentSource(network, patch, nothing),
        cmbclean.FastSource(patch, nothing),
    )
    sizes = []
    for maps, cmb in (source.draw(12) for source in sources):
        noise = (maps[:, :2] - cmb[:, None])[:, :, 1:] * np.sqrt(patch.weights)
        sizes.append(noise.std((0, 2, 3)))
    assert sizes[1] == pytest.approx(sizes[0], rel=0.07)


def test_the_cleaner_beats_the_baselines_on_new_skies(finished, patch):
    skies, where = cmbclean.FastSource(patch, seed=5).draw(20), (slice(1, 3), patch.deep)
    ours = cmbclean.load(finished / "cleaner.safetensors").moments(skies.maps)
    error, within_68, _ = cmbclean.score(ours, skies.cmb, where)
    assert within_68 == pytest.approx(0.68, abs=0.03) and error < skies.cmb[:, 1:].std()
    source, schedule = cmbclean.FastSource(patch), {"start_skies": 20, "calibration_skies": 2}
    for method in "none", "ilc", "parametric":
        model = cmbclean.PatchSettings(model={"method": method, "wiener": True}, training=schedule)
        theirs = cmbclean.train_on_patch(source, model).moments(skies.maps)
        assert error < cmbclean.score(theirs, skies.cmb, where).error


@pytest.mark.parametrize("r", [0, 1])
@pytest.mark.slow
def test_r_is_not_pulled_toward_the_training_range(patch, r):
    analysis = cmbclean.Analysis(patch).calibrate(cmbclean.FastSource(patch), 100)
    source = cmbclean.FastSource(patch, cmbclean.PatchSkies(r=(r, r)), seed=8)
    powers = [analysis.measure(source.halves(number)[0]) for number in range(100)]
    value, sigma = np.array([analysis.tensor_ratio(x) for x in powers]).T
    assert abs(value.mean() - r) < 0.3 * sigma.mean()
    assert np.mean(np.abs(value - r) < sigma) == pytest.approx(0.68, abs=0.1)
    uncleaned = np.mean([analysis.tensor_ratio(x, "none").value for x in powers])
    assert uncleaned > r + sigma.mean()


def test_an_upper_limit_leaves_out_negative_r():
    assert cmbclean.TensorRatio(0, 1).upper_limit() == pytest.approx(1.96, abs=1e-3)
    assert cmbclean.TensorRatio(10, 1).upper_limit() == pytest.approx(11.645, abs=1e-3)
    assert 0 < cmbclean.TensorRatio(-50, 1).upper_limit() < 0.1


def test_a_run_finds_r_and_records_itself(finished):
    result = json.loads((finished / "result.json").read_text())
    assert abs(result["r"]["value"] - 0.1) < 3 * result["r"]["sigma"]
    for row in map(result["spectra"].get, ("TT", "EE", "BB", "TE", "TB", "EB")):
        theory = row["lensed"] + 0.1 * np.array(row["tensor"])
        assert (np.abs(row["value"] - theory) < 4 * np.array(row["sigma"])).all()
    assert min(result["spectra"]["BB"]["lensed"]) > 0
    stored = qubicml.load_spectra(finished / "spectra.safetensors")
    assert qubicml.Likelihood(stored.powers).fit().r.summary() == pytest.approx(result["r"])
    record = json.loads((finished / "run.json").read_text())
    assert record["settings"]["noise"]["seed"] == 0 and "torch" in record["versions"]
    page = (finished / "report.html").read_text()
    assert page.count('src="data:image/png') == page.count("src=") == 14


@pytest.mark.slow
def test_a_run_stopped_in_each_stage_ends_as_an_unbroken_one(
    settings, finished, tmp_path, monkeypatch
):
    for name in [name for name in OUTPUTS if name != "components"]:
        stage = getattr(Run, name)

        def stopped(self, fingerprint, stage=stage):
            stage(self, fingerprint)
            (tmp_path / f".{'0' * 32}.fits").write_text("half a file")
            raise KeyboardInterrupt

        with monkeypatch.context() as changes, pytest.raises(KeyboardInterrupt):
            changes.setattr(Run, name, stopped)
            qubicml.run(settings, tmp_path)
    assert stages_done(settings, tmp_path) == ["report"]
    assert {x.name for x in tmp_path.iterdir()} == {x.name for x in finished.iterdir()}
    for name in "result.json", "cmb.fits", "maps.fits":
        assert (tmp_path / name).read_bytes() == (finished / name).read_bytes()


def test_only_stages_whose_inputs_changed_are_redone(settings, copy):
    assert stages_done(settings, copy) == []
    (copy / "cmb.fits").unlink()
    assert stages_done(settings, copy) == ["cleaning"]


@pytest.mark.slow
def test_stages_that_are_dropped_leave_no_files(settings, copy):
    changed = settings.replace(run={"ell_min": 24})
    assert stages_done(changed, copy) == ["spectra", "report"]
    given = {"fit": [], "detector_scatter": {}, "cleaner": False, "components": ["cmb", "dust"]}
    assert "components" in stages_done(settings.replace(run=given), copy)
    assert not {"fit.json", "cleaner.safetensors", "cmb.fits"} & {x.name for x in copy.iterdir()}
    result = json.loads((copy / "result.json").read_text())
    assert abs(result["r"]["value"] - 0.1) < 3 * result["r"]["sigma"]
    assert "beta_dust = 1.5" in (copy / "report.html").read_text()


def test_a_deep_patch_and_its_first_bin(patch):
    """Inverting the coupling can leave a steep spectrum, or lensing beside E, negative in a bin."""
    steep = patch.noise_spectra * (1 + 1e6 / (1 + np.arange(96)) ** 4)[:, None, None]
    deep = replace(patch, sigma=patch.sigma / 10, noise_spectra=steep)
    analysis = qubicml.Analysis(deep, 8, 10)
    powers = analysis.measure(qubicml.FastSource(deep).halves(0)[0])
    assert np.isfinite(analysis.tensor_ratio(powers)).all()
    assert (analysis.spectra(powers).lensed[2] > 0).all()


@pytest.mark.slow
def test_an_imported_observation_whose_name_stays_text(settings, finished, tmp_path):
    observation = shutil.copy(finished / "observation.h5", tmp_path / "<b>.h5")
    sky = qubicml.read_sky(finished / "truth.fits", band=3) + np.array([[500], [0], [0]])
    healpy.write_map(tmp_path / "353.fits", sky / 1e6, column_units="K_CMB", dtype=float)
    given = {"observation": observation, "external": [{"map": tmp_path / "353.fits"}]}
    result = qubicml.run(settings.replace(run=given | {"pixel_window": False}), tmp_path / "run")
    expected = json.loads((finished / "result.json").read_text())["r"]
    assert result["r"] == pytest.approx(expected, abs=1e-3)
    assert "&lt;b&gt;.h5" in (tmp_path / "run" / "report.html").read_text()

    files = finished / "maps.fits", tmp_path / "353.fits"
    options = (
        "--model",
        finished / "cleaner.safetensors",
        "--draws",
        200,
        "-o",
        tmp_path / "cmb.fits",
    )
    command(cmbclean.cli.app, "apply", *files, *options)
    found, wanted = (healpy.read_map(x / "cmb.fits", range(6)) for x in (tmp_path, finished))
    assert found == pytest.approx(wanted, abs=1e-2)


def test_maps_of_another_kind_are_refused(finished, patch):
    maps, external = qubicml.read_maps(finished / "maps.fits"), [np.zeros((3, 12288))]
    cases = {
        "takes 1 external": (maps, []),
        "another scan or another level": (
            replace(maps, covariance_seen=4 * maps.covariance_seen),
            external,
        ),
        "do not cover": (replace(maps, pixels=(maps.pixels + 3000) % 12288), external),
        "maps are at 90, 150": (
            replace(maps, bands=[replace(maps.bands[0], frequency_ghz=x) for x in (90, 150)]),
            external,
        ),
        "no value in some": (maps, [np.ma.masked_equal(external[0], 0)]),
        "unbiased maps": (
            replace(maps, transfer=qubicml.TransferFunction([2, 96], [[1]] * 3)),
            external,
        ),
    }
    for message, arguments in cases.items():
        with pytest.raises(qubicml.InputError, match=message):
            patch.select(*arguments)
    cleaner = cmbclean.load(finished / "cleaner.safetensors")
    assert "check the units" in cleaner.clean(1e3 * patch.select(maps, external), 1).doubts[0]


def test_calibration_errors_enter_the_simulations(patch):
    assert len(patch.systematics) and patch.systematics[:, :2].any()
    loud = replace(patch, systematics=1e3 * patch.systematics)
    quiet, noisy = (cmbclean.FastSource(x).draw(1).maps[0, 0, 1].std() for x in (patch, loud))
    assert noisy > 3 * quiet


def test_a_run_refuses_before_it_computes(settings, tmp_path):
    (tmp_path / "report.html").write_text("mine")
    with pytest.raises(qubicml.InputError, match="report.html exists"):
        qubicml.run(settings, tmp_path)
    with FileLock(tmp_path / ".lock"), pytest.raises(qubicml.InputError, match="another run"):
        qubicml.run(settings, tmp_path, overwrite=True)
    with pytest.raises(qubicml.InputError, match="two bands"):
        qubicml.run(qubicml.Settings(), tmp_path / "new")
    assert (tmp_path / "report.html").read_text() == "mine" and not (tmp_path / "new").exists()


def test_init_writes_the_demonstration_once(tmp_path):
    command(qubicml.cli.app, "init", "-o", tmp_path / "s.toml")
    settings = qubicml.read_settings(tmp_path / "s.toml")
    assert settings.truth.sub_bands > settings.instrument.sub_bands and settings.sky.continuous
    with pytest.raises(qubicml.InputError, match="exists"):
        command(qubicml.cli.app, "init", "-o", tmp_path / "s.toml")
