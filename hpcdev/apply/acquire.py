"""From a plan to GPUs in hand: hold them, try them, and move on or wait where they are busy.

A round has three steps. One rank decides, and takes the holds, for all ranks of its team that
see the same GPUs; every rank tries its own; and if any was refused, all let go and start again.
A rank that needs no agreement is a team of one.
"""

import time
from typing import Any, NamedTuple

from hpcdev import log, ranges
from hpcdev.apply.context import Context
from hpcdev.apply.holds import Hold, Ledger
from hpcdev.errors import BusyError, HpcdevError
from hpcdev.job.team import Team
from hpcdev.node import cuda, nvml
from hpcdev.node.gpu import Gpu
from hpcdev.placement import busy as moves
from hpcdev.placement import plan as plans
from hpcdev.placement.plan import Plan, Request, Row

_NEARLY_FULL = 2**30  # a context takes about half of this
_POLL = 0.25
_RETRY_ANYWAY = 10.0


class Acquired(NamedTuple):
    row: Row
    rows: dict[int, Row]  # every known rank's GPUs; where the ranks did not talk, what all foresee
    why: str
    skipped: dict[int, str]  # this rank's first choices that it did not get, with the reasons
    unavailable: list[int]
    context: Context | None


class _Refusal(NamedTuple):
    reason: str
    when: float
    state: object


