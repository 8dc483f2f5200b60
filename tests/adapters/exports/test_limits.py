"""What a launch cannot say is not planned, or is refused; and users' names stay text."""

import ast
import shlex
import subprocess
import sys
from unittest.mock import MagicMock, patch

import pytest
import yaml

import meshplan
from meshplan import InputError
from meshplan.report.words import prediction
from meshplan.schemas.request import Options
from meshplan.simulator.resolve import resolve_request
from meshplan.simulator.restated import restated
from meshplan.solver import solve
from meshplan.solver.studies.rival import beside_own_runtime
from tests.adapters.exports import readers
from tests.adapters.exports.cases import (
    CASES,
    Case,
    asked_for,
    captured,
    environment,
    search,
    searched,
)

ODD_NAME = 'it\'s "a" $(name) `x`; #\\\n\'\'\'""" {y}: é'


def planned(runtime, devices="h100:2", memory=None, graph=None, **options):
    """As `meshplan plan` does."""
    graph = graph or restated(captured("llama"), runtime)
    request = resolve_request(
        graph.hash, devices, memory, None, Options(runtime=runtime, **options)
    )
    return solve(graph, request, workers=1).plan


@pytest.mark.parametrize(
    ("case", "message"),
    [
        (Case("accelerate", "llama", "h100:2", None, "pp=2"), "has no pp"),
        (Case("deepspeed", "llama", "h100:2", None, "tp=2"), "has no tp"),
        (Case("accelerate", "llama", "h100:2", "ddp/none", "cp=2"), "Use the recipe fsdp"),
        (Case("torchtitan", "llama", "h100:4", None, "tp=4"), "the 2 key heads"),
        (Case("torchtitan", "tied", "h100:2", None, "pp=2"), "tied weight"),
        (Case("megatron", "odd", "h100:2", "zero1/half", "pp=2"), "needs equal stages"),
    ],
    ids=str,
)
def test_a_search_refuses_what_no_launch_could_say(case, message):
    asked = asked_for(case)
    with pytest.raises(InputError, match=message):
        search(asked.graph, asked)


@pytest.mark.parametrize(
    ("runtime", "options", "message"),
    [
        ("accelerate", {"degrees": "tp=2"}, "has no tp"),
        ("torchtitan", {"degrees": "cp=2", "recipe": "ddp"}, "Use the recipe fsdp"),
        ("deepspeed", {"in_flight": 2}, "no way to say in_flight"),
        ("megatron", {"pins": [{"scope": "*", "recompute": "never"}]}, "no way to say pins"),
    ],
)
def test_one_solve_refuses_it_too(runtime, options, message):
    with pytest.raises(InputError, match=message):
        planned(runtime, **options)


def test_a_solve_without_a_recipe_exports_the_one_that_it_chose():
    roomy = planned("accelerate")
    tight = planned("accelerate", memory=min(b.peak_bytes for b in roomy.summary.baselines))
    for plan, blocks in ((roomy, 0), (tight, 2)):
        launch = meshplan.export(plan)
        read = readers.plainly("accelerate", launch.text, [p.text for p in launch.pastes], 2)
        assert (read["checkpointed"], read["global_batch"]) == ([blocks], 2)
        assert any(
            step.do == "recompute" and "attention" in step.op for step in plan.steps
        ) == bool(blocks)


def test_a_plan_without_a_launch_is_refused_with_the_cure():
    with pytest.raises(InputError, match="Plan again with --runtime accelerate"):
        meshplan.export(planned("llm-foundry", "h100"))
    uneven = restated(captured("llama", batch=3), "accelerate")
    with pytest.raises(InputError, match="Capture a multiple of 2"):
        meshplan.export(planned("accelerate", graph=uneven, degrees="tp=1", recipe="ddp"))
    with pytest.raises(InputError, match="takes a Plan, not a str"):
        meshplan.export("plan.json")
    with pytest.raises(InputError, match="as accelerate would run it"):
        restated(uneven, "meshplan")


@pytest.mark.thorough
def test_deepspeeds_stages_hold_what_the_zero_paper_says():
    count = captured("llama").capture.parameters
    for recipe, each_bytes in {"zero1": (2, 2, 6), "zero2": (2, 1, 6), "fsdp": (1, 1, 6)}.items():
        held = planned("deepspeed", recipe=recipe, accumulate=2).summary.peak.bytes_by_kind
        found = [held[kind] / count for kind in ("parameters", "gradients", "optimizer_state")]
        assert found[::2] == pytest.approx(each_bytes[::2], rel=0.01)
        assert 0 <= found[1] - each_bytes[1] < 1  # Some are on their way to their shard.


