"""Compiled blocks give eager's gradients, and keep the plan's recomputes and its peak."""

import copy
from unittest.mock import patch

import pytest
import torch
from torch import nn

import meshplan
from meshplan.runtime.compiling import inductor
from meshplan.runtime.measure import peak_bytes
from tests.runtime.checks import assert_same, observe, solved
from tests.runtime.compiling.cases import at_its_peak, compiled_runs

pytestmark = pytest.mark.usefixtures("without_dynamo")
CLOSE = {"rtol": 1e-4, "atol": 1e-4}
WIDTH, ROWS = 32, 256


class Block(nn.Module):
    def __init__(self, p):
        super().__init__()
        self.up, self.down, self.p = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH), p

    def forward(self, x):
        inner = self.up(x)
        return (self.down(nn.functional.dropout(inner * inner.sigmoid(), self.p)) + x).tanh()


class Blocks(nn.Module):
    """The name of its layers would break any code that held it."""

    def __init__(self, p=0.0):
        super().__init__()
        self.add_module("'\"\nraise #", nn.Sequential(*(Block(p) for _ in range(6))))

    def forward(self, x):
        return next(self.children())(x).sum()


def planned(p=0.0, recipe="ddp/block", **options):
    torch.manual_seed(0)
    eager, x = Blocks(p), torch.randn(ROWS, WIDTH)
    graph = meshplan.capture(eager, x, optimizer="none", fused=True)
    plan = at_its_peak(solved(graph, fused=True, recipe=recipe, **options))
    return eager, meshplan.apply(copy.deepcopy(eager), plan, compile=True), x


def measured_bytes(model, x, passes=1):
    def step():
        for _ in range(passes):
            model(x).backward()

    model.zero_grad()
    return peak_bytes(step, [x, *model.parameters()])


def test_equal_blocks_share_their_code_and_the_plans_recomputes_and_peak_are_kept():
    eager, model, x = planned()
    with compiled_runs() as runs:
        assert_same(observe(model, (x,)), observe(eager, (x,)), **CLOSE)
    assert len(set(runs)) <= len(runs) / 2
    plan = model.plan
    assert measured_bytes(model, x) <= plan.summary.peak_bytes < 0.7 * measured_bytes(eager, x)
    model.zero_grad()
    loss = model(x)
    with torch.profiler.profile() as profiler:
        loss.backward()
    made = sum(event.name in ("aten::mm", "aten::addmm") for event in profiler.events())
    steps = plan.phases[1].steps
    matmuls = [s.do for s in steps if s.do.endswith("compute") and "mm" in s.op.split("/")[-1]]
    assert made == len(matmuls) > matmuls.count("compute")


def test_gradients_that_a_block_hands_over_late_still_add_up_within_the_budget():
    eager, model, x = planned(accumulate=2)
    model(x).backward()
    assert measured_bytes(model, x, passes=2) <= model.plan.summary.peak_bytes
    measured_bytes(eager, x, passes=2)
    for ours, theirs in zip(model.parameters(), eager.parameters(), strict=True):
        torch.testing.assert_close(ours.grad, theirs.grad, **CLOSE)


def test_dropout_draws_eagers_numbers_in_forward_and_again():
    eager, model, x = planned(p=0.25)
    with compiled_runs() as runs:
        assert_same(observe(model, (x,)), observe(eager, (x,)), **CLOSE)
    assert runs


def test_code_that_would_pass_the_peak_is_not_run():
    eager, model, x = planned()
    with patch.object(inductor, "compiled", return_value=inductor.Compiled(pytest.fail, 2**20)):
        assert_same(observe(model, (x,)), observe(eager, (x,)), **CLOSE)
    assert measured_bytes(model, x) <= model.plan.summary.peak_bytes


def test_if_the_compiler_fails_the_ops_run_one_by_one():
    eager, model, x = planned()
    with (
        patch.dict(inductor._compiled, clear=True),
        patch.object(inductor, "_built", side_effect=RuntimeError("no C++ compiler")),
        pytest.warns(UserWarning, match=r"no C\+\+ compiler.*one by one"),
    ):
        assert_same(observe(model, (x,)), observe(eager, (x,)), **CLOSE)


def function_of(body, is_spent):
    like = inductor.Input.like(torch.empty(64, 64), is_spent)
    return inductor.Function((body, is_spent), lambda: body, (like,))


@pytest.mark.parametrize("is_spent", [False, True])
def test_the_account_is_what_the_code_allocates_and_survives_the_cache_on_disk(is_spent):
    def body(t):
        doubled = t * 2
        return [(doubled @ doubled).relu()]

    function, kept = function_of(body, is_spent), torch.ones(64, 64)
    code = inductor.compiled(function, 2**20)
    found_bytes = peak_bytes(lambda: code.run([kept.clone() if is_spent else kept]))
    assert code.peak_bytes == found_bytes - is_spent * kept.nbytes == (2 - is_spent) * kept.nbytes
    assert kept.eq(1).all()
    with patch.dict(inductor._compiled, clear=True):
        assert inductor.compiled(function, 2**20).peak_bytes == code.peak_bytes


@pytest.mark.parametrize("body", [lambda t: [t.t()], lambda t: [t + 1] * 2, lambda t: [t.det()]])
def test_results_that_share_memory_and_kernels_that_allocate_have_no_account(body):
    assert inductor.compiled(function_of(body, False), 2**30).run is None
