"""A rank's numbers, from the variables of one launcher."""

import os
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import NamedTuple

from hpcdev import log, ranges
from hpcdev.errors import HpcdevError, SettingsError
from hpcdev.job import processes
from hpcdev.settings.table import Settings

Environment = Mapping[str, str]


class Launcher(NamedTuple):
    """Where a launcher puts each number. Alternatives are separated by spaces."""

    name: str
    rank: str
    size: str
    local_rank: str
    local_size: str
    identity: str = ""  # tells one launch from another

    def number_variables(self) -> list[str]:
        return f"{self.rank} {self.size} {self.local_rank} {self.local_size}".split()

    def variables(self) -> list[str]:
        return [*self.number_variables(), *self.identity.split()]


def _prefixed(name: str, prefix: str, identity: str = "") -> Launcher:
    suffixes = ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE")
    rank, size, local_rank, local_size = (f"{prefix}_{suffix}" for suffix in suffixes)
    return Launcher(name, rank, size, local_rank, local_size, identity)


# Innermost first: mpirun under SLURM starts its daemons through srun, so its ranks inherit
# SLURM_LOCALID=0, and torchrun's workers inherit the variables of either.
LAUNCHERS = (
    Launcher(
        "torchrun",
        "RANK",
        "WORLD_SIZE",
        "LOCAL_RANK",
        "LOCAL_WORLD_SIZE",
        "TORCHELASTIC_RUN_ID TORCHELASTIC_RESTART_COUNT",
    ),
    _prefixed("openmpi", "OMPI_COMM_WORLD", "PMIX_NAMESPACE"),
    _prefixed("mvapich", "MV2_COMM_WORLD"),
    Launcher("hydra", "PMI_RANK PMI_ID", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"),
    _prefixed("jsrun", "JSM_NAMESPACE", "LSB_JOBID PMIX_NAMESPACE"),
    Launcher("flux", "FLUX_TASK_RANK", "FLUX_JOB_SIZE", "FLUX_TASK_LOCAL_ID", "", "FLUX_JOB_ID"),
    Launcher(
        "pals",
        "PALS_RANKID",
        "PMI_SIZE",
        "PALS_LOCAL_RANKID",
        "PALS_LOCAL_SIZE PMI_LOCAL_SIZE",
        "PALS_APID",
    ),
    # SLURM_NTASKS and SLURM_TASKS_PER_NODE describe the allocation, and can be stale.
    Launcher(
        "srun",
        "SLURM_PROCID",
        "SLURM_STEP_NUM_TASKS",
        "SLURM_LOCALID",
        "",
        "SLURM_JOB_ID SLURM_RESTART_COUNT SLURM_STEP_ID SLURM_NODEID",
    ),
    Launcher(
        "pmi",
        "PMI_RANK PMI_ID PMIX_RANK ALPS_APP_PE",
        "PMI_SIZE",
        "PMI_LOCAL_RANK",
        "PMI_LOCAL_SIZE",
        "PMIX_NAMESPACE ALPS_APP_ID",
    ),
)
BY_NAME = {launcher.name: launcher for launcher in LAUNCHERS}


class Job(NamedTuple):
    """This process's place in its job. None is unknown."""

    launcher: str
    host: str
    rank: int | None = None
    size: int | None = None
    local_rank: int | None = None
    local_size: int | None = None
    srun_task: bool = False  # whether SLURM's per-task variables are this rank's own

    def tag_log(self) -> None:
        log.sink.identify(self.rank, self.size, self.host, self.local_rank)

    def known_local_rank(self) -> int:
        if self.local_rank is None:
            raise SettingsError(
                f"the node-local rank is unknown: the launcher ({self.launcher}) gives only the "
                f"global rank {self.rank}, and a guess could put every rank on one GPU. Set "
                "localRank and localSize (HPCDEV_LOCAL_RANK, HPCDEV_LOCAL_SIZE; --local-rank), or "
                "let MPI tell: bind(comm=...) or launcher: mpi."
            )
        return self.local_rank


def host_name() -> str:
    import _socket  # `socket` would cost every rank 4 ms, for its enumerations

    return _socket.gethostname()


def detect(env: Environment, forced: str | None = None) -> Job:
    """Read the first launcher that is present, or the one that the `launcher` setting names."""
    host = host_name()
    launcher = _choose(env) if forced in (None, "mpi") else BY_NAME.get(forced or "")
    if launcher is None:
        return Job("none", host, 0, 1, 0, 1)
    if forced == launcher.name and not first_set(env, f"{launcher.local_rank} {launcher.rank}"):
        raise SettingsError(
            f"launcher is {forced}, but {launcher.local_rank} is not set. Start the job with that "
            "launcher, or leave the setting out."
        )
    job = _read(launcher, env, host)
    if launcher.name == "torchrun" != forced and "TORCHELASTIC_RUN_ID" not in env:
        # Job scripts copy the real launcher's numbers into these variables.
        with suppress(HpcdevError):
            real = detect({k: v for k, v in env.items() if k != "LOCAL_RANK"})
            same = (job.rank, job.size, job.local_rank) == (real.rank, real.size, real.local_rank)
            if same and real.launcher != "none" and job.local_size in (None, real.local_size):
                return real
    if launcher.name == "srun":
        return job._replace(srun_task=True, host=env.get("SLURMD_NODENAME") or host)
    # srun's cray_shasta plugin sets PALS's variables too.
    step = _read(BY_NAME["srun"], env, host) if _in_step(env) else None
    is_task = step and (job.rank, job.local_rank) == (step.rank, step.local_rank)
    if step and is_task and job.size in (None, step.size):
        return job._replace(
            size=step.size, local_size=job.local_size or step.local_size, srun_task=True
        )
    return job


def tag_log_early() -> Job:
    """Tag the log before the settings are read, since they too can be wrong."""
    try:
        job = detect(os.environ)
    except HpcdevError:  # it comes up again unless the `launcher` setting gets round it
        job = Job("none", host_name())
    if not log.sink.configured:
        job.tag_log()
    return job


def with_overrides(job: Job, settings: Settings) -> Job:
    rank, size = settings.local_rank, settings.local_size
    if rank is not None:
        if job.local_size == 1 and (rank or (size or 1) > 1):  # workers that a lone task started
            job = Job("none", job.host)
        if job.launcher == "none":
            job = job._replace(rank=None, size=None, local_size=None)
        fits = job.local_size is not None and rank < job.local_size
        job = job._replace(local_rank=rank, local_size=job.local_size if fits else None)
    if size is not None:
        if job.local_rank is not None and job.local_rank >= size:
            raise SettingsError(
                f"{settings.cite('localSize')} leaves no room for local rank {job.local_rank}. "
                "Local ranks count from 0."
            )
        job = job._replace(local_size=size, local_rank=0 if size == 1 else job.local_rank)
    return job


def used_and_ignored(env: Environment, job: Job) -> tuple[list[str], list[str]]:
    """The variables that gave the numbers, and those that are another launcher's or stale."""
    used = BY_NAME[job.launcher].number_variables() if job.launcher in BY_NAME else []
    every = [name for launcher in LAUNCHERS for name in launcher.number_variables()]
    every += ["SLURM_NTASKS", "SLURM_NTASKS_PER_NODE", "SLURM_TASKS_PER_NODE"]
    present = [name for name in dict.fromkeys(every) if name in env]
    return [n for n in present if n in used], [n for n in present if n not in used]


def first_set(env: Environment, names: str) -> str | None:
    return next((name for name in names.split() if env.get(name, "").strip()), None)


def _choose(env: Environment) -> Launcher | None:
    for launcher in LAUNCHERS:
        if _present(launcher, env):
            return launcher
    return BY_NAME["torchrun"] if first_set(env, "LOCAL_RANK") else None


def _present(launcher: Launcher, env: Environment) -> bool:
    step_size = env.get("SLURM_STEP_NUM_TASKS")
    if launcher.name == "pmi":
        return bool(first_set(env, launcher.rank))
    if launcher.name == "srun":
        # A launcher that gives no local rank (gforker) may have started many ranks in one task.
        inner = step_size == "1" and env.get("PMI_SIZE", "1") != "1"
        return _in_step(env) and (not inner or _started_by_srun(env))
    if not first_set(env, launcher.local_rank):
        return False
    if launcher.name == "torchrun":  # images and profiles leave a lone LOCAL_RANK=0 behind
        return bool(first_set(env, "LOCAL_WORLD_SIZE WORLD_SIZE TORCHELASTIC_RUN_ID"))
    return not _older_than_the_step(launcher, env)


def _older_than_the_step(launcher: Launcher, env: Environment) -> bool:
    """srun passes on the variables of an mpirun around it, which then describe another job."""
    task = env.get("SLURM_TASK_PID", "")
    if not (re.fullmatch("[0-9]{1,9}", task) and _in_step(env)):
        return False
    names = [*launcher.variables(), "SLURM_TASK_PID", "SLURM_STEP_ID"]
    return processes.started_with(int(task), {name: env[name] for name in names if name in env})


def _started_by_srun(env: Environment) -> bool:
    return env.get("SLURM_TASK_PID") == str(os.getpid()) and _in_step(env)


def _in_step(env: Environment) -> bool:
    """A batch script and salloc's shell have SLURM_LOCALID=0 too, but are no ranks."""
    if not first_set(env, "SLURM_LOCALID"):
        return False
    step = env.get("SLURM_STEP_ID", "0")
    ordinary = bool(re.fullmatch("[0-9]{1,10}", step)) and int(step) <= 0xFFFFFFF0
    return ordinary and ("SLURM_STEP_NUM_TASKS" in env or env["SLURM_LOCALID"] != "0")


def _read(launcher: Launcher, env: Environment, host: str) -> Job:
    rank, size = _number(env, launcher.rank), _number(env, launcher.size, least=1)
    local_rank = _number(env, launcher.local_rank, most=ranges.LARGEST)
    local_size = _number(env, launcher.local_size, least=1, most=ranges.LARGEST)
    if launcher.name == "srun":
        local_size = _tasks_on_this_node(env)
    if size == 1 and not local_rank:
        local_rank, local_size = 0, local_size or 1
    if local_rank is not None and local_size is not None and local_rank >= local_size:
        raise HpcdevError(
            f"{launcher.name}'s variables contradict each other: {launcher.local_rank} is "
            f"{local_rank} on a node of {local_size} ranks. Unset what is left from another "
            "launch; `hpcdev doctor` lists them."
        )
    return Job(launcher.name, host, rank, size, local_rank, local_size)


def _number(env: Environment, names: str, least: int = 0, most: int = 2**31) -> int | None:
    name = first_set(env, names)
    if name is None:
        return None
    if not re.fullmatch("[0-9]{1,10}", env[name].strip()) or not least <= int(env[name]) <= most:
        raise HpcdevError(
            f"{name}={env[name][:80]!r} is not a number from {least} to {most}. Unset it, or "
            "name the right launcher with the `launcher` setting."
        )
    return int(env[name])


def _tasks_on_this_node(env: Environment) -> int | None:
    """`2(x3),1` means 2, 2, 2, 1. It is not expanded: a job can have very many nodes."""
    listing, node = env.get("SLURM_STEP_TASKS_PER_NODE"), _number(env, "SLURM_NODEID")
    if not listing or (node is None and "," in listing):
        return env["SLURM_GTIDS"].count(",") + 1 if env.get("SLURM_GTIDS") else None
    remaining = node or 0
    for part in listing.split(","):
        match = re.fullmatch(r"([0-9]{1,5})(?:\(x([0-9]{1,9})\))?", part)
        if not match or not 0 < int(match[1]) <= ranges.LARGEST:
            break
        remaining -= int(match[2] or 1)
        if remaining < 0:
            return int(match[1])
    raise HpcdevError(
        f"SLURM_STEP_TASKS_PER_NODE={listing[:80]!r} has no count for node {node}. Unset what is "
        "left from another step, or use launcher: none with localRank and localSize."
    )
