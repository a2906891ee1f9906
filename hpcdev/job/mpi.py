"""The only module that talks to MPI. Nothing here starts it but `world`."""

import os
import sys
import time
from typing import Any

from hpcdev import log
from hpcdev.errors import HpcdevError, SettingsError
from hpcdev.job.launchers import Job
from hpcdev.job.team import PeerFailed, Team


def running() -> Any:
    """mpi4py's MPI module if the application has started MPI, else None."""
    module = sys.modules.get("mpi4py.MPI")
    return module if module and module.Is_initialized() and not module.Is_finalized() else None


def load(start: bool = True) -> Any:
    try:
        import mpi4py

        if not start and "mpi4py.MPI" not in sys.modules:
            mpi4py.rc.initialize = False
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:  # the wheel raises RuntimeError for no library
        cause = str(error).partition("\n")[0]
        raise HpcdevError(
            f"mpi4py finds no MPI library ({cause}). Load the site's MPI module, or on a "
            "workstation: pip install mpich."
        ) from None
    return MPI


def world() -> Any:
    module = load()
    if not running():
        raise HpcdevError("MPI is imported but not running. Call MPI.Init first.")
    return module.COMM_WORLD


def library(module: Any) -> str:
    first_line = module.Get_library_version().strip("\0").partition("\n")[0]
    return " ".join(first_line.partition(",")[0].split())[:80]


def check_size(job: Job) -> None:
    """A library started by another MPI's launcher makes each process a job of its own."""
    module = running()
    if not module or job.launcher in ("none", "torchrun"):
        return
    size = module.COMM_WORLD.Get_size()
    if job.size not in (None, size) or size < (job.local_size or 1):
        raise HpcdevError(
            f"the launcher ({job.launcher}) started {job.size or job.local_size} ranks, but "
            f"COMM_WORLD has {size}. The launcher and the MPI library ({library(module)}) "
            "probably do not belong together: use that library's mpiexec, or srun with the "
            "right --mpi= (pmi2 or pmix)."
        )


def cuda_aware() -> bool | None:
    """Whether the library takes GPU buffers. None where it cannot say."""
    import ctypes

    module = load()
    if "CRAY MPICH" in module.Get_library_version().upper():
        return os.environ.get("MPICH_GPU_SUPPORT_ENABLED") == "1"
    for path in (None, module.__file__):  # a lookup in the extension reaches its libmpi
        query = getattr(ctypes.CDLL(path), "MPIX_Query_cuda_support", None)
        if query:
            return bool(query())
    # Open MPI leaves the function out unless it was built with CUDA's extension.
    return False if module.get_vendor()[0] == "Open MPI" else None


class Collective:
    """One collective call on a communicator. Whatever happens, every rank must `conclude`."""

    def __init__(self, comm: Any, limit: float) -> None:
        self._mpi = running()
        if not self._mpi or not isinstance(comm, self._mpi.Intracomm) or not comm:
            raise SettingsError(
                "comm must be an mpi4py intracommunicator that holds this rank, such as "
                f"MPI.COMM_WORLD, and MPI must be running; got {type(comm).__name__}."
            )
        self.comm = comm
        self._limit = limit
        self._broken = False
        self.await_all(comm)
        self.node = comm.Split_type(self._mpi.COMM_TYPE_SHARED, key=comm.Get_rank())
        self.numbers_the_node = False
        # For launchers that give no way to tell one launch from another.
        self.launch: str = self.node.bcast(os.urandom(8).hex())

    def await_all(self, comm: Any) -> None:
        """A barrier with a time limit, which sleeps where MPI would spin."""
        request, deadline, pause = comm.Ibarrier(), time.monotonic() + self._limit, 0.0001
        while not any(request.Test() for _ in range(10)):
            if time.monotonic() > deadline:
                self._broken = True
                raise HpcdevError(
                    f"not every rank of comm arrived within {self._limit:g} s. The call is "
                    "collective: make it on all of them, or raise waitTimeout."
                )
            time.sleep(pause)
            pause = min(pause * 1.2, 0.01)

    def locate(self, job: Job) -> Job:
        everyone = self._mpi.COMM_WORLD
        if job.launcher != "torchrun":
            job = job._replace(rank=everyone.Get_rank(), size=everyone.Get_size())
        part = self.comm.Get_size() < everyone.Get_size()
        if job.local_rank is not None and job.launcher != "none":
            known = job.local_size or job.local_rank + 1
            if known > self.node.Get_size() or (part and job.local_size is None):
                return job
        elif part:
            log.warning(
                "comm is only part of the job, and the launcher gives no local rank, so ranks "
                "outside comm may choose the same GPUs. Bind on COMM_WORLD."
            )
        self.numbers_the_node = True
        return job._replace(local_rank=self.node.Get_rank(), local_size=self.node.Get_size())

    def say(self, state: str, payload: Any = None) -> list[tuple[str, Any]]:
        """One round on the node. A rank that is done keeps answering until all are."""
        self.await_all(self.node)
        heard: list[tuple[str, Any]] = self.node.allgather((state, payload))
        return heard

    def conclude(self, error: BaseException | None) -> None:
        """Raise on every rank if any failed."""
        if self._broken and error:
            raise error
        told = None if error is None else str(error) or type(error).__name__
        while any(state == "talking" for state, _ in self.say("done", told)):
            pass
        self.node.Free()
        self.await_all(self.comm)
        size, rank = self.comm.Get_size(), self.comm.Get_rank()
        # The lowest rank with a cause of its own, rather than one that only heard of it.
        order = 2 * size if error is None else rank + size * isinstance(error, PeerFailed)
        first = self.comm.allreduce(order, op=self._mpi.MIN)
        if first == 2 * size:
            return
        told = self.comm.bcast(told, root=first % size)
        raise error or PeerFailed(f"rank {first % size} failed: {told}")


class NodeTeam(Team):
    def __init__(self, collective: Collective, members: list[int]) -> None:
        super().__init__(collective.node.Get_rank(), members)
        self._collective = collective

    def exchange(self, payload: Any) -> dict[int, Any]:
        heard = self._collective.say("talking", payload)
        for rank in self.members:
            state, told = heard[rank]
            if state != "talking":
                cause = told or "it has other settings. Give every rank the same."
                raise PeerFailed(f"local rank {rank} failed: {cause}")
        return {rank: heard[rank][1] for rank in self.members}
