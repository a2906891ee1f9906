"""`check`: every rank tests its GPU, and rank 0 judges the whole."""

import os
from collections import Counter
from contextlib import closing
from dataclasses import astuple
from typing import Any

from hpcdev import log
from hpcdev.binding import Binding, assignment_of, bind_with
from hpcdev.checks import gpu_mpi as gpu_mpi_test
from hpcdev.checks import groups, report, rows, selftest
from hpcdev.checks.findings import Finding, Observed
from hpcdev.checks.groups import Group, OverMpi
from hpcdev.checks.report import Report
from hpcdev.checks.rows import Row
from hpcdev.errors import HpcdevError
from hpcdev.job import abort, launchers, mpi
from hpcdev.settings.resolve import Config
from hpcdev.settings.table import Layer


def check(comm: Any = None, *, strict: bool = False, gpu_mpi: bool = False) -> Report:
    """Test every rank's GPU and judge the job's map. Collective over `comm` (COMM_WORLD).

    It uses the live binding, or binds for its own duration. Rank 0 of `comm` writes the report
    to standard error, and every rank gets it back; it is true if the job passed.
    """
    abort.end_job_on_uncaught_errors()
    job = launchers.tag_log_early()
    bound = try_to_bind(None, {}, comm if job.local_rank is None else None)
    try:
        settings = assignment_of(bound).settings if isinstance(bound, Binding) else None
        job = launchers.detect(os.environ, settings.launcher if settings else None)
        mpi.check_size(job)
        group = groups.of_job(job, settings) if comm is None else OverMpi(comm, job.local_size)
        with closing(group):
            found, _ = examine(group, bound, job, strict, gpu_mpi)
    finally:
        if isinstance(bound, Binding):
            bound.release()
    if group.rank == 0:
        log.sink.emit("info" if found.ok else "error", "hpcdev", found.text)
    return found


def try_to_bind(config: Config, flags: Layer, comm: Any) -> Binding | HpcdevError:
    """A rank that cannot bind is a row of the report."""
    try:
        return bind_with(config, flags, comm)
    except HpcdevError as error:
        return error


def examine(
    group: Group, bound: Binding | HpcdevError, job: launchers.Job, strict: bool, gpu_mpi: bool
) -> tuple[Report, list[Row] | None]:
    """Collective. Only rank 0 gets the rows."""
    row = Row(group.rank, job.host, 0, job.local_rank)
    assignment = assignment_of(bound) if isinstance(bound, Binding) else None
    if assignment:
        row = row._replace(**rows.surroundings(assignment))
    else:
        row = row._replace(error=str(bound))
    # By board, since MIG instances share its link to the host.
    seats = group.gather([row.host, group.node, [row.pci_bus_id or u for u in row.uuids[:1]]])
    node, turn, turns = group.scatter(_take_turns(seats) if seats else None)
    for now in range(turns):
        if now == turn and assignment and assignment.context:
            assignment.context.activate()
            row = row._replace(**selftest.run()._asdict(), **rows.health(assignment))
        group.barrier()
    gathered = group.gather(list(row._replace(node=node)))
    everyone = [rows.revive(fields) for fields in gathered] if gathered else None

    more: list[Observed] = []
    if gpu_mpi and isinstance(group, OverMpi):
        more = gpu_mpi_test.run(group, everyone)
    elif gpu_mpi and everyone:
        more = [("gpu-mpi-untested", "GPU buffers were not sent: there is no MPI job", everyone)]
    built = report.build(everyone, strict, more) if everyone else None
    told = None if built is None else [built.ok, list(map(astuple, built.findings)), built.text]
    ok, findings, text = group.broadcast(told)
    revived = (
        Finding(level, kind, message, remedy, tuple(ranks), tuple(hosts))
        for level, kind, message, remedy, ranks, hosts in findings
    )
    return Report(ok, tuple(revived), text), everyone


def _take_turns(seats: list[Any]) -> list[list[int]]:
    """For each rank: its node's number, its turn on its GPU, and how many turns there are."""
    nodes: dict[tuple[str, int | None], int] = {}
    taken: Counter[tuple[int, str]] = Counter()
    places = []
    for host, node, boards in seats:
        number = nodes.setdefault((host, node), len(nodes))
        places.append([number, taken[number, boards[0]] if boards else 0])
        taken.update((number, board) for board in boards)
    turns = max(taken.values(), default=0)
    return [[*place, turns] for place in places]
