"""Which head a Hugging Face configuration names, and the targets with which it trains."""

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from meshplan.schemas.document import suggestion
from meshplan.schemas.errors import InputError

Targets = dict[str, Tensor]
_OWN_CODE = "Build it and its inputs in a function, and capture that with py:MODULE:FACTORY."
_LANGUAGE_MODEL_ENDINGS = ("CausalLM", "LMHeadModel")
"""Old checkpoints name classes that are gone, such as T5WithLMHeadModel and LLaMAForCausalLM."""


class Head(NamedTuple):
    """`mapping` and `builder` are names in transformers. `targets` takes model and input."""

    mapping: str
    builder: str
    targets: Callable[[Any, Tensor], Targets]
    reads_text: bool = True
    has_choices: bool = False
    finds_last_token: bool = False
    needs_decoder_inputs: bool = False


def integers(*shape: int) -> Tensor:
    return torch.empty(shape, dtype=torch.int64, device="meta")


def _per_token(model: Any, tokens: Tensor) -> Targets:
    return {"labels": integers(*tokens.shape)}


def _per_row(model: Any, example: Tensor) -> Targets:
    return {"labels": integers(len(example))}


def _per_pixel(model: Any, images: Tensor) -> Targets:
    return {"labels": integers(len(images), *images.shape[2:])}


def _classes(model: Any, example: Tensor) -> Targets:
    """A class per row; or a number per label, for regression and for several labels at once."""
    count, problem = model.config.num_labels, getattr(model.config, "problem_type", None)
    if problem == "single_label_classification" or (problem is None and count > 1):
        return _per_row(model, example)
    return {"labels": torch.empty(len(example), count, device="meta")}


def _span(model: Any, tokens: Tensor) -> Targets:
    return {name: integers(len(tokens)) for name in ("start_positions", "end_positions")}


def _pretraining(model: Any, example: Tensor) -> Targets:
    """Masked tokens and the order of two sentences, as far as the model takes them."""
    known = inspect.signature(model.forward).parameters
    targets = {n: integers(len(example)) for n in ("next_sentence_label", "sentence_order_label")}
    targets |= {} if example.is_floating_point() else _per_token(model, example)
    return {name: target for name, target in targets.items() if name in known}


def _head(
    task: str, builder: str, targets: Callable[[Any, Tensor], Targets], **traits: bool
) -> Head:
    return Head(f"MODEL_FOR_{task}_MAPPING", f"AutoModelFor{builder}", targets, **traits)


_SEQ_TO_SEQ = _head("SEQ_TO_SEQ_CAUSAL_LM", "Seq2SeqLM", _per_token, needs_decoder_inputs=True)
_MASKED = _head("MASKED_LM", "MaskedLM", _per_token)
_CAUSAL = _head("CAUSAL_LM", "CausalLM", _per_token)
_IMAGE = _head("IMAGE_CLASSIFICATION", "ImageClassification", _classes, reads_text=False)
_USUAL = (_SEQ_TO_SEQ, _MASKED, _CAUSAL, _IMAGE)
"""Without `architectures`, the first that suits a configuration is its head."""
_HEADS = (
    *_USUAL,
    _head("SEQUENCE_CLASSIFICATION", "SequenceClassification", _classes, finds_last_token=True),
    _head("TOKEN_CLASSIFICATION", "TokenClassification", _per_token),
    _head("QUESTION_ANSWERING", "QuestionAnswering", _span),
    _head("MULTIPLE_CHOICE", "MultipleChoice", _per_row, has_choices=True),
    _head("NEXT_SENTENCE_PREDICTION", "NextSentencePrediction", _per_row),
    _head("IMAGE_TEXT_TO_TEXT", "ImageTextToText", _per_token),
    _head("SEMANTIC_SEGMENTATION", "SemanticSegmentation", _per_pixel, reads_text=False),
    _head("PRETRAINING", "PreTraining", _pretraining, reads_text=False),
    Head("MODEL_MAPPING", "AutoModel", lambda *_: {}, reads_text=False, needs_decoder_inputs=True),
)


def head_of(transformers: Any, config: Any) -> Head:
    """Raises `InputError` rather than size another head than the one that is named."""
    classes = {head: _class_names(transformers, head, config) for head in _HEADS}
    stated = config.architectures or ()
    if named := [head for name in stated for head in _HEADS if name in classes[head]]:
        return named[0]
    if stated and not stated[0].endswith(_LANGUAGE_MODEL_ENDINGS):
        known = {name for names in classes.values() for name in names}
        nearest = "" if hasattr(transformers, stated[0]) else suggestion(stated[0], known)
        raise InputError(
            f"The configuration names the architecture {stated[0]!r}, for which meshplan knows no "
            f"inputs.{nearest} {_OWN_CODE}"
        )
    usual = (_SEQ_TO_SEQ, _CAUSAL, _MASKED) if stated else _USUAL
    if suitable := [head for head in usual if classes[head]]:
        return suitable[0]
    raise InputError(
        f"A {config.model_type} model is neither a language model nor an image classifier. "
        + _OWN_CODE
    )


def _class_names(transformers: Any, head: Head, config: Any) -> list[str]:
    found = getattr(transformers, head.mapping).get(type(config), ())
    return [each.__name__ for each in (found if isinstance(found, tuple | list) else [found])]
