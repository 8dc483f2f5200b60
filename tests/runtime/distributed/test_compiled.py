"""With `compile=True`, GPT-2 and Llama keep their gradients and budgets, alone and on two ranks.

Every test runs in the cluster's processes, which count allocations and keep what they compiled.
"""

import copy
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
import transformers as hf
from torch import nn

import meshplan
from meshplan.runtime.compiling import inductor
from meshplan.runtime.measure import peak_bytes
from meshplan.schemas.request import Options
from meshplan.simulator.resolve import resolve_request
from meshplan.solver import solve
from tests.runtime.checks import assert_same, observe
from tests.runtime.distributed.cluster import CAN_MEASURE, held_bytes, pair, take_peak_bytes
from tests.runtime.distributed.models import whole
from tests.runtime.distributed.parameters.test_accumulation import planned_collectives
from tests.runtime.distributed.test_loop import collectives_in
from tests.runtime.schedules import forced_plan

TEXT = {"vocab_size": 64, "bos_token_id": 0, "eos_token_id": 0, "use_cache": False}
ROWS = 4


def build(name):
    torch.manual_seed(0)
    if name == "gpt2":
        still = {"attn_pdrop": 0, "embd_pdrop": 0, "resid_pdrop": 0}
        sizes = {"n_layer": 1, "n_embd": 16, "n_inner": 128, "n_head": 2, "n_positions": 16}
        return hf.GPT2LMHeadModel(hf.GPT2Config(**sizes, **still, **TEXT))
    sizes = {"hidden_size": 16, "intermediate_size": 128, "num_hidden_layers": 1}
    return hf.LlamaForCausalLM(hf.LlamaConfig(**sizes, num_attention_heads=2, **TEXT))


def batch(ranks):
    """A rank has the same rows on either mesh, so most of the compiled code is shared."""
    ids = torch.randint(64, (ROWS * ranks, 16), generator=torch.Generator().manual_seed(0))
    return {"input_ids": ids, "labels": ids}


def tight_plan(graph, ranks, **options):
    """A recipe's plan, with its own peak as its budget."""
    options = Options(fused=True, **options)
    plan = solve(graph, resolve_request(graph.hash, f"cpu:{ranks}", None, 20, options)).plan
    budget = {"memory_budget_bytes": plan.summary.peak_bytes}
    request = plan.request.model_copy(update=budget)
    summary = plan.summary.model_copy(update=budget | {"request": request})
    return meshplan.Plan.from_bytes(plan.model_copy(update={"summary": summary}).to_bytes())


def compiled_runs(action):
    """How often compiled code ran, among the chains that first ran in the action."""
    runs, real = [], inductor.compiled

    def counting(function, inputs):
        code = real(function, inputs)
        return code._replace(run=lambda *tensors: runs.append(1) or code.run(*tensors))

    with patch.object(inductor, "compiled", counting):
        action()
    return len(runs)


def stepping(name, path, ranks):
    mesh, given = pair(), batch(ranks)
    if dist.get_rank() >= ranks:
        return None
    eager, before = build(name), held_bytes()
    plan = meshplan.Plan.load(path)
    model = meshplan.apply(build(name), plan, mesh=mesh if ranks > 1 else None, compile=True)

    def step():
        model.zero_grad()
        model(**given).loss.backward()

    runs = compiled_runs(step)
    model.zero_grad()
    held_bytes(), take_peak_bytes()
    collectives = collectives_in(step)
    peak = take_peak_bytes() - before
    eager(**given).loss.backward()
    for ours, theirs in zip(model.parameters(), eager.parameters(), strict=True):
        assert (whole(ours.grad) - theirs.grad).norm() <= 1e-4 * theirs.grad.norm()
    return {"runs": runs, "peak_bytes": peak, "collectives": collectives}


@pytest.mark.parametrize("count", [1, 2])
@pytest.mark.parametrize("name", ["gpt2", "llama"])
def test_gradients_budget_and_collectives_are_kept(ranks, saved, name, count):
    graph = meshplan.capture(build(name), (), batch(count), optimizer="none")
    plan = tight_plan(graph, count, recipe="fsdp/block")
    assert any(step.do == "recompute" for step in plan.phases[1].steps)
    for found in ranks.run(stepping, name, saved(plan), count)[:count]:
        assert found["runs"] >= 2
        assert found["collectives"] == planned_collectives(plan, "forward", "backward")
        assert not CAN_MEASURE or found["peak_bytes"] <= plan.summary.memory_budget_bytes


class Gated(nn.Module):
    """Its layers are alike, and have names that would break any code which held them."""

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleDict({f"{i}'\"\nraise #": nn.Linear(64, 64) for i in range(3)})

    def forward(self, x):
        for layer in self.layers.values():
            x = nn.functional.dropout(layer(x), 0.25).tanh()
        return x.sum()


def gated():
    if dist.get_rank():
        return
    torch.manual_seed(0)
    eager, x, known = Gated(), torch.randn(128, 64), len(inductor._compiled)
    plan = forced_plan(meshplan.capture(eager, x, optimizer="none"), recompute=True)
    model = meshplan.apply(copy.deepcopy(eager), plan, compile=True)
    runs = compiled_runs(lambda: observe(model, (x,)))
    assert 0 < len(inductor._compiled) - known < runs
    assert_same(observe(model, (x,)), observe(eager, (x,)), rtol=1e-4, atol=1e-4)

    def assert_unfused():
        unfused = meshplan.apply(copy.deepcopy(eager), plan, compile=True)
        assert_same(observe(unfused, (x,)), observe(eager, (x,)))

    with patch.object(inductor, "compiled", lambda *_: inductor.Compiled(None, 2**40)):
        assert_unfused()
    with (
        patch.dict(inductor._compiled, clear=True),
        patch("torch._inductor.compile", side_effect=RuntimeError("no C++ compiler")),
        pytest.warns(UserWarning, match=r"no C\+\+ compiler.*one by one"),
    ):
        assert_unfused()


def test_like_chains_compile_once_dropout_is_eagers_and_large_or_failed_code_is_not_run(ranks):
    ranks.run(gated)


def allocating():
    if dist.get_rank():
        return
    x = torch.randn(64, 128)
    with torch.no_grad():
        code = inductor.compiled(lambda t: [t.softmax(1), t.sum(0)], [x])
        assert code.allocated_bytes >= peak_bytes(lambda: code.run(x)) >= x.nbytes
        assert code.allocated_bytes < 1.1 * x.nbytes
        assert inductor.compiled(lambda t: [t @ t.t()], [x]).allocated_bytes == float("inf")


def test_the_bytes_read_from_compiled_code_bound_what_it_allocates(ranks):
    ranks.run(allocating)
