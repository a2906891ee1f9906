"""Hold `hpcdev tune` against a full sweep, and time the queue with the file that it writes.

    python benchmarks/tune.py [PROGRAM ...]

The programs are water-6.2, water-10, small, healthy, queue and mpi.
It needs an NVIDIA GPU with MPS, and OpenMM, PyTorch or an MPI with CuPy. Each program takes a few
minutes. The sweep measures every layout of up to 16 runs anew, without tune's rule for overlap.
"""

import json
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from hpcdev.tune import bench, trials
from hpcdev.tune.search import Layout

ROOT = Path(__file__).resolve().parents[1]
HPCDEV = [sys.executable, "-m", "hpcdev"]
WATER, TRAIN, TOGETHER = (
    f"{ROOT}/tests/gpu/programs/{name}.py" for name in ("water", "train", "together")
)
PROGRAMS = {
    "water-6.2": ([WATER, "6.2", "3"], r"(\S+) ns/day"),
    "water-10": ([WATER, "10", "3"], r"(\S+) ns/day"),
    "small": ([TRAIN, "small", "3"], r"(\S+) steps/s"),
    "healthy": ([TRAIN, "healthy", "3"], r"(\S+) steps/s"),
}
COUNTS = (2, 4, 8, 16)
SWEEP = [Layout(), *(Layout(n, mps) for mps in (False, True) for n in COUNTS)]
SWEEP += [Layout(n, True, True) for n in COUNTS[1:]]


def tune(name, *arguments):
    done = subprocess.run(
        [*HPCDEV, "tune", "--json", "-o", f"{name}.yaml", *arguments],
        capture_output=True,
        text=True,
    )
    if done.returncode:
        raise RuntimeError(done.stderr)
    found = json.loads(done.stdout)
    Path(f"{name}.json").write_text(done.stdout)
    print(
        f"\n{name}: {found['best']['layout']}, in {found['trials']} trials",
        *found["notes"],
        sep="\n  ",
    )
    for row in found["layouts"]:
        print(f"  {row['layout']:32}{row['ratio'] or 0:6.2f}  spread {row['spread'] or 0:.1%}")
    return found


def against_sweep(name):
    arguments, metric = PROGRAMS[name]
    found = tune(name, "--metric", metric, "--max-per-device=16", "--", sys.executable, *arguments)
    best = found["best"]
    chosen = Layout(best["per_device"], best["mps"], bool(best["sm_percent"]))
    speeds = sweep(name, dict.fromkeys([*SWEEP, chosen]), found["layouts"][0]["memory"])
    gain, share = speeds[chosen] / speeds[Layout()], speeds[chosen] / max(speeds.values())
    print(f"  tune gives its choice {best['ratio']:.2f}, and the sweep {gain:.2f}")
    print(f"  that is {share:.1%} of the sweep's best: {'met' if share >= 0.95 else 'MISSED'}")


def sweep(name, layouts, memory):
    """The copies begin their work together, so the plain sum of their speeds is right."""
    arguments, metric = PROGRAMS[name]
    task = trials.Task([sys.executable, TOGETHER, *arguments], None, False)
    speeds = {}
    with bench.reserved(all_gpus=False) as reserved:
        for number, layout in enumerate(layouts):
            if layout.per_gpu * memory > 0.95 * reserved.gpus[0].memory:
                continue
            result = trials.run(task, reserved, layout, Path(f"{name}.sweep/{number}"), 0, 60)
            outputs = [] if result.failure else result.directory.glob("run-*.out")
            speeds[layout] = sum(float(re.search(metric, out.read_text())[1]) for out in outputs)
            ratio = speeds[layout] / speeds[Layout()]
            print(f"  sweep: {layout} {ratio:.2f} {result.failure or ''}")
    return speeds


def queue(runs=48):
    """With the file of water-6.2."""

    def seconds(*settings):
        start = time.monotonic()
        command = [
            *HPCDEV,
            "run",
            *settings,
            "--log-level=warning",
            "--",
            sys.executable,
            WATER,
            "6.2",
            "600",
            "8000",
        ]
        started = [subprocess.Popen(command, stdout=subprocess.DEVNULL) for _ in range(runs)]
        failed = sum(process.wait() != 0 for process in started)
        print(f"  {' '.join(settings)}: {time.monotonic() - start:.1f} s, {failed} failed")
        return time.monotonic() - start

    print(f"\n{runs} runs of 8,000 steps")
    tuned = seconds("-c", "water-6.2.yaml")
    ratio = seconds("--reserve", "--on-busy=wait") / tuned
    print(f"  tuned, they are {ratio:.2f} times as fast: {'met' if ratio >= 2 else 'MISSED'}")


def mpi():
    job = ["mpirun", "--oversubscribe", "-n", "{ranks}", sys.executable, f"{ROOT}/examples/heat.py"]
    tune("mpi", "--max-per-device=4", "--", *job)


if __name__ == "__main__":
    os.chdir(os.environ.get("TUNE_RESULTS") or tempfile.mkdtemp())
    for name in sys.argv[1:] or [*PROGRAMS, "queue", "mpi"]:
        against_sweep(name) if name in PROGRAMS else {"queue": queue, "mpi": mpi}[name]()
