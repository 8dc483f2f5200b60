"""Every strategy of every rule, run on shards and joined, gives what the whole op gives."""

from itertools import product
from types import SimpleNamespace
from typing import NamedTuple

import pytest
import torch
import torch.nn.functional as F

from meshplan.adapters.ops.calls import CHUNKED_LOSS
from meshplan.adapters.ops.table import TABLE
from meshplan.adapters.pytorch import routed
from meshplan.runtime.distributed.collectives.position import Position, copy_order
from meshplan.runtime.distributed.shard_call import shard_call
from meshplan.schemas.layout import PARTIAL, REPLICATED, Shard
from meshplan.simulator.cost.strategies import Split, allows, combine, sharding_of
from tests.adapters.pytorch import zoo
from tests.adapters.pytorch.stepping import real_calls
from tests.runtime.distributed import shards
from tests.runtime.distributed.ops.op_samples import (
    GPU_ONLY,
    GPU_SAMPLES,
    SAMPLES,
    guessed_calls,
    sample_calls,
)

MESHES = [(2,), (3,), (2, 2)]
UNDEFINED = ("empty", "empty_strided")


@pytest.fixture(scope="module", autouse=True)
def one_thread():
    """The tensors are tiny, so more threads would only wait for each other."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


def axis_strategies(sharding, inner_cuts):
    """Each factor is cut whole, and with `inner_cuts` also as either part of a product."""
    found = [*sharding.partials, *sharding.table]
    for factor, size in sharding.factors.items():
        cuts = [(1, size)]
        if inner_cuts and (part := next((n for n in (2, 3) if size % n == 0 and size > n), None)):
            cuts += [(1, size // part), (part, size // part)]
        found += [sharding.splitting(Split(factor, *cut)) for cut in cuts]
    return found


def strategies(call, op, meshes):
    shapes = {value.name: value.shape for value in call.inputs + call.outputs}
    graph = SimpleNamespace(shapes=lambda names: tuple(shapes[name] for name in names))
    sharding = sharding_of(graph, op)
    for mesh in meshes:
        along_axis = axis_strategies(sharding, inner_cuts=len(mesh) == 1)
        for per_axis in product(along_axis, repeat=len(mesh)):
            if allows(sharding, strategy := combine(sharding, per_axis), mesh):
                yield mesh, strategy


def local_inputs(call, inputs, strategy, mesh, place):
    return [
        whole
        if set(layout) == {REPLICATED}
        else shards.shard_of(whole, layout, mesh, place, copy_order(value), typical(whole))
        for value, whole, layout in zip(call.inputs, inputs, strategy, strict=False)
    ]


def typical(tensor):
    return tensor.abs().mean().item() if tensor.is_floating_point() else 1


class ReplayedGroup(NamedTuple):
    """For ranks that run in turns. A gather is right once each has run a round before it."""

    sent: dict
    place: tuple
    axis: int
    size: int

    def all_gather(self, pieces, own):
        self.sent[self.place, self.axis] = own.clone()
        for rank, piece in enumerate(pieces):
            peer = (*self.place[: self.axis], rank, *self.place[self.axis + 1 :])
            piece.copy_(self.sent.get((peer, self.axis), own))


def assert_proved(call, op, inputs, outputs, meshes=MESHES):
    # Truth values have no terms, and those of an attention mask's lowest value would overflow.
    has_terms = all(t.dtype != torch.bool and not typical(t) > 1e30 for t in (*inputs, *outputs))
    # The terms of a half-precision input are rounded, however wide the output is.
    is_half = any(t.is_floating_point() and t.dtype.itemsize <= 2 for t in inputs)
    for mesh, strategy in strategies(call, op, meshes):
        if not has_terms and any(PARTIAL in layout for layout in strategy[: len(inputs)]):
            continue
        results, sent = {}, {}
        rounds = 1 + len(mesh) * (call.kind == CHUNKED_LOSS)
        for place in list(shards.places(mesh)) * rounds:
            groups = [ReplayedGroup(sent, place, axis, size) for axis, size in enumerate(mesh)]
            run = shard_call(call, None, strategy, Position(mesh, place), groups)
            results[place] = run(local_inputs(call, inputs, strategy, mesh, place))
        for index, (whole, layout) in enumerate(zip(outputs, strategy[len(inputs) :], strict=True)):
            sums = shards.summed({place: r[index] for place, r in results.items()}, layout)
            for place, found in sums.items():
                expected = shards.cut(whole, layout, mesh, place)
                where = f"output {index} of {op.name} ({op.rule}) as {strategy} on {mesh}"
                assert (found.shape, found.dtype) == (expected.shape, expected.dtype), where
                if not (call.random or call.kind in UNDEFINED or is_private(call, index)):
                    assert_close(found, expected, where, is_half)


def is_private(call, index):
    """Sorted temporaries and seeds are each rank's own, and only their shapes are promised."""
    if call.kind in (routed.MATMUL, routed.OUTER):
        return index > 0
    return "attention" in call.kind and index > 1 and not call.kind.endswith("backward")


