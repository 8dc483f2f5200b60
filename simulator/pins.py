"""What a request's pins mean for one graph."""

import difflib
import re
from collections.abc import Callable, Iterable, Iterator
from fnmatch import translate
from functools import cache
from typing import Generic, NamedTuple, TypeVar

from meshplan.schemas.errors import InputError
from meshplan.schemas.graph import Graph, Op, once_per_graph
from meshplan.schemas.layout import Layout, parse_layout
from meshplan.schemas.request import SELECTORS, Pin, Request
from meshplan.simulator.cost.layouts import can_rest, is_legal, plainly

Mark = TypeVar("Mark")
NAMED = 4
"""The rank of a pin that gives an exact name."""


class Match(NamedTuple):
    """A pin with the ops and the tensors that it selects."""

    pin: Pin
    ops: list[Op]
    tensors: list[str]

    def rank(self, *names: str) -> int:
        """How specific the pin is: a name beats a pattern, then a kind, then a scope."""
        pin = self.pin
        if pin.op in names or pin.tensor in names:
            return NAMED
        return 3 if pin.op or pin.tensor else 2 if pin.kind and pin.scope else int(bool(pin.kind))


class Marks(Generic[Mark]):
    """For each name, the mark of the most specific pin. Equally specific pins must agree."""

    def __init__(self) -> None:
        self._given: dict[str, list[tuple[int, Mark, Pin]]] = {}

    def add(self, name: str, rank: int, mark: Mark, pin: Pin) -> None:
        self._given.setdefault(name, []).append((rank, mark, pin))

    def settle(self) -> dict[str, Mark]:
        marks = {}
        for name, given in self._given.items():
            rank, marks[name], pin = max(given, key=lambda entry: entry[0])
            for other_rank, mark, other in given:
                if other_rank == rank and mark != marks[name]:
                    raise InputError(
                        f"The pins {pin} and {other} contradict each other on {name!r}. "
                        "Narrow or remove one of them."
                    )
        return marks


