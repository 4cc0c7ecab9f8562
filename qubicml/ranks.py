"""The processes of an MPI job. Without `mpiexec` there is one, and mpi4py is not needed."""

import os
import sys
from collections.abc import Callable
from functools import cache
from typing import Any, TypeVar

from qubicml.errors import InputError

Result = TypeVar("Result")
# As MPICH, Open MPI and SLURM's srun set them.
SIZE_VARIABLES = ("PMI_SIZE", "OMPI_COMM_WORLD_SIZE", "SLURM_STEP_NUM_TASKS")


def launched_ranks() -> int:
    return max(int(os.environ.get(name, 1)) for name in SIZE_VARIABLES)


class Ranks:
    """Rank 0 leads: it alone solves and writes, so the others cannot fall out of step with it."""

    def __init__(self, communicator: Any = None) -> None:
        self.communicator = communicator
        self.rank: int = communicator.rank if communicator else 0
        self.size: int = communicator.size if communicator else 1

    def from_leader(self, value: Any) -> Any:
        return self.communicator.bcast(value) if self.communicator else value

    def gather(self, value: Result) -> list[Result]:
        """Every rank's value on the leader, and nothing on the others."""
        return (self.communicator.gather(value) or []) if self.communicator else [value]

    def lead(self, worker: Any, job: Callable[[Callable[..., Any]], Result]) -> Result:
        """Run `job(total)` on the leader, and give all ranks its result.

        `total(name, *arguments)` adds up what that method of each rank's `worker` returns.
        """

        def perform(name: str, *arguments: Any) -> Any:
            own = getattr(worker, name)(*arguments)
            return self.communicator.reduce(own) if self.communicator else own

        if self.rank:
            while task := self.from_leader(None):
                perform(*task)
            return self.from_leader(None)
        result = job(lambda *task: perform(*self.from_leader(task)))
        self.from_leader(None)
        return self.from_leader(result)


@cache
def world() -> Ranks:
    """The job's ranks. From here on, an uncaught error on one ends them all."""
    if launched_ranks() == 1:
        return Ranks()
    try:
        from mpi4py import MPI
    except ImportError:
        raise InputError("running under MPI needs the extra: pip install '.[mpi]'") from None
    if MPI.COMM_WORLD.size != launched_ranks():
        raise InputError("mpi4py was built for another MPI than the one that started this job")
    if "OMP_NUM_THREADS" not in os.environ:
        import torch

        neighbours = MPI.COMM_WORLD.Split_type(MPI.COMM_TYPE_SHARED).size
        torch.set_num_threads(
            max(min(torch.get_num_threads(), (os.cpu_count() or 1) // neighbours), 1)
        )
    report = sys.excepthook

    def end_the_job(*error: Any) -> None:
        report(*error)
        abort()

    sys.excepthook = end_the_job
    return Ranks(MPI.COMM_WORLD)


def abort() -> None:
    """End the other ranks, which may be waiting for this one."""
    if launched_ranks() > 1 and (mpi := sys.modules.get("mpi4py.MPI")):
        sys.stderr.flush()
        mpi.COMM_WORLD.Abort(1)


def require_one_rank(command: str) -> None:
    if launched_ranks() > 1:
        raise InputError(f"{command} runs on one rank: only simulate and reconstruct share work")
