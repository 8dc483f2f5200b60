import pytest

import meshplan
from meshplan.service.db import tables
from tests.solver.graphs import mlp

GRAPH = mlp(rows=4096, width=1024, hidden=4096, blocks=1)


def turn(api, jobs=(), **fields):
    body = {"graph": GRAPH.model_dump(mode="json"), "devices": "h100:4", "global_batch": 64}
    return api.post("/v1/setups", json=body | {"jobs": [job.id for job in jobs]} | fields)


def jobs_in(api, reply, state="solving"):
    setups = [setup for setup in reply.json()["setups"] if setup["state"] == state]
    return [api.parts.jobs.get("default", setup["job_id"]) for setup in setups]


def test_candidates_are_jobs_for_as_many_workers_as_there_are(inside):
    api = inside()
    api.desk.run(tables.workers.insert().values([{"id": name, "beats": 0} for name in "abc"]))
    reply = turn(api, max_solves=4)
    first = jobs_in(api, reply)
    assert (reply.status_code, len(first)) == (202, 3)
    assert jobs_in(api, turn(api, first, max_solves=4)) == first

    # Neither of these is cached, so only their ids keep them from being started again.
    api.desk.finish(first[0], "unknown")
    api.delete(f"/v1/jobs/{first[1].id}")
    (fourth,) = (job for job in jobs_in(api, turn(api, first, max_solves=4)) if job != first[2])
    api.desk.finish(first[2], "feasible", step_time_s=2.0)
    api.desk.finish(fourth, "feasible", step_time_s=1.0)
    reply = turn(api, [*first, fourth], max_solves=4)
    setups = reply.json()["setups"]
    assert (reply.status_code, setups[0]["job_id"]) == (200, fourth.id)
    assert {setup["state"] for setup in setups} == {"solved", "failed", "untried"}
    assert len(api.get("/v1/jobs").json()["jobs"]) == 4


@pytest.mark.parametrize(
    ("fields", "status", "words"),
    [
        ({"max_solves": 3}, 422, "MESHPLAN_MAX_SEARCH_SOLVES"),
        ({"max_solves": 2, "graph": "0" * 64}, 404, "No graph"),
    ],
)
def test_a_bad_search_is_refused(inside, fields, status, words):
    reply = turn(inside(max_search_solves=2), **fields)
    assert reply.status_code == status
    assert words in reply.json()["detail"]


@pytest.mark.parametrize("kind", ["sqlite"])
def test_a_search_on_the_service_gives_a_plan_with_its_graph(server):
    found = meshplan.search(
        GRAPH, "h100:2", "3GiB", global_batch=2**18, recipe="ddp", server=server.url
    )
    best = found.search.best
    assert best.accumulate > 1
    assert best.batch * best.accumulate == 2**18
    assert meshplan.verify(found.graph, found.plan).step_time_s == best.step_time_s
