"""`hpcdev check`."""

import os
import sys
from dataclasses import asdict

from hpcdev import log
from hpcdev.binding import Binding
from hpcdev.checks.groups import Group, OverMpi, OverTeam
from hpcdev.checks.job import examine, try_to_bind
from hpcdev.cli import output
from hpcdev.cli.options import Parser
from hpcdev.errors import HpcdevError, SettingsError
from hpcdev.job import abort, launch, launchers, meeting, mpi
from hpcdev.job.launchers import Job
from hpcdev.job.team import Team
from hpcdev.settings.resolve import resolve
from hpcdev.settings.table import Given, Settings

_INTERNAL_FIELDS = ("node", "cores", "pinned", "visible", "spare")


def main(arguments: list[str]) -> int:
    parser = Parser("check")
    parser.add_argument("--strict", action="store_true", help="let warnings fail the verdict too")
    parser.add_argument("--gpu-mpi", action="store_true", help="also send GPU buffers through MPI")
    parser.add_json()
    parser.add_settings()
    options = parser.parse(arguments)
    flags, job = parser.flags(options), launchers.tag_log_early()
    try:
        settings: Settings | None = resolve(job.host, options.config, flags)
    except SettingsError:  # perhaps on this node alone, so it becomes a row
        settings = None
    if settings and "logLevel" not in settings.given:
        flags["logLevel"] = Given("warning", "check's default")  # the map says the rest
    try:
        job = launchers.detect(os.environ, settings.launcher if settings else None)
        asks_mpi = job.local_rank is None and settings and settings.local_rank is None
        bound = try_to_bind(options.config, flags, mpi.world() if asks_mpi else None)
        group = _group(job, settings)  # after binding, as a CUDA-aware MPI needs
        report, rows = examine(group, bound, job, options.strict, options.gpu_mpi)
    except HpcdevError as error:
        log.fatal(str(error))
        abort.end_job(1)
        return 1
    if rows and options.json:
        ranks = [{k: v for k, v in r._asdict().items() if k not in _INTERNAL_FIELDS} for r in rows]
        output.print_json(
            {"ok": report.ok, "findings": list(map(asdict, report.findings)), "ranks": ranks}
        )
    elif rows:
        print(report.text)
    if sys.stdout:
        sys.stdout.flush()
    # The first rank to fail may end the job, so not before the report is out.
    all_read = group.gather(settings is not None)
    status = group.broadcast(all_read and (0 if report.ok else 1 if any(all_read) else 2))
    if isinstance(bound, Binding):
        bound.release()
    return int(status)


def _group(job: Job, settings: Settings | None) -> Group:
    one_node = job.size is not None and job.size == job.local_size
    if job.size == 1 and not mpi.running():
        return OverTeam(Team(0))
    if job.launcher != "torchrun":
        try:
            comm = mpi.world()
        except HpcdevError:
            if not one_node:
                raise
        else:
            mpi.check_size(job)
            return OverMpi(comm, job.local_size)
    if not one_node:
        raise HpcdevError(
            "across nodes, check needs MPI. Start it with mpirun or srun, or run it on each node."
        )
    members, lock_dir = list(range(job.local_size or 1)), settings.lock_dir if settings else None
    name = f"{launch.identity(job)}-check"
    return OverTeam(
        meeting.Meeting(job.known_local_rank(), members, name, lock_dir, 120, awaited=True)
    )
