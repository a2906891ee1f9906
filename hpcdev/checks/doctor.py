"""What one process sees and would do. Each part is asked for alone, so one fault hides no other."""

import os
import platform
import sys
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from importlib import metadata

from hpcdev import __version__, agreement, locks, observation, ranges
from hpcdev.apply import holds
from hpcdev.checks import rows
from hpcdev.checks.findings import KINDS
from hpcdev.errors import HpcdevError
from hpcdev.job import handover, launch, launchers, mpi
from hpcdev.job.handover import Handover
from hpcdev.job.launchers import Job
from hpcdev.node import cuda, host, mask, mps, nvml, survey, sysfs
from hpcdev.node.gpu import Gpu
from hpcdev.observation import Observation
from hpcdev.placement import busy, locality, plan
from hpcdev.settings.resolve import Config, resolve
from hpcdev.settings.table import TABLE, Layer, Settings

_PACKAGES = ("cuda-bindings", "nvidia-ml-py", "mpi4py", "PyYAML")
_GPU_VARIABLES = "SLURM_GPUS_ON_NODE SLURM_STEP_GPUS SLURM_JOB_GPUS SLURM_GPUS_PER_TASK"


class Diagnosis:
    """It binds nothing, holds no GPU, and does not start MPI."""

    def __init__(self, config: Config, flags: Callable[[], Layer]) -> None:
        self.sections: dict[str, dict[str, object]] = {}
        self.problems: list[str] = []
        self.warnings: list[str] = []
        self._job = launchers.tag_log_early()
        self._settings: Settings | None = None
        self._gpus: list[Gpu] = []
        with self._section("versions") as facts:
            self._versions(facts)
        with self._section("settings") as facts:
            self._read_settings(facts, config, flags())
        with self._section("launcher") as facts:
            self._launcher(facts)
        with self._section("mpi") as facts:
            self._mpi(facts)
        with self._section("gpus") as facts:
            self._list_gpus(facts)
        with self._section("node") as facts:
            self._node(facts)
        with self._section("choice") as facts:
            self._choice(facts)

    @contextmanager
    def _section(self, name: str) -> Iterator[dict[str, object]]:
        facts = self.sections.setdefault(name, {})
        try:
            yield facts
        except HpcdevError as error:
            facts["failed"] = "see the problems"
            if not any(str(error).startswith(known) for known in self.problems):
                self.problems.append(str(error))

    def _versions(self, facts: dict[str, object]) -> None:
        facts["hpcdev"] = __version__
        facts["python"] = f"{platform.python_version()} ({sys.executable})"
        for package in _PACKAGES:
            try:
                facts[package] = metadata.version(package)
            except metadata.PackageNotFoundError:
                facts[package] = "not installed"
        try:
            facts["driver"] = nvml.call("SystemGetDriverVersion")
        except nvml.NvmlError as error:
            facts["driver"] = f"unknown ({error})"
            if error.status == nvml.VERSION_MISMATCH:
                self.warnings.append(f"{error}. The node needs a reboot after its driver update.")
        version = cuda.version()
        facts["driver's CUDA"] = (
            f"{version // 1000}.{version % 1000 // 10}" if version else "unknown"
        )

    def _read_settings(self, facts: dict[str, object], config: Config, flags: Layer) -> None:
        facts["variables"] = _shown(sorted(n for n in os.environ if n.startswith("HPCDEV_")))
        self._settings = settings = resolve(self._job.host, config, flags)
        facts.clear()  # the variables are there for when this fails
        self.warnings += settings.warnings
        for setting in TABLE:
            facts[setting.key] = f"{settings.written(setting.key)} ({settings.source(setting.key)})"
        if settings.visibility is None:
            facts["visibility"] = "all for bind, only for run (default)"

    def _launcher(self, facts: dict[str, object]) -> None:
        try:
            self._job = launchers.detect(
                os.environ, self._settings.launcher if self._settings else None
            )
            if self._settings:
                self._job = launchers.with_overrides(self._job, self._settings)
        finally:
            job = self._job
            facts.update(launcher=job.launcher, host=job.host, rank=job.rank, size=job.size)
            facts.update({"local rank": job.local_rank, "local size": job.local_size})
            used, stale = launchers.used_and_ignored(os.environ, job)
            facts["read from"], facts["ignored as stale"] = _shown(used), _shown(stale)

    def _mpi(self, facts: dict[str, object]) -> None:
        try:
            module = mpi.load(start=False)
        except HpcdevError as error:  # only comm= and `check` need it
            facts["library"] = f"none: {error}"
            return
        facts["library"] = library = mpi.library(module)
        launcher, open_mpi = self._job.launcher, module.get_vendor()[0] == "Open MPI"
        if launcher in (("hydra", "mvapich") if open_mpi else ("openmpi",)):
            raise HpcdevError(
                f"mpi4py loads {library}, which does not work with this launcher ({launcher}): "
                "every process would be rank 0 of 1. Use that library's own mpiexec."
            )
        interface = "PMIX_RANK" if open_mpi else "PMI_RANK PMIX_RANK PALS_RANKID"
        if (
            launcher == "srun"
            and self._job.size != 1
            and not launchers.first_set(os.environ, interface)
        ):
            self.warnings.append(
                f"srun offers {library} no process interface, so every process may be rank 0 of "
                f"1. Try srun --mpi={'pmix' if open_mpi else 'pmi2'}."
            )

    def _list_gpus(self, facts: dict[str, object]) -> None:
        for name in (mask.VARIABLE, mask.ORDER_VARIABLE):
            facts[name] = repr(os.environ[name]) if name in os.environ else "unset"
        facts["scheduler"] = _shown([name for name in _GPU_VARIABLES.split() if name in os.environ])
        facts["MPS"] = f"running, in {mps.pipe_directory()}" if mps.running() else "not running"
        try:
            self._gpus = survey.without_cuda()
            for index, gpu in enumerate(self._gpus):
                facts[f"GPU {index}"] = gpu.describe()
            survey.through_cuda()  # NVML may work where CUDA does not
        except HpcdevError as error:
            if self._settings is None or self._settings.device_selection != "cpu":
                if self._settings and self._settings.on_no_device == "cpu" and not self._gpus:
                    facts["none"] = str(error)
                    return
                raise

    def _node(self, facts: dict[str, object]) -> None:
        facts["host"] = host.describe()
        facts["CPUs of this process"] = ranges.join(sorted(os.sched_getaffinity(0)))
        facts["CPUs of the job"] = ranges.join(sorted(launch.cpus(self._job)))
        node = sysfs.read([gpu.bus_id for gpu in self._gpus])
        for index, slot in enumerate(node.gpus):
            facts[f"NUMA node of GPU {index}"] = slot.site.numa
        for nic in node.nics:
            facts[f"NIC {nic.name}:{nic.port}"] = f"{nic.fabric}, NUMA node {nic.site.numa}"
        try:
            directory = locks.open_directory(
                self._settings.lock_dir if self._settings else None, create=False
            )
        except OSError as error:
            facts["lock directory"] = f"{error.filename}: {error.strerror}"
            return
        writable = os.access(directory.path, os.W_OK)
        facts["lock directory"] = directory.path + " (not writable)" * (not writable)
        live = holds.scan(directory)
        directory.close()
        for index, gpu in enumerate(self._gpus):
            if users := [hold.describe() for hold in live if hold.key == gpu.key]:
                facts[f"holds on GPU {index}"] = "; ".join(users)

    def _choice(self, facts: dict[str, object]) -> None:
        settings = self._settings
        if settings is None:
            facts["target"] = "none until the settings are mended"
            return
        handed = handover.read(self._job, settings.local_rank is not None)
        job = handed.restore(self._job) if handed else self._job
        seen = observation.observe(settings, job, handed, in_process=False)
        self.warnings += seen.warnings
        if seen.host_because:
            facts.update(target="the host", why=seen.host_because)
            return
        self._preconditions(settings, job, handed, seen)
        me, pinned_to = job.known_local_rank(), frozenset(os.sched_getaffinity(0))
        made = plan.make(
            observation.request(settings, job, seen)._replace(rank_cpus={me: pinned_to})
        )
        self.warnings += made.warnings
        foreseen = self._past_unusable(settings, made, seen.gpus, me)
        facts["target"] = " and ".join(f"GPU {i} ({seen.gpus[i].name})" for i in foreseen[me])
        facts["why"] = f"{made.why}; a first choice, before load, holds and other ranks' CPUs count"
        buses = observation.first_bus_ids(seen.gpus, foreseen)
        node = observation.topology(job, list(buses.values()), nics=True)
        sites = {rank: slot.site for rank, slot in zip(buses, node.gpus, strict=True)}
        pin = settings.cpu_binding == "nearest" and not seen.already_pinned
        found = locality.place(settings, node, sites, pin)[me]
        cpus = set(found.share.cpus) if found.share else os.sched_getaffinity(0)
        facts["NUMA node"], facts["CPUs"] = sites[me].numa, ranges.join(sorted(cpus))
        facts["NIC"] = rows.nic_in_use() or (
            found.nic.name if found.nic else "left to the libraries"
        )
        cores = [core for core in node.cores if cpus.intersection(core.cpus)]
        distance = min((sites[me].distance(core.numa, core.socket) for core in cores), default=0)
        if distance:
            where = "socket" if distance == 2 else "NUMA node"
            self.warnings.append(
                f"this rank is far from its GPU, with no CPU on its {where}. "
                + KINDS["far-from-gpu"][1]
            )
        if not found.share and (job.local_size or 1) > 1 and cpus == launch.cpus(job):
            facts["CPUs"] = (
                f"{facts['CPUs']}, which overlap the other ranks'. {KINDS['cores-overlap'][1]}"
            )

    def _preconditions(
        self, settings: Settings, job: Job, handed: Handover | None, seen: Observation
    ) -> None:
        """What a binding would fail on, apart from the GPUs."""
        reason = agreement.Agreement(settings, job, handed, None).reason
        needs_size = {
            reason or "": reason and not seen.assigned,
            "cpuBinding": settings.cpu_binding == "nearest" and not seen.already_pinned,
            "mps": settings.mps and not mps.running(),
        }
        for key, needed in needs_size.items():
            if needed and job.local_size is None:
                raise plan.unknown_size(settings.cite(key))
        if settings.mps and not mps.running():
            mps.require_control_program()
        if settings.reserve:
            ledger = holds.Ledger("doctor", 0, "hpcdev doctor")
            with closing(ledger):
                ledger.open(settings.lock_dir, reserve=True)
                ledger.take([Gpu("GPU-0")])  # no GPU's, so that it stands in nobody's way

    def _past_unusable(
        self, settings: Settings, made: plan.Plan, gpus: list[Gpu], me: int
    ) -> dict[int, plan.Row]:
        lasting = busy.unusable(gpus, settings.min_free_memory)
        exclusive = [index for index, gpu in enumerate(gpus) if gpu.exclusive and not settings.mps]
        limit, move = settings.max_ranks_per_device, settings.on_busy != "fail"
        settled = busy.settle(made, lasting, exclusive, limit, {}, move)
        reasons = [
            f"GPU {index} is {why}" for index, why in lasting.items() if index in made.window
        ]
        if settled[me] is None:
            cause = "; ".join(reasons) or "there are more ranks than exclusive GPUs"
            raise HpcdevError(f"no GPU for local rank {me}: {cause}. See `hpcdev devices`.")
        self.warnings += reasons
        return {rank: row for rank, row in settled.items() if row}


def _shown(names: list[str]) -> str:
    return " ".join(f"{name}={os.environ[name][:80]}" for name in names) or "none"
