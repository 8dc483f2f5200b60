"""Each family of model, under the solver's plans: eager's bits, inside the budget."""

import copy

import pytest
import torch
from torch import nn

import meshplan
from tests.adapters.pytorch import zoo
from tests.runtime.checks import assert_same, measured_peak_bytes, observe, solved

pytestmark = pytest.mark.usefixtures("two_threads", "without_dynamo")

GUARDED = ("gpt2", "mixtral", "unet")
"""Dynamo takes seconds to trace a model, so it sees only these."""

SAVED_NUMBERS_BYTES = 16 * 8
"""Without Dynamo, autograd keeps the Python numbers that forward multiplies by. They are on the
host whatever the device, so no plan counts them; the CPU's profiler does."""


def assert_peak_as_predicted(planned, measured, tolerance=0.02, host_bytes=0):
    summary = planned.plan.summary
    assert (1 - tolerance) * summary.peak_bytes <= measured <= summary.peak_bytes + host_bytes


@pytest.mark.parametrize("name", zoo.BUILDERS)
@pytest.mark.sampled(8)
def test_three_budgets_down_to_the_least(name):
    model, kwargs = zoo.build(name)
    graph = meshplan.capture(model, (), kwargs, exact=True)
    expected = observe(copy.deepcopy(model), (), kwargs)
    plain, least = solved(graph), solved(graph, objective="memory")
    halfway = solved(graph, (plain.summary.peak_bytes + least.summary.peak_bytes) // 2)
    assert least.summary.peak_bytes < 0.8 * plain.summary.peak_bytes
    assert halfway.choices.recomputed
    for plan in (plain, halfway, least):
        planned = meshplan.apply(copy.deepcopy(model), plan)
        is_guarded = plan is least and name in GUARDED
        with torch.compiler.set_stance("default" if is_guarded else "force_eager"):
            assert_same(observe(planned, (), kwargs), expected)
            assert not planned._meshplan_runner.guarded.obstacle or not is_guarded
            planned.zero_grad()
            tolerance = 0.05 if name in zoo.CONVOLUTIONAL else 0.02
            measured = measured_peak_bytes(planned, kwargs)
            host_bytes = 0 if is_guarded else SAVED_NUMBERS_BYTES
            assert_peak_as_predicted(planned, measured, tolerance, host_bytes)


def test_a_unet_fits_a_budget_in_one_call():
    model, kwargs = zoo.build("unet")
    budget = int(0.65 * measured_peak_bytes(model, kwargs))
    planned = meshplan.optimize(model, (), kwargs, memory=budget, time_limit=5)
    assert measured_peak_bytes(planned, kwargs) <= budget


def test_the_optimizers_temporaries_make_the_peak():
    class Lookup(nn.Module):
        def __init__(self):
            super().__init__()
            self.table, self.head = nn.Embedding(20_000, 32), nn.Linear(32, 1)

        def forward(self, ids):
            return self.head(self.table(ids)).square().mean()

    model, kwargs = Lookup(), {"ids": torch.arange(16)}
    planned = meshplan.apply(model, solved(meshplan.capture(model, (), kwargs)))
    summary = planned.plan.summary
    assert summary.peak.phase == "optimizer"
    assert summary.peak_bytes > 6 * model.table.weight.nbytes
    assert_peak_as_predicted(planned, measured_peak_bytes(planned, kwargs))


def test_accumulated_gradients_are_in_the_budget_and_never_held_twice():
    model, kwargs = zoo.build("llama")
    graph = meshplan.capture(model, (), kwargs)
    planned = meshplan.apply(model, solved(graph, accumulate=2, objective="memory"))
    assert_peak_as_predicted(planned, measured_peak_bytes(planned, kwargs, passes=2))
