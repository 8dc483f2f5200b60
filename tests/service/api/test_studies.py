"""Studies as series of jobs, with the test playing the worker."""

import pytest

import meshplan
from meshplan import SetupRequest
from meshplan.schemas.plan import Answer
from meshplan.service.db import tables
from meshplan.solver.studies.setups import search_setups
from tests.service.canned import canned_plan
from tests.solver.graphs import mlp

GRAPH = mlp(rows=4096, width=1024, hidden=4096, blocks=1)


def turn(api, jobs=(), **fields):
    body = {"graph": GRAPH.model_dump(mode="json"), "devices": "h100:4", "global_batch": 64}
    return api.post("/v1/setups", json=body | {"jobs": [job.id for job in jobs]} | fields)


def jobs_in(api, reply, state="solving"):
    setups = [setup for setup in reply.json()["setups"] if setup["state"] == state]
    return [api.service.jobs.get("default", setup["job_id"]) for setup in setups]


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


@pytest.mark.filterwarnings("ignore:A bound of")  # No real plan is as fast as this answer.
def test_a_set_up_keeps_its_job_when_a_later_answer_rules_it_out(inside):
    api = inside()
    api.desk.run(tables.workers.insert().values([{"id": name, "beats": 0} for name in "ab"]))
    first, second = jobs_in(api, turn(api))
    api.desk.finish(first, "feasible", step_time_s=1e-12)
    reply = turn(api, [first, second])
    assert (reply.status_code, jobs_in(api, reply)) == (202, [second])


def test_the_service_tries_the_set_ups_that_a_local_search_does(inside):
    def time_s(request):
        return 1 / request.options.accumulate + len(request.mesh)

    def solve(graph, request, start):
        here.append(request)
        plan = canned_plan(request, step_time_s=time_s(request))
        return Answer(plan.summary, plan)

    api, here, jobs = inside(), [], []
    search_setups(GRAPH, SetupRequest(graph=GRAPH, devices="h100:4", global_batch=64), solve)
    while started := jobs_in(api, turn(api, jobs)):
        jobs += [api.desk.finish(j, "feasible", step_time_s=time_s(j.request)) for j in started]
    assert [job.request for job in jobs] == here and len(here) == 8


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


@pytest.mark.parametrize("kind", ["sqlite"])
def test_the_service_finds_the_largest_batch_in_ordinary_jobs(server):
    asked = {"largest": "batch", "recipe": "ddp", "time_limit": "1m", "server": server.url}
    found = meshplan.search(GRAPH, "2xH100", "3GiB", **asked)
    largest = found.search.largest
    assert (largest.limit, largest.is_proved) == ("memory", True)
    assert largest.size < largest.refused < 1.02 * largest.size
    assert (found.search.best.batch, len(found.search.jobs) > 1) == (largest.size, True)
    assert meshplan.verify(found.graph, found.plan).peak_bytes <= 3 * 2**30


@pytest.mark.parametrize("kind", ["sqlite"])
def test_a_pipelines_stages_are_jobs_and_its_plan_is_stored_and_found_again(server):
    graph = mlp(rows=8, width=64, hidden=64, blocks=7, optimizer=False)
    asked = {
        "global_batch": 32,
        "micro_batch": 8,
        "degrees": "pp=2,vpp=1,tp=1",
        "server": server.url,
    }
    found = meshplan.search(graph, "h100:4", **asked)
    assert (found.search.best.schedule, len(found.plan.pipeline.stages)) == ("1f1b", 2)
    assert meshplan.verify(found.graph, found.plan).step_time_s == found.search.best.step_time_s
    assert meshplan.search(graph, "h100:4", **asked).search == found.search
    with meshplan.Client(server.url) as client:
        assert {job.id for job in client.list_jobs()} >= set(found.search.jobs)
        assert client.get_plan(found.plan.id).pipeline == found.plan.pipeline


def test_a_stage_that_found_no_plan_in_time_is_not_solved_again(inside):
    api, graph = inside(), mlp(rows=8, width=64, hidden=64, blocks=7, optimizer=False)
    fields = {"graph": graph.model_dump(mode="json"), "options": {"degrees": "pp=2,vpp=1,tp=1"}}
    for _ in range(3):
        reply = turn(api, micro_batch=8, **fields)
        for job in jobs_in(api, reply):
            api.desk.finish(job, "unknown")
    assert (reply.status_code, len(reply.json()["jobs"])) == (200, 2)
    assert reply.json()["setups"][0]["verdict"] == "no plan was found that fits"


def test_a_frontier_is_a_series_of_jobs(inside):
    api = inside()
    body = {"graph": GRAPH.model_dump(mode="json"), "devices": "h100:4", "solves": 4}
    answers = [(1.0, 8 * 2**30), (3.0, 4 * 2**30), None, (2.0, 6 * 2**30)]
    for answer in answers:
        reply = api.post("/v1/frontier", json=body)
        assert (reply.status_code, reply.json()["ended"]) == (202, False)
        body["jobs"] = reply.json()["jobs"]
        job = api.desk.jobs.get("default", body["jobs"][-1])
        figures = dict(zip(("step_time_s", "peak_bytes"), answer or (), strict=False))
        api.desk.finish(job, "feasible" if answer else "unknown", **figures)
    reply = api.post("/v1/frontier", json=body)
    assert (reply.status_code, len(api.get("/v1/jobs").json()["jobs"])) == (200, 4)
    assert [point["step_time_s"] for point in reply.json()["points"]] == [3.0, 2.0, 1.0]


def test_cancelling_a_job_ends_its_frontier(inside):
    api = inside()
    body = {"graph": GRAPH.model_dump(mode="json"), "devices": "h100:4"}
    body["jobs"] = api.post("/v1/frontier", json=body).json()["jobs"]
    api.delete(f"/v1/jobs/{body['jobs'][0]}")
    reply = api.post("/v1/frontier", json=body)
    assert (reply.status_code, "was cancelled" in reply.json()["warnings"][0]) == (200, True)
