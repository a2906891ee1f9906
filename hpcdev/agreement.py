"""Whether a node's ranks have to decide together, and how they then reach each other."""

import os
import zlib

from hpcdev import observation, ranges
from hpcdev.job import launch, mpi
from hpcdev.job.handover import Handover
from hpcdev.job.launchers import Job
from hpcdev.job.team import Team
from hpcdev.placement import plan
from hpcdev.placement.plan import Request
from hpcdev.settings.table import Settings

_ALSO_CHOOSING = ("maxRanksPerDevice", "onBusy", "reserve", "minFreeMemory", "cpuBinding")


class Agreement:
    def __init__(
        self,
        settings: Settings,
        job: Job,
        handed: Handover | None,
        collective: mpi.Collective | None,
    ) -> None:
        self._settings, self._job, self._collective = settings, job, collective
        self._adopted = handed if handed and handed.same_rank else None
        self.reason = None if self._adopted else _reason(settings, job)

    def team(self) -> Team:
        """It costs nothing until its first exchange."""
        settings, job, collective = self._settings, self._job, self._collective
        may_talk = self.reason or settings.mps or settings.cpu_binding == "nearest"
        members = plan.takers(settings, job.local_size or 0)
        if not (may_talk and observation.wants_gpu(settings, job) and len(members) > 1):
            return Team(job.local_rank or 0)
        overridden = settings.local_rank is not None or settings.local_size is not None
        if collective and collective.numbers_the_node and not overridden:
            return mpi.NodeTeam(collective, members)
        from hpcdev.job import meeting

        return meeting.Meeting(
            job.known_local_rank(),
            members,
            self.launch(),
            settings.lock_dir,
            limit=min(max(settings.wait_timeout, 5), meeting.ARRIVAL_LIMIT),
            awaited=bool(self.reason or settings.mps),
        )

    def launch(self) -> str:
        """The name that this node's ranks of the launch share."""
        job, collective = self._job, self._collective
        if self._adopted and self._adopted.launches and job.local_size != 1:
            return self._adopted.launches[-1]
        if collective and collective.numbers_the_node and job.launcher == "pmi":
            return collective.launch
        return launch.identity(job)


def _reason(settings: Settings, job: Job) -> str | None:
    """The setting that makes the ranks choose their GPUs together, if any."""
    policy = settings.device_selection
    reasons = {
        "reserve": settings.reserve,
        "minFreeMemory": settings.min_free_memory,
        "deviceSelection": policy == "leastUsed"
        or (policy == "nearest" and settings.cpu_binding == "keep"),
        # Two waiting jobs could each hold half of what the other needs.
        "onBusy": settings.on_busy == "wait" and job.local_size,
        "mps": settings.mps and job.local_size,  # one rank tries a GPU for all that share it
    }
    return next((key for key, applies in reasons.items() if applies), None)


def with_peers(request: Request, team: Team, launch_name: str) -> tuple[Request, str]:
    """Learn where each rank is pinned, and which have this one's GPUs and settings.

    Only among those may one rank decide for the others. The ranks also get a name for their holds
    that no other job has, as two that one script starts can have one `launch_name`.
    """
    values = request.settings.values
    wishes = [values[key] for key in values if key.startswith("device") or key in _ALSO_CHOOSING]
    view = zlib.crc32(ascii([[gpu.uuid for gpu in request.gpus], wishes]).encode())
    heard = team.exchange([view, ranges.join(sorted(os.sched_getaffinity(0))), os.urandom(4).hex()])
    name = f"{launch_name[:50]}-{heard[min(heard)][2]}"
    peers = tuple(rank for rank in sorted(heard) if heard[rank][0] == view)
    if request.topology is None or request.local_rank != peers[0]:
        return request._replace(peers=peers), name
    rank_cpus = {rank: frozenset(ranges.parse(told[1])) for rank, told in heard.items()}
    return request._replace(peers=peers, rank_cpus=rank_cpus), name
