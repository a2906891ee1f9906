"""The job's map and verdict. Nodes that look alike fold into one entry."""

import re
import statistics
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from operator import attrgetter

from hpcdev import ranges
from hpcdev.checks import findings as finder
from hpcdev.checks.findings import Finding, Observed
from hpcdev.checks.rows import Row
from hpcdev.log import printable
from hpcdev.ranges import counted

_MOST_LAYOUTS = 8
_MOST_OF_A_KIND = 5
_LONGEST_LIST = 100

_seat = attrgetter("local_rank", "devices", "name", "pci_bus_id", "numa_node", "cpus", "nic")


@dataclass(frozen=True)
class Report:
    """True if the job passed. `text` and `findings` are complete on every rank."""

    ok: bool
    findings: tuple[Finding, ...]
    text: str = field(repr=False)

    def __bool__(self) -> bool:
        return self.ok

    def __str__(self) -> str:
        return self.text


def build(rows: list[Row], strict: bool, more: Sequence[Observed] = ()) -> Report:
    by_node: dict[int, list[Row]] = {}
    for row in rows:
        by_node.setdefault(row.node, []).append(row)
    nodes = [sorted(node, key=lambda row: row.local_rank or 0) for node in by_node.values()]
    findings = finder.find(nodes, list(more))
    errors, warnings = (sum(f.level == level for f in findings) for level in ("error", "warning"))
    ok = not errors and not (strict and warnings)
    verdict = (
        f"{'PASSED' if ok else 'FAILED'}: {counted(len(rows), 'rank')} "
        f"on {counted(len(nodes), 'node')}"
        f", {counted(errors, 'error')}, {counted(warnings, 'warning')}{' (strict)' * strict}"
    )
    lines = [*_map(nodes, findings), *_findings(findings), verdict]
    return Report(ok, tuple(findings), "\n".join(map(printable, lines)))


def _cut(listing: str) -> str:
    return (
        listing
        if len(listing) <= _LONGEST_LIST
        else f"{listing[:_LONGEST_LIST].rpartition(',')[0]},..."
    )


def host_list(hosts: Iterable[str]) -> str:
    """SLURM's short form, `node[001-004,007]`, which --exclude takes."""
    families: dict[tuple[str, int, str], list[int]] = {}
    for host in hosts:
        match = re.fullmatch(r"([^.]*?)([0-9]{1,9})([^0-9.]*(?:\..*)?)", host)
        key = (match[1], len(match[2]), match[3]) if match else (host, 0, "")
        families.setdefault(key, []).append(int(match[2]) if match else 0)
    parts = []
    for (prefix, width, suffix), numbers in sorted(families.items()):
        spans = [
            f"{first:0{width}}" + f"-{last:0{width}}" * (last > first)
            for first, last in ranges.runs(sorted(set(numbers)))
        ]
        middle = f"[{','.join(spans)}]" if len(set(numbers)) > 1 else spans[0]
        parts.append(prefix + middle * bool(width) + suffix)
    return ",".join(parts)


def _map(nodes: list[list[Row]], findings: list[Finding]) -> list[str]:
    marks: dict[int, str] = {}
    for finding in findings:
        if finding.level != "note":
            for rank in finding.ranks:
                marks.setdefault(rank, finding.kind)
    layouts: dict[tuple[object, ...], list[list[Row]]] = {}
    for node in nodes:
        key = tuple((_seat(row), marks.get(row.rank)) for row in node)
        layouts.setdefault(key, []).append(node)
    # The commonest first; then the rarest, since the odd one out is what people look for.
    common, *others = sorted(layouts.values(), key=len, reverse=True)
    lines = []
    for alike in [common, *sorted(others, key=len)][:_MOST_LAYOUTS]:
        hosts = _cut(host_list(node[0].host for node in alike))
        lines += [
            hosts + (f": {len(alike)} nodes alike" if len(alike) > 1 else ""),
            *_table(alike, marks),
            "",
        ]
    if len(layouts) > _MOST_LAYOUTS:
        lines += [f"... and {len(layouts) - _MOST_LAYOUTS} more layouts; --json has every rank", ""]
    return lines


def _table(alike: list[list[Row]], marks: dict[int, str]) -> list[str]:
    """The figures of folded nodes are medians."""
    table = [
        ["rank", "local", "GPU", "name", "bus id", "NUMA", "CPUs", "NIC", "GFLOP/s", "H2D GB/s", ""]
    ]
    for same_seat in zip(*alike, strict=True):
        row = same_seat[0]
        gflops, copies = (
            [s for r in same_seat if (s := getattr(r, f))] for f in ("gflops", "host_to_device_gbs")
        )
        cells = [
            ",".join(str(r.rank) for r in same_seat[:2]) + ",..." * (len(alike) > 2),
            row.local_rank,
            ranges.join(row.devices) or (None if row.error else "host"),
            row.name,
            row.pci_bus_id,
            row.numa_node,
            _cut(row.cpus) or None,
            row.nic,
            f"{statistics.median(gflops):.0f}" if gflops else None,
            f"{statistics.median(copies):.1f}" if copies else None,
            f"<- {marks[row.rank]}" if row.rank in marks else "",
        ]
        table.append(["-" if cell is None else str(cell) for cell in cells])
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    return ["  " + "  ".join(map(str.ljust, cells, widths)).rstrip() for cells in table]


def _findings(findings: list[Finding]) -> list[str]:
    lines = []
    for kind, group in groupby(findings, key=lambda finding: finding.kind):
        found = list(group)
        for f in found[:_MOST_OF_A_KIND]:
            who = f"rank{'s' * (len(f.ranks) > 1)} {_cut(ranges.join(f.ranks))}"
            where = _cut(host_list(f.hosts))
            lines += f"{f.level.upper()} {who} on {where}: {f.message}".split("\n")
        if rest := found[_MOST_OF_A_KIND:]:
            hosts = _cut(host_list(host for finding in rest for host in finding.hosts))
            lines.append(
                f"{found[0].level.upper()} ... and {len(rest)} more of kind {kind}, on {hosts}"
            )
        if found[0].remedy:
            lines.append(f"    {found[0].remedy}")
    return lines
