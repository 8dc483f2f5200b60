"""Gives each given tensor its layout and each task its strategy, as near the old as is legal."""

import math
from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from itertools import product
from typing import NamedTuple

from meshplan.schemas.errors import InvalidPlanError
from meshplan.schemas.graph import GIVEN_ROLES, Graph, Tensor
from meshplan.schemas.layout import PARTIAL, REPLICATED, Layout, Placement, Shard
from meshplan.schemas.request import Request
from meshplan.schemas.rule import Shape
from meshplan.simulator.cost.layouts import Mesh, can_rest, is_legal, plainly, replicated
from meshplan.simulator.cost.parallel.experts import CHOICES, COMBINE, DISPATCH, expert_axes
from meshplan.simulator.cost.parallel.states import first_states
from meshplan.simulator.cost.strategies import (
    AxisStrategy,
    Sharding,
    Strategy,
    allows,
    combine,
    exchanging_axes,
    sharding_of,
)
from meshplan.simulator.pins import Pinned
from meshplan.simulator.seeds import redraws
from meshplan.simulator.transfer.matching import Matching, wildcarded
from meshplan.simulator.transfer.precedent import PlacedShape, Precedent
from meshplan.simulator.transfer.tasks import Task, Tasks
from meshplan.simulator.transfer.views import Views


def resting_layouts(
    graph: Graph, request: Request, old: Precedent, passes: int
) -> dict[str, Layout]:
    """The layouts of the given tensors. Parameters and sums keep those that the caller holds."""
    mesh, before = request.mesh, {name: old.placed(v) for name, v in old.plan.given.items()}
    alike = {(wildcarded(name), was.shape): was.layout for name, was in before.items() if mesh}

    states = first_states(graph)

    def layout_of(tensor: Tensor) -> Layout:
        was = before.get(tensor.name)
        if not mesh:
            return ()
        if was and tensor.role in ("parameter", "gradient"):
            if was.shape != tensor.shape:
                raise InvalidPlanError(
                    f"The plan lays out {tensor.name!r} with the shape {list(was.shape)}, and the "
                    f"model's is {list(tensor.shape)}. Make a plan for this model."
                )
            return was.layout
        if tensor.role == "parameter":
            like = alike.get((wildcarded(tensor.name), tensor.shape))
            return like if like and can_rest(like, tensor.shape, mesh) else replicated(mesh)
        is_local = tensor.role == "input" and request.options.inputs == "local"
        if is_local and tensor.batch_dim is not None:
            rows: Layout = (Shard(tensor.batch_dim, 1, tensor.shape[tensor.batch_dim]),) * len(mesh)
            if not is_legal(rows, mesh):
                raise InvalidPlanError(
                    f"The rows of {tensor.name!r} are too few to give each of the "
                    f"{request.devices.count} ranks its own. Use a larger batch."
                )
            if was and was.shape == tensor.shape and plainly(was.layout, was.shape, mesh) == rows:
                return was.layout
            return rows
        owner = graph.tensor_by_name.get(tensor.state_of or tensor.gradient_of or "")
        if not owner or owner.shape != tensor.shape:
            return replicated(mesh)
        state = before.get(states.get(owner.name, ""))
        return state.layout if state and state.shape == tensor.shape else layout_of(owner)

    roles = GIVEN_ROLES | ({"gradient"} if passes > 1 else set())
    return {tensor.name: layout_of(tensor) for tensor in graph.tensors if tensor.role in roles}


class StrategyChoice(NamedTuple):
    """All that decides an op's strategy. Like layers pose the same choice."""

    sharding: Sharding
    old: tuple[PlacedShape, ...]
    """Per operand; empty for an op that the plan lacks."""
    offered: tuple[tuple[Placement | None, ...], ...]
    """Per input and axis, what its writer gives; none where that cannot pass the views."""
    sizes_bytes: tuple[int, ...]
    required: tuple[tuple[int, Layout], ...]


