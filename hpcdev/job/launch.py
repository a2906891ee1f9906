"""What the ranks of one launch on this node have in common: a name, and a set of CPUs."""

import os
import zlib
from contextlib import suppress

from hpcdev import ranges
from hpcdev.job import processes
from hpcdev.job.launchers import BY_NAME, Job, first_set


def identity(job: Job) -> str:
    """A name that this node's ranks of one launch share, by which they find each other."""
    launcher = BY_NAME.get("srun" if job.srun_task else job.launcher)
    names = launcher.identity.split() if launcher else []
    told = zlib.crc32(os.fsencode(" ".join(os.environ.get(name, "") for name in names)))
    if job.local_size == 1:
        # Not its launch's: one task's script may start many programs, each a job of its own.
        pid = os.getpid()
    elif job.srun_task and os.environ.get("SLURM_JOB_ID", "").isdecimal():
        # The step's name holds even where each task has a pid namespace of its own.
        return f"s{int(os.environ['SLURM_JOB_ID'][:18])}-{told:x}"
    else:
        pid = _starter(job)
    return f"{pid}-{processes.parent_and_start(pid)[1]}-{told:x}"


def label() -> str:
    """The scheduler's name for the job, for people."""
    name = first_set(os.environ, "SLURM_JOB_ID PBS_JOBID LSB_JOBID FLUX_JOB_ID")
    return os.environ[name] if name else ""


def cpus(job: Job) -> frozenset[int]:
    """The CPUs that the job may use on this node, wherever the launcher pinned this rank."""
    own = frozenset(os.sched_getaffinity(0))
    if job.launcher == "none" and job.local_size == 1:
        return own  # taskset, or a batch script's own binding
    cpuset = _cpuset(own)
    if job.launcher == "srun":
        return _slurm_cpus(cpuset) & cpuset or cpuset
    with suppress(OSError):
        around = frozenset(os.sched_getaffinity(_starter(job)))
        if own <= around:  # as in `taskset -c 0-7 mpiexec ...`
            return around & cpuset
    return cpuset


def _cpuset(own: frozenset[int]) -> frozenset[int]:
    # The kernel cuts a request down to the cpuset, under either version of cgroups.
    try:
        os.sched_setaffinity(0, range(max(os.sysconf("SC_NPROCESSORS_CONF"), 8192)))
    except OSError:
        return own
    allowed = frozenset(os.sched_getaffinity(0))
    os.sched_setaffinity(0, own)
    return allowed


def _slurm_cpus(cpuset: frozenset[int]) -> frozenset[int]:
    """Without cgroups, only the tasks' masks tell the step's CPUs from other jobs'."""
    with suppress(KeyError, ValueError):
        if len(cpuset) > int(os.environ["SLURM_CPUS_ON_NODE"]):
            if "mask_cpu" not in os.environ["SLURM_CPU_BIND_TYPE"]:
                return cpuset
            bits = 0
            for mask in os.environ["SLURM_CPU_BIND_LIST"].split(","):
                bits |= int(mask.partition("*")[0], 16)
            return ranges.from_bits(bits)
    return cpuset


def _starter(job: Job) -> int:
    """The nearest ancestor that is not this rank: scripts may stand between it and the launcher."""
    launcher = BY_NAME.get(job.launcher)
    names = f"{launcher.local_rank} {launcher.rank}" if launcher else "HPCDEV_LOCAL_RANK"
    sizes = launcher.size if launcher else ""
    marks = [first_set(os.environ, names), first_set(os.environ, sizes)]
    mine = {name: os.environ[name] for name in marks if name}
    pid = os.getppid()
    while mine and pid > 1 and processes.started_with(pid, mine):
        pid = processes.parent_and_start(pid)[0]
    return pid
