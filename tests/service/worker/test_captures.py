"""A config becomes a graph in a job, which is cached, limited, and runs nothing of the user's."""

import json
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from meshplan import InputError
from meshplan.adapters.pytorch import capture_source
from meshplan.schemas.capture import CaptureRequest
from meshplan.service.db import tables
from meshplan.service.db.expiry import expire
from meshplan.service.db.store import DamagedError
from meshplan.service.jobs import captures
from meshplan.service.jobs.liveness import SILENT_SWEEPS, Sweeper, beat
from meshplan.service.worker.captures import CaptureRunner
from tests.service.running import Server, eventually, is_gone

TINY = {
    "model_type": "llama",
    "vocab_size": 256,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
}
on_sqlite = pytest.mark.parametrize("kind", ["sqlite"])


class Scripted(CaptureRunner):
    module = "tests.service.worker.scripted_capture"


def ask(api, config=TINY, **flags):
    return api.post("/v1/captures", content=json.dumps({"config": config, "seq": 16} | flags))


def submitted(api, config=TINY, **flags):
    return captures.CaptureJob.from_bytes(ask(api, config, **flags).content)


def run(api, job):
    Scripted(api.desk.engine, api.desk.settings, "w").run(api.desk.ticket(job))
    return captures.CaptureJob.from_bytes(api.get(f"/v1/captures/{job.id}").content)


def test_equal_requests_share_one_capture_whose_graph_stays_with_it(inside):
    api = inside()
    job = submitted(api)
    same = ask(
        api, dict(reversed(TINY.items())) | {"_name_or_path": "/a/b"}, seq="16", name="other"
    )
    assert (same.status_code, same.json()["id"]) == (202, job.id)
    assert submitted(api, lora=8).id != job.id
    done = run(api, job)
    assert (ask(api).status_code, ask(api).json()["graph_hash"]) == (200, done.graph_hash)
    api.desk.run(tables.graphs.update().values(used_at_s=0.0))
    expire(api.desk.engine, api.desk.settings, time.time())
    assert api.desk.store.graph("default", done.graph_hash) == b"graph"

    api.desk.run(tables.graphs.update().values(content=b"damaged"))
    with pytest.raises(DamagedError):
        api.desk.store.graph("default", done.graph_hash)
    assert submitted(api).state == "queued"


@on_sqlite
def test_a_capture_is_no_solve_and_belongs_to_its_project(inside):
    api = inside()
    job, solve = submitted(api), api.desk.ask(project="default")
    assert [each["id"] for each in api.get("/v1/jobs").json()["jobs"]] == [solve.id]
    for path in (f"/v1/jobs/{job.id}", f"/v1/captures/{solve.id}"):
        assert (api.get(path).status_code, api.delete(path).status_code) == (404, 404)
    assert api.service.captures.jobs.end_early("other", job.id) is None
    assert api.get(f"/v1/captures/{job.id}").json()["state"] == "queued"


def test_a_capture_whose_worker_died_goes_to_another_that_can_capture(inside):
    api = inside()
    job, sweeper = submitted(api), Sweeper(api.desk.engine, api.desk.settings)
    api.desk.claim(job, "dead")
    for _ in range(SILENT_SWEEPS + 1):
        sweeper.sweep()
    assert api.desk.ticket(job).id in api.desk.tickets("WHERE queue_name LIKE 'captures%'")
    assert run(api, job).state == "succeeded"


@on_sqlite
def test_without_the_extra_the_answer_says_what_to_install(inside, monkeypatch):
    monkeypatch.setattr(captures, "find_spec", lambda name: None)
    api = inside()
    beat(api.desk.engine, "plain")
    assert (ask(api).status_code, "meshplan[torch]" in ask(api).json()["detail"]) == (501, True)
    beat(api.desk.engine, "able", captures=True)
    assert ask(api).status_code == 202


@on_sqlite
def test_what_names_code_is_dropped_at_any_depth(inside):
    code = {
        "auto_map": {"AutoConfig": "mine.Config"},
        "trust_remote_code": True,
        "attn_implementation": "someone/kernel",
        "_attn_implementation_internal": "someone/kernel",
        "experts_implementation": {"": "someone/kernel"},
    }
    kept = {"id2label": {"0": "_"}, "label2id": {"_": 0}, "limit": [0.0, float("inf")]}
    config = TINY | code | kept | {"text_config": code, "parts": [code | {"a": 1}]}
    stored = submitted(inside(), config).request.config
    assert stored.pop("limit")[1] > 1e300 and kept.pop("limit")
    assert stored == TINY | kept | {"text_config": {}, "parts": [{"a": 1}]}


@on_sqlite
def test_absurd_or_foreign_configs_are_refused_before_any_job(inside):
    api = inside()
    cases = {
        "1,000,000 layers": {"num_hidden_layers": 10**6},
        "MESHPLAN_MAX_LAYERS": {"text_config": {"n_layer": 1e9}},
        "999 layers": {"depths": [2, 999]},
        "hidden_size": {"hidden_size": 10**30},
        "num_local_experts": {"num_local_experts": 10**9},
        "num_labels": {"num_labels": 10**9},
        "fetches nothing": {"backbone": "some/folder"},
        "timm_wrapper": {"vision_config": {"model_type": "timm_wrapper"}},
        "no model_type": {"model_type": None},
        "NaN": {"eps": float("nan")},
        "MESHPLAN_MAX_REQUEST_BYTES": {"notes": "x" * 2**20},
    }
    replies = {words: ask(api, TINY | change) for words, change in cases.items()}
    replies |= {"seq": ask(api, seq=10**9), "bare": api.post("/v1/captures", json=TINY)}
    for words, reply in replies.items():
        assert (reply.status_code, words in reply.json()["detail"]) == (422, True), reply.text
    assert ask(api, TINY | {"notes": "\ud800"}).status_code == 422
    assert api.desk.run(tables.jobs.select()) == []


