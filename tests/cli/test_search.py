"""`meshplan search` from a source."""

import json
import math
import os
import re
import sys
from pathlib import Path

import pytest

import meshplan
from meshplan import Plan, searching
from meshplan.adapters.captures import Source, source_of
from meshplan.adapters.models import bundled
from meshplan.adapters.pytorch import capture_source
from meshplan.adapters.pytorch.huggingface.models import build_hub_model
from meshplan.adapters.pytorch.settings import CaptureSettings
from meshplan.solver.process.supervisor import SolverError
from meshplan.solver.studies import longest
from tests import warm
from tests.cli import test_commands
from tests.schemas.examples import MLP_FILE

run, warm_solver = test_commands.run, warm.warm_solver

TINY_LLAMA = {"model_type": "llama", "vocab_size": 64, "hidden_size": 64, "intermediate_size": 256}
TINY_LLAMA |= {"num_hidden_layers": 1, "num_attention_heads": 2, "max_position_embeddings": 4096}
BILLIONS = {
    **{"llama-3-8b": 8.03, "llama-3-70b": 70.6, "llama-3.1-8b": 8.03, "llama-3.1-70b": 70.6},
    **{"llama-3.1-405b": 406, "llama-3.2-1b": 1.236, "llama-3.2-3b": 3.21, "gpt2": 0.1244},
    **{"mistral-7b": 7.25, "mixtral-8x7b": 46.7, "qwen3-8b": 8.19},
}

MODEL = """
import torch

def build(batch, seq):
    with open("builds", "a") as file:
        file.write("x")
    layers = [torch.nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(2)]
    model = torch.nn.Sequential(*layers)
    model.register_forward_hook(lambda module, args, result: result.square().mean())
    return model, (torch.zeros(batch, seq, WIDTH),)
"""


def test_a_source_is_captured_until_it_changes_and_its_pipeline_verifies(
    run, monkeypatch, warm_solver
):
    monkeypatch.setenv("MESHPLAN_CACHE_DIR", os.path.abspath("cache"))
    Path("two_layers.py").write_text(f"WIDTH = 16{MODEL}")
    asked = ["search", "py:two_layers.py:build", "--seq", "1k", "--devices", "h100:2"]
    asked += ["--global-batch", 8, "--degrees", "pp=2,vpp=1", "--micro-batch", 2]
    result = run(*asked, "--schedule", "GPipe", "--json", "-o", "p", "--graph-output", "g")
    assert result.status == 0, result.err
    (best,) = json.loads(result.out)["setups"]
    assert (best["degrees"]["pp"], best["schedule"], best["micro_batch"]) == (2, "gpipe", 2)
    assert best["summary"]["plan_id"] == Plan.load("p").id
    assert run("verify", "g", "p").status == 0
    assert "pp=2 1f1b" in run(*asked).words
    assert Path("builds").read_text() == "x"
    Path("two_layers.py").write_text(f"WIDTH = 128{MODEL}")
    assert run(*asked, "--micro-batch", 3).status == 2
    assert Path("builds").read_text() == "xx"
    assert "is for an hf: or py: source" in run("search", "g", *asked[2:]).err
    del sys.modules["two_layers"]


@pytest.fixture
def config(run, monkeypatch, warm_solver):
    """A model's folder, and a cache beside it."""
    monkeypatch.setenv("MESHPLAN_CACHE_DIR", os.path.abspath("cache"))
    Path("tiny").mkdir()
    Path("tiny/config.json").write_text(json.dumps(TINY_LLAMA))
    return "tiny/config.json"


def test_one_screen_answers_and_is_kept_for_another_price(run, config, monkeypatch):
    asked = ["search", config, "--devices", "RTX 4090", "--seq", "0.25k", "--time-limit", "1m"]
    first = run(*asked, "-o", "a plan.json")
    assert (first.status, len(first.out.splitlines()) <= 24) == (0, True), first.err
    for words in ("tiny (256 tokens) fits on rtx-4090", "are estimates", "export 'a plan.json'"):
        assert words in first.words
    assert run("verify", "tiny", "a plan.json").status == 0

    monkeypatch.setattr(searching, "search_setups", None)
    monkeypatch.setattr(Source, "graph", None)
    found = json.loads(run(*asked, "--tokens", "1.5B", "--price", "$2", "--json").out)
    hours = math.ceil(1.5e9 / 256) * Plan.load("a plan.json").summary.step_time_s / 3600
    assert (found["run"]["days"], found["run"]["cost"]) == pytest.approx((hours / 24, 2 * hours))
    for changed in (["--memory", "20GiB"], ["--no-cache"], ["--lora", 4]):
        with pytest.raises(TypeError, match="NoneType"):
            run(*asked, *changed)


@pytest.mark.thorough
def test_the_longest_sequence_fits_and_the_next_does_not(run, config):
    asked = {"devices": "h100", "memory": "2.004GiB", "deep": False, "offload": False}
    found = meshplan.search(config, largest="seq", **asked)
    largest = found.search.largest
    assert (largest.limit, largest.is_proved) == ("memory", True)
    assert largest.size < largest.refused <= max(largest.size + 64, 1.07 * largest.size)
    meshplan.verify(capture_source(f"hf:{config}", batch=1, seq=largest.size), found.plan)
    with pytest.raises(meshplan.NoPlanError):
        meshplan.plan(config, seq=largest.refused, **asked)


