"""Add up the speeds that runs report, allowing for runs that did not work at the same time.

Runs that are launched together begin their work at different moments, and each is faster while
others are absent. On an H200, four short runs that lose 8% by sharing reported a gain of 13%.
"""

import statistics
from collections.abc import Sequence
from typing import NamedTuple

_MOMENTS = 100  # of a run's work, at which the other runs are counted


class Total(NamedTuple):
    speed: float
    overlap: float  # the part of the runs that worked at the same time


def total(
    speeds: Sequence[float], ends: Sequence[float], busy_seconds: float, lone_seconds: float
) -> Total:
    """Each run's speed times the number at work meanwhile: the median of that, at most the sum.

    `ends` is when each run reported its speed. `busy_seconds` is how long kernels ran in all, and
    `lone_seconds` how long a lone run works, with its pauses. Both are 0 if the GPU does not tell.
    """
    counts = [float(len(ends))] * len(ends)
    if lone_seconds:
        # The first run to end has worked this long. Nothing shows when each of the others began,
        # so they are taken to have worked as long.
        seconds = max(busy_seconds - (max(ends) - min(ends)), lone_seconds)
        counts = [_runs_at_work(end, ends, seconds) for end in ends]
    products = [speed * count for speed, count in zip(speeds, counts, strict=True)]
    speed = min(statistics.median(products), sum(speeds))
    return Total(speed, statistics.median(counts) / len(speeds))


def _runs_at_work(end: float, ends: Sequence[float], seconds: float) -> float:
    """During the run that has this end. The mean is harmonic, as each of n has 1/n of the GPU."""
    moments = (end - seconds * (number + 0.5) / _MOMENTS for number in range(_MOMENTS))
    counts = [sum(other - seconds < moment < other for other in ends) for moment in moments]
    return statistics.harmonic_mean(counts)
