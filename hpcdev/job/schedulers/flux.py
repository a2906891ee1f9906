"""Flux. What its variables lack is asked with `flux job`, which the node's own broker answers."""

import os
import re
import shlex
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any, ClassVar

from hpcdev import ranges
from hpcdev.errors import HpcdevError
from hpcdev.job.launchers import Environment, Job
from hpcdev.job.schedulers import asking
from hpcdev.job.schedulers.base import Grant, Ids, Scheduler, Signs

_TIME_LIMIT = 2  # seconds for each question
_LOG_DELAY = 0.1  # seconds. Flux 0.88 signals tasks at once, but commits its logs 10 ms later
_UNREADABLE = (ValueError, LookupError, TypeError, AttributeError)  # JSON of another shape
_BASE_58 = "123456789ABCDEFGHJKLMNPQRSTUVWXYZabcdefghijkmnopqrstuvwxyz"
_ID = (  # RFC 19: dotted hex, hex, decimal, or F58
    r"(?:job\.)?((?:[0-9a-fA-F]{4}\.){3}[0-9a-fA-F]{4}|0x[0-9a-fA-F]{1,16}|[0-9]{1,20}"
    rf"|[ƒf][{_BASE_58}]{{1,11}})"
)
_END_REASONS = {
    "timeout": "it reached its time limit",
    "cancel": "it was cancelled",
    "preempt": "it was preempted",
    "node-failure": "one of its nodes failed",
}


class Flux(Scheduler):
    name, title = "flux", "Flux"
    job_variables = "FLUX_JOB_ID FLUX_ENCLOSING_ID FLUX_TASK_LOCAL_ID"
    advice: ClassVar = {
        "gpus": "flux run --gpus-per-node=N or --exclusive",
        "cores": "--cores-per-task",
        "model": "--requires",
        "avoid": "--requires=-host:HOST",
        "peers": "no -o gpu-affinity=per-task, and -o mpibind=off",
        "interface": "flux run -o pmi=",
        "id": "`flux job id` turns an id in words or emoji into a number",
    }

    def _exclusion(self, hosts: Sequence[str]) -> str:
        return shlex.quote(f"--requires=-host:{ranges.host_list(hosts)}")

    def granted_gpus(self, env: Environment) -> int | None:
        """Count them in the resource set (Flux's RFC 20) of the outermost job."""
        for flux, job in _jobs_to_ask_about(env)[:1]:
            text = asking.answer([*flux, "job", "info", job, "R"], env, _TIME_LIMIT)
            with suppress(*_UNREADABLE):
                gpus = sum(
                    len(ranges.parse(nodes["rank"])) * len(ranges.parse(nodes["children"]["gpu"]))
                    for nodes in _from_json(text)["execution"]["R_lite"]
                    if "gpu" in nodes["children"]
                )
                return gpus or None
        return None

    def grant(self, env: Environment, job: Job, may_ask: bool) -> Grant | None:
        """Read it in the resource set of the `flux run`. No variable has it, but for the mask."""
        if not (may_ask and env.get("FLUX_JOB_ID") and asking.on_first_nodes(env)):
            return None

        def ask(*words: str) -> str:
            return asking.ask(["flux", *words], env, _TIME_LIMIT, env.get("FLUX_JOB_TMPDIR"))

        with suppress(HpcdevError, *_UNREADABLE):
            sets = _from_json(ask("job", "info", env["FLUX_JOB_ID"], "R"))["execution"]["R_lite"]
            if len(sets) > 1:  # the nodes differ
                broker = int(ask("getattr", "rank"))
                sets = [nodes for nodes in sets if broker in ranges.parse(nodes["rank"])]
            return Grant(frozenset(ranges.parse(sets[0]["children"]["gpu"])), "flux job info")
        return None

    def missing_mask(self, env: Environment) -> str | None:
        if not (env.get("FLUX_JOB_ID") and asking.on_first_nodes(env)):
            return None
        return (
            "no mask is set, as under -o gpu-affinity=off, and Flux names no GPU of this job. So "
            "the grant is unknown, and these may be other jobs' GPUs. Ask for GPUs"
            f"{self.hint('gpus')}, or set the mask."
        )

    def end_reason(self, env: Environment) -> str | None:
        """Look for a fatal exception in the event logs (RFC 21).

        The batch job's comes first: if it is cancelled, its tasks die before their own log says so.
        At a time limit, too, tasks may die before the log has it, so the expiry is looked at last.
        """
        jobs, now = _jobs_to_ask_about(env), time.time()
        time.sleep(_LOG_DELAY)
        for flux, job in jobs:
            log = asking.answer([*flux, "job", "eventlog", "--format=json", job], env, _TIME_LIMIT)
            for line in log.splitlines():
                with suppress(*_UNREADABLE):
                    event = _from_json(line)
                    if event["name"] == "exception" and event["context"]["severity"] == 0:
                        kind, note = event["context"]["type"], event["context"].get("note")
                        return _END_REASONS.get(kind, f"Flux ended it: {(note or kind)[:200]}")
        for flux, job in jobs[-1:]:  # a `flux run` expires no later than its batch job
            text = asking.answer([*flux, "job", "info", job, "R"], env, _TIME_LIMIT)
            with suppress(*_UNREADABLE):
                if 0 < _from_json(text)["execution"]["expiration"] <= now:
                    return _END_REASONS["timeout"]
        return None

    def first_host(self, env: Environment, job: Job) -> str | None:
        command = ["flux", "getattr", "hostlist"]
        if job.launcher == "flux":
            command = ["flux", "jobs", "-no", "{nodelist}", env.get("FLUX_JOB_ID", "")]
        with suppress(HpcdevError):
            return ranges.first_host(asking.ask(command, env, 30, env.get("FLUX_JOB_TMPDIR")))
        return None

    def ids(self, env: Environment) -> Ids:
        """Inside a batch job, each `flux run` is a job of its own, which counts as a step."""
        outer, own = env.get("FLUX_ENCLOSING_ID"), env.get("FLUX_JOB_ID")
        return Ids(outer or own, own if outer else None, None, env.get("FLUX_JOB_CC"))

    def job_names(self, env: Environment) -> Iterator[str]:
        """Without --job-name, a batch job has its script's path for a name, or else "batch"."""
        for flux, job in _jobs_to_ask_about(env):
            text = asking.answer([*flux, "job", "info", job, "jobspec"], env, _TIME_LIMIT)
            with suppress(*_UNREADABLE):
                name = _from_json(text)["attributes"]["system"]["job"]["name"]
                if name != "batch":
                    yield os.path.basename(name) if name.startswith(("/", "./")) else name

    def is_spelling(self, typed: str, recorded: str) -> bool:
        numbers = id_numbers(typed)
        return bool(numbers) and numbers == id_numbers(recorded)

    def local_size(self, env: Environment, job: Job, seconds: float) -> int | None:
        """Count it in the task map, which Flux gives once all of the job's tasks have started."""
        if job.launcher != "flux" or job.rank is None or not env.get("FLUX_JOB_ID"):
            return None
        if env.get("FLUX_JOB_NNODES") == str(job.size):  # every node has at least one task
            return 1
        command = ["flux", "job", "taskmap", env["FLUX_JOB_ID"]]
        return tasks_beside(job.rank, asking.ask(command, env, seconds, env.get("FLUX_JOB_TMPDIR")))

    def signs(self, env: Environment, job: Job, visible: int, may_ask: bool = False) -> Signs:
        """Several GPUs may be the task's own or its node's. Ask if it has no peers to compare."""
        if job.launcher != "flux":
            return Signs()
        bound = visible == 1
        if may_ask and visible > 1 and job.local_size in (None, 1):
            try:
                bound = _binds_gpus_per_task(env)
            except HpcdevError as error:
                doubt = (
                    f"Flux did not tell whether each task has GPUs of its own: {error}. So each "
                    "takes one. If they have their own, set localSize or devicesPerRank."
                )
                return Signs(warnings=(doubt,) if job.rank == 0 and not job.local_size else ())
        return Signs("flux" if bound else None)


