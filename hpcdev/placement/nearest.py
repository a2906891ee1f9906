"""`deviceSelection: nearest`: the even assignment that puts ranks closest to their GPUs.

docs/placement.md gives the criteria. GPUs at one site are interchangeable, and so are ranks
with the same distances, so the work grows with the kinds and not with the counts.
"""

import math
from collections import Counter

from hpcdev.errors import SettingsError
from hpcdev.node.topology import Core, Site, Topology
from hpcdev.placement import cores as core_placement
from hpcdev.placement.flow import Network
from hpcdev.settings.table import Settings


def choose(
    settings: Settings,
    topology: Topology,
    window: list[int],
    ranks: list[int],
    each: int,
    rank_cpus: dict[int, frozenset[int]] | None,
) -> list[tuple[int, ...]]:
    """Each rank's GPUs, in the order of `ranks`."""
    site_of = {index: topology.gpus[index].site._replace(bridges=()) for index in window}

    def by_place(index: int) -> tuple[int, int]:
        return site_of[index].socket or 0, site_of[index].numa or 0

    # While GPUs are not shared, a rank with k of them is k ranks. Beyond that, neighbouring
    # GPUs go in fixed bundles, so that no rank gets one twice.
    width = 1 if len(ranks) * each <= len(window) else each
    if len(window) % width:
        raise SettingsError(
            f"deviceSelection nearest cannot share {len(window)} GPUs evenly with "
            f"{settings.cite('devicesPerRank')}. Choose a number that divides them."
        )
    order = sorted(window, key=by_place) if each > 1 else window
    bundles = [order[start : start + width] for start in range(0, len(order), width)]
    sites = [site_of[bundle[0]] for bundle in bundles]
    slots = each // width
    if settings.cpu_binding == "nearest":
        loads = core_placement.gpu_loads(
            topology.cores,
            sites,
            len(ranks) * slots,
            settings.cores_per_rank if slots == 1 else None,
        )
        dealt = [i for turn in range(max(loads)) for i, load in enumerate(loads) if load > turn]
    else:
        everything = frozenset(topology.cores_by_cpu())
        pinned = [(rank_cpus or {}).get(rank, everything) for rank in ranks for _ in range(slots)]
        dealt = _match(topology.cores_by_cpu(), sites, pinned)
    return [
        tuple(index for i in dealt[start : start + slots] for index in bundles[i])
        for start in range(0, len(dealt), slots)
    ]


def _match(core_of: dict[int, Core], sites: list[Site], pinned: list[frozenset[int]]) -> list[int]:
    """For each rank's CPUs, a place in `sites`."""
    groups: dict[Site, list[int]] = {}
    for place, site in enumerate(sites):
        groups.setdefault(site, []).append(place)
    kinds = _costs(core_of, list(groups), pinned)
    base, extra = divmod(len(pinned), len(sites))

    # Every GPU takes `base` ranks, and `extra` of them one more. What those cost grows with the
    # socket's load, which spreads ranks over sockets; ties go to the lowest index.
    per_tie = len(sites) * len(pinned) + 1
    per_distance = per_tie * (2 * len(pinned) + 2) * len(sites)
    network = Network()
    network.connect("extra", "end", extra)
    for socket, count in Counter(site.socket for site in sites).items():
        for load in range(base * count, base * count + count):
            network.connect(("socket", socket), "extra", 1, per_tie * (2 * load + 1))
    for site, places in groups.items():
        network.connect(site, "end", base * len(places))
        for place in places:
            network.connect(site, ("socket", site.socket), 1, place)
    edges = {}
    for kind, count in Counter(kinds).items():
        edges[kind] = [
            network.connect(("ranks", kind), site, count, cost * per_distance)
            for site, cost in zip(groups, kind, strict=True)
        ]
        network.send(("ranks", kind), "end", count)

    left = {
        kind: {site: edge.flow for site, edge in zip(groups, row, strict=True) if edge.flow}
        for kind, row in edges.items()
    }
    loads, dealt = [0] * len(sites), []
    for kind in kinds:  # in rank order, so that equally good choices come out as round robin
        open_to_it = [p for site, room in left[kind].items() if room for p in groups[site]]
        place = min(open_to_it, key=lambda p: (loads[p], p))
        left[kind][sites[place]] -= 1
        loads[place] += 1
        dealt.append(place)
    return dealt


def _costs(
    core_of: dict[int, Core], sites: list[Site], pinned: list[frozenset[int]]
) -> list[tuple[int, ...]]:
    """For each rank, one number a site that ranks: off the socket, off the NUMA node, the mean."""
    places = {
        cpus: Counter((core_of[cpu].numa, core_of[cpu].socket) for cpu in cpus if cpu in core_of)
        for cpus in set(pinned)
    }
    unit = math.lcm(*(counts.total() or 1 for counts in places.values()))  # keeps the means exact
    off_numa = 2 * unit * len(pinned) + 1
    off_socket = off_numa * (len(pinned) + 1)

    def cost(counts: Counter[tuple[int, int]], site: Site) -> int:
        distances = [(site.distance(*place), count) for place, count in counts.items()]
        closest = min(distances, default=(0, 0))[0]
        mean = sum(d * count for d, count in distances) * unit // (counts.total() or 1)
        return off_socket * (closest == 2) + off_numa * (closest > 0) + mean

    costs = {cpus: tuple(cost(counts, site) for site in sites) for cpus, counts in places.items()}
    return [costs[cpus] for cpus in pinned]
