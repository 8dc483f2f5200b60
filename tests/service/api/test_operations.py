"""Metrics, request ids, settings, and the operator's commands."""

import json

import pytest
from prometheus_client.parser import text_string_to_metric_families

from meshplan import InputError, Plan
from meshplan.service.settings import Settings
from tests.cli import test_commands
from tests.schemas.examples import mlp

run = test_commands.run


def test_metrics_count_the_queue_the_cache_and_the_ends_of_jobs(inside):
    api = inside()
    first, _, _, last = (api.submit(mlp(variant)).json()["id"] for variant in (0, 0, 1, 2))
    api.desk.finish(api.desk.jobs.get("default", first), "feasible", gap=0.03)
    api.delete(f"/v1/jobs/{last}")
    api.submit(mlp(0))
    found = {
        (sample.name.removeprefix("meshplan_"), *sample.labels.values()): sample.value
        for family in text_string_to_metric_families(api.get("/metrics").text)
        for sample in family.samples
    }
    expected = {
        ("queue_depth",): 1,
        ("cache_misses_total",): 3,
        ("cache_joins_total",): 1,
        ("cache_hits_total",): 1,
        ("jobs_ended_total", "succeeded"): 1,
        ("jobs_ended_total", "cancelled"): 1,
        ("job_waiting_seconds_count",): 1,
        ("job_solving_seconds_bucket", "+Inf"): 1,
        ("plan_gap_bucket", "0.02"): 0,
        ("plan_gap_bucket", "0.05"): 1,
        ("request_seconds_count", "submit_job", "202"): 4,
    }
    assert {name: found[name] for name in expected} == expected


def test_jobs_are_paged_and_later_ones_shift_no_page(inside):
    api = inside()
    ids = [api.submit(mlp(variant)).json()["id"] for variant in range(3)]
    first = api.get("/v1/jobs", params={"limit": 2}).json()
    api.submit(mlp("later"))
    rest = api.get("/v1/jobs", params={"limit": 2, "cursor": first["next_cursor"]}).json()
    assert [job["id"] for job in first["jobs"] + rest["jobs"]] == ids[::-1]
    assert api.get("/v1/jobs", params={"state": "failed"}).json()["jobs"] == []


@pytest.mark.parametrize("kind", ["sqlite"])
def test_a_plain_request_id_comes_back_and_any_other_is_replaced(inside):
    api = inside()
    plain, odd = (api.get("/v2", headers={"X-Request-ID": name}) for name in ("run-7", 'a" b'))
    assert (plain.headers["X-Request-ID"], odd.headers["X-Request-ID"].isalnum()) == ("run-7", True)


def test_a_flag_wins_over_the_environment_and_no_message_has_the_password(monkeypatch):
    monkeypatch.setenv("MESHPLAN_WORKERS", "7")
    monkeypatch.setenv("MESHPLAN_DATABASE", "postgresql://me:hunter2@127.0.0.1/plans")
    assert (Settings.resolve(workers=None).workers, Settings.resolve(workers=0).workers) == (7, 0)
    assert "hunter2" not in Settings().database_name + repr(Settings())
    with pytest.raises(InputError, match="MESHPLAN_DATABASE") as caught:
        Settings.resolve(database="mysql://me:hunter2@127.0.0.1/plans")
    assert "hunter2" not in str(caught.value)


def test_tokens_and_backups_by_command(run, database):
    token = run("tokens", "create", "team", "--database", database).out.strip()
    assert run("tokens", "revoke", token, "--database", database).status == 0
    assert run("tokens", "revoke", "nope", "--database", database).status == 2
    assert "1 tokens" in run("backup", "saved", "--database", database).out
    assert run("restore", "saved", "--data", "new").status == 0
    token_id, project, *_, state = (
        run("tokens", "list", "--data", "new").out.splitlines()[1].split()
    )
    assert (token_id, project, state) == (token.split("_")[1], "team", "revoked")


@pytest.mark.parametrize("kind", ["sqlite"])
def test_jobs_and_plans_by_command(run, server, monkeypatch):
    monkeypatch.setenv("MESHPLAN_SERVER", server.url)
    graph = mlp("by command")
    graph.save("graph.json")
    done = server.await_end(server.submit(graph))
    assert done.id in run("jobs", "list", "--state", "succeeded", "--limit", 1).out
    assert done.plan_id in run("jobs", "show", done.id).out
    listed = json.loads(run("plans", "list", "graph.json", "--json").out)
    assert [summary["plan_id"] for summary in listed] == [done.plan_id]
    assert done.plan_id in run("plans", "list", "--devices", "H100:4").out
    assert run("plans", "show", done.plan_id, "-o", "plan.json").status == 0
    assert Plan.load("plan.json").id == done.plan_id
    with server.frozen_solver():
        assert "is cancelled" in run("jobs", "cancel", server.submit(mlp("unwanted")).id).out
    assert "No job" in run("jobs", "show", "nope").err
