"""Reads a `quantization_config`: which weights a checkpoint packs, and into which tensors."""

import re
from abc import abstractmethod
from typing import Annotated, Any, ClassVar, Literal

import torch
from pydantic import AliasChoices, BaseModel, Field, ValidationError

from meshplan.adapters.pytorch.quantized.stand_ins import Parts, blank, ceil_div, four_bit_parts
from meshplan.schemas.errors import InputError

_WORD_BITS = 32
_MX_BLOCK, _NV_BLOCK = 32, 16
_CURE = "Take the unquantised model's configuration, and add --quantize nf4 or int8."
Size = Annotated[int, Field(ge=1, le=2**30)]
GroupSize = Size | Literal[-1] | None
FloatName = Literal["float32", "float16", "bfloat16"]


class Format(BaseModel):
    """A way to store weights. Its fields are the keys of the configuration that bear on sizes."""

    packs_linear: ClassVar[bool] = True
    packs_experts: ClassVar[bool] = True
    skipped: list[str] | None = Field(
        None, validation_alias=AliasChoices("modules_to_not_convert", "ignored_layers")
    )

    @property
    @abstractmethod
    def scheme(self) -> str: ...

    @abstractmethod
    def parts(self, path: str, rows: int, columns: int) -> Parts | None:
        """For the weight of the layer at this path, which maps `columns` features to `rows`."""

    def skips(self, path: str, is_head: bool) -> bool:
        """A name stands for a module anywhere in the path, with all that is inside it."""
        patterns = (
            re.escape(name.strip(".")).replace(r"\*", "[^.]*") for name in self.skipped or ()
        )
        return is_head or any(re.search(rf"(^|\.){own}(\.|$)", path) for own in patterns)


class BitsAndBytes(Format):
    packs_experts = False
    skipped: list[str] | None = Field(None, validation_alias="llm_int8_skip_modules")
    load_in_4bit: bool = Field(
        False, validation_alias=AliasChoices("load_in_4bit", "_load_in_4bit")
    )
    bnb_4bit_quant_type: Literal["nf4", "fp4"] = "fp4"
    bnb_4bit_use_double_quant: bool = False
    bnb_4bit_compute_dtype: FloatName | None = None
    bnb_4bit_quant_storage: FloatName | Literal["uint8", "int8"] | None = None
    llm_int8_threshold: float = Field(6.0, ge=0)
    llm_int8_has_fp16_weight: Literal[False] = False

    @property
    def scheme(self) -> str:
        return self.bnb_4bit_quant_type if self.load_in_4bit else "int8"

    def parts(self, path: str, rows: int, columns: int) -> Parts:
        if not self.load_in_4bit:
            return {"weight": blank(torch.int8, rows, columns), "SCB": blank(torch.float32, rows)}
        storage = getattr(torch, self.bnb_4bit_quant_storage or "uint8")
        return four_bit_parts(rows * columns, self.bnb_4bit_use_double_quant, storage)


class Gptq(Format):
    bits: Literal[2, 3, 4, 8]
    group_size: GroupSize = 128
    lm_head: bool = False
    modules_in_block_to_quantize: list[list[str]] | None = None
    dynamic: Annotated[dict[str, Any], Field(max_length=0)] | None = None

    @property
    def scheme(self) -> str:
        return "gptq"

    def skips(self, path: str, is_head: bool) -> bool:
        if is_head:
            return not self.lm_head
        named = tuple(name for names in self.modules_in_block_to_quantize or () for name in names)
        is_in_block = any(word.isdigit() for word in path.split("."))
        return not is_in_block or bool(named and not path.endswith(named))

    def parts(self, path: str, rows: int, columns: int) -> Parts:
        groups = _groups(columns, self.group_size)
        return {
            "qweight": blank(torch.int32, _words(columns, self.bits), rows),
            "qzeros": blank(torch.int32, groups, _words(rows, self.bits)),
            "scales": blank(torch.float16, groups, rows),
            "g_idx": blank(torch.int32, columns),
        }


class Awq(Format):
    bits: Literal[2, 3, 4, 8] = Field(4, validation_alias=AliasChoices("bits", "w_bit"))
    group_size: GroupSize = Field(128, validation_alias=AliasChoices("group_size", "q_group_size"))

    @property
    def scheme(self) -> str:
        return "awq"

    def parts(self, path: str, rows: int, columns: int) -> Parts:
        groups, words = _groups(columns, self.group_size), _words(rows, self.bits)
        return {
            "qweight": blank(torch.int32, columns, words),
            "qzeros": blank(torch.int32, groups, words),
            "scales": blank(torch.float16, groups, rows),
        }


class Fp8(Format):
    quant_method: str
    weight_block_size: tuple[Size, Size] | None = None

    @property
    def scheme(self) -> str:
        return "fp8"

    def parts(self, path: str, rows: int, columns: int) -> Parts:
        by_default = (1 if self.quant_method == "fbgemm_fp8" else rows, columns)
        down, across = self.weight_block_size or by_default
        scales = blank(torch.float32, ceil_div(rows, down), ceil_div(columns, across))
        return {"weight": blank(torch.float8_e4m3fn, rows, columns), "weight_scale_inv": scales}


