import subprocess
import sys

import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator

from meshplan.adapters.onnx import parse_dims, read_onnx
from meshplan.schemas.errors import InputError
from meshplan.schemas.layout import PARTIAL, REPLICATED
from meshplan.simulator.cost.dense import attention_of
from meshplan.simulator.cost.strategies import Split, sharding_of
from tests.adapters.onnx.models import convnet, model

DIMS = {"batch": 8, "side": 32}
CONSTANTS = """<int64[1] one = {1}, int64[1] three = {3}, int64[1] back = {-1}, int64 zero = {0},
    int64[1] far = {-99}, int64[3] times = {1, 2, 1}, int64[6] pads = {0, 1, 0, 0, -1, 0},
    int64[4] wide = {2, 4, 6, 8}, float half = {0.5}, float[4] scales = {1, 1, 2, 2},
    float[2] cold = {0, 1}, int64 depth = {4}, int64[6] none = {0, 0, 0, 0, 0, 0}>"""
X, IMAGE = "float[4,6,8] x", "float[4,6,4,4] x"
DOUBLINGS = "".join(
    f'<domain: "mine", opset_import: ["mine": 1]> F{n} (u) => (v) '
    f"{{ w = mine.F{n + 1} (u) v = mine.F{n + 1} (w) }}"
    for n in range(40)
)
# The inputs, one node, and the number of factors that can be split.
NODES = [
    (X, "y = Erf (x)", 3),
    (X, "y = Mul (x, half)", 3),
    (X, "y = Clip (x, , half)", 3),
    (f"{X}, float[6,1] z", "y = Sub (x, z)", 3),
    (f"{X}, float[4,6,8] z", "y = Add (x, z)", 3),
    (f"{X}, float[8] z", "y = Div (x, z)", 3),
    (f"{X}, float[8,2] z", "y = MatMul (x, z)", 4),
    (f"{X}, float[2,1,8,2] z", "y = MatMul (x, z)", 5),
    (f"{X}, float[8] z", "y = MatMul (x, z)", 3),
    (f"{X}, float[6] z", "y = MatMul (z, x)", 3),
    ("float[6,4] x, float[8,6] z, float[8] c", "y = Gemm <transA=1, transB=1> (x, z, c)", 3),
    (f"{X}, float[4,2,8] z", 'y = Einsum <equation="bik,bjk->bij"> (x, z)', 4),
    (f"{X}, float[8,2] z", 'y = Einsum <equation="...k,kj"> (x, z)', 4),
    ("float[4,4,2] x", 'y = Einsum <equation="iij->j"> (x)', 1),
    (X, "y = Transpose <perm=[2,0,1]> (x)", 3),
    (X, "y = Transpose (x)", 3),
    (X, "y = Flatten <axis=2> (x)", 3),
    (X, "y = Unsqueeze (x, one)", 3),
    (X, "y = Slice (x, one, three, one)", 2),
    (X, "y = Slice (x, back, far, one, back)", 2),
    (X, "y, v = Split <axis=-1, num_outputs=2> (x)", 3),
    (f"{X}, float[4,2,8] z", "y = Concat <axis=1> (x, z)", 2),
    (f"{X}, float[4,6,8] z", "y = Concat <axis=-2> (x, z)", 3),
    (X, "y = Tile (x, times)", 3),
    (X, 'y = Pad <mode="constant"> (x, pads)', 2),
    (X, "y = Pad (x, none)", 3),
    (X, "y = ReduceSum <keepdims=0> (x, one)", 3),
    (X, "y = ReduceSum <noop_with_empty_axes=1> (x)", 3),
    (X, "y = ReduceMax (x, back)", 2),
    (X, "y = ReduceL2 (x)", 0),
    (X, "y = ArgMax <axis=1, keepdims=0> (x)", 2),
    (X, "y = Softmax <axis=1> (x)", 2),
    (X, "y = CumSum (x, zero)", 2),
    (X, "y, v = TopK (x, three)", 2),
    (X, "y = Trilu (x)", 1),
    (X, "y = Gather <axis=1> (x, zero)", 2),
    (f"{X}, int64[2,4] i", "y = Gather <axis=1> (x, i)", 4),
    (f"{X}, int64[4,2,8] i", "y = GatherElements <axis=1> (x, i)", 2),
    ("int64[4,2] i", "y = OneHot (i, depth, cold)", 2),
    ("int8[4,6,8] x, float[6] z", "y = DequantizeLinear (x, z)", 3),
    (X, "y = QuantizeLinear (x, half)", 3),
    ("uint8[4,6] x, uint8[6,2] z", "y = MatMulInteger (x, z)", 3),
    (f"{X}, float[8] z", "y = LayerNormalization (x, z, z)", 2),
    (f"{X}, float[8] z", "y = RMSNormalization (x, z)", 2),
    (f"{IMAGE}, float[6] z", "y = BatchNormalization (x, z, z, z, z)", 2),
    (f"{IMAGE}, float[6] z", "y = InstanceNormalization (x, z, z)", 1),
    (f"{IMAGE}, float[2,6,3,3] z, float[2] c", "y = Conv (x, z, c)", 3),
    (f"{IMAGE}, float[6,1,3,3] z", "y = Conv <group=6> (x, z)", 1),
    (f"{IMAGE}, float[6,2,2,2] z", "y = ConvTranspose (x, z)", 3),
    (IMAGE, "y = MaxPool <kernel_shape=[3,3], pads=[1,1,1,1]> (x)", 2),
    (IMAGE, "y = GlobalAveragePool (x)", 2),
    (IMAGE, "y = Resize (x, , scales)", 2),
    (IMAGE, "y = SpaceToDepth <blocksize=2> (x)", 1),
    ("float[2,4,6,8] x, float[2,2,6,8] z", "y = Attention (x, z, z)", 3),
    (
        f"{X}, float[4,2,3,4] p",
        "y, u, v = Attention <q_num_heads=2, kv_num_heads=2> (x, x, x, , p, p)",
        1,
    ),
    (f"{X}, float[1,8,8] w, float[1,8,2] r", "y, v = LSTM <hidden_size=2> (x, w, r)", 1),
]


