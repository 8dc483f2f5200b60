"""The pages' guards, and the routes for ONNX and YAML, with no browser or worker."""

import gzip
import html
import json
import re

import pytest

from meshplan.adapters.onnx import read_onnx
from meshplan.schemas.graph import Graph
from meshplan.schemas.job import JobRequest
from meshplan.schemas.request import Options
from meshplan.service.api import access
from meshplan.service.db import tokens
from meshplan.service.db.tokens import Tokens
from meshplan.service.jobs import captures
from meshplan.service.jobs.packaged import PACKAGED
from meshplan.service.pages import jobs as job_pages
from meshplan.service.pages.forms import Form
from meshplan.simulator.resolve import resolve_job_request
from meshplan.solver.studies.rebatch import batch_of
from tests.adapters.onnx.models import convnet
from tests.report.plans import HOSTILE_NAMES, named
from tests.report.test_page import Page
from tests.schemas.examples import MLP_FILE, mlp
from tests.schemas.test_saved_files import DEVICES_YAML
from tests.service.running import eventually
from tests.service.worker.test_captures import TINY

OWN = {"Origin": "http://127.0.0.1:8000", "Sec-Fetch-Site": "same-origin"}
pytestmark = pytest.mark.parametrize(
    "kind", ["sqlite", pytest.param("postgresql", marks=pytest.mark.thorough)]
)


@pytest.fixture
def api(inside, monkeypatch):
    for module in (access, tokens):
        monkeypatch.setattr(module, "REFRESH_S", 0)
    made = inside(max_body_bytes=2**20)
    made.follow_redirects = False
    return made


def sign_in(api, project, **fields):
    token = Tokens(api.service.engine).create(project)
    return token, api.post("/ui/sign-in", data={"token": token, **fields}, headers=OWN)


def send_form(api, headers=OWN, files=(), **fields):
    files = {"graph": ("g.json", MLP_FILE.read_bytes()), **dict(files)}
    return api.post("/ui/jobs", data={"devices": "h100:4"} | fields, files=files, headers=headers)


def test_with_tokens_a_browser_signs_in_until_its_token_is_revoked(api):
    keys = Tokens(api.service.engine)
    keys.create("other")
    assert api.get("/ui/plans").headers["Location"] == "/ui/sign-in?next=%2Fui%2Fplans"
    assert api.post("/ui/sign-in", data={"token": "mp_wrong"}, headers=OWN).status_code == 401
    token, reply = sign_in(api, "team", next="/ui/plans")
    assert reply.headers["Location"] == "/ui/plans"
    assert "HttpOnly" in reply.headers["Set-Cookie"]
    page = api.get("/")
    assert ("team" in page.text, token in page.text) == (True, False)
    assert "frame-ancestors 'none'" in page.headers["Content-Security-Policy"]
    keys.revoke(token)
    assert (api.get("/").status_code, api.get("/v1/jobs").status_code) == (303, 401)


@pytest.mark.parametrize("elsewhere", ["//other.test", "https://other.test/ui/", "/ui/\r\nA: b"])
def test_signing_in_leads_only_to_our_own_pages(api, elsewhere):
    assert sign_in(api, "team", next=elsewhere)[1].headers["Location"] == "/"


@pytest.mark.parametrize("has_tokens", [False, True])
def test_another_site_cannot_use_the_forms(api, has_tokens):
    foreign = [
        {"Origin": "http://127.0.0.1:9"},
        {"Origin": "null"},
        {"Sec-Fetch-Site": "cross-site"},
    ]
    if has_tokens:
        token, _ = sign_in(api, "team")
        foreign.append({})
    job = send_form(api).headers["Location"]
    for headers in foreign:
        replies = [send_form(api, headers), api.post(f"{job}/cancel", headers=headers)]
        replies.append(api.submit(mlp(), headers))
        if has_tokens:
            replies.append(api.post("/ui/sign-in", data={"token": token}, headers=headers))
        assert {reply.status_code for reply in replies} == {403}, headers
    assert [job["state"] for job in api.get("/v1/jobs").json()["jobs"]] == ["queued"]
    api.post(f"{job}/cancel", headers=OWN)
    assert "Cancelled" in api.get(job).text


