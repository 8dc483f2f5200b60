import json

import pytest

from meshplan import InputError
from meshplan.service.api import access
from meshplan.service.db import tables, tokens
from meshplan.service.db.tokens import Tokens
from tests.schemas.examples import mlp


@pytest.fixture(autouse=True)
def tokens_count_at_once(monkeypatch):
    for module in (access, tokens):
        monkeypatch.setattr(module, "REFRESH_S", 0)


def bearer(token):
    return {"Authorization": f"Bearer {token}"}


def test_the_first_token_closes_the_service_and_revoking_it_does_not_open_it(inside):
    api = inside()
    keys = Tokens(api.service.engine)
    assert api.get("/v1/jobs").status_code == 200
    token = keys.create("team")
    assert token.rpartition("_")[2] not in str(api.desk.run(tables.tokens.select()))
    assert api.get("/v1/jobs", headers=bearer(token)).status_code == 200
    assert api.get("/v1/jobs", headers=bearer(token[:-1])).status_code == 401

    keys.revoke(keys.all()[0].id)
    assert api.get("/v1/jobs", headers=bearer(token)).status_code == 401
    for path, methods in api.get("/openapi.json").json()["paths"].items():
        for method in methods:
            reply = api.request(method, path)
            expected = (401, "Bearer") if path.startswith("/v1/") else (200, None)
            assert (reply.status_code, reply.headers.get("WWW-Authenticate")) == expected
    with pytest.raises(InputError, match="no name for a project"):
        keys.create("My Team")


def test_a_project_cannot_see_anothers_things_even_by_their_names(inside):
    api, graph = inside(), mlp()
    mine, theirs = (bearer(Tokens(api.service.engine).create(name)) for name in "pq")
    job_id = api.submit(graph, mine).json()["id"]
    job = api.desk.finish(api.desk.jobs.get("p", job_id), "optimal")
    by_hash = json.dumps({"graph": graph.hash, "devices": "h100:4"})
    for method, path, body in [
        ("HEAD", f"/v1/graphs/{graph.hash}", None),
        ("GET", f"/v1/graphs/{graph.hash}", None),
        ("GET", f"/v1/graphs/{graph.hash}/plans", None),
        ("GET", f"/v1/jobs/{job.id}", None),
        ("DELETE", f"/v1/jobs/{job.id}", None),
        ("GET", f"/v1/plans/{job.plan_id}", None),
        ("POST", "/v1/jobs", by_hash),
    ]:
        replies = [api.request(method, path, content=body, headers=who) for who in (theirs, mine)]
        assert [reply.status_code for reply in replies] == [404, 200], path
    for things in ("jobs", "plans"):
        lists = [api.get(f"/v1/{things}", headers=who).json()[things] for who in (theirs, mine)]
        assert list(map(len, lists)) == [0, 1]
    assert api.submit(graph, theirs).json()["state"] == "queued"


def test_with_no_tokens_a_page_on_another_site_cannot_drive_it(inside):
    api, link = inside(allowed_hosts="planner.test"), {"Sec-Fetch-Dest": "document"}
    for method, headers, status in [
        ("POST", {"Origin": "http://other.test"}, 403),
        ("POST", {"Origin": "http://127.0.0.1:9"}, 403),
        ("POST", {"Origin": "null"}, 403),
        ("POST", {"Sec-Fetch-Site": "cross-site"} | link, 403),
        ("GET", {"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Dest": "script"}, 403),
        ("GET", {"Host": "other.test:8000"}, 403),  # Its name, pointed at our address.
        ("POST", {"Host": "other.test:8000", "Origin": "http://other.test:8000"}, 403),
        ("POST", {"Origin": "http://127.0.0.1:8000", "Sec-Fetch-Site": "same-origin"}, 202),
        ("GET", {"Sec-Fetch-Site": "cross-site"} | link, 200),
        ("GET", {"Host": "planner.test"}, 200),
        ("GET", {"Host": "[::1]:8000"}, 200),
    ]:
        reply = (
            api.submit(mlp(), headers) if method == "POST" else api.get("/v1/jobs", headers=headers)
        )
        assert reply.status_code == status, headers


def test_beyond_loopback_it_is_open_only_if_told_to_be(inside):
    by_name = {"Host": "planner.test"}
    assert inside(is_exposed=True).get("/v1/jobs", headers=by_name).status_code == 401
    api = inside(is_exposed=True, no_auth=True)
    assert api.get("/v1/jobs", headers=by_name).status_code == 200
    assert api.get("/v1/jobs", headers=by_name | {"User-Agent": "Mozilla/5"}).status_code == 403
