"""Turns a model on the meta device into what peft and a quantised checkpoint would make of it."""

import importlib
import logging
import warnings
from collections.abc import Iterator
from contextlib import ExitStack
from types import MethodType
from typing import Any, get_args

import torch
from torch import Tensor, nn

from meshplan.adapters.pytorch import internals
from meshplan.adapters.pytorch.huggingface.formats import BitsAndBytes, Format, read_format
from meshplan.adapters.pytorch.quantized.products import FOUR_BIT, Packing
from meshplan.adapters.pytorch.quantized.stand_ins import (
    BLOCK,
    PackedExperts,
    PackedLinear,
    blank,
    pack_experts,
)
from meshplan.adapters.pytorch.settings import CaptureSettings
from meshplan.schemas.errors import InputError, MissingExtraError
from meshplan.schemas.graph import Quantization

_LARGEST_RANK = 2**16
_EXPERT_MATRICES = ("gate_up_proj", "up_proj", "down_proj")
_TASKS = {
    "AutoModelForCausalLM": "CAUSAL_LM",
    "AutoModelForSeq2SeqLM": "SEQ_2_SEQ_LM",
    "AutoModelForSequenceClassification": "SEQ_CLS",
    "AutoModelForTokenClassification": "TOKEN_CLS",
    "AutoModelForQuestionAnswering": "QUESTION_ANS",
}
"""peft's name for each head. Given it, peft also trains a copy of a head that is new."""


def check_choices(lora: object, quantize: object) -> None:
    if lora is not None and not (type(lora) is int and 1 <= lora <= _LARGEST_RANK):
        raise InputError(f"--lora is {lora!r}. Give a rank from 1 to {_LARGEST_RANK}, such as 16.")
    if quantize not in (None, *get_args(Quantization)):
        known = ", ".join(get_args(Quantization))
        raise InputError(f"Unknown quantize {quantize!r}. Choose from {known}.")


def storage_of(
    config: Any, lora: int | None, quantize: str | None, settings: CaptureSettings
) -> Format | None:
    """How the weights are stored: as the configuration says, or else as was asked."""
    holders = (config, config.get_text_config())
    stated = next(filter(None, (getattr(c, "quantization_config", None) for c in holders)), None)
    is_all_trained = lora is None and settings.mode == "train"
    if stated is not None:
        storage = read_format(stated.to_dict() if hasattr(stated, "to_dict") else stated)
        if quantize not in (None, storage.scheme):
            raise InputError(
                f"The configuration's weights are stored as {storage.scheme} already. Drop "
                f"--quantize {quantize}, or take the unquantised model's configuration."
            )
        if is_all_trained:
            warnings.warn(
                f"The {storage.scheme} weights of this configuration are frozen, so only its other "
                "parameters train. Add --lora RANK to fine-tune it, or remove its "
                "quantization_config to train all of it.",
                stacklevel=2,
            )
        return storage
    if quantize is None:
        return None
    if is_all_trained:
        raise InputError(
            f"Weights in {quantize} cannot be trained. Add --lora RANK to train adapters beside "
            "them, as in --lora 16."
        )
    as_in_qlora = {
        "load_in_4bit": quantize == "nf4",
        "bnb_4bit_quant_type": "nf4",
        "bnb_4bit_use_double_quant": True,
        "bnb_4bit_compute_dtype": str(frozen_dtype(settings)).removeprefix("torch."),
    }
    return BitsAndBytes.model_validate(as_in_qlora)


def frozen_dtype(settings: CaptureSettings) -> torch.dtype:
    """Nothing is added to a frozen weight, so it rests in the dtype in which it is read."""
    return settings.computing_dtype or torch.float32


def prepared(
    model: Any, builder: str, lora: int | None, storage: Format | None, settings: CaptureSettings
) -> nn.Module:
    """With adapters of rank `lora` on all linear layers, and the base's weights in `storage`."""
    layers = dict(_packed_layers(model, storage, settings)) if storage else {}
    experts = _pack_experts(model, storage, frozen_dtype(settings)) if storage else 0
    if storage and not (layers or experts):
        warnings.warn(f"No layer of this model is stored as {storage.scheme}.", stacklevel=2)
    if lora is not None:
        model = _adapted(model, _TASKS.get(builder), lora, settings, spares_experts=experts > 0)
    for parent in list(model.modules()):
        for name, child in list(parent.named_children()):
            if (packed := layers.get(child)) is not None:
                parent.add_module(name, packed)
                if name == "base_layer":
                    parent.forward = MethodType(_adapted_forward, parent)
    return model  # type: ignore[no-any-return]


def _is_linear(module: nn.Module) -> bool:
    from transformers.pytorch_utils import Conv1D

    return type(module) is nn.Linear or isinstance(module, Conv1D)


