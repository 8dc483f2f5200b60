"""Runtimes: their kernels, their host and their queues, against figures worked by hand."""

import json

import pytest
from typer.testing import CliRunner

from meshplan import Graph, InputError
from meshplan.cli.app import app
from meshplan.schemas.devices import Level
from meshplan.schemas.job import JobRequest
from meshplan.schemas.request import Options
from meshplan.schemas.runtime import Kernels, Runtime
from meshplan.simulator.cost.network import axes_by_level
from meshplan.simulator.cost.presets import preset_devices
from meshplan.simulator.cost.prices import Prices
from meshplan.simulator.cost.runtimes import runtimes
from meshplan.simulator.resolve import resolve_job_request, resolve_request
from meshplan.simulator.timeline import PHASES, timeline
from meshplan.solver import solve
from tests.schemas.examples import ROOT
from tests.simulator.cost.test_prices import BYTES_PER_S, FLOPS_PER_S, device
from tests.solver.graphs import devices, mlp, request

FLASH, EFFICIENT = (f"_scaled_dot_product_{name}_attention" for name in ("flash", "efficient"))
HASH, FLOPS = "0" * 64, 1e9


def one_op(kind, *shapes, dtype="bfloat16", transposed=(), **fields):
    """The last shape is the result's. A transposed operand is a view of an input."""
    names = [f"t{at}" for at in range(len(shapes))]
    tensors, ops = [], []
    for at, (name, shape) in enumerate(zip(names, shapes, strict=True)):
        is_made = at in transposed or name == names[-1]
        role = "activation" if is_made else "input"
        tensors.append({"name": name, "shape": shape, "dtype": dtype, "role": role})
        if at in transposed:
            tensors.append(tensors[-1] | {"name": f"b{at}", "shape": shape[::-1], "role": "input"})
            view = {"name": f"v{at}", "kind": "t", "view": True}
            ops.append(view | {"inputs": [f"b{at}"], "outputs": [name]})
    ops.append({"name": "op", "kind": kind, "inputs": names[:-1], "outputs": names[-1:], **fields})
    return Graph.parse({"mode": "infer", "tensors": tensors, "ops": ops})


def time_s(graph, asked):
    op = graph.ops[-1]
    return Prices(asked).op(graph, op, ((),) * len(op.inputs + op.outputs)).time_s


def with_kernels(graph, on=None, tf32=False, **figures):
    asked = request(graph, on or device(), tf32=tf32)
    return time_s(graph, asked.model_copy(update={"runtime": Runtime(kernels=Kernels(**figures))}))


def on_preset(graph, name, **options):
    return time_s(graph, resolve_request(graph.hash, name, options=Options(**options)))


def attention(kind=FLASH, length=256, head=128, **fields):
    return one_op(kind, *[(1, 2, length, head)] * 4, **{"flops": FLOPS} | fields)


@pytest.mark.parametrize(
    ("graph", "has", "share"),
    [
        (attention(), "cudnn flash efficient", 1),
        (attention(EFFICIENT), "cudnn flash efficient", 1),
        (attention(EFFICIENT, head=512), "cudnn flash efficient", 0.25),
        (attention(EFFICIENT, dtype="float32"), "cudnn flash efficient", 0.25),
        (attention(), "flash efficient", 0.5),
        (attention(EFFICIENT), "flash efficient", 0.25),
        (attention(EFFICIENT), "flash", 0.5),
    ],
)
def test_attention_gets_the_first_kernel_that_takes_its_operands(graph, has, share):
    shares = {"cudnn": 1, "flash": 0.5, "efficient": 0.25}
    found_s = with_kernels(graph, attention={name: shares[name] for name in has.split()})
    assert found_s == pytest.approx(FLOPS / (share * FLOPS_PER_S))


def test_attention_pays_for_whole_tiles_and_for_the_softmax_of_narrow_heads():
    graph, on = attention(length=96, head=32), device(matmul_tile=64)
    found_s = with_kernels(graph, on, attention={"flash": 1}, softmax_width=32)
    assert found_s == pytest.approx(FLOPS / FLOPS_PER_S * (128 / 96) ** 2 * 2 / 1.25)


@pytest.mark.parametrize("runtime", runtimes())
def test_h100_and_h200_differ_in_long_attention_by_their_bandwidth_alone(runtime):
    graph = attention(length=8192, flops=4 * 2 * 8192**2 * 128)
    h100_s, h200_s = (on_preset(graph, name, runtime=runtime) for name in ("h100", "h200"))
    assert h200_s < h100_s < 1.02 * h200_s


