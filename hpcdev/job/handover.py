"""How `hpcdev run` passes its choice on to a `bind`, or a launcher, inside the program."""

import os
import zlib
from typing import NamedTuple

from hpcdev.job.launchers import LAUNCHERS, Job

UUIDS = "HPCDEV_ASSIGNED_UUIDS"
ORDINALS = "HPCDEV_ASSIGNED_ORDINALS"
RECIPIENT = "HPCDEV_ASSIGNED_TO"  # for hpcdev alone; its form may change


class Handover(NamedTuple):
    uuids: tuple[str, ...]  # none for the host target
    same_rank: bool  # false for the ranks of a launcher that the wrapper started
    launches: tuple[str, ...] = ()  # whose holds are ours too; the innermost last
    pinned: bool = False
    numbers: tuple[int | None, ...] = ()  # rank, size, local rank, local size

    def restore(self, job: Job) -> Job:
        """Fill in what the wrapper knew from its flags, or what --cleanenv took away."""
        if self.same_rank and self.numbers and (job.launcher == "none" or job.local_rank is None):
            rank, size, local_rank, local_size = self.numbers
            return job._replace(rank=rank, size=size, local_rank=local_rank, local_size=local_size)
        return job


def _signature() -> str:
    """It changes when another launcher steps in between."""
    names = " ".join(" ".join(launcher[1:]) for launcher in LAUNCHERS).split()
    return f"{zlib.crc32(os.fsencode(' '.join(os.environ.get(name, '') for name in names))):x}"


def variables(
    job: Job, uuids: list[str], ordinals: list[int], launches: tuple[str, ...], pinned: bool
) -> dict[str, str]:
    numbers = (job.rank, job.size, job.local_rank, job.local_size)
    fields = [_signature(), "+".join(launches), "pinned" * pinned]
    return {
        UUIDS: ",".join(uuids),
        ORDINALS: ",".join(map(str, ordinals)),
        RECIPIENT: ":".join(fields + ["" if n is None else str(n) for n in numbers]),
    }


def read(job: Job) -> Handover | None:
    if UUIDS not in os.environ:
        return None
    uuids = tuple(dict.fromkeys(filter(None, os.environ[UUIDS].split(","))))
    fields = os.environ.get(RECIPIENT, "").split(":")
    if len(fields) != 7:
        return Handover(uuids, same_rank=len(uuids) < 2 or job.launcher == "none")
    signature, launches, pinned, *numbers = fields
    return Handover(
        uuids,
        same_rank=signature == _signature() or job.launcher == "none",
        launches=tuple(name for name in launches.split("+") if name.replace("-", "").isalnum()),
        pinned=bool(pinned),
        numbers=tuple(int(n) if n.isdecimal() and len(n) < 10 else None for n in numbers),
    )
