"""The cost model, against figures worked by hand."""

import pytest

from meshplan.schemas.devices import Devices, Level
from meshplan.schemas.graph import Graph
from meshplan.schemas.layout import REPLICATED, Shard
from meshplan.simulator.cost.collectives import Hop
from meshplan.simulator.cost.fusion import touched_operands
from meshplan.simulator.cost.prices import Prices
from meshplan.simulator.cost.throughput import throughput
from tests.solver.graphs import Builder, devices, mlp, random_graph, request
from tests.solver.search.test_search import planned

FLOPS_PER_S, BYTES_PER_S = 1e6, 1e7


def device(**figures):
    rates = {"flops_per_s": {"float32": FLOPS_PER_S}, "memory_bandwidth_bytes_per_s": BYTES_PER_S}
    return Devices(memory_bytes=2**40, **rates | figures)


def times(graph, on, **options):
    prices = Prices(request(graph, on, **options))
    return [prices.op(graph, op, ((),) * len(op.inputs + op.outputs)).time_s for op in graph.ops]


def matmul(m, k, n):
    build = Builder()
    build.linear(build.input(m, k), n)
    return build.graph(mode="infer")


def test_a_matmul_computes_whole_tiles_of_its_local_result():
    tiled = device(matmul_tile=16)
    assert times(matmul(32, 50, 48), tiled) == pytest.approx([2 * 32 * 50 * 48 / FLOPS_PER_S])
    assert times(matmul(33, 50, 40), tiled) == pytest.approx([2 * 48 * 50 * 48 / FLOPS_PER_S])
    graph = matmul(32, 50, 48)
    four = tiled.model_copy(update={"levels": (Level(size=4, bandwidth_bytes_per_s=1),)})
    rows = (Shard(0, 1, 32),)
    price = Prices(request(graph, four)).op(graph, graph.ops[0], (rows, (REPLICATED,), rows))
    assert price.time_s == pytest.approx(2 * 16 * 50 * 48 / FLOPS_PER_S)


def test_a_thin_matmul_is_slower_than_a_square_one_of_equal_flops():
    (square,), (thin,) = (
        times(matmul(*sides), device(unhidden_share=0.5)) for sides in ((64, 64, 64), (256, 4, 256))
    )
    assert square == pytest.approx(2 * 64**3 / FLOPS_PER_S + 0.5 * 4 * 3 * 64**2 / BYTES_PER_S)
    assert thin > square


@pytest.mark.parametrize(("is_causal", "keys"), [(False, 64), (True, 32 + 15 / 2)])
def test_attention_has_its_own_rate_and_whole_tiles_on_the_diagonal(is_causal, keys):
    build = Builder()
    query = build.tensor([2, 64, 8], "input")
    flops = 4 * 2 * 64 * 8 * (32 if is_causal else 64)
    build.op("attention", [query] * 3, [2, 64, 8], "h _ _, h _ _, h _ _ -> h _ _", flops=flops,
             attributes={"is_causal": is_causal})  # fmt: skip
    found = times(build.graph(mode="infer"), device(matmul_tile=16, attention_efficiency=0.5))
    assert found == pytest.approx([4 * 2 * 64 * 8 * keys / (0.5 * FLOPS_PER_S)])


@pytest.mark.parametrize(
    ("kind", "hierarchical", "wire_s"),
    [
        ("all_gather", False, 31 * 10 + 31 / 32 * 4096 / 8),
        ("all_gather", True, 7 * 1 + 3 * 10 + 31 / 32 * 4096 / 8),
        ("all_to_all", True, 7 * 1 + 3 * 10 + 24 / 32 * 128 / 1),
    ],
)
def test_a_collective_over_four_hosts_of_eight(kind, hierarchical, wire_s):
    hosts = Level(size=4, bandwidth_bytes_per_s=1, latency_s=10)
    within = Level(size=8, bandwidth_bytes_per_s=100, latency_s=1)
    graph = matmul(32, 32, 32)
    on = device(levels=(hosts, within), hierarchical=hierarchical)
    after = REPLICATED if kind == "all_gather" else Shard(1, 1, 32)
    hop = Hop(kind, 0, (Shard(0, 1, 32),), (after,))
    price = Prices(request(graph, on, mesh=(32,))).reshard(graph.tensors[0], [hop])
    assert price.wire_s == pytest.approx((wire_s,))


def test_a_fused_chain_reads_its_input_and_writes_its_result_once():
    build = Builder()
    x = build.input(10, 10)
    result = build.pointwise("add", [x, build.pointwise("exp", [build.pointwise("neg", [x])])])
    build.tensors[result]["role"] = "output"
    graph, on = build.graph(mode="infer"), device(launch_s=1.0, flops_per_s={"float32": 1e30})
    assert sum(times(graph, on)) == pytest.approx(3 + 7 * 400 / BYTES_PER_S, abs=1e-9)
    assert sum(times(graph, on, fused=True)) == pytest.approx(1 + 2 * 400 / BYTES_PER_S, abs=1e-9)


def test_a_chain_ends_at_a_matmul_but_not_at_one_beside_it():
    build = Builder()
    x = build.pointwise("norm", [build.input(64, 64)])
    gate = build.pointwise("silu", [build.linear(x, 64)])
    gated = build.pointwise("mul", [gate, build.linear(x, 64)])
    build.tensors[build.add(x, build.linear(gated, 64))]["role"] = "output"
    assert touched_operands(build.graph(mode="infer")) == {
        "norm0": (True, True),
        "silu2": (True, False),
        "mul4": (False, True, True),
        "add6": (True, True, True),
    }


@pytest.mark.parametrize("seed", range(6))
def test_fusion_makes_no_op_slower(seed):
    graph = random_graph(seed, layers=6)
    pairs = zip(times(graph, devices(), fused=True), times(graph, devices()), strict=True)
    assert all(fused_s <= eager_s for fused_s, eager_s in pairs)


def test_fusion_makes_a_recompute_cheaper():
    build = Builder()
    x = build.linear(build.input(64, 8), 64)
    for _ in range(4):
        x = build.activation(x)
    graph = build.finish(build.linear(x, 8))
    on = devices(flops_per_s=1e9)
    pins = [{"kind": "act", "recompute": "always"}]
    eager, fused = (planned(graph, on, pins=pins, fused=f).summary.time for f in (False, True))
    assert 0 < fused.recompute_s < eager.recompute_s / 2


def test_throughput_counts_every_pass_and_no_recompute():
    graph = mlp(rows=64, width=32, hidden=128, blocks=2)
    on = devices(2).model_copy(update={"peak_flops_per_s": {"float32": 2e6}})
    summary = planned(graph, on, recipe="ddp/block", accumulate=3).summary
    flops = 2 * 64 * (2 * 32 * 32 + 3 * 4 * 32 * 128)
    rates = summary.throughput
    assert summary.time.recompute_s > 0
    assert rates.samples_per_s == pytest.approx(3 * 64 / summary.step_time_s)
    assert rates.model_flops_utilization == pytest.approx(3 * flops / summary.step_time_s / 4e6)
    assert rates.tokens_per_s is None


def test_tokens_are_the_elements_of_a_batch_of_ids():
    ids = {"name": "ids", "shape": [4, 16], "dtype": "int64", "role": "input", "batch_dim": 0}
    graph = Graph.parse({"tensors": [ids], "ops": [{"name": "f", "kind": "f", "inputs": ["ids"]}]})
    rates = throughput(graph, request(graph), 0.5)
    assert (rates.samples_per_s, rates.tokens_per_s) == (8, 128)