def test_a_preset_still_obeys_a_changed_attention_efficiency():
    graph, preset = attention(flops=1e14), preset_devices("h100")
    slower = preset.model_copy(update={"attention_efficiency": preset.attention_efficiency / 2})
    assert on_preset(graph, slower) == pytest.approx(2 * on_preset(graph, preset), rel=1e-3)


@pytest.mark.parametrize(
    ("sides", "transposed", "slowdown"),
    [
        ((63, 64, 64), (), 1),
        ((64, 64, 63), (), 8),
        ((64, 62, 64), (), 4),
        ((64, 60, 64), (1,), 2),
        ((64, 63, 64), (0,), 1),
        ((63, 64, 64), (0,), 8),
    ],
)
def test_a_matmul_slows_down_if_its_rows_in_memory_are_misaligned(sides, transposed, slowdown):
    m, k, n = sides
    graph = one_op("mm", (m, k), (k, n), (m, n), transposed=transposed, flops=FLOPS)
    found_s = with_kernels(graph, misaligned_matmul=1 / 8)
    assert found_s == pytest.approx(slowdown * FLOPS / FLOPS_PER_S)


@pytest.mark.parametrize(
    ("kind", "dtype", "tf32", "speedup"),
    [
        ("mm", "float32", False, 1),
        ("mm", "float32", True, 4),
        ("mm", "float64", True, 1),
        ("convolution", "float32", False, 4),
    ],
)
def test_convolutions_use_tf32_and_matmuls_do_if_asked(kind, dtype, tf32, speedup):
    graph = one_op(kind, *[(64, 64)] * 3, dtype=dtype, flops=FLOPS)
    found_s = with_kernels(graph, device(tf32_flops_per_s=4 * FLOPS_PER_S), tf32)
    assert found_s == pytest.approx(FLOPS / FLOPS_PER_S / speedup)
    assert with_kernels(graph, tf32=tf32) == pytest.approx(FLOPS / FLOPS_PER_S)


def test_a_convolution_copies_its_operands_there_and_back():
    graph = one_op("convolution", *[(64, 64)] * 3, flops=FLOPS)
    found_s = with_kernels(graph, convolution=0.5, convolution_transposes=True)
    assert found_s == pytest.approx(2 * FLOPS / FLOPS_PER_S + 2 * 3 * 2 * 64**2 / BYTES_PER_S)


@pytest.mark.parametrize(
    ("kind", "other", "slowdown"),
    [("mul", 8, 1), ("mul", 1, 2), ("_softmax_backward_data", 8, 2), ("native_batch_norm", 1, 5)],
)
def test_only_plain_elementwise_ops_reach_the_whole_bandwidth(kind, other, slowdown):
    graph = one_op(kind, (8, 8), (other, 8), (8, 8))
    found_s = with_kernels(graph, unvectorized=0.5, per_channel=0.2)
    assert found_s == pytest.approx(slowdown * 2 * 8 * (16 + other) / BYTES_PER_S)


def test_the_host_sets_the_pace_only_where_the_kernels_are_shorter():
    graph = mlp(blocks=2)
    kernels = sum(not op.view for op in graph.ops)
    plans = {}
    for dispatch_s in (0.0, 1e-6, 10.0):
        on = devices().model_copy(update={"dispatch_s": dispatch_s})
        plans[dispatch_s] = solve(graph, request(graph, on)).plan
    assert plans[1e-6].summary.step_time_s == pytest.approx(plans[0.0].summary.step_time_s)
    starved = plans[10.0].summary
    assert (starved.status, starved.step_time_s) == ("optimal", pytest.approx(10 * kernels))
    spans = [span for span in timeline(graph, plans[10.0]).spans if span.lane == PHASES]
    assert sum(span.duration_s for span in spans) == pytest.approx(10 * kernels)


@pytest.mark.parametrize(
    ("levels", "mesh", "groups"),
    [
        ((4, 8), (4, 8), [[0], [1]]),
        ((8,), (2, 4), [[0, 1]]),
        ((4, 8), (2, 16), [[0, 1]]),
        ((4, 8), (4, 2, 4), [[0], [1, 2]]),
        ((3, 4), (4, 3), [[0, 1]]),
    ],
)
def test_axes_that_cross_one_level_share_its_links(levels, mesh, groups):
    on = device(levels=[Level(size=size, bandwidth_bytes_per_s=1) for size in levels])
    assert axes_by_level(on, mesh) == groups


