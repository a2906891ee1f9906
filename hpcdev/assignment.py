"""The path that `bind`, `run` and `check` share: observe, decide, apply, report."""

import os
import sys
import zlib
from contextlib import ExitStack
from typing import TYPE_CHECKING

from hpcdev import log, observation, ranges
from hpcdev.apply import environment
from hpcdev.apply.acquire import Acquired, Acquirer
from hpcdev.apply.context import Context
from hpcdev.apply.holds import Ledger
from hpcdev.errors import HpcdevError
from hpcdev.job import handover, launch, mpi
from hpcdev.job.handover import Handover
from hpcdev.job.launchers import Job
from hpcdev.job.team import Team
from hpcdev.node import cuda, host, mask, survey
from hpcdev.node.gpu import Gpu
from hpcdev.placement import plan
from hpcdev.placement.plan import Request
from hpcdev.settings.table import Settings

if TYPE_CHECKING:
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
        self._handed = handed or handover.read(job)
        self.job = self._handed.restore(job) if self._handed else job
        self._command, self._collective = command, collective
        self._visibility = settings.visibility or ("all" if command is None else "only")
        self._cuda_had_started = command is None and self._wants_cuda() and cuda.started()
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
        team = self._team()
        try:
            self._steps(team)
        except BaseException as error:
            self.release()
            team.leave(error if isinstance(error, HpcdevError) else None)
            raise
        team.leave()

    def _steps(self, team: Team) -> None:
        settings = self.settings
        self._own_mps = self._needs_own_mps()
        self.seen = observation.observe(settings, self.job, self._handed, self._in_process())
        for warning in self.seen.warnings:
            log.warning(warning)
        served = None
        if self.seen.gpus:
            self._acquire(team)
            served = self._join_mps(team) if self._own_mps else None
        self._choose_mask(served)
        if "nearest" in (settings.cpu_binding, settings.nic_binding):
            self._place(team)
        if self._command is None:
            os.environ.update(self.variables)
            self._make_context()

    def release(self) -> None:
        """Free the context and the holds. The MPS lease lasts: CUDA stays that server's client."""
        self._undo.close()

    # Who has to agree

    def _wants_cuda(self) -> bool:
        return self.settings.device_selection != "cpu" or self._visibility != "all"

    def _reason_to_agree(self) -> str | None:
        """The setting that makes the node's ranks decide together, if any."""
        settings, policy = self.settings, self.settings.device_selection
        if self._handed and self._handed.same_rank:
            return None
        reasons = {
            "reserve": settings.reserve,
            "minFreeMemory": settings.min_free_memory,
            "deviceSelection": policy == "leastUsed"
            or (policy == "nearest" and settings.cpu_binding == "keep"),
            # Two waiting jobs could each hold half of what the other needs.
            "onBusy": settings.on_busy == "wait" and self.job.local_size,
        }
        return next((key for key, applies in reasons.items() if applies), None)

    def _members(self) -> list[int]:
        return plan.takers(self.settings, self.job.local_size or 0)

    def _team(self) -> Team:
        """It costs nothing until its first exchange."""
        settings, job = self.settings, self.job
        may_talk = self._reason_to_agree() or settings.mps or settings.cpu_binding == "nearest"
        if not (may_talk and observation.wants_gpu(settings, job) and len(self._members()) > 1):
            return Team(job.local_rank or 0)
        collective = self._collective
        overridden = settings.local_rank is not None or settings.local_size is not None
        if collective and collective.numbers_the_node and not overridden:
            return mpi.NodeTeam(collective, self._members())
        from hpcdev.job import meeting

        return meeting.Meeting(
            job.known_local_rank(),
            self._members(),
            self._launch(),
            settings.lock_dir,
            limit=min(max(settings.wait_timeout, 5), meeting.ARRIVAL_LIMIT),
            awaited=bool(self._reason_to_agree() or settings.mps),
        )

    def _launch(self) -> str:
        handed = self._handed
        if handed and handed.same_rank and handed.launches and self.job.local_size != 1:
            return handed.launches[-1]
        if self._collective and self._collective.numbers_the_node and self.job.launcher == "pmi":
            return self._collective.launch
        return launch.identity(self.job)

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
        plain = self._visibility == "all" and not self._own_mps
        return self._cuda_had_started or (plain and not survey.may_have_mig())

    def _acquire(self, team: Team) -> None:
        settings, seen = self.settings, self.seen
        request = observation.request(settings, self.job, seen)
        reason = self._reason_to_agree()
        if reason and self.job.local_size is None and not seen.assigned:
            raise plan.unknown_size(settings.cite(reason))
        together = bool(reason and self.job.local_size)
        if together:
            request = _with_peers(request, team)
        outer = seen.handed.launches if seen.handed else ()
        program = os.path.basename(self._command or (sys.argv or [""])[0])
        ledger = Ledger(self._launch(), request.local_rank, f"{launch.label()}\n{program}")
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
            own_mps=self._own_mps,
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

    def _join_mps(self, team: Team) -> set[str]:
        from hpcdev.apply import mps

        if self.job.local_size is None:
            raise plan.unknown_size(self.settings.cite("mps"))
        variables, served, self._lease = mps.join(team, self.own)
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
        everything = ",".join(map(str, range(len(gpus))))
        if (
            visibility == "all"
            and mask.current() is None
            and self.variables[mask.VARIABLE] == everything
        ):
            del self.variables[mask.VARIABLE]

    def _place(self, team: Team) -> None:
        from hpcdev.apply import affinity
        from hpcdev.placement import locality

        settings, seen = self.settings, self.seen
        if not self.own and settings.device_selection != "cpu" and not seen.warnings:
            return  # outside deviceRanks, a rank is not counted and keeps its CPUs
        pin = settings.cpu_binding == "nearest" and not (
            seen.handed and seen.adopting and seen.handed.pinned
        )
        if pin and self.job.local_size is None:
            raise plan.unknown_size(settings.cite("cpuBinding"))
        me = self.job.known_local_rank()
        buses: dict[int, str | None]
        if self.acquired is None:
            buses = dict.fromkeys(range(self.job.local_size or me + 1))
        elif pin and seen.assigned and not seen.assigned.divide:
            buses = team.exchange(self.own[0].bus_id)  # each task sees only its own GPUs
        else:
            buses = observation.first_bus_ids(seen.gpus, self.acquired.rows)
        wants_nic = settings.nic_binding == "nearest" and bool(self.own)
        node = observation.topology(self.job, list(buses.values()), wants_nic)
        sites = {rank: slot.site for rank, slot in zip(buses, node.gpus, strict=True)}
        self.locality = found = locality.place(settings, node, sites, pin)[me]
        if found.nic:
            variables = environment.nic_variables(found.nic)
            if variables and self._command is None and mpi.running():
                raise _too_late(settings.cite("nicBinding"), "MPI")
            self.variables |= variables
        elif wants_nic:
            log.warning("nicBinding is nearest, but sysfs shows no active fabric port to choose.")
        if found.share:
            affinity.pin(found.share.cpus)
            if found.memory_node is not None:
                affinity.prefer_memory(found.memory_node)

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

    def for_exec(self) -> dict[str, str]:
        """Let the holds outlast exec, and give the variables that the program gets."""
        launches = self.seen.handed.launches if self.seen.handed else ()
        if self._ledger:
            self._ledger.outlast_exec()
            launches = tuple(dict.fromkeys((*launches, self._ledger.launch)))
        if self._lease is not None:
            os.set_inheritable(self._lease, True)
        share = self.locality.share if self.locality else None
        pinned = bool(
            share or (self.seen.handed and self.seen.adopting and self.seen.handed.pinned)
        )
        ordinals = [(self.shown or []).index(gpu) for gpu in self.own]
        uuids = [gpu.uuid for gpu in self.own]
        variables = self.variables | handover.variables(self.job, uuids, ordinals, launches, pinned)
        if share and not os.environ.get("OMP_NUM_THREADS"):
            variables["OMP_NUM_THREADS"] = str(len(share.cores))
        return variables | environment.for_containers(variables)

    # Report

    def report(self) -> None:
        """One line: the target, and why. It is a warning where the rank did not get its wish."""
        share = self.locality.share if self.locality else None
        acquired = self.acquired
        if acquired is None:
            target, why = f"host target ({host.describe()})", [self.seen.host_because or ""]
        else:
            pairs = zip(acquired.row, self.own, strict=True)
            target = " and ".join(f"GPU {index} ({gpu.describe()})" for index, gpu in pairs)
            why = [acquired.why]
            why += [f"skipped GPU {i}, which is {reason}" for i, reason in acquired.skipped.items()]
            sharers = sum(acquired.row[0] in row for row in acquired.rows.values())
            if sharers > 1:
                why.append(f"{sharers} ranks on it")
        if self.settings.mps and self.own:
            why.append(
                "under its own MPS server" if self._own_mps else "under the running MPS server"
            )
        if share:
            why.append(
                f"CPUs {ranges.join(share.cpus)}" + (f": {share.note}" if share.note else "")
            )
        if self.locality and self.locality.nic:
            why.append(f"NIC {self.locality.nic.name}")
        unhappy = (acquired and acquired.skipped) or (share and share.note)
        log.record("warning" if unhappy else "info", f"{target}: {'; '.join(why)}")


def _with_peers(request: Request, team: Team) -> Request:
    """Learn which ranks see the same GPUs as this one, and where the launcher pinned each."""
    view = zlib.crc32(" ".join(gpu.uuid for gpu in request.gpus).encode())
    heard = team.exchange([view, ranges.join(sorted(os.sched_getaffinity(0)))])
    peers = tuple(rank for rank in sorted(heard) if heard[rank][0] == view)
    if request.topology is None or request.local_rank != peers[0]:
        return request._replace(peers=peers)
    rank_cpus = {rank: frozenset(ranges.parse(cpus)) for rank, (_, cpus) in heard.items()}
    return request._replace(peers=peers, rank_cpus=rank_cpus)


def _too_late(setting: str, library: str) -> HpcdevError:
    remedy = "anything touches CUDA" if library == "CUDA" else "importing mpi4py.MPI, without comm"
    return HpcdevError(
        f"{setting} comes too late: {library} has already started in this process. Bind before "
        f"{remedy}, or use `hpcdev run`."
    )
