"""The longest sequence on a service. The test plays the worker, and decides what fits."""

import re
import time

import pytest

from meshplan import Graph
from meshplan.schemas.capture import CaptureRequest
from meshplan.schemas.studies import LongestSearch
from meshplan.service.db import tables
from meshplan.service.jobs import captures
from meshplan.service.worker import capture_child
from meshplan.service.worker.captures import CaptureRunner
from tests.service.pages.test_pages import OWN
from tests.service.worker.test_captures import TINY

CONFIG = TINY | {"max_position_embeddings": 256}
pytestmark = pytest.mark.parametrize("kind", ["sqlite"])


class InProcess(CaptureRunner):
    def _output(self, claim):
        outcome, content = capture_child.capture(
            CaptureRequest.model_validate_json(claim.row.request)
        )
        return outcome.model_dump_json().encode() + b"\n" + content


def turn(api, jobs=(), capture=(), **search):
    body = {"capture": {"config": CONFIG, **dict(capture)}, "search": {"devices": "h100"} | search}
    return api.post("/v1/longest", json=body | {"jobs": jobs})


def length_of(api, graph_hash):
    graph = Graph.from_bytes(api.get(f"/v1/graphs/{graph_hash}").content)
    return graph.tensor_by_name["input_ids"].shape[1]


def sought(api, most_that_fits, **asked):
    jobs = ()
    while (reply := turn(api, jobs, **asked)).status_code == 202:
        found = LongestSearch.from_bytes(reply.content)
        jobs = found.jobs
        if found.search is None:
            InProcess(api.desk.engine, api.desk.settings, "w").run(api.desk.ticket(found.capture))
            continue
        (solving,) = (setup for setup in found.search.setups if setup.state == "solving")
        job = api.service.jobs.get("default", solving.job_id)
        # The service does not cache `unknown`, so only `jobs` keeps it from being solved again.
        fits = length_of(api, job.request.graph_hash) <= most_that_fits
        api.desk.finish(job, "feasible" if fits else "unknown")
    assert reply.status_code == 200, reply.text
    return LongestSearch.from_bytes(reply.content)


def test_the_longest_that_fits_is_found_and_is_the_only_plan_listed(inside, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    api = inside()
    found = sought(api, 150)
    largest, best = found.search.largest, found.search.best.summary
    assert (largest.size, largest.refused, largest.limit) == (128, 192, "memory")
    assert length_of(api, best.graph_hash) == found.capture.request.seq == 128
    assert set(re.findall("/v1/plans/(\\w+)/report", api.get("/ui/plans").text)) == {best.plan_id}
    for capture, limit, size in (({}, "model", 256), ({"seq": 192}, "asked", 192)):
        found = sought(api, 999, capture=capture, global_batch=2, max_solves=1)
        assert (found.search.largest.limit, found.search.largest.size) == (limit, size)
        assert found.search.global_batch == 2


@pytest.mark.parametrize(
    ("capture", "search", "rows"), [({"batch": 8}, {}, 8), ({"batch": 1}, {"global_batch": 2}, 2)]
)
def test_the_captures_batch_is_the_default_global_batch(
    inside, monkeypatch, tmp_path, capture, search, rows
):
    monkeypatch.chdir(tmp_path)
    found = sought(inside(), 999, capture=capture | {"seq": 64}, max_solves=1, **search)
    assert (found.search.global_batch, found.search.largest.size) == (rows, 64)


def test_flags_that_are_left_out_suit_the_devices(inside):
    def flags(devices, **given):
        asked = LongestSearch.from_bytes(turn(api, (), given, devices=devices).content)
        return asked.capture.request.precision, asked.capture.request.target

    api = inside()
    assert flags("t4") == ("fp16-mixed", "cuda") and flags("cpu") == ("bf16-mixed", "cpu")
    assert flags("t4", precision="fp32")[0] == "fp32" and flags("cpu", target="cuda")[1] == "cuda"


def test_the_form_seeks_the_longest_for_the_least_batch(inside):
    api = inside()
    form = {"longest": "seq", "devices": "t4", "global_batch": ""}
    api.post("/ui/jobs", data=form, files={"graph": ("", b"")}, headers=OWN)
    deadline = time.monotonic() + 60
    while not (rows := api.desk.run(tables.jobs.select())) and time.monotonic() < deadline:
        time.sleep(0.01)
    asked = CaptureRequest.model_validate_json(rows[0].request)
    assert (asked.batch, asked.precision) == (1, "fp16-mixed")


def test_a_capture_that_fails_ends_the_search_with_its_cause(inside, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    found = sought(inside(), 999, capture={"config": CONFIG | {"model_type": "lama"}})
    assert found.search is None and "Did you mean 'llama'" in found.capture.error.detail


def test_a_bad_question_is_refused_before_any_capture(inside):
    api = inside()
    replies = {
        "no max_position_embeddings": turn(api, capture={"config": TINY}),
        "1,000 layers": turn(api, capture={"config": CONFIG | {"num_hidden_layers": 1000}}),
        "leave search.largest out": turn(api, largest="batch"),
        "no device preset": turn(api, devices="h10O"),
        "jobs": turn(api, ["no id"]),
    }
    for words, reply in replies.items():
        assert (reply.status_code, words in reply.json()["detail"]) == (422, True), reply.text
    assert api.desk.queue() == []


def test_the_form_refuses_two_sizes_to_grow_and_a_service_without_pytorch(inside, monkeypatch):
    def sent(**fields):
        form = {"longest": "seq"} | fields
        return api.post("/ui/jobs", data=form, files={"graph": ("", b"")}, headers=OWN)

    monkeypatch.setattr(captures, "find_spec", lambda name: None)
    api = inside()
    assert "Only one can grow" in sent(largest="batch").text
    assert (sent().status_code, "which capturing a model needs" in sent().text) == (501, True)
