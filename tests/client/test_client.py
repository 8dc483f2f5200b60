"""What the client sends, and how it takes replies that today's service would not give."""

import gzip
import json
import random
from types import SimpleNamespace

import httpx
import pytest

from meshplan import Client, InputError, MeshplanError, ServiceError
from meshplan.client import connection
from meshplan.schemas.graph import Capture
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


@pytest.fixture(autouse=True)
def pauses(monkeypatch):
    """The client's sleeps, on a clock that only they move."""
    taken = []
    clock = SimpleNamespace(sleep=taken.append, monotonic=lambda: 1 + sum(taken), time=lambda: 0)
    monkeypatch.setattr(connection, "time", clock)
    return taken


def replying(*replies):
    """A handler that gives these replies, or raises these errors, and then the job."""
    left = list(replies)

    def handler(request):
        reply = left.pop(0) if left else httpx.Response(200, content=JOB.model_dump_json())
        if isinstance(reply, Exception):
            raise reply
        return reply

    return handler


def refusal(status, **headers):
    body = {"type": "about:blank", "title": "No", "status": status, "detail": "The cause."}
    return httpx.Response(status, json=body, headers=headers)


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


def test_it_backs_off_with_a_jitter_that_no_seed_fixes(pauses):
    failures = [httpx.ReadError("reset"), refusal(503), httpx.ConnectTimeout("")] * 3
    for _ in range(2):
        random.seed(0)
        assert client_of(replying(*failures)).get_job("j") == JOB
    first, second = pauses[:9], pauses[9:]
    for attempt, pause_s in enumerate(first):
        assert 0.5 <= pause_s / min(0.2 * 2**attempt, 10) <= 1
    assert first != second


@pytest.mark.parametrize(
    ("header", "least_s"), [("7", 7), ("Thu, 01 Jan 1970 00:00:09 GMT", 9), ("soon", 0), ("nan", 0)]
)
def test_it_honours_retry_after(pauses, header, least_s):
    assert client_of(replying(refusal(429, **{"Retry-After": header}))).get_job("j") == JOB
    assert least_s < sum(pauses) <= least_s + 0.2


@pytest.mark.parametrize(("answered", "patience_s"), [(False, 20), (True, 300)])
def test_it_gives_up_sooner_on_a_service_that_never_answered(pauses, answered, patience_s):
    with pytest.raises(ServiceError, match="No answer"):
        client_of(replying(*[refusal(503)] * answered, *[httpx.ConnectError("")] * 99)).get_job("j")
    assert sum(pauses) == pytest.approx(patience_s)


@pytest.mark.parametrize("status", [401, 403, 404, 413, 422, 429, 500])
def test_what_waiting_will_not_mend_is_raised_at_once_from_one_tree(pauses, status):
    with pytest.raises(MeshplanError, match="The cause") as caught:
        client_of(replying(refusal(status, **{"Retry-After": "3600"}))).get_job("j")
    assert (caught.type, pauses) == (InputError if status in (413, 422) else ServiceError, [])


def test_the_token_comes_from_the_environment_and_must_be_one_line(monkeypatch):
    monkeypatch.setenv("MESHPLAN_TOKEN", "secret\n")
    seen = []
    client_of(lambda request: seen.append(request) or httpx.Response(200)).has_graph("h")
    assert seen[0].headers["Authorization"] == "Bearer secret"
    with pytest.raises(InputError, match="Copy it again"):
        client_of(refuse, token="a\r\nX-Other: b")


def test_a_plan_gets_the_capture_of_the_callers_graph_whichever_the_service_stored():
    def handler(request):
        document = PLAN if "/plans/" in request.url.path else JOB
        return httpx.Response(200, content=document.model_dump_json(exclude={"capture"}))

    graph, client = GRAPH.model_copy(update={"capture": Capture(loss_fn=True)}), client_of(handler)
    assert client.plan(graph, "h100").capture == graph.capture
    assert client.plan(graph.hash, "h100").capture.derived
