"""The tutorials run as they are written, and the reference covers every public name."""

import re
import runpy
import shlex

import pytest
from conftest import ROOT
from typer.testing import CliRunner

import cmbclean.cli
import qubicml.cli

APPS = {"qubicml": qubicml.cli.app, "cmbclean": cmbclean.cli.app}
REFERENCE = runpy.run_path(str(ROOT / "docs" / "make_reference.py"))


def follow(page):
    """Run a page's Python and its commands in their order, and return the names it leaves."""
    names = {"__name__": "tutorial"}
    for language, block in re.findall(r"```(python|sh)\n(.*?)```", page.read_text(), re.S):
        if language == "python":
            exec(compile(block, page.name, "exec"), names)
            continue
        for program, *arguments in map(shlex.split, block.splitlines()):
            result = CliRunner().invoke(APPS[program], arguments, catch_exceptions=False)
            assert result.exit_code == 0, result.output
    return names


@pytest.fixture
def tutorial(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(name):
        page = ROOT / "docs" / "tutorials" / f"{name}.md"
        names = follow(page)
        pictures = re.findall(r"!\[.*\]\((.*)\)", page.read_text())
        assert pictures and all((tmp_path / picture).exists() for picture in pictures)
        return names

    return run


def widths(maps, truth):
    return qubicml.rms_error(maps.sky / maps.sigma, truth / maps.sigma, maps.patch)


@pytest.mark.slow
def test_a_first_map(tutorial):
    names = tutorial("first-map")
    assert abs(widths(names["maps"], names["truth"]) - 1).max() < 0.15


@pytest.mark.slow
def test_an_operator_of_ones_own(tutorial):
    names = tutorial("own-operator")
    assert names["fit"].estimates["share"].value == pytest.approx(0.02, abs=1e-3)
    assert names["maps"].passes < names["by_pcg"].passes
    assert widths(names["maps"], names["truth"]).max() < 1.3
    assert widths(names["ignored"], names["truth"]).max() > 3


@pytest.mark.slow
def test_a_campaign(tutorial):
    names = tutorial("campaign")
    assert not names["maps"].failure and abs(names["split"].chi_squared - 1).max() < 0.4


@pytest.mark.slow
def test_cleaning_wmap(tutorial, tmp_path, shared):
    (tmp_path / "wmap").mkdir()
    for band in "K", "Ka", "Q", "V", "W":
        (published,) = (shared / "sky").rglob(f"wmap*_{band}_*.fits*")
        (tmp_path / "wmap" / f"{band}.fits").symlink_to(published)
    posterior = tutorial("wmap")["posterior"]
    assert 40 < posterior.mean.std() < 90 and not posterior.doubts


def test_the_readmes_python():
    (block,) = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.S)
    exec(block, names := {})
    assert (names["again"] - names["tod"]).std() < 1e-3 * names["tod"].std()


def test_every_public_name_is_described_in_the_reference():
    page = (ROOT / "docs" / "reference.md").read_text()
    names = list(REFERENCE["public_names"]())
    assert [x for package, x in names if not REFERENCE["description"](x, getattr(package, x))] == []
    assert [x for package, x in names if f"### {package.__name__}.{x}\n" not in page] == []
