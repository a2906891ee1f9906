"""How the rows of `check` travel: to rank 0 and back, over MPI or, on one node, without it."""

from typing import Any, Protocol

from hpcdev.job import mpi
from hpcdev.job.team import Team

_LIMIT = 600  # for one step of the slowest rank


class Group(Protocol):
    rank: int
    node: int | None  # the same for the ranks of a node; None where only host names tell

    def gather(self, value: Any) -> list[Any] | None: ...
    def scatter(self, values: list[Any] | None) -> Any: ...
    def broadcast(self, value: Any) -> Any: ...
    def barrier(self) -> None: ...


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
