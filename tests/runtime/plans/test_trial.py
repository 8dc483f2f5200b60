"""`meshplan profile --plan`. Steps really run, but a clock that is patched says how long for."""

import json
from itertools import count
from unittest.mock import patch

import pytest
import torch
from torch import nn
from typer.testing import CliRunner

import meshplan
from meshplan.adapters.pytorch import capture_source
from meshplan.cli.app import app
from meshplan.runtime.passes import Pass
from meshplan.runtime.profile import subject, trial
from meshplan.schemas.request import Options
from meshplan.simulator.resolve import resolve_request
from meshplan.solver import solve

pytestmark = pytest.mark.usefixtures("two_threads")
FACTORY = f"py:{__name__}:small"
STEP_S = 0.25
LLAMA = {
    "model_type": "llama",
    "vocab_size": 256,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_attention_heads": 2,
    "num_hidden_layers": 1,
    "tie_word_embeddings": True,
}


class Small(nn.Module):
    calls = 0

    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Embedding(50, 64), nn.Dropout(), nn.Linear(64, 64))

    def forward(self, ids):
        Small.calls += 1
        return self.body(ids).square().mean()


def small(batch=4):
    return Small(), torch.randint(50, (batch, 32))


def clock(run, *_):
    run()
    return STEP_S


def planned(graph, devices="cpu", **options):
    request = resolve_request(graph.hash, devices, None, 1, Options(**options))
    return solve(graph, request).plan


def command(tmp_path, plan, *words):
    plan.save(path := tmp_path / "plan.json")
    with patch.object(trial, "mean_time_s", clock):
        words = ["profile", "--plan", str(path), "--steps", "1", *map(str, words)]
        return CliRunner().invoke(app, words, catch_exceptions=False).stdout


def llama(tmp_path, **changes):
    (path := tmp_path / "config.json").write_text(json.dumps(LLAMA | changes))
    return f"hf:{path}"


@pytest.mark.parametrize("small_bytes", [2**30, 0], ids=["real weights", "made-up weights"])
def test_planning_again_predicts_what_was_measured(tmp_path, monkeypatch, small_bytes):
    monkeypatch.setattr(subject, "SMALL_MODEL_BYTES", small_bytes)
    graph = capture_source(FACTORY, batch=16, target="cpu", precision="fp32")
    plan, path = planned(graph, accumulate=3), tmp_path / "devices.json"
    Small.calls, passes, run = 0, count(), Pass.run
    monkeypatch.setattr(Pass, "run", lambda own: (next(passes), run(own))[1])
    found = json.loads(command(tmp_path, plan, FACTORY, "--json", "-o", path))
    assert next(passes) == 3 * 3  # a step each to record, for memory and for time
    assert Small.calls == 1
    assert found["predicted"]["step_time_s"] == plan.summary.step_time_s < STEP_S / 10
    assert found["measured"]["peak_bytes"] == pytest.approx(plan.summary.peak_bytes, rel=0.02)
    again = planned(graph, meshplan.Devices.load(path), accumulate=3).summary
    assert again.step_time_s == pytest.approx(STEP_S, rel=1e-3)
    assert again.peak_bytes == pytest.approx(found["measured"]["peak_bytes"], rel=0.02)


def test_memory_beyond_the_prediction_goes_into_the_reserve(tmp_path):
    graph, path = capture_source(FACTORY, target="cpu"), tmp_path / "devices.json"
    with patch.object(trial, "peak_bytes", return_value=2**20):
        shown = command(tmp_path, planned(graph), FACTORY, "-o", path)
    assert "250.0 ms" in shown and "1.00 MiB" in shown
    assert planned(graph, meshplan.Devices.load(path)).summary.peak_bytes == 2**20


@pytest.mark.parametrize(
    "flags",
    [
        {"lora": 4, "quantize": "nf4"},
        pytest.param({"lora": 4, "quantize": "int8"}, marks=pytest.mark.thorough),
        pytest.param({"optimizer": "muon", "precision": "bf16"}, marks=pytest.mark.thorough),
        pytest.param({"mode": "infer"}, marks=pytest.mark.thorough),
    ],
)
def test_a_plan_names_its_own_configuration_and_adapters(tmp_path, flags):
    pytest.importorskip("bitsandbytes")
    plan = planned(capture_source(llama(tmp_path), batch=8, seq=128, target="cpu", **flags))
    measured_bytes = json.loads(command(tmp_path, plan, "--json"))["measured"]["peak_bytes"]
    assert 0.8 * plan.summary.peak_bytes <= measured_bytes <= plan.summary.peak_bytes


def test_what_cannot_run_here_is_refused_with_the_cure(tmp_path, monkeypatch):
    def assert_refused(message, plan, *words):
        with pytest.raises(meshplan.InputError, match=message):
            command(tmp_path, plan, *words)

    graph = capture_source(FACTORY, target="cpu")
    plan = planned(graph)
    assert_refused("a plan for llm-foundry", planned(graph, runtime="llm-foundry"), FACTORY)
    assert_refused("torchrun --nproc-per-node 2 ", planned(graph, "cpu:2"), FACTORY)
    assert_refused("Name the model", plan)  # The plan's own source would run code.
    assert_refused("The plan is not for hf:", plan, llama(tmp_path))
    assert_refused("would overwrite an input", plan, FACTORY, "-o", tmp_path / "plan.json")
    if not torch.cuda.is_available():
        assert_refused("is for GPUs", planned(capture_source(FACTORY), "h100"), FACTORY)
    packed = llama(tmp_path, quantization_config={"quant_method": "awq"})
    assert_refused("no kernel", planned(capture_source(packed, seq=8, target="cpu", lora=2)))
    monkeypatch.setenv("WORLD_SIZE", "4")
    assert_refused("for 1 device, and 4 ranks were started", plan, FACTORY)
