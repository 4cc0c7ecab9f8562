import os
import sys
from pathlib import Path

import numpy as np
import pytest
from hypothesis import settings as hypothesis_settings

import qubicml
from qubicml import cli
from qubicml.instrument.calibration_files import load_hardware
from qubicml.instrument.hardware import Detectors

ROOT = Path(__file__).parents[1]

hypothesis_settings.register_profile(
    "quick", derandomize=True, deadline=None, max_examples=60, database=None
)
hypothesis_settings.load_profile("quick")


def pytest_configure():
    # The workers inherit this, so that each keeps to one core.
    os.environ.setdefault("OMP_NUM_THREADS", "1")


@pytest.fixture(scope="session")
def shared():
    folder = Path(os.environ.get("QUBICML_TEST_DATA", ROOT.parent / "shared"))
    if not (folder / "qubic").is_dir():
        missing = pytest.fail if os.environ.get("CI") == "true" else pytest.skip
        missing(f"qubicsoft's reference data is not in {folder}; set QUBICML_TEST_DATA")
    return folder


@pytest.fixture(scope="session")
def reference(shared):
    return shared / "qubic" / "reference"


@pytest.fixture
def pysm_templates(shared, monkeypatch):
    monkeypatch.setenv("PYSM_LOCAL_DATA", str(shared / "sky" / "pysm"))


@pytest.fixture
def run(monkeypatch, tmp_path, capsys):
    """Call the command in `tmp_path`, and return its exit status or error, and its output."""
    monkeypatch.chdir(tmp_path)

    def call(*arguments):
        monkeypatch.setattr(sys, "argv", ["qubicml", *map(str, arguments)])
        with pytest.raises(SystemExit) as stop:
            cli.main()
        return stop.value.code, "".join(capsys.readouterr())

    return call


def from_reference(folder):
    settings = qubicml.read_settings(folder / "settings.dict")
    return qubicml.Acquisition(settings, qubicml.read_pointing(folder / "pointing.h5", settings))


def make_acquisition(every=1, **sections):
    """The demonstrator on a small sky, with one detector in `every`."""
    base = qubicml.Settings(
        instrument={"config": "TD"},
        sky={"nside": 32},
        scan={"pointings": 600, "seed": 1},
        noise={"years": 3},
    )
    settings = base.replace(**sections)
    hardware = load_hardware(settings)
    kept = {name: x[::every] if isinstance(x, list) else x for name, x in hardware.detectors}
    return qubicml.Acquisition(
        settings, hardware=hardware.model_copy(update={"detectors": Detectors(**kept)})
    )


def random_sky(acquisition, seed=0):
    """White, at about the CMB's amplitudes, in the shape of the maps."""
    space = acquisition.sky_space
    sky = np.random.default_rng(seed).standard_normal(space.shape)
    return sky * np.array([[80], [2], [2]])[: len(space.stokes)]


def relative_error(found, expected):
    found, expected = np.asarray(found, dtype=float), np.asarray(expected, dtype=float)
    return np.linalg.norm(found - expected) / np.linalg.norm(expected)


@pytest.fixture(scope="session")
def small():
    return make_acquisition()


@pytest.fixture(scope="session")
def small_observation(small):
    return qubicml.observe(small, random_sky(small), presmoothed=True, seed=1)


@pytest.fixture(scope="session")
def small_network(small):
    return qubicml.Network(small)
