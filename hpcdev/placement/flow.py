"""Minimum-cost flow, by successive shortest paths. Costs are integers of any size, from 0 up."""

import heapq
from collections.abc import Hashable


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
        self._numbers: dict[Hashable, int] = {}
        self._edges: list[list[Edge]] = []
        # The edges back have negative costs. Potentials offset them, so that Dijkstra's search
        # applies, which can stop at the sink and leave most of the network unseen.
        self._potentials: list[int] = []

    def connect(self, start: Hashable, end: Hashable, capacity: int, cost: int = 0) -> Edge:
        edge, back = Edge(self._number(end), capacity, cost), Edge(self._number(start), 0, -cost)
        edge.back, back.back = back, edge
        self._edges[back.to].append(edge)
        self._edges[edge.to].append(back)
        return edge

    def send(self, source: Hashable, sink: Hashable, amount: int) -> None:
        """Add `amount` from `source`, rerouting earlier flow where that is cheaper overall."""
        while amount:
            path = self._cheapest_path(self._numbers[source], self._numbers[sink])
            step = min(amount, *(edge.room for edge in path))
            for edge in path:
                edge.room -= step
                edge.back.room += step
            amount -= step

    def _number(self, name: Hashable) -> int:
        number = self._numbers.setdefault(name, len(self._edges))
        if number == len(self._edges):
            self._edges.append([])
            self._potentials.append(0)
        return number

    def _cheapest_path(self, source: int, sink: int) -> list[Edge]:
        potentials = self._potentials
        costs, queue = {source: 0}, [(0, source)]
        via: dict[int, Edge] = {}
        settled: set[int] = set()
        while sink not in costs or queue[0][0] < costs[sink]:
            cost, node = heapq.heappop(queue)
            if node in settled:
                continue
            settled.add(node)
            here = cost + potentials[node]
            for edge in self._edges[node]:
                if edge.room and (to := edge.to) not in settled:
                    there = here + edge.cost - potentials[to]
                    if to not in costs or there < costs[to]:
                        costs[to], via[to] = there, edge
                        heapq.heappush(queue, (there, to))
        for node in settled:
            potentials[node] += costs[node] - costs[sink]
        path, node = [], sink
        while node != source:
            path.append(via[node])
            node = via[node].back.to
        return path
