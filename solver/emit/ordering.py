"""The ordering edges: what a runtime with its own scheduler must keep beyond the data flow."""

from bisect import bisect_right
from collections import defaultdict
from itertools import chain, pairwise

import numpy as np

from meshplan.schemas.graph import Graph, Op
from meshplan.solver.emit.steps import StepWriter
from meshplan.solver.space.tables import integers

StepPair = tuple[int, int]


def ordering_edges(graph: Graph, writer: StepWriter) -> list[list[int]]:
    """The pairs of steps within a phase of which the first must end before the second begins."""
    steps = _Steps(writer)
    edges = steps.in_place() + steps.shared_addresses() + steps.recomputes() + steps.effects(graph)
    before, after = integers(chain.from_iterable(edges)).reshape(-1, 2).T
    ends, count = np.array(writer.phase_ends), len(writer.steps) + 1
    is_in_phase = ends.searchsorted(before, "right") == ends.searchsorted(after, "right")
    keys = np.sort((before * count + after)[(before < after) & is_in_phase])
    distinct = keys[np.diff(keys, prepend=-1) > 0]
    pairs: list[list[int]] = np.stack(np.divmod(distinct, count), 1).tolist()
    return pairs


class _Steps:
    """For each value, the steps that make, use and give it up. A view stands for its owner."""

    def __init__(self, writer: StepWriter) -> None:
        self._writer, self._steps = writer, writer.steps
        count, never = len(writer.values), len(writer.steps)
        self._owner = owner = list(range(count))
        self._ready, self._released = ready, released = [never] * count, [never] * count
        self._born: dict[int, int] = {}
        self._users: defaultdict[int, list[int]] = defaultdict(list)
        self._runs: list[int] = []
        self._starts: list[int] = []
        self._donors: list[int] = []
        born, users = self._born, self._users
        for at, step in enumerate(self._steps):
            match step["do"]:
                case "view":
                    for value in step.get("outputs", ()):
                        owner[value] = owner[step["inputs"][0]]
                case "free":
                    for value in step["values"]:
                        released[value] = at
                case "compute" | "recompute":
                    self._runs.append(at)
                    for value in step.get("inputs", ()):
                        users[owner[value]].append(at)
                    for value in step.get("outputs", ()):
                        born[value] = ready[value] = at
                    if "overwrites" in step:
                        self._donors.append(owner[step["inputs"][step["overwrites"]]])
                        released[self._donors[-1]] = at
                case "wait":
                    users[owner[self._steps[born[step["target"]]]["source"]]].append(at)
                    ready[step["target"]] = at
                case "deliver":
                    users[owner[step["value"]]].append(at)
                case action:
                    self._starts += [at] * (action == "start")
                    users[owner[step["source"]]].append(at)
                    born[step["target"]] = at

    def in_place(self) -> list[StepPair]:
        released = self._released
        return [(user, released[donor]) for donor in self._donors for user in self._users[donor]]

    def shared_addresses(self) -> list[StepPair]:
        """From the step that gives up an address to the next step that writes there."""
        writer, edges = self._writer, []
        spans = [
            (born, offset, writer.values[value].get("size_bytes", 0), self._released[value])
            for value, born in self._born.items()
            if (offset := writer.offsets[value]) is not None
        ]
        for workspace in writer.workspaces:
            step = self._steps[at := workspace["step"]]
            end = self._ready[step["target"]] if step["do"] == "start" else at
            spans.append((at, workspace["offset"], workspace["size_bytes"], end))
        # From `cuts[i]` up to the next cut, the latest tenant is given up at step `released[i]`.
        cuts, released = [0], [len(self._steps)]
        for born, low, size_bytes, end in sorted(spans):
            if size_bytes:
                high, first = low + size_bytes, bisect_right(cuts, low) - 1
                stop = bisect_right(cuts, high, first)
                for before in released[first : stop - (cuts[stop - 1] == high)]:
                    edges.append((before, born))
                start, above = first + (cuts[first] < low), released[stop - 1]
                cuts[start:stop], released[start:stop] = (low, high), (end, above)
        return edges

    def recomputes(self) -> list[StepPair]:
        """A recompute waits for the work before it, and for its reader's other inputs."""
        edges, waiting, previous = list[StepPair](), list[int](), len(self._steps)
        for at in self._runs:
            if self._steps[at]["do"] == "recompute":
                waiting.append(at)
                edges.append((previous, at))
                continue
            if waiting:
                ready = [self._ready[self._owner[v]] for v in self._steps[at].get("inputs", ())]
                edges += [(made, then) for made in ready if made < waiting[0] for then in waiting]
                waiting = []
            previous = at
        return edges

    def effects(self, graph: Graph) -> list[StepPair]:
        """Collectives keep one order on all ranks; so do random and impure ops, and updates."""
        has_effects = graph.per_op(_has_effects)
        effects = [at for at in self._runs if has_effects[self._steps[at]["op"]]]
        edges = [*pairwise(self._starts), *pairwise(effects)]
        for at in effects:
            step = self._steps[at]
            for slot in graph.op_by_name[step["op"]].updates:
                users = self._users[step["inputs"][slot]]
                edges += [(user, at) if user < at else (at, user) for user in users]
        return edges


def _has_effects(graph: Graph, op: Op) -> bool:
    return bool(op.random or op.impure or op.updates)