def read(made, **dims):
    return read_onnx(made.SerializeToString(), dims)


def shards(array, placement, rng):
    if placement == REPLICATED:
        return [array, array]
    if placement == PARTIAL:
        term = rng.random(array.shape).astype(array.dtype)
        return [term, array - term]
    dim, outer, size = placement
    factored = array.reshape(*array.shape[:dim], outer, size, -1, *array.shape[dim + 1 :])
    halves = np.array_split(factored, 2, dim + 1)
    return [half.reshape(*array.shape[:dim], -1, *array.shape[dim + 1 :]) for half in halves]


@pytest.mark.parametrize(("inputs", "node", "count"), NODES, ids=[row[1] for row in NODES])
def test_every_strategy_gives_onnxs_own_result_on_shards(inputs, node, count):
    made = model(f"g ({inputs}) => (float[] y) {CONSTANTS} {{ {node} }}", opset=23)
    graph, rng = read(made), np.random.default_rng(0)
    (op,) = graph.ops
    tensors = graph.tensor_by_name
    given = {
        name: (4 * rng.random(tensors[name].shape) + 0.1).clip(max=3.9).astype(tensors[name].dtype)
        for name in op.inputs
    }
    run = ReferenceEvaluator(made).run
    expected = run(list(op.outputs), given)
    assert [array.shape for array in expected] == list(graph.shapes(op.outputs))

    sharding = sharding_of(graph, op)
    splits = [sharding.splitting(Split(name, 1, size)) for name, size in sharding.factors.items()]
    assert len(splits) == count
    for strategy in splits + sharding.partials:
        pieces = {n: shards(given[n], p, rng) for n, p in zip(op.inputs, strategy, strict=False)}
        ranks = [run(list(op.outputs), {n: p[rank] for n, p in pieces.items()}) for rank in (0, 1)]
        results = zip(expected, strategy[len(op.inputs) :], *ranks, strict=True)
        for whole, placement, *found in results:
            if placement == PARTIAL:
                np.testing.assert_allclose(sum(found), whole, rtol=1e-4, atol=1e-4)
            else:
                np.testing.assert_allclose(found, shards(whole, placement, rng), rtol=1e-4)


