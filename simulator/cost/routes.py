"""The cheapest sequence of collectives between two layouts of a tensor."""

import heapq
from collections.abc import Sequence
from itertools import count
from typing import NamedTuple

from meshplan.schemas.graph import Tensor
from meshplan.schemas.layout import PARTIAL, REPLICATED, Layout, Placement, Shard
from meshplan.schemas.request import NETWORK_KINDS
from meshplan.simulator.cost.collectives import Hop, hop_between
from meshplan.simulator.cost.layouts import local_bytes
from meshplan.simulator.cost.prices import Prices, ReshardPrice


class Route(NamedTuple):
    """The collectives of a reshard, with their price and the size of the copy."""

    hops: tuple[Hop, ...]
    price: ReshardPrice
    size_bytes: int
    least_wire_s: tuple[float, ...]


class Router:
    """Shortest paths for tensors of one shape and dtype, over the given cuts for each axis."""

    def __init__(
        self,
        prices: Prices,
        tensor: Tensor,
        shards: Sequence[Sequence[Shard]],
        kinds: Sequence[str],
    ) -> None:
        self._kinds = {"slice", "mask", *kinds}
        self._has_all_kinds = self._kinds.issuperset(NETWORK_KINDS)
        self._prices, self._tensor = prices, tensor
        # One spare cut lets an all-reduce over slow links go as scatter, reduce, gather.
        spare = [Shard(dim, 1, size) for dim, size in enumerate(tensor.shape) if size > 1][:1]
        self._placements: list[list[Placement]] = [
            [REPLICATED, PARTIAL, *(own or spare)] for own in shards
        ]
        self._hops_from: dict[Layout, list[tuple[float, Hop]]] = {}
        self._trees: dict[Layout, dict[Layout, tuple[Hop, ...]]] = {}
        self._routes: dict[tuple[Layout, Layout], Route] = {}

    def connects(self, source: Layout, target: Layout) -> bool:
        """Whether the runtime's collectives lead from one layout to the other."""
        return self._has_all_kinds or target in self._tree(source)

    def route(self, source: Layout, target: Layout) -> Route:
        if (route := self._routes.get((source, target))) is None:
            hops = self._tree(source)[target]
            size_bytes = local_bytes(self._tensor, target, self._prices.mesh)
            price = self._prices.reshard(self._tensor, hops)
            route = self._routes[source, target] = Route(
                hops, price, size_bytes, self._prices.least_wire_s(hops, price)
            )
        return route

    def _tree(self, source: Layout) -> dict[Layout, tuple[Hop, ...]]:
        if source not in self._trees:
            self._trees[source] = self._shortest_paths(source)
        return self._trees[source]

    def _shortest_paths(self, source: Layout) -> dict[Layout, tuple[Hop, ...]]:
        paths: dict[Layout, tuple[Hop, ...]] = {}
        order = count()
        queue: list[tuple[float, int, Layout, tuple[Hop, ...]]] = [(0.0, next(order), source, ())]
        while queue:
            time_s, _, layout, hops = heapq.heappop(queue)
            if layout not in paths:
                paths[layout] = hops
                for hop_s, hop in self._leaving(layout):
                    if hop.after not in paths:
                        heapq.heappush(
                            queue, (time_s + hop_s, next(order), hop.after, (*hops, hop))
                        )
        return paths

    def _leaving(self, layout: Layout) -> list[tuple[float, Hop]]:
        if layout not in self._hops_from:
            neighbours = (
                (*layout[:axis], placement, *layout[axis + 1 :])
                for axis in range(len(layout))
                for placement in self._placements[axis]
            )
            hops = (hop_between(layout, after, self._prices.mesh) for after in neighbours)
            self._hops_from[layout] = [
                (self._prices.reshard(self._tensor, [hop]).total_s, hop)
                for hop in hops
                if hop and hop.kind in self._kinds
            ]
        return self._hops_from[layout]
