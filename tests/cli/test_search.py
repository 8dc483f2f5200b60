"""`meshplan search` from a source."""

import json
import os
import sys
from pathlib import Path

from meshplan import Plan
from tests.cli import test_commands

run = test_commands.run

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


def test_a_source_is_captured_until_it_changes_and_its_pipeline_verifies(run, monkeypatch):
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
