"""A configuration's `quantization_config`, against the bits per weight that each format defines."""

import json

import pytest

import meshplan
from meshplan.adapters.pytorch import capture_source, sources
from meshplan.adapters.pytorch.settings import CaptureSettings

WIDTH, INNER, WORDS, EXPERTS = 256, 512, 300, 4
ATTENTION, MLP = 4 * WIDTH**2, 3 * WIDTH * INNER
UNPACKED = 2 * WORDS * WIDTH + 3 * WIDTH
COLUMNS, ROWS = 6 * WIDTH + INNER, 5 * WIDTH + 2 * INNER
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 128}


def source(tmp_path, quantization, kind="llama"):
    config = {
        "model_type": kind,
        "vocab_size": WORDS,
        "hidden_size": WIDTH,
        "intermediate_size": INNER,
        "num_attention_heads": 4,
        "num_key_value_heads": 4,
        "num_hidden_layers": 1,
    }
    config |= {"num_local_experts": EXPERTS} if kind == "mixtral" else {}
    config |= {} if quantization is None else {"quantization_config": quantization}
    (path := tmp_path / "config.json").write_text(json.dumps(config))
    return f"hf:{path}"


def held_bytes(name):
    settings = CaptureSettings("cuda", "infer", precision="bf16-mixed")
    model = sources.load(name, 1, 8, settings).model
    return sum(tensor.nbytes for tensor in model.state_dict().values())


def compressed(layout, **weights):
    group = {"targets": ["Linear"], "weights": weights}
    groups = {"config_groups": {"group_0": group}, "ignore": ["re:.*head"]}
    return {"quant_method": "compressed-tensors", "format": layout, **groups}


@pytest.mark.parametrize(
    ("quantization", "bits", "further_bytes"),
    [
        (GPTQ, 4 + (16 + 4) / 128, 4 * COLUMNS),
        (GPTQ | {"bits": 8, "group_size": -1}, 8, 4 * COLUMNS + 3 * ROWS),
        ({"quant_method": "awq", "bits": 4, "group_size": 64}, 4 + (16 + 4) / 64, 0),
        ({"quant_method": "fp8", "weight_block_size": [128, 128]}, 8 + 32 / 128**2, 0),
        ({"quant_method": "fbgemm_fp8"}, 8, 4 * ROWS),
        ({"load_in_8bit": True}, 8, 4 * ROWS),
        ({"quant_method": "bitsandbytes", "load_in_4bit": True}, 4 + 32 / 64, 7 * 64),
        (compressed("pack-quantized", num_bits=4, strategy="group", group_size=32), 4.5, 0),
        (compressed("float-quantized", type="float", strategy="channel"), 8, 2 * ROWS),
        (compressed("nvfp4-pack-quantized", num_bits=4, type="float", group_size=16), 4.5, 7 * 4),
    ],
)
def test_linear_layers_are_sized_as_stored(tmp_path, quantization, bits, further_bytes):
    expected = 2 * UNPACKED + (ATTENTION + MLP) * bits / 8 + further_bytes
    assert held_bytes(source(tmp_path, quantization)) == expected


@pytest.mark.parametrize(
    ("quantization", "bits"),
    [
        ({"quant_method": "mxfp4"}, 4 + 8 / 32),
        ({"quant_method": "awq", "modules_to_not_convert": ["gate", "self_attn"]}, 4 + 20 / 128),
    ],
)
def test_experts_are_sized_as_stored(tmp_path, quantization, bits):
    expected = 2 * (UNPACKED + ATTENTION + EXPERTS * WIDTH) + EXPERTS * MLP * bits / 8
    name = source(tmp_path, quantization, "mixtral")
    assert held_bytes(name) == expected
    graph = capture_source(name, batch=2, seq=8, lora=2)
    frozen = (t for t in graph.tensors if t.role == "parameter" and "lora" not in t.name)
    assert sum(tensor.size_bytes for tensor in frozen) == expected


def test_packed_weights_are_frozen_and_dequantised_in_each_pass(tmp_path):
    with pytest.warns(UserWarning, match="gptq weights of this configuration are frozen"):
        graph = capture_source(source(tmp_path, GPTQ), batch=2, seq=8)
    assert sum(t.elements for t in graph.tensors if t.role == "gradient") == UNPACKED
    assert graph.capture.parameters == UNPACKED + ATTENTION + MLP
    for phase in ("forward", "backward"):
        made = [op for op in graph.ops if (op.kind, op.phase) == ("meshplan.dequantize", phase)]
        sizes = [graph.tensor_by_name[op.outputs[0]].size_bytes for op in made]
        assert sum(sizes) == 2 * (ATTENTION + MLP)


@pytest.mark.parametrize(
    ("quantization", "flags", "message"),
    [
        ({"quant_method": "aqlm"}, {}, "'aqlm', which meshplan cannot size"),
        (GPTQ | {"bits": 5}, {}, "for its bits"),
        (GPTQ | {"group_size": 0}, {}, "for its group_size"),
        (GPTQ | {"dynamic": {"-:.*mlp": {}}}, {}, "for its dynamic"),
        (compressed("marlin-24"), {}, "for its format"),
        (compressed("int-quantized") | {"ignore": ["re:("]}, {"lora": 2}, "bad pattern"),
        (GPTQ, {"lora": 2, "quantize": "nf4"}, "stored as gptq already"),
        (None, {"quantize": "nf4"}, "Add --lora RANK"),
        (None, {"lora": 0}, "Give a rank from 1"),
        (None, {"lora": 2, "quantize": "nf3"}, "Choose from nf4, int8"),
    ],
)
def test_what_cannot_be_sized_is_refused_with_the_cause(tmp_path, quantization, flags, message):
    with pytest.raises(meshplan.InputError, match=message):
        capture_source(source(tmp_path, quantization), seq=8, **flags)


def test_a_factory_takes_no_adapters():
    with pytest.raises(meshplan.InputError, match="are for hf: sources"):
        capture_source("py:models:small", lora=4)
