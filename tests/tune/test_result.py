"""The rows of tune's table."""

from pathlib import Path
from types import SimpleNamespace

import pytest

from hpcdev.tune import result
from hpcdev.tune.search import Layout, Trial
from hpcdev.tune.trials import Result


def test_time_memory_and_power_are_not_those_of_a_first_run_that_fills_caches():
    def trial(count, speed, seconds, watts, memory):
        readings = {"run_seconds": seconds, "gpu_memory": memory, "joules": watts * seconds}
        return Result(Trial(Layout(count), speed, seconds), Path(), **readings)

    results = [trial(1, 10, 16, 150, 9), trial(1, 10, 5, 300, 2), trial(2, 20, 6, 450, 4)]
    trials = [one.trial for one in results]
    tuning = SimpleNamespace(results=results, trials=trials, baseline=Layout(), describe=str)
    rows = result.layouts(tuning)
    assert [(row["run_seconds"], row["memory"]) for row in rows] == [(5, 2), (6, 4)]
    assert [row["energy_ratio"] for row in rows] == pytest.approx([1, 0.75])
