"""Holds a plan's layouts, kept results and collectives against the user's pins."""

from meshplan.schemas.graph import Graph
from meshplan.schemas.layout import Layout
from meshplan.simulator.cost import layouts
from meshplan.simulator.pins import Pinned
from meshplan.simulator.verifier.violations import Violation, require


class PinChecks:
    """Raises `InvalidPlanError` where a step breaks a pin."""

    def __init__(self, graph: Graph, pinned: Pinned, mesh: tuple[int, ...]) -> None:
        self.graph, self.pinned, self.mesh = graph, pinned, mesh
        self.binds_recomputes = bool(pinned.always) or pinned.split_points is not None
        self._moved: set[tuple[str, Layout]] = set()

    def check_layout(self, name: str, layout: Layout) -> None:
        if pinned := self.pinned.layouts.get(name):
            shape = self.graph.tensor_by_name[name].shape
            is_kept = layouts.plainly(layout, shape, self.mesh) == pinned
            require(is_kept, Violation.pinned_layout, name)

    def check_kept(self, name: str, by_recompute: bool) -> None:
        """Checks a result of forward that backward reads."""
        writer, pinned = self.graph.writer_of[name].name, self.pinned
        if writer in pinned.single_run:
            return
        require(writer not in pinned.always, Violation.pinned_recompute, writer)
        if by_recompute and pinned.split_points is not None:
            is_allowed = name in pinned.split_points
            require(is_allowed, Violation.pinned_split_point, name)

    def check_move(self, name: str, layout: Layout) -> None:
        if name in self.pinned.moved_once:
            require((name, layout) not in self._moved, Violation.pinned_collective, name)
            self._moved.add((name, layout))