@pytest.mark.thorough
def test_a_search_for_a_framework_says_what_our_runtime_would_gain():
    case = CASES["deepspeed"][0]
    asked, graph = asked_for(case), captured(case.model)
    asked = asked.model_copy(update={"time_limit_s": 0.5})
    found = beside_own_runtime(searched(case), graph, asked, search)
    summary = found.plan.summary
    assert summary == found.search.best.summary and summary.plan_id == found.plan.id
    assert summary.own_runtime.step_time_s < summary.step_time_s
    assert "own runtime would take" in prediction(summary)


@pytest.mark.parametrize("runtime", [*CASES, "meshplan"])
def test_users_names_stay_text(runtime):
    plan = planned(runtime, "h100", recipe="fsdp" if runtime != "meshplan" else "ddp")

    def exported(name):
        capture = plan.capture.model_copy(update={"source": f"hf:/{name}", "lora": 4})
        named = plan.model_copy(update={"capture": capture})
        return meshplan.export(named, file_name=f"{name}/file.py", plan_file=name)

    def parsed(launch, name):
        """Each text's structure, with one word in place of the name."""
        pieces = [(p.language, p.text) for p in launch.pastes] + [(launch.media_type, launch.text)]
        for language, text in pieces:
            if "python" in language:
                nodes = ast.walk(ast.parse(text))
                found = [n.value if isinstance(n, ast.Constant) else type(n) for n in nodes]
            else:
                found = [yaml.safe_load(text)] if "application" in language else shlex.split(text)
            yield [each.replace(name, "NAME") if isinstance(each, str) else each for each in found]

    assert list(parsed(exported(ODD_NAME), ODD_NAME)) == list(parsed(exported("tame"), "tame"))
    assert "NAME" in str(list(parsed(exported("tame"), "tame")))


def test_the_command_needs_neither_torch_nor_the_solver(tmp_path):
    searched(CASES["accelerate"][0]).plan.save(tmp_path / "plan.json")
    script = "import sys; sys.modules.update(torch=None, ortools=None, numpy=None)\n"
    script += "from meshplan.cli import main; main()"
    command = [sys.executable, "-c", script, "export", "plan.json"]
    ended = subprocess.run(command, cwd=tmp_path, env=environment(), capture_output=True, text=True)
    assert yaml.safe_load(ended.stdout)["num_processes"] == 4, ended.stderr
    assert "per_device_train_batch_size=2" in ended.stderr
    assert "accelerate launch --config_file accelerate.yaml" in ended.stderr


def with_record(plan, **fields):
    return plan.model_copy(update={"capture": plan.capture.model_copy(update=fields)})


def test_a_folder_with_a_bundled_models_name_keeps_its_own_weights():
    launch = meshplan.export(with_record(planned("accelerate", "h100"), source="hf:llama-3-8b"))
    script = ast.parse(launch.pastes[0].text)
    texts = {node.value for node in ast.walk(script) if isinstance(node, ast.Constant)}
    assert "llama-3-8b" in texts
    assert "meta-llama" not in launch.pastes[0].text


def test_each_rank_loads_a_quantized_model_onto_its_own_gpu(monkeypatch):
    plan = planned("meshplan", graph=captured("llama"), recipe="ddp")
    script = meshplan.export(with_record(plan, lora=4, quantize="nf4")).text
    torch, transformers, devices = MagicMock(), MagicMock(), []
    loader = transformers.AutoModelForCausalLM.from_pretrained
    loader.side_effect = lambda *_, **__: devices.append(torch.cuda.set_device.call_args)
    modules = dict.fromkeys(("meshplan", "peft", "torch.distributed.device_mesh"), MagicMock())
    monkeypatch.setenv("LOCAL_RANK", "1")
    monkeypatch.setenv("RANK", "1")
    with patch.dict(sys.modules, modules | {"torch": torch, "transformers": transformers}):
        exec(script, {"__name__": "__main__"})
    assert [call and call.args for call in devices] == [(1,)]


@pytest.mark.parametrize(("given", "seen"), [({}, "0"), ({"CUDA_VISIBLE_DEVICES": "2,3"}, "2")])
def test_the_trainer_on_one_gpu_sees_no_other(given, seen):
    command = meshplan.export(planned("accelerate", "h100")).pastes[-1].text
    shown = command.partition("accelerate launch")[0] + "/usr/bin/printenv CUDA_VISIBLE_DEVICES"
    assert subprocess.check_output(["/bin/sh", "-c", shown], env=given, text=True).strip() == seen
