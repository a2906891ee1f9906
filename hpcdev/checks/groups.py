"""How the rows of `check` travel: to rank 0 and back, over MPI or, on one node, without it."""

from typing import Any, Protocol

from hpcdev.errors import HpcdevError
from hpcdev.job import launch, meeting, mpi
from hpcdev.job.launchers import Job
from hpcdev.job.team import Team
from hpcdev.settings.table import Settings

_LIMIT = 600  # for one step of the slowest rank


class Group(Protocol):
    rank: int
    node: int | None  # the same for the ranks of a node; None where only host names tell

    def gather(self, value: Any) -> list[Any] | None: ...
    def scatter(self, values: list[Any] | None) -> Any: ...
    def broadcast(self, value: Any) -> Any: ...
    def barrier(self) -> None: ...
    def close(self) -> None: ...


class OverMpi:
    def __init__(self, comm: Any, local_size: int | None) -> None:
        self._collective = collective = mpi.Collective(comm, _LIMIT)
        self.comm = comm
        self.rank: int = comm.Get_rank()
        self.node: int | None = collective.node.bcast(self.rank)
        if collective.node.Get_size() < (local_size or 0):
            self.node = None
        collective.node.Free()

    def gather(self, value: Any) -> list[Any] | None:
        self.barrier()
        values: list[Any] | None = self.comm.gather(value)
        return values

    def scatter(self, values: list[Any] | None) -> Any:
        return self.comm.scatter(values)

    def broadcast(self, value: Any) -> Any:
        return self.comm.bcast(value)

    def barrier(self) -> None:
        self._collective.await_all(self.comm)

    def close(self) -> None:
        """The communicator is the caller's."""


class OverTeam:
    """Its values must be ones that JSON can carry."""

    def __init__(self, team: Team) -> None:
        self._team = team
        self.rank = team.me
        self.node: int | None = None

    def gather(self, value: Any) -> list[Any] | None:
        heard = self._team.exchange(value)
        return None if self.rank else [heard[rank] for rank in sorted(heard)]

    def scatter(self, values: list[Any] | None) -> Any:
        return self.broadcast(values)[self.rank]

    def broadcast(self, value: Any) -> Any:
        return self._team.exchange(value)[0]

    def barrier(self) -> None:
        self._team.exchange(None)

    def close(self) -> None:
        self._team.leave()


def of_job(job: Job, settings: Settings | None) -> Group:
    """All of the job's ranks. This starts MPI where there is one."""
    one_node = job.size is not None and job.size == job.local_size
    if job.size == 1 and not mpi.running():
        return OverTeam(Team(0))
    if job.launcher != "torchrun":
        try:
            comm = mpi.world()
        except HpcdevError:
            if not one_node:
                raise
        else:
            mpi.check_size(job)
            return OverMpi(comm, job.local_size)
    if not one_node:
        raise HpcdevError(
            "across nodes, check needs MPI. Start it with mpirun or srun, or run it on each node."
        )
    members, lock_dir = list(range(job.local_size or 1)), settings.lock_dir if settings else None
    name = f"{launch.identity(job)}-check"
    return OverTeam(
        meeting.Meeting(job.known_local_rank(), members, name, lock_dir, 120, awaited=True)
    )
