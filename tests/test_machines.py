"""Clusters and installs as they come: schedulers, login nodes, shared disks and logs."""

import fcntl
import os
import shutil
import socket
import subprocess
import sys
import threading
from pathlib import Path

import h5py
import numpy as np
import pytest
from conftest import ROOT

import qubicml
from qubicml import console, memory, ranks

BIN = Path(sys.executable).parent
GIB = memory.GIB
SRUN = {"SLURM_STEP_NUM_TASKS": 28, "SLURM_STEP_TASKS_PER_NODE": "8(x3),4"}


@pytest.fixture
def environment(monkeypatch):
    def set_all(values):
        for name, value in values.items():
            monkeypatch.setenv(name, str(value))

    for name in [x for x in os.environ if x.startswith(("SLURM_", "PMI", "OMPI_", "MPI_"))]:
        monkeypatch.delenv(name)
    return set_all


@pytest.mark.parametrize(
    ("variables", "joined", "here"),
    [
        (SRUN, 1, 8),
        (SRUN | {"PMI_SIZE": 28}, 28, 8),
        (SRUN | {"PMIX_RANK": 3}, 28, 8),
        (SRUN | {"PMIX_RANK": 0, "SLURM_PTY_PORT": 1}, 1, 1),
        (SRUN | {"SLURM_PTY_PORT": 1, "PMI_SIZE": 2, "MPI_LOCALNRANKS": 2}, 2, 2),
        (SRUN | {"PMIX_RANK": 0, "OMPI_COMM_WORLD_SIZE": 6, "OMPI_COMM_WORLD_LOCAL_SIZE": 3}, 6, 3),
    ],
)
def test_what_launchers_say(environment, variables, joined, here):
    environment(variables)
    assert (ranks.launched_ranks(), ranks.tasks_on_this_machine()) == (joined, here)


def test_a_second_command_in_a_task_runs_alone(environment):
    ours, launchers = socket.socketpair()
    with ours:
        environment(SRUN | {"PMI_SIZE": 28, "PMI_FD": ours.fileno()})
        assert ranks.launched_ranks() == 28
        launchers.close()
        assert ranks.launched_ranks() == 1


@pytest.mark.parametrize(
    ("own", "root", "name", "unlimited"),
    [
        ("0::/slurm/job_7/step_0/task_1", "", "memory.max", "max"),
        ("5:cpu:/x\n4:memory:/slurm/job_7/step_0/task_1", "memory", "memory.limit_in_bytes", 2**63),
    ],
)
def test_a_jobs_limit_is_found_above_its_task(
    environment, monkeypatch, tmp_path, own, root, name, unlimited
):
    job = tmp_path / root / "slurm" / "job_7"
    (job / "step_0" / "task_1").mkdir(parents=True)
    (job / "step_0" / "task_1" / name).write_text(f"{unlimited}\n")
    (job / name).write_text(f"{GIB}\n")
    (tmp_path / "own").write_text(own)
    monkeypatch.setattr(memory, "OWN_CGROUPS", tmp_path / "own")
    monkeypatch.setattr(memory, "CGROUPS", tmp_path)
    assert (memory.available(), memory.available(4)) == (GIB, GIB / 4)
    environment({"SLURM_MEM_PER_CPU": 128, "SLURM_CPUS_ON_NODE": 4})
    assert memory.available() == GIB / 2


def test_tasks_plan_within_their_part_of_the_job(environment, small_observation, tmp_path):
    qubicml.write_observation(tmp_path / "obs.h5", small_observation)
    needs = small_observation.acquisition.needs
    environment({"SLURM_MEM_PER_NODE": int(8 * needs.total(300) / 2**20)})
    assert qubicml.Dataset(tmp_path / "obs.h5").resident
    environment(SRUN)
    assert not qubicml.Dataset(tmp_path / "obs.h5").resident


def test_a_file_is_read_where_it_cannot_be_locked(small_observation, tmp_path):
    path = tmp_path / "obs.h5"
    qubicml.write_observation(path, small_observation)
    with h5py.File(path):
        qubicml.read_observation(path)
    with path.open() as held:
        fcntl.flock(held, fcntl.LOCK_EX)
        assert np.array_equal(qubicml.read_observation(path).tod, small_observation.tod)


def test_a_log_gets_lines_of_progress(monkeypatch):
    lines, written = [], threading.Event()

    def write(text, **_):
        lines.append(text)
        if text.endswith("pass 3"):
            written.set()

    monkeypatch.setattr(console, "QUIET_S", 0.01)
    monkeypatch.setattr(console, "print", write, raising=False)
    with console.stages(2) as stage:
        stage("pass 3")
        assert written.wait(60) and lines[-1].startswith("[0:")


def python(script, *launcher, **options):
    command = [*map(str, launcher), sys.executable, "-c", script]
    return subprocess.run(command, capture_output=True, text=True, timeout=300, **options)


@pytest.mark.slow
def test_a_login_node_needs_neither_mpi_nor_pyoperators(reference):
    folder = next(reference.glob("*/pointing.h5"))
    script = (
        f"import qubicml, sys; qubicml.read_pointing({str(folder)!r});"
        "assert not {'mpi4py', 'pyoperators', 'pysimulators'} & set(sys.modules);"
        "qubicml.to_pyoperators"
    )
    done = python(script, env=os.environ | {"MPI4PY_LIBMPI": "absent.so"})
    assert done.returncode == 0, done.stderr


@pytest.mark.slow
def test_kernels_are_cached_where_they_can_be_and_never_stale(tmp_path):
    copy = shutil.copytree(
        ROOT / "operators", tmp_path / "operators", ignore=shutil.ignore_patterns("__pycache__")
    )
    script = (
        "import numpy; from operators.backends.cpu.squares import squares;"
        "x = numpy.full((1, 2), 3.0); squares(numpy.arange(1), x, x, False, x[0]);"
        "print(x[0, 0], len(squares.stats.cache_hits))"
    )
    # No folder can be made under a plain file, whoever runs this.
    (tmp_path / "file").touch()
    homeless = os.environ | dict.fromkeys(("HOME", "XDG_CACHE_HOME"), str(tmp_path / "file"))
    homeless.pop("NUMBA_CACHE_DIR", None)

    def run():
        return python(script, cwd=tmp_path, env=homeless).stdout.split()

    assert [run(), run()] == [["18.0", "0"], ["18.0", "1"]]
    with (copy / "backends" / "cpu" / "simd.py").open("a") as file:
        file.write("# An upgrade\n")
    assert run() == ["18.0", "0"]
    shutil.rmtree(cache := copy / "backends" / "cpu" / "__pycache__")
    cache.touch()
    assert run() == ["18.0", "0"]


@pytest.mark.slow
def test_processes_with_their_own_outputs_each_run_alone(small_observation, tmp_path):
    qubicml.write_observation(tmp_path / "obs.h5", small_observation)
    first, second = (
        ["-n", "1", BIN / "qubicml", "reconstruct", "obs.h5", "-o", name]
        for name in ("a.fits", "b.fits")
    )
    subprocess.run([BIN / "mpiexec", *first, ":", *second], cwd=tmp_path, check=True, timeout=300)
    assert (tmp_path / "a.fits").read_bytes() == (tmp_path / "b.fits").read_bytes()

    shutil.copy(tmp_path / "obs.h5", tmp_path / "other.h5")
    script = "import qubicml; qubicml.Dataset(['obs.h5', 'other.h5'][qubicml.ranks.world().rank])"
    done = python(f"import qubicml.ranks; {script}", BIN / "mpiexec", "-n", 2, cwd=tmp_path)
    assert done.returncode and "were given different files" in done.stderr