class TaskLayouts:
    """The strategy of every task, which is the legal one nearest to the old plan's."""

    def __init__(
        self, graph: Graph, mesh: Mesh, resting: dict[str, Layout], old: Precedent, pinned: Pinned
    ) -> None:
        self._graph, self._mesh, self._old, self._pinned = graph, mesh, old, pinned
        self.resting, self.views = resting, Views(graph, mesh)
        self.strategy: dict[Task, Strategy] = {}
        self._made, self._states = dict(resting), first_states(graph)
        self._has_roles = bool(old.plan.request.roles)
        self._exchanges = bool(expert_axes(old.plan.request.roles))
        self._dispatched_in: dict[str, Layout] = {}
        self._resized: defaultdict[int, set[int]] = defaultdict(set)
        self._chosen: dict[StrategyChoice, Strategy] = {}
        self._redraws = redraws(graph) if mesh else []
        self._required: defaultdict[str, list[tuple[int, Layout]]] = defaultdict(list)
        for redraw in self._redraws:
            for op in () if redraw.shared else (redraw.first, redraw.again):
                slots = range(len(op.inputs + op.outputs))
                self._required[op.name] += [(slot, replicated(mesh)) for slot in slots]

    def choose(self, tasks: Tasks, matching: Matching) -> None:
        if not self._mesh:
            self.strategy = {t: ((),) * (len(t.inputs) + len(t.outputs)) for t in tasks.order}
            return
        before = {task: self._before(task, matching) for task in tasks.order}
        for task, operands in before.items():
            for was, tensor in zip(operands, self._operands(task), strict=False):
                if len(was.shape) == len(tensor.shape):
                    for old_size, size in zip(was.shape, tensor.shape, strict=True):
                        self._resized[old_size].add(size)
        for task in tasks.order:
            choose = self._for_op if task.op else self._for_delivery
            strategy = self.strategy[task] = choose(task, before[task])
            self._made.update(zip(task.outputs, strategy[len(task.inputs) :], strict=True))
            if task.op and task.op.kind in (DISPATCH, COMBINE):
                self._dispatched_in.setdefault(task.op.inputs[CHOICES], strategy[CHOICES])
            # The optimizer steps a parameter's shard in place, so it reads that as it rests.
            for slot in task.op.updates if task.op and task.phase == "optimizer" else ():
                resting = self.resting[task.inputs[slot].tensor]
                self.strategy[task] = (
                    *self.strategy[task][:slot],
                    resting,
                    *self.strategy[task][slot + 1 :],
                )
            # Seeds give the same numbers only on the same shards.
            for first, again, shared in self._redraws if task.op and task.op.random else ():
                if first is task.op:
                    self._required[again.name] += [
                        (there, strategy[here]) for here, there in shared
                    ]

    def _operands(self, task: Task) -> list[Tensor]:
        names = [operand.tensor for operand in task.inputs] + list(task.outputs)
        return [self._graph.tensor_by_name[name] for name in names]

    def _before(self, task: Task, matching: Matching) -> tuple[PlacedShape, ...]:
        was = matching.model_of.get(task)
        if not was or (len(was.inputs), len(was.outputs)) != (len(task.inputs), len(task.outputs)):
            return ()
        return tuple(map(self._old.placed, was.inputs + was.outputs))

    def _for_delivery(self, task: Task, before: tuple[PlacedShape, ...]) -> Strategy:
        (operand,), (tensor,) = task.inputs, self._operands(task)
        if tensor.gradient_of:
            is_summed = task.phase == "backward" and tensor.name in self.resting
            return (self.resting[tensor.name] if is_summed else self._stepped(tensor.gradient_of),)
        if before and before[0].shape == tensor.shape:
            return (before[0].layout,)
        made = (self.views.seen(operand, placement) for placement in self._made[operand.base])
        layout: Layout = tuple(cut if isinstance(cut, Shard) else REPLICATED for cut in made)
        if before:  # What was delivered whole is so again.
            pairs = zip(layout, before[0].layout, strict=True)
            layout = tuple(REPLICATED if was == REPLICATED else now for now, was in pairs)
        return (layout if is_legal(layout, self._mesh) else replicated(self._mesh),)

    def _for_op(self, task: Task, before: tuple[PlacedShape, ...]) -> Strategy:
        assert task.op is not None
        tensors, pins = self._operands(task), self._pinned.layouts
        lies = self._stepped if task.phase == "optimizer" else self.resting.__getitem__
        required = [(slot, lies(task.op.inputs[slot])) for slot in task.op.updates]
        if self._exchanges and task.op.kind in (DISPATCH, COMBINE):
            earlier = self._dispatched_in.get(task.op.inputs[CHOICES])
            required += [(CHOICES, earlier)] if earlier else []
        required += self._required.get(task.name, ())
        outputs = enumerate(task.outputs, len(task.inputs))
        required += [(slot, pins[name]) for slot, name in outputs if name in pins]
        offered = tuple(
            tuple(self.views.seen(operand, cut) for cut in self._offered(operand.base, task))
            for operand in task.inputs
        )
        sizes_bytes = tuple(tensor.size_bytes for tensor in tensors)
        choice = StrategyChoice(
            sharding_of(self._graph, task.op), before, offered, sizes_bytes, tuple(required)
        )
        if choice not in self._chosen:
            self._chosen[choice] = self._unchanged(choice) or self._nearest(choice)
        return self._chosen[choice]

    def _offered(self, base: str, reader: Task) -> Layout:
        parameter = self._graph.tensor_by_name[base].gradient_of
        is_delivered = reader.phase == "optimizer"
        return self._stepped(parameter) if parameter and is_delivered else self._made[base]

    def _stepped(self, name: str) -> Layout:
        """The layout in which the optimizer updates a tensor: for a parameter, its state's."""
        return self.resting[self._states.get(name, name)]

    def _unchanged(self, choice: StrategyChoice) -> Strategy | None:
        """The old strategy, if no size that it cuts may have changed."""
        sharding, strategy = choice.sharding, tuple(was.layout for was in choice.old)
        if tuple(was.shape for was in choice.old) != sharding.shapes:
            return None
        for was in choice.old:
            for cut in was.layout:
                if isinstance(cut, Shard) and self._resizings(cut, was.shape, was.shape) != [cut]:
                    return None
        is_legal_still = allows(sharding, strategy, self._mesh) and all(
            plainly(strategy[slot], sharding.shapes[slot], self._mesh)
            == plainly(layout, sharding.shapes[slot], self._mesh)
            for slot, layout in choice.required
        )
        return strategy if is_legal_still else None

    def _nearest(self, choice: StrategyChoice) -> Strategy:
        """Axis by axis, the best strategy that is legal with those of the outer axes."""
        sharding, per_axis = choice.sharding, list[AxisStrategy]()
        for axis in range(len(self._mesh)):
            legal = [
                along
                for along in dict.fromkeys(self._candidates(choice, axis))
                if along
                and allows(sharding, combine(sharding, (*per_axis, along)), self._mesh[: axis + 1])
            ]
            per_axis.append(min(legal, key=partial(_distance, choice, axis), default=()))
        return combine(sharding, tuple(per_axis))

    def _candidates(self, choice: StrategyChoice, axis: int) -> Iterator[AxisStrategy | None]:
        sharding, old = choice.sharding, tuple(was.layout for was in choice.old)
        had_exchange = old and axis in exchanging_axes(old, sharding.matrices)

        def placing(slot: int, cut: Shard) -> Iterator[AxisStrategy | None]:
            yield (along := sharding.placing(slot, cut))
            if along and had_exchange:
                yield sharding.exchanging(along)

        for slot, layout in choice.required:
            yield sharding.placing(slot, layout[axis])
        for slot, was in enumerate(choice.old):
            if isinstance(cut := was.layout[axis], Shard):
                for resized in self._resizings(cut, was.shape, sharding.shapes[slot]):
                    yield from placing(slot, resized)
        for slot, offered in enumerate(choice.offered):
            if isinstance(placement := offered[axis], Shard):
                yield from placing(slot, placement)
        yield sharding.whole
        yield from sharding.table
        if any(offered[axis] != REPLICATED for offered in choice.offered):
            yield from sharding.partials

    def _resizings(self, cut: Shard, old: Shape, new: Shape) -> list[Shard]:
        """What a cut may have become, going by how the sizes of all matched dims have changed."""
        dim = cut.dim + len(new) - len(old)  # A batch of one comes and goes in front.
        if not 0 <= dim < len(new):
            return []
        if cut.size == old[cut.dim]:
            return [Shard(dim, 1, new[dim])]
        factors = (cut.outer, cut.size, old[cut.dim] // (cut.outer * cut.size))
        outers, sizes, rests = (sorted(self._resized[size] | {size}) for size in factors)
        dividing = [
            Shard(dim, outer, size)
            for outer, size in product(outers, sizes)
            if outer * size and new[dim] % (outer * size) == 0
        ]
        exact = [each for each in dividing if new[dim] // (each.outer * each.size) in rests]
        if exact or not self._has_roles:
            return exact or dividing
        # Roles cut a sequence into parts that are no dim of their own, so one of them has changed.
        _, size, rest = factors
        scaled = [(new[dim] // (size * left), size, left) for left in rests]
        scaled += [(outer, new[dim] // (outer * rest), rest) for outer in outers]
        found = [Shard(dim, *each[:2]) for each in scaled if math.prod(each) == new[dim]]
        return (dividing if cut.outer == 1 else []) + found or [Shard(dim, 1, new[dim])]


def _distance(choice: StrategyChoice, axis: int, along: AxisStrategy) -> tuple[int, int, int]:
    """The demands that a strategy breaks, the operands that it changes, and the bytes it moves."""
    broken = sum(along[slot] != layout[axis] for slot, layout in choice.required)
    changed = sum(
        _outline(was.layout[axis], was.shape) != _outline(placement, shape)
        for was, placement, shape in zip(choice.old, along, choice.sharding.shapes, strict=False)
    )
    moved_bytes = sum(
        size_bytes
        for offered, placement, size_bytes in zip(
            choice.offered, along, choice.sizes_bytes, strict=False
        )
        if offered[axis] != placement
        and (offered[axis] not in (REPLICATED, None) or placement == PARTIAL)
    )
    return broken, changed, moved_bytes


def _outline(placement: Placement, shape: Shape) -> int | str:
    """A placement without its sizes; dims count from the last."""
    return placement.dim - len(shape) if isinstance(placement, Shard) else placement
