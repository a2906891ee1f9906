"""Minimum-cost flow, by successive shortest paths. Costs are integers of any size."""

from collections import deque
from collections.abc import Hashable


class Edge:
    __slots__ = ("back", "cost", "room", "to")
    back: "Edge"

    def __init__(self, to: Hashable, room: int, cost: int) -> None:
        self.to, self.room, self.cost = to, room, cost

    @property
    def flow(self) -> int:
        return self.back.room


class Network:
    def __init__(self) -> None:
        self._edges: dict[Hashable, list[Edge]] = {}

    def connect(self, start: Hashable, end: Hashable, capacity: int, cost: int = 0) -> Edge:
        edge, back = Edge(end, capacity, cost), Edge(start, 0, -cost)
        edge.back, back.back = back, edge
        self._edges.setdefault(start, []).append(edge)
        self._edges.setdefault(end, []).append(back)
        return edge

    def send(self, source: Hashable, sink: Hashable, amount: int) -> None:
        """Add `amount` from `source`, rerouting earlier flow where that is cheaper overall."""
        while amount:
            path = self._cheapest_path(source, sink)
            step = min(amount, *(edge.room for edge in path))
            for edge in path:
                edge.room -= step
                edge.back.room += step
            amount -= step

    def _cheapest_path(self, source: Hashable, sink: Hashable) -> list[Edge]:
        cost, via = {source: 0}, {}
        queue, queued = deque([source]), {source}
        while queue:  # Bellman-Ford, as the edges back have negative costs
            node = queue.popleft()
            queued.discard(node)
            here = cost[node]
            for edge in self._edges[node]:
                if edge.room and (edge.to not in cost or here + edge.cost < cost[edge.to]):
                    cost[edge.to], via[edge.to] = here + edge.cost, edge
                    if edge.to not in queued:
                        queued.add(edge.to)
                        queue.append(edge.to)
        path, node = [], sink
        while node != source:
            path.append(via[node])
            node = via[node].back.to
        return path
