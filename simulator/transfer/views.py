"""How a layout passes through the views between a tensor's base and its reader."""

from meshplan.schemas.graph import Graph
from meshplan.schemas.layout import REPLICATED, Layout, Placement
from meshplan.simulator.layouts import Mesh, is_legal
from meshplan.simulator.strategies import AxisStrategy, Strategy, allows, combine, sharding_of
from meshplan.simulator.transfer.tasks import Operand, View


class Views:
    def __init__(self, graph: Graph, mesh: Mesh) -> None:
        self._mesh = mesh
        self._shardings = {op.name: sharding_of(graph, op) for op in graph.ops if op.view and mesh}

    def strategies(self, operand: Operand, base: Layout) -> list[Strategy] | None:
        """Of each view in turn, if all can be taken of a base in this layout."""
        if not self._mesh:
            return [((),) * (1 + len(view.op.outputs)) for view in operand.views]
        found = []
        for view in operand.views:
            sharding = self._shardings[view.op.name]
            per_axis = [along for cut in base if (along := sharding.placing(0, cut))]
            strategy = combine(sharding, tuple(per_axis))
            if strategy[0] != base or not allows(sharding, strategy, self._mesh):
                return None
            found.append(strategy)
            base = strategy[1 + view.output]
        return found

    def seen(self, operand: Operand, base: Layout) -> Layout | None:
        """The operand's layout when its base has this one, if the views allow that."""
        if not (operand.views and self._mesh):
            return base
        strategies = self.strategies(operand, base)
        return strategies[-1][1 + operand.views[-1].output] if strategies else None

    def seen_on_axis(self, operand: Operand, placement: Placement) -> Placement | None:
        for view in operand.views:
            along = self._placing(view, 0, placement)
            if along is None:
                return None
            placement = along[1 + view.output]
        return placement

    def base_for(self, operand: Operand, wanted: Layout) -> Layout:
        """The base's layout for a reader. A cut that cannot pass the views is made after them."""
        if not (operand.views and self._mesh):
            return wanted
        base = [self._base_on_axis(operand, placement) for placement in wanted]
        for axis in reversed(range(len(base))):
            if is_legal(tuple(base), self._mesh) and self.seen(operand, tuple(base)):
                break
            base[axis] = REPLICATED
        return tuple(base)

    def _base_on_axis(self, operand: Operand, placement: Placement) -> Placement:
        for view in reversed(operand.views):
            along = self._placing(view, 1 + view.output, placement)
            placement = along[0] if along else REPLICATED
        return placement

    def _placing(self, view: View, operand: int, placement: Placement) -> AxisStrategy | None:
        return self._shardings[view.op.name].placing(operand, placement)
