"""Batches, parts and ranks all give what one pass in memory gives."""

import subprocess
import sys
from pathlib import Path

import h5py
import numpy as np
import pytest
import torch
from conftest import make_acquisition, random_sky, relative_error
from typer.testing import CliRunner

import qubicml
from qubicml.cli import app
from qubicml.data.dataset import SEARCH_BATCH
from qubicml.data.spans import cut

BIN = Path(sys.executable).parent
FAST = {"period_s": 0.0064, "pointings": 900}
BANDS = {"config": "FI", "type": "DB", "sub_bands": 4, "maps": 4}
SLOW = {"kind": "sweep", "period_s": 0.0064, "duration_h": 0.004, "plate": "spinning"}
CASES = {
    "white": {},
    "lag": {"scan": FAST},
    "bands": {"instrument": BANDS, "scan": {"pointings": 900}, "sky": {"nside": 16}},
    "drifts": {"scan": FAST | {"pointings": 200, "scans": 5, "gap_s": 9}, "noise": {"knee_hz": 1}},
    "runs": {"scan": SLOW | {"duration_h": 0.003, "azimuth_speed_deg_s": 2}},
    "bilinear": {"sky": {"projection": "bilinear", "stokes": "I"}},
}


def memory_for(acquisition, samples, batch=1 + SEARCH_BATCH):
    return acquisition.needs.for_batch(batch, acquisition.tod_shape).total(samples) / 2**30


def difference(found, expected):
    patch = expected.patch
    assert np.array_equal(found.patch, patch)
    return relative_error(*(x.sky.swapaxes(1, 2)[patch] for x in (found, expected)))


def test_many_observations_give_their_own_maps(small, small_network, tmp_path):
    observations = [qubicml.observe(small, random_sky(small, n), seed=n) for n in range(7)]
    flagged = qubicml.Observation.from_timelines(small, observations[5].tod, np.arange(600) < 50)
    observations[5] = flagged
    expected = [small_network.reconstruct(observation) for observation in observations]
    for found, wanted in zip(small_network.reconstruct_many(observations), expected, strict=True):
        assert difference(found, wanted) < 1e-5 and found.status is qubicml.Status.CONVERGED

    paths = [str(tmp_path / f"{number}.h5") for number in range(7)]
    for path, observation in zip(paths, observations, strict=True):
        qubicml.write_observation(path, observation)
    qubicml.save_network(tmp_path / "network", small_network)
    options = ["--network", str(tmp_path / "network"), "-o", str(tmp_path / "maps")]
    assert CliRunner().invoke(app, ["batch", *paths, *options]).exit_code == 0
    found = qubicml.read_maps(tmp_path / "maps" / "3.fits").sky[0, :, expected[3].patch[0]]
    assert relative_error(found, expected[3].sky[0, :, expected[3].patch[0]]) < 1e-5


@pytest.mark.parametrize("case", CASES)
@pytest.mark.slow
def test_parts_give_the_same_timelines_and_maps(case, tmp_path):
    acquisition = make_acquisition(4, **CASES[case])
    sky, path = random_sky(acquisition), tmp_path / "obs.h5"
    observation = qubicml.observe(acquisition, sky, presmoothed=True, seed=3)
    memory = memory_for(acquisition, 130, batch=1)
    qubicml.observe_to_file(path, acquisition, sky, presmoothed=True, seed=3, memory_gib=memory)
    assert relative_error(qubicml.read_observation(path).tod, observation.tod) < 1e-7

    whole = qubicml.reconstruct(observation)
    parts = qubicml.reconstruct_file(path, memory_gib=memory_for(acquisition, 260))
    # In the two poorly linked scans, the number of threads alone moves the map by up to 3e-5: an
    # early stop keeps a trace of the coarse matrix's rounding.
    assert difference(parts, whole) < (5e-5 if case in ("drifts", "runs") else 1e-5)
    assert relative_error(parts.coverage, whole.coverage) < 1e-5
    assert relative_error(*(x.sigma.swapaxes(1, 2)[x.patch] for x in (parts, whole))) < 1e-2


def test_parts_with_flags_a_dead_detector_a_prior_and_pcg(tmp_path):
    acquisition, path = make_acquisition(4, scan=FAST), tmp_path / "obs.h5"
    sky = random_sky(acquisition)
    qubicml.observe_to_file(path, acquisition, sky, presmoothed=True, seed=0)
    with h5py.File(path, "r+") as file:
        file["tod"][0, 3], file["tod"][0, 5, 100:400], file["tod"][0, 7, :300] = 1e-18, np.nan, 0
    prior = qubicml.external_prior(acquisition, sky, 30)
    observation, memory = qubicml.read_observation(path), memory_for(acquisition, 200)
    for method in "network", "pcg":
        whole = qubicml.reconstruct(observation, method, prior=prior)
        parts = qubicml.reconstruct_file(path, method, prior=prior, memory_gib=memory)
        assert difference(parts, whole) < 1e-5
        assert parts.coverage.sum() == pytest.approx(whole.coverage.sum())


