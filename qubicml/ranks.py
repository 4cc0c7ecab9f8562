"""The processes of an MPI job. Without `mpiexec` there is one, and mpi4py is not needed."""

import os
import sys
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from typing import Any, TypeVar

from qubicml.errors import InputError

Result = TypeVar("Result")
# As MPICH, Open MPI and SLURM's srun set them.
SIZE_VARIABLES = ("PMI_SIZE", "OMPI_COMM_WORLD_SIZE", "SLURM_STEP_NUM_TASKS")
MESSAGE_VALUES = 2**24  # well within the 2 GiB that one message may hold


def launched_ranks() -> int:
    return max(int(os.environ.get(name, 1)) for name in SIZE_VARIABLES)


class Ranks:
    """Every rank runs the same steps on its own chunks, and all get the same sums, to the bit.

    Each method must be called by all of them.
    """

    def __init__(self, communicator: Any = None) -> None:
        self.communicator = communicator
        self.rank: int = communicator.rank if communicator else 0
        self.size: int = communicator.size if communicator else 1

    def from_leader(self, value: Any) -> Any:
        """Rank 0's value."""
        return self.communicator.bcast(value) if self.communicator else value

    def gather(self, value: Result) -> list[Result]:
        """Every rank's value."""
        return self.communicator.allgather(value) if self.communicator else [value]

    def to_leader(self, value: Result) -> Iterator[Result]:
        """Every rank's value on rank 0, which holds one at a time, and nothing on the others."""
        if self.rank:
            self.communicator.send(value, 0)
            return
        yield value
        for rank in range(1, self.size):
            yield self.communicator.recv(source=rank)

    def total(self, value: Any) -> Any:
        """The sum of every rank's number, array or tensor. A rank with no term gives 0."""
        if not self.communicator:
            return value
        import numpy as np
        import torch

        array = np.asarray(value)
        kinds = self.gather((array.shape, array.dtype.str, isinstance(value, torch.Tensor)))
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
    import torch

    threads = torch.get_num_threads()
    if "OMP_NUM_THREADS" not in os.environ:
        neighbours = MPI.COMM_WORLD.Split_type(MPI.COMM_TYPE_SHARED).size
        threads = max(min(threads, (os.cpu_count() or 1) // neighbours), 1)
    # A sum's last bits depend on the number of threads, and the ranks must agree on when to stop.
    torch.set_num_threads(min(MPI.COMM_WORLD.allgather(threads)))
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
