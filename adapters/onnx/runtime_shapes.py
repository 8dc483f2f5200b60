"""The results of ONNX Runtime's own ops, which its optimisers and quantisers leave in a model.

ONNX cannot infer these. Their rules are in `table.py`.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import onnx
from onnx import helper, shape_inference

from meshplan.adapters.onnx.model import OnnxNode
from meshplan.schemas.rule import Shape


class ResultShape(NamedTuple):
    typed_like: int
    """The place of the input that has its type."""
    shape: Shape


Results = Callable[[OnnxNode], list[ResultShape | None]]


def _standard(op_type: str, node: OnnxNode, shapes: list[Shape]) -> Shape:
    """What a standard op makes of these shapes, with those of the attributes that it knows."""
    schema = onnx.defs.get_schema(op_type)
    attributes = {
        name: given for name, given in node.attributes.items() if name in schema.attributes
    }
    types = {
        f"x{place}": helper.make_tensor_type_proto(onnx.TensorProto.FLOAT, shape)
        for place, shape in enumerate(shapes)
    }
    twin = helper.make_node(op_type, list(types), ["y"], **attributes)
    found = shape_inference.infer_node_outputs(schema, twin, types)["y"]
    return tuple(dim.dim_value for dim in found.tensor_type.shape.dim)


def _like(op_type: str, *places: int, typed_like: int = 0) -> Results:
    return lambda node: [
        ResultShape(typed_like, _standard(op_type, node, list(map(node.shape, places))))
    ]


def _unchanged(node: OnnxNode) -> list[ResultShape | None]:
    """The fourth result of a norm is the sum that it normalises."""
    return [same := ResultShape(0, node.shape(0)), None, None, same]


def _fused_matmul(node: OnnxNode) -> list[ResultShape | None]:
    shapes = []
    for place, side in enumerate("AB"):
        shape = node.shape(place)
        if node.attributes.get(f"transBatch{side}"):
            shape = (*shape[1:-1], shape[0], shape[-1])
        if node.attributes.get(f"trans{side}"):
            shape = (*shape[:-2], *shape[-2:][::-1])
        shapes.append(shape)
    return [ResultShape(0, _standard("MatMul", node, shapes))]


def _pool(op_type: str) -> Results:
    def results(node: OnnxNode) -> list[ResultShape | None]:
        rows, *rest = node.shape(0)
        if not node.attributes.get("channels_last"):
            return _like(op_type, 0)(node)
        _, channels, *sides = _standard(op_type, node, [(rows, rest[-1], *rest[:-1])])
        return [ResultShape(0, (rows, *sides, channels))]

    return results


def _packed_gather(node: OnnxNode) -> list[ResultShape | None]:
    table, axis = list(node.shape(0)), node.attributes.get("gather_axis", 0)
    if (packed := node.input(0)) and packed.dtype.name == "uint8":
        table[-1] *= 8 // node.attributes.get("bits", 4)
    axis %= len(table)
    return [ResultShape(2, (*table[:axis], *node.shape(1), *table[axis + 1 :]))]


def _embedding(node: OnnxNode) -> list[ResultShape | None]:
    states = ResultShape(2, (*node.shape(0), node.shape(2)[-1]))
    return [states, ResultShape(0, node.shape(0)[:1]), states]


def _projecting_attention(past: int, typed_like: int) -> Results:
    def results(node: OnnxNode) -> list[ResultShape | None]:
        rows, length, _ = node.shape(0)
        width = node.attributes.get("qkv_hidden_sizes", [node.shape(1)[-1] // 3])[-1]
        heads, total = node.attributes["num_heads"], length + sum(node.shape(past)[3:4])
        cache = (2, rows, heads, total, width // heads)
        return [ResultShape(typed_like, (rows, length, width)), ResultShape(typed_like, cache)]

    return results


def _multi_head_attention(node: OnnxNode) -> list[ResultShape | None]:
    query, heads = node.shape(0), node.attributes["num_heads"]

    def cache(place: int) -> Shape:
        """Keys and values come with their heads apart, or joined, or packed with other inputs."""
        shape = node.shape(place) or node.shape(1) or query
        if len(shape) == 4:
            return shape
        length = shape[1] + sum(node.shape(5 + place)[2:3])
        return (query[0], heads, length, shape[-1] // (heads if len(shape) == 3 else 1))

    return [
        ResultShape(0, shape) for shape in ((*query[:2], heads * cache(2)[-1]), cache(1), cache(2))
    ]


def _grouped_attention(node: OnnxNode) -> list[ResultShape | None]:
    rows, length, width = node.shape(0)
    heads, key_heads = node.attributes["num_heads"], node.attributes["kv_num_heads"]
    head_width = width // (heads if node.input(1) else heads + 2 * key_heads)
    cache = (rows, key_heads, length + sum(node.shape(3)[2:3]), head_width)
    kept = ResultShape(3 if node.input(3) else 0, cache)
    return [ResultShape(0, (rows, length, heads * head_width)), kept, kept]


def _recurrent(node: OnnxNode) -> list[ResultShape | None]:
    (steps, rows, _), ways = node.shape(0), node.shape(1)[0]
    state = ResultShape(0, (ways, rows, node.attributes["hidden_size"]))
    return [ResultShape(0, (steps, *state.shape)), state, state]


_ROWS: dict[str, Results] = {
    """BiasGelu FastGelu Gelu QuickGelu RotaryEmbedding SkipLayerNormalization
    SkipSimplifiedLayerNormalization QLinearLeakyRelu QLinearSigmoid QLinearSoftmax""": _unchanged,
    "QLinearAdd QLinearMul": lambda node: [
        ResultShape(0, np.broadcast_shapes(node.shape(0), node.shape(3)))
    ],
    "QLinearConcat": lambda node: _like("Concat", *range(2, len(node.inputs), 3), typed_like=1)(
        node
    ),
    "QLinearAveragePool": _pool("AveragePool"),
    "QLinearGlobalAveragePool": _pool("GlobalAveragePool"),
    "FusedConv": _like("Conv", 0, 1),
    "FusedGemm": _like("Gemm", 0, 1),
    "QGemm": lambda node: _like("Gemm", 0, 3, typed_like=8 if node.input(8) else 1)(node),
    "FusedMatMul": _fused_matmul,
    "DynamicQuantizeMatMul MatMulIntegerToFloat": _like("MatMul", 0, 1, typed_like=2),
    "MatMulNBits MatMulBnb4": lambda node: [
        ResultShape(0, (*node.shape(0)[:-1], node.attributes["N"]))
    ],
    "GatherBlockQuantized": _packed_gather,
    "EmbedLayerNormalization": _embedding,
    "Attention": _projecting_attention(past=4, typed_like=0),
    "QAttention": _projecting_attention(past=8, typed_like=2),
    "MultiHeadAttention": _multi_head_attention,
    "GroupQueryAttention": _grouped_attention,
    "DynamicQuantizeLSTM": _recurrent,
}
RESULTS = {f"com.microsoft.{name}": row for names, row in _ROWS.items() for name in names.split()}
RESULTS["SimplifiedLayerNormalization"] = _unchanged