class Pinned:
    """The ops and tensors that the pins constrain, by name. A view stands for its base."""

    def __init__(self, graph: Graph, request: Request) -> None:
        self._graph, self._mesh = graph, request.mesh
        self._writer, self._base = graph.writer_of, graph.base_of_view
        matches = [self._match(pin) for pin in request.options.pins]
        self.preserved = {self.base(n) for m in matches if m.pin.preserve for n in m.tensors}
        splits = [match for match in matches if match.pin.split_point]
        self.split_points = {self.base(n) for m in splits for n in m.tensors} if splits else None
        self.moved_once = {
            name for m in matches if m.pin.repeat_collective is False for name in self._moved(m)
        }
        self.buckets = self._buckets(matches)
        self.layouts = self._layouts(matches)
        preserving = (self._writer[name].name for name in self.preserved if name in self._writer)
        self.single_run = {*unrepeatable_ops(graph), *preserving}
        marks = self._recompute_marks(matches)
        self.always = {name for name, mark in marks.items() if mark == "always"}
        self.single_run |= marks.keys() - self.always

    def base(self, name: str) -> str:
        return self._base.get(name, name)

    def _match(self, pin: Pin) -> Match:
        graph = self._graph
        is_op, is_kind, is_tensor, is_scope = map(_glob, (pin.op, pin.kind, pin.tensor, pin.scope))
        in_scope = cache(lambda scope: any(map(is_scope, _enclosing(scope))))
        ops = [op for op in graph.ops if is_op(op.name) and is_kind(op.kind) and in_scope(op.scope)]
        if pin.tensor is None:
            tensors = [name for op in ops for name in op.outputs]
        else:
            near = {name for op in ops for name in op.inputs + op.outputs}
            tensors = [name for name in graph.tensor_by_name if name in near and is_tensor(name)]
            ops = [self._writer[n] for n in map(self.base, tensors) if n in self._writer]
        if not (ops or tensors):
            raise InputError(f"The pin {pin} matches nothing. {self._near_matches(pin)}")
        return Match(pin, ops, tensors)

    def _near_matches(self, pin: Pin) -> str:
        graph = self._graph
        known: dict[str, Iterable[str]] = {
            "op": (op.name for op in graph.ops),
            "tensor": graph.tensor_by_name,
            "kind": (op.kind for op in graph.ops),
            "scope": (scope for op in graph.ops for scope in _enclosing(op.scope)),
        }
        for selector in SELECTORS:
            pattern, names = getattr(pin, selector), list(dict.fromkeys(known[selector]))
            if pattern and not any(map(_glob(pattern), names)):
                near = difflib.get_close_matches(pattern[:128], names, n=3, cutoff=0.3) or names[:3]
                return f"The nearest {selector}s are {', '.join(map(repr, near))}."
        return "Each of its patterns matches something, but nothing matches all. Drop one."

    def _moved(self, match: Match) -> Iterator[str]:
        """What a pin on collectives covers: operands too, and a parameter's casts and gradient."""
        operands = [] if match.pin.tensor else [name for op in match.ops for name in op.inputs]
        names = {self.base(name) for name in match.tensors + operands}
        tensors = self._graph.tensor_by_name
        parameters = {name for name in names if tensors[name].role == "parameter"}
        yield from names
        yield from (self.base(t.name) for t in self._graph.tensors if t.gradient_of in parameters)
        for op in self._graph.ordered_ops:
            if op.inputs and op.phase == "forward" and parameters.issuperset(op.inputs):
                parameters.update(op.outputs)
                yield from op.outputs

    def _buckets(self, matches: list[Match]) -> dict[str, str | bool]:
        marks: Marks[str | bool] = Marks()
        for match in matches:
            if match.pin.bucket is not None:
                for name in self._moved(match):
                    rank = match.rank(*match.tensors[:1], name)
                    marks.add(name, rank, match.pin.bucket, match.pin)
        return marks.settle() | dict.fromkeys(self.preserved, False)

    def _layouts(self, matches: list[Match]) -> dict[str, Layout]:
        marks: Marks[Layout] = Marks()
        for match in matches:
            pin = match.pin
            if pin.layout is None:
                continue
            firsts = [op.outputs[0] for op in match.ops if op.outputs and not op.view]
            for name in match.tensors if pin.tensor else firsts or match.tensors:
                tensor = self._graph.tensor_by_name[name]
                owner = tensor.gradient_of or tensor.state_of or name
                writer = self._writer.get(name)
                rank = match.rank(name, writer.name) if writer else match.rank(name)
                marks.add(owner, rank, self._layout(pin, pin.layout, owner), pin)
        return marks.settle()

    def _layout(self, pin: Pin, texts: tuple[str, ...], name: str) -> Layout:
        tensor, mesh = self._graph.tensor_by_name[name], self._mesh
        try:
            if name in self._base:
                raise ValueError(f"it is a view; pin its base, {self._base[name]!r}")
            if tensor.role in ("input", "buffer"):
                raise ValueError(f"the caller lays out each {tensor.role}; pin what is made of it")
            if len(texts) != len(mesh):
                raise ValueError(f"give one placement per axis of the mesh {list(mesh)}")
            layout = parse_layout(texts, tensor.shape)
            if not is_legal(layout, mesh):
                raise ValueError(f"its shape {list(tensor.shape)} would leave a rank with nothing")
            if tensor.role == "parameter" and not can_rest(layout, tensor.shape, mesh):
                raise ValueError("a parameter rests as R or cut along a dim, as in S0")
        except ValueError as error:
            raise InputError(f"The pin {pin} cannot lay out {name!r}: {error}.") from None
        return plainly(layout, tensor.shape, mesh)

    def _recompute_marks(self, matches: list[Match]) -> dict[str, str]:
        marks: Marks[str] = Marks()
        preserving = {self.base(n): m.pin for m in matches if m.pin.preserve for n in m.tensors}
        for match in matches:
            pin = match.pin
            for op in match.ops if pin.recompute else ():
                rank = match.rank(op.name, *op.outputs)
                if op.name not in self.single_run:
                    marks.add(op.name, rank, str(pin.recompute), pin)
                elif rank == NAMED and pin.recompute == "always":
                    other = next((preserving[n] for n in op.outputs if n in preserving), None)
                    raise InputError(
                        f"The pins {pin} and {other} contradict each other on {op.name!r}. "
                        "Remove one of them."
                        if other
                        else f"The pin {pin} cannot hold: {op.name!r} is no pure forward op, or "
                        "its result stays until the step ends. Pin a scope to skip such ops."
                    )
        return marks.settle()


@once_per_graph
def unrepeatable_ops(graph: Graph) -> frozenset[str]:
    """Ops with effects, ops whose inputs change, and ops whose results stay to the end."""
    base, writers = graph.base_of_view, graph.writer_of
    ops = [op for op in graph.ordered_ops if op.phase != "optimizer"]
    last_work = next((at for at in reversed(range(len(ops))) if not ops[at].updates), 0)
    changing = {op.inputs[slot] for op in ops[:last_work] for slot in op.updates}
    lasting = [tensor.name for tensor in graph.tensors if tensor.role in ("gradient", "output")]
    lasting += [name for op in graph.ordered_ops[len(ops) :] for name in op.inputs]
    names = {name for name, is_pure in graph.per_op(_is_pure_forward).items() if not is_pure}
    names.update(writers[own].name for name in lasting if (own := base.get(name, name)) in writers)
    for op in ops if changing else ():
        if any(base.get(name, name) in changing for name in op.inputs):
            names.add(op.name)
    return frozenset(names)


def _is_pure_forward(graph: Graph, op: Op) -> bool:
    return op.phase == "forward" and not (op.impure or op.updates)


def _glob(pattern: str | None) -> Callable[[str], bool]:
    """A test for a pattern. A name also matches itself, whatever characters it holds."""
    if pattern is None:
        return lambda _: True
    expression = re.compile(translate(pattern))
    return lambda name: name == pattern or expression.match(name) is not None


def _enclosing(scope: str) -> list[str]:
    parts = scope.split(".")
    return [".".join(parts[:end]) for end in range(1, len(parts) + 1)]
