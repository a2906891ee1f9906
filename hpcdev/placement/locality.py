"""What goes with a GPU: each rank's cores, memory and NIC."""

from collections import Counter
from typing import NamedTuple

from hpcdev.errors import SettingsError
from hpcdev.node.topology import Nic, Site, Topology
from hpcdev.placement import cores, nics
from hpcdev.settings.table import Settings


class Locality(NamedTuple):
    """None stands for what the settings leave alone."""

    share: cores.Share | None = None
    memory_node: int | None = None
    nic: Nic | None = None


def place(
    settings: Settings, topology: Topology, sites: dict[int, Site], pin: bool
) -> dict[int, Locality]:
    """By local rank, given the site of each rank's first GPU."""
    ranks = sorted(sites)
    in_order = [sites[rank] for rank in ranks]
    found = dict.fromkeys(ranks, Locality())
    if pin:
        wanted = settings.cores_per_rank
        if not topology.cores:
            raise SettingsError(
                f"{settings.cite('cpuBinding')} finds no core: sysfs lists none of the job's CPUs "
                "as online, as in a container that renumbers them. Use cpuBinding: keep here."
            )
        if (wanted or 0) * len(ranks) > len(topology.cores):
            raise SettingsError(
                f"{settings.cite('coresPerRank')} for {len(ranks)} ranks needs more than the "
                f"job's {len(topology.cores)} cores on this node. Lower it, or ask for more cores."
            )
        for rank, share in zip(
            ranks, cores.share_out(topology.cores, in_order, wanted), strict=True
        ):
            found[rank] = Locality(share, _memory_node(share, sites[rank]))
    if settings.nic_binding == "nearest":
        for rank, nic in zip(ranks, nics.choose(topology.nics, in_order), strict=True):
            found[rank] = found[rank]._replace(nic=nic)
    return found


def of_rank(
    settings: Settings, topology: Topology, sites: dict[int, Site], pin: bool, rank: int, site: Site
) -> Locality:
    """One rank's, whose GPU is at `site`, although its neighbours may believe `sites`."""
    found = place(settings, topology, sites | {rank: site}, pin)[rank]
    if site == sites[rank] or len(sites) == 1 or not pin:
        return found
    # They do not know that it has moved, so other cores than those planned could be theirs.
    share, memory_node, _ = place(settings, topology, sites, pin)[rank]
    if share and all(site.distance(core.numa, core.socket) for core in share.cores):
        note = "they are near the GPU that it skipped, as the other ranks do not know of the move"
        share = share._replace(note=note)
    return Locality(share, memory_node, found.nic)


def _memory_node(share: cores.Share, site: Site) -> int | None:
    nodes = Counter(core.numa for core in share.cores)
    if site.numa in nodes:
        return site.numa
    # Spread over several nodes with no GPU to draw it to one, first touch does better.
    return next(iter(nodes)) if len(nodes) == 1 else None
