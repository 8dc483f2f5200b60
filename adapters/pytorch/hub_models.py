"""Builds a Hugging Face model on the meta device, with inputs for its usual task.

Only the configuration is read: no weights, and never code from the hub.
"""

import inspect
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from meshplan.adapters.pytorch.settings import Settings
from meshplan.schemas.document import decode_json, suggestion
from meshplan.schemas.errors import InputError, MissingExtraError

_DEFAULT_IMAGE_SIZE = 224
_TASKS = {
    "SEQ_TO_SEQ_CAUSAL_LM": "AutoModelForSeq2SeqLM",
    "MASKED_LM": "AutoModelForMaskedLM",
    "CAUSAL_LM": "AutoModelForCausalLM",
    "IMAGE_CLASSIFICATION": "AutoModelForImageClassification",
}
"""The first that suits a configuration is its task."""


def build_hub_model(
    name: str, batch: int, seq: int | None, settings: Settings
) -> tuple[nn.Module, dict[str, Tensor]]:
    try:
        import transformers
    except ModuleNotFoundError:
        raise MissingExtraError("hf: needs transformers. Run: pip install transformers") from None
    config = _configuration(transformers, name)
    task = _task(transformers, config)
    dtype = torch.bfloat16 if settings.precision == "bf16" else torch.float32
    try:
        with torch.device("meta"):
            builder = getattr(transformers, _TASKS[task])
            model = builder.from_config(config, dtype=dtype, trust_remote_code=False)
    except Exception as error:
        raise InputError(f"Cannot build {name}: {error}. Correct its configuration.") from error
    model.train(settings.mode == "train")
    if task == "IMAGE_CLASSIFICATION":
        inputs, labels = _images(config, batch), _integers(batch)
    else:
        labels = _integers(batch, _checked_length(model, name, seq))
        inputs = {"input_ids": torch.empty_like(labels)}
    if settings.mode == "train":
        inputs["labels"] = labels
    elif task == "SEQ_TO_SEQ_CAUSAL_LM":
        inputs["decoder_input_ids"] = labels
    return model, inputs


def _configuration(transformers: Any, name: str) -> Any:
    path = Path(name)
    if path.is_dir():
        path /= "config.json"
    if not path.is_file():
        if path.suffix == ".json":
            raise InputError(f"There is no file {path}. Give a config.json or a model's hub name.")
        try:
            return transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
        except Exception as error:
            raise InputError(
                f"Cannot get the configuration of {name!r}: {str(error).splitlines()[0]} "
                "Check the name and your access, or give the path of its config.json."
            ) from error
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


def _task(transformers: Any, config: Any) -> str:
    models = {task: getattr(transformers, f"MODEL_FOR_{task}_MAPPING") for task in _TASKS}
    suitable = [task for task in _TASKS if type(config) in models[task]]
    if not suitable:
        raise InputError(
            f"A {config.model_type} model is neither a language model nor an image classifier. "
            "Build it and its inputs in a function, and capture that with py:MODULE:FACTORY."
        )
    stated = config.architectures or ()
    named = [t for t in suitable if getattr(models[t][type(config)], "__name__", "") in stated]
    return (named or suitable)[0]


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


def _integers(*shape: int) -> Tensor:
    return torch.empty(shape, dtype=torch.int64, device="meta")
