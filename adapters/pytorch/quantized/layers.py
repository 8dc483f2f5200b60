"""Finds a model's quantised layers, and has those of bitsandbytes traced as their stand-ins are.

That library keeps a weight's scales outside the module's tables, and its layers change themselves
as they run. Its classes are looked for only if the user has imported it.
"""

import math
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from types import MethodType
from typing import Any

from torch import Tensor, nn

from meshplan.adapters.pytorch import internals
from meshplan.adapters.pytorch.quantized.products import NESTED_BLOCK, Packing
from meshplan.adapters.pytorch.quantized.stand_ins import UNREAD, Packed, cast_linear
from meshplan.schemas.errors import InputError


def library_layers(model: nn.Module) -> list[tuple[str, Any]]:
    """The layers of bitsandbytes whose weights are packed, with their paths."""
    library = sys.modules.get("bitsandbytes.nn")
    if library is None:
        return []
    return [
        (path, layer)
        for path, layer in model.named_modules()
        if isinstance(layer, library.Linear4bit)
        or (isinstance(layer, library.Linear8bitLt) and not layer.state.has_fp16_weights)
    ]


def named_scales(model: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """What the layers of bitsandbytes hold beside their parameters, named as buffers."""
    seen = set()
    for path, layer in library_layers(model):
        scales = _scales(layer)
        if not scales:
            raise InputError(
                f"The weight of {path or 'the layer'!r} is not quantised yet. Load the model with "
                "its weights, or move it to its device with .to(), before you plan it."
            )
        for name, scale in scales.items():
            if id(scale) not in seen:  # layers may share a code
                seen.add(id(scale))
                yield f"{path}.{name}".lstrip("."), scale


def packed_ids(model: nn.Module) -> set[int]:
    """The parameters that hold packed weights or their scales, which no precision may convert."""
    own = [layer.parts() for layer in model.modules() if isinstance(layer, Packed)]
    parts = [part for parts in own for part in parts]
    return {*map(id, parts), *(id(layer.weight) for _, layer in library_layers(model))}


def packings(model: nn.Module) -> list[Packing]:
    own = [layer.packing for layer in model.modules() if isinstance(layer, Packed)]
    return own + [_packing(layer, "cpu") for _, layer in library_layers(model)]


def parameter_count(model: nn.Module) -> int:
    """With each quantised weight at its size before packing."""
    packed = packed_ids(model)
    plain = sum(own.numel() for own in model.parameters() if id(own) not in packed)
    return plain + sum(math.prod(packing.shape) for packing in packings(model))


def undo_repacking(model: nn.Module) -> None:
    """On some CPUs a 4-bit layer that runs in eval mode repacks its weight, for inference only."""
    for _, layer in library_layers(model):
        if not _is_8bit(layer) and getattr(_state(layer), "packing_format_for_cpu", False):
            layer.state_dict()  # The library's way to the usual packing.
            layer.quant_state = layer.weight.quant_state


def drop_second_references(model: nn.Module) -> None:
    """An 8-bit layer refers to its weight twice, which would keep it whole beside its shard."""
    for _, layer in library_layers(model):
        if _is_8bit(layer):
            layer.state.SCB = _scales(layer)["SCB"]
            layer.state.CB = layer.weight.CB = layer.weight.SCB = None


@contextmanager
def as_stand_ins(model: nn.Module, target: str) -> Iterator[None]:
    """The layers compute the same bits, by ops that a plan can count."""
    layers = [layer for _, layer in library_layers(model)]
    forward = _on_cuda if target == "cuda" else _on_cpu
    with ExitStack() as stack:
        for kind in {_library_class(layer) for layer in layers}:
            stack.enter_context(internals.replaced(kind, "forward", forward))
        for layer in layers:
            if "_old_forward" in vars(layer):  # Accelerate's hooks have bound the stock one
                own = MethodType(forward, layer)
                stack.enter_context(internals.replaced(layer, "_old_forward", own))
        yield


def _library_class(layer: Any) -> Any:
    library = sys.modules["bitsandbytes.nn"]
    return library.Linear8bitLt if _is_8bit(layer) else library.Linear4bit


def _on_cuda(layer: Any, x: Tensor) -> Tensor:
    return _forward(layer, x, "cuda")


def _on_cpu(layer: Any, x: Tensor) -> Tensor:
    return _forward(layer, x, "cpu")


def _forward(layer: Any, x: Tensor, target: str) -> Tensor:
    scales = [scale for name, scale in _scales(layer).items() if name != UNREAD]
    computing = None if _is_8bit(layer) else layer.compute_dtype
    return cast_linear(x, layer.bias, [layer.weight, *scales], _packing(layer, target), computing)


def _is_8bit(layer: Any) -> bool:
    return not hasattr(layer, "quant_storage")


def _state(layer: Any) -> Any:
    """The layer's own reference outlasts a parameter that is replaced, as by sharding."""
    state = layer.quant_state
    return getattr(layer.weight, "quant_state", None) if state is None else state


def _scales(layer: Any) -> dict[str, Tensor]:
    """None yet, before the weight is quantised."""
    if _is_8bit(layer):
        scales = layer.state.SCB
        scales = getattr(layer.weight, "SCB", None) if scales is None else scales
        return {} if scales is None else {"SCB": scales}
    state = _state(layer)
    if state is None:
        return {}
    if not state.nested:
        return {"absmax": state.absmax, UNREAD: state.code}
    return {
        "absmax": state.absmax,
        "nested_absmax": state.state2.absmax,
        "nested_quant_map": state.state2.code,
        "nested_offset": state.offset,
        UNREAD: state.code,
    }


def _packing(layer: Any, target: str) -> Packing:
    shape = (layer.out_features, layer.in_features)
    if _is_8bit(layer):
        in_floats = target == "cpu" and layer.training
        return Packing("int8", shape, threshold=None if in_floats else layer.state.threshold)
    state = _state(layer)
    if state.nested and state.state2.blocksize != NESTED_BLOCK:
        raise InputError(f"Double quantisation needs blocks of {NESTED_BLOCK}. Quantise it again.")
    return Packing(state.quant_type, shape, state.blocksize, state.dtype)
