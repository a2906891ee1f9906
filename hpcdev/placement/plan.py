"""The policies: each local rank's first choice of GPUs, validated for the whole node."""

from collections import Counter
from typing import TYPE_CHECKING, NamedTuple

from hpcdev import ranges
from hpcdev.errors import SettingsError
from hpcdev.node import architectures
from hpcdev.node.gpu import Gpu, listing
from hpcdev.placement import window as windows
from hpcdev.settings.table import Settings

if TYPE_CHECKING:
    from hpcdev.node.topology import Topology

Row = tuple[int, ...]  # one rank's GPUs, by index


class Assigned(NamedTuple):
    """GPUs that a scheduler or an outer `hpcdev run` has already chosen."""

    by: str
    indices: Row
    tasks_per_gpu: int = 1  # were each task to keep all of them
    divide: bool = False  # they are for all of the node's ranks, not for this one

    @property
    def fair_load(self) -> int:
        """The tasks on each GPU when each takes one."""
        return -(-self.tasks_per_gpu // len(self.indices))


class Request(NamedTuple):
    settings: Settings
    gpus: list[Gpu]
    local_rank: int
    local_size: int | None
    size: int | None = None
    assigned: Assigned | None = None
    peers: tuple[int, ...] = ()  # the local ranks known to see the same GPUs
    topology: "Topology | None" = None  # for nearest, within the job's CPUs
    rank_cpus: dict[int, frozenset[int]] | None = None  # for nearest with cpuBinding: keep
    loads: list[tuple[bool, float]] | None = None  # for leastUsed: whether busy, and the load


class Plan(NamedTuple):
    choices: dict[int, Row]  # by local rank
    window: Row  # where a displaced rank may go, in order of preference
    spoken_for: frozenset[int]  # what is, or may be, some rank's first choice
    why: str
    warnings: tuple[str, ...] = ()


def takers(settings: Settings, count: int) -> list[int]:
    """Those of the first `count` local ranks that take a GPU."""
    if settings.device_ranks is None:
        return list(range(count))
    return sorted({rank for rank in settings.device_ranks if rank < count})


def unknown_size(need: str) -> SettingsError:
    return SettingsError(
        f"{need} needs the number of ranks on this node, which the launcher does not give. "
        "Set localSize (HPCDEV_LOCAL_SIZE, --local-size), or bind with comm=."
    )


def make(request: Request) -> Plan:
    # Without the local size, all that is certain is that the ranks below this one exist.
    ranks = takers(request.settings, request.local_size or request.local_rank + 1)
    plan = _adopt(request, request.assigned, ranks) if request.assigned else _choose(request, ranks)
    _check_sharing(request, plan)
    return plan


def _choose(request: Request, ranks: list[int]) -> Plan:
    settings, gpus = request.settings, request.gpus
    window = windows.window(settings, gpus)
    each = _gpus_per_rank(request, len(ranks), len(window))
    present = [index for index in window if index < len(gpus)]
    missing = [index for index in window if index >= len(gpus)]
    policy = settings.device_selection
    if policy in ("block", "nearest", "leastUsed") and request.local_size is None:
        raise unknown_size(settings.cite("deviceSelection"))
    if policy == "best":
        present.sort(key=lambda index: _power(gpus[index]), reverse=True)
    elif policy == "leastUsed" and (loads := request.loads):
        present.sort(key=lambda index: loads[index])
    cycle = list(settings.device_map or ()) if policy == "map" else present + missing
    if policy == "block" and len(ranks) * each > len(cycle):
        starts = [turn * len(cycle) // len(ranks) for turn in range(len(ranks))]
    else:
        starts = [turn * each for turn in range(len(ranks))]
    choices = {rank: _from(cycle, start, each) for rank, start in zip(ranks, starts, strict=True)}
    _check_indices(request, choices, each)
    if policy == "nearest":
        from hpcdev.placement import nearest

        assert request.topology is not None
        rows = nearest.choose(settings, request.topology, present, ranks, each, request.rank_cpus)
        choices = dict(zip(ranks, rows, strict=True))

    spoken_for = {index for row in choices.values() for index in row}
    if request.local_size is None:
        at_most = len(takers(settings, min(request.size or len(cycle), len(cycle)))) * each
        spoken_for.update(cycle if settings.device_ranks else cycle[:at_most])
    warnings = []
    if missing:
        warnings.append(
            f"{windows.cite(settings)} reaches past the {listing(gpus)}. No rank "
            f"{'of this node' if request.local_size else 'so far'} lands there."
        )
    over = f"{policy} over GPU{'s' * (len(present) > 1)} {ranges.join(present)}"
    return Plan(choices, tuple(present), frozenset(spoken_for), over, tuple(warnings))


def _from(cycle: list[int], start: int, each: int) -> Row:
    return tuple(cycle[(start + step) % len(cycle)] for step in range(each))


def _power(gpu: Gpu) -> tuple[tuple[int, int], int]:
    cores = architectures.cores_per_sm(gpu.capability) or 1  # it only compares equal capabilities
    return gpu.capability or (0, 0), (gpu.sm_count or 0) * cores * (gpu.clock_mhz or 1)


def _gpus_per_rank(request: Request, ranks: int, window: int) -> int:
    settings = request.settings
    if settings.devices_per_rank is None:
        if request.local_size is None:
            raise unknown_size(settings.cite("devicesPerRank"))
        return max(window // ranks, 1)
    if settings.devices_per_rank > min(window, len(request.gpus)):
        raise SettingsError(
            f"{settings.cite('devicesPerRank')} is more than the window holds, of "
            f"{listing(request.gpus)}. Lower it, or use auto."
        )
    return settings.devices_per_rank


def _check_indices(request: Request, choices: dict[int, Row], each: int) -> None:
    settings, count = request.settings, len(request.gpus)
    for rank in choices if request.local_size else [request.local_rank]:
        if max(choices[rank]) >= count:
            remedy = f"Keep deviceOffset + deviceCount within {count}"
            if settings.device_selection == "map":
                remedy = f"Use indices below {count}"
            raise SettingsError(
                f"{windows.cite(settings)} gives local rank {rank} GPU {max(choices[rank])}, "
                f"but there {'is' if count == 1 else 'are'} only {listing(request.gpus)}. "
                f"{remedy}, or ask the scheduler for more GPUs."
            )
        if len(set(choices[rank])) < each:
            raise SettingsError(
                f"{windows.cite(settings)} gives local rank {rank} one GPU twice. With "
                f"{settings.cite('devicesPerRank')}, list {each} different GPUs for each rank."
            )


def _adopt(request: Request, assigned: Assigned, ranks: list[int]) -> Plan:
    settings = request.settings
    # An index means another GPU in each task, so only UUIDs and names can exclude here.
    out = windows.excluded(settings, request.gpus, by_index=False)
    own = [index for index in assigned.indices if index not in out]
    if not own:
        raise windows.nothing_left(settings, request.gpus)
    warnings = []
    if assigned.divide:
        share = max(len(own) // len(ranks), 1)
        each = min(settings.devices_per_rank or share, share) if request.local_size else 1
        choices = {rank: _from(own, turn * each, each) for turn, rank in enumerate(ranks)}
        if len(ranks) > len(own):
            warnings.append(
                f"{len(ranks)} ranks share the {ranges.counted(len(own), 'GPU')} that the "
                "outer `hpcdev run` chose. Put it inside the launcher (mpirun hpcdev run -- "
                "PROGRAM), or give it --devices-per-rank."
            )
    else:
        shared = assigned.tasks_per_gpu > 1
        turns = dict(enumerate(request.peers)) or {request.local_rank: request.local_rank}
        choices = {r: _from(own, turn, 1) if shared else tuple(own) for turn, r in turns.items()}
    why = f"already assigned by {assigned.by}, so offset, count and map are not applied"
    spoken_for = {index for row in choices.values() for index in row}
    certain = assigned.divide and request.local_size
    return Plan(
        choices, tuple(own), frozenset(spoken_for if certain else own), why, tuple(warnings)
    )


def _check_sharing(request: Request, plan: Plan) -> None:
    limit = request.settings.max_ranks_per_device
    if limit is None:
        return
    index, load = Counter(i for row in plan.choices.values() for i in row).most_common(1)[0]
    if request.assigned:
        load = max(load, request.assigned.fair_load)
    if load > limit:
        raise SettingsError(
            f"{load} ranks would share GPU {index}, more than "
            f"{request.settings.cite('maxRanksPerDevice')} allows, of {listing(request.gpus)}. "
            "Start fewer ranks on the node, or ask for more GPUs."
        )
