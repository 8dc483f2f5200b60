import pytest

import meshplan
from tests.schemas.examples import mlp


@pytest.mark.parametrize("kind", ["sqlite"])
def test_pins_reach_the_plan_and_the_cache_key(server):
    graph, pins = mlp("pinned"), [{"op": "up", "recompute": "always"}]
    pinned, free = (
        server.await_end(server.submit(graph, devices="h100", options=options))
        for options in ({"pins": pins}, {})
    )
    plan = server.client.get_plan(pinned.plan_id)
    meshplan.verify(graph, plan)
    assert "up" in plan.choices.recomputed
    assert free.summary.step_time_s < pinned.summary.step_time_s
    assert server.submit(graph, devices="h100", options={"pins": pins}).id == pinned.id != free.id


def test_a_bad_pin_is_named(server):
    graph = mlp("badly pinned")
    body = {"graph": graph.model_dump(mode="json"), "devices": "h100"}
    refusal = server.http.post("/v1/jobs", json=body | {"options": {"pins": [{"op": "up"}]}})
    assert refusal.is_client_error
    assert "what it does" in refusal.json()["detail"]
    job = server.await_end(server.submit(graph, options={"pins": [{"op": "no", "preserve": True}]}))
    assert (job.state, "matches nothing" in job.error.detail) == ("failed", True)
