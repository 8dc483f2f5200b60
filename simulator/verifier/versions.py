"""Follows the tensors that ops update in place, so that no op reads a stale copy of one."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from itertools import dropwhile

from meshplan.schemas.graph import Graph, once_per_graph
from meshplan.schemas.plan import Plan
from meshplan.simulator.verifier.ledger import Ledger
from meshplan.simulator.verifier.values import Values
from meshplan.simulator.verifier.verdicts import Traits
from meshplan.simulator.verifier.violations import Violation, require


class Versions:
    """`origin` has, for each copy or view of a given tensor, its name and version at the time."""

    def __init__(self, graph: Graph, plan: Plan, values: Values, ledger: Ledger) -> None:
        self._given, self._values, self._ledger = plan.given, values, ledger
        self._updates: defaultdict[str, int] = defaultdict(int)
        self._due = versions_read(graph)
        self.origin: dict[int, tuple[str, int]] = {}

    def check(self, op: str, traits: Traits, inputs: tuple[int, ...]) -> None:
        """Checks that an op sees each given tensor as it would in the graph's own order."""
        for value in filter(self.origin.__contains__, inputs):
            name, version = self._version(value)
            if version != self._due.get((op, name), 0):
                raise Violation.stale_read.error(op, name)
        for slot in traits.updates:
            name = self._values.names[inputs[slot]]
            require(inputs[slot] == self._given[name], Violation.updates_copy, op, name)
            self._updates[name] += 1

    def _version(self, value: int) -> tuple[str, int]:
        name, version = self.origin[value]
        is_original = self._ledger.buffer_of[value].owner == self._given[name]
        return name, self._updates[name] if is_original else version

    def inherit(self, value: int, source: int) -> None:
        if source in self.origin:
            self.origin[value] = self._version(source)


@once_per_graph
def versions_read(graph: Graph) -> Mapping[tuple[str, str], int]:
    """How often a tensor has been updated when an op reads it or a view of it, if at all."""
    updates: Counter[str] = Counter()
    versions = {}
    for op in dropwhile(lambda op: not op.updates, graph.ordered_ops):
        bases = [graph.base_of_view.get(name, name) for name in op.inputs]
        for name in filter(updates.__contains__, bases):
            versions[op.name, name] = updates[name]
        for index in op.updates:
            updates[op.inputs[index]] += 1
    return versions
