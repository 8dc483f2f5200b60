"""Describes an ONNX model as a graph, under the model's own names."""

import math
from collections import Counter
from itertools import chain, repeat
from typing import Any

from meshplan.adapters.onnx.model import FAULTS, Model, OnnxCall, OnnxNode, OnnxValue
from meshplan.adapters.onnx.scopes import scopes_from_parameters
from meshplan.adapters.onnx.table import RANDOM, READERS, VIEWS, Reading
from meshplan.adapters.ops import rules
from meshplan.adapters.ops.fields import work_fields
from meshplan.adapters.ops.table import Entry
from meshplan.schemas.errors import InputError
from meshplan.schemas.graph import Graph

SETTING = "-"
LONGEST_ATTRIBUTE = 64


def describe(model: Model, title: str) -> Graph:
    if not model.nodes:
        raise InputError("The ONNX model computes nothing from its inputs. Export it again.")
    scopes_from_parameters(model.nodes)
    ops, values, taken = [], list(model.inputs), Counter[str]()
    for node in model.nodes:
        try:
            call, entry = _call(node)
            fields = _op(node, call, entry)
        except FAULTS as error:
            raise InputError(
                f"The {node.op_type} node {node.name!r} has operands or attributes that do not go "
                f"together ({error}). Export the model again."
            ) from error
        taken[node.name] += 1
        ops.append(fields | {"name": node.name + f"#{taken[node.name]}" * (taken[node.name] > 1)})
        values += call.inputs + call.outputs
    tensors = [_tensor(value, model.batch_dims.get(value.name)) for value in dict.fromkeys(values)]
    fields = {"title": title, "mode": "infer", "phases": [{"name": "forward"}]}
    metadata = {"onnx_producer": model.producer}
    return Graph.parse(fields | {"tensors": tensors, "ops": ops, "metadata": metadata})


def _tensor(value: OnnxValue, batch_dim: int | None) -> dict[str, Any]:
    fields = {"name": value.name, "shape": value.shape, "dtype": value.dtype.name}
    return fields | {"role": value.role, "batch_dim": batch_dim}


def _call(node: OnnxNode) -> tuple[OnnxCall, Entry | None]:
    everything = [("self", value) for value in node.inputs if value]
    if node.op_type not in READERS:
        return OnnxCall(node.op_type, everything, node.results), None
    reading = READERS[node.op_type](node)
    operands = _operands(node, reading)
    if any(name == SETTING for name, _ in operands):  # It may ask for anything at run time.
        return OnnxCall(node.op_type, everything, node.results), Entry(rules.whole)
    return OnnxCall(reading.kind, operands, node.results, reading.arguments), reading.entry


def _operands(node: OnnxNode, reading: Reading) -> list[tuple[str, OnnxValue]]:
    """Without constant settings, and without the numbers in arithmetic, as in PyTorch."""
    names = reading.inputs.rstrip("*").split()
    rest = repeat(names[-1] if reading.inputs.endswith("*") else SETTING)
    takes_numbers = reading.entry.rule is rules.elementwise and node.op_type not in VIEWS
    return [
        (name, value)
        for name, value in zip(chain(names, rest), node.inputs, strict=False)
        if value
        and (value.known is None or not (name == SETTING or (takes_numbers and not value.rank)))
    ]


def _op(node: OnnxNode, call: OnnxCall, entry: Entry | None) -> dict[str, Any]:
    inputs, outputs = call.inputs, call.outputs
    fields: dict[str, Any] = {
        "kind": node.op_type,
        "inputs": [value.name for value in inputs],
        "outputs": [value.name for value in outputs],
        "scope": node.scope,
        "attributes": {name: given for name, given in node.attributes.items() if _is_plain(given)},
        "rule": entry and entry.rule(call),
    }
    if node.op_type in VIEWS and len(inputs) == len(outputs) == 1 and outputs[0].role != "output":
        return fields | {"view": True}
    is_elementwise = entry is not None and entry.rule is rules.elementwise
    overwrites = [
        index
        for index, value in enumerate(inputs if is_elementwise else ())
        if (value.shape, value.dtype) == (outputs[0].shape, outputs[0].dtype)
    ]
    traits = {"random": node.op_type in RANDOM, "overwrites": overwrites}
    return fields | work_fields(call, entry) | traits


def _is_plain(given: object) -> bool:
    if isinstance(given, list):
        return len(given) <= LONGEST_ATTRIBUTE and all(map(_is_plain, given))
    return isinstance(given, int) or (isinstance(given, float) and math.isfinite(given))
