"""The speed of runs that overlap in part, on the trials of `benchmarks/tune.py` on an H200.

A trial's `together` is from the sweep: the sum of the speeds when a barrier starts all runs' work.
"""

import json

import pytest

from hpcdev.tune import overlap

from rig.cluster import ROOT

TRIALS = {t["trial"]: t for t in json.loads((ROOT / "tests/data/h200-trials.json").read_text())}


def total(trial):
    return overlap.total(trial["speeds"], trial["ends"], trial["busy"], trial["lone"])


@pytest.mark.parametrize("name", TRIALS)
def test_it_is_the_speed_of_runs_that_begin_together(name):
    # The small model leaves the GPU idle, so its runs are no faster while others are absent.
    least = 0.79 if name.startswith("small") else 0.94
    assert least < total(TRIALS[name]).speed / TRIALS[name]["together"] < 1.02


def test_a_loss_is_not_taken_for_a_gain():
    trial, alone = TRIALS["healthy 08-4-runs"], 58.5
    assert total(trial).speed < alone < sum(trial["speeds"])


def test_runs_that_never_meet_are_as_fast_as_one():
    assert overlap.total([9, 9, 9], [0, 4, 8], 9, 3) == (9, pytest.approx(1 / 3))


def test_runs_of_a_fixed_size_work_for_longer_than_a_lone_one():
    """Four that take turns need 40 s for what one does in 10 s, and start within 1 s."""
    found = overlap.total([2.5] * 4, [0, 0.3, 0.6, 1], 41, 10)
    assert found.speed == pytest.approx(10, rel=0.03)


def test_without_readings_one_fast_run_does_not_decide():
    """OpenMM on an H100 without MPS: 1,054 ns/day alone, and 0.69 of that if all overlap."""
    speeds = [44.6, 51.3, 51.1, 45.4, 511.7, 51.3, 44.8, 51.2]
    speeds += [51.6, 47.9, 44.0, 45.8, 50.1, 47.4, 51.0, 44.5]
    assert overlap.total(speeds, range(16), 0, 0).speed / 1054 == pytest.approx(0.69, abs=0.06)


def test_it_is_never_above_the_sum():
    assert overlap.total([1, 8, 9], [0, 0, 0], 5, 5).speed == 18