def _packed_layers(
    model: Any, storage: Format, settings: CaptureSettings
) -> Iterator[tuple[nn.Module, PackedLinear]]:
    from transformers.quantizers.base import HfQuantizer, get_keys_to_not_convert
    from transformers.quantizers.quantizers_utils import should_convert_module

    spared = get_keys_to_not_convert(model)
    if isinstance(storage, BitsAndBytes):  # Here a list of layers to skip replaces the usual one.
        in_float32 = list(getattr(model, "_keep_in_fp32_modules", None) or ())
        skipped = None if storage.skipped is None else list(storage.skipped)
        spared = HfQuantizer.get_modules_to_not_convert(model, skipped, in_float32)
    embeddings = {id(own.weight) for own in model.modules() if isinstance(own, nn.Embedding)}
    for path, layer in model.named_modules():
        if not (storage.packs_linear and _is_linear(layer)) or id(layer.weight) in embeddings:
            continue
        shape = tuple(layer.weight.shape)[:: 1 if isinstance(layer, nn.Linear) else -1]
        if storage.skips(path, not should_convert_module(path, spared)):
            continue
        if (parts := storage.parts(path, *shape)) is None:
            continue
        packing, computing = Packing(storage.scheme, shape), None
        if isinstance(storage, BitsAndBytes) and storage.load_in_4bit:
            packing = packing._replace(block=BLOCK, dtype=frozen_dtype(settings))
            computing = getattr(torch, storage.bnb_4bit_compute_dtype or "float32")
        elif isinstance(storage, BitsAndBytes):
            in_floats = settings.target == "cpu" and settings.mode == "train"
            packing = packing._replace(threshold=None if in_floats else storage.llm_int8_threshold)
        if layer.bias is not None:
            layer.bias.requires_grad_(False)
        yield layer, PackedLinear(parts, packing, layer.bias, computing)


def _pack_experts(model: nn.Module, storage: Format, dtype: torch.dtype) -> int:
    """transformers holds a layer's experts in one parameter, and a checkpoint holds each apart."""
    count = unpacked = 0
    for path, module in list(model.named_modules()):
        packed = {}
        for name, matrices in module.named_parameters(recurse=False):
            if name not in _EXPERT_MATRICES or matrices.dim() != 3:
                continue
            experts, *sides = matrices.shape
            rows, columns = sides[:: -1 if getattr(module, "is_transposed", False) else 1]
            first = f"{path}.0.{name.removeprefix('gate_')}"
            if not storage.packs_experts:
                unpacked += matrices.numel()
            elif not storage.skips(first, False) and (one := storage.parts(first, rows, columns)):
                parts = {key: blank(own.dtype, experts, *own.shape) for key, own in one.items()}
                packing = Packing(storage.scheme, tuple(matrices.shape), dtype=dtype)
                packed[name] = PackedExperts(parts, packing)
        if packed:
            pack_experts(module, packed)
        count += len(packed)
    if unpacked:
        warnings.warn(
            f"bitsandbytes quantises only linear layers, so the experts' {unpacked:,} parameters "
            f"stay in {str(dtype).removeprefix('torch.')}. A checkpoint in GPTQ, AWQ, FP8 or MXFP4 "
            "packs them too.",
            stacklevel=2,
        )
    return count


def _adapted(
    model: Any, task: str | None, rank: int, settings: CaptureSettings, spares_experts: bool
) -> Any:
    peft = _peft()
    targets: str | list[str] = "all-linear"
    if spares_experts:  # peft adapts experts by adding to their weights, which are packed here
        head = model.get_output_embeddings()
        targets = [path for path, m in model.named_modules() if _is_linear(m) and m is not head]
    config = peft.LoraConfig(r=rank, lora_alpha=2 * rank, target_modules=targets, task_type=task)
    try:
        with torch.device("meta"), warnings.catch_warnings(action="ignore"):
            adapted = peft.get_peft_model(model, config)
    except Exception as error:
        raise InputError(
            f"peft cannot adapt this model: {error} Adapt it in a function of your own, and "
            "capture that with py:MODULE:FACTORY."
        ) from error
    for parameter in adapted.parameters():
        if parameter.requires_grad:
            parameter.data = parameter.data.to(settings.resting_dtype or torch.float32)
    return adapted


def _peft() -> Any:
    """It imports bitsandbytes if that is installed, which may try to download a kernel."""
    from huggingface_hub import constants

    with ExitStack() as stack:
        stack.enter_context(internals.replaced(constants, "HF_HUB_OFFLINE", True))
        stack.callback(logging.disable, logging.root.manager.disable)
        logging.disable(logging.WARNING)
        try:
            peft = importlib.import_module("peft")
        except ModuleNotFoundError:
            raise MissingExtraError("--lora needs peft. Run: pip install peft") from None
        if peft.import_utils.is_bnb_available():
            importlib.import_module("bitsandbytes")
    return peft


def _adapted_forward(layer: Any, x: Tensor) -> Tensor:
    """As peft's layers around those of bitsandbytes, of which the 4-bit one copies its result."""
    result: Tensor = layer.base_layer(x)
    if layer.base_layer.packing.scheme in FOUR_BIT:
        result = result.clone()
    (name,) = layer.active_adapters
    down, up = layer.lora_A[name], layer.lora_B[name]
    update: Tensor = up(down(x.to(down.weight.dtype))) * layer.scaling[name]
    return result + update.to(result.dtype)
