"""Compile the simulated driver."""

import os
import shutil
import subprocess
from pathlib import Path

SOURCES = Path(__file__).parent / "driver"


def build(target):
    """Fill `target` with lib/ (the driver), bin/, the preloads, and broken/ (no driver)."""
    lib, programs, broken = target / "lib", target / "bin", target / "broken"
    for directory in (lib, programs, broken):
        directory.mkdir(parents=True)

    def compile_to(output, *arguments):
        command = [os.environ.get("CC", "cc"), "-O1", "-w", "-o", output, *arguments]
        subprocess.run(command, cwd=SOURCES, check=True)

    shared = ("-shared", "-fPIC")
    cuda = lib / "libcuda.so.1"
    compile_to(cuda, *shared, "-Wl,-soname,libcuda.so.1", "cuda.c", "compute.c", "-ldl")
    compile_to(lib / "libnvidia-ml.so.1", *shared, "nvml.c")
    compile_to(target / "host.so", *shared, "-U_FORTIFY_SOURCE", "host.c", "-ldl")
    compile_to(target / "cuda_aware.so", *shared, "cuda_aware.c")
    compile_to(programs / "program", "program.c", cuda)
    shutil.copy(SOURCES / "nvidia-cuda-mps-control", programs)
    # The loader stops at these, so that "no driver" holds on a machine that has one too.
    for name in ("libcuda.so.1", "libnvidia-ml.so.1"):
        (broken / name).touch()
    return target
