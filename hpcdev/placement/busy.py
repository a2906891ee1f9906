"""Where ranks go when some GPUs cannot be had."""

from collections import Counter
from collections.abc import Collection

from hpcdev.node.gpu import Gpu
from hpcdev.placement.plan import Plan, Row


def unusable(gpus: list[Gpu], least_memory: int | None) -> dict[int, str]:
    """The GPUs that no wait would bring, with the reasons. All of a node's ranks find the same."""
    found = {}
    for index, gpu in enumerate(gpus):
        if gpu.problem:
            found[index] = gpu.problem
        elif gpu.mode == "prohibited":
            found[index] = "prohibited by its compute mode"
        elif gpu.memory and gpu.memory < (least_memory or 0):
            found[index] = f"short of memory: {gpu.memory / 2**30:.1f} GiB is all that it has"
    return found


def settle(
    plan: Plan,
    busy: Collection[int],
    exclusive: Collection[int],
    limit: int | None,
    placed: dict[int, Row],
    move: bool,
) -> dict[int, Row | None]:
    """Each rank's GPUs; None for a rank that finds none.

    `placed` are ranks that have already settled, and `limit` is the most ranks for one GPU.
    Ranks that know the same reach the same result, so they need not talk.
    """
    load = Counter(index for row in placed.values() for index in row)

    def has_room(index: int) -> bool:
        most = 1 if index in exclusive else limit
        return index not in busy and (most is None or load[index] < most)

    kept: dict[int, list[int | None]] = {}
    for rank, choice in plan.choices.items():
        if rank not in placed:
            kept[rank] = [index if has_room(index) else None for index in choice]
            load.update(index for index in kept[rank] if index is not None)

    # Trying a neighbour's exclusive GPU would take it from under that neighbour.
    open_to_all = [i for i in plan.window if not (i in exclusive and i in plan.spoken_for)]
    rows: dict[int, Row | None] = dict(placed)
    for rank, row in kept.items():
        for slot in [slot for slot, index in enumerate(row) if index is None and move]:
            free = [index for index in open_to_all if has_room(index) and index not in row]
            if free:
                row[slot] = best = min(free, key=lambda i: (load[i], i in plan.spoken_for))
                load[best] += 1
        found = tuple(index for index in row if index is not None)
        rows[rank] = found if len(found) == len(row) else None
    return rows


def swap_whole_gpus(plan: Plan, busy: Collection[int]) -> Plan:
    """Replace each busy first choice by a spare GPU, for all of the ranks that wanted it.

    A job that reserves gets as many GPUs as it planned for, or none: squeezed onto fewer, it
    would hold them while running at a fraction of its speed.
    """
    wanted = dict.fromkeys(index for row in plan.choices.values() for index in row)
    spares = (index for index in plan.window if index not in busy and index not in wanted)
    swapped = {index: next(spares, index) if index in busy else index for index in wanted}
    choices = {rank: tuple(swapped[index] for index in row) for rank, row in plan.choices.items()}
    return plan._replace(choices=choices)
