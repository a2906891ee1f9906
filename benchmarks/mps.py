"""Eight processes of small kernels on one GPU: time-sliced, under MPS by hand, and with --mps.

    python benchmarks/mps.py [ROUNDS]

It needs a GPU, nvcc and mpirun. A time runs from before the server's start until mpirun returns.
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from timing import print_ratio, processes, side_by_side

CONTROL = "nvidia-cuda-mps-control"
HPCDEV = str(Path(sys.executable).with_name("hpcdev"))
MPIRUN = ["mpirun", "-n", "8"]

with tempfile.TemporaryDirectory() as directory:
    program, pipe = f"{directory}/small_kernels", Path(directory, "pipe")
    source = Path(__file__).with_name("small_kernels.cu")
    subprocess.run(["nvcc", "-arch=native", "-o", program, source], check=True)
    pipe.mkdir()
    plain = os.environ | {"TMPDIR": directory}
    served = plain | {"CUDA_MPS_PIPE_DIRECTORY": str(pipe), "CUDA_MPS_LOG_DIRECTORY": str(pipe)}

    def by_hand():
        subprocess.run([CONTROL, "-d"], env=served, check=True)
        processes([*MPIRUN, program], served)()

    def await_the_servers_end():
        subprocess.run([CONTROL], input=b"quit\n", env=served, capture_output=True)
        deadline = time.monotonic() + 20
        while any(Path(directory).glob("hpcdev-mps-*")) or (pipe / f"{CONTROL}.pid").exists():
            if time.monotonic() > deadline:
                sys.exit("an MPS server outlived its clients")
            time.sleep(0.05)

    contenders = {
        "no MPS": processes([*MPIRUN, program], plain),
        "MPS by hand": by_hand,
        "run --mps": processes([*MPIRUN, HPCDEV, "run", "--mps", "--", program], plain),
    }
    try:
        rounds = int(sys.argv[1]) if len(sys.argv) > 1 else 5
        times = side_by_side(contenders, rounds, between=await_the_servers_end)
    finally:
        await_the_servers_end()
    print_ratio(times, "run --mps", "MPS by hand", 1.10)
    print_ratio(times, "run --mps", "no MPS")
