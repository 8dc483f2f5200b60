"""The launches that need no GPU are run as they are printed, and train as eager PyTorch does."""

import gc
import os
import re
import runpy
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers
from torch import nn

import meshplan
from meshplan.adapters.pytorch import capture_source
from meshplan.runtime.measure import peak_bytes
from meshplan.schemas.request import Options
from meshplan.simulator.resolve import resolve_request
from meshplan.simulator.restated import restated
from meshplan.solver import solve
from tests.adapters.exports.cases import (
    GLOBAL_BATCH,
    LORA,
    MODELS,
    QLORA,
    SEQ,
    Case,
    asked_for,
    captured,
    environment,
    search,
    searched,
)

ON_CPU = (("target", "cpu"),)
EXACT = (*ON_CPU, ("precision", "fp32"))
DATASET = f"""\
import torch
torch.manual_seed(0)
dataset = [dict(input_ids=row, labels=row) for row in torch.randint(256, ({GLOBAL_BATCH}, {SEQ}))]
"""
AFTERWARDS = """
marked = [bool(layer.gradient_checkpointing) for layer in model.model.layers]
result = model.state_dict(), trainer.state.global_step, args.world_size, marked
torch.save(result, f"rank-{args.process_index}.pt")
"""


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def shell(command):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    variables = environment(PATH=path)
    ended = subprocess.run(["bash", "-c", command], env=variables, capture_output=True, timeout=240)
    assert ended.returncode == 0, ended.stderr.decode()[-3000:]
    return ended.stdout.decode()


def eager_model(name):
    """With the weights that the next draws give."""
    config = transformers.AutoConfig.for_model(**MODELS[name])
    return transformers.AutoModelForCausalLM.from_config(config)


@pytest.mark.thorough
def test_the_trainer_trains_on_two_ranks_as_one_device_does_on_the_global_batch():
    launch = meshplan.export(
        searched(Case("accelerate", "llama", "cpu:2", "ddp/half", flags=ON_CPU)).plan
    )
    Path(launch.file_name).write_text(launch.text)
    Path("train.py").write_text(DATASET + launch.pastes[0].text + AFTERWARDS)
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    shell(launch.pastes[-1].text.replace("launch", f"launch --main_process_port {port}", 1))

    names = {}
    exec(DATASET, names)
    model, rows = eager_model("llama"), torch.stack([row["labels"] for row in names["dataset"]])
    before = nn.utils.parameters_to_vector(model.parameters()).detach().clone()
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5, weight_decay=0)
    schedule = transformers.get_linear_schedule_with_warmup(optimizer, 0, 3)
    for _ in range(3):  # The Trainer's defaults: three epochs, and this clipping.
        model(input_ids=rows, labels=rows).loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step(), schedule.step(), optimizer.zero_grad()
    expected = nn.utils.parameters_to_vector(model.parameters()) - before
    for rank in range(2):
        weights, steps, ranks, marked = torch.load(f"rank-{rank}.pt", weights_only=True)
        assert (steps, ranks, marked) == (3, 2, [True, False])
        change = nn.utils.parameters_to_vector(weights.values()) - before
        assert (change - expected).norm() < 0.15 * expected.norm()


