"""A plan's id is taken from the JSON that the writer makes, which must be the plan's own."""

import hashlib
import json
import random

import pytest

from meshplan.schemas.graph import Graph
from meshplan.schemas.plan import Plan
from meshplan.solver.engines.clock import Clock
from meshplan.solver.search.incumbent import Incumbent
from meshplan.solver.search.outcome import OutcomeWriter
from meshplan.solver.space.space import Space
from tests.solver.graphs import devices, host, mlp, random_graph, request, with_variants
from tests.solver.model.test_model import random_schedule


def plan_of(graph, seed, on, state_share=0.0, **options):
    space = Space(graph, request(graph, on, **options), state_share=state_share)
    known = Incumbent(2**40).updated(random_schedule(space, random.Random(seed)), "recipes")
    return OutcomeWriter(space, Clock.start(1, None), None, False).outcome(known).plan


def hash_of_file(plan):
    content = json.loads(plan.to_bytes())
    for name in ("format", "capture"):
        content.pop(name, None)
    for name in ("plan_id", "solve_time_s"):
        content["summary"].pop(name, None)
    text = json.dumps(content, sort_keys=True, separators=(",", ":"))
    return hashlib.sha256(text.encode()).hexdigest()


@pytest.mark.parametrize("seed", range(12))
def test_a_plans_id_is_the_hash_of_its_file(seed):
    graph = mlp(blocks=6, cast=True) if seed % 2 else with_variants(random_graph(seed, layers=6))
    on = devices(*[(), (2,), (2, 2)][seed % 3], host=host(), latency_s=1e-2)
    plan = plan_of(graph, seed, on, state_share=seed % 4 / 3, accumulate=1 + seed // 6)
    read = Plan.from_bytes(plan.to_bytes())
    assert read == plan
    assert read.to_bytes() == plan.to_bytes()
    assert plan.summary.plan_id == read.id == hash_of_file(read)


def test_a_changed_copy_is_saved_and_named_as_it_now_is():
    plan = plan_of(mlp(), 0, devices(2))
    changed = plan.model_copy(update={"ordering": (), "values": plan.values[::-1]})
    assert Plan.from_bytes(changed.to_bytes()) == changed
    assert plan.id != changed.id == hash_of_file(changed)


@pytest.mark.parametrize("odd", ["é", "\x7f", "\x1f\n", '"\\/', "\U0001f600"])
def test_the_id_holds_for_any_characters_in_names(odd):
    text = mlp().to_bytes().decode().replace('"t1', json.dumps(odd)[:-1])
    plan = plan_of(Graph.from_bytes(text.encode()), 0, devices(2))
    assert odd in plan.tensors
    assert plan.summary.plan_id == hash_of_file(Plan.from_bytes(plan.to_bytes()))