class Acquirer:
    def __init__(
        self,
        request: Request,
        team: Team,
        ledger: Ledger,
        *,
        together: bool,
        own_launches: tuple[str, ...],
        own_mps: bool,
        adopting: bool,
    ) -> None:
        """`own_launches` are outer wrappers. With `adopting`, one of them has made the choice."""
        self._request, self._team, self._ledger = request, team, ledger
        self._settings, self._gpus = request.settings, request.gpus
        self._together, self._own_launches = together, own_launches
        self._own_mps, self._adopting = own_mps, adopting
        self._leader = min(request.peers, default=request.local_rank)
        self._refused: dict[int, _Refusal] = {}
        self._context: Context | None = None

    def acquire(self) -> Acquired:
        deadline = time.monotonic() + self._settings.wait_timeout
        told: set[str] = set()
        try:
            while True:
                leading = self._team.me == self._leader
                offers = self._team.exchange(self._decide(deadline) if leading else None)
                offer = offers[self._leader]
                for warning in offer["warnings"]:
                    if warning not in told:
                        told.add(warning)
                        log.warning(warning)
                failed = [other for other in offers.values() if other and other["failure"]]
                if failed:
                    self._let_go()
                    self._wait_or_fail(failed, told)
                elif acquired := self._try(offer):
                    return acquired
        except BaseException:
            self._let_go()
            raise

    def _decide(self, deadline: float) -> dict[str, Any]:
        settings, me = self._settings, self._team.me
        measured = settings.min_free_memory or settings.device_selection == "leastUsed"
        usages = self._usages() if measured and not self._adopting else []
        with self._ledger.turn() as holds:
            others, placed = self._sort(holds)
            indices = range(len(self._gpus))
            lasting = moves.unusable(self._gpus, settings.min_free_memory if usages else None)
            busy = {i: why for i in indices if (why := self._busy(i, others[i], usages))} | lasting
            loads = [(i in busy, _load(usage, others[i])) for i, usage in enumerate(usages)]
            plan = plans.make(self._request._replace(loads=loads))
            rows = self._settle(plan, busy, placed)
            ours = {rank: rows[rank] for rank in (self._request.peers or (me,))}
            stranded = [rank for rank, row in ours.items() if row is None]
            if not stranded:
                self._ledger.take([self._gpus[i] for row in ours.values() for i in row or ()])
        # Under a wrapper, two jobs could each wait for the hold of the other's wrapper.
        wrapped = self._adopting and bool(self._own_launches)
        at_best = self._settle(plan, lasting, {})
        hopeless = wrapped or any(at_best[rank] is None for rank in ours)
        return {
            "rows": [[rank, row] for rank, row in rows.items() if row],
            "choices": list(plan.choices.items()),
            "foreseen": [[rank, row or plan.choices[rank]] for rank, row in at_best.items()],
            "busy": list(busy.items()),
            "why": plan.why,
            "warnings": plan.warnings,
            "failure": stranded and self._explain(plan, rows, busy, stranded),
            "final": hopeless or settings.on_busy != "wait",
            "late": time.monotonic() >= deadline,
        }

    def _usages(self) -> list[nvml.Usage]:
        usages = [nvml.usage(gpu) for gpu in self._gpus]
        if all(usage.free_memory is None for usage in usages):
            key = "minFreeMemory" if self._settings.min_free_memory else "deviceSelection"
            raise HpcdevError(
                f"{self._settings.cite(key)} needs NVML to report the GPUs' memory, and it does "
                "not. See whether nvidia-smi works here."
            )
        return usages

    def _sort(self, holds: list[Hold]) -> tuple[list[list[Hold]], dict[int, Row]]:
        """Other jobs' holds by index, and where this launch's other ranks have settled."""
        index_of = {gpu.key: index for index, gpu in enumerate(self._gpus)}
        others: list[list[Hold]] = [[] for _ in self._gpus]
        placed: dict[int, Row] = {}
        for hold in holds:
            if hold.key not in index_of or hold.launch in self._own_launches:
                continue
            ours = hold.launch == self._ledger.launch
            if ours and not self._together and hold.local_rank != self._team.me:
                placed[hold.local_rank] = (*placed.get(hold.local_rank, ()), index_of[hold.key])
            elif not (ours and self._together) or self._shuts_out(hold, index_of[hold.key]):
                others[index_of[hold.key]].append(hold)
        return others, placed

    def _shuts_out(self, hold: Hold, index: int) -> bool:
        """Whether one of this job's ranks that decides apart has an exclusive GPU."""
        apart = hold.local_rank not in self._request.peers
        return apart and self._gpus[index].exclusive and not self._own_mps

    def _busy(self, index: int, holds: list[Hold], usages: list[nvml.Usage]) -> str | None:
        for hold in holds:
            if hold.reserved or self._settings.reserve:
                return hold.describe()
            if self._gpus[index].exclusive:
                return f"exclusive, and {hold.describe()}"
        if index in self._refused:
            return self._refused[index].reason
        wanted = self._settings.min_free_memory
        free = usages[index].free_memory if usages else None
        if wanted and usages and (free or 0) < wanted:
            have = "an unknown amount" if free is None else f"{free / 2**30:.1f} GiB"
            return f"short of memory: {have} free, and minFreeMemory is {wanted / 2**30:.3g} GiB"
        return None

    def _settle(
        self, plan: Plan, busy: dict[int, str], placed: dict[int, Row]
    ) -> dict[int, Row | None]:
        settings = self._settings
        move = settings.on_busy != "fail"
        if settings.reserve and move:
            plan, move = moves.swap_whole_gpus(plan, busy), False
        exclusive = {i for i, gpu in enumerate(self._gpus) if gpu.exclusive and not self._own_mps}
        assigned = self._request.assigned
        if assigned and assigned.tasks_per_gpu > 1:
            # Which tasks share the scheduler's set is unknown, so round robin may be uneven.
            even = moves.settle(plan, busy, exclusive, assigned.fair_load, placed, move)
            if None not in even.values():
                return even
        return moves.settle(plan, busy, exclusive, settings.max_ranks_per_device, placed, move)

    def _explain(
        self, plan: Plan, rows: dict[int, Row | None], busy: dict[int, str], stranded: list[int]
    ) -> str:
        def reason(index: int) -> str:
            users = ranges.join(sorted(rank for rank, row in rows.items() if row and index in row))
            if index in busy:
                return busy[index]
            if self._gpus[index].exclusive and (users or index in plan.spoken_for):
                return f"exclusive, and goes to {f'local rank {users}' if users else 'a neighbour'}"
            return f"going to local rank {users}" if users else "free"

        reasons = "; ".join(f"GPU {index} is {reason(index)}" for index in sorted(plan.window))
        return f"no GPU for local rank {ranges.join(stranded)}: {reasons}"

    def _wait_or_fail(self, failed: list[dict[str, Any]], told: set[str]) -> None:
        settings, failure = self._settings, failed[0]["failure"]
        if any(offer["final"] for offer in failed):
            remedies = {
                "fail": f"{settings.cite('onBusy')} allows no other; skip would take one",
                "skip": "Free a GPU, start fewer ranks on the node, or queue with onBusy: wait",
                "wait": "No wait can cure that: start fewer ranks, or change the window",
            }
            remedy = remedies[settings.on_busy]
            if self._adopting and self._own_launches:
                remedy = "The outer `hpcdev run` has chosen: give reserve and onBusy to it"
            raise BusyError(f"{failure}. {remedy}.")
        if any(offer["late"] for offer in failed):
            raise BusyError(f"{failure}. Gave up after {settings.cite('waitTimeout')} seconds.")
        if "waiting" not in told:
            told.add("waiting")
            log.info(f"waiting up to {settings.wait_timeout:g} s, as there is {failure}")
        time.sleep(_POLL)
        self._refused = {i: old for i, old in self._refused.items() if self._still_holds(i, old)}

    def _still_holds(self, index: int, refusal: _Refusal) -> bool:
        """A try can cost a process, so skip it while NVML shows the same culprit."""
        age = time.monotonic() - refusal.when
        if refusal.state is None:
            return age < 2 * _POLL
        return age < _RETRY_ANYWAY and _state(self._gpus[index]) == refusal.state

    def _try(self, offer: dict[str, Any]) -> Acquired | None:
        me = self._team.me
        rows = {rank: tuple(row) for rank, row in offer["rows"]}
        mine = [self._gpus[index] for index in rows[me]]
        if me != self._leader:
            with self._ledger.turn():
                self._ledger.take(mine)
        heard = self._team.exchange(self._first_refusal(rows))
        if any(heard.values()):
            self._let_go()
            refusals = dict(filter(None, heard.values()))
            for index, gpu in enumerate(self._gpus):
                if gpu.key in refusals:
                    state = _state(gpu) if self._settings.on_busy == "wait" else None
                    self._refused[index] = _Refusal(refusals[gpu.key], time.monotonic(), state)
            self._team.exchange(None)  # every rank has let go before the next decision
            return None
        self._ledger.keep_only(mine)
        choices = {rank: tuple(row) for rank, row in offer["choices"]}
        busy = dict(offer["busy"])
        lost = [index for index in choices[me] if index not in rows[me]]
        skipped = {index: busy.get(index, "taken by another rank of this job") for index in lost}
        known = rows if self._together else {rank: tuple(row) for rank, row in offer["foreseen"]}
        return Acquired(rows[me], known, offer["why"], skipped, list(busy), self._context)

    def _first_refusal(self, rows: dict[int, Row]) -> list[str] | None:
        """The key of a GPU of this rank that gives no context, and the reason."""
        me = self._team.me
        for slot, index in reversed(list(enumerate(rows[me]))):
            gpu = self._gpus[index]
            reason = None
            if slot == 0 and gpu.ordinal is not None:  # CUDA runs here, so this is no mere try
                try:
                    self._context = Context(gpu.ordinal)
                except cuda.CudaError as error:
                    reason = cuda.refusal(error)
            elif not self._adopting and _doubtful(gpu):
                from hpcdev.node import probe

                # Until the job's MPS server is up, ranks that share it would refuse each other.
                first = min(rank for rank, row in rows.items() if index in row)
                reason = probe.refusal(gpu) if me == first or not self._own_mps else None
            if reason:
                return [gpu.key, reason]
        return None

    def _let_go(self) -> None:
        if self._context:
            self._context.release()
            self._context = None
        self._ledger.keep_only([])


def _doubtful(gpu: Gpu) -> bool:
    return gpu.exclusive or (gpu.free_memory is not None and gpu.free_memory < _NEARLY_FULL)


def _state(gpu: Gpu) -> object:
    usage = nvml.usage(gpu)
    return (usage.process_ids, (usage.free_memory or 0) >> 29) if usage.process_ids else None


def _load(usage: nvml.Usage, holds: list[Hold]) -> float:
    """A hold counts as a full load: its job may be about to start, and not show yet."""
    measured = usage.utilization + usage.memory_in_use + 0.1 * len(usage.process_ids)
    return round(len(holds) + measured, 2)
