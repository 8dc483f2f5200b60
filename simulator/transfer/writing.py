"""Writes actions as a plan's steps: prunes them, and derives frees, overwrites and buckets."""

from collections.abc import Iterator
from itertools import groupby
from typing import Any

from meshplan.schemas.graph import PHASES
from meshplan.schemas.layout import format_layout
from meshplan.simulator.cost.dense import is_dense
from meshplan.simulator.cost.layouts import local_bytes
from meshplan.simulator.cost.prices import Prices, weight_tensors
from meshplan.simulator.transfer.schedule import TransferContext
from meshplan.simulator.transfer.store import Instances
from meshplan.simulator.transfer.values import Action, Instance

PlanFields = dict[str, Any]


class Writer:
    """Turns actions into the JSON of a plan's steps. `reuses_all` overwrites wherever legal."""

    def __init__(self, problem: TransferContext, store: Instances, reuses_all: bool) -> None:
        self._problem, self._reuses_all = problem, reuses_all
        self._mesh = problem.request.mesh
        self.actions = _with_legal_backgrounds(problem, _without_unread(store.actions))
        self.places: list[int] = []
        """For each step, the place of its action."""
        self._last_use = {
            instance.owner: at
            for at, action in enumerate(self.actions)
            for instance in action.inputs + action.outputs
        }
        self._lasting = {*store.given.values(), *self._handed_over()}
        self._partial_views: set[Instance] = set()
        self._ids: dict[Instance, int] = {}
        self._values: list[PlanFields] = []
        given = {name: self._id(instance) for name, instance in store.given.items()}
        buckets = list(self._buckets())
        phases = self._phases({instance for bucket in buckets for instance in bucket[:-1]})
        repeated = (action.op for action in self.actions if action.do == "recompute")
        self.fields: PlanFields = {
            "values": self._values,
            "given": given,
            "phases": phases,
            "buckets": [{"targets": [self._ids[x] for x in bucket]} for bucket in buckets],
            "choices": {
                "recomputed": list(dict.fromkeys(op.name for op in repeated if op)),
                "offloaded": [a.inputs[0].tensor.name for a in self.actions if a.do == "offload"],
            },
        }

    def size_bytes(self, instance: Instance) -> int:
        if instance.base or instance.on_host:
            return 0
        return local_bytes(instance.tensor, instance.layout, self._mesh)

    def _handed_over(self) -> Iterator[Instance]:
        preserved = self._problem.pinned.preserved
        for action in self.actions:
            if action.do == "deliver":
                is_added = self._problem.passes > 1 and action.phase == "backward"
                if not (is_added and action.inputs[0].tensor.gradient_of):
                    yield action.inputs[0].owner
            elif action.do == "compute" and preserved:
                yield from (x for x in action.outputs if x.tensor.name in preserved)

    def _phases(self, bucketed: set[Instance]) -> list[PlanFields]:
        steps: dict[str, list[PlanFields]] = {phase: [] for phase in PHASES}
        dead: dict[Instance, None] = {}
        for at, action in enumerate(self.actions):
            used = (instance.owner for instance in action.inputs + action.outputs)
            dead |= {x: None for x in used if self._last_use[x] == at and x not in self._lasting}
            step = self._step(action)
            if (slot := self._donor(action, dead)) is not None:
                step["overwrites"] = slot
                del dead[action.inputs[slot].owner]
            steps[action.phase].append(step)
            self.places.append(at)
            # Nothing may come between the waits of a bucket.
            if dead and not (action.do == "wait" and action.outputs[0] in bucketed):
                steps[action.phase].append({"do": "free", "values": [self._ids[x] for x in dead]})
                self.places.append(at)
                dead = {}
        return [
            {"name": name, "repeat": 1 if name == "optimizer" else self._problem.passes, "steps": s}
            for name, s in steps.items()
            if s
        ]

    def _step(self, action: Action) -> PlanFields:
        inputs = [self._ids[instance] for instance in action.inputs]
        outputs = [self._id(instance) for instance in action.outputs]
        if action.op:
            run = {"do": action.do, "op": action.op.name, "inputs": inputs, "outputs": outputs}
            return run | {"pieces": action.pieces}
        if action.do in ("offload", "reload"):
            return {"do": action.do, "source": inputs[0], "target": outputs[0]}
        if action.do == "deliver":
            return {"do": "deliver", "value": inputs[0]}
        if action.do == "wait":
            return {"do": "wait", "target": outputs[0]}
        shape = action.inputs[0].tensor.shape
        collectives = [
            {"kind": hop.kind, "axis": hop.axis, "layout": format_layout(hop.after, shape)}
            for hop in action.hops
        ]
        step = {"do": "start", "source": inputs[0], "target": outputs[0]}
        return step | {"collectives": collectives, "background": action.background}

    def _donor(self, action: Action, dead: dict[Instance, None]) -> int | None:
        """The input that the action's first output replaces."""
        if action.do == "view":
            for view in action.outputs:
                is_whole = view.tensor.size_bytes == view.owner.tensor.size_bytes
                if action.inputs[0] in self._partial_views or not is_whole:
                    self._partial_views.add(view)
        if not (action.op and action.op.overwrites and self._problem.request.options.reuse):
            return None
        result, owners = action.outputs[0], [instance.owner for instance in action.inputs]
        for slot in action.donors or (action.op.overwrites if self._reuses_all else ()):
            donor, owner = action.inputs[slot], owners[slot]
            if (
                owner in dead
                and owners.count(owner) == 1
                and donor not in self._partial_views
                and (donor.layout, self.size_bytes(owner))
                == (result.layout, self.size_bytes(result))
            ):
                return slot
        return None

    def _id(self, instance: Instance) -> int:
        if instance not in self._ids:
            tensor, self._ids[instance] = instance.tensor, len(self._values)
            layout = format_layout(instance.layout, tensor.shape)
            place = {"size_bytes": self.size_bytes(instance), "on_host": instance.on_host}
            self._values.append({"tensor": tensor.name, "layout": layout, **place})
        return self._ids[instance]

    def _buckets(self) -> Iterator[list[Instance]]:
        """The members of each old bucket that still start and end together, and go one way."""
        prices, pinned = Prices(self._problem.request), self._problem.pinned
        waited = {a.outputs[0]: at for at, a in enumerate(self.actions) if a.do == "wait"}

        def company(entry: tuple[int, Action]) -> object:
            at, action = entry
            is_candidate = action.bucket is not None and action.background
            if not (is_candidate and prices.may_share_bucket(action.hops)):
                return None
            target = action.outputs[0]
            mark = pinned.buckets.get(pinned.base(target.tensor.name))
            way = [(hop.kind, hop.axis) for hop in action.hops]
            key = (action.bucket, waited[target] - at, way, target.tensor.dtype, mark)
            return None if mark is False else key

        for key, entries in groupby(enumerate(self.actions), company):
            members = [action.outputs[0] for _, action in entries] if key else []
            if len(members) > 1:
                yield members


