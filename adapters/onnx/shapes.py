"""Finds every tensor's shape, node by node.

Exporters compute shapes with ops, such as Shape, Gather and Concat before a Reshape. With the
dimensions set these are small constants, so they are folded and leave the graph.
"""

import functools
import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from onnx import helper, inliner, numpy_helper, shape_inference
from onnx.reference import ReferenceEvaluator

from meshplan.adapters.onnx import declared
from meshplan.adapters.onnx.model import FAULTS, Model, OnnxNode, OnnxValue
from meshplan.adapters.onnx.runtime_shapes import RESULTS
from meshplan.adapters.onnx.scopes import scope_of
from meshplan.schemas.errors import InputError
from meshplan.schemas.graph import Role

MOST_FOLDED_ELEMENTS = 1024
MOST_INLINED_NODES = 2**20
# A stored tensor with more elements than a shape or a list of scales has is a weight.
MOST_SETTING_ELEMENTS = 8
# The only ops that are ever computed. Their work is bounded by their operands' sizes.
_FOLDED = frozenset({
    "Abs", "Add", "And", "Cast", "Ceil", "Clip", "Concat", "Constant", "ConstantOfShape", "Div",
    "Equal", "Expand", "Flatten", "Floor", "Gather", "Greater", "GreaterOrEqual", "Identity",
    "Less", "LessOrEqual", "Max", "Min", "Mod", "Mul", "Neg", "Not", "Or", "Pow", "Range",
    "Reciprocal", "ReduceMax", "ReduceMin", "ReduceProd", "ReduceSum", "Reshape", "Round",
    "ScatterND", "Slice", "Split", "Sqrt", "Squeeze", "Sub", "Tile", "Transpose", "Unsqueeze",
    "Where",
})  # fmt: skip
# With ceil_mode, no runtime makes a window that starts in the end's padding. ONNX's own inference
# counts it before opset 22.
_POOLS = frozenset({"AveragePool", "LpPool", "MaxPool"})
_FAULTS = (onnx.checker.ValidationError, shape_inference.InferenceError, *FAULTS)


def read_model(data: bytes, dims: Mapping[str, int]) -> Model:
    try:
        model = onnx.load_model_from_string(data)
        model = _inlined(model) if model.functions else model
        return _Walk(model, dims).run()
    except (DecodeError, *_FAULTS) as error:
        raise InputError(f"The ONNX model is damaged ({error}). Export or copy it again.") from None


def _inlined(model: onnx.ModelProto) -> onnx.ModelProto:
    """Counts first, since a few functions that each call the next twice stand for any number."""
    bodies = {(each.domain, each.name, each.overload): each.node for each in model.functions}

    @functools.cache
    def size_of(op: tuple[str, str, str]) -> int:
        return count(bodies[op]) if op in bodies else 1

    def count(nodes: Iterable[onnx.NodeProto]) -> int:
        return sum(
            size_of((node.domain, node.op_type, node.overload))
            + sum(count(item.g.node) for item in node.attribute)
            for node in nodes
        )

    if count(model.graph.node) > MOST_INLINED_NODES:
        raise InputError(
            f"The ONNX model's functions expand to over {MOST_INLINED_NODES:,} nodes. "
            "Export a part of it."
        )
    return inliner.inline_local_functions(model)


