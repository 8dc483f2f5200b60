"""The layouts on offer where degrees of parallelism give each mesh axis a role.

A data axis cuts the batch and a context axis the sequence, and both may shard the model's state.
A tensor axis cuts the weights, and between them the sequence. An expert axis shares out the
experts. Axes of one role take one cut together, so more axes bring no more labels.
"""

import math
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from itertools import product

from meshplan.schemas.degrees import AxisRole, Roles
from meshplan.schemas.errors import InputError
from meshplan.schemas.graph import Op, Tensor
from meshplan.schemas.layout import PARTIAL, REPLICATED, Layout, Placement
from meshplan.simulator.cost.dense import attention_of
from meshplan.simulator.cost.layouts import Mesh, plainly
from meshplan.simulator.cost.parallel.context import SEQUENCE_DIM
from meshplan.simulator.cost.parallel.experts import (
    CHOICES,
    COMBINE,
    DISPATCH,
    MATRICES,
    dispatched_ops,
)
from meshplan.simulator.cost.prices import weight_tensors
from meshplan.simulator.cost.strategies import Sharding, Split
from meshplan.solver.space.factors import Atom, DimCut, Factors
from meshplan.solver.space.flow import Flow, Node
from meshplan.solver.space.labels import Dims, Label, Offers, Way

_HEADS_DIM = 1
Ways = dict[int, Way]
"""One choice for the axes of a role: a way for each of them."""


