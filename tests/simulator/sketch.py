"""Graphs and plans in a line each, for tests of one rule at a time.

An op is `name: inputs > outputs`. A value is a tensor's name, then `'` for a further copy, then
`@` and its layout unless that is replicated. Steps are those of the plan, separated by `;`, and
`|` ends a phase. In a run, `!` marks the input that is overwritten.
"""

import contextlib
from itertools import combinations

import pytest

from meshplan.schemas.errors import InvalidPlanError
from meshplan.schemas.graph import GIVEN_ROLES, PHASES, Graph
from meshplan.schemas.layout import parse_layout
from meshplan.schemas.plan import Plan
from meshplan.simulator.cost.layouts import local_bytes
from meshplan.simulator.verifier.replay import replay
from tests.solver.graphs import devices, request

SLOT_BYTES = 1024


def op(text, **fields):
    name, operands = text.split(":")
    inputs, outputs = (side.split() for side in operands.split(">"))
    return {"name": name, "kind": "map", "inputs": inputs, "outputs": outputs, **fields}


def graph_of(*ops, **tensors):
    """Tensors are 3 x 3 activations, `x` is an input, and keywords change their fields."""
    names = dict.fromkeys(name for each in ops for name in each["inputs"] + each["outputs"])
    tensors = {"x": {"role": "input"}} | tensors
    is_training = any(each.get("phase") == "backward" for each in ops)
    return Graph.parse(
        {
            "mode": "train" if is_training else "infer",
            "tensors": [{"name": n, "shape": [3, 3], **tensors.get(n, {})} for n in names],
            "ops": ops,
        }
    )


def check(graph, text, mesh=(), rests=(), buckets=(), offsets=None, unordered=None, **options):
    """Replays the steps. All pairs of them are ordered but one, and by default none shares bytes.

    `offsets` has values, and `target+` for the workspace of a copy.
    """
    ids, places, workspaces, flat, phases = {}, dict(offsets or {}), [], [], []

    def value(name):
        return ids.setdefault(name.strip("!"), len(ids))

    def layout(name):
        return tuple(name.partition("@")[2].split(",")) if "@" in name else ("R",) * len(mesh)

    def tensor(name):
        return graph.tensor_by_name[name.partition("@")[0].strip("'")]

    def place(name):
        return places.setdefault(name, SLOT_BYTES * (len(places) + 1))

    def step(do, *words):
        if do in ("compute", "recompute", "view"):
            inputs, outputs = (side.split() for side in " ".join(words[1:]).split(">"))
            slot = next((slot for slot, name in enumerate(inputs) if "!" in name), None)
            if slot is not None:
                places[outputs[0]] = place(inputs[slot].strip("!"))
            operands = {"inputs": list(map(value, inputs)), "outputs": list(map(value, outputs))}
            return {"do": do, "op": words[0], "overwrites": slot, **operands}
        if do == "free":
            return {"do": do, "values": list(map(value, words))}
        if do in ("wait", "deliver"):
            return {"do": do, "target" if do == "wait" else "value": value(words[0])}
        source, target = words
        axis = [a == b for a, b in zip(layout(source), layout(target), strict=True)].index(False)
        workspaces.append({"step": len(flat), "offset": place(f"{target}+"), "size_bytes": 512})
        return {
            "do": "start",
            "source": value(source),
            "target": value(target),
            "collectives": [{"kind": do, "axis": axis, "layout": layout(target)}],
            "background": True,
        }

    given = {t.name: t.name for t in graph.tensors if t.role in GIVEN_ROLES}
    given = {name: value(at) for name, at in (given | {tensor(n).name: n for n in rests}).items()}
    for name, part in zip(PHASES, text.split("|"), strict=False):
        first = len(flat)
        for line in part.split(";"):
            flat.append(step(*line.split()))
        phases.append({"name": name, "steps": flat[first:]})
    values = []
    for name in ids:
        parsed = parse_layout(layout(name), tensor(name).shape)
        size_bytes = local_bytes(tensor(name), parsed, mesh)
        values.append(
            {"tensor": tensor(name).name, "layout": layout(name), "size_bytes": size_bytes}
        )
    plan = {
        "summary": {
            "graph_hash": graph.hash,
            "request": request(graph, devices(*mesh), **options),
            "status": "feasible",
            "memory_budget_bytes": 0,
        },
        "tensors": {t.name: {"shape": t.shape, "dtype": t.dtype} for t in graph.tensors},
        "values": values,
        "given": given,
        "phases": phases,
        "memory_bytes": [],
        "buckets": [{"targets": list(map(value, bucket.split()))} for bucket in buckets],
        "arena": {"size_bytes": 2**20, "offsets": list(map(place, ids)), "workspaces": workspaces},
        "ordering": [pair for pair in combinations(range(len(flat)), 2) if pair != unordered],
    }
    return replay(graph, Plan.parse(plan))


@contextlib.contextmanager
def rejected(problem):
    """Expects a violation: its code, and then any names or figures that its message must give."""
    code, *names = problem.split()
    with pytest.raises(InvalidPlanError) as caught:
        yield
    assert caught.value.code == code, caught.value
    assert all(name in str(caught.value) for name in names), caught.value
