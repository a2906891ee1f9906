"""A whole node's map, for a job that is not running."""

from functools import cache
from typing import NamedTuple

from hpcdev import ranges
from hpcdev.errors import SettingsError
from hpcdev.node.gpu import Gpu
from hpcdev.node.topology import Site, Topology
from hpcdev.placement import locality, plan
from hpcdev.settings.table import Settings

MAX_RANKS = 4096


class Seat(NamedTuple):
    local_rank: int
    devices: tuple[int, ...]
    cpus: list[int]
    nic: str | None
    distance: int | None  # from its closest CPU to its first GPU: 0, 1 or 2


def stand_ins(node: Topology) -> list[Gpu]:
    """GPUs of which only a description's few facts are known."""
    return [Gpu("", slot.name, slot.bus_id) for slot in node.gpus]


def seats(
    settings: Settings,
    node: Topology,
    gpus: list[Gpu],
    ranks: int,
    rank_cpus: list[frozenset[int]] | None = None,
) -> tuple[list[Seat], list[str]]:
    """Each local rank's place, and any warnings. Without `rank_cpus`, ranks are not pinned."""
    core_of = node.cores_by_cpu()
    pinned = rank_cpus or [frozenset(core_of)] * ranks
    if len(pinned) != ranks:
        raise SettingsError(
            f"--rank-cpus has {len(pinned)} CPU lists for {ranks} ranks. Give one each."
        )
    if foreign := frozenset().union(*set(pinned)) - core_of.keys():
        raise SettingsError(
            f"--rank-cpus names CPU {ranges.join(sorted(foreign))}, but {node.name} has "
            f"{ranges.join(sorted(core_of))}."
        )
    choices: dict[int, plan.Row] = {}
    warnings: list[str] = []
    sites: dict[int, Site] = {}
    if settings.device_selection == "cpu" or (not gpus and settings.on_no_device == "cpu"):
        sites = dict.fromkeys(range(ranks), Site())
    elif not gpus:
        raise SettingsError(f"{node.name} has no NVIDIA GPU. With lstopo, keep the I/O devices.")
    elif takers := plan.takers(settings, ranks):
        request = plan.Request(
            settings, gpus, takers[0], ranks, topology=node, rank_cpus=dict(enumerate(pinned))
        )
        made = plan.make(request)
        choices, warnings = made.choices, list(made.warnings)
        sites = {rank: node.gpus[row[0]].site for rank, row in choices.items()}
    pin = settings.cpu_binding == "nearest" and bool(sites)
    placed = locality.place(settings, node, sites, pin)
    warnings += {
        found.share.note: None for found in placed.values() if found.share and found.share.note
    }

    @cache  # ranks that are not pinned all have the same, long set
    def places(cpus: frozenset[int]) -> set[tuple[int, int]]:
        return {(core_of[cpu].numa, core_of[cpu].socket) for cpu in cpus}

    def seat(rank: int) -> Seat:
        share, _, nic = placed.get(rank, locality.Locality())
        cpus = frozenset(share.cpus) if share else pinned[rank]
        if rank not in choices:
            return Seat(rank, (), sorted(cpus), None, None)
        distance = min(sites[rank].distance(*place) for place in places(cpus))
        return Seat(rank, choices[rank], sorted(cpus), nic.name if nic else None, distance)

    return [seat(rank) for rank in range(ranks)], warnings
