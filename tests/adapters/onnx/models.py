"""Small ONNX models, written in ONNX's own syntax."""

import numpy as np
import onnx
from onnx import numpy_helper


def model(text, opset=18, **weights):
    """Each keyword is the shape of a weight."""
    header = f'<ir_version: 10, opset_import: ["": {opset}, "com.microsoft": 1, "mine": 1]>'
    made = onnx.parser.parse_model(header + text)
    rng = np.random.default_rng(0)
    for name, shape in weights.items():
        array = rng.random(shape, np.float32)
        made.graph.initializer.append(numpy_helper.from_array(array, name))
    return made


def convnet():
    """A stem, a residual block, a depthwise layer and a head, with the shape ops of an export."""
    text = """net (float[batch, 3, side, side] image) => (float[batch, 10] scores) {
        ["/stem/Conv"] a = Conv <strides = [2, 2], pads = [1, 1, 1, 1]> (image, stem)
        ["/stem/Norm"] b = BatchNormalization (a, scale, shift, mean, variance)
        ["/stem/Relu"] c = Relu (b)
        ["/stem/Pool"] d = MaxPool <kernel_shape = [2, 2], strides = [2, 2]> (c)
        ["/blocks/blocks.0/conv/Conv"] e = Conv <pads = [1, 1, 1, 1]> (d, square, bias)
        ["/blocks/blocks.0/Add"] f = Add (d, e)
        ["/blocks/blocks.1/conv/Conv"] g = Conv <group = 16, pads = [1, 1, 1, 1]> (f, depthwise)
        h = GlobalAveragePool (g)
        rows = Shape <end = 1> (h)
        rest = Constant <value_ints = [-1]> ()
        flat = Concat <axis = 0> (rows, rest)
        i = Reshape (h, flat)
        ["/head/Gemm"] scores = Gemm <transB = 1> (i, head, offsets)
    }"""
    vectors = dict.fromkeys(("scale", "shift", "mean", "variance", "bias"), (16,))
    kernels = {"stem": (16, 3, 3, 3), "square": (16, 16, 3, 3), "depthwise": (16, 1, 3, 3)}
    return model(text, head=(10, 16), offsets=(10,), **vectors, **kernels)