def test_the_pages_keep_projects_apart(api):
    sign_in(api, "p")
    job_id = send_form(api).headers["Location"].rpartition("/")[2]
    plan_id = api.desk.finish(api.desk.jobs.get("p", job_id), "optimal").plan_id
    assert job_id in api.get("/ui/jobs").text and plan_id in api.get("/ui/plans").text
    question = send_form(api, do="frontier").headers["Location"]
    sign_in(api, "q")
    for path in (
        *(f"/ui/jobs/{job_id}", f"/?job={job_id}", f"/ui/compare?plan={plan_id}&plan={plan_id}"),
        *(question, f"{question}/csv", f"/?question={question.rpartition('/')[2]}"),
        *(f"/v1/plans/{plan_id}/report", f"/v1/plans/{plan_id}/launch"),
    ):
        assert api.get(path).status_code == 404, path
    for path in (f"/ui/jobs/{job_id}/cancel", f"/ui/jobs/{job_id}/what-fits", f"{question}/stop"):
        assert api.post(path, headers=OWN).status_code == 404
    lists = "".join(api.get(path).text for path in ("/", "/ui/jobs", "/ui/plans"))
    assert job_id not in lists and plan_id not in lists and question not in lists


def test_the_form_takes_yaml_and_explains_bad_input(api):
    files = {"devices_file": ("d", DEVICES_YAML), "pins": ("p", "- {op: up, recompute: never}")}
    job = send_form(api, files=files, mesh="4", memory="20 GiB").headers["Location"]
    request = api.get(job.replace("ui", "v1")).json()["request"]
    assert (request["devices"]["name"], request["options"]["mesh"]) == ("two workstations", [4])
    assert request["options"]["pins"][0]["op"] == "up"
    reply = send_form(api, memory="<b>lots")
    assert (reply.status_code, "is not a size" in reply.text) == (422, True)
    assert f'name="graph_hash" value="{mlp().hash}"' in reply.text
    assert 'value="&lt;b&gt;lots"' in reply.text and "<b>lots" not in reply.text
    assert send_form(api, files={"graph": ("g", b" " * 2**21)}).status_code == 413
    for headers in ({}, {"Content-Type": "multipart/form-data; boundary=x"}):
        assert api.post("/ui/jobs", content=b"no form", headers=OWN | headers).status_code == 422


def test_a_job_may_be_asked_for_in_yaml(api):
    graph_hash = api.post("/v1/graphs", content=MLP_FILE.read_text().encode("utf-16")).json()[
        "hash"
    ]
    body = f"graph: '{graph_hash}'\ndevices:\n  " + DEVICES_YAML.replace("\n", "\n  ")
    reply = api.post("/v1/jobs", content=body, headers={"Content-Type": "application/yaml"})
    assert reply.json()["request"]["devices"]["memory_bytes"] == 25 * 10**9


def test_an_onnx_model_is_stored_as_its_graph(api):
    made = convnet()
    made.doc_string = "As large as one with weights. " * 2**14
    data = made.SerializeToString()
    expected = read_onnx(data, {"batch": 8, "side": 32}).hash
    for body in (data, gzip.compress(data)):
        reply = api.post("/v1/graphs?dim=batch=8&dim=side=32", content=body)
        assert reply.json() == {"hash": expected}
    assert "?dim=side=SIZE" in api.post("/v1/graphs?dim=batch=8", content=data).json()["detail"]


@pytest.mark.parametrize("name", [*HOSTILE_NAMES, "a\0b"])
def test_the_pages_call_a_graph_by_its_title_which_stays_text(api, name):
    files = {"graph": ("g", named(name).to_bytes())}
    job = send_form(api, files=files).headers["Location"]
    frontier = send_form(api, files=files, do="frontier").headers["Location"]
    api.desk.finish(api.desk.jobs.get("default", job.rpartition("/")[2]), "optimal")
    for path in ("/", "/ui/jobs", "/ui/plans", job, frontier):
        reply = api.get(path)
        is_shown = name.replace("\0", "") in Page(reply.content).text
        assert (is_shown, reply.text.count("<script")) == (True, 1), path


def open_checks(api):
    return api.desk.jobs.page("default", "queued", 9, None).jobs


def test_what_would_fit_is_a_series_of_jobs_of_which_some_may_fail(api):
    refused = send_form(api, devices="h100:2", memory="5GiB").headers["Location"]
    assert api.post(f"{refused}/what-fits", headers=OWN).headers["Location"] == refused
    api.desk.finish(api.desk.jobs.get("default", refused.rpartition("/")[2]), "infeasible")
    address = api.post(f"{refused}/what-fits", headers=OWN).headers["Location"]
    while (
        due := eventually(lambda: open_checks(api) or "Done" in api.get(address).text)
    ) is not True:
        (check,) = due
        count = check.request.devices.count
        graph = Graph.from_bytes(api.get(f"/v1/graphs/{check.request.graph_hash}").content)
        if count == 4:
            api.delete(f"/v1/jobs/{check.id}")
        else:
            fits = count >= 6 or batch_of(graph) <= 2**15
            api.desk.finish(check, "feasible" if fits else "infeasible")
    page = api.get(address)
    text = Page(page.content).text
    assert "devices h100:6 " in text and "a batch of 32,768, from 65,536" in text
    assert page.text.count("/report") == 2
    assert address in api.get(f"/ui/jobs/{check.id}").text
    assert api.get("/ui/jobs").text.count('id="row-') == 2
    assert "No plans yet" in api.get("/ui/plans").text

    plan_id = api.desk.ask(
        check.request.time_limit_s,
        0,
        "default",
        "h100:6",
        mlp().hash,
        memory="5GiB",
        options=Options(deep=False),
    ).plan_id
    assert (
        plan_id in api.get("/ui/plans?find=mlp H100").text
        and api.get("/ui/jobs").text.count('id="row-') == 3
    )


