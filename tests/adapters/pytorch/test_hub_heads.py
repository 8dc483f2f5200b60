"""An `hf:` source has the head that its `architectures` names."""

import json

import pytest

from meshplan.adapters.pytorch.api import capture_source
from meshplan.schemas.errors import InputError

SIZES = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
TEXT = SIZES | {"vocab_size": 50, "num_labels": 3}
TOKENS, ROW = ((2, 6), "int64"), ((2,), "int64")


def captured(folder, kind, architecture, **fields):
    config = {"model_type": kind, "architectures": [architecture]} | fields
    (folder / "config.json").write_text(json.dumps(config))
    return capture_source(f"hf:{folder}", batch=2, seq=6, optimizer="none")


def forms(graph, role):
    return {t.name: (t.shape, t.dtype) for t in graph.tensors if t.role == role}


@pytest.mark.parametrize(
    ("kind", "architecture", "fields", "weight", "rows", "targets"),
    [
        ("llama", "LlamaForSequenceClassification", {}, "score", 3, {"labels": ROW}),
        ("llama", "LlamaForSequenceClassification", {"num_labels": 1}, "score", 1,
         {"labels": ((2, 1), "float32")}),
        ("bert", "BertForSequenceClassification", {"problem_type": "multi_label_classification"},
         "classifier", 3, {"labels": ((2, 3), "float32")}),
        ("bert", "BertForTokenClassification", {}, "classifier", 3, {"labels": TOKENS}),
        ("bert", "BertForQuestionAnswering", {"num_labels": 2}, "qa_outputs", 2,
         {"start_positions": ROW, "end_positions": ROW}),
        ("bert", "BertForMultipleChoice", {}, "classifier", 1,
         {"input_ids": ((2, 4, 6), "int64"), "labels": ROW}),
        ("bert", "BertForPreTraining", {}, "cls.seq_relationship", 2,
         {"labels": TOKENS, "next_sentence_label": ROW}),
        ("llama", "LLaMAForCausalLM", {}, "lm_head", 50, {"labels": TOKENS}),
    ],
)  # fmt: skip
def test_the_named_head_is_trained_on_targets_that_fit_it(
    tmp_path, kind, architecture, fields, weight, rows, targets
):
    graph = captured(tmp_path, kind, architecture, **TEXT | fields)
    assert forms(graph, "input") == {"input_ids": TOKENS} | targets
    assert forms(graph, "gradient")[f"{weight}.weight.grad"][0] == (rows, 8)
    assert list(forms(graph, "output")) == ["loss"]


def test_a_model_without_a_head_is_given_none(tmp_path):
    with pytest.warns(UserWarning, match="returns no loss"):
        graph = captured(tmp_path, "llama", "LlamaModel", **TEXT)
    assert list(forms(graph, "input")) == ["input_ids"]
    assert not any("head" in name for name in forms(graph, "parameter"))


@pytest.mark.parametrize(
    ("kind", "architecture", "words"),
    [
        ("whisper", "WhisperForAudioClassification", "knows no inputs. Build it"),
        ("llama", "LlamaForSequenceClassifier", "Did you mean 'LlamaForSequenceClassification'"),
    ],
)
def test_no_other_head_stands_in_for_an_unknown_one(tmp_path, kind, architecture, words):
    with pytest.raises(InputError, match=words):
        captured(tmp_path, kind, architecture)