def _without_unread(actions: list[Action]) -> list[Action]:
    """Drops the recomputes and copies whose old readers are gone."""
    read: set[Instance] = set()
    kept = []
    for action in reversed(actions):
        if action.do in ("compute", "deliver") or not read.isdisjoint(action.outputs):
            read.update(action.inputs)
            kept.append(action)
    return kept[::-1]


def _with_legal_backgrounds(problem: TransferContext, actions: list[Action]) -> list[Action]:
    """Makes copies block, but for weights and gradients with dense work to hide behind."""
    if not problem.request.mesh:
        return actions
    graph, weights = problem.graph, weight_tensors(problem.graph)
    dense = [
        at for at, a in enumerate(actions) if a.op and a.do == "compute" and is_dense(graph, a.op)
    ]
    waited = {action.outputs[0]: at for at, action in enumerate(actions) if action.do == "wait"}
    reduced = {
        action.inputs[0].owner
        for action in actions
        if action.do == "deliver"
        and action.phase == "backward"
        and action.inputs[0].tensor.gradient_of
    }
    result, blocking = [], set()
    for at, action in enumerate(actions):
        if action.do != "wait" or action.outputs[0] not in blocking:
            result.append(action)
        if action.do == "start":
            target = action.outputs[0]
            if target.tensor.name in weights:
                action.background &= bool(dense) and dense[0] < waited[target]
            else:
                action.background &= bool(dense) and at < dense[-1] and target in reduced
            if not action.background:
                blocking.add(target)
                result.append(actions[waited[target]])
    return result