class _Walk:
    def __init__(self, model: onnx.ModelProto, dims: Mapping[str, int]) -> None:
        self._model, self._dims = model, dims
        self._versions = {_domain(opset.domain): opset.version for opset in model.opset_import}
        self._values: dict[str, OnnxValue] = {}
        self._types: dict[str, onnx.TypeProto] = {}
        self._data: dict[str, onnx.TensorProto] = {}
        self._declared: dict[str, onnx.ValueInfoProto] = {}
        self._nodes: list[OnnxNode] = []
        self._read = set(_names_read(model.graph))

    def run(self) -> Model:
        graph = self._model.graph
        stored = {tensor.name for tensor in graph.initializer}
        infos = [info for info in graph.input if info.name not in stored]
        declared.check_dims(graph, infos, self._dims)
        switches = [info for info in infos if info.name in self._dims and declared.is_switch(info)]
        for info in switches:
            kind, shape = info.type.tensor_type.elem_type, declared.shape_of(info, {}) or ()
            self._store(info.name, helper.make_tensor("", kind, shape, [self._dims[info.name]]))
        infos = [info for info in infos if info not in switches]
        inputs = [self._declare(info, "input") for info in infos]
        self._walk(graph)
        for info in graph.output:
            if self._value(info.name).role == "activation":
                self._value(info.name).role = "output"
        producer = f"{self._model.producer_name} {self._model.producer_version}".strip()
        return Model(inputs, self._nodes, declared.batch_dims(infos), producer)

    def _walk(self, graph: onnx.GraphProto) -> None:
        self._declared |= {info.name: info for info in (*graph.value_info, *graph.output)}
        for tensor in graph.initializer:
            self._store(tensor.name, tensor)
        for node in graph.node:
            try:
                self._visit(node)
            except _FAULTS as error:
                raise InputError(
                    f"{_subject(node)} does not work on its inputs: {str(error).strip()}. "
                    "Check the sizes of the dimensions, or export the model again."
                ) from None

    def _visit(self, node: onnx.NodeProto) -> None:
        inputs = [self._value(name) if name else None for name in node.input]
        attributes = {item.name: helper.get_attribute_value(item) for item in node.attribute}
        first = inputs[0] if inputs else None
        if node.op_type == "CastLike":  # Its second input lends only its type.
            to = self._types[node.input[1]].tensor_type.elem_type
            node = helper.make_node("Cast", node.input[:1], node.output, node.name, to=to)
            return self._visit(node)
        if node.op_type == "Constant" and "value" in attributes:
            return self._store(node.output[0], attributes["value"])
        if node.op_type in ("Shape", "Size") and first:
            sizes = first.shape[attributes.get("start", 0) : attributes.get("end")]
            found = np.array(sizes if node.op_type == "Shape" else first.elements, np.int64)
            return self._store(node.output[0], numpy_helper.from_array(found), is_folded=True)
        if node.op_type == "If" and first and first.known:
            branch = attributes["then_branch" if first.known[0] else "else_branch"]
            self._walk(branch)
            for source, name in zip(branch.output, node.output, strict=True):
                self._visit(helper.make_node("Identity", [source.name], [name], node.name))
            return None
        if any(item.HasField("g") for item in node.attribute):
            cure = "Export one path through the model."
            if node.op_type == "If" and first and first.role == "input":
                cure = f"Choose a branch as you would set a dimension: {first.name}=0 or 1."
            raise InputError(
                f"{_subject(node)} is control flow that depends on data, and a plan is for fixed "
                f"steps. {cure}"
            )
        domain = _domain(node.domain)
        op_type, version = f"{domain}.{node.op_type}".lstrip("."), self._versions.get(domain, 1)
        name = node.name or f"{node.op_type}_{len(self._nodes)}"
        read = OnnxNode(name, op_type, version, scope_of(node), inputs, [], attributes)
        types = self._infer(node, read)
        for place, name in enumerate(node.output):
            # A runtime does not make the likes of Dropout's mask if nothing reads them.
            is_optional = place and (node.op_type == "Dropout" or not _has_shape(types.get(name)))
            is_made = name and (name in self._read or not is_optional)
            read.results.append(self._result(node, name, types) if is_made else None)
        if op_type == "Reshape" and first and (result := read.results[0]):
            _require_same_volume(first, result)
        if not self._fold(node, inputs, read.results):
            self._nodes.append(read)
        return None

    def _infer(self, node: onnx.NodeProto, read: OnnxNode) -> dict[str, onnx.TypeProto]:
        if read.op_type in RESULTS:
            return {
                name: helper.make_tensor_type_proto(
                    self._types[node.input[result.typed_like]].tensor_type.elem_type, result.shape
                )
                for name, result in zip(node.output, RESULTS[read.op_type](read), strict=False)
                if result
            }
        domain, names = _domain(node.domain), list(filter(None, node.input))
        if (schema := _schema(node, read.version, domain)) is None:
            return {}
        return shape_inference.infer_node_outputs(
            schema,
            node,
            {name: self._types[name] for name in names},
            {name: self._data[name] for name in names if name in self._data},
            opset_imports=list(self._model.opset_import),
        )

    def _result(self, node: onnx.NodeProto, name: str, types: dict[str, Any]) -> OnnxValue:
        inferred = helper.make_value_info(name, types.get(name, onnx.TypeProto()))
        for info in filter(None, (inferred, self._declared.get(name))):
            if declared.shape_of(info, self._dims) is not None:
                return self._declare(info, "activation")
        named = declared.sizes_or_names(self._declared.get(name, inferred))
        sizes = named or declared.sizes_or_names(inferred) or ()
        cure = "Export the model without that op, or with the shapes of its results."
        if missing := [size for size in sizes if isinstance(size, str) and size not in self._dims]:
            settings = ", ".join(f"{size}=SIZE" for size in missing)
            cure = f"Set the most that it can be as a dimension: {settings}."
        raise InputError(
            f"{_subject(node)} makes {name!r}, whose shape does not follow from the inputs'. {cure}"
        )

    def _fold(
        self, node: onnx.NodeProto, inputs: list[OnnxValue | None], results: list[OnnxValue | None]
    ) -> bool:
        is_known = all(value.known is not None for value in filter(None, inputs))
        is_small = all(_is_small(value.shape) for value in filter(None, results))
        if node.op_type not in _FOLDED or _domain(node.domain) or not (is_known and is_small):
            return False
        arrays = {v.name: numpy_helper.to_array(self._data[v.name]) for v in filter(None, inputs)}
        alone = helper.make_graph([node], "fold", _untyped(arrays), _untyped(node.output))
        with np.errstate(all="ignore"):
            found = ReferenceEvaluator(alone, opsets=self._versions).run(None, arrays)
        for name, array in zip(node.output, found, strict=True):
            self._store(name, numpy_helper.from_array(np.asarray(array)), is_folded=True)
        return True

    def _store(self, name: str, tensor: onnx.TensorProto, is_folded: bool = False) -> None:
        """Reads only small tensors, and only those that lie in the model itself."""
        value = self._define(name, tensor.data_type, tuple(tensor.dims), "buffer")
        may_be_weight = value.dtype.is_floating_point or value.dtype.name in ("int8", "uint8")
        is_setting = value.elements <= (MOST_SETTING_ELEMENTS if value.rank < 2 else 1)
        if may_be_weight and not (is_setting or is_folded):
            value.role = "parameter"
        elif _is_small(value.shape) and tensor.data_location != onnx.TensorProto.EXTERNAL:
            self._data[name] = tensor
            value.known = numpy_helper.to_array(tensor).ravel().tolist()

    def _declare(self, info: onnx.ValueInfoProto, role: Role) -> OnnxValue:
        shape = declared.shape_of(info, self._dims) or ()
        return self._define(info.name, info.type.tensor_type.elem_type, shape, role)

    def _define(self, name: str, data_type: int, shape: tuple[int, ...], role: Role) -> OnnxValue:
        self._types[name] = helper.make_tensor_type_proto(data_type, shape)
        self._values[name] = OnnxValue(name, shape, declared.element_type(data_type, name), role)
        return self._values[name]

    def _value(self, name: str) -> OnnxValue:
        if name not in self._values:
            raise InputError(f"{name!r} is read before a node makes it. Sort the model's nodes.")
        return self._values[name]


