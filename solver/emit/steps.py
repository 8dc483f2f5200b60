"""Writes timed events as a plan's steps and values, in the form of their JSON."""

from collections.abc import Iterator, Sequence
from itertools import groupby
from operator import itemgetter
from typing import Any

import numpy as np

from meshplan.schemas.graph import Op, Tensor
from meshplan.schemas.layout import Layout, format_layout
from meshplan.simulator.cost.collectives import Hop
from meshplan.simulator.cost.layouts import local_bytes
from meshplan.solver.schedule.events import END, position_of
from meshplan.solver.schedule.schedule import Timed
from meshplan.solver.space.flow import Buffer, Read
from meshplan.solver.space.tables import ABSENT

JsonObject = dict[str, Any]
ON_HOST = {"size_bytes": 0, "on_host": True}

# What can happen at one tick, in this order.
RUN, START, OFFLOAD, RELOAD, WAIT, DEATH = range(6)


class StepWriter:
    """The values, steps and offsets of some events, which it writes as it is made."""

    def __init__(self, timed: Timed) -> None:
        self._timed, self._space, self._layouts = timed, timed.space, timed.layouts
        self.values: list[JsonObject] = []
        self.offsets: list[int | None] = []
        self.steps: list[list[JsonObject]] = [[], [], []]
        self.workspaces: list[JsonObject] = []
        self.reuses: list[JsonObject] = []
        self.value_of: dict[int, int] = {}
        self._out = self.steps[0]
        self._delivered: dict[Read, int] = {}
        self._viewed: dict[tuple[int, str, tuple[Layout, ...]], list[int]] = {}
        self._latest: dict[Buffer, int] = {}
        runs, uses, lives, *_ = timed.events
        self._runs: list[list[int]] = np.stack(
            (runs.node, runs.is_repeat, runs.first_use[:-1], runs.first_result[:-1], runs.donor), 1
        ).tolist()
        self._life_of_use: list[int] = uses.life.tolist()
        self._buffer_of_life: list[int] = lives.buffer.tolist()
        self._offset_of_life: list[int] = timed.placed.lives.tolist()
        self.given = {
            tensor.name: self._owner(tensor, port.layouts[self._layouts.labels[port.group.index]])
            for tensor, port in self._space.standing
        }
        for name in self._space.host_state:
            self.values[self.given[name]] |= ON_HOST
        self._write()

    def _write(self) -> None:
        nodes = self._space.flow.nodes
        for at, happenings in groupby(self._agenda(), key=itemgetter(0)):
            self._out = self.steps[nodes[position_of(at)].phase]
            spent: list[int] = []
            for _, kind, index in happenings:
                if kind == RUN:
                    spent += self._run(index)
                elif kind == START:
                    self._reshard(index)
                elif kind in (OFFLOAD, RELOAD):
                    self._copy_with_host(index, leaves=kind == OFFLOAD)
                elif kind == WAIT:
                    self._out.append({"do": "wait", "target": self.value_of[index]})
                else:
                    spent.append(self.value_of[index])
            if spent:
                self._out.append({"do": "free", "values": spent})

    def _agenda(self) -> Iterator[list[int]]:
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
        yield from rows[rows[:, 0].argsort(kind="stable")].tolist()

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
        self.values.append(self.values[self.value_of[original]] | (ON_HOST if leaves else {}))
        self.offsets.append(self._offset_of_life[target])
        ends = {"source": self.value_of[source], "target": self.value_of[target]}
        self._out.append({"do": "offload" if leaves else "reload", **ends})

    def _workspace(self, offset: int, size_bytes: int) -> None:
        """Notes the scratch of the step that is written next."""
        if size_bytes:
            step = sum(map(len, self.steps))
            self.workspaces.append({"step": step, "offset": offset, "size_bytes": size_bytes})

    def _run(self, run: int) -> list[int]:
        """Writes a node's steps. Returns the slices that were made for it alone."""
        index, is_repeat, first_use, first_result, donor = self._runs[run]
        space, node = self._space, self._space.flow.nodes[index]
        strategy = space.strategy(node, self._layouts.labels)
        inputs, slices = [], []
        for read, wanted in zip(node.reads, strategy, strict=False):
            value = self._existing(self._life_of_use[first_use + read.slot])
            if read.views:
                passage = space.passage(space.grouping.chain[read], wanted)
                for view, view_strategy in zip(read.views, passage.views, strict=True):
                    value = self._view(view.op, value, view_strategy[1:])[view.output]
                if passage.viewed != wanted:
                    offset = int(self._timed.placed.slices[first_use + read.slot])
                    value = self._start(read.tensor, value, space.slices(read, wanted), offset)
                    self._out.append({"do": "wait", "target": value})
                    slices.append(value)
            inputs.append(value)
        op = node.op
        if op is None:
            read = node.reads[0]
            # A sum that needed no reduction is in the caller's hands already.
            if read.tensor.role != "gradient" or inputs[0] != self.given.get(read.tensor.name):
                self._out.append({"do": "deliver", "value": inputs[0]})
            self._delivered[read] = self.given.get(read.tensor.name, inputs[0])
            return [] if read.holds else slices
        outputs, cost = [], self._layouts.cost(node)
        for output, buffer in enumerate(node.writes):
            life, layout = first_result + output, strategy[len(inputs) + output]
            value = self._value(
                buffer.tensor, layout, cost.output_bytes[output], self._offset_of_life[life]
            )
            self.value_of[life] = self._latest[buffer] = value
            outputs.append(value)
        self._workspace(int(self._timed.placed.workspaces[run]), cost.workspace_bytes)
        action = "recompute" if is_repeat else "compute"
        step: JsonObject = {"do": action, "op": op.name, "inputs": inputs, "outputs": outputs}
        if cost.pieces:
            step["pieces"] = cost.pieces
        if donor != ABSENT:
            step["overwrites"] = slot = donor - first_use
            self.reuses.append({"op": op.name, "donor": op.inputs[slot], "receiver": op.outputs[0]})
        self._out.append(step)
        return slices

    def _view(self, op: Op, source: int, layouts: tuple[Layout, ...]) -> list[int]:
        key = (source, op.name, layouts)
        outputs = self._viewed.get(key)
        if outputs is None:
            tensors = self._space.graph.tensor_by_name
            outputs = self._viewed[key] = [
                self._value(tensors[name], layout, 0, None)
                for name, layout in zip(op.outputs, layouts, strict=True)
            ]
            self._out.append({"do": "view", "op": op.name, "inputs": [source], "outputs": outputs})
        return outputs

    def _start(
        self, tensor: Tensor, source: int, hops: Sequence[Hop], offset: int, hides: bool = False
    ) -> int:
        target = self._owner(tensor, hops[-1].after, offset)
        step = {"do": "start", "source": source, "target": target, "background": hides}
        self._out.append(step | {"collectives": collectives_of(tensor, hops)})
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
        return self._value(tensor, layout, local_bytes(tensor, layout, self._space.mesh), offset)

    def _value(self, tensor: Tensor, layout: Layout, size_bytes: int, offset: int | None) -> int:
        text = format_layout(layout, tensor.shape)
        self.values.append({"tensor": tensor.name, "layout": text, "size_bytes": size_bytes})
        self.offsets.append(offset)
        return len(self.values) - 1


def collectives_of(tensor: Tensor, hops: Sequence[Hop]) -> list[JsonObject]:
    return [
        {"kind": hop.kind, "axis": hop.axis, "layout": format_layout(hop.after, tensor.shape)}
        for hop in hops
    ]
