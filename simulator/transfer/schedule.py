"""Walks the old plan's steps, and does the like for the new graph.

A task with a match runs when its match did, and any other after the task before it in the graph.
What the old plan freed has *expired*. A reader that comes for it all the same gets it if it expired
just now, or cannot be made again; otherwise it is recomputed.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Literal, NamedTuple

from meshplan.schemas.graph import PHASES, Graph, PhaseName
from meshplan.schemas.layout import parse_layout
from meshplan.schemas.plan import Deliver, Free, HostCopy, Run, Start, Step, Wait
from meshplan.schemas.request import Request
from meshplan.simulator.pins import Pinned
from meshplan.simulator.transfer.layouts import TaskLayouts
from meshplan.simulator.transfer.matching import Matching, layer_of
from meshplan.simulator.transfer.precedent import OldTask, Precedent
from meshplan.simulator.transfer.store import Instances, Routes
from meshplan.simulator.transfer.tasks import Task, Tasks, delivery_name
from meshplan.simulator.transfer.values import Action, Instance

# An expired value still serves for this many ticks: a few added ops cost no recompute.
GRACE_TICKS = 8

Evictions = Mapping[str, Sequence[int]]
"""For some tensors, the ticks across which nothing of them is held if it can be made again."""


class TransferContext(NamedTuple):
    """What every schedule of one transfer shares."""

    graph: Graph
    request: Request
    passes: int
    pinned: Pinned
    old: Precedent
    tasks: Tasks
    matching: Matching
    layouts: TaskLayouts
    routes: Routes


class Scheduler:
    """Schedules the new tasks into `store`, by following the old plan's steps."""

    def __init__(self, problem: TransferContext, evictions: Evictions) -> None:
        self._problem, self._evictions = problem, evictions
        self._old, self._tasks, self._matching = problem.old, problem.tasks, problem.matching
        self.store = Instances(problem.graph, problem.layouts, problem.routes)
        self._rest_state_on_host()
        self._is_deep = problem.request.options.deep or problem.graph.mode == "infer"
        self._repeating = _repeating(problem)
        self._done: dict[Task, tuple[Instance, ...]] = {}
        self._unrepeatable = set(problem.pinned.single_run)
        self._followers: defaultdict[Task | None, list[Task]] = defaultdict(list)
        self._due: list[Task] = []
        self._instance_of: dict[int, Instance] = {}
        """For each value of the old plan."""
        self._early: dict[Task, tuple[Instance, ...]] = {}
        """Recomputes made on demand, which may stand for the old plan's next."""
        self._recomputes_left = {was: len(was.recomputes) for was in self._old.tasks.values()}
        self._delivered: dict[str, Instance] = {}
        buckets = enumerate(self._old.plan.buckets)
        self._bucket_of = {target: at for at, bucket in buckets for target in bucket.targets}
        steps = {phase.name: phase.steps for phase in self._old.plan.phases}
        for phase in PHASES:
            self._run_phase(phase, steps.get(phase, ()))

    def _rest_state_on_host(self) -> None:
        old = self._old.plan
        for name, value in old.given.items():
            if old.values[value].on_host and name in self.store.given:
                self.store.given[name].on_host = True

    def _run_phase(self, phase: PhaseName, steps: Sequence[Step]) -> None:
        store, tasks = self.store, [task for task in self._tasks.order if task.phase == phase]
        if not tasks:
            return
        store.phase = phase
        if phase == "optimizer":
            store.replace({n: store.given.get(n, x) for n, x in self._delivered.items()})
        previous = None
        for task in tasks:
            if task not in self._matching.old_of:
                self._followers[previous].append(task)
            previous = task if task.op else previous  # A delivery may wait for its reduction.
        self._due += self._followers.pop(None, ())
        for step in steps:
            if isinstance(step, Run | Deliver):
                self._run_due()
            self._follow(step)
        self._run_due()
        for task in tasks:
            self._compute(task)
        store.wait_for_all()
        for task in self._repeating if phase == "forward" else ():
            if task not in self._matching.old_of:
                self._expire(self._done[task])

    def _run_due(self) -> None:
        """Runs each unmatched task whose turn has come, or puts it behind what it still needs."""
        while self._due:
            task = self._due.pop()
            missing = next((t for t in task.prerequisites if t not in self._done), None)
            if missing:
                self._followers[missing].append(task)
            else:
                self._compute(task)

    def _follow(self, step: Step) -> None:
        old = self._old
        match step:
            case Run(do="compute" | "recompute"):
                self._follow_run(step, old.tasks[step.op])
            case Deliver():
                was = old.deliveries[delivery_name(old.tensor(step.value), self.store.phase)]
                if task := self._matching.new_of.get(was):
                    self._compute(task, (step.value,))
            case Start() if old.owner(step.target) == step.target:
                self._follow_start(step)
            case HostCopy() if step.source in self._instance_of:
                self._instance_of[step.target] = self.store.copy_with_host(
                    self._instance_of[step.source]
                )
            case Wait() if step.target in self._instance_of:
                self.store.wait(self._instance_of[step.target])
            case Free():
                self._expire([self._instance_of[v] for v in step.values if v in self._instance_of])

    def _follow_run(self, step: Run, was: OldTask) -> None:
        if task := self._matching.new_of.get(was):
            if step.do == "compute":
                self._compute(task, step.inputs, step.overwrites)
                made = self._done[task]
            else:
                self._recomputes_left[was] -= 1
                made = self._recomputed(task, step)
            for value, instance in zip(step.outputs, made, strict=False):
                self._instance_of[value], instance.expired = instance, None
        if step.overwrites is not None:
            donor = self._instance_of.get(self._old.owner(step.inputs[step.overwrites]))
            self._expire([donor] if donor else [])

    def _recomputed(self, task: Task, step: Run) -> tuple[Instance, ...]:
        if task not in self._done:
            return ()
        early = self._early.pop(task, ())
        is_fresh = early and self.store.tick - early[0].born <= GRACE_TICKS
        if not is_fresh and self._may_repeat(task):
            is_last = not self._recomputes_left[self._matching.old_of[task]]
            self._restore_inputs(task, is_passing=not is_last)
            self._run(task, step.inputs, step.overwrites)
        return tuple(self.store.original[name] for name in task.outputs)

    def _follow_start(self, step: Start) -> None:
        """Starts the copy that the old copy's first reader needs now."""
        old, store, layouts = self._old, self.store, self._problem.layouts
        read = old.first_read.get(step.target)
        task = read and self._matching.new_of.get(read.task)
        if not (read and task and read.slot < len(task.inputs)):
            return
        operand, source = task.inputs[read.slot], old.placed(step.source)
        layout = layouts.views.passage(operand, layouts.strategy[task][read.slot]).base
        writer = self._tasks.writer.get(operand.base)
        held = self._held(operand.base, step.source) if not writer or writer in self._done else []
        held = [x for x in held if x.origin != "start" or x is self._instance_of.get(step.source)]
        if not held or held[0].layout == layout:
            return
        route = [source.layout, *(parse_layout(c.layout, source.shape) for c in step.collectives)]
        self._instance_of[step.target] = store.start(held[0], layout, route)
        started = store.actions[-1]
        started.background, started.bucket = step.background, self._bucket_of.get(step.target)

    def _compute(self, task: Task, hints: Sequence[int] = (), donor: int | None = None) -> None:
        """Runs a task for the first time, after whatever it needs that has not run."""
        stack = [(task, iter(task.prerequisites))] if task not in self._done else []
        while stack:
            top, needs = stack[-1]
            if missing := next((t for t in needs if t not in self._done), None):
                stack.append((missing, iter(missing.prerequisites)))
                continue
            stack.pop()
            self._restore_inputs(top, is_passing=False)
            self._done[top] = self._run(top, hints, donor) if top is task else self._run(top)
            self.store.tick += 1
            self._due += reversed(self._followers.pop(top, ()))

    def _restore_inputs(self, task: Task, is_passing: bool) -> None:
        """Recomputes what a task reads and is not held. Results for a passing reader expire."""
        stack = [task]
        while stack:
            if missing := next(self._writers_to_repeat(stack[-1]), None):
                stack.append(missing)
            elif (top := stack.pop()) is not task:
                made = self._early[top] = self._run(top)
                was = self._matching.old_of.get(top)
                if is_passing or (was and self._recomputes_left[was]):
                    self._expire(made)

    def _writers_to_repeat(self, task: Task) -> Iterator[Task]:
        for operand in task.inputs:
            writer = self._tasks.writer.get(operand.base)
            if writer and not self._held(operand.base, by_recompute=task in self._done):
                yield writer

    def _run(
        self, task: Task, hints: Sequence[int] = (), donor: int | None = None
    ) -> tuple[Instance, ...]:
        store, op, strategy = self.store, task.op, self._problem.layouts.strategy[task]
        is_repeat, inputs = task in self._done, []
        for slot, operand in enumerate(task.inputs):
            hint = hints[slot] if slot < len(hints) else None
            held = self._held(operand.base, hint, is_repeat)
            if op and slot in op.updates:
                store.forget_copies(operand.base)
                held = [store.given[operand.base]]
                readers = self._tasks.readers[operand.base]
                self._unrepeatable.update(t.name for t in readers if t in self._done)
            inputs.append(store.read(operand, strategy[slot], held))
        if op is None:
            self._deliver(inputs[0])
            return ()
        do: Literal["compute", "recompute"] = "recompute" if is_repeat else "compute"
        outputs = tuple(
            Instance(self._problem.graph.tensor_by_name[name], layout, store.tick, store.phase, do)
            for name, layout in zip(task.outputs, strategy[len(inputs) :], strict=True)
        )
        action = Action(do, store.phase, store.tick, tuple(inputs), outputs, op)
        if op.variants:
            action.pieces = self._pieces(task, [variant.pieces for variant in op.variants])
        if donor is not None or not hints:
            action.donors = tuple(sorted(op.overwrites, key=lambda slot: slot != donor))
        store.actions.append(action)
        store.original.update(zip(task.outputs, outputs, strict=True))
        if is_repeat and not self._is_deep:
            self._unrepeatable.add(task.name)
        return outputs

    def _pieces(self, task: Task, offered: list[int]) -> int:
        """No fewer than the old plan had, so that the pieces are no larger."""
        was = self._matching.old_of.get(task)
        least = (was and was.pieces) or max(offered)
        return min((pieces for pieces in offered if pieces >= least), default=max(offered))

    def _deliver(self, instance: Instance) -> None:
        store = self.store
        store.actions.append(Action("deliver", store.phase, store.tick, (instance,)))
        if instance.tensor.gradient_of:
            self._delivered[instance.tensor.name] = instance
            if store.phase == "optimizer":
                store.replace({instance.tensor.name: instance})

    def _held(
        self, name: str, hint: int | None = None, by_recompute: bool = False
    ) -> list[Instance]:
        """The instances of a tensor that a reader may have, the old reader's own first."""
        store, writer = self.store, self._tasks.writer.get(name)
        original = store.original[name]
        held = [x for x in reversed(store.copies.get(name, ())) if self._is_recent(x)]
        held = [x for x in held if not self._is_evicted(x)]
        if not (writer and self._may_repeat(writer)) or self._is_kept(
            original, writer, by_recompute
        ):
            held.insert(0, original)
        own = None if hint is None else self._instance_of.get(self._old.owner(hint))
        return sorted(held, key=lambda x: (x is not own, x.expired is not None))

    def _is_kept(self, result: Instance, writer: Task, by_recompute: bool) -> bool:
        pinned, phase = self._problem.pinned, self.store.phase
        if phase == "backward" and result.origin in ("compute", "reload"):
            splits = pinned.split_points if by_recompute else None
            if writer.name in pinned.always or not (splits is None or result.tensor.name in splits):
                return False
        if self._is_evicted(result):
            return False
        return self._is_recent(result) or phase == "forward" or writer not in self._repeating

    def _is_recent(self, instance: Instance) -> bool:
        store, expired = self.store, instance.expired
        return expired is None or (
            instance.phase == store.phase and store.tick - expired <= GRACE_TICKS
        )

    def _is_evicted(self, instance: Instance) -> bool:
        ticks = self._evictions.get(instance.tensor.name)
        return ticks is not None and any(instance.born <= at < self.store.tick for at in ticks)

    def _may_repeat(self, task: Task) -> bool:
        phase = self.store.phase
        is_allowed = phase == "backward" or (phase == "forward" and self._is_deep)
        return is_allowed and task.name not in self._unrepeatable

    def _expire(self, instances: Sequence[Instance]) -> None:
        for instance in instances:
            instance.expired = self.store.tick


def _repeating(problem: TransferContext) -> set[Task]:
    """The forward ops whose results are made again rather than kept beyond the old plan's time.

    An op does as its model, and one with no model as the ops on either side of it.
    """
    models = problem.matching.model_of
    forward = [task for task in problem.tasks.order if task.op and task.phase == "forward"]
    repeating = set()
    for order in (forward, forward[::-1]):
        repeats = False
        for task in order:
            if task in models:
                repeats = bool(models[task].recomputes)
            if repeats:
                repeating.add(task)
    # A new layer keeps its result, or a run of new layers would be recomputed all at once.
    for task in repeating - problem.matching.old_of.keys():
        readers = (reader for name in task.outputs for reader in problem.tasks.readers[name])
        own = layer_of(task.name)
        if own and any(r.op and r.phase == "forward" and layer_of(r.name) != own for r in readers):
            repeating.remove(task)
    return repeating
