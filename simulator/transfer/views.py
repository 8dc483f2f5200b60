"""How a layout passes through the views between a tensor's base and its reader."""

from typing import NamedTuple

from meshplan.schemas.graph import Graph
from meshplan.schemas.layout import REPLICATED, Layout, Placement
from meshplan.simulator.cost.layouts import Mesh
from meshplan.simulator.cost.strategies import AxisStrategy, Strategy, allows, combine, sharding_of
from meshplan.simulator.transfer.tasks import ViewedOperand


class ViewPassage(NamedTuple):
    """The base's layout, and the strategy of each view in turn."""

    base: Layout
    views: list[Strategy]


class Views:
    """How layouts pass through the views between a base and its reader."""

    def __init__(self, graph: Graph, mesh: Mesh) -> None:
        self._mesh = mesh
        self._shardings = {op.name: sharding_of(graph, op) for op in graph.ops if op.view and mesh}

    def seen(self, operand: ViewedOperand, placement: Placement) -> Placement | None:
        """The operand's placement when its base has this one, if that passes the views."""
        for op, output in operand.views:
            along = self._shardings[op.name].placing(0, placement)
            if along is None:
                return None
            placement = along[1 + output]
        return placement

    def passage(self, operand: ViewedOperand, wanted: Layout) -> ViewPassage:
        """The way to a reader's layout. A cut that cannot pass the views is left for after them."""
        if not (operand.views and self._mesh):
            return ViewPassage(wanted, [((),) * (1 + len(op.outputs)) for op, _ in operand.views])
        shardings = [self._shardings[op.name] for op, _ in operand.views]
        per_axis: list[list[AxisStrategy]] = []
        views: list[Strategy] = []
        for axis, placement in enumerate(wanted):
            for tried in (placement, REPLICATED):
                way = self._on_axis(operand, tried)
                columns = zip(*per_axis, way, strict=False)
                views = list(map(combine, shardings, columns))
                pairs = zip(shardings, views, strict=False)
                if way and all(allows(each, view, self._mesh[: axis + 1]) for each, view in pairs):
                    break
            per_axis.append(way)
        return ViewPassage(views[0][0], views)

    def _on_axis(self, operand: ViewedOperand, placement: Placement) -> list[AxisStrategy]:
        """The way through the views along one axis; empty if one cannot give the placement."""
        way = []
        for op, output in reversed(operand.views):
            along = self._shardings[op.name].placing(1 + output, placement)
            if along is None:
                return []
            way.append(along)
            placement = along[0]
        return way[::-1]
