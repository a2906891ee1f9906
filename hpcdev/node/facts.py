"""`devices()`: what CUDA and NVML know about each visible GPU, joined by UUID."""

from contextlib import suppress
from typing import Any

from hpcdev.node import cuda, nvml, probe, survey
from hpcdev.node.device import Device, from_gpu
from hpcdev.node.gpu import Gpu


def devices() -> list[Device]:
    """The visible GPUs, by index. Raises NoDeviceError, with the cause, where there are none.

    It creates no context and does not start CUDA in this process, so a mask can still be set,
    and the process can still fork, afterwards.
    """
    from_cuda: list[tuple[Gpu, dict[str, Any]]] = []
    if cuda.started():
        gpus = survey.through_cuda()
        from_cuda = [(g, cuda.limits(g.ordinal)) for g in gpus if g.ordinal is not None]
    else:
        gpus = survey.without_cuda()
        with suppress(cuda.CudaError):  # NVML's half is still worth having
            from_cuda = probe.visible()
    by_key = {gpu.key: (gpu, limits) for gpu, limits in from_cuda if gpu.key}
    return [_device(i, gpu, *by_key.get(gpu.key, (gpu, {}))) for i, gpu in enumerate(gpus)]


def _device(index: int, gpu: Gpu, by_cuda: Gpu, limits: dict[str, Any]) -> Device:
    # CUDA's figures win, so that these records equal a binding's.
    stated: dict[str, Any] = {k: v for k, v in by_cuda._asdict().items() if v is not None}
    joined = gpu._replace(**stated)._replace(uuid=gpu.uuid)
    state = {
        "free_memory": nvml.usage(gpu).free_memory,
        "sm_clock_mhz": nvml.about(gpu, "DeviceGetClockInfo", nvml.SM_CLOCK),
        "memory_clock_mhz": nvml.about(gpu, "DeviceGetClockInfo", nvml.MEMORY_CLOCK),
    }
    clocks = {"max_sm_clock_mhz": nvml.SM_CLOCK, "max_memory_clock_mhz": nvml.MEMORY_CLOCK}
    for name, clock in clocks.items():
        state[name] = nvml.about(gpu, "DeviceGetMaxClockInfo", clock) or limits.get(name)
    return from_gpu(index, joined, limits | state)
