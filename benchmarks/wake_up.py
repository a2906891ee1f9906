"""How soon a waiting job starts after its GPU comes free, on the simulated driver.

PYTHONPATH=tests python benchmarks/wake_up.py
"""

import random
import tempfile
import time
from pathlib import Path

from rig import build
from rig.cluster import RUN, Cluster
from rig.gpus import EXCLUSIVE_H100, H100

QUEUED = [*RUN, "--reserve", "--on-busy=wait", "program", 0, -1]


def delay(cluster, foreign):
    holder = cluster.occupy(0) if foreign else cluster.start(*QUEUED)
    if not foreign:
        holder.report()
    waiter = cluster.start(*QUEUED)
    waiter.await_log("waiting")
    time.sleep(random.random())
    holder.finish()
    freed = time.time()
    started = waiter.report()["time"]
    waiter.finish()
    return started - freed


with tempfile.TemporaryDirectory() as path:
    cluster = Cluster(Path(path, "cluster"), build.build(Path(path, "built")))
    try:
        for held_by, model in {"a reservation": H100, "exclusive mode": EXCLUSIVE_H100}.items():
            cluster.node([model])
            worst = max(delay(cluster, model is EXCLUSIVE_H100) for _ in range(10))
            print(f"held by {held_by}: at worst {worst:.2f} s in 10 tries  target 1 s")
    finally:
        cluster.close()
