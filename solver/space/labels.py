"""Which layouts are on offer to an op or a parameter that decides for itself."""

import math
from collections.abc import Hashable, Iterable, Iterator, Sequence
from itertools import product, starmap
from typing import NamedTuple

from meshplan.schemas.errors import InputError
from meshplan.schemas.graph import Graph, Op, Tensor, Variant
from meshplan.schemas.layout import PARTIAL, REPLICATED, Layout, Placement, Shard
from meshplan.simulator.cost.dense import attention_of
from meshplan.simulator.cost.layouts import (
    Mesh,
    can_rest,
    is_legal,
    local_bytes,
    plainly,
    replicated,
)
from meshplan.simulator.cost.parallel.context import SEQUENCE_DIM
from meshplan.simulator.cost.parallel.states import first_states, regathering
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


class Way(NamedTuple):
    """An op's strategy along one axis, and the identity of the atom that it cuts, if any."""

    strategy: AxisStrategy
    atom: Hashable | None


Dims = tuple[int | None, ...]
"""For each mesh axis, the dim that it cuts, if any."""


class Offers:
    """The labels of ops and parameters, and the atoms that are worth cutting."""

    has_roles = False

    def __init__(self, flow: Flow, mesh: Mesh) -> None:
        self._shardings, self.mesh = flow.shardings, mesh
        self._pinned, self._may_hold = flow.pinned.layouts, flow.may_hold
        self._trained = {tensor.gradient_of for tensor in flow.graph.tensors if flow.may_hold}
        self._queries = flow.graph.per_op(_queries_of)
        self.stateful = first_states(flow.graph) if flow.may_shard_state else {}
        self.batch_atoms: set[Hashable] = set()
        self.parameter_atoms: set[Hashable] = set()
        self.useful: set[Hashable] = set()
        self._is_batch_short = False
        if mesh:
            self._find_atoms(flow)

    def state_axes(self, parameter: Tensor) -> list[int]:
        """The axes that may shard a parameter, its gradient and its state to save room."""
        return list(range(len(self.mesh)))

    def tensor_axes(self, parameter: Tensor) -> list[int]:
        """The axes that are there to split its matmuls."""
        return []

    def must_lead(self, op: Op) -> bool:
        """Whether an op decides for itself even where it could follow an operand."""
        return False

    def _find_atoms(self, flow: Flow) -> None:
        self.factors = Factors(flow)
        self._find_given_atoms(flow)
        self._find_useful_atoms(flow)

    def _find_given_atoms(self, flow: Flow) -> None:
        given = [buffer.tensor for buffer in flow.given]
        inputs = [t for t in given if t.role == "input" and t.shape]
        for tensor in [t for t in inputs if t.batch_dim is not None] or inputs:
            atoms = self.factors.of_dim(tensor, tensor.batch_dim or 0)
            self.batch_atoms.update(atom.identity for atom in atoms)
            self._is_batch_short |= tensor.shape[tensor.batch_dim or 0] % math.prod(self.mesh) > 0
        for tensor in given:
            for dim in range(len(tensor.shape) if tensor.role == "parameter" else 0):
                self.parameter_atoms.update(a.identity for a in self.factors.of_dim(tensor, dim))

    def _find_useful_atoms(self, flow: Flow) -> None:
        self.useful |= self.batch_atoms
        dense, ranks = [n.op for n in flow.nodes if n.op and n.is_dense], self._useful_ranks()
        heavy_flops = HEAVY_SHARE * max((op.flops for op in dense), default=0.0)
        factors = {
            tuple(self._cuttable(op, factor, size))
            for op in dense
            if op.flops >= heavy_flops
            for factor, size in self._shardings[op.name].factors.items()
        }
        for atoms in factors:
            self.useful.update(atom.identity for atom in self._leading(list(atoms), ranks))

    def _useful_ranks(self) -> Mesh:
        """The sizes of the axes that may cut any factor."""
        return self.mesh

    def _cuttable(self, op: Op, factor: str, size: int) -> list[Atom]:
        """A factor's atoms. Attention cuts its queries only where the batch cannot do as much."""
        is_withheld = factor == self._queries[op.name] and not self._is_batch_short
        return [] if is_withheld else self.factors.of_factor(op, factor, size)

    def for_op(self, node: Node, op: Op) -> list[Label]:
        sharding = self._shardings[op.name]
        pins = {
            operand: layout
            for operand, name in enumerate(op.outputs, len(op.inputs))
            if (layout := self._pinned.get(name))
        }
        labels = self._legal(sharding, self._ways(node, op, sharding), pins)
        if not labels:
            asked = [
                sharding.placing(operand, p) for operand, layout in pins.items() for p in layout
            ]
            ways = dict(self._axis_ways(node, op, sharding, self.mesh))
            ways |= dict.fromkeys(filter(None, asked))
            every = product(starmap(Way, ways.items()), repeat=len(self.mesh))
            labels = self._legal(sharding, every, pins)
        if not labels:
            raise InputError(
                f"The rule of op {op.name!r}, {op.rule!r}, cannot give its result the pinned "
                "layout. Pin another layout."
            )
        return [label._replace(variant=v) for label in labels for v in op.variants] or labels

    def _ways(self, node: Node, op: Op, sharding: Sharding) -> Iterator[Sequence[Way]]:
        """The candidates, each with a way for every axis."""
        return product(self._axis_ways(node, op, sharding, self.mesh), repeat=len(self.mesh))

    def _axis_ways(self, node: Node, op: Op, sharding: Sharding, ranks: Mesh) -> list[Way]:
        """The ways along an axis of any of these sizes."""
        ways: dict[AxisStrategy, Hashable | None] = {sharding.whole: None}
        if ranks:
            ways |= dict(self._splits(node, op, sharding, ranks))
            ways |= dict.fromkeys((*sharding.partials, *sharding.table))
        return list(starmap(Way, ways.items()))

    def _legal(
        self, sharding: Sharding, candidates: Iterable[Sequence[Way]], pins: dict[int, Layout]
    ) -> list[Label]:
        labels: dict[Strategy, Label] = {}
        for ways in candidates:
            strategy = combine(sharding, tuple([way.strategy for way in ways]))
            if allows(sharding, strategy, self.mesh) and all(
                plainly(strategy[operand], sharding.shapes[operand], self.mesh) == layout
                for operand, layout in pins.items()
            ):
                labels.setdefault(strategy, Label(strategy, tuple([way.atom for way in ways])))
        return list(labels.values())

    def for_parameter(self, tensor: Tensor) -> list[Label]:
        """Each label has three layouts: the parameter's, its state's, and its gradient's sum's.

        The state differs under ZeRO-1, and the sum where its reduction is held back.
        """
        every = product([None, *range(len(tensor.shape))], repeat=len(self.mesh))
        layouts = self._restable(tensor, self._parameter_dims(tensor))
        atoms, is_held = (None,) * len(self.mesh), self._may_hold and tensor.name in self._trained
        return [
            Label((layout, state, summed), atoms)
            for layout in layouts or self._restable(tensor, every)
            for state in (layout, *self._sharded_state(tensor, layout))
            for summed in (self._sums(tensor, layout, state) if is_held else [state])
            if is_legal(summed, self.mesh)
        ]

    def _parameter_dims(self, tensor: Tensor) -> Iterator[Dims]:
        """Every way to give each axis a dim, or none."""
        return product([None, *range(len(tensor.shape))], repeat=len(self.mesh))

    def _restable(self, tensor: Tensor, candidates: Iterable[Dims]) -> list[Layout]:
        layouts = []
        for dims in candidates:
            layout = self._resting(tensor, dims)
            plain = plainly(layout, tensor.shape, self.mesh)
            is_allowed = self._pinned.get(tensor.name, plain) == plain
            if is_allowed and can_rest(layout, tensor.shape, self.mesh):
                layouts.append(layout)
        return layouts

    def _sharded_state(self, tensor: Tensor, layout: Layout) -> list[Layout]:
        """ZeRO-1's layout, if any: where no state axis cuts the parameter, all cut its state."""
        axes = self.state_axes(tensor) if tensor.name in self.stateful else []
        if not axes or any(layout[axis] != REPLICATED for axis in axes):
            return []
        own = [placement.dim if isinstance(placement, Shard) else None for placement in layout]
        states = (
            self._resting(tensor, tuple(dim if a in axes else cut for a, cut in enumerate(own)))
            for dim in range(len(tensor.shape))
        )
        legal = [state for state in states if regathering(state, layout, tensor.shape, self.mesh)]
        return sorted(legal, key=lambda state: local_bytes(tensor, state, self.mesh))[:1]

    def _sums(self, tensor: Tensor, layout: Layout, state: Layout) -> Iterator[Layout]:
        """The layouts in which a gradient may be summed over the passes."""
        if state != layout:
            return iter((state, tuple[Placement, ...](PARTIAL for _ in state)))
        return product(*((placement, PARTIAL) for placement in layout))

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

    def _resting(self, tensor: Tensor, dims: Dims) -> Layout:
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
        self, node: Node, op: Op, sharding: Sharding, ranks: Mesh
    ) -> Iterator[tuple[AxisStrategy, Hashable]]:
        useful: list[tuple[str, Atom]] = []
        leading: list[tuple[str, Atom]] = []
        for factor, size in sharding.factors.items():
            atoms = self._cuttable(op, factor, size)
            useful += [(factor, a) for a in atoms if a.identity in self.useful and _fits(a, ranks)]
            leading += [(factor, atom) for atom in self._leading(atoms, ranks)]
        # A light op gains nothing from a cut that no heavy op can take.
        is_light = not node.is_dense and not _contracts(sharding)
        for factor, atom in useful if is_light and useful else useful + leading:
            yield sharding.splitting(Split(factor, atom.outer, atom.size)), atom.identity

    def _leading(self, atoms: list[Atom], ranks: Mesh) -> list[Atom]:
        """The outermost atoms that the axes can cut; or the whole factor, if they can cut none."""
        if not atoms:
            return []
        chosen: list[Atom] = []
        for count in ranks:
            chosen += [atom for atom in atoms if is_legal(_cut(atom), (count,))][:1]
            chosen += [atom for atom in atoms if atom.size % count == 0][:1]
        if atoms[0].identity in self.batch_atoms and atoms[0].size % math.prod(ranks):
            chosen += atoms[1:2]
        whole = Atom(1, math.prod(atom.size for atom in atoms), tuple(atoms))
        return list(dict.fromkeys(chosen)) or [whole]


def _queries_of(graph: Graph, op: Op) -> str | None:
    """The factor that is the sequence of an attention's queries."""
    rule = graph.rule_of(op)
    dims = rule.inputs[0][SEQUENCE_DIM:] if rule and attention_of(op) else ()
    return dims[0][0] if dims and len(dims[0]) == 1 else None


def _fits(atom: Atom, ranks: Mesh) -> bool:
    return any(is_legal(_cut(atom), (count,)) for count in ranks)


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