class Mxfp4(Format):
    packs_linear = False

    @property
    def scheme(self) -> str:
        return "mxfp4"

    def parts(self, path: str, rows: int, columns: int) -> Parts:
        blocks = ceil_div(columns, _MX_BLOCK)
        return {
            "blocks": blank(torch.uint8, rows, blocks, _MX_BLOCK // 2),
            "scales": blank(torch.uint8, rows, blocks),
        }


_Layout = Literal[
    "dense", "pack-quantized", "int-quantized", "float-quantized", "naive-quantized",
    "nvfp4-pack-quantized", "mxfp4-pack-quantized", "mixed-precision",
]  # fmt: skip


class _Weights(BaseModel):
    num_bits: int = Field(8, ge=1, le=8)
    type: Literal["int", "float"] = "int"
    strategy: Literal["tensor", "channel", "group", "tensor_group", "block"] | None = None
    group_size: GroupSize = None
    block_structure: tuple[Size, Size] | None = None
    symmetric: bool = True
    actorder: str | bool | None = None


class _Group(BaseModel):
    targets: list[str]
    weights: _Weights | None = None
    format: _Layout | None = None


class _Sparsity(BaseModel):
    format: Literal["dense"] = "dense"


class CompressedTensors(Format):
    config_groups: dict[str, _Group]
    format: _Layout = "dense"
    ignore: list[str] | None = None
    sparsity_config: _Sparsity | None = None

    @property
    def scheme(self) -> str:
        return "compressed-tensors"

    def skips(self, path: str, is_head: bool) -> bool:
        return any(_names(target, path) for target in self.ignore or ())

    def parts(self, path: str, rows: int, columns: int) -> Parts | None:
        groups = self.config_groups.values()
        named = [own for own in groups if any(_names(target, path) for target in own.targets)]
        group = next(iter(named or [own for own in groups if "Linear" in own.targets]), None)
        if group is None or group.weights is None or (group.format or self.format) == "dense":
            return None
        weights, layout = group.weights, group.format or self.format
        across = _groups(columns, weights.group_size)
        if weights.type == "float" and weights.num_bits == 4:
            is_mx = layout == "mxfp4-pack-quantized"
            across = ceil_div(columns, _MX_BLOCK if is_mx else _NV_BLOCK)
            return {
                "weight_packed": blank(torch.uint8, rows, ceil_div(columns, 2)),
                "weight_scale": blank(torch.uint8 if is_mx else torch.float8_e4m3fn, rows, across),
                **({} if is_mx else {"weight_global_scale": blank(torch.float32, 1)}),
            }
        down = 1 if weights.strategy == "tensor" else rows
        if weights.block_structure:
            down, across = map(ceil_div, (rows, columns), weights.block_structure)
        bits = weights.num_bits if layout == "pack-quantized" else 8
        if layout == "pack-quantized":
            parts = {"weight_packed": blank(torch.int32, rows, _words(columns, bits))}
        else:
            dtype = torch.int8 if weights.type == "int" else torch.float8_e4m3fn
            parts = {"weight": blank(dtype, rows, columns)}
        parts["weight_scale"] = blank(torch.bfloat16, down, across)
        if not weights.symmetric:
            parts["weight_zero_point"] = blank(torch.int8, ceil_div(down * bits, 8), across)
        if weights.actorder in (True, "group", "dynamic"):
            parts["weight_g_idx"] = blank(torch.int32, columns)
        return parts


_FORMATS: dict[str, type[Format]] = {
    "bitsandbytes": BitsAndBytes,
    "gptq": Gptq,
    "awq": Awq,
    "fp8": Fp8,
    "fbgemm_fp8": Fp8,
    "mxfp4": Mxfp4,
    "compressed-tensors": CompressedTensors,
}


def read_format(content: Any) -> Format:
    """Raises `InputError` with the cause, for a configuration that cannot be sized."""
    if not isinstance(content, dict):
        raise InputError(f"The quantization_config is no JSON object. {_CURE}")
    is_loaded_in_bits = content.get("load_in_4bit") or content.get("load_in_8bit")
    method = "bitsandbytes" if is_loaded_in_bits else str(content.get("quant_method")).lower()
    if method not in _FORMATS:
        raise InputError(
            f"The quantization_config has the quant_method {content.get('quant_method')!r}, which "
            f"meshplan cannot size. It knows {', '.join(_FORMATS)}. {_CURE}"
        )
    try:
        return _FORMATS[method].model_validate(content)
    except ValidationError as error:
        first = error.errors()[0]
        key = ".".join(str(word) for word in first["loc"] if "[" not in str(word))
        raise InputError(
            f"This {method} quantization_config cannot be sized, for its {key}: {first['msg']}. "
            + _CURE
        ) from None


def _groups(columns: int, size: int | None) -> int:
    return ceil_div(columns, size) if size and size > 0 else 1


def _words(count: int, bits: int) -> int:
    return ceil_div(count * bits, _WORD_BITS)


def _names(target: str, path: str) -> bool:
    if not target.startswith("re:"):
        return target == path
    try:
        return re.match(target.removeprefix("re:"), path) is not None
    except re.error as error:
        raise InputError(
            f"The quantization_config has the bad pattern {target!r}: {error}. Correct it."
        ) from None
