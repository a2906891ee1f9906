"""The first step: what this rank sees, and what others have already decided for it."""

import os
from typing import TYPE_CHECKING, NamedTuple

from hpcdev import log
from hpcdev.errors import NoDeviceError
from hpcdev.job import handover, launch, scheduler
from hpcdev.job.handover import Handover
from hpcdev.job.launchers import Job
from hpcdev.node import mask, survey
from hpcdev.node.gpu import Gpu
from hpcdev.placement.plan import Assigned, Request, Row
from hpcdev.settings.table import Settings

if TYPE_CHECKING:
    from hpcdev.node.topology import Topology


class Observation(NamedTuple):
    gpus: list[Gpu]
    assigned: Assigned | None = None
    handed: Handover | None = None  # an outer wrapper's choice, if it still applies
    host_because: str | None = None
    warnings: tuple[str, ...] = ()
    no_device: bool = False

    @property
    def adopting(self) -> bool:
        return self.handed is not None and self.handed.same_rank

    @property
    def already_pinned(self) -> bool:
        return self.handed is not None and self.handed.same_rank and self.handed.pinned


def wants_gpu(settings: Settings, job: Job) -> bool:
    if settings.device_selection == "cpu":
        return False
    return settings.device_ranks is None or job.known_local_rank() in settings.device_ranks


def observe(settings: Settings, job: Job, handed: Handover | None, in_process: bool) -> Observation:
    """With `in_process`, CUDA starts here; otherwise the mask can still be changed."""
    if not wants_gpu(settings, job):
        key = "deviceSelection" if settings.device_selection == "cpu" else "deviceRanks"
        return Observation([], handed=handed, host_because=settings.cite(key))
    if handed and not handed.uuids:
        return Observation([], handed=handed, host_because=f"assigned by {handed.by}")
    look = survey.through_cuda if in_process else survey.without_cuda
    try:
        gpus = look(clocks=settings.device_selection == "best")
    except NoDeviceError as error:
        if settings.on_no_device == "fail":
            raise NoDeviceError(
                f"{error} To run on the host instead, set onNoDevice: cpu."
            ) from None
        why = settings.cite("onNoDevice")
        return Observation([], host_because=why, warnings=(str(error),), no_device=True)
    for index, gpu in enumerate(gpus):
        log.debug(f"sees GPU {index}: {gpu.describe()}")

    warnings = []
    if handed:
        index_of = {gpu.key: index for index, gpu in enumerate(gpus)}
        indices = [index_of[key] for uuid in handed.uuids if (key := Gpu(uuid).key) in index_of]
        if len(indices) == len(handed.uuids):
            assigned = Assigned(handed.by, tuple(indices), divide=not handed.same_rank)
            return Observation(gpus, assigned, handed)
        warnings.append(
            f"{handover.UUIDS} names a GPU that is not visible here, so it is ignored: it comes "
            "from another node, or the mask has changed."
        )
    warnings += filter(None, [mask.doubt(mask.current(), len(gpus))])
    warnings += scheduler.doubts(os.environ, job, len(gpus))
    if by := scheduler.assigned_by(os.environ, job, len(gpus)):
        sharing = scheduler.tasks_per_gpu(os.environ, job, len(gpus))
        assigned = Assigned(by, tuple(range(len(gpus))), sharing)
        return Observation(gpus, assigned, warnings=tuple(warnings))
    return Observation(gpus, warnings=tuple(warnings))


def request(settings: Settings, job: Job, seen: Observation) -> Request:
    """The question for `placement`, as far as one rank can put it alone."""
    nearest = settings.device_selection == "nearest" and not seen.assigned
    return Request(
        settings,
        seen.gpus,
        job.known_local_rank(),
        job.local_size,
        job.size,
        seen.assigned,
        topology=topology(job, [gpu.bus_id for gpu in seen.gpus], nics=False) if nearest else None,
    )


def first_bus_ids(gpus: list[Gpu], rows: dict[int, Row]) -> dict[int, str | None]:
    """By local rank. Without the local size, another rank's index may not exist."""
    return {rank: gpus[row[0]].bus_id for rank, row in rows.items() if row[0] < len(gpus)}


def topology(job: Job, bus_ids: list[str | None], nics: bool) -> "Topology":
    """This node, within the job's CPUs."""
    from hpcdev.node import sysfs

    return sysfs.read(bus_ids, nics).within(launch.cpus(job))