def test_the_longest_sequence_ends_at_the_models_own(run, config):
    roomy = run("search", config, "--devices", "h100", "--largest", "seq")
    assert "4,096 tokens, the model's own limit" in roomy.words


def test_a_search_for_the_longest_that_was_cut_short_is_made_again(config, monkeypatch):
    real, lengths = searching.search_setups, []

    def failing_at_first(graph, asked, solve, *others):
        def fail(*_):
            raise SolverError("The solver died.")

        lengths.append(graph.tensor_by_name["input_ids"].shape[1])
        return real(graph, asked, fail if len(lengths) == 2 else solve, *others)

    monkeypatch.setattr(searching, "search_setups", failing_at_first)
    monkeypatch.setattr(Source, "longest_length", lambda self: None)
    monkeypatch.setattr(longest, "USUAL_LENGTH", 64)
    monkeypatch.setattr(longest, "MOST_LENGTH", 128)
    found = [meshplan.search(config, "h100", largest="seq").search.largest for _ in range(3)]
    assert [(each.size, each.limit) for each in found] == [(64, None), *[(128, "asked")] * 2]
    assert lengths == [64, 128] * 2


def test_a_device_without_bfloat16_gets_float16_or_a_warning(run, config):
    usual = meshplan.plan(config, "T4", seq=64, recipe="ddp")
    forced = meshplan.plan(config, "T4", seq=64, recipe="ddp", precision="bf16-mixed")
    assert "bfloat16" not in {tensor.dtype for tensor in usual.tensors.values()}
    warned = [any("no bfloat16" in w for w in plan.summary.warnings) for plan in (usual, forced)]
    assert warned == [False, True]


def test_a_refusal_says_what_to_try(run, config):
    result = run("search", config, "--devices", "T4", "--seq", 256, "--memory", "2GiB")
    assert result.status == 3
    assert "does not fit on t4" in result.words
    assert "--lora 16 --quantize nf4" in result.words


@pytest.mark.thorough
def test_every_command_takes_a_model(run, config):
    flags = ["--seq", 64, "--devices", "2xH100", "--time-limit", "5s"]
    assert run("plan", "tiny", *flags, "-o", "p", "--tokens", "1B").words.count("tokens take") == 1
    assert Plan.load("p").tensors["input_ids"].shape == (2, 64)
    assert run("timeline", config, "p", "-o", "trace.json").status == 0
    assert run("frontier", config, *flags, "--solves", 2).status == 0
    assert (
        run("plan", config, *flags, "--global-batch", 8, "--micro-batch", 2, "-o", "p").status == 0
    )
    plan = Plan.load("p")
    assert plan.tensors["input_ids"].shape[0] * plan.request.options.accumulate == 8
    assert run("verify", config, "p").status == 0
    assert run("plan", config, *flags, "--runtime", "torchtitan", "-o", "p").status == 0
    assert run("capture", "tiny", "--seq", 64, "--batch", 2, "-o", "g").status == 0
    assert run("verify", "g", "p").status == 0
    found = meshplan.search(config, "2xH100", "2.54GiB", largest="seq", time_limit=2)
    assert found.plan.tensors["input_ids"].shape[1] == found.search.largest.size


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["org/model", "--seq", 8], "write hf:org/model"),
        (["llama-3-8"], "Did you mean 'llama-3-8b'"),
        (["hf:org/llama-3-8", "--seq", 8], "cannot be reached.*needs no hub"),
        (["damaged.json", "--seq", 8], "damaged.json: This is not JSON"),
        (["."], "has no config.json"),
        (["hf:gpt2", "--seq", "lots"], "is no length"),
        (["hf:gpt2", "--time-limit", "soon"], "is no duration"),
        (["hf:gpt2", "--tokens", "many"], "is no count of tokens"),
        (["tiny", "-o", "tiny/config.json"], "would overwrite an input"),
        ([MLP_FILE, "--largest", "seq"], "A graph has one length"),
        ([MLP_FILE, "--tokens", "1B"], "No input of this model is token ids"),
    ],
)
def test_a_bad_question_gets_its_cure(run, config, arguments, words):
    Path("damaged.json").write_text('{"model_type": "llama",}')
    result = run("search", *arguments, "--devices", "h100")
    assert (result.status, bool(re.search(words, result.err))) == (2, True), result.err


def test_a_bundled_model_is_named_as_on_the_hub():
    assert source_of("LLaMA-3-8B") == source_of("hf:llama-3-8b") == "hf:meta-llama/Meta-Llama-3-8B"
    assert Source("hf:gpt2").longest_length() == 1024


@pytest.mark.thorough
@pytest.mark.parametrize("name", bundled())
def test_a_bundled_model_has_its_published_size(name):
    model, _ = build_hub_model(name, 1, 8, CaptureSettings(optimizer="none", target="cuda"))
    assert model.num_parameters() / 1e9 == pytest.approx(BILLIONS[name], rel=0.004)
