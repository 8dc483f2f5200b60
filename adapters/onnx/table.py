"""Each ONNX op as a call in the shared table of ops. A new op is one name, or one line."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

from meshplan.adapters.onnx.model import OnnxNode
from meshplan.adapters.ops import costs, rules
from meshplan.adapters.ops.calls import CallLike, ValueLike
from meshplan.adapters.ops.notation import Dims, Factor, numbered, spell
from meshplan.adapters.ops.rules import along, pattern
from meshplan.adapters.ops.table import ELEMENTWISE, TABLE, Entry


class Reading(NamedTuple):
    """`inputs` names the node's inputs in order; the last of `name*` repeats.

    An input that is unnamed, or named `-`, is a setting: a constant that no kernel streams.
    """

    kind: str
    entry: Entry
    inputs: str
    arguments: dict[str, Any]


Reader = Callable[[OnnxNode], Reading]
VIEWS = frozenset({"Reshape", "Flatten", "Squeeze", "Unsqueeze", "Identity", "Dropout"})
RANDOM = frozenset({
    "Bernoulli", "Multinomial", "RandomNormal", "RandomNormalLike", "RandomUniform",
    "RandomUniformLike",
})  # fmt: skip


def _like(kind: str, inputs: str = "self", **arguments: Any) -> Reading:
    return Reading(kind, TABLE[kind], inputs, arguments)


def _copy(kind: str, **arguments: Any) -> Reading:
    """What is a view in PyTorch, and a copy in ONNX's runtimes."""
    return Reading(kind, replace(TABLE[kind], linear=("self",)), "self", arguments)


def _own(entry: Entry, inputs: str = "self", **arguments: Any) -> Reading:
    return Reading("", entry, inputs, arguments)


def _along(dims: Any, inputs: str = "self") -> Reading:
    return _own(
        Entry(along("dim")), inputs, dim=dims if isinstance(dims, int) else list(dims or ())
    )


def _axis(node: OnnxNode, default: int = 0) -> int:
    return int(node.attributes.get("axis", default))


def _from_axis(node: OnnxNode, axis: int) -> range:
    rank = len(node.shape(0))
    return range(axis % max(rank, 1), rank)


def _product(depth: int, result: str, inputs: str, **patterns: str) -> Reading:
    """A matmul whose every result is a sum of `depth` products."""
    rule = pattern(result, **patterns)
    return _own(
        Entry(rule, lambda call: 2 * depth * call.outputs[0].elements, addend="bias"), inputs
    )


def _matmul(inputs: str) -> Reader:
    def read(node: OnnxNode) -> Reading:
        left, right = (node.shape(inputs.split().index(name)) for name in ("a", "b"))
        m, n = "m" * (len(left) > 1), "n" * (len(right) > 1)
        # Sums that are rounded to 8 bits cannot be added up afterwards.
        k = "_" if node.op_type == "QLinearMatMul" else "k"
        patterns = {"a": f"... {m} {k}", "b": f"... {k} {n}", "row": m or "_", "column": n or "_"}
        return _product(left[-1], f"... {m} {n}", inputs, bias=n or "_", **patterns)

    return read


def _gemm(node: OnnxNode) -> Reading:
    flips_a, flips_b = (bool(node.attributes.get(name)) for name in ("transA", "transB"))
    patterns = {"a": "k m" if flips_a else "m k", "b": "n k" if flips_b else "k n", "bias": "m n"}
    return _product(node.shape(0)[not flips_a], "m n", "a b bias", **patterns)


def _closed_gemm(inputs: str) -> Reader:
    """An activation or a rounding follows the sums, so they are not split."""

    def read(node: OnnxNode) -> Reading:
        flips_a, flips_b = (bool(node.attributes.get(name)) for name in ("transA", "transB"))
        patterns = {"a": "_ m" if flips_a else "m _", "b": "n _" if flips_b else "_ n"}
        return _product(node.shape(0)[not flips_a], "m n", inputs, added="m n", **patterns)

    return read