def _schema(node: onnx.NodeProto, version: int, domain: str) -> onnx.defs.OpSchema | None:
    """The newest stands in where the model's version infers nothing, or lacks an op that ONNX
    Runtime had earlier, such as LayerNormalization, or infers wrongly."""
    if onnx.defs.has(node.op_type, version, domain) and node.op_type not in _POOLS:
        schema = onnx.defs.get_schema(node.op_type, version, domain)
        if schema.has_type_and_shape_inference_function:
            return schema
    if not onnx.defs.has(node.op_type, domain):
        return None
    newest = onnx.defs.get_schema(node.op_type, domain=domain)
    return newest if all(item.name in newest.attributes for item in node.attribute) else None


def _require_same_volume(source: OnnxValue, result: OnnxValue) -> None:
    """ONNX's own inference takes a constant shape on trust."""
    if source.elements != result.elements:
        raise ValueError(f"{list(source.shape)} cannot become {list(result.shape)}")


def _names_read(graph: onnx.GraphProto) -> Iterator[str]:
    yield from (info.name for info in graph.output)
    for node in graph.node:
        yield from node.input
        for branch in (item.g for item in node.attribute if item.HasField("g")):
            yield from _names_read(branch)


def _has_shape(found: onnx.TypeProto | None) -> bool:
    return found is not None and found.tensor_type.HasField("shape")


def _is_small(shape: tuple[int, ...]) -> bool:
    return math.prod(max(size, 1) for size in shape) <= MOST_FOLDED_ELEMENTS


def _untyped(names: Iterable[str]) -> list[onnx.ValueInfoProto]:
    return [helper.make_empty_tensor_value_info(name) for name in names]


def _domain(name: str) -> str:
    return "" if name == "ai.onnx" else name


def _subject(node: onnx.NodeProto) -> str:
    return f"The {node.op_type} node {node.name or ''.join(node.output[:1])!r}"