def test_one_seed_in_ten_parts(small, tmp_path):
    streams, sky = (np.random.get_state()[1], torch.get_rng_state()), 0 * random_sky(small)  # noqa: NPY002
    qubicml.observe_to_file(
        tmp_path / "a", small, sky, seed=5, memory_gib=memory_for(small, 65, batch=1)
    )
    observation = qubicml.read_observation(tmp_path / "a")
    assert np.array_equal(observation.tod, qubicml.observe(small, sky, seed=5).tod)
    parts = (observation.tod * 1e18).reshape(-1, 10, 60).swapaxes(0, 1).reshape(10, -1)
    assert np.abs(np.corrcoef(parts) - np.eye(10)).max() < 0.05
    qubicml.Network(small).reconstruct(observation)
    assert np.array_equal(streams[0], np.random.get_state()[1])  # noqa: NPY002
    assert torch.equal(streams[1], torch.get_rng_state())


def test_spans_cover_the_scan_once_and_keep_scans_that_fit():
    acquisition = make_acquisition(50, **CASES["drifts"])
    (outline,) = qubicml.Dataset(qubicml.Observation.of_scan(acquisition)).outlines
    for most, ranks, keep in (100, 1, False), (333, 4, False), (450, 1, True), (150, 3, True):
        spans = cut(outline, 1000, most, ranks, keep)
        assert [x.start for x in spans] == [0, *(x.stop for x in spans[:-1])]
        assert spans[-1].stop == 1000 and max(x.stop - x.first for x in spans) <= most
    assert [x.start for x in cut(outline, 1000, 450, 1, True)] == [0, 400, 800]


def test_too_little_memory_is_refused_with_what_would_do(small, small_observation, tmp_path):
    qubicml.write_observation(tmp_path / "obs.h5", small_observation)
    with pytest.raises(qubicml.InputError, match=r"needs 0.\d GiB of memory and has 0.1"):
        qubicml.reconstruct_file(tmp_path / "obs.h5", memory_gib=0.1)


def mpiexec(*arguments):
    command = [BIN / "mpiexec", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=300)


@pytest.mark.parametrize("ranks", [2, 4])
def test_ranks_give_one_ranks_map(ranks, tmp_path):
    acquisition, path = make_acquisition(4, scan=FAST), tmp_path / "obs.h5"
    observation = qubicml.observe(acquisition, random_sky(acquisition), presmoothed=True, seed=1)
    qubicml.write_observation(path, observation)
    whole = qubicml.reconstruct(observation)
    done = mpiexec("-n", ranks, BIN / "qubicml", "reconstruct", path, "-o", tmp_path / "maps.fits")
    assert done.returncode == 0 and done.stdout.count("converged") == 1, done.stderr
    found, patch = qubicml.read_maps(tmp_path / "maps.fits").sky, whole.patch[0]
    assert relative_error(found[..., patch], whole.sky[..., patch]) < 1e-5


def test_ranks_simulate_one_ranks_timelines(small, tmp_path):
    qubicml.write_observation(tmp_path / "a.h5", qubicml.observe(small, random_sky(small), seed=4))
    script = (
        "import numpy, qubicml; from conftest import random_sky;"
        f"scan = qubicml.open_observation({str(tmp_path / 'a.h5')!r}).acquisition;"
        f"qubicml.observe_to_file({str(tmp_path / 'b.h5')!r}, scan, random_sky(scan), seed=4)"
    )
    done = mpiexec("-n", 2, "-wdir", Path(__file__).parent, sys.executable, "-c", script)
    assert done.returncode == 0, done.stderr
    assert relative_error(*(qubicml.read_observation(x).tod for x in tmp_path.iterdir())) < 1e-7


def test_a_failing_rank_ends_the_job_with_its_message(small_observation, tmp_path):
    qubicml.write_observation(tmp_path / "obs.h5", small_observation)
    good, bad = (
        ["-n", 1, BIN / "qubicml", "reconstruct", tmp_path / name, "-o", tmp_path / "maps.fits"]
        for name in ("obs.h5", "lost.h5")
    )
    done = mpiexec(*good, ":", *bad)
    assert done.returncode and "lost.h5: no such file" in done.stderr
    assert "Traceback" not in done.stderr and not (tmp_path / "maps.fits").exists()
