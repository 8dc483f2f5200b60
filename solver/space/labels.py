"""Which layouts are on offer to an op or a parameter that decides for itself."""

import math
from collections.abc import Hashable, Iterator
from itertools import product
from typing import NamedTuple

from meshplan.schemas.errors import InputError
from meshplan.schemas.graph import Op, Tensor, Variant
from meshplan.schemas.layout import PARTIAL, REPLICATED, Layout, Placement, Shard
from meshplan.simulator.cost.layouts import Mesh, can_rest, is_legal, plainly, replicated
from meshplan.simulator.cost.strategies import (
    AxisStrategy,
    Sharding,
    Split,
    Strategy,
    allows,
    combine,
)
from meshplan.solver.space.factors import Atom, Factors
from meshplan.solver.space.flow import Flow, Node

# An op with less than this share of the largest op's FLOPs does not make an atom worth cutting.
HEAVY_SHARE = 1e-3


class Label(NamedTuple):
    """A strategy, and per mesh axis the identity of the atom that it cuts, if any."""

    strategy: Strategy
    atoms: tuple[Hashable | None, ...]
    variant: Variant | None = None


class Offers:
    """The labels of ops and parameters, and the atoms that are worth cutting."""

    def __init__(self, flow: Flow, mesh: Mesh) -> None:
        self._shardings, self.mesh = flow.shardings, mesh
        self._pinned, self._may_hold = flow.pinned.layouts, flow.may_hold
        self._trained = {tensor.gradient_of for tensor in flow.graph.tensors}
        self.batch_atoms: set[Hashable] = set()
        self.parameter_atoms: set[Hashable] = set()
        self.useful: set[Hashable] = set()
        if not mesh:
            return
        self.factors = Factors(flow)
        inputs = [t for t in flow.graph.tensors if t.role == "input" and t.shape]
        for tensor in [t for t in inputs if t.batch_dim is not None] or inputs:
            atoms = self.factors.of_dim(tensor, tensor.batch_dim or 0)
            self.batch_atoms.update(atom.identity for atom in atoms)
        for tensor in flow.graph.tensors:
            for dim in range(len(tensor.shape) if tensor.role == "parameter" else 0):
                self.parameter_atoms.update(a.identity for a in self.factors.of_dim(tensor, dim))
        self.useful |= self.batch_atoms
        dense = [node.op for node in flow.nodes if node.op and node.is_dense]
        heavy_flops = HEAVY_SHARE * max((op.flops for op in dense), default=0.0)
        for op in dense:
            if op.flops >= heavy_flops:
                for factor, size in self._shardings[op.name].factors.items():
                    atoms = self.factors.of_factor(op, factor, size)
                    self.useful.update(atom.identity for atom in self._leading(atoms))

    def for_op(self, node: Node, op: Op) -> list[Label]:
        sharding = self._shardings[op.name]
        along_axis: dict[AxisStrategy, Hashable | None] = {sharding.whole: None}
        if self.mesh:
            along_axis |= dict(self._splits(node, op, sharding))
            along_axis |= dict.fromkeys((*sharding.partials, *sharding.table))
        pins = {
            operand: layout
            for operand, name in enumerate(op.outputs, len(op.inputs))
            if (layout := self._pinned.get(name))
        }
        labels = self._combinations(sharding, along_axis, pins)
        if not labels:
            asked = (
                sharding.placing(operand, p) for operand, layout in pins.items() for p in layout
            )
            labels = self._combinations(
                sharding, along_axis | dict.fromkeys(filter(None, asked)), pins
            )
        if not labels:
            raise InputError(
                f"The rule of op {op.name!r}, {op.rule!r}, cannot give its result the pinned "
                "layout. Pin another layout."
            )
        return [label._replace(variant=v) for label in labels for v in op.variants] or labels

    def _combinations(
        self, sharding: Sharding, along_axis: dict[AxisStrategy, Hashable], pins: dict[int, Layout]
    ) -> list[Label]:
        labels = []
        for per_axis in product(along_axis, repeat=len(self.mesh)):
            strategy = combine(sharding, per_axis)
            if allows(sharding, strategy, self.mesh) and all(
                plainly(strategy[operand], sharding.shapes[operand], self.mesh) == layout
                for operand, layout in pins.items()
            ):
                labels.append(Label(strategy, tuple(along_axis[s] for s in per_axis)))
        return labels

    def for_parameter(self, tensor: Tensor) -> list[Label]:
        """Every way to give each axis a dim, or none.

        Where gradients may be held back, a second layout is that of the gradient's standing sum.
        """
        layouts = []
        for dims in product([None, *range(len(tensor.shape))], repeat=len(self.mesh)):
            layout = self._resting(tensor, dims)
            plain = plainly(layout, tensor.shape, self.mesh)
            is_allowed = self._pinned.get(tensor.name, plain) == plain
            if is_allowed and can_rest(layout, tensor.shape, self.mesh):
                layouts.append(layout)
        atoms = (None,) * len(self.mesh)
        if not (self._may_hold and tensor.name in self._trained):
            return [Label((layout,), atoms) for layout in layouts]
        return [
            Label((layout, summed), atoms)
            for layout in layouts
            for summed in product(*((placement, PARTIAL) for placement in layout))
            if is_legal(summed, self.mesh)
        ]

    def for_input(self, tensor: Tensor, is_local: bool) -> Layout:
        if not is_local or tensor.batch_dim is None:
            return replicated(self.mesh)
        layout = self._resting(tensor, (tensor.batch_dim,) * len(self.mesh))
        if not can_rest(layout, tensor.shape, self.mesh):
            raise InputError(
                f"Input {tensor.name!r} has {tensor.shape[tensor.batch_dim]} rows, which leaves "
                f"one of {math.prod(self.mesh)} ranks with none. Use a larger batch, or give "
                "every rank the whole batch."
            )
        return layout

    def _resting(self, tensor: Tensor, dims: tuple[int | None, ...]) -> Layout:
        """Names each cut by the dim's first atom where that is the same cut, as ops will."""
        layout: list[Placement] = []
        for dim in dims:
            if dim is None:
                layout.append(REPLICATED)
                continue
            ranks = math.prod(n for n, other in zip(self.mesh, dims, strict=True) if other == dim)
            atoms = self.factors.of_dim(tensor, dim)
            is_even = atoms and atoms[0].size % ranks == 0
            layout.append(Shard(dim, 1, atoms[0].size if is_even else tensor.shape[dim]))
        return tuple(layout)

    def _splits(
        self, node: Node, op: Op, sharding: Sharding
    ) -> Iterator[tuple[AxisStrategy, Hashable]]:
        useful: list[tuple[str, Atom]] = []
        leading: list[tuple[str, Atom]] = []
        for factor, size in sharding.factors.items():
            atoms = self.factors.of_factor(op, factor, size)
            useful += [(factor, a) for a in atoms if a.identity in self.useful and self._fits(a)]
            leading += [(factor, atom) for atom in self._leading(atoms)]
        # A light op gains nothing from a cut that no heavy op can take.
        is_light = not node.is_dense and not _contracts(sharding)
        for factor, atom in useful if is_light and useful else useful + leading:
            yield sharding.splitting(Split(factor, atom.outer, atom.size)), atom.identity

    def _leading(self, atoms: list[Atom]) -> list[Atom]:
        """The outermost atoms that the axes can cut; or the whole factor, if they can cut none."""
        chosen: list[Atom] = []
        for ranks in self.mesh:
            chosen += [atom for atom in atoms if is_legal(_cut(atom), (ranks,))][:1]
            chosen += [atom for atom in atoms if atom.size % ranks == 0][:1]
        is_short_batch = atoms[0].identity in self.batch_atoms and (
            atoms[0].size % math.prod(self.mesh)
        )
        if is_short_batch:
            chosen += atoms[1:2]
        whole = Atom(1, math.prod(atom.size for atom in atoms), tuple(atoms))
        return list(dict.fromkeys(chosen)) or [whole]

    def _fits(self, atom: Atom) -> bool:
        return any(is_legal(_cut(atom), (ranks,)) for ranks in self.mesh)


def _cut(atom: Atom) -> Layout:
    return (Shard(0, atom.outer, atom.size),)


def _contracts(sharding: Sharding) -> bool:
    """Whether the op combines inputs of which none has all its factors, or sums over one."""
    if sharding.rule is None or sharding.input_count < 2:
        return False
    has_all = [
        {f for dim in o for f in dim} >= sharding.factors.keys() for o in sharding.rule.operands
    ]
    return not (any(has_all[: sharding.input_count]) and all(has_all[sharding.input_count :]))
