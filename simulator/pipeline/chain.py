"""A training step as a row of units, between which a pipeline may cut it.

Unit 0 is all that runs before the first block, such as the embedding. Then comes a unit for each
block, which is a numbered scope such as `model.layers.3`. The last has the head and the loss.

Views, and what is made of inputs alone or of parameters alone (masks, rotary tables, casts), have
no unit: each stage that needs them runs them itself.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import lru_cache
from typing import NamedTuple

from meshplan.schemas.graph import Graph, Op

_BLOCK = re.compile(r"(?:[^.]*\.)*?[0-9]{1,9}(?=\.|$)")


class Crossing(NamedTuple):
    """A result that is alive from the unit `low` to the unit `high`, in the phase that made it."""

    tensor: str
    low: int
    high: int
    is_forward: bool


class Chain:
    """The units of a graph. Cut number `n` lies before unit `n`.

    Attributes:
        scopes: Each unit's scope; empty for the first and the last.
        cuts: The cuts that can be made; none for a graph without blocks or without backward.
        unit_of: The unit of each op that has one.
        units_of_parameter: The units that read each parameter. Several make it *tied*.
        sums: For a tied parameter, the ops that sum its gradient over those units. Each stage
            runs them on its own terms, and the ranks add up the results.
    """

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.position = {op.name: at for at, op in enumerate(graph.ordered_ops)}
        self.writer = {name: op for op in graph.ops for name in op.outputs}
        self.unit_of: dict[str, int] = {}
        self.scopes = [""]
        self._uncut: set[int] = set()
        self._roots: dict[str, frozenset[str]] = {}
        self._place_forward()
        self._place_backward()
        self.units_of_parameter = self._units_of_given()
        self.sums = self._take_out_sums()
        self.ops_of: list[list[Op]] = [[] for _ in self.scopes]
        for op in graph.ordered_ops:
            if op.name in self.unit_of:
                self.ops_of[self.unit_of[op.name]].append(op)
        self.crossings = self._crossings()
        self.optimizer_ops = self._optimizer_ops()
        self.cuts = self._cuts()

    def __len__(self) -> int:
        return len(self.scopes)

    def roots(self, name: str) -> frozenset[str]:
        """The given tensors, and the results of ops with a unit, that a tensor is made from."""
        return self._roots.get(name, frozenset((name,)))

    def crossing(self, cut: int) -> list[Crossing]:
        return [each for each in self.crossings if each.low < cut <= each.high]

    def _place_forward(self) -> None:
        graph = self.graph
        ops = [op for op in graph.ordered_ops if op.phase == "forward"]
        changing = {
            op.inputs[slot] for op in graph.ops if op.phase != "optimizer" for slot in op.updates
        }
        kinds = {
            t.name: "weight" if t.role == "parameter" else "free"
            for t in graph.tensors
            if t.role in ("input", "buffer", "parameter") and t.name not in changing
        }
        read = {name for op in graph.ops for name in op.inputs}
        own: list[Op] = []
        for op in ops:
            found = {kinds.get(name) for name in op.inputs} or {"free"}
            is_pure = not (op.random or op.impure or op.updates)
            if is_shared := is_pure and found in ({"free"}, {"weight"}):
                kinds |= dict.fromkeys(op.outputs, str(found.pop()))
            if (
                (is_shared or op.view)
                and not self._delivers(op)
                and not read.isdisjoint(op.outputs)
            ):
                self._share(op)
            else:
                own.append(op)
                for name in op.outputs:
                    kinds.pop(name, None)
        last = max((at for at, op in enumerate(own) if block_of(op.scope)), default=len(own))
        seen: set[str] = set()
        for at, op in enumerate(own):
            if (block := block_of(op.scope)) and block not in seen:
                seen.add(block)
                self.scopes.append(block)
            self.unit_of[op.name] = len(self.scopes) - (at <= last)
        self.scopes.append("")

    def _place_backward(self) -> None:
        """By the scope's forward ops; failing that, by its operands. Gradients only flow down."""
        graph = self.graph
        numbers = {scope: unit for unit, scope in enumerate(self.scopes) if scope}
        units_of_scope: defaultdict[str, set[int]] = defaultdict(set)
        forward_readers: defaultdict[str, set[int]] = defaultdict(set)
        for op in graph.ops:
            if op.name in self.unit_of:
                units_of_scope[op.scope].add(self.unit_of[op.name])
                for root in (root for name in op.inputs for root in self.roots(name)):
                    forward_readers[root].add(self.unit_of[op.name])
        for op in (op for op in graph.ordered_ops if op.phase == "backward"):
            if op.view and not self._delivers(op):
                self._share(op)
                continue
            sources = list(self._sources(op))
            above = [self.unit_of[s.name] for s in sources if s.phase == "backward"]
            saved = [self.unit_of[s.name] for s in sources if s.phase == "forward"]
            highest = min(above, default=len(self) - 1)
            known = units_of_scope[op.scope]
            if (block := block_of(op.scope)) in numbers and len(known) <= 1:
                unit = min(known, default=numbers[block])
            elif len(known) == 1 and op.scope:
                unit = min(known)
            else:
                owners = (graph.tensor_by_name[name].gradient_of or "" for name in op.outputs)
                readers = [unit for owner in owners for unit in forward_readers[owner]]
                unit = max(saved + readers, default=highest) if above else highest
            self.unit_of[op.name] = min(max([unit, *saved]), highest)

    def _share(self, op: Op) -> None:
        roots = frozenset[str]().union(*map(self.roots, op.inputs))
        self._roots |= dict.fromkeys(op.outputs, roots)

    def _delivers(self, op: Op) -> bool:
        tensors = self.graph.tensor_by_name
        return any(tensors[name].role in ("gradient", "output") for name in op.outputs)

    def _sources(self, op: Op) -> Iterator[Op]:
        roots = (root for name in op.inputs for root in self.roots(name))
        return (self.writer[root] for root in roots if root in self.writer)

    def _units_of_given(self) -> dict[str, set[int]]:
        """Finds each parameter's units, and keeps together those that share a changing tensor."""
        graph, units = self.graph, defaultdict[str, set[int]](set)
        placed = [op for op in graph.ops if op.name in self.unit_of]
        for op in placed:
            for root in (root for name in op.inputs for root in self.roots(name)):
                if root not in self.writer:
                    units[root].add(self.unit_of[op.name])
        for op in placed:
            for slot in op.updates:
                self._keep_together(units[op.inputs[slot]])
        return {t.name: units[t.name] or {0} for t in graph.tensors if t.role == "parameter"}

    def _take_out_sums(self) -> dict[str, list[Op]]:
        sums = {}
        for gradient in (tensor for tensor in self.graph.tensors if tensor.gradient_of):
            units = self.units_of_parameter[gradient.gradient_of or ""]
            home = self.unit_of[self.writer[gradient.name].name]
            if units == {home}:
                continue
            ops, terms = self._sum_behind(gradient.name)
            if len(units) > 1 and terms == units:
                sums[gradient.gradient_of or ""] = ops
                for op in ops:
                    self.unit_of.pop(op.name, None)
            else:
                self._keep_together(units | {home})
                units.add(home)
        return sums

    def _sum_behind(self, gradient: str) -> tuple[list[Op], set[int]]:
        """The additions, casts and views that end in a gradient, and the units of their terms."""
        tensors, ops, terms = self.graph.tensor_by_name, [], set[int]()
        names = [gradient]
        while names:
            op = self.writer.get(names.pop())
            if op is None:
                return [], set()
            is_term = op.phase != "backward" or not op.inputs or len(op.outputs) != 1
            is_term = is_term or any(
                tensors[name].elements != tensors[gradient].elements for name in op.inputs
            )
            if not is_term and (op.view or tuple(range(len(op.inputs))) in op.linear):
                ops.append(op)
                names += op.inputs
            elif op.name in self.unit_of:
                terms.add(self.unit_of[op.name])
            else:
                return [], set()
        return sorted(ops, key=lambda op: self.position[op.name]), terms

    def _crossings(self) -> list[Crossing]:
        spans: dict[str, tuple[int, int]] = {}
        for unit, ops in enumerate(self.ops_of):
            for root in sorted({root for op in ops for n in op.inputs for root in self.roots(n)}):
                writer = self.writer.get(root)
                if writer is None:
                    continue
                home = self.unit_of.get(writer.name)
                if home is None:  # A part of a tied parameter's gradient is read elsewhere.
                    self._keep_together((0, len(self) - 1))
                elif home != unit and (home < unit) != (writer.phase == "forward"):
                    self._keep_together((home, unit))
                elif home != unit:
                    low, high = spans.get(root, (home, home))
                    spans[root] = min(low, unit), max(high, unit)
        ordered = sorted(spans, key=lambda name: self.position[self.writer[name].name])
        return [Crossing(n, *spans[n], self.writer[n].phase == "forward") for n in ordered]

    def _optimizer_ops(self) -> dict[str, list[Op]]:
        """The optimizer's ops by parameter. One that serves several keeps them together."""
        tensors, found = self.graph.tensor_by_name, defaultdict[str, list[Op]](list)
        owners: dict[str, set[str]] = {}
        for op in (op for op in self.graph.ordered_ops if op.phase == "optimizer"):
            own = set[str]()
            for tensor in (tensors[name] for name in op.inputs):
                owner = tensor.gradient_of or tensor.state_of or tensor.name
                if owner in self.units_of_parameter:
                    own.add(owner)
                elif tensor.name in self.writer and self.writer[tensor.name].phase != "optimizer":
                    self._keep_together((0, len(self) - 1))
                own |= owners.get(tensor.name, set())
            owners |= dict.fromkeys(op.outputs, own)
            if len(own) > 1:
                self._keep_together(
                    {unit for name in own for unit in self.units_of_parameter[name]}
                )
            if own:
                found[min(own)].append(op)
        return dict(found)

    def _keep_together(self, units: Iterable[int]) -> None:
        units = list(units)
        self._uncut.update(range(min(units, default=0) + 1, max(units, default=0) + 1))

    def _cuts(self) -> tuple[int, ...]:
        """Those with work on both sides, and with a tensor that crosses in each direction."""
        crossed: dict[bool, set[int]] = {True: set(), False: set()}
        for each in self.crossings:
            crossed[each.is_forward].update(range(each.low + 1, each.high + 1))
        return tuple(sorted((crossed[True] & crossed[False]) - self._uncut))


@lru_cache(maxsize=2**14)
def block_of(scope: str) -> str:
    """The numbered scope that holds this one; empty if there is none."""
    match = _BLOCK.match(scope)
    return match[0] if match else ""
