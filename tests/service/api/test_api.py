import gzip
import json
import re
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import pytest

import meshplan
from meshplan import InputError, NoPlanError, ServiceError
from meshplan.schemas.graph import Capture
from meshplan.schemas.job import JobRequest
from meshplan.service.db import tables
from meshplan.service.db.migrations import opened
from meshplan.service.settings import Settings
from tests.schemas.examples import DEVICES_FILE, ROOT, mlp, mlp_json
from tests.service.running import eventually, is_gone

ABSENT = "f" * 64


def job_body(**changes):
    return json.dumps({"graph": mlp_json(), "devices": "h100:4"} | changes).encode()


def test_a_graph_is_stored_once_and_found_by_hash(server):
    graph = mlp("stored")
    path = f"/v1/graphs/{graph.hash}"
    assert server.http.head(path).status_code == 404
    retitled = graph.model_copy(update={"title": "other"})
    for body in (graph.to_bytes(), gzip.compress(retitled.to_bytes())):
        assert server.http.post("/v1/graphs", content=body).json() == {"hash": graph.hash}
    assert server.http.head(path).status_code == 200
    assert server.client.get_graph(graph.hash) == graph
    plain = server.http.get(path, headers={"Accept-Encoding": "identity"})
    assert ("content-encoding" in plain.headers, plain.content) == (False, graph.to_bytes())


def test_a_job_is_solved_verified_and_then_served_from_the_cache(server):
    graph = mlp("solved").model_copy(update={"capture": Capture(loss_fn=True)})
    body = job_body(graph=graph.model_dump(mode="json"), memory="7GiB", time_limit_s=30)
    accepted = server.http.post("/v1/jobs", content=body)
    assert accepted.status_code == 202
    job = server.http.get(accepted.headers["Location"], params={"wait": 60}).json()
    assert (job["state"], job["summary"]["status"]) == ("succeeded", "optimal")
    plan = server.client.get_plan(job["plan_id"])
    assert (plan.id, plan.capture) == (job["plan_id"], graph.capture)
    assert meshplan.verify(graph, plan).peak_bytes == job["summary"]["peak_bytes"] <= 7 * 2**30

    again = server.http.post("/v1/jobs", content=job_body(graph=graph.hash, memory=7 * 2**30))
    assert (again.status_code, again.json()) == (200, job)
    assert server.http.delete(accepted.headers["Location"]).json() == job
    components = server.http.get("/openapi.json").json()["components"]
    jsonschema.validate(job, {"$ref": "#/components/schemas/Job", "components": components})


def test_many_ranks_get_one_plan(server):
    with ThreadPoolExecutor(16) as pool:
        plans = list(pool.map(lambda _: server.client.plan(mlp("ranks"), "h100:4"), range(32)))
    assert len({plan.id for plan in plans}) == 1
    assert meshplan.plan(mlp("ranks"), "h100:4", server=server.url) == plans[0]


def test_a_damaged_plan_or_graph_is_replaced_behind_the_clients_back(server):
    graph = mlp("damaged")
    first = server.client.plan(graph, "h100:4")
    with opened(Settings(database=server.place)) as engine, engine.begin() as transaction:
        transaction.execute(tables.plans.update().filter_by(id=first.id).values(content=b"{}"))
        transaction.execute(tables.graphs.update().filter_by(hash=graph.hash).values(content=b""))
    again = server.client.plan(graph, "h100:4")
    assert meshplan.verify(graph, again).step_time_s == first.summary.step_time_s


def test_a_request_that_cannot_fit_succeeds_without_a_plan(server):
    job = server.await_end(server.submit(mlp("tight"), memory="2.1GiB"))
    assert (job.state, job.summary.status, job.plan_id) == ("succeeded", "infeasible", None)
    with pytest.raises(NoPlanError, match="It fits in") as refusal:
        server.client.plan(mlp("tight"), "h100:4", "2.1GiB")
    assert server.client.plan(mlp("tight"), "h100:4", refusal.value.summary.min_memory_bytes)


def test_what_the_solver_refuses_is_bad_input(server):
    with pytest.raises(InputError, match="65536 rows"):
        server.client.plan(mlp("refused"), "h100:1x100000", inputs="local")


def test_plans_are_listed_filtered_and_paged(server):
    graph = mlp("listed")
    one, two, own = (
        server.client.plan(graph, devices).summary
        for devices in ("h100", "h100:8", meshplan.Devices.load(DEVICES_FILE))
    )
    assert list(server.client.list_plans(graph.hash)) == [own, two, one]
    assert list(server.client.list_plans(graph.hash, devices="H100:1x8")) == [two]
    assert list(server.client.list_plans(graph.hash, devices="two workstations")) == [own]
    within = list(server.client.list_plans(graph.hash, memory=one.peak_bytes - 1))
    assert two in within and one not in within
    path = f"/v1/graphs/{graph.hash}/plans"
    first = server.http.get(path, params={"limit": 2}).json()
    rest = server.http.get(path, params={"limit": 2, "cursor": first["next_cursor"]}).json()
    assert ([p["plan_id"] for p in rest["plans"]], rest["next_cursor"]) == ([one.plan_id], None)
    assert server.http.get(path, params={"cursor": "x"}).status_code == 422


