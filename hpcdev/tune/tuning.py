"""Run trials until the search is over, the time is up, or the user interrupts."""

import os
import re
import time
from pathlib import Path

from hpcdev import messages
from hpcdev.errors import HpcdevError
from hpcdev.ranges import counted
from hpcdev.report import wording
from hpcdev.tune import copies, files, search, trials
from hpcdev.tune.bench import Bench
from hpcdev.tune.search import Layout, Limits, Trial
from hpcdev.tune.trials import Result, Task

_USABLE_MEMORY = 0.95
_MUCH_START_UP = 50  # percent of a trial
_LITTLE_OVERLAP = 0.8


class Tuning:
    """Its results and notes are whole after each trial, so an interruption loses only one."""

    def __init__(self, task: Task, bench: Bench, directory: Path, most: int | None) -> None:
        self.task, self.bench, self.directory = task, bench, directory
        self.results: list[Result] = []
        self._notes: list[str] = []
        self._changed: set[str] = set()  # the files that the first trial changed
        self._limits = self._first_limits(most or bench.cores)
        self._limit_by_cores = None if most else bench.cores

    @property
    def trials(self) -> list[Trial]:
        return [result.trial for result in self.results]

    @property
    def baseline(self) -> Layout:
        return self._limits.baseline

    def describe(self, layout: Layout) -> str:
        """`4 runs, MPS, 50% of the SMs`."""
        what = "rank" if self.task.is_one_job else "run"
        parts = [f"{layout.per_gpu} {what}{'s' if layout.per_gpu > 1 else ''}"]
        parts += ["MPS"] if layout.mps else []
        parts += [f"{layout.percent}% of the SMs"] if layout.shares else []
        return ", ".join(parts)

    def run(self, seconds: float) -> None:
        """Raises if the baseline fails, since then the command itself is at fault."""
        deadline = time.monotonic() + seconds
        while True:
            left = deadline - time.monotonic()
            layout = search.next_layout(self.trials, self._limits._replace(seconds_left=left))
            if layout is None:
                break
            self._try(layout, left)
        if search.next_layout(self.trials, self._limits):
            self._notes.append("--time-limit ended the search early")

    def notes(self) -> list[str]:
        """What the reader should know before trusting the result."""
        notes = list(self._notes)
        for result in self.results:
            notes += result.remarks
            if result.failure:
                last = f": {result.output.splitlines()[-1][:300]}" if result.output else ""
                notes.append(
                    f"{self.describe(result.trial.layout)}: {result.failure}{last} "
                    f"(see {result.directory})"
                )
        if search.choose(self.trials).per_gpu == self._limit_by_cores:
            notes.append(
                f"a GPU has {counted(self.bench.cores, 'core')} here, so no higher count was "
                "tried. Ask for more cores, or raise --max-per-device"
            )
        share = min(r.start_up_share for r in self.results if r.trial.layout == self.baseline)
        if share > _MUCH_START_UP:
            notes.append(
                f"start-up took {share:.0f}% of a lone run, so the result says little about longer "
                "runs. Tune with a longer one"
            )
        apart = sorted({r.trial.layout for r in self.results if r.overlap < _LITTLE_OVERLAP})
        if apart:
            notes.append(
                f"under {_LITTLE_OVERLAP:.0%} of the runs worked at the same time, which may "
                f"understate the throughput of: {'; '.join(map(self.describe, apart))}. Tune with "
                "longer runs of one length"
            )
        return list(dict.fromkeys(notes))

    def _first_limits(self, most: int) -> Limits:
        mps = self.bench.mps
        if mps is None:
            self._notes.append(f"{self.bench.why_no_mps}, so only the count was tuned")
            return Limits(most, (False,), shares=False)
        limits = Limits(min(most, mps.most_clients()))
        if mps.running():
            self._notes.append("an MPS server runs here already, so every layout is under it")
            limits = limits._replace(mps=(True,))
        if os.environ.get(share := mps.LIMIT_VARIABLES[0]):
            self._notes.append(f"{share} is set, so the share of the SMs was not tuned")
            limits = limits._replace(shares=False)
        return limits

    def _try(self, layout: Layout, seconds_left: float) -> None:
        number, limit = len(self.results) + 1, seconds_left
        progress = f"hpcdev tune: trial {number}: {self.describe(layout)}"
        if self.results:
            # Even runs that take turns are done by then, so it has hung.
            limit = min(limit, 10 + 3 * layout.per_gpu * max(t.seconds for t in self.trials[:2]))
            expected = (search.MOST_TRIALS - number + 1) * search.duration(layout, self.trials)
            progress += f"; roughly {wording.duration(min(seconds_left, expected))} left"
        messages.write_stderr(f"{progress}\n")
        name = re.sub(r"\W+", "-", f"{number:02} {self.describe(layout)}".replace(" of the", ""))
        watches_files = number <= 2 and not self.task.is_one_job and self._limits.most > 1
        before = files.snapshot(self.directory) if watches_files else {}
        # The repeated baseline is another copy, which shows what files all copies have in common.
        first = 1 if number == 2 and layout == self.baseline else 0
        # The shortest of the lone runs, as a start-up may have kernels of its own.
        lone = min(
            (r.work_seconds for r in self.results if r.trial.layout == self.baseline), default=0
        )
        result = trials.run(
            self.task, self.bench, layout, self.directory / name, first, limit, lone
        )
        is_out_of_time = result.is_late and limit == seconds_left
        if is_out_of_time and self.results:  # which says nothing against the layout
            self._notes.append(f"{self.describe(layout)}: the time was up before it had ended")
            return
        if result.failure and layout == self.baseline:
            advice = " Tune a shorter run, or raise --time-limit." if is_out_of_time else ""
            output = f"Its output ends:\n{result.output}" if result.output else "It wrote nothing."
            raise HpcdevError(
                f"trial {number} failed: {result.failure}.{advice} See {result.directory}. {output}"
            )
        if watches_files:
            changed = files.changed(before, files.snapshot(self.directory), progress)
            is_numbered = any(copies.RUN in word for word in self.task.command)
            files.refuse(changed & self._changed if is_numbered else changed)
            self._changed = changed
        self.results.append(result)
        if number == 1:
            self._keep_within_memory(result)

    def _keep_within_memory(self, first: Result) -> None:
        bench = self.bench
        sizes = [
            _USABLE_MEMORY * g.memory - bench.memory_in_use.get(g.key, 0)
            for g in bench.gpus
            if g.memory
        ]
        available = re.search(r"MemAvailable: *([0-9]+)", Path("/proc/meminfo").read_text())
        for what, room, needed in (
            ("GPU's", min(sizes, default=None), first.gpu_memory),
            ("host's", available and 1024 * int(available[1]), first.host_memory),
        ):
            if room and needed and room // needed < self._limits.most:
                self._limits = self._limits._replace(most=max(int(room // needed), 1))
                self._notes.append(
                    f"the first trial took {wording.gib(needed)} GiB of the {what} memory, so at "
                    f"most {self._limits.most} on a GPU were tried"
                )
