"""`cpuBinding: nearest`: equal, disjoint sets of whole cores. docs/placement.md has the criteria."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import NamedTuple

from hpcdev.node.topology import Core, Site


class Share(NamedTuple):
    cores: tuple[Core, ...]
    note: str | None = None  # why they are not ideal

    @property
    def cpus(self) -> list[int]:
        return sorted(cpu for core in self.cores for cpu in core.cpus)


def gpu_loads(
    cores: Sequence[Core], sites: list[Site], ranks: int, wanted: int | None
) -> list[int]:
    """How many ranks each GPU should get: within 1 of each other, and best for their cores."""
    base, extra = divmod(ranks, len(sites))
    on_socket = Counter(core.socket for core in cores)
    on_numa = Counter((core.numa, core.socket) for core in cores)
    gpus_on = Counter(site.socket for site in sites)

    def fits(each: int) -> bool:
        room = {s: ranks if s is None else on_socket[s] // each for s in gpus_on}
        spare = [min(count, room[s] - base * count) for s, count in gpus_on.items()]
        return min(spare) >= 0 and sum(spare) >= extra

    each = wanted or _largest(len(cores) // ranks, fits)
    loads = [base] * len(sites)

    def shortfall(site: Site, count: int) -> int:
        """Steeply higher the fewer cores of their NUMA node `count` ranks would get."""
        if site.numa is None or not count:
            return count
        least, more = divmod(min(on_numa[site.numa, site.socket], each * count), count)
        weight: int = (ranks + 1) ** (each - least)
        return (count - more) * weight + more * (weight // (ranks + 1))

    def price(place: int) -> tuple[int, ...]:
        site = sites[place]
        with_it = [
            (s, load) for s, load in zip(sites, loads, strict=True) if s.socket == site.socket
        ]
        socket_load = sum(load for _, load in with_it)
        numa_load = sum(load for s, load in with_it if s.numa == site.numa)
        missing = 0 if site.socket is None else (socket_load + 1) * each - on_socket[site.socket]
        unfair = shortfall(site, numa_load + 1) - shortfall(site, numa_load)
        return min(max(missing, 0), each), unfair, socket_load, numa_load, place

    # Each price only rises with the load of nested groups, so the greedy choice is the best.
    for _ in range(extra):
        loads[min((p for p, load in enumerate(loads) if load == base), key=price)] += 1
    return loads


def _largest(most: int, fits: Callable[[int], bool]) -> int:
    """The most cores that every rank can have on its socket; failing that, anywhere."""
    return next((each for each in range(most, 0, -1) if fits(each)), max(most, 1))


def share_out(cores: Sequence[Core], sites: list[Site], wanted: int | None) -> list[Share]:
    """The cores of each rank, given the site of its GPU. `wanted` for all must not exceed them."""
    if len(sites) > len(cores):
        return _oversubscribe(cores, sites)
    on_socket = Counter(core.socket for core in cores)
    ranks_on = Counter(site.socket for site in sites if site.socket is not None)
    each = wanted or _largest(
        len(cores) // len(sites),
        lambda each: all(count * each <= on_socket[s] for s, count in ranks_on.items()),
    )
    free: dict[tuple[int, int], list[Core]] = {}
    for core in cores:
        free.setdefault((core.numa, core.socket), []).append(core)
    taken: list[list[Core]] = [[] for _ in sites]

    def take(rank: int, place: tuple[int, int], count: int) -> None:
        taken[rank] += free[place][:count]
        del free[place][:count]

    def top_up(rank: int, total: int, socket: int | None) -> None:
        """From as few NUMA nodes as possible: the tightest that suffices, else the largest."""
        home = sites[rank].numa or 0
        while (need := total - len(taken[rank])) > 0:
            used = {core.numa for core in taken[rank]}
            places = [p for p, left in free.items() if left and socket in (None, p[1])]
            if not places:
                return
            place = min(
                places,
                key=lambda p: (
                    p[0] not in used,
                    len(free[p]) < need,
                    abs(len(free[p]) - need),
                    abs(p[0] - home),
                ),
            )
            take(rank, place, need)

    for place, own in free.items():
        local = [rank for rank, site in enumerate(sites) if (site.numa, site.socket) == place]
        for rank, count in zip(local, _evenly(len(own), len(local)), strict=True):
            take(rank, place, min(count, each))
    neediest_first = sorted(range(len(sites)), key=lambda rank: len(taken[rank]))
    for rank in neediest_first:
        if (socket := sites[rank].socket) is not None:
            top_up(rank, min(each, max(on_socket[socket] // ranks_on[socket], 1)), socket)
    for rank in neediest_first:  # what a socket that is short still has, then any
        top_up(rank, each if sites[rank].socket is not None else 0, sites[rank].socket)
    for rank in neediest_first:
        top_up(rank, each, None)
    return [Share(tuple(own), _far(own, site)) for own, site in zip(taken, sites, strict=True)]


def _evenly(total: int, parts: int) -> list[int]:
    return [total // parts + (part < total % parts) for part in range(parts)]


def _far(cores: list[Core], site: Site) -> str | None:
    if any(site.distance(core.numa, core.socket) == 2 for core in cores):
        return f"the job has too few cores on the GPU's socket {site.socket}, so some are far"
    return None


def _oversubscribe(cores: Sequence[Core], sites: list[Site]) -> list[Share]:
    """One core each, loaded evenly, and within that as near as possible."""
    note = f"{len(sites)} ranks share {len(cores)} core{'s' * (len(cores) > 1)}"
    chosen: dict[int, Core] = {}
    while len(chosen) < len(sites):
        free: dict[tuple[int, int], list[Core]] = {}
        for core in cores:
            free.setdefault((core.numa, core.socket), []).append(core)
        for reach in (0, 1, 2):
            for rank in [rank for rank in range(len(sites)) if rank not in chosen]:
                near = (
                    left for p, left in free.items() if left and sites[rank].distance(*p) <= reach
                )
                if left := next(near, None):
                    chosen[rank] = left.pop(0)
    return [Share((chosen[rank],), note) for rank in range(len(sites))]
