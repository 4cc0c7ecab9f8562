"""Each mistake gets one line and a non-zero status, within caps, and loses nothing."""

import json
import re
import resource
import signal
import subprocess
import sys
import time
from dataclasses import replace

import h5py
import healpy
import numpy as np
import pytest
from conftest import ROOT, make_acquisition, random_sky

import qubicml

MEMORY_CAP, SECONDS_CAP = 6 * 2**30, 150  # for all the refusals together
SMALL = "instrument = {config = 'TD'}\nsky = {nside = 32}\nscan = {pointings = 600}\n"
SETTINGS = {
    "small": SMALL,
    "long": "scan = {pointings = 4_000_000_000}",
    "fine": "sky = {nside = 2048}\ninstrument = {type = 'MB', sub_bands = 8, maps = 8}",
    "bands": "sky = {nside = 512}\ninstrument = {type = 'MB', sub_bands = 128}",
    "peaks": "instrument = {type = 'MB', sub_bands = 128, kmax = 16}",
    "deep": "a = " + "[" * 100_000,
    "huge": "#" * 2**21,
    "lacking": "instrument = {frequency_ghz = 220}\ncalibration = {hardware = 'hardware.json'}",
    "training": "skies = {templates = 'synthetic', pysm_share = 0}\ntraining = {start_skies=9999}",
}
MODEL = ROOT / "tests" / "stored" / "cleaner_v1.safetensors"
CAUSES = {
    # Earlier results
    "qubicml reconstruct obs.h5 -o sky.fits": "sky.fits exists",
    "qubicml reconstruct obs.h5 -o obs.h5 --overwrite": "is an input",
    "qubicml simulate small.toml --sky sky.fits -o sky.fits --overwrite": "is an input",
    "qubicml batch obs.h5 obs.h5 -o .": "another output",
    "qubicml reconstruct obs.h5 -o nowhere/maps.fits": "folder",
    # Cut, corrupt and wrong files
    "qubicml reconstruct cut.h5 -o earlier --overwrite": "cut.h5: .*truncated",
    "qubicml reconstruct corrupt.h5 -o earlier --overwrite": "corrupt.h5: .*corrupt",
    "qubicml reconstruct corrupt.h5 --memory 1 -o new": "corrupt.h5: .*corrupt",
    "qubicml reconstruct none.h5 -o new": "none.h5: no such file",
    "qubicml reconstruct sky.fits -o new": "sky.fits: not readable as a qubicml observation",
    "qubicml reconstruct obs.h5 --network obs.h5 -o new": "not a qubicml network",
    "qubicml reconstruct obs.h5 --fit cut.h5 -o new": "cut.h5: not readable",
    "qubicml simulate small.toml --sky cut.fits -o new": "cut.fits: .*truncated",
    "qubicml simulate obs.h5 -o new": "obs.h5: .*UTF-8",
    "qubicml simulate lacking.toml -o new": "no optics for the 220 GHz band",
    "qubicml import small.toml --pointing obs.h5 --tod obs.h5 -o new": "has no azimuth",
    "cmbclean apply sky.fits --model cut.h5 --fwhm 1 -o new": "not readable as a cleaner's model",
    # Things that do not belong together
    "qubicml import small.toml --pointing pointing.h5 --tod obs.h5 -o new": "600.*but.* 3 samples",
    "qubicml reconstruct still.h5 --fixed-plate --network network.h5 -o new": "another scan",
    "qubicml reconstruct bands.h5 --network network.h5 -o new": "another instrument.type",
    f"cmbclean apply sky.fits sky.fits --model {MODEL} --fwhm 1 -o new": "takes 7 bands",
    "qubicml simulate small.toml --sky sky.fits --sky sky.fits -o new": "give 1 of shape",
    "qubicml reconstruct obs.h5 --prior sky.fits -o new": "--prior-noise",
    "qubicml reconstruct obs.h5 --tolerance 5 -o new": "tolerance",
    "qubicml reconstruct obs.h5 --device gpu -o new": "cpu or cuda",
    # Nothing to make a map of
    "qubicml reconstruct empty.h5 -o new": "every sample .* is flagged",
    "qubicml simulate small.toml --sky unseen.fits -o new": "no value in",
    "qubicml reconstruct still.h5 -o new": "plate never turns",
    # Limits
    "qubicml simulate long.toml -o new": "GiB of memory and has 6.0 GiB; lower",
    "qubicml simulate fine.toml -o new": "GiB of memory.*lower sky.nside",
    "qubicml simulate bands.toml -o new": "GiB of memory.*128 skies fit at nside 128",
    "qubicml simulate peaks.toml -o new": "GiB of memory.*kmax",
    "qubicml import small.toml --pointing pointing.h5 --tod vast.h5 -o new": "1000000000.*but",
    "qubicml simulate deep.toml -o new": "deep.toml: not readable",
    "qubicml simulate huge.toml -o new": "at most 1 MiB",
    "cmbclean train training.toml -o new": "GiB of memory.*start_skies",
}
CALLER = """
import contextlib, importlib, io, json, sys
for command in sys.argv[1:]:
    sys.argv, errors = command.split(), io.StringIO()
    try:
        with contextlib.redirect_stderr(errors):
            importlib.import_module(sys.argv[0] + ".cli").main()
    except SystemExit as stop:
        print(json.dumps([stop.code, errors.getvalue()]))
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory, small, small_observation, small_network):
    folder = tmp_path_factory.mktemp("mistakes")
    for name, text in SETTINGS.items():
        (folder / f"{name}.toml").write_text(text)
    (folder / "earlier").write_text("earlier")
    (folder / "hardware.json").write_text(small.instrument.hardware.model_dump_json())
    still = qubicml.Acquisition(small.settings, replace(small.pointing, angle_hwp=np.zeros(600)))
    observations = {
        "obs": small_observation,
        "still": replace(small_observation, acquisition=still),
        "empty": replace(small_observation, tod=np.nan * small_observation.tod),
        "bands": replace(
            small_observation, acquisition=make_acquisition(instrument={"type": "MB"})
        ),
    }
    for name, observation in observations.items():
        qubicml.write_observation(folder / f"{name}.h5", observation)
    qubicml.save_network(folder / "network.h5", small_network)
    for name, sky in ("sky", random_sky(small)), ("unseen", np.full((3, 12288), qubicml.UNSEEN)):
        healpy.write_map(folder / f"{name}.fits", sky, column_units="uK_CMB", dtype=float)
    with h5py.File(folder / "pointing.h5", "w") as file:
        file.update(azimuth=[1, 2, 3], elevation=[50] * 3, angle_hwp=[0, 15, 30], time=[0, 1, 2])
    with h5py.File(folder / "vast.h5", "w") as file:
        file.create_dataset("tod", (1, 248, 10**9), "f4")
    whole = (folder / "obs.h5").read_bytes()
    (folder / "cut.h5").write_bytes(whole[:5000])
    (folder / "corrupt.h5").write_bytes(whole[:-9000] + bytes(40) + whole[-8960:])
    (folder / "cut.fits").write_bytes((folder / "sky.fits").read_bytes()[:20_000])
    return folder


@pytest.fixture
def unchanged(folder):
    before = {path: path.read_bytes() for path in folder.iterdir()}
    return lambda: {path: path.read_bytes() for path in folder.iterdir()} == before


def call(folder, commands, limit, cap):
    done = subprocess.run(
        [sys.executable, "-c", CALLER, *commands],
        preexec_fn=lambda: resource.setrlimit(limit, (cap, cap)),
        cwd=folder,
        timeout=SECONDS_CAP,
        capture_output=True,
        text=True,
    )
    assert not done.stderr and not done.returncode, done.stdout + done.stderr
    return dict(zip(commands, map(json.loads, done.stdout.splitlines()), strict=True))


def test_refusals(folder, unchanged):
    answers = call(folder, CAUSES, resource.RLIMIT_AS, MEMORY_CAP)
    assert not {
        command: (status, message)
        for command, (status, message) in answers.items()
        if status != 1 or not re.fullmatch(f"error: .*{CAUSES[command]}.*\n", message)
    }
    assert unchanged()


@pytest.mark.parametrize("room", [2000, 300_000])
def test_a_full_disk(folder, unchanged, room):
    jobs = "reconstruct obs.h5", "simulate small.toml --sky sky.fits"
    commands = [f"qubicml {job} -o earlier --overwrite" for job in jobs]
    for status, message in call(folder, commands, resource.RLIMIT_FSIZE, room).values():
        assert status == 1 and re.fullmatch("error: earlier could not be written: .*\n", message)
    assert unchanged()


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_an_interruption_while_writing(folder, unchanged, tmp_path, stop):
    (tmp_path / "slow.toml").write_text(SMALL.replace("600", "50_000"))
    command = (
        "simulate",
        tmp_path / "slow.toml",
        "--sky",
        "sky.fits",
        "-o",
        "earlier",
        "--overwrite",
    )
    with subprocess.Popen(
        [sys.executable, "-m", "qubicml", *command], cwd=folder, stderr=subprocess.PIPE, text=True
    ) as process:
        while process.poll() is None and not list(folder.glob(".*")):
            time.sleep(0.002)
        process.send_signal(stop)
        message = process.stderr.read()
    if stop is signal.SIGKILL:
        (left,) = folder.glob(".*")
        left.unlink()
    else:
        assert re.fullmatch("error: interrupted.*\n", message) and process.returncode == 128 + stop
    assert unchanged()