def test_stopping_a_question_cancels_its_checks_and_asking_again_goes_on(api):
    address = send_form(api, do="frontier").headers["Location"]
    eventually(lambda: "Solves behind this: 1" in api.get(address).text)
    (check,) = open_checks(api)
    api.post(f"{address}/stop", headers=OWN)
    assert "Stopped" in api.get(address).text
    assert api.desk.row(check).state == "cancelled"
    assert send_form(api, do="frontier").headers["Location"] == address
    assert eventually(lambda: open_checks(api))[0].request == check.request


def test_jobs_and_questions_are_paged_together(api, monkeypatch):
    monkeypatch.setattr(job_pages, "PAGE_ROWS", 2)
    asked = [
        send_form(api, memory=f"{9 + at}GiB", do=do).headers["Location"]
        for at, do in enumerate(("plan", "frontier", "frontier", "plan", "plan"))
    ]
    found, query = [], [""]
    while query:
        page = api.get(f"/ui/jobs{html.unescape(query[0])}").text
        found += re.findall(r'<th><a href="(.*?)"', page)
        query = re.findall(r'href="(.*?)">Older', page)
    assert found == asked[::-1]


@pytest.mark.parametrize(
    "asked",
    [
        {"devices": "h100:2x4", "memory": 7_000_000_001, "time_limit_s": 0.1 + 0.2},
        {"devices": "RTX 4090", "options": {"objective": "memory", "recipe": "ddp"}},
        {"devices": "h100:16", "options": {"degrees": "tp=4", "runtime": "torchtitan"}},
        {"devices": "h100:8", "options": {"mesh": [2, 4], "pins": [{"op": "é", "bucket": False}]}},
    ],
)
def test_the_form_of_a_job_asks_for_the_same_request(api, asked):
    request = resolve_job_request(JobRequest.parse({"graph": mlp().hash} | asked))
    body = Form.of_request(request).body(api.service.settings)
    assert resolve_job_request(JobRequest.parse({"graph": mlp().hash} | body)) == request


def ask_for_model(api, **fields):
    return api.post("/ui/jobs", data=fields, files={"graph": ("", b"")}, headers=OWN)


def test_without_pytorch_the_form_says_what_is_ready_and_what_to_install(api, monkeypatch):
    monkeypatch.setattr(captures, "find_spec", lambda name: None)
    assert "meshplan[torch]" in api.get("/").text
    reply = ask_for_model(api, seq="3k")
    assert (reply.status_code, "ready at 2k, 8k, QLoRA 2k" in reply.text) == (501, True)
    reply = ask_for_model(api, source="config", config=json.dumps(TINY))
    assert (reply.status_code, "num_hidden_layers" in reply.text) == (501, True)


def test_a_pasted_config_is_checked_at_once_and_then_captured(api):
    for words, fields in {
        "not JSON": {"config": "{"},
        "layers": {"config": json.dumps(TINY | {"num_hidden_layers": 10**7})},
        "no length": {"seq": "long"},
        "no global batch": {"global_batch": ""},
        "not a size": {"memory": "lots"},
    }.items():
        reply = ask_for_model(api, **{"source": "config", "config": json.dumps(TINY)} | fields)
        assert (reply.status_code, words in reply.text) == (422, True), words
    config = json.dumps(TINY | {"_name_or_path": "org/<b>mine"})
    address = ask_for_model(api, source="config", config=config, tuning="qlora").headers["Location"]
    text = Page(api.get(address).content).text
    assert "<b>mine, length 8k, QLoRA on h100:8" in text and "Capturing the model" in text
    capture_id = api.service.questions.get("default", address[-32:]).course.capture_id
    asked = api.delete(f"/v1/captures/{capture_id}").json()["request"]
    assert (asked["seq"], asked["lora"], asked["quantize"]) == (8192, 16, "nf4")
    eventually(lambda: "Stopped" in api.get(address).text)


@pytest.mark.thorough
def test_the_packaged_graphs_are_what_a_capture_gives_today(kind):
    from meshplan.adapters.pytorch import capture_source

    smallest = PACKAGED[0]
    fresh = capture_source(f"hf:{smallest.model}", **smallest.flags)
    assert Graph.from_bytes(smallest.content()).hash == fresh.hash, (
        "Run examples/package_graphs.py."
    )
