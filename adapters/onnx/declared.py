"""The types that a model declares, with its named dimensions set."""

from collections.abc import Mapping, Sequence

import onnx

from meshplan.adapters.onnx.model import ElementType
from meshplan.schemas.document import suggestion
from meshplan.schemas.errors import InputError
from meshplan.schemas.graph import DTYPE_BYTES, DType

_TYPE_NAMES = {number: name for name, number in onnx.TensorProto.DataType.items()}
_DTYPES: dict[str, DType] = {name.upper(): name for name in DTYPE_BYTES}
_DTYPES |= {"FLOAT": "float32", "DOUBLE": "float64"}


def element_type(number: int, tensor: str) -> ElementType:
    """Types narrower than a byte count as one."""
    name = _TYPE_NAMES.get(number, "UNDEFINED")
    if name in ("STRING", "UNDEFINED"):
        raise InputError(f"Tensor {tensor!r} is of type {name}. Export the model's numeric part.")
    return ElementType(_DTYPES.get(name, "float8" if name.startswith("FLOAT") else "int8"))


def sizes_or_names(info: onnx.ValueInfoProto) -> list[int | str] | None:
    """An open dimension with no name is called after its place, as in `image:0`."""
    if not info.type.tensor_type.HasField("shape"):
        return None
    return [
        dim.dim_value
        if dim.HasField("dim_value") and dim.dim_value >= 0
        else dim.dim_param.strip("? ") or f"{info.name}:{place}"
        for place, dim in enumerate(info.type.tensor_type.shape.dim)
    ]


def shape_of(info: onnx.ValueInfoProto, dims: Mapping[str, int]) -> tuple[int, ...] | None:
    declared = sizes_or_names(info)
    if declared is None or any(isinstance(size, str) and size not in dims for size in declared):
        return None
    return tuple(dims[size] if isinstance(size, str) else size for size in declared)


def is_switch(info: onnx.ValueInfoProto) -> bool:
    """One whole number or truth value, such as a merged decoder's `use_cache_branch`."""
    name = _TYPE_NAMES.get(info.type.tensor_type.elem_type)
    return name in ("BOOL", "INT32", "INT64") and sizes_or_names(info) in ([], [1])


def check_dims(
    graph: onnx.GraphProto, inputs: Sequence[onnx.ValueInfoProto], dims: Mapping[str, int]
) -> None:
    if bare := [info.name for info in inputs if sizes_or_names(info) is None]:
        raise InputError(f"Input {bare[0]!r} is no tensor of known rank. Export it with a shape.")
    needed, known = _names(inputs), _names([*inputs, *graph.value_info, *graph.output])
    known += [info.name for info in inputs if is_switch(info)]
    results = {name for node in graph.node for name in node.output}
    for name in sorted(n for n in dims if n not in known and n.rpartition(":")[0] not in results):
        cure = f" Its inputs have {', '.join(needed) or 'no open dimension'}."
        raise InputError(f"The model has no dimension {name!r}.{suggestion(name, known) or cure}")
    if missing := [name for name in needed if name not in dims]:
        raise InputError(
            f"The model leaves {', '.join(map(repr, missing))} open. Set each with "
            f"`--dim {missing[0]}=SIZE`, or for the service `?dim={missing[0]}=SIZE`."
        )


def batch_dims(inputs: Sequence[onnx.ValueInfoProto]) -> dict[str, int]:
    """The dimension that is named as a batch, or else the first of the first input."""
    shapes = {info.name: sizes_or_names(info) or [] for info in inputs}
    named = [name for name in _names(inputs) if "batch" in name.lower()]
    if named:
        return {name: shape.index(named[0]) for name, shape in shapes.items() if named[0] in shape}
    first = next((shape[0] for shape in shapes.values() if shape), None)
    return {name: 0 for name, shape in shapes.items() if shape[:1] == [first]}


def _names(infos: Sequence[onnx.ValueInfoProto]) -> list[str]:
    sizes = (size for info in infos for size in sizes_or_names(info) or ())
    return list(dict.fromkeys(size for size in sizes if isinstance(size, str)))
