"""What the client sends, and how it takes replies that today's service would not give."""

import gzip
import json

import httpx
import pytest

from meshplan import Client, InputError, ServiceError
from meshplan.schemas.job import Job
from meshplan.simulator.resolve import resolve_request
from tests.schemas.examples import mlp
from tests.service.canned import canned_plan

GRAPH = mlp()
PLAN = canned_plan(resolve_request(GRAPH.hash, "h100"))
JOB = Job(
    id="j",
    state="succeeded",
    request=PLAN.request,
    summary=PLAN.summary,
    plan_id=PLAN.id,
    created_at=0,
)


def from_the_future(document):
    content = document.model_dump(mode="json") | {"novelty": 1}
    content["summary"]["request"]["options"]["novelty"] = 1
    return content


def client_of(handler, **arguments):
    return Client("http://127.0.0.1/base", transport=httpx.MockTransport(handler), **arguments)


@pytest.mark.parametrize("is_stored", [True, False])
def test_it_asks_by_hash_before_uploading_and_ignores_unknown_fields(is_stored):
    replies = {
        f"HEAD /base/v1/graphs/{GRAPH.hash}": httpx.Response(200 if is_stored else 404),
        "POST /base/v1/graphs": httpx.Response(200, json={"hash": GRAPH.hash, "novelty": 1}),
        "POST /base/v1/jobs": httpx.Response(200, json=from_the_future(JOB)),
        f"GET /base/v1/plans/{PLAN.id}": httpx.Response(200, json=from_the_future(PLAN)),
    }
    if is_stored:
        del replies["POST /base/v1/graphs"]
    sent = {}

    def handler(request):
        sent[route := f"{request.method} {request.url.path}"] = request
        return replies[route]

    with client_of(handler, token="secret") as client:
        assert client.plan(GRAPH, "h100").id == PLAN.id
    assert list(sent) == list(replies)
    submission = sent["POST /base/v1/jobs"]
    assert submission.headers["Authorization"] == "Bearer secret"
    # No defaults, so a newer client also works with an older service.
    assert json.loads(gzip.decompress(submission.content)) == {
        "format": "meshplan.job-request/1",
        "graph": GRAPH.hash,
        "devices": "h100",
    }


def test_it_follows_pages():
    def handler(request):
        cursor = {None: "second", "second": None}[request.url.params.get("cursor")]
        summary = PLAN.summary.model_dump(mode="json")
        return httpx.Response(200, json={"plans": [summary], "next_cursor": cursor})

    assert list(client_of(handler).list_plans(GRAPH.hash)) == [PLAN.summary] * 2


def refuse(request):
    raise httpx.ConnectError("Connection refused")


@pytest.mark.parametrize(
    ("handler", "words"),
    [
        (refuse, "No answer from http://127.0.0.1/base .*meshplan serve"),
        (lambda _: httpx.Response(502, html="<h1>Oops</h1>"), "answered 502 Bad Gateway"),
        (lambda _: httpx.Response(200, html="<h1>Welcome</h1>"), "sent no Job"),
    ],
)
def test_something_that_is_not_the_service_is_a_service_error(handler, words):
    with pytest.raises(ServiceError, match=words):
        client_of(handler).get_job("j")


@pytest.mark.parametrize("url", ["localhost:8000", "", "http://", "http://localhost:port"])
def test_a_bad_url_is_bad_input(url):
    with pytest.raises(InputError, match="http://HOST:PORT"):
        Client(url)
