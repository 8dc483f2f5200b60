"""Plans from files, from the cache, and for something else."""

import json
import subprocess
import sys

import pytest
import torch
from torch import nn

import meshplan
from meshplan import InputError, InvalidPlanError, NoPlanError
from meshplan.adapters.pytorch import capture_source
from meshplan.schemas.plan import Free
from tests.adapters.pytorch import zoo
from tests.runtime.checks import assert_same, observe
from tests.runtime.schedules import forced_plan

pytestmark = pytest.mark.usefixtures("solves")


class Regression(nn.Module):
    def __init__(self, width=16, activation=nn.Tanh):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.Sequential(nn.Linear(4, width), activation(), nn.Linear(width, 1))

    def forward(self, x):
        return self.layers(x).square().mean()


X = torch.linspace(-1, 1, 32).reshape(8, 4)


def plan_of(model, **options):
    return forced_plan(meshplan.capture(model, (X,), **options), recompute=True)


def test_apply_serves_a_smaller_batch_and_names_a_larger_one():
    planned = meshplan.apply(Regression(), plan_of(Regression()))
    for x in (X[:5], X[:1], X):
        assert_same(observe(planned, (x,)), observe(Regression(), (x,)))
    with pytest.raises(InputError, match=r"'x' is float32 \[16, 4\] here but float32 \[8, 4\]"):
        planned(X.repeat(2, 1))


def test_optimize_solves_once_for_all_smaller_batches(solves):
    planned = meshplan.optimize(Regression(), (X,), memory="1MiB")
    for x in (X, X[:5], X[:1], X[::2]):
        assert_same(observe(planned, (x,)), observe(Regression(), (x,)))
        assert planned.plan.tensors["x"].shape == X.shape
    assert [request.memory_budget_bytes for request in solves] == [2**20]


def test_a_restarted_job_reads_its_plan_and_replaces_a_damaged_one(solves, plan_cache):
    def plan():
        return meshplan.optimize(Regression(), (X,), memory="1MiB").plan

    assert plan().id == plan().id
    assert len(solves) == 1
    (file,) = plan_cache.glob("plans/*")
    file.write_bytes(file.read_bytes()[:100])
    assert plan().id == meshplan.Plan.load(file).id
    assert len(solves) == 2


def test_a_cache_that_cannot_be_written_is_only_a_warning(plan_cache):
    plan_cache.write_text("a file where the folder should be")
    with pytest.warns(UserWarning, match="MESHPLAN_CACHE_DIR"):
        assert meshplan.optimize(Regression(), (X,)).plan


def test_a_budget_that_cannot_be_met_says_what_would_do():
    with pytest.raises(NoPlanError) as refusal:
        meshplan.optimize(Regression(), (X,), memory="1100B", time_limit=2)
    assert refusal.value.summary.min_memory_bytes > 1100


def test_a_plan_for_another_model_is_refused_by_name():
    plan = plan_of(Regression())
    with pytest.raises(InputError, match=r"parameter 'layers.0.weight' is float32 \[32, 4\]"):
        meshplan.apply(Regression(width=32), plan)
    with pytest.raises(InputError, match=r"layers\.1/silu"):
        meshplan.apply(Regression(activation=nn.SiLU), plan)(X)


@pytest.mark.parametrize("optimizer", ["adamw", "none"])
def test_a_plan_for_another_target_is_refused(optimizer):
    plan = plan_of(Regression(), target="cuda", optimizer=optimizer)
    with pytest.raises(InputError, match="target 'cuda', but the model is on 'cpu'"):
        meshplan.apply(Regression(), plan)(X)


def test_a_damaged_plan_is_refused_before_it_runs():
    plan = plan_of(Regression())
    forward = plan.phases[0]
    steps = (Free(do="free", values=(plan.given["x"],)), *forward.steps)
    phases = (forward.model_copy(update={"steps": steps}), *plan.phases[1:])
    with pytest.raises(InvalidPlanError):
        meshplan.apply(Regression(), plan.model_copy(update={"phases": phases}))(X)


def test_bad_arguments_say_what_to_change():
    with pytest.raises(InputError, match=r"Plan\.load"):
        meshplan.apply(Regression(), "plan.json")
    with pytest.raises(InputError, match="Did you mean 'accumulate'"):
        meshplan.optimize(Regression(), (X,), acumulate=2)
    with pytest.raises(InputError, match="Move it to 'cuda'"):
        meshplan.optimize(Regression(), (X,), target="cuda")
    with pytest.raises(InputError, match=r"model\.to\(torch.bfloat16\)"):
        meshplan.optimize(Regression(), (X,), precision="bf16")


@pytest.mark.parametrize("precision", ["fp32", "bf16-mixed"])
@pytest.mark.thorough
def test_a_plan_made_from_a_configuration_runs_on_the_real_model(tmp_path, precision):
    model, kwargs = zoo.build("gpt2")
    (tmp_path / "config.json").write_text(json.dumps(model.config.to_dict()))
    graph = capture_source(f"hf:{tmp_path}", batch=4, seq=64, precision=precision, target="cpu")
    planned = meshplan.apply(model, forced_plan(graph, recompute=False))
    torch.manual_seed(1)
    output = planned(**kwargs)
    output.loss.backward()
    assert output.logits is None
    torch.manual_seed(1)
    with torch.no_grad():
        torch.testing.assert_close(output.loss, planned(**kwargs).loss)


def test_a_saved_plan_runs_with_no_solver_installed(tmp_path):
    plan_of(Regression()).save(tmp_path / "plan.json")
    script = """
import sys
sys.modules.update(ortools=None, psutil=None, transformers=None)
import meshplan, torch
from torch import nn

class Regression(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.Sequential(nn.Linear(4, 16), nn.Tanh(), nn.Linear(16, 1))

    def forward(self, x):
        return self.layers(x).square().mean()

model = meshplan.apply(Regression(), meshplan.Plan.load(sys.argv[1]))
model(torch.linspace(-1, 1, 32).reshape(8, 4)).backward()
print(model.layers[2].bias.grad.item())
"""
    command = [sys.executable, "-c", script, tmp_path / "plan.json"]
    printed = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert float(printed) == observe(Regression(), (X,))["layers.2.bias.grad"].item()
