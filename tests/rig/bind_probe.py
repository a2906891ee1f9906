"""Bind, then print as JSON what the driver, not hpcdev, says about this process.

    bind_probe.py [FILE] [KEYWORD=VALUE ...] [--comm] [--mpi] [--hold]

--comm binds over COMM_WORLD, --mpi starts MPI after binding, --hold waits for the input's end.
"""

import ctypes
import json
import os
import sys

import hpcdev


def _uuid(driver, ordinal):
    raw = ctypes.create_string_buffer(16)
    assert driver.cuDeviceGetUuid_v2(raw, ordinal) == 0
    return raw.raw.hex()


def _driver_view():
    try:
        driver, number = ctypes.CDLL("libcuda.so.1"), ctypes.c_int()
    except OSError:
        return None, []
    count = 0 if driver.cuDeviceGetCount(ctypes.byref(number)) else number.value
    current = None if driver.cuCtxGetDevice(ctypes.byref(number)) else _uuid(driver, number.value)
    return current, [_uuid(driver, ordinal) for ordinal in range(count)]


def on():
    """The GPU of the calling thread's context."""
    from rig.gpus import place

    return place(_driver_view()[0])


def raises(words, function, *arguments, **keywords):
    try:
        function(*arguments, **keywords)
    except hpcdev.HpcdevError as error:
        assert words in str(error), error
    else:
        raise AssertionError("no error")


def main():
    words = [word for word in sys.argv[1:] if not word.startswith("--")]
    keywords = dict(word.split("=", 1) for word in words if "=" in word)
    if "--comm" in sys.argv:
        from mpi4py import MPI

        keywords["comm"] = MPI.COMM_WORLD
    binding = hpcdev.bind(*(word for word in words if "=" not in word), **keywords)
    if "--mpi" in sys.argv:
        from mpi4py import MPI

        MPI.COMM_WORLD.Barrier()
    current, visible = _driver_view()
    report = {name: getattr(binding, name) for name in ("rank", "size", "local_rank", "local_size")}
    report |= {
        "on": current,
        "visible": visible,
        "ordinal": binding.ordinal,
        "indices": [device.index for device in binding.devices],
        "uuids": [device.uuid for device in binding.devices],
        "pid": os.getpid(),
        "cpus": sorted(os.sched_getaffinity(0)),
        "env": {k: v for k, v in os.environ.items() if k.startswith(("CUDA_", "UCX_", "OMP_"))},
    }
    os.write(1, json.dumps(report).encode() + b"\n")
    if "--hold" in sys.argv:
        sys.stdin.read()


if __name__ == "__main__":
    main()