def assert_close(found, expected, where, is_half):
    if not (found.is_floating_point() or found.is_complex()):
        assert torch.equal(found, expected), where
    elif found.numel():
        scale = max(expected.abs().nan_to_num(posinf=0).max().item(), 1e-2)
        tolerance = 5e-2 if is_half or found.dtype.itemsize <= 2 else 1e-3
        is_close = torch.allclose(found, expected, 0, tolerance * scale, equal_nan=True)
        assert is_close, f"{where} is off by {(found - expected).abs().max()}"


@pytest.fixture(scope="module")
def sampled():
    by_kind = {}
    for found in (found for sample in SAMPLES for found in sample_calls(*sample)):
        by_kind.setdefault(found[0].kind, {}).setdefault(form_of(*found[:2]), found)
    return by_kind


def form_of(call, op):
    """Calls of one form differ only in their sizes."""
    return op.rule, str(op.attributes), call.op


@pytest.mark.parametrize("kind", [kind for kind in TABLE if kind != "incoming_gradient"])
@pytest.mark.sampled(3)
def test_a_rule_holds_on_shards(kind, sampled):
    if GPU_ONLY.match(kind):
        pytest.skip("the CPU has no such kernel")
    calls = sampled[kind].values() if kind in sampled else guessed_calls(kind)
    assert calls, f"No call of {kind} could be guessed. Add one to SAMPLES."
    for found in calls:
        assert_proved(*found)


@pytest.mark.parametrize("name", ["t5", "mixtral"])
def test_the_rules_hold_in_a_model(name):
    model, kwargs = zoo.build(name)
    calls = {(c[0].kind, form_of(*c[:2])): c for c in real_calls(model, (), kwargs)}
    for found in calls.values():
        assert_proved(*found, meshes=[(2,)])


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("index", range(len(GPU_SAMPLES)))
def test_the_rules_of_gpu_kernels_hold(index):
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        for found in sample_calls(*GPU_SAMPLES[index], device="cuda"):
            assert_proved(*found, meshes=[(2,), (3,)])


@pytest.mark.parametrize("index", [-1, 11])
def test_every_shard_of_a_table_refuses_an_index_that_is_in_none(index):
    calls = sample_calls(lambda table, ids: F.embedding(ids, table), (11, 6), torch.tensor([3]))
    call = next(found[0] for found in calls if found[0].kind == "embedding")
    strategy = ((Shard(0, 1, 11),), (REPLICATED,), (PARTIAL,))
    for rank, rows in enumerate((6, 5)):
        run = shard_call(call, None, strategy, Position((2,), (rank,)))
        with pytest.raises(IndexError):
            run([torch.ones(rows, 6), torch.tensor([index])])


def test_a_wrong_rule_is_caught():
    calls = sample_calls(lambda x: x.softmax(1), (5, 6))
    call, op, inputs, outputs = next(found for found in calls if found[0].kind == "_softmax")
    with pytest.raises(AssertionError, match="is off by"):
        assert_proved(call, op.model_copy(update={"rule": "a b -> a b"}), inputs, outputs)
