"""The processes of an MPI job. Without `mpiexec` there is one, and mpi4py is not needed."""

import os
import select
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from itertools import pairwise
from pathlib import Path
from typing import Any, TypeVar

from qubicml.errors import InputError

Result = TypeVar("Result")
MESSAGE_VALUES = 2**24  # well within the 2 GiB that one message may hold


def _by_mpiexec() -> int:
    """The ranks that Open MPI's or MPICH's `mpiexec` started on this machine, or zero."""
    names = "OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS"
    return max(int(os.environ.get(name, 0)) for name in names)


def _in_interactive_step() -> bool:
    """Whether this is under the shell of `srun --pty`, which only one of its tasks runs."""
    return "SLURM_PTY_PORT" in os.environ and not _by_mpiexec()


def _pmi_is_closed() -> bool:
    """Whether the launcher's socket was used up by an earlier command, or was not inherited."""
    if "PMI_FD" not in os.environ:
        return False
    socket = select.poll()
    socket.register(int(os.environ["PMI_FD"]), select.POLLHUP)
    return bool(socket.poll(0))


def launched_ranks() -> int:
    """The processes that MPI can join. `srun` joins its tasks only through PMI or PMIx."""
    names = ["OMPI_COMM_WORLD_SIZE", "PMI_SIZE"]
    names += ["SLURM_STEP_NUM_TASKS"] * ("PMIX_RANK" in os.environ)
    sizes = (int(os.environ[name]) for name in names if name in os.environ)
    return 1 if _in_interactive_step() or _pmi_is_closed() else next(sizes, 1)


def tasks_on_this_machine() -> int:
    """The processes that were launched beside this one, and it, whether or not they are joined."""
    # SLURM lists them for each machine, as in "8(x3),4". The greatest number is taken.
    listed = os.environ.get("SLURM_STEP_TASKS_PER_NODE", "1").split(",")
    by_slurm = max(int(entry.partition("(")[0]) for entry in listed)
    return 1 if _in_interactive_step() else _by_mpiexec() or by_slurm


class Ranks:
    """Every rank runs the same steps on its own chunks, and all get the same sums, to the bit.

    Each method must be called by all of them.
    """

    def __init__(self, communicator: Any = None) -> None:
        self.communicator = communicator
        self.rank: int = communicator.rank if communicator else 0
        self.size: int = communicator.size if communicator else 1

    @property
    def _unbounded(self) -> Any:
        """The communicator for objects that may exceed the 2 GiB of a plain message."""
        from mpi4py.util import pkl5

        return pkl5.Intracomm(self.communicator)

    def from_leader(self, value: Any) -> Any:
        """Rank 0's value."""
        return self._unbounded.bcast(value) if self.communicator else value

    def gather(self, value: Result) -> list[Result]:
        """Every rank's value."""
        return self._unbounded.allgather(value) if self.communicator else [value]

    def to_leader(self, value: Result) -> Iterator[Result]:
        """Every rank's value on rank 0, which holds one at a time, and nothing on the others."""
        if self.rank:
            self._unbounded.send(value, 0)
            return
        yield value
        for rank in range(1, self.size):
            yield self._unbounded.recv(source=rank)

    def total(self, value: Any) -> Any:
        """The sum of every rank's number, array or tensor. A rank with no term gives 0."""
        if not self.communicator:
            return value
        import numpy as np
        import torch

        array = np.asarray(value)
        own_kind = array.shape, array.dtype.str, isinstance(value, torch.Tensor)
        kinds = self.communicator.allgather(own_kind)
        if len({kind[0] for kind in kinds} - {()}) > 1:
            raise ArithmeticError("the ranks fell out of step: run them on one kind of processor")
        shape, dtype, is_tensor = max(kinds, key=lambda x: (x[0] != (), "f" in x[1], x[2]))
        own = np.require(np.broadcast_to(array, shape), dtype, "C").reshape(-1)
        result = np.empty_like(own)
        # MPI does not promise the same bits on every rank from an Allreduce.
        for first in range(0, len(own), MESSAGE_VALUES):
            part = slice(first, first + MESSAGE_VALUES)
            self.communicator.Reduce(own[part], result[part])
            self.communicator.Bcast(result[part])
        return torch.from_numpy(result.reshape(shape)) if is_tensor else result.reshape(shape)[()]

    def each(self, job: Callable[[], Result]) -> list[Result]:
        """Every rank's result of `job`. Bad input on any rank is raised on all."""
        if not self.communicator:
            return [job()]
        try:
            outcome: Any = job()
        except InputError as error:
            outcome = error
        outcomes = self.gather(outcome)
        if errors := [x for x in outcomes if isinstance(x, InputError)]:
            raise errors[0]
        return outcomes

    def on_leader(self, job: Callable[[], Result]) -> Result:
        """What `job` gives on rank 0, for which the others wait."""
        return self.each(lambda: None if self.rank else job())[0]  # type: ignore[return-value]

    def map(self, function: Callable[[Any], Result], items: Sequence) -> list[Result]:
        """`function` of each item, with the items divided between the ranks."""
        parts = self.each(lambda: [function(item) for item in items[self.rank :: self.size]])
        return [parts[place % self.size][place // self.size] for place in range(len(items))]


def _task() -> str:
    """What the ranks of one job have in common: a command's output, or else its arguments."""
    outputs = [after for word, after in pairwise(sys.argv) if word in ("-o", "--output")]
    return str(Path(outputs[-1]).resolve()) if outputs else " ".join(sys.argv[1:])


def _started_mpi() -> Any:
    """mpi4py's MPI, with all the processes that were launched."""
    try:
        from mpi4py import MPI
    except ImportError:
        raise InputError("running under MPI needs the extra: pip install '.[mpi]'") from None
    except RuntimeError:
        raise InputError("mpi4py finds no MPI library: load the cluster's module for it") from None
    if MPI.COMM_WORLD.size != launched_ranks():
        raise InputError("mpi4py was built for another MPI than the one that started this job")
    return MPI


@cache
def world() -> Ranks:
    """The job's ranks. From here on, an uncaught error on one ends them all.

    Processes with different tasks each run alone, as do those of `srun` that MPI cannot join.
    """
    if launched_ranks() == 1:
        return Ranks()
    try:
        mpi = _started_mpi()
    except InputError as error:
        if _by_mpiexec() or "SLURM_STEP_NUM_TASKS" not in os.environ:
            raise
        warnings.warn(f"each task runs alone, since {error}", stacklevel=2)
        return Ranks()
    import torch

    threads = torch.get_num_threads()
    if "OMP_NUM_THREADS" not in os.environ:
        neighbours = mpi.COMM_WORLD.Split_type(mpi.COMM_TYPE_SHARED).size
        threads = max(min(threads, (os.cpu_count() or 1) // neighbours), 1)
    # A sum's last bits depend on the number of threads, and the ranks must agree on when to stop.
    torch.set_num_threads(min(mpi.COMM_WORLD.allgather(threads)))
    if len(set(mpi.COMM_WORLD.allgather(_task()))) > 1:
        return Ranks()
    report = sys.excepthook

    def end_the_job(*error: Any) -> None:
        report(*error)
        abort()

    sys.excepthook = end_the_job
    return Ranks(mpi.COMM_WORLD)


def joined_so_far() -> Ranks:
    """`world()` if that has been called, since to start MPI would wait for the other ranks."""
    return world() if world.cache_info().currsize else Ranks()


def abort() -> None:
    """End the other ranks, which may be waiting for this one."""
    if communicator := joined_so_far().communicator:
        sys.stderr.flush()
        communicator.Abort(1)
