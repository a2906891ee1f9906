"""Lock a GPU's clocks for a benchmark."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from hpcdev import log
from hpcdev.errors import HpcdevError
from hpcdev.node import nvml
from hpcdev.node.device import Device
from hpcdev.node.gpu import Gpu

_NOT_SUPPORTED = 3


@contextmanager
def locked_clocks(device: Device) -> Iterator[None]:
    """Hold the SM and memory clocks at their maximum, and unlock them when the block ends.

    This needs root, and affects every user of the GPU. NVML cannot tell whether the clocks were
    locked before, so afterwards they are under the driver's control. A process that is killed
    leaves them locked until `nvidia-smi -rgc` and `-rmc`.
    """
    if not isinstance(device, Device):
        raise HpcdevError("locked_clocks needs a Device; the host target has no clocks to lock.")
    with ExitStack() as undo:
        for kind, clock in (("Gpu", nvml.SM_CLOCK), ("Memory", nvml.MEMORY_CLOCK)):
            try:
                handle = nvml.handle_of(Gpu(device.uuid or ""))
                top = nvml.call("DeviceGetMaxClockInfo", handle, clock)
                nvml.call(f"DeviceSet{kind}LockedClocks", handle, top, top)
            except nvml.NvmlError as error:
                if kind == "Memory" and error.status == _NOT_SUPPORTED:  # before Ampere
                    log.warning(f"GPU {device.index} cannot lock its memory clock, only its SMs'")
                    continue
                remedy = "See `nvidia-smi -q -d CLOCK`"
                if error.status == nvml.NO_PERMISSION:
                    remedy = "That permission is root's: ask an administrator, or go without"
                raise HpcdevError(
                    f"cannot lock the clocks of GPU {device.index} ({error}). {remedy}."
                ) from None
            undo.callback(nvml.call, f"DeviceReset{kind}LockedClocks", handle)
        yield
