"""The path that `bind`, `run` and `check` share: observe, decide, apply."""

import os
import sys
from contextlib import AbstractContextManager, ExitStack, closing, nullcontext
from typing import TYPE_CHECKING

from hpcdev import agreement, log, observation
from hpcdev.apply import environment
from hpcdev.apply.acquire import Acquired, Acquirer
from hpcdev.apply.context import Context
from hpcdev.apply.holds import Ledger
from hpcdev.errors import HpcdevError
from hpcdev.job import handover, launch, mpi
from hpcdev.job.handover import Handover
from hpcdev.job.launchers import Job
from hpcdev.job.team import Team
from hpcdev.node import cuda, mask, survey
from hpcdev.node.gpu import Gpu
from hpcdev.placement import plan
from hpcdev.settings.table import Settings

if TYPE_CHECKING:
    from hpcdev.apply.mps import Server
    from hpcdev.placement.locality import Locality


class Assignment:
    """One rank's target. With `command`, it is for a program about to be executed."""

    def __init__(
        self,
        settings: Settings,
        job: Job,
        *,
        command: str | None = None,
        collective: mpi.Collective | None = None,
        handed: Handover | None = None,
    ) -> None:
        self.settings = settings
        self._handed = handed or handover.read(job, settings.local_rank is not None)
        self.job = self._handed.restore(job) if self._handed else job
        self._agreement = agreement.Agreement(settings, self.job, self._handed, collective)
        self._command = command
        self._visibility = settings.visibility or ("all" if command is None else "only")
        minds_cuda = settings.device_selection != "cpu" or self._visibility != "all"
        self._cuda_had_started = command is None and minds_cuda and cuda.started()
        self._undo = ExitStack()
        self._ledger: Ledger | None = None
        self._lease: int | None = None
        self.acquired: Acquired | None = None
        self.context: Context | None = None
        self.own: list[Gpu] = []
        self.shown: list[Gpu] | None = None  # the new mask's GPUs, if there is one
        self.locality: Locality | None = None
        self.variables: dict[str, str] = {}

    def make(self) -> None:
        self.job.tag_log()
        self.settings.configure_log()
        for warning in self.settings.warnings:
            log.warning(warning)
        team = self._agreement.team()
        try:
            self._steps(team)
        except BaseException as error:
            self.release()
            team.leave(error if isinstance(error, HpcdevError) else None)
            raise
        team.leave()

    def _steps(self, team: Team) -> None:
        settings = self.settings
        self.own_mps = self._needs_own_mps()
        with self._mps_server(team) as server:
            self.seen = observation.observe(settings, self.job, self._handed, self._in_process())
            for warning in self.seen.warnings:
                log.warning(warning)
            served = None
            if self.seen.gpus:
                self._acquire(team)
                served = self._join_mps(server) if server else None
        self._choose_mask(served)
        if "nearest" in (settings.cpu_binding, settings.nic_binding):
            self._place(team)
        if self._command is None:
            os.environ.update(self.variables)
            if len(self.shown or ()) > len(self.own):  # a child would rotate the mask once more
                os.environ.update(self._handover())
            self._make_context()

    def release(self) -> None:
        """Free the context and the holds. The MPS lease lasts: CUDA stays that server's client."""
        self._undo.close()

    # Observe and decide

    def _needs_own_mps(self) -> bool:
        if not (self.settings.mps and observation.wants_gpu(self.settings, self.job)):
            return False
        from hpcdev.apply import mps

        if mps.site_server_answers():
            return False
        if self._cuda_had_started:
            raise _too_late(self.settings.cite("mps"), "CUDA")
        return True

    def _in_process(self) -> bool:
        """Whether CUDA may start at once, because no mask will have to be set first."""
        if self._command is not None or not observation.wants_gpu(self.settings, self.job):
            return False
        plain = self._visibility == "all" and not self.own_mps
        return self._cuda_had_started or (plain and not survey.may_have_mig())

    def _acquire(self, team: Team) -> None:
        settings, seen = self.settings, self.seen
        request = observation.request(settings, self.job, seen)
        reason = self._agreement.reason
        if reason and self.job.local_size is None and not seen.assigned:
            raise plan.unknown_size(settings.cite(reason))
        together = bool(reason and self.job.local_size)
        name = self._agreement.launch()
        if together:
            request, name = agreement.with_peers(request, team, name)
        outer = seen.handed.launches if seen.handed else ()
        program = os.path.basename(self._command or (sys.argv or [""])[0])
        ledger = Ledger(name, request.local_rank, f"{launch.label()}\n{program}")
        self._ledger = ledger
        self._undo.callback(ledger.close)
        if settings.reserve or not (seen.adopting and outer):  # else the wrapper's holds do
            ledger.open(settings.lock_dir, settings.reserve)
        self.acquired = Acquirer(
            request,
            team if together else Team(request.local_rank),
            ledger,
            together=together,
            own_launches=outer,
            own_mps=self.own_mps,
            adopting=seen.adopting,
        ).acquire()
        self.own = [seen.gpus[index] for index in self.acquired.row]
        self._keep(self.acquired.context)
        if ledger.trouble and not self.context and any(gpu.exclusive for gpu in self.own):
            log.warning(
                f"{ledger.trouble}, so a job that starts at this instant could choose the same "
                "exclusive GPU. Set lockDir."
            )

    # Apply

    def _mps_server(self, team: Team) -> "AbstractContextManager[Server | None]":
        if not self.own_mps:
            return nullcontext()
        from hpcdev.apply import mps

        return closing(mps.Server(team))

    def _join_mps(self, server: "Server") -> set[str]:
        if self.job.local_size is None:
            raise plan.unknown_size(self.settings.cite("mps"))
        variables, served, self._lease = server.join(self.own)
        self.variables |= variables
        return served

    def _choose_mask(self, served: set[str] | None) -> None:
        gpus, visibility = self.seen.gpus, self._visibility
        if not self.own:
            if self._command is not None or visibility != "all":
                if self._cuda_had_started:
                    raise _too_late(self.settings.cite("visibility"), "CUDA")
                self.shown, self.variables[mask.VARIABLE] = [], ""
            return
        if self.context is None and any(gpu.is_mig for gpu in gpus):
            visibility = "only"  # CUDA before 12.8 takes the first instance that it is shown
        if self._command is None and visibility == "all" and served is None:
            return
        offered = [gpu for gpu in gpus if served is None or gpu.uuid in served]
        shown = environment.to_show(offered, self.own, visibility, self.job.known_local_rank())
        if self.context is not None:
            if [gpu.ordinal for gpu in shown] != list(range(len(gpus))):
                raise _too_late(self.settings.cite("visibility"), "CUDA")
            return
        self.shown = shown
        self.variables |= environment.mask_variables(shown, by_uuid=served is not None)
        unchanged = self.variables[mask.VARIABLE] == ",".join(map(str, range(len(gpus))))
        if unchanged and visibility == "all" and mask.current() is None:
            del self.variables[mask.VARIABLE]

    def _place(self, team: Team) -> None:
        from hpcdev.apply import affinity
        from hpcdev.placement import locality

        settings, seen = self.settings, self.seen
        if settings.device_ranks and self.job.local_rank not in settings.device_ranks:
            return  # such a rank is not counted, and keeps its CPUs
        pin = settings.cpu_binding == "nearest" and not seen.already_pinned
        if pin and self.job.local_size is None:
            raise plan.unknown_size(settings.cite("cpuBinding"))
        me = self.job.known_local_rank()
        own_bus = self.own[0].bus_id if self.own else None
        buses: dict[int, str | None]
        if self.acquired is None:
            buses = dict.fromkeys(plan.takers(settings, self.job.local_size or me + 1))
        elif pin and seen.assigned and not seen.assigned.divide:
            buses = team.exchange(own_bus)  # each task sees only its own GPUs
        else:
            buses = observation.first_bus_ids(seen.gpus, self.acquired.rows)
        wants_nic = settings.nic_binding == "nearest" and bool(self.own)
        node = observation.topology(self.job, [*buses.values(), own_bus], wants_nic)
        sites = {rank: slot.site for rank, slot in zip(buses, node.gpus, strict=False)}
        self.locality = found = locality.of_rank(settings, node, sites, pin, me, node.gpus[-1].site)
        if found.nic:
            variables = self._unless_set(environment.nic_variables(found.nic))
            if variables and self._command is None and mpi.running():
                raise _too_late(settings.cite("nicBinding"), "MPI")
            self.variables |= variables
        elif wants_nic:
            log.warning("nicBinding is nearest, but sysfs shows no active fabric port to choose.")
        if found.share:
            affinity.pin(found.share.cpus)
            if found.memory_node is not None:
                affinity.prefer_memory(found.memory_node)

    def _unless_set(self, variables: dict[str, str]) -> dict[str, str]:
        """The user's values stay. What a wrapper set for a whole launcher does not."""
        inner = self.seen.handed is not None and not self.seen.adopting
        return {
            name: value
            for name, value in variables.items()
            if not os.environ.get(name) or (inner and environment.set_by_wrapper(name))
        }

    def _make_context(self) -> None:
        if self.context or not self.own:
            return
        ordinals = {gpu.key: gpu.ordinal for gpu in survey.through_cuda()}
        ordinal = ordinals.get(self.own[0].key)
        if ordinal is None:
            raise HpcdevError(
                f"CUDA does not show {self.own[0].uuid}, which NVML lists. Report the node."
            )
        try:
            self._keep(Context(ordinal))
        except cuda.CudaError as error:
            raise HpcdevError(
                f"{self.own[0].uuid} is {cuda.refusal(error)}, and the mask is set, so it is too "
                "late to take another. See `hpcdev devices`."
            ) from None

    def _keep(self, context: Context | None) -> None:
        if context:
            self.context = context
            self._undo.callback(context.release)

    def _handover(self) -> dict[str, str]:
        """The variables that tell a later `bind` of this choice."""
        job, seen = self.job, self.seen
        launches = seen.handed.launches if seen.handed else ()
        if self._ledger:
            launches = tuple(dict.fromkeys((*launches, self._ledger.launch)))
        handed = Handover(
            tuple(gpu.uuid for gpu in self.own),
            same_rank=True,
            launches=launches,
            pinned=bool(self.locality and self.locality.share) or seen.already_pinned,
            numbers=(job.rank, job.size, job.local_rank, job.local_size),
            by=handover.BY_BIND if self._command is None else handover.BY_RUN,
        )
        return handover.variables(handed, [(self.shown or []).index(gpu) for gpu in self.own])

    def for_exec(self) -> dict[str, str]:
        """Let the holds outlast exec, and give the variables that the program gets."""
        if self._ledger:
            self._ledger.outlast_exec()
        if self._lease is not None:
            os.set_inheritable(self._lease, True)
        variables = self.variables | self._handover()
        if self.locality and self.locality.share:
            variables |= self._unless_set({"OMP_NUM_THREADS": str(len(self.locality.share.cores))})
        return variables | environment.for_containers(variables)


def _too_late(setting: str, library: str) -> HpcdevError:
    remedy = "anything touches CUDA" if library == "CUDA" else "importing mpi4py.MPI, without comm"
    return HpcdevError(
        f"{setting} comes too late: {library} has already started in this process. Bind before "
        f"{remedy}, or use `hpcdev run`."
    )
