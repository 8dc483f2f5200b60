"""Writes timed events as a plan's steps and values, in the form of their JSON.

Every object has its keys in order and leaves out defaults, since the plan's id and file use it.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from meshplan.schemas.graph import Op, Tensor
from meshplan.schemas.layout import Layout, format_layout
from meshplan.schemas.rule import Shape
from meshplan.simulator.cost.collectives import Hop
from meshplan.simulator.cost.layouts import local_bytes
from meshplan.solver.engines.arrays import Ints
from meshplan.solver.schedule.events import END, position_of
from meshplan.solver.schedule.schedule import Timed
from meshplan.solver.space.flow import Buffer, Node, Read
from meshplan.solver.space.space import RunCost
from meshplan.solver.space.tables import ABSENT

JsonObject = dict[str, Any]

# What can happen at one tick, in this order.
RUN, START, OFFLOAD, RELOAD, WAIT, DEATH = range(6)


@dataclass(eq=False, slots=True)
class _Results:
    """The values that a run or a view makes, but for their tensors' names."""

    values: list[JsonObject]


class _Operand(NamedTuple):
    """How a read gets its value: through views, and then by the cuts that could not pass them."""

    views: list[_Results]
    slices: list[Hop]


class _Pattern(NamedTuple):
    """What the runs of like nodes share."""

    operands: list[_Operand]
    results: _Results
    cost: RunCost


