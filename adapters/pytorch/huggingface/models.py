"""Builds a Hugging Face model on the meta device, with inputs for the head that it names.

Only the configuration is read: no weights, and never code from the hub.
"""

import inspect
import os
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from meshplan.adapters.models import bundled, short_name
from meshplan.adapters.pytorch.huggingface import finetuning
from meshplan.adapters.pytorch.huggingface.heads import Head, head_of, integers
from meshplan.adapters.pytorch.settings import CaptureSettings
from meshplan.schemas.document import decode_json, suggestion
from meshplan.schemas.errors import InputError, MissingExtraError

_DEFAULT_IMAGE_SIZE = 224
_CHOICES = 4
"""Of a multiple-choice question. No configuration says how many there are."""


def build_hub_model(
    name: str,
    batch: int,
    seq: int | None,
    settings: CaptureSettings,
    lora: int | None = None,
    quantize: str | None = None,
) -> tuple[nn.Module, dict[str, Tensor]]:
    transformers = _library()
    config = _configuration(transformers, name)
    head = head_of(transformers, config)
    storage = finetuning.storage_of(config, lora, quantize, settings)
    is_frozen = lora is not None or (storage is not None and settings.mode == "infer")
    dtype = finetuning.frozen_dtype(settings) if is_frozen else settings.resting_dtype
    try:
        with torch.device("meta"):
            builder = getattr(transformers, head.builder)
            model = builder.from_config(
                config, dtype=dtype or torch.float32, trust_remote_code=False
            )
    except Exception as error:
        raise InputError(f"Cannot build {name}: {error}. Correct its configuration.") from error
    if model.main_input_name == "pixel_values" and not head.reads_text:
        inputs = _images(config, batch)
    else:
        choices = (_CHOICES,) * head.has_choices
        inputs = {"input_ids": integers(batch, *choices, _checked_length(model, name, seq))}
        _ensure_padding_token(model, head)
    example = next(iter(inputs.values()))
    targets = head.targets(model, example) if settings.mode == "train" else {}
    if config.is_encoder_decoder and head.needs_decoder_inputs and not targets:
        inputs["decoder_input_ids"] = torch.empty_like(example)
    if is_frozen:
        model.requires_grad_(False)
    model = finetuning.prepared(model, head.builder, lora, storage, settings)
    return model.train(settings.mode == "train"), inputs | targets


def _ensure_padding_token(model: Any, head: Head) -> None:
    """A decoder that classifies finds each row's end by that token. Any one costs the same."""
    config = model.config.get_text_config()
    if head.finds_last_token and getattr(config, "pad_token_id", None) is None:
        model.config.pad_token_id = config.pad_token_id = 0


def longest_length(name: str) -> int | None:
    """The most tokens that a model's configuration allows in a row, if it names a limit."""
    config = _configuration(_library(), name).get_text_config()
    limit = getattr(config, "max_position_embeddings", None)
    return limit if isinstance(limit, int) and limit > 0 else None


def _library() -> Any:
    try:
        import transformers
    except ModuleNotFoundError:
        raise MissingExtraError("hf: needs transformers. Run: pip install transformers") from None
    return transformers


def _why_not_fetched(name: str, error: Exception) -> str:
    from huggingface_hub.errors import GatedRepoError, RepositoryNotFoundError

    cause, first_line = error.__cause__ or error, str(error).partition("\n")[0]
    if isinstance(cause, GatedRepoError):
        reason = "It is gated. Accept its terms on the hub, and run `hf auth login`."
    elif isinstance(cause, RepositoryNotFoundError):
        reason = "The hub has no such model. If it is private, run `hf auth login`."
    elif "couldn't connect" in first_line:
        reason = "The hub cannot be reached, or HF_HUB_OFFLINE is set."
    else:
        reason = first_line
    nearest = suggestion(name.rpartition("/")[2].lower(), bundled())
    return (
        f"Cannot get the configuration of {name!r}. {reason} You can also give the path of its "
        f"config.json, or a model that needs no hub: {', '.join(bundled())}.{nearest}"
    )


def _configuration(transformers: Any, name: str) -> Any:
    path = Path(name)
    if not os.path.exists(path) and (short := short_name(name)):
        path = bundled()[short]
    if path.is_dir():
        path /= "config.json"
    if not path.is_file():
        if path.suffix == ".json":
            raise InputError(f"There is no file {path}. Give a config.json or a model's hub name.")
        try:
            return transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
        except Exception as error:
            raise InputError(_why_not_fetched(name, error)) from error
    content = decode_json(path.read_bytes())
    kind = content.get("model_type") if isinstance(content, dict) else None
    known = list(transformers.CONFIG_MAPPING.keys())
    if kind not in known:
        raise InputError(
            f"{path} has the model_type {kind!r}, which transformers does not know."
            + (suggestion(str(kind), known) or " Set it to one such as 'llama'.")
        )
    try:
        return transformers.CONFIG_MAPPING[kind].from_dict(content)
    except Exception as error:
        raise InputError(f"{path} is no valid {kind} configuration: {error}") from error


def _checked_length(model: Any, name: str, seq: int | None) -> int:
    if "input_ids" not in inspect.signature(model.forward).parameters:
        raise InputError(f"{name} does not read tokens. Capture it with py:MODULE:FACTORY.")
    if seq is None:
        raise InputError(f"{name} is a language model. Give its sequence length with --seq.")
    limit = getattr(model.config, "max_position_embeddings", None)
    has_table = any(
        isinstance(module, nn.Embedding) and ("position" in path or path.endswith("wpe"))
        for path, module in model.named_modules()
    )
    if has_table and limit and seq > limit:
        raise InputError(f"{name} has only {limit} positions. Give --seq {limit} or less.")
    return seq


def _images(config: Any, batch: int) -> dict[str, Tensor]:
    size = getattr(config, "image_size", _DEFAULT_IMAGE_SIZE)
    sides = (size, size) if isinstance(size, int) else tuple(size)
    channels = getattr(config, "num_channels", 3)
    return {"pixel_values": torch.empty(batch, channels, *sides, device="meta")}
