"""The ordering edges: what a runtime with its own scheduler must keep beyond the data flow."""

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterator

from meshplan.schemas.graph import Graph
from meshplan.schemas.plan import Deliver, Free, HostCopy, Plan, Run, Start, Wait

StepPair = tuple[int, int]


def ordering_edges(graph: Graph, plan: Plan) -> tuple[StepPair, ...]:
    """The pairs of steps within a phase of which the first must end before the second begins."""
    steps = _Steps(plan)
    edges = {
        *steps.in_place(),
        *steps.shared_addresses(),
        *steps.recomputes(),
        *steps.effects(graph),
    }
    phase = [phase.name for phase in plan.phases for _ in phase.steps]
    return tuple(sorted((a, b) for a, b in edges if a < b and phase[a] == phase[b]))


class _Steps:
    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._steps = plan.steps
        self._base: dict[int, int] = {}
        self._born: dict[int, int] = {}
        self._ready: dict[int, int] = {}
        self._released: dict[int, int] = {}
        self._users: defaultdict[int, list[int]] = defaultdict(list)
        sources: dict[int, int] = {}
        for at, step in enumerate(self._steps):
            used: tuple[int, ...] = ()
            match step:
                case Run(do="view"):
                    self._base.update(dict.fromkeys(step.outputs, self._owner(step.inputs[0])))
                case Run():
                    used = step.inputs
                    for value in step.outputs:
                        self._born[value] = self._ready[value] = at
                    if step.overwrites is not None:
                        self._released[self._owner(step.inputs[step.overwrites])] = at
                case Start() | HostCopy():
                    used, sources[step.target], self._born[step.target] = (
                        (step.source,),
                        step.source,
                        at,
                    )
                case Wait():
                    used, self._ready[step.target] = (sources[step.target],), at
                case Deliver():
                    used = (step.value,)
                case Free():
                    self._released.update(dict.fromkeys(step.values, at))
            for value in used:
                self._users[self._owner(value)].append(at)

    def _owner(self, value: int) -> int:
        return self._base.get(value, value)

    def in_place(self) -> Iterator[StepPair]:
        for at, step in enumerate(self._steps):
            if isinstance(step, Run) and step.overwrites is not None:
                donor = self._owner(step.inputs[step.overwrites])
                yield from ((reader, at) for reader in self._users[donor])

    def shared_addresses(self) -> Iterator[StepPair]:
        """From the step that gives up an address to the next step that writes there."""
        plan, never = self._plan, len(self._steps)
        assert plan.arena is not None
        spans = [
            (born, offset, offset + plan.values[value].size_bytes, self._released.get(value, never))
            for value, born in self._born.items()
            if (offset := plan.arena.offsets[value]) is not None
        ]
        for workspace in plan.arena.workspaces:
            step = self._steps[workspace.step]
            end = self._ready[step.target] if isinstance(step, Start) else workspace.step
            spans.append(
                (workspace.step, workspace.offset, workspace.offset + workspace.size_bytes, end)
            )
        # From `cuts[i]` up to the next cut, the latest tenant is given up at step `released[i]`.
        cuts, released = [0], [never]
        for born, low, high, end in sorted(spans):
            if low < high:
                first, last = bisect_right(cuts, low) - 1, bisect_left(cuts, high)
                yield from ((before, born) for before in released[first:last])
                stop = bisect_right(cuts, high)
                start, above = bisect_left(cuts, low), released[stop - 1]
                cuts[start:stop], released[start:stop] = [low, high], [end, above]

    def recomputes(self) -> Iterator[StepPair]:
        """A recompute waits for the work before it, and for its reader's other inputs."""
        waiting: list[int] = []
        previous = len(self._steps)
        for at, step in enumerate(self._steps):
            if isinstance(step, Run) and step.do == "recompute":
                waiting.append(at)
                yield previous, at
            elif isinstance(step, Run) and step.do == "compute":
                ready = [self._ready.get(self._owner(value), at) for value in step.inputs]
                yield from ((made, then) for then in waiting for made in ready if made < waiting[0])
                waiting, previous = [], at

    def effects(self, graph: Graph) -> Iterator[StepPair]:
        """Collectives keep one order on all ranks; so do random and impure ops, and updates."""
        ops = {op.name: op for op in graph.ops}
        last_start = last_effect = len(self._steps)
        for at, step in enumerate(self._steps):
            if isinstance(step, Start):
                yield last_start, at
                last_start = at
            elif isinstance(step, Run) and ((op := ops[step.op]).random or op.impure or op.updates):
                yield last_effect, at
                last_effect = at
                for slot in op.updates:
                    yield from (
                        (min(at, user), max(at, user)) for user in self._users[step.inputs[slot]]
                    )
