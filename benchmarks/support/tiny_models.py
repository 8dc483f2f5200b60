"""A tiny model and its batches, from a transformers architecture's default configuration.

The rules go by the names of fields and arguments, never by the architecture. They change sizes
and token numbers only, so dropout, layer drop and augmentation stay as they come.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from enum import Enum
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers import AutoConfig, PreTrainedConfig, PreTrainedModel
from transformers.models.auto import modeling_auto

Batch = dict[str, Tensor]

WIDTH, HEADS, VOCABULARY, IMAGE_SIZE = 32, 2, 128, 64
LAYERS, MOST_LAYER_KINDS = 2, 4
MOST_STAGES = 8
"""A longer list with an item for each layer cannot be that long by chance."""
MOST_PARAMETERS = 3_000_000
FIRST_WORD = 16
"""Special tokens lie below it, and the words of a batch from it on."""
TOKENS, FRAMES, SAMPLES, TRANSCRIPT_TOKENS = 48, 192, 15_360, 12

_LAYER_COUNT = re.compile(r"(^|_)(n|num)_(\w+_)?(layers?|blocks)$|(en|de)coder_layers$")
_LAYER_INDICES = re.compile(r"_layers$|_idxs$|layer_ids$|layers?_indices$")
_STAGE_DEPTHS = re.compile(r"^depths?$|_repeats$|^block_sizes$|^stage_num|^n_attn_blocks$")
_CAPS = {  # The first pattern that is found in a field's name gives its largest value.
    r"^num_feat_extract_layers$|^num_channels$|multiple|kernel|stride": None,
    r"vocab_size": VOCABULARY,
    r"_per_tok$|^moe_(top)?k$|^(moe_)?top_k$": 2,
    r"^(n|num|topk)_group$|^first_k_dense|^num_dense_layers$|_layer_offset$": 1,
    r"experts$|expert_num$": 4,
    r"^mamba_(n|num)_heads$": 2 * HEADS,  # A state-space layer is twice as wide as the model.
    r"heads?$(?<!d_head)(?<!dim_head)|_groups$": HEADS,
    r"^qk_head_dim$": 2 * WIDTH // HEADS,  # The parts with and without rotation.
    r"^rotary_dim$": WIDTH // HEADS // 2,
    r"^window_size$": 2,  # It must fit the last stage of an image.
    r"head_?(dim|size)$|(^|_)(d|dim)_(head|kv)$|^kv_channels$|^key_dim$": WIDTH // HEADS,
    r"state_size$|d_state$|_rank$|lowrank$|^groups_width$|^patch_size$": 8,
    r"^sliding_window(_size)?$|^attention_window|^local_(attention|radius)$|chunk_size$": 16,
    r"^(num_conv_pos_embeddings|index_topk)$": 16,
    r"_layer_period$|_every_n_layers$|_layer_interval$|^num_self_attends": LAYERS,
    r"^layer_group_size$|^num_layers_per_stack$": LAYERS,
    r"^image_size$": IMAGE_SIZE,
    r"^max_source_positions$": FRAMES // 2,
    r"^max_\w*position_embeddings$|^n_positions$|^max_seq_len$": 512,
    r"intermediate_size|ffn_(dim|hidden_size)$|^(d_?ff|dim_ff|d_inner|mlp_dim|hidden_dim)$": 64,
    r"^feed_forward_size$|^mamba_d_ssm$": 64,
    r"hidden_size|^(d_model|n_embd|dim|d_latents|lru_width)$|emb(ed|edding)?_(dims?|size)$": WIDTH,
    r"(proj|projection|output|conv|codevector)_(dim|size)$|_channels$|bottleneck_size$": WIDTH,
    r"^(depth_multiplier|width_coefficient|depth_coefficient)$": 0.25,
}
_REQUIRED = {  # Some defaults leave these to a checkpoint.
    "vocab_size": VOCABULARY,
    "pad_token_id": 0,
    "decoder_start_token_id": 0,
    "num_key_value_heads": HEADS,
    "head_dim": WIDTH // HEADS,
    "n_routed_experts": 4,
    "n_shared_experts": 1,
    "num_experts_per_tok": 2,
}


class Task(Enum):
    """The value is the modality, the auto class and its mapping."""

    CTC = "audio", "CTC", "CTC"
    AUDIO_CLASSES = "audio", "AudioClassification", "AUDIO_CLASSIFICATION"
    SPEECH_TO_TEXT = "audio", "SpeechSeq2Seq", "SPEECH_SEQ_2_SEQ"
    IMAGE_CLASSES = "vision", "ImageClassification", "IMAGE_CLASSIFICATION"
    CAUSAL_LM = "text", "CausalLM", "CAUSAL_LM"
    MASKED_LM = "text", "MaskedLM", "MASKED_LM"
    SEQ2SEQ = "text", "Seq2SeqLM", "SEQ_TO_SEQ_CAUSAL_LM"

    def __init__(self, modality: str, head: str, mapping: str) -> None:
        self.modality = modality
        self.auto_class = getattr(transformers, f"AutoModelFor{head}")
        self.model_types = sorted(getattr(modeling_auto, f"MODEL_FOR_{mapping}_MAPPING_NAMES"))


@dataclass(frozen=True)
class Architecture:
    name: str
    task: Task


def tiny_model(architecture: Architecture) -> PreTrainedModel:
    """In training mode, with random weights."""
    config = _shrunk(AutoConfig.for_model(architecture.name))
    config.architectures = config.architectures or []  # Read where a type has several classes.
    with torch.device("meta"):  # A size that the rules missed must not fill the machine.
        count = architecture.task.auto_class.from_config(config).num_parameters()
    if count > MOST_PARAMETERS:
        raise ValueError(f"it still has {count:,} parameters")
    return architecture.task.auto_class.from_config(config, dtype=torch.float32).train()


def candidate_batches(model: PreTrainedModel, task: Task, rows: int) -> Iterator[list[Batch]]:
    """Three batches for each form that the input may have, since no configuration states it.

    The third is shorter, unless that form has a fixed length.
    """
    for form in _FORMS[task.modality]:
        for last_share in (5 / 6, 1):
            torch.manual_seed(0)
            yield [
                form(model, rows, share) | _labels(model, task, rows, share)
                for share in (1, 1, last_share)
            ]


def _shrunk(config: PreTrainedConfig) -> PreTrainedConfig:
    """A new configuration from the changed fields alone, so that it derives the others again."""
    fields = {name: value for name, value in vars(config).items() if not name.startswith("_")}
    changes = {name: _shrunk_field(name, value) for name, value in fields.items()}
    changes |= _fewer_layers(fields, changes)
    for name, value in fields.items():
        heads = fields.get(name.replace("key_value", "attention"))
        if "key_value_heads" in name and type(value) is type(heads) is int and value < heads:
            changes[name] = 1  # Grouped queries stay grouped.
    if "expand" in fields and "num_heads" in fields:
        changes["num_heads"] = HEADS * fields["expand"]
    changes |= {name: own for name, own in _REQUIRED.items() if fields.get(name, own) is None}
    if config.is_encoder_decoder and "decoder_start_token_id" not in fields:
        changes["decoder_start_token_id"] = _REQUIRED["decoder_start_token_id"]
    return type(config)(
        **{
            name: value
            for name, value in changes.items()
            if isinstance(value, PreTrainedConfig) or value != fields.get(name)
        }
    )


def _shrunk_field(name: str, value: Any) -> Any:
    if isinstance(value, PreTrainedConfig):
        return _shrunk(value)
    if isinstance(value, list | tuple):
        if _STAGE_DEPTHS.search(name):
            return type(value)(min(depth, 1 if at else LAYERS) for at, depth in enumerate(value))
        return type(value)(_shrunk_field(name, item) for item in value)
    if type(value) not in (int, float):
        return value
    if re.search(r"token_(id|index)$", name):
        return value if value < FIRST_WORD else 3 + value % (FIRST_WORD - 3)
    for pattern, cap in _CAPS.items():
        if re.search(pattern, name):
            return value if cap is None else min(value, type(value)(cap))
    return min(value, LAYERS) if _LAYER_COUNT.search(name) or name == "depth" else value


def _fewer_layers(fields: dict[str, Any], shrunk: dict[str, Any]) -> dict[str, Any]:
    """Keeps the first layer of each kind, where the configuration lists its layers."""
    counts = [name for name in ("num_hidden_layers", "num_layers") if type(fields.get(name)) is int]
    lists = {name: value for name, value in shrunk.items() if isinstance(value, list | tuple)}
    indices = {
        name: value
        for name, value in lists.items()
        if _LAYER_INDICES.search(name) and all(type(item) is int for item in value)
    }
    listed = (len(value) for name, value in lists.items() if re.search("layers?_.*type", name))
    count = fields[counts[0]] if counts else next(listed, 0)
    per_layer = {
        name: value
        for name, value in lists.items()
        if len(value) == count and name not in indices
        if count > MOST_STAGES or re.search("layer|pattern|type", name)
    }
    if count <= LAYERS or not (per_layer or indices):
        return {}
    kinds = [
        [value[at] for value in per_layer.values()] + [at in value for value in indices.values()]
        for at in range(count)
    ]
    kept = [at for at, kind in enumerate(kinds) if kinds.index(kind) == at][:MOST_LAYER_KINDS]
    kept = kept if len(kept) > 1 else range(LAYERS)
    return (
        dict.fromkeys(counts, len(kept))
        | {name: type(own)(own[at] for at in kept) for name, own in per_layer.items()}
        | {name: [new for new, at in enumerate(kept) if at in own] for name, own in indices.items()}
    )


def _words(model: PreTrainedModel, rows: int, length: int) -> Tensor:
    end = min(VOCABULARY, getattr(model.config.get_text_config(), "vocab_size", VOCABULARY))
    return torch.randint(min(FIRST_WORD, end - 1), end, (rows, length))


def _padding_mask(rows: int, length: int) -> Tensor:
    """Padded on the right to the longest row, as a collator does."""
    lengths = torch.randint(length * 3 // 4, length, (rows, 1))
    lengths[0] = length
    return (torch.arange(length) < lengths).long()


def _labels(model: PreTrainedModel, task: Task, rows: int, share: float) -> Batch:
    if task in (Task.IMAGE_CLASSES, Task.AUDIO_CLASSES):
        return {"labels": torch.randint(model.config.num_labels, (rows,))}
    length = round(share * (TOKENS if task.modality == "text" else TRANSCRIPT_TOKENS))
    return {"labels": _words(model, rows, length)}


def _first_field(config: PreTrainedConfig, names: tuple[str, ...], default: int) -> int:
    """Looks in the parts of a composite configuration too."""
    parts = [config, *(own for own in vars(config).values() if isinstance(own, PreTrainedConfig))]
    found = (getattr(part, name, None) for name in names for part in parts)
    return next((value for value in found if type(value) is int), default)


def _text(model: PreTrainedModel, rows: int, share: float) -> Batch:
    length = round(TOKENS * share)
    return {"input_ids": _words(model, rows, length), "attention_mask": _padding_mask(rows, length)}


def _images(model: PreTrainedModel, rows: int, share: float) -> Batch:
    size = _first_field(model.config, ("image_size",), IMAGE_SIZE)
    channels = _first_field(model.config, ("num_channels",), 3)
    return {"pixel_values": torch.randn(rows, channels, size, size)}


def _waveforms(model: PreTrainedModel, rows: int, share: float) -> Batch:
    length = round(SAMPLES * share)
    values = torch.randn(rows, length)
    return {model.main_input_name: values, "attention_mask": _padding_mask(rows, length)}


def _frames(model: PreTrainedModel, rows: int, share: float) -> Batch:
    names = ("feature_projection_input_dim", "input_feat_per_channel", "num_mel_bins", "input_dim")
    length = round(FRAMES * share)
    values = torch.randn(rows, length, _first_field(model.config, names, 80))
    return {model.main_input_name: values, "attention_mask": _padding_mask(rows, length)}


def _frames_last(model: PreTrainedModel, rows: int, share: float) -> Batch:
    batch, name = _frames(model, rows, share), model.main_input_name
    return batch | {name: batch[name].mT.contiguous()}


_FORMS = {"text": [_text], "vision": [_images], "audio": [_waveforms, _frames, _frames_last]}
