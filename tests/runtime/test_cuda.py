"""The CUDA path. Some CUDA kernels add in no fixed order, so gradients are compared closely."""

import copy

import pytest
import torch

import meshplan
from meshplan.runtime.plans.solved import devices_in_use
from tests.adapters.pytorch import zoo
from tests.runtime.checks import assert_same, forced, loss_of, measured_peak_bytes, observe
from tests.runtime.schedules import forced_plan

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
CLOSE = {"rtol": 1e-3, "atol": 1e-4}
CLOSE_IN_BFLOAT16 = {"rtol": 3e-2, "atol": 1e-2}


def on_gpu(name):
    model, kwargs = zoo.build(name)
    return model.cuda(), {key: tensor.cuda() for key, tensor in kwargs.items()}


@pytest.mark.parametrize("recompute", [False, True])
@pytest.mark.parametrize("name", zoo.BUILDERS)
def test_results_and_generator_equal_eagers(name, recompute):
    model, kwargs = on_gpu(name)
    seen = observe(forced(model, (), kwargs, recompute=recompute), (), kwargs)
    expected = observe(model, (), kwargs)
    assert torch.equal(seen["next draw"], expected["next draw"])
    assert_same(seen, expected, **CLOSE)


@pytest.mark.parametrize("name", ["gpt2", "llama", "bert", "resnet"])
def test_autocast(name):
    def results(model):
        torch.manual_seed(1)
        with torch.autocast("cuda", torch.bfloat16):
            loss = loss_of(model(**kwargs))
        loss.backward()
        return {"loss": loss} | {name: p.grad for name, p in model.named_parameters()}

    model, kwargs = on_gpu(name)
    with torch.autocast("cuda", torch.bfloat16):
        planned = forced(model, (), kwargs)
    assert_same(results(planned), results(model), **CLOSE_IN_BFLOAT16)


def test_a_plan_made_without_a_gpu_runs_on_one():
    model, kwargs = zoo.build("llama")
    graph = meshplan.capture(model, (), kwargs, target="cuda", precision="bf16-mixed")
    model, kwargs = on_gpu("llama")
    planned = meshplan.apply(copy.deepcopy(model), forced_plan(graph, recompute=True))
    seen, expected = observe(planned, (), kwargs), observe(model, (), kwargs)
    assert_same(seen, expected, check_dtype=False, **CLOSE_IN_BFLOAT16)


@pytest.mark.parametrize("name", ["gpt2", "llama"])
def test_the_measured_peak_fits_and_is_as_predicted(name):
    model, kwargs = on_gpu(name)
    kwargs = {key: tensor.repeat(64, 1) for key, tensor in kwargs.items()}
    device = torch.device("cuda", torch.cuda.current_device())
    reserve = devices_in_use(device, "cuda").reserve_bytes
    budget = reserve + int(0.6 * measured_peak_bytes(model, kwargs))
    planned = meshplan.optimize(model, (), kwargs, memory=budget, time_limit=5)
    measured = measured_peak_bytes(planned, kwargs)
    assert measured == pytest.approx(planned.plan.summary.peak_bytes - reserve, rel=0.05)
    assert measured <= budget