@on_sqlite
@pytest.mark.parametrize(
    ("script", "limits", "words"),
    [
        ("hang", {"max_capture_s": 0.1}, "MESHPLAN_MAX_CAPTURE_S"),
        ("swell", {"max_capture_bytes": 2**26}, "MESHPLAN_MAX_CAPTURE_BYTES"),
        ("die", {}, "exited with status 9, 3 times"),
        ("llama", {"max_ops": 1}, "MESHPLAN_MAX_OPS"),
    ],
)
def test_a_capture_that_goes_wrong_fails_with_its_cause(inside, script, limits, words):
    api = inside(**limits)
    assert words in run(api, submitted(api, {"model_type": script})).error.detail


@on_sqlite
def test_the_child_gets_no_secret_and_an_empty_folder(inside, monkeypatch):
    monkeypatch.setenv("PGPASSWORD", "hunter2")
    api = inside()
    told = run(api, submitted(api, {"model_type": "tell"})).error.detail
    assert "HF_HUB_OFFLINE" in told and "hunter2" not in told and told.endswith("[]")


@on_sqlite
@pytest.mark.parametrize(("end", "state"), [("cancel", "cancelled"), ("stop", "queued")])
def test_a_running_capture_can_be_cancelled_or_handed_back(inside, end, state):
    api = inside()
    job = submitted(api, {"model_type": "hang"})
    runner = Scripted(api.desk.engine, api.desk.settings, "w")
    with ThreadPoolExecutor() as pool:
        running = pool.submit(runner.run, api.desk.ticket(job))
        eventually(lambda: api.desk.row(job).state == "running")
        api.delete(f"/v1/captures/{job.id}") if end == "cancel" else runner.stopping.set()
        running.result()
    assert api.desk.row(job).state == state


CONFINED = """
import importlib, socket, subprocess, sys
from meshplan.service.worker.capture_child import confine
with socket.create_server(("127.0.0.1", 0)) as own:
    confine()
    for act in (
        lambda: socket.socket().connect(own.getsockname()),
        lambda: subprocess.run([sys.executable, "-V"]),
        lambda: open(sys.argv[1]),
        lambda: importlib.import_module("kernels"),
        lambda: open("config.json", "w"),
    ):
        try:
            print(act() and "done")
        except (PermissionError, ImportError):
            print("refused")
"""


def test_the_child_reaches_no_socket_program_or_file(tmp_path):
    (tmp_path / "own").mkdir()
    (tmp_path / "secret.json").write_text("{}")
    command = [sys.executable, "-P", "-c", CONFINED, tmp_path / "secret.json"]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))}
    done = subprocess.run(
        command, cwd=tmp_path / "own", env=environment, capture_output=True, text=True
    )
    assert done.stdout.split() == ["refused"] * 4 + ["done"], done.stderr


@on_sqlite
@pytest.mark.thorough
def test_the_service_captures_what_the_command_would(server, tmp_path):
    (tmp_path / "mine.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    code = {"auto_map": {"AutoModelForCausalLM": f"{tmp_path}--mine.Model"}}
    code |= {"_name_or_path": str(tmp_path), "attn_implementation": str(tmp_path)}
    job = server.client.capture(
        TINY | code, hub_name="org/tiny", batch=4, seq="1k", precision="bf16"
    )
    (tmp_path / "tiny.json").write_text(json.dumps(TINY))
    own = capture_source(f"hf:{tmp_path}/tiny.json", batch=4, seq=1024, precision="bf16")
    assert (job.hash, job.title) == (own.hash, own.title)
    assert job.capture.source == "hf:org/tiny"
    assert not (tmp_path / "ran").exists()


@pytest.mark.thorough
@on_sqlite
def test_models_of_one_shape_share_a_plan_and_each_gets_its_own_launch(server):
    names = ("org/first", "org/second")
    asked = [CaptureRequest(config=TINY, hub_name=name, seq=16) for name in names]
    graph, other = (server.client.capture(TINY, hub_name=name, seq=16) for name in names)
    assert graph.hash == other.hash
    plan = server.client.plan(graph, "h100", time_limit=1)
    for name, request in zip(names, asked, strict=True):
        query = {"capture": server.client.submit_capture(request).id}
        assert repr(name) in server.http.get(f"/v1/plans/{plan.id}/launch", params=query).text


@pytest.mark.thorough
@pytest.mark.parametrize("kind", ["postgresql"])
def test_a_real_capture_outlives_its_worker_and_explains_a_bad_config(database):
    with Server(database, heartbeat_s=0.2) as server:
        job = server.client.submit_capture(CaptureRequest(config=TINY, seq=16))
        (child,) = eventually(lambda: server.descendants("capture_child"))
        server.descendants("worker.main")[0].kill()
        eventually(lambda: is_gone(child))
        done = eventually(lambda: (now := server.client.get_capture(job.id, 5)).ended and now)
        assert server.client.has_graph(done.graph_hash)
        tuned = server.client.capture(TINY, name="tiny", seq=16, lora=4, quantize="nf4")
        assert (tuned.title, tuned.capture.quantize) == ("tiny, QLoRA 4, 2 x 16", "nf4")
        with pytest.raises(InputError, match="Did you mean 'llama'"):
            server.client.capture({"model_type": "lama"}, seq=16)
