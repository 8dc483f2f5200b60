"""The verifier accepts a plan written by hand, and rejects it damaged in each way."""

import copy

import pytest

from meshplan.schemas.graph import Graph
from meshplan.schemas.plan import Plan
from meshplan.simulator import verify
from tests.simulator.sketch import rejected
from tests.solver.graphs import devices, request

SQUARE = [8, 8]
MM = {"kind": "mm", "flops": 1024, "time_s": 4.0}
POINTWISE = {"kind": "map", "rule": "a b -> a b", "time_s": 2.0}

GRAPH = {
    "tensors": [
        {"name": "x", "shape": SQUARE, "role": "input", "batch_dim": 0},
        {"name": "w", "shape": SQUARE, "role": "parameter"},
        {"name": "m", "shape": SQUARE, "role": "state", "state_of": "w"},
        *({"name": name, "shape": SQUARE} for name in ("xx", "h", "a", "n", "xt", "dx")),
        {"name": "loss", "shape": [], "role": "output"},
        {"name": "dw", "shape": SQUARE, "role": "gradient", "gradient_of": "w"},
    ],
    "ops": [
        {"name": "warm", "inputs": ["x", "x"], "outputs": ["xx"], "rule": "m k, k n -> m n", **MM},
        {"name": "fc", "inputs": ["xx", "w"], "outputs": ["h"], "rule": "m k, k n -> m n", **MM},
        {
            "name": "act",
            "inputs": ["h"],
            "outputs": ["a"],
            "overwrites": [0],
            "random": True,
            **POINTWISE,
        },
        {
            "name": "log",
            "inputs": ["a"],
            "outputs": ["n"],
            "impure": True,
            "overwrites": [0],
            **POINTWISE,
        },
        {
            "name": "sum",
            "kind": "sum",
            "inputs": ["n"],
            "outputs": ["loss"],
            "rule": "a b ->",
            "time_s": 2.0,
        },
        {
            "name": "t",
            "kind": "t",
            "inputs": ["xx"],
            "outputs": ["xt"],
            "rule": "a b -> b a",
            "view": True,
            "phase": "backward",
        },
        {
            "name": "wgrad",
            "inputs": ["xt", "h"],
            "outputs": ["dw"],
            "rule": "k m, m n -> k n",
            "phase": "backward",
            **MM,
        },
        {
            "name": "dgrad",
            "inputs": ["h", "w"],
            "outputs": ["dx"],
            "rule": "m n, k n -> m k",
            "phase": "backward",
            **MM,
        },
        {
            "name": "sgd",
            "kind": "sgd",
            "inputs": ["w", "dw", "m"],
            "updates": [0, 2],
            "rule": "a b, a b, a b ->",
            "phase": "optimizer",
            "time_s": 2.0,
            "workspace_bytes": 64,
        },
    ],
}

VALUES = {
    "x": ("x", "R", 256), "w": ("w", "S0", 128), "m": ("m", "S0", 128),
    "x_rows": ("x", "S0", 128), "w_whole": ("w", "R", 256), "xx": ("xx", "S0", 128),
    "h": ("h", "S0", 128), "a": ("a", "S0", 128), "n": ("n", "S0", 128),
    "loss_part": ("loss", "P", 4), "loss": ("loss", "R", 4), "h2": ("h", "S0", 128),
    "xt": ("xt", "S1", 0), "dw_part": ("dw", "P", 256), "dw": ("dw", "S0", 128),
    "dx": ("dx", "S0", 128), "spare_h": ("h", "S0", 128), "spare_n": ("n", "S0", 128),
    "spare_dw": ("dw", "P", 256), "spare_w": ("w", "R", 256), "w_again": ("w", "S0", 128),
}  # fmt: skip
V = {name: index for index, name in enumerate(VALUES)}


def run(op, inputs, outputs, do="compute", **fields):
    ids = ([V[name] for name in names.split()] for names in (inputs, outputs))
    return {"do": do, "op": op, "inputs": next(ids), "outputs": next(ids), **fields}


def start(source, target, kind, background=False):
    collective = {"kind": kind, "axis": 0, "layout": [VALUES[target][1]]}
    return {"do": "start", "source": V[source], "target": V[target], "collectives": [collective],
            "background": background}  # fmt: skip


def wait(target):
    return {"do": "wait", "target": V[target]}


def free(*names):
    return {"do": "free", "values": [V[name] for name in names]}


def deliver(name):
    return {"do": "deliver", "value": V[name]}