def _fused_matmul(node: OnnxNode) -> Reading:
    patterns = {"a": ["...", "m", "k"], "b": ["...", "k", "n"]}
    for name, words in patterns.items():
        if node.attributes.get(f"trans{name.upper()}"):
            words[1:] = words[:0:-1]
        if node.attributes.get(f"transBatch{name.upper()}"):
            words[:2] = words[1::-1]
    depth = node.shape(0)[(0, -2, -1)[patterns["a"].index("k")]]
    return _product(depth, "... m n", "a b", **{k: " ".join(v) for k, v in patterns.items()})


def _packed_matmul(node: OnnxNode) -> Reading:
    """Weights and scales hold a run of bytes for each column of the result, often flattened."""
    columns = node.attributes["N"]

    def rule(call: CallLike) -> str:
        rows = numbered(call.inputs[0].rank, [-1])

        def dims(name: str, value: ValueLike) -> Dims | None:
            if name != "column" or not value.rank or value.shape[0] % columns:
                return rows if name == "a" else None
            first = (Factor("n", columns), Factor(None, value.shape[0] // columns))
            return [first, *[None] * (value.rank - 1)]

        return spell(call, [dims(*operand) for operand in call.operands], [[*rows[:-1], "n"]])

    entry = Entry(rule, lambda call: 2 * node.attributes["K"] * call.outputs[0].elements)
    return _own(entry, "a column column column order column")


def _einsum(node: OnnxNode) -> Reading:
    left, arrow, right = node.attributes["equation"].decode().replace(" ", "").partition("->")
    terms, letters = left.split(","), left.replace(".", "").replace(",", "")
    if not arrow:
        right = "..." * ("." in left) + "".join(c for c in sorted(letters) if letters.count(c) == 1)
    sizes: dict[str, int] = {}
    for place, term in enumerate(terms):
        (head, _, tail), shape = term.partition("..."), node.shape(place)
        pairs = [*zip(head, shape, strict=False), *zip(tail[::-1], shape[::-1], strict=False)]
        sizes |= {letter: size for letter, size in pairs if size > 1}
    twice = {letter for term in terms for letter in term if term.count(letter) > 1}

    def words(term: str) -> str:
        marks = term.replace("...", ".")
        return " ".join("..." if c == "." else "_" if c in twice else c for c in marks)

    patterns = {f"x{place}": words(term) for place, term in enumerate(terms)}
    depth = math.prod(size for letter, size in sizes.items() if letter not in right)
    return _product(depth, words(right), " ".join(patterns), **patterns)


def _convolution(inputs: str) -> Reader:
    def read(node: OnnxNode) -> Reading:
        is_transposed, groups = node.op_type == "ConvTranspose", node.attributes.get("group", 1)
        return _like("convolution", inputs, groups=groups, transposed=is_transposed)

    return read


def _convolution_by_batch(inputs: str) -> Reader:
    entry = Entry(pattern("n *", input="n *", rows="n *"), costs.convolution_flops)
    return lambda node: Reading("convolution", entry, inputs, {})


def _gather(node: OnnxNode) -> Reading:
    table, indices = node.inputs
    assert table and indices
    axis = _axis(node) % table.rank
    if indices.known is not None and not indices.rank:
        return _copy("select", dim=axis)
    if (axis, table.rank, table.role) == (0, 2, "parameter"):
        return _like("embedding", "weight indices")
    return _like("index", "self index", indices=[*[None] * axis, indices])


def _reduction(kind: str) -> Reader:
    def read(node: OnnxNode) -> Reading:
        axes = node.setting("axes", 1)
        if not axes and node.attributes.get("noop_with_empty_axes"):
            return _like("clone")
        return _like(kind, dim=axes)

    return read


def _slice(node: OnnxNode) -> Reading:
    axes = node.setting("axes", 3) or range(len(node.setting("starts", 1) or ()))
    return _copy("slice", dim=list(axes))


def _pad(node: OnnxNode) -> Reading:
    pads = node.setting("pads", 1) or []
    axes = node.setting("axes", 3) or range(len(pads) // 2)
    ends = zip(axes, pads, pads[len(axes) :], strict=False)
    padded = [axis for axis, before, after in ends if before or after]
    return _along(padded) if padded else _own(Entry(along()))


def _quantize(node: OnnxNode) -> Reading:
    dims = ["_" if node.attributes.get("block_size") else "c"]
    after = len(_from_axis(node, _axis(node, 1))) - 1 if node.shape(1) else 0
    whole = " ".join(["...", *dims, *(f"z{place}" for place in range(after))])
    scale = "c" if len(node.shape(1)) == 1 and dims == ["c"] else whole
    return _own(Entry(pattern(whole, self=whole, scale=scale)), "self scale*")


def _attention(node: OnnxNode) -> Reading:
    query, key = node.shape(0), node.shape(1)
    if len(query) == 4:
        is_causal = node.attributes.get("is_causal")
        kind, inputs = "_scaled_dot_product_flash_attention", "query key value attn_mask past*"
        return _like(kind, inputs, is_causal=is_causal)
    flops = 4 * math.prod(query) * (key[1] + sum(node.shape(4)[2:3]))
    rule = pattern("b *, b *, b *, b *", self="b *", mask="b _ _ _")
    return _own(Entry(rule, lambda call: flops), "self self self mask self*")


def _runtime_attention(inputs: str, past: int) -> Reader:
    """By batch only. `cache` has keys and values stacked, and `weight` projects the input first."""

    def read(node: OnnxNode) -> Reading:
        is_stacked = "weight" in inputs
        keys = node.shape(0) if is_stacked else node.shape(1) or node.shape(0)
        length = keys[2 if len(keys) == 4 else 1] + sum(node.shape(past)[-2:-1])
        projection = 2 * math.prod(node.shape(0)) * node.shape(1)[-1] if is_stacked else 0
        results = "b *, _ b *" if is_stacked else "b *, b *, b *, b *"
        # A mask may also be a list of starts and ends, which is longer than the batch.
        rows = node.shape(0)[0]
        named = zip(inputs.split(), node.inputs, strict=False)
        is_even = all(v.shape[0] in (1, rows) for name, v in named if name == "rows" and v)
        rule = pattern(results, rows="b *", cache="_ b *") if is_even else rules.whole
        return _own(
            Entry(rule, lambda call: projection + 4 * length * call.outputs[0].elements), inputs
        )

    return read


def _by_batch(inputs: str, flops: Callable[[CallLike], float] = costs.element_flops) -> Reader:
    return lambda node: _own(Entry(pattern("b *, b *, b *", rows="b *"), flops), inputs)


def _recurrent(node: OnnxNode) -> Reading:
    is_batch_first = node.attributes.get("layout")
    rows, steps = ("b *", "b *") if is_batch_first else ("_ b _", "_ _ b _")
    flops = 2 * math.prod(node.shape(0)[:2]) * (math.prod(node.shape(1)) + math.prod(node.shape(2)))
    entry = Entry(pattern(f"{steps}, {rows}, {rows}", x=rows, lengths="b"), lambda call: flops)
    return _own(entry, "x weight weight weight lengths x x weight")


def _layer_norm(node: OnnxNode) -> Reading:
    width = _from_axis(node, _axis(node, -1))
    return _like("native_layer_norm", "input weight bias", normalized_shape=width)


def _skip_norm(node: OnnxNode) -> Reading:
    return _own(Entry(pattern("... _, ... _, ... _, ... _", self="... _")), "self self weight*")


def _softmax(node: OnnxNode) -> Reading:
    dims = [_axis(node, -1)] if node.version >= 13 else _from_axis(node, _axis(node, 1))
    return _like("_softmax", dim=list(dims))


_ELEMENTWISE = """
    Abs Acos Acosh And Asin Asinh Atan Atanh BitShift BitwiseAnd BitwiseNot BitwiseOr BitwiseXor
    Ceil Celu Clip Cos Cosh Elu Equal Erf Exp Floor Gelu Greater GreaterOrEqual HardSigmoid
    HardSwish IsInf IsNaN LeakyRelu Less LessOrEqual Log Max Mean Min Mish Mod Not Or PRelu Pow
    Reciprocal Relu Round Selu Shrink Sigmoid Sign Sin Sinh Softplus Softsign Sqrt Sum Swish Tan
    Tanh ThresholdedRelu Where Xor Bernoulli RandomNormalLike RandomUniformLike
"""
_WHOLE = """
    AffineGrid BlackmanWindow CenterCropPad Col2Im Compress DFT Det DynamicQuantizeLinear EyeLike
    GatherND HammingWindow HannWindow MaxRoiPool MaxUnpool MelWeightMatrix Multinomial
    NegativeLogLikelihoodLoss NonMaxSuppression NonZero ReverseSequence RoiAlign STFT ScatterND
    SoftmaxCrossEntropyLoss Unique
"""
_ROWS: dict[str, Reader] = {
    "Reshape Flatten Squeeze Unsqueeze": lambda node: _copy("view"),
    "Identity Dropout": lambda node: _like("clone"),
    "Transpose": lambda node: _copy(
        "permute", dims=node.attributes.get("perm") or list(range(len(node.shape(0))))[::-1]
    ),
    "Expand": lambda node: _copy("expand"),
    "Slice": _slice,
    "Split": lambda node: _copy("split", dim=_axis(node)),
    "Concat": lambda node: _like("cat", "tensors*", dim=_axis(node)),
    "Tile": lambda node: _like("repeat", repeats=node.setting("repeats", 1)),
    "Pad": _pad,
    "ConstantOfShape RandomNormal RandomUniform": lambda node: _like("full", "-"),
    "Range": lambda node: _like("arange", "-"),
    # Element by element
    _ELEMENTWISE: lambda node: _own(ELEMENTWISE, "self*"),
    "Add Sub": lambda node: _like("add", "self other"),
    "Mul": lambda node: _like("mul", "self other"),
    "Div": lambda node: _like("div", "self other"),
    "Neg Cast": lambda node: _like("_to_copy"),
    "QuantizeLinear DequantizeLinear": _quantize,
    # Along some dims
    "ReduceSum": _reduction("sum"),
    "ReduceMean": _reduction("mean"),
    "ReduceMax ReduceMin ReduceProd ReduceLogSum ReduceLogSumExp": _reduction("amax"),
    "ReduceL1 ReduceL2 ReduceSumSquare": _reduction("norm"),
    "ArgMax ArgMin": lambda node: _like("argmax", dim=_axis(node)),
    "Softmax LogSoftmax Hardmax": _softmax,
    "TopK LpNormalization": lambda node: _along(_axis(node, -1)),
    "CumSum CumProd": lambda node: _along(node.setting("axis", 1)),
    "Trilu": lambda node: _like("tril"),
    "OneHot": lambda node: _own(Entry(rules.select), dim=_axis(node, -1)),
    # Lookups
    "Gather": _gather,
    "GatherElements": lambda node: _like("gather", "self index", dim=_axis(node)),
    "Scatter ScatterElements": lambda node: _like("scatter", "self index src", dim=_axis(node)),
    _WHOLE: lambda node: _own(Entry(rules.whole), "self*"),
    # Dense kernels
    "MatMul MatMulInteger": _matmul("a b row column"),
    "QLinearMatMul": _matmul("a row row b column column y*"),
    "Gemm": _gemm,
    "Einsum": _einsum,
    "Conv ConvTranspose": _convolution("input weight bias"),
    "ConvInteger": _convolution("input weight zero*"),
    "QLinearConv": _convolution_by_batch("input scale scale weight scale*"),
    "Attention": _attention,
    "RNN GRU LSTM": _recurrent,
    "RotaryEmbedding": lambda node: _own(
        Entry(pattern("b *", self="b *", rows="b *")),
        "self table table rows" if node.input(3) else "self rows*",
    ),
    # Normalisation
    "LayerNormalization RMSNormalization SimplifiedLayerNormalization": _layer_norm,
    "BatchNormalization": lambda node: _like(
        "native_batch_norm", "input weight*", training=any(node.results[1:])
    ),
    "InstanceNormalization GroupNormalization": lambda node: _like(
        "native_group_norm", "input weight*"
    ),
    "MeanVarianceNormalization": lambda node: _along(node.attributes.get("axes", (0, 2, 3))),
    # Images
    "AveragePool MaxPool LpPool GlobalAveragePool GlobalMaxPool GlobalLpPool": lambda node: _along(
        _from_axis(node, 2)
    ),
    "LRN DepthToSpace SpaceToDepth": lambda node: _along(_from_axis(node, 1)),
    "Resize Upsample": lambda node: _own(Entry(along())),
    "GridSample": lambda node: _like("grid_sampler_2d", "input grid"),
    "DeformConv": _convolution_by_batch("input weight rows bias rows"),
}
# ONNX Runtime's own ops. `runtime_shapes.py` gives their results.
_RUNTIME_ROWS: dict[str, Reader] = {
    "BiasGelu FastGelu Gelu QuickGelu": lambda node: _own(ELEMENTWISE, "self*"),
    "QLinearAdd QLinearMul QLinearLeakyRelu QLinearSigmoid": lambda node: _own(
        ELEMENTWISE, "self*"
    ),
    "QLinearSoftmax": lambda node: _along(list(_from_axis(node, _axis(node, -1))), "self*"),
    "QLinearConcat": lambda node: _along(_axis(node), "self*"),
    "QLinearAveragePool QLinearGlobalAveragePool": _by_batch("rows scale*"),
    "SkipLayerNormalization SkipSimplifiedLayerNormalization": _skip_norm,
    "RotaryEmbedding": lambda node: _own(
        Entry(pattern("b *", self="b *", rows="b _")), "self rows table*"
    ),
    "FusedConv": _convolution_by_batch("input weight bias rows"),
    "FusedGemm": _closed_gemm("a b added"),
    "QGemm": _closed_gemm("a added added b added added added y*"),
    "FusedMatMul": _fused_matmul,
    "MatMulIntegerToFloat": _matmul("a b row column row column bias"),
    "MatMulNBits MatMulBnb4": _packed_matmul,
    "GatherBlockQuantized": lambda node: _own(
        Entry(
            rules.whole if node.attributes.get("gather_axis") else pattern("... _", indices="..."),
            costs.result_flops,
            costs.lookup_bytes,
        ),
        "table indices table*",
    ),
    "EmbedLayerNormalization": _by_batch("rows rows table table table table table rows rows"),
    "Attention": _runtime_attention("rows weight bias rows cache rows length", past=4),
    "QAttention": _runtime_attention("rows weight bias scale scale rows zero zero cache", past=8),
    "MultiHeadAttention": _runtime_attention("rows rows rows bias rows rows rows rows other*", 6),
    "GroupQueryAttention": _runtime_attention(
        "rows rows rows rows rows rows length table table rows rows other*", past=3
    ),
    # These round by the range of their whole input.
    "DynamicQuantizeMatMul": lambda node: _product(node.shape(0)[-1], "* n", "a b*", b="* n"),
    "DynamicQuantizeLSTM": lambda node: _own(
        replace(_recurrent(node).entry, rule=rules.whole), "self*"
    ),
}

READERS: dict[str, Reader] = {
    domain + name: row
    for domain, rows in (("", _ROWS), ("com.microsoft.", _RUNTIME_ROWS))
    for names, row in rows.items()
    for name in names.split()
}