class StepWriter:
    """The values, steps and offsets of some events, which it writes as it is made.

    `steps` has those of all phases, each of which ends before its entry in `phase_ends`.
    """

    def __init__(self, timed: Timed) -> None:
        self._timed, self._space, self._layouts = timed, timed.space, timed.layouts
        self.values: list[JsonObject] = []
        self.offsets: list[int | None] = []
        self.steps: list[JsonObject] = []
        self.phase_ends: list[int] = []
        self.workspaces: list[JsonObject] = []
        self.reuses: list[JsonObject] = []
        self.value_of: dict[int, int] = {}
        self._delivered: dict[Read, int] = {}
        self._viewed: dict[tuple[int, int, _Results], list[int]] = {}
        self._latest: dict[Buffer, int] = {}
        self._view_results = cache(_view_results)
        runs, uses, lives, *_ = timed.events
        kinds, nodes = self._space.cost_kind_of, self._space.flow.nodes
        patterns = [self._pattern(nodes[at]) for at in np.unique(kinds, return_index=True)[1]]
        self._runs = list(
            zip(
                map(nodes.__getitem__, runs.node.tolist()),
                map(patterns.__getitem__, kinds[runs.node].tolist()),
                *(
                    c.tolist()
                    for c in (runs.is_repeat, runs.first_use, runs.first_result, runs.donor)
                ),
                strict=False,
            )
        )
        self._life_of_use: list[int] = uses.life.tolist()
        self._buffer_of_life: list[int] = lives.buffer.tolist()
        self._offset_of_life: list[int] = timed.placed.lives.tolist()
        self.given = {
            tensor.name: self._owner(tensor, port.layouts[self._layouts.labels[port.group.index]])
            for tensor, port in self._space.standing
        }
        for name in self._space.host_state:
            self.values[self.given[name]] = _on_host(self.values[self.given[name]])
        agenda = self._agenda()
        phases = self._space.tables.nodes.phase[position_of(agenda[:, 0])]
        for phase in range(3):
            self._write(agenda[phases == phase])
            self.phase_ends.append(len(self.steps))

    def _pattern(self, node: Node) -> _Pattern:
        space, cost = self._space, self._layouts.cost(node)
        strategy, operands = space.strategy(node, self._layouts.labels), []
        for read, wanted in zip(node.reads, strategy, strict=False):
            views = zip(read.chain, space.passage(read.chain, wanted).views, strict=True)
            made = [self._view_results(view.shapes[1:], way[1:]) for (view, _), way in views]
            operands.append(_Operand(made, space.slices(read, wanted)))
        outputs = zip(node.writes, strategy[len(operands) :], cost.output_bytes, strict=True)
        results = [_nameless(buffer.tensor.shape, layout, size) for buffer, layout, size in outputs]
        return _Pattern(operands, _Results(results), cost)

    def _write(self, agenda: Ints) -> None:
        at, kinds, indices = agenda.T
        are_last = np.append(at[1:] != at[:-1], True)
        spent: list[int] = []
        for kind, index, is_last in zip(
            kinds.tolist(), indices.tolist(), are_last.tolist(), strict=False
        ):
            if kind == RUN:
                self._run(index, spent)
            elif kind == DEATH:
                spent.append(self.value_of[index])
            elif kind == START:
                self._reshard(index)
            elif kind == WAIT:
                self.steps.append({"do": "wait", "target": self.value_of[index]})
            else:
                self._copy_with_host(index, leaves=kind == OFFLOAD)
            if is_last and spent:
                self.steps.append({"do": "free", "values": spent})
                spent = []

    def _agenda(self) -> Ints:
        """Each tick, with what happens to which run, reshard, trip or life. Buckets go first."""
        runs, uses, lives, reshards, trips, buckets = self._timed.events
        order = [
            *(reshard for bucket in buckets for reshard in bucket),
            *reshards.ready.argsort().tolist(),
        ]
        resharding = np.array(list(dict.fromkeys(order)), dtype=np.int64)
        is_freed = lives.last != END
        is_freed[uses.life[runs.donor[runs.donor != ABSENT]]] = False
        dying = np.flatnonzero(is_freed)
        targets = reshards.target[resharding]
        each_trip = np.arange(len(trips.source))
        happenings = (
            (runs.at, RUN, np.arange(len(runs.at))),
            (lives.born[targets], START, resharding),
            (lives.born[trips.host], OFFLOAD, each_trip),
            (lives.born[trips.target], RELOAD, each_trip),
            (reshards.ready[resharding], WAIT, targets),
            (trips.stored, WAIT, trips.host),
            (trips.ready, WAIT, trips.target),
            (lives.last[dying], DEATH, dying),
        )
        rows = np.concatenate(
            [np.stack((at, np.full_like(at, kind), index), 1) for at, kind, index in happenings]
        )
        agenda: Ints = rows[rows[:, 0].argsort(kind="stable")]
        return agenda

    def _reshard(self, reshard: int) -> None:
        reshards, layouts = self._timed.events.reshards, self._layouts
        copy, life = reshards.copy[reshard], int(reshards.target[reshard])
        route = layouts.routes[layouts.copy_route[copy]]
        self._workspace(int(self._timed.placed.scratch[reshard]), route.price.scratch_bytes)
        tensor, source = (
            layouts.copies[copy][0].tensor,
            self._existing(int(reshards.source[reshard])),
        )
        self.value_of[life] = self._start(
            tensor,
            source,
            route.hops,
            self._offset_of_life[life],
            bool(reshards.is_background[reshard]),
        )

    def _copy_with_host(self, trip: int, leaves: bool) -> None:
        trips = self._timed.events.trips
        original, host, reloaded = (int(lives[trip]) for lives in trips[:3])
        source, target = (original, host) if leaves else (host, reloaded)
        self.value_of[target] = len(self.values)
        on_device = self.values[self.value_of[original]]
        self.values.append(_on_host(on_device) if leaves else on_device)
        self.offsets.append(self._offset_of_life[target])
        ends = {"source": self.value_of[source], "target": self.value_of[target]}
        self.steps.append({"do": "offload" if leaves else "reload", **ends})

    def _workspace(self, offset: int, size_bytes: int) -> None:
        """Notes the scratch of the step that is written next."""
        if size_bytes:
            step = len(self.steps)
            self.workspaces.append({"offset": offset, "size_bytes": size_bytes, "step": step})

    def _run(self, run: int, spent: list[int]) -> None:
        """Writes a node's steps. The slices that were made for it alone are `spent`."""
        node, (operands, results, cost), is_repeat, first_use, life, donor = self._runs[run]
        inputs, use = [], first_use
        for read, (views, slices) in zip(node.reads, operands, strict=True):
            value = self.value_of.get(self._life_of_use[use])
            if value is None:
                value = self._existing(self._life_of_use[use])
            if views:
                for (view, output), made in zip(read.views, views, strict=True):
                    value = self._view(view, value, made)[output]
            if slices:
                value = self._start(read.tensor, value, slices, int(self._timed.placed.slices[use]))
                self.steps.append({"do": "wait", "target": value})
                spent += [] if read.holds else [value]
            inputs.append(value)
            use += 1
        op = node.op
        if op is None:
            return self._deliver(node.reads[0], inputs[0])
        outputs, names = [], op.outputs
        for buffer, made_value in zip(node.writes, results.values, strict=True):
            self.value_of[life] = self._latest[buffer] = value = len(self.values)
            self.values.append({**made_value, "tensor": names[buffer.output]})
            self.offsets.append(self._offset_of_life[life])
            outputs.append(value)
            life += 1
        if cost.workspace_bytes:
            self._workspace(int(self._timed.placed.workspaces[run]), cost.workspace_bytes)
        step = self._step("recompute" if is_repeat else "compute", op, inputs, outputs)
        if donor != ABSENT:
            step["overwrites"] = slot = donor - first_use
            self.reuses.append({"donor": op.inputs[slot], "op": step["op"], "receiver": names[0]})
        if cost.pieces:
            step["pieces"] = cost.pieces

    def _step(self, action: str, op: Op, inputs: list[int], outputs: list[int]) -> JsonObject:
        step: JsonObject = {"do": action, "inputs": inputs, "op": op.name, "outputs": outputs}
        if not inputs:
            del step["inputs"]
        if not outputs:
            del step["outputs"]
        self.steps.append(step)
        return step

    def _deliver(self, read: Read, value: int) -> None:
        # A sum that needed no reduction is in the caller's hands already.
        if read.tensor.role != "gradient" or value != self.given.get(read.tensor.name):
            self.steps.append({"do": "deliver", "value": value})
        self._delivered[read] = self.given.get(read.tensor.name, value)

    def _view(self, op: Op, source: int, made: _Results) -> list[int]:
        key = (source, id(op), made)
        outputs = self._viewed.get(key)
        if outputs is None:
            outputs = self._viewed[key] = []
            for value, name in zip(made.values, op.outputs, strict=True):
                outputs.append(len(self.values))
                self.values.append({**value, "tensor": name})
                self.offsets.append(None)
            self._step("view", op, [source], outputs)
        return outputs

    def _start(
        self, tensor: Tensor, source: int, hops: Sequence[Hop], offset: int, hides: bool = False
    ) -> int:
        target = self._owner(tensor, hops[-1].after, offset)
        collectives = collectives_of(tensor, hops)
        step = {"collectives": collectives, "do": "start", "source": source, "target": target}
        self.steps.append({"background": True, **step} if hides else step)
        return target

    def _existing(self, life: int) -> int:
        if life in self.value_of:
            return self.value_of[life]
        original: Buffer | Read = self._space.flow.buffers[self._buffer_of_life[life]]
        while isinstance(original, Buffer) and original.alias_of:
            original = original.alias_of
        if isinstance(original, Read):
            return self._delivered[original]
        return self.given[original.tensor.name] if original.is_resident else self._latest[original]

    def _owner(self, tensor: Tensor, layout: Layout, offset: int | None = None) -> int:
        value = _nameless(tensor.shape, layout, local_bytes(tensor, layout, self._space.mesh))
        self.values.append({**value, "tensor": tensor.name})
        self.offsets.append(offset)
        return len(self.values) - 1


def collectives_of(tensor: Tensor, hops: Sequence[Hop]) -> list[JsonObject]:
    return [
        {"axis": hop.axis, "kind": hop.kind, "layout": format_layout(hop.after, tensor.shape)}
        for hop in hops
    ]


def without_empty(content: JsonObject) -> JsonObject:
    """Leaves out the fields that are empty or zero, for a record whose defaults are so."""
    return {name: field for name, field in content.items() if field}


def _nameless(shape: Shape, layout: Layout, size_bytes: int) -> JsonObject:
    return without_empty({"layout": format_layout(layout, shape), "size_bytes": size_bytes})


def _on_host(value: JsonObject) -> JsonObject:
    return without_empty(
        {"layout": value.get("layout"), "on_host": True, "tensor": value["tensor"]}
    )


def _view_results(shapes: tuple[Shape, ...], layouts: tuple[Layout, ...]) -> _Results:
    return _Results([_nameless(*pair, 0) for pair in zip(shapes, layouts, strict=True)])
