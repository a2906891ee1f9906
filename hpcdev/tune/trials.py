"""Run the user's command once in a layout, under watch, and measure it."""

import json
import math
import os
import re
import statistics
import subprocess
import sys
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from hpcdev import report
from hpcdev.errors import SettingsError
from hpcdev.job import handover
from hpcdev.report import JobReport, account
from hpcdev.tune import cleanup, copies, files, overlap
from hpcdev.tune.bench import Bench
from hpcdev.tune.search import Layout, Trial
from hpcdev.watch.record import MIB

RANKS = "{ranks}"

_LAST_BYTES = 2**22  # of an output, in which the metric is looked for
_LINES_SHOWN = 15


class Task(NamedTuple):
    """What to run, and how to measure it."""

    command: list[str]
    metric: re.Pattern[str] | None  # None measures runs per second
    lower_is_better: bool

    @property
    def is_one_job(self) -> bool:
        """Whether the layout is of one job's ranks, rather than of independent runs."""
        return any(RANKS in word for word in self.command)

    def with_ranks(self, ranks: int) -> list[str]:
        return [word.replace(RANKS, str(ranks)) for word in self.command]


class Result(NamedTuple):
    trial: Trial
    directory: Path  # with the outputs and the record
    failure: str | None = None
    output: str = ""  # the last lines of a run that failed
    is_late: bool = False  # it failed by not ending in time
    run_seconds: float = 0
    gpu_memory: int | None = None  # that the trial added on its fullest GPU
    host_memory: int | None = None
    joules: float | None = None
    start_up_share: float = 0  # in percent
    work_seconds: float = 0  # from the GPU's first work to the last output; 0 if unknown
    overlap: float = 1  # see `overlap.Total`
    remarks: tuple[str, ...] = ()


class _Failed(Exception):
    """The cause, and the file with the output that shows it."""


def run(
    task: Task,
    bench: Bench,
    layout: Layout,
    directory: Path,
    first: int,
    limit: float,
    lone_seconds: float = 0,
) -> Result:
    """`first` is the first copy's number. After `limit` seconds the trial is ended, as failed.

    `lone_seconds` is the `work_seconds` of one run alone, once a trial has shown it.
    """
    directory.mkdir(parents=True)
    numbers = range(first, first + (1 if task.is_one_job else layout.per_gpu))
    if task.is_one_job:
        words = task.with_ranks(layout.per_gpu * len(bench.gpus))
        wrapper = []
    else:
        words, wrapper = task.command, [sys.executable, "-m", "hpcdev", "run", "--"]
    runner = [sys.executable, "-m", copies.__name__, str(directory), str(first), str(len(numbers))]
    log, mark, start = directory / "hpcdev.log", os.urandom(8).hex(), time.monotonic()
    with log.open("w") as output:
        process = subprocess.Popen(
            [*wrapper, *runner, *words],
            env=_environment(bench, layout, directory) | {handover.TRIAL: mark},
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            start_new_session=True,  # so that Ctrl-C reaches only tune, which ends it in order
        )
    try:
        with suppress(subprocess.TimeoutExpired):
            process.wait(limit)
        is_late = process.poll() is None
        cleanup.end_trial(mark, process.pid, bench.mps)
    except BaseException:  # an interruption, which may also come while the trial is being ended
        cleanup.end_trial(mark, process.pid, bench.mps)
        raise
    process.wait()
    seconds = time.monotonic() - start
    paths = [copies.output_path(directory, number) for number in numbers]
    try:
        if is_late:
            raise _Failed(f"it had not ended after {max(limit, 0):.0f} s", paths[0])
        if process.returncode:
            raise _Failed(f"it did not start (status {process.returncode})", log)
        times = _times(directory, paths)
        speeds = _speeds(task, paths)
        job = _watched(task, bench, layout, directory, paths[0])
    except _Failed as failed:
        cause, path = failed.args
        lines = files.tail(path, _LAST_BYTES).splitlines()[-_LINES_SHOWN:]
        return Result(Trial(layout, None, seconds), directory, cause, "\n".join(lines), is_late)
    trial = Trial(layout, len(times) / max(times), seconds)
    result = Result(trial, directory, run_seconds=statistics.mean(times))
    if speeds:
        result = _with_speeds(result, speeds, paths, job, lone_seconds)
    return _with_readings(result, job, bench) if job else result


