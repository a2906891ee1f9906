"""Many short reserving jobs on four simulated GPUs, some of them killed at random moments.

    PYTHONPATH=tests python -m rig.stress [JOBS [AT_ONCE [SEED]]]

The GPUs are in the default compute mode, so only hpcdev keeps the jobs apart. The judge is what
the programs say: which GPU they had, and when.
"""

import json
import os
import random
import signal
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import combinations
from pathlib import Path

from rig import build
from rig.cluster import HPCDEV, RUN, Cluster, until
from rig.mpi import Mpich


def _descendants(pid):
    with suppress(OSError):
        children = map(int, Path(f"/proc/{pid}/task/{pid}/children").read_text().split())
        return [pid, *(below for child in children for below in _descendants(child))]
    return []


def _job(cluster, ranks, seconds, kill_after):
    """(GPU, start, end) for each stay that the job is known to have had."""
    wrapper = [*RUN, "--reserve", "--on-busy=wait", "program", 0, int(1000 * seconds)]
    process = cluster.start(*Mpich().command(ranks), *wrapper)
    killed_at = float("inf")
    if kill_after is not None:
        time.sleep(kill_after)
        killed_at = time.time()
        # Hydra gives each rank a process group of its own. Half of the time, only one dies.
        family = _descendants(process.pid) if process.poll() is None else []
        for pid in family if int(kill_after * 1000) % 2 or len(family) < 3 else family[-1:]:
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
    result = process.finish(limit=600)
    if kill_after is None:
        assert result.status == 0 and len(set(result.gpus)) == ranks, result
    return [(r["on"], r["time"], min(r["time"] + seconds, killed_at)) for r in result.reports]


def stress(cluster, jobs, at_once, seed):
    """Returns the number of stays that were compared."""
    numbers = random.Random(seed)
    doomed = set(numbers.sample(range(jobs), jobs // 10))
    plans = [
        (numbers.randint(1, 3), numbers.uniform(0.1, 0.4), numbers.uniform(0, at_once / 5))
        for _ in range(jobs)
    ]
    with ThreadPoolExecutor(at_once) as pool:
        futures = [
            pool.submit(_job, cluster, ranks, seconds, moment if number in doomed else None)
            for number, (ranks, seconds, moment) in enumerate(plans)
        ]
    stays = [stay for future in futures for stay in future.result()]
    for (gpu, start, end), (other, its_start, its_end) in combinations(stays, 2):
        assert gpu != other or max(start, its_start) >= min(end, its_end), f"two jobs on {gpu}"

    def all_free():
        devices = json.loads(cluster.run(*HPCDEV, "devices", "--json").out)["devices"]
        return not any(device["holders"] for device in devices)

    until(all_free)
    return len(stays)


def main(jobs=200, at_once=16, seed=0):
    with tempfile.TemporaryDirectory() as path:
        cluster = Cluster(Path(path, "cluster"), build.build(Path(path, "built")))
        start = time.monotonic()
        try:
            stays = stress(cluster, jobs, at_once, seed)
        finally:
            cluster.close()
    print(
        f"{jobs} jobs, {jobs // 10} of them killed, {stays} stays on a GPU, "
        f"{time.monotonic() - start:.0f} s: no overlap, no hold left, every survivor finished"
    )


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