def test_background_collectives_on_two_axes_add_up_in_one_stream():
    graph = mlp(rows=32, width=16, hidden=16, blocks=6)
    asked = request(graph, devices(2, 2, link=1e3), recipe="fsdp/none")
    times_s = {}
    for queues in ("axis", "link", "stream"):
        plan = solve(graph, asked.model_copy(update={"runtime": Runtime(queues=queues)})).plan
        times_s[queues] = plan.summary.step_time_s
    spans = timeline(graph, plan).spans
    background = [span for span in spans if span.category == "background"]
    assert len({span.lane for span in background}) == 2
    assert times_s["axis"] == pytest.approx(times_s["link"])
    assert times_s["link"] < sum(span.duration_s for span in background) <= times_s["stream"]


def test_a_runtime_narrows_the_options_and_resolves_to_itself():
    graph = mlp()
    asked = resolve_request(graph.hash, "h100:8", options=Options(runtime="LLM-Foundry"))
    assert (asked.options.runtime, asked.may_offload) == ("llm-foundry", False)
    assert resolve_job_request(JobRequest.for_request(graph, asked)) == asked
    assert resolve_request(graph.hash, "h100:8").may_offload


def test_a_runtime_with_recipes_alone_gets_the_fastest_of_them_that_fits():
    graph, on = mlp(rows=64, width=16, hidden=32, blocks=4), devices(2, 2)

    def summary(memory=2**40, **options):
        options = Options(runtime="llm-foundry", **options)
        return solve(graph, resolve_request(graph.hash, on, memory, options=options)).summary

    own = [b for b in summary().baselines if b.name in runtimes()["llm-foundry"].runtime.recipes]
    peaks = sorted({baseline.peak_bytes for baseline in own})
    for budget in (peaks[0], peaks[len(peaks) // 2], peaks[-1]):
        best_s = min(b.step_time_s for b in own if b.peak_bytes <= budget)
        found = summary(budget)
        assert (found.status, found.step_time_s) == ("optimal", pytest.approx(best_s))
    refusal = summary(peaks[0] - 1)
    assert (refusal.status, refusal.min_memory_bytes) == ("infeasible", peaks[0])
    assert summary(objective="memory").peak_bytes == peaks[0]


def test_devices_that_name_no_architecture_keep_their_own_prices():
    graph, on = attention(), device(attention_efficiency=0.5)
    assert on_preset(graph, on) == pytest.approx(2 * FLOPS / FLOPS_PER_S)
    assert Prices(resolve_request(graph.hash, on)).dispatch_s == 0


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"runtime": "llm-foundy"}, "Did you mean 'llm-foundry'"),
        ({"runtime": "llm-foundry", "recipe": "fsdp+tp"}, "cannot run the recipe fsdp\\+tp/none"),
    ],
)
def test_what_a_runtime_cannot_do_is_explained(options, words):
    with pytest.raises(InputError, match=words):
        resolve_request(HASH, "h100:8", options=Options(**options))


@pytest.mark.parametrize("name", runtimes())
def test_every_figure_of_a_runtime_has_a_source_and_a_meaning(name):
    preset = runtimes()[name]
    figures = preset.runtime.kernels.model_fields_set.union(*preset.architectures.values())
    figures |= preset.runtime.traffic.model_fields_set | preset.runtime.model_fields_set
    figures |= preset.runtime.buffers.model_fields_set
    assert figures - {"kernels", "traffic", "buffers"} <= preset.sources.keys()
    assert all(Options.model_fields[switch].annotation is bool for switch in preset.lacks)
    for recipe in preset.runtime.recipes:
        options = Options(runtime=name, recipe=recipe)
        assert resolve_request(HASH, "b200", options=options).recipes == (recipe,)


def test_the_command_plans_for_the_runtime_that_it_is_given():
    flags = [
        "--devices",
        "h100:2",
        "--recipe",
        "ddp",
        "--runtime",
        "llm-foundry",
        "--tf32",
        "--json",
    ]
    result = CliRunner().invoke(app, ["plan", str(ROOT / "examples/small_mlp.json"), *flags])
    options = json.loads(result.stdout)["request"]["options"]
    assert (options["runtime"], options["tf32"], options["offload"]) == ("llm-foundry", True, False)
