"""How `hpcdev run` passes its choice on to a `bind`, or a launcher, inside the program."""

import os
import zlib
from typing import NamedTuple

from hpcdev.job.launchers import LAUNCHERS, Job

UUIDS = "HPCDEV_ASSIGNED_UUIDS"
ORDINALS = "HPCDEV_ASSIGNED_ORDINALS"
RECIPIENT = "HPCDEV_ASSIGNED_TO"  # for hpcdev alone; its form may change

BY_RUN, BY_BIND = "`hpcdev run`", "an earlier bind"


class Handover(NamedTuple):
    uuids: tuple[str, ...]  # none for the host target
    same_rank: bool  # false for the ranks of a launcher that the wrapper started
    launches: tuple[str, ...] = ()  # whose holds are ours too; the innermost last
    pinned: bool = False
    numbers: tuple[int | None, ...] = ()  # rank, size, local rank, local size
    by: str = BY_RUN

    def restore(self, job: Job) -> Job:
        """Fill in what the wrapper knew from its flags, or what --cleanenv took away."""
        if self.same_rank and self.numbers and (job.launcher == "none" or job.local_rank is None):
            rank, size, local_rank, local_size = self.numbers
            return job._replace(rank=rank, size=size, local_rank=local_rank, local_size=local_size)
        return job


def _signature() -> str:
    """It changes when another launcher steps in between. Scripts set torchrun's numbers too."""
    torchrun, *others = LAUNCHERS
    names = torchrun.identity.split() + [name for other in others for name in other.variables()]
    return f"{zlib.crc32(os.fsencode(' '.join(os.environ.get(name, '') for name in names))):x}"


def variables(handed: Handover, ordinals: list[int]) -> dict[str, str]:
    marks = ["pinned" * handed.pinned, "bind" * (handed.by == BY_BIND)]
    numbers = ["" if number is None else str(number) for number in handed.numbers]
    return {
        UUIDS: ",".join(handed.uuids),
        ORDINALS: ",".join(map(str, ordinals)),
        RECIPIENT: ":".join([_signature(), "+".join(handed.launches), *marks, *numbers]),
    }


def read(job: Job, overridden: bool) -> Handover | None:
    """`overridden` says that the job's local rank is from the settings."""
    if UUIDS not in os.environ:
        return None
    uuids = tuple(dict.fromkeys(filter(None, os.environ[UUIDS].split(","))))
    if not uuids and os.environ.get("CUDA_VISIBLE_DEVICES") != "":
        return None  # the host target's mask has been replaced, as by a new SLURM job
    fields = os.environ.get(RECIPIENT, "").split(":")
    if len(fields) != 8:
        return Handover(uuids, same_rank=len(uuids) < 2 or job.launcher == "none")
    signature, launches, pinned, by_bind, *digits = fields
    numbers = tuple(int(n) if n.isdecimal() and len(n) < 10 else None for n in digits)
    same = signature == _signature() or job.launcher == "none"
    if job.launcher == "torchrun":
        same &= (job.rank, job.size) == numbers[:2]
    if overridden:
        same &= (job.local_rank, job.local_size) == numbers[2:]
    names = tuple(name for name in launches.split("+") if name.replace("-", "").isalnum())
    return Handover(uuids, same, names, bool(pinned), numbers, BY_BIND if by_bind else BY_RUN)