# Each step, and the bytes then held beyond the 512 of x, w and m.
FORWARD = [
    (start("x", "x_rows", "slice"), 128),
    (wait("x_rows"), 128),
    (start("w", "w_whole", "all_gather", background=True), 128 + 256 + 256),
    (run("warm", "x_rows x", "xx"), 768),
    (wait("w_whole"), 768),
    (free("x_rows"), 384),
    (run("fc", "xx w_whole", "h"), 512),
    (run("act", "h", "a", overwrites=0), 512),
    (run("log", "a", "n"), 640),
    (run("sum", "n", "loss_part"), 644),
    (start("loss_part", "loss", "all_reduce"), 648),
    (wait("loss"), 648),
    (deliver("loss"), 648),
    (free("a", "n", "loss_part"), 388),
]
BACKWARD = [
    (run("fc", "xx w_whole", "h2", do="recompute"), 516),
    (run("t", "xx", "xt", do="view"), 516),
    (run("wgrad", "xt h2", "dw_part"), 772),
    (start("dw_part", "dw", "reduce_scatter", background=True), 772 + 128 + 256),
    (run("dgrad", "h2 w_whole", "dx"), 1284),
    (wait("dw"), 1284),
    (deliver("dw"), 1028),
    (free("xx", "h2", "dw_part", "dx"), 388),
]
OPTIMIZER = [(run("sgd", "w dw m", ""), 420)]

# `a` overwrites `h`, and `n` moves in where `x_rows` was.
OFFSETS = {
    "x_rows": 0, "n": 0, "w_whole": 256, "xx": 512, "h": 768, "a": 768, "loss_part": 1024,
    "loss": 1088, "h2": 1280, "dw_part": 1536, "dw": 1792, "dx": 2048,
}  # fmt: skip


@pytest.fixture(scope="module")
def graph():
    return Graph.parse(GRAPH)


@pytest.fixture
def plan(graph):
    on = devices(2, link=64, latency_s=0.5, memory_bandwidth=512).model_copy(update={"launch_s": 0})
    # Compute 2 + 2 + 1 + 1 + 1; copies 0.5 + 1 + 1/64; the blocking all-reduce 2 * (0.5 + 2/64).
    forward_s = 7 + 1.515625 + 1.0625
    # Compute 2 + 2 + 2, and staging 1, hide the reduce-scatter's 2.5.
    step_time_s = forward_s + 7 + 1
    phases = {"forward": FORWARD, "backward": BACKWARD, "optimizer": OPTIMIZER}
    document = {
        "summary": {
            "graph_hash": graph.hash,
            "request": request(graph, on, 1796).model_dump(mode="json"),
            "status": "feasible",
            "step_time_s": step_time_s,
            "lower_bound_s": 10.0,
            "peak_bytes": 1796,
            "arena_peak_bytes": 512 + 4096,
            "memory_budget_bytes": 1796,
        },
        "tensors": {t["name"]: {"shape": t["shape"], "dtype": "float32"} for t in GRAPH["tensors"]},
        "values": [{"tensor": t, "layout": [at], "size_bytes": n} for t, at, n in VALUES.values()],
        "given": {name: V[name] for name in ("x", "w", "m")},
        "phases": [
            {"name": name, "steps": [s for s, _ in steps]} for name, steps in phases.items()
        ],
        "memory_bytes": [512 + held for steps in phases.values() for _, held in steps],
        "arena": {
            "size_bytes": 4096,
            "offsets": [OFFSETS.get(name) for name in VALUES],
            "workspaces": [{"step": at, "offset": 3584, "size_bytes": 256} for at in (2, 17, 22)],
        },
        "ordering": [[5, 8], [0, 2], [2, 10], [7, 8]],
    }
    return copy.deepcopy(document)


def test_a_plan_priced_by_hand_verifies(graph, plan):
    found = verify(graph, Plan.parse(plan))
    assert (found.peak.phase, found.peak.at) == ("backward", "dgrad")
    assert found.peak.bytes_by_kind == {
        "reserve": 0, "inputs": 256, "parameters": 128, "optimizer_state": 128, "copies": 260,
        "activations": 640, "gradients": 128, "workspace": 256,
    }  # fmt: skip
    assert (found.time.compute_s, found.time.recompute_s, found.time.optimizer_s) == (11, 2, 1)


def setting(*path_and_value):
    *path, key, value = path_and_value

    def damage(plan):
        for part in path:
            plan = plan[part]
        plan[key] = value

    return damage


def splice(phase, index, removed, *inserted):
    return setting("phases", phase, "steps", slice(index, index + removed), inserted)


def option(name, value):
    return setting("summary", "request", "options", name, value)


def layout(name, text, size_bytes=None):
    entry = {
        "tensor": VALUES[name][0],
        "layout": text.split(),
        "size_bytes": size_bytes or VALUES[name][2],
    }
    return setting("values", V[name], entry)


def together(*damages):
    return lambda plan: [damage(plan) for damage in damages]


def budget(size_bytes):
    return setting("summary", "request", "memory_budget_bytes", size_bytes)


def pin(**fields):
    return option("pins", [fields])


