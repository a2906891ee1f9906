"""One rank's line of the report."""

import os
from typing import Any, NamedTuple

from hpcdev import ranges
from hpcdev.assignment import Assignment
from hpcdev.job import launch
from hpcdev.node import nvml, sysfs
from hpcdev.node.gpu import pci_order
from hpcdev.placement import window


class Row(NamedTuple):
    rank: int
    host: str
    node: int  # tells nodes with one name apart
    local_rank: int | None = None
    local_size: int | None = None
    error: str | None = None  # why it could not bind
    no_device: bool = False  # on the host for want of a GPU
    devices: tuple[int, ...] = ()
    uuids: tuple[str, ...] = ()
    name: str | None = None  # this and what follows are about its first GPU
    pci_bus_id: str | None = None
    numa_node: int | None = None
    distance: int = 0  # from its closest CPU: 0 same NUMA node, 1 same socket, 2 further
    cpus: str = ""
    cores: str = ""  # by the first CPU of each
    pinned: bool = False  # to fewer CPUs than the job has
    nic: str | None = None
    mps: bool = False
    visible: tuple[str, ...] = ()  # UUIDs
    spare: tuple[tuple[int, str], ...] = ()  # index and UUID of like GPUs that it could have had
    busy: tuple[str, ...] = ()  # UUIDs that it found taken or unusable
    skipped: tuple[tuple[int, str], ...] = ()  # index and reason: its first choices, or broken
    wrong: str | None = None
    gflops: float | None = None
    host_to_device_gbs: float | None = None
    ecc_errors: int | None = None
    remap_pending: int | None = None
    remap_failed: int | None = None
    throttle_reasons: int | None = None
    pcie_width: int | None = None
    max_pcie_width: int | None = None
    other_gpus: tuple[tuple[tuple[str, Any], ...], ...] = ()  # bus id and HEALTH of each, as pairs

    def each_gpu(self) -> list["Row"]:
        """The row as it would be for each of the rank's GPUs."""
        pairs = zip(self.devices[1:], self.other_gpus, strict=False)
        return [self, *(self._replace(devices=(i,), **dict(fields)) for i, fields in pairs)]


HEALTH = Row._fields[Row._fields.index("ecc_errors") : -1]


def revive(fields: list[Any]) -> Row:
    """A row that has been through JSON."""

    def frozen(value: Any) -> Any:
        return tuple(map(frozen, value)) if isinstance(value, list) else value

    return Row(*frozen(fields))


def surroundings(assignment: Assignment) -> dict[str, Any]:
    """The fields of `Row` that say where a bound rank sits."""
    own, seen, acquired = assignment.own, assignment.seen, assignment.acquired
    node = sysfs.read([gpu.bus_id for gpu in own[:1]], nics=False)
    cpus = os.sched_getaffinity(0)
    cores = [core for core in node.cores if cpus.intersection(core.cpus)]
    fields = {
        "local_rank": assignment.job.local_rank,
        "local_size": assignment.job.local_size,
        "cpus": ranges.join(sorted(cpus)),
        "cores": ranges.join(sorted(core.cpus[0] for core in cores)),
        "pinned": cpus < launch.cpus(assignment.job),
        "nic": nic_in_use(),
    }
    if acquired is None:
        return fields | {"no_device": seen.no_device}
    site, gpus = node.gpus[0].site, seen.gpus
    # A wrapper may have rotated the mask, and has not told which GPUs it was to leave alone.
    in_order = sorted(gpus, key=lambda gpu: pci_order(gpu.bus_id)) if seen.adopting else gpus
    out = window.excluded(assignment.settings, gpus)
    like = [i for i, gpu in enumerate(gpus) if gpu.name == own[0].name and i not in out]
    broken = {i: gpu.problem for i, gpu in enumerate(gpus) if gpu.problem and i not in out}
    return fields | {
        "devices": tuple(map(in_order.index, own)),
        "uuids": tuple(gpu.uuid for gpu in own),
        "name": own[0].name,
        "pci_bus_id": own[0].bus_id,
        "numa_node": site.numa,
        "distance": min((site.distance(core.numa, core.socket) for core in cores), default=0),
        "mps": own[0].behind_mps or assignment.settings.mps,
        "visible": tuple(gpu.uuid for gpu in assignment.shown or gpus),
        "spare": () if seen.adopting else tuple((index, gpus[index].uuid) for index in like),
        "busy": tuple(gpus[index].uuid for index in acquired.unavailable),
        "skipped": tuple((acquired.skipped | broken).items()),
    }


def nic_in_use() -> str | None:
    """What the network libraries have been told, by hpcdev or by anyone."""
    names = ("FI_CXI_DEVICE_NAME", "UCX_NET_DEVICES", "FI_EFA_IFACE", "FI_VERBS_DEVICE_NAME")
    return next((os.environ[name] for name in names if os.environ.get(name)), None)


def health(assignment: Assignment) -> dict[str, Any]:
    """Ask right after the self-test: an idle GPU neither throttles nor keeps its link wide."""
    first, *others = ({"pci_bus_id": gpu.bus_id, **nvml.health(gpu)} for gpu in assignment.own)
    return first | {"other_gpus": tuple(tuple(other.items()) for other in others)}