def test_the_api_answers_while_the_worker_is_busy_and_a_cancel_frees_it(server):
    with server.frozen_solver() as solver, ThreadPoolExecutor() as pool:
        busy = server.submit(mlp("busy"), time_limit_s=600)
        server.await_state(busy, "running")
        eventually(lambda: server.client.get_job(busy.id).progress)
        updates = []
        asked = JobRequest(graph=mlp("busy"), devices="h100:4", time_limit_s=600)
        waiter = pool.submit(server.client.solve, asked, updates.append)
        assert eventually(lambda: updates)[0].id == busy.id
        low, high = server.submit(mlp("low")), server.submit(mlp("high"))
        assert server.submit(mlp("high"), priority=1).id == high.id
        assert server.client.get_job(low.id, wait_s=0.5).state == "queued"
        assert server.http.get("/readyz").json()["status"] == "ok"

        assert server.client.cancel_job(busy.id).state == "cancelled"
        with pytest.raises(ServiceError, match="cancelled"):
            waiter.result()
        eventually(lambda: is_gone(solver))
    assert server.await_end(high).finished_at < server.await_end(low).finished_at


def test_the_api_answers_while_a_large_graph_is_checked(server):
    small, large = (mlp("x" * size) for size in (200_000, 200_001))
    assert server.client.upload_graph(small) == small.hash
    (reader,) = server.descendants("anyio.to_process")
    reader.suspend()
    with ThreadPoolExecutor() as pool:
        try:
            upload = pool.submit(server.client.upload_graph, large)
            assert server.await_end(server.submit(mlp("meanwhile"))).plan_id
            assert not upload.done()
        finally:
            reader.resume()
    assert upload.result() == large.hash
    refused = server.http.post("/v1/graphs", json=mlp_json() | {"titel": "x" * 200_000})
    assert "Did you mean 'title'" in refused.json()["detail"]


ERRORS = {
    "not JSON": ("POST /v1/graphs", b"{", 422, "not JSON"),
    "deep": ("POST /v1/graphs", b"[" * 100_000, 422, "nested"),
    "cut gzip": ("POST /v1/graphs", gzip.compress(job_body())[:-9], 422, "damaged"),
    "gzip twice": ("POST /v1/graphs", gzip.compress(gzip.compress(b"{}")), 422, "twice"),
    "large": ("POST /v1/graphs", b" " * (2**20 + 1), 413, "1.00 MiB"),
    "large inside": ("POST /v1/graphs", gzip.compress(b" " * 2**21), 413, "1.00 MiB"),
    "filler": ("POST /v1/graphs", gzip.compress(bytes(2**20)), 422, "no object"),
    "NaN": ("POST /v1/jobs", job_body(time_limit_s=float("nan")), 422, "finite"),
    "surrogate": ("POST /v1/jobs", job_body(devices="\ud800"), 422, "devices"),
    "odd format": ("POST /v1/jobs", job_body(format="\ud800"), 422, "format"),
    "long size": ("POST /v1/jobs", job_body(memory="9" * 500_000 + "!"), 422, "not a size"),
    "vast mesh": ("POST /v1/jobs", job_body(options={"mesh": [10**4000] * 2}), 422, "mesh"),
    "long limit": ("POST /v1/jobs", job_body(time_limit_s=1e6), 422, "at most 3600 s"),
    "path": ("POST /v1/jobs", job_body(devices=str(DEVICES_FILE)), 422, "names no devices"),
    "no graph": ("POST /v1/jobs", job_body(graph=ABSENT), 404, "POST it"),
    "no job": ("GET /v1/jobs/nope?wait=30", None, 404, "No job"),
    "no job to cancel": ("DELETE /v1/jobs/nope", None, 404, "No job"),
    "bad wait": ("GET /v1/jobs/nope?wait=nan", None, 422, "wait"),
    "no plan": (f"GET /v1/plans/{ABSENT}", None, 404, "No plan"),
    "no plans": (f"GET /v1/graphs/{ABSENT}/plans", None, 404, "No graph"),
    "NUL": ("GET /v1/jobs/a%00", None, 422, "NUL"),
    "no route": ("GET /v2", None, 404, "/docs"),
    "no method": ("PUT /v1/jobs", None, 405, "/docs"),
}


@pytest.mark.parametrize("case", ERRORS)
def test_errors_are_problem_documents(server, case):
    route, body, status, words = ERRORS[case]
    response = server.http.request(*route.split(), content=body)
    assert response.headers["Content-Type"] == "application/problem+json"
    assert response.status_code == response.json()["status"] == status
    assert words in response.json()["detail"]


def test_the_openapi_document_is_whole_and_has_the_documented_operations(server):
    response = server.http.get("/openapi.json")
    document = response.json()
    served = {
        (f"{method.upper()} {path}", operation["operationId"])
        for path, methods in document["paths"].items()
        for method, operation in methods.items()
    }
    manual = (ROOT / "docs/reference.md").read_text()
    assert served == set(re.findall(r"^\| `([A-Z]+ /\S+)` \| `(\w+)` \|", manual, re.MULTILINE))
    named = set(re.findall(r"#/components/schemas/([\w-]+)", response.text))
    assert {"JobRequest", "Problem", "Plan"} <= named <= set(document["components"]["schemas"])
    assert server.http.get("/docs").status_code == server.http.get("/healthz").status_code == 200