DAMAGES = [
    ("other_target", setting("target", "cpu")),
    ("offset_count", setting("arena", "offsets", [])),
    ("no_offset", setting("arena", "offsets", V["h2"], None)),
    ("no_offset", setting("arena", "workspaces", 0, "size_bytes", 128)),
    ("misaligned", option("alignment", 128)),
    ("out_of_bounds", setting("arena", "size_bytes", 3600)),
    ("overlap 'xx' 'h'", setting("arena", "offsets", V["h2"], 576)),
    ("not_in_place", setting("arena", "offsets", V["a"], 2304)),
    ("arena_over_budget 4608", option("arena", True)),
    ("false_arena_peak", setting("summary", "arena_peak_bytes", 1796)),
    ("missing_edge 'x'", lambda plan: plan["ordering"].pop(0)),
    ("missing_edge collectives", lambda plan: plan["ordering"].pop(1)),
    ("backward_edge", lambda plan: plan["ordering"].append([3, 2])),
    ("unavailable_collective all_gather", option("collectives", ["all_reduce", "reduce_scatter"])),
    ("recompute_forbidden", pin(op="fc", recompute="never")),
    ("pinned_recompute 'warm'", pin(op="warm", recompute="always")),
    ("pinned_split_point", pin(tensor="a", split_point=True)),
    ("pinned_layout 'w'", pin(tensor="dw", layout=["S1"])),
    ("pinned_layout 'h'", pin(op="fc", layout=["R"])),
    ("protected", pin(tensor="a", preserve=True)),
    (
        "pinned_collective 'w'",
        together(
            pin(tensor="w", repeat_collective=False),
            splice(1, 0, 0, start("w", "spare_w", "all_gather"), wait("spare_w")),
        ),
    ),
    ("other_graph", setting("summary", "request", "graph_hash", "0" * 64)),
    ("mesh_mismatch", option("mesh", [4])),
    ("phase_order", lambda plan: plan["phases"].reverse()),
    ("tensor_mismatch", setting("tensors", "h", "shape", [8, 9])),
    ("phase_repeat", setting("phases", 0, "repeat", 2)),
    ("over_budget", budget(1795)),
    ("false_budget", budget(2000)),
    ("false_peak", setting("summary", "peak_bytes", 1000)),
    ("false_memory", setting("memory_bytes", 3, 0)),
    ("false_time", setting("summary", "step_time_s", 17.0)),
    ("false_bound", setting("summary", "lower_bound_s", 18.0)),
    ("given_mismatch", lambda plan: plan["given"].pop("m")),
    ("given_mismatch 'dw'", option("accumulate", 2)),
    ("resting_layout 'w'", layout("w", "P", 256)),
    ("resting_layout 'w'", layout("w", "S0:2x4")),
    ("resting_layout 'm'", layout("m", "S1")),
    ("resting_layout 'x'", layout("x", "S0", 128)),
    ("resting_layout 'x'", option("inputs", "local")),
    ("bad_layout", layout("h", "S2")),
    ("illegal_layout", layout("h", "S0 R")),
    ("illegal_layout", layout("h", "S0:8x1")),
    ("value_size 128", layout("h", "S0", 64)),
    ("illegal_strategy", layout("h", "S1")),
    ("illegal_strategy", layout("loss_part", "R")),
    ("unknown_value", setting("phases", 0, "steps", 3, "outputs", [99])),
    ("wrong_tensor", splice(0, 8, 1, run("log", "xx", "n"))),
    ("unknown_op 'ghost'", splice(0, 0, 0, run("ghost", "", ""))),
    ("operand_count", splice(0, 8, 1, run("log", "a a", "n"))),
    ("not_made", splice(0, 0, 2)),
    ("made_twice", splice(1, 0, 1, run("fc", "xx w_whole", "h", do="recompute"))),
    ("use_after_free", splice(0, 6, 0, free("xx"))),
    ("use_after_free", splice(1, 2, 0, free("xx"))),
    ("use_after_free", splice(1, 2, 1, run("wgrad", "xt h", "dw_part"))),
    ("view_freed", splice(1, 7, 1, free("xt"))),
    ("protected", splice(0, 5, 0, free("x"))),
    ("protected", splice(0, 13, 0, free("loss"))),
    ("protected", splice(1, 7, 0, free("dw"))),
    ("never_runs", splice(2, 0, 1)),
    ("computed_twice", splice(1, 0, 1, run("fc", "xx w_whole", "h2"))),
    ("wrong_phase", splice(0, 7, 0, run("dgrad", "h w_whole", "dx"))),
    ("view_mismatch", splice(0, 8, 1, run("log", "a", "n", do="view"))),
    ("early_recompute", splice(0, 6, 1, run("fc", "xx w_whole", "h", do="recompute"))),
    ("recompute_impure", splice(0, 9, 0, run("log", "a", "spare_n", do="recompute"))),
    ("recompute_not_forward", splice(1, 3, 0, run("wgrad", "xt h2", "spare_dw", do="recompute"))),
    ("effect_order", splice(0, 7, 1)),
    ("not_a_donor", splice(0, 6, 1, run("fc", "xx w_whole", "h", overwrites=0))),
    ("reuse_forbidden", option("reuse", False)),
    ("view_overwrites 't'", splice(1, 1, 1, run("t", "xx", "xt", do="view", overwrites=0))),
    ("not_arrived", splice(0, 4, 1)),
    ("in_transit", splice(1, 4, 0, free("dw_part"))),
    ("missing_wait", splice(0, 1, 1)),
    ("not_started", splice(0, 5, 0, wait("x_rows"))),
    ("still_running", splice(1, 5, 3)),
    ("illegal_collective 'dw'", splice(1, 3, 1, start("dw_part", "dw", "slice"))),
    ("wrong_arrival 'w'", setting("phases", 0, "steps", 2, "collectives", [])),
    ("overlap_forbidden", option("overlap", False)),
    ("no_work_before", splice(0, 3, 0, wait("w_whole"))),
    ("no_work_after", splice(1, 3, 2, BACKWARD[4][0], BACKWARD[3][0])),
    ("background_activation", setting("phases", 0, "steps", 0, "background", True)),
    ("never_delivered", splice(0, 12, 1)),
    ("delivered_twice", splice(0, 12, 0, deliver("loss"))),
    ("partial_delivery", splice(0, 12, 1, deliver("loss_part"))),
    ("not_deliverable", splice(0, 12, 0, deliver("a"))),
    ("delivery_phase", together(splice(1, 6, 1), splice(2, 0, 0, deliver("dw")))),
    (
        "delivery_layout",
        together(
            layout("dw", "S1"), setting("phases", 1, "steps", 3, "collectives", 0, "layout", ["S1"])
        ),
    ),
    (
        "updates_copy",
        splice(
            2,
            0,
            1,
            start("w_whole", "w_again", "slice"),
            wait("w_again"),
            run("sgd", "w_again dw m", ""),
        ),
    ),
    (
        "stale_read",
        together(
            splice(1, 7, 1),
            splice(
                2,
                1,
                0,
                start("w", "spare_w", "all_gather"),
                wait("spare_w"),
                run("fc", "xx spare_w", "spare_h", do="recompute"),
            ),
        ),
    ),
]