def id_numbers(text: str) -> list[int]:
    """Return the numbers that ID or ID.STEP stands for. There are none for words and emoji."""
    match = re.fullmatch(rf"{_ID}(?:\.{_ID})?", text.strip())
    return [_id_number(part) for part in match.groups() if part] if match else []


def _id_number(text: str) -> int:
    if "." in text or text.startswith("0x"):
        return int(text.replace(".", ""), 16)
    if text.isdigit():
        return int(text)
    return sum(_BASE_58.index(digit) * 58**place for place, digit in enumerate(text[:0:-1]))


def tasks_beside(rank: int, task_map: str) -> int:
    """Return how many tasks a task map (RFC 34) puts on this rank's node, itself included.

    The map is not expanded, since a job can have very many tasks.
    """
    with suppress(*_UNREADABLE):
        blocks, remaining = _from_json(task_map), rank
        for first, nodes, each, repeats in blocks:
            if remaining < nodes * each * repeats:
                node = first + remaining % (nodes * each) // each
                return int(sum(e * r for start, n, e, r in blocks if start <= node < start + n))
            remaining -= nodes * each * repeats
    raise HpcdevError(f"the task map {task_map[:80]!r} has no rank {rank}")


def _binds_gpus_per_task(env: Environment) -> bool:
    """Ask whether the job has `-o gpu-affinity=per-task`. Unlike the task map, it comes at once."""
    command = ["flux", "job", "info", env.get("FLUX_JOB_ID", ""), "jobspec"]
    jobspec = asking.ask(command, env, _TIME_LIMIT, env.get("FLUX_JOB_TMPDIR"))
    with suppress(*_UNREADABLE):
        options = _from_json(jobspec)["attributes"]["system"]["shell"]["options"]
        return bool(options["gpu-affinity"] == "per-task")
    return False


def _jobs_to_ask_about(env: Environment) -> list[tuple[list[str], str]]:
    """Return the command and the id for the batch job, and then for the `flux run` in it."""
    jobs = [
        (["flux", "--parent"], env.get("FLUX_ENCLOSING_ID")),
        (["flux"], env.get("FLUX_JOB_ID")),
    ]
    return [(flux, job) for flux, job in jobs if job] if asking.on_first_nodes(env) else []


def _from_json(text: str) -> Any:
    import json  # slow to import, and only ranks under Flux need it

    return json.loads(text)
