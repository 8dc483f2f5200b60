"""On two ranks, a fused and compiled Llama keeps its gradients, budget and collectives."""

import pytest
import torch
import torch.distributed as dist
import transformers as hf

import meshplan
from meshplan.schemas.request import Options
from meshplan.simulator.resolve import resolve_request
from meshplan.solver import solve
from tests.runtime.compiling.cases import at_its_peak, compiled_runs, quickly_built
from tests.runtime.distributed.cluster import CAN_MEASURE, held_bytes, pair, take_peak_bytes
from tests.runtime.distributed.models import whole
from tests.runtime.distributed.parameters.test_accumulation import planned_collectives
from tests.runtime.distributed.test_loop import collectives_in

TEXT = {"vocab_size": 64, "bos_token_id": 0, "eos_token_id": 0, "use_cache": False}


def build():
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 128, "num_hidden_layers": 1}
    return hf.LlamaForCausalLM(hf.LlamaConfig(**sizes, num_attention_heads=2, **TEXT))


def batch():
    ids = torch.randint(64, (8, 16), generator=torch.Generator().manual_seed(0))
    return {"input_ids": ids, "labels": ids}


def stepping(path, compiles):
    mesh, given = pair(), batch()
    if dist.get_rank() >= 2:
        return None
    eager, before = build(), held_bytes()
    model = meshplan.apply(build(), meshplan.Plan.load(path), mesh=mesh, compile=compiles)

    def step():
        model.zero_grad()
        model(**given).loss.backward()

    with quickly_built(), compiled_runs() as runs:
        step()
    model.zero_grad()
    held_bytes(), take_peak_bytes()
    collectives = collectives_in(step)
    peak = take_peak_bytes() - before
    eager(**given).loss.backward()
    for ours, theirs in zip(model.parameters(), eager.parameters(), strict=True):
        assert (whole(ours.grad) - theirs.grad).norm() <= 1e-4 * theirs.grad.norm()
    return {"runs": len(runs), "peak_bytes": peak, "collectives": collectives}


@pytest.mark.parametrize(("recipe", "compiles"), [("fsdp/block", True), ("fsdp+tp/block", False)])
@pytest.mark.thorough
def test_gradients_budget_and_collectives_are_kept(ranks, saved, recipe, compiles):
    graph = meshplan.capture(build(), (), batch(), optimizer="none", fused=True)
    request = resolve_request(graph.hash, "cpu:2", None, 20, Options(fused=True, recipe=recipe))
    plan = at_its_peak(solve(graph, request).plan)
    assert any(step.do == "recompute" for step in plan.phases[1].steps)
    for found in ranks.run(stepping, saved(plan), compiles)[:2]:
        assert found["runs"] >= 2 * compiles
        assert found["collectives"] == planned_collectives(plan, "forward", "backward")
        assert not CAN_MEASURE or found["peak_bytes"] <= plan.summary.memory_budget_bytes