@pytest.mark.parametrize(("problem", "damage"), DAMAGES)
def test_a_damaged_plan_is_rejected(graph, plan, problem, damage):
    damage(plan)
    with rejected(problem):
        verify(graph, Plan.parse(plan))


@pytest.mark.parametrize(
    ("problem", "operands", "rule", "shape"),
    [
        ("donor_read_twice", ["h", "v"], "a b, a b -> a b", [4, 4]),
        ("donor_size", ["v"], "a b -> a b", [2, 4]),
        ("protected", ["x"], "a b -> a b", [4, 4]),
    ],
)
def test_an_unsafe_reuse_is_rejected(problem, operands, rule, shape):
    shapes = {"x": [4, 4], "h": [4, 4], "v": shape, "y": shape}
    roles = {"x": "input", "y": "output"}
    ops = [
        {"name": "make", "kind": "map", "inputs": ["x"], "outputs": ["h"]},
        {"name": "look", "kind": "view", "inputs": ["h"], "outputs": ["v"], "view": True},
        {
            "name": "use",
            "kind": "map",
            "inputs": operands,
            "outputs": ["y"],
            "rule": rule,
            "overwrites": [0],
        },
    ]
    tensors = [
        {"name": n, "shape": s, "role": roles.get(n, "activation")} for n, s in shapes.items()
    ]
    graph = Graph.parse({"mode": "infer", "tensors": tensors, "ops": ops})
    ids = {name: index for index, name in enumerate(shapes)}
    steps = [
        {
            "do": "view" if op.view else "compute",
            "op": op.name,
            "overwrites": [None, None, 0][index],
            "inputs": [ids[name] for name in op.inputs],
            "outputs": [ids[op.outputs[0]]],
        }
        for index, op in enumerate(graph.ops)
    ]
    plan = {
        "summary": {"graph_hash": graph.hash, "request": request(graph), "status": "feasible",
                    "memory_budget_bytes": 0},
        "tensors": {name: {"shape": shape, "dtype": "float32"} for name, shape in shapes.items()},
        "values": [{"tensor": t.name, "size_bytes": t.size_bytes} for t in graph.tensors],
        "given": {"x": 0}, "phases": [{"name": "forward", "steps": steps}], "memory_bytes": [],
    }  # fmt: skip
    with rejected(problem):
        verify(graph, Plan.parse(plan))
