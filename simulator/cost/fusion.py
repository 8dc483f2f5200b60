"""Which operands pass through memory when a compiler fuses chains of light ops.

An op's depth is the most unfusable ops on any path to it within its phase. Fusable ops of one
depth can share a kernel, because nothing else has to run between them.
"""

from collections import defaultdict
from typing import NamedTuple

from meshplan.schemas.graph import Graph, Op, PhaseName
from meshplan.simulator.cost.dense import is_dense, matmul_of
from meshplan.simulator.cost.parallel.experts import COMBINE, DISPATCH

FUSED = "fused"
"""The kind of an op that a capture has made of several light ones."""
Touched = tuple[bool, ...]
"""For each input and then each output, whether the op reads or writes it in memory."""


class FusionGroup(NamedTuple):
    """The fusable ops that can share a kernel: those of one phase and depth."""

    phase: PhaseName
    depth: int


def touched_operands(graph: Graph) -> dict[str, Touched]:
    """The operands that pass through memory, by the name of each op that fuses."""
    return _Fusion(graph).touched()


class _Fusion:
    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._base = graph.base_of_view
        self._writer: dict[str, Op] = {}
        self._readers: defaultdict[str, list[Op]] = defaultdict(list)
        self._stage: dict[str, FusionGroup] = {}
        self._fusing: list[Op] = []
        ready: dict[str, FusionGroup] = {}
        for op in graph.ordered_ops:
            if op.view:
                continue
            bases = [self._base.get(name, name) for name in op.inputs]
            for name in bases:
                self._readers[name].append(op)
            self._writer.update(dict.fromkeys(op.outputs, op))
            stages = (ready[name] for name in bases if name in ready)
            depth = max((s.depth for s in stages if s.phase == op.phase), default=0)
            if can_fuse(graph, op):
                self._stage[op.name] = FusionGroup(op.phase, depth)
                self._fusing.append(op)
            else:
                depth += 1
            ready.update(dict.fromkeys(op.outputs, FusionGroup(op.phase, depth)))
        self._handed_over = {
            self._base.get(tensor.name, tensor.name)
            for tensor in graph.tensors
            if tensor.role != "activation"
        }
        self._sink_to_readers()

    def touched(self) -> dict[str, Touched]:
        loaded: set[tuple[FusionGroup, str]] = set()
        touched = {}
        for op in self._fusing:
            stage, loads = self._stage[op.name], []
            for name in op.inputs:
                writer = self._writer.get(self._base.get(name, name))
                is_inside = writer is not None and self._stage.get(writer.name) == stage
                loads.append(not is_inside and (stage, name) not in loaded)
                loaded.add((stage, name))
            touched[op.name] = (*loads, *(self._is_stored(name, stage) for name in op.outputs))
        return touched

    def _sink_to_readers(self) -> None:
        """Moves an op that could run early, such as one on saved values, to its readers."""
        for op in reversed(self._fusing):
            readers = (reader for name in op.outputs for reader in self._readers[name])
            stages = {self._stage.get(r.name) for r in readers if r.phase == op.phase}
            if len(stages) == 1 and (stage := stages.pop()):
                self._stage[op.name] = stage

    def _is_stored(self, name: str, stage: FusionGroup) -> bool:
        """Whether a result is written out. Fused readers in a later phase pay for their own."""
        stages = [self._stage.get(reader.name) for reader in self._readers[name]]
        return name in self._handed_over or any(
            other is None or (other != stage and other.phase == stage.phase) for other in stages
        )


def can_fuse(graph: Graph, op: Op) -> bool:
    """Whether an op is light and transparent. The optimizer is not compiled."""
    is_opaque = op.rule is None or op.time_s is not None or op.impure or op.updates
    if op.kind in (DISPATCH, COMBINE):  # they may exchange rows with other ranks
        return False
    if is_opaque or op.variants or op.phase == "optimizer" or is_dense(graph, op):
        return False
    if op.kind == FUSED:  # a sum of products has the rule of a matmul
        return True
    return matmul_of(graph.rule_of(op)) is None and "attention" not in op.kind.lower()
