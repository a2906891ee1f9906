"""What a choice needs to know about a GPU. `Device` is the full, public description."""

import re
from typing import NamedTuple

from hpcdev.ranges import counted

COMPUTE_MODES = {0: "default", 1: "exclusive", 2: "prohibited", 3: "exclusive"}


class Gpu(NamedTuple):
    """A GPU or a MIG instance. Its index is its place in the list of visible ones."""

    uuid: str  # empty for a GPU so lost that it has none
    name: str | None = None
    bus_id: str | None = None
    capability: tuple[int, int] | None = None
    sm_count: int | None = None
    memory: int | None = None
    free_memory: int | None = None
    clock_mhz: int | None = None
    mode: str | None = None
    behind_mps: bool = False
    problem: str | None = None  # why it cannot work, if that is known without trying
    pci_number: int | None = None  # its number in a mask under PCI_BUS_ID, where that is certain
    ordinal: int | None = None  # in the process that asked CUDA

    @property
    def key(self) -> str:
        """The UUID without GPU- or MIG-, which CUDA does not report."""
        return self.uuid[4:].lower()

    @property
    def is_mig(self) -> bool:
        return self.uuid.startswith("MIG-")

    @property
    def exclusive(self) -> bool:
        """Whether it takes one process only. Behind MPS, that process is the server."""
        return self.mode == "exclusive" and not self.behind_mps

    def describe(self) -> str:
        facts = [
            self.name,
            self.uuid,
            self.bus_id,
            self.capability and "cc {}.{}".format(*self.capability),
            self.sm_count and f"{self.sm_count} SMs",
            self.memory and f"{self.memory / 2**30:.1f} GiB",
            self.mode != "default" and self.mode,
            self.problem,
        ]
        return ", ".join(str(fact) for fact in facts if fact)


def listing(gpus: list[Gpu]) -> str:
    """The visible GPUs in a sentence, for messages."""
    names = ", ".join(f"{i}: {gpu.name or 'unknown'}" for i, gpu in enumerate(gpus))
    return f"{counted(len(gpus), 'visible GPU')} ({names})"


def bus_id(text: str | None) -> str | None:
    """One spelling, sysfs's, for NVML's `00000000:3B:00.0` and CUDA's `0000:3B:00.0`."""
    pattern = r"(?:([0-9a-f]{1,8}):)?([0-9a-f]{1,2}):([0-9a-f]{1,2})\.([0-7])"
    match = re.fullmatch(pattern, (text or "").strip().lower())
    if not match:
        return None
    return "{:04x}:{:02x}:{:02x}.{:x}".format(*(int(part or "0", 16) for part in match.groups()))


def pci_order(bus: str | None) -> tuple[int, str]:
    """A sort key. Domains can have more than four digits."""
    return len(bus or ""), bus or ""