@pytest.mark.thorough
def test_the_trainer_fine_tunes_the_quantized_model_that_was_planned():
    eager_model("llama").save_pretrained("tiny")
    graph = capture_source("hf:tiny", batch=2, seq=SEQ, target="cpu", **dict(QLORA))
    graph = restated(graph, "accelerate")
    options = Options(runtime="accelerate", recipe="ddp/block", accumulate=GLOBAL_BATCH // 2)
    plan = solve(graph, resolve_request(graph.hash, "cpu", options=options), workers=1).plan
    names = {}
    exec(DATASET + meshplan.export(plan).pastes[0].text, names)
    found = dict(names["model"].named_parameters())
    planned = {name: t for name, t in plan.tensors.items() if t.role == "parameter"}
    assert {name: (tuple(p.shape), str(p.dtype)) for name, p in found.items()} == {
        name: (t.shape, f"torch.{t.dtype}") for name, t in planned.items()
    }
    assert all(p.abs().sum() > 0 for name, p in found.items() if "lora_B" in name)


@pytest.mark.thorough
@pytest.mark.parametrize("policy", ["none", "block"])
@pytest.mark.parametrize("flags", [(), LORA], ids=["all", "lora"])
def test_the_trainer_stays_within_the_predicted_peak(flags, policy):
    case = Case("accelerate", "wide", "cpu:1", f"ddp/{policy}", flags=ON_CPU + flags)
    asked = asked_for(case, micro_batch=GLOBAL_BATCH // 2)
    plan = search(asked.graph, asked).plan
    script = DATASET + meshplan.export(plan).pastes[0].text.replace(
        "output_dir", "save_strategy='no', output_dir"
    )
    gc.collect()  # What an earlier run left must not be freed within the measurement.
    try:
        measured = peak_bytes(lambda: exec(script, {}))
    finally:
        torch.set_autocast_cache_enabled(True)
    predicted = plan.summary.peak_bytes - plan.request.devices.reserve_bytes
    print(f"predicted over measured: {predicted / measured:.3f}")
    assert measured <= predicted <= 1.15 * measured


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("devices", "degrees"), [("cpu:1", ""), ("cpu:2", "tp=2"), ("cpu:2", "pp=2")]
)
def test_the_script_for_our_runtime_has_eagers_losses(devices, degrees, capsys):
    asked = asked_for(Case("meshplan", "llama", devices, "ddp/block", degrees, flags=EXACT), 2, 8)
    plan = search(asked.graph, asked).plan
    plan.save("my plan's file.json")
    launch = meshplan.export(plan, file_name="my script.py", plan_file="my plan's file.json")
    Path("my script.py").write_text(launch.text)
    if degrees:
        printed = shell(launch.pastes[-1].text)
    else:
        runpy.run_path("my script.py", run_name="__main__")
        printed = capsys.readouterr().out

    torch.manual_seed(0)
    model, calls, expected = eager_model("llama"), 1 if plan.pipeline else 4, []
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    for step in torch.randint(256, (3, calls, 8 // calls, SEQ)):
        for rows in step:
            loss = model(input_ids=rows, labels=rows).loss
            (loss / calls).backward()
        optimizer.step(), optimizer.zero_grad()
        expected.append(loss.item())
    losses = list(map(float, re.findall(r"step \d: loss (\S+)", printed)))
    assert losses == pytest.approx(expected, abs=2e-4)


@pytest.mark.parametrize("options", [{"accumulate": 2}, {"in_flight": 2}], ids=str)
def test_the_lines_for_a_users_own_model_train_it(options, monkeypatch):
    torch.manual_seed(0)
    model, eager, loss_fn = nn.Linear(4, 3), nn.Linear(4, 3), nn.functional.mse_loss
    eager.load_state_dict(model.state_dict())
    batches = [(torch.randn(8, 4), torch.randn(8, 3)) for _ in range(2)]
    graph = meshplan.capture(model, batches[0], loss_fn=loss_fn, optimizer="sgd")
    request = resolve_request(graph.hash, "cpu", options=Options(**options))
    solve(graph, request, workers=1).plan.save("plan.json")
    launch = meshplan.export(meshplan.Plan.load("plan.json"), file_name="own-lines.py")
    Path(launch.file_name).write_text(launch.text)
    exec(launch.pastes[0].text, {"model": model, "batches": batches, "loss_fn": loss_fn})
    sum(loss_fn(eager(x), y) / 2 for x, y in batches).backward()
    torch.optim.SGD(eager.parameters(), lr=1e-3).step()
    torch.testing.assert_close(model.weight, eager.weight, rtol=0, atol=1e-7)


def test_apply_refuses_a_plan_for_another_framework():
    graph = restated(captured("llama", EXACT), "accelerate")
    request = resolve_request(graph.hash, "cpu", options=Options(runtime="accelerate"))
    with pytest.raises(meshplan.InputError, match=r"as accelerate runs it.*meshplan\.export"):
        meshplan.apply(eager_model("llama"), solve(graph, request, workers=1).plan)
