"""Minimum-cost flow, by successive shortest paths. Costs are integers of any size, from 0 up."""

import heapq
import math
from collections import defaultdict
from collections.abc import Hashable
from itertools import count


class Edge:
    __slots__ = ("back", "cost", "room", "to")
    back: "Edge"

    def __init__(self, to: int, room: int, cost: int) -> None:
        self.to, self.room, self.cost = to, room, cost

    @property
    def flow(self) -> int:
        return self.back.room


class Network:
    """Connect all edges first, then send."""

    def __init__(self) -> None:
        self._numbers: defaultdict[Hashable, int] = defaultdict(count().__next__)
        self._open: defaultdict[int, list[Edge]] = defaultdict(list)  # the edges that have room
        # The edges back have negative costs. Potentials offset them, so that Dijkstra's search
        # applies, which can stop at the sink and leave most of the network unseen.
        self._potentials: list[int] = []

    def connect(self, start: Hashable, end: Hashable, capacity: int, cost: int = 0) -> Edge:
        edge, back = Edge(self._numbers[end], capacity, cost), Edge(self._numbers[start], 0, -cost)
        edge.back, back.back = back, edge
        if capacity:
            self._open[back.to].append(edge)
        return edge

    def send(self, source: Hashable, sink: Hashable, amount: int) -> None:
        """Add `amount` from `source`, rerouting earlier flow where that is cheaper overall."""
        self._potentials = self._potentials or [0] * len(self._numbers)
        while amount:
            path = self._cheapest_path(self._numbers[source], self._numbers[sink])
            step = min(amount, *(edge.room for edge in path))
            for edge in path:
                if not edge.back.room:
                    self._open[edge.to].append(edge.back)
                edge.back.room += step
                edge.room -= step
                if not edge.room:
                    self._open[edge.back.to].remove(edge)
            amount -= step

    def _cheapest_path(self, source: int, sink: int) -> list[Edge]:
        potentials, queue = self._potentials, [(0, source)]
        costs: list[float] = [math.inf] * len(potentials)
        costs[source] = 0
        via: dict[int, Edge] = {}
        settled: dict[int, int] = {}
        while queue[0][0] < costs[sink]:
            cost, node = heapq.heappop(queue)
            if node in settled:
                continue
            settled[node] = cost
            here = cost + potentials[node]
            for edge in self._open[node]:
                to = edge.to
                there = here + edge.cost - potentials[to]
                if there < costs[to]:
                    costs[to], via[to] = there, edge
                    heapq.heappush(queue, (there, to))
        for node, cost in settled.items():
            potentials[node] += cost - int(costs[sink])
        path, node = [], sink
        while node != source:
            path.append(via[node])
            node = via[node].back.to
        return path
