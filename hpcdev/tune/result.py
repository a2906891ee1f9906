"""What a tuning found: a table, a parameter file, and the commands that use that file."""

from pathlib import Path
from typing import Any

from hpcdev import tables
from hpcdev.jobscript.writing import for_bash
from hpcdev.report import wording
from hpcdev.tune import copies, search
from hpcdev.tune.tuning import Tuning

_BAR = 24


def layouts(tuning: Tuning) -> list[dict[str, Any]]:
    """A row for each layout that was tried. Its keys are those of the JSON, and so a promise."""
    scores, chosen = search.scores(tuning.trials), search.choose(tuning.trials)
    rows: dict[search.Layout, dict[str, Any]] = {}
    for layout in sorted({trial.layout for trial in tuning.trials}):
        own = [result for result in tuning.results if result.trial.layout == layout]
        score = scores.get(layout)
        # The first trial may have had caches to fill: it took OpenMM 16 s, and the second 5 s.
        last = own[-1]
        watts = last.joules and last.joules / last.trial.seconds
        rows[layout] = {
            "layout": tuning.describe(layout),
            "per_device": layout.per_gpu,
            "mps": layout.mps,
            "sm_percent": layout.percent,
            "chosen": layout == chosen,
            "trials": len(own),
            "failure": next((result.failure for result in own if result.failure), None),
            "throughput": score and score.throughput,
            "ratio": score and score.throughput / scores[tuning.baseline].throughput,
            "spread": score.spread if score and score.trials > 1 else None,
            "run_seconds": score and last.run_seconds,
            "memory": score and last.gpu_memory,
            # Power over throughput is the energy for a unit of work.
            "energy_ratio": score and watts and watts / score.throughput,
        }
    unit = rows[tuning.baseline]["energy_ratio"]
    return [
        row | {"energy_ratio": row["energy_ratio"] / unit if unit and row["energy_ratio"] else None}
        for row in rows.values()
    ]


def table(rows: list[dict[str, Any]], block: str) -> list[str]:
    top = max(row["ratio"] or 0 for row in rows)

    def cells(row: dict[str, Any]) -> list[object]:
        if row["failure"]:
            return [row["layout"], "failed", None, None, None, None, ""]
        spread = "" if row["spread"] is None else f" +-{row['spread']:.0%}"
        return [
            row["layout"],
            block * max(round(_BAR * row["ratio"] / top), 1),
            f"{row['ratio']:.2f}{spread}",
            wording.duration(row["run_seconds"]),
            None if row["memory"] is None else wording.gib(row["memory"]),
            row["energy_ratio"] and f"{row['energy_ratio']:.2f}",
            "<- best" if row["chosen"] else "",
        ]

    header = ("on each GPU", "throughput", "ratio", "one run", "GiB", "energy", "")
    return tables.lines(header, map(cells, rows))


def conclusion(tuning: Tuning) -> str:
    scores, chosen = search.scores(tuning.trials), search.choose(tuning.trials)
    what = "rank" if tuning.task.is_one_job else "run"
    if all(trial.layout == tuning.baseline for trial in tuning.trials):
        return f"Only one {what} on a GPU was tried."
    if chosen == tuning.baseline:
        return f"One {what} on a GPU is best: no other layout that was tried gained clearly."
    ratio = scores[chosen].throughput / scores[tuning.baseline].throughput
    once = " It was tried only once." if scores[chosen].trials < 2 else ""
    return f"Best: {tuning.describe(chosen)}, with {ratio:.2f} times the throughput of one.{once}"


def parameter_file(tuning: Tuning) -> str:
    chosen, mps = search.choose(tuning.trials), tuning.bench.mps
    lines = [f"# From `hpcdev tune`. {conclusion(tuning)}", "hpcdev:"]
    if tuning.task.is_one_job:
        lines.insert(1, f"# Start {chosen.per_gpu} for each GPU.")
    else:
        lines += [f"  runsPerDevice: {chosen.per_gpu}", "  reserve: true"]
        lines += ["  onBusy: wait", "  waitTimeout: 7d"]
    lines.append(f"  mps: {str(chosen.mps).lower()}")
    if mps and chosen.percent:
        lines += ["  env:", f'    {mps.LIMIT_VARIABLES[0]}: "{chosen.percent}"']
    return "".join(f"{line}\n" for line in lines)


def commands(tuning: Tuning, file: Path) -> dict[str, str]:
    """The shell commands that use the file, by their purpose. It writes the farm's script."""
    task, path = tuning.task, for_bash(str(file.absolute()))
    if task.is_one_job:
        ranks = search.choose(tuning.trials).per_gpu * len(tuning.bench.gpus)
        words = [word.replace(copies.RUN, "0") for word in task.with_ranks(ranks)]
        return {"job": f"HPCDEV_CONFIG={path} {' '.join(map(for_bash, words))}"}

    def numbered(variable: str) -> str:
        """The command, with this shell variable in the place of {run}."""
        words = []
        for word in task.command:
            parts = (for_bash(part) if part else "" for part in word.split(copies.RUN))
            words.append(f'"${variable}"'.join(parts) or "''")
        return " ".join(words)

    script = tuning.directory / "task.sh"
    script.write_text(f"#!/bin/bash\nexec {numbered('1')}\n")
    script.chmod(0o755)
    farm = f"sbatch task-farm.sbatch {for_bash(str(script.absolute()))} $(seq 100)"
    return {
        "loop": f"for run in $(seq 100); do hpcdev run -c {path} -- {numbered('run')} & done; wait",
        "farm": f"HPCDEV_CONFIG={path} {farm}",
    }
