"""ONNX Runtime's own ops. The shapes are those that version 1.32 gives on the CPU."""

import pytest

from meshplan.adapters.onnx import read_onnx
from meshplan.adapters.onnx.runtime_shapes import RESULTS
from meshplan.adapters.onnx.table import READERS
from meshplan.simulator.cost.strategies import sharding_of
from tests.adapters.onnx.models import model

CONSTANTS = "<float s = {0.5}, uint8 z = {3}, int8 zero = {0}, int32 total = {3}>"
X, BYTES = "float[4,6,16] x", "uint8[4,6,8,8] x"
PAST = "float[4,2,2,8] p, float[4,2,2,8] q"
# The inputs, one node, its results, and the number of factors that can be split.
NODES = [
    (f"{X}, float[16] b", "y = BiasGelu (x, b)", "float32 4x6x16", 3),
    (
        f"{X}, float[16] g",
        "y, , , v = SkipLayerNormalization (x, x, g)",
        "float32 4x6x16 4x6x16",
        2,
    ),
    (f"{BYTES}, uint8[6,1,1] b", "y = QLinearAdd (b, s, z, x, s, z, s, z)", "uint8 4x6x8x8", 4),
    (BYTES, "y = QLinearSigmoid (x, s, z, s, z)", "uint8 4x6x8x8", 4),
    (BYTES, "y = QLinearSoftmax <axis=-1, opset=13> (x, s, z, s, z)", "uint8 4x6x8x8", 3),
    (BYTES, "y = QLinearConcat <axis=1> (s, z, x, s, z, x, s, z)", "uint8 4x12x8x8", 3),
    (BYTES, "y = QLinearGlobalAveragePool <channels_last=1> (x, s, z, s, z)", "uint8 4x1x1x8", 1),
    (BYTES, "y = QLinearAveragePool <kernel_shape=[3,3]> (x, s, z, s, z)", "uint8 4x6x6x6", 1),
    (
        "float[4,6,8,8] x, float[2,6,3,3] w",
        'y = FusedConv <activation="Relu", strides=[2,2]> (x, w)',
        "float32 4x2x3x3",
        1,
    ),
    (
        "float[4,6] x, float[8,6] w, float[8] b",
        'y = FusedGemm <activation="Relu", transB=1> (x, w, b)',
        "float32 4x8",
        2,
    ),
    ("uint8[4,6] x, uint8[6,8] w", "y = QGemm (x, s, z, w, s, z, , s, z)", "uint8 4x8", 2),
    ("uint8[4,6] x, uint8[6,8] w", "y = QGemm (x, s, z, w, s, z)", "float32 4x8", 2),
    (f"{X}, float[4,2,16] w", "y = FusedMatMul <transB=1> (x, w)", "float32 4x6x2", 4),
    (f"{X}, float[6,16,2] w", "y = FusedMatMul <transBatchA=1> (x, w)", "float32 6x4x2", 4),
    (
        f"{X}, int8[16,8] w, float[8] c",
        "y = DynamicQuantizeMatMul (x, w, s, , c)",
        "float32 4x6x8",
        1,
    ),
    (
        f"{BYTES}, int8[8,2] w, float[2] c, float[2] b",
        "y = MatMulIntegerToFloat (x, w, s, c, z, , b)",
        "float32 4x6x8x2",
        5,
    ),
    (
        "float[4,32] x, uint8[8,2,8] w, float[16] c",
        "y = MatMulNBits <K=32, N=8, bits=4, block_size=16> (x, w, c)",
        "float32 4x8",
        2,
    ),
    (
        "uint8[10,16] w, int64[4,6] i, float[10,2] c",
        "y = GatherBlockQuantized <bits=4, block_size=16> (w, i, c)",
        "float32 4x6x32",
        2,
    ),
    (
        "int32[4,6] i, float[10,16] w, float[16] g",
        "y, v = EmbedLayerNormalization (i, , w, w, , g, g, i)",
        "float32 4x6x16 4",
        1,
    ),
    (
        f"{X}, float[16,48] w, float[48] b, float[2,4,2,3,8] p",
        "y, v = Attention <num_heads=2> (x, w, b, , p)",
        "float32 4x6x16 2x4x2x9x8",
        1,
    ),
    (
        "uint8[4,6,16] x, int8[16,48] w, float[48] b",
        "y = QAttention <num_heads=2> (x, w, b, s, s, , z, zero)",
        "float32 4x6x16",
        1,
    ),
    (
        f"{X}, {PAST}",
        "y, u, v = MultiHeadAttention <num_heads=2> (x, x, x, , , , p, q)",
        "float32 4x6x16 4x2x8x8 4x2x8x8",
        1,
    ),
    (
        f"float[4,1,64] x, {PAST}, int32[4] n",
        "y, u, v = GroupQueryAttention <num_heads=4, kv_num_heads=2> (x, , , p, q, n, total)",
        "float32 4x1x32 4x2x3x8 4x2x3x8",
        1,
    ),
    (
        f"{X}, int8[1,16,8] w, int8[1,2,8] r, float[1] c, int8[1] o",
        "y, v = DynamicQuantizeLSTM <hidden_size=2> (x, w, r, , , , , , c, o, c, o)",
        "float32 4x1x6x2 1x6x2",
        0,
    ),
]


def one_node(inputs, node):
    node = node.replace("= ", "= com.microsoft.", 1)
    results = ", ".join(f"float[] {name}" for name in "yuv" if name in node.partition("=")[0])
    return model(f"g ({inputs}) => ({results}) {CONSTANTS} {{ {node} }}")


@pytest.mark.parametrize(("inputs", "node", "results", "count"), NODES, ids=[n[1] for n in NODES])
def test_results_and_rules_need_no_declared_shapes(inputs, node, results, count):
    graph = read_onnx(one_node(inputs, node).SerializeToString())
    (op,) = graph.ops
    shapes = ("x".join(map(str, shape)) for shape in graph.shapes(op.outputs))
    assert " ".join([graph.tensor_by_name["y"].dtype, *shapes]) == results
    assert len(sharding_of(graph, op).factors) == count


def test_every_op_with_results_has_a_rule():
    assert {name for name in READERS if "." in name} <= RESULTS.keys() <= READERS.keys()
