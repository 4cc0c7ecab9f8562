"""The examples and the manual's code run, and show what they say they show."""

import re
import runpy
import sys

import healpy
import pytest
import torch
from conftest import ROOT, make_acquisition

import cmbclean
import qubicml
from qubicml.files.qubicsoft_dict import KNOWN


@pytest.fixture
def run(monkeypatch, tmp_path, capsys):
    monkeypatch.chdir(tmp_path)

    def call(script, *arguments):
        monkeypatch.setattr(sys, "argv", [str(script), *arguments])
        return runpy.run_path(str(script), run_name="__main__"), capsys.readouterr().out

    return call


def test_compose_operators(run):
    _, output = run(ROOT / "examples" / "compose_operators.py")
    modelled, ignored = map(float, re.findall(r"error (\S+) µK in I", output))
    assert modelled < 0.01 and ignored > 1


@pytest.mark.slow
def test_compare_pcg_on_an_observation(run, tmp_path):
    acquisition = make_acquisition(3, instrument={"config": "FI"})
    sky = qubicml.expected_maps(acquisition, qubicml.simulate_sky(32, seed=0))[0]
    healpy.write_map("sky.fits", sky, column_units="uK_CMB", dtype=float)
    qubicml.write_observation("obs.h5", qubicml.observe(acquisition, sky, presmoothed=True, seed=0))
    _, output = run(ROOT / "examples" / "compare_pcg.py", "obs.h5", "sky.fits")
    in_i = {line[:23].strip(): float(line.split()[-7]) for line in output.splitlines()[2:8]}
    assert in_i["unbiased network"] == pytest.approx(in_i["PCG"], rel=0.05)
    assert in_i["PCG"] < in_i["paper network"] < in_i["zero map"]
    assert len(list(tmp_path.glob("compare_*.png"))) == 5


@pytest.mark.slow
def test_spectral_imaging(run, tmp_path):
    names, _ = run(ROOT / "examples" / "spectral_imaging.py")
    residual = (names["maps"].sky - names["truth"])[:, 0, names["pixel"]]
    assert (abs(residual) < 4 * names["sigma"]).all()
    assert len(list(tmp_path.glob("spectral_*.png"))) == 2


@pytest.mark.parametrize(
    "page",
    [
        "operators",
        "map-making",
        "spectral-imaging",
        "scale",
        "datasets",
        "detectors",
        "atmosphere",
        "solvers",
        "real-skies",
        "components",
        "pipeline",
        "spectra",
        "cleaner",
    ],
)
@pytest.mark.slow
def test_the_manuals_code(run, tmp_path, page):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / f"{page}.md").read_text(), re.S)
    (tmp_path / "page.py").write_text("\n".join(blocks))
    names, _ = run(tmp_path / "page.py")
    if page == "cleaner":
        assert (names["posterior"].mean - names["cmb"]).std() < names["cmb"].std() / 3
    elif page == "solvers":
        assert names["found"].status is qubicml.Status.CONVERGED
        left = names["model"](names["found"].sky) - torch.from_numpy(names["tod"]) - 5e-18
        assert (left * names["W"](left)).mean() == pytest.approx(1, abs=0.05)
    else:
        assert names["maps"].status is qubicml.Status.CONVERGED


def test_the_manuals_links_lead_somewhere():
    for page in ROOT / "README.md", *(ROOT / "docs").rglob("*.md"):
        for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / name if name else page
            assert target.exists(), (page, name)
            titles = re.findall(r"^#+ (.*)", target.read_text(), re.M) if anchor else [""]
            assert anchor in [
                re.sub(r"[^a-z0-9 -]", "", x.lower()).replace(" ", "-") for x in titles
            ]


def test_every_setting_is_in_the_manual():
    page = (ROOT / "docs" / "settings.md").read_text()
    ours = [key for section in qubicml.Settings().model_dump().values() for key in section]
    assert [key for key in (*ours, *KNOWN) if f"`{key}`" not in page] == []
    page = (ROOT / "docs" / "cleaner.md").read_text()
    keys = [key for section in cmbclean.Settings().model_dump().values() for key in section]
    assert [key for key in keys if f"`{key}`" not in page] == []
    assert qubicml.read_settings(ROOT / "examples" / "settings.toml").noise.years == 3
