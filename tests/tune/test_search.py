"""The search, on curves with noise, plateaus and cliffs."""

import random

import pytest

from hpcdev.tune.search import Layout, Limits, Trial, choose, next_layout


def through(*points):
    """Straight lines through these counts and throughputs, and level after the last."""

    def curve(count):
        for (x0, y0), (x1, y1) in zip([(1, 1), *points], points, strict=False):
            if count <= x1:
                return y0 + (y1 - y0) * (count - x0) / (x1 - x0)
        return points[-1][1]

    return curve


def program(sliced, mps, shared=None):
    return lambda layout: (shared or mps if layout.shares else mps if layout.mps else sliced)(
        layout.per_gpu
    )


# The first four are as measured on an H100.
WATER = program(
    through((2, 0.7), (8, 0.69)),
    through((2, 1.48), (4, 2.02), (8, 2.33), (16, 2.6)),
    through((2, 1.48), (4, 2.12), (8, 2.58), (16, 2.51)),
)
PROGRAMS = {
    "small water": WATER,
    "large water": program(through((4, 0.91)), through((4, 1.65), (16, 1.62)), through((8, 1.8))),
    "small model": program(through((8, 11.1), (16, 14)), through((8, 10.7), (16, 13.8))),
    "large model": program(through((2, 1)), through((2, 1.1), (4, 1.14))),
    "no gain": program(through((2, 0.9)), through((2, 1))),
    "plateau, then a gain": program(through((2, 0.9)), through((2, 1), (8, 2))),
    "peak": program(through((2, 0.8)), through((4, 3), (8, 1.5), (16, 0.5))),
    "peak between two counts": program(through((2, 0.8)), through((6, 3.5), (8, 1.5))),
    "MPS harms": program(through((4, 2)), through((2, 0.5))),
}


def searched(throughput, limits, noise=0, seed=0, seconds=lambda layout: 10):
    chance, trials = random.Random(seed), []
    while layout := next_layout(trials, limits):
        value = throughput(layout)
        trials.append(Trial(layout, value and value * chance.gauss(1, noise), seconds(layout)))
        limits = limits._replace(seconds_left=limits.seconds_left - trials[-1].seconds)
    return trials


def sweep(throughput, most):
    kinds = [(False, False), (True, False), (True, True)]
    return max(throughput(Layout(n, *kind)) or 0 for n in range(1, most + 1) for kind in kinds)


@pytest.mark.parametrize("name", PROGRAMS)
def test_the_choice_is_within_5_percent_of_a_full_sweeps_best(name):
    for seed in range(100):
        trials = searched(PROGRAMS[name], Limits(16), noise=0.005, seed=seed)
        chosen, tried = choose(trials), [trial.layout for trial in trials]
        assert PROGRAMS[name](chosen) >= 0.95 * sweep(PROGRAMS[name], 16), (seed, trials)
        assert len(trials) <= 12 and tried.count(Layout()) >= 2 and tried.count(chosen) >= 2


def test_of_equal_layouts_the_simplest_wins():
    assert choose(searched(PROGRAMS["no gain"], Limits(16))) == Layout(1)
    assert choose(searched(PROGRAMS["small model"], Limits(16))) == Layout(16, mps=False)


def test_noise_alone_seldom_passes_for_a_gain():
    level = program(through((2, 1)), through((2, 1)))
    choices = [choose(searched(level, Limits(16), 0.02, seed)) for seed in range(300)]
    assert choices.count(Layout()) > 255


def test_a_cold_first_trial_is_no_gain_for_the_others():
    cold = iter([0.4])
    trials = searched(lambda layout: next(cold, 1.0), Limits(16))
    assert choose(trials) == Layout()


def test_a_failure_ends_the_search_there():
    trials = searched(lambda layout: WATER(layout) if layout.per_gpu < 7 else None, Limits(48))
    assert max(t.layout.per_gpu for t in trials) == 8 and choose(trials).per_gpu == 6


def test_where_mps_fails_the_count_is_still_tuned():
    trials = searched(lambda layout: None if layout.mps else min(layout.per_gpu, 4), Limits(16))
    assert choose(trials) == Layout(4) and sum(t.layout.mps for t in trials) == 1


@pytest.mark.parametrize("most", [1, 2, 3, 5, 48])
@pytest.mark.parametrize("mps", [(True, False), (False,), (True,)])
def test_it_keeps_to_the_limits(most, mps):
    trials = searched(lambda layout: layout.per_gpu, Limits(most, mps, shares=True in mps))
    assert choose(trials).per_gpu == most and len(trials) <= 12
    assert all(t.layout.per_gpu <= most and t.layout.mps in mps for t in trials)


@pytest.mark.parametrize("limit", [15, 60, 200])
def test_it_keeps_to_the_time(limit):
    def seconds(layout):
        return 10 * layout.per_gpu / WATER(layout)

    trials = searched(WATER, Limits(16, seconds_left=limit), seconds=seconds)
    assert sum(trial.seconds for trial in trials) <= limit