class RoleOffers(Offers):
    """The labels that the axes' roles leave."""

    has_roles = True

    def __init__(self, flow: Flow, mesh: Mesh, roles: Sequence[Roles]) -> None:
        self._graph, self._roles = flow.graph, roles
        self._ranks = {
            role: math.prod(n for n, own in zip(mesh, roles, strict=True) if own.dense == role)
            for role in ("data", "context", "tensor")
        }
        self._has_expert_axes = any(own.experts == "expert" for own in roles)
        forward = (op for op in flow.graph.ops if op.phase == "forward" and attention_of(op))
        self._attentions = [op for op in forward if len(flow.graph.shapes(op.inputs)[0]) == 4]
        self._sequences = self._sequence_dims()
        self._tokens: dict[AxisRole, set[Hashable]] = {}
        self._experts: set[Hashable] = set()
        self._expert_ops = dispatched_ops(flow.graph)
        super().__init__(flow, mesh)
        self._require_room(flow)

    def state_axes(self, parameter: Tensor) -> list[int]:
        return self._axes(self._is_of_experts(parameter), "data", "context")

    def tensor_axes(self, parameter: Tensor) -> list[int]:
        return self._axes(self._is_of_experts(parameter), "tensor")

    def _find_atoms(self, flow: Flow) -> None:
        self.factors = Factors(flow, self._wanted_cuts())
        self._find_given_atoms(flow)
        self._tokens = {"data": self.batch_atoms, "context": set(), "tensor": set()}
        for tensor, dim in self._sequences:
            atoms = self.factors.of_dim(tensor, dim)
            # The innermost part deals the tokens out in turn, which balances causal attention.
            if self._ranks["context"] > 1:
                own = _best(atoms[::-1], self._ranks["context"])
                self._tokens["context"].update(atom.identity for atom in own)
                atoms = [atom for atom in atoms if atom not in own] or atoms
            self._tokens["tensor"].update(a.identity for a in _best(atoms, self._ranks["tensor"]))
        for op in flow.graph.ops:
            if op.kind in MATRICES:
                matrices = flow.graph.tensor_by_name[(op.inputs + op.outputs)[MATRICES[op.kind]]]
                self._experts.update(atom.identity for atom in self.factors.of_dim(matrices, 0))
        self._find_useful_atoms(flow)

    def _sequence_dims(self) -> list[tuple[Tensor, int]]:
        """Those of attention's queries, or else that of the commonest [batch, sequence, width]."""
        tensors = self._graph.tensor_by_name
        if self._attentions:
            return [(tensors[op.inputs[0]], SEQUENCE_DIM) for op in self._attentions]
        rows = {t.shape[t.batch_dim] for t in self._graph.tensors if t.batch_dim is not None}
        by_length: defaultdict[int, list[tuple[Tensor, int]]] = defaultdict(list)
        weights, forward = (
            weight_tensors(self._graph),
            (op for op in self._graph.ops if op.phase == "forward"),
        )
        for tensor in (tensors[name] for op in forward for name in op.outputs):
            if len(tensor.shape) == 3 and tensor.shape[0] in rows and tensor.name not in weights:
                by_length[tensor.shape[1]].append((tensor, 1))
        return max(by_length.values(), key=len, default=[])

    def _wanted_cuts(self) -> Iterator[DimCut]:
        """Parts of their own for the context's ranks, in the sequence and in the heads."""
        context, tensor = self._ranks["context"], self._ranks["tensor"]
        for sequence, dim in self._sequences if context > 1 else ():
            if (length := sequence.shape[dim]) % context == 0:
                yield DimCut(sequence, dim, length // context)
        for op in self._attentions if context > 1 else ():
            for keys in map(self._graph.tensor_by_name.__getitem__, op.inputs[1:2]):
                if len(keys.shape) == 4 and keys.shape[_HEADS_DIM] % (context * tensor) == 0:
                    yield DimCut(keys, _HEADS_DIM, tensor)

    def _require_room(self, flow: Flow) -> None:
        ranks, graph = self._ranks, self._graph
        for tensor in graph.tensors:
            if tensor.batch_dim is not None and tensor.shape[tensor.batch_dim] < ranks["data"]:
                raise InputError(
                    f"These degrees leave {ranks['data']} data-parallel ranks, but "
                    f"{tensor.name!r} has {tensor.shape[tensor.batch_dim]} rows. Capture a batch "
                    f"of {ranks['data']} or more, or raise tp or cp."
                )
        length = max((tensor.shape[dim] for tensor, dim in self._sequences), default=0)
        if ranks["context"] > max(length, 1):
            found = f"a sequence of {length}" if length else "no sequence"
            raise InputError(f"cp is {ranks['context']}, but the graph has {found}. Lower cp.")
        sharers = math.prod(self.mesh[axis] for axis in self._axes(True, "expert"))
        if sharers > 1 and not (self._experts or flow.is_stage):
            raise InputError(
                f"ep is {sharers}, but the graph has no routed experts, as the mixtures of "
                "the transformers library have. Drop ep."
            )
        for op in (op for op in graph.ops if op.kind in MATRICES and sharers > 1):
            count = graph.shapes(op.inputs + op.outputs)[MATRICES[op.kind]][0]
            if count % sharers:
                raise InputError(
                    f"ep is {sharers}, which does not divide the {count} experts of {op.scope!r}. "
                    "Choose one that does."
                )
            if op.name not in self._expert_ops:
                raise InputError(
                    f"ep is {sharers}, but {op.scope!r} does not dispatch its tokens. Capture the "
                    "model again, without exact=True."
                )

    def _axes(self, is_of_experts: bool, *roles: AxisRole) -> list[int]:
        return [
            axis
            for axis, own in enumerate(self._roles)
            if (own.experts if is_of_experts else own.dense) in roles
        ]

    def _is_of_experts(self, parameter: Tensor) -> bool:
        atoms = self.factors.of_dim(parameter, 0) if parameter.shape else []
        return any(atom.identity in self._experts for atom in atoms)

    def must_lead(self, op: Op) -> bool:
        return self._has_expert_axes and op.kind in (DISPATCH, COMBINE)

    def for_op(self, node: Node, op: Op) -> list[Label]:
        """All dispatches and combines take one split of the tokens, the finest that is legal."""
        if not self.must_lead(op):
            return super().for_op(node, op)
        sharding, every = self._shardings[op.name], range(len(self.mesh))
        whole = Way(sharding.whole, None)
        ways = next(iter(self._by_tokens(op, every)), dict.fromkeys(every, whole))
        coarser = (
            [ways[axis] if axis < count else whole for axis in every]
            for count in range(len(every), -1, -1)
        )
        label = self._legal(sharding, coarser, {})[0]
        result = plainly(label.strategy[-1], sharding.shapes[-1], self.mesh)
        if self._pinned.get(op.outputs[0], result) != result:
            raise InputError(
                f"With expert parallelism, op {op.name!r} splits the tokens as the degrees say. "
                "Remove the pin on its layout."
            )
        return [label]

    def _ways(self, node: Node, op: Op, sharding: Sharding) -> Iterator[Sequence[Way]]:
        for chosen in product(*self._choices(node, op, sharding)):
            ways = {axis: way for own in chosen for axis, way in own.items()}
            yield [ways[axis] for axis in range(len(self.mesh))]

    def _choices(self, node: Node, op: Op, sharding: Sharding) -> Iterator[list[Ways]]:
        """For each set of axes that choose together, what it may choose."""
        is_of_experts, idle = op.name in self._expert_ops, list[int]()
        groups = [("data", "expert")] if is_of_experts else [("data",), ("context",)]
        for axes in filter(None, (self._axes(is_of_experts, *roles) for roles in groups)):
            own = self._by_tokens(op, axes)
            if attention_of(op) and self._roles[axes[0]].dense == "context":
                own += _alike(axes, self._by_heads(op))
            yield from [own] if own else []
            idle += [] if own else axes
        by_experts = [cut for cut in self._cuts(op) if cut[1].identity in self._experts]
        if by_experts and (axes := [axis for axis in self._axes(True, "expert") if axis in idle]):
            yield _alike(axes, [_cutting(sharding, *by_experts[0])])
            idle = [axis for axis in idle if axis not in axes]
        if idle:
            yield _alike(idle, self._free_ways(node, op, sharding, idle))
        if axes := self._axes(is_of_experts, "tensor"):
            free = self._free_ways(node, op, sharding, axes)
            weights = [way for way in free if way.atom in self.parameter_atoms]
            is_forced = node.is_dense and weights
            yield (
                _alike(axes, weights)
                if is_forced
                else _alike(axes, free) + self._by_tokens(op, axes)
            )

    def _cuts(self, op: Op) -> list[tuple[str, Atom]]:
        factors = self._shardings[op.name].factors.items()
        return [
            (name, atom)
            for name, size in factors
            for atom in self.factors.of_factor(op, name, size)
        ]

    def _by_tokens(self, op: Op, axes: Sequence[int]) -> list[Ways]:
        """Each axis cuts the part of the tokens that it cuts in the dense layers.

        There are several ways where an op has the tokens twice, as attention's scores do.
        """
        sharding, cuts = self._shardings[op.name], self._cuts(op)
        if sharding.rule and op.kind in (DISPATCH, COMBINE, *MATRICES):
            cuts = [cut for cut in cuts if (cut[0],) in sharding.rule.inputs[CHOICES]]
        ways: dict[int, list[Way]] = {}
        for axis in axes:
            tokens, shares = (
                self._tokens[self._roles[axis].dense],
                self._roles[axis].experts == "expert",
            )
            own = [_cutting(sharding, *cut) for cut in cuts if cut[1].identity in tokens]
            ways[axis] = [
                Way((shares and sharding.exchanging(strategy)) or strategy, atom)
                for strategy, atom in own
            ]
        whole = [Way(sharding.whole, None)]
        return [
            {axis: (own[: nth + 1] or whole)[-1] for axis, own in ways.items()}
            for nth in range(max(map(len, ways.values()), default=0))
        ]

    def _by_heads(self, op: Op) -> list[Way]:
        """Attention may trade its part of the sequence for a part of the heads."""
        return [
            _cutting(self._shardings[op.name], factor, atom)
            for factor, atom in self._cuts(op)
            if not self._is_token(atom) and atom.size % self._ranks["context"] == 0
        ]

    def _free_ways(self, node: Node, op: Op, sharding: Sharding, axes: list[int]) -> list[Way]:
        """All that does not cut the tokens."""
        ranks = math.prod(self.mesh[axis] for axis in axes)
        return self._axis_ways(node, op, sharding, (ranks,))

    def _is_token(self, atom: Atom) -> bool:
        return any(atom.identity in own for own in self._tokens.values())

    def _cuttable(self, op: Op, factor: str, size: int) -> list[Atom]:
        atoms = self.factors.of_factor(op, factor, size)
        is_taken = any(
            self._is_token(atom) or (self._has_expert_axes and atom.identity in self._experts)
            for atom in atoms
        )
        return [] if is_taken else atoms

    def _useful_ranks(self) -> Mesh:
        sides = (self._axes(is_of_experts, "tensor") for is_of_experts in (False, True))
        return tuple(math.prod(self.mesh[axis] for axis in axes) for axes in sides if axes)

    def _parameter_dims(self, tensor: Tensor) -> Iterator[Dims]:
        """The tensor axes cut a matrix. The state axes, or all but the first, may cut it too."""
        state, cutting = self.state_axes(tensor), self.tensor_axes(tensor)
        sharing = self._axes(True, "expert") if self._is_of_experts(tensor) else []
        dims = range(bool(sharing), len(tensor.shape))
        ranks = math.prod(self.mesh[axis] for axis in cutting)
        wide: list[int | None] = [dim for dim in dims if cutting and tensor.shape[dim] >= ranks]
        for cut in wide if wide and len(tensor.shape) > 1 else [None, *wide]:
            base = dict.fromkeys(sharing, 0) | dict.fromkeys(cutting, cut)
            options = [base] + [
                base | dict.fromkeys(axes, dim)
                for axes in (state, state[1:])
                for dim in dims
                if axes and dim != cut
            ]
            yield from (tuple(map(option.get, range(len(self.mesh)))) for option in options)

    def _sums(self, tensor: Tensor, layout: Layout, state: Layout) -> Iterator[Layout]:
        """Axes that are alike in role and placement hold a gradient back together."""
        cutting, together = self.tensor_axes(tensor), defaultdict[Hashable, list[int]](list)
        for axis in self.state_axes(tensor) + [a for a in cutting if layout[a] == REPLICATED]:
            together[axis in cutting, layout[axis]].append(axis)
        for are_held in product((False, True), repeat=len(together)):
            summed: list[Placement] = list(state)
            for axes, is_held in zip(together.values(), are_held, strict=True):
                for axis in axes if is_held else ():
                    summed[axis] = PARTIAL
            yield tuple(summed)


def _alike(axes: Sequence[int], ways: Sequence[Way]) -> list[Ways]:
    return [dict.fromkeys(axes, way) for way in ways]


def _cutting(sharding: Sharding, factor: str, atom: Atom) -> Way:
    return Way(sharding.splitting(Split(factor, atom.outer, atom.size)), atom.identity)


def _best(atoms: Sequence[Atom], ranks: int) -> list[Atom]:
    """The first atom that the ranks divide, or else the largest."""
    even = [atom for atom in atoms if atom.size % ranks == 0]
    return even[:1] or sorted(atoms, key=lambda atom: -atom.size)[:1]
