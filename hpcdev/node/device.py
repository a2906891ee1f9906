"""`Device`, the public description of a GPU."""

from dataclasses import dataclass, replace
from typing import Any

from hpcdev.errors import SettingsError
from hpcdev.node import architectures
from hpcdev.node.architectures import Capability
from hpcdev.node.gpu import Gpu


@dataclass(frozen=True, kw_only=True)
class Device:
    """A GPU or a MIG instance. Sizes are bytes. A field that the driver refuses is None."""

    index: int
    name: str | None = None
    uuid: str | None = None
    pci_bus_id: str | None = None
    compute_capability: Capability | None = None
    address_bits: int | None = None
    sm_count: int | None = None
    cores_per_sm: int | None = None
    warp_size: int | None = None
    max_threads_per_block: int | None = None
    max_block_dim: tuple[int, int, int] | None = None
    max_grid_dim: tuple[int, int, int] | None = None
    shared_memory_per_block: int | None = None
    shared_memory_per_block_optin: int | None = None
    total_memory: int | None = None
    free_memory: int | None = None
    double_precision_rate: float | None = None  # as a fraction of the single-precision rate
    compute_mode: str | None = None  # default, exclusive or prohibited
    sm_clock_mhz: int | None = None
    max_sm_clock_mhz: int | None = None
    memory_clock_mhz: int | None = None
    max_memory_clock_mhz: int | None = None
    problem: str | None = None  # why it cannot be used: lost, or in need of a reset

    def compile_target(self, *, specific: bool = False) -> str:
        """`sm_90`; with `specific`, `sm_90a` where such a target exists."""
        if self.compute_capability is None:
            raise SettingsError(f"the driver gives no compute capability for GPU {self.index}.")
        suffix = specific and self.compute_capability in architectures.WITH_SPECIFIC_TARGET
        return "sm_{}{}".format(*self.compute_capability) + "a" * suffix

    def as_capability(self, capability: Capability | str) -> "Device":
        """This device with the limits of an older capability, such as (7, 5) or `sm_75`."""
        older = architectures.lookup(capability)
        if self.compute_capability is None or older.capability > self.compute_capability:
            raise SettingsError(
                f"GPU {self.index} is {self.compile_target()}, so it cannot pose as the newer "
                f"{capability}. Give its own capability or an older one."
            )
        if older.capability == self.compute_capability:
            return self
        return replace(
            self,
            compute_capability=older.capability,
            cores_per_sm=older.cores_per_sm,
            shared_memory_per_block_optin=older.shared_memory_per_block_optin,
            double_precision_rate=None,  # it depends on the chip, not on the capability
        )


def from_gpu(index: int, gpu: Gpu, more: dict[str, Any]) -> Device:
    fields: dict[str, Any] = {
        "name": gpu.name,
        "uuid": gpu.uuid or None,
        "pci_bus_id": gpu.bus_id,
        "compute_capability": gpu.capability,
        "sm_count": gpu.sm_count,
        "cores_per_sm": architectures.cores_per_sm(gpu.capability),
        "total_memory": gpu.memory,
        "compute_mode": gpu.mode,
        "problem": gpu.problem,
    }
    return Device(index=index, **fields, **more)