def test_a_model_keeps_its_names_and_loses_its_shape_arithmetic():
    graph = read(convnet(), **DIMS)
    assert [op.kind for op in graph.ops][-3:] == ["GlobalAveragePool", "Reshape", "Gemm"]
    assert all(op.rule for op in graph.ops)
    stem, tensors = graph.ops[0], graph.tensor_by_name
    assert (stem.name, stem.flops) == ("/stem/Conv", 2 * 8 * 16 * 16 * 16 * 27)
    assert graph.ops[4].scope == "blocks.0.conv"
    assert (tensors["image"].batch_dim, tensors["scores"].shape) == (0, (8, 10))
    assert [tensors[name].role for name in ("head", "scores")] == ["parameter", "output"]
    assert (graph.mode, graph.ops[-2].view, graph.ops[2].overwrites) == ("infer", True, (0,))


def test_external_weights_are_never_opened(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(convnet(), "m.onnx", save_as_external_data=True, location="w", size_threshold=0)
    (tmp_path / "w").unlink()
    assert read_onnx((tmp_path / "m.onnx").read_bytes(), DIMS).hash == read(convnet(), **DIMS).hash


def test_functions_and_branches_on_shapes_are_followed():
    text = """g (float[n, 1] x) => (float[] y) <int64 two = {2}> {
        size = Size (x)
        is_long = Greater (size, two)
        y = If (is_long) <
            then_branch = a () => (float[] p) { p = mine.Twice (x) },
            else_branch = b () => (float[] q) { q = Neg (x) } >
    }
    <domain: "mine", opset_import: ["": 18]> Twice (u) => (v) { v = Add (u, u) }"""
    assert [read(model(text), n=n).ops[0].kind for n in (2, 3)] == ["Neg", "Add"]


def test_attention_is_priced_as_attention():
    text = "g (float[2,4,6,8] x) => (float[] y) { y = Attention <is_causal=1> (x, x, x) }"
    assert attention_of(read(model(text, 23)).ops[0]).is_causal


def test_a_switch_among_the_inputs_chooses_a_branch():
    text = """g (float[2] x, bool[1] cached) => (float[] y) { y = If (cached) <
        then_branch = a () => (float[] p) { p = Abs (x) },
        else_branch = b () => (float[] q) { q = Neg (x) } > }"""
    assert [read(model(text), cached=n).ops[0].kind for n in (0, 1)] == ["Neg", "Abs"]


def test_a_size_that_depends_on_data_can_be_given_without_a_name():
    made = model("g (float[4] x) => (int64[] y) { z = NonZero (x) y = Neg (z) }")
    with pytest.raises(InputError, match="z:1=SIZE"):
        read(made)
    assert read(made, **{"z:1": 3}).tensor_by_name["y"].shape == (1, 3)


@pytest.mark.parametrize("opset", range(7, 24))
def test_every_version_of_an_op_is_read(opset):
    compare = "GreaterOrEqual" if opset >= 12 else "Greater"
    nodes = f"z, mask = Dropout (x) v = LayerNormalization (z, w) y = {compare} (v, x)"
    graph = read(model(f"g (float[4,2] x) => (bool[] y) {{ {nodes} }}", opset, w=(2,)))
    assert (graph.ops[0].view, graph.tensor_by_name["y"].shape) == (True, (4, 2))


def test_an_unknown_op_has_its_declared_shape_and_no_rule():
    text = "g (float[n] x) => (float[n, 2] y) { z = com.microsoft.FastGelu (x) y = mine.Pair (z) }"
    graph = read(model(text), n=6)
    assert [op.rule for op in graph.ops] == ["a -> a", None]
    assert graph.tensor_by_name["y"].shape == (6, 2)


@pytest.mark.parametrize(
    ("text", "dims", "message"),
    [
        ("(float[n, m] x) => (float[] y) { y = Relu (x) }", {"n": 2}, "--dim m=SIZE"),
        ("(float[?] x) => (float[] y) { y = Relu (x) }", {}, "--dim x:0=SIZE"),
        ("(float[rows] x) => (float[] y) { y = Relu (x) }", {"row": 2}, "Did you mean 'rows'"),
        ("(float[n, 3] x) => (float[] y) { y = MatMul (x, x) }", {"n": 2}, "MatMul node 'y'"),
        ("(float[4] x) => (int64[1, hits] y) { y = NonZero (x) }", {}, "hits=SIZE"),
        (
            "(float[4] x) => (float[] y) <int64[1] s = {3}> { y = Reshape (x, s) }",
            {},
            r"\[4\] cannot become \[3\]",
        ),
        ("(float[4] x) => (float[] y) { y = Constant <value = 1> () }", {}, "Constant node 'y'"),
        pytest.param(
            "(float[4] x) => (float[] y) { y = mine.F0 (x) }" + DOUBLINGS,
            {},
            "functions expand to over",
            id="doublings",
        ),
        ("(string[4] x) => (string[4] y) { y = Identity (x) }", {}, "of type STRING"),
        ("(float[4] x) => (float[] y) { y = Relu (z) }", {}, "'z' is read before"),
        (
            """(bool c) => (bool y) { y = If (c) <then_branch = a () => (bool p) { p = Not (c) },
            else_branch = b () => (bool q) { q = Not (c) }> }""",
            {},
            "control flow that depends on data.* c=0 or 1",
        ),
    ],
)
def test_what_cannot_be_planned_is_refused_with_its_cure(text, dims, message):
    with pytest.raises(InputError, match=message):
        read(model(f"g {text}"), **dims)


def test_dims_are_read_as_people_write_them():
    assert parse_dims(["a=1, past + 1 = 20", "x:0=3"]) == {"a": 1, "past + 1": 20, "x:0": 3}
    for settings in (["a"], ["a=-1"], ["a=1", "a=2"]):
        with pytest.raises(InputError):
            parse_dims(settings)


def test_reading_needs_no_pytorch():
    code = "import sys, meshplan.adapters.onnx.describe; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


@pytest.mark.parametrize("opset", [10, 17, 19, 22])
@pytest.mark.parametrize("pool", ["MaxPool", "AveragePool"])
@pytest.mark.parametrize(
    ("side", "kernel", "stride", "pad"), [(7, 2, 2, 1), (8, 3, 2, 1), (5, 1, 3, 0)]
)
def test_a_pool_that_rounds_up_has_no_window_beyond_its_input(
    opset, pool, side, kernel, stride, pad
):
    window = f"kernel_shape={[kernel] * 2}, strides={[stride] * 2}, pads={[pad] * 4}, ceil_mode=1"
    head, nodes = (
        f"net (float[2,3,{side},{side}] x) => (float[?,?] y)",
        f"p = {pool} <{window}> (x)",
    )
    alone = model(f"{head} {{ {nodes} y = Flatten (p) }}", opset)
    image = np.ones((2, 3, side, side), np.float32)
    (pooled,) = ReferenceEvaluator(alone).run(["p"], {"x": image})
    whole = model(
        f"{head} {{ {nodes} f = Flatten (p) y = MatMul (f, w) }}", opset, w=(pooled[0].size, 9)
    )
    graph = read_onnx(whole.SerializeToString(), {})
    assert graph.shapes(("p", "y")) == (pooled.shape, (2, 9))