def _environment(bench: Bench, layout: Layout, directory: Path) -> dict[str, str]:
    """With the layout, which so overrides any parameter file. See also `steps/trial.py`."""
    variables = {
        "HPCDEV_MPS": str(layout.mps),
        "HPCDEV_MPS_FENCE": "false",
        "HPCDEV_RESERVE": "false",
        "HPCDEV_RUNS_PER_DEVICE": "1",
        "HPCDEV_LOG_DIR": "none",  # or the user's logs would pass for files that all copies write
        "HPCDEV_WATCH_DIR": str(directory.absolute() / "watch"),
        "HPCDEV_WATCH_INTERVAL": "0.25",
    }
    if bench.mps and layout.percent:
        names = (
            prefix + bench.mps.LIMIT_VARIABLES[0] for prefix in ("", *handover.CONTAINER_PREFIXES)
        )
        variables |= dict.fromkeys(names, str(layout.percent))
    return {**os.environ, **bench.variables, **variables}


def _times(directory: Path, paths: list[Path]) -> list[float]:
    endings = json.loads((directory / copies.ENDINGS).read_text())
    for path, (status, _) in zip(paths, endings, strict=True):
        if status:
            how = f"status {status}" if status > 0 else f"signal {-status}"
            raise _Failed(f"the command ended with {how}", path)
    return [seconds for _, seconds in endings]


def _speeds(task: Task, paths: list[Path]) -> list[float]:
    """What each run reports, or nothing if there is no metric."""
    if task.metric is None:
        return []
    speeds = []
    for path in paths:
        matches = task.metric.finditer(files.tail(path, _LAST_BYTES))
        found = [match[1 if match.re.groups else 0] for match in matches]
        if not found:
            raise _Failed(f"--metric {task.metric.pattern!r} matches nothing in its output", path)
        try:
            value = float(re.sub("[dD]", "e", found[-1] or ""))  # Fortran writes 1.5D+02
        except ValueError:
            value = math.nan
        if not 0 < value < math.inf:
            cause = f"--metric gives {found[-1]!r}, which is no number above 0. Put ( ) around one"
            raise _Failed(cause, path)
        speeds.append(1 / value if task.lower_is_better else value)
    return speeds


def _with_speeds(
    result: Result,
    speeds: list[float],
    paths: list[Path],
    found: JobReport | None,
    lone_seconds: float,
) -> Result:
    """The result with the runs' reported speeds as its throughput, in place of runs a second."""
    # A run's last output marks the end of its work better than its exit, which on an H200 came
    # up to 3 s later, since the driver tears down one context at a time.
    ends = [path.stat().st_mtime for path in paths]
    busy_seconds = work_seconds = 0.0
    if found and (used := [gpu.phases for gpu in found.job.gpus if gpu.phases.work]):
        first_work = found.job.start + min(phases.start_up.seconds for phases in used)
        busy_seconds = max(phases.work for phases in used)
        work_seconds = max(max(ends) - first_work, 0)
    total = overlap.total(speeds, ends, busy_seconds, lone_seconds)
    trial = result.trial._replace(throughput=total.speed)
    return result._replace(trial=trial, work_seconds=work_seconds, overlap=total.overlap)


def _watched(
    task: Task, bench: Bench, layout: Layout, directory: Path, output: Path
) -> JobReport | None:
    """The trial's report. For a job, it must show the layout's ranks on each GPU."""
    try:
        found = report.build(str(directory / "watch"), None, time.time())
    except SettingsError:
        found = None
    if task.is_one_job:
        if found is None:
            cause = "no rank came through hpcdev, or has a --watch-dir of its own"
            raise _Failed(f"{cause}. Write: mpiexec -n {RANKS} hpcdev run -- PROGRAM", output)
        counts = Counter({gpu.key: len(gpu.rank_numbers) for gpu in found.job.gpus})
        if any(counts[gpu.key] != layout.per_gpu for gpu in bench.gpus):
            had = ", ".join(str(counts[gpu.key]) for gpu in bench.gpus)
            cause = f"the GPUs had {had} ranks, not {layout.per_gpu} each"
            raise _Failed(
                f"{cause}: the command's own settings or launcher choose otherwise", output
            )
    return found


def _with_readings(result: Result, found: JobReport, bench: Bench) -> Result:
    job = found.job
    added = [
        max(gpu.peak_memory - bench.memory_in_use.get(gpu.key, 0), 0)
        for gpu in job.gpus
        if gpu.peak_memory is not None
    ]
    remarks = [
        f"another process ({first.name or f'pid {pid}'}) was on the GPU during a trial"
        for gpu in job.gpus
        for pid, first in list(gpu.intruders.items())[:1]
    ]
    if not any(gpu.had_job_process or gpu.had_unknown_process for gpu in job.gpus):
        remarks.append("in a trial, no process of the command was seen on the GPU")
    return result._replace(
        gpu_memory=max(added, default=None),
        host_memory=round(MIB * sum(rank.peak_mib or 0 for rank in job.ranks)),
        joules=job.joules,
        start_up_share=account.share(found.account, found.account["start_up"]),
        remarks=tuple(remarks),
    )
